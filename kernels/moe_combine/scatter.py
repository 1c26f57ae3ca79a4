"""Copies the rows of a large dispatch, once the slots are known.

Each warp has one piece, so the GPU deals the work out as its SMs fall idle. They don't all write equally
fast, and a dispatch's fixed shares would wait for the slowest.
"""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, Uint32, cute

from ..primitives import memory, overlap, threads
from ..primitives.ptx import divisor_count, example_geometry, minimum, split_index
from .geometry import DispatchGeometry
from .pieces import Addresses, Copier, Targets, token_at


def build(arch: str, units: tuple[int, ...]) -> tuple[Any, tuple[Any, ...]]:
    copier = Copier(units)

    @cute.kernel
    def moe_scatter(source: Addresses, slots: Int64, rows: Addresses, g: DispatchGeometry) -> None:
        me, topk = threads.place(), divisor_count(g.topk)
        token, piece = split_index(me.block * me.warps + me.warp, g.pieces)
        overlap.await_inputs(arch)
        overlap.release_next(arch)
        if token < Uint32(g.tokens):
            row = memory.load(memory.advance(slots, token * topk + minimum(me.lane, topk - 1), 4), 4)[0]
            copier.copy(
                me.lane, piece, token_at(*source, token, g), Boolean(True), Targets(rows, row, topk), g
            )

    @cute.jit
    def launch(
        x: Int64,
        scales: Int64,
        slots: Int64,
        rows: Int64,
        row_scales: Int64,
        g: DispatchGeometry,
        stream: CUstream,
    ) -> None:
        kernel = moe_scatter(Addresses(x, scales), slots, Addresses(rows, row_scales), g)
        threads.start(kernel, arch, Int32(divisor_count(g.blocks)), divisor_count(g.warps), stream)

    return launch, (*[Int64(0)] * 5, example_geometry(DispatchGeometry))
