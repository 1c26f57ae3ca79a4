"""Tensor-core products."""

from collections.abc import Sequence

from cutlass import Float32, Uint32

from . import floats
from .ptx import as_float, asm_many, in_register, registers


def warp_mma(a: Sequence[Uint32], b: Sequence[Uint32], c: Sequence[Float32], dtype: str) -> list[Float32]:
    """`a @ b + c` on 16 rows and 8 columns. With g = lane // 4 and t = lane % 4, a lane holds

    a: (row g, word t), (row g + 8, word t), (row g, word t + 4), (row g + 8, word t + 4)
    b: (word t, column g), (word t + 4, column g)
    c: (row g, column 2t), (row g, column 2t + 1), and the same of row g + 8

    A word is one "tf32" or two adjacent 16-bit floats along K. The words from 4 on may be left out.
    """
    k = len(b) * (4 if dtype == "tf32" else 8)
    operands = [registers(0, 4), registers(4, len(a)), registers(4 + len(a), len(b))]
    operands.append(registers(4 + len(a) + len(b), 4))
    code = f"mma.sync.aligned.m16n8k{k}.row.col.f32.{dtype}.{dtype}.f32 {', '.join(operands)};"
    return asm_many(code, [Float32] * 4, *a, *b, *c, volatile=True)


def group_mma(
    a: Sequence[Uint32], b_at: Uint32, c: Sequence[Float32], dtype: str, accumulate: bool = True
) -> list[Float32]:
    """Starts `a @ b + c` on four warps together, each with 16 rows as in `warp_mma`. Needs sm_90a.

    `c` has four values for each 8 columns. `b` stays in shared memory, at 16 * `b_at`: a column is 32
    bytes of a 128-byte line, whose 16-byte pieces are swizzled by the line's number. Call it between
    `group_begin` and `group_commit`, and leave `c` alone until `group_wait`.
    """
    count = len(c)
    k, options = (8, "1, 1") if dtype == "tf32" else (16, "1, 1, 0")
    # The descriptor's high word says: 128-byte swizzle, and 1024 bytes from one 8 columns to the next.
    code = f"""{{
        .reg .pred accumulate; .reg .b64 b;
        setp.ne.u32 accumulate, {int(accumulate)}, 0; mov.b64 b, {{${count + 4}, {1 << 30 | 1024 >> 4}}};
        wgmma.mma_async.sync.aligned.m64n{2 * count}k{k}.f32.{dtype}.{dtype}
            {registers(0, count)}, {registers(count, 4)}, b, accumulate, {options};
    }}"""
    return asm_many(code, [Float32] * count, *a, b_at, volatile=True, updated=c if accumulate else ())


# Two products in these types, of the two words that `split` gives, make one of fp32 accuracy.
SPLIT_TYPES = ("tf32", "bf16")


def split(value: Uint32, operand: str) -> tuple[Uint32, Uint32]:
    """An fp32 of operand "a" or "b", as high + low: (high, both as a bf16 pair).

    The first product is high * high. The second is high * low + low * high, which is 2**-10 of the result,
    so that bf16 is enough. Tensor cores truncate their sums: add up long ones outside them.
    """
    # The assembler would drop a mask that it can see, and then copy `value` into place for every product.
    high = value & in_register(0xFFFFE000)
    parts = as_float(high), as_float(value) - as_float(high)
    return high, floats.pack(parts[operand == "b"], parts[operand == "a"], "bf16")


def group_begin() -> None:
    asm_many("wgmma.fence.sync.aligned;", [], volatile=True)


def group_commit() -> None:
    asm_many("wgmma.commit_group.sync.aligned;", [], volatile=True)


def group_wait(pending: int) -> None:
    asm_many(f"wgmma.wait_group.sync.aligned {pending};", [], volatile=True)
