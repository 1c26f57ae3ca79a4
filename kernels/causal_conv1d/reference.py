"""The causal convolutions in plain torch. They compute in, and return, `dtype`."""

from collections.abc import Iterator

import torch
from torch import Tensor


def _extended(x: Tensor, initial: Tensor | None, halo: int, dtype: torch.dtype) -> Tensor:
    before = x.new_zeros(*x.shape[:2], halo) if initial is None else initial
    return torch.cat([before.to(dtype), x.to(dtype)], 2)


def _taps(x: Tensor, width: int, seq_idx: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    """Each tap's part of the extended x, and the outputs for which it counts."""
    length = x.shape[2]
    ids = x.new_zeros(1, 1, length) if seq_idx is None else seq_idx[:, None]
    for k in range(width):
        earlier = ids[..., (torch.arange(length, device=x.device) + k - width + 1).clamp(min=0)]
        yield slice(k, k + length), (earlier == ids) & (ids >= 0)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial: Tensor | None,
    silu: bool,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    width, y = weight.shape[1], x.new_zeros(x.shape, dtype=dtype)
    extended = _extended(x, initial, width - 1, dtype)
    if bias is not None:
        y += bias[:, None]
    for k, (part, counts) in enumerate(_taps(x, width, seq_idx)):
        y += (extended[..., part] * weight[:, k, None]).where(counts, 0)
    return (torch.nn.functional.silu(y) if silu else y).where(counts, 0)


def last_inputs(x: Tensor, initial: Tensor | None, columns: int) -> Tensor:
    tail = x[..., max(x.shape[2] - columns, 0) :]
    return _extended(tail, initial, columns, torch.float32)[..., tail.shape[2] :]


def gradients(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial: Tensor | None,
    silu: bool,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of x, the weight, the bias and the initial states."""
    width, slopes = weight.shape[1], dy.to(dtype)
    if silu:
        sums = convolve(x, weight, bias, seq_idx, initial, False, dtype)
        slopes = slopes * sums.sigmoid() * (1 + sums * (1 - sums.sigmoid()))
    extended = _extended(x, initial, width - 1, dtype)
    spread, dweight = torch.zeros_like(extended), weight.new_empty(weight.shape, dtype=dtype)
    for k, (part, counts) in enumerate(_taps(x, width, seq_idx)):
        spread[..., part] += (slopes * weight[:, k, None]).where(counts, 0)
        dweight[:, k] = (slopes * extended[..., part]).where(counts, 0).sum((0, 2))
    return spread[..., width - 1 :], dweight, slopes.where(counts, 0).sum((0, 2)), spread[..., : width - 1]


def _slots(indices: Tensor | None, count: int, states: Tensor, pad_slot: int) -> list[int | None]:
    if indices is None:
        return list(range(count))
    return [slot if 0 <= slot < len(states) and slot != pad_slot else None for slot in indices.tolist()]


def update(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    indices: Tensor | None,
    positions: Tensor | None,
    mode: str,
    silu: bool,
    pad_slot: int,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """x is (rows, channels, tokens). It updates `states`."""
    halo, length, columns = weight.shape[1] - 1, x.shape[2], states.shape[2]
    y = x.new_zeros(x.shape, dtype=dtype)
    for row, slot in enumerate(_slots(indices, len(x), states, pad_slot)):
        position = 0 if positions is None else int(positions[row])
        if (
            slot is None
            or not 0 <= position < 2**31
            or (mode == "draft" and not 1 <= position <= columns - halo + 1)
        ):
            continue
        state, tokens = states[slot, None], x[row, None]
        first = position - 1 if mode == "draft" else position - halo
        history = state[..., [(first + j) % columns for j in range(halo)]]
        y[row] = convolve(tokens, weight, bias, None, history, silu, dtype)[0]
        if mode == "shift":
            state.copy_(last_inputs(tokens, state, columns))
        elif mode == "draft":
            state[..., : halo + length - 1] = _extended(tokens, history, halo, dtype)[..., 1:]
        else:
            for t in range(length):
                state[..., (position + t) % columns] = tokens[..., t]
    return y


def varlen(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    indices: Tensor | None,
    starts: Tensor,
    flags: Tensor | None,
    silu: bool,
    pad_slot: int,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """x is (1, channels, tokens). It updates `states`."""
    y, halo, columns = x.new_zeros(x.shape, dtype=dtype), weight.shape[1] - 1, states.shape[2]
    bounds = [start if start >= 0 else x.shape[2] for start in starts.tolist()]
    for i, slot in enumerate(_slots(indices, len(bounds) - 1, states, pad_slot)):
        tokens = x[..., bounds[i] : bounds[i + 1]]
        if slot is not None and tokens.shape[2]:
            old = states[slot, None] if flags is not None and flags[i] else None
            history = None if old is None else old[..., columns - halo :]
            y[..., bounds[i] : bounds[i + 1]] = convolve(tokens, weight, bias, None, history, silu, dtype)
            states[slot] = last_inputs(tokens, old, columns)[0]
    return y
