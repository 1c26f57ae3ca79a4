"""`causal_conv1d_fn`: a causal depthwise convolution of whole rows, and its gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.causal_conv1d import families, launch, layouts, reference
from ..kernels.causal_conv1d.config import KernelConfig
from ..runtime import ops
from ..runtime.arguments import INDEX_DTYPES, PTX_TYPES, check_dtype, check_one_device, check_out, check_shape
from ..runtime.family import config_from_ints, config_to_ints
from ..runtime.runner import Prepared, Runner
from ..runtime.selection import check_config_type
from . import explain
from .conv1d_gradients import gradients_op

ACTIVATIONS = (None, "silu", "swish")


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    config: KernelConfig | None = None,
) -> Any:
    """`y[b, d, t] = bias[d] + sum_k weight[d, k] * x[b, d, t - W + 1 + k]`, and then the activation.

    Before a row's start come its `initial_states`, or zeros. A tap counts only where its `seq_idx` equals the
    output's. With `return_final_states`, the result is y and each row's last W - 1 inputs.
    """
    tensors, final_dtype = (x, weight, bias, seq_idx, initial_states), None
    if return_final_states:
        source = next(t for t in (final_states_out, initial_states, x, 0) if t is not None)
        final_dtype = getattr(source, "dtype", torch.float32)
    if final_states_out is None:
        result = _run.shortcut((*tensors, None), None, (activation, final_dtype, config))
        if result is not None:
            return result
    _check(*tensors, final_states_out if return_final_states else None, (activation, final_dtype, config))
    if final_states_out is not None and initial_states is not None and ops.wants_gradient(*tensors):
        tensors = *tensors[:4], initial_states.clone()  # Backward needs them, and they may be overwritten.
    y, final = _conv_op(*tensors, activation, final_dtype, None if config is None else config_to_ints(config))
    if not return_final_states:
        return y
    # A copy is right even where `final_states_out` is `initial_states`, which other threads read.
    return y, final if final_states_out is None else final_states_out.copy_(final)


def check_filter(
    x: Tensor, dims: dict[int, str], weight: Tensor, bias: Tensor | None, activation: object, config: object
) -> tuple[int, int]:
    """`dims` names x's dimensions for each rank that it may have. Returns the channels and the width."""
    check_dtype("x", x, PTX_TYPES)
    check_dtype("weight", weight, PTX_TYPES)
    if x.dim() not in dims:
        raise ValueError(f"x must have shape {' or '.join(dims.values())}, got {tuple(x.shape)}")
    channels = x.shape[0 if dims[x.dim()].startswith("(D") else 1]
    if weight.dim() != 2 or weight.shape[0] != channels or weight.shape[1] == 0:
        raise ValueError(f"weight must have shape ({channels}, W) with W >= 1, got {tuple(weight.shape)}")
    check_optional("bias", bias, PTX_TYPES, (channels,))
    if activation not in ACTIVATIONS:
        raise ValueError(f'activation must be None, "silu" or "swish", got {activation!r}')
    check_config_type(families.FORWARD, config)
    return channels, weight.shape[1]


def check_optional(name: str, tensor: Tensor | None, dtypes: Any, shape: tuple[int, ...]) -> None:
    if tensor is not None:
        check_dtype(name, tensor, dtypes)
        check_shape(name, tensor, shape)


def _check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial: Tensor | None,
    final: Tensor | None,
    options: tuple[Any, ...],
) -> None:
    activation, final_dtype, config = options
    channels, width = check_filter(x, {3: "(B, D, L)"}, weight, bias, activation, config)
    check_optional("seq_idx", seq_idx, INDEX_DTYPES, (x.shape[0], x.shape[2]))
    check_optional("initial_states", initial, PTX_TYPES, (x.shape[0], channels, width - 1))
    if final is not None:
        check_out(final, (x.shape[0], channels, width - 1), PTX_TYPES, "final_states_out")
    if seq_idx is not None and final_dtype is not None:
        raise ValueError(
            "return_final_states must be False with seq_idx; causal_conv1d_varlen gives such states"
        )
    check_one_device(
        x=x, weight=weight, bias=bias, seq_idx=seq_idx, initial_states=initial, final_states_out=final
    )


def _new_states(x: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], columns, x.shape[1]), dtype=dtype).transpose(1, 2)


def _plan(tensors: tuple[Any, ...], y: Tensor, options: tuple[Any, ...]) -> Callable[..., None]:
    (x, weight, bias, seq_idx, initial), (activation, final_dtype, config) = tensors, options
    final, silu = final_dtype and _new_states(y, weight.shape[1] - 1, final_dtype), activation is not None

    def by_reference(*tensors: Any) -> None:
        x, weight, bias, seq_idx, initial, final, y = tensors
        y.copy_(reference.convolve(x, weight, bias, seq_idx, initial, silu))
        if final is not None:
            final.copy_(reference.last_inputs(x, initial, final.shape[2]))

    if x.is_meta or (x.numel() == 0 and (final is None or final.numel() == 0)):
        return lambda *_: None
    if not x.is_cuda:
        return by_reference
    return launch.plan_rows(launch.Operands(x, weight, bias, y, silu, config), seq_idx, initial, final)


def _prepare(*arguments: Any) -> Prepared:
    x, weight, bias, seq_idx, initial, _, _, options = arguments
    tensors = x, weight, bias, seq_idx, initial
    _check(*tensors, None, options)
    y, columns, final_dtype = torch.empty_like(x, device="meta"), weight.shape[1] - 1, options[1]
    fill = _plan(tensors, y, options)
    if final_dtype is None:
        return Prepared.like(y, fill)
    fill = launch.of_tensors(fill)

    def with_final(*tensors: Any) -> tuple[Tensor, Tensor]:
        final = _new_states(tensors[0], columns, final_dtype)
        fill(*tensors[:5], final, tensors[6])
        return tensors[6], final

    return Prepared.like(y, with_final)._replace(several=True)


_run: Runner[Any] = Runner(_prepare)


def _run_op(*args: Any) -> tuple[Tensor, Tensor]:
    result: Any = _run((*args[:5], None), None, (*args[5:7], config_from_ints(KernelConfig, args[7])))
    return (result, args[0].new_empty(0)) if args[6] is None else result


def _fake_op(x: Tensor, weight: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), x.new_empty(0) if args[4] is None else _new_states(
        x, weight.shape[1] - 1, args[4]
    )


def _describe(c: explain.Call) -> explain.Request:
    _check(c.x, c.weight, c.bias, c.seq_idx, c.initial_states, None, (c.activation, None, None))
    y = torch.empty_like(c.x, device="meta")
    return explain.Request(
        families.FORWARD, layouts.tile_problem(c.weight, c.activation is not None, c.x, y), c.x.device
    )


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.silu, ctx.has_final = inputs[5] is not None, inputs[6] is not None


def _backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
    x, _, bias, _, initial = tensors = ctx.saved_tensors
    dx, dweight, dbias, dinitial = gradients_op(*tensors, dy, ctx.silu)
    if ctx.has_final:
        # The final states are copies of x's last tokens, and of the initial states' if x is too short.
        length, columns = x.shape[2], dfinal.shape[2]
        copied = torch.sym_min(length, columns)
        dx[..., length - copied :] += dfinal[..., columns - copied :]
        if initial is not None:
            dinitial[..., copied:] += dfinal[..., : columns - copied]
    return (
        dx,
        dweight,
        None if bias is None else dbias,
        None,
        None if initial is None else dinitial,
        None,
        None,
        None,
    )


_conv_op = ops.define(
    "causal_conv1d(Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? initial_states, "
    "str? activation, ScalarType? final_dtype, int[]? config) -> (Tensor, Tensor)",
    _run_op,
    _fake_op,
)
ops.define_backward(_conv_op, _backward, _save_arguments)
explain.register(causal_conv1d_fn, _describe)
