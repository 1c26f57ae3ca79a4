"""At each frequency, y[tile, o] = sum over c of x[tile, c] * conj(w[o, c]), on tensor cores.

A channel's real and imaginary parts are two steps along K. The weights are the A operand, as (re, im). With
the input as (re, im) they give the result's real part, and with (im, -re) its imaginary part.
"""

import itertools
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from ....runtime.device import WARP
from ...primitives import memory, mma, overlap, shared
from ...primitives.ptx import as_bits, example_geometry, keep_order, minimum, pick, read_again, split_index
from .plan import COMPLEX_BYTES, THREADS, WARP_OUTPUTS, WARP_TILES, ProductGeometry

# A stage holds this much of each row.
LINE = 128
STAGES = 4
_SIGNS = (0x80000000, 0x80008000)  # Of the two words that `mma.split` gives.


class Operand(NamedTuple):
    """A block's rows."""

    start: Int64
    rows: Uint32


class Place(NamedTuple):
    frequency: Int64
    # The block's.
    first_output: Uint32
    first_tile: Uint32
    # Within the block: the lane's first output, and the warp's first tile.
    output: Uint32
    tile: Uint32


def _operand(
    spectrum: Int64, frequency: Int64, first: Uint32, most: int, rows: Int64, row_bytes: Int64
) -> Operand:
    return Operand(
        spectrum + (frequency * rows + Int64(first)) * row_bytes, minimum(Uint32(rows) - first, most)
    )


def _offset(row: Uint32, column: Uint32) -> Uint32:
    """Eight lanes read half a line each of two rows that differ in one of their low two bits."""
    return row * LINE + (column ^ ((row ^ (row >> 1)) % 2 * 64))


def _split_row(at: Uint32, operand: str) -> list[list[Uint32]]:
    """(re, im) for each of four products: the small terms of two channels, then the large."""
    parts = [mma.split(word, operand) for word in shared.load(at, 16)]
    return [[parts[i][part], parts[i + 1][part]] for part in (1, 0) for i in (0, 2)]


def _weights(at: Uint32, next_at: Uint32) -> list[list[list[Uint32]]]:
    """For each of the four products, the A operands of the lane's outputs 0 and 1, and of 16 and 17."""
    rows = [[_split_row(row + below * LINE, "a") for row in (at, next_at)] for below in (0, 16)]
    return [[[up[i][0], down[i][0], up[i][1], down[i][1]] for up, down in rows] for i in range(4)]


def _add_octets(weights: list[list[list[Uint32]]], at: Uint32, sums: list[Float32]) -> list[Float32]:
    """Eight channels, for as many eights of tiles as there are sums."""
    added: list[Float32] = []
    for first in range(0, len(sums), 16):
        products = [[Float32(0.0)] * 4] * 4
        for step, (re, im) in enumerate(_split_row(at + first // 2 * LINE, "b")):
            part = 1 - step // 2
            operands = itertools.product(weights[step], ((re, im), (im, re ^ Uint32(_SIGNS[part]))))
            products = [
                mma.warp_mma(a, b, c, mma.SPLIT_TYPES[part])
                for (a, b), c in zip(operands, products, strict=True)
            ]
        added += [sums[first + i] + products[i // 4][i % 4] for i in range(16)]
    return added


@cute.jit
def _add_if(
    wanted: Boolean, weights: list[list[list[Uint32]]], at: Uint32, sums: list[Float32]
) -> list[Float32]:
    keep_order()  # Or the assembler overlaps so many products that it spills.
    if wanted:
        sums = _add_octets(weights, at, sums)
    return sums


class Product:
    def __init__(self, arch: str, output_warps: int) -> None:
        self.arch, self.output_warps = arch, output_warps
        self.outputs, self.tiles = WARP_OUTPUTS * output_warps, WARP_TILES * (THREADS // WARP // output_warps)
        self.stage_bytes = (self.outputs + self.tiles) * LINE

    def fill(self, thread: Uint32, w: Operand, x: Operand, row_bytes: Uint32, index: Uint32) -> None:
        stage = shared.dynamic_base() + index % STAGES * self.stage_bytes
        row, column = thread // 8, index * LINE + thread % 8 * 16
        target = stage + _offset(row, thread % 8 * 16)
        for operand, first, count in ((w, 0, self.outputs), (x, self.outputs, self.tiles)):
            source = memory.advance(operand.start + Int64(column), row, row_bytes)
            # Rows that don't exist are left alone, since their sums are never stored.
            left = pick(index * LINE < row_bytes, Int32(operand.rows - row), 0)
            for i in range(0, count, THREADS // 8):
                shared.copy_async(target + (first + i) * LINE, source, 16, column < row_bytes, i < left)
                source = memory.advance(source, row_bytes, THREADS // 8)
        shared.commit_copies()

    def multiply(
        self, thread: Uint32, place: Place, tiles: Uint32, stage: Uint32, half: Uint32, sums: list[Float32]
    ) -> list[Float32]:
        """Adds half a line. `tiles` are the block's."""
        column = half * 64 + thread % 4 * 16
        weights = _weights(*(stage + _offset(place.output + i, column) for i in range(2)))
        at = stage + self.outputs * LINE + _offset(place.tile + thread % WARP // 4, column)
        return [
            total
            for first, end in ((0, 16), (16, 32), (32, WARP_TILES))
            for total in _add_if(
                place.tile + first < tiles, weights, at + first * LINE, sums[2 * first : 2 * end]
            )
        ]

    def locate(self, thread: Uint32, block: Uint32, geometry: ProductGeometry) -> Place:
        rest, tile_block = split_index(block, geometry.tile_blocks)
        frequency, output_block = split_index(rest, geometry.output_blocks)
        warp = thread // WARP
        return Place(
            Int64(frequency),
            output_block * self.outputs,
            tile_block * self.tiles,
            warp % self.output_warps * WARP_OUTPUTS + thread % WARP // 4 * 2,
            warp // self.output_warps * WARP_TILES,
        )

    def store(self, y: Int64, geometry: ProductGeometry, sums: list[Float32]) -> None:
        """A row of the result has room for an even number of outputs."""
        # Worked out anew, so that the main loop has their registers.
        thread = read_again("%tid.x")
        place = self.locate(thread, read_again("%ctaid.x"), geometry)
        output, tile = place.first_output + place.output, place.first_tile + place.tile + thread % 4 * 2
        y += (place.frequency * geometry.tiles + Int64(tile)) * geometry.out_row + Int64(
            output * COMPLEX_BYTES
        )
        tiles, outputs = Int32(Uint32(geometry.tiles) - tile), Int32(Uint32(geometry.outputs) - output)
        for octet, row, half in itertools.product(range(WARP_TILES // 8), range(2), range(2)):
            target = memory.advance(y, Uint32(geometry.out_row), 8 * octet + row) + 16 * half * COMPLEX_BYTES
            words = [as_bits(sums[16 * octet + 8 * half + row + i]) for i in (0, 4, 2, 6)]
            memory.store(target, words, 16, where=(8 * octet + row < tiles) & (16 * half < outputs))

    @cute.kernel
    def conv2d_spectra_product(
        self, weights: Int64, inputs: Int64, y: Int64, geometry: ProductGeometry
    ) -> None:
        thread, row_bytes = Uint32(cute.arch.thread_idx()[0]), Uint32(geometry.in_row)
        place = self.locate(thread, Uint32(cute.arch.block_idx()[0]), geometry)
        w = _operand(
            weights, place.frequency, place.first_output, self.outputs, geometry.outputs, geometry.in_row
        )
        x = _operand(inputs, place.frequency, place.first_tile, self.tiles, geometry.tiles, geometry.in_row)
        overlap.await_inputs(self.arch)
        for ahead in cutlass.range_constexpr(STAGES - 1):
            self.fill(thread, w, x, row_bytes, Uint32(ahead))
        sums = [Float32(0.0)] * (2 * WARP_TILES)
        for index in cutlass.range(Int32((row_bytes - 1) // LINE + 1), unroll=1):
            shared.await_copies(STAGES - 2)
            cute.arch.barrier()
            self.fill(thread, w, x, row_bytes, Uint32(index) + (STAGES - 1))
            stage = shared.dynamic_base() + Uint32(index) % STAGES * self.stage_bytes
            for half in cutlass.range(2, unroll=1):
                sums = self.multiply(thread, place, x.rows, stage, Uint32(half), sums)
        overlap.release_next(self.arch)
        self.store(y, geometry, sums)

    @cute.jit
    def launch(
        self, weights: Int64, inputs: Int64, y: Int64, geometry: ProductGeometry, stream: CUstream
    ) -> None:
        self.conv2d_spectra_product(weights, inputs, y, geometry).launch(
            grid=[geometry.blocks],
            block=[THREADS],
            smem=STAGES * self.stage_bytes,
            stream=stream,
            use_pdl=overlap.supported(self.arch),
        )


def build(arch: str, output_warps: int) -> tuple[Any, tuple[Any, ...]]:
    examples = Int64(0), Int64(0), Int64(0), example_geometry(ProductGeometry)
    return Product(arch, output_warps).launch, examples
