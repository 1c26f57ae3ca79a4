"""gemv in plain torch, in float64."""

import torch
from torch import Tensor

from .config import BLOCK
from .operands import Operands

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# How many values are decoded at a time, which bounds the memory taken.
PIECE_ELEMENTS = 1 << 24


def decode(data: Tensor, scales: Tensor) -> Tensor:
    """(..., K/2) and (..., K/16) bytes as (..., K) fp32 values, which hold them exactly."""
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device=data.device)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.cartesian_prod(values, values).flip(1)  # By byte; the low nibble comes first.
    blocks = pairs[data.int()].reshape(*scales.shape, BLOCK)
    return (blocks * scales.view(torch.float8_e4m3fn).float()[..., None]).flatten(-2)


def plain_scales(operands: Operands) -> tuple[Tensor, Tensor]:
    """(L, M, K/16) and (L, K/16), without the swizzled layout's padding."""
    a, _, sfa, sfb = operands
    if operands.sfa_swizzled:
        sfa = sfa.permute(0, 1, 4, 3, 2, 5).flatten(4).flatten(1, 3)
    blocks = 2 * a.shape[2] // BLOCK
    return sfa[:, : a.shape[1], :blocks], sfb.flatten(1)[:, :blocks]


def gemv(operands: Operands) -> Tensor:
    """(L, M), before alpha."""
    a, b = operands.a, operands.b
    sfa, sfb = plain_scales(operands)
    batch, m, half_k = a.shape
    result = a.new_empty((batch, m), dtype=torch.float64)
    piece_rows = max(1, PIECE_ELEMENTS // max(2 * half_k, 1))
    piece_batches = max(1, piece_rows // max(m, 1))
    for first_batch in range(0, batch, piece_batches):
        batches = slice(first_batch, first_batch + piece_batches)
        vectors = decode(b[batches], sfb[batches]).double()
        for first_row in range(0, m, piece_rows):
            piece = batches, slice(first_row, first_row + piece_rows)
            result[piece] = (decode(a[piece], sfa[piece]).double() @ vectors[..., None])[..., 0]
    return result
