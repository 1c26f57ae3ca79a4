"""`moe_dispatch`: each token's row, once for each expert that it chose, grouped by expert."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from ..kernels.moe_combine import launch_dispatch as launch
from ..kernels.moe_combine import reference
from ..kernels.moe_combine.config import ROW_TYPES, SCALE_DTYPES, KernelConfig, capacity
from ..runtime import ops
from ..runtime.arguments import INDEX_DTYPES, check_dtype, check_one_device, check_positive
from ..runtime.family import config_from_ints, config_to_ints
from ..runtime.runner import Prepared, Runner
from ..runtime.selection import check_config_type
from . import explain
from .moe_combine import moe_combine

# num_experts, align and config.
_Options = tuple[int, int, KernelConfig | None]


@dataclass(frozen=True)
class Dispatched:
    # (capacity, H), in token order within an expert. Rows past the last offset hold anything.
    rows: Tensor
    # The tokens' scales, moved with them.
    scales: Tensor | None
    # (E + 1,) int32. Expert e starts at [e], and [1:] is grouped_mm's `offs`.
    expert_offsets: Tensor
    # (E,) int32, without the gap rows.
    expert_counts: Tensor
    # (T, topk) int32: the row of each choice, or -1.
    slots: Tensor


_pytree.register_dataclass(Dispatched, serialized_type_name=f"{__name__}.Dispatched")


def moe_dispatch(
    x: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    *,
    scales: Tensor | None = None,
    align: int = 1,
    config: KernelConfig | None = None,
) -> Dispatched:
    """Sorts the choices of `x` (T, H) by expert, stably. An id outside [0, num_experts) is dropped.

    Every offset is rounded up to a multiple of `align`, with rows of zeros in the gaps.
    """
    results = _run.shortcut((x, topk_ids, scales), None, (num_experts, align, config))
    if results is not None:
        return Dispatched(*results)
    _check(x, topk_ids, scales, (num_experts, align, config))
    ints = None if config is None else config_to_ints(config)
    rows, moved, *indices = _dispatch_op(x, topk_ids, scales, int(num_experts), int(align), ints)
    return Dispatched(rows, None if scales is None else moved, *indices)


def _check(x: Tensor, ids: Tensor, scales: Tensor | None, options: _Options) -> None:
    check_dtype("x", x, ROW_TYPES)
    check_dtype("topk_ids", ids, INDEX_DTYPES)
    check_positive(num_experts=options[0], align=options[1])
    check_config_type(launch.FAMILY, options[2])
    if x.dim() != 2 or ids.dim() != 2 or x.shape[0] != ids.shape[0]:
        raise ValueError(
            f"x must have shape (T, H) and topk_ids (T, topk), got {tuple(x.shape)} and {tuple(ids.shape)}"
        )
    if scales is not None:
        check_dtype("scales", scales, SCALE_DTYPES)
        if scales.dim() == 0 or scales.shape[0] != x.shape[0]:
            raise ValueError(f"scales must have shape ({x.shape[0]}, ...), got {tuple(scales.shape)}")
    check_one_device(x=x, topk_ids=ids, scales=scales)


def _new_results(rows: Tensor, ids: Tensor, scales: Tensor | None, experts: int) -> tuple[Any, ...]:
    return (
        rows,
        None if scales is None else scales.new_empty((rows.shape[0], *scales.shape[1:])),
        ids.new_empty(experts + 1, dtype=torch.int32),
        ids.new_empty(experts, dtype=torch.int32),
        ids.new_empty(ids.shape, dtype=torch.int32),
    )


def _prepare(x: Tensor, ids: Tensor, scales: Tensor | None, _: None, options: _Options) -> Prepared:
    _check(x, ids, scales, options)
    experts, align = int(options[0]), int(options[1])
    new = x.new_empty((capacity(ids.numel(), experts, align), x.shape[1]), device="meta")

    def by_reference(x: Tensor, ids: Tensor, scales: Tensor | None, *results: Any) -> None:
        for result, values in zip(results[2:], reference.sort(ids, experts, align), strict=True):
            result.copy_(values)
        reference.scatter(x, results[4], results[0])
        if scales is not None:
            reference.scatter(scales, results[4], results[1])

    fill = launch.plan(x, ids, scales, new, experts, align, options[2]) if x.is_cuda else by_reference

    def dispatch(x: Tensor, ids: Tensor, scales: Tensor | None, rows: Tensor) -> tuple[Any, ...]:
        results = _new_results(rows, ids, scales, experts)
        if not x.is_meta:
            fill(x, ids, scales, *results)
        return results

    return Prepared.like(new, dispatch)._replace(several=True)


_run: Runner[_Options] = Runner(_prepare)


def _describe(c: explain.Call) -> explain.Request:
    _check(c.x, c.topk_ids, c.scales, (c.num_experts, c.align, None))
    problem = launch.problem_of(c.x, c.topk_ids, int(c.num_experts), int(c.align))
    return explain.Request(launch.FAMILY, problem, c.x.device)


def _all_tensors(rows: Tensor, scales: Tensor | None, *indices: Tensor) -> tuple[Tensor, ...]:
    """An op can't return None."""
    return rows, indices[0].new_empty(0) if scales is None else scales, *indices


def _run_op(
    x: Tensor, ids: Tensor, scales: Tensor | None, experts: int, align: int, config: list[int] | None
) -> tuple[Tensor, ...]:
    return _all_tensors(
        *_run((x, ids, scales), None, (experts, align, config_from_ints(KernelConfig, config)))
    )


def _fake(
    x: Tensor, ids: Tensor, scales: Tensor | None, experts: int, align: int, _: object
) -> tuple[Tensor, ...]:
    rows = x.new_empty((capacity(ids.numel(), experts, align), x.shape[1]))
    return _all_tensors(*_new_results(rows, ids, scales, experts))


def _save_slots(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[4])


def _backward(ctx: Any, for_rows: Tensor, for_scales: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    (slots,) = ctx.saved_tensors

    def gathered(gradient: Tensor) -> Tensor:
        sums = moe_combine(gradient.unsqueeze(-1).flatten(1), slots)
        return sums.to(gradient.dtype).view(slots.shape[0], *gradient.shape[1:])

    for_x = gathered(for_rows) if ctx.needs_input_grad[0] else None
    return for_x, None, gathered(for_scales) if ctx.needs_input_grad[2] else None, None, None, None


_dispatch_op = ops.define(
    "moe_dispatch(Tensor x, Tensor topk_ids, Tensor? scales, int num_experts, int align, int[]? config)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_op,
    _fake,
)
ops.define_backward(_dispatch_op, _backward, _save_slots)
explain.register(moe_dispatch, _describe)
