"""The gradients of x and the initial states, and partial sums of those of the weights and the bias.

A thread keeps to its channels over several tiles, and writes its sums to a part of their own. `totals` then
adds the parts up, so nothing depends on the order in which blocks run.
"""

import math
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from ...runtime.device import WARP
from ...runtime.family import power_of_two_at_least
from ..primitives import activation, memory, overlap, threads
from ..primitives.ptx import divisor_count, example_geometry, keep_order, minimum, pick, split_index
from ..primitives.reduce import scatter_sums
from ..primitives.threads import Place, exists
from . import context, views
from . import taps as filters
from .config import MAX_WARPS
from .geometry import Geometry, Variant
from .taps import Filter, add_where, same_sequence
from .tiles import ChannelsLast, Tile, Tiling, is_interior, tiling
from .views import Tensors, Values, view


class Backward:
    def __init__(self, arch: str, v: Variant) -> None:
        self.arch, self.v, self.tiles = arch, v, tiling(v)
        # A tile at a row's end goes in short pieces, or its tests would decide how many registers all need.
        # Each piece repeats the work on its halo, so a wide filter's are longer.
        self.edges = ChannelsLast(v._replace(tokens=math.gcd(v.tokens, 4 if v.width <= 4 else 8)))
        # With contiguous tokens, a warp's lanes take turns at one part's tiles.
        self.lanes = 1 if v.layout == "last" else WARP
        # These need more registers than the plain call that configs are chosen for.
        self.most_warps = MAX_WARPS if v.seq_idx or v.history else v.sm_warps

    def locate(self, me: Place, g: Geometry) -> tuple[Uint32, Uint32]:
        """A thread's group and part."""
        if isinstance(self.tiles, ChannelsLast):
            return self.tiles.across_and_down(me, me.block, g)
        return split_index(me.block * me.warps + me.warp, g.parts)

    def tile(self, at: Tensors, group: Uint32, index: Uint32, g: Geometry) -> Tile:
        row, number = split_index(index, g.row_tiles)
        return self.tiles.tile(at, row, group, number, g)

    def prefetch(self, at: Tensors, tile: Tile, g: Geometry) -> None:
        for name in ("x", "dy"):
            self.tiles.prefetch(view(at, name, tile.row, tile.channel, g), tile, g)

    def spread(self, taps: Filter, slopes: Values, ids: list[Uint32] | None, token: int) -> list[Float32]:
        """The gradient of x at `token` in the tile, from the outputs that it reached."""
        v, sums = self.v, [Float32(0.0)] * self.v.channels
        for later in range(max(token, 0), token + v.width):
            counts = same_sequence(ids, token + v.halo, later + v.halo)
            weights = taps.weights[token + v.halo - later :: v.width]
            sums = [add_where(counts, *terms) for terms in zip(weights, slopes[later], sums, strict=True)]
        return sums

    def _store_history(
        self, at: Tensors, tile: Tile, taps: Filter, slopes: Values, ids: list[Uint32] | None, g: Geometry
    ) -> None:
        v, states = self.v, view(at, "new", tile.row, tile.channel, g)
        assert v.history is not None
        for t in range(v.halo + self.tiles.lead):
            column = tile.token + t
            for c, value in enumerate(self.spread(taps, slopes, ids, t - v.halo)):
                views.store(states.at(column, c * v.spacing), [value], v.history, Uint32(column) < v.halo)

    @cute.jit
    def store_history(
        self, at: Tensors, tile: Tile, taps: Filter, slopes: Values, ids: list[Uint32] | None, g: Geometry
    ) -> None:
        if tile.token <= 0:
            self._store_history(at, tile, taps, slopes, ids, g)

    def step(
        self, tiles: Tiling, at: Tensors, tile: Tile, taps: Filter, sums: list[Float32], g: Geometry
    ) -> list[Float32]:
        """`sums` has each channel's taps and then its bias."""
        v, sums = tiles.v, list(sums)
        x, dy = (
            tiles.fetch(at, "x", tile, v.halo, v.halo * v.silu, g),
            tiles.fetch(at, "dy", tile, 0, v.halo, g),
        )
        ids = context.sequence_ids(tiles, at, tile, v.halo, g)
        keep_order()
        window, slopes = context.with_history(tiles, tiles.values(x, g), at, tile, g), tiles.values(dy, g)
        live: list[Any] = [tiles.inside(tile.token + t, g) for t in range(len(slopes))]
        if ids is not None:
            live = [within & exists(id) for within, id in zip(live, ids[v.halo :], strict=True)]
        if v.silu:
            for t, token in enumerate(filters.convolve(taps, window, v, ids)):
                slopes[t] = [a * activation.silu_slope(b) for a, b in zip(slopes[t], token, strict=True)]
        if not tiles.interior:
            slopes = [
                [pick(counts, a, 0.0) for a in token] for counts, token in zip(live, slopes, strict=True)
            ]
        for t in range(v.tokens):
            for k, inputs in enumerate([*window[t : t + v.width], [Float32(1.0)] * v.channels]):
                same = same_sequence(ids, t + min(k, v.halo), t + v.halo)
                counts, own = live[t] if same is None else live[t] & same, slice(k, None, v.width + 1)
                sums[own] = [
                    add_where(counts, *terms) for terms in zip(inputs, slopes[t], sums[own], strict=True)
                ]
        results = [self.spread(taps, slopes, ids, t) for t in range(v.tokens)]
        tiles.store(view(at, "y", tile.row, tile.channel, g), tile, results, None, g)
        if v.history is not None:
            self.store_history(at, tile, taps, slopes, ids, g)
        return sums

    def store_sums(self, me: Place, part: Int64, channel: Uint32, sums: list[Float32], g: Geometry) -> None:
        """A part is [tap, and then the bias][channel]."""
        each, first = self.v.width + 1, memory.advance(part, channel, 4)
        if self.lanes == 1:
            for k in range(each):
                views.store(memory.advance(first, Uint32(g.channels), 4 * k), sums[k::each], "f32")
            return
        for start in range(0, len(sums), WARP):
            some = sums[start : start + WARP]
            padding = [Float32(0.0)] * (power_of_two_at_least(len(some)) - len(some))
            index = start + me.lane
            target = memory.advance(
                first, index // each * self.v.spacing + index % each * Uint32(g.channels), 4
            )
            views.store(target, [scatter_sums(some + padding, me.lane, WARP)], "f32", me.lane < len(some))

    @cute.kernel
    def conv1d_backward(self, at: Tensors, parts: Int64, g: Geometry) -> None:
        me = threads.place()
        group, part = self.locate(me, g)
        wanted = (group < divisor_count(g.groups)) & (part < divisor_count(g.parts))
        share = Uint32(g.steps) * self.lanes
        first = part * share + me.lane % self.lanes
        stop = minimum((part + 1) * share, Uint32(g.batch) * divisor_count(g.row_tiles))
        tile = self.tile(at, group, first, g)
        if wanted & (first < stop) & (me.block < Uint32(g.prefetching_blocks)):
            self.prefetch(at, tile, g)
        overlap.await_inputs(self.arch)
        overlap.release_next(self.arch)
        if wanted:
            taps = filters.filter_of(filters.fetch_filter(at, tile.channel, self.v))
            sums = [Float32(0.0)] * (self.v.channels * (self.v.width + 1))
            for index in cutlass.range(Int32(first), Int32(stop), self.lanes, unroll=1):
                if (Uint32(g.read_ahead) != 0) & (Uint32(index) + self.lanes < stop):
                    self.prefetch(at, self.tile(at, group, Uint32(index) + self.lanes, g), g)
                own = self.tile(at, group, Uint32(index), g)
                if cutlass.const_expr(not self.v.has_interior_path):
                    sums = self.step(self.tiles, at, own, taps, sums, g)
                elif is_interior(own, self.v, self.v.halo, g):
                    sums = self.step(ChannelsLast(self.v, interior=True), at, own, taps, sums, g)
                else:
                    for t in cutlass.range(0, self.v.tokens, self.edges.v.tokens, unroll=1):
                        sums = self.step(self.edges, at, own._replace(token=own.token + t), taps, sums, g)
            self.store_sums(
                me, parts + Int64(part) * g.channels * (4 * self.v.width + 4), tile.channel, sums, g
            )

    @cute.jit
    def launch(
        self,
        x: Int64,
        weight: Int64,
        bias: Int64,
        seq_idx: Int64,
        initial: Int64,
        dy: Int64,
        dx: Int64,
        dinitial: Int64,
        parts: Int64,
        g: Geometry,
        stream: CUstream,
    ) -> None:
        at = Tensors(x, weight, bias, dx, initial, dinitial, seq_idx, Int64(0), Int64(0), dy)
        kernel = self.conv1d_backward(at, parts, g)
        threads.start(kernel, self.arch, g.blocks, g.warps, stream, most_warps=self.most_warps)


def build(arch: str, v: Variant) -> tuple[Any, tuple[Any, ...]]:
    return Backward(arch, v).launch, (*[Int64(0)] * 9, example_geometry(Geometry))
