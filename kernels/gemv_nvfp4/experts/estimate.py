"""How long the experts' products take. The figures are fitted to sweeps on Hopper; see docs/tuning.md."""

import functools
import math
from collections.abc import Iterable
from statistics import NormalDist

from ....runtime.device import Device
from ....runtime.family import ceil_div, soft_maximum
from ..linear.estimate import stage_cycles
from .config import Problem, Product
from .grid import grid

_COST = {
    # A scheduler's cycles for 1024 weights: decoding, then for each 8 tokens the products and their operands.
    "decode": 55.4,
    "product": 33,
    "operands": 49.2,
    "wgmma": 39.2,
    "wgmma product": 10.6,
    # An SM's cycles for each stage, and for each warp's part in a tile's start and final sums.
    "stage": 65.5,
    "warp": 3.26,
    "sums": 0.367,
    # Fractions: for too few warps to hide latencies, and for each block of an SM that combines.
    "crowding": 0.00808,
    "stalls": 0.294,
    # A warp's time on its own, over its scheduler's.
    "warp's pace": 2.43,
    # Microseconds for each MB from memory, and more for reading 256 columns at a time, aligned or not.
    "memory": 0.35,
    "short reads": 0.0474,
    "split lines": 0.138,
    # Microseconds for each KiB that an SM reads or a warp copies, and for a round trip.
    "SM": 0.0167,
    "copy warp": 0.0422,
    "round trip": 0.519,
    # Microseconds that nothing hides.
    "start": 3.2,
    "first KiB": 0.00689,
    "last stage": 1.17,
    "turn": 0.122,
    "cluster block": 0.113,
    "arranging": 0.511,
    "arranged MB": 0.594,
}


@functools.lru_cache(maxsize=64)
def _tasks(average: float, tokens: int) -> tuple[float, float]:
    """The chance that an expert has rows, and its tasks on average, if rows choose at random."""
    chosen = -math.expm1(-average)
    if average > 3 * tokens:
        return chosen, average / tokens + 0.5
    rows = NormalDist(average, math.sqrt(average))
    return chosen, chosen + sum(1 - rows.cdf(tokens * full + 0.5) for full in range(1, 7))


def _microseconds(product: Product, problem: Problem, rows: float, device: Device) -> float:
    config, cost, (n, k) = product.config, _COST, product.shape(problem)
    chosen, tasks = (problem.experts * each for each in _tasks(rows / problem.experts, config.tokens))
    blocks, load, _ = grid(product, problem, device)
    tiles, stages = math.ceil(tasks) * ceil_div(n, config.rows), ceil_div(k, config.stage_k)
    resident = min(load, product.resident_blocks(problem, device))
    # Tiles in a row, and those of the busiest SM.
    if product.end == "combined":
        own = ceil_div(math.ceil(tasks), config.split_k)
        turns, busiest = own * ceil_div(load, resident), float(own * load)
    else:
        turns = ceil_div(tiles, blocks)
        busiest = (turns * load + ceil_div(tiles, device.sm_count)) / 2
    warps, octets = config.row_warps * config.k_warps, ceil_div(config.tokens, 8)
    active = resident * warps
    stage = stage_cycles(config, active, cost)
    tile = stages * (stage + cost["stage"]) + warps * (
        cost["warp"] + cost["sums"] * octets * config.warp_rows
    )
    weight_kib, x_kib = config.rows * config.stage_k * 9 / 2**14, rows / tasks * config.stage_k / 512
    limits = (
        busiest * tile * (1 + cost["stalls"] / active) / 1800,
        turns * stages * stage * cost["warp's pace"] / warps / 1800,
        (cost["memory"] + cost["split lines" if k % 256 else "short reads"] * 256 / config.stage_k)
        * chosen
        * n
        * k
        * 9
        / 16e6,
        cost["SM"] * busiest * stages * (weight_kib + x_kib),
        cost["copy warp"] * turns * stages * (weight_kib + x_kib * (not config.wgmma)) / config.copy_warps,
        cost["round trip"] * turns * stages / (config.stages - 0.6),
    )
    fixed = cost["start"] + cost["first KiB"] * weight_kib + cost["last stage"] * stage / 1800
    fixed += cost["cluster block"] * config.split_k + cost["turn"] * turns
    if config.wgmma:
        fixed += cost["arranging"] + cost["arranged MB"] * (tasks + problem.experts) * config.tokens * k / 5e5
    return fixed + soft_maximum(*limits) * (1 + cost["crowding"] * load * (product.end == "combined"))


def microseconds(products: Iterable[Product], problem: Problem, device: Device, share: float = 1) -> float:
    """If that `share` of the rows is for these experts."""
    return sum(_microseconds(product, problem, max(share * problem.rows, 1), device) for product in products)
