"""How the kernels read a tensor's rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...runtime.arguments import Input, is_aligned
from ...runtime.device import WARP
from ...runtime.family import ceil_div, divisor
from .config import KernelConfig, Problem
from .geometry import PIECE_ACCESSES, DispatchGeometry


class Rows(NamedTuple):
    nbytes: int
    stride: int
    # The longest access that is aligned in every row.
    unit: int

    @classmethod
    def dense(cls, nbytes: int) -> "Rows":
        return cls(nbytes, nbytes, math.gcd(16, nbytes))

    @property
    def pieces(self) -> int:
        return ceil_div(self.nbytes, self.unit * WARP * PIECE_ACCESSES)


class RowInput(Input):
    """A tensor whose first dimension counts rows. It is copied unless each row is contiguous."""

    def __init__(self, tensor: Tensor, alignment: int = 1) -> None:
        super().__init__(tensor, (len(tensor), math.prod(tensor.shape[1:])), alignment)
        nbytes = self.layout.shape[1] * tensor.itemsize
        unit = next(n for n in (16, 8, 4, 2, 1) if nbytes % n == 0 and is_aligned(self.layout, n))
        self.rows = Rows(nbytes, self.layout.stride(0) * tensor.itemsize, unit)


def byte_strides(tensor: Tensor | None) -> list[int]:
    """Of a matrix, or of a vector as a column."""
    return [0, 0] if tensor is None else [*(step * tensor.itemsize for step in tensor.stride()), 0][:2]


def check_count(what: str, count: int) -> None:
    # The kernels count in 32 bits, and step past the end.
    if count >= 2**30:
        raise ValueError(f"there must be fewer than 2**30 {what}, got {count}")


def copy_geometry(
    problem: Problem, config: KernelConfig, parts: Sequence[Rows], ids: Sequence[int] = (0, 0, 0, 0)
) -> DispatchGeometry:
    """`parts` are the rows and, if there are any, their scales. `ids` are the geometry's last four fields."""
    p, (row, scales, *_) = problem, (*parts, Rows.dense(0))
    pieces = max(row.pieces + scales.pieces, 1)
    check_count("bytes in a row", max(row.nbytes, scales.nbytes))
    check_count("choices or pieces of rows", max(p.tokens * p.world, p.experts) * max(pieces, p.topk))
    divisors = map(divisor, (config.blocks, max(p.topk, 1), p.align, pieces, config.warps))
    sizes = (
        p.tokens * (p.topk > 0),
        p.experts,
        row.pieces,
        row.nbytes,
        scales.nbytes,
        row.stride,
        scales.stride,
    )
    return DispatchGeometry._make((*divisors, *sizes, *ids))
