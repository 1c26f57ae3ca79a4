"""A combine's first kernel: stages the experts' rows for the other ranks to read, as they are or as fp8.

With no rows to stage, it is only the meeting.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from ....runtime.device import WARP
from ...primitives import floats, memory, overlap, threads, warp
from ...primitives.ptx import (
    as_bits,
    as_float,
    asm,
    divisor_count,
    example_geometry,
    minimum,
    pick,
    split_index,
)
from ..config import FP8_LARGEST, FP8_SMALLEST_RANGE, FP8_WIDTH, ROW_ITEM_BYTES
from ..geometry import PIECE_ACCESSES, DispatchGeometry
from ..pieces import Addresses, Copier, Targets, token_at
from . import header as fields
from .meeting import meet_when_last


def _e4m3_word(values: list[Float32]) -> Uint32:
    halves = "cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.rn.satfinite.e4m3x2.f32 b, $4, $3;"
    return asm(f"{{ .reg .b16 a, b; {halves} mov.b32 $0, {{a, b}}; }}", Uint32, *values)


class Offer:
    def __init__(self, arch: str, unit: int, dtype: str, fp8_group: int) -> None:
        """`dtype` is that of rows to be quantized."""
        self.arch, self.copier, self.dtype, self.fp8_group = arch, Copier((unit,)), dtype, fp8_group

    def quantize(
        self, lane: Uint32, piece: Uint32, source: Int64, staged: Addresses, row: Uint32, g: DispatchGeometry
    ) -> None:
        size, hidden = ROW_ITEM_BYTES[self.dtype], Uint32(g.row_bytes) // ROW_ITEM_BYTES[self.dtype]
        columns = [((piece * PIECE_ACCESSES + i) * WARP + lane) * FP8_WIDTH for i in range(PIECE_ACCESSES)]
        runs = [
            memory.load(memory.advance(source, c, size), FP8_WIDTH * size, streaming=True, where=c < hidden)
            for c in columns
        ]
        for column, words in zip(columns, runs, strict=True):
            # Magnitudes are ordered as their bits are, with NaN last.
            largest = Int32(as_bits(floats.largest_magnitude(words, self.dtype)) & 0x7FFFFFFF)
            for i in range((self.fp8_group // FP8_WIDTH).bit_length() - 1):
                largest = cutlass.max(largest, warp.from_lane(largest, lane ^ 1 << i))
            largest = cutlass.max(largest, Int32(as_bits(Float32(FP8_SMALLEST_RANGE))))
            scale = floats.divide(as_float(Uint32(largest)), Float32(FP8_LARGEST))
            inverse = floats.divide(Float32(1.0), scale)
            values = [value * inverse for value in floats.from_words(words, self.dtype)]
            target = memory.advance(staged.row + Int64(column), row, hidden)
            memory.store(target, [_e4m3_word(values[:4]), _e4m3_word(values[4:])], FP8_WIDTH, column < hidden)
            target = memory.advance(
                staged.scales + Int64(column // self.fp8_group * 4), row, Uint32(g.scale_bytes)
            )
            memory.store(target, [as_bits(scale)], 4, (column < hidden) & (column % self.fp8_group == 0))

    @cute.kernel
    def moe_offer_rows(
        self, rows: Int64, count: Int64, staged: Addresses, header: Int64, purpose: Int64, g: DispatchGeometry
    ) -> None:
        me = threads.place()
        overlap.await_inputs(self.arch)
        used = minimum(memory.load(count, 4, where=g.tokens > 0)[0], Uint32(g.tokens))
        items = pick(memory.load_long(header + fields.MEETINGS) >= 0, used * divisor_count(g.pieces), 0)
        first = me.warp * me.blocks + me.block
        for item in cutlass.range(Int32(first), Int32(items), Int32(me.blocks * me.warps), unroll=1):
            row, piece = split_index(Uint32(item), g.pieces)
            source = token_at(rows, rows, row, g)
            if cutlass.const_expr(self.fp8_group > 0):
                self.quantize(me.lane, piece, source.row, staged, row, g)
            else:
                self.copier.copy(me.lane, piece, source, Boolean(True), Targets(staged, row, Uint32(1)), g)
        meet_when_last(me, header, purpose)

    @cute.jit
    def launch(
        self,
        rows: Int64,
        count: Int64,
        staged_rows: Int64,
        staged_scales: Int64,
        header: Int64,
        purpose: Int64,
        g: DispatchGeometry,
        stream: CUstream,
    ) -> None:
        kernel = self.moe_offer_rows(rows, count, Addresses(staged_rows, staged_scales), header, purpose, g)
        threads.start(kernel, self.arch, Int32(divisor_count(g.blocks)), divisor_count(g.warps), stream)


def build(arch: str, *arguments: Any) -> tuple[Any, tuple[Any, ...]]:
    return Offer(arch, *arguments).launch, (*[Int64(0)] * 6, example_geometry(DispatchGeometry))
