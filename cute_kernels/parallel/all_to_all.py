"""The transport that works on any process group. It synchronises, to learn the sizes."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels.moe_combine import reference
from ..kernels.moe_combine.config import KernelConfig
from ..kernels.moe_combine.ranks.settings import Settings
from ..ops.moe_combine import moe_combine
from ..ops.moe_dispatch import moe_dispatch
from .transport import RankDispatched


class _Route(NamedTuple):
    """The way back, on which each choice has a row of its own."""

    # This rank's rows, in the order in which they are sent, and where each of its own choices arrives.
    sent_rows: Tensor
    slots: Tensor
    # How many rows go to each rank, and come from it.
    sent: list[int]
    received: list[int]
    buffer: Tensor


class AllToAll:
    def __init__(self, settings: Settings, group: Any) -> None:
        self._settings, self._group = settings, group

    def _exchange(self, rows: Tensor, order: Tensor | slice, sent: list[int], received: list[int]) -> Tensor:
        """As bytes, which every backend can send."""
        outgoing = reference.as_bits(rows)[order].contiguous()
        incoming = outgoing.new_empty((sum(received), rows.shape[1]))
        flat = [
            each.view(-1).view(torch.uint8).view(len(each), rows.shape[1] * rows.itemsize)
            for each in (incoming, outgoing)
        ]
        dist.all_to_all_single(flat[0], flat[1], received, sent, self._group)
        return incoming.view(rows.dtype)

    def dispatch(
        self, x: Tensor, ids: Tensor, scales: Tensor | None, config: KernelConfig | None
    ) -> RankDispatched:
        s, each = self._settings, [1] * self._settings.world
        ranks = ids.div(s.local_experts, rounding_mode="floor")
        _, choices, slots = reference.sort(ranks, s.world, 1)
        # A token goes to a rank once, however many of that rank's experts it chose.
        wanted = (ranks == torch.arange(s.world, device=x.device).view(-1, 1, 1)).any(-1)
        counts = torch.stack([wanted.sum(1), choices.long()], 1)
        (sent, coming_back), (received, going_back) = (
            side.T.tolist() for side in (counts, self._exchange(counts.int(), slice(None), each, each))
        )
        tokens = wanted.nonzero()[:, 1]
        # Clamped, so that no int64 id wraps into range.
        ids = self._exchange(ids.clamp(-1, s.num_experts).int(), tokens, sent, received)
        d = moe_dispatch(
            self._exchange(x, tokens, sent, received),
            ids - dist.get_rank(self._group) * s.local_experts,
            s.local_experts,
            scales=None if scales is None else self._exchange(scales, tokens, sent, received),
            align=s.align,
            config=config,
        )
        buffer = torch.empty((len(d.rows), s.hidden), dtype=s.dtype, device="meta")
        self._route = _Route(d.slots[d.slots >= 0], slots, going_back, coming_back, buffer)
        return RankDispatched(d.rows, d.scales, d.expert_offsets, d.expert_counts)

    def combine_buffer(self) -> Tensor:
        if self._route.buffer.is_meta:
            buffer = torch.empty_like(self._route.buffer, device=self._route.slots.device)
            self._route = self._route._replace(buffer=buffer)
        return self._route.buffer.detach()

    def combine(
        self,
        rows: Tensor,
        weights: Tensor | None,
        residual: Tensor | None,
        out: Tensor | None,
        config: KernelConfig | None,
    ) -> Tensor:
        s, route = self._settings, self._route
        rows = rows[route.sent_rows]
        parts = reference.quantize(rows, s.fp8_group) if s.fp8_combine else [rows]
        rows, *scales = (self._exchange(part, slice(None), route.sent, route.received) for part in parts)
        return moe_combine(
            rows,
            route.slots,
            weights,
            scales=scales[0] if scales else None,
            residual=residual,
            out=out,
            out_dtype=s.dtype if out is None else None,
            config=config,
        )
