"""From the experts' tensors to their launches. A weight is its data, scales and global scale."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ....runtime.arguments import PTX_TYPES, Input, index_field, is_aligned
from ....runtime.compiler import KernelSpec
from ....runtime.device import cuda_device
from ....runtime.family import KernelFamily, ceil_div, divisor, round_up
from ....runtime.launch import Launcher, addresses
from ....runtime.selection import select
from ..linear.config import KernelConfig
from ..linear.launch import arranging_kernel, plan_arranging
from . import selector
from .config import Problem, Product, bucket, check, products
from .geometry import Geometry
from .reference import row_scales


def _spec(product: Product) -> KernelSpec:
    return KernelSpec("gemv_nvfp4.experts.grouped", (product,))


def kernels(problem: Problem, config: KernelConfig, *options: str) -> list[KernelSpec]:
    """`options` are those of `products`."""
    return [
        *map(_spec, products(problem, config, *options)),
        *[arranging_kernel(config, True)] * config.wgmma,
    ]


FAMILY = KernelFamily(
    name="experts",
    problem_type=Problem,
    config_type=KernelConfig,
    shipped_tables=Path(__file__).with_name("tuning"),
    bucket=bucket,
    check=check,
    heuristic=selector.heuristic,
    candidates=selector.candidates,
    kernels=kernels,
)


class WeightInput:
    def __init__(self, weight: Sequence[Tensor]) -> None:
        data, scales, global_scale = weight
        self._inputs = [
            Input(t, t.shape, alignment, short_dim=1) for t, alignment in ((data, 8), (scales, 1))
        ]
        self.data, self.scales = (each.layout for each in self._inputs)
        self.global_scale_strides = [4 * step for step in row_scales(data, global_scale).stride()]
        self.aligned = data.shape[2] % 32 == 0 and is_aligned(self.data, 16) and is_aligned(self.scales, 4)

    def readable(self, weight: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return self._inputs[0].readable(weight[0]), self._inputs[1].readable(weight[1]), weight[2]


def rows_input(x: Tensor) -> Input:
    return Input(x, x.shape, 16, short_dim=0)


def problem_of(x: Tensor, weights: Sequence[Sequence[Tensor]], topk: int = 0) -> Problem:
    """`weights` are a layer's two, or the one."""
    (experts, n, _), aligned = weights[0][0].shape, all(WeightInput(weight).aligned for weight in weights)
    return Problem(len(x), experts, n // len(weights), x.shape[1], PTX_TYPES[x.dtype], aligned, topk)


def choose(problem: Problem, device: torch.device, config: KernelConfig | None) -> KernelConfig:
    return select(FAMILY, problem, cuda_device(device.index), config).config


def plan_product(
    problem: Problem,
    product: Product,
    weight: WeightInput,
    tensors: tuple[Tensor, Tensor, Tensor | None, Tensor],
    device: torch.device,
    prefetch_k: int = 0,
) -> Callable[..., None]:
    """`tensors` stand for x, the indices, the terms and out. It takes those, with the weight after x."""
    (x, indices, terms, out), config, gpu = tensors, product.config, cuda_device(device.index)
    (experts, k), n, combines = (problem.experts, x.shape[1]), out.shape[1], product.end == "combined"
    rows, row_tiles = problem.rows if product.routed else len(x), ceil_div(n, product.tile_rows)
    tasks = min(rows, rows // config.tokens + experts)
    if max(tasks * row_tiles, experts * (rows // config.tokens + 1), 4 * rows) >= 2**31:
        raise ValueError(f"{rows} rows of {experts} experts make 2**31 tiles or more; split the call")
    resident = gpu.sm_count * product.resident_blocks(problem, gpu)
    term_strides = [0, 0] if terms is None else [step * terms.itemsize for step in terms.stride()]
    geometry = Geometry(
        row_tiles * config.split_k if combines else min(tasks * row_tiles, resident),
        product.shared_bytes(problem),
        product.tables_offset(problem.tokens),
        problem.tokens if product.routed else rows,
        experts,
        n,
        k,
        divisor(row_tiles),
        divisor(max(problem.topk, 1)),
        prefetch_k,
        2 * (round_up(k, config.stage_k) * config.tokens if config.wgmma else x.stride(0)),
        weight.data.stride(0),
        weight.data.stride(1),
        weight.scales.stride(0),
        weight.scales.stride(1),
        weight.global_scale_strides[0],
        weight.global_scale_strides[1],
        term_strides[0],
        term_strides[1],
        2 * out.stride(0),
        2 * out.stride(1),
        index_field(indices),
        indices.stride(0) * indices.itemsize,
    )
    launch = Launcher(_spec(product), device, geometry)
    arrange = config.wgmma and plan_arranging(x, config, rows // config.tokens + experts, device, indices)

    def run(x: Tensor, weight: Sequence[Tensor], indices: Tensor, terms: Tensor | None, out: Tensor) -> None:
        x = arrange(x, indices) if arrange else x
        launch(*addresses(x, *weight, indices, terms, out))

    return run
