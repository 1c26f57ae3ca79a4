"""The cases of a layer of NVFP4 experts, and of one of its products."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels.gemv_nvfp4.experts import reference
from ..kernels.gemv_nvfp4.operands import check_k
from ..ops.grouped_linear import grouped_linear
from ..ops.moe_mlp import moe_mlp
from ..runtime.timing import copies_to_evict_l2
from ..tensor import NVFP4Tensor
from .base import DTYPES, Case
from .linear import random_weight

# (hidden, intermediate, topk, local experts, all experts) of the layers to tune for.
LAYERS = {"Qwen3-30B-A3B": (2048, 768, 8, 128, 128), "r1": (7168, 2048, 8, 32, 256)}


def _weight(experts: int, n: int, k: int, device: str) -> NVFP4Tensor:
    """Scaled so that a product keeps about the size of its input."""
    data, scales, _ = random_weight(n, k, device, experts).fields
    return NVFP4Tensor(data, scales, torch.full((experts, 1), 0.1 / k**0.5, device=device))


def _tolerance(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Roundings along the way move each result by a share of its row's typical size."""
    return 4 * torch.finfo(dtype).eps * (exact.abs() + exact.square().mean(1, keepdim=True).sqrt())


@dataclass(frozen=True)
class MlpCase(Case):
    """Ids are drawn from `all_experts`, and those of other ranks are dropped."""

    tokens: int
    hidden: int
    intermediate: int
    topk: int
    experts: int
    all_experts: int
    dtype: str = "bf16"

    op = moe_mlp
    choices: ClassVar[Mapping[str, Sequence[str]]] = {"dtype": ("bf16", "fp16")}

    def __post_init__(self) -> None:
        for k in (self.hidden, self.intermediate):
            check_k(k, "the shape", (self.hidden, self.intermediate))
        if max(self.topk, self.experts) > self.all_experts:
            raise ValueError(f"topk and experts must be at most all_experts, got {self}")

    @classmethod
    def demo(cls) -> "MlpCase":
        return cls(4, 2048, 768, 4, 16, 16)

    @functools.cache  # noqa: B019, cases are few and small.
    def ids(self) -> Tensor:
        """The same for every set of arguments, so that all move the same bytes. Expert 0 is among them."""
        scores = torch.rand(self.tokens, self.all_experts, generator=torch.Generator().manual_seed(0))
        ids = scores.topk(self.topk).indices
        return ((ids - ids[0, 0]) % self.all_experts).int()

    def arguments(self, device: str) -> tuple[Any, ...]:
        h, i = self.hidden, self.intermediate
        x = torch.randn(self.tokens, h, dtype=DTYPES[self.dtype], device=device)
        weights = _weight(self.experts, 2 * i, h, device), _weight(self.experts, h, i, device)
        return x, *weights, self.ids().to(device), torch.rand(self.tokens, self.topk, device=device)

    def argument_cycle(self) -> list[tuple[Any, ...]]:
        """Sets share their weights where they can use different experts."""
        cycle: list[tuple[Any, ...]] = []
        ids, used = self.ids(), self._chosen()
        for copy in range(copies_to_evict_l2(sum(self.traffic))):
            turn = copy % (self.experts // len(used))
            x, gate_up, down, _, weights = cycle[-1] if turn else self.arguments("cuda")
            moved = (torch.searchsorted(used, ids) * (self.experts // len(used)) + turn).where(
                ids < self.experts, ids
            )
            cycle.append((x.clone(), gate_up, down, moved.int().cuda(), weights))
        return cycle

    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, gate_up, down, ids, weights = arguments
        exact = reference.moe_mlp(x, gate_up.fields, down.fields, ids, weights, "silu")
        return exact, _tolerance(exact, x.dtype)

    def _chosen(self) -> Tensor:
        chosen: Tensor = self.ids()[self.ids() < self.experts].unique()
        return chosen

    @property
    def traffic(self) -> tuple[int, int]:
        tokens = 2 * self.tokens * self.hidden
        return len(self._chosen()) * 3 * self.hidden * self.intermediate * 9 // 16 + tokens, tokens


@dataclass(frozen=True)
class GroupedCase(Case):
    """The rows are shared evenly among the experts."""

    rows: int
    experts: int
    n: int
    k: int
    dtype: str = "bf16"

    op = grouped_linear
    choices: ClassVar[Mapping[str, Sequence[str]]] = {"dtype": ("bf16", "fp16")}

    def __post_init__(self) -> None:
        check_k(self.k, "the shape", (self.n, self.k))

    @classmethod
    def demo(cls) -> "GroupedCase":
        return cls(128, 32, 4096, 7168)

    def arguments(self, device: str) -> tuple[Any, ...]:
        rows = torch.randn(self.rows, self.k, dtype=DTYPES[self.dtype], device=device)
        offsets = torch.arange(self.experts + 1, device=device) * self.rows // self.experts
        return rows, _weight(self.experts, self.n, self.k, device), offsets.int()

    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        rows, weight, offsets = arguments
        exact = rows.new_empty((self.rows, self.n), dtype=torch.float64)
        reference.grouped_linear(rows, weight.fields, offsets, None, exact)
        return exact, _tolerance(exact, rows.dtype) / 4

    @property
    def traffic(self) -> tuple[int, int]:
        weights = min(self.rows, self.experts) * self.n * self.k * 9 // 16
        return weights + 2 * self.rows * self.k, 2 * self.rows * self.n
