"""16-bit floats, two to a word with the first in the low half. `dtype` is PTX's "f16" or "bf16"."""

from cutlass import Float32, Uint32

from .ptx import as_float, asm, asm_many


def pack(first: Float32, second: Float32, dtype: str) -> Uint32:
    return asm(f"cvt.rn.{dtype}x2.f32 $0, $2, $1;", Uint32, first, second)


def unpack(pair: Uint32, dtype: str) -> list[Float32]:
    if dtype == "bf16":
        return [as_float(pair << 16), as_float(pair & Uint32(0xFFFF0000))]
    code = "{ .reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return asm_many(code, [Float32, Float32], pair)


def multiply(a: Uint32, b: Uint32 | int, dtype: str) -> Uint32:
    # sm_80 has no bf16 multiply. Adding -0 changes nothing, not even the sign of a zero.
    return asm(f"fma.rn.{dtype}x2 $0, $1, $2, $3;", Uint32, a, b, 0x80008000)


def power_of_two(exponent: int, dtype: str) -> int:
    """2**exponent in both halves."""
    return ((exponent + 127) << 7 if dtype == "bf16" else (exponent + 15) << 10) * 0x10001
