"""Tensor-core products."""

from collections.abc import Sequence

from cutlass import Float32, Uint32

from .ptx import asm_many, registers


def mma_16x8x16(a: Sequence[Uint32], b: Sequence[Uint32], c: Sequence[Float32], dtype: str) -> list[Float32]:
    """`a @ b + c`. With g = lane // 4 and t = lane % 4, and two adjacent k to a word, a lane holds

    a: (row g, k 2t), (row g + 8, k 2t), (row g, k 2t + 8), (row g + 8, k 2t + 8)
    b: (k 2t, column g), (k 2t + 8, column g)
    c: (row g, column 2t), (row g, column 2t + 1), and the same of row g + 8
    """
    operands = ", ".join(registers(first, count) for first, count in ((0, 4), (4, 4), (8, 2), (10, 4)))
    code = f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 {operands};"
    return asm_many(code, [Float32] * 4, *a, *b, *c, volatile=True)


def group_mma(a: Sequence[Uint32], b_at: Uint32, c: Sequence[Float32], dtype: str) -> list[Float32]:
    """Starts `a @ b + c` on four warps together, each with 16 rows as in `mma_16x8x16`. Needs sm_90a.

    `c` has four values for each 8 columns. `b` stays in shared memory, at 16 * `b_at`: a column is 32
    bytes of a 128-byte line, whose 16-byte pieces are swizzled by the line's number. Call it between
    `group_begin` and `group_commit`, and leave `c` alone until `group_wait`.
    """
    count = len(c)
    # The descriptor's high word says: 128-byte swizzle, and 1024 bytes from one 8 columns to the next.
    code = f"""{{
        .reg .pred accumulate; .reg .b64 b;
        setp.eq.u32 accumulate, 0, 0; mov.b64 b, {{${count + 4}, {1 << 30 | 1024 >> 4}}};
        wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{dtype}.{dtype}
            {registers(0, count)}, {registers(count, 4)}, b, accumulate, 1, 1, 0;
    }}"""
    return asm_many(code, [Float32] * count, *a, b_at, volatile=True, updated=c)


def group_begin() -> None:
    asm_many("wgmma.fence.sync.aligned;", [], volatile=True)


def group_commit() -> None:
    asm_many("wgmma.commit_group.sync.aligned;", [], volatile=True)


def group_wait(pending: int) -> None:
    asm_many(f"wgmma.wait_group.sync.aligned {pending};", [], volatile=True)
