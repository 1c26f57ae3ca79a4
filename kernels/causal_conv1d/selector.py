"""The heuristics of the three kernels, and the configs that the tuner tries."""

import dataclasses
import itertools

from ...runtime.device import WARP, Device
from ...runtime.family import ceil_div
from .config import KernelConfig, Problem, vector_items
from .geometry import Variant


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
    items = vector_items(problem.dtype)
    if problem.varlen:
        # Each thread finds its tokens' sequences, which pays for more channels than elsewhere.
        last = problem.layout == "last"
        channels = _channels(problem, items if last else 2 if problem.layout == "ragged" else 4)
        most = 16 if last and problem.width <= 4 and problem.silu else 12 if last else 8  # More would spill.
        return KernelConfig(channels, 8, prefetch=False, sm_warps=most)
    if problem.layout != "last":
        wide = problem.layout == "first" and problem.width <= 4
        return _tile(problem, device, KernelConfig(_channels(problem, 4 if wide else 2), items))
    channels = _channels(problem, items // 2, 16)
    # Rows that aren't whole vectors share sectors between warps, which should write them together.
    across = 1 if problem.vector == items else 4
    long = items == 8 and problem.tokens * problem.channels >= 2**15 * device.sm_count
    return _tile(problem, device, KernelConfig(channels, 16 if long else 8, warps_across=across))


def _tiles(
    problem: Problem, with_channels_last: list[tuple[int, int]], weights: int
) -> list[tuple[int, int]]:
    shapes = (
        with_channels_last
        if problem.layout == "last"
        else [(c, vector_items(problem.dtype)) for c in (1, 2, 4)]
    )
    return [(_channels(problem, channels, weights), tokens) for channels, tokens in shapes]


def _blocks(problem: Problem) -> list[tuple[int, int]]:
    return [(2, 1), (4, 1), (4, 4) if problem.layout == "last" else (8, 1)]


def forward_candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    tiles = _tiles(problem, [(8, 8), (4, 8), (4, 16), (2, 8), (2, 16)], 32)
    choices = itertools.product(tiles, _blocks(problem), (True, False), (8, 16, 20))
    found = [KernelConfig(*tile, *block, prefetch, sm_warps=most) for tile, block, prefetch, most in choices]
    return _unique(forward_heuristic(problem, device), found)


def update_heuristic(problem: Problem, device: Device) -> KernelConfig:
    return _tile(problem, device, KernelConfig(_channels(problem, 1 if problem.layout == "ragged" else 4), 1))


def update_candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    choices = itertools.product((1, 2, 4, 8), (2, 4, 8), (True, False))
    found = [KernelConfig(_channels(problem, c), 1, warps, 1, prefetch) for c, warps, prefetch in choices]
    return _unique(update_heuristic(problem, device), found)


def backward_heuristic(problem: Problem, device: Device) -> KernelConfig:
    if problem.layout != "last":
        return KernelConfig(_channels(problem, 2, 8), vector_items(problem.dtype), 2, read_ahead=True)
    # A wider filter would spill.
    most = 16 if problem.width <= 4 else 8
    return KernelConfig(_channels(problem, 2, 16), 2 * vector_items(problem.dtype), sm_warps=most)


def backward_candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    tiles = _tiles(problem, [(4, 8), (2, 8), (2, 16)], 16)
    choices = itertools.product(tiles, _blocks(problem)[:2], (0, 2, 4, 8, 16), (False, True), (8, 16))
    found = [KernelConfig(*tile, *block, True, *rest) for tile, block, *rest in choices]  # type: ignore[arg-type]
    return _unique(backward_heuristic(problem, device), found)


def backward_steps(tiles: int, groups: int, v: Variant, device: Device) -> int:
    """`tiles` are those of one group. More steps make fewer parts to add up, but a longer tail."""
    if v.layout == "last":
        return min(ceil_div(tiles * groups, 512 * device.sm_count), 16)
    steps, turns = ceil_div(tiles * groups, 1024 * device.sm_count), ceil_div(tiles, WARP)
    # Equal shares of a warp's turns.
    return ceil_div(turns, ceil_div(turns, min(steps, 2 if v.dtype == "f32" else 8)))
