"""`quantize` and `dequantize`."""

import numbers
from typing import Any

import torch
from torch import Tensor

from ..kernels.gemv_nvfp4.config import BLOCK
from ..kernels.gemv_nvfp4.convert.launch import plan_conversion, plan_global_scale
from ..kernels.gemv_nvfp4.operands import check_k
from ..runtime import ops
from ..runtime.arguments import PTX_TYPES, check_dtype, check_dtype_choice, check_one_device, is_void
from ..runtime.runner import Prepared, Runner
from ..tensor import NVFP4Tensor, check_fields, check_global_scale, check_type


def quantize(x: Tensor, *, global_scale: float | Tensor | None = None) -> NVFP4Tensor:
    """`x` (..., K) in bf16, fp16 or fp32 as NVFP4, rounding to nearest even and saturating.

    `global_scale` is a positive number or an fp32 tensor; by default, each matrix's largest magnitude
    over 6 * 448. The result is data to store: it doesn't require grad, whatever `x` does.
    """
    scale = _scale_tensor(x, global_scale)
    packed = _quantize.shortcut((x, scale), None, None)
    if packed is None:
        _check_scaled(x, scale)
        packed = _quantize_op(x.detach(), scale)
    return NVFP4Tensor(packed[0], packed[1], scale)


def _scale_tensor(x: Tensor, global_scale: float | Tensor | None) -> Tensor:
    if isinstance(global_scale, Tensor):
        return global_scale.detach()
    found: Tensor | None = _global_scale.shortcut((x,), None, None) if global_scale is None else None
    if found is not None:
        return found
    _check_dense(x)
    if global_scale is None:
        return _global_scale_op(x.detach())
    if not isinstance(global_scale, (float, int, numbers.Real)):
        raise TypeError(f"global_scale must be a tensor or a number, got {type(global_scale).__name__}")
    if not 2.0**-149 <= global_scale <= torch.finfo(torch.float32).max:
        raise ValueError(f"global_scale must be positive and within fp32's range, got {global_scale}")
    return torch.full((), global_scale, dtype=torch.float32, device=x.device)


def dequantize(q: NVFP4Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values of `q`, (..., K), in bf16, fp16 or fp32."""
    check_type("q", q)
    result: Tensor | None = _dequantize.shortcut((q.data, q.scales, q.global_scale), None, dtype)
    if result is not None:
        return result
    _check_packed(q.data, q.scales, q.global_scale, dtype)
    return _dequantize_op(q.data, q.scales, q.global_scale, dtype)


def _check_dense(x: Tensor) -> None:
    check_dtype("x", x, PTX_TYPES)
    check_one_device(x=x)
    if x.dim() == 0:
        raise ValueError("x must have shape (..., K), got ()")
    check_k(x.shape[-1], "x of shape", x.shape)


def _check_scaled(x: Tensor, global_scale: Tensor) -> None:
    _check_dense(x)
    check_global_scale("global_scale", global_scale, x.shape[:-1])
    check_one_device(x=x, global_scale=global_scale)


def _check_packed(data: Tensor, scales: Tensor, global_scale: Tensor, dtype: torch.dtype) -> None:
    check_fields("q", data, scales, global_scale)
    check_dtype_choice("dtype", dtype, PTX_TYPES)


def _new_global_scale(x: Tensor, device: Any = None) -> Tensor:
    return x.new_empty((*x.shape[:-2], 1) if x.dim() > 2 else (), dtype=torch.float32, device=device)


def _new_data(x: Tensor, device: Any = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=torch.uint8, device=device)


def _new_scales(x: Tensor, device: Any = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // BLOCK), dtype=torch.float8_e4m3fn, device=device)


def _new_dense(data: Tensor, dtype: torch.dtype, device: Any = None) -> Tensor:
    return data.new_empty((*data.shape[:-1], 2 * data.shape[-1]), dtype=dtype, device=device)


def _prepare_global_scale(x: Tensor, *_: None) -> Prepared:
    _check_dense(x)
    fill = (lambda x, out: out.fill_(1)) if is_void(x) else plan_global_scale(x)
    return Prepared.like(_new_global_scale(x, "meta"), fill)


def _prepare_quantize(x: Tensor, global_scale: Tensor, *_: None) -> Prepared:
    _check_scaled(x, global_scale)
    data, scales = _new_data(x, "meta"), _new_scales(x, "meta")
    shape, dtype = tuple(scales.shape), scales.dtype
    convert = None if is_void(x) else plan_conversion("quantize", x, data, scales, global_scale)

    def fill(x: Tensor, global_scale: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        scales = x.new_empty(shape, dtype=dtype)
        if convert is not None:
            convert(x, data, scales, global_scale)
        return data, scales

    return Prepared.like(data, fill)._replace(several=True)


def _prepare_dequantize(
    data: Tensor, scales: Tensor, global_scale: Tensor, _: None, dtype: torch.dtype
) -> Prepared:
    _check_packed(data, scales, global_scale, dtype)
    dense = _new_dense(data, dtype, "meta")
    if is_void(data):
        return Prepared.like(dense, lambda *_: None)
    convert = plan_conversion("dequantize", dense, data, scales, global_scale)
    return Prepared.like(
        dense, lambda data, scales, global_scale, out: convert(out, data, scales, global_scale)
    )


_global_scale: Runner[None] = Runner(_prepare_global_scale)
_quantize: Runner[None] = Runner(_prepare_quantize)
_dequantize: Runner[torch.dtype] = Runner(_prepare_dequantize)


def _run_global_scale(x: Tensor) -> Tensor:
    return _global_scale((x,), None, None)


def _run_quantize(x: Tensor, global_scale: Tensor) -> Any:
    return _quantize((x, global_scale), None, None)


def _run_dequantize(data: Tensor, scales: Tensor, global_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return _dequantize((data, scales, global_scale), None, dtype)


_global_scale_op = ops.define(
    "default_global_scale(Tensor x) -> Tensor", _run_global_scale, _new_global_scale
)
_quantize_op = ops.define(
    "quantize(Tensor x, Tensor global_scale) -> (Tensor, Tensor)",
    _run_quantize,
    lambda x, _: (_new_data(x), _new_scales(x)),
)
_dequantize_op = ops.define(
    "dequantize(Tensor data, Tensor scales, Tensor global_scale, ScalarType dtype) -> Tensor",
    _run_dequantize,
    lambda data, scales, global_scale, dtype: _new_dense(data, dtype),
)
ops.refuse_backward(_dequantize_op, "dequantize")
