"""Barriers in shared memory that threads and asynchronous copies arrive on, by byte address."""

from cutlass import Int64, Uint32

from ...runtime.device import capability
from .ptx import asm_many

BYTES = 8


def init(barrier: Uint32, arrivals: int) -> None:
    asm_many("mbarrier.init.shared.b64 [$0], $1;", [], barrier, arrivals, volatile=True)


def arrive(barrier: Uint32) -> None:
    asm_many("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [$0]; }", [], barrier, volatile=True)


def arrive_after_copies(barrier: Uint32) -> None:
    """Arrives, without blocking, once this thread's `copy_async` calls so far have landed."""
    asm_many("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", [], barrier, volatile=True)


def copy_bulk(target: Uint32, source: Int64, nbytes: int, barrier: Uint32) -> None:
    """Counts as one arrival, once the bytes have landed. Needs sm_90, and `shared.publish` after `init`."""
    code = f"""
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [$2], {nbytes};
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], {nbytes}, [$2];
    """
    asm_many(code, [], target, source, barrier, volatile=True)


def wait(barrier: Uint32, parity: Uint32, arch: str) -> None:
    """Until the phase of this parity has ended. On a new barrier, parity 1 counts as ended."""
    test = "try_wait" if capability(arch) >= 90 else "test_wait"
    code = (
        f"{{ .reg .pred done; again: mbarrier.{test}.parity.shared.b64 done, [$0], $1; @!done bra again; }}"
    )
    asm_many(code, [], barrier, parity, volatile=True)
