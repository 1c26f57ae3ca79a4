"""The experts' heuristic, the down product's tile, and the configs that the tuner tries."""

import dataclasses
import functools
import math

from ....runtime.device import TYPICAL_DEVICES, Device, capability
from ..linear import config as linear
from ..linear.config import MAX_SPLIT, KernelConfig
from .config import ROUTED_TOKENS, Problem, Product
from .estimate import microseconds


def _shortlist(
    tiles: dict[tuple[int, int, int, int, int], dict[int, int]], wgmma: bool = False
) -> list[KernelConfig]:
    """From (warp_rows, row_warps, k_warps, copy_warps, stage_k) to each count of tokens' stages."""
    return [
        KernelConfig(tokens, *tile, stages, wgmma=wgmma)
        for tile, depths in tiles.items()
        for tokens, stages in depths.items()
    ]


# For each kind of product, few enough to compile them all ahead of time.
GATED = _shortlist(
    {
        (32, 1, 8, 4, 1024): {1: 3},
        (32, 1, 4, 2, 1024): {1: 3, 4: 3, 8: 3, 16: 2},
        (32, 1, 4, 1, 512): {1: 4, 4: 4, 8: 3},
        (32, 2, 2, 2, 512): {8: 3, 16: 2},
        (32, 2, 2, 1, 256): {4: 5},
        (32, 4, 2, 4, 256): {8: 3, 16: 3, 32: 3},
    }
)
COMBINED = _shortlist(
    {
        (32, 1, 4, 2, 1024): {1: 3, 4: 3, 8: 2, 16: 2},
        (16, 1, 4, 1, 512): {1: 4, 4: 4, 8: 3},
        (32, 2, 2, 2, 512): {8: 3, 16: 2},
        (32, 2, 2, 2, 256): {1: 5, 4: 5, 8: 3, 16: 3},
        (32, 4, 1, 2, 256): {8: 3},
        (32, 4, 2, 4, 256): {32: 3},
    }
)
GROUPED = _shortlist(
    {
        (32, 1, 4, 2, 1024): {8: 3},
        (16, 1, 4, 1, 512): {8: 3},
        (32, 1, 2, 2, 256): {32: 3},
        (32, 2, 2, 2, 256): {8: 3, 16: 3},
        (32, 4, 1, 2, 256): {8: 2},
        (32, 4, 1, 4, 256): {32: 2},
    }
) + _shortlist({(16, 8, 1, 2, 256): {64: 3, 128: 2}, (16, 12, 1, 4, 256): {128: 2}}, wgmma=True)
# For either product, where thousands of experts' schedule leaves room for none of those.
SMALLEST = KernelConfig(8, 16, 1, 2, 1, 256, 2)

_LEAST_SHARED_BYTES = min(device.shared_bytes for device in TYPICAL_DEVICES.values())


@functools.cache
def _split(config: KernelConfig, split: int) -> KernelConfig:
    return dataclasses.replace(config, split_k=split, prefetch_k=0)


def _cost(product: Product, problem: Problem, device: Device) -> float:
    """Under expert parallelism most ids are other ranks', which nothing tells."""
    time = functools.partial(microseconds, [product], problem, device)
    if not problem.routed:
        return time()
    # Few whole layers have under topk**2 experts, so those are probably one rank's.
    chance = 0.9 if problem.experts < problem.topk**2 else 0.1
    return (1 - chance) * math.log(time()) + chance * math.log(time(share=0.25))


def _grouped(wgmma: bool) -> list[KernelConfig]:
    return [config for config in GROUPED if wgmma or not config.wgmma]


def _suited(configs: list[KernelConfig], problem: Problem) -> list[KernelConfig]:
    if not problem.routed:
        return configs
    # The smallest tile that holds all tokens, and any smaller that has a whole tensor-core product.
    enough = min((c.tokens for c in configs if c.tokens >= problem.tokens), default=ROUTED_TOKENS)
    return [c for c in configs if min(enough, 8) <= c.tokens <= enough]


def _ranked(
    configs: list[KernelConfig], end: str, split: int, problem: Problem, device: Device, room: int
) -> list[Product]:
    """Those that need at most `room` bytes of shared memory, the best first."""
    found = [Product.of(problem, _split(config, split), end) for config in _suited(configs, problem)]
    fitting = [product for product in found if product.shared_bytes(problem) <= room]
    fitting.sort(key=lambda product: _cost(product, problem, device))
    return fitting or [Product.of(problem, _split(SMALLEST, split), end)]


@functools.lru_cache(maxsize=1024)
def _down(problem: Problem, split: int, wgmma: bool, shared_bytes: int) -> Product:
    """The same on every card, so that a config alone names its kernels."""
    configs, end = (COMBINED, "combined") if problem.routed else (_grouped(wgmma), "rows")
    return _ranked(configs, end, split, problem, TYPICAL_DEVICES["sm_90a"], shared_bytes)[0]


def _first_end(problem: Problem) -> str:
    return "gated" if problem.topk else "rows"


def products(problem: Problem, config: KernelConfig) -> list[Product]:
    """A layer's two, or else the one. The second needs no more of the card than the first."""
    first = Product.of(problem, _split(config, 1), _first_end(problem))
    if problem.topk == 0:
        return [first]
    large = first.shared_bytes(problem) > _LEAST_SHARED_BYTES
    room = max(
        first.shared_bytes(problem), TYPICAL_DEVICES["sm_80"].shared_bytes if large else _LEAST_SHARED_BYTES
    )
    return [first, _down(problem, config.split_k, config.wgmma, room)]


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    if config.dense:
        raise ValueError("dense must be False for experts")
    if config.split_k > 1 and not (problem.routed and capability(device.arch) >= 90):
        raise ValueError(f"split_k must be 1 but for moe_mlp of up to {ROUTED_TOKENS} tokens, from sm_90 on")
    if config.wgmma and problem.routed:
        raise ValueError(f"wgmma needs more than {ROUTED_TOKENS} tokens, got {problem.tokens}")
    linear.check(config, problem.of_one_expert(), device)
    needed = max(product.shared_bytes(problem) for product in products(problem, config))
    if needed > device.shared_bytes:
        raise ValueError(f"config needs {needed} bytes of shared memory, and there are {device.shared_bytes}")


def _first_tiles(problem: Problem, device: Device) -> list[KernelConfig]:
    configs = GATED if problem.routed else _grouped(device.arch == "sm_90a")
    ranked = _ranked(configs, _first_end(problem), 1, problem, device, device.shared_bytes)
    return [product.config for product in ranked]


def _splits(config: KernelConfig, problem: Problem, device: Device) -> list[KernelConfig]:
    """The best first."""
    most = min(MAX_SPLIT, problem.rows) if problem.routed and capability(device.arch) >= 90 else 1
    configs = [_split(config, split) for split in range(1, max(most, 1) + 1)]
    return sorted(configs, key=lambda each: _cost(products(problem, each)[-1], problem, device))


def heuristic(problem: Problem, device: Device) -> KernelConfig:
    config = _splits(_first_tiles(problem, device)[0], problem, device)[0]
    check(config, problem, device)
    return config


def candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    return [config for tile in _first_tiles(problem, device) for config in _splits(tile, problem, device)]
