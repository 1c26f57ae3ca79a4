"""Adds up the parts of the weights' and the bias's gradients, in a fixed order."""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from ...runtime.arguments import ITEM_BYTES
from ..primitives import memory, overlap, threads
from ..primitives.ptx import divisor_count, example_geometry
from ..primitives.reduce import scatter_sums
from . import views
from .geometry import Geometry

_LOADS = 8


def build(arch: str, width: int, weights: str, bias: str, lanes: int) -> tuple[Any, tuple[Any, ...]]:
    """So many `lanes` share a sum."""

    def some_parts(parts: Int64, index: Uint32, first: Uint32, g: Geometry) -> Float32:
        count, numbers = Uint32(g.channels) * (width + 1), [first + i * lanes for i in range(_LOADS)]
        addresses = [memory.advance(parts + 4 * Int64(index), part, 4 * count) for part in numbers]
        wanted = [(part < divisor_count(g.parts)) & (index < count) for part in numbers]
        fetched = [views.fetch([at], 1, "f32", where) for at, where in zip(addresses, wanted, strict=True)]
        return sum((each.values()[0] for each in fetched[1:]), fetched[0].values()[0])

    @cute.kernel
    def conv1d_totals(parts: Int64, dweight: Int64, dbias: Int64, g: Geometry) -> None:
        me = threads.place()
        index, lane = me.block * (me.threads // lanes) + me.thread // lanes, me.thread % lanes
        overlap.await_inputs(arch)
        overlap.release_next(arch)
        total = Float32(0.0)
        for first in cutlass.range(0, Int32(divisor_count(g.parts)), _LOADS * lanes, unroll=1):
            total += some_parts(parts, index, Uint32(first) + lane, g)
        total = scatter_sums([total], lane, lanes)
        channel, tap = index // (width + 1), index % (width + 1)
        wanted = (lane == 0) & (channel < Uint32(g.channels))
        target = memory.advance(dweight, channel * width + tap, ITEM_BYTES[weights])
        views.store(target, [total], weights, wanted & (tap < width))
        views.store(memory.advance(dbias, channel, ITEM_BYTES[bias]), [total], bias, wanted & (tap == width))

    @cute.jit
    def launch(parts: Int64, dweight: Int64, dbias: Int64, g: Geometry, stream: CUstream) -> None:
        threads.start(conv1d_totals(parts, dweight, dbias, g), arch, g.blocks, g.warps, stream)

    return launch, (*[Int64(0)] * 3, example_geometry(Geometry))
