"""Adds up the parts of the weights' and the bias's gradients, in a fixed order.

A block has a sum for each lane, and its warps take turns at the parts.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from ...runtime.arguments import ITEM_BYTES
from ...runtime.device import WARP
from ..primitives import memory, overlap, shared, threads
from ..primitives.ptx import as_bits, as_float, divisor_count, example_geometry, split_index
from . import views
from .config import PARTS_AT_A_TIME
from .geometry import Geometry


def build(arch: str, width: int, weights: str, bias: str) -> tuple[Any, tuple[Any, ...]]:
    def some_parts(parts: Int64, index: Uint32, first: Uint32, g: Geometry) -> Float32:
        count, numbers = Uint32(g.channels) * (width + 1), [first + i for i in range(PARTS_AT_A_TIME)]
        addresses = [memory.advance(parts + 4 * Int64(index), part, 4 * count) for part in numbers]
        wanted = [(part < divisor_count(g.parts)) & (index < count) for part in numbers]
        fetched = [views.fetch([at], 1, "f32", where) for at, where in zip(addresses, wanted, strict=True)]
        return sum((each.values()[0] for each in fetched[1:]), fetched[0].values()[0])

    @cute.kernel
    def conv1d_totals(parts: Int64, dweight: Int64, dbias: Int64, g: Geometry) -> None:
        me, total = threads.place(), Float32(0.0)
        index, own = me.block * WARP + me.lane, shared.dynamic_base() + 4 * me.thread
        overlap.await_inputs(arch)
        overlap.release_next(arch)
        start, step = Int32(me.warp * PARTS_AT_A_TIME), Int32(me.warps * PARTS_AT_A_TIME)
        for first in cutlass.range(start, Int32(divisor_count(g.parts)), step, unroll=1):
            total += some_parts(parts, index, Uint32(first), g)
        shared.store(own, [as_bits(total)])
        cute.arch.barrier()
        if me.warp == 0:
            for other in cutlass.range(1, Int32(me.warps), unroll=4):
                total += as_float(shared.load(own + Uint32(other) * (4 * WARP), 4)[0])
            tap, channel = split_index(index, g.groups)
            target = memory.advance(dweight, channel * width + tap, ITEM_BYTES[weights])
            views.store(target, [total], weights, tap < width)
            views.store(memory.advance(dbias, channel, ITEM_BYTES[bias]), [total], bias, tap == width)

    @cute.jit
    def launch(parts: Int64, dweight: Int64, dbias: Int64, g: Geometry, stream: CUstream) -> None:
        kernel = conv1d_totals(parts, dweight, dbias, g)
        threads.start(kernel, arch, g.blocks, g.warps, stream, 4 * WARP * Int32(g.warps))

    return launch, (*[Int64(0)] * 3, example_geometry(Geometry))
