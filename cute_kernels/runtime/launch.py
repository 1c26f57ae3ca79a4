"""The warm path of an eager call: one look-up, one launch.

Kernels take raw addresses and a packed record of sizes and strides. That spares each call the dtype
views and permutes that typed tensor arguments would need, which cost more than the launch itself.
"""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import torch

from .cache import load_kernel
from .compiler import KernelSpec
from .device import cuda_device

PlanT = TypeVar("PlanT")

_MAX_PLANS = 8192
_plan_caches: list[dict[Hashable, Any]] = []


class PlanCache(dict[Hashable, PlanT]):
    """What an op worked out for a call signature: shapes, strides, dtypes and alignment, never addresses."""

    def __init__(self) -> None:
        _plan_caches.append(self)

    def remember(self, signature: Hashable, plan: PlanT) -> PlanT:
        if len(self) >= _MAX_PLANS:
            self.clear()
        self[signature] = plan
        return plan


def forget_plans() -> None:
    for cache in _plan_caches:
        cache.clear()


class Launcher:
    """A kernel bound to a device and a geometry. It is called as `kernel(*args, geometry, stream)`."""

    def __init__(self, spec: KernelSpec, device: torch.device, geometry: Sequence[int]) -> None:
        import tvm_ffi

        self._index = device.index
        self._kernel = load_kernel(spec, cuda_device(device.index).arch)
        self._geometry = tvm_ffi.Array([int(value) for value in geometry])

    def __call__(self, *args: float) -> None:
        # The public forms of these two look-ups take several microseconds.
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if torch._C._cuda_getDevice() == self._index:
            self._kernel(*args, self._geometry, stream)
        else:
            with torch.cuda.device(self._index):
                self._kernel(*args, self._geometry, stream)
