"""Whole sequences: each thread loads a tile and its halo, and writes the tile's results.

Where states are written, the grid's first blocks do that, with a thread for some channels of each sequence.
A packed sequence's state is updated in place, so that thread also gives the results that need the old one.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, Uint32, cute

from ..primitives import memory, overlap, threads
from ..primitives.ptx import divisor_count, example_geometry, keep_order, minimum, pick, split_index
from ..primitives.threads import Place, exists
from . import context, packing, taps, views
from .config import MAX_WIDTH
from .geometry import Geometry, Variant
from .rolling import Roller, Sequence
from .tiles import ChannelsLast, Tile, Tiling, is_interior, tiling
from .views import Tensors, view


class Forward:
    def __init__(self, arch: str, v: Variant) -> None:
        self.arch, self.v, self.tiles = arch, v, tiling(v)
        if v.rolling is not None:
            head = v._replace(layout="last", channels=v.state_channels, tokens=min(max(v.halo, 2), 4))
            self.roller = Roller(head, heads_only=True, gives_results=v.varlen)

    def prefetch(self, at: Tensors, tile: Tile, g: Geometry) -> None:
        self.tiles.prefetch(view(at, "x", tile.row, tile.channel, g), tile, g)
        taps.prefetch_filter(at, tile.channel, self.v)

    def convolve(self, tiles: Tiling, at: Tensors, tile: Tile, g: Geometry) -> None:
        v = self.v
        x, weights = tiles.fetch(at, "x", tile, v.halo, 0, g), taps.fetch_filter(at, tile.channel, v)
        ids = context.sequence_ids(tiles, at, tile, 0, g)
        keep_order()
        live, wanted = [None] * v.tokens if ids is None else [exists(id) for id in ids[v.halo :]], None
        if v.staged:
            packing.stage(threads.place(), at, g)
        if v.varlen:
            live, wanted = packing.token_kinds(at, tile.token, v, g)
        window = context.with_history(tiles, tiles.values(x, g), at, tile, g)
        sums = taps.convolve(taps.filter_of(weights), window, v, ids)
        results = [taps.activated(token, v, counts) for token, counts in zip(sums, live, strict=True)]
        tiles.store(view(at, "y", tile.row, tile.channel, g), tile, results, wanted, g)

    def sequence(self, at: Tensors, number: Uint32, channel: Uint32, g: Geometry) -> Sequence:
        if self.v.varlen:
            start, end = packing.start_of(at, number, g), packing.start_of(at, number + 1, g)
            row, slot = Uint32(0), views.slot_of(at, number, g)
            flag = memory.load(at.flags + Int64(number) * g.flag_stride, 1, where=at.flags != 0)[0]
            live = exists(slot) & (start < end)
            length, has_old = pick(live, Uint32(end - start), 0), live & (flag != 0)
        else:
            row, slot, start = number, number, 0
            live, length, has_old = Boolean(True), Uint32(g.length), at.old != 0
        x, y = (view(at, name, row, channel, g) for name in ("x", "y"))
        x, y = (tensor._replace(address=tensor.at(start)) for tensor in (x, y))
        old, new = (view(at, name, slot, channel, g) for name in ("old", "new"))
        return Sequence(x, y, old, new, length, minimum(length, self.v.halo), has_old, live, Uint32(0))

    @cute.jit
    def roll(self, me: Place, at: Tensors, g: Geometry) -> None:
        number, group = split_index(me.block * me.threads + me.thread, g.state_groups)
        channel = group * self.roller.v.channels
        overlap.await_inputs(self.arch)
        overlap.release_next(self.arch)
        if number < Uint32(g.sequences):
            self.roller.run(self.sequence(at, number, channel, g), at, channel, g)

    @cute.jit
    def compute(self, me: Place, block: Uint32, at: Tensors, g: Geometry) -> None:
        row, group, number = self.tiles.locate(me, block, g)
        tile = self.tiles.tile(at, row, group, number, g)
        wanted = (row < Uint32(g.batch)) & (group < divisor_count(g.groups))
        if wanted & (block < Uint32(g.prefetching_blocks)):
            self.prefetch(at, tile, g)
        overlap.await_inputs(self.arch)
        overlap.release_next(self.arch)
        if cutlass.const_expr(self.v.staged):
            # Spare threads help with the staging, and have a tile that is past the row's end.
            spare = Tile(Uint32(0), Uint32(0), Int32(2**30 + MAX_WIDTH))
            self.convolve(self.tiles, at, Tile._make(map(pick, [wanted] * 3, tile, spare)), g)
        elif cutlass.const_expr(self.v.has_interior_path):
            if wanted & is_interior(tile, self.v, 0, g):
                self.convolve(ChannelsLast(self.v, interior=True), at, tile, g)
            elif wanted:
                self.convolve(self.tiles, at, tile, g)
        elif wanted:
            self.convolve(self.tiles, at, tile, g)

    @cute.kernel
    def conv1d_forward(self, at: Tensors, g: Geometry) -> None:
        me = threads.place()
        if cutlass.const_expr(self.v.rolling is None):
            self.compute(me, me.block, at, g)
        elif me.block < Uint32(g.state_blocks):
            self.roll(me, at, g)
        else:
            self.compute(me, me.block - Uint32(g.state_blocks), at, g)

    @cute.jit
    def start(self, at: Tensors, g: Geometry, stream: CUstream) -> None:
        shared_bytes = 4 * Int32(g.sequences) + 4 if cutlass.const_expr(self.v.staged) else 0
        threads.start(
            self.conv1d_forward(at, g),
            self.arch,
            g.blocks,
            g.warps,
            stream,
            shared_bytes,
            most_warps=self.v.sm_warps,
        )

    @cute.jit
    def launch_rows(
        self,
        x: Int64,
        weight: Int64,
        bias: Int64,
        seq_idx: Int64,
        initial: Int64,
        final: Int64,
        y: Int64,
        g: Geometry,
        stream: CUstream,
    ) -> None:
        at = Tensors.of(x=x, weight=weight, bias=bias, y=y, old=initial, new=final, positions=seq_idx)
        self.start(at, g, stream)

    @cute.jit
    def launch_packed(
        self,
        x: Int64,
        weight: Int64,
        bias: Int64,
        states: Int64,
        slots: Int64,
        starts: Int64,
        flags: Int64,
        y: Int64,
        g: Geometry,
        stream: CUstream,
    ) -> None:
        self.start(Tensors(x, weight, bias, y, states, states, starts, slots, flags, Int64(0)), g, stream)


def build(arch: str, v: Variant) -> tuple[Any, tuple[Any, ...]]:
    forward = Forward(arch, v)
    launch, addresses = (forward.launch_packed, 8) if v.varlen else (forward.launch_rows, 7)
    return launch, (*[Int64(0)] * addresses, example_geometry(Geometry))
