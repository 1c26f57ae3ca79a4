"""The kernels' view of their tensors, and loads and stores of floats."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32

from ...runtime.arguments import ITEM_BYTES
from ..primitives import floats, memory
from ..primitives.ptx import pick
from ..primitives.threads import NONE, index
from .config import VECTOR_BYTES
from .geometry import Geometry

# By token, and then by channel.
Values = list[list[Float32]]


class Tensors(NamedTuple):
    """Addresses, 0 for what a call doesn't have."""

    x: Int64
    weight: Int64
    bias: Int64
    y: Int64
    old: Int64
    new: Int64
    positions: Int64
    slots: Int64
    flags: Int64
    dy: Int64

    @classmethod
    def of(cls, **addresses: Int64) -> "Tensors":
        return cls._make(addresses.get(name, Int64(0)) for name in cls._fields)


class View(NamedTuple):
    """A (rows, channels, tokens) tensor, from one row and channel on."""

    address: Int64
    channel: Int64
    token: Int64

    def at(self, token: Int32 | Uint32 | int, channel: int = 0) -> Int64:
        return self.address + Int64(token) * self.token + channel * self.channel


def view(at: Tensors, name: str, row: Uint32, channel: Uint32, g: Geometry) -> View:
    row_step, *steps = (getattr(g, f"{name}_{dim}") for dim in ("row", "channel", "token"))
    return View(getattr(at, name) + Int64(row) * row_step + Int64(channel) * steps[0], *steps)


class Fetched(NamedTuple):
    """Loads that may still be on their way. Only `values` waits for them."""

    accesses: list[list[Uint32]]
    items: int
    dtype: str

    def values(self) -> list[Float32]:
        return [x for words in self.accesses for x in floats.from_words(words, self.dtype)[: self.items]]


def _items_in_access(count: int, dtype: str) -> int:
    return math.gcd(VECTOR_BYTES // ITEM_BYTES[dtype], count)


def fetch(addresses: Sequence[Int64], count: int, dtype: str, where: Boolean | None = None) -> Fetched:
    """`count` items from each address, which is aligned as if such runs filled an array."""
    items, size = _items_in_access(count, dtype), ITEM_BYTES[dtype]
    starts = [address + i * size for address in addresses for i in range(0, count, items)]
    return Fetched([memory.load(start, items * size, where=where) for start in starts], items, dtype)


def store(address: Int64, values: Sequence[Float32], dtype: str, where: Boolean | None = None) -> None:
    items, size = _items_in_access(len(values), dtype), ITEM_BYTES[dtype]
    for i in range(0, len(values), items):
        memory.store(address + i * size, floats.to_words(values[i : i + items], dtype), items * size, where)


def slot_of(at: Tensors, sequence: Uint32, g: Geometry, wanted: Boolean | bool = True) -> Uint32:
    """NONE for padding."""
    given = at.slots != 0
    slot = pick(given, index(at.slots, g.slot_index, sequence, given & wanted), sequence)
    return pick((slot < Uint32(g.slots)) & ~(given & (Int64(slot) == g.pad_slot)), slot, NONE)
