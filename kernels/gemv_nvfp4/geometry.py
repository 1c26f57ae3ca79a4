"""The run-time sizes and strides that the host hands to the gemv kernel."""

from typing import NamedTuple

OUT_F16, OUT_BF16, OUT_F32 = range(3)


class Geometry(NamedTuple):
    """Strides are in bytes."""

    m: int
    chunks: int
    blocks: int
    teams: int
    teams_per_batch: int
    # `reciprocal(teams_per_batch)`.
    batch_multiplier: int
    batch_shift: int
    # For each operand, how many bytes to prefetch and how many of them each of the first blocks asks for.
    a_prefetch: int
    a_share: int
    b_prefetch: int
    b_share: int
    sfa_prefetch: int
    sfa_share: int
    sfb_prefetch: int
    sfb_share: int
    prefetch_blocks: int
    release: int
    a_batch: int
    a_row: int
    b_batch: int
    sfa_batch: int
    # From one row to the next; if swizzled, from one tile of rows to the next.
    sfa_row: int
    sfb_batch: int
    # From one group of four scales to the next.
    sfb_group: int
    alpha_batch: int
    out_batch: int
    out_row: int
    out_type: int
