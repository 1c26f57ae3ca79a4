"""`linear`: 16-bit activations times NVFP4 weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.gemv_nvfp4.linear import launch, reference
from ..kernels.gemv_nvfp4.linear.config import KernelConfig
from ..kernels.gemv_nvfp4.linear.dense import Slabs
from ..kernels.gemv_nvfp4.linear.launch import matrix_shape
from ..runtime import ops
from ..runtime.arguments import check_dtype, check_one_device, check_out, check_shape, is_void
from ..runtime.runner import Prepared, Runner
from ..runtime.selection import check_config_type
from ..tensor import NVFP4Tensor, check_fields, check_type
from . import explain

ACTIVATION_DTYPES = (torch.bfloat16, torch.float16)


def linear(
    x: Tensor,
    weight: NVFP4Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    config: KernelConfig | None = None,
) -> Tensor:
    """`x @ weight.T + bias`: (..., K) and (N, K) give (..., N). `x`, `bias` and the result are bf16 or fp16.

    The weights are read as a checkpoint stores them. Gradients reach `x` and `bias`.
    """
    check_type("weight", weight)
    inputs = x, weight.data, weight.scales, weight.global_scale, bias
    result: Tensor | None = _run.shortcut(inputs, out, config)
    if result is not None:
        return result
    _check(*inputs, out, config)
    return _ops(inputs, out, config=config)


def _check(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    config: KernelConfig | None,
) -> None:
    check_dtype("x", x, ACTIVATION_DTYPES)
    check_fields("weight", data, scales, global_scale)
    check_config_type(launch.FAMILY, config)
    if data.dim() != 2:
        raise ValueError(f"weight.data must have shape (N, K/2), got {tuple(data.shape)}")
    n, k = data.shape[0], 2 * data.shape[1]
    check_shape("x", x, (*x.shape[:-1], k))
    if bias is not None:
        check_dtype("bias", bias, [x.dtype])
        check_shape("bias", bias, (n,))
    if out is not None:
        check_out(out, (*x.shape[:-1], n), [x.dtype])
    check_one_device(x=x, weight=data, bias=bias, out=out)


def _fill_by_reference(
    x: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    result = reference.linear(x.reshape(matrix_shape(x)), data, scales, global_scale, bias)
    out.copy_(result.view(out.shape))


def _fill_empty_sum(*args: Any) -> None:
    bias, out = args[-2:]
    if bias is None:
        out.zero_()
    else:
        out.copy_(bias)


def _prepare(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    config: KernelConfig | None,
) -> Prepared:
    _check(x, data, scales, global_scale, bias, out, config)
    new = x.new_empty((*x.shape[:-1], data.shape[0]), device="meta")
    if is_void(x) or is_void(data):
        return Prepared.like(new, _fill_empty_sum)
    if not x.is_cuda:
        return Prepared.like(new, _fill_by_reference)
    return Prepared.like(
        new, launch.plan(x, data, scales, global_scale, bias, new if out is None else out, config)
    )


def _prepare_input_gradient(
    gradient: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor, *_: None
) -> Prepared:
    new = gradient.new_empty((gradient.shape[0], 2 * data.shape[1]), device="meta")
    if is_void(gradient) or is_void(data):
        return Prepared.like(new, lambda *args: args[-1].zero_())
    slabs = Slabs(data, scales, global_scale, gradient.dtype, dim=1)
    return Prepared.like(
        new, lambda rows, data, scales, factor, out: slabs.multiply(rows, data, scales, factor, None, out)
    )


_run: Runner[KernelConfig | None] = Runner(_prepare)
_run_input_gradient: Runner[None] = Runner(_prepare_input_gradient)


def _describe(c: explain.Call) -> explain.Request:
    check_type("weight", c.weight)
    data, scales, global_scale = c.weight.fields
    _check(c.x, data, scales, global_scale, c.bias, c.out, None)
    return explain.Request(launch.FAMILY, launch.problem_of(c.x, data, scales), c.x.device)


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])


def refused_gradients(
    gradient: Tensor, weight: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    return [
        ops.no_backward(gradient, field.shape, field.dtype, "linear's weight") if needed else None
        for field, needed in zip(weight, wanted, strict=True)
    ]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    weights, wanted = ctx.saved_tensors, ctx.needs_input_grad
    rows = gradient.reshape(matrix_shape(gradient))
    x_shape = (*gradient.shape[:-1], 2 * weights[0].shape[1])
    for_x = _input_gradient_op(rows, *weights).view(x_shape) if wanted[0] else None
    return for_x, *refused_gradients(gradient, weights, wanted[1:4]), rows.sum(0) if wanted[4] else None, None


_WEIGHT = "Tensor data, Tensor scales, Tensor global_scale"
_ops = ops.OpPair(
    "linear",
    f"Tensor x, {_WEIGHT}, Tensor? bias",
    [],
    KernelConfig,
    _run,
    lambda x, data, *_: x.new_empty((*x.shape[:-1], data.shape[0])),
)
_input_gradient_op = ops.define(
    f"linear_input_gradient(Tensor gradient, {_WEIGHT}) -> Tensor",
    lambda *args: _run_input_gradient(args, None, None),
    lambda gradient, data, *_: gradient.new_empty((gradient.shape[0], 2 * data.shape[1])),
)
ops.define_backward(_ops.functional, _backward, _save_weights)
ops.refuse_backward(_input_gradient_op, "linear's gradient")
explain.register(linear, _describe)
