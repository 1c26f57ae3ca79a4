"""Every op, on ragged shapes that reach each of its algorithms."""

import contextlib
import types
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

import cute_kernels as ck
from cute_kernels.runtime import runner
from cute_kernels.runtime.arguments import byte_span
from cute_kernels.workloads.base import check_result
from cute_kernels.workloads.conv1d import BackwardCase, Conv1dCase, UpdateCase, VarlenCase
from cute_kernels.workloads.conv2d import Conv2dCase, depthwise_case
from cute_kernels.workloads.convert import DequantizeCase, QuantizeCase
from cute_kernels.workloads.experts import GroupedCase, MlpCase
from cute_kernels.workloads.gemv import GemvCase
from cute_kernels.workloads.linear import LinearCase
from cute_kernels.workloads.moe import CombineCase, DispatchCase

from .engine import on_own_streams

CHOSEN = [
    GemvCase(1001, 2064, 3),
    GemvCase(333, 4096, 2, "swizzled"),
    *(LinearCase(tokens, 777, 4160) for tokens in (1, 13, 50, 1100)),
    QuantizeCase(301, 1040),
    DequantizeCase(301, 1040),
    *(GroupedCase(rows, 5, 200, 528) for rows in (21, 333)),
    *(MlpCase(tokens, 528, 144, 3, 7, 9) for tokens in (1, 37, 150)),
    *(DispatchCase(tokens, 1032, 5, 33) for tokens in (19, 2001)),
    CombineCase(77, 1032, 5),
    *(
        kind(3, 520, 131, layout=layout)
        for kind in (Conv1dCase, BackwardCase)
        for layout in ("last", "first")
    ),
    VarlenCase(9, 520, 301),
    UpdateCase(13, 520, 1),
]
FORCED = [
    (DispatchCase(301, 1032, 5, 33), ck.MoeConfig(scatter_warps=2)),
    (Conv2dCase(3, 24, 40, 29, 31, 3, 1, 1), ck.Conv2dConfig("gemm")),
    (Conv2dCase(3, 3, 40, 58, 60, 7, 2, 3), ck.Conv2dConfig("stem")),
    (Conv2dCase(2, 24, 40, 45, 39, 9, dtype="fp32"), ck.Conv2dConfig("fft")),
    (Conv2dCase(3, 24, 40, 29, 31, 3, 1, 1), ck.Conv2dConfig("cudnn", transpose=True)),
    *((depthwise_case(3, 24, 37, 7), ck.Conv2dConfig(name)) for name in ("depthwise", "toeplitz")),
]
every_op = pytest.mark.parametrize(
    ("case", "config"),
    [
        pytest.param(case, config, id=f"{type(case).__name__} {case} {getattr(config, 'algorithm', '')}")
        for case, config in [*((case, None) for case in CHOSEN), *FORCED]
    ],
)
BAND = 4096


class Banded(TorchFunctionMode):
    """Gives each uninitialised tensor, scratch included, a band on both sides. All its bytes are NaN's."""

    MAKERS = (torch.empty, torch.empty_like, torch.empty_strided)
    METHODS = (torch.Tensor.new_empty, torch.Tensor.new_empty_strided)

    def __init__(self):
        super().__init__()
        self.bands = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function not in (*self.MAKERS, *self.METHODS) or result.is_meta:
            return result
        size = byte_span(result)
        memory = torch.full((size + 2 * BAND,), 255, dtype=torch.uint8, device=result.device)
        self.bands += [memory[:BAND], memory[BAND + size :]]
        return memory[BAND : BAND + size].view(result.dtype).as_strided(result.shape, result.stride())


@contextlib.contextmanager
def banded():
    guards = types.SimpleNamespace(
        TensorGuards=runner._guards.TensorGuards,
        _empty_strided_cuda=lambda shape, steps, dtype: torch.empty_strided(
            shape, steps, dtype=dtype, device="cuda"
        ),
    )
    with mock.patch.object(runner, "_guards", guards), Banded() as mode:
        yield mode.bands


@every_op
@pytest.mark.sanitize
def test_writes_all_of_its_results_and_nothing_else(device, case, config):
    arguments = case.arguments(device)
    with banded() as bands:
        result = case.outcome(arguments, config)
    check_result(result, *case.expected(*arguments))
    assert bands
    assert bool((torch.cat(bands) == 255).all())


def test_a_stray_write_would_be_noticed():
    with banded() as bands:
        torch.empty(4).as_strided((5,), (1,)).zero_()
    assert not bool((torch.cat(bands) == 255).all())


@every_op
@pytest.mark.gpu
def test_equal_bits_in_1000_runs(case, config):
    arguments = case.arguments("cuda")
    first = case.outcome(arguments, config)
    differences = sum((case.outcome(arguments, config) != first).any() for _ in range(1000))
    assert int(differences) == 0


@every_op
@pytest.mark.gpu
def test_four_threads_on_four_streams(case, config):
    sets = [case.arguments("cuda") for _ in range(4)]
    leaves, structure = _pytree.tree_flatten(sets[0])

    def call(*tensors):
        given = iter(tensors)
        values = [next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        return case.outcome(_pytree.tree_unflatten(values, structure), config)

    inputs = [list(filter(torch.is_tensor, _pytree.tree_leaves(each))) for each in sets]
    for arguments, result in zip(sets, on_own_streams(call, inputs), strict=True):
        check_result(result, *case.expected(*arguments))
