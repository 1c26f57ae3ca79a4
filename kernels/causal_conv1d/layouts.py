"""What the strides and alignment of a call's tensors allow. All are (rows, channels, tokens)."""

import math

from torch import Tensor

from ...runtime.arguments import PTX_TYPES, is_aligned, is_dense
from .config import VECTOR_BYTES, Problem
from .geometry import Rolling, State, Variant


def _has_channel_vectors(tensor: Tensor, channels: int) -> bool:
    by_token = tensor.transpose(1, 2)
    return is_dense(by_token, 1) and is_aligned(by_token, min(channels * tensor.itemsize, VECTOR_BYTES))


def _most_channels(*tensors: Tensor) -> int:
    most = math.gcd(VECTOR_BYTES // tensors[0].itemsize, tensors[0].shape[1])
    while most > 1 and not all(_has_channel_vectors(tensor, most) for tensor in tensors):
        most //= 2
    return most


def tile_problem(weight: Tensor, silu: bool, *tensors: Tensor, varlen: bool = False) -> Problem:
    """`tensors` are x and those of its shape."""
    (batch, channels, length), items = tensors[0].shape, VECTOR_BYTES // tensors[0].itemsize
    if length == 1 or any(tensor.stride(2) != 1 for tensor in tensors):
        layout, vector = "last", _most_channels(*tensors)
    elif length % items == 0 and all(is_aligned(tensor, VECTOR_BYTES) for tensor in tensors):
        layout, vector = "first", math.gcd(4, channels)
    else:
        layout, vector = "ragged", 1 if channels % items else math.gcd(4, channels // items)
    dtype = PTX_TYPES[tensors[0].dtype]
    return Problem(batch * length, channels, weight.shape[1], dtype, layout, vector, silu, varlen)


def _state(tensor: Tensor, channels: int, in_registers: bool) -> State:
    """`in_registers` says that a thread loads or stores all of its channels' columns at once."""
    run = channels * tensor.shape[2] * tensor.itemsize
    if run and _has_channel_vectors(tensor, channels):
        return State(PTX_TYPES[tensor.dtype], "last")
    packed = (
        run and in_registers and is_dense(tensor, 2) and is_aligned(tensor, math.gcd(VECTOR_BYTES, run), 2)
    )
    return State(PTX_TYPES[tensor.dtype], "first" if packed else "ragged")


def rolling_of(mode: str, old: Tensor, new: Tensor, width: int, channels: int) -> Rolling:
    columns = min(new.shape[2], width) if mode == "shift" else width - 1
    longer = mode == "shift" and new.shape[2] > columns
    old_state, new_state = (_state(tensor, channels, mode == "shift" and not longer) for tensor in (old, new))
    return Rolling(mode, old_state, new_state, columns, longer)


def with_rolling(v: Variant, mode: str, old: Tensor, new: Tensor) -> Variant:
    return v._replace(rolling=rolling_of(mode, old, new, v.width, v.state_channels))


def update_problem(weight: Tensor, silu: bool, x: Tensor, y: Tensor, states: Tensor, mode: str) -> Problem:
    vector, width = _most_channels(x, y), weight.shape[1]
    layout = rolling_of(mode, states, states, width, vector).old.layout
    return Problem(len(x), x.shape[1], width, PTX_TYPES[x.dtype], layout, vector, silu)
