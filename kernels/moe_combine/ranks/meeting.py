"""A barrier between the ranks, with a timeout.

Only one warp waits: the first of the kernel's last block to finish. So a waiting rank leaves its GPU free
for other streams. A kernel that meets must not release the next early, whose blocks would fill the GPU.
"""

from cutlass import Boolean, Int64, Uint32, cute

from ...primitives import memory, warp
from ...primitives.ptx import asm_many, pick
from ...primitives.threads import Place
from . import header as fields


def _now() -> Int64:
    return asm_many("mov.u64 $0, %globaltimer;", [Int64], volatile=True)[0]


def _ticket(counter: Int64, last: Uint32) -> Uint32:
    """It orders the blocks' writes before the last ticket's, which puts the counter back to 0."""
    return asm_many("atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;", [Uint32], counter, last, volatile=True)[
        0
    ]


@cute.jit
def _meet(lane: Uint32, header: Int64, purpose: Int64) -> Boolean:
    """Lane r deals with rank r. Returns whether this or an earlier meeting failed."""
    meetings = memory.load_long(header + fields.MEETINGS)
    if meetings >= 0:
        meetings += 1
        rank = lane % Uint32(memory.load_long(header + fields.WORLD))
        theirs = memory.load_long(memory.advance(header + fields.PEERS, rank, 8)) + fields.FLAGS
        theirs += 8 * memory.load_long(header + fields.RANK)
        flag, mine = 4 * meetings + purpose, memory.advance(header + fields.FLAGS, rank, 8)
        memory.store_long(theirs, flag, ".release.sys", where=lane == rank)
        deadline = _now() + memory.load_long(header + fields.TIMEOUT_NS)
        seen, late = Int64(0), Boolean(False)
        while (seen >= 0) & (seen < 4 * meetings) & ~late:
            # The clock is read first, so that a pause of this process makes no rank late.
            late = _now() > deadline
            seen = memory.load_long(mine, ".acquire.sys")
        # A rank that is a meeting ahead has checked this one's purpose itself.
        verdict = (
            Uint32(seen < 4 * meetings)
            | Uint32((seen >> 2 == meetings) & (seen != flag)) << fields.MISMATCHED
        )
        verdict = warp.reduce("or.b32", pick(seen < 0, Uint32(-seen), verdict << rank))
        if verdict != 0:
            meetings = -Int64(verdict)
            memory.store_long(theirs, meetings, ".release.sys", where=lane == rank)
            report = memory.load_long(header + fields.REPORT_ADDRESS)
            memory.store_long(report, Int64(verdict), ".release.sys", where=lane == 0)
        memory.store_long(header + fields.MEETINGS, meetings, where=lane == 0)
    return meetings < 0


@cute.jit
def meet_when_last(me: Place, header: Int64, purpose: Int64) -> Boolean:
    """Every thread calls it. It returns true to the one warp that met, if a meeting has failed."""
    cute.arch.barrier()
    failed = Boolean(False)
    if me.warp == 0:
        ticket = Uint32(0)
        if me.lane == 0:
            ticket = _ticket(header + fields.TICKETS, me.blocks - 1)
        cute.arch.sync_warp()
        if warp.from_lane(ticket, 0) == me.blocks - 1:
            failed = _meet(me.lane, header, purpose)
    return failed
