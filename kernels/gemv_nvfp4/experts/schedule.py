"""Each block works out, in shared memory, which experts have rows. A task is a tile of one expert's rows.

From ids, an expert has a row for each token that chose it, in token order. A token that chose it twice has
one row, with both weights.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from ....runtime.arguments import ITEM_BYTES
from ....runtime.device import WARP
from ...primitives import floats, memory, shared, threads, warp
from ...primitives.ptx import as_bits, count_bits, divisor_count, minimum, pick, split_index
from ..linear.arrange import offset_of
from .config import Product
from .geometry import Geometry


class Tables(NamedTuple):
    # A word for each warp, while they add up.
    sums: Uint32
    # For each expert, its offset or else a bit for each token.
    members: Uint32
    # From ids: an entry for each row, and a word for each task.
    entries: Uint32
    tasks: Uint32
    # For each expert and one more, its first task. From ids that is the high half, over its first row.
    firsts: Uint32


class Task(NamedTuple):
    expert: Uint32
    row: Uint32
    rows: Uint32


class Group(NamedTuple):
    """An expert's rows and tasks."""

    expert: Uint32
    row: Uint32
    stop: Uint32
    task: Uint32
    tasks: Uint32


class Choice(NamedTuple):
    """A lane's. All choices of a token are in one warp."""

    token: Uint32
    number: Uint32
    expert: Uint32
    wanted: Boolean


def _word(address: Uint32) -> Uint32:
    return shared.load(address, 4)[0]


class Scheduler:
    def __init__(self, product: Product) -> None:
        self.p, self.threads, self.tokens = product, product.config.threads, product.config.tokens

    def tables(self, g: Geometry) -> Tables:
        sums, experts = shared.dynamic_base() + Uint32(g.tables), Uint32(g.experts)
        members, rows = sums + 4 * WARP, Uint32(g.tokens) * divisor_count(g.topk) * int(self.p.routed)
        entries = members + (8 * experts if self.p.routed else 4 * experts + 4)
        tasks = entries + self.p.entry_bytes * rows
        return Tables(sums, members, entries, tasks, tasks + 4 * rows)

    def task_count(self, g: Geometry) -> Uint32:
        return _word(self.tables(g).firsts + 4 * Uint32(g.experts)) >> 16 * self.p.routed

    def task(self, number: Uint32, g: Geometry) -> Task:
        """From ids."""
        packed = _word(self.tables(g).tasks + 4 * number)
        return Task(packed % 2**12, packed // 2**12 % 2**12, packed // 2**24)

    def group_of(self, task: Uint32, g: Geometry) -> Group:
        """From offsets, for a whole warp."""
        at = self.tables(g)
        expert = warp.last_at_most(lambda each: _word(at.firsts + 4 * each), Uint32(g.experts), task)
        row, stop, first, last = (_word(t + 4 * expert + i) for t in (at.members, at.firsts) for i in (0, 4))
        return Group(expert, row, stop, first, last - first)

    @cute.jit
    def clear(self, thread: Uint32, g: Geometry) -> None:
        """A barrier must follow."""
        if cutlass.const_expr(self.p.routed):
            for expert in cutlass.range(Int32(thread), Int32(g.experts), self.threads, unroll=1):
                shared.store(self.tables(g).members + 8 * Uint32(expert), [Uint32(0)] * 2)

    def _size(self, expert: Uint32, g: Geometry) -> Uint32:
        """In the form of `Tables.firsts`."""
        members = self.tables(g).members
        if self.p.routed:
            low, high = shared.load(members + 8 * expert, 8)
            rows = count_bits(low) + count_bits(high)
        else:
            start, stop = _word(members + 4 * expert), _word(members + 4 * expert + 4)
            rows = stop - minimum(start, stop)
        tasks = (rows + self.tokens - 1) // self.tokens
        return tasks * 2**16 + rows if self.p.routed else tasks

    @cute.jit
    def _add_up(self, thread: Uint32, g: Geometry) -> None:
        at, lane = self.tables(g), thread % WARP
        # With an even count for each lane, up to all 32 would read the same bank.
        each = (Uint32(g.experts) + self.threads - 1) // self.threads | 1
        first, stop = Int32(thread * each), Int32(minimum((thread + 1) * each, Uint32(g.experts)))
        own = Uint32(0)
        for expert in cutlass.range(first, stop, unroll=1):
            own += self._size(Uint32(expert), g)
        total = warp.running_sum(own, lane)
        shared.store(at.sums + thread // WARP * 4, [total], where=lane == WARP - 1)
        cute.arch.barrier()
        total += warp.reduce("add.u32", pick(lane < thread // WARP, _word(at.sums + 4 * lane), 0))
        shared.store(at.firsts + 4 * Uint32(g.experts), [total], where=thread == self.threads - 1)
        total -= own
        for expert in cutlass.range(first, stop, unroll=1):
            shared.store(at.firsts + 4 * Uint32(expert), [total])
            total += self._size(Uint32(expert), g)

    def _turns(self, thread: Uint32, g: Geometry) -> tuple[Int32, Int32, Int32]:
        """The range of the first tokens of a warp's `Choice`s."""
        each = Int32(split_index(Uint32(WARP), g.topk)[0])
        return Int32(thread // WARP) * each, Int32(g.tokens), self.threads // WARP * each

    def _choice(self, thread: Uint32, first: Int32, ids: Int64, g: Geometry) -> Choice:
        lane = thread % WARP
        within, number = split_index(lane, g.topk)
        token = Uint32(first) + within
        exists = (token < Uint32(g.tokens)) & (lane - number + divisor_count(g.topk) <= WARP)
        expert = threads.index(ids + Int64(token) * g.id_token, g.offset_index, number, exists)
        return Choice(token, number, expert, expert < Uint32(g.experts))

    @cute.jit
    def _weight(self, thread: Uint32, weights: Int64, own: Choice, g: Geometry) -> tuple[Float32, Boolean]:
        """Of all the token's choices of this expert, and whether this is the first of them."""
        dtype = self.p.topk_weights
        at = weights + Int64(own.token) * g.term_outer + Int64(own.number) * g.term_inner
        weight = floats.unpack(memory.load(at, ITEM_BYTES[dtype], where=own.wanted)[0], dtype)[0]
        total, is_first = Float32(0.0), Boolean(True)
        for i in cutlass.range(Int32(divisor_count(g.topk)), unroll=4):
            lane = thread - own.number + Uint32(i)
            same = warp.from_lane(own.expert, lane) == own.expert
            total += pick(same, warp.from_lane(weight, lane), 0.0)
            is_first &= ~(same & (Uint32(i) < own.number))
        return total, is_first

    def _list(self, thread: Uint32, weights: Int64, own: Choice, g: Geometry) -> None:
        at, (token, _, expert, wanted) = self.tables(g), own
        expert, below = pick(wanted, expert, 0), (Uint32(1) << token % 32) - 1
        (low, high), firsts = shared.load(at.members + 8 * expert, 8), _word(at.firsts + 4 * expert)
        earlier = pick(token < 32, count_bits(low & below), count_bits(low) + count_bits(high & below))
        row, entry = firsts % 2**16 + earlier, [token]
        if self.p.end == "combined":
            weight, is_first = self._weight(thread, weights, own, g)
            wanted, entry = wanted & is_first, [token, as_bits(weight)]
        shared.store(at.entries + self.p.entry_bytes * row, entry, where=wanted)
        rows = minimum(count_bits(low) + count_bits(high) - earlier, self.tokens)
        shared.store(
            at.tasks + 4 * (firsts // 2**16 + earlier // self.tokens),
            [expert + row * 2**12 + rows * 2**24],
            where=wanted & (earlier % self.tokens == 0),
        )

    def _mark(self, own: Choice, g: Geometry) -> None:
        mask = self.tables(g).members + 8 * own.expert + own.token // 32 * 4
        shared.set_bits(mask, Uint32(1) << own.token % 32, own.wanted)

    @cute.jit
    def build(self, thread: Uint32, indices: Int64, weights: Int64, g: Geometry) -> None:
        """From the ids or the offsets. All of the block's threads call it."""
        first, stop, step = self._turns(thread, g)
        if cutlass.const_expr(self.p.routed):
            for token in cutlass.range(first, stop, step, unroll=1):
                self._mark(self._choice(thread, token, indices, g), g)
        else:
            for expert in cutlass.range(Int32(thread), Int32(g.experts) + 1, self.threads, unroll=1):
                offset = offset_of(indices, Uint32(expert), g)
                shared.store(self.tables(g).members + 4 * Uint32(expert), [offset])
        cute.arch.barrier()
        self._add_up(thread, g)
        cute.arch.barrier()
        if cutlass.const_expr(self.p.routed):
            for token in cutlass.range(first, stop, step, unroll=1):
                self._list(thread, weights, self._choice(thread, token, indices, g), g)
            cute.arch.barrier()
