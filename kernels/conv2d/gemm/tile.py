"""A warp's 16 pixels by its block's output channels: multiplying them, and writing the result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32

from ....runtime.arguments import ITEM_BYTES
from ....runtime.device import WARP
from ...primitives import floats, memory, mma, shared
from ...primitives.activation import activate
from ...primitives.ptx import as_bits, as_float
from .arrangement import LINE, Layout


class Channels(NamedTuple):
    """A block's first output channel, and how many its group has from there on."""

    first: Int64
    count: Int32


class Tile:
    def __init__(
        self, arch: str, threads: int, layout: Layout, wgmma: bool, stores: str, activation: str
    ) -> None:
        self.threads, self.layout, self.wgmma = threads, layout, wgmma and arch == "sm_90a"
        self.stores, self.activation, self.item_bytes = stores, activation, ITEM_BYTES[layout.dtype]

    def pixels(self, thread: Uint32) -> list[Uint32]:
        """The thread's two of its warp's."""
        group = thread % WARP // 4
        return [2 * group, 2 * group + 1] if self.stores == "pairs" else [group, group + 8]

    def multiply_quarter(
        self, a: list[Uint32], weights: Uint32, quarter: int, lane: Uint32, sums: list[Float32], fresh: bool
    ) -> list[Float32]:
        """A quarter of the step whose weights are at `weights`. `fresh` starts new sums."""
        layout = self.layout
        operands: Any = [(a, layout.dtype)]
        if layout.parts == 2:
            operands = zip(
                zip(*(mma.split(word, "a") for word in a), strict=True), mma.SPLIT_TYPES, strict=True
            )
        operands = list(operands)
        if self.wgmma:
            mma.group_begin()
        elif fresh:
            sums = [Float32(0.0)] * len(sums)
        for part, (words, dtype) in enumerate(operands):
            at = weights + part * layout.channels * LINE
            if self.wgmma:
                sums = mma.group_mma(
                    words, at % 2**18 // 16 + 2 * quarter, sums, dtype, not fresh or part > 0
                )
                continue
            at += (lane // 16 * 8 + lane % 8) * LINE + ((2 * quarter + lane // 8 % 2) ^ lane % 8) * 16
            b = [
                word for i in range(0, layout.channels, 16) for word in shared.load_matrices(at + i * LINE, 4)
            ]
            sums = [
                value
                for i in range(0, len(b), 2)
                for value in mma.warp_mma(words, b[i : i + 2], sums[2 * i : 2 * i + 4], dtype)
            ]
        return sums

    def await_sums(self) -> None:
        if self.wgmma:
            mma.group_commit()
            mma.group_wait(0)

    def stage_biases(
        self, thread: Uint32, biases: Int64, stride: Int64, channels: Channels, staged: Uint32
    ) -> None:
        for column in (thread + i for i in range(0, self.layout.channels, self.threads)):
            source, mine = biases + (channels.first + Int64(column)) * stride, column < self.layout.channels
            exists = mine & (biases != 0) & (Int32(column) < channels.count)
            value = floats.unpack(memory.load(source, self.item_bytes, where=exists)[0], self.layout.dtype)[0]
            shared.store(staged + 4 * column, [as_bits(value)], where=mine)

    def store(
        self,
        thread: Uint32,
        out: Int64,
        channel_stride: Int64,
        channels: Channels,
        pixels: Sequence[tuple[Boolean, Int64]],
        staged_biases: Uint32,
        sums: list[Float32],
    ) -> None:
        """`pixels` say whether each exists, and its offset. See `channel_of` for the order of the sums."""
        run = 16 // self.item_bytes
        first = thread % 4 * run
        step = self.item_bytes if self.stores == "channels" else channel_stride
        out += (channels.first + Int64(first)) * step
        left = channels.count - Int32(first)
        for channel in range(0, self.layout.channels, 4 * run):
            biases = shared.load_words(staged_biases + 4 * (channel + first), run)
            rows = [
                [
                    activate(
                        sums[channel // 2 + i // 2 * 4 + 2 * row + i % 2] + as_float(bias), self.activation
                    )
                    for i, bias in enumerate(biases)
                ]
                for row in range(2)
            ]
            if self.stores == "channels":
                pieces = [(0, row, rows[row]) for row in range(2)]
            elif self.stores == "pairs":
                pieces = [(i, 0, [rows[0][i], rows[1][i]]) for i in range(run)]
            else:
                pieces = [(i, row, [rows[row][i]]) for i in range(run) for row in range(2)]
            for i, row, values in pieces:
                exists, offset = pixels[row]
                memory.store(
                    out + offset + (channel + i) * step,
                    floats.to_words(values, self.layout.dtype),
                    len(values) * self.item_bytes,
                    where=exists & (channel + i < left),
                )
