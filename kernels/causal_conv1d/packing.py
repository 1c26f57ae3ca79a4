"""Sequences that lie one after another in a row, as `query_start_loc` says."""

import cutlass
from cutlass import Boolean, Int32, Uint32, cute

from ..primitives import shared, threads
from ..primitives.ptx import minimum, pick
from ..primitives.threads import Place, exists
from . import views
from .geometry import Geometry, Variant
from .views import Tensors


def start_of(at: Tensors, sequence: Uint32, g: Geometry) -> Int32:
    """Within the row, whatever the tensor holds."""
    return Int32(minimum(threads.index(at.positions, g.position_index, sequence), Uint32(g.length)))


def _below(token: Int32, first: Int32, count: int) -> Uint32:
    return (Uint32(1) << Uint32(cutlass.min(cutlass.max(token - first, Int32(0)), Int32(count)))) - 1


def _load_entry(at: Tensors, sequence: Uint32, g: Geometry) -> Uint32:
    """Twice its start, plus 1 if it has a slot. Past the last sequence, that is where they end."""
    last = Uint32(g.sequences)
    start, slot = start_of(at, minimum(sequence, last), g), views.slot_of(at, sequence, g, sequence < last)
    return 2 * Uint32(start) + Uint32(exists(slot))


def _entry(at: Tensors, sequence: Uint32, staged: bool, g: Geometry) -> tuple[Int32, Boolean]:
    entry = (
        shared.load(shared.dynamic_base() + 4 * sequence, 4)[0] if staged else _load_entry(at, sequence, g)
    )
    return Int32(entry // 2), entry % 2 == 1


def _stage_two(at: Tensors, sequences: list[Uint32], g: Geometry) -> None:
    for sequence, entry in zip(sequences, [_load_entry(at, each, g) for each in sequences], strict=True):
        shared.store(shared.dynamic_base() + 4 * sequence, [entry], where=sequence <= Uint32(g.sequences))


@cute.jit
def stage(me: Place, at: Tensors, g: Geometry) -> None:
    """L1 answers in order, so each step of a search through it would wait for other threads' tiles."""
    for first in cutlass.range(Int32(me.thread), Int32(g.sequences) + 1, Int32(2 * me.threads), unroll=1):
        _stage_two(at, [Uint32(first), Uint32(first) + me.threads], g)
    cute.arch.barrier()


@cute.jit
def _find(at: Tensors, first: Int32, v: cutlass.Constexpr[Variant], g: Geometry) -> tuple[Uint32, Uint32]:
    sequence, span = Uint32(0), Uint32(g.sequences)
    while span > 1:
        half = span // 2
        sequence += pick(_entry(at, sequence + half, v.staged, g)[0] <= first, half, 0)
        span -= half
    live, heads = Uint32(0), Uint32(0)
    start, has_slot = _entry(at, sequence, v.staged, g)
    while (sequence < Uint32(g.sequences)) & (start < first + v.tokens):
        end, next_has_slot = _entry(at, sequence + 1, v.staged, g)
        own = pick(has_slot, _below(end, first, v.tokens) & ~_below(start, first, v.tokens), 0)
        live |= own
        heads |= own & _below(start + v.halo, first, v.tokens)
        sequence, start, has_slot = sequence + 1, end, next_has_slot
    return live, heads


def token_kinds(at: Tensors, first: Int32, v: Variant, g: Geometry) -> tuple[list[Boolean], ...]:
    """For a tile's tokens: whether each is in a sequence that has a slot, and whether it needs no state."""
    live, heads = _find(at, first, v, g)
    return tuple([bits & 1 << t != 0 for t in range(v.tokens)] for bits in (live, ~heads))
