"""Plans calls as for a GPU, with CPU tensors, and notes the kernels instead of running them."""

import contextlib
import types
from unittest import mock

import torch

from cute_kernels.runtime import device, launch, runner


@contextlib.contextmanager
def planned_for(card):
    kernels, level = {}, device.capability(card.arch)
    facts = types.SimpleNamespace(
        name=card.model,
        major=level // 10,
        minor=level % 10,
        multi_processor_count=card.sm_count,
        shared_memory_per_block_optin=card.shared_bytes,
    )
    with contextlib.ExitStack() as stack:
        for target, name, value in (
            (torch.Tensor, "is_cuda", property(lambda tensor: not tensor.is_meta)),
            (torch.cuda, "get_device_properties", lambda _: facts),
            (launch, "load_kernel", lambda spec, _: kernels.setdefault(spec)),
            (launch.Launcher, "__call__", lambda *_: None),
        ):
            stack.enter_context(mock.patch.object(target, name, value))
        for forget in (runner.forget_plans, device.cuda_device.cache_clear):
            forget()
            stack.callback(forget)
        yield kernels
