"""The experts' heuristic, and the configs that the tuner tries."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from ....runtime.device import Device, capability
from ....runtime.family import ceil_div
from ..linear.config import KernelConfig
from .config import Problem, check, products

# Tiles are (warp_rows, row_warps, k_warps, copy_warps, stage_k). The heuristic takes the first that is legal.
# With little K or many tokens it prefers this one, which shares a tile's fixed work among more rows.
_TALL = (32, 2, 2, 2, 256)
_FEW_TOKENS = [
    (32, 1, 4, 2, 512),
    (32, 2, 4, 2, 512),
    _TALL,
    (16, 2, 4, 2, 512),
    (32, 1, 8, 4, 1024),
    (16, 4, 2, 2, 256),
    (32, 4, 2, 4, 256),
    (32, 2, 8, 4, 1024),
]
_MANY_TOKENS = [(32, 2, 2, 4, 256), (32, 1, 2, 2, 256)]
_WGMMA = [(16, 8, 1, 2, 256), (16, 12, 1, 4, 256), (16, 4, 2, 2, 256), (32, 8, 1, 4, 256)]


def _tile_tokens(problem: Problem) -> int:
    average = problem.rows / problem.experts
    if problem.routed:
        # Under expert parallelism most choices are other ranks', so the average may be far too high.
        return 1 if problem.tokens == 1 else 4 if problem.tokens <= 4 else 8 if average <= 8 else 16
    return next((size for size in (8, 16, 32) if average <= 0.75 * size), 64)


def _configs(problem: Problem, device: Device, tokens: int, depths: Iterable[int]) -> Iterator[KernelConfig]:
    wgmma = device.arch == "sm_90a" and not problem.routed and tokens > 16
    tiles = [(tile, True) for tile in _WGMMA * wgmma]
    usual = _FEW_TOKENS if tokens <= 16 else _MANY_TOKENS
    if problem.routed and (problem.n < 1024 or tokens == 16):
        usual = [_TALL, *usual]
    tiles += [(tile, False) for tile in dict.fromkeys(usual)]
    for (tile, wgmma), stages in itertools.product(tiles, depths):
        config = KernelConfig(tokens, *tile, stages, wgmma=wgmma, prefetch_k=1024 * problem.routed)
        if _is_legal(config, problem, device):
            yield config


def _is_legal(config: KernelConfig, problem: Problem, device: Device) -> bool:
    try:
        check(config, problem, device)
    except ValueError:
        return False
    return True


def _splits(config: KernelConfig, problem: Problem, device: Device) -> list[KernelConfig]:
    """From the least split that fills the GPU with the down product's blocks."""
    if not problem.routed or capability(device.arch) < 90:
        return [config]
    down = products(problem, config)[1]
    wanted = 0.85 * device.sm_count * min(down.resident_blocks(problem, device), 4)
    least = min(wanted / ceil_div(problem.k, down.tile_rows), problem.rows, 8)
    return [dataclasses.replace(config, split_k=split) for split in (1, 2, 4, 8) if split >= least]


def heuristic(problem: Problem, device: Device) -> KernelConfig:
    tokens = _tile_tokens(problem)
    depths = (4, 3, 2) if tokens == 1 else (3, 2)
    config = next(itertools.chain(*(_configs(problem, device, size, depths) for size in (tokens, 8))))
    return _splits(config, problem, device)[0]


def candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    tokens = _tile_tokens(problem)
    sizes = {tokens, max(tokens // 2, 8)} if tokens > 4 else {tokens}
    bases = [config for size in sorted(sizes) for config in _configs(problem, device, size, (2, 3, 4))]
    found = [config for base in bases for config in _splits(base, problem, device)[:2]]
    return list(dict.fromkeys([heuristic(problem, device), *found]))
