"""The cases of dispatch and combine on one GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels.moe_combine import reference
from ..ops.moe_combine import moe_combine
from ..ops.moe_dispatch import moe_dispatch
from .base import DTYPES, Case, rounding_tolerance

# (hidden, topk, experts) of the models to tune for.
MODELS = {
    "r1": (7168, 8, 256),
    "pro": (7168, 6, 384),
    "flash": (4096, 6, 256),
    "Qwen3-30B-A3B": (2048, 8, 128),
}


def random_ids(tokens: int, topk: int, experts: int, device: str | torch.device) -> Tensor:
    return torch.rand(tokens, experts, device=device).topk(topk).indices.int()


@dataclass(frozen=True)
class DispatchCase(Case):
    tokens: int
    hidden: int
    topk: int
    experts: int
    dtype: str = "bf16"

    op = moe_dispatch  # type: ignore[assignment]
    choices: ClassVar[Mapping[str, Sequence[str]]] = {"dtype": tuple(DTYPES)}

    def __post_init__(self) -> None:
        if self.topk > self.experts:
            raise ValueError(f"topk must be at most the experts, got {self}")

    @classmethod
    def demo(cls) -> "DispatchCase":
        return cls(128, *MODELS["r1"])

    def arguments(self, device: str) -> tuple[Any, ...]:
        x = torch.randn(self.tokens, self.hidden, dtype=DTYPES[self.dtype], device=device)
        return x, random_ids(self.tokens, self.topk, self.experts, device), self.experts

    def run(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        return moe_dispatch(*arguments, config=config).rows

    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, ids, _ = arguments
        return x[ids.flatten().argsort(stable=True) // self.topk], x.new_zeros(())

    @property
    def traffic(self) -> tuple[int, int]:
        row, pairs = self.hidden * DTYPES[self.dtype].itemsize, self.tokens * self.topk
        return self.tokens * row + 4 * pairs, pairs * (row + 4) + 8 * self.experts


@dataclass(frozen=True)
class CombineCase(Case):
    tokens: int
    hidden: int
    topk: int
    dtype: str = "bf16"

    op = moe_combine
    choices: ClassVar[Mapping[str, Sequence[str]]] = {"dtype": tuple(DTYPES)}

    @classmethod
    def demo(cls) -> "CombineCase":
        return cls(128, *MODELS["r1"][:2])

    def arguments(self, device: str) -> tuple[Any, ...]:
        rows = torch.randn(self.tokens * self.topk, self.hidden, dtype=DTYPES[self.dtype], device=device)
        slots = torch.randperm(len(rows), dtype=torch.int32, device=device).view(self.tokens, self.topk)
        return rows, slots, torch.rand(slots.shape, dtype=torch.float32, device=device)

    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        rows, slots, weights = arguments
        exact, magnitude = (
            reference.combine(terms, slots, weights, None, None, torch.float64)
            for terms in (rows, rows.abs())
        )
        return exact, rounding_tolerance(exact, magnitude, rows.dtype)

    @property
    def traffic(self) -> tuple[int, int]:
        row = self.hidden * DTYPES[self.dtype].itemsize
        return self.tokens * self.topk * (row + 8), self.tokens * row
