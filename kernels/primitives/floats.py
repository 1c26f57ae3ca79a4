"""Floats in words: one "f32", or two "f16" or "bf16" with the first in the low half."""

import functools
from collections.abc import Sequence

from cutlass import Float32, Uint32

from .ptx import as_bits, as_float, asm, asm_many


def pack(first: Float32, second: Float32, dtype: str) -> Uint32:
    return asm(f"cvt.rn.{dtype}x2.f32 $0, $2, $1;", Uint32, first, second)


def unpack(pair: Uint32, dtype: str) -> list[Float32]:
    if dtype == "f32":
        return [as_float(pair)]
    if dtype == "bf16":
        return [as_float(pair << 16), as_float(pair & Uint32(0xFFFF0000))]
    code = "{ .reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return asm_many(code, [Float32, Float32], pair)


def to_words(values: Sequence[Float32], dtype: str) -> list[Uint32]:
    """The opposite of `from_words`. A last value without a partner is in the low half."""
    if dtype == "f32":
        return [as_bits(value) for value in values]
    return [pack(values[i], values[min(i + 1, len(values) - 1)], dtype) for i in range(0, len(values), 2)]


def from_words(words: Sequence[Uint32], dtype: str) -> list[Float32]:
    return [value for word in words for value in unpack(word, dtype)]


def multiply(a: Uint32, b: Uint32 | int, dtype: str) -> Uint32:
    # sm_80 has no bf16 multiply. Adding -0 changes nothing, not even the sign of a zero.
    return asm(f"fma.rn.{dtype}x2 $0, $1, $2, $3;", Uint32, a, b, 0x80008000)


def power_of_two(exponent: int, dtype: str) -> int:
    """2**exponent in both halves."""
    return ((exponent + 127) << 7 if dtype == "bf16" else (exponent + 15) << 10) * 0x10001


def spread(pair: Uint32) -> list[Uint32]:
    """Each half in both halves of a word. The instruction that uses one does this for free."""
    code = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; mov.b32 $0, {a, a}; mov.b32 $1, {b, b}; }"
    return asm_many(code, [Uint32, Uint32], pair)


def fma(a: Float32, b: Float32, c: Float32) -> Float32:
    return asm("fma.rn.f32 $0, $1, $2, $3;", Float32, a, b, c)


def divide(a: Float32, b: Float32) -> Float32:
    """Correctly rounded."""
    return asm("div.rn.f32 $0, $1, $2;", Float32, a, b)


def largest_magnitude(words: Sequence[Uint32], dtype: str) -> Float32:
    """NaN if any value is."""

    def larger(a: Uint32, b: Uint32, dtype: str) -> Uint32:
        kind = dtype if dtype == "f32" else f"{dtype}x2"
        return asm(f"{{ .reg .b32 b; abs.{kind} b, $2; max.NaN.{kind} $0, $1, b; }}", Uint32, a, b)

    largest = functools.reduce(lambda a, b: larger(a, b, dtype), words, Uint32(0))
    return as_float(functools.reduce(lambda a, b: larger(a, b, "f32"), map(as_bits, unpack(largest, dtype))))
