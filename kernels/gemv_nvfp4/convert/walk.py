"""What the conversion kernels share: finding a thread's units, and the launch."""

from typing import Any, NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int64, Uint32, cute

from ...primitives import memory, overlap
from ...primitives.ptx import divide, example_geometry, minimum
from .geometry import THREADS, UNITS_PER_THREAD, Geometry


class Addresses(NamedTuple):
    dense: Int64
    data: Int64
    scales: Int64
    global_scale: Int64


class Unit(NamedTuple):
    """One past the end of its matrix repeats the last, so that loads need no test."""

    row: Addresses
    column: Uint32
    exists: Boolean

    def at(self, name: str, nbytes: int) -> Int64:
        return memory.advance(getattr(self.row, name), self.column, nbytes)


def thread_units(at: Addresses, geometry: Geometry, block: Uint32, kernel: str) -> list[Unit]:
    count = UNITS_PER_THREAD[kernel]
    matrix = divide(block, geometry.matrix_multiplier, geometry.matrix_shift)
    first = (block - matrix * Uint32(geometry.matrix_blocks)) * (THREADS * count) + Uint32(
        cute.arch.thread_idx()[0]
    )
    units = []
    for wanted in (first + i * THREADS for i in range(count)):
        index = minimum(wanted, Uint32(geometry.matrix_units - 1))
        row = divide(index, geometry.row_multiplier, geometry.row_shift)
        starts = Addresses._make(
            base
            + Int64(matrix) * getattr(geometry, f"{name}_matrix")
            + Int64(row) * getattr(geometry, f"{name}_row")
            for name, base in at._asdict().items()
        )
        units.append(Unit(starts, index - row * Uint32(geometry.row_units), index == wanted))
    return units


def launcher(kernel: Any, arch: str) -> tuple[Any, tuple[Any, ...]]:
    @cute.jit
    def launch(
        dense: Int64, data: Int64, scales: Int64, global_scale: Int64, geometry: Geometry, stream: CUstream
    ) -> None:
        kernel(Addresses(dense, data, scales, global_scale), geometry).launch(
            grid=[geometry.blocks], block=[THREADS], stream=stream, use_pdl=overlap.supported(arch)
        )

    return launch, (*(Int64(0) for _ in Addresses._fields), example_geometry(Geometry))
