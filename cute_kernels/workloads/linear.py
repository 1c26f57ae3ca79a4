"""The linear layer's cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels.gemv_nvfp4.config import BLOCK
from ..kernels.gemv_nvfp4.linear import reference
from ..kernels.gemv_nvfp4.linear.selector import EXACT_TOKENS
from ..kernels.gemv_nvfp4.operands import check_k
from ..ops.linear import linear
from ..tensor import NVFP4Tensor
from .base import DTYPES, Case, rounding_tolerance
from .gemv import random_data, random_scales

# (N, K) of the layers in the shipped table.
TUNED_LAYERS = [(7168, 16384), (28672, 4096), (4096, 14336), (4096, 4096), (2048, 2048)]
# Kept out of every tuning table and of the sweeps behind the heuristic, which they put to the test.
UNTUNED_LAYERS = [
    (5120, 27648),
    (37888, 3584),
    (3584, 18944),
    (5120, 2880),
    (1536, 8960),
    (896, 4864),
    (8192, 7392),
]


def random_weight(n: int, k: int, device: str, *experts: int) -> NVFP4Tensor:
    data, scales = (
        random_data(*experts, n, k // 2, device=device),
        random_scales(*experts, n, k // BLOCK, device=device),
    )
    return NVFP4Tensor(data, scales, torch.full((), 0.0123, dtype=torch.float32, device=device))


@dataclass(frozen=True)
class LinearCase(Case):
    tokens: int
    n: int
    k: int
    dtype: str = "bf16"

    op = linear
    choices: ClassVar[Mapping[str, Sequence[str]]] = {"dtype": ("bf16", "fp16")}

    def __post_init__(self) -> None:
        check_k(self.k, "the shape", (self.tokens, self.n, self.k))

    @classmethod
    def demo(cls) -> "LinearCase":
        return cls(8, 4096, 14336)

    def arguments(self, device: str) -> tuple[Any, ...]:
        x = torch.randn(self.tokens, self.k, dtype=DTYPES[self.dtype], device=device)
        return x, random_weight(self.n, self.k, device)

    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, w = arguments
        exact = reference.linear(x, w.data, w.scales, w.global_scale, None)
        magnitude = reference.linear(x.abs(), w.data & 0x77, w.scales, w.global_scale, None)
        tolerance = rounding_tolerance(exact, magnitude, x.dtype)
        if (
            self.tokens > EXACT_TOKENS
        ):  # Each weight may have been rounded to x's dtype; such errors add as a random walk.
            tolerance += 16 * torch.finfo(x.dtype).eps * magnitude / self.k**0.5
        return exact, tolerance

    @property
    def traffic(self) -> tuple[int, int]:
        return self.n * (self.k // 2 + self.k // BLOCK) + 2 * self.tokens * self.k, 2 * self.tokens * self.n
