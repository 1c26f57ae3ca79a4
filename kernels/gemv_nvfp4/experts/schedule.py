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
    # For each expert and one more: a word for its first row, and one for its first task.
    firsts: Uint32
    # From ids. For each expert a bit for each token, and for each row its token and its weight.
    masks: Uint32
    tokens: Uint32
    weights: Uint32


class Group(NamedTuple):
    """An expert's rows and tasks."""

    expert: Uint32
    row: Uint32
    stop: Uint32
    task: Uint32
    tasks: Uint32


def tables(g: Geometry) -> Tables:
    firsts, experts = shared.dynamic_base() + Uint32(g.tables), Uint32(g.experts)
    tokens = firsts + 16 * experts + 8
    return Tables(
        firsts, firsts + 8 * experts + 8, tokens, tokens + 4 * Uint32(g.tokens) * divisor_count(g.topk)
    )


def word(address: Uint32) -> Uint32:
    return shared.load(address, 4)[0]


def task_count(g: Geometry) -> Uint32:
    return word(tables(g).firsts + 8 * Uint32(g.experts) + 4)


@cute.jit
def group_of(task: Uint32, g: Geometry) -> Group:
    firsts, expert, span = tables(g).firsts, Uint32(0), Uint32(g.experts)
    while span > 1:
        half = span // 2
        expert += pick(word(firsts + 8 * (expert + half) + 4) <= task, half, 0)
        span -= half
    (row, first), (stop, last) = shared.load(firsts + 8 * expert, 8), shared.load(firsts + 8 * expert + 8, 8)
    return Group(expert, row, stop, first, last - first)


def _expert(ids: Int64, token: Uint32, choice: Uint32, g: Geometry) -> tuple[Uint32, Boolean]:
    expert = threads.index(ids + Int64(token) * g.id_token, g.offset_index, choice)
    return minimum(expert, Uint32(g.experts) - 1), expert < Uint32(g.experts)


class Scheduler:
    def __init__(self, product: Product) -> None:
        self.product, self.threads, self.tokens = product, product.config.threads, product.config.tokens

    @cute.jit
    def clear(self, thread: Uint32, g: Geometry) -> None:
        """A barrier must follow."""
        if cutlass.const_expr(self.product.routed):
            for expert in cutlass.range(Int32(thread), Int32(g.experts), self.threads, unroll=1):
                shared.store(tables(g).masks + 8 * Uint32(expert), [Uint32(0)] * 2)

    def _sizes(self, expert: Uint32, g: Geometry) -> tuple[Uint32, Uint32]:
        """Its rows and its tasks."""
        at = tables(g)
        if self.product.routed:
            low, high = shared.load(at.masks + 8 * expert, 8)
            rows = count_bits(low) + count_bits(high)
        else:
            start, stop = word(at.firsts + 8 * expert), word(at.firsts + 8 * expert + 8)
            rows = stop - minimum(start, stop)
        return rows, (rows + self.tokens - 1) // self.tokens

    def _note(
        self, expert: Uint32, row: Uint32, task: Uint32, g: Geometry, where: Boolean | None = None
    ) -> None:
        entry = tables(g).firsts + 8 * expert
        if self.product.routed:
            shared.store(entry, [row, task], where=where)
        else:
            shared.store(entry + 4, [task], where=where)

    @cute.jit
    def _add_up(self, lane: Uint32, g: Geometry) -> None:
        # With an even count for each lane, up to all 32 would read the same bank.
        each = (Uint32(g.experts) + WARP - 1) // WARP | 1
        first, stop = Int32(lane * each), Int32(minimum((lane + 1) * each, Uint32(g.experts)))
        rows, tasks = Uint32(0), Uint32(0)
        for expert in cutlass.range(first, stop, unroll=4):
            sizes = self._sizes(Uint32(expert), g)
            rows, tasks = rows + sizes[0], tasks + sizes[1]
        row, task = warp.running_sum(rows, lane) - rows, warp.running_sum(tasks, lane) - tasks
        for expert in cutlass.range(first, stop, unroll=1):
            self._note(Uint32(expert), row, task, g)
            sizes = self._sizes(Uint32(expert), g)
            row, task = row + sizes[0], task + sizes[1]
        self._note(Uint32(g.experts), row, task, g, lane == WARP - 1)

    @cute.jit
    def _weight(
        self, ids: Int64, weights: Int64, token: Uint32, choice: Uint32, g: Geometry
    ) -> tuple[Float32, Boolean]:
        """Of all the token's choices of this expert, and whether this is the first of them."""
        expert, dtype = _expert(ids, token, choice, g)[0], self.product.topk_weights
        total, is_first = Float32(0.0), Boolean(True)
        for i in cutlass.range(Int32(divisor_count(g.topk)), unroll=1):
            other, exists = _expert(ids, token, Uint32(i), g)
            at = weights + Int64(token) * g.term_outer + Int64(i) * g.term_inner
            weight = floats.unpack(memory.load(at, ITEM_BYTES[dtype])[0], dtype)[0]
            total += pick(exists & (other == expert), weight, 0.0)
            is_first &= ~(exists & (other == expert) & (Uint32(i) < choice))
        return total, is_first

    def _list(self, ids: Int64, weights: Int64, pair: Uint32, g: Geometry) -> None:
        at, (token, choice) = tables(g), split_index(pair, g.topk)
        expert, wanted = _expert(ids, token, choice, g)
        (low, high), below = shared.load(at.masks + 8 * expert, 8), (Uint32(1) << token % 32) - 1
        earlier = pick(token < 32, count_bits(low & below), count_bits(low) + count_bits(high & below))
        row = word(at.firsts + 8 * expert) + earlier
        if self.product.end == "combined":
            weight, is_first = self._weight(ids, weights, token, choice, g)
            wanted &= is_first
            shared.store(at.weights + 4 * row, [as_bits(weight)], where=wanted)
        shared.store(at.tokens + 4 * row, [token], where=wanted)

    def _mark(self, ids: Int64, pair: Uint32, g: Geometry) -> None:
        token, choice = split_index(pair, g.topk)
        expert, wanted = _expert(ids, token, choice, g)
        shared.set_bits(tables(g).masks + 8 * expert + token // 32 * 4, Uint32(1) << token % 32, wanted)

    @cute.jit
    def build(self, thread: Uint32, indices: Int64, weights: Int64, g: Geometry) -> None:
        """From the ids or the offsets. All of the block's threads call it."""
        pairs = Int32(Uint32(g.tokens) * divisor_count(g.topk))
        if cutlass.const_expr(self.product.routed):
            for pair in cutlass.range(Int32(thread), pairs, self.threads, unroll=1):
                self._mark(indices, Uint32(pair), g)
        else:
            for expert in cutlass.range(Int32(thread), Int32(g.experts) + 1, self.threads, unroll=1):
                shared.store(tables(g).firsts + 8 * Uint32(expert), [offset_of(indices, Uint32(expert), g)])
        cute.arch.barrier()
        if thread < WARP:
            self._add_up(thread, g)
        cute.arch.barrier()
        if cutlass.const_expr(self.product.routed):
            for pair in cutlass.range(Int32(thread), pairs, self.threads, unroll=1):
                self._list(indices, weights, Uint32(pair), g)
            cute.arch.barrier()
