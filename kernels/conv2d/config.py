"""What a convolution computes, and how it is launched."""

import dataclasses
from dataclasses import dataclass

from ...runtime.arguments import ITEM_BYTES
from ...runtime.family import check_field_types, power_of_two_at_least


def output_size(size: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
    """`padding` is that of both sides together."""
    return (size + padding - dilation * (kernel - 1) - 1) // stride + 1


@dataclass(frozen=True)
class Problem:
    """The input and the output are dense, and both in the same memory format."""

    batch: int
    in_channels: int
    out_channels: int
    height: int
    width: int
    kernel_h: int
    kernel_w: int
    dtype: str  # "f32", "bf16" or "f16"
    channels_last: bool = False
    stride_h: int = 1
    stride_w: int = 1
    # Of both sides together. The larger half comes last.
    padding_h: int = 0
    padding_w: int = 0
    dilation_h: int = 1
    dilation_w: int = 1
    groups: int = 1
    activation: str = "none"

    def __post_init__(self) -> None:
        check_field_types(self)
        if self.dtype not in ITEM_BYTES:
            raise ValueError(f"dtype must be one of {', '.join(ITEM_BYTES)}, got {self.dtype!r}")
        for name, value in vars(self).items():
            if type(value) is int and not (0 if name.startswith("padding") else 1) <= value < 2**30:
                raise ValueError(f"{name} must be positive and below 2**30, got {value}")
        if self.in_channels % self.groups or self.out_channels % self.groups or min(self.out_size) < 1:
            raise ValueError(
                f"groups must divide the channels, and the kernel must fit the image, got {self}"
            )

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def out_size(self) -> tuple[int, int]:
        return (
            output_size(self.height, self.kernel_h, self.stride_h, self.padding_h, self.dilation_h),
            output_size(self.width, self.kernel_w, self.stride_w, self.padding_w, self.dilation_w),
        )

    @property
    def pixels(self) -> int:
        """Of the output."""
        return self.batch * self.out_size[0] * self.out_size[1]

    @property
    def terms(self) -> int:
        """In each output's sum."""
        return self.in_channels // self.groups * self.kernel_h * self.kernel_w

    @property
    def traffic(self) -> tuple[int, int]:
        """The bytes of the input and weights, and of the output."""
        read = self.batch * self.in_channels * self.height * self.width + self.out_channels * self.terms
        return read * self.item_bytes, self.pixels * self.out_channels * self.item_bytes

    @property
    def in_strides(self) -> tuple[int, ...]:
        """Bytes to the next image, channel, row and column."""
        return self._strides(self.in_channels, self.height, self.width)

    @property
    def out_strides(self) -> tuple[int, ...]:
        return self._strides(self.out_channels, *self.out_size)

    def _strides(self, channels: int, height: int, width: int) -> tuple[int, ...]:
        within = (1, width * channels, channels) if self.channels_last else (height * width, width, 1)
        return tuple(step * self.item_bytes for step in (channels * height * width, *within))


@dataclass(frozen=True)
class KernelConfig:
    """An algorithm, and its sizes. One that is 0 is chosen to suit the problem."""

    names = ("gemm", "stem", "fft", "depthwise", "toeplitz", "cudnn")

    algorithm: str = "gemm"
    # fft: the side of a transform. depthwise and toeplitz: the side of a block's square of outputs.
    tile: int = 0
    # gemm, stem, depthwise and toeplitz: a block's output channels and, but for stem, its warps.
    channels: int = 0
    warps: int = 0
    # gemm and stem: multiply with `wgmma` on a GPU that has it.
    wgmma: bool = True
    # fft: the most memory that a call may take for spectra.
    scratch_mib: int = 1024
    # cudnn: hand it an NCHW layer as channels-last, which our own kernel converts from and to.
    transpose: bool = False

    def __post_init__(self) -> None:
        check_field_types(self)
        check_choice("algorithm", self.algorithm, self.names)
        if min(self.tile, self.channels, self.warps, self.scratch_mib) < 0:
            raise ValueError(f"no size may be negative, got {self}")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def check_needs(config: KernelConfig, problem: Problem, needs: dict[str, bool]) -> None:
    for need, holds in needs.items():
        if not holds:
            raise ValueError(f"{config.algorithm} needs {need}, got {problem}")


def bucket(problem: Problem) -> Problem:
    return dataclasses.replace(problem, batch=power_of_two_at_least(problem.batch), activation="none")
