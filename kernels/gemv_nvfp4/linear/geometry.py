"""The run-time sizes and strides that the host hands to the linear kernel."""

from typing import NamedTuple

ARRANGE_THREADS = 64


class Geometry(NamedTuple):
    """Strides are in bytes."""

    tokens: int
    n: int
    k: int
    tiles: int
    token_tiles: int
    # `reciprocal(token_tiles)`.
    token_tiles_multiplier: int
    token_tiles_shift: int
    # How much of K each block of a cluster takes.
    slice_k: int
    prefetch_k: int
    prefetch_blocks: int
    # From one token to the next; for `wgmma`, from one tile of tokens to the next.
    x_row: int
    data_row: int
    scales_row: int
    global_scale_row: int
    bias_row: int
    out_token: int
    out_row: int


class ArrangeGeometry(NamedTuple):
    blocks: int
    tokens: int
    k: int
    x_row: int
    # Along the padded K, and its `reciprocal`.
    steps: int
    steps_multiplier: int
    steps_shift: int
    # Where the rows are grouped by expert.
    experts: int
    offset_index: int
