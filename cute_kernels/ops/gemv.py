"""`gemv`: an NVFP4 matrix times an NVFP4 vector."""

import numbers
from typing import Any

import torch
from torch import Tensor

from ..kernels.gemv_nvfp4 import launch, reference
from ..kernels.gemv_nvfp4.config import KernelConfig
from ..kernels.gemv_nvfp4.operands import (
    BATCH_FIRST,
    SINGLE,
    batch_first,
    check_operands,
    result_batch_first,
    result_layout,
)
from ..runtime import ops
from ..runtime.arguments import check_dtype, check_dtype_choice, check_one_device, check_out, is_void
from ..runtime.runner import Prepared, Runner
from ..runtime.selection import check_config_type
from . import explain

_Options = tuple[torch.dtype | None, KernelConfig | None]


def gemv(
    a: Tensor,
    b: Tensor,
    sfa: Tensor,
    sfb: Tensor,
    *,
    alpha: float | Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: KernelConfig | None = None,
) -> Tensor:
    """`alpha * (a * sfa) @ (b * sfb)`, for e2m1 values packed two to a byte with an e4m3 scale per 16.

    form           a            b            sfa           sfb           result
    single         (M, K/2)     (K/2,)       (M, K/16)     (K/16,)       (M,)
    batch first    (L, M, K/2)  (L, K/2)     (L, M, K/16)  (L, K/16)     (L, M)
    CUTLASS order  (M, K/2, L)  (n, K/2, L)  (M, K/16, L)  (n, K/16, L)  (M, 1, L)

    In CUTLASS order `n` is 1, or 128 with padding, and either scale tensor may be cuBLAS-swizzled.
    `alpha` is a number, or an fp32 tensor of one value or one per batch. The result is fp16, bf16 or
    fp32: `out_dtype`, else the dtype of `out`, else fp16.
    """
    alphas, factor = (None, 1.0) if alpha is None else _split_alpha(alpha)
    result: Tensor | None = _run.shortcut((a, b, sfa, sfb, alphas), out, (out_dtype, config), (factor,))
    if result is not None:
        return result
    dtype = _check(a, b, sfa, sfb, alphas, out, (out_dtype, config))
    return _ops((a, b, sfa, sfb, alphas), out, factor, dtype, config=config)


def _split_alpha(alpha: object) -> tuple[Tensor | None, float]:
    if isinstance(alpha, Tensor):
        return alpha, 1.0
    if isinstance(alpha, (float, int, numbers.Real)):
        return None, float(alpha)
    raise TypeError(f"alpha must be a number or a tensor of torch.float32, got {type(alpha).__name__}")


def _check(
    a: Tensor,
    b: Tensor,
    sfa: Tensor,
    sfb: Tensor,
    alphas: Tensor | None,
    out: Tensor | None,
    options: _Options,
) -> torch.dtype:
    """Returns the result's dtype."""
    out_dtype, config = options
    check_operands(a, b, sfa, sfb)
    check_config_type(launch.FAMILY, config)
    shape = result_layout(a, b)[0]
    if alphas is not None:
        check_dtype("alpha", alphas, [torch.float32])
        batch = 1 if b.dim() == SINGLE else shape[0 if b.dim() == BATCH_FIRST else -1]
        if alphas.numel() != 1 and not (alphas.numel() == batch and batch in alphas.shape):
            raise ValueError(f"alpha must hold 1 value or L = {batch}, got shape {tuple(alphas.shape)}")
    if out_dtype is not None:
        check_dtype_choice("out_dtype", out_dtype, launch.OUT_TYPES)
    if out is not None:
        check_out(out, shape, launch.OUT_TYPES if out_dtype is None else [out_dtype])
    check_one_device(a=a, b=b, sfa=sfa, sfb=sfb, alpha=alphas, out=out)
    return out.dtype if out is not None else out_dtype or torch.float16


def _fill_by_reference(
    a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, alphas: Tensor | None, out: Tensor, factor: float
) -> None:
    result = reference.gemv(batch_first(a, b, sfa, sfb)) * factor
    result_batch_first(out).copy_(result if alphas is None else result * alphas.reshape(-1, 1))


def _fill_empty_sum(*args: Any) -> None:
    args[-2].zero_()


def _prepare(
    a: Tensor,
    b: Tensor,
    sfa: Tensor,
    sfb: Tensor,
    alphas: Tensor | None,
    out: Tensor | None,
    options: _Options,
) -> Prepared:
    dtype = _check(a, b, sfa, sfb, alphas, out, options)
    shape, strides = result_layout(a, b)
    if is_void(a):
        return Prepared(shape, strides, dtype, _fill_empty_sum)
    if not a.is_cuda:
        return Prepared(shape, strides, dtype, _fill_by_reference)
    if out is None:
        out = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return Prepared(shape, strides, dtype, launch.plan(batch_first(a, b, sfa, sfb), alphas, out, options[1]))


_run: Runner[_Options] = Runner(_prepare)


def _describe(c: explain.Call) -> explain.Request:
    operands = c.a, c.b, c.sfa, c.sfb
    _check(*operands, None if c.alpha is None else _split_alpha(c.alpha)[0], c.out, (c.out_dtype, None))
    return explain.Request(launch.FAMILY, launch.problem_of(batch_first(*operands)), c.a.device)


def _fake(a: Tensor, b: Tensor, *args: Any) -> Tensor:
    return a.new_empty_strided(*result_layout(a, b), dtype=args[-2])


_ops = ops.OpPair(
    "gemv",
    "Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor? alphas",
    ["float alpha", "ScalarType out_dtype"],
    KernelConfig,
    lambda inputs, out, factor, *options: _run(inputs, out, options, factor),
    _fake,
)
ops.refuse_backward(_ops.functional, "gemv")
explain.register(gemv, _describe)
