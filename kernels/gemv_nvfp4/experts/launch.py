"""From the experts' tensors to their launches. A weight is its data, scales and global scale."""

import dataclasses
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
from .config import MAX_TILES, Problem, Product, bucket
from .geometry import Geometry
from .grid import grid
from .reference import row_scales


def _spec(product: Product) -> KernelSpec:
    compiled = dataclasses.replace(product.config, split_k=1)  # That is a run-time value.
    return KernelSpec("gemv_nvfp4.experts.grouped", (product._replace(config=compiled),))


def product_kernels(product: Product) -> list[KernelSpec]:
    return [_spec(product), *[arranging_kernel(product.config, True)] * product.config.wgmma]


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    return [spec for product in selector.products(problem, config) for spec in product_kernels(product)]


FAMILY = KernelFamily(
    name="experts",
    problem_type=Problem,
    config_type=KernelConfig,
    shipped_tables=Path(__file__).with_name("tuning"),
    bucket=bucket,
    check=selector.check,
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
        self.copied = any(each.copied for each in self._inputs)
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


def _launcher(
    problem: Problem,
    product: Product,
    weight: WeightInput,
    tensors: tuple[Tensor, Tensor, Tensor | None, Tensor],
    device: torch.device,
) -> Launcher:
    """`tensors` stand for x, the indices, the terms and out."""
    (x, indices, terms, out), config = tensors, product.config
    (experts, k), n = (problem.experts, x.shape[1]), out.shape[1]
    rows, row_tiles = problem.rows if product.routed else len(x), ceil_div(n, product.tile_rows)
    if (
        max(product.most_tasks(problem) * row_tiles, experts * (rows // config.tokens + 1), 4 * rows)
        >= MAX_TILES
    ):
        raise ValueError(f"{rows} rows of {experts} experts make too many tiles, about 2**31; split the call")
    blocks, _, shared_bytes = grid(product, problem, cuda_device(device.index))
    term_strides = [0, 0] if terms is None else [step * terms.itemsize for step in terms.stride()]
    geometry = Geometry(
        blocks,
        config.split_k,
        shared_bytes,
        product.tables_offset(problem.tokens),
        problem.tokens if product.routed else rows,
        experts,
        n,
        k,
        divisor(row_tiles),
        divisor(max(problem.topk, 1)),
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
    return Launcher(_spec(product), device, geometry)


def plan_grouped(
    problem: Problem,
    product: Product,
    weight: WeightInput,
    tensors: tuple[Tensor, Tensor, Tensor | None, Tensor],
    device: torch.device,
) -> Callable[..., None]:
    """`tensors` stand for the rows, offsets, bias and out. It takes those, with the weight second."""
    (x, offsets, *_), config = tensors, product.config
    launch, tiles = _launcher(problem, product, weight, tensors, device), len(x) // config.tokens
    arrange = config.wgmma and plan_arranging(x, config, tiles + problem.experts, device, offsets)

    def run(x: Tensor, weight: Sequence[Tensor], offsets: Tensor, bias: Tensor | None, out: Tensor) -> None:
        x = arrange(x, offsets) if arrange else x
        launch(*addresses(x, *weight, offsets, bias, out))

    return run


def plan_routed(
    problem: Problem, both: Sequence[Product], weights: Sequence[WeightInput], *tensors: Tensor
) -> Callable[..., None]:
    """`tensors` are x, the ids, their weights and out. It takes those, with both weights' fields after x."""
    (x, ids, terms, out), source = tensors, rows_input(tensors[0])
    gated = x.new_empty((problem.rows, problem.n), device="meta")
    first = _launcher(problem, both[0], weights[0], (source.layout, ids, None, gated), x.device)
    second = _launcher(problem, both[1], weights[1], (gated, ids, terms, out), x.device)
    size, copies = gated.numel(), source.copied or any(each.copied for each in weights)

    def run(x: Tensor, *rest: Tensor) -> None:
        # Copies come first, since the second kernel counts on following the first.
        if copies:
            x, rest = (
                source.readable(x),
                (*weights[0].readable(rest), *weights[1].readable(rest[3:]), *rest[6:]),
            )
        values, at = x.new_empty(size), [tensor.data_ptr() for tensor in rest]
        first(x.data_ptr(), *at[:3], *at[6:8], values.data_ptr())
        second(values.data_ptr(), *at[3:])

    return run
