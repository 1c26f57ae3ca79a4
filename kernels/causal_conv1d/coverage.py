"""The kernels that the causal convolutions compile ahead of time."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ...runtime.arguments import PTX_TYPES
from ...runtime.choices import BOOLS, Choices
from ...runtime.compiler import KernelSpec
from ...runtime.family import KernelFamily
from . import families
from .config import KernelConfig, Problem, vector_items
from .geometry import Variant
from .layouts import with_rolling

_WIDTHS = (2, 3, 4)
_DTYPES = {name: dtype for dtype, name in PTX_TYPES.items()}


def _variants(
    choices: Choices, family: KernelFamily[Problem, KernelConfig], varlen: bool = False
) -> Iterator[Variant]:
    """For channels that are a multiple of 32, and weights in x's dtype or in fp32."""
    problems = (
        Problem(1 << shift, 1024, width, dtype, layout, vector, silu, varlen)
        for shift, width, dtype, silu in itertools.product(range(20), _WIDTHS, choices.dtypes, BOOLS)
        for layout, vector in (("last", vector_items(dtype)), ("first", 4), ("ragged", 4))
    )
    found = {
        families.variant_of(
            dataclasses.replace(problem, layout="last") if family is families.UPDATE else problem, config
        )
        for problem, config in choices.of(family, problems)
        if problem.varlen == varlen
    }
    return (v._replace(weights=dtype, bias=dtype) for v in sorted(found) for dtype in (v.dtype, "f32"))


def _states(v: Variant, columns: int) -> list[Tensor]:
    """In x's dtype, with contiguous channels and then with contiguous columns."""
    new = functools.partial(torch.empty, dtype=_DTYPES[v.dtype], device="meta")
    return [new(2, columns, 32).mT, new(2, 32, columns)]


def forward(choices: Choices) -> Iterator[KernelSpec]:
    for v in _variants(choices, families.FORWARD):
        states = _states(v, v.halo)
        variants = [v, v._replace(seq_idx=True), v._replace(history=v.dtype)]
        variants += [with_rolling(v, "shift", states[0], states[0])]
        variants += [with_rolling(variants[2], "shift", initial, states[0]) for initial in states]
        yield from (families.spec("forward", each) for each in variants)


def backward(choices: Choices) -> Iterator[KernelSpec]:
    for v in _variants(choices, families.BACKWARD):
        yield families.totals_kernel(v)
        for each in (v, v._replace(seq_idx=True), v._replace(history=v.dtype)):
            yield families.spec("backward", each)


def varlen(choices: Choices) -> Iterator[KernelSpec]:
    for v in _variants(choices, families.FORWARD, varlen=True):
        for states in _states(v, v.halo):
            packed = v._replace(varlen=True, staged=True)
            yield families.spec("forward", with_rolling(packed, "shift", states, states))


def update(choices: Choices) -> Iterator[KernelSpec]:
    for v, tokens in itertools.product(_variants(choices, families.UPDATE), (1, families.UPDATE_TOKENS)):
        for mode, columns in (("shift", v.halo), ("shift", v.width), ("ring", v.width), ("draft", v.width)):
            for states in _states(v, columns):
                yield families.spec("update", with_rolling(v._replace(tokens=tokens), mode, states, states))
