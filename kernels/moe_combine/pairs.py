"""The (token, choice) pairs that a dispatch sorts: one GPU's, or those of all ranks, one after another."""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from ...runtime.device import capability
from ..primitives import memory, shared
from ..primitives.ptx import divisor_count, pick, split_index
from ..primitives.threads import Place, exists, load_indices
from .geometry import PARTS, DispatchGeometry
from .ranks import header as fields


class Pairs(NamedTuple):
    tokens: Uint32
    # Between ranks: the first token of each rank but the first, and the offset of the half in use.
    starts: list[Uint32]
    half: Int64
    ids: Int64


def survey(ids: Int64, header: Int64 | None, g: DispatchGeometry) -> Pairs:
    if header is None:
        return Pairs(Uint32(g.tokens), [], Int64(0), ids)
    healthy, half = (memory.load_long(header + field) for field in (fields.MEETINGS, fields.HALF))
    counts = memory.load(header + fields.TOKENS + half, 4 * fields.MAX_RANKS)
    starts = [sum(counts[1:rank], counts[0]) for rank in range(1, fields.MAX_RANKS + 1)]
    return Pairs(pick(healthy >= 0, starts[-1], 0), starts[:-1], half, ids + half)


def locate(pairs: Pairs, token: Uint32) -> tuple[Uint32, Uint32]:
    """Its rank, and its index there."""
    rank, first = Uint32(0), Uint32(0)
    for start in pairs.starts:
        rank, first = rank + Uint32(token >= start), pick(token >= start, start, first)
    return rank, token - first


def experts_of(pairs: Pairs, indices: Sequence[Uint32], end: Uint32, g: DispatchGeometry) -> list[Uint32]:
    """NONE for a dropped pair, and for one from `end` on."""
    addresses = []
    for index in indices:
        token, choice = split_index(index, g.topk)
        rank, token = locate(pairs, token)
        at = pairs.ids + Int64(rank) * g.id_rank + Int64(token) * g.id_token + Int64(choice) * g.id_choice
        addresses.append((at, index < end))
    return load_indices(addresses, g.wide_ids, Uint32(g.experts))


def part_size(pairs: Pairs, g: DispatchGeometry) -> Uint32:
    return pairs.tokens * divisor_count(g.topk) // PARTS + 1


@cute.jit
def clear(me: Place, table: Uint32, words: Uint32) -> None:
    for i in cutlass.range(Int32(me.thread), Int32(words), Int32(me.threads), unroll=1):
        shared.store(table + 4 * Uint32(i), [Uint32(0)])


def loads_in_flight(arch: str, ranked: bool) -> int:
    """Of ids, by each thread. On sm_120, finding the ranks of eight takes more registers than there are."""
    return 4 if ranked and capability(arch) >= 120 else 8


def _count_some(
    pairs: Pairs,
    me: Place,
    first: Uint32,
    tallies: list[tuple[Uint32, Uint32]],
    g: DispatchGeometry,
    loads: int,
) -> None:
    indices = [first + i * me.threads for i in range(loads)]
    for index, expert in zip(indices, experts_of(pairs, indices, tallies[-1][1], g), strict=True):
        for table, end in tallies:
            shared.increment(table + 4 * expert, exists(expert) & (index < end))


@cute.jit
def count(
    pairs: Pairs,
    me: Place,
    begin: Uint32,
    tallies: list[tuple[Uint32, Uint32]],
    g: DispatchGeometry,
    loads: cutlass.Constexpr[int],
) -> None:
    """Adds the pairs from `begin` to each (table in shared memory, end). The last has the greatest end."""
    for first in cutlass.range(
        Int32(begin + me.thread), Int32(tallies[-1][1]), Int32(loads * me.threads), unroll=1
    ):
        _count_some(pairs, me, Uint32(first), tallies, g, loads)
