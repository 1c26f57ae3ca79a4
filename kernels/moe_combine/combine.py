"""A warp sums a piece of a token's rows. Lane k first finds the row of choice k, and its weight."""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from ...runtime.device import WARP
from ..primitives import floats, memory, nvfp4, overlap, threads, warp
from ..primitives.ptx import (
    as_float,
    divisor_count,
    example_geometry,
    keep_order,
    permute_bytes,
    pick,
    split_index,
)
from ..primitives.threads import NONE, Place, exists, load_indices
from .config import COMBINE_WARPS, ROW_ITEM_BYTES
from .geometry import CombineGeometry, Sum
from .ranks import header as fields
from .ranks.meeting import meet_when_last

# The most rows whose loads are under way together.
_DEPTH = 8


class Tensors(NamedTuple):
    """Between ranks, the first two are offsets in a rank's buffer."""

    rows: Int64
    scales: Int64
    slots: Int64
    weights: Int64
    residual: Int64
    out: Int64
    header: Int64


class Choice(NamedTuple):
    row: Int64  # 0 if it is dropped.
    scales: Int64
    weight: Float32


class Combine:
    def __init__(self, arch: str, terms: Sum) -> None:
        self.arch, self.terms = arch, terms

    def _values(self, words: list[Uint32], dtype: str) -> list[Float32]:
        if dtype == "e4m3":
            words = [nvfp4.e4m3_to_f16_pair(half, self.arch) for word in words for half in (word, word >> 16)]
        elif dtype == "e5m2":  # It is an fp16's high byte.
            words = [permute_bytes(word, 0, half) for word in words for half in (0x1404, 0x3424)]
        return floats.from_words(words, "f16" if ROW_ITEM_BYTES[dtype] == 1 else dtype)[: self.terms.width]

    def _choice_addresses(
        self, at: Tensors, token: Uint32, lane: Uint32, g: CombineGeometry
    ) -> tuple[Int64, Int64]:
        return (
            at.slots + Int64(token) * g.slot_token + Int64(lane) * g.slot_choice,
            at.weights + Int64(token) * g.weight_token + Int64(lane) * g.weight_choice,
        )

    def prefetch(self, me: Place, at: Tensors, item: Uint32, g: CombineGeometry) -> None:
        token = split_index(item, g.pieces)[0]
        wanted = (token < Uint32(g.tokens)) & (me.lane < self.terms.topk)
        for address in self._choice_addresses(at, token, me.lane, g)[: 1 + bool(self.terms.weights)]:
            memory.prefetch_line(address, wanted)

    def _choose(self, at: Tensors, token: Uint32, lane: Uint32, g: CombineGeometry) -> Choice:
        terms, (slot_at, weight_at) = self.terms, self._choice_addresses(at, token, lane, g)
        weight, base = Float32(1.0), Int64(0)
        if terms.weights:
            word = memory.load(weight_at, ROW_ITEM_BYTES[terms.weights], where=lane < terms.topk)[0]
            weight = floats.unpack(word, terms.weights)[0]
        (slot,) = load_indices([(slot_at, lane < terms.topk)], g.wide_slots, Uint32(g.capacity))
        chosen = exists(slot)
        if terms.ranked:
            base = memory.load_long(memory.advance(at.header + fields.PEERS, slot % fields.MAX_RANKS, 8))
            slot //= fields.MAX_RANKS
        row, scales = (
            base + at.rows + Int64(slot) * g.row_stride,
            base + at.scales + Int64(slot) * g.scale_row,
        )
        return Choice(pick(chosen, row, 0), scales, pick(chosen, weight, 0.0))

    def _add_rows(
        self, sums: list[list[Float32]], mine: Choice, lanes: range, columns: list[Uint32], g: CombineGeometry
    ) -> None:
        terms, size, loaded = self.terms, ROW_ITEM_BYTES[self.terms.rows], []
        for lane in lanes:
            row, scales = (
                warp.from_lane(mine.row, lane),
                warp.from_lane(mine.scales, lane) if terms.scaled else None,
            )
            for i, column in enumerate(columns):
                wanted, scale = (row != 0) & (column < Uint32(g.hidden)), None
                if scales is not None:
                    at = scales + Int64(split_index(column, g.scale_group)[0]) * g.scale_column
                    scale = as_float(memory.load(at, 4, where=wanted)[0])
                words = memory.load(
                    memory.advance(row, column, size), terms.width * size, streaming=True, where=wanted
                )
                loaded.append((lane, i, words, scale))
        keep_order()  # Keeps the loads together, ahead of their uses.
        weights = {lane: warp.from_lane(mine.weight, lane) for lane in lanes}
        for lane, i, words, scale in loaded:
            values = self._values(words, terms.rows)
            values = values if scale is None else [value * scale for value in values]
            sums[i] = [floats.fma(v, weights[lane], total) for v, total in zip(values, sums[i], strict=True)]

    def sum_piece(self, lane: Uint32, at: Tensors, item: Uint32, g: CombineGeometry) -> None:
        terms, (token, piece) = self.terms, split_index(item, g.pieces)
        columns = [((piece * terms.accesses + i) * WARP + lane) * terms.width for i in range(terms.accesses)]
        sums = [[Float32(0.0)] * terms.width for _ in columns]
        if terms.residual:
            size, row = ROW_ITEM_BYTES[terms.residual], at.residual + Int64(token) * g.residual_token
            runs = [
                memory.load(
                    memory.advance(row, c, size),
                    terms.width * size,
                    streaming=True,
                    where=c < Uint32(g.hidden),
                )
                for c in columns
            ]
            sums = [self._values(words, terms.residual) for words in runs]
        mine = self._choose(at, token, lane, g)
        for first in range(0, terms.topk, _DEPTH):
            self._add_rows(sums, mine, range(first, min(first + _DEPTH, terms.topk)), columns, g)
        size = ROW_ITEM_BYTES[terms.out]
        for column, values in zip(columns, sums, strict=True):
            target, words = (
                memory.advance(at.out + Int64(token) * g.out_token, column, size),
                floats.to_words(values, terms.out),
            )
            for i in range(0, len(words), 4):
                memory.store(
                    target + 4 * i, words[i : i + 4], min(terms.width * size, 16), column < Uint32(g.hidden)
                )

    @cute.jit
    def spoil(self, lane: Uint32, out: Int64, g: CombineGeometry) -> None:
        """All ones is NaN in every dtype."""
        for token in cutlass.range(Int32(g.tokens), unroll=1):
            row = out + Int64(token) * g.out_token
            for byte in cutlass.range(
                Int32(2 * lane), Int32(g.hidden) * ROW_ITEM_BYTES[self.terms.out], 2 * WARP, unroll=1
            ):
                memory.store(row + Int64(byte), [Uint32(NONE)], 2)

    @cute.kernel
    def moe_combine(self, at: Tensors, g: CombineGeometry) -> None:
        me, items = threads.place(), Uint32(g.tokens) * divisor_count(g.pieces)
        first = me.block * me.warps + me.warp
        self.prefetch(me, at, first, g)
        overlap.await_inputs(self.arch)
        if cutlass.const_expr(self.terms.ranked):
            items = pick(memory.load_long(at.header + fields.MEETINGS) >= 0, items, 0)
            at = at._replace(slots=at.slots + memory.load_long(at.header + fields.HALF))
        else:
            overlap.release_next(self.arch)
        for item in cutlass.range(Int32(first), Int32(items), Int32(me.blocks * me.warps), unroll=1):
            self.sum_piece(me.lane, at, Uint32(item), g)
        # No rank may go on to overwrite its rows while another still reads them.
        if cutlass.const_expr(self.terms.ranked):
            if meet_when_last(me, at.header, Int64(fields.COMBINED)):
                self.spoil(me.lane, at.out, g)

    @cute.jit
    def launch(
        self,
        rows: Int64,
        scales: Int64,
        slots: Int64,
        weights: Int64,
        residual: Int64,
        out: Int64,
        header: Int64,
        g: CombineGeometry,
        stream: CUstream,
    ) -> None:
        kernel = self.moe_combine(Tensors(rows, scales, slots, weights, residual, out, header), g)
        threads.start(kernel, self.arch, g.blocks, g.warps, stream, most_warps=COMBINE_WARPS)


def build(arch: str, terms: Sum) -> tuple[Any, tuple[Any, ...]]:
    return Combine(arch, terms).launch, (
        *[Int64(0) for _ in Tensors._fields],
        example_geometry(CombineGeometry),
    )
