"""One layer's stored tensors as an `NVFP4Tensor`."""

import torch
from torch import Tensor

from ..kernels.gemv_nvfp4.config import BLOCK
from ..kernels.gemv_nvfp4.operands import SCALE_DTYPES
from ..tensor import NVFP4Tensor
from .files import Stored
from .layers import Layer

_MXFP4_BLOCK = 32
_GLOBAL_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def read_nvfp4(stored: Stored, layer: Layer) -> NVFP4Tensor:
    """Views of the stored tensors, which for transposed experts aren't contiguous."""
    data, scales = _data_and_scales(stored, layer)
    return NVFP4Tensor(data, scales, _global_scale(stored, layer, data.shape[:-1]))


def _data_and_scales(stored: Stored, layer: Layer) -> tuple[Tensor, Tensor]:
    if "weight_scale" not in layer.keys:
        raise stored.error(layer.data_key, layer.name, "holds packed data, but has no weight_scale")
    key = layer.keys["weight_scale"]
    data, scales = stored.tensors[layer.data_key].view(torch.uint8), stored.tensors[key]
    found = f"data of shape {tuple(data.shape)} and weight_scale of {scales.dtype} {tuple(scales.shape)}"
    # ModelOpt's (E, K/2, N) and (E, K/16, N). In the usual order the last sizes can't be equal.
    if data.dim() == scales.dim() == 3 and data.shape[2] == scales.shape[2]:
        data, scales = data.mT, scales.mT

    block = None
    if data.dim() >= 2 and data.shape[:-1] == scales.shape[:-1] and scales.numel():
        block = 2 * data.shape[-1] / scales.shape[-1]
    if block == _MXFP4_BLOCK and scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        problem = f"is MXFP4, with a block of {_MXFP4_BLOCK}, not NVFP4"
    elif scales.dtype not in SCALE_DTYPES:
        problem = "isn't NVFP4, whose scales are torch.float8_e4m3fn"
    elif block is None or not block.is_integer():
        problem = f"must have data (..., N, K/2) and unswizzled scales (..., N, K/{BLOCK})"
    elif block != BLOCK:
        problem = f"has a block of {block:.0f}, where NVFP4's is {BLOCK}"
    else:
        return data, scales.view(torch.float8_e4m3fn)
    raise stored.error(key, layer.name, f"{problem}: got {found}")


def _global_scale(stored: Stored, layer: Layer, rows: torch.Size) -> Tensor:
    parts = sorted(layer.keys.keys() - {"weight", "weight_packed", "weight_scale"})
    if parts not in (["weight_scale_2"], ["weight_global_scale"]):
        problem = (
            f"must have one of weight_scale_2 and weight_global_scale, got {', '.join(parts) or 'neither'}"
        )
        raise stored.error(layer.data_key, layer.name, problem)
    part = parts[0]
    key = layer.keys[part]
    value = stored.tensors[key]
    if value.dtype not in _GLOBAL_SCALE_DTYPES:
        raise stored.error(key, layer.name, f"must have a {part} of torch.float32, got {value.dtype}")

    # Stored sizes count from the left, so (E,) is one per expert even where E equals N.
    shape = (*value.shape, *[1] * len(rows))[: len(rows)]
    fits = all(size in (1, full) for size, full in zip(shape, rows, strict=True))
    if not fits or torch.Size(shape).numel() != value.numel():
        problem = f"must have one {part}, or one per expert or row of {tuple(rows)}, got {tuple(value.shape)}"
        raise stored.error(key, layer.name, problem)
    value = value.float().reshape(shape if value.numel() > 1 else ())

    factor = value.reciprocal() if part == "weight_global_scale" else value.clone()
    if (wrong := ~factor.isfinite() | (value < 0)).any():
        raise stored.error(
            key, layer.name, f"must have a positive, finite {part}, got {value[wrong][0].item()}"
        )
    return factor
