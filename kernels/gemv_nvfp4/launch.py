"""From gemv's tensors to a launch."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...runtime.arguments import Input, byte_span, is_aligned
from ...runtime.compiler import KernelSpec
from ...runtime.device import cuda_device
from ...runtime.family import KernelFamily, ceil_div, reciprocal
from ...runtime.launch import Launcher, addresses
from ...runtime.selection import select
from . import config as configs
from . import selector
from .config import TILE_BLOCKS, KernelConfig, Problem
from .geometry import OUT_BF16, OUT_F16, OUT_F32, Geometry
from .operands import Operands, batch_first, result_batch_first

OUT_TYPES = {torch.float16: OUT_F16, torch.bfloat16: OUT_BF16, torch.float32: OUT_F32}


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    compiled = dataclasses.replace(config, prefetch_kib=0, release=True)  # These are run-time values.
    return [KernelSpec("gemv_nvfp4.dp4a", (compiled, problem.swizzled, problem.aligned))]


FAMILY = KernelFamily(
    name="gemv",
    problem_type=Problem,
    config_type=KernelConfig,
    shipped_tables=Path(__file__).with_name("tuning"),
    bucket=configs.bucket,
    check=configs.check,
    heuristic=selector.heuristic,
    candidates=selector.candidates,
    kernels=kernels,
)


def _inputs(operands: Operands) -> list[Input]:
    a, b, sfa, sfb = operands
    alignment, dense_dims = (16, 4) if operands.sfa_swizzled else (1, 1)
    return [
        Input(a, a.shape, 8, short_dim=1),
        Input(b, b.shape, 8),
        Input(sfa, sfa.shape, alignment, dense_dims, short_dim=1),
        Input(sfb, sfb.shape, 1, short_dim=1),
    ]


def problem_of(operands: Operands) -> Problem:
    a, b, sfa, sfb = (each.layout for each in _inputs(operands))
    batch, m, half_k = a.shape
    aligned = half_k % 16 == 0 and all(map(is_aligned, (a, b, sfa, sfb), (16, 16, 2, 2)))
    return Problem(m, 2 * half_k, batch, operands.sfa_swizzled, aligned)


def _prefetches(layouts: Sequence[Tensor], config: KernelConfig, blocks: int) -> dict[str, int]:
    """Geometry's fields: for each operand, how many bytes to prefetch, and each of `blocks`' share."""
    a, _, sfa, _ = layouts
    fraction = min(1.0, 1024 * config.prefetch_kib / (a.numel() + sfa.numel()))
    fields = {"prefetch_blocks": blocks if config.prefetch_kib else 0}
    for name, layout in zip(Operands._fields, layouts, strict=True):
        span = byte_span(layout)
        mostly_gaps = span > 2 * layout.numel() + a.numel() // 8
        # The first rows already need a whole vector.
        wanted = max(fraction, 1 / a.shape[0]) if name in ("b", "sfb") else fraction
        size = 0 if mostly_gaps else math.ceil(span * wanted)
        fields |= {f"{name}_prefetch": size, f"{name}_share": 128 * ceil_div(size, 128 * blocks)}
    return fields


def plan(
    operands: Operands, alpha: Tensor | None, out: Tensor, config: KernelConfig | None
) -> Callable[..., None]:
    """The `Prepared.fill` for every call whose arguments are laid out as these. No size may be 0."""
    problem, device = problem_of(operands), cuda_device(operands.a.device.index)
    config = select(FAMILY, problem, device, config).config
    inputs = _inputs(operands)
    a, b, sfa, sfb = layouts = [each.layout for each in inputs]
    out = result_batch_first(out)
    teams_per_batch = ceil_div(problem.slots, config.rows)
    blocks = ceil_div(teams_per_batch * problem.batch, config.block_threads // config.threads_per_row)
    multiplier, shift = reciprocal(teams_per_batch)
    geometry = Geometry(
        m=problem.m,
        chunks=problem.chunks,
        blocks=blocks,
        teams=teams_per_batch * problem.batch,
        teams_per_batch=teams_per_batch,
        batch_multiplier=multiplier,
        batch_shift=shift,
        **_prefetches(layouts, config, min(blocks, device.sm_count)),
        release=config.release,
        a_batch=a.stride(0),
        a_row=a.stride(1),
        b_batch=b.stride(0),
        sfa_batch=sfa.stride(0),
        sfa_row=sfa.stride(1),
        sfb_batch=sfb.stride(0),
        sfb_group=sfb.stride(1) if operands.sfb_swizzled else TILE_BLOCKS,
        alpha_batch=0 if alpha is None or alpha.numel() == 1 else 4 * alpha.squeeze().stride(0),
        out_batch=out.stride(0) * out.itemsize,
        out_row=out.stride(1) * out.itemsize,
        out_type=OUT_TYPES[out.dtype],
    )
    launch = Launcher(kernels(problem, config)[0], operands.a.device, geometry)

    def from_copies(*args: Any) -> None:
        held = list(map(Input.readable, inputs, batch_first(*args[:4])))
        launch(*addresses(*held, *args[4:6]), args[6])

    return from_copies if any(each.copied for each in inputs) else launch
