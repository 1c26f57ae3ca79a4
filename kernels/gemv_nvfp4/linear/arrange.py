"""Rewrites the activations as `wgmma` will read them from shared memory, so that a stage is one plain copy.

The result is [tile of tokens][step along K][half][token][128 bytes], with zeros for what doesn't exist.
In each step, lane t of a row has weights 32t to 32t + 31, as four words of four pairs. 16 bytes of the
result are the activations that meet one pair of one word in the four lanes. Pairs 0 and 1 make the
first half's product, pairs 2 and 3 the second's.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int64, Uint32, cute

from ...primitives import memory, nvfp4, overlap, warp
from ...primitives.ptx import divide, example_geometry, minimum, pick
from ...primitives.threads import index
from .config import STEP_K
from .geometry import ARRANGE_THREADS, ArrangeGeometry


def _rows_of_group(offsets: Int64, tile: Uint32, tokens: int, g: ArrangeGeometry) -> tuple[Uint32, Uint32]:
    """The first row of a whole warp's tile, and the end of its expert's."""
    expert = warp.last_at_most(
        lambda each: first_tile(offset_of(offsets, each, g), each, tokens), Uint32(g.experts), tile
    )
    start, end = (offset_of(offsets, each, g) for each in (expert, expert + 1))
    first = first_tile(start, expert, tokens)
    return pick(first <= tile, start + (tile - first) * tokens, end), end


def offset_of(offsets: Int64, expert: Uint32, g: Any) -> Uint32:
    """Within the rows, whatever the tensor holds."""
    return minimum(index(offsets, g.offset_index, expert), Uint32(g.tokens))


def first_tile(offset: Uint32, expert: Uint32, tokens: int) -> Uint32:
    """Where rows are grouped, an expert's tiles start here. That leaves room for each one's last part."""
    return offset // tokens + expert


def build(arch: str, tokens: int, grouped: bool = False) -> tuple[Any, tuple[Any, ...]]:
    @cute.kernel
    def arrange_activations(x: Int64, arranged: Int64, offsets: Int64, geometry: ArrangeGeometry) -> None:
        # The kernel that follows is ours, and can't finish before this one.
        overlap.release_next(arch)
        thread = Uint32(cute.arch.block_idx()[0]) * ARRANGE_THREADS + Uint32(cute.arch.thread_idx()[0])
        word, token, step = thread % 4, thread // 4 % tokens, thread // (4 * tokens)
        tile = divide(step, geometry.steps_multiplier, geometry.steps_shift)
        row, k = tile * tokens + token, (step - tile * Uint32(geometry.steps)) * STEP_K + word * 8
        end = Uint32(geometry.tokens)
        overlap.await_inputs(arch)
        if cutlass.const_expr(grouped):
            first, end = _rows_of_group(offsets, tile, tokens, geometry)
            row = first + token
        source = x + Int64(row) * geometry.x_row + Int64(2 * k)
        lanes = [
            nvfp4.in_pair_order(
                memory.load(
                    source + 64 * t,
                    16,
                    where=(row < end) & (k + 32 * t < Uint32(geometry.k)),
                )
            )
            for t in range(4)
        ]
        for pair in cutlass.range_constexpr(4):
            line = memory.advance(arranged, (2 * step + pair // 2) * tokens + token, 128)
            memory.store(
                line + Int64(((2 * word + pair % 2) ^ (token % 8)) * 16), [lane[pair] for lane in lanes], 16
            )

    @cute.jit
    def launch(
        x: Int64, arranged: Int64, offsets: Int64, geometry: ArrangeGeometry, stream: CUstream
    ) -> None:
        arrange_activations(x, arranged, offsets, geometry).launch(
            grid=[geometry.blocks], block=[ARRANGE_THREADS], stream=stream, use_pdl=True
        )

    return launch, (*[Int64(0)] * 3, example_geometry(ArrangeGeometry))
