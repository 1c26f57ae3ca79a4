"""What the kernels are compiled for, and what the host tells them. Strides are in bytes."""

from typing import NamedTuple

from .config import vector_items


class State(NamedTuple):
    dtype: str
    # "last": contiguous channels. "first": contiguous (channels, columns). "ragged": any strides.
    layout: str


class Rolling(NamedTuple):
    """How a thread reads a sequence's state, and leaves it."""

    # "shift", or "ring" with `cache_seqlens`, or "draft" with `num_accepted_tokens`.
    mode: str
    old: State
    new: State
    # The newest columns, which stay in registers, and whether there are older ones.
    columns: int
    longer: bool


class Variant(NamedTuple):
    width: int
    dtype: str
    weights: str
    bias: str
    silu: bool
    layout: str
    channels: int
    tokens: int
    sm_warps: int
    seq_idx: bool = False
    # The dtype of the initial states.
    history: str | None = None
    rolling: Rolling | None = None
    varlen: bool = False
    # Whether a block keeps the packed sequences' starts in shared memory.
    staged: bool = False
    # Whether tokens may be 2**32 bytes or more apart.
    far: bool = False

    @property
    def halo(self) -> int:
        return self.width - 1

    @property
    def state_channels(self) -> int:
        """Of a thread that rolls a state."""
        return self.channels if self.layout == "last" else 1

    @property
    def has_interior_path(self) -> bool:
        """A second copy of the code, without tests, for tiles that are clear of a row's ends."""
        return self.layout == "last" and self.width <= 8 and not (self.seq_idx or self.history or self.varlen)

    @property
    def spacing(self) -> int:
        """From one of a thread's channels to the next. Ragged rows so far apart are aligned alike."""
        return vector_items(self.dtype) if self.layout == "ragged" and self.channels > 1 else 1


class Geometry(NamedTuple):
    """A group is a thread's channels. The `*_index` fields are `index_field`s."""

    blocks: int = 0
    warps: int = 0
    # The first so many blocks roll states, and the next so many prefetch.
    state_blocks: int = 0
    prefetching_blocks: int = 0
    batch: int = 0
    length: int = 0
    channels: int = 0
    # `divisor`s, down to `columns`.
    groups: int = 0
    state_groups: int = 0
    row_tiles: int = 0
    lanes_across: int = 0
    blocks_across: int = 0
    parts: int = 0
    columns: int = 0
    steps: int = 0
    read_ahead: int = 0
    sequences: int = 0
    slots: int = 0
    pad_slot: int = 0
    x_row: int = 0
    x_channel: int = 0
    x_token: int = 0
    x_bytes: int = 0
    # Of the result, which for backward is the gradient of x.
    y_row: int = 0
    y_channel: int = 0
    y_token: int = 0
    dy_row: int = 0
    dy_channel: int = 0
    dy_token: int = 0
    dy_bytes: int = 0
    old_row: int = 0
    old_channel: int = 0
    old_token: int = 0
    # Of the final states, or of the initial ones' gradient.
    new_row: int = 0
    new_channel: int = 0
    new_token: int = 0
    seq_idx_row: int = 0
    # Of `seq_idx`, `query_start_loc`, `cache_seqlens` or `num_accepted_tokens`.
    position_index: int = 0
    slot_index: int = 0
    flag_stride: int = 0
