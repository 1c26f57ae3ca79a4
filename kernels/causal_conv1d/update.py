"""A decoding step: each thread rolls some channels of one row's state."""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int64, Uint32, cute

from ..primitives import memory, overlap, threads
from ..primitives.ptx import asm_many, divisor_count, example_geometry, pick, split_index
from ..primitives.threads import exists
from . import views
from .geometry import Geometry, Variant
from .rolling import Roller, Sequence
from .taps import prefetch_filter
from .views import Tensors, view


class Update:
    def __init__(self, arch: str, v: Variant) -> None:
        self.arch, self.v, self.roller = arch, v, Roller(v)

    def prefetch(self, at: Tensors, row: Uint32, channel: Uint32, g: Geometry) -> None:
        memory.prefetch_line(view(at, "x", row, channel, g).address)
        prefetch_filter(at, channel, self.v)
        # The kernel before may yet change the slot, so this is a guess, and one that L1 must not keep.
        code = "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p ld.relaxed.gpu.global.b32 $0, [$1]; }"
        entry = threads.index_address(at.slots, g.slot_index, row)
        (slot,) = asm_many(code, [Uint32], entry, Uint32(at.slots != 0), volatile=True, updated=[row])
        state, rolling = view(at, "old", slot, channel, g), self.roller.rolling
        for column in range(min(rolling.columns, 1) if rolling.old.layout != "last" else rolling.columns):
            memory.prefetch_line(state.at(column), slot < Uint32(g.slots))

    def sequence(self, at: Tensors, row: Uint32, channel: Uint32, g: Geometry) -> Sequence:
        slot, position, mode = views.slot_of(at, row, g), Uint32(0), self.roller.rolling.mode
        live = exists(slot)
        if mode == "ring":
            position = threads.index(at.positions, g.position_index, row)
            live &= exists(position)
            position = split_index(pick(live, position, 0), g.columns)[1]
        elif mode == "draft":
            position = threads.index(at.positions, g.position_index, row) - 1
            live &= position <= divisor_count(g.columns) - self.v.halo
        x, y = (view(at, name, row, channel, g) for name in ("x", "y"))
        state, length = view(at, "old", slot, channel, g), Uint32(1 if self.v.tokens == 1 else g.length)
        return Sequence(x, y, state, state, length, length, live, live, position)

    @cute.kernel
    def conv1d_update(self, at: Tensors, g: Geometry) -> None:
        me = threads.place()
        row, group = split_index(me.block * me.threads + me.thread, g.state_groups)
        channel, wanted = group * self.v.channels, row < Uint32(g.batch)
        if wanted & (me.block < Uint32(g.prefetching_blocks)):
            self.prefetch(at, row, channel, g)
        overlap.await_inputs(self.arch)
        overlap.release_next(self.arch)
        if wanted:
            self.roller.run(self.sequence(at, row, channel, g), at, channel, g)

    @cute.jit
    def launch(
        self,
        x: Int64,
        weight: Int64,
        bias: Int64,
        states: Int64,
        slots: Int64,
        positions: Int64,
        y: Int64,
        g: Geometry,
        stream: CUstream,
    ) -> None:
        at = Tensors.of(x=x, weight=weight, bias=bias, y=y, old=states, slots=slots, positions=positions)
        threads.start(
            self.conv1d_update(at, g), self.arch, g.blocks, g.warps, stream, most_warps=self.v.sm_warps
        )


def build(arch: str, v: Variant) -> tuple[Any, tuple[Any, ...]]:
    return Update(arch, v).launch, (*[Int64(0)] * 7, example_geometry(Geometry))
