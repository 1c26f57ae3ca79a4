"""The run-time sizes and strides that the host hands to the experts' kernel."""

from typing import NamedTuple


class Geometry(NamedTuple):
    """Strides are in bytes."""

    blocks: int
    # Of a cluster.
    split: int
    shared_bytes: int
    # Where the schedule starts in shared memory.
    tables: int
    # Or the rows, where they are already grouped.
    tokens: int
    experts: int
    # Of the result.
    n: int
    k: int
    row_tiles: int  # A `divisor`, as is the next.
    topk: int
    # From one token to the next; for `wgmma`, from one tile of tokens to the next.
    x_row: int
    data_expert: int
    data_row: int
    scales_expert: int
    scales_row: int
    global_scale_expert: int
    global_scale_row: int
    # Of the bias, by expert and row, or of the routing's weights, by token and choice.
    term_outer: int
    term_inner: int
    out_token: int
    out_row: int
    # An `index_field`, of the offsets or of a token's ids.
    offset_index: int
    id_token: int
