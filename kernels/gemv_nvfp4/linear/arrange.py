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

from ...primitives import memory, nvfp4, overlap
from ...primitives.ptx import divide, example_geometry
from .config import STEP_K
from .geometry import ARRANGE_THREADS, ArrangeGeometry


def build(arch: str, tokens: int) -> tuple[Any, tuple[Any, ...]]:
    @cute.kernel
    def arrange_activations(x: Int64, arranged: Int64, geometry: ArrangeGeometry) -> None:
        # The kernel that follows is ours, and can't finish before this one.
        overlap.release_next(arch)
        index = Uint32(cute.arch.block_idx()[0]) * ARRANGE_THREADS + Uint32(cute.arch.thread_idx()[0])
        word, token, step = index % 4, index // 4 % tokens, index // (4 * tokens)
        tile = divide(step, geometry.steps_multiplier, geometry.steps_shift)
        row, k = tile * tokens + token, (step - tile * Uint32(geometry.steps)) * STEP_K + word * 8
        source = x + Int64(row) * geometry.x_row + Int64(2 * k)
        overlap.await_inputs(arch)
        lanes = [
            nvfp4.in_pair_order(
                memory.load(
                    source + 64 * t,
                    16,
                    where=(row < Uint32(geometry.tokens)) & (k + 32 * t < Uint32(geometry.k)),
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
    def launch(x: Int64, arranged: Int64, geometry: ArrangeGeometry, stream: CUstream) -> None:
        arrange_activations(x, arranged, geometry).launch(
            grid=[geometry.blocks], block=[ARRANGE_THREADS], stream=stream, use_pdl=True
        )

    return launch, (Int64(0), Int64(0), example_geometry(ArrangeGeometry))
