"""How many blocks a product has, and how they are kept evenly spread over the SMs.

A kernel that starts early fills whichever SMs have room, and its blocks' shares of the work are fixed. So a
block asks for enough shared memory that no SM can take more than its part of them.
"""

from typing import NamedTuple

from ....runtime.device import Device
from ....runtime.family import ceil_div
from ..linear.estimate import usable_sms
from .config import Problem, Product

_GPC_SMS = 16


class Grid(NamedTuple):
    blocks: int
    # On the busiest SM, at once or in waves.
    load: int
    shared_bytes: int


def _clusters(split: int, load: int, device: Device) -> int:
    """How many surely fit. One of more than two blocks lies within a GPC, and GPCs differ in size."""
    if split <= 2:
        return device.sm_count * load // split
    whole, rest = divmod(usable_sms(split, device), _GPC_SMS)
    return whole * (_GPC_SMS * load // split) + rest * load // split


def grid(product: Product, problem: Problem, device: Device) -> Grid:
    config, resident = product.config, product.resident_blocks(problem, device)
    row_tiles = ceil_div(product.shape(problem)[0], config.rows)
    if product.end == "combined":
        blocks = row_tiles * config.split_k
        load = ceil_div(blocks, device.sm_count)
        while _clusters(config.split_k, load, device) < row_tiles:
            load += 1
    else:
        blocks = min(product.most_tasks(problem) * row_tiles, resident * device.sm_count)
        load = ceil_div(blocks, device.sm_count)
    return Grid(blocks, load, max(product.shared_bytes(problem), (device.shared_bytes + 1024) // (load + 1)))
