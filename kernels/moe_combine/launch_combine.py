"""From a combine's tensors to its launch."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.arguments import PTX_TYPES
from ...runtime.compiler import KernelSpec
from ...runtime.device import WARP, cuda_device
from ...runtime.family import KernelFamily, ceil_div, divisor
from ...runtime.launch import Launcher, addresses
from ...runtime.selection import select
from . import selector
from .config import COMBINE_WARPS, ROW_ITEM_BYTES, ROW_TYPES, KernelConfig, Problem, bucket, check
from .geometry import CombineGeometry, Sum
from .ranks.header import MAX_RANKS
from .rows import RowInput, Rows, byte_strides, check_count


class Tensors(NamedTuple):
    rows: Tensor
    slots: Tensor
    weights: Tensor | None
    scales: Tensor | None
    residual: Tensor | None
    out: Tensor


def sum_of(problem: Problem, width: int, *dtypes: str | None, scaled: bool, ranked: bool) -> Sum:
    """`dtypes` are those of the result, the weights and the residual."""
    # Few choices leave registers for a second access to each row.
    accesses = 2 if problem.topk <= (2 if dtypes[2] else 4) and not scaled else 1
    width = math.gcd(width, 8, 16 // ROW_ITEM_BYTES[problem.dtype])
    return Sum._make((problem.topk, problem.dtype, *dtypes, scaled, width, accesses, ranked))


def spec(terms: Sum) -> KernelSpec:
    return KernelSpec("moe_combine.combine", (terms,))


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    """For dense tensors and fp32 weights."""
    fp8 = ROW_ITEM_BYTES[problem.dtype] == 1
    terms = sum_of(
        problem,
        problem.hidden,
        "bf16" if fp8 else problem.dtype,
        "f32",
        None,
        scaled=fp8,
        ranked=problem.world > 1,
    )
    return [spec(terms)]


FAMILY = KernelFamily(
    name="moe_combine",
    problem_type=Problem,
    config_type=KernelConfig,
    shipped_tables=Path(__file__).with_name("tuning"),
    bucket=bucket,
    check=functools.partial(check, COMBINE_WARPS),
    heuristic=selector.combine_heuristic,
    candidates=selector.combine_candidates,
    kernels=kernels,
)


def problem_of(rows: Tensor, slots: Tensor) -> Problem:
    return Problem(len(slots), rows.shape[1], slots.shape[1], ROW_TYPES[rows.dtype])


def _elements(rows: Rows, itemsize: int) -> int:
    """The most that can be accessed together, in parts of up to 16 bytes."""
    return 8 if rows.unit == 16 else rows.unit // itemsize


class Summer:
    """The kernel's launch, for tensors laid out as these. The rows of `out` must be contiguous."""

    def __init__(
        self,
        problem: Problem,
        tensors: Tensors,
        device: torch.device,
        config: KernelConfig | None,
        ranked: bool = False,
    ) -> None:
        rows, slots, weights, scales, residual, out = tensors
        # Between ranks, a slot also names its rank.
        slot_limit = len(rows) * (MAX_RANKS if ranked else 1)
        check_count("bytes in a row", 4 * problem.hidden)
        self.rows, self.residual = RowInput(rows), None if residual is None else RowInput(residual)
        inputs = [each for each in (self.rows, self.residual, RowInput(out)) if each is not None]
        group = problem.hidden if scales is None else problem.hidden // math.prod(scales.shape[1:])
        width = math.gcd(group, *(_elements(each.rows, each.layout.itemsize) for each in inputs))
        dtypes = [None if tensor is None else PTX_TYPES[tensor.dtype] for tensor in (out, weights, residual)]
        terms = sum_of(problem, width, *dtypes, scaled=scales is not None, ranked=ranked)
        pieces = ceil_div(problem.hidden, terms.width * terms.accesses * WARP)
        check_count("rows or pieces of the result", max(problem.tokens * pieces, slot_limit))
        config = select(FAMILY, problem, cuda_device(device.index), config).config
        geometry = (
            *(config.blocks or max(ceil_div(problem.tokens * pieces, config.warps), 1), config.warps),
            *(divisor(pieces), divisor(group), problem.tokens, problem.hidden, slot_limit),
            *(self.rows.rows.stride, *byte_strides(scales), *byte_strides(slots), slots.dtype == torch.int64),
            *(
                *byte_strides(weights),
                self.residual.rows.stride if self.residual else 0,
                byte_strides(out)[0],
            ),
        )
        self.launch = Launcher(spec(terms), device, CombineGeometry._make(geometry))

    def readable_residual(self, residual: Tensor | None) -> Tensor | None:
        return residual if residual is None or self.residual is None else self.residual.readable(residual)


def plan(tensors: Tensors, config: KernelConfig | None) -> Callable[..., None] | None:
    """The `Prepared.fill` for every call whose arguments are laid out as these. `out` isn't empty."""
    if RowInput(tensors.out).copied:
        return None
    summer = Summer(problem_of(tensors.rows, tensors.slots), tensors, tensors.rows.device, config)

    def fill(
        rows: Tensor,
        slots: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        rows, residual = summer.rows.readable(rows), summer.readable_residual(residual)
        summer.launch(*addresses(rows, scales, slots, weights, residual, out, None))

    return fill
