"""The transport within a node: kernels that read and write the other ranks' buffers."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.moe_combine.config import KernelConfig
from ..kernels.moe_combine.launch_dispatch import new_parts
from ..kernels.moe_combine.ranks import launch
from ..kernels.moe_combine.ranks.buffer import Layout, describe, write_header
from ..kernels.moe_combine.ranks.settings import Settings
from ..kernels.moe_combine.rows import RowInput
from ..runtime.runner import Prepared, Runner
from .transport import RankDispatched


def _prepare_dispatch(
    s: Settings, buffer: Tensor, rest: Sequence[Tensor | None], *arguments: Any
) -> Prepared:
    x, ids, scales, rows, config = arguments
    fill = launch.plan_dispatch(s, buffer, x, ids, scales, config)
    return Prepared.like(rows, lambda *tensors: fill(*tensors, *rest))


def _prepare_combine(s: Settings, buffer: Tensor, *arguments: Any) -> Prepared:
    _, rows, weights, residual, out, (tokens, zero_copy, config) = arguments
    new = torch.empty((tokens, s.hidden), dtype=s.dtype if out is None else out.dtype, device="meta")
    if out is not None and RowInput(out).copied:
        return Prepared.like(new, None)
    rows, out = None if zero_copy else rows, new if out is None else out
    return Prepared.like(new, launch.plan_combine(s, buffer, rows, weights, residual, out, config))


class Peer:
    def __init__(
        self, settings: Settings, rank: int, buffer: Tensor, peers: Sequence[Any], timeout: float
    ) -> None:
        """`buffer` is this rank's, and zero. `peers` have each rank's `data_ptr`, and keep it mapped."""
        s, self.device = settings, buffer.device
        self._settings, self._buffer, self._peers, self._timeout = s, buffer, peers, timeout
        # Kernels write a verdict here, where the host sees it without synchronising.
        report = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        self._report, self._verdict = report, ctypes.c_int64.from_address(report.data_ptr())
        write_header(buffer, [peer.data_ptr() for peer in peers], rank, timeout, report)
        new = functools.partial(torch.empty, device=self.device)
        self._results = (
            new((s.capacity, s.columns), dtype=s.dispatch_dtype),
            new((s.capacity, s.scale_dim), dtype=s.scale_dtype) if s.scale_dim else None,
            new(s.local_experts + 1, dtype=torch.int32),
            new(s.local_experts, dtype=torch.int32),
        )
        layout = Layout(s)
        self._rows = buffer[layout.rows :].view(s.dtype)[: s.capacity * s.hidden].view(s.capacity, s.hidden)
        rest = *self._results[1:], new_parts(s.local_experts, self.device)
        self._dispatch: Runner[Any] = Runner(functools.partial(_prepare_dispatch, s, buffer, rest))
        self._combine: Runner[Any] = Runner(functools.partial(_prepare_combine, s, buffer))
        self._tokens = 0

    def dispatch(
        self, x: Tensor, ids: Tensor, scales: Tensor | None, config: KernelConfig | None
    ) -> RankDispatched:
        self._dispatch((x, ids, scales), self._results[0], config)
        self._tokens = len(x)
        return RankDispatched(*self._results)

    def combine_buffer(self) -> Tensor:
        return self._rows.detach()

    def is_in_place(self, rows: Tensor) -> bool:
        return (
            rows.data_ptr() == self._rows.data_ptr()
            and rows.is_contiguous()
            and not self._settings.fp8_combine
        )

    def combine(
        self,
        rows: Tensor,
        weights: Tensor | None,
        residual: Tensor | None,
        out: Tensor | None,
        config: KernelConfig | None,
    ) -> Tensor:
        options = self._tokens, self.is_in_place(rows), config
        return self._combine((self._results[2], rows, weights, residual), out, options)

    def raise_if_failed(self) -> None:
        if verdict := self._verdict.value:
            reason = describe(verdict, self._timeout)
            raise RuntimeError(f"ExpertParallel failed: {reason}. Close it on every rank, and make a new one")

    def close(self) -> bool:
        """Waits until no rank reads this one's buffer any more, or for the timeout. Says whether all came."""
        torch.cuda.synchronize(self.device)
        launch.meet_to_close(self._settings, self._buffer)
        torch.cuda.synchronize(self.device)
        return not self._verdict.value
