"""The order of K in an implicit GEMM, and the first launch, which puts the weights in that order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....runtime.compiler import KernelSpec
from ....runtime.family import ceil_div, divisor, round_up
from ....runtime.launch import Launcher, addresses
from ..config import Problem

# A step along K is this many bytes of each pixel and output channel. Four lanes share it.
LINE = 128
# A piece's entry in the table: its offset from a pixel's first, in pieces, and its tap as (row, column).
ENTRY_BYTES = 8
# A tap has 15 bits each way, and no pixel has this one.
NO_TAP = 0x7FFF
ARRANGE_THREADS = 256


class Layout(NamedTuple):
    """What the arranging kernel and the product are both compiled for."""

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


class Runs:
    """K as runs that are contiguous in the input: a kernel row of one channel, or of all if channels-last.

    A run is padded to whole pieces, with `lead` elements in front so that they are aligned.
    """

    def __init__(self, problem: Problem, largest_piece: int) -> None:
        p, group_inputs = problem, problem.in_channels // problem.groups
        self.inner = group_inputs if p.channels_last else 1
        self.length, self.count = p.kernel_w * self.inner, p.kernel_h * group_inputs // self.inner
        before = p.padding_w // 2 * self.inner
        joined = p.dilation_w == 1 and (p.groups == 1 or not p.channels_last)
        for piece in (size // p.item_bytes for size in (16, 8, 4, p.item_bytes) if size <= largest_piece):
            aligned = joined and p.stride_w * self.inner % piece == 0 and p.width * self.inner % piece == 0
            # Only a word's halves can be masked.
            self.ragged = bool(before % piece or self.length % piece)
            if self.inner % piece == 0 or (aligned and (not self.ragged or piece * p.item_bytes == 4)):
                break
        self.piece_bytes, self.lead = piece * p.item_bytes, -before % piece
        self.padded = round_up(self.lead + self.length, piece)
        self.nbytes = self.count * self.padded * p.item_bytes
        self.steps = ceil_div(self.nbytes, LINE)


class Arrangement:
    """For a product whose blocks have `channels` output channels."""

    def __init__(self, problem: Problem, channels: int, largest_piece: int = 16) -> None:
        self.problem, self.runs = problem, Runs(problem, largest_piece)
        self.layout = Layout(problem.dtype, channels, self.runs.piece_bytes)
        self.group_tiles = ceil_div(problem.out_channels // problem.groups, channels)
        self.table_offset = problem.groups * self.group_tiles * self.runs.steps * self.layout.weight_bytes
        self.kernel = KernelSpec("conv2d.gemm.arrange", (self.layout,))

    def followed_by(
        self, multiply: Launcher, weight: Tensor, x_strides: Sequence[int]
    ) -> Callable[..., None]:
        """A `Prepared.fill`. `x_strides` lead to the next channel, row and column that `multiply` gathers."""
        p, runs, device = self.problem, self.runs, weight.device
        geometry = ArrangeGeometry._make(
            (
                self.table_offset // (4 * self.layout.parts * ARRANGE_THREADS),
                *map(divisor, (runs.steps, self.group_tiles, runs.padded, runs.inner, p.kernel_h)),
                *(runs.count, runs.length, runs.lead, p.out_channels // p.groups, p.dilation_h, p.dilation_w),
                *(stride * p.item_bytes for stride in weight.stride()),
                *(*x_strides, self.table_offset),
            )
        )
        arrange = Launcher(self.kernel, device, geometry)
        scratch_bytes = self.table_offset + runs.steps * self.layout.table_bytes

        def fill(*tensors: Tensor | None) -> None:
            scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
            x, weight, bias, out, arranged = addresses(*tensors, scratch)
            arrange(weight, arranged)
            multiply(x, arranged, bias, out)

        return fill
