"""Global memory, by byte address (Int64)."""

from collections.abc import Sequence

from cutlass import Boolean, Int64, Uint32

from .ptx import asm, asm_many, only_where, registers

ACCESS_TYPES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


def advance(address: Int64, count: Uint32, size: Uint32 | int) -> Int64:
    """`address + count * size`, in one instruction and without wrapping at 2**32."""
    return asm("mad.wide.u32 $0, $1, $2, $3;", Int64, count, size, address)


def load(
    address: Int64,
    nbytes: int,
    *,
    streaming: bool = False,
    widely: bool = False,
    where: Boolean | None = None,
) -> list[Uint32]:
    """`nbytes` aligned bytes as zero-extended words. `streaming` data is read once, so it skips L1.

    `widely` brings the 256 bytes around them into L2, which memory serves better than many small reads.

    A thread whose `where` is false reads nothing and gets zeros. These are not `.nc` loads, because the
    assembler may move those ahead of `griddepcontrol.wait`.
    """
    if nbytes > 16:
        parts = (
            load(address + i, 16, streaming=streaming, widely=widely, where=where)
            for i in range(0, nbytes, 16)
        )
        return [word for part in parts for word in part]
    return load_from("global" + ".L1::no_allocate" * streaming + ".L2::256B" * widely, address, nbytes, where)


def load_from(space: str, address: Int64 | Uint32, nbytes: int, where: Boolean | None) -> list[Uint32]:
    words = max(nbytes // 4, 1)
    code = f"ld.{space}.{ACCESS_TYPES[nbytes]} {registers(0, words)}, [${words}];"
    if where is None:
        return asm_many(code, [Uint32] * words, address, volatile=True)
    zeros = " ".join(f"mov.b32 ${i}, 0;" for i in range(words))
    code = f"{{ .reg .pred p; setp.ne.u32 p, ${words + 1}, 0; {zeros} @p {code} }}"
    return asm_many(code, [Uint32] * words, address, Uint32(where), volatile=True)


def store(address: Int64, words: Sequence[Uint32], nbytes: int, where: Boolean | None = None) -> None:
    only_where(where, f"st.global.{ACCESS_TYPES[nbytes]} [$0], {registers(1, len(words))};", address, *words)


def prefetch_range(start: Int64, end: Int64) -> None:
    """Asks for the whole 16-byte pieces from `start` up to `end`, if there are any. Needs sm_90."""
    code = """{
        .reg .pred any; .reg .b64 first, last, size; .reg .b32 size32;
        add.s64 first, $0, 15; and.b64 first, first, -16; and.b64 last, $1, -16;
        sub.s64 size, last, first; setp.gt.s64 any, size, 0; cvt.u32.u64 size32, size;
        @any cp.async.bulk.prefetch.L2.global [first], size32;
    }"""
    asm_many(code, [], start, end, volatile=True)


def prefetch_line(address: Int64, where: Boolean | None = None) -> None:
    only_where(where, "prefetch.global.L2 [$0];", address)


def load_long(address: Int64, order: str = "") -> Int64:
    """`order` is a PTX memory order and scope, such as ".acquire.sys"."""
    return asm_many(f"ld{order}.global.b64 $0, [$1];", [Int64], address, volatile=True)[0]


def store_long(address: Int64, value: Int64, order: str = "", where: Boolean | None = None) -> None:
    only_where(where, f"st{order}.global.b64 [$0], $1;", address, value)
