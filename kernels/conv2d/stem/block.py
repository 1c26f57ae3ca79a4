"""The stem kernel. A warp has one row of each tile, and the next two tiles' patches are on their way."""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from ....runtime.device import WARP
from ....runtime.family import ceil_div
from ...primitives import memory, overlap, shared
from ...primitives.ptx import example_geometry, permute_bytes, pick, split_index
from ..gemm.arrangement import NO_TAP
from ..gemm.gather import real_halves
from ..gemm.plan import WARP_PIXELS
from ..gemm.tile import Channels, Tile
from .plan import SLOTS, THREADS, WARPS, Geometry, Patch


class Word(NamedTuple):
    """One of a pixel's operand: where its one or two pieces lie from the pixel's first, and what counts."""

    offsets: list[Uint32]
    mask: Uint32 | None


class Block:
    def __init__(self, arch: str, patch: Patch, *tile: Any) -> None:
        self.arch, self.patch, self.tile = arch, patch, Tile(arch, THREADS, *tile)
        self.layout = self.tile.layout
        self.biases = ceil_div(patch.quarters, 4) * self.layout.weight_bytes
        self.slots, self.slot_bytes = self.biases + 4 * self.layout.channels, patch.copies * patch.copy_bytes

    def copy_weights(self, thread: Uint32, weights: Int64) -> None:
        for i in range(0, self.biases, 16 * THREADS):
            shared.copy_async(shared.dynamic_base() + 16 * thread + i, weights + Int64(16 * thread) + i, 16)

    def read_table(self, thread: Uint32, table: Int64) -> list[Word]:
        size, quarter_bytes, words = self.layout.piece_bytes, self.layout.table_bytes // 16, []
        table += Int64(thread % 4 * 4 * quarter_bytes)
        for quarter in range(self.patch.quarters):
            at = table + quarter // 4 * self.layout.table_bytes + quarter % 4 * quarter_bytes
            entries = memory.load(at, quarter_bytes)
            offsets, taps = [offset * size for offset in entries[0::2]], entries[1::2]
            masks = [real_halves(tap) if size == 4 else Uint32(0xFFFF) for tap in taps]
            last = quarter == self.patch.quarters - 1
            if last:  # It may reach past the last run.
                offsets, masks = (
                    [pick(tap != NO_TAP * 0x10001, value, 0) for tap, value in zip(taps, values, strict=True)]
                    for values in (offsets, masks)
                )
            for i in range(0, len(taps), 4 // size):
                mask = masks[i] if size == 4 else masks[i] | masks[i + 1] << 16
                words.append(Word(offsets[i : i + 4 // size], mask if last or self.patch.ragged else None))
        return words

    def _locate(self, tile: Uint32, geometry: Geometry) -> tuple[Int64, Uint32, Uint32]:
        """Its image, and its first row and column of the output."""
        band, across = split_index(tile, geometry.tiles_across)
        image, down = split_index(band, geometry.tiles_down)
        return Int64(image), down * WARPS, across * WARP_PIXELS

    def copy_patch(self, thread: Uint32, x: Int64, tile: Uint32, slot: Uint32, g: Geometry) -> None:
        patch, (image, row, column) = self.patch, self._locate(tile, g)
        top = Int32(row) * patch.stride_h - Int32(g.top)
        left = Int32(column) * patch.pixel_bytes - Int32(g.left_bytes)
        x += image * g.x_image + Int64(top) * g.x_row + Int64(left)
        target = shared.dynamic_base() + self.slots + slot * self.slot_bytes
        for index in (thread + i for i in range(0, patch.copies, THREADS)):
            line, byte = index // patch.row_copies, index % patch.row_copies * patch.copy_bytes
            plane, y = line // patch.rows, line % patch.rows
            inside = (Uint32(top) + y < Uint32(g.height)) & (Uint32(left) + byte < Uint32(g.x_row))
            shared.copy_async(
                target + index * patch.copy_bytes,
                x + (Int64(plane) * g.x_channel + Int64(y) * g.x_row + Int64(byte)),
                patch.copy_bytes,
                inside,
                where=(index < patch.copies) & (tile < Uint32(g.tiles)),
            )
        shared.commit_copies()

    def _gather(self, pixel: Uint32, word: Word) -> Uint32:
        pieces = [shared.load(pixel + offset, self.layout.piece_bytes)[0] for offset in word.offsets]
        value = pieces[0] if len(pieces) == 1 else permute_bytes(pieces[0], pieces[1], 0x5410)
        return value if word.mask is None else value & word.mask

    def multiply(self, thread: Uint32, words: list[Word], slot: Uint32) -> list[Float32]:
        patch, base = self.patch, shared.dynamic_base()
        row = base + self.slots + slot * self.slot_bytes + thread // WARP * (patch.stride_h * patch.pitch)
        pixels = [row + patch.first_byte + pixel * patch.pixel_bytes for pixel in self.tile.pixels(thread)]
        a = [self._gather(pixel, word) for word in words for pixel in pixels]
        sums = [Float32(0.0)] * (self.layout.channels // 2)
        for i in range(patch.quarters):
            weights = base + i // 4 * self.layout.weight_bytes
            sums = self.tile.multiply_quarter(
                a[4 * i : 4 * i + 4], weights, i % 4, thread % WARP, sums, i == 0
            )
        self.tile.await_sums()
        return sums

    def store(
        self, thread: Uint32, out: Int64, tile: Uint32, channels: Channels, sums: list[Float32], g: Geometry
    ) -> None:
        image, row, left = self._locate(tile, g)
        row += thread // WARP
        out += image * g.out_image + Int64(row) * g.out_row
        pixels = [
            ((row < Uint32(g.out_height)) & (column < Uint32(g.out_width)), Int64(column) * g.out_column)
            for column in (left + pixel for pixel in self.tile.pixels(thread))
        ]
        self.tile.store(
            thread, out, g.out_channel, channels, pixels, shared.dynamic_base() + self.biases, sums
        )

    @cute.kernel
    def conv2d_stem(self, x: Int64, arranged: Int64, biases: Int64, out: Int64, geometry: Geometry) -> None:
        thread, workers = Uint32(cute.arch.thread_idx()[0]), Uint32(geometry.workers)
        worker, channel_tile = split_index(Uint32(cute.arch.block_idx()[0]), geometry.channel_tiles)
        first = channel_tile * self.layout.channels
        channels = Channels(Int64(first), Int32(geometry.outputs) - Int32(first))
        overlap.await_inputs(self.arch)
        self.copy_weights(thread, memory.advance(arranged, channel_tile, self.biases))
        for ahead in cutlass.range_constexpr(SLOTS - 1):
            self.copy_patch(thread, x, worker + ahead * workers, Uint32(ahead), geometry)
        words = self.read_table(thread, arranged + geometry.table_offset)
        self.tile.stage_biases(
            thread, biases, geometry.bias_stride, channels, shared.dynamic_base() + self.biases
        )
        if cutlass.const_expr(self.tile.wgmma):
            shared.await_copies(SLOTS - 2)
            shared.publish()
        slot = Uint32(0)
        for tile in cutlass.range(Int32(worker), Int32(geometry.tiles), Int32(workers), unroll=1):
            shared.await_copies(SLOTS - 2)
            cute.arch.barrier()
            self.copy_patch(
                thread, x, Uint32(tile) + (SLOTS - 1) * workers, (slot + SLOTS - 1) % SLOTS, geometry
            )
            self.store(thread, out, Uint32(tile), channels, self.multiply(thread, words, slot), geometry)
            slot = (slot + 1) % SLOTS
        overlap.release_next(self.arch)

    @cute.jit
    def launch(
        self, x: Int64, arranged: Int64, biases: Int64, out: Int64, geometry: Geometry, stream: CUstream
    ) -> None:
        self.conv2d_stem(x, arranged, biases, out, geometry).launch(
            grid=[geometry.blocks],
            block=[THREADS],
            smem=self.patch.shared_bytes(self.layout),
            min_blocks_per_mp=self.patch.blocks_by_registers(self.layout, self.tile.wgmma),
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=overlap.supported(self.arch),
        )


def build(arch: str, *arguments: Any) -> tuple[Any, tuple[Any, ...]]:
    return Block(arch, *arguments).launch, (*[Int64(0)] * 4, example_geometry(Geometry))
