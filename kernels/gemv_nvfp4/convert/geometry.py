"""How the conversion kernels divide a stack of matrices among blocks."""

from typing import NamedTuple

THREADS = 256
# For each kernel, how many units a thread takes. A unit is 16 bytes of `amax`'s input, a block of 16
# values in `quantize`, and 8 values in `dequantize`.
UNITS_PER_THREAD = {"amax": 8, "quantize": 2, "dequantize": 4}
# The largest e2m1 value times the largest e4m3 scale.
NVFP4_MAX = 6.0 * 448.0


class Geometry(NamedTuple):
    """Each pair of multiplier and shift is the `reciprocal` of the field above. Strides are in bytes."""

    blocks: int
    matrix_blocks: int
    matrix_multiplier: int
    matrix_shift: int
    matrix_units: int
    row_units: int
    row_multiplier: int
    row_shift: int
    dense_matrix: int
    dense_row: int
    data_matrix: int = 0
    data_row: int = 0
    scales_matrix: int = 0
    scales_row: int = 0
    global_scale_matrix: int = 0
    global_scale_row: int = 0
