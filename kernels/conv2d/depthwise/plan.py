"""A block computes a square of outputs for a few channels, from planes of the input in shared memory.

"depthwise" multiplies in fp32, and "toeplitz" on tensor cores. All else is common to them.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ....runtime.arguments import ITEM_BYTES
from ....runtime.compiler import KernelSpec
from ....runtime.device import Device, blocks_by_shared_memory
from ....runtime.family import ceil_div, divisor, round_up, soft_maximum
from ....runtime.launch import Launcher
from ..config import KernelConfig, Problem, check_choice, check_needs

TILES, CHANNELS, WARPS = (16, 32), (4, 8, 16, 32), (4, 8, 16)
# The most columns that a lane's eight outputs may depend on, since it holds them in registers.
_WIDEST = 48

_COST = {
    # An SM's cycles for a row of the kernel on a plane: toeplitz's, then depthwise's.
    "matrix": 1.25,
    "product": 0.158,
    "band": 1.51,
    "tap": 0.773,
    "value": 3.23,
    # Its cycles for each plane, output and warp, and for each word that is moved, by the kind of access.
    "plane": 5.91,
    "output": 0.0116,
    "warp": 17,
    "channels": 0.0944,
    "half sectors": 0.208,
    "pairs": 0.0722,
    "single": 0.111,
    # A lone warp's cycles, for each of the product's and for each word.
    "waiting": 8.46,
    "moving": 0.174,
    # Microseconds. The last two are for each MB.
    "start": 1.77,
    "wave": 0.131,
    "memory": 0.262,
    "unhidden memory": 0.0913,
}


@dataclass(frozen=True)
class Shape:
    """What a kernel is compiled for, and the layout of its shared memory. Pairs are (rows, columns)."""

    toeplitz: bool
    dtype: str
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    tile: int
    planes: int
    warps: int
    # What one access to global memory moves: 16 bytes of "channels", "pairs" of columns, or a "single" value.
    access: str
    # Columns that are staged before the first that counts, so that pairs are aligned.
    lead: int
    activation: str

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def bundle(self) -> int:
        """How many planes a thread moves together."""
        return 16 // self.item_bytes

    def reach(self, axis: int, outputs: int) -> int:
        """How many rows or columns so many outputs depend on."""
        return (outputs - 1) * self.stride[axis] + (self.kernel[axis] - 1) * self.dilation[axis] + 1

    @property
    def filter_pitch(self) -> int:
        """Elements in a row of staged weights: `lead` zeros, the taps, and at least 7 zeros."""
        return round_up(self.lead + self.kernel[1] + 7, 8)

    @property
    def staged_words(self) -> int:
        """In a row of a plane."""
        columns = self.tile + self.filter_pitch - 8 if self.toeplitz else self.lead + self.reach(1, self.tile)
        return ceil_div(columns * self.item_bytes, 4)

    @property
    def pitch(self) -> int:
        """Bytes in a row. An odd multiple of 16 gives each of eight rows its own banks."""
        return round_up(4 * self.staged_words, 16) | 16

    @property
    def filter_offset(self) -> int:
        """A plane's weights follow its rows and 8 zeros."""
        return self.reach(0, self.tile) * self.pitch + 8 * self.item_bytes

    @property
    def plane_bytes(self) -> int:
        return round_up(self.filter_offset + self.kernel[0] * self.filter_pitch * self.item_bytes, 32)

    @property
    def bundle_bytes(self) -> int:
        """The padding spreads the bundles over the banks."""
        return self.bundle * self.plane_bytes + max(128 * self.bundle // self.planes, 16)

    @property
    def shared_bytes(self) -> int:
        return self.planes // self.bundle * self.bundle_bytes


class Geometry(NamedTuple):
    """Strides are in bytes."""

    blocks: int
    channel_blocks: int  # A `divisor`, as are the next two.
    tiles_across: int
    tiles_down: int
    channels: int
    top: int
    left: int
    height: int
    width: int
    x_image: int
    x_channel: int
    x_row: int
    x_column: int
    out_height: int
    out_width: int
    out_image: int
    out_channel: int
    out_row: int
    out_column: int
    weight_channel: int
    weight_row: int
    weight_column: int
    bias_stride: int


def _shape(p: Problem, config: KernelConfig) -> Shape:
    if p.channels_last:
        access = "channels" if p.in_channels * p.item_bytes % 16 == 0 else "single"
    else:
        access = "pairs" if p.item_bytes == 2 and p.width % 2 == p.out_size[1] % 2 == 0 else "single"
    return Shape(
        config.algorithm == "toeplitz",
        p.dtype,
        (p.kernel_h, p.kernel_w),
        (p.stride_h, p.stride_w),
        (p.dilation_h, p.dilation_w),
        config.tile,
        config.channels,
        config.warps,
        access,
        p.padding_w // 2 % 2 if access == "pairs" else 0,
        p.activation,
    )


def _blocks(problem: Problem, config: KernelConfig) -> tuple[int, int, int, int]:
    """In all, and along the channels, across and down."""
    down, across = (ceil_div(size, config.tile) for size in problem.out_size)
    channels = ceil_div(problem.in_channels, config.channels)
    return problem.batch * channels * across * down, channels, across, down


def complete(config: KernelConfig, problem: Problem) -> KernelConfig:
    channels = config.channels or 16 // problem.item_bytes
    return dataclasses.replace(config, tile=config.tile or 16, channels=channels, warps=config.warps or 4)


def variants(problem: Problem, device: Device) -> list[KernelConfig]:
    p, bundle = problem, 16 // problem.item_bytes
    if not p.groups == p.in_channels == p.out_channels:
        return []
    return [
        KernelConfig(algorithm, tile, channels, warps)
        for algorithm in ("depthwise", "toeplitz")
        for tile in TILES
        for channels in (bundle, 2 * bundle, 4 * bundle)[: 2 + p.channels_last]
        for warps in WARPS
    ]


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    p = problem
    check_choice("tile", config.tile, TILES)
    check_choice("channels", config.channels, CHANNELS[p.item_bytes == 2 :])
    check_choice("warps", config.warps, tuple(n for n in WARPS if n <= config.channels <= 4 * n))
    shape = _shape(p, config)
    rules = {
        "as many groups as input and output channels": p.groups == p.in_channels == p.out_channels,
        "bf16 or fp16, and stride and dilation of 1": not shape.toeplitz
        or (p.item_bytes == 2 and max(*shape.stride, *shape.dilation) == 1),
        f"a kernel of at most 31 a side, and at most {_WIDEST} columns under 8 outputs": max(shape.kernel)
        <= 31
        and shape.reach(1, 8) <= _WIDEST,
        f"{shape.shared_bytes} bytes of shared memory": shape.shared_bytes <= device.shared_bytes,
        "fewer than 2**31 blocks": _blocks(p, config)[0] < 2**31,
    }
    check_needs(config, p, rules)


def microseconds(config: KernelConfig, problem: Problem, device: Device) -> float:
    shape, outputs, cost = _shape(problem, config), config.tile**2, _COST
    if shape.toeplitz:
        octets, rows = shape.filter_pitch // 8, config.tile // 8
        row = (
            cost["matrix"] * rows * (rows + octets - 1)
            + cost["product"] * rows**2 * octets
            + cost["band"] * octets
        )
    else:
        row = outputs / 128 * (cost["tap"] * shape.kernel[1] + cost["value"] * shape.reach(1, 8) / 8)
    product = shape.kernel[0] * row + cost["plane"] + cost["output"] * outputs
    words = shape.reach(0, config.tile) * shape.staged_words + outputs * shape.item_bytes // 4
    # With one bundle of channels, a block uses half of each sector that it touches.
    access = "half sectors" if shape.access == "channels" and shape.planes == shape.bundle else shape.access
    block = config.channels * (product + words * cost[access]) + cost["warp"] * config.warps
    resident = max(
        min(blocks_by_shared_memory(shape.shared_bytes, device.shared_bytes), 28 // config.warps), 1
    )
    blocks = ceil_div(_blocks(problem, config)[0], device.sm_count)  # On the busiest SM.
    alone = (
        cost["wave"]
        + (cost["waiting"] * product + cost["moving"] * words) * config.channels / config.warps / 1750
    )
    moving = sum(problem.traffic) / 1e6
    limits = blocks * block / 1750, ceil_div(blocks, resident) * alone, cost["memory"] * moving
    return cost["start"] + cost["unhidden memory"] * moving + soft_maximum(*limits)


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    return [KernelSpec("conv2d.depthwise.block", (_shape(problem, config),))]


def plan(problem: Problem, config: KernelConfig, weight: Tensor, bias: Tensor | None) -> Callable[..., None]:
    p = problem
    blocks, *counts = _blocks(p, config)
    geometry = Geometry._make(
        (
            *(blocks, *map(divisor, counts), p.in_channels, p.padding_h // 2, p.padding_w // 2),
            *(p.height, p.width, *p.in_strides, *p.out_size, *p.out_strides),
            *(weight.stride(dim) * p.item_bytes for dim in (0, 2, 3)),
            0 if bias is None else bias.stride(0) * p.item_bytes,
        )
    )
    return Launcher(kernels(p, config)[0], weight.device, geometry)
