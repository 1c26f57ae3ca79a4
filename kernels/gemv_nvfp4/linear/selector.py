"""The linear layer's heuristic, and the configs that the tuner tries."""

import dataclasses
import functools

from ....runtime.device import Device, capability
from .config import KernelConfig, Problem
from .estimate import SHORTLISTS, microseconds

# Up to here results must come from exact weights, which rules out `dense`.
EXACT_TOKENS = 64
# Past here only `dense` is considered, since its scratch memory doesn't grow with the tokens.
_FUSED_TOKENS = 1024
_TILE_TOKENS = (1, 4, 8, 16, 32, 64)
# A small layer has up to so many weights, counting them once for each tile of tokens.
_SMALL = 5e7

# The heuristic prefetches weights up to this size. The tuner tries both ways.
_PREFETCHED_BYTES = 12e6

# Tiles are (warp_rows, row_warps, k_warps, copy_warps, stage_k). Those with an odd count of warps share
# out rows that a power of two would leave unevenly on the SMs.
_FEW_TOKENS = [
    *[(16, 1, 4, 1, 1024), (16, 1, 8, 2, 1024), (16, 2, 8, 4, 1024), (16, 3, 4, 2, 512), (16, 3, 8, 4, 1024)],
    *[(16, 4, 4, 4, 512), (16, 5, 4, 4, 512), (32, 1, 4, 2, 512), (32, 1, 4, 2, 1024), (32, 1, 8, 4, 1024)],
    *[(32, 2, 4, 2, 512), (32, 2, 8, 4, 1024), (32, 3, 4, 4, 512), (32, 4, 4, 4, 512), (32, 5, 2, 4, 512)],
    *[(32, 7, 2, 4, 512), (32, 9, 2, 4, 256), (32, 2, 2, 2, 256), (32, 4, 1, 2, 256)],
]
_MANY_TOKENS = [(32, 1, 4, 4, 512), (32, 2, 2, 4, 256), (32, 2, 4, 4, 512)]
_WGMMA = [
    (16, 4, 1, 2, 256),
    *[(16, 4, 2, 2, 256), (16, 4, 4, 4, 512), (16, 8, 1, 2, 256), (16, 8, 2, 4, 256), (16, 12, 1, 4, 256)],
    *[(16, 16, 1, 4, 256), (32, 4, 2, 4, 256), (32, 8, 1, 4, 256)],
]
# As in SHORTLISTS. A layer with few rows, such as a router, reaches most SMs only by sharing out K.
_THIN = {((16, 1, 8, 2, 1024), 3, split, False): 1.05 for split in (4, 8)}


@functools.cache
def _all_configs(tokens: int, device: Device) -> list[KernelConfig]:
    bases = [KernelConfig(tokens, *tile) for tile in (_FEW_TOKENS if tokens <= 16 else _MANY_TOKENS)]
    if device.arch == "sm_90a" and tokens >= 16:
        bases += [KernelConfig(tokens, *tile, wgmma=True) for tile in _WGMMA]
    configs = []
    for base in bases:
        # A part of the shared memory lets other blocks, or the next kernel's, move in beside this one.
        depths = [_most_stages(base, device.shared_bytes // parts) for parts in (4, 2, 1)]
        splits = (1,) if capability(device.arch) < 90 else (1, 2) if base.rows < 32 else (1, 2, 3, 4)
        configs += [
            dataclasses.replace(base, stages=stages, split_k=split)
            for stages in sorted({min(depth, most) for depth in depths for most in (4, 6)})
            for split in splits
            if stages >= 2
        ]
    return configs


def _most_stages(config: KernelConfig, shared_bytes: int) -> int:
    return (shared_bytes - 1100 - 8 * config.rows) // config.stage_bytes


def _fitting(config: KernelConfig, device: Device) -> KernelConfig:
    return dataclasses.replace(config, stages=min(config.stages, _most_stages(config, device.shared_bytes)))


@functools.cache
def _usual_configs(tokens: int, device: Device) -> dict[KernelConfig, float]:
    """What the heuristic chooses among, which keeps the compiled kernels few, with each one's correction."""
    if device.arch != "sm_90a":
        small = [c for c in _all_configs(tokens, device) if c.rows in (16, 32, 64) and c.threads <= 384]
        return {config: 1.0 for config in small if config.stages <= 4 and config.split_k <= 2}
    listed = SHORTLISTS[1 if tokens <= 8 else tokens] | (_THIN if tokens <= 16 else {})
    return {
        _fitting(KernelConfig(tokens, *tile, stages, split, wgmma=wgmma), device): factor
        for (tile, stages, split, wgmma), factor in listed.items()
    }


def choosable(device: Device) -> list[KernelConfig]:
    """All that the heuristic can return, but for `prefetch_k`."""
    return [KernelConfig(dense=True), *(c for tokens in _TILE_TOKENS for c in _usual_configs(tokens, device))]


def _ranked(problem: Problem, device: Device, tuning: bool) -> list[tuple[float, KernelConfig]]:
    tokens = next((size for size in _TILE_TOKENS if problem.tokens <= size), _TILE_TOKENS[-1])
    factors = dict.fromkeys(_all_configs(tokens, device), 1.0) if tuning else {}
    # Smaller tiles of tokens spread a small layer over more SMs, and need no arranging.
    smaller = [size for size in (8, 16, 32) if size < tokens and tokens > 16]
    for size in (
        tokens,
        *(size for size in smaller if problem.tokens * problem.n * problem.k <= _SMALL * size),
    ):
        factors = _usual_configs(size, device) | factors
    choices = list(factors.items()) if problem.tokens <= _FUSED_TOKENS else []
    # It is the safer choice, so a fused kernel must be well ahead.
    choices += [(KernelConfig(dense=True), 0.9)] * (problem.tokens > EXACT_TOKENS)
    timed = [(factor * microseconds(config, problem, device), config) for config, factor in choices]
    return sorted(timed, key=lambda pair: pair[0])


def _prefetches(problem: Problem) -> bool:
    return problem.n * problem.k * 9 / 16 <= _PREFETCHED_BYTES


def _prefetching(config: KernelConfig) -> KernelConfig:
    return dataclasses.replace(config, prefetch_k=min(config.stages, 4) * config.stage_k * (not config.dense))


def heuristic(problem: Problem, device: Device) -> KernelConfig:
    config = _ranked(problem, device, tuning=False)[0][1]
    return _prefetching(config) if _prefetches(problem) else config


def candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    ranked = _ranked(problem, device, tuning=True)
    promising = [config for time, config in ranked if config.dense or time <= 1.25 * ranked[0][0] + 0.5]
    return list(dict.fromkeys([heuristic(problem, device), *promising, *map(_prefetching, promising)]))
