"""The largest magnitude in each block's share of a matrix, or the `final` global scale."""

from typing import Any

import cutlass
from cutlass import Float32, Uint32, cute

from ....runtime.device import WARP
from ...primitives import floats, memory, overlap
from ...primitives.ptx import as_bits, as_float, asm_many, pick
from .geometry import NVFP4_MAX, THREADS, Geometry
from .walk import Addresses, launcher, thread_units


def _warp_largest(magnitude: Uint32) -> Uint32:
    """Without their signs, floats sort as their bits do, with NaN last."""
    return asm_many("redux.sync.max.u32 $0, $1, -1;", [Uint32], magnitude, volatile=True)[0]


def build(arch: str, dtype: str, final: bool) -> tuple[Any, tuple[Any, ...]]:
    warps = THREADS // WARP

    @cute.kernel
    def amax(at: Addresses, geometry: Geometry) -> None:
        thread, block = cute.arch.thread_idx()[0], Uint32(cute.arch.block_idx()[0])
        units = thread_units(at, geometry, block, "amax")
        overlap.await_inputs(arch)
        overlap.release_next(arch)
        words = [word for unit in units for word in memory.load(unit.at("dense", 16), 16, streaming=True)]
        cute.arch.sync_warp()
        largest = _warp_largest(as_bits(floats.largest_magnitude(words, dtype)))
        by_warp = cute.make_tensor(cute.arch.alloc_smem(Uint32, warps), warps)
        if thread % WARP == 0:
            by_warp[thread // WARP] = largest
        cute.arch.barrier()
        result = as_float(_warp_largest(Uint32(by_warp[thread % warps])))
        if cutlass.const_expr(final):
            result = floats.divide(result, Float32(NVFP4_MAX))
            result = pick(result == 0, Float32(1), result)
        if thread == 0:
            memory.store(memory.advance(at.global_scale, block, 4), [as_bits(result)], 4)

    return launcher(amax, arch)
