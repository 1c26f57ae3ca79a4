"""What a causal convolution computes, how it is launched, and which pairs of the two are legal."""

import dataclasses
from dataclasses import dataclass

from ...runtime.arguments import ITEM_BYTES
from ...runtime.device import WARP, Device
from ...runtime.family import check_field_types, power_of_two_at_least

MAX_WIDTH, MAX_WARPS = 32, 8
VECTOR_BYTES = 16
# A warp that adds up partial gradients loads so many at once.
PARTS_AT_A_TIME = 16
# "last": a token's channels are contiguous. It also serves any strides, with one channel for each thread.
# "first": a channel's tokens are contiguous, in rows of whole, aligned vectors. "ragged": in other rows.
LAYOUTS = ("last", "first", "ragged")


@dataclass(frozen=True)
class Problem:
    # Of all rows together. For an update, the rows.
    tokens: int
    channels: int
    width: int
    dtype: str
    # Of x. For an update, of the states, where "ragged" stands for any strides.
    layout: str
    # The most channels that sizes and alignment let a thread have.
    vector: int
    silu: bool = False
    varlen: bool = False

    def __post_init__(self) -> None:
        check_field_types(self)
        if self.dtype not in ITEM_BYTES or self.layout not in LAYOUTS:
            raise ValueError(
                f"dtype must be one of {', '.join(ITEM_BYTES)} and layout one of {', '.join(LAYOUTS)}, "
                f"got {self.dtype!r} and {self.layout!r}"
            )
        if not 1 <= self.width <= MAX_WIDTH:
            raise ValueError(f"a GPU takes a width of 1 to {MAX_WIDTH}, got {self.width}")


@dataclass(frozen=True)
class KernelConfig:
    """A thread works on a tile of `channels` by `tokens`."""

    channels: int = 1
    # With contiguous tokens, a tile always has 16 bytes of them.
    tokens: int = 8
    warps: int = 4
    # With contiguous channels: how many of a block's warps lie side by side in a token.
    warps_across: int = 1
    # The first blocks ask for their data while the kernel before is still running.
    prefetch: bool = True
    # backward: the tiles that a thread sums over. With 0, as many as suit the problem.
    steps: int = 0
    # backward: a thread asks for its next tile before it works on this one.
    read_ahead: bool = False
    # So many warps must fit on an SM, which rations a thread's registers.
    sm_warps: int = MAX_WARPS

    def __post_init__(self) -> None:
        check_field_types(self)
        if self.channels not in (1, 2, 4, 8) or not 1 <= self.tokens <= 16 or self.steps < 0:
            raise ValueError(
                f"channels must be 1, 2, 4 or 8, tokens from 1 to 16, and steps not negative, got {self}"
            )
        if (
            self.warps_across not in (1, 2, 4, 8)
            or not 1 <= self.warps <= MAX_WARPS
            or self.warps % self.warps_across
        ):
            raise ValueError(
                f"warps must be 1 to {MAX_WARPS}, and warps_across a power of two dividing it, got {self}"
            )
        if not MAX_WARPS <= self.sm_warps <= 32:
            raise ValueError(f"sm_warps must be from {MAX_WARPS} to 32, got {self.sm_warps}")

    @property
    def threads(self) -> int:
        return self.warps * WARP


def bucket(problem: Problem) -> Problem:
    return dataclasses.replace(problem, tokens=power_of_two_at_least(problem.tokens))


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    if config.channels > problem.vector:
        raise ValueError(
            f"channels must be at most {problem.vector} for these sizes and strides, got {config.channels}"
        )


def vector_items(dtype: str) -> int:
    return VECTOR_BYTES // ITEM_BYTES[dtype]
