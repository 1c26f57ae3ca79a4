"""Shared memory, by byte address (Uint32), and asynchronous copies into it."""

from collections.abc import Sequence

from cutlass import Boolean, Int64, Uint8, Uint32, cute

from .memory import ACCESS_TYPES
from .ptx import asm, asm_many, registers


def dynamic_base() -> Uint32:
    return Uint32(cute.arch.get_dyn_smem(Uint8, 1024).toint())


def load(address: Uint32, nbytes: int, *, cluster_rank: Uint32 | None = None) -> list[Uint32]:
    """From this block, or from the same address in the cluster's block `cluster_rank`."""
    space = "shared"
    if cluster_rank is not None:
        space, address = (
            "shared::cluster",
            asm("mapa.shared::cluster.u32 $0, $1, $2;", Uint32, address, cluster_rank),
        )
    words = max(nbytes // 4, 1)
    code = f"ld.{space}.{ACCESS_TYPES[nbytes]} {registers(0, words)}, [${words}];"
    return asm_many(code, [Uint32] * words, address, volatile=True)


def store(address: Uint32, words: Sequence[Uint32]) -> None:
    code = f"st.shared.{ACCESS_TYPES[4 * len(words)]} [$0], {registers(1, len(words))};"
    asm_many(code, [], address, *words, volatile=True)


def copy_async(target: Uint32, source: Int64, nbytes: int, exists: Boolean, where: Boolean) -> None:
    """Copies `nbytes` if the source `exists`, and else writes zeros. Does nothing unless `where`."""
    # Only 16-byte copies can skip L1.
    copy = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global.L2::128B [$0], [$1], {nbytes}, missing;"
    code = f"{{ .reg .pred missing, p; setp.eq.u32 missing, $2, 0; setp.ne.u32 p, $3, 0; @p {copy} }}"
    asm_many(code, [], target, source, Uint32(exists), Uint32(where), volatile=True)


def cluster_barrier() -> None:
    """Orders shared memory alone. The plain barrier also waits for global memory, which takes far longer."""
    code = """
        fence.release.sync_restrict::shared::cta.cluster;
        barrier.cluster.arrive.relaxed;
        barrier.cluster.wait;
    """
    asm_many(code, [], volatile=True)
