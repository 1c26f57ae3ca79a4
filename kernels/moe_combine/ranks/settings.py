"""What the ranks of an expert-parallel layer agree on."""

import math
from dataclasses import dataclass

import torch

from ....runtime.arguments import PTX_TYPES, check_dtype_choice, check_positive
from ..config import FP8_WIDTH, ROW_TYPES, SCALE_DTYPES, capacity


@dataclass(frozen=True)
class Settings:
    world: int
    num_experts: int
    topk: int
    hidden: int
    max_tokens: int
    dtype: torch.dtype
    dispatch_dtype: torch.dtype
    scale_dim: int
    scale_dtype: torch.dtype
    align: int
    fp8_combine: bool

    def __post_init__(self) -> None:
        check_positive(
            **{name: getattr(self, name) for name in ("num_experts", "topk", "hidden", "max_tokens", "align")}
        )
        if self.scale_dim != 0:
            check_positive(scale_dim=self.scale_dim)
        check_dtype_choice("dtype", self.dtype, PTX_TYPES)
        check_dtype_choice("dispatch_dtype", self.dispatch_dtype, ROW_TYPES)
        check_dtype_choice("scale_dtype", self.scale_dtype, SCALE_DTYPES)
        if self.num_experts % self.world:
            raise ValueError(
                f"num_experts must be a multiple of the {self.world} ranks, got {self.num_experts}"
            )
        if self.hidden % (multiple := FP8_WIDTH if self.fp8_combine else 1 + self.packed):
            raise ValueError(f"hidden must be a multiple of {multiple} for these dtypes, got {self.hidden}")

    @property
    def packed(self) -> bool:
        return ROW_TYPES[self.dispatch_dtype] == "u8"

    @property
    def columns(self) -> int:
        """Of the tokens that are dispatched."""
        return self.hidden // (1 + self.packed)

    @property
    def local_experts(self) -> int:
        return self.num_experts // self.world

    @property
    def capacity(self) -> int:
        """Every choice of every rank's tokens may go to one rank."""
        return capacity(self.world * self.max_tokens * self.topk, self.local_experts, self.align)

    @property
    def fp8_group(self) -> int:
        """How many elements share a scale, or 0 without `fp8_combine`."""
        return math.gcd(self.hidden, 128) * self.fp8_combine
