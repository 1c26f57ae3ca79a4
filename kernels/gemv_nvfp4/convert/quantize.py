"""Floats to NVFP4, a block of 16 for each thread at a time. reference.py defines the arithmetic."""

import functools
import math
from typing import Any

import cutlass
from cutlass import Float32, Uint32, cute

from ...primitives import floats, memory, overlap
from ...primitives.ptx import as_bits, as_float, asm, minimum, pick
from .geometry import Geometry
from .walk import Addresses, Unit, launcher, thread_units

# Added to this, a small float is rounded to an integer, ties to even, and that integer is the low bits.
_ROUNDER, _ROUNDER_BITS = 2.0**23, 0x4B000000
_MAGNITUDE = 0x7FFFFFFF


def _round_to_e4m3(value: Float32) -> tuple[Uint32, Float32]:
    """The byte, saturated, and its value."""
    bits = as_bits(value)
    magnitude = minimum(bits & _MAGNITUDE, as_bits(Float32(448)))
    # An addend 2**20 times as large pushes all but three mantissa bits out. Subnormals round as 2**-6 does.
    addend = as_float(cutlass.max(magnitude & 0x7F800000, as_bits(Float32(2.0**-6))) + (20 << 23))
    rounded = as_bits(as_float(magnitude) + addend - addend)
    rounded = as_float(rounded | (bits & Uint32(1 << 31)))
    # This moves e4m3's range to the bottom of fp32's, where their subnormals coincide.
    lowered = as_bits(rounded * Float32(2.0**-120))
    nan = (bits & _MAGNITUDE) > 0x7F800000
    return pick(nan, Uint32(0x7F), (lowered >> 20) | (bits >> 31 << 7)), pick(nan, value, rounded)


def _pack_e2m1(values: list[Float32]) -> Uint32:
    """Eight values, rounded and saturated."""
    packed, excess = Uint32(0), 0
    for value in reversed(values):
        size = asm("abs.f32 $0, $1;", Float32, value)
        # The code has slope 2 up to 2, then 1 up to 4 and 1/2 up to 6: it is the least of three lines.
        lines = [
            as_bits(floats.fma(size, Float32(slope), Float32(_ROUNDER + intercept)))
            for slope, intercept in ((2.0, 0), (1.0, 2), (0.5, 4))
        ]
        code = functools.reduce(minimum, lines, Uint32(_ROUNDER_BITS + 7))
        packed = asm("shf.l.wrap.b32 $0, $1, $2, 1;", Uint32, as_bits(value), packed) * 8 + code
        excess = (excess * 16 + _ROUNDER_BITS) % 2**32
    return packed - Uint32(excess)


def _quotients(values: list[Float32], step: Float32) -> list[Float32]:
    """Correctly rounded, as `floats.divide` is, if nothing nears fp32's limits; but with one reciprocal."""
    reciprocal = asm("rcp.rn.f32 $0, $1;", Float32, step)
    estimates = [value * reciprocal for value in values]
    # Subtracting the excess, rather than adding the remainder, keeps the sign of -0.
    return [
        floats.fma(floats.fma(q, step, -x), -reciprocal, q) for x, q in zip(values, estimates, strict=True)
    ]


def _slow_quotients(values: list[Float32], step: Float32) -> list[Float32]:
    return [floats.divide(value, step) for value in values]


def _pack_block(values: list[Float32]) -> tuple[Uint32, Uint32]:
    return _pack_e2m1(values[:8]), _pack_e2m1(values[8:])


def _load(unit: Unit, dtype: str) -> list[Uint32]:
    nbytes = 64 if dtype == "f32" else 32
    return [word for i in range(0, nbytes, 16) for word in memory.load(unit.at("dense", nbytes) + i, 16)]


@cute.jit
def _quantize_block(unit: Unit, words: list[Uint32], global_scale: Float32, dtype: cutlass.Constexpr) -> None:
    largest = floats.largest_magnitude(words, dtype)
    byte, scale = _round_to_e4m3(floats.divide(largest, global_scale * 6))
    step = scale * global_scale
    values = [value for word in words for value in floats.unpack(word, dtype)]
    low, high = Uint32(0), Uint32(0)
    if (step > Float32(2.0**-60)) & (step < Float32(2.0**60)) & (largest < Float32(2.0**60)):
        low, high = _pack_block(_quotients(values, step))
    elif (step > 0) & (step < Float32(math.inf)):
        low, high = _pack_block(_slow_quotients(values, step))
    if unit.exists:
        memory.store(unit.at("data", 8), [low, high], 8)
        memory.store(unit.at("scales", 1), [byte], 1)


def build(arch: str, dtype: str) -> tuple[Any, tuple[Any, ...]]:
    @cute.kernel
    def quantize_nvfp4(at: Addresses, geometry: Geometry) -> None:
        # Backwards, because what `amax` read last is still in L2.
        block = Uint32(geometry.blocks - 1) - Uint32(cute.arch.block_idx()[0])
        units = thread_units(at, geometry, block, "quantize")
        overlap.await_inputs(arch)
        overlap.release_next(arch)
        loaded = [_load(unit, dtype) for unit in units]
        global_scales = [as_float(memory.load(unit.row.global_scale, 4)[0]) for unit in units]
        cute.arch.sync_warp()
        for i in cutlass.range_constexpr(len(units)):
            _quantize_block(units[i], loaded[i], global_scales[i], dtype)

    return launcher(quantize_nvfp4, arch)
