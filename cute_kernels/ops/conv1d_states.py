"""`causal_conv1d_update` and `causal_conv1d_varlen`: the causal convolutions that update a pool of states."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.causal_conv1d import families, launch, layouts, reference
from ..kernels.causal_conv1d.config import KernelConfig
from ..runtime import ops
from ..runtime.arguments import INDEX_DTYPES, PTX_TYPES, check_dtype, check_one_device, check_out, is_void
from ..runtime.family import config_from_ints, config_to_ints
from ..runtime.runner import Prepared, Runner
from . import explain
from .conv1d import check_filter, check_optional

_mark_changed = torch.autograd.graph.increment_version


class _Options(NamedTuple):
    # "varlen", or how an update rolls its states: "shift", "ring" or "draft".
    mode: str
    activation: str | None
    pad_slot: int
    config: KernelConfig | None


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    num_accepted_tokens: Tensor | None = None,
    pad_slot_id: int = -1,
    out: Tensor | None = None,
    config: KernelConfig | None = None,
) -> Tensor:
    """The convolution of x, (B, D) or (B, D, L), after the inputs in `conv_state`, which it updates.

    A state holds the last S inputs, newest last. With `cache_seqlens` it is a ring, written from
    `cache_seqlens % S` on. With `num_accepted_tokens`, the history starts at that column less one.
    """
    mode, positions = _update_mode(cache_seqlens, num_accepted_tokens)
    # Torch's guards never match a tensor that is given twice.
    tensors = (
        x.detach() if out is x and isinstance(x, Tensor) else x,
        weight,
        bias,
        conv_state,
        conv_state_indices,
        positions,
    )
    return _call(tensors, out, (mode, activation, pad_slot_id, config))


def causal_conv1d_varlen(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | None = None,
    *,
    pad_slot_id: int = -1,
    out: Tensor | None = None,
    config: KernelConfig | None = None,
) -> Tensor:
    """The convolution of the sequences packed in x, (D, tokens). Each leaves its last inputs in its slot."""
    tensors = x, weight, bias, conv_states, cache_indices, query_start_loc, has_initial_state
    return _call(tensors, out, ("varlen", activation, pad_slot_id, config))


def _update_mode(cache_seqlens: Tensor | None, accepted: Tensor | None) -> tuple[str, Tensor | None]:
    if accepted is None:
        return "shift" if cache_seqlens is None else "ring", cache_seqlens
    if cache_seqlens is not None:
        raise ValueError("cache_seqlens must be None with num_accepted_tokens, whose states are not rings")
    return "draft", accepted


def _call(tensors: tuple[Any, ...], out: Tensor | None, options: tuple[Any, ...]) -> Tensor:
    result: Tensor | None = _run.shortcut(tensors, out, options)
    if result is not None:
        _mark_changed(tensors[3])
        return result
    _check(tensors, out, _Options(*options))
    (x, weight, bias, states, *indices), (mode, activation, pad_slot, config) = tensors, options
    name = "causal_conv1d_varlen" if mode == "varlen" else "causal_conv1d_update"
    if ops.wants_gradient(x, states):
        raise RuntimeError(f"{name} updates states in place, but they or x require grad; use torch.no_grad()")
    if out is not None:
        ops.check_no_gradient(name, weight, bias, out)
    result = torch.empty_like(x) if out is None else out
    with torch.no_grad():
        ints = None if config is None else config_to_ints(config)
        _roll_op(x, weight, bias, states, *[*indices, None][:3], result, mode, activation, pad_slot, ints)
    return _without_backward(result, weight, bias) if ops.wants_gradient(weight, bias) else result


def _check_states(name: str, states: Tensor, slots: int | None, channels: int, columns: int) -> None:
    """With `slots`, there are no indices, so it needs so many."""
    check_dtype(name, states, PTX_TYPES)
    shape = tuple(states.shape)
    if len(shape) != 3 or shape[0] < (slots or 0) or shape[1] != channels or shape[2] < columns:
        first = "slots" if slots is None else f"at least {slots}"
        raise ValueError(f"{name} must have shape ({first}, {channels}, at least {columns}), got {shape}")
    check_out(states, shape, PTX_TYPES, name)


def _check_update(tensors: tuple[Any, ...], o: _Options) -> dict[str, Tensor | None]:
    x, weight, bias, states, slots, positions = tensors
    channels, width = check_filter(x, {2: "(B, D)", 3: "(B, D, L)"}, weight, bias, o.activation, o.config)
    batch, length = x.shape[0], x.shape[2] if x.dim() == 3 else 1
    columns = {"shift": width - 1, "ring": max(width - 1, 1), "draft": max(width - 2 + length, width - 1, 1)}
    _check_states("conv_state", states, batch if slots is None else None, channels, columns[o.mode])
    indices = {
        "conv_state_indices": slots,
        "cache_seqlens" if o.mode == "ring" else "num_accepted_tokens": positions,
    }
    for name, tensor in indices.items():
        check_optional(name, tensor, INDEX_DTYPES, (batch,))
    return {"conv_state": states, **indices}


def _check_varlen(tensors: tuple[Any, ...], o: _Options) -> dict[str, Tensor | None]:
    x, weight, bias, states, slots, starts, flags = tensors
    channels, width = check_filter(x, {2: "(D, tokens)"}, weight, bias, o.activation, o.config)
    check_dtype("query_start_loc", starts, INDEX_DTYPES)
    if starts.dim() != 1 or starts.shape[0] == 0:
        raise ValueError(f"query_start_loc must have shape (sequences + 1,), got {tuple(starts.shape)}")
    sequences = starts.shape[0] - 1
    _check_states("conv_states", states, sequences if slots is None else None, channels, width - 1)
    check_optional("cache_indices", slots, INDEX_DTYPES, (sequences,))
    check_optional("has_initial_state", flags, (torch.bool, torch.uint8), (sequences,))
    return {
        "conv_states": states,
        "query_start_loc": starts,
        "cache_indices": slots,
        "has_initial_state": flags,
    }


def _check(tensors: tuple[Any, ...], out: Tensor | None, o: _Options) -> None:
    x, weight, bias = tensors[:3]
    others = (_check_varlen if o.mode == "varlen" else _check_update)(tensors, o)
    if not isinstance(o.pad_slot, int | torch.SymInt) or abs(o.pad_slot) >= 2**63:
        raise ValueError(f"pad_slot_id must be an integer, got {o.pad_slot!r}")
    if out is not None:
        check_out(out, x.shape, [x.dtype])
    check_one_device(x=x, weight=weight, bias=bias, **others, out=out)


def _as_rows(tensor: Tensor, mode: str) -> Tensor:
    return tensor[None] if mode == "varlen" else tensor[..., None] if tensor.dim() == 2 else tensor


def _by_reference(o: _Options, x: Tensor, *rest: Any) -> None:
    compute: Callable[..., Tensor] = reference.varlen if o.mode == "varlen" else reference.update
    options = [o.mode] * (o.mode != "varlen"), o.activation is not None, o.pad_slot
    _as_rows(rest[-1], o.mode).copy_(compute(_as_rows(x, o.mode), *rest[:-1], *options[0], *options[1:]))


def _prepare(*arguments: Any) -> Prepared:
    tensors, out, o = arguments[:-2], arguments[-2], _Options(*arguments[-1])
    _check(tensors, out, o)
    x, weight, bias, *rest = tensors
    new = torch.empty_like(x, device="meta")
    if is_void(x):
        return Prepared.like(new, lambda *_: None)
    if not x.is_cuda:
        return Prepared.like(new, functools.partial(_by_reference, o))
    rows, y = _as_rows(x, o.mode), _as_rows(new if out is None else out, o.mode)
    operands = launch.Operands(rows, weight, bias, y, o.activation is not None, o.config)
    if o.mode == "varlen":
        return Prepared.like(
            new, launch.plan_packed(operands, rest[0], rest[1], rest[2], rest[3], o.pad_slot)
        )
    fill = launch.plan_update(operands, rest[0], rest[1], rest[2], o.mode, o.pad_slot)
    return Prepared.like(new, fill)._replace(in_place=rows.stride() == y.stride())


_run: Runner[Any] = Runner(_prepare)


def _request(tensors: tuple[Any, ...], out: Tensor | None, o: _Options) -> explain.Request:
    _check(tensors, out, o)
    x, weight, silu = tensors[0], tensors[1], o.activation is not None
    rows, y = (
        _as_rows(x, o.mode),
        _as_rows(torch.empty_like(x, device="meta") if out is None else out, o.mode),
    )
    if o.mode == "varlen":
        return explain.Request(
            families.FORWARD, layouts.tile_problem(weight, silu, rows, y, varlen=True), x.device
        )
    return explain.Request(
        families.UPDATE, layouts.update_problem(weight, silu, rows, y, tensors[3], o.mode), x.device
    )


def _describe_update(c: explain.Call) -> explain.Request:
    mode, positions = _update_mode(c.cache_seqlens, c.num_accepted_tokens)
    tensors = c.x, c.weight, c.bias, c.conv_state, c.conv_state_indices, positions
    return _request(tensors, c.out, _Options(mode, c.activation, c.pad_slot_id, None))


def _describe_varlen(c: explain.Call) -> explain.Request:
    tensors = c.x, c.weight, c.bias, c.conv_states, c.cache_indices, c.query_start_loc, c.has_initial_state
    return _request(tensors, c.out, _Options("varlen", c.activation, c.pad_slot_id, None))


def _run_op(*args: Any) -> None:
    _run(
        args[: 7 if args[8] == "varlen" else 6],
        args[7],
        (*args[8:11], config_from_ints(KernelConfig, args[11])),
    )
    _mark_changed(args[3])


_roll_op = ops.define(
    "causal_conv1d_roll(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) states, Tensor? slots, "
    "Tensor? positions, Tensor? flags, Tensor(b!) out, str kind, str? activation, SymInt pad_slot, "
    "int[]? config) -> ()",
    _run_op,
    lambda *_: None,
)
# An op that changes its arguments can't have a backward, not even one that raises.
_without_backward = ops.define(
    "causal_conv1d_result(Tensor y, Tensor weight, Tensor? bias) -> Tensor",
    lambda y, *_: y.clone(),
    lambda y, *_: torch.empty_like(y),
)
ops.refuse_backward(_without_backward, "a causal_conv1d that updates states")
explain.register(causal_conv1d_update, _describe_update)
explain.register(causal_conv1d_varlen, _describe_varlen)
