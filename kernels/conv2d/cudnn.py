"""Hands the call to cuDNN, for the wide layers on which it is near the hardware's limit."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...runtime.compiler import KernelSpec
from ...runtime.device import Device
from ...runtime.family import round_up
from .config import KernelConfig, Problem
from .reference import Settings

_IN_PLACE = {"relu": torch.ops.aten.relu_, "silu": torch.ops.aten.silu_, "gelu": torch.ops.aten.gelu_}


def complete(config: KernelConfig, problem: Problem) -> KernelConfig:
    return config


def variants(problem: Problem, device: Device) -> list[KernelConfig]:
    return [KernelConfig("cudnn")]


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    """It takes any problem."""


def microseconds(config: KernelConfig, problem: Problem, device: Device) -> float:
    p = problem
    inputs, outputs = p.in_channels // p.groups, p.out_channels // p.groups
    moving = sum(p.traffic) / 2.4e6
    if inputs == 1 and p.groups > 1:
        return 3 + 1.5 * moving + p.pixels * p.out_channels * p.terms / 6e6
    products = p.pixels * p.groups * round_up(outputs, 16) * round_up(inputs, 16) * p.kernel_h * p.kernel_w
    if p.dtype == "f32":
        return 4 + moving + products / 20e6
    # It converts to channels-last and back.
    return 2 + max(moving, products / 330e6) + (not p.channels_last) * (4 + 2 * moving)


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    return []


def plan(problem: Problem, config: KernelConfig, weight: Tensor, bias: Tensor | None) -> Callable[..., None]:
    p = problem
    stride, dilation = (p.stride_h, p.stride_w), (p.dilation_h, p.dilation_w)
    settings = Settings(stride, (p.padding_h, p.padding_w), dilation, p.groups, p.activation)
    sizes = settings.side_padding, stride, dilation, p.groups
    shape, strides = (p.batch, p.out_channels, *p.out_size), [step // p.item_bytes for step in p.out_strides]
    convolve, activate = torch.ops.aten.cudnn_convolution.out, _IN_PLACE.get(p.activation)

    def fill(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        # torch tells the format from the result's strides, also from those of dimensions of size 1.
        x, out = x if x.dim() == 4 else x[None], out.as_strided(shape, strides)
        # Deterministic and without TF32, for this call alone. Autotuning syncs, so it is the user's choice.
        convolve(
            settings.pad_unevenly(x), weight, *sizes, torch.backends.cudnn.benchmark, True, False, out=out
        )
        if bias is not None:
            out.add_(bias.view(-1, 1, 1))
        if activate is not None:
            activate(out)

    return fill
