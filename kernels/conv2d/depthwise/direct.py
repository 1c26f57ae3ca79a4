"""A warp's square of outputs in fp32. A lane has eight adjacent outputs in each of a few rows."""

from cutlass import Float32, Uint32

from ....runtime.device import WARP
from ....runtime.family import ceil_div
from ...primitives import floats, shared
from .plan import Shape


class Direct:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.lanes_down = WARP // (shape.tile // 8)

    def places(self, lane: Uint32) -> list[tuple[Uint32, Uint32, int]]:
        """The (row, column, length) of each run of the lane's sums."""
        row, column = lane % self.lanes_down, lane // self.lanes_down * 8
        return [(row + i, column, 8) for i in range(0, self.shape.tile, self.lanes_down)]

    def _values(self, at: Uint32, count: int) -> list[Float32]:
        shape = self.shape
        words = shared.load_words(at, ceil_div((shape.lead + count) * shape.item_bytes, 4))
        return floats.from_words(words, shape.dtype)[shape.lead : shape.lead + count]

    def add_kernel_row(self, lane: Uint32, rows: Uint32, taps: Uint32, sums: list[Float32]) -> list[Float32]:
        """`rows` and `taps` are where the input and the weights for one row of the kernel begin."""
        shape = self.shape
        weights = self._values(taps, shape.kernel[1])
        added: list[Float32] = []
        for row, column, length in self.places(lane):
            at = rows + row * (shape.stride[0] * shape.pitch) + column * (shape.stride[1] * shape.item_bytes)
            x, run = self._values(at, shape.reach(1, length)), sums[len(added) : len(added) + length]
            for tap, weight in enumerate(weights):
                run = [
                    floats.fma(x[i * shape.stride[1] + tap * shape.dilation[1]], weight, total)
                    for i, total in enumerate(run)
                ]
            added += run
        return added
