"""What a row's `initial_states` and `seq_idx` add to a tile's window."""

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from ..primitives import threads
from ..primitives.ptx import pick
from .geometry import Geometry
from .tiles import Tile, Tiling
from .views import Tensors, Values, view


def sequence_ids(tiles: Tiling, at: Tensors, tile: Tile, after: int, g: Geometry) -> list[Uint32] | None:
    """From the halo on. What precedes the row belongs to its first sequence, and padding is NONE."""
    v, row = tiles.v, at.positions + Int64(tile.row) * g.seq_idx_row
    if not v.seq_idx:
        return None
    tokens = [Uint32(cutlass.max(tile.token + t, Int32(0))) for t in range(-v.halo, v.tokens + after)]
    return [threads.index(row, g.position_index, t, t < Uint32(g.length)) for t in tokens]


def _patched(tiles: Tiling, window: Values, at: Tensors, tile: Tile, g: Geometry) -> Values:
    v, states, window = tiles.v, view(at, "old", tile.row, tile.channel, g), list(window)
    assert v.history is not None
    for t in range(v.halo + tiles.lead):
        early = Uint32(tile.token + t) < v.halo
        loaded = tiles.channels_at(states, tile.token + t, v.history, early).values()
        window[t] = [pick(early, *pair) for pair in zip(loaded, window[t], strict=True)]
    return window


@cute.jit
def with_history(
    tiles: cutlass.Constexpr[Tiling], window: Values, at: Tensors, tile: Tile, g: Geometry
) -> Values:
    """The window of x, which starts with the halo, with the initial states in place of its zeros."""
    if cutlass.const_expr(tiles.v.history is not None):
        if tile.token < tiles.v.halo:
            window = _patched(tiles, window, at, tile, g)
    return window
