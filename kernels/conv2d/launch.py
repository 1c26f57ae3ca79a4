"""From a convolution's tensors to its launches."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ...runtime.arguments import PTX_TYPES, is_aligned
from ...runtime.compiler import KernelSpec
from ...runtime.device import cuda_device
from ...runtime.family import KernelFamily
from ...runtime.launch import Launcher, addresses
from ...runtime.selection import select
from . import selector
from .config import KernelConfig, Problem, bucket
from .reference import Settings


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    return selector.ALGORITHMS[config.algorithm].kernels(problem, selector.complete(config, problem))


FAMILY = KernelFamily(
    name="conv2d",
    problem_type=Problem,
    config_type=KernelConfig,
    shipped_tables=Path(__file__).with_name("tuning"),
    bucket=bucket,
    check=selector.check,
    heuristic=selector.heuristic,
    candidates=selector.candidates,
    kernels=kernels,
)


def batched(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 4 else tensor[None]


def memory_format(x: Tensor) -> torch.memory_format:
    x = batched(x)
    # torch's suggestion is misled by the stride of a batch of one.
    if not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last):
        return torch.channels_last
    return suggest_memory_format(x)


def problem_of(x: Tensor, weight: Tensor, settings: Settings) -> Problem:
    batch, channels, height, width = batched(x).shape
    return Problem(
        batch,
        channels,
        weight.shape[0],
        height,
        width,
        weight.shape[2],
        weight.shape[3],
        PTX_TYPES[x.dtype],
        memory_format(x) == torch.channels_last,
        *settings.stride,
        *settings.padding,
        *settings.dilation,
        settings.groups,
        settings.activation,
    )


def plan(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    settings: Settings,
    config: KernelConfig | None,
) -> Callable[..., None] | None:
    """The `Prepared.fill` for every call whose arguments are laid out as these. No size may be 0."""
    problem, layout = problem_of(x, weight, settings), memory_format(x)
    config = selector.complete(select(FAMILY, problem, cuda_device(x.device.index), config).config, problem)

    def is_ready(tensor: Tensor) -> bool:
        return batched(tensor).is_contiguous(memory_format=layout) and is_aligned(tensor, 16, tensor.dim())

    if not is_ready(out):
        return None
    fill = selector.ALGORITHMS[config.algorithm].plan(problem, config, weight, bias)
    if is_ready(x):
        return fill

    def from_a_copy(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        tensors = batched(x).clone(memory_format=layout), weight, bias, batched(out)
        fill(*(addresses(*tensors) if isinstance(fill, Launcher) else tensors))

    return from_a_copy
