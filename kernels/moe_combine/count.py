"""Counts each expert's pairs in each of `PARTS` parts, which spares every block of a large dispatch that."""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint32, cute

from ..primitives import memory, overlap, shared, threads
from ..primitives.ptx import divisor_count, example_geometry, minimum
from . import pairs as pairing
from .config import DISPATCH_WARPS
from .geometry import PARTS, DispatchGeometry


def build(arch: str, ranked: bool) -> tuple[Any, tuple[Any, ...]]:
    @cute.kernel
    def moe_count(ids: Int64, parts: Int64, header: Int64, g: DispatchGeometry) -> None:
        me, table, experts = threads.place(), shared.dynamic_base(), Uint32(g.experts)
        pairing.clear(me, table, experts)
        overlap.await_inputs(arch)
        overlap.release_next(arch)
        pairs = pairing.survey(ids, header if cutlass.const_expr(ranked) else None, g)
        size = pairing.part_size(pairs, g)
        cute.arch.barrier()
        end = minimum((me.block + 1) * size, pairs.tokens * divisor_count(g.topk))
        pairing.count(pairs, me, me.block * size, [(table, end)], g, pairing.loads_in_flight(arch, ranked))
        cute.arch.barrier()
        for expert in cutlass.range(Int32(me.thread), Int32(experts), Int32(me.threads), unroll=1):
            target = memory.advance(parts, me.block * experts + Uint32(expert), 4)
            memory.store(target, shared.load(table + 4 * Uint32(expert), 4), 4)

    @cute.jit
    def launch(ids: Int64, parts: Int64, header: Int64, g: DispatchGeometry, stream: CUstream) -> None:
        threads.start(
            moe_count(ids, parts, header, g), arch, PARTS, DISPATCH_WARPS, stream, 4 * Int32(g.experts)
        )

    return launch, (*[Int64(0)] * 3, example_geometry(DispatchGeometry))
