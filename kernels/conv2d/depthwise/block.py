"""The depthwise kernel: stage the planes, let each warp turn its own into outputs, and write those."""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from ....runtime.device import WARP
from ...primitives import floats, memory, overlap, shared
from ...primitives.activation import activate
from ...primitives.ptx import example_geometry, minimum, split_index
from .direct import Direct
from .plan import Geometry, Shape
from .planes import Mover, Window, plane_at
from .toeplitz import Toeplitz


class Block:
    def __init__(self, arch: str, shape: Shape) -> None:
        self.arch, self.shape = arch, shape
        self.product = Toeplitz(shape) if shape.toeplitz else Direct(shape)
        self.reader = Mover(shape, shape.reach(0, shape.tile), shape.staged_words)
        self.writer = Mover(shape, shape.tile, shape.tile * shape.item_bytes // 4)

    def locate(self, x: Int64, out: Int64, g: Geometry) -> tuple[Uint32, Window, Window]:
        """The block's first channel, and what it reads and writes."""
        shape = self.shape
        rest, channel_block = split_index(Uint32(cute.arch.block_idx()[0]), g.channel_blocks)
        rest, across = split_index(rest, g.tiles_across)
        image, down = split_index(rest, g.tiles_down)
        channel, row, column = (
            channel_block * shape.planes,
            Int32(down * shape.tile),
            Int32(across * shape.tile),
        )
        channels = Uint32(g.channels) - channel
        top, left = (
            row * shape.stride[0] - Int32(g.top),
            column * shape.stride[1] - Int32(g.left) - shape.lead,
        )
        x += Int64(image) * g.x_image + Int64(channel) * g.x_channel
        out += Int64(image) * g.out_image + Int64(channel) * g.out_channel
        source = Window(
            x, g.x_channel, g.x_row, g.x_column, top, left, channels, Uint32(g.height), Uint32(g.width)
        )
        sizes = channels, Uint32(g.out_height), Uint32(g.out_width)
        return channel, source, Window(out, g.out_channel, g.out_row, g.out_column, row, column, *sizes)

    def load_filters(self, thread: Uint32, weights: Int64, first: Uint32, g: Geometry) -> list[list[Uint32]]:
        """For each of the warp's planes, the lane's column of the staged weights."""
        shape, filters = self.shape, []
        column = thread % WARP - shape.lead
        for plane in range(0, shape.planes, shape.warps):
            channel = minimum(first + thread // WARP + plane, Uint32(g.channels) - 1)
            address = weights + Int64(channel) * g.weight_channel + Int64(column) * g.weight_column
            rows = (address + row * g.weight_row for row in range(shape.kernel[0]))
            filters.append(
                [memory.load(at, shape.item_bytes, where=column < shape.kernel[1])[0] for at in rows]
            )
        return filters

    def store_filters(self, thread: Uint32, filters: list[list[Uint32]]) -> None:
        shape, lane, size = self.shape, thread % WARP, self.shape.item_bytes
        for i, rows in enumerate(filters):
            at = plane_at(shape, thread // WARP + i * shape.warps) + shape.filter_offset + lane * size
            shared.store(at - 8 * size, [Uint32(0)], size, where=lane < 8)
            for word in rows:
                shared.store(at, [word], size, where=lane < shape.filter_pitch)
                if shape.filter_pitch > WARP:
                    shared.store(at + WARP * size, [Uint32(0)], size, where=lane < shape.filter_pitch - WARP)
                at += shape.filter_pitch * size

    def finish(self, lane: Uint32, plane: Uint32, sums: list[Float32], bias: Uint32) -> None:
        shape = self.shape
        values = [activate(total + floats.unpack(bias, shape.dtype)[0], shape.activation) for total in sums]
        cute.arch.sync_warp()  # The outputs replace the input.
        for i, (row, column, length) in enumerate(self.product.places(lane)):
            words = floats.to_words(values[i * length : (i + 1) * length], shape.dtype)
            for j in range(0, len(words), 4):
                shared.store(plane + row * shape.pitch + column * shape.item_bytes + 4 * j, words[j : j + 4])

    @cute.jit
    def convolve(self, lane: Uint32, plane: Uint32, bias: Uint32) -> None:
        shape = self.shape
        sums = [Float32(0.0)] * (shape.tile**2 // WARP)
        unroll = shape.kernel[0] if cutlass.const_expr(shape.kernel[0] <= (7 if shape.toeplitz else 3)) else 1
        for row in cutlass.range(shape.kernel[0], unroll=unroll):
            rows = plane + Uint32(row) * (shape.dilation[0] * shape.pitch)
            taps = plane + shape.filter_offset + Uint32(row) * (shape.filter_pitch * shape.item_bytes)
            sums = self.product.add_kernel_row(lane, rows, taps, sums)
        self.finish(lane, plane, sums, bias)

    @cute.kernel
    def conv2d_depthwise(
        self, x: Int64, weights: Int64, biases: Int64, out: Int64, geometry: Geometry
    ) -> None:
        shape, thread = self.shape, Uint32(cute.arch.thread_idx()[0])
        first, source, target = self.locate(x, out, geometry)
        overlap.await_inputs(self.arch)
        filters = self.load_filters(thread, weights, first, geometry)
        # Small filters wait in registers, so that their loads and the input's are under way together.
        if cutlass.const_expr(len(filters) * shape.kernel[0] <= 16):
            self.reader.read(thread, source)
            self.store_filters(thread, filters)
        else:
            self.store_filters(thread, filters)
            self.reader.read(thread, source)
        cute.arch.barrier()
        planes = Int32(minimum(source.channels, shape.planes))
        for plane in cutlass.range(
            cute.arch.make_warp_uniform(Int32(thread // WARP)), planes, shape.warps, unroll=1
        ):
            bias_at = biases + Int64(first + Uint32(plane)) * geometry.bias_stride
            bias = memory.load(bias_at, shape.item_bytes, where=biases != 0)[0]
            self.convolve(thread % WARP, plane_at(shape, Uint32(plane)), bias)
        cute.arch.barrier()
        overlap.release_next(self.arch)
        self.writer.write(thread, target)

    @cute.jit
    def launch(
        self, x: Int64, weights: Int64, biases: Int64, out: Int64, geometry: Geometry, stream: CUstream
    ) -> None:
        self.conv2d_depthwise(x, weights, biases, out, geometry).launch(
            grid=[geometry.blocks],
            block=[WARP * self.shape.warps],
            smem=self.shape.shared_bytes,
            stream=stream,
            use_pdl=overlap.supported(self.arch),
        )


def build(arch: str, shape: Shape) -> tuple[Any, tuple[Any, ...]]:
    return Block(arch, shape).launch, (*[Int64(0)] * 4, example_geometry(Geometry))
