"""A thread takes a sequence's tokens one by one, starting from its state, and leaves the new state.

It reads all that it needs of the old state before it writes the new one, and of each token before it writes
that token's result. So both may be updated in place.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Uint32, cute

from ..primitives.ptx import divisor_count, keep_order, pick, split_index
from . import taps as filters
from . import views
from .geometry import Geometry, State, Variant
from .taps import Filter
from .views import Fetched, Tensors, Values, View


class Sequence(NamedTuple):
    x: View
    y: View
    old: View
    new: View
    length: Uint32
    # How many of its tokens, from the first, get their results here. At least the halo, if it has as many.
    walked: Uint32
    has_old: Boolean
    # False for padding, which gives zeros.
    live: Boolean
    # "ring": the column of the first token. "draft": that of the oldest tap.
    position: Uint32


class Roller:
    def __init__(self, v: Variant, heads_only: bool = False, gives_results: bool = True) -> None:
        """A thread loads `v.tokens` at a time. With 1, that is all there are."""
        assert v.rolling is not None
        self.v, self.rolling, self.heads_only, self.gives_results = v, v.rolling, heads_only, gives_results

    def fetch_column(self, source: View, state: State, column: Uint32, where: Boolean) -> Fetched:
        if state.layout == "last":
            return views.fetch([source.at(column)], self.v.channels, state.dtype, where)
        return views.fetch([source.at(column, c) for c in range(self.v.channels)], 1, state.dtype, where)

    def store_column(
        self, s: Sequence, column: Uint32, values: list[cutlass.Float32], where: Boolean
    ) -> None:
        state = self.rolling.new
        if state.layout == "last":
            views.store(s.new.at(column), values, state.dtype, where)
        else:
            for c, value in enumerate(values):
                views.store(s.new.at(column, c), [value], state.dtype, where)

    def fetch_token(self, s: Sequence, token: Uint32, where: Boolean) -> Fetched:
        return views.fetch([s.x.at(token)], self.v.channels, self.v.dtype, where)

    def fetch_tokens(self, s: Sequence, first: Uint32) -> list[Fetched]:
        return [self.fetch_token(s, first + t, first + t < s.walked) for t in range(self.v.tokens)]

    def _column(self, s: Sequence, j: int, g: Geometry) -> Uint32:
        """Where the window's `j`th token is in the old state."""
        if self.rolling.mode == "draft":
            return s.position + j
        column = divisor_count(g.columns) - self.rolling.columns + j
        return split_index(s.position + column, g.columns)[1] if self.rolling.mode == "ring" else column

    def fetch_window(self, s: Sequence, g: Geometry) -> list[Fetched]:
        old, count = self.rolling.old, self.rolling.columns
        if old.layout == "first":
            return [views.fetch([s.old.address], count * self.v.channels, old.dtype, s.has_old)]
        return [self.fetch_column(s.old, old, self._column(s, j, g), s.has_old) for j in range(count)]

    def window_of(self, fetched: list[Fetched]) -> Values:
        if self.rolling.old.layout == "first":
            values, count = fetched[0].values(), self.rolling.columns
            return [values[j::count] for j in range(count)]
        return [column.values() for column in fetched]

    def store_window(self, s: Sequence, window: Values, g: Geometry) -> None:
        if self.rolling.new.layout == "first":
            values = [value for channel in zip(*window, strict=True) for value in channel]
            views.store(s.new.address, values, self.rolling.new.dtype, s.live)
        else:
            for j, values in enumerate(window):
                self.store_column(s, self._column(s, j, g), values, s.live)

    def _keep_older(self, s: Sequence, column: Uint32, g: Geometry) -> None:
        source, columns = column + s.length, divisor_count(g.columns)
        old = self.fetch_column(s.old, self.rolling.old, source, s.has_old & (source < columns))
        new = self.fetch_token(s, source - columns, source >= columns)
        values = [pick(source < columns, *pair) for pair in zip(old.values(), new.values(), strict=True)]
        self.store_column(s, column, values, s.live)

    def _step(
        self, s: Sequence, taps: Filter, window: Values, first: Uint32, tokens: list[Fetched], g: Geometry
    ) -> Values:
        v, mode = self.v, self.rolling.mode
        for t, fetched in enumerate(tokens):
            token, values = first + t, fetched.values()
            wanted, longer = token < s.walked, [*window, values]
            if self.gives_results:
                (sums,) = filters.convolve(taps, longer[-v.width :], v)
                views.store(s.y.at(token), filters.activated(sums, v, s.live), v.dtype, wanted)
            if mode == "ring":
                self.store_column(s, split_index(s.position + token, g.columns)[1], values, wanted & s.live)
            elif mode == "draft":
                self.store_column(s, token + v.halo - 1, values, wanted & s.live & (token + v.halo > 0))
            if v.tokens == 1:
                return longer[1:]
            window = [
                [pick(wanted, *pair) for pair in zip(new, old, strict=True)]
                for new, old in zip(longer[1:], window, strict=True)
            ]
        return window

    def _fetch_last_tokens(self, s: Sequence) -> list[Fetched]:
        count = self.rolling.columns * self.heads_only
        return [self.fetch_token(s, s.length - count + j, s.walked < s.length) for j in range(count)]

    def _drop_oldest(self, s: Sequence, window: Values) -> None:
        for j, values in enumerate(window[1:]):
            self.store_column(s, Uint32(j), values, s.live)

    @cute.jit
    def run(self, s: Sequence, at: Tensors, channel: Uint32, g: Geometry) -> None:
        tokens, weights = self.fetch_tokens(s, Uint32(0)), filters.fetch_filter(at, channel, self.v)
        state, last_tokens = self.fetch_window(s, g), self._fetch_last_tokens(s)
        keep_order()
        taps, window = filters.filter_of(weights), self.window_of(state)
        if cutlass.const_expr(self.rolling.longer):
            for column in cutlass.range(Int32(divisor_count(g.columns) - self.rolling.columns), unroll=1):
                self._keep_older(s, Uint32(column), g)
        if cutlass.const_expr(self.rolling.mode == "draft"):
            self._drop_oldest(s, window)
        window = self._step(s, taps, window, Uint32(0), tokens, g)
        if cutlass.const_expr(self.v.tokens > 1 and not (self.heads_only and self.v.tokens >= self.v.halo)):
            for first in cutlass.range(self.v.tokens, Int32(s.walked), self.v.tokens, unroll=1):
                window = self._step(s, taps, window, Uint32(first), self.fetch_tokens(s, Uint32(first)), g)
        if cutlass.const_expr(self.heads_only):
            if s.walked < s.length:
                window = [token.values() for token in last_tokens]
        if cutlass.const_expr(self.rolling.mode == "shift"):
            self.store_window(s, window, g)
