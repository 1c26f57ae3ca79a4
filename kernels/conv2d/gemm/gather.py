"""A thread's two output pixels, and how it fetches the input that they need."""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32

from ...primitives import memory
from ...primitives.ptx import divisor_count, permute_bytes, pick, split_index
from .arrangement import NO_TAP
from .plan import Geometry

_TOP_BITS = Uint32(0x80008000)


class Pixel(NamedTuple):
    # Where its first piece would be, also if that is in the padding.
    start: Int64
    # In each half of a word, `low + tap` and `high - tap` both have the top bit if the tap is in the image.
    low: Uint32
    high: Uint32


def output_of(index: Uint32, geometry: Geometry) -> tuple[Boolean, Int64]:
    """Whether there is such a pixel, and its offset in the output."""
    band, column = split_index(index, geometry.out_width)
    image, row = split_index(band, geometry.out_height)
    within = Int64(row * divisor_count(geometry.out_width) + column)
    return index < Uint32(geometry.pixels), Int64(image) * geometry.out_image + within * geometry.out_pixel


def locate(index: Uint32, x: Int64, geometry: Geometry) -> Pixel:
    band, column = split_index(index, geometry.out_width)
    image, row = split_index(band, geometry.out_height)
    top = Int32(row) * Int32(geometry.stride_h) - Int32(geometry.top)
    left = Int32(column) * Int32(geometry.stride_w) - Int32(geometry.left)
    start = (
        x + Int64(image) * geometry.x_image + Int64(top) * geometry.x_row + Int64(left) * geometry.x_column
    )
    low, high = Uint32(0), Uint32(0)
    for first, size in ((top, geometry.height), (left, geometry.width)):
        low = low << 16 | Uint32(0x8000 - cutlass.min(cutlass.max(-first, Int32(0)), Int32(NO_TAP)))
        high = high << 16 | Uint32(
            0x7FFF + cutlass.min(cutlass.max(Int32(size) - first, Int32(0)), Int32(NO_TAP))
        )
    return Pixel(
        start - geometry.lead_bytes,
        low,
        pick(index < Uint32(geometry.pixels), high, 0x7FFF7FFF),
    )


def fetch(pixels: Sequence[Pixel], entries: Sequence[Uint32], piece_bytes: int) -> list[list[Uint32]]:
    """For each pixel, the pieces that `entries` of the table name. Those outside the image are zero."""
    rows: list[list[Uint32]] = [[] for _ in pixels]
    for offset, marked in zip(entries[0::2], entries[1::2], strict=True):
        tap = marked & 0x7FFF7FFF if piece_bytes == 4 else marked
        for row, pixel in zip(rows, pixels, strict=True):
            inside = (pixel.low + tap) & (pixel.high - tap) & _TOP_BITS == _TOP_BITS
            row += memory.load(memory.advance(pixel.start, offset, piece_bytes), piece_bytes, where=inside)
    return rows


def real_halves(tap: Uint32) -> Uint32:
    """A mask of the halves of a 4-byte piece that aren't padding within a run."""
    return ~permute_bytes(tap, 0, 0xBB99)


def operand_words(fetched: Sequence[Uint32], taps: Sequence[Uint32], piece_bytes: int) -> list[Uint32]:
    """A pixel's eight words. With `taps`, padding within a run is cleared, since 0 * NaN isn't 0."""
    if piece_bytes == 2:
        return [permute_bytes(a, b, 0x5410) for a, b in zip(fetched[0::2], fetched[1::2], strict=True)]
    if taps:
        return [word & real_halves(tap) for word, tap in zip(fetched, taps, strict=True)]
    return list(fetched)
