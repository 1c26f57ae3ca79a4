"""gemv's cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels.gemv_nvfp4 import reference
from ..kernels.gemv_nvfp4.config import BLOCK
from ..kernels.gemv_nvfp4.operands import Operands, batch_first, check_k, swizzled_shape
from ..ops.gemv import gemv
from .base import Case, rounding_tolerance

# (M, K, L) of GPU MODE's nvfp4_gemv problem: what it times, and what it tests.
CONTEST_SHAPES = [(7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4)]
CONTEST_TEST_SHAPES = [
    (128, 256, 1), (128, 1536, 1), (128, 3072, 1), (256, 7168, 1), (2432, 4608, 2),
    (384, 7168, 2), (512, 512, 2), (512, 4096, 2), (512, 1536, 2),
]  # fmt: skip


def random_data(*shape: int, device: str) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, device=device)


def random_scales(*shape: int, device: str) -> Tensor:
    """From 0 to just under 2, subnormals included, so that sums stay within fp16's range."""
    return torch.randint(0x40, shape, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)


@dataclass(frozen=True)
class GemvCase(Case):
    """In CUTLASS order, which takes both scale layouts."""

    m: int
    k: int
    batch: int
    scales: str = "plain"

    op = gemv
    choices: ClassVar[Mapping[str, Sequence[str]]] = {"scales": ("plain", "swizzled")}

    def __post_init__(self) -> None:
        check_k(self.k, "the shape", (self.m, self.k, self.batch))

    @classmethod
    def demo(cls) -> "GemvCase":
        return cls(*CONTEST_SHAPES[2])

    def arguments(self, device: str) -> tuple[Any, ...]:
        def scales(rows: int) -> Tensor:
            if self.scales == "plain":
                return random_scales(self.batch, rows, self.k // BLOCK, device=device).permute(1, 2, 0)
            shape = swizzled_shape(rows, self.k, self.batch)
            stored = random_scales(*(shape[i] for i in (5, 2, 4, 0, 1, 3)), device=device)
            return stored.permute(3, 4, 1, 5, 2, 0)

        a, b = (random_data(self.batch, n, self.k // 2, device=device).permute(1, 2, 0) for n in (self.m, 1))
        return a, b, scales(self.m), scales(1)

    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        a, b, sfa, sfb = operands = batch_first(*arguments)
        exact = reference.gemv(operands).T[:, None]
        magnitude = reference.gemv(Operands(a & 0x77, b & 0x77, sfa, sfb)).T[:, None]
        return exact, rounding_tolerance(exact, magnitude, torch.float16)

    @property
    def traffic(self) -> tuple[int, int]:
        return self.batch * (self.m + 1) * (self.k // 2 + self.k // BLOCK), 2 * self.batch * self.m


# Kept out of every tuning table and of the sweeps behind the heuristic, which they put to the test.
UNTUNED_CASES = [
    GemvCase(*shape, scales)
    for scales, shapes in {
        "plain": [
            (960, 2560, 1), (1152, 6912, 1), (5760, 2880, 4), (17408, 5120, 1), (5376, 21504, 1),
            (3072, 8192, 1), (128256, 2048, 1), (1536, 2048, 8), (40000, 256, 2), (192, 40960, 1),
            (48, 1280, 200), (1, 6144, 640), (2999, 4304, 2), (555, 336, 3), (128, 256, 1),
        ],
        "swizzled": [(3840, 15360, 1), (8960, 1536, 3), (1100, 13824, 2), (640, 896, 12), (6656, 19968, 2)],
    }.items()
    for shape in shapes
]  # fmt: skip
