"""The buffer that each rank shares with the others. All lay theirs out alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....runtime.family import round_up
from ..geometry import Staging
from . import header as fields
from .settings import Settings


class Layout:
    """The header, two halves for dispatches to stage in, the experts' rows, and those again as fp8."""

    def __init__(self, s: Settings) -> None:
        self.nbytes, pairs = fields.TOKENS, s.max_tokens * s.topk
        self._take(4 * fields.MAX_RANKS)
        self.staging = Staging(
            self._take(s.max_tokens * s.columns * s.dispatch_dtype.itemsize),
            self._take(s.max_tokens * s.scale_dim * s.scale_dtype.itemsize),
            self._take(4 * s.world * pairs),
            self._take(4 * pairs),
            half_bytes=self.nbytes - fields.TOKENS,
        )
        self._take(self.staging.half_bytes)
        self.rows = self._take(s.capacity * s.hidden * s.dtype.itemsize)
        self.fp8_rows = self._take(s.capacity * s.hidden * s.fp8_combine)
        self.fp8_scales = self._take(s.fp8_group and 4 * s.capacity * s.hidden // s.fp8_group)

    def _take(self, nbytes: int) -> int:
        start, self.nbytes = self.nbytes, self.nbytes + round_up(nbytes, 256)
        return start


def write_header(buffer: Tensor, peers: Sequence[int], rank: int, timeout: float, report: Tensor) -> None:
    """`peers` are the addresses of all ranks' buffers. The rest of this one must be zero."""
    values = [*peers, *[0] * (fields.MAX_RANKS - len(peers)), rank, len(peers)]
    values += [int(min(timeout * 1e9, 2**61)), report.data_ptr()]
    buffer[: fields.MEETINGS].view(torch.int64).copy_(torch.tensor(values, device="cpu"))


def describe(verdict: int, timeout: float) -> str:
    late, mismatched = (
        " and ".join(f"rank {rank}" for rank in range(fields.MAX_RANKS) if verdict >> (shift + rank) & 1)
        for shift in (0, fields.MISMATCHED)
    )
    reasons = [
        f"{late} did not come within the timeout, which is {timeout:g} s here" * bool(late),
        f"{mismatched} made another of the calls dispatch, combine and close than its peers"
        * bool(mismatched),
    ]
    return "; ".join(filter(None, reasons))
