"""What the experts' products compute, and which of linear's configs can run them."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from ....runtime.device import Device, blocks_by_shared_memory, capability
from ....runtime.family import check_field_types, power_of_two_at_least, round_up
from ..linear import config as linear
from ..linear.config import STEP_K, KernelConfig

# Up to here a block can sort the tokens itself, with a bit for each.
ROUTED_TOKENS = 64
MAX_TOPK, MAX_EXPERTS = 32, 4096
# A thread's registers beyond those of linear's, for its place in the schedule.
_SCHEDULE_REGISTERS = 24


@dataclass(frozen=True)
class Problem:
    """For a whole layer, `n` is the intermediate size and `k` the hidden one."""

    tokens: int
    experts: int
    n: int
    k: int
    dtype: str
    # As linear's, and of both weights of a layer.
    aligned: bool
    # 0 for one product, whose `tokens` are rows that are already grouped.
    topk: int = 0

    def __post_init__(self) -> None:
        check_field_types(self)
        self.of_one_expert()
        if self.topk > MAX_TOPK or self.experts > MAX_EXPERTS:
            raise ValueError(
                f"a GPU takes a topk of up to {MAX_TOPK} and {MAX_EXPERTS} experts, "
                f"got {self.topk} and {self.experts}"
            )

    def of_one_expert(self) -> linear.Problem:
        return linear.Problem(1, self.n, self.k, self.dtype, self.aligned)

    @property
    def routed(self) -> bool:
        return self.topk > 0 and self.tokens <= ROUTED_TOKENS

    @property
    def rows(self) -> int:
        return self.tokens * max(self.topk, 1)


class Product(NamedTuple):
    """What a kernel is compiled for."""

    config: KernelConfig
    dtype: str
    aligned: bool
    # "rows" stores each row's result, "gated" activation(gate) * up, and "combined" each token's sum.
    end: str
    # Whether it finds each expert's tokens from the ids, rather than from offsets.
    routed: bool
    activation: str = ""
    topk_weights: str = ""

    @property
    def tile_rows(self) -> int:
        """Of the result."""
        return self.config.rows // (2 if self.end == "gated" else 1)

    @property
    def parts_offset(self) -> int:
        """In shared memory. The stages can't hold the partial sums, since the next tile is on its way."""
        return self.config.shared_bytes

    @property
    def totals_offset(self) -> int:
        return self.parts_offset + self.config.k_warps * self.config.tokens * self.config.sum_pitch

    def tables_offset(self, tokens: int) -> int:
        return self.totals_offset + (self.end == "combined") * tokens * self.config.sum_pitch

    def shared_bytes(self, problem: Problem) -> int:
        routing = 8 * (problem.experts + problem.rows) if self.routed else 0
        return self.tables_offset(problem.tokens) + 8 * (problem.experts + 1) + routing

    @property
    def blocks_by_registers(self) -> int:
        return max(self.config.blocks_by_registers(_SCHEDULE_REGISTERS), 1)

    def resident_blocks(self, problem: Problem, device: Device) -> int:
        return min(
            blocks_by_shared_memory(self.shared_bytes(problem), device.shared_bytes), self.blocks_by_registers
        )


def _fitted(config: KernelConfig, k: int) -> KernelConfig:
    """With shorter stages, if a short K would leave much of the last one empty."""
    while config.stage_k > 256 and round_up(k, config.stage_k) > 1.1 * k:
        changes = {"stage_k": config.stage_k // 2, "stages": min(2 * config.stages, 8)}
        if config.k_warps * STEP_K == config.stage_k:
            changes["k_warps"] = config.k_warps // 2
            if config.warp_rows > 16:
                changes |= {"warp_rows": config.warp_rows // 2, "row_warps": 2 * config.row_warps}
        config = dataclasses.replace(config, **changes)  # type: ignore[arg-type]
    return config


def products(
    problem: Problem, config: KernelConfig, activation: str = "silu", topk_weights: str = "f32"
) -> list[Product]:
    """A layer's two, or else the one."""
    compiled, routed = dataclasses.replace(config, prefetch_k=0), problem.routed
    alone, common = dataclasses.replace(compiled, split_k=1), (problem.dtype, problem.aligned)
    if problem.topk == 0:
        return [Product(alone, *common, "rows", False)]
    gated = Product(alone, *common, "gated", routed, activation)
    if routed:
        return [gated, Product(_fitted(compiled, problem.n), *common, "combined", True, "", topk_weights)]
    return [gated, Product(_fitted(alone, problem.n), *common, "rows", False)]


def bucket(problem: Problem) -> Problem:
    return dataclasses.replace(problem, tokens=power_of_two_at_least(problem.tokens))


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    if config.dense:
        raise ValueError("dense must be False for experts")
    if config.split_k > 1 and not (problem.routed and capability(device.arch) >= 90):
        raise ValueError(f"split_k must be 1 but for moe_mlp of up to {ROUTED_TOKENS} tokens, from sm_90 on")
    if config.wgmma and problem.routed:
        raise ValueError(f"wgmma needs more than {ROUTED_TOKENS} tokens, got {problem.tokens}")
    if problem.topk and config.rows > 2 * problem.n > 0:
        raise ValueError(f"a tile must have at most gate_up's {2 * problem.n} rows, got {config.rows}")
    linear.check(config, problem.of_one_expert(), device)
    needed = max(product.shared_bytes(problem) for product in products(problem, config))
    if needed > device.shared_bytes:
        raise ValueError(f"config needs {needed} bytes of shared memory, and there are {device.shared_bytes}")
