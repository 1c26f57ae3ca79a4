"""A stable counting sort and the copy, in one kernel whose blocks never wait for each other.

A block has a range of the tokens' pieces. It counts each expert's pairs, in all and before its range, which
gives the rows of its own. Then it reads each piece once, and writes it to each of the token's rows.
A dispatch that leaves the copy to `scatter` shares out whole tokens, and only writes their slots.
"""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, Uint32, cute

from ...runtime.device import WARP
from ..primitives import memory, overlap, shared, threads, warp
from ..primitives.ptx import divisor_count, example_geometry, minimum, pick, split_index
from ..primitives.threads import NONE, Place, exists
from . import pairs as pairing
from .geometry import PARTS, PIECE_ACCESSES, DispatchGeometry
from .pairs import Pairs
from .pieces import Addresses, Copier, Targets, token_at
from .ranks import header as fields

_BATCH_PAIRS = 1024
# Shared memory has a batch of pairs, the warps' sums, and then two tables of a word for each expert.
_WARP_SUMS = 4 * _BATCH_PAIRS
_TABLES = _WARP_SUMS + 4 * WARP


class Tensors(NamedTuple):
    """Between ranks, the first three are offsets in a rank's buffer."""

    x: Int64
    scales: Int64
    slots: Int64
    ids: Int64
    rows: Int64
    row_scales: Int64
    offsets: Int64
    counts: Int64
    parts: Int64
    header: Int64


def _aligned(count: Uint32, g: DispatchGeometry) -> Uint32:
    align = divisor_count(g.align)
    return split_index(count + align - 1, g.align)[0] * align


def _tables(g: DispatchGeometry) -> tuple[Uint32, Uint32]:
    """They count an expert's pairs, in all and before the block's. Then they hold its end and next row."""
    return shared.dynamic_base() + _TABLES, shared.dynamic_base() + _TABLES + 4 * Uint32(g.experts)


def _word(address: Uint32) -> Uint32:
    return shared.load(address, 4)[0]


def _share(me: Place, items: Uint32, g: DispatchGeometry) -> tuple[Uint32, Uint32]:
    """The block's range."""
    size, rest = split_index(items, g.blocks)
    begin = me.block * size + minimum(me.block, rest)
    return begin, begin + size + Uint32(me.block < rest)


class Dispatch:
    def __init__(self, arch: str, units: tuple[int, ...], counted: bool, ranked: bool, copies: bool) -> None:
        self.arch, self.copier, self.counted, self.ranked = arch, Copier(units), counted, ranked
        self.copies, self.loads = copies, pairing.loads_in_flight(arch, ranked)

    def prefetch(self, me: Place, at: Tensors, g: DispatchGeometry) -> None:
        """The warp's first piece, so that it comes while the block sorts, and the first of the ids."""
        begin, end = _share(me, Uint32(g.tokens) * divisor_count(g.pieces), g)
        token, piece = split_index(begin + me.warp, g.pieces)
        column = piece * (PIECE_ACCESSES * WARP * self.copier.units[0]) + 64 * me.lane
        wanted = (begin + me.warp < end) & (column < Uint32(g.row_bytes))
        memory.prefetch_line(at.x + Int64(token) * g.x_token + Int64(column), wanted)
        token = me.block * me.threads + me.thread
        memory.prefetch_line(at.ids + Int64(token) * g.id_token, token < Uint32(g.tokens))

    def _add_parts(self, parts: Int64, expert: Uint32, mine: Uint32, g: DispatchGeometry) -> None:
        counts = [
            memory.load(memory.advance(parts, i * Uint32(g.experts) + expert, 4), 4)[0] for i in range(PARTS)
        ]
        earlier = [pick(i < mine, count, 0) for i, count in enumerate(counts)]
        for table, terms in zip(_tables(g), (counts, earlier), strict=True):
            shared.store(table + 4 * expert, [sum(terms[1:], terms[0])])

    @cute.jit
    def count(self, me: Place, pairs: Pairs, parts: Int64, first_pair: Uint32, g: DispatchGeometry) -> None:
        totals, earlier = _tables(g)
        if cutlass.const_expr(self.counted):
            size = pairing.part_size(pairs, g)
            part = first_pair // size
            for expert in cutlass.range(Int32(me.thread), Int32(g.experts), Int32(me.threads), unroll=1):
                self._add_parts(parts, Uint32(expert), part, g)
            cute.arch.barrier()
            pairing.count(pairs, me, part * size, [(earlier, first_pair)], g, self.loads)
        else:
            everything = pairs.tokens * divisor_count(g.topk)
            pairing.count(pairs, me, Uint32(0), [(earlier, first_pair), (totals, everything)], g, self.loads)
        cute.arch.barrier()

    @cute.jit
    def find_offsets(self, me: Place, at: Tensors, g: DispatchGeometry) -> None:
        totals, earlier = _tables(g)
        each = split_index(Uint32(g.experts) + me.threads - 1, g.warps)[0] // WARP
        first, stop = Int32(me.thread * each), Int32(minimum((me.thread + 1) * each, Uint32(g.experts)))
        size = Uint32(0)
        for expert in cutlass.range(first, stop, unroll=1):
            size += _aligned(_word(totals + 4 * Uint32(expert)), g)
        reach = warp.running_sum(size, me.lane)
        sums = shared.dynamic_base() + _WARP_SUMS
        shared.store(sums + 4 * me.warp, [reach], where=me.lane == WARP - 1)
        cute.arch.barrier()
        offset = reach - size + warp.reduce("add.u32", pick(me.lane < me.warp, _word(sums + 4 * me.lane), 0))
        memory.store(at.offsets, [Uint32(0)], 4, where=(me.block == 0) & (me.thread == 0))
        for expert in cutlass.range(first, stop, unroll=1):
            byte = 4 * Uint32(expert)
            count = _word(totals + byte)
            shared.store(earlier + byte, [offset + _word(earlier + byte)])
            shared.store(totals + byte, [offset + count])
            offset += _aligned(count, g)
            memory.store(at.counts + Int64(byte), [count], 4, where=me.block == 0)
            memory.store(at.offsets + Int64(byte) + 4, [offset], 4, where=me.block == 0)
        cute.arch.barrier()

    @cute.jit
    def find_rows(self, me: Place, pairs: Pairs, first: Uint32, count: Uint32, g: DispatchGeometry) -> None:
        """Leaves the row of each of these pairs in the batch."""
        batch, next_rows = shared.dynamic_base(), _tables(g)[1]
        whole = Int32((count + WARP - 1) // WARP * WARP)
        for i in cutlass.range(Int32(me.thread), whole, Int32(me.threads), unroll=1):
            shared.store(
                batch + 4 * Uint32(i), pairing.experts_of(pairs, [first + Uint32(i)], first + count, g)
            )
        cute.arch.barrier()
        if me.warp == 0:
            for i in cutlass.range(0, whole, WARP, unroll=1):
                entry = batch + 4 * (Uint32(i) + me.lane)
                expert = _word(entry)
                before, equals = warp.count_equals(expert)
                next_row = next_rows + 4 * pick(exists(expert), expert, 0)
                row = _word(next_row)
                cute.arch.sync_warp()
                shared.store(next_row, [row + equals], where=exists(expert) & (before == 0))
                shared.store(entry, [pick(exists(expert), row + before, NONE)])
                cute.arch.sync_warp()
        cute.arch.barrier()

    def copy_piece(
        self, me: Place, pairs: Pairs, at: Tensors, item: Uint32, batch_token: Uint32, g: DispatchGeometry
    ) -> None:
        topk, (token, piece) = divisor_count(g.topk), split_index(item, g.pieces)
        entry = (token - batch_token) * topk + minimum(me.lane, topk - 1)
        row = _word(shared.dynamic_base() + 4 * entry)
        base, slot, noted = Int64(0), row, (piece == 0) & (me.lane < topk)
        if self.ranked:
            rank, token = pairing.locate(pairs, token)
            base = memory.load_long(memory.advance(at.header + fields.PEERS, rank, 8)) + pairs.half
            # Other ranks note the choices that are theirs.
            slot = row * fields.MAX_RANKS + memory.load(at.header + fields.RANK, 4)[0]
            noted &= exists(row)
        memory.store(memory.advance(base + at.slots, token * topk + me.lane, 4), [slot], 4, where=noted)
        wanted = warp.reduce("or.b32", Uint32(exists(row))) != 0
        targets = Targets(Addresses(at.rows, at.row_scales), row, pick(wanted, topk, 0))
        self.copier.copy(
            me.lane, piece, token_at(base + at.x, base + at.scales, token, g), wanted, targets, g
        )

    @cute.jit
    def write_slots(self, me: Place, slots: Int64, first: Uint32, count: Uint32) -> None:
        for i in cutlass.range(Int32(me.thread), Int32(count), Int32(me.threads), unroll=1):
            row = _word(shared.dynamic_base() + 4 * Uint32(i))
            memory.store(memory.advance(slots, first + Uint32(i), 4), [row], 4)

    @cute.jit
    def zero_gaps(self, me: Place, at: Tensors, g: DispatchGeometry) -> None:
        rows, items = Addresses(at.rows, at.row_scales), Uint32(g.experts) * divisor_count(g.pieces)
        # Few experts may have a gap, so an expert's pieces go to different blocks.
        first = me.warp * me.blocks + me.block
        for item in cutlass.range(Int32(first), Int32(items), Int32(me.warps * me.blocks), unroll=1):
            expert, piece = split_index(Uint32(item), g.pieces)
            end = _word(_tables(g)[0] + 4 * expert)
            stop = _aligned(end, g)
            for row in cutlass.range(Int32(end), Int32(stop), WARP, unroll=1):
                targets = Targets(rows, Uint32(row) + me.lane, minimum(stop - Uint32(row), WARP))
                self.copier.copy(me.lane, piece, rows, Boolean(False), targets, g)

    @cute.kernel
    def moe_dispatch(self, at: Tensors, g: DispatchGeometry) -> None:
        me, topk, pieces = threads.place(), divisor_count(g.topk), divisor_count(g.pieces)
        if cutlass.const_expr(not self.ranked):
            self.prefetch(me, at, g)
        if cutlass.const_expr(not self.counted):
            pairing.clear(me, _tables(g)[0], 2 * Uint32(g.experts))
            cute.arch.barrier()
        overlap.await_inputs(self.arch)
        pairs = pairing.survey(at.ids, at.header if cutlass.const_expr(self.ranked) else None, g)
        if cutlass.const_expr(self.copies):
            begin, end = _share(me, pairs.tokens * pieces, g)
            first_token, stop_token = (split_index(item, g.pieces)[0] for item in (begin, end + pieces - 1))
        else:
            first_token, stop_token = _share(me, pairs.tokens, g)
        self.count(me, pairs, at.parts, first_token * topk, g)
        self.find_offsets(me, at, g)
        overlap.release_next(self.arch)
        batch_tokens = split_index(Uint32(_BATCH_PAIRS), g.topk)[0]
        for index in cutlass.range(Int32(first_token), Int32(stop_token), Int32(batch_tokens), unroll=1):
            token = Uint32(index)
            stop = minimum(token + batch_tokens, stop_token)
            self.find_rows(me, pairs, token * topk, (stop - token) * topk, g)
            if cutlass.const_expr(self.copies):
                first = cutlass.max(Int32(begin), Int32(token * pieces)) + Int32(me.warp)
                last = Int32(minimum(end, stop * pieces))
                for item in cutlass.range(first, last, Int32(me.warps), unroll=1):
                    self.copy_piece(me, pairs, at, Uint32(item), token, g)
            else:
                self.write_slots(me, at.slots, token * topk, (stop - token) * topk)
            cute.arch.barrier()
        if divisor_count(g.align) > 1:
            self.zero_gaps(me, at, g)

    @cute.jit
    def launch(
        self,
        x: Int64,
        scales: Int64,
        slots: Int64,
        ids: Int64,
        rows: Int64,
        row_scales: Int64,
        offsets: Int64,
        counts: Int64,
        parts: Int64,
        header: Int64,
        g: DispatchGeometry,
        stream: CUstream,
    ) -> None:
        kernel = self.moe_dispatch(
            Tensors(x, scales, slots, ids, rows, row_scales, offsets, counts, parts, header), g
        )
        blocks, warps = Int32(divisor_count(g.blocks)), divisor_count(g.warps)
        threads.start(kernel, self.arch, blocks, warps, stream, _TABLES + 8 * Int32(g.experts))


def build(arch: str, *arguments: Any) -> tuple[Any, tuple[Any, ...]]:
    return Dispatch(arch, *arguments).launch, (
        *[Int64(0) for _ in Tensors._fields],
        example_geometry(DispatchGeometry),
    )
