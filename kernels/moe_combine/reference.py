"""Dispatch and combine in plain torch."""

import torch
from torch import Tensor

from .config import FP8_LARGEST, FP8_SMALLEST_RANGE


def sort(ids: Tensor, experts: int, align: int) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets, the counts and the slots."""
    keys = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten().long()
    ordered, order = keys.sort(stable=True)
    counts = keys.bincount(minlength=experts + 1)
    sizes = (counts + align - 1) // align * align
    offsets, starts = sizes.cumsum(0) - sizes, counts.cumsum(0) - counts
    rows = torch.arange(len(keys), device=ids.device) + (offsets - starts)[ordered]
    slots = torch.empty_like(keys).scatter_(0, order, torch.where(ordered < experts, rows, -1))
    return offsets.int(), counts[:-1].int(), slots.view(ids.shape).int()


def as_bits(tensor: Tensor) -> Tensor:
    """In a dtype that torch can index and send."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def scatter(tensor: Tensor, slots: Tensor, rows: Tensor) -> None:
    token, choice = (slots >= 0).nonzero(as_tuple=True)
    as_bits(rows).zero_()[slots[token, choice]] = as_bits(tensor)[token]


def combine(
    rows: Tensor,
    slots: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    residual: Tensor | None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Summed and returned in `dtype`."""
    total = rows.new_zeros((len(slots), rows.shape[1]), dtype=dtype)
    if residual is not None:
        total += residual
    for choice, column in enumerate(slots.T):
        (tokens,) = ((column >= 0) & (column < len(rows))).nonzero(as_tuple=True)
        terms = as_bits(rows)[column[tokens]].view(rows.dtype).to(dtype)
        if scales is not None:
            factors = scales[column[tokens]].unsqueeze(-1)
            terms = (terms.unflatten(1, (*scales.shape[1:], -1)) * factors).flatten(1)
        total[tokens] += terms if weights is None else terms * weights[tokens, choice, None].to(dtype)
    return total


def quantize(rows: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """As e4m3, and an fp32 scale for each `group` of a row."""
    groups = rows.float().unflatten(1, (-1, group))
    scales = groups.abs().amax(-1).clamp(min=FP8_SMALLEST_RANGE) / FP8_LARGEST
    return (groups * scales.reciprocal()[..., None]).flatten(1).to(torch.float8_e4m3fn), scales
