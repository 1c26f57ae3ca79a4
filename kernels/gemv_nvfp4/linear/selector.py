"""The linear layer's heuristic, and the configs that the tuner tries."""

import dataclasses
from collections.abc import Iterator

from ....runtime.device import Device, capability
from ....runtime.family import ceil_div, power_of_two_at_least
from .config import KernelConfig, Problem

_DENSE_TOKENS = 512
_FEW = [(16, 1, 8, 2, 1024), (32, 1, 4, 2, 512), (32, 1, 8, 4, 1024), (32, 2, 4, 2, 512)]
_MANY = [(16, 2, 2, 2, 256), (32, 2, 2, 2, 256), (32, 4, 2, 4, 256)]
_GROUPS = [(16, 4, 2, 2, 256), (32, 4, 2, 4, 256), (16, 16, 1, 4, 256)]


def _shapes(problem: Problem, device: Device) -> Iterator[KernelConfig]:
    tokens = min(power_of_two_at_least(problem.tokens), 64)
    wgmma = tokens > 16 and device.arch == "sm_90a"
    for tile in _GROUPS if wgmma else _FEW if tokens <= 16 else _MANY:
        base = KernelConfig(tokens, *tile, wgmma=wgmma)
        stages = min(3, (device.shared_bytes - 4096) // base.stage_bytes)
        for split in (1, 2, 4) if capability(device.arch) >= 90 else (1,):
            if stages >= 2 and (split == 1 or problem.k >= 2 * split * base.stage_k):
                yield dataclasses.replace(
                    base, stages=stages, split_k=split, prefetch_k=stages * base.stage_k
                )


def _cost(config: KernelConfig, problem: Problem, device: Device) -> float:
    blocks = ceil_div(problem.n, config.rows) * ceil_div(problem.tokens, config.tokens) * config.split_k
    work = (config.rows + config.tokens) * (problem.k / config.split_k + 512)
    return ceil_div(blocks, device.sm_count) * work


def heuristic(problem: Problem, device: Device) -> KernelConfig:
    if problem.tokens > _DENSE_TOKENS:
        return KernelConfig(dense=True)
    return min(_shapes(problem, device), key=lambda config: _cost(config, problem, device))


def candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    return list(dict.fromkeys([heuristic(problem, device), *_shapes(problem, device)]))
