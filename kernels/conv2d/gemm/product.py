"""The implicit GEMM: a warp has 16 pixels, and all of the block's output channels.

While one step along K is multiplied, the next one's input is on its way to registers, and the weights of
the two after it to shared memory.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from ....runtime.device import WARP
from ...primitives import memory, overlap, shared
from ...primitives.ptx import example_geometry, read_again, split_index
from . import gather
from .gather import Pixel
from .plan import SLOTS, WARP_PIXELS, Geometry
from .tile import Channels, Tile


class Product:
    def __init__(self, arch: str, warps: int, ragged: bool, *tile: Any) -> None:
        self.arch, self.threads, self.ragged = arch, WARP * warps, ragged
        self.tile = Tile(arch, self.threads, *tile)
        self.layout = self.tile.layout
        self.tables = SLOTS * self.layout.weight_bytes
        self.biases = self.tables + SLOTS * self.layout.table_bytes

    def _place(self, thread: Uint32, block: Uint32, geometry: Geometry) -> tuple[list[Uint32], Uint32]:
        """The thread's two pixels, and the block's tile of channels."""
        pixel_tile, channel_tile = split_index(block, geometry.channel_tiles)
        first = (pixel_tile * (self.threads // WARP) + thread // WARP) * WARP_PIXELS
        return [first + pixel for pixel in self.tile.pixels(thread)], channel_tile

    def copy(self, thread: Uint32, weights: Int64, table: Int64, step: Uint32, steps: Uint32) -> None:
        """A step's weights, and the table of the step after it."""
        layout, target = self.layout, shared.dynamic_base() + 16 * thread
        source = memory.advance(weights + Int64(16 * thread), step, layout.weight_bytes)
        for i in range(0, layout.weight_bytes, 16 * self.threads):
            wanted = step < steps
            if i + 16 * self.threads > layout.weight_bytes:
                wanted &= i + 16 * thread < layout.weight_bytes
            shared.copy_async(target + step % SLOTS * layout.weight_bytes + i, source + i, 16, where=wanted)
        source = memory.advance(table + Int64(16 * thread), step + 1, layout.table_bytes)
        target += self.tables + step % SLOTS * layout.table_bytes
        shared.copy_async(target, source, 16, where=(step + 1 < steps) & (16 * thread < layout.table_bytes))
        shared.commit_copies()

    def step(
        self,
        thread: Uint32,
        pixels: list[Pixel],
        slot: Uint32,
        state: list[Any],
        more: bool,
    ) -> list[Any]:
        """`state` is the sums, then the words fetched for each pixel, then the taps if they are `ragged`."""
        layout, count = self.layout, self.layout.channels // 2
        words = 16 if layout.piece_bytes == 2 else 8
        totals, taps = state[:count], state[count + 2 * words :]
        upper, lower = (
            gather.operand_words(state[count + i : count + i + words], taps, layout.piece_bytes)
            for i in (0, words)
        )
        weights = shared.dynamic_base() + slot * layout.weight_bytes
        table = (
            shared.dynamic_base()
            + self.tables
            + slot * layout.table_bytes
            + thread % 4 * (layout.table_bytes // 4)
        )
        fetched: list[list[Uint32]] = [[], []]
        sums, entries = totals, []
        for quarter in range(4):
            # The next step's pieces are asked for between the products, which hide the arithmetic.
            part = max(layout.table_bytes // 16, 16)
            if more and quarter * part < layout.table_bytes // 4:
                new = shared.load_words(table + quarter * part, part // 4)
                for row, pieces in zip(fetched, gather.fetch(pixels, new, layout.piece_bytes), strict=True):
                    row += pieces
                entries += new
                cute.arch.sync_warp()  # Or the assembler puts the loads off until the products are done.
            a = [upper[2 * quarter], lower[2 * quarter], upper[2 * quarter + 1], lower[2 * quarter + 1]]
            # fp32 starts new sums at each step, since the tensor cores truncate theirs.
            fresh = layout.parts == 2 and quarter == 0
            sums = self.tile.multiply_quarter(a, weights, quarter, thread % WARP, sums, fresh)
        self.tile.await_sums()
        if layout.parts == 2:
            sums = [total + value for total, value in zip(totals, sums, strict=True)]
        return [*sums, *fetched[0], *fetched[1], *(entries[1::2] if self.ragged else [])]

    def start(self, thread: Uint32, pixels: list[Pixel], table: Int64) -> list[Any]:
        layout = self.layout
        table += Int64(thread % 4 * (layout.table_bytes // 4))
        entries = memory.load(table, layout.table_bytes // 4)
        upper, lower = gather.fetch(pixels, entries, layout.piece_bytes)
        return [
            *[Float32(0.0)] * (layout.channels // 2),
            *upper,
            *lower,
            *(entries[1::2] if self.ragged else []),
        ]

    def _channels(self, channel_tile: Uint32, geometry: Geometry) -> Channels:
        group, group_tile = split_index(channel_tile, geometry.group_tiles)
        first = group_tile * self.layout.channels
        return Channels(
            Int64(group) * geometry.group_outputs + Int64(first), Int32(geometry.group_outputs) - Int32(first)
        )

    def store(self, out: Int64, geometry: Geometry, sums: list[Float32]) -> None:
        # Worked out anew, so that the main loop has their registers.
        thread = read_again("%tid.x")
        indices, channel_tile = self._place(thread, read_again("%ctaid.x"), geometry)
        pixels = [gather.output_of(index, geometry) for index in indices]
        channels, biases = self._channels(channel_tile, geometry), shared.dynamic_base() + self.biases
        self.tile.store(thread, out, geometry.out_channel, channels, pixels, biases, sums)

    def await_step(self) -> None:
        shared.await_copies(SLOTS - 2)
        if self.tile.wgmma:
            shared.publish()
        cute.arch.barrier()

    @cute.kernel
    def conv2d_gemm(self, x: Int64, arranged: Int64, biases: Int64, out: Int64, geometry: Geometry) -> None:
        thread, steps = Uint32(cute.arch.thread_idx()[0]), Uint32(geometry.steps)
        indices, channel_tile = self._place(thread, Uint32(cute.arch.block_idx()[0]), geometry)
        x += Int64(split_index(channel_tile, geometry.group_tiles)[0]) * geometry.x_group
        pixels = [gather.locate(indices[0], x, geometry), gather.locate(indices[1], x, geometry)]
        weights = memory.advance(arranged, channel_tile * steps, self.layout.weight_bytes)
        table = arranged + geometry.table_offset
        overlap.await_inputs(self.arch)
        for ahead in cutlass.range_constexpr(SLOTS - 1):
            self.copy(thread, weights, table, Uint32(ahead), steps)
        state = self.start(thread, pixels, table)
        channels = self._channels(channel_tile, geometry)
        self.tile.stage_biases(
            thread, biases, geometry.bias_stride, channels, shared.dynamic_base() + self.biases
        )
        for step in cutlass.range(Int32(steps) - 1, unroll=1):
            self.await_step()
            self.copy(thread, weights, table, Uint32(step) + (SLOTS - 1), steps)
            state = self.step(thread, pixels, Uint32(step) % SLOTS, state, True)
        self.await_step()
        overlap.release_next(self.arch)
        self.store(out, geometry, self.step(thread, pixels, (steps - 1) % SLOTS, state, False))

    @cute.jit
    def launch(
        self, x: Int64, arranged: Int64, biases: Int64, out: Int64, geometry: Geometry, stream: CUstream
    ) -> None:
        self.conv2d_gemm(x, arranged, biases, out, geometry).launch(
            grid=[geometry.blocks],
            block=[self.threads],
            smem=self.biases + 4 * self.layout.channels,
            stream=stream,
            use_pdl=overlap.supported(self.arch),
        )


def build(arch: str, *arguments: Any) -> tuple[Any, tuple[Any, ...]]:
    return Product(arch, *arguments).launch, (*[Int64(0)] * 4, example_geometry(Geometry))
