"""`NVFP4Tensor`: packed values with their block scales and global scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from .kernels.gemv_nvfp4.config import BLOCK
from .kernels.gemv_nvfp4.operands import DATA_DTYPES, SCALE_DTYPES, check_k
from .runtime.arguments import check_dtype, check_one_device, check_shape


@dataclass(frozen=True, eq=False)
class NVFP4Tensor:
    """A value is `e2m1(nibble) * e4m3(scale of its block of 16 along K) * global_scale`."""

    # (..., N, K/2) uint8 or float4_e2m1fn_x2. Element 2i is the low nibble of byte i.
    data: Tensor
    # (..., N, K/16) float8_e4m3fn or uint8, not swizzled.
    scales: Tensor
    # fp32. One element, or of the rank of (..., N) and broadcast to it.
    global_scale: Tensor

    @property
    def shape(self) -> torch.Size:
        """(..., N, K)."""
        return torch.Size([*self.data.shape[:-1], 2 * self.data.shape[-1]])

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def fields(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.data, self.scales, self.global_scale

    def to(self, device: torch.device | str | int) -> "NVFP4Tensor":
        if isinstance(device, torch.dtype):
            raise TypeError(f"device must be a device, got {device}; `dequantize` converts to other dtypes")
        return NVFP4Tensor(self.data.to(device), self.scales.to(device), self.global_scale.to(device))

    def __reduce__(self) -> tuple[Any, ...]:
        # As bytes, because pickle can't restore tensors of float8 or float4.
        packed = self.data.view(torch.uint8), self.scales.view(torch.uint8)
        return _from_bytes, (*packed, self.global_scale, self.data.dtype, self.scales.dtype)

    @staticmethod
    def cat(shards: Sequence["NVFP4Tensor"]) -> "NVFP4Tensor":
        """Joins along N, as for a fused QKV projection. Each shard's rows keep their global scale."""
        _check_parts("shards", shards, free_dim=-2)
        return NVFP4Tensor(
            torch.cat([shard.data.view(torch.uint8) for shard in shards], -2),
            torch.cat([shard.scales.view(torch.uint8) for shard in shards], -2).view(torch.float8_e4m3fn),
            torch.cat([_full_rank(shard).expand(shard.shape[:-1]) for shard in shards], -1),
        )

    @staticmethod
    def stack(experts: Sequence["NVFP4Tensor"]) -> "NVFP4Tensor":
        """Joins along a new first dimension. Each expert keeps its global scale."""
        _check_parts("experts", experts)
        return NVFP4Tensor(
            torch.stack([expert.data.view(torch.uint8) for expert in experts]),
            torch.stack([expert.scales.view(torch.uint8) for expert in experts]).view(torch.float8_e4m3fn),
            torch.stack(torch.broadcast_tensors(*map(_full_rank, experts))),
        )


def _from_bytes(
    data: Tensor, scales: Tensor, global_scale: Tensor, data_dtype: torch.dtype, scale_dtype: torch.dtype
) -> NVFP4Tensor:
    return NVFP4Tensor(data.view(data_dtype), scales.view(scale_dtype), global_scale)


_pytree.register_dataclass(NVFP4Tensor, serialized_type_name=f"{__name__}.NVFP4Tensor")


def check_type(name: str, value: object) -> None:
    if not isinstance(value, NVFP4Tensor):
        raise TypeError(
            f"{name} must be an NVFP4Tensor, such as `quantize` returns, got {type(value).__name__}"
        )


def check_fields(name: str, data: Tensor, scales: Tensor, global_scale: Tensor) -> None:
    check_dtype(f"{name}.data", data, DATA_DTYPES)
    check_dtype(f"{name}.scales", scales, SCALE_DTYPES)
    if data.dim() == 0:
        raise ValueError(f"{name}.data must have shape (..., K/2), got ()")
    k = 2 * data.shape[-1]
    check_k(k, f"{name}.data of shape", data.shape)
    check_shape(f"{name}.scales", scales, (*data.shape[:-1], k // BLOCK))
    check_global_scale(f"{name}.global_scale", global_scale, data.shape[:-1])
    check_one_device(**{f"{name}.data": data, f"{name}.scales": scales, f"{name}.global_scale": global_scale})


def check_global_scale(name: str, global_scale: Tensor, rows: Sequence[int]) -> None:
    check_dtype(name, global_scale, [torch.float32])
    # With a lower rank, (E,) would be taken for one scale per row whenever E equals N.
    fits = global_scale.dim() == len(rows) and all(
        size == 1 or size == full for size, full in zip(global_scale.shape, rows, strict=True)
    )
    if global_scale.numel() != 1 and not fits:
        raise ValueError(
            f"{name} must have one element, or the rank of {tuple(rows)} and broadcast to it, "
            f"got shape {tuple(global_scale.shape)}"
        )


def _full_rank(part: NVFP4Tensor) -> Tensor:
    scale = part.global_scale
    return scale.reshape([1] * (part.data.dim() - 1)) if scale.numel() == 1 else scale


def _check_parts(name: str, parts: Sequence[NVFP4Tensor], free_dim: int | None = None) -> None:
    if not parts:
        raise ValueError(f"{name} must hold at least one NVFP4Tensor, got none")
    for i, part in enumerate(parts):
        check_type(f"{name}[{i}]", part)
        check_fields(f"{name}[{i}]", part.data, part.scales, part.global_scale)
        check_one_device(**{f"{name}[0]": parts[0].data, f"{name}[{i}]": part.data})
        wanted = list(parts[0].shape)
        if free_dim is not None:
            if part.data.dim() < 2:
                raise ValueError(f"{name}[{i}] must have shape (..., N, K), got {tuple(part.shape)}")
            wanted[free_dim] = part.shape[free_dim]
        if list(part.shape) != wanted:
            raise ValueError(
                f"{name}[{i}] must have shape {tuple(wanted)} like the first, got {tuple(part.shape)}"
            )
