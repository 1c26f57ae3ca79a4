"""The arithmetic. Every kernel sums the taps in this one order, so prefill and decoding give equal bits."""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32

from ...runtime.arguments import ITEM_BYTES
from ..primitives import activation, floats, memory
from ..primitives.ptx import pick
from . import views
from .geometry import Variant
from .views import Fetched, Tensors, Values


class Filter(NamedTuple):
    """By channel and then by tap."""

    weights: list[Float32]
    biases: list[Float32]


def _addresses(at: Tensors, channel: Uint32, v: Variant) -> tuple[Int64, Int64]:
    return (
        memory.advance(at.weight, channel, v.width * ITEM_BYTES[v.weights]),
        memory.advance(at.bias, channel, ITEM_BYTES[v.bias]),
    )


def prefetch_filter(at: Tensors, channel: Uint32, v: Variant) -> None:
    weight, bias = _addresses(at, channel, v)
    memory.prefetch_line(weight)
    memory.prefetch_line(bias, at.bias != 0)


def fetch_filter(at: Tensors, channel: Uint32, v: Variant) -> tuple[Fetched, Fetched]:
    def fetch(first: Int64, count: int, dtype: str, where: Boolean | None) -> Fetched:
        if v.spacing == 1:
            return views.fetch([first], v.channels * count, dtype, where)
        step = v.spacing * count * ITEM_BYTES[dtype]
        return views.fetch([first + c * step for c in range(v.channels)], count, dtype, where)

    weight, bias = _addresses(at, channel, v)
    return fetch(weight, v.width, v.weights, None), fetch(bias, 1, v.bias, at.bias != 0)


def filter_of(fetched: tuple[Fetched, Fetched]) -> Filter:
    return Filter(fetched[0].values(), fetched[1].values())


def add_where(counts: Boolean | None, a: Float32, b: Float32, total: Float32) -> Float32:
    """A product that doesn't count leaves no trace, even if it is NaN."""
    added = floats.fma(a, b, total)
    return added if counts is None else pick(counts, added, total)


def same_sequence(ids: list[Uint32] | None, a: int, b: int) -> Boolean | None:
    return None if ids is None or a == b else ids[a] == ids[b]


def convolve(taps: Filter, window: Values, v: Variant, ids: list[Uint32] | None = None) -> Values:
    """Before the activation, for each token of the window that has its whole halo there."""
    results = []
    for t in range(len(window) - v.halo):
        sums = taps.biases
        for k in range(v.width):
            counts, weights = same_sequence(ids, t + k, t + v.halo), taps.weights[k :: v.width]
            sums = [add_where(counts, *terms) for terms in zip(weights, window[t + k], sums, strict=True)]
        results.append(sums)
    return results


def activated(sums: list[Float32], v: Variant, live: Boolean | None = None) -> list[Float32]:
    results = [activation.activate(x, "silu" * v.silu) for x in sums]
    return results if live is None else [pick(live, x, 0.0) for x in results]
