"""Reads some 16-byte vectors and writes some, and does nothing else."""

import functools
import operator
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int64, Uint32, cute

from ..primitives import memory
from ..primitives.ptx import example_geometry
from .launch import VECTOR_BYTES, Geometry


def build(arch: str, threads: int, vectors: int) -> tuple[Any, tuple[Any, ...]]:
    @cute.kernel
    def move(source: Int64, target: Int64, geometry: Geometry) -> None:
        thread, block = cute.arch.thread_idx()[0], Int64(cute.arch.block_idx()[0])
        first_read, first_write = block * geometry.reads_per_block, block * geometry.writes_per_block
        reads = cutlass.min(geometry.reads_per_block, geometry.reads - first_read).to(cutlass.Int32)
        writes = cutlass.min(geometry.writes_per_block, geometry.writes - first_write).to(cutlass.Int32)
        source += (first_read + thread) * VECTOR_BYTES
        words = []
        for i in cutlass.range_constexpr(vectors):
            at = source + i * threads * VECTOR_BYTES
            words += memory.load(at, VECTOR_BYTES, streaming=True, where=thread + i * threads < reads)
        digest = functools.reduce(operator.xor, words)
        for i in cutlass.range_constexpr(vectors):
            if thread + i * threads < writes:
                memory.store(target + (first_write + thread + i * threads) * VECTOR_BYTES, [digest] * 4, 16)
        # Loads whose result could reach no store would be compiled away.
        if digest == Uint32(0x5EED5EED):
            memory.store(target, [digest], 4)

    @cute.jit
    def launch(source: Int64, target: Int64, geometry: Geometry, stream: CUstream) -> None:
        move(source, target, geometry).launch(grid=[geometry.blocks], block=[threads], stream=stream)

    return launch, (Int64(0), Int64(0), example_geometry(Geometry))
