"""From the linear layer's tensors to its launches."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ....runtime.arguments import PTX_TYPES, Input, index_field, is_aligned, is_dense, viewed
from ....runtime.compiler import KernelSpec
from ....runtime.device import cuda_device
from ....runtime.family import KernelFamily, ceil_div, reciprocal, round_up
from ....runtime.launch import Launcher, addresses
from ....runtime.selection import select
from ..convert.launch import spec as conversion
from . import config as configs
from . import selector
from .config import STEP_K, KernelConfig, Problem
from .dense import Slabs
from .geometry import ARRANGE_THREADS, ArrangeGeometry, Geometry


def arranging_kernel(config: KernelConfig, grouped: bool) -> KernelSpec:
    return KernelSpec("gemv_nvfp4.linear.arrange", (config.tokens, grouped))


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    if config.dense:
        return [conversion("dequantize", problem.dtype)]
    compiled = dataclasses.replace(config, prefetch_k=0)  # That is a run-time value.
    product = KernelSpec("gemv_nvfp4.linear.mma", (compiled, problem.dtype, problem.aligned))
    return [product, arranging_kernel(config, False)] if config.wgmma else [product]


FAMILY = KernelFamily(
    name="linear",
    problem_type=Problem,
    config_type=KernelConfig,
    shipped_tables=Path(__file__).with_name("tuning"),
    bucket=configs.bucket,
    check=configs.check,
    heuristic=selector.heuristic,
    candidates=selector.candidates,
    kernels=kernels,
)


def matrix_shape(tensor: Tensor) -> tuple[int, int]:
    return math.prod(tensor.shape[:-1]), tensor.shape[-1]


def _inputs(x: Tensor, data: Tensor, scales: Tensor) -> list[Input]:
    return [
        Input(t, matrix_shape(t), alignment, short_dim=0)
        for t, alignment in ((x, 16), (data, 8), (scales, 1))
    ]


def problem_of(x: Tensor, data: Tensor, scales: Tensor) -> Problem:
    x, data, scales = (each.layout for each in _inputs(x, data, scales))
    tokens, k = x.shape
    aligned = k % 64 == 0 and is_aligned(data, 16) and is_aligned(scales, 4)
    return Problem(tokens, data.shape[0], k, PTX_TYPES[x.dtype], aligned)


def plan_arranging(
    x: Tensor, config: KernelConfig, tiles: int, device: torch.device, offsets: Tensor | None = None
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """It takes x and, if its rows are grouped by expert, their offsets."""
    steps = round_up(x.shape[1], config.stage_k) // STEP_K
    size, experts = tiles * config.tokens * steps * STEP_K, 0 if offsets is None else len(offsets) - 1
    blocks, x_row = size // (32 * ARRANGE_THREADS), 2 * x.stride(0)
    geometry = ArrangeGeometry(
        blocks, len(x), x.shape[1], x_row, steps, *reciprocal(steps), experts, index_field(offsets)
    )
    launch = Launcher(arranging_kernel(config, offsets is not None), device, geometry)

    def arrange(x: Tensor, offsets: Tensor | None) -> Tensor:
        arranged = x.new_empty(size)
        launch(x.data_ptr(), arranged.data_ptr(), 0 if offsets is None else offsets.data_ptr())
        return arranged

    return arrange


def plan(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    bias: Tensor | None,
    out: Tensor,
    config: KernelConfig | None,
) -> Callable[..., None] | None:
    """The `Prepared.fill` for every call whose arguments are laid out as these. No size may be 0."""
    problem, device = problem_of(x, data, scales), cuda_device(x.device.index)
    config = select(FAMILY, problem, device, config).config
    x_shape, out_shape = matrix_shape(x), matrix_shape(out)
    out_matrix = viewed(out, out_shape)
    # With a gap between columns, torch would add the bias after rounding.
    if out_matrix is None or (config.dense and not is_dense(out_matrix, 1)):
        return None

    if config.dense:
        slabs, rows = Slabs(data, scales, global_scale, x.dtype, dim=0), Input(x, x_shape, 16)
        return lambda x, data, scales, factor, bias, out: slabs.multiply(
            rows.readable(x).view(x_shape),
            data,
            scales,
            factor,
            bias if bias is None else bias.contiguous(),
            out.view(out_shape),
        )

    inputs = _inputs(x, data, scales)
    token_tiles = ceil_div(problem.tokens, config.tokens)
    x_row, padded_k = 2 * inputs[0].layout.stride(0), config.stage_k * ceil_div(problem.k, config.stage_k)
    geometry = Geometry(
        problem.tokens,
        problem.n,
        problem.k,
        ceil_div(problem.n, config.rows) * token_tiles,
        token_tiles,
        *reciprocal(token_tiles),
        slice_k=config.stage_k * ceil_div(problem.k, config.stage_k * config.split_k),
        prefetch_k=config.prefetch_k,
        prefetch_blocks=device.sm_count * config.resident_blocks(device.shared_bytes)
        if config.prefetch_k
        else 0,
        x_row=2 * padded_k * config.tokens if config.wgmma else x_row,
        data_row=inputs[1].layout.stride(0),
        scales_row=inputs[2].layout.stride(0),
        global_scale_row=0 if global_scale.numel() == 1 else global_scale.stride(0) * 4,
        bias_row=0 if bias is None else bias.stride(0) * 2,
        out_token=out_matrix.stride(0) * 2,
        out_row=out_matrix.stride(1) * 2,
    )
    launch = Launcher(kernels(problem, config)[0], x.device, geometry)

    copies = any(each.copied for each in inputs)
    if not config.wgmma and not copies:
        return launch

    arrange = config.wgmma and plan_arranging(inputs[0].layout, config, token_tiles, x.device)

    def in_steps(x: Tensor, data: Tensor, scales: Tensor, *others: Tensor) -> None:
        if copies:
            x, data, scales = map(Input.readable, inputs, (x, data, scales))
        if arrange:
            x = arrange(x, None)
        launch(*addresses(x, data, scales, *others))

    return in_steps
