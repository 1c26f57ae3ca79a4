"""`conv2d`: torch's convolution, with a fused activation."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.conv2d import launch, reference
from ..kernels.conv2d.config import KernelConfig, output_size
from ..kernels.conv2d.launch import batched
from ..kernels.conv2d.reference import ACTIVATIONS, Settings
from ..runtime import ops
from ..runtime.arguments import PTX_TYPES, check_dtype, check_one_device, check_out, check_shape, is_void
from ..runtime.runner import Prepared, Runner
from ..runtime.selection import check_config_type
from . import explain

Pair = int | Sequence[int]


class _Options(NamedTuple):
    """As the caller gave them."""

    stride: Pair = 1
    padding: Pair | str = 0
    dilation: Pair = 1
    groups: int = 1
    activation: str | None = None
    config: KernelConfig | None = None


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
    config: KernelConfig | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv2d`, in fp32, bf16 or fp16. The result has the input's memory format.

    `activation` is "relu", "silu" or "gelu". fp32 is never computed in TF32, whatever torch's flags say.
    """
    tensors: tuple[Any, ...] = input, weight, bias
    if torch._C._is_any_autocast_enabled():
        tensors = tuple([_autocast(tensor) for tensor in tensors])
    options = _Options(stride, padding, dilation, groups, activation, config)
    result: Tensor | None = _run.shortcut(tensors, out, options)
    if result is not None:
        return result
    settings, _ = _check(tensors[0], tensors[1], tensors[2], out, options)
    sides = None if padding == "same" else settings.side_padding
    return _ops(tensors, out, settings.stride, sides, settings.dilation, groups, activation, config=config)


def _autocast(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor) or tensor.dtype not in PTX_TYPES or tensor.is_meta:
        return tensor
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) in (1, 2) and all(isinstance(each, int) or hasattr(each, "__index__") for each in values):
        first, last = operator.index(values[0]), operator.index(values[-1])
        if min(first, last) >= least:
            return first, last
    raise ValueError(f"{name} must be one or two integers of at least {least}, got {value!r}")


def _settings(kernel: Sequence[int], options: _Options) -> Settings:
    stride, dilation = _pair("stride", options.stride, 1), _pair("dilation", options.dilation, 1)
    if not isinstance(options.padding, str):
        padding = [2 * side for side in _pair("padding", options.padding, 0)]
    elif options.padding == "valid":
        padding = [0, 0]
    elif options.padding != "same":
        raise ValueError(f'padding must be "same", "valid" or one or two integers, got {options.padding!r}')
    elif stride != (1, 1):
        raise ValueError(f'padding="same" needs a stride of 1, got {options.stride!r}')
    else:
        padding = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
    if options.activation not in (None, *ACTIVATIONS):
        raise ValueError(f'activation must be None, "relu", "silu" or "gelu", got {options.activation!r}')
    if not (isinstance(options.groups, int) or hasattr(options.groups, "__index__")) or options.groups < 1:
        raise ValueError(f"groups must be a positive integer, got {options.groups!r}")
    return Settings(
        stride,
        (padding[0], padding[1]),
        dilation,
        operator.index(options.groups),
        options.activation or "none",
    )


def _check(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None, options: _Options
) -> tuple[Settings, tuple[int, ...]]:
    """The settings, and the result's shape."""
    check_dtype("input", x, PTX_TYPES)
    check_dtype("weight", weight, [x.dtype])
    check_config_type(launch.FAMILY, options.config)
    if x.dim() not in (3, 4):
        raise ValueError(f"input must have shape (N, C, H, W) or (C, H, W), got {tuple(x.shape)}")
    if weight.dim() != 4 or weight.shape[2] == 0 or weight.shape[3] == 0:
        raise ValueError(f"weight must have shape (out, in / groups, kH > 0, kW > 0), got {weight.shape}")
    settings, (outputs, inputs, *kernel) = _settings(weight.shape[2:], options), weight.shape
    if inputs * settings.groups != x.shape[-3] or outputs % settings.groups:
        raise ValueError(
            f"weight must have shape (a multiple of groups, {x.shape[-3]} / groups, kH, kW) for this input, "
            f"with groups={settings.groups}, got {tuple(weight.shape)}"
        )
    size = [
        output_size(x.shape[i], kernel[i], settings.stride[i], settings.padding[i], settings.dilation[i])
        for i in (-2, -1)
    ]
    if size[0] < 1 or size[1] < 1:
        raise ValueError(
            f"weight's kernel, {tuple(kernel)} with dilation {settings.dilation}, must fit in the padded "
            f"input, got an input of {tuple(x.shape)} and padding {options.padding!r}"
        )
    shape = (*x.shape[:-3], outputs, *size)
    if bias is not None:
        check_dtype("bias", bias, [x.dtype])
        check_shape("bias", bias, (outputs,))
    if out is not None:
        check_out(out, shape, [x.dtype])
    check_one_device(input=x, weight=weight, bias=bias, out=out)
    return settings, shape


def _new_result(x: Tensor, shape: Sequence[int], device: torch.device | str) -> Tensor:
    *batch, channels, height, width = shape
    within = (height * width, width, 1)
    if launch.memory_format(x) == torch.channels_last:
        within = (1, width * channels, channels)
    return x.new_empty_strided(shape, (*[channels * height * width] * len(batch), *within), device=device)


def _prepare(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None, options: _Options
) -> Prepared:
    settings, shape = _check(x, weight, bias, out, options)
    new = _new_result(x, shape, "meta")

    def fill_empty_sum(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        if bias is None:
            out.zero_()
        else:
            out.copy_(ACTIVATIONS[settings.activation](bias.view(-1, 1, 1)))

    def fill_by_reference(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        out.copy_(reference.conv2d(x, weight, bias, settings, torch.float32))

    if is_void(x) or is_void(weight):
        return Prepared.like(new, fill_empty_sum)
    if not x.is_cuda:
        return Prepared.like(new, fill_by_reference)
    return Prepared.like(
        new, launch.plan(x, weight, bias, new if out is None else out, settings, options.config)
    )


_run: Runner[_Options] = Runner(_prepare)


def _describe(c: explain.Call) -> explain.Request:
    x, weight, bias = map(_autocast, (c.input, c.weight, c.bias))
    settings, _ = _check(
        x, weight, bias, c.out, _Options(c.stride, c.padding, c.dilation, c.groups, c.activation)
    )
    return explain.Request(launch.FAMILY, launch.problem_of(x, weight, settings), x.device)


def _from_op(stride: list[int], padding: list[int] | None, dilation: list[int], *rest: Any) -> _Options:
    return _Options(tuple(stride), "same" if padding is None else tuple(padding), tuple(dilation), *rest)


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    return _new_result(x, _check(x, weight, bias, None, _from_op(*arguments[:-1]))[1], x.device)


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.arguments = inputs[3:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias = ctx.saved_tensors
    settings = _settings(weight.shape[2:], _from_op(*ctx.arguments[:-1]))
    if settings.activation != "none":
        # Worked out again, which spares the forward pass a second output.
        sums = _ops.functional(x, weight, bias, *ctx.arguments[:4], None, ctx.arguments[5])
        gradient = reference.ACTIVATION_GRADIENTS[settings.activation](gradient, sums)
    wanted = [*ctx.needs_input_grad[:2], bias is not None and ctx.needs_input_grad[2]]
    for_x, for_weight, for_bias = torch.ops.aten.convolution_backward(
        batched(gradient),
        settings.pad_unevenly(batched(x)),
        weight,
        [weight.shape[0]],
        settings.stride,
        settings.side_padding,
        settings.dilation,
        False,
        [0, 0],
        settings.groups,
        wanted,
    )
    for_x = settings.pad_unevenly(for_x, -1).reshape(x.shape) if wanted[0] else None
    return (
        for_x,
        for_weight if wanted[1] else None,
        for_bias if wanted[2] else None,
        *[None] * len(ctx.arguments),
    )


_ops = ops.OpPair(
    "conv2d",
    "Tensor input, Tensor weight, Tensor? bias",
    # No padding means "same".
    ["int[] stride", "int[]? padding", "int[] dilation", "int groups", "str? activation"],
    KernelConfig,
    lambda inputs, out, *options: _run(inputs, out, _from_op(*options)),
    _fake,
)
ops.define_backward(_ops.functional, _backward, _save_arguments)
explain.register(conv2d, _describe)
