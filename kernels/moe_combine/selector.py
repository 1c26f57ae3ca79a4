"""The heuristics of dispatch and combine, and the configs that the tuner tries."""

import dataclasses

from ...runtime.device import WARP, Device
from ...runtime.family import ceil_div
from .config import COMBINE_WARPS, DISPATCH_WARPS, KernelConfig, Problem, resident_blocks
from .geometry import PIECE_ACCESSES

# From this many bytes of rows on, a launch that only copies repays its start.
_SCATTERED_BYTES = 80e6


def _dispatch_blocks(problem: Problem, most: int) -> int:
    """A block for each piece, so that few tokens still use many SMs. Other ranks may have any number."""
    gaps = min(problem.tokens * problem.topk, problem.experts) * (problem.align > 1)
    items = (problem.tokens + gaps) * ceil_div(problem.row_bytes, 16 * WARP * PIECE_ACCESSES)
    return most if problem.world > 1 else min(max(items, 1), most)


def dispatch_heuristic(problem: Problem, device: Device) -> KernelConfig:
    pairs = problem.tokens * problem.topk * problem.world
    scatters = problem.world == 1 and pairs * problem.row_bytes > _SCATTERED_BYTES
    warps = 16 if problem.world > 1 or scatters else 8 if pairs <= 1024 else 16 if pairs <= 2048 else 32
    count_first = pairs > (4096 if scatters else 8192)
    return KernelConfig(_dispatch_blocks(problem, device.sm_count), warps, count_first, 2 * scatters)


def dispatch_candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    pairs = problem.tokens * problem.topk * problem.world
    found = [
        KernelConfig(_dispatch_blocks(problem, blocks), warps, count_first)
        for warps in (4, 8, 16, 32)
        for blocks in (device.sm_count, resident_blocks(DISPATCH_WARPS, warps, device))
        for count_first in (False, True)
        if (pairs >= 4096 if count_first else pairs <= 2048 * warps)
    ]
    if problem.world == 1 and pairs * problem.row_bytes > _SCATTERED_BYTES / 8:
        sorts = [config for config in found if config.warps >= 16 and config.blocks <= device.sm_count]
        found += [dataclasses.replace(config, scatter_warps=warps) for config in sorts for warps in (2, 8)]
    return list(dict.fromkeys([dispatch_heuristic(problem, device), *found]))


def combine_heuristic(problem: Problem, device: Device) -> KernelConfig:
    return KernelConfig(0, 4)


def combine_candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    found = [KernelConfig(0, warps) for warps in (1, 2, 4, 8, 16)]
    found.append(KernelConfig(resident_blocks(COMBINE_WARPS, 4, device), 4))
    return list(dict.fromkeys([combine_heuristic(problem, device), *found]))
