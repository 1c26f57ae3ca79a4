"""What the experts' products compute, and how they lay out shared memory."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from ....runtime.device import WARP, Device, blocks_by_shared_memory
from ....runtime.family import check_field_types, power_of_two_at_least
from ..linear import config as linear
from ..linear.config import KernelConfig

# Up to here a block can sort the tokens itself, with a bit for each.
ROUTED_TOKENS = 64
MAX_TOPK, MAX_EXPERTS = 32, 4096
# A block's count of them may pass this by a whole grid, and must not wrap.
MAX_TILES = 2**31 - 2**20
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

    @classmethod
    def of(cls, problem: Problem, config: KernelConfig, end: str) -> "Product":
        product = cls(config, problem.dtype, problem.aligned, end, problem.routed)
        return product.with_options("silu", "f32")

    def with_options(self, activation: str, topk_weights: str) -> "Product":
        """Of those, what its end uses."""
        return self._replace(
            activation=activation * (self.end == "gated"),
            topk_weights=topk_weights * (self.end == "combined"),
        )

    @property
    def tile_rows(self) -> int:
        """Of the result."""
        return self.config.rows // (2 if self.end == "gated" else 1)

    def shape(self, problem: Problem) -> tuple[int, int]:
        """Of an expert's weight."""
        if self.end == "gated":
            return 2 * problem.n, problem.k
        return (problem.k, problem.n) if problem.topk else (problem.n, problem.k)

    def most_tasks(self, problem: Problem) -> int:
        tokens, rows = self.config.tokens, max(problem.rows, 1)
        return min(rows, (rows + problem.experts * (tokens - 1)) // tokens)

    @property
    def parts_offset(self) -> int:
        """In shared memory. The stages can't hold the partial sums, since the next tile is on its way."""
        return self.config.shared_bytes

    @property
    def totals_offset(self) -> int:
        config = self.config
        return self.parts_offset + 4 * (config.k_warps - 1) * max(config.tokens, 8) * config.rows

    def tables_offset(self, tokens: int) -> int:
        return self.totals_offset + (self.end == "combined") * tokens * self.config.sum_pitch

    @property
    def entry_bytes(self) -> int:
        """Of a row that the ids make: its token and, to combine, its weight."""
        return 8 if self.end == "combined" else 4

    def shared_bytes(self, problem: Problem) -> int:
        """See `schedule.Tables`."""
        routing = 4 * problem.experts + (self.entry_bytes + 4) * problem.rows if self.routed else 0
        return self.tables_offset(problem.tokens) + 4 * WARP + 8 * (problem.experts + 1) + routing

    @property
    def blocks_by_registers(self) -> int:
        return max(self.config.blocks_by_registers(_SCHEDULE_REGISTERS), 1)

    def resident_blocks(self, problem: Problem, device: Device) -> int:
        return min(
            blocks_by_shared_memory(self.shared_bytes(problem), device.shared_bytes), self.blocks_by_registers
        )


def bucket(problem: Problem) -> Problem:
    return dataclasses.replace(problem, tokens=power_of_two_at_least(problem.tokens))
