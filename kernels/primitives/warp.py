"""What the 32 lanes of a warp do together. All of them must take part."""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Int64, Uint32, cute

from ...runtime.device import WARP
from .ptx import asm, asm_many, count_bits, minimum, pick


def _collective(code: str, kind: Any, *operands: Any) -> Any:
    return asm_many(code, [kind], *operands, volatile=True)[0]


def from_lane(value: Any, lane: Uint32 | int) -> Any:
    if isinstance(value, Int64):
        low, high = (Int64(from_lane(Uint32(half), lane)) for half in (value, value >> 32))
        return high << 32 | low
    return _collective("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", type(value), value, lane)


def reduce(operation: str, value: Uint32) -> Uint32:
    """`operation` is as PTX spells it, such as "add.u32" or "or.b32"."""
    return _collective(f"redux.sync.{operation} $0, $1, -1;", Uint32, value)


def running_sum(value: Uint32, lane: Uint32) -> Uint32:
    """Of the lanes up to this one, included."""
    for distance in (1, 2, 4, 8, 16):
        value += pick(lane >= distance, from_lane(value, lane - distance), 0)
    return value


def count_equals(value: Uint32) -> tuple[Uint32, Uint32]:
    """How many lanes before this one have its value, and how many in all."""
    equals = _collective("match.any.sync.b32 $0, $1, -1;", Uint32, value)
    earlier = equals & asm("mov.u32 $0, %lanemask_lt;", Uint32)
    return count_bits(earlier), count_bits(equals)


@cute.jit
def last_at_most(
    value_of: cutlass.Constexpr[Callable[[Uint32], Uint32]], count: Uint32, limit: Uint32
) -> Uint32:
    """The last index below `count` whose ascending value is at most `limit`, or 0. Each lane tries one."""
    lane, first = Uint32(cute.arch.lane_idx()), Uint32(0)
    while count > 1:
        step = (count + WARP - 1) // WARP | 1  # Odd, to spread over the banks of shared memory.
        fits = value_of(first + minimum(lane * step, count - 1)) <= limit
        skipped = reduce("max.u32", pick(fits & (lane * step < count), lane * step, 0))
        first, count = first + skipped, minimum(step, count - skipped)
    return first
