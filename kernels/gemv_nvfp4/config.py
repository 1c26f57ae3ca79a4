"""What a gemv computes, how it is launched, and which pairs of the two are legal."""

import dataclasses
from dataclasses import dataclass

from ...runtime.device import WARP, Device
from ...runtime.family import check_field_types, power_of_two_at_least

BLOCK = 16  # Elements that share a scale.
# Swizzled scales come in tiles of 128 rows by 4 blocks.
TILE_ROWS, TILE_BLOCKS = 128, 4


@dataclass(frozen=True)
class Problem:
    m: int
    k: int
    batch: int
    # The layout of the matrix's scales.
    swizzled: bool
    # Whether rows can be read 16 bytes at a time (and their scales 2), rather than 8 (and 1).
    aligned: bool

    def __post_init__(self) -> None:
        check_field_types(self)
        if self.k % BLOCK or (self.aligned and self.k % (2 * BLOCK)):
            raise ValueError(f"k must be a multiple of {BLOCK}, and of {2 * BLOCK} if aligned, got {self.k}")
        # The kernel counts rows and chunks in 32 bits.
        if self.slots * self.batch >= 2**31:
            raise ValueError(
                f"M * L must be below 2**31, padding included, got M = {self.m} and L = {self.batch}"
            )
        if self.k >= 2**29:
            raise ValueError(f"K must be below 2**29, got {self.k}")

    @property
    def slots(self) -> int:
        """How far the kernel must count to reach every row of a batch; see `Gemv.row_of`."""
        if not self.swizzled:
            return self.m
        tiles, rest = divmod(self.m, TILE_ROWS)
        return tiles * TILE_ROWS + 4 * min(rest, 32)

    @property
    def chunks(self) -> int:
        """Loads per row."""
        return self.k // (2 * BLOCK if self.aligned else BLOCK)


@dataclass(frozen=True)
class KernelConfig:
    """A team of `threads_per_row` threads splits K and computes `rows` rows of the result."""

    threads_per_row: int = 32
    rows: int = 4
    # Loads per row that a thread issues before it uses the first.
    unroll: int = 1
    block_threads: int = 128
    # From sm_90 on: how much of the matrix to fetch into L2 while the kernel before is still running,
    prefetch_kib: int = 0
    # and whether the next kernel may start as soon as all blocks have, rather than when they have ended.
    release: bool = True

    def __post_init__(self) -> None:
        check_field_types(self)
        team, block = self.threads_per_row, self.block_threads
        if self.rows not in (1, 2, 4, 8):
            raise ValueError(f"rows must be 1, 2, 4 or 8, got {self.rows}")
        if not 1 <= self.unroll <= 8:
            raise ValueError(f"unroll must be from 1 to 8, got {self.unroll}")
        if self.prefetch_kib < 0:
            raise ValueError(f"prefetch_kib must not be negative, got {self.prefetch_kib}")
        if team < self.rows or (WARP % team and team % WARP):
            raise ValueError(
                f"threads_per_row must divide {WARP} or be a multiple of it, "
                f"and be at least rows = {self.rows}, got {team}"
            )
        if not WARP <= block <= 1024 or block % WARP or block % team:
            raise ValueError(
                f"block_threads must be a multiple of {WARP} and of threads_per_row = {team}, "
                f"up to 1024, got {block}"
            )


def bucket(problem: Problem) -> Problem:
    return dataclasses.replace(problem, batch=power_of_two_at_least(problem.batch))


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    """A config that can be constructed runs every problem on every device."""
