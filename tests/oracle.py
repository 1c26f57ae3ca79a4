"""NVFP4 in float64, from the formats' definitions. Shares nothing with the package."""

import math

import torch


def _minifloat(code, exponent_bits, mantissa_bits):
    exponent, mantissa = divmod(code % (1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    value = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (max(exponent, 1) - bias)
    return -value if code >> exponent_bits + mantissa_bits else value


E2M1 = torch.tensor([_minifloat(code, 2, 1) for code in range(16)], dtype=torch.float64)
E4M3 = torch.tensor(
    [math.nan if c % 128 == 127 else _minifloat(c, 4, 3) for c in range(256)], dtype=torch.float64
)


def values(data, scales):
    """(..., K/2) and (..., K/16) as (..., K)."""
    data, scales = data.view(torch.uint8).long(), scales.view(torch.uint8).long()
    nibbles = torch.stack([data % 16, data // 16], -1).flatten(-2)
    return E2M1.to(data.device)[nibbles] * E4M3.to(data.device)[scales].repeat_interleave(16, -1)


def random_nvfp4(*shape, device):
    """Data and scales for `shape` values, over every byte but the NaN scales."""
    *outer, k = shape
    data = torch.randint(256, (*outer, k // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(254, (*outer, k // 16), dtype=torch.uint8, device=device)
    return data, scales + (scales >= 127)


def tensor_core_drift(left, right):
    """A bound on what tensor cores lose in `left @ right`, cuBLAS included.

    They cut the running fp32 sum off, rather than round it, after every 16 terms. So the errors all point
    towards zero, and each is up to one unit in the last place of a sum that wanders about as far as this.
    """
    wandering = (left @ right).abs() + (left.square() @ right.square()).sqrt()
    return len(right) / 16 * 2.0**-23 * wandering if left.is_cuda else 0


def assert_rounded(result, exact, magnitude, drift=0):
    """`result` is `exact` after fp32 sums of terms whose sizes add to `magnitude`, and one rounding."""
    assert result.shape == exact.shape
    slack = 2.0**-21 * magnitude + drift
    low, high = (exact - slack).to(result.dtype), (exact + slack).to(result.dtype)
    right = torch.where(exact.isnan(), result.isnan(), (low <= result) & (result <= high))
    assert right.all(), f"{int((~right).sum())} wrong: got {result[~right][:4]}, expected {exact[~right][:4]}"
