"""A warp copies a piece of a row, or of its scales, to any number of rows."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from ...runtime.device import WARP
from ..primitives import memory, warp
from ..primitives.threads import exists
from .geometry import PIECE_ACCESSES, DispatchGeometry


class Addresses(NamedTuple):
    row: Int64
    scales: Int64


class Targets(NamedTuple):
    """The first `count` lanes each name a row of these dense tensors, or NONE."""

    tensors: Addresses
    row: Uint32
    count: Uint32


def token_at(x: Int64, scales: Int64, token: Uint32, g: DispatchGeometry) -> Addresses:
    return Addresses(x + Int64(token) * g.x_token, scales + Int64(token) * g.scale_token)


class Copier:
    def __init__(self, units: tuple[int, ...]) -> None:
        """`units` are the bytes in an access to a row and, if there are any, to its scales."""
        self.units = units

    @cute.jit
    def _copy_part(
        self,
        part: cutlass.Constexpr[int],
        lane: Uint32,
        piece: Uint32,
        nbytes: Uint32,
        source: Int64,
        read: Boolean,
        targets: Targets,
    ) -> None:
        unit = self.units[part]
        first = (piece * (PIECE_ACCESSES * WARP) + lane) * unit
        steps = [i * WARP * unit for i in range(PIECE_ACCESSES)]
        source += Int64(first)
        data = [
            memory.load(source + step, unit, streaming=True, where=read & (first + step < nbytes))
            for step in steps
        ]
        for choice in cutlass.range(Int32(targets.count), unroll=1):
            row = warp.from_lane(targets.row, Uint32(choice))
            target = memory.advance(targets.tensors[part] + Int64(first), row, nbytes)
            for i in cutlass.range_constexpr(PIECE_ACCESSES):
                memory.store(
                    target + steps[i], data[i], unit, where=exists(row) & (first + steps[i] < nbytes)
                )

    @cute.jit
    def copy(
        self,
        lane: Uint32,
        piece: Uint32,
        source: Addresses,
        read: Boolean,
        targets: Targets,
        g: DispatchGeometry,
    ) -> None:
        """Unless it is to `read`, it writes zeros."""
        if piece < Uint32(g.row_pieces):
            self._copy_part(0, lane, piece, Uint32(g.row_bytes), source.row, read, targets)
        elif cutlass.const_expr(len(self.units) > 1):
            later = piece - Uint32(g.row_pieces)
            self._copy_part(1, lane, later, Uint32(g.scale_bytes), source.scales, read, targets)
