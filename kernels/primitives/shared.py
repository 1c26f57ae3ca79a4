"""Shared memory, by byte address (Uint32), and asynchronous copies into it."""

from collections.abc import Sequence

from cutlass import Boolean, Int64, Uint8, Uint32, cute

from .memory import ACCESS_TYPES, load_from
from .ptx import asm, asm_many, only_where, registers


def dynamic_base() -> Uint32:
    return Uint32(cute.arch.get_dyn_smem(Uint8, 1024).toint())


def load(
    address: Uint32, nbytes: int, *, cluster_rank: Uint32 | None = None, where: Boolean | None = None
) -> list[Uint32]:
    """From this block, or from the same address in the cluster's block `cluster_rank`."""
    space = "shared"
    if cluster_rank is not None:
        space, address = (
            "shared::cluster",
            asm("mapa.shared::cluster.u32 $0, $1, $2;", Uint32, address, cluster_rank),
        )
    return load_from(space, address, nbytes, where)


def load_words(address: Uint32, count: int) -> list[Uint32]:
    """From a multiple of 16. It may read up to 12 bytes further."""
    return [word for i in range(0, count, 4) for word in load(address + 4 * i, 16)][:count]


def load_matrices(address: Uint32, count: int) -> list[Uint32]:
    """Matrices of 8 rows of 4 words. Lane 8m + r gives the address of row r of matrix m.

    From each matrix a lane gets word `lane % 4` of row `lane // 4`, as the tensor cores' operands are held.
    """
    code = f"ldmatrix.sync.aligned.m8n8.x{count}.shared.b16 {registers(0, count)}, [${count}];"
    return asm_many(code, [Uint32] * count, address, volatile=True)


def store(
    address: Uint32, words: Sequence[Uint32], nbytes: int | None = None, where: Boolean | None = None
) -> None:
    kind = ACCESS_TYPES[nbytes or 4 * len(words)]
    only_where(where, f"st.shared.{kind} [$0], {registers(1, len(words))};", address, *words)


def increment(address: Uint32, where: Boolean) -> None:
    """Adds 1 to a word, atomically."""
    only_where(where, "red.shared.add.u32 [$0], 1;", address)


def set_bits(address: Uint32, bits: Uint32, where: Boolean) -> None:
    """In a word, atomically."""
    only_where(where, "red.shared.or.b32 [$0], $1;", address, bits)


def copy_async(
    target: Uint32, source: Int64, nbytes: int, exists: Boolean | bool = True, where: Boolean | None = None
) -> None:
    """Copies `nbytes` if the source `exists`, and else writes zeros."""
    # Only 16-byte copies can skip L1.
    copy = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global.L2::128B [$0], [$1], {nbytes}, missing;"
    code = f"{{ .reg .pred missing, p; setp.eq.u32 missing, $2, 0; setp.ne.u32 p, $3, 0; @p {copy} }}"
    asm_many(
        code, [], target, source, Uint32(exists), Uint32(True if where is None else where), volatile=True
    )


def commit_copies() -> None:
    """Makes a group of this thread's `copy_async` calls since the last one."""
    asm_many("cp.async.commit_group;", [], volatile=True)


def await_copies(pending: int) -> None:
    """Until all but this thread's latest `pending` groups have landed."""
    asm_many(f"cp.async.wait_group {pending};", [], volatile=True)


def publish() -> None:
    """Before a barrier, lets bulk copies and `wgmma` see what this thread has put in shared memory."""
    asm_many("fence.proxy.async.shared::cta;", [], volatile=True)


def cluster_barrier() -> None:
    """Orders shared memory alone. The plain barrier also waits for global memory, which takes far longer."""
    code = """
        fence.release.sync_restrict::shared::cta.cluster;
        barrier.cluster.arrive.relaxed;
        barrier.cluster.wait;
    """
    asm_many(code, [], volatile=True)
