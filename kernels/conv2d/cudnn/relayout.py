"""Copies images within or between memory formats, and may add the bias and activate on the way.

A thread moves a few channels of a few pixels. Either side is contiguous along one of the two.
"""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int64, Uint32, cute

from ....runtime.arguments import ITEM_BYTES
from ...primitives import floats, memory, overlap
from ...primitives.activation import activate
from ...primitives.ptx import divisor_count, example_geometry, split_index
from .plan import THREADS, Geometry, Move


def _flipped(lines: list[list[Float32]]) -> list[list[Float32]]:
    return [list(line) for line in zip(*lines, strict=True)]


def build(arch: str, move: Move) -> tuple[Any, tuple[Any, ...]]:
    item_bytes = ITEM_BYTES[move.dtype]

    def move_item(source: Int64, biases: Int64, target: Int64, g: Geometry) -> None:
        image, block = split_index(Uint32(cute.arch.block_idx()[0]), g.image_blocks)
        index = block * THREADS + Uint32(cute.arch.thread_idx()[0])
        rest, near = split_index(index, g.near_bundles)
        far, run = split_index(rest, g.runs)
        channel, pixel = (
            Int64(far * divisor_count(g.near_bundles) + near) * move.bundle,
            Int64(run) * move.run,
        )
        exists = channel < g.channels

        def lines(start: Int64, channels_last: bool) -> list[tuple[Int64, int]]:
            """The address and length of each contiguous part."""
            start += Int64(image) * g.channels * g.pixels * item_bytes
            if channels_last:
                return [
                    (start + ((pixel + i) * g.channels + channel) * item_bytes, move.bundle)
                    for i in range(move.run)
                ]
            return [
                (start + ((channel + i) * g.pixels + pixel) * item_bytes, move.run)
                for i in range(move.bundle)
            ]

        def load(address: Int64, count: int, where: Any) -> list[Float32]:
            return floats.from_words(memory.load(address, count * item_bytes, where=where), move.dtype)[
                :count
            ]

        overlap.await_inputs(arch)
        values = [load(address, count, exists) for address, count in lines(source, move.from_last)]
        planes = _flipped(values) if move.from_last else values
        if move.activation is not None:
            for i, plane in enumerate(planes):
                (bias,) = load(biases + (channel + i) * g.bias_stride, 1, exists & (biases != 0))
                plane[:] = [activate(value + bias, move.activation) for value in plane]
        overlap.release_next(arch)
        for (address, count), line in zip(
            lines(target, move.to_last), _flipped(planes) if move.to_last else planes, strict=True
        ):
            memory.store(address, floats.to_words(line, move.dtype), count * item_bytes, where=exists)

    @cute.kernel
    def conv2d_relayout(source: Int64, biases: Int64, target: Int64, geometry: Geometry) -> None:
        move_item(source, biases, target, geometry)

    @cute.jit
    def launch(source: Int64, biases: Int64, target: Int64, geometry: Geometry, stream: CUstream) -> None:
        conv2d_relayout(source, biases, target, geometry).launch(
            grid=[geometry.blocks], block=[THREADS], stream=stream, use_pdl=overlap.supported(arch)
        )

    return launch, (*[Int64(0)] * 3, example_geometry(Geometry))
