"""The convolution's cases."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels.conv2d import reference
from ..ops.conv2d import conv2d
from .base import DTYPES, Case

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


@dataclass(frozen=True)
class Conv2dCase(Case):
    batch: int
    inputs: int
    outputs: int
    height: int
    width: int
    kernel: int
    stride: int = 1
    padding: int = 0
    groups: int = 1
    dtype: str = "bf16"
    layout: str = "nchw"

    op = conv2d
    choices: ClassVar[Mapping[str, Sequence[str]]] = {"dtype": tuple(DTYPES), "layout": tuple(LAYOUTS)}
    may_be_zero: ClassVar[Sequence[str]] = ("padding",)

    @classmethod
    def demo(cls) -> "Conv2dCase":
        return cls(32, 192, 192, 28, 28, 7, 1, 3, 192, layout="nhwc")

    def arguments(self, device: str) -> tuple[Any, ...]:
        x, weight = (
            torch.randn(shape, dtype=DTYPES[self.dtype], device=device).to(memory_format=LAYOUTS[self.layout])
            for shape in (
                (self.batch, self.inputs, self.height, self.width),
                (self.outputs, self.inputs // self.groups, self.kernel, self.kernel),
            )
        )
        return x, weight, None, self.stride, self.padding, 1, self.groups

    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, weight, bias, stride, padding, dilation, groups = arguments
        settings = reference.Settings(
            (stride, stride), (2 * padding, 2 * padding), (dilation, dilation), groups, "none"
        )
        exact = reference.conv2d(x, weight, bias, settings, torch.float64)
        # Six standard deviations of a relative error of 1e-5, and the rounding.
        return exact, 6e-5 * exact.square().mean().sqrt() + torch.finfo(x.dtype).eps * exact.abs()

    @property
    def traffic(self) -> tuple[int, int]:
        read, written = self.request().problem.traffic
        return read, written

    def __str__(self) -> str:
        image = f"{self.batch}x{self.inputs}x{self.height}x{self.width}"
        sizes = f"{image} -> {self.outputs}, {self.kernel}x{self.kernel}"
        others = {"stride": self.stride > 1, "padding": self.padding > 0, "groups": self.groups > 1}
        return " ".join(
            [
                sizes,
                *(f"{n}={getattr(self, n)}" for n, shown in others.items() if shown),
                self.dtype,
                self.layout,
            ]
        )


def contest_case(size: int, kernel: int, channels: int, batch: int) -> Conv2dCase:
    """GPU MODE's conv2d problem."""
    return Conv2dCase(batch, channels, channels, size, size, kernel, dtype="fp32")


def depthwise_case(
    batch: int, channels: int, size: int, kernel: int, stride: int = 1, dtype: str = "bf16"
) -> Conv2dCase:
    return Conv2dCase(batch, channels, channels, size, size, kernel, stride, kernel // 2, channels, dtype)


def in_both_layouts(cases: Sequence[Conv2dCase]) -> list[Conv2dCase]:
    return [dataclasses.replace(case, layout=layout) for case in cases for layout in ("nhwc", "nchw")]


# These three lists are tuned for.
CONTEST_CASES = [
    contest_case(*sizes)
    for sizes in ((128, 8, 64, 4), (128, 16, 64, 4), (256, 16, 128, 2), (256, 32, 128, 1))
]
# A stem, a patch embedding and two depthwise layers.
WEAK_LAYERS = [
    Conv2dCase(32, 3, 64, 224, 224, 7, 2, 3),
    Conv2dCase(8, 3, 1152, 448, 448, 14, 14),
    depthwise_case(32, 192, 28, 7),
    depthwise_case(32, 128, 56, 31),
]
WIDE_LAYERS = [Conv2dCase(1, 256, 256, 256, 256, 3, 1, 1), Conv2dCase(32, 1024, 256, 14, 14, 1)]
