"""Quantizing and dequantizing in plain torch. The kernels give these same bits.

Each function takes a stack of matrices (E, N, ...), and global scales that broadcast to (E, N).
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..config import BLOCK
from ..reference import E2M1_MAGNITUDES, PIECE_ELEMENTS, decode
from .geometry import NVFP4_MAX


def _pieces(dense: Tensor) -> Iterator[tuple[int, slice]]:
    rows = max(1, PIECE_ELEMENTS // dense.shape[2])
    return ((e, slice(n, n + rows)) for e in range(dense.shape[0]) for n in range(0, dense.shape[1], rows))


def default_global_scale(dense: Tensor, global_scale: Tensor) -> None:
    """Maps each matrix's largest magnitude to the largest that NVFP4 has. A matrix of zeros gets 1."""
    largest = torch.maximum(dense.amax((1, 2)), -dense.amin((1, 2))).float()
    # On a GPU, torch divides by a Python number by multiplying with its reciprocal.
    scale = largest / torch.full_like(largest, NVFP4_MAX)
    global_scale.view(-1).copy_(torch.where(scale == 0, 1.0, scale))


def quantize(dense: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor) -> None:
    """In fp32, rounding to nearest even and saturating. A block whose step is 0 or not finite gets zeros."""
    for piece in _pieces(dense):
        blocks, factor = dense[piece].float().unflatten(-1, (-1, BLOCK)), global_scale[piece][:, None]
        wanted = blocks.abs().amax(-1) / (6 * factor)
        scale = wanted.clamp(-448, 448).to(torch.float8_e4m3fn)
        step = (scale.float() * factor)[..., None]
        sizes = (blocks / step).abs()
        codes = 8 * blocks.signbit().to(torch.uint8)
        for code in range(1, 8):
            midpoint = (E2M1_MAGNITUDES[code - 1] + E2M1_MAGNITUDES[code]) / 2
            codes += sizes > midpoint if code % 2 else sizes >= midpoint
        codes = torch.where((step > 0) & step.isfinite(), codes, 0).flatten(-2)
        data[piece] = codes[:, 0::2] | codes[:, 1::2] << 4
        scales[piece] = torch.where(wanted.isnan(), 0x7F, scale.view(torch.uint8))


def dequantize(dense: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor) -> None:
    for piece in _pieces(dense):
        dense[piece] = decode(data[piece], scales[piece]) * global_scale[piece][:, None]
