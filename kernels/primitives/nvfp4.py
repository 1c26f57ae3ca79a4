"""Decoding NVFP4's e2m1 values and e4m3 scales on GPUs that have no FP4 instructions."""

from cutlass import Uint32

from ...runtime.device import capability
from . import floats
from .ptx import asm, in_register, permute_bytes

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
    return floats.multiply((spread & Uint32(0x80008000)) | magnitudes | nans, floats.power_of_two(8, "f16"), "f16")
