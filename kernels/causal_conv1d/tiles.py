"""How a thread finds, loads and stores its tile in each layout. What lies outside a row reads as zero."""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from ...runtime.arguments import ITEM_BYTES
from ...runtime.family import ceil_div, power_of_two_at_least
from ..primitives import floats, memory
from ..primitives.ptx import asm, divisor_count, pick, split_index
from ..primitives.threads import Place
from . import views
from .config import VECTOR_BYTES
from .geometry import Geometry, Variant
from .views import Fetched, Tensors, Values, View, view


class Tile(NamedTuple):
    row: Uint32
    channel: Uint32
    # The first. In a ragged row it is negative for the first tile, so that the results' vectors are aligned.
    token: Int32


class Window(NamedTuple):
    """Some tokens of a tile's channels, on their way."""

    source: View
    first: Int32
    tokens: int
    loads: list[Any]


def inside(token: Int32, g: Geometry) -> Boolean:
    return Uint32(token) < Uint32(g.length)


def is_interior(tile: Tile, v: Variant, after: int, g: Geometry) -> Boolean:
    return (tile.token >= v.halo) & (tile.token + v.tokens + after <= Int32(g.length))


def _by_token(channels: list[list[Float32]]) -> Values:
    return [list(token) for token in zip(*channels, strict=True)]


class Tiling:
    def __init__(self, v: Variant, interior: bool = False) -> None:
        self.v, self.size, self.interior = v, ITEM_BYTES[v.dtype], interior
        # The most tokens by which a row's first tile can start early.
        self.lead = (v.tokens - 1) * (v.layout == "ragged")

    def inside(self, token: Int32, g: Geometry) -> Boolean | None:
        return None if self.interior else inside(token, g)

    def tile(self, at: Tensors, row: Uint32, group: Uint32, number: Uint32, g: Geometry) -> Tile:
        v = self.v
        channel, token = group // v.spacing * (v.spacing * v.channels) + group % v.spacing, number * v.tokens
        if self.lead:
            token -= Uint32(view(at, "y", row, channel, g).address) % VECTOR_BYTES // self.size
        return Tile(row, channel, Int32(token))

    def locate(self, me: Place, block: Uint32, g: Geometry) -> tuple[Uint32, Uint32, Uint32]:
        """The row, group and tile number of a thread that has one tile. Spare threads' are out of range."""
        rest, number = split_index(block * me.threads + me.thread, g.row_tiles)
        return *split_index(rest, g.groups), number

    def fetch(self, at: Tensors, name: str, tile: Tile, before: int, after: int, g: Geometry) -> Window:
        raise NotImplementedError

    def values(self, window: Window, g: Geometry) -> Values:
        raise NotImplementedError

    def store(self, y: View, tile: Tile, results: Values, wanted: list[Boolean] | None, g: Geometry) -> None:
        """Of the tokens inside the row, only the `wanted` ones."""
        raise NotImplementedError

    def prefetch(self, x: View, tile: Tile, g: Geometry) -> None:
        for c in range(self.v.channels):
            memory.prefetch_line(x.at(tile.token, c * self.v.spacing), inside(tile.token, g))

    def channels_at(self, source: View, token: Int32, dtype: str, where: Boolean) -> Fetched:
        """One by one, which suits any strides."""
        addresses = [source.at(token, c * self.v.spacing) for c in range(self.v.channels)]
        return views.fetch(addresses, 1, dtype, where)

    def _masks(self, tile: Tile, wanted: list[Boolean] | None, g: Geometry) -> list[Boolean]:
        masks = [inside(tile.token + t, g) for t in range(self.v.tokens)]
        return masks if wanted is None else list(map(operator.and_, masks, wanted))


class ChannelsLast(Tiling):
    def _tokens(self, source: View, first: Int32, count: int) -> Iterator[Int64]:
        start = source.at(first)
        for t in range(count):
            yield start + t * source.token if self.v.far else memory.advance(start, Uint32(source.token), t)

    def across_and_down(self, me: Place, block: Uint32, g: Geometry) -> tuple[Uint32, Uint32]:
        """A thread's group, and its place among that group's threads."""
        (down, across), (depth, lane) = (
            split_index(block, g.blocks_across),
            split_index(me.thread, g.lanes_across),
        )
        group = across * divisor_count(g.lanes_across) + lane
        return group, down * split_index(me.threads, g.lanes_across)[0] + depth

    def locate(self, me: Place, block: Uint32, g: Geometry) -> tuple[Uint32, Uint32, Uint32]:
        group, down = self.across_and_down(me, block, g)
        row, number = split_index(down, g.row_tiles)
        return row, group, number

    def prefetch(self, x: View, tile: Tile, g: Geometry) -> None:
        for t, address in enumerate(self._tokens(x, tile.token, self.v.tokens)):
            memory.prefetch_line(address, inside(tile.token + t, g))

    def fetch(self, at: Tensors, name: str, tile: Tile, before: int, after: int, g: Geometry) -> Window:
        v, source, first = self.v, view(at, name, tile.row, tile.channel, g), tile.token - before
        addresses = enumerate(self._tokens(source, first, before + v.tokens + after))
        loads = [
            views.fetch([address], v.channels, v.dtype, self.inside(first + t, g)) for t, address in addresses
        ]
        return Window(source, first, len(loads), loads)

    def values(self, window: Window, g: Geometry) -> Values:
        return [token.values() for token in window.loads]

    def store(self, y: View, tile: Tile, results: Values, wanted: list[Boolean] | None, g: Geometry) -> None:
        masks = [None] * len(results) if self.interior else self._masks(tile, wanted, g)
        for address, values, mask in zip(
            self._tokens(y, tile.token, len(results)), results, masks, strict=True
        ):
            views.store(address, values, self.v.dtype, mask)


class ChannelsFirst(Tiling):
    def _rows(self, source: View, token: Int32) -> list[Int64]:
        first = source.address + Int64(token) * self.size
        return [first + c * self.v.spacing * source.channel for c in range(self.v.channels)]

    def fetch(self, at: Tensors, name: str, tile: Tile, before: int, after: int, g: Geometry) -> Window:
        """The halos are the neighbours' tiles, so they come from L1."""
        v, source = self.v, view(at, name, tile.row, tile.channel, g)
        rows, loads = self._rows(source, tile.token), []
        for begin, end in ((-before, 0), (0, v.tokens), (v.tokens, v.tokens + after)):
            items = min(power_of_two_at_least(end - begin), v.tokens)
            for t in range(begin // items * items, end, items):
                fetched = views.fetch(
                    [row + t * self.size for row in rows], items, v.dtype, inside(tile.token + t, g)
                )
                loads.append((fetched, slice(max(begin - t, 0), end - t)))
        return Window(source, tile.token - before, before + v.tokens + after, loads)

    def values(self, window: Window, g: Geometry) -> Values:
        tokens = []
        for fetched, used in window.loads:
            values = fetched.values()
            tokens += [values[t :: fetched.items] for t in range(fetched.items)][used]
        return tokens

    def _store_whole(self, rows: list[Int64], results: Values, where: Boolean | None = None) -> None:
        for row, values in zip(rows, _by_token(results), strict=True):
            views.store(row, values, self.v.dtype, where)

    def _store_some(self, rows: list[Int64], results: Values, masks: list[Boolean]) -> None:
        for t, mask in enumerate(masks):
            for row, value in zip(rows, results[t], strict=True):
                views.store(row + t * self.size, [value], self.v.dtype, mask)

    @cute.jit
    def store(self, y: View, tile: Tile, results: Values, wanted: list[Boolean] | None, g: Geometry) -> None:
        rows = self._rows(y, tile.token)
        if cutlass.const_expr(wanted is None and not self.lead):
            self._store_whole(rows, results)
        else:
            masks = self._masks(tile, wanted, g)
            if functools.reduce(operator.and_, masks[:: self.v.tokens - 1] if wanted is None else masks):
                self._store_whole(rows, results)
            else:
                self._store_some(rows, results, masks)


class Ragged(ChannelsFirst):
    """Loads the aligned vectors that a window lies in, and shifts them into place."""

    def fetch(self, at: Tensors, name: str, tile: Tile, before: int, after: int, g: Geometry) -> Window:
        v, source, first = self.v, view(at, name, tile.row, tile.channel, g), tile.token - before
        rows, count = self._rows(source, first), before + v.tokens + after
        shift, vectors = Uint32(rows[0]) % VECTOR_BYTES, ceil_div(count + v.tokens - 1, v.tokens)
        rows = [row - Int64(shift) for row in rows]
        # The tensor's last vector may reach past its memory.
        near_end = rows[-1] + vectors * VECTOR_BYTES > getattr(at, name) + getattr(g, f"{name}_bytes")
        words: list[list[Uint32]] = [[] for _ in rows]
        for i in range(vectors):
            token = first - Int32(shift // self.size) + i * v.tokens
            used = (token > -v.tokens) & (token < cutlass.min(first + count, Int32(g.length))) & ~near_end
            for own, row in zip(words, rows, strict=True):
                own += memory.load(row + i * VECTOR_BYTES, VECTOR_BYTES, where=used)
        return Window(source, first, count, [words, shift, near_end])

    def _shifted(self, words: list[Uint32], shift: Uint32, count: int) -> list[Float32]:
        words = [*words, *[Uint32(0)] * 4]
        for step in (2, 1):
            words = [pick(shift & 4 * step != 0, *pair) for pair in zip(words[step:], words, strict=False)]
        if self.size == 2:
            funnel = "shf.r.wrap.b32 $0, $1, $2, $3;"
            words = [asm(funnel, Uint32, *pair, 8 * shift) for pair in itertools.pairwise(words)]
        return floats.from_words(words, self.v.dtype)[:count]

    def _one_by_one(self, source: View, first: Int32, count: int, g: Geometry) -> Values:
        tokens = [first + t for t in range(count)]
        return [self.channels_at(source, t, self.v.dtype, inside(t, g)).values() for t in tokens]

    def _masked(self, window: Window) -> Values:
        """What follows the row stays: it reaches no result."""
        words, shift, _ = window.loads
        tokens = _by_token([self._shifted(own, shift, window.tokens) for own in words])
        return [[pick(window.first >= -t, x, 0.0) for x in token] for t, token in enumerate(tokens)]

    def values(self, window: Window, g: Geometry) -> Values:
        tokens: Values = self._mended(self._masked(window), window.loads[2], window.source, window.first, g)
        return tokens

    @cute.jit
    def _mended(self, tokens: Values, near_end: Boolean, source: View, first: Int32, g: Geometry) -> Values:
        if near_end:
            tokens = self._one_by_one(source, first, len(tokens), g)
        return tokens


def tiling(v: Variant) -> Tiling:
    return {"last": ChannelsLast, "first": ChannelsFirst, "ragged": Ragged}[v.layout](v)
