"""Pixels times output channels as a matrix product, whose K runs over a group's channels and the taps.

Threads gather the input straight into the tensor cores' A operand, in aligned pieces that are as long as
the layout allows. A first, small launch lists where each piece of K lies, and arranges the weights to match.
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

# A step along K is this many bytes of each pixel and output channel. Four lanes share it.
LINE = 128
WARP_PIXELS = 16
# A piece's entry in the table: its offset from a pixel's first, in pieces, and its tap as (row, column).
ENTRY_BYTES = 8
# A tap has 15 bits each way, and no pixel has this one.
NO_TAP = 0x7FFF
ARRANGE_THREADS = 256
SLOTS = 3


class Layout(NamedTuple):
    """What both kernels are compiled for."""

    dtype: str
    channels: int
    piece_bytes: int

    @property
    def parts(self) -> int:
        """fp32 weights are stored as the two words of `mma.split`."""
        return 2 if self.dtype == "f32" else 1

    @property
    def weight_bytes(self) -> int:
        """Of one step."""
        return self.parts * self.channels * LINE

    @property
    def table_bytes(self) -> int:
        return LINE // self.piece_bytes * ENTRY_BYTES

    @property
    def shared_bytes(self) -> int:
        return SLOTS * (self.weight_bytes + self.table_bytes) + 4 * self.channels


class ArrangeGeometry(NamedTuple):
    """Strides are in bytes."""

    blocks: int
    steps: int  # A `divisor`, as are the next four.
    group_tiles: int
    padded_run: int
    inner: int
    kernel_h: int
    runs: int
    run: int
    lead: int
    group_outputs: int
    dilation_h: int
    dilation_w: int
    weight_output: int
    weight_channel: int
    weight_row: int
    weight_column: int
    x_channel: int
    x_row: int
    x_column: int
    table_offset: int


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


class _Runs:
    """K as runs that are contiguous in the input: a kernel row of one channel, or of all if channels-last.

    A run is padded to whole pieces, with `lead` elements in front so that they are aligned.
    """

    def __init__(self, problem: Problem) -> None:
        p, group_inputs = problem, problem.in_channels // problem.groups
        self.inner = group_inputs if p.channels_last else 1
        self.length, self.count = p.kernel_w * self.inner, p.kernel_h * group_inputs // self.inner
        before = p.padding_w // 2 * self.inner
        joined = p.dilation_w == 1 and (p.groups == 1 or not p.channels_last)
        for piece in (size // p.item_bytes for size in (16, 8, 4, p.item_bytes)):
            aligned = joined and p.stride_w * self.inner % piece == 0 and p.width * self.inner % piece == 0
            # Only a word's halves can be masked.
            self.ragged = bool(before % piece or self.length % piece)
            if self.inner % piece == 0 or (aligned and (not self.ragged or piece * p.item_bytes == 4)):
                break
        self.piece_bytes, self.lead = piece * p.item_bytes, -before % piece
        self.padded = round_up(self.lead + self.length, piece)
        self.steps = ceil_div(self.count * self.padded * p.item_bytes, LINE)


def _widths(problem: Problem, wgmma: bool) -> tuple[int, ...]:
    if problem.dtype == "f32":
        return (32, 64, 128) if wgmma else (32, 64)
    return (32, 64, 96, 128, 192) if wgmma else (32, 64, 96, 128)


def complete(config: KernelConfig, problem: Problem) -> KernelConfig:
    channels = config.channels or (32 if problem.out_channels // problem.groups <= 32 else 64)
    return dataclasses.replace(config, channels=channels, warps=config.warps or 4)


def variants(problem: Problem, device: Device) -> list[KernelConfig]:
    widths = _widths(problem, device.arch == "sm_90a")
    return [KernelConfig("gemm", channels=width, warps=warps) for width in widths for warps in (4, 8, 12)]


def _tiles(problem: Problem, config: KernelConfig) -> tuple[int, int]:
    """Of pixels, and of one group's output channels."""
    outputs = problem.out_channels // problem.groups
    return ceil_div(problem.pixels, WARP_PIXELS * config.warps), ceil_div(outputs, config.channels)


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    p, runs = problem, _Runs(problem)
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
        "less than 4 GiB of padded weights": p.groups * group_tiles * config.channels * runs.steps * LINE
        < 2**32,
    }
    for limit, holds in limits.items():
        if not holds:
            raise ValueError(f"gemm needs {limit}, got {p}")


def microseconds(config: KernelConfig, problem: Problem, device: Device) -> float:
    runs, (pixel_tiles, group_tiles) = _Runs(problem), _tiles(problem, config)
    layout = Layout(problem.dtype, config.channels, runs.piece_bytes)
    # An SM's cycles for one step of 64 pixels.
    products = 2 * layout.parts * config.channels * (1 if device.arch == "sm_90a" else 2.5)
    gathering = 60 + 1000 / runs.piece_bytes + layout.parts * config.channels * (1 + 8 / config.warps)
    block = config.warps / 4 * (runs.steps * 1.2 * max(products, gathering) + 300 + 4 * config.channels)
    busiest = ceil_div(pixel_tiles * group_tiles * problem.groups, device.sm_count)
    compute = max(busiest * block / 1750, 0.45 * runs.steps)
    arranging = problem.groups * group_tiles * runs.steps * layout.weight_bytes / 0.8e6
    return 5 + arranging + max(compute, sum(problem.traffic) / 2.4e6)


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    p, runs = problem, _Runs(problem)
    layout = Layout(p.dtype, config.channels, runs.piece_bytes)
    if p.channels_last:
        stores = "channels" if p.out_channels // p.groups * p.item_bytes % 16 == 0 else "single"
    else:
        stores = "pairs" if p.item_bytes == 2 and p.out_strides[1] % 4 == 0 else "single"
    return [
        KernelSpec("conv2d.gemm.arrange", (layout,)),
        KernelSpec(
            "conv2d.gemm.product", (layout, config.warps, config.wgmma, runs.ragged, stores, p.activation)
        ),
    ]


def plan(problem: Problem, config: KernelConfig, weight: Tensor, bias: Tensor | None) -> Callable[..., None]:
    p, runs, device = problem, _Runs(problem), weight.device
    pixel_tiles, group_tiles = _tiles(p, config)
    layout = Layout(p.dtype, config.channels, runs.piece_bytes)
    table_offset = p.groups * group_tiles * runs.steps * layout.weight_bytes
    x_image, x_channel, x_row, x_column = p.in_strides
    out_image, out_channel, _, out_pixel = p.out_strides
    arranging = ArrangeGeometry._make(
        (
            table_offset // (4 * layout.parts * ARRANGE_THREADS),
            *map(divisor, (runs.steps, group_tiles, runs.padded, runs.inner, p.kernel_h)),
            *(runs.count, runs.length, runs.lead, p.out_channels // p.groups, p.dilation_h, p.dilation_w),
            *(stride * p.item_bytes for stride in weight.stride()),
            *(x_channel, x_row, x_column, table_offset),
        )
    )
    geometry = Geometry._make(
        (
            pixel_tiles * group_tiles * p.groups,
            *map(divisor, (group_tiles * p.groups, group_tiles, *p.out_size)),
            *(p.pixels, runs.steps, p.out_channels // p.groups, p.height, p.width, p.stride_h, p.stride_w),
            *(p.padding_h // 2, p.padding_w // 2, runs.lead * p.item_bytes),
            *(x_image, x_channel * (p.in_channels // p.groups), x_row, x_column),
            *(out_image, out_channel, out_pixel),
            0 if bias is None else bias.stride(0) * p.item_bytes,
            table_offset,
        )
    )
    arrange, multiply = map(Launcher, kernels(p, config), (device, device), (arranging, geometry))
    scratch_bytes = table_offset + runs.steps * layout.table_bytes

    def fill(*tensors: Tensor | None) -> None:
        scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
        x, weight, bias, out, arranged = addresses(*tensors, scratch)
        arrange(weight, arranged)
        multiply(x, arranged, bias, out)

    return fill
