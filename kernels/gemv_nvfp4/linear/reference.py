"""The linear layer in plain torch."""

import torch
from torch import Tensor

from ..reference import PIECE_ELEMENTS, decode


def linear(x: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor, bias: Tensor | None) -> Tensor:
    """(tokens, N), in float64, which no autocast or precision flag affects."""
    n, k = data.shape[0], x.shape[1]
    x, result = x.double(), x.new_empty((x.shape[0], n), dtype=torch.float64)
    rows = max(1, PIECE_ELEMENTS // max(k, 1))
    for piece in (slice(first, first + rows) for first in range(0, n, rows)):
        result[:, piece] = x @ decode(data[piece].view(torch.uint8), scales[piece]).double().T
    result *= global_scale.reshape(-1)
    return result if bias is None else result + bias
