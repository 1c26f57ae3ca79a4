"""Activations in fp32. Each passes a NaN on."""

import math

from cutlass import Float32, cute

from .ptx import asm


def _sigmoid(x: Float32) -> Float32:
    falling = asm("ex2.approx.ftz.f32 $0, $1;", Float32, x * -math.log2(math.e))
    return asm("rcp.approx.ftz.f32 $0, $1;", Float32, falling + 1.0)


def silu_slope(x: Float32) -> Float32:
    share = _sigmoid(x)
    return share * (x * (1.0 - share) + 1.0)


def activate(x: Float32, name: str) -> Float32:
    if name == "relu":
        return asm("max.NaN.f32 $0, $1, $2;", Float32, x, Float32(0.0))
    if name == "silu":
        return x * _sigmoid(x)
    if name == "gelu_tanh":
        return x * _sigmoid(x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi))
    if name == "gelu":
        return x * 0.5 * (cute.math.erf(x * math.sqrt(0.5)) + 1.0)
    return x
