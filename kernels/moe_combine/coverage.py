"""The kernels that dispatch and combine compile ahead of time. No config changes a combine's."""

import itertools
from collections.abc import Iterator

from ...runtime.choices import BOOLS, Choices
from ...runtime.compiler import KernelSpec
from ...runtime.device import capability
from . import launch_combine, launch_dispatch
from .config import KernelConfig, Problem
from .ranks import launch as ranks

_TOPKS = range(1, 17)
# Of rows that are whole vectors, and then of their scales.
_UNITS = [(16,), *((16, unit) for unit in (1, 2, 4, 8, 16))]


def dispatch(choices: Choices, ranked: bool = False) -> Iterator[KernelSpec]:
    for units, count_first, scatters in itertools.product(_UNITS, BOOLS, BOOLS):
        config = KernelConfig(count_first=count_first, scatter_warps=int(scatters))
        yield from filter(None, launch_dispatch.steps(units, config, ranked))


def combine(choices: Choices, ranked: bool = False) -> Iterator[KernelSpec]:
    for dtype, topk, fp8 in itertools.product(choices.dtypes, _TOPKS, _fp8_or_not(choices)):
        problem = Problem(1, 128, topk, "e4m3" if fp8 else dtype)
        for weights, residual in itertools.product((None, "f32", dtype), (None, dtype)):
            terms = launch_combine.sum_of(problem, 8, dtype, weights, residual, scaled=fp8, ranked=ranked)
            yield launch_combine.spec(terms)


def expert_parallel(choices: Choices) -> Iterator[KernelSpec]:
    yield from (*dispatch(choices, True), *combine(choices, True), *map(ranks.token_offer, _UNITS))
    for dtype, fp8 in itertools.product(choices.dtypes, _fp8_or_not(choices)):
        yield ranks.row_offer(16, dtype, 128 * fp8)


def _fp8_or_not(choices: Choices) -> tuple[bool, ...]:
    return BOOLS if capability(choices.device.arch) >= 89 else (False,)
