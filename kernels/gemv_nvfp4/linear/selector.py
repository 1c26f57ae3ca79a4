"""The linear layer's heuristic, and the configs that the tuner tries."""

import dataclasses
import functools
from collections.abc import Iterator

from ....runtime.device import Device, capability
from ....runtime.family import ceil_div
from .config import KernelConfig, Problem

# Up to here results must come from exact weights, which rules out `dense`.
EXACT_TOKENS = 64
# Past here only `dense` is considered, since its scratch memory doesn't grow with the tokens.
_FUSED_TOKENS = 1024

# Tiles are (warp_rows, row_warps, k_warps, copy_warps, stage_k). The heuristic chooses among the first
# list of each pair, which keeps the compiled kernels few; the tuner tries both.
_FEW_TOKENS = (
    [(16, 1, 8, 2, 1024), (32, 1, 4, 2, 512), (32, 1, 4, 2, 1024), (32, 1, 8, 4, 1024), (32, 2, 4, 2, 512)],
    [
        (16, 1, 4, 1, 1024),
        (16, 2, 8, 4, 1024),
        (64, 1, 4, 2, 512),
        (32, 2, 8, 4, 1024),
        # These share out rows that a power of two would leave unevenly on the SMs.
        (16, 5, 4, 4, 512),
        (32, 3, 4, 4, 512),
        (16, 3, 8, 4, 1024),
        (16, 3, 4, 2, 512),
        (16, 4, 4, 4, 512),
        (16, 7, 4, 4, 512),
        (32, 4, 4, 4, 512),
        (32, 5, 2, 4, 512),
        (32, 7, 2, 4, 512),
        (32, 9, 2, 4, 256),
    ],
)
_MANY_TOKENS = ([(32, 1, 4, 4, 512), (32, 2, 2, 4, 256)], [(32, 2, 4, 4, 512), (32, 3, 4, 4, 512)])
_WGMMA = (
    [(16, 4, 2, 2, 256), (16, 4, 4, 4, 512), (16, 8, 1, 2, 256), (16, 16, 1, 4, 256)],
    [(16, 8, 2, 4, 256), (32, 4, 2, 4, 256), (32, 8, 1, 4, 256), (16, 12, 1, 4, 256)],
)


def _splits(base: KernelConfig, device: Device, tuning: bool) -> tuple[int, ...]:
    if capability(device.arch) < 90:
        return (1,)
    if base.rows < 32:
        return (1, 2)
    return (1, 2, 4, 3) if tuning else (1, 2, 4)


@functools.cache
def _configs(tokens: int, device: Device, tuning: bool) -> list[KernelConfig]:
    def tiles(lists: tuple[list[tuple[int, int, int, int, int]], ...], wgmma: bool) -> Iterator[KernelConfig]:
        for tile in lists[0] + lists[1] * tuning:
            yield KernelConfig(tokens, *tile, wgmma=wgmma)

    bases = list(tiles(_FEW_TOKENS if tokens <= 16 else _MANY_TOKENS, wgmma=False))
    if device.arch == "sm_90a" and tokens >= (16 if tuning else 32):
        bases += tiles(_WGMMA, wgmma=True)
    configs = []
    for base in bases:
        quarter, half, whole = (
            (device.shared_bytes // parts - 1100 - 8 * base.rows) // base.stage_bytes for parts in (4, 2, 1)
        )
        if base.wgmma:
            depths = [min(half, 4), min(whole, 6)]
        else:  # Half of the shared memory lets the next kernel move in beside this one.
            depths = [min(half, 4), min(quarter, 4)] if half >= 2 else [min(whole, 4)]
        for stages in dict.fromkeys(depths + [min(depth, 6) for depth in (quarter, half, whole) if tuning]):
            configs += [
                dataclasses.replace(
                    base, stages=stages, split_k=split, prefetch_k=min(stages, 4) * base.stage_k
                )
                for split in _splits(base, device, tuning)
                if stages >= 2
            ]
    return configs


def _microseconds(config: KernelConfig, problem: Problem, device: Device) -> float:
    """An estimate that only has to rank configs. Its constants are fitted to the tuned layers on an H200."""
    tokens, n, k = problem.tokens, problem.n, problem.k
    weight_bytes = n * k * 9 / 16
    if config.dense:
        product = max(2 * tokens * n * k / 650e6, 2 * n * k / 2.8e6)
        # It is the safer choice, so a fused kernel must be well ahead.
        return 0.8 * ((weight_bytes + 2 * n * k) / 2.6e6 + product + 5)

    row_tiles, token_tiles = ceil_div(n, config.rows), ceil_div(tokens, config.tokens)
    # Larger clusters can't use every SM of a GPC.
    sms = device.sm_count if config.split_k <= 2 else device.sm_count * 10 // 11
    blocks_per_sm = ceil_div(row_tiles * token_tiles * config.split_k, sms)
    slice_k = config.stage_k * ceil_div(k, config.stage_k * config.split_k)
    warps, octets = config.row_warps * config.k_warps, ceil_div(config.tokens, 8)
    resident = config.resident_blocks(device.shared_bytes)

    # A scheduler's cycles for 1024 weights: decoding, then the products and fetching their activations.
    cycles = 85 + (31 + 9 * octets if config.wgmma else octets * (17 + 320 / config.warp_rows))
    stages = slice_k // config.stage_k
    block = config.rows * slice_k / 4096 * cycles + 36 * stages
    block += warps * 160 * (1 + octets * config.warp_rows / 128)  # Starting, and adding up at the end.
    stalls = 1 + 1.8 / (min(blocks_per_sm, resident) * warps)
    # Starting early, behind the small first launch, blocks double up wherever there is room.
    load = blocks_per_sm + 0.5 * (config.wgmma and resident > blocks_per_sm)
    compute = load * block * stalls / 1800
    bandwidth = max(weight_bytes / 3.1e6, (token_tiles * weight_bytes + row_tiles * 2 * tokens * k) / 9.3e6)
    round_trips = ceil_div(blocks_per_sm, resident) * stages / (config.stages - 0.6)  # Of about 1 us each.
    fixed = 0.85 + 0.6 * (config.split_k > 1) + 1.0 * config.wgmma + 0.5 * (resident == 1) * blocks_per_sm
    return float((compute**4 + bandwidth**4 + round_trips**4) ** 0.25 + fixed)


def _ranked(problem: Problem, device: Device, tuning: bool) -> list[tuple[float, KernelConfig]]:
    tokens = next((size for size in (1, 4, 8, 16, 32) if problem.tokens <= size), 64)
    configs = _configs(tokens, device, tuning) if problem.tokens <= _FUSED_TOKENS else []
    configs = configs + [KernelConfig(dense=True)] * (problem.tokens > EXACT_TOKENS)
    return sorted(((_microseconds(c, problem, device), c) for c in configs), key=lambda pair: pair[0])


def heuristic(problem: Problem, device: Device) -> KernelConfig:
    return _ranked(problem, device, tuning=False)[0][1]


def candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    ranked = _ranked(problem, device, tuning=True)
    promising = [config for time, config in ranked if config.dense or time <= 1.4 * ranked[0][0] + 1]
    unprefetched = [dataclasses.replace(config, prefetch_k=0) for config in promising]
    return list(dict.fromkeys([heuristic(problem, device), *promising, *unprefetched]))
