"""What a linear layer computes, how it is launched, and which pairs of the two are legal."""

import dataclasses
from dataclasses import dataclass

from ....runtime.device import WARP, Device, blocks_by_shared_memory, capability
from ....runtime.family import ceil_div, check_field_types, power_of_two_at_least
from ..config import BLOCK

# A warp covers this much of K at a time: each of four lanes has 16 bytes of a row.
STEP_K = 128
# The largest cluster that every GPU with clusters can run.
MAX_SPLIT = 8


@dataclass(frozen=True)
class Problem:
    tokens: int
    n: int
    k: int
    dtype: str  # "bf16" or "f16"
    # Whether the weights' rows start on multiples of 16 bytes and their scales on 4, rather than 8 and 1.
    aligned: bool

    def __post_init__(self) -> None:
        check_field_types(self)
        if self.dtype not in ("bf16", "f16"):
            raise ValueError(f"dtype must be bf16 or f16, got {self.dtype!r}")
        if self.k % BLOCK or (self.aligned and self.k % (4 * BLOCK)):
            raise ValueError(f"k must be a multiple of {BLOCK}, and of {4 * BLOCK} if aligned, got {self.k}")
        if max(self.tokens, self.n, self.k) >= 2**29:
            raise ValueError(f"tokens, N and K must each be below 2**29, got {self.tokens, self.n, self.k}")


_CHOICES = {
    "tokens": (1, 2, 4, 8, 16, 32, 64, 128),
    "warp_rows": (16, 32, 64),
    "k_warps": (1, 2, 4, 8, 16),
    "copy_warps": (1, 2, 4, 8),
    "stage_k": (256, 512, 1024, 2048),
    "stages": tuple(range(2, 17)),
    "split_k": tuple(range(1, MAX_SPLIT + 1)),
}


@dataclass(frozen=True)
class KernelConfig:
    """A block multiplies `row_warps * warp_rows` rows of the weights by up to `tokens` tokens."""

    tokens: int = 8
    warp_rows: int = 32
    row_warps: int = 1
    # How many warps share each row, taking turns along K.
    k_warps: int = 4
    # How many further warps only fill shared memory, which holds `stages` pieces of `stage_k` columns.
    copy_warps: int = 1
    stage_k: int = 512
    stages: int = 3
    # From sm_90 on: how many blocks, as one cluster, share each row,
    split_k: int = 1
    # and how much of its K a block fetches into L2 while the kernel before is still running.
    prefetch_k: int = 0
    # On sm_90a: multiply with `wgmma`, after a first launch that arranges the activations for it.
    wgmma: bool = False
    # Instead of all the above: dequantize, and multiply with cuBLAS.
    dense: bool = False

    def __post_init__(self) -> None:
        check_field_types(self)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {getattr(self, name)}")
        rules = {
            "row_warps must be positive and prefetch_k not negative": self.row_warps > 0
            and self.prefetch_k >= 0,
            "a block must have at most 1024 threads": self.threads <= 1024,
            f"stage_k must be at least {STEP_K} * k_warps": self.stage_k >= STEP_K * self.k_warps,
            f"warp_rows must be at most {WARP} * k_warps": self.warp_rows <= WARP * self.k_warps,
            "wgmma needs 8 or more tokens and a multiple of 4 row_warps": (
                not self.wgmma or (self.tokens >= 8 and self.row_warps % 4 == 0)
            ),
            "tokens * warp_rows is too large for this many threads": self.blocks_by_registers() > 0,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"{rule}, got {self}")

    @property
    def rows(self) -> int:
        return self.row_warps * self.warp_rows

    @property
    def math_threads(self) -> int:
        return WARP * self.row_warps * self.k_warps

    @property
    def threads(self) -> int:
        return self.math_threads + WARP * self.copy_warps

    def blocks_by_registers(self, more: int = 0) -> int:
        """For a thread's sums, what it needs to decode beside them, and `more`."""
        registers = (
            more
            + max(self.tokens, 8) * self.warp_rows // WARP
            + (40 + self.warp_rows * 5 // 4 if self.wgmma else 32 + self.warp_rows)
        )
        # Each of four schedulers has 16384 registers, and hands them out 8 to a thread.
        warps = 4 * (16384 // (WARP * 8 * ceil_div(registers, 8)))
        return min(warps, 48) * WARP // self.threads if registers < 256 else 0

    def resident_blocks(self, shared_bytes: int) -> int:
        """How many fit on an SM whose blocks can have `shared_bytes`."""
        return min(blocks_by_shared_memory(self.shared_bytes, shared_bytes), self.blocks_by_registers())

    @property
    def scale_pitch(self) -> int:
        """Bytes per row of staged scales. The 8 spread rows over banks, and hold a misaligned row's end."""
        return self.stage_k // BLOCK + 8

    @property
    def x_bytes(self) -> int:
        return 2 * self.tokens * self.stage_k

    @property
    def stage_bytes(self) -> int:
        size = self.x_bytes + self.rows * (self.stage_k // 2 + self.scale_pitch)
        return 1024 * ceil_div(size, 1024) if self.wgmma else size  # Its swizzle follows the address.

    @property
    def sum_pitch(self) -> int:
        """Bytes per token of the partial sums, padded to spread tokens over banks."""
        return 4 * (self.rows + 4)

    @property
    def factors_offset(self) -> int:
        """Past the stages, and the partial sums that replace them: each row's global scale and bias."""
        return max(self.stages * self.stage_bytes, self.k_warps * self.tokens * self.sum_pitch)

    @property
    def barriers_offset(self) -> int:
        return self.factors_offset + 8 * self.rows

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + 16 * self.stages


def bucket(problem: Problem) -> Problem:
    return dataclasses.replace(problem, tokens=power_of_two_at_least(problem.tokens))


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    if config.dense:
        return
    if config.shared_bytes > device.shared_bytes:
        raise ValueError(
            f"config needs {config.shared_bytes} bytes of shared memory, and there are {device.shared_bytes}"
        )
    if config.split_k > 1 and capability(device.arch) < 90:
        raise ValueError(f"split_k must be 1 before sm_90, got {config.split_k} on {device.arch}")
    if config.wgmma and device.arch != "sm_90a":
        raise ValueError(f"wgmma needs sm_90a, got {device.arch}")
    if ceil_div(problem.n, config.rows) * ceil_div(problem.tokens, config.tokens) * config.split_k >= 2**31:
        raise ValueError(f"config needs 2**31 blocks or more for {problem}")
