"""NVFP4 to floats: the exact product of value and scale, times the global scale in fp32, rounded."""

from typing import Any

import cutlass
from cutlass import Uint32, cute

from ...primitives import floats, memory, nvfp4, overlap
from ...primitives.ptx import as_bits, as_float
from .geometry import Geometry
from .walk import Addresses, Unit, launcher, thread_units


def _load(unit: Unit) -> list[Uint32]:
    return [
        *memory.load(unit.at("data", 4), 4, streaming=True),
        *memory.load(memory.advance(unit.row.scales, unit.column // 2, 1), 1),
        *memory.load(unit.row.global_scale, 4),
    ]


def _decode(nibbles: Uint32, scale: Uint32, global_scale: Uint32, dtype: str, arch: str) -> list[Uint32]:
    pairs = nvfp4.scaled_pairs(nibbles, nvfp4.pair_scales(scale, "f16", arch)[0], "f16")
    exact = [
        floats.multiply(pair, floats.power_of_two(nvfp4.PAIR_EXPONENT["f16"], "f16"), "f16") for pair in pairs
    ]
    halves = [floats.unpack(pair, "f16") for pair in exact]
    values = [halves[i % 4][i // 4] * as_float(global_scale) for i in range(8)]
    if dtype == "f32":
        return [as_bits(value) for value in values]
    return [floats.pack(values[i], values[i + 1], dtype) for i in range(0, 8, 2)]


def build(arch: str, dtype: str) -> tuple[Any, tuple[Any, ...]]:
    @cute.kernel
    def dequantize_nvfp4(at: Addresses, geometry: Geometry) -> None:
        units = thread_units(at, geometry, Uint32(cute.arch.block_idx()[0]), "dequantize")
        overlap.await_inputs(arch)
        overlap.release_next(arch)
        loaded = [_load(unit) for unit in units]
        for i in cutlass.range_constexpr(len(units)):
            nibbles, scale, global_scale = loaded[i]
            words = _decode(nibbles, scale, global_scale, dtype, arch)
            target = units[i].at("dense", 4 * len(words))
            if units[i].exists:
                for j in cutlass.range_constexpr(0, len(words), 4):
                    memory.store(target + 4 * j, words[j : j + 4], 16)

    return launcher(dequantize_nvfp4, arch)
