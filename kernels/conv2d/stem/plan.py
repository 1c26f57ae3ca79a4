"""A block keeps its weights, and works through tiles of 4 rows by 16 columns of the output.

It gathers from a patch of the input in shared memory, whose padding is already zero. So where each piece of
K lies is the same for every tile, and stays in registers.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ....runtime.compiler import KernelSpec
from ....runtime.device import WARP, Device, blocks_by_shared_memory, cuda_device
from ....runtime.family import ceil_div, divisor, round_up, soft_maximum
from ....runtime.launch import Launcher
from ..config import KernelConfig, Problem, check_choice, check_needs
from ..gemm.arrangement import LINE, Arrangement, Layout
from ..gemm.plan import WARP_PIXELS, stores

WARPS, SLOTS = 4, 3
THREADS = WARPS * WARP
_WIDTHS = (32, 64, 96, 128)
# What a thread can keep track of in registers.
_MOST_PIECES, _MOST_COPIES = 32, 6

_COST = {
    # An SM's cycles on a tile: for each channel and the pieces of a quarter, each copy and channel stored.
    "tile": 18.2,
    "product": 0.35,
    "gather": 63.7,
    "copy": 0.997,
    "store channels": 1.57,
    "store pairs": 8.71,
    "store single": 37.6,
    # The share of those that a lone block waits for.
    "waiting": 0.784,
    # Microseconds. The last two are for each MB.
    "start": 3.51,
    "turn": 0.193,
    "memory": 0.269,
    "planar memory": 0.317,
}


class Patch(NamedTuple):
    """The input under a tile, as [plane][row][copy]. Channels-last, there is one plane."""

    planes: int
    rows: int
    row_copies: int
    copy_bytes: int
    stride_h: int
    # From a row's start to the first pixel's first piece, and from one pixel's to the next's.
    first_byte: int
    pixel_bytes: int
    # K, in quarters of a step, and whether its runs have padding.
    quarters: int
    ragged: bool

    @property
    def pitch(self) -> int:
        return self.row_copies * self.copy_bytes

    @property
    def copies(self) -> int:
        return self.planes * self.rows * self.row_copies

    def shared_bytes(self, layout: Layout) -> int:
        """The weights, then the biases, then the slots."""
        weights = ceil_div(self.quarters, 4) * layout.weight_bytes
        return weights + 4 * layout.channels + SLOTS * self.copies * self.copy_bytes

    def blocks_by_registers(self, layout: Layout, wgmma: bool) -> int:
        """How many an SM holds. The assembler is held to this, so that the grid is one wave."""
        per_quarter, sums = 4 + 8 // layout.piece_bytes + 2 * self.ragged, layout.channels // 2
        # Without `wgmma`, a quarter's weights pass through registers.
        registers = 36 + sums * (2 - wgmma) + self.quarters * per_quarter + 6 * ceil_div(self.copies, THREADS)
        return min(max(65536 // (THREADS * round_up(registers, 8)), 2), 4)


class Geometry(NamedTuple):
    """Strides are in bytes."""

    blocks: int
    channel_tiles: int  # A `divisor`, as are the next two.
    tiles_across: int
    tiles_down: int
    tiles: int
    workers: int
    outputs: int
    height: int
    top: int
    left_bytes: int
    x_image: int
    x_channel: int
    x_row: int
    out_height: int
    out_width: int
    out_image: int
    out_channel: int
    out_row: int
    out_column: int
    bias_stride: int
    table_offset: int


class _Work:
    def __init__(self, problem: Problem, config: KernelConfig) -> None:
        p, self.arrangement = problem, Arrangement(problem, config.channels, largest_piece=4)
        runs, (_, _, row_bytes, column_bytes) = self.arrangement.runs, p.in_strides
        # A copy lies either in the image or in its padding.
        copy_bytes, padding_bytes = math.gcd(16, row_bytes), p.padding_w // 2 * column_bytes
        self.left_bytes = round_up(padding_bytes, copy_bytes)
        shift = self.left_bytes - padding_bytes
        columns = (WARP_PIXELS - 1) * p.stride_w + (p.kernel_w - 1) * p.dilation_w + 1
        self.patch = Patch(
            p.in_channels // runs.inner,
            (WARPS - 1) * p.stride_h + (p.kernel_h - 1) * p.dilation_h + 1,
            ceil_div(shift + columns * column_bytes, copy_bytes),
            copy_bytes,
            p.stride_h,
            shift - runs.lead * p.item_bytes,
            p.stride_w * column_bytes,
            ceil_div(runs.nbytes, LINE // 4),
            runs.ragged,
        )
        self.down, self.across = ceil_div(p.out_size[0], WARPS), ceil_div(p.out_size[1], WARP_PIXELS)
        self.tiles = p.batch * self.down * self.across

    def workers(self, device: Device, wgmma: bool) -> int:
        """Blocks for each tile of channels: as many as the GPU holds, less those that would save no turn."""
        layout = self.arrangement.layout
        by_memory = blocks_by_shared_memory(self.patch.shared_bytes(layout), device.shared_bytes)
        room = (
            min(by_memory, self.patch.blocks_by_registers(layout, wgmma and device.arch == "sm_90a"))
            * device.sm_count
        )
        return ceil_div(self.tiles, ceil_div(self.tiles, max(room // self.arrangement.group_tiles, 1)))


def complete(config: KernelConfig, problem: Problem) -> KernelConfig:
    return dataclasses.replace(config, channels=config.channels or (32 if problem.out_channels <= 32 else 64))


def variants(problem: Problem, device: Device) -> list[KernelConfig]:
    return [
        KernelConfig("stem", channels=width) for width in _WIDTHS if width < 2 * max(problem.out_channels, 17)
    ]


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    check_choice("channels", config.channels, _WIDTHS)
    check_needs(
        config, problem, {"bf16 or fp16, and groups of 1": problem.item_bytes == 2 and problem.groups == 1}
    )
    work = _Work(problem, config)
    patch, layout = work.patch, work.arrangement.layout
    needs = {
        "an even number of values in an input row": patch.copy_bytes >= 4,
        "few terms in each sum": patch.quarters * 8 // layout.piece_bytes <= _MOST_PIECES,
        "little input under 4 x 16 outputs": patch.copies <= _MOST_COPIES * THREADS,
        "more shared memory": patch.shared_bytes(layout) <= device.shared_bytes,
        "fewer than 2**30 tiles, output channels and bytes in a padded image": max(
            work.tiles,
            16 * problem.out_channels,
            problem.in_strides[0] + problem.padding_w * problem.in_strides[3],
        )
        < 2**30,
    }
    check_needs(config, problem, needs)


def microseconds(config: KernelConfig, problem: Problem, device: Device) -> float:
    work = _Work(problem, config)
    patch, layout = work.patch, work.arrangement.layout
    cost, resident = _COST, patch.blocks_by_registers(layout, device.arch == "sm_90a")
    quarter = cost["product"] * config.channels + cost["gather"] / layout.piece_bytes
    cycles = cost["tile"] + patch.quarters * quarter + cost["copy"] * patch.copies
    cycles += config.channels * cost[f"store {stores(problem, problem.out_size[1])}"]
    tiles = ceil_div(work.tiles * work.arrangement.group_tiles, device.sm_count)  # On the busiest SM.
    limits = (
        tiles * cycles / 1750,
        ceil_div(tiles, resident) * (cost["turn"] + cost["waiting"] * cycles / 1750),
        cost["memory" if problem.channels_last else "planar memory"] * sum(problem.traffic) / 1e6,
    )
    return cost["start"] + soft_maximum(*limits)


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    work = _Work(problem, config)
    tile = work.arrangement.layout, config.wgmma, stores(problem, problem.out_size[1]), problem.activation
    return [work.arrangement.kernel, KernelSpec("conv2d.stem.block", (work.patch, *tile))]


def plan(problem: Problem, config: KernelConfig, weight: Tensor, bias: Tensor | None) -> Callable[..., None]:
    p, work = problem, _Work(problem, config)
    arrangement, patch, workers = (
        work.arrangement,
        work.patch,
        work.workers(cuda_device(weight.device.index), config.wgmma),
    )
    geometry = Geometry._make(
        (
            workers * arrangement.group_tiles,
            *map(divisor, (arrangement.group_tiles, work.across, work.down)),
            *(work.tiles, workers, p.out_channels, p.height, p.padding_h // 2, work.left_bytes),
            *(*p.in_strides[:3], *p.out_size, *p.out_strides),
            0 if bias is None else bias.stride(0) * p.item_bytes,
            arrangement.table_offset,
        )
    )
    strides = p.item_bytes if p.channels_last else patch.rows * patch.pitch, patch.pitch, p.in_strides[3]
    return arrangement.followed_by(Launcher(kernels(p, config)[1], weight.device, geometry), weight, strides)
