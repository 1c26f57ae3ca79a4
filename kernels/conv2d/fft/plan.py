"""Transforms tiles of the input and the weights, multiplies at each frequency, and transforms back.

A spectrum is [frequency][row][channel] of complex fp32, where a row is a tile or an output channel.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....runtime.compiler import KernelSpec
from ....runtime.device import Device
from ....runtime.family import ceil_div, divisor, round_up
from ....runtime.launch import Launcher, addresses
from ..config import KernelConfig, Problem, check_choice

TILES = (16, 32, 64)
THREADS = 128
COMPLEX_BYTES = 8
# In the product, a warp has this many output channels, and up to this many tiles.
WARP_OUTPUTS, WARP_TILES = 32, 56

_COST = {
    # Microseconds for each MB that is transformed or multiplied, and each million complex products.
    "image": 0.243,
    "weights": 0.824,
    "tensors": 0.213,
    "operands": 0.465,
    "product": 0.103,
    # And for each chunk's launches, which take longer on larger tiles.
    "chunk": 2.05,
    "side": 0.346,
}


class TransformGeometry(NamedTuple):
    """Of the images that are read or written, and of their tiles. Strides are in bytes."""

    blocks: int
    channel_blocks: int  # A `divisor`, as are the next two.
    tiles_across: int
    tiles_down: int
    first_tile: int
    channels: int
    height: int
    width: int
    step_h: int
    step_w: int
    top: int
    left: int
    image_stride: int
    channel_stride: int
    row_stride: int
    column_stride: int
    bias_stride: int
    spectrum_row: int
    spectrum_frequency: int


class ProductGeometry(NamedTuple):
    blocks: int
    tile_blocks: int  # A `divisor`, as is the next.
    output_blocks: int
    tiles: int
    outputs: int
    # Bytes in a row of the operands, and of the result.
    in_row: int
    out_row: int


def block_planes(tile: int) -> int:
    """How many channels a block transforms: each thread has one of a spectrum's `tile // 2` rows."""
    return THREADS // (tile // 2)


class _Work:
    """How a problem is cut into tiles, and into chunks whose spectra fit the scratch memory."""

    def __init__(self, problem: Problem, config: KernelConfig) -> None:
        p, tile = problem, config.tile
        self.frequencies, self.planes = tile * tile // 2, block_planes(tile)
        self.steps = tile - p.kernel_h + 1, tile - p.kernel_w + 1
        self.down, self.across = map(ceil_div, p.out_size, self.steps)
        self.tiles, self.inputs = p.batch * self.down * self.across, round_up(p.in_channels, self.planes)

        # tiles * inputs + outputs * inputs + tiles * outputs must fit, so the weights get at most half.
        room = config.scratch_mib * 2**20 // (self.frequencies * COMPLEX_BYTES)
        most = max(room // 2 // self.inputs // self.planes, 1) * self.planes
        self.chunk_outputs = round_up(_evenly(p.out_channels, most), self.planes)
        self.most_tiles = (room - self.chunk_outputs * self.inputs) // (self.inputs + self.chunk_outputs)
        self.chunk_tiles = _evenly(self.tiles, max(self.most_tiles, 1))

        self.output_warps = 4 if self.chunk_outputs > 2 * WARP_OUTPUTS else 2
        self.block_tiles = WARP_TILES * (4 // self.output_warps)


def _evenly(count: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`."""
    return ceil_div(count, ceil_div(count, most))


def _fitting(problem: Problem) -> list[int]:
    return [tile for tile in TILES if tile >= max(problem.kernel_h, problem.kernel_w)]


def complete(config: KernelConfig, problem: Problem) -> KernelConfig:
    if config.tile:
        return config
    choices = [dataclasses.replace(config, tile=tile) for tile in _fitting(problem)]
    return min(choices, key=lambda c: microseconds(c, problem), default=dataclasses.replace(config, tile=64))


def variants(problem: Problem, device: Device) -> list[KernelConfig]:
    # Small kernels gain too little to be worth an error that is relative to the whole tile.
    large = problem.kernel_h * problem.kernel_w >= 25
    return [KernelConfig("fft", tile) for tile in _fitting(problem) if large]


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    p = problem
    check_choice("tile", config.tile, TILES)
    if max(p.stride_h, p.stride_w, p.dilation_h, p.dilation_w, p.groups) > 1:
        raise ValueError(f"fft needs stride, dilation and groups of 1, got {p}")
    if config.tile not in _fitting(p):
        raise ValueError(f"fft needs a kernel no larger than its tile of {config.tile}, got {p}")
    work = _Work(p, config)
    if work.most_tiles < 1:
        raise ValueError(f"scratch_mib={config.scratch_mib} is too little for {p.in_channels} input channels")
    if work.tiles >= 2**31 or config.scratch_mib > 2**16:
        raise ValueError(f"fft needs fewer than 2**31 tiles and a scratch_mib of at most 65536, got {config}")


def microseconds(config: KernelConfig, problem: Problem, device: Device | None = None) -> float:
    work = _Work(problem, config)
    outputs, plane_bytes = round_up(problem.out_channels, work.planes), work.frequencies * COMPLEX_BYTES
    output_chunks, tile_chunks = ceil_div(outputs, work.chunk_outputs), ceil_div(work.tiles, work.chunk_tiles)
    images = work.tiles * (work.inputs * output_chunks + outputs) * plane_bytes
    weights = outputs * work.inputs * plane_bytes
    cost, chunks = _COST, output_chunks * tile_chunks
    transforms = (
        cost["image"] * images + cost["weights"] * weights + cost["tensors"] * sum(problem.traffic)
    ) / 1e6
    padded_outputs = round_up(work.chunk_outputs, WARP_OUTPUTS * work.output_warps) * output_chunks
    padded_tiles = round_up(work.chunk_tiles, 16) * tile_chunks
    products = work.frequencies * padded_tiles * padded_outputs * round_up(work.inputs, 16)
    product = max(cost["product"] * products, cost["operands"] * (images + weights * tile_chunks)) / 1e6
    return (
        transforms
        + product
        + chunks * (cost["chunk"] + cost["side"] * config.tile)
        + 1e9 * (work.most_tiles < 1)
    )


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    work = _Work(problem, config)
    return [
        KernelSpec("conv2d.fft.transform", (config.tile, problem.dtype, None)),
        KernelSpec("conv2d.fft.product", (work.output_warps,)),
        KernelSpec("conv2d.fft.transform", (config.tile, problem.dtype, problem.activation)),
    ]


def plan(problem: Problem, config: KernelConfig, weight: Tensor, bias: Tensor | None) -> Callable[..., None]:
    p, work, device = problem, _Work(problem, config), weight.device
    forward, product, inverse = kernels(problem, config)
    weight_strides = [stride * p.item_bytes for stride in weight.stride()]
    bias_stride = 0 if bias is None else bias.stride(0) * p.item_bytes

    def transform(
        spec: KernelSpec, rows: range, grid: tuple[int, int], shape: tuple[int, int, int], *rest: int
    ) -> Launcher:
        blocks = ceil_div(shape[0], work.planes)
        row_bytes = blocks * work.planes * COMPLEX_BYTES
        counts = len(rows) * blocks, divisor(blocks), divisor(grid[1]), divisor(grid[0]), rows.start
        sizes = (*counts, *shape, *work.steps, *rest, bias_stride, row_bytes, len(rows) * row_bytes)
        return Launcher(spec, device, TransformGeometry._make(sizes))

    def multiply(tiles: int, outputs: int) -> Launcher:
        blocks = ceil_div(tiles, work.block_tiles), ceil_div(outputs, WARP_OUTPUTS * work.output_warps)
        rows = work.inputs * COMPLEX_BYTES, round_up(outputs, work.planes) * COMPLEX_BYTES
        sizes = (work.frequencies * blocks[0] * blocks[1], *map(divisor, blocks), tiles, outputs, *rows)
        return Launcher(product, device, ProductGeometry._make(sizes))

    grid, corner = (work.down, work.across), (p.padding_h // 2, p.padding_w // 2)
    chunks = [
        (
            outputs.start,
            transform(
                forward, outputs, (1, 1), (p.in_channels, p.kernel_h, p.kernel_w), 0, 0, *weight_strides
            ),
            [
                (
                    transform(
                        forward, tiles, grid, (p.in_channels, p.height, p.width), *corner, *p.in_strides
                    ),
                    multiply(len(tiles), len(outputs)),
                    transform(inverse, tiles, grid, (len(outputs), *p.out_size), 0, 0, *p.out_strides),
                )
                for tiles in _parts(work.tiles, work.chunk_tiles)
            ],
        )
        for outputs in _parts(p.out_channels, work.chunk_outputs)
    ]
    weight_bytes, x_bytes, y_bytes = (
        work.frequencies * COMPLEX_BYTES * rows * channels
        for rows, channels in (
            (work.chunk_outputs, work.inputs),
            (work.chunk_tiles, work.inputs),
            (work.chunk_tiles, work.chunk_outputs),
        )
    )
    channel_stride = p.out_strides[1]

    def fill(*tensors: Tensor | None) -> None:
        scratch = torch.empty(weight_bytes + x_bytes + y_bytes, dtype=torch.uint8, device=device)
        x, weight, bias, out, w_spectrum = addresses(*tensors, scratch)
        x_spectrum, y_spectrum = w_spectrum + weight_bytes, w_spectrum + weight_bytes + x_bytes
        for first, transform_weights, steps in chunks:
            transform_weights(weight, w_spectrum, 0, 1.0)
            for transform_input, multiply, transform_back in steps:
                # Scaled first, so that no spectrum is larger than the values that it stands for.
                transform_input(x, x_spectrum, 0, 1 / work.frequencies)
                multiply(w_spectrum, x_spectrum, y_spectrum)
                transform_back(
                    out + first * channel_stride, y_spectrum, bias and bias + first * bias_stride, 1.0
                )

    return fill


def _parts(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
