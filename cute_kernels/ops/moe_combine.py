"""`moe_combine`: the weighted sum of each token's expert rows."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.moe_combine import launch_combine as launch
from ..kernels.moe_combine import reference
from ..kernels.moe_combine.config import FP8_TYPES, KernelConfig
from ..runtime import ops
from ..runtime.arguments import (
    INDEX_DTYPES,
    PTX_TYPES,
    check_dtype,
    check_dtype_choice,
    check_one_device,
    check_out,
    check_shape,
)
from ..runtime.runner import Prepared, Runner
from ..runtime.selection import check_config_type
from . import explain

_Options = tuple[torch.dtype | None, KernelConfig | None]


def moe_combine(
    rows: Tensor,
    slots: Tensor,
    topk_weights: Tensor | None = None,
    *,
    scales: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: KernelConfig | None = None,
) -> Tensor:
    """`residual[t] + sum_k topk_weights[t, k] * rows[slots[t, k]]`, in fp32 and in order of k.

    A slot that is out of range adds nothing. `scales` are fp32, and multiply equal groups of each row.
    """
    tensors = rows, slots, topk_weights, scales, residual
    result: Tensor | None = _run.shortcut(tensors, out, (out_dtype, config))
    if result is not None:
        return result
    dtype = _check(*tensors, out, (out_dtype, config))
    return _ops(tensors, out, dtype, config=config)


def check_terms(shape: tuple[int, int, int], weights: Tensor | None, residual: Tensor | None) -> None:
    """`shape` is (tokens, topk, hidden)."""
    for name, tensor, wanted in (("topk_weights", weights, shape[:2]), ("residual", residual, shape[::2])):
        if tensor is not None:
            check_dtype(name, tensor, PTX_TYPES)
            check_shape(name, tensor, wanted)


def _check(
    rows: Tensor,
    slots: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    residual: Tensor | None,
    out: Tensor | None,
    options: _Options,
) -> torch.dtype:
    """The result's dtype."""
    dtype, config = options
    check_dtype("rows", rows, [*PTX_TYPES, *FP8_TYPES])
    check_dtype("slots", slots, INDEX_DTYPES)
    check_config_type(launch.FAMILY, config)
    if rows.dim() != 2 or slots.dim() != 2:
        raise ValueError(
            "rows must have shape (rows, H) and slots (T, topk), "
            f"got {tuple(rows.shape)} and {tuple(slots.shape)}"
        )
    (count, hidden), (tokens, topk) = rows.shape, slots.shape
    check_terms((tokens, topk, hidden), weights, residual)
    if scales is not None:
        check_dtype("scales", scales, [torch.float32])
        groups = scales.shape[1] if scales.dim() == 2 else 1
        if scales.dim() not in (1, 2) or scales.shape[0] != count or groups == 0 or hidden % groups:
            raise ValueError(
                f"scales must have shape ({count},) or ({count}, a divisor of {hidden}), "
                f"got {tuple(scales.shape)}"
            )
    if dtype is not None:
        check_dtype_choice("out_dtype", dtype, PTX_TYPES)
    if out is not None:
        check_out(out, (tokens, hidden), PTX_TYPES if dtype is None else [dtype])
        dtype = out.dtype
    check_one_device(rows=rows, slots=slots, topk_weights=weights, scales=scales, residual=residual, out=out)
    if dtype is None and rows.dtype in FP8_TYPES:
        return torch.bfloat16 if residual is None else residual.dtype
    return dtype or rows.dtype


def _fill_by_reference(*tensors: Any) -> None:
    tensors[5].copy_(reference.combine(*tensors[:5]))


def _prepare(*arguments: Any) -> Prepared:
    dtype, (rows, slots, weights, scales, residual, out, options) = _check(*arguments), arguments
    new = torch.empty((len(slots), rows.shape[1]), dtype=dtype, device="meta")
    if rows.is_meta or new.numel() == 0:
        return Prepared.like(new, lambda *_: None)
    if not rows.is_cuda:
        return Prepared.like(new, _fill_by_reference)
    tensors = launch.Tensors(rows, slots, weights, scales, residual, new if out is None else out)
    return Prepared.like(new, launch.plan(tensors, options[1]))


_run: Runner[_Options] = Runner(_prepare)


def _describe(c: explain.Call) -> explain.Request:
    _check(c.rows, c.slots, c.topk_weights, c.scales, c.residual, c.out, (c.out_dtype, None))
    return explain.Request(launch.FAMILY, launch.problem_of(c.rows, c.slots), c.rows.device)


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.residual_dtype = None if inputs[4] is None else inputs[4].dtype


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """One choice at a time, which keeps the temporaries small."""
    rows, slots, weights, scales = ctx.saved_tensors
    wanted, chosen = ctx.needs_input_grad, (slots >= 0) & (slots < rows.shape[0])
    for_rows = for_weights = for_scales = None
    if wanted[0] and (scales is not None or rows.dtype in FP8_TYPES):
        for_rows = ops.no_backward(gradient, rows.shape, rows.dtype, "moe_combine of fp8 or scaled rows")
    elif wanted[0]:
        sums = gradient.new_zeros((rows.shape[0] + 1, rows.shape[1]), dtype=torch.float32)
        # Dropped choices add zeros, spread out, since additions to one row are made one by one.
        spread = torch.arange(slots.shape[0], device=slots.device) % sums.shape[0]
        for k in range(slots.shape[1]):
            share = gradient.float() if weights is None else gradient.float() * weights[:, k, None]
            column = slots[:, k].where(chosen[:, k], spread)
            sums.index_put_((column,), share.where(chosen[:, k, None], 0), accumulate=True)
        for_rows = sums[:-1].to(rows.dtype)
    if wanted[2]:
        for_weights = torch.zeros_like(weights)
        for k in range(slots.shape[1]):
            terms = _ops.functional(rows, slots[:, k, None], None, scales, None, torch.float32, None)
            for_weights[:, k] = (terms * gradient).sum(1).where(chosen[:, k], 0)
    if wanted[3]:
        for_scales = ops.no_backward(gradient, scales.shape, scales.dtype, "moe_combine's scales")
    for_residual = gradient.to(ctx.residual_dtype) if wanted[4] else None
    return for_rows, None, for_weights, for_scales, for_residual, None, None


_ops = ops.OpPair(
    "moe_combine",
    "Tensor rows, Tensor slots, Tensor? topk_weights, Tensor? scales, Tensor? residual",
    ["ScalarType out_dtype"],
    KernelConfig,
    lambda inputs, out, *options: _run(inputs, out, options),
    lambda rows, slots, *args: rows.new_empty((slots.shape[0], rows.shape[1]), dtype=args[3]),
)
ops.define_backward(_ops.functional, _backward, _save_arguments)
explain.register(moe_combine, _describe)
