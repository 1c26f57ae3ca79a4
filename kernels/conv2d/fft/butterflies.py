"""Fourier transforms that one thread does in registers, unrolled, with constant twiddles.

A transform evaluates a polynomial at the n-th roots of exp(2 pi i turn). Halving its degree modulo
x**(n/2) - s and x**(n/2) + s gives low + s * high and low - s * high, and so on down. The roots come out in
no useful order, which a product at each root doesn't mind.

A turn of 0 gives the usual, cyclic transform. A turn of 1/4 serves real data: modulo x**n - i, 2n real values
fold into the n complex values v[j] + i v[j + n]. So no frequency is redundant, and none is purely real. That
convolution changes sign where it wraps around, but overlap-save discards those outputs anyway.
"""

import math
from collections.abc import Sequence

from cutlass import Float32

from ...primitives.floats import fma

Complex = tuple[Float32, Float32]
CYCLIC, FOLDED = 0.0, 0.25


def _twiddle(turn: float) -> tuple[float, float]:
    return math.cos(2 * math.pi * turn), math.sin(2 * math.pi * turn)


def _butterfly(a: Complex, b: Complex, turn: float) -> tuple[Complex, Complex]:
    if turn == 0:
        return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])
    if turn == 0.25:
        return (a[0] - b[1], a[1] + b[0]), (a[0] + b[1], a[1] - b[0])
    cos, sin = _twiddle(turn)
    real = fma(b[0], Float32(cos), fma(b[1], Float32(-sin), a[0]))
    imaginary = fma(b[1], Float32(cos), fma(b[0], Float32(sin), a[1]))
    # a - s * b is 2a - (a + s * b), which makes six instructions in all.
    return (real, imaginary), (fma(a[0], Float32(2.0), -real), fma(a[1], Float32(2.0), -imaginary))


def _inverse_butterfly(a: Complex, b: Complex, turn: float) -> tuple[Complex, Complex]:
    total, (real, imaginary) = _butterfly(a, b, 0)
    if turn == 0:
        return total, (real, imaginary)
    if turn == 0.25:
        return total, (imaginary, -real)
    cos, sin = _twiddle(turn)
    return total, (fma(real, Float32(cos), imaginary * sin), fma(imaginary, Float32(cos), real * -sin))


def forward(values: Sequence[Complex], turn: float) -> list[Complex]:
    half = len(values) // 2
    if not half:
        return list(values)
    plus, minus = zip(*(_butterfly(values[j], values[j + half], turn / 2) for j in range(half)), strict=True)
    return forward(plus, turn / 2) + forward(minus, turn / 2 + 0.5)


def inverse(values: Sequence[Complex], turn: float) -> list[Complex]:
    """Too large by `len(values)`."""
    half = len(values) // 2
    if not half:
        return list(values)
    halves = zip(inverse(values[:half], turn / 2), inverse(values[half:], turn / 2 + 0.5), strict=True)
    low, high = zip(*(_inverse_butterfly(a, b, turn / 2) for a, b in halves), strict=True)
    return [*low, *high]
