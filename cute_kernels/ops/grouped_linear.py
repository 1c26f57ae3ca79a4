"""`grouped_linear`: each expert's rows times its NVFP4 weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.gemv_nvfp4.experts import launch, reference
from ..kernels.gemv_nvfp4.experts.selector import products
from ..kernels.gemv_nvfp4.linear.config import KernelConfig
from ..runtime import ops
from ..runtime.arguments import INDEX_DTYPES, check_dtype, check_one_device, check_out, check_shape
from ..runtime.runner import Prepared, Runner
from ..runtime.selection import check_config_type
from ..tensor import NVFP4Tensor, check_fields, check_type
from . import explain
from .convert import dequantize
from .linear import ACTIVATION_DTYPES, refused_gradients


def grouped_linear(
    rows: Tensor,
    weight: NVFP4Tensor,
    expert_offsets: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    config: KernelConfig | None = None,
) -> Tensor:
    """`rows[a:b] @ weight[e].T + bias[e]` for each expert e, with `a, b = expert_offsets[e : e + 2]`.

    `rows` is (R, K) and `weight` (E, N, K). The result's rows that belong to no expert hold anything.
    """
    check_type("weight", weight)
    inputs = rows, *weight.fields, expert_offsets, bias
    result: Tensor | None = _run.shortcut(inputs, out, config)
    if result is not None:
        return result
    _check(*inputs, out, config)
    return _ops(inputs, out, config=config)


def check_experts(name: str, weight: Sequence[Tensor]) -> tuple[int, int, int]:
    """Returns (E, N, K)."""
    check_fields(name, *weight)
    if weight[0].dim() != 3 or 0 in weight[0].shape:
        raise ValueError(
            f"{name}.data must have shape (E, N, K/2) and not be empty, got {tuple(weight[0].shape)}"
        )
    return weight[0].shape[0], weight[0].shape[1], 2 * weight[0].shape[2]


def _check(rows: Tensor, *arguments: Any) -> None:
    *weight, offsets, bias, out, config = arguments
    check_dtype("rows", rows, ACTIVATION_DTYPES)
    check_dtype("expert_offsets", offsets, INDEX_DTYPES)
    check_config_type(launch.FAMILY, config)
    experts, n, k = check_experts("weight", weight)
    check_shape("rows", rows, (*rows.shape[:1], k) if rows.dim() else (1, k))
    check_shape("expert_offsets", offsets, (experts + 1,))
    if bias is not None:
        check_dtype("bias", bias, [rows.dtype])
        check_shape("bias", bias, (experts, n))
    if out is not None:
        check_out(out, (rows.shape[0], n), [rows.dtype])
    check_one_device(rows=rows, weight=weight[0], expert_offsets=offsets, bias=bias, out=out)


def _prepare(rows: Tensor, *arguments: Any) -> Prepared:
    _check(rows, *arguments)
    *weight, offsets, bias, out, config = arguments
    new = torch.empty((len(rows), weight[0].shape[1]), dtype=rows.dtype, device="meta")
    if rows.is_meta or len(rows) == 0:
        return Prepared.like(new, lambda *_: None)
    if not rows.is_cuda:
        return Prepared.like(new, lambda rows, *rest: reference.grouped_linear(rows, rest[:3], *rest[3:]))
    problem, x, stored = (
        launch.problem_of(rows, [weight]),
        launch.rows_input(rows),
        launch.WeightInput(weight),
    )
    (product,) = products(problem, launch.choose(problem, rows.device, config))
    tensors = x.layout, offsets, bias, new if out is None else out
    run = launch.plan_grouped(problem, product, stored, tensors, rows.device)
    return Prepared.like(new, lambda rows, *rest: run(x.readable(rows), stored.readable(rest), *rest[3:]))


_run: Runner[KernelConfig | None] = Runner(_prepare)


def _describe(c: explain.Call) -> explain.Request:
    check_type("weight", c.weight)
    _check(c.rows, *c.weight.fields, c.expert_offsets, c.bias, c.out, None)
    return explain.Request(launch.FAMILY, launch.problem_of(c.rows, [c.weight.fields]), c.rows.device)


def _new_gradients(gradient: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
    return gradient.new_zeros((gradient.shape[0], 2 * data.shape[2])), gradient.new_zeros(data.shape[:2])


def _gradients(gradient: Tensor, *arguments: Tensor) -> tuple[Tensor, Tensor]:
    """Of the rows and the bias, an expert at a time. It reads the offsets on the host."""
    data, scales, global_scale, offsets = arguments
    (for_rows, for_bias), factors = _new_gradients(gradient, data), reference.row_scales(data, global_scale)
    for e, own in reference.groups(offsets, len(gradient)):
        for_rows[own] = gradient[own] @ dequantize(
            NVFP4Tensor(data[e], scales[e], factors[e]), gradient.dtype
        )
        for_bias[e] = gradient[own].sum(0)
    return for_rows, for_bias


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (for_rows, for_bias), wanted = _gradients_op(gradient, *ctx.saved_tensors), ctx.needs_input_grad
    for_weights = refused_gradients(gradient, ctx.saved_tensors[:3], wanted[1:4])
    return for_rows if wanted[0] else None, *for_weights, None, for_bias if wanted[5] else None, None


_ops = ops.OpPair(
    "grouped_linear",
    "Tensor rows, Tensor data, Tensor scales, Tensor global_scale, Tensor offsets, Tensor? bias",
    [],
    KernelConfig,
    _run,
    lambda rows, data, *_: rows.new_empty((rows.shape[0], data.shape[1])),
)
_gradients_op = ops.define(
    "grouped_linear_gradients(Tensor gradient, Tensor data, Tensor scales, Tensor global_scale, "
    "Tensor offsets) -> (Tensor, Tensor)",
    _gradients,
    lambda gradient, data, *_: _new_gradients(gradient, data),
)
ops.define_backward(
    _ops.functional, _backward, lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:5])
)
ops.refuse_backward(_gradients_op, "grouped_linear's gradient")
explain.register(grouped_linear, _describe)
