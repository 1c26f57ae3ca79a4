"""cuDNN convolves. Our own kernel adds the bias, activates, and can spare cuDNN its slower conversions."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....runtime.arguments import ITEM_BYTES, is_aligned
from ....runtime.compiler import KernelSpec
from ....runtime.device import Device
from ....runtime.family import ceil_div, divisor, round_up, soft_maximum
from ....runtime.launch import Launcher, addresses
from ..config import KernelConfig, Problem, check_needs
from ..reference import Settings

THREADS = 128

# Microseconds.
_COST = {
    "start": 3.85,
    "converting": 7.54,
    "transposing": 4.99,
    # For each MB.
    "memory": 0.255,
    "thin memory": 1.09,
    "fp32 memory": 2.05,
    "converted": 0.657,
    "transposed": 0.428,
    "odd transposed": 0.545,
    # For each billion products, by the kind of layer.
    "wide": 3.71,
    "narrow": 6.48,
    "grouped": 7.5,
    "thin": 23.5,
    "fp32": 43.6,
    "fp32 3x3": 74.7,
    "small depthwise": 115,
    "large depthwise": 900,
    "planar depthwise": 236,
    # For each term or tap of a sum, which a small layer works through one after another.
    "term": 0.00207,
    "thin tap": 0.204,
    "fp32 term": 0.0392,
}


class Move(NamedTuple):
    """What the relayout kernel is compiled for. A thread has `bundle` channels of `run` pixels."""

    dtype: str
    bundle: int
    run: int
    from_last: bool
    to_last: bool
    # None also leaves out the bias.
    activation: str | None


class Geometry(NamedTuple):
    blocks: int
    image_blocks: int  # A `divisor`, as are the next two.
    # Adjacent threads count through these two, and then through the rest of the bundles.
    near_bundles: int
    runs: int
    channels: int
    pixels: int
    bias_stride: int


class _Relayout:
    def __init__(
        self,
        dtype: str,
        shape: tuple[int, ...],
        from_last: bool,
        to_last: bool,
        activation: str | None = None,
    ) -> None:
        self.images, self.channels, self.pixels = shape[0], shape[1], math.prod(shape[2:])
        bundle, run = (math.gcd(16 // ITEM_BYTES[dtype], size) for size in (self.channels, self.pixels))
        if from_last and to_last:
            run = math.gcd(run, 2)
        self.bundles, self.runs = self.channels // bundle, self.pixels // run
        # A warp's accesses should be long on both sides.
        self.near = (1, math.gcd(self.bundles, 8 if run == 8 else 4), self.bundles)[from_last + to_last]
        move = Move(dtype, bundle, run, from_last, to_last, activation)
        self.kernel = KernelSpec("conv2d.cudnn.relayout", (move,))

    def launcher(self, device: torch.device, bias: Tensor | None = None) -> Launcher:
        """It takes the addresses of the source, the bias and the target."""
        blocks = ceil_div(self.bundles * self.runs, THREADS)
        sizes = (
            self.images * blocks,
            *map(divisor, (blocks, self.near, self.runs)),
            self.channels,
            self.pixels,
        )
        bias_stride = 0 if bias is None else bias.stride(0) * bias.itemsize
        return Launcher(self.kernel, device, Geometry._make((*sizes, bias_stride)))


def _shapes(p: Problem) -> list[tuple[int, int, int, int]]:
    """Of the result, the input and the weight."""
    return [
        (p.batch, p.out_channels, *p.out_size),
        (p.batch, p.in_channels, p.height, p.width),
        (p.out_channels, p.in_channels // p.groups, p.kernel_h, p.kernel_w),
    ]


def _relayouts(p: Problem, config: KernelConfig) -> list[_Relayout]:
    """In the order of `_shapes`. Only `transpose` has the last two."""
    result, *inputs = _shapes(p)
    finish = _Relayout(p.dtype, result, p.channels_last or config.transpose, p.channels_last, p.activation)
    return [finish, *(_Relayout(p.dtype, shape, False, True) for shape in inputs if config.transpose)]


def complete(config: KernelConfig, problem: Problem) -> KernelConfig:
    return dataclasses.replace(config, transpose=config.transpose and not problem.channels_last)


def variants(problem: Problem, device: Device) -> list[KernelConfig]:
    # Only cuDNN's tensor-core kernels want channels-last.
    converts = not problem.channels_last and problem.item_bytes == 2
    return [KernelConfig("cudnn", transpose=transpose) for transpose in (False, True)[: 1 + converts]]


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    items = max(each.bundles * each.runs + THREADS for each in _relayouts(problem, config))
    check_needs(config, problem, {"fewer than 2**31 elements in an image": items < 2**31})


def microseconds(config: KernelConfig, problem: Problem, device: Device) -> float:
    p, cost = problem, _COST
    inputs, outputs, taps = p.in_channels // p.groups, p.out_channels // p.groups, p.kernel_h * p.kernel_w
    mb, planar = sum(p.traffic) / 1e6, not (p.channels_last or config.transpose)
    products = p.pixels * p.groups * round_up(outputs, 16) * round_up(inputs, 8) * taps / 1e9
    if inputs == 1 and p.groups > 1:
        kind = "planar" if planar else "large" if taps > 49 else "small"
        time = cost["memory"] * mb + cost[f"{kind} depthwise"] * p.pixels * p.out_channels * (taps + 4) / 1e9
    elif p.dtype == "f32":
        kind = "fp32 3x3" if (p.kernel_h, p.kernel_w, p.stride_h) == (3, 3, 1) else "fp32"
        time = soft_maximum(cost["fp32 memory"] * mb, cost[kind] * products, cost["fp32 term"] * p.terms)
    else:
        if inputs % 8 or outputs % 8:
            limits = cost["thin memory"] * mb, cost["thin"] * products, cost["thin tap"] * taps
        else:
            # Its tiles are at least this large, unless it packs several groups into one.
            padding = round_up(outputs, 64) * round_up(inputs, 32) / (round_up(outputs, 16) * inputs)
            rate = cost["wide" if min(inputs, outputs) >= 128 else "narrow"] * padding
            limits = (
                cost["memory"] * mb,
                (rate if p.groups == 1 else cost["grouped"]) * products,
                cost["term"] * p.terms,
            )
        time = soft_maximum(*limits)
        # It converts to channels-last and back, unless the layer is a plain matrix product.
        if planar and not (taps == p.stride_h == p.stride_w == 1 and p.height * p.width % 8 == 0):
            time += cost["converting"] + cost["converted"] * mb
    if config.transpose:
        time += (
            cost["transposing"]
            + cost["transposed" if p.out_size[0] * p.out_size[1] % 4 == 0 else "odd transposed"] * mb
        )
    return cost["start"] + time


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    return [each.kernel for each in _relayouts(problem, config)]


def plan(problem: Problem, config: KernelConfig, weight: Tensor, bias: Tensor | None) -> Callable[..., None]:
    p, device = problem, weight.device
    stride, dilation = (p.stride_h, p.stride_w), (p.dilation_h, p.dilation_w)
    settings = Settings(stride, (p.padding_h, p.padding_w), dilation, p.groups, p.activation)
    sizes = settings.side_padding, stride, dilation, p.groups
    shapes, (finishing, *conversions) = _shapes(p), _relayouts(p, config)
    wanted = config.transpose or bias is not None or p.activation != "none"
    finish = finishing.launcher(device, bias) if wanted else None
    convolve = torch.ops.aten.cudnn_convolution.out

    def fill_from(x: Tensor, weight: Tensor, bias: Tensor | None, sums: Tensor, out: Tensor) -> None:
        # Deterministic and without TF32, for this call alone. Autotuning syncs, so it is the user's choice.
        convolve(
            settings.pad_unevenly(x), weight, *sizes, torch.backends.cudnn.benchmark, True, False, out=sums
        )
        if finish is not None:
            finish(*addresses(sums, bias, out))

    strides = [step // p.item_bytes for step in p.out_strides]

    def fill(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        # torch tells the format from the result's strides, also from those of dimensions of size 1.
        fill_from(x if x.dim() == 4 else x[None], weight, bias, out.as_strided(shapes[0], strides), out)

    if not config.transpose:
        return fill

    new_sums, new_x, new_weight = (
        functools.partial(
            torch.empty, shape, dtype=weight.dtype, device=device, memory_format=torch.channels_last
        )
        for shape in shapes
    )
    convert_x = conversions[0].launcher(device)
    # torch copies any other weight that isn't channels-last already.
    planar = weight.is_contiguous() and not weight.is_contiguous(memory_format=torch.channels_last)
    convert_weight = conversions[1].launcher(device) if planar and is_aligned(weight, 16, 4) else None

    def converted(tensor: Tensor, new: Callable[[], Tensor], convert: Launcher) -> Tensor:
        result = new()
        convert(*addresses(tensor, None, result))
        return result

    def fill_transposed(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        if convert_weight is not None:
            weight = converted(weight, new_weight, convert_weight)
        fill_from(converted(x, new_x, convert_x), weight, bias, new_sums(), out)

    return fill_transposed
