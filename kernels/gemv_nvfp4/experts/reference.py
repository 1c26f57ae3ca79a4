"""The experts' products in plain torch."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..linear import reference

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def row_scales(data: Tensor, global_scale: Tensor) -> Tensor:
    """(E, N), as a view."""
    return (global_scale.reshape(()) if global_scale.numel() == 1 else global_scale).expand(data.shape[:2])


def _product(x: Tensor, weight: Sequence[Tensor], expert: int, bias: Tensor | None = None) -> Tensor:
    data, scales, global_scale = weight
    own = None if bias is None else bias[expert]
    return reference.linear(x, data[expert], scales[expert], row_scales(data, global_scale)[expert], own)


def groups(offsets: Tensor, rows: int) -> list[tuple[int, slice]]:
    """The experts that have rows. An offset that is out of range stands for the end."""
    bounds = itertools.pairwise(offset if 0 <= offset < rows else rows for offset in offsets.tolist())
    return [(expert, slice(start, stop)) for expert, (start, stop) in enumerate(bounds) if start < stop]


def grouped_linear(
    rows: Tensor, weight: Sequence[Tensor], offsets: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    for expert, own in groups(offsets, len(rows)):
        out[own] = _product(rows[own], weight, expert, bias)


def moe_mlp(
    x: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    ids: Tensor,
    weights: Tensor,
    activation: str,
) -> Tensor:
    """In float64, but for the gated values, which are rounded to the dtype of x."""
    result = torch.zeros_like(x, dtype=torch.float64)
    for expert in ids[(ids >= 0) & (ids < len(down[0]))].unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = _product(x[tokens], gate_up, expert).chunk(2, 1)
        gated = (ACTIVATIONS[activation](gate) * up).to(x.dtype)
        result.index_add_(0, tokens, _product(gated, down, expert) * weights[tokens, choices, None])
    return result
