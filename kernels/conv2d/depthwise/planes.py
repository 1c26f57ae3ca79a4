"""Moves a rectangle of a few channels between an image and planes in shared memory.

A thread's item is one word of a row, in each plane of a bundle. Channels-last, that is a small transpose.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from ....runtime.device import WARP
from ....runtime.family import ceil_div
from ...primitives import memory, shared
from ...primitives.ptx import permute_bytes
from .plan import Shape


class Window(NamedTuple):
    """A rectangle of one image, which may reach outside it. Strides are in bytes."""

    # Of the block's first channel at row and column 0.
    start: Int64
    channel_stride: Int64
    row_stride: Int64
    column_stride: Int64
    top: Int32
    left: Int32
    # From the block's first on.
    channels: Uint32
    height: Uint32
    width: Uint32


class Item(NamedTuple):
    exists: Boolean
    at: Uint32
    # Address, bytes, and whether it is in the image.
    accesses: list[tuple[Int64, int, Boolean]]


def plane_at(shape: Shape, plane: Uint32) -> Uint32:
    return (
        shared.dynamic_base()
        + plane // shape.bundle * shape.bundle_bytes
        + plane % shape.bundle * shape.plane_bytes
    )


def _transposed(first: Uint32, second: Uint32) -> list[Uint32]:
    """Two words as a 2 x 2 matrix of halves."""
    return [permute_bytes(first, second, 0x5410), permute_bytes(first, second, 0x7632)]


class Mover:
    def __init__(self, shape: Shape, rows: int, words: int) -> None:
        self.shape, self.rows, self.words = shape, rows, words
        self.bundles, self.threads = shape.planes // shape.bundle, WARP * shape.warps
        self.items = self.bundles * rows * words
        self.halves = shape.item_bytes == 2 and shape.access != "pairs"
        # As many items at a time as about 48 registers hold.
        rounds = ceil_div(self.items, self.threads)
        most = 3 if self.halves and shape.access == "single" else 48 // shape.bundle
        self.batch = ceil_div(rounds, ceil_div(rounds, most))

    def _item(self, index: Uint32, window: Window) -> Item:
        shape = self.shape
        if shape.access == "channels":
            place, bundle = index // self.bundles, index % self.bundles
        else:
            place, bundle = index % (self.rows * self.words), index // (self.rows * self.words)
        row, word, channel = place // self.words, place % self.words, bundle * shape.bundle
        y, x = window.top + Int32(row), window.left + Int32(word * (4 // shape.item_bytes))
        exists = index < self.items
        in_rows = exists & (Uint32(y) < window.height)
        columns = [(i, in_rows & (Uint32(x + i) < window.width)) for i in range(2 if self.halves else 1)]
        address = window.start + Int64(y) * window.row_stride + Int64(x) * window.column_stride
        if shape.access == "channels":
            address += Int64(bundle * 16)
            accesses = [
                (address + i * window.column_stride, 16, inside & (channel < window.channels))
                for i, inside in columns
            ]
        else:
            address += Int64(channel) * window.channel_stride
            accesses = []
            for plane in range(shape.bundle):
                accesses += [
                    (
                        address + i * window.column_stride,
                        4 // len(columns),
                        inside & (channel + plane < window.channels),
                    )
                    for i, inside in columns
                ]
                address += window.channel_stride
        at = shared.dynamic_base() + bundle * shape.bundle_bytes + row * shape.pitch + 4 * word
        return Item(exists, at, accesses)

    def _read_batch(self, first: Uint32, window: Window) -> None:
        items, loaded = [], []
        for i in range(self.batch):
            items.append(self._item(first + i * self.threads, window))
            loaded.append(
                [w for at, size, inside in items[-1].accesses for w in memory.load(at, size, where=inside)]
            )
        cute.arch.sync_warp()  # Keeps the loads together, ahead of their uses.
        for item, words in zip(items, loaded, strict=True):
            if self.halves and self.shape.access == "channels":
                words = [
                    word for pair in zip(words[:4], words[4:], strict=True) for word in _transposed(*pair)
                ]
            elif self.halves:
                words = [_transposed(*pair)[0] for pair in zip(words[0::2], words[1::2], strict=True)]
            for plane, word in enumerate(words):
                shared.store(item.at + plane * self.shape.plane_bytes, [word], where=item.exists)

    @cute.jit
    def read(self, thread: Uint32, window: Window) -> None:
        """What lies outside the image is zero."""
        for first in cutlass.range(0, self.items, self.batch * self.threads, unroll=1):
            self._read_batch(Uint32(first) + thread, window)

    def _write_item(self, index: Uint32, window: Window) -> None:
        item = self._item(index, window)
        words = [
            shared.load(item.at + plane * self.shape.plane_bytes, 4)[0] for plane in range(self.shape.bundle)
        ]
        if self.halves and self.shape.access == "channels":
            pairs = [_transposed(*pair) for pair in zip(words[0::2], words[1::2], strict=True)]
            words = [pair[column] for column in range(2) for pair in pairs]
        elif self.halves:
            words = [half for word in words for half in (word, word >> 16)]
        count = len(words) // len(item.accesses)
        for i, (address, size, inside) in enumerate(item.accesses):
            memory.store(address, words[i * count : (i + 1) * count], size, where=inside)

    @cute.jit
    def write(self, thread: Uint32, window: Window) -> None:
        for index in cutlass.range(Int32(thread), self.items, self.threads, unroll=2):
            self._write_item(Uint32(index), window)
