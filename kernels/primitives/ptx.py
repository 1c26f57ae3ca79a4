"""Inline PTX on DSL values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, select_
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {Int32: "r", Uint32: "r", Int64: "l", Float32: "f"}


def asm_many(
    code: str, results: Sequence[Any], *operands: Any, volatile: bool = False, updated: Sequence[Any] = ()
) -> list[Any]:
    """`$0`, `$1`, ... name the results and then the operands. A Python int is passed as a Uint32.

    Whatever touches memory must be `volatile`, which keeps it in order with barriers and other accesses.
    `updated` are the values that the results' registers hold beforehand.
    """
    values = [Uint32(value) if isinstance(value, int) else value for value in operands]
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results] + [_CONSTRAINTS[type(v)] for v in values]
    constraints += map(str, range(len(updated)))
    values += updated
    types = [kind.mlir_type for kind in results]
    packed = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [value.ir_value() for value in values],
        code,
        ",".join(constraints + ["~{memory}"] * volatile),
        has_side_effects=volatile,
    )
    if len(results) == 1:
        return [results[0](packed)]
    return [kind(llvm.extractvalue(kind.mlir_type, packed, [i])) for i, kind in enumerate(results)]


def asm(code: str, result: Any, *operands: Any) -> Any:
    """A pure instruction with one result."""
    return asm_many(code, [result], *operands)[0]


def registers(first: int, count: int) -> str:
    """ "{$1, $2}" for (1, 2)."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def permute_bytes(low: Uint32 | int, high: Uint32 | int, selector: Uint32 | int) -> Uint32:
    """Each of the selector's four low nibbles picks one of eight bytes; with 8 added, that byte's sign."""
    return asm("prmt.b32 $0, $1, $2, $3;", Uint32, low, high, selector)


def in_register(constant: int) -> Uint32:
    """A constant that the assembler can't see through.

    An instruction takes one immediate. A second known constant is loaded anew before every use.
    """
    masks = "mov.u32 a, %lanemask_eq; mov.u32 b, %lanemask_lt;"
    return asm(f"{{ .reg .b32 a, b; {masks} and.b32 a, a, b; or.b32 $0, a, {constant}; }}", Uint32)


def read_again(special: str) -> Uint32:
    """A special register, read here rather than kept from an earlier read."""
    return asm_many(f"mov.u32 $0, {special};", [Uint32], volatile=True)[0]


def keep_order() -> None:
    """The assembler moves nothing across this, which otherwise only ticks a profiler's counter."""
    asm_many("pmevent 0;", [], volatile=True)


def as_float(bits: Uint32) -> Float32:
    return asm("mov.b32 $0, $1;", Float32, bits)


def as_bits(value: Float32) -> Uint32:
    return asm("mov.b32 $0, $1;", Uint32, value)


def count_bits(word: Uint32) -> Uint32:
    return asm("popc.b32 $0, $1;", Uint32, word)


def minimum(a: Uint32, b: Uint32 | int) -> Uint32:
    return asm("min.u32 $0, $1, $2;", Uint32, a, b)


def pick(condition: Boolean, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise`, in the type of `chosen`."""
    kind = type(chosen)
    return kind(select_(condition, chosen, kind(otherwise)))


def divisor_count(divisor: Int64) -> Uint32:
    """The count that the host gave to `divisor`."""
    return Uint32(divisor >> 32)


def divide(dividend: Uint32, multiplier: Int64, shift: Int64) -> Uint32:
    """By the divisor that the host gave to `reciprocal`."""
    return Uint32((Int64(dividend) * Int64(Uint32(multiplier))) >> shift)


def split_index(index: Uint32, divisor: Int64) -> tuple[Uint32, Uint32]:
    """`divmod` by the count that the host gave to `divisor`."""
    count = divisor_count(divisor)
    shift = 63 - asm("clz.b32 $0, $1;", Uint32, count - 1)
    quotient = divide(index, divisor, Int64(shift))
    return quotient, index - quotient * count


def only_where(where: Boolean | None, instruction: str, *operands: Any) -> None:
    """An instruction with no result, which threads whose `where` is false skip."""
    if where is not None:
        instruction = f"{{ .reg .pred p; setp.ne.u32 p, ${len(operands)}, 0; @p {instruction} }}"
        operands = (*operands, Uint32(where))
    asm_many(instruction, [], *operands, volatile=True)


def example_geometry[GeometryT: NamedTuple](geometry_type: type[GeometryT]) -> GeometryT:
    """What a builder returns for its geometry argument: every field is a run-time Int64."""
    return geometry_type._make(Int64(0) for _ in geometry_type._fields)
