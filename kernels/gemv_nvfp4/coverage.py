"""The kernels that the NVFP4 ops compile ahead of time."""

import itertools
from collections.abc import Iterator

from ...runtime.choices import BOOLS, Choices, sizes
from ...runtime.compiler import KernelSpec
from . import launch
from .config import Problem
from .convert import launch as convert_launch
from .experts import launch as experts_launch
from .experts import selector as experts_selector
from .experts.config import ROUTED_TOKENS, Product
from .experts.config import Problem as ExpertsProblem
from .experts.reference import ACTIVATIONS
from .linear import launch as linear_launch
from .linear import selector as linear_selector
from .linear.config import KernelConfig as LinearConfig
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


def _experts(
    choices: Choices, topk: int, kinds: list[tuple[int, str, list[LinearConfig]]]
) -> Iterator[KernelSpec]:
    """`kinds` has a count of tokens, and an end with its shortlist."""
    products = [
        Product.of(ExpertsProblem(tokens, 1, 64, 64, dtype, aligned, topk), config, end)
        for dtype, aligned in itertools.product(_halves(choices), BOOLS)
        for tokens, end, configs in kinds
        for config in (*configs, experts_selector.SMALLEST)
        if config.shared_bytes <= choices.device.shared_bytes
        if choices.device.arch == "sm_90a" or not config.wgmma
    ]
    for problem, config in choices.in_tables(experts_launch.FAMILY):
        if bool(problem.topk) == bool(topk):
            products += experts_selector.products(problem, config)
    for product, activation in itertools.product(products, ACTIVATIONS):
        for weights in ("f32", product.dtype):
            yield from experts_launch.product_kernels(product.with_options(activation, weights))


def grouped_linear(choices: Choices) -> Iterator[KernelSpec]:
    return _experts(choices, 0, [(1, "rows", experts_selector.GROUPED)])


def moe_mlp(choices: Choices) -> Iterator[KernelSpec]:
    """But for those of dispatch and combine."""
    routed = [(1, "gated", experts_selector.GATED), (1, "combined", experts_selector.COMBINED)]
    dispatched = [(ROUTED_TOKENS + 1, end, experts_selector.GROUPED) for end in ("gated", "rows")]
    return _experts(choices, 1, routed + dispatched)
