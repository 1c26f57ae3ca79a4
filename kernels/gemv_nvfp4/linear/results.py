"""From a tile's partial sums in shared memory to its results, four rows of one token at a time."""

import cutlass
from cutlass import Float32, Int64, Uint32, cute

from ...primitives import floats, memory, nvfp4, shared
from ...primitives.ptx import as_bits, as_float
from .config import KernelConfig


def _add_parts(
    sums: list[Float32], at: Uint32, parts: int, config: KernelConfig, rank: Uint32 | None
) -> list[Float32]:
    """Those of this block, or of the cluster's block `rank`."""
    for turn in range(parts):
        part = shared.load(at + turn * config.tokens * config.sum_pitch, 16, cluster_rank=rank)
        sums = [total + as_float(word) for total, word in zip(sums, part, strict=True)]
    return sums


@cute.jit
def totals(
    at: Uint32, parts: cutlass.Constexpr[int], config: cutlass.Constexpr[KernelConfig]
) -> list[Float32]:
    """Of so many parts in each block of the cluster. Every launch adds them in this same order."""
    sums = [Float32(0.0)] * 4
    if cutlass.const_expr(config.split_k == 1):
        sums = _add_parts(sums, at, parts, config, None)
    else:
        # Eight loads at a time hide the latency, and more would spill.
        for rank in cutlass.range(config.split_k, unroll=max(1, 8 // parts)):
            sums = _add_parts(sums, at, parts, config, Uint32(rank))
    return sums


def keep_factors(at: Uint32, global_scale: Uint32, bias: Uint32, dtype: str) -> None:
    shared.store(at, [global_scale, as_bits(floats.unpack(bias, dtype)[0])])


def restored(total: Float32, global_scale: Float32, dtype: str) -> Float32:
    return total * global_scale * Float32(2.0 ** nvfp4.PAIR_EXPONENT[dtype])


def scaled(sums: list[Float32], factors: Uint32, dtype: str) -> list[Float32]:
    values = []
    for i, total in enumerate(sums):
        scale, bias = map(as_float, shared.load(factors + 8 * i, 8))
        values.append(restored(total, scale, dtype) + bias)
    return values


@cute.jit
def store(
    target: Int64,
    values: list[Float32],
    dtype: cutlass.Constexpr[str],
    row: Uint32,
    rows: Uint32,
    step: Int64,
) -> None:
    """`row` is the first one's, among the tile's `rows`, which lie `step` bytes apart."""
    pairs = floats.to_words(values, dtype)
    if (row + 4 <= rows) & (target & 7 == 0) & (step == 2):
        memory.store(target, pairs, 8)
    else:
        for i in cutlass.range_constexpr(4):
            if row + i < rows:
                memory.store(target + i * step, [pairs[i // 2] >> (i % 2 * 16)], 2)
