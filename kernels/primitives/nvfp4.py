"""Decoding NVFP4's e2m1 values and e4m3 scales on GPUs that have no FP4 instructions."""

from collections.abc import Sequence

from cutlass import Uint32

from ...runtime.device import capability
from . import floats
from .ptx import as_bits, asm, in_register, permute_bytes

_BYTE_SIGNS = Uint32(0x80808080)


def e2m1_split(nibbles: Uint32) -> list[tuple[Uint32, Uint32]]:
    """Twice the eight values, as bytes: (positive part, negative part) for the first and last four.

    A nibble used as a `prmt` selector looks up its magnitude if its sign bit is clear. If the bit is
    set it gets that byte's sign, which is 0. So (1.5, -2, 0, 6) gives (3, 0, 0, 12), and with the
    signs flipped (0, 4, 0, 0).
    """
    table = in_register(0x03020100), 0x0C080604  # A byte each for 0, 1, 2, 3 and 4, 6, 8, 12.
    flipped = nibbles ^ Uint32(0x88888888)
    return [
        (permute_bytes(*table, positive), permute_bytes(*table, negative))
        for positive, negative in ((nibbles, flipped), (nibbles >> 16, flipped >> 16))
    ]


def e2m1_to_int8(nibbles: Uint32) -> list[Uint32]:
    """Twice the eight values, as two words of signed bytes."""
    # With 128 added, no byte borrows from its neighbour.
    return [(positive + _BYTE_SIGNS - negative) ^ _BYTE_SIGNS for positive, negative in e2m1_split(nibbles)]


def e4m3_to_f16_pair(scales: Uint32, arch: str) -> Uint32:
    """The word's two low bytes."""
    if capability(arch) >= 89:
        return asm("{ .reg .b16 a, b; mov.b32 {a, b}, $1; cvt.rn.f16x2.e4m3x2 $0, a; }", Uint32, scales)
    # Moved into fp16's fields, the bits mean value / 256, subnormals included.
    spread = permute_bytes(scales, 0, 0x1404)
    magnitudes = (spread & 0x7F007F00) >> 1
    # Only NaN's magnitude, 0x7F, carries into the top exponent bit, and setting that makes it a NaN.
    nans = (magnitudes + 0x00800080) & 0x40004000
    return floats.multiply(
        (spread & Uint32(0x80008000)) | magnitudes | nans, floats.power_of_two(8, "f16"), "f16"
    )


# `scaled_pairs` gives values that are too small by 2 to this power.
PAIR_EXPONENT = {"bf16": 8, "f16": 7}


def pair_scales(scales: Uint32, dtype: str, arch: str) -> list[Uint32]:
    """The word's two low bytes, each as the `scale` of `scaled_pairs`."""
    both = e4m3_to_f16_pair(scales, arch)
    if dtype == "bf16":
        first, second = floats.unpack(both, "f16")
        both = permute_bytes(as_bits(first), as_bits(second), 0x7632)
    # As much of the exponent bias as can be undone without overflowing 448.
    bias = 126 if dtype == "bf16" else 14
    return floats.spread(
        floats.multiply(both, floats.power_of_two(bias - PAIR_EXPONENT[dtype], dtype), dtype)
    )


def scaled_pairs(nibbles: Uint32, scale: Uint32, dtype: str) -> list[Uint32]:
    """The eight values times their scale, exactly, as pairs of 16-bit floats: pair i has values i and i + 4.

    A nibble's exponent and mantissa bits, put at the low end of a wider float's exponent, mean the same
    value times 2**-126 (bf16) or 2**-14 (fp16). That holds for the subnormal 0.5 too.
    """
    if dtype == "bf16":
        # The product makes two copies of each half's nibble, 6 bits apart: one with its sign at bit 15,
        # and one with its other bits at 8 to 6.
        pairs = [
            ((word & (0x000F000F << shift)) * (0x1040 >> shift)) & Uint32(0x81C081C0)
            for word in (nibbles, nibbles >> 8)
            for shift in (0, 4)
        ]
    else:
        # All four bits go to an fp16's high byte, so four values can be made at a time.
        even = ((nibbles << 4) & _BYTE_SIGNS) | ((nibbles << 1) & 0x0E0E0E0E)
        odd = (nibbles & _BYTE_SIGNS) | ((nibbles >> 3) & 0x0E0E0E0E)
        pairs = [permute_bytes(quad, 0, selector) for selector in (0x2404, 0x3414) for quad in (even, odd)]
    return [floats.multiply(pair, scale, dtype) for pair in pairs]


def in_pair_order(words: Sequence[Uint32]) -> list[Uint32]:
    """Eight consecutive 16-bit values, paired as `scaled_pairs` pairs the weights."""
    return [permute_bytes(words[i // 2], words[2 + i // 2], 0x7632 if i % 2 else 0x5410) for i in range(4)]
