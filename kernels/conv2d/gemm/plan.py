"""Pixels times output channels as a matrix product, whose K runs over a group's channels and the taps.

Threads gather the input straight into the tensor cores' A operand, in aligned pieces that are as long as
the layout allows. A first, small launch lists where each piece of K lies, and arranges the weights to match.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ....runtime.compiler import KernelSpec
from ....runtime.device import Device
from ....runtime.family import ceil_div, divisor, soft_maximum
from ....runtime.launch import Launcher
from ..config import KernelConfig, Problem, check_choice, check_needs
from .arrangement import LINE, NO_TAP, Arrangement

WARP_PIXELS = 16
SLOTS = 3

_COST = {
    # An SM's cycles on 64 pixels: for each column and load of a step, and for each block and channel stored.
    "product": 3.88,
    "weights": 5.44,
    "load": 8.9,
    "line": 1.48,
    "block": 22.4,
    "store channels": 5.55,
    "store pairs": 7.47,
    "store single": 21,
    # The share of a step that a lone block waits for.
    "step": 0.727,
    # Microseconds. The last two are for each MB.
    "start": 3.04,
    "wave": 1.22,
    "round trip": 0.427,
    "memory": 0.322,
    "arranging": 2.61,
}


class Geometry(NamedTuple):
    """Strides are in bytes."""

    blocks: int
    channel_tiles: int  # A `divisor`, as are the next three.
    group_tiles: int
    out_height: int
    out_width: int
    pixels: int
    steps: int
    group_outputs: int
    height: int
    width: int
    stride_h: int
    stride_w: int
    top: int
    left: int
    lead_bytes: int
    x_image: int
    x_group: int
    x_row: int
    x_column: int
    out_image: int
    out_channel: int
    out_pixel: int
    bias_stride: int
    table_offset: int


def _widths(problem: Problem, wgmma: bool) -> tuple[int, ...]:
    if problem.dtype == "f32":
        return (32, 64, 128) if wgmma else (32, 64)
    return (32, 64, 96, 128, 192) if wgmma else (32, 64, 96, 128)


def complete(config: KernelConfig, problem: Problem) -> KernelConfig:
    channels = config.channels or (32 if problem.out_channels // problem.groups <= 32 else 64)
    return dataclasses.replace(config, channels=channels, warps=config.warps or 4)


def variants(problem: Problem, device: Device) -> list[KernelConfig]:
    widths = _widths(problem, device.arch == "sm_90a")
    outputs = max(problem.out_channels // problem.groups, 17)
    # More warps only pay where they share many weights.
    sizes = [
        (width, warps) for width in widths for warps in (4, 8)[: 1 + (width >= 128)] if width < 2 * outputs
    ]
    return [KernelConfig("gemm", channels=width, warps=warps) for width, warps in sizes]


def _tiles(problem: Problem, config: KernelConfig) -> tuple[int, int]:
    """Of pixels, and of one group's output channels."""
    outputs = problem.out_channels // problem.groups
    return ceil_div(problem.pixels, WARP_PIXELS * config.warps), ceil_div(outputs, config.channels)


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    p = problem
    check_choice("channels", config.channels, _widths(p, config.wgmma and device.arch == "sm_90a"))
    check_choice("warps", config.warps, (4, 8, 12))
    pixel_tiles, group_tiles = _tiles(p, config)
    limits = {
        "a dilated kernel of less than 32767 a side": max(
            p.dilation_h * (p.kernel_h - 1), p.dilation_w * (p.kernel_w - 1)
        )
        < NO_TAP,
        "fewer than 2**32 elements in an image": p.in_strides[0] < 2**32 * p.item_bytes,
        "fewer than 2**31 output pixels and blocks": max(p.pixels + 256, pixel_tiles * group_tiles * p.groups)
        < 2**31,
        "less than 4 GiB of padded weights": Arrangement(p, config.channels).table_offset < 2**32,
    }
    check_needs(config, p, limits)


def microseconds(config: KernelConfig, problem: Problem, device: Device) -> float:
    p, cost, arrangement = problem, _COST, Arrangement(problem, config.channels)
    runs, layout, (pixel_tiles, group_tiles) = arrangement.runs, arrangement.layout, _tiles(p, config)
    columns, loads = layout.parts * config.channels, LINE // runs.piece_bytes
    # The cache lines that a load touches: it spans 8 pixels, and 4 pieces that may be of different runs.
    lines = min(1 + p.stride_w * p.in_strides[3] / 16, 8) * min(
        1 + 3 * runs.piece_bytes / (runs.padded * p.item_bytes), 4
    )
    gathering = loads * (cost["load"] + cost["line"] * lines) + columns * cost["weights"] / config.warps
    step = soft_maximum(columns * cost["product"] * (1 if device.arch == "sm_90a" else 2.5), gathering)
    ending = cost["block"] + config.channels * cost[f"store {stores(p, p.out_size[0] * p.out_size[1])}"]
    blocks = ceil_div(pixel_tiles * group_tiles * p.groups, device.sm_count)  # On the busiest SM.
    waves = ceil_div(blocks, max(2048 // ((72 + columns // 2) * config.warps), 1))
    limits = (
        blocks * config.warps / 4 * (runs.steps * step + ending) / 1750,
        waves * (cost["wave"] + runs.steps * (cost["round trip"] + cost["step"] * step / 1750)),
        cost["memory"] * sum(p.traffic) / 1e6,
    )
    return cost["start"] + cost["arranging"] * arrangement.table_offset / 1e6 + soft_maximum(*limits)


def stores(p: Problem, adjacent_pixels: int) -> str:
    """What one store writes: 16 bytes of "channels", "pairs" of pixels, or a "single" value."""
    if p.channels_last:
        return "channels" if p.out_channels // p.groups * p.item_bytes % 16 == 0 else "single"
    return "pairs" if p.item_bytes == 2 and adjacent_pixels % 2 == 0 else "single"


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    p, arrangement = problem, Arrangement(problem, config.channels)
    tile = arrangement.layout, config.wgmma, stores(p, p.out_size[0] * p.out_size[1]), p.activation
    return [
        arrangement.kernel,
        KernelSpec("conv2d.gemm.product", (config.warps, arrangement.runs.ragged, *tile)),
    ]


def plan(problem: Problem, config: KernelConfig, weight: Tensor, bias: Tensor | None) -> Callable[..., None]:
    p, arrangement = problem, Arrangement(problem, config.channels)
    runs, (pixel_tiles, group_tiles) = arrangement.runs, _tiles(p, config)
    x_image, x_channel, x_row, x_column = p.in_strides
    out_image, out_channel, _, out_pixel = p.out_strides
    geometry = Geometry._make(
        (
            pixel_tiles * group_tiles * p.groups,
            *map(divisor, (group_tiles * p.groups, group_tiles, *p.out_size)),
            *(p.pixels, runs.steps, p.out_channels // p.groups, p.height, p.width, p.stride_h, p.stride_w),
            *(p.padding_h // 2, p.padding_w // 2, runs.lead * p.item_bytes),
            *(x_image, x_channel * (p.in_channels // p.groups), x_row, x_column),
            *(out_image, out_channel, out_pixel),
            0 if bias is None else bias.stride(0) * p.item_bytes,
            arrangement.table_offset,
        )
    )
    multiply = Launcher(kernels(p, config)[1], weight.device, geometry)
    return arrangement.followed_by(multiply, weight, p.in_strides[1:])
