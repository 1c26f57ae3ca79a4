"""The heuristics of the three kernels, and the configs that the tuner tries."""

import dataclasses
import itertools

from ...runtime.device import WARP, Device
from ...runtime.family import ceil_div
from .config import KernelConfig, Problem, vector_items


def _channels(problem: Problem, most: int, weights: int = 32) -> int:
    """A thread keeps all of its channels' weights in registers."""
    fitting = 1 << max(weights // problem.width, 1).bit_length() - 1
    return min(most, problem.vector, fitting)


def _tile(problem: Problem, device: Device, config: KernelConfig) -> KernelConfig:
    """Smaller, if the problem would otherwise leave SMs short of threads."""
    while config.channels > 1 + (problem.layout == "last") and (
        problem.tokens * problem.channels < config.channels * config.tokens * 512 * device.sm_count
    ):
        config = dataclasses.replace(config, channels=config.channels // 2)
    return config


def _unique(first: KernelConfig, others: list[KernelConfig]) -> list[KernelConfig]:
    return list(dict.fromkeys([first, *others]))


def forward_heuristic(problem: Problem, device: Device) -> KernelConfig:
    if problem.layout != "last":
        return _tile(problem, device, KernelConfig(_channels(problem, 2), vector_items(problem.dtype)))
    channels = _channels(problem, 4)
    return _tile(problem, device, KernelConfig(channels, 16 if channels == 1 else 8))


def forward_candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    if problem.layout == "last":
        tiles = [
            (_channels(problem, c), t) for c, t in ((8, 4), (8, 8), (4, 4), (4, 8), (4, 16), (2, 8), (2, 16))
        ]
        blocks = [(4, 1), (4, 4), (8, 1), (2, 2)]
    else:
        tiles = [(_channels(problem, c), vector_items(problem.dtype)) for c in (1, 2, 4)]
        blocks = [(2, 1), (4, 1), (8, 1)]
    found = [KernelConfig(*t, *b, p) for t, b, p in itertools.product(tiles, blocks, (True, False))]
    return _unique(forward_heuristic(problem, device), found)


def update_heuristic(problem: Problem, device: Device) -> KernelConfig:
    return _tile(problem, device, KernelConfig(_channels(problem, 1 if problem.layout == "ragged" else 4), 1))


def update_candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    choices = itertools.product((1, 2, 4, 8), (2, 4, 8), (True, False))
    found = [KernelConfig(_channels(problem, c), 1, warps, 1, prefetch) for c, warps, prefetch in choices]
    return _unique(update_heuristic(problem, device), found)


def backward_heuristic(problem: Problem, device: Device) -> KernelConfig:
    if problem.layout != "last":
        return KernelConfig(1, vector_items(problem.dtype))
    return KernelConfig(_channels(problem, vector_items(problem.dtype) // 2, 16), 8)


def backward_candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    if problem.layout == "last":
        tiles = [(_channels(problem, c, 16), t) for c, t in ((4, 8), (4, 12), (2, 8), (2, 16))]
        blocks = [(4, 1), (4, 4), (2, 2)]
    else:
        tiles = [(_channels(problem, c, 16), vector_items(problem.dtype)) for c in (1, 2, 4)]
        blocks = [(2, 1), (4, 1), (8, 1)]
    found = [KernelConfig(*t, *b, steps=s) for t, b, s in itertools.product(tiles, blocks, (0, 2, 4, 8, 16))]
    return _unique(backward_heuristic(problem, device), found)


def backward_steps(tiles: int, groups: int, layout: str, device: Device) -> int:
    """`tiles` are those of one group. More steps make fewer parts to add up, but a longer tail."""
    steps = ceil_div(tiles * groups, 1024 * device.sm_count)
    if layout == "last":
        return min(steps, 32)
    # Equal shares of a warp's turns.
    turns = ceil_div(tiles, WARP)
    return ceil_div(turns, ceil_div(turns, min(steps, 8)))
