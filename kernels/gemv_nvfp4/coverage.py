"""The kernels that the NVFP4 ops compile ahead of time."""

import itertools
from collections.abc import Iterator

from ...runtime.choices import BOOLS, Choices, sizes
from ...runtime.compiler import KernelSpec
from . import launch
from .config import Problem
from .convert import launch as convert_launch
from .experts import launch as experts_launch
from .experts.config import Problem as ExpertsProblem
from .experts.reference import ACTIVATIONS
from .linear import launch as linear_launch
from .linear import selector as linear_selector
from .linear.config import Problem as LinearProblem


def _halves(choices: Choices) -> list[str]:
    return [dtype for dtype in choices.dtypes if dtype != "f32"]


def gemv(choices: Choices) -> Iterator[KernelSpec]:
    problems = (
        Problem(m, chunks * (32 if aligned else 16), batch, swizzled, aligned)
        for m, chunks in itertools.product([*sizes(2**19), 5, 10, 20], [*sizes(2**13), 5, 10, 20, 40])
        for batch, swizzled, aligned in itertools.product((1, 5, 600), BOOLS, BOOLS)
    )
    for problem, config in choices.of(launch.FAMILY, problems):
        yield from launch.kernels(problem, config)


def convert(choices: Choices) -> Iterator[KernelSpec]:
    # The later steps of `amax` read fp32.
    return (spec for spec in convert_launch.KERNELS if spec.args[0] in {*choices.dtypes, "f32"})


def linear(choices: Choices) -> Iterator[KernelSpec]:
    for dtype, aligned in itertools.product(_halves(choices), BOOLS):
        for config in linear_selector.choosable(choices.device):
            yield from linear_launch.kernels(LinearProblem(1, 64, 64, dtype, aligned), config)
    for problem, config in choices.in_tables(linear_launch.FAMILY):
        yield from linear_launch.kernels(problem, config)


def _experts(choices: Choices, topks: tuple[int, ...]) -> Iterator[KernelSpec]:
    problems = (
        ExpertsProblem(tokens, experts, n, k, dtype, aligned, topk)
        for tokens, experts, topk in itertools.product([*sizes(128), 65, 512], (2, 8, 32, 1024), topks)
        for n, k in itertools.product((64, 256, 1024, 1280), (256, 1024, 2048, 4096, 8192, 16384))
        for dtype, aligned in itertools.product(_halves(choices), BOOLS)
    )
    for problem, config in choices.of(experts_launch.FAMILY, problems):
        if (problem.topk > 0) == (topks[0] > 0):
            for activation, weights in itertools.product(ACTIVATIONS, ("f32", problem.dtype)):
                yield from experts_launch.kernels(problem, config, activation, weights)


def grouped_linear(choices: Choices) -> Iterator[KernelSpec]:
    return _experts(choices, (0,))


def moe_mlp(choices: Choices) -> Iterator[KernelSpec]:
    """But for those of dispatch and combine."""
    return _experts(choices, (1, 2, 4, 16))
