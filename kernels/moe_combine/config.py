"""What a dispatch or a combine moves, how it is launched, and which pairs of the two are legal."""

import dataclasses
from dataclasses import dataclass
from typing import cast

import torch

from ...runtime.arguments import PTX_TYPES
from ...runtime.device import WARP, Device
from ...runtime.family import check_field_types, power_of_two_at_least

# A lane holds each of a token's choices, and shared memory two counters for each expert.
MAX_TOPK, MAX_EXPERTS = WARP, 4096
# The most warps in a block. That rations the kernel's registers, so an SM holds so many in any blocks.
DISPATCH_WARPS, COMBINE_WARPS = 32, 16
FP8_TYPES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
# Packed fp4 is only ever moved, as bytes.
ROW_TYPES = {**PTX_TYPES, **FP8_TYPES, torch.float4_e2m1fn_x2: "u8", torch.uint8: "u8"}
ROW_ITEM_BYTES = {name: dtype.itemsize for dtype, name in ROW_TYPES.items()}
SCALE_DTYPES = (*PTX_TYPES, *FP8_TYPES, torch.float8_e8m0fnu, torch.uint8, torch.int32)
# Rows that are sent as e4m3: its range, the least that a group is scaled from, and a lane's elements.
FP8_LARGEST, FP8_SMALLEST_RANGE, FP8_WIDTH = 448.0, 2.0**-100, 8


@dataclass(frozen=True)
class Problem:
    # Of this rank.
    tokens: int
    # Elements in a row. For packed fp4, bytes.
    hidden: int
    topk: int
    dtype: str
    # Of this rank. A combine on one GPU doesn't know them, and has 0.
    experts: int = 0
    align: int = 1
    world: int = 1
    zero_copy: bool = False

    def __post_init__(self) -> None:
        check_field_types(self)
        if self.dtype not in ROW_ITEM_BYTES:
            raise ValueError(f"dtype must be one of {', '.join(ROW_ITEM_BYTES)}, got {self.dtype!r}")
        if self.topk > MAX_TOPK or self.experts > MAX_EXPERTS:
            raise ValueError(
                f"a GPU takes a topk of up to {MAX_TOPK} and {MAX_EXPERTS} experts, "
                f"got {self.topk} and {self.experts}"
            )

    @property
    def row_bytes(self) -> int:
        return self.hidden * ROW_ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class KernelConfig:
    """The grid of a dispatch or a combine. With 0 `blocks`, there are as many as suit the problem."""

    blocks: int = 0
    warps: int = 8
    # dispatch: count the experts' tokens in a launch of its own, rather than in every block.
    count_first: bool = False
    # dispatch on one GPU: only sort, and copy in a further launch whose blocks have so many warps.
    scatter_warps: int = 0

    def __post_init__(self) -> None:
        check_field_types(self)
        if self.blocks < 0 or self.warps < 1:
            raise ValueError(f"blocks must not be negative, and warps must be positive, got {self}")
        if not 0 <= self.scatter_warps <= DISPATCH_WARPS:
            raise ValueError(f"scatter_warps must be from 0 to {DISPATCH_WARPS}, got {self.scatter_warps}")


def bucket(problem: Problem) -> Problem:
    return dataclasses.replace(problem, tokens=min(max(power_of_two_at_least(problem.tokens), 4), 8192))


def resident_blocks(most_warps: int, warps: int, device: Device) -> int:
    return min(most_warps // warps, 16) * device.sm_count


def check(most_warps: int, config: KernelConfig, problem: Problem, device: Device) -> None:
    if config.scatter_warps and problem.world > 1:
        raise ValueError(f"scatter_warps must be 0 between ranks, got {config.scatter_warps}")
    if config.warps > most_warps:
        raise ValueError(f"warps must be at most {most_warps}, got {config.warps}")
    if config.blocks > (most := resident_blocks(most_warps, config.warps, device)):
        raise ValueError(
            f"blocks must all be resident at once: {device.model} holds {most} of {config.warps} warps, "
            f"got {config.blocks}"
        )


def capacity(pairs: int, experts: int, align: int) -> int:
    """The most rows that so many (token, choice) pairs can take, with the gaps."""
    gaps = cast(int, torch.sym_min(pairs, experts)) * (align - 1)
    return (pairs + gaps) // align * align
