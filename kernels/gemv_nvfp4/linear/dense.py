"""For many tokens: dequantize a slab of the weights at a time, and let cuBLAS multiply."""

import torch
from torch import Tensor

from ....runtime.family import ceil_div
from ..config import BLOCK
from ..convert.launch import plan_conversion

SCRATCH_BYTES = 256 * 2**20


class Slabs:
    """Splits the weights along N (`dim` 0) or K (1), so that each slab gives whole columns of a product."""

    def __init__(
        self, data: Tensor, scales: Tensor, global_scale: Tensor, dtype: torch.dtype, dim: int
    ) -> None:
        shape = (data.shape[0], 2 * data.shape[1])
        # cuBLAS is fastest on multiples of 128.
        most = max(SCRATCH_BYTES // (2 * shape[1 - dim]) // 128 * 128, BLOCK)
        length = min(most, 128 * ceil_div(shape[dim], 128 * ceil_div(shape[dim], most)))
        self._dim, self._dtype = dim, dtype
        self._elements = min(length, shape[dim]) * shape[1 - dim]
        self._slabs = []
        for first in range(0, shape[dim], length):
            span = slice(first, min(first + length, shape[dim]))
            parts = self._parts(span, data, scales, global_scale)
            dense = torch.empty(parts[0].shape[0], 2 * parts[0].shape[1], dtype=dtype, device="meta")
            self._slabs.append((span, dense.shape, plan_conversion("dequantize", dense, *parts)))

    def _parts(
        self, span: slice, data: Tensor, scales: Tensor, global_scale: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self._dim == 0:
            return data[span], scales[span], global_scale if global_scale.numel() == 1 else global_scale[span]
        return (
            data[:, span.start // 2 : span.stop // 2],
            scales[:, span.start // BLOCK : span.stop // BLOCK],
            global_scale,
        )

    def multiply(
        self, x: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor, bias: Tensor | None, out: Tensor
    ) -> None:
        """`x @ weights.T + bias` if split along N, and `x @ weights` if along K. Both are 2-D."""
        scratch = torch.empty(self._elements, dtype=self._dtype, device=x.device)
        for span, shape, dequantize in self._slabs:
            slab = scratch[: shape.numel()].view(shape)
            dequantize(slab, *self._parts(span, data, scales, global_scale))
            right = slab.T if self._dim == 0 else slab
            if bias is None:
                torch.mm(x, right, out=out[:, span])
            else:
                torch.addmm(bias[span], x, right, out=out[:, span])
