"""The cases of `quantize` and `dequantize`, which have no config."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.gemv_nvfp4.convert import reference
from ..ops.convert import dequantize, quantize
from ..tensor import NVFP4Tensor
from .base import Case
from .linear import random_weight


def _dequantized(q: NVFP4Tensor) -> Tensor:
    values = q.data.new_empty(q.shape, dtype=torch.bfloat16)
    scales = q.scales.view(torch.uint8)
    reference.dequantize(values[None], q.data[None], scales[None], q.global_scale.expand(1, len(values)))
    return values


@dataclass(frozen=True)
class DequantizeCase(Case):
    rows: int
    k: int

    op = dequantize

    @classmethod
    def demo(cls) -> "DequantizeCase":
        return cls(4096, 4096)

    def arguments(self, device: str) -> tuple[Any, ...]:
        return (random_weight(self.rows, self.k, device),)

    def run(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        return dequantize(*arguments)

    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        values = _dequantized(*arguments)
        return values, values.new_zeros(())

    @property
    def traffic(self) -> tuple[int, int]:
        return self.rows * self.k * 9 // 16, 2 * self.rows * self.k


@dataclass(frozen=True)
class QuantizeCase(DequantizeCase):
    """`scale` is the global one."""

    scale: str = "found"

    op = quantize  # type: ignore[assignment]

    def arguments(self, device: str) -> tuple[Any, ...]:
        x = torch.randn(self.rows, self.k, dtype=torch.bfloat16, device=device)
        return x, None if self.scale == "found" else x.new_full((), 0.002, dtype=torch.float32)

    def run(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        return quantize(arguments[0], global_scale=arguments[1]).data

    def outcome(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        return _dequantized(quantize(arguments[0], global_scale=arguments[1]))

    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, scale = arguments
        if scale is None:
            reference.default_global_scale(x[None], scale := x.new_empty((), dtype=torch.float32))
        data, scales = (x.new_empty((self.rows, self.k // n), dtype=torch.uint8) for n in (2, 16))
        reference.quantize(x[None], data[None], scales[None], scale.expand(1, self.rows))
        return super().expected(NVFP4Tensor(data, scales, scale))

    @property
    def traffic(self) -> tuple[int, int]:
        return super().traffic[::-1]

    @property
    def passes(self) -> list[tuple[int, int]]:
        """No value can be written until all have been read once, for the global scale."""
        return [(self.traffic[0], 0)] * (self.scale == "found") + [self.traffic]
