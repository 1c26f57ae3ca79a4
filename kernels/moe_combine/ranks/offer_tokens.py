"""A dispatch's first kernel: stages this rank's tokens for the others to read, and sends each the ids."""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, Uint32, cute

from ...primitives import memory, overlap, threads
from ...primitives.ptx import divisor_count, example_geometry, pick, split_index
from ...primitives.threads import NONE, Place, load_indices
from ..geometry import DispatchGeometry, Staging
from ..pieces import Addresses, Copier, Targets, token_at
from . import header as fields
from .meeting import meet_when_last


class Tensors(NamedTuple):
    x: Int64
    scales: Int64
    ids: Int64
    header: Int64


class Offer:
    def __init__(self, arch: str, units: tuple[int, ...]) -> None:
        self.arch, self.copier = arch, Copier(units)

    @cute.jit
    def send_ids(self, me: Place, at: Tensors, staging: Staging, half: Int64, g: DispatchGeometry) -> None:
        """Each rank gets them as counted from its own first expert, and drops those out of range."""
        rank, world = (
            memory.load_long(at.header + fields.RANK),
            Uint32(memory.load_long(at.header + fields.WORLD)),
        )
        peers = [memory.load_long(at.header + fields.PEERS + 8 * i) + half for i in range(fields.MAX_RANKS)]
        first, pairs = me.block * me.threads + me.thread, Uint32(g.tokens) * divisor_count(g.topk)
        for i in cutlass.range_constexpr(fields.MAX_RANKS):
            memory.store(
                peers[i] + fields.TOKENS + 4 * rank, [Uint32(g.tokens)], 4, where=(first == 0) & (i < world)
            )
        for pair in cutlass.range(Int32(first), Int32(pairs), Int32(me.blocks * me.threads), unroll=1):
            token, choice = split_index(Uint32(pair), g.topk)
            source = at.ids + Int64(token) * g.id_token + Int64(choice) * g.id_choice
            expert = load_indices([(source, Boolean(True))], g.wide_ids, world * Uint32(g.experts))[0]
            memory.store(at.header + half + staging.slots + 4 * Int64(pair), [Uint32(NONE)], 4)
            for i in cutlass.range_constexpr(fields.MAX_RANKS):
                target = peers[i] + staging.ids + rank * g.id_rank + 4 * Int64(pair)
                memory.store(target, [expert - i * Uint32(g.experts)], 4, where=i < world)

    @cute.kernel
    def moe_offer_tokens(self, at: Tensors, staging: Staging, g: DispatchGeometry) -> None:
        me = threads.place()
        overlap.await_inputs(self.arch)
        meetings = memory.load_long(at.header + fields.MEETINGS)
        # After a failure nothing is written, since a late rank may yet read it.
        if meetings >= 0:
            half = pick(meetings & 1 == 1, Int64(staging.half_bytes), 0)
            memory.store_long(at.header + fields.HALF, half, where=(me.block == 0) & (me.thread == 0))
            self.send_ids(me, at, staging, half, g)
            staged = Addresses(at.header + half + staging.x, at.header + half + staging.scales)
            first, items = me.warp * me.blocks + me.block, Uint32(g.tokens) * divisor_count(g.pieces)
            for item in cutlass.range(Int32(first), Int32(items), Int32(me.blocks * me.warps), unroll=1):
                token, piece = split_index(Uint32(item), g.pieces)
                source, targets = token_at(at.x, at.scales, token, g), Targets(staged, token, Uint32(1))
                self.copier.copy(me.lane, piece, source, Boolean(True), targets, g)
        meet_when_last(me, at.header, Int64(fields.DISPATCHING))

    @cute.jit
    def launch(
        self,
        x: Int64,
        scales: Int64,
        ids: Int64,
        header: Int64,
        staging: Staging,
        g: DispatchGeometry,
        stream: CUstream,
    ) -> None:
        kernel = self.moe_offer_tokens(Tensors(x, scales, ids, header), staging, g)
        threads.start(kernel, self.arch, Int32(divisor_count(g.blocks)), divisor_count(g.warps), stream)


def build(arch: str, units: tuple[int, ...]) -> tuple[Any, tuple[Any, ...]]:
    examples = *[Int64(0)] * 4, example_geometry(Staging), example_geometry(DispatchGeometry)
    return Offer(arch, units).launch, examples
