"""How long a config takes. The figures are fitted to sweeps on Hopper; see docs/tuning.md."""

from collections.abc import Mapping

from ....runtime.device import Device
from ....runtime.family import ceil_div, round_up, soft_maximum
from .config import KernelConfig, Problem

_COST = {
    # A scheduler's cycles for 1024 weights: decoding, then for each 8 tokens the products and their operands.
    "decode": 74.8,
    "product": 23.2,
    "operands": 317,
    "wgmma": 31.7,
    "wgmma product": 11.5,
    # Its cycles for each stage, each KiB that is copied, and each warp's start and final sums.
    "stage": 13.3,
    "copy": 0.593,
    "warp": 65.4,
    "sums": 1.07,
    # Fractions: for too few warps to hide latencies, and for blocks that start early and double up.
    "stalls": 1.02,
    "doubling": 0.0195,
    "wgmma doubling": 0.342,
    # Microseconds: for each MB from memory and from L2, each KiB that a warp copies, and a round trip.
    "memory": 0.274,
    "L2": 0.069,
    "copy warp": 0.0303,
    "round trip": 0.916,
    # Microseconds that nothing hides.
    "start": 0.823,
    "first KiB": 0.00485,
    "last stage": 0.249,
    "cluster": 0.276,
    "cluster block": 0.203,
    "arranging": 1.06,
    "alone": 0.88,
    "wave": 0.598,
    # dense: microseconds for the launches, each MB of weights, and each GFLOP.
    "dense start": 6.0,
    "dense memory": 1.28,
    "dense GFLOP": 1.24,
}

# For each count of tokens, the configs that the heuristic chooses among, and a correction to each one's
# estimate. A key is the tile, then stages, split_k and wgmma.
SHORTLISTS: dict[int, dict[tuple[tuple[int, int, int, int, int], int, int, bool], float]] = {
    1: {
        ((16, 1, 4, 1, 1024), 6, 1, False): 1.04,
        ((16, 1, 8, 2, 1024), 4, 1, False): 1.0,
        ((16, 3, 4, 2, 512), 6, 1, False): 0.99,
        ((32, 1, 4, 2, 1024), 2, 1, False): 0.98,
        ((32, 1, 8, 4, 1024), 4, 1, False): 0.98,
        ((32, 2, 2, 2, 256), 2, 1, False): 1.0,
    },
    16: {
        ((16, 1, 8, 2, 1024), 2, 1, False): 1.02,
        ((16, 1, 8, 2, 1024), 2, 2, False): 1.0,
        ((16, 3, 4, 2, 512), 6, 1, False): 0.97,
        ((16, 12, 1, 4, 256), 4, 1, True): 0.99,
        ((32, 1, 4, 2, 512), 2, 1, False): 0.98,
        ((32, 1, 8, 4, 1024), 2, 2, False): 1.0,
        ((32, 1, 8, 4, 1024), 4, 1, False): 0.98,
        ((32, 2, 2, 2, 256), 2, 1, False): 1.0,
        ((32, 2, 4, 2, 512), 3, 1, False): 0.99,
        ((32, 2, 8, 4, 1024), 3, 1, False): 0.97,
    },
    32: {
        ((16, 4, 2, 2, 256), 4, 4, True): 1.0,
        ((16, 4, 2, 2, 256), 6, 4, True): 1.0,
        ((16, 4, 4, 4, 512), 4, 1, True): 0.95,
        ((16, 4, 4, 4, 512), 4, 2, True): 1.04,
        ((16, 8, 2, 4, 256), 4, 1, True): 0.97,
        ((16, 12, 1, 4, 256), 4, 1, True): 0.99,
        ((16, 12, 1, 4, 256), 4, 4, True): 0.98,
        ((16, 16, 1, 4, 256), 2, 1, True): 1.0,
        ((32, 1, 4, 4, 512), 2, 2, False): 0.98,
    },
    64: {
        ((16, 4, 1, 2, 256), 2, 1, True): 1.0,
        ((16, 4, 2, 2, 256), 4, 1, True): 0.98,
        ((16, 4, 2, 2, 256), 5, 2, True): 1.01,
        ((16, 4, 2, 2, 256), 5, 4, True): 1.0,
        ((16, 8, 1, 2, 256), 2, 1, True): 1.01,
        ((16, 8, 1, 2, 256), 2, 2, True): 0.99,
        ((16, 8, 2, 4, 256), 4, 1, True): 0.98,
        ((16, 12, 1, 4, 256), 3, 1, True): 1.0,
        ((16, 12, 1, 4, 256), 3, 2, True): 1.01,
        ((16, 12, 1, 4, 256), 3, 4, True): 1.0,
        ((32, 1, 4, 4, 512), 3, 2, False): 1.0,
    },
}


def usable_sms(split: int, device: Device) -> int:
    """Clusters of more than two blocks can't use every SM of a GPC."""
    return device.sm_count if split <= 2 else device.sm_count * 10 // 11


def stage_cycles(config: KernelConfig, active: int, cost: Mapping[str, float]) -> float:
    """Of an SM that has so many `active` warps multiplying."""
    octets = ceil_div(config.tokens, 8)
    if config.wgmma:
        cycles = cost["decode"] + cost["wgmma"] + cost["wgmma product"] * octets
    else:
        cycles = cost["decode"] + octets * (cost["product"] + cost["operands"] / config.warp_rows)
    return config.rows * config.stage_k / 4096 * cycles * round_up(active, 4) / active


def microseconds(config: KernelConfig, problem: Problem, device: Device) -> float:
    tokens, n, k, cost = problem.tokens, problem.n, problem.k, _COST
    weight_mb = n * k * 9 / 16e6
    if config.dense:
        product = max(cost["dense GFLOP"] * 2 * tokens * n * k / 1e9, cost["memory"] * 2 * n * k / 1e6)
        return cost["dense start"] + cost["dense memory"] * weight_mb + product

    row_tiles, token_tiles = ceil_div(n, config.rows), ceil_div(tokens, config.tokens)
    sms = usable_sms(config.split_k, device)
    blocks = ceil_div(row_tiles * token_tiles * config.split_k, sms)  # On the busiest SM.
    resident, stages = (
        config.resident_blocks(device.shared_bytes),
        ceil_div(k, config.stage_k * config.split_k),
    )
    if config.wgmma and not problem.aligned:
        # Its registers aren't rationed.
        resident = min(resident, max(config.blocks_by_registers(24), 1))
    warps, octets = config.row_warps * config.k_warps, ceil_div(config.tokens, 8)
    waves, active, stage_kib = (
        ceil_div(blocks, resident),
        min(blocks, resident) * warps,
        config.stage_bytes / 1024,
    )

    stage = stage_cycles(config, active, cost)
    block = stages * (stage + cost["stage"] + cost["copy"] * stage_kib)
    block += warps * (cost["warp"] + cost["sums"] * octets * config.warp_rows)
    load = blocks + (resident > blocks) * cost["wgmma doubling" if config.wgmma else "doubling"]
    copied_kib = stage_kib - config.wgmma * config.x_bytes / 1024
    limits = (
        load * block * (1 + cost["stalls"] / active) / 1800,
        cost["memory"] * weight_mb,
        cost["L2"] * (token_tiles * weight_mb + row_tiles * 2 * tokens * k / 1e6),
        cost["copy warp"] * waves * stages * copied_kib / config.copy_warps,
        cost["round trip"] * waves * stages / (config.stages - 0.6),
    )
    fixed = cost["start"] + cost["first KiB"] * stage_kib + cost["last stage"] * stage / 1800
    fixed += (config.split_k > 1) * (cost["cluster"] + cost["cluster block"] * config.split_k * waves)
    fixed += cost["arranging"] * config.wgmma + cost["alone" if resident == 1 else "wave"] * waves
    return fixed + soft_maximum(*limits)
