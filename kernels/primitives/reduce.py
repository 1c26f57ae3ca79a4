"""Sums across the lanes of a warp, in a fixed order."""

from collections.abc import Sequence

from cutlass import Float32, Uint32, cute

from .ptx import pick


def scatter_sums(values: Sequence[Float32], lane: Uint32, lanes: int) -> Float32:
    """Sums each of `values` over an aligned group of `lanes`; a lane gets sum `lane % len(values)`.

    While a lane holds several values it hands half to its partner and keeps the other half, so eight
    sums over 32 lanes take 4 + 2 + 1 + 1 + 1 shuffles instead of 40. Both counts are powers of two.
    """
    distance = 1
    while distance < lanes:
        if len(values) == 1:
            kept, given = values, values
        else:
            odd = (lane & distance) != 0
            pairs = list(zip(values[0::2], values[1::2], strict=True))
            kept = [pick(odd, second, first) for first, second in pairs]
            given = [pick(odd, first, second) for first, second in pairs]
        values = [a + cute.arch.shuffle_sync_bfly(b, distance) for a, b in zip(kept, given, strict=True)]
        distance *= 2
    return values[0]
