"""A tile of a few channels to its spectrum, or back.

A thread transforms a whole column and later a whole row, and shared memory turns the tile in between.
"""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from ....runtime.arguments import ITEM_BYTES
from ...primitives import floats, memory, overlap, shared
from ...primitives.activation import activate
from ...primitives.ptx import as_bits, as_float, example_geometry, minimum, pick, split_index
from . import butterflies
from .butterflies import CYCLIC, FOLDED, Complex
from .plan import COMPLEX_BYTES, THREADS, TransformGeometry, block_planes


class Tile(NamedTuple):
    image: Int64  # The address of the image's first element.
    channel: Uint32
    top: Int32
    left: Int32


def _words(value: Complex) -> list[Uint32]:
    return [as_bits(part) for part in value]


def _complex(words: list[Uint32]) -> Complex:
    return as_float(words[0]), as_float(words[1])


class Transform:
    """With an `activation`, even "none", it is the inverse transform."""

    def __init__(self, arch: str, size: int, dtype: str, activation: str | None) -> None:
        self.arch, self.size, self.dtype, self.activation = arch, size, dtype, activation
        self.planes, self.item_bytes = block_planes(size), ITEM_BYTES[dtype]
        # Shared memory is [row][plane][column]. The padding gives each thread's row its own banks.
        self.pitch = (size + 1) * COMPLEX_BYTES

    def _column(
        self, index: Uint32, tile: Tile, geometry: TransformGeometry
    ) -> tuple[Uint32, Uint32, Int64, Uint32]:
        """A thread's channel and column, and where that column starts in the image and in shared memory."""
        # Neighbouring threads take neighbours in memory.
        interleaved = geometry.channel_stride < geometry.column_stride
        plane = pick(interleaved, index % self.planes, index // self.size)
        column = pick(interleaved, index // self.planes, index % self.size)
        address = tile.image + Int64(tile.channel + plane) * geometry.channel_stride
        address += Int64(tile.top) * geometry.row_stride
        address += Int64(tile.left + Int32(column)) * geometry.column_stride
        at = shared.dynamic_base() + plane * self.pitch + column * COMPLEX_BYTES
        return tile.channel + plane, column, address, at

    def read_column(self, index: Uint32, tile: Tile, geometry: TransformGeometry, scale: Float32) -> None:
        channel, column, address, at = self._column(index, tile, geometry)
        exists = (channel < Uint32(geometry.channels)) & (Uint32(tile.left) + column < Uint32(geometry.width))
        top = pick(exists, Uint32(tile.top), geometry.height)
        words = []
        for row in range(self.size):
            words += memory.load(address, self.item_bytes, where=top + row < Uint32(geometry.height))
            address += geometry.row_stride
        cute.arch.sync_warp()  # Keeps the loads together, ahead of their uses.
        values = [floats.unpack(word, self.dtype)[0] * scale for word in words]
        folded = list(zip(values[: self.size // 2], values[self.size // 2 :], strict=True))
        for row, value in enumerate(butterflies.forward(folded, FOLDED)):
            shared.store(at + row * self.planes * self.pitch, _words(value))

    def write_row(self, at: Uint32, spectrum: Int64, step: Int64) -> None:
        values = [_complex(shared.load(at + COMPLEX_BYTES * i, COMPLEX_BYTES)) for i in range(self.size)]
        for value in butterflies.forward(values, CYCLIC):
            memory.store(spectrum, _words(value), COMPLEX_BYTES)
            spectrum += step

    def read_row(self, at: Uint32, spectrum: Int64, step: Int64) -> None:
        values = []
        for _ in range(self.size):
            values.append(_complex(memory.load(spectrum, COMPLEX_BYTES, streaming=True)))
            spectrum += step
        cute.arch.sync_warp()
        for i, value in enumerate(butterflies.inverse(values, CYCLIC)):
            shared.store(at + COMPLEX_BYTES * i, _words(value))

    def write_column(self, index: Uint32, tile: Tile, geometry: TransformGeometry, biases: Int64) -> None:
        channel, column, address, at = self._column(index, tile, geometry)
        exists = channel < Uint32(geometry.channels)
        bias_at = biases + Int64(channel) * geometry.bias_stride
        bias = floats.unpack(
            memory.load(bias_at, self.item_bytes, where=exists & (biases != 0))[0], self.dtype
        )[0]
        exists &= column < minimum(Uint32(geometry.step_w), Uint32(geometry.width) - Uint32(tile.left))
        rows = minimum(Uint32(geometry.step_h), Uint32(geometry.height) - Uint32(tile.top))
        rows = pick(exists, rows, 0)
        values = [
            _complex(shared.load(at + row * self.planes * self.pitch, COMPLEX_BYTES))
            for row in range(self.size // 2)
        ]
        upper, lower = zip(*butterflies.inverse(values, FOLDED), strict=True)
        for row, value in enumerate(upper + lower):
            words = floats.to_words([activate(value + bias, str(self.activation))], self.dtype)
            memory.store(address, words, self.item_bytes, where=row < rows)
            address += geometry.row_stride

    @cute.kernel
    def conv2d_transform(
        self, images: Int64, spectrum: Int64, biases: Int64, scale: Float32, geometry: TransformGeometry
    ) -> None:
        thread = Uint32(cute.arch.thread_idx()[0])
        index, channel_block = split_index(Uint32(cute.arch.block_idx()[0]), geometry.channel_blocks)
        band, across = split_index(index + Uint32(geometry.first_tile), geometry.tiles_across)
        image, down = split_index(band, geometry.tiles_down)
        tile = Tile(
            images + Int64(image) * geometry.image_stride,
            channel_block * self.planes,
            Int32(down) * Int32(geometry.step_h) - Int32(geometry.top),
            Int32(across) * Int32(geometry.step_w) - Int32(geometry.left),
        )
        channel, row_at = tile.channel + thread % self.planes, shared.dynamic_base() + thread * self.pitch
        spectrum += Int64(index) * geometry.spectrum_row
        spectrum += Int64(thread // self.planes) * geometry.spectrum_frequency
        step = geometry.spectrum_frequency * (self.size // 2)
        overlap.await_inputs(self.arch)
        if cutlass.const_expr(self.activation is None):
            for column in cutlass.range(Int32(thread), 2 * THREADS, THREADS, unroll=1):
                self.read_column(Uint32(column), tile, geometry, scale)
            cute.arch.barrier()
            overlap.release_next(self.arch)
            self.write_row(row_at, spectrum + Int64(channel * COMPLEX_BYTES), step)
        else:
            # The product wrote no padding channels.
            channel = minimum(channel, Uint32(geometry.channels) - 1)
            self.read_row(row_at, spectrum + Int64(channel * COMPLEX_BYTES), step)
            cute.arch.barrier()
            overlap.release_next(self.arch)
            for column in cutlass.range(Int32(thread), 2 * THREADS, THREADS, unroll=1):
                self.write_column(Uint32(column), tile, geometry, biases)

    @cute.jit
    def launch(
        self,
        images: Int64,
        spectrum: Int64,
        biases: Int64,
        scale: Float32,
        geometry: TransformGeometry,
        stream: CUstream,
    ) -> None:
        self.conv2d_transform(images, spectrum, biases, scale, geometry).launch(
            grid=[geometry.blocks],
            block=[THREADS],
            smem=THREADS * self.pitch,
            min_blocks_per_mp={16: 8, 32: 5, 64: 3}[self.size],
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=overlap.supported(self.arch),
        )


def build(arch: str, size: int, dtype: str, activation: str | None) -> tuple[Any, tuple[Any, ...]]:
    examples = Int64(0), Int64(0), Int64(0), Float32(1.0), example_geometry(TransformGeometry)
    return Transform(arch, size, dtype, activation).launch, examples
