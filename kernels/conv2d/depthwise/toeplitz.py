"""A warp's square of outputs on tensor cores.

For one row of the kernel, out = x @ T with T[k, n] = w[k - n]. T is banded: eight outputs depend on a few
octets of columns, and the piece of T for the d-th of those is the same for every eight outputs.
"""

from cutlass import Float32, Uint32

from ...primitives import mma, shared
from ...primitives.ptx import permute_bytes
from .plan import Shape


class Toeplitz:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def places(self, lane: Uint32) -> list[tuple[Uint32, Uint32, int]]:
        """The (row, column, length) of each run of the lane's sums."""
        return [
            (lane // 4 + (row + half), lane % 4 * 2 + column, 2)
            for row in range(0, self.shape.tile, 16)
            for column in range(0, self.shape.tile, 8)
            for half in (0, 8)
        ]

    def add_kernel_row(self, lane: Uint32, rows: Uint32, taps: Uint32, sums: list[Float32]) -> list[Float32]:
        """`rows` and `taps` are where the input and the weights for one row of the kernel begin."""
        shape = self.shape
        depth, octets = shape.filter_pitch // 8, shape.staged_words // 4
        # Taps before the first are the zeros that end the row above.
        taps += 2 * (lane % 4 * 2 - lane // 4)
        band = [
            permute_bytes(shared.load(taps + 16 * d, 2)[0], shared.load(taps + 16 * d + 2, 2)[0], 0x5410)
            for d in range(depth)
        ]
        rows += lane % 16 * shape.pitch + lane // 16 * 16
        added: list[Float32] = []
        for row in range(0, shape.tile, 16):
            x = [
                word
                for octet in range(0, octets, 2)
                for word in shared.load_matrices(
                    rows + row * shape.pitch + 16 * octet, 2 * min(octets - octet, 2)
                )
            ]
            for first in range(shape.tile // 8):
                tile, d = sums[len(added) : len(added) + 4], 0
                while d < depth:
                    # Two octets at a time where they were loaded together, and so have adjacent registers.
                    count = 2 if (first + d) % 2 == 0 and d + 1 < depth else 1
                    a = x[2 * (first + d) : 2 * (first + d + count)]
                    tile = mma.warp_mma(a, band[d : d + count], tile, shape.dtype)
                    d += count
                added += tile
        return added
