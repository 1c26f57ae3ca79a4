"""What the host tells the kernels. Strides are in bytes."""

from typing import NamedTuple

# A warp's item is a piece of a row. In a dispatch, that is this many accesses by each lane.
PIECE_ACCESSES = 4
# With `count_first`, the pairs are counted in this many parts.
PARTS = 32


class DispatchGeometry(NamedTuple):
    """A pair is a token and one of its choices."""

    blocks: int  # A `divisor`, as are the next four.
    topk: int
    align: int
    # Of a row and its scales together.
    pieces: int
    warps: int
    tokens: int
    experts: int
    row_pieces: int
    row_bytes: int
    scale_bytes: int
    x_token: int
    scale_token: int
    id_token: int
    id_choice: int
    wide_ids: int
    # Between ranks: to the next rank's ids.
    id_rank: int


class Sum(NamedTuple):
    """What a combine is compiled for. A dtype is None where there is no such tensor."""

    topk: int
    rows: str
    out: str
    weights: str | None
    residual: str | None
    scaled: bool
    # A lane has `accesses` runs of `width` elements.
    width: int
    accesses: int
    ranked: bool


class CombineGeometry(NamedTuple):
    blocks: int
    warps: int
    pieces: int  # A `divisor`, as is the next.
    scale_group: int
    tokens: int
    hidden: int
    capacity: int
    row_stride: int
    scale_row: int
    scale_column: int
    slot_token: int
    slot_choice: int
    wide_slots: int
    weight_token: int
    weight_choice: int
    residual_token: int
    out_token: int


class Staging(NamedTuple):
    """Between ranks: offsets in a rank's buffer, of the first half."""

    x: int
    scales: int
    ids: int
    slots: int
    half_bytes: int
