"""Sequences that lie one after another in a row, as `query_start_loc` says."""

import cutlass
from cutlass import Boolean, Int32, Uint32, cute

from ..primitives import threads
from ..primitives.ptx import minimum, pick
from ..primitives.threads import exists
from . import views
from .geometry import Geometry
from .views import Tensors


def start_of(at: Tensors, sequence: Uint32, g: Geometry) -> Int32:
    """Within the row, whatever the tensor holds."""
    return Int32(minimum(threads.index(at.positions, g.position_index, sequence), Uint32(g.length)))


def _below(token: Int32, first: Int32, count: int) -> Uint32:
    return (Uint32(1) << Uint32(cutlass.min(cutlass.max(token - first, Int32(0)), Int32(count)))) - 1


@cute.jit
def _find(
    at: Tensors, first: Int32, count: cutlass.Constexpr[int], halo: cutlass.Constexpr[int], g: Geometry
) -> tuple[Uint32, Uint32]:
    sequence, span = Uint32(0), Uint32(g.sequences)
    while span > 1:
        half = span // 2
        sequence += pick(start_of(at, sequence + half, g) <= first, half, 0)
        span -= half
    live, heads, start = Uint32(0), Uint32(0), start_of(at, sequence, g)
    while (sequence < Uint32(g.sequences)) & (start < first + count):
        end, slot = start_of(at, sequence + 1, g), views.slot_of(at, sequence, g)
        own = pick(exists(slot), _below(end, first, count) & ~_below(start, first, count), 0)
        live |= own
        heads |= own & _below(start + halo, first, count)
        sequence, start = sequence + 1, end
    return live, heads


def token_kinds(at: Tensors, first: Int32, count: int, halo: int, g: Geometry) -> tuple[list[Boolean], ...]:
    """For some tokens: whether each is in a sequence that has a slot, and whether it needs no state."""
    live, heads = _find(at, first, count, halo, g)
    return tuple([bits & 1 << t != 0 for t in range(count)] for bits in (live, ~heads))
