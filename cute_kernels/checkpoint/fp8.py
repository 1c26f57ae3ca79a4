"""The FP8 layers of a mixed checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .files import Stored
from .layers import Layer

# Block FP8 and MXFP8, for a checkpoint that doesn't declare its own.
_USUAL_BLOCKS = ((128, 128), (1, 32))


@dataclass(frozen=True)
class FP8Weight:
    data: Tensor
    # fp32, one for each block. The last block of a row or column may be short.
    scales: Tensor
    block: tuple[int, int]

    def dequantize(self) -> Tensor:
        """In fp32."""
        (n, k), (rows, columns) = self.data.shape, self.block
        scales = self.scales.repeat_interleave(rows, 0)[:n]
        if scales.shape[1] > 1:
            scales = scales.repeat_interleave(columns, 1)[:, :k]
        return self.data.float().mul_(scales)


def read_fp8(stored: Stored, layer: Layer, declared_blocks: Sequence[tuple[int, int]]) -> FP8Weight:
    data = stored.tensors[layer.data_key]
    # Despite its name, weight_scale_inv multiplies too.
    keys = [key for part, key in layer.keys.items() if part != "weight"]
    if len(keys) != 1:
        problem = f"is FP8 and must have one of weight_scale and weight_scale_inv, got {len(keys)}"
        raise stored.error(layer.data_key, layer.name, problem)
    if data.dim() != 2:
        problem = f"is FP8 of shape {tuple(data.shape)}; only matrices are supported, not fused experts"
        raise stored.error(layer.data_key, layer.name, problem)
    zero_point = stored.tensors.get(f"{layer.dense_key}_zero_point")
    if zero_point is not None and zero_point.float().any():
        raise stored.error(layer.data_key, layer.name, "is FP8 with a zero point, which isn't supported")

    scales = stored.tensors[keys[0]]
    found = tuple(scales.shape)
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    if scales.dim() < 2:
        scales = scales.reshape(-1, 1)
    elif scales.dim() == 4:  # ModelOpt's (row blocks, 1, column blocks, 1).
        scales = scales.squeeze((1, 3))

    n, k = data.shape
    # The shapes alone can't tell: 192 rows with 2 scales may be 128 + 64 or 96 + 96.
    for candidates in ([(n, k)], [(1, k)], declared_blocks, _USUAL_BLOCKS):
        fitting = {
            (min(rows, n), min(columns, k))
            for rows, columns in candidates
            if scales.shape == (-(-n // rows), -(-k // columns))
        }
        if len(fitting) == 1:
            return FP8Weight(data, scales, fitting.pop())
        if fitting:
            break
    problem = (
        f"is FP8 of shape {(n, k)} with scales of shape {found}, which fit no single declared block size"
    )
    raise stored.error(keys[0], layer.name, problem)
