"""Measures the floor: the time that a plain kernel takes to read and write a number of bytes."""

import functools
from typing import NamedTuple

import torch

from ...runtime.compiler import KernelSpec
from ...runtime.family import ceil_div
from ...runtime.launch import Launcher
from ...runtime.timing import copies_to_evict_l2, graph_us

VECTOR_BYTES = 16
# (threads, vectors per thread). The floor is the best of them.
SHAPES = ((128, 2), (128, 4), (256, 4), (256, 8), (512, 8))
KERNELS = [KernelSpec("floor.move", shape) for shape in SHAPES]


class Geometry(NamedTuple):
    """Counts are in vectors."""

    blocks: int
    reads: int
    reads_per_block: int
    writes: int
    writes_per_block: int


def mover(read_bytes: int, write_bytes: int, shape: tuple[int, int], device: torch.device) -> Launcher:
    reads, writes = ceil_div(read_bytes, VECTOR_BYTES), ceil_div(write_bytes, VECTOR_BYTES)
    blocks = ceil_div(max(reads, writes, 1), shape[0] * shape[1])
    # Whole 128-byte lines for each block.
    reads_per_block, writes_per_block = (8 * ceil_div(count, 8 * blocks) for count in (reads, writes))
    geometry = Geometry(blocks, reads, reads_per_block, writes, writes_per_block)
    return Launcher(KernelSpec("floor.move", shape), device, geometry)


def floor_us(read_bytes: int, write_bytes: int = 0) -> float:
    """On the current device, timed as the ops are."""
    sources = [
        torch.randint(256, (read_bytes + VECTOR_BYTES,), dtype=torch.uint8, device="cuda")
        for _ in range(copies_to_evict_l2(read_bytes + write_bytes))
    ]

    def move(launcher: Launcher, source: torch.Tensor) -> torch.Tensor:
        target = source.new_empty(write_bytes + VECTOR_BYTES)
        launcher(source.data_ptr(), target.data_ptr())
        return target

    launchers = [mover(read_bytes, write_bytes, shape, sources[0].device) for shape in SHAPES]
    return min(graph_us([functools.partial(move, each, source) for source in sources]) for each in launchers)
