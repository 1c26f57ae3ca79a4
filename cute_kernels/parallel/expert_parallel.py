"""`ExpertParallel`: checks each call, and hands it to a transport."""

import dataclasses
import functools
import numbers
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels.moe_combine import launch_combine, launch_dispatch
from ..kernels.moe_combine.config import KernelConfig
from ..kernels.moe_combine.ranks import launch
from ..kernels.moe_combine.ranks.buffer import Layout
from ..kernels.moe_combine.ranks.header import MAX_RANKS
from ..kernels.moe_combine.ranks.settings import Settings
from ..ops import explain
from ..ops.moe_combine import check_terms
from ..runtime import ops
from ..runtime.arguments import INDEX_DTYPES, PTX_TYPES, check_dtype, check_one_device, check_out, check_shape
from ..runtime.device import capability, cuda_device
from ..runtime.selection import check_config_type
from . import ipc
from .all_to_all import AllToAll
from .peer import Peer
from .transport import RankDispatched, Transport

_TRANSPORTS = (None, "ipc", "all_to_all")


def _gather(group: Any, value: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _check_agreement(ranks: list[dict[str, Any]]) -> None:
    for name, first in ranks[0].items():
        for rank, values in enumerate(ranks):
            if values[name] != first:
                raise ValueError(
                    f"{name} must be the same on every rank, "
                    f"got {first} on rank 0 and {values[name]} on rank {rank}"
                )


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor | None) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            "ExpertParallel has no backward; detach its inputs, or call it under torch.no_grad()"
        )


def _tracked(result: Any, *inputs: Tensor | None) -> Any:
    wanted = result is not None and ops.wants_gradient(*inputs)
    return _NoBackward.apply(result, *inputs) if wanted else result


class ExpertParallel:
    """Sends tokens to the ranks that own their experts, and sums the experts' rows back.

    Rank r of R owns experts [r * E / R, (r + 1) * E / R). Making it, `dispatch`, `combine` and `close` are
    collective. It serves one stream at a time, on the GPU that was current when it was made.
    """

    def __init__(
        self,
        group: Any,
        *,
        num_experts: int,
        topk: int,
        hidden: int,
        max_tokens: int,
        dtype: torch.dtype,
        dispatch_dtype: torch.dtype | None = None,
        scale_dim: int = 0,
        scale_dtype: torch.dtype = torch.float32,
        align: int = 1,
        fp8_combine: bool = False,
        timeout: float = 60.0,
        transport: str | None = None,
    ) -> None:
        """`group` may be None for the default one. `transport` forces "ipc" or "all_to_all"."""
        if (rank := dist.get_rank(group)) < 0:
            raise ValueError("group must include this process")
        values = (
            dist.get_world_size(group),
            num_experts,
            topk,
            hidden,
            max_tokens,
            dtype,
            dispatch_dtype or dtype,
            scale_dim,
            scale_dtype,
            align,
            bool(fp8_combine),
        )
        names = [field.name for field in dataclasses.fields(Settings)]
        # Before any check of one rank's own, so that all raise together.
        gather = functools.partial(_gather, group)
        ranks = gather(
            (
                {**dict(zip(names, values, strict=True)), "transport": transport},
                timeout,
                self._can_use_ipc(bool(fp8_combine)),
            )
        )
        _check_agreement([each[0] for each in ranks])
        settings = Settings(*values)
        if transport not in _TRANSPORTS:
            raise ValueError(f"transport must be one of {_TRANSPORTS}, got {transport!r}")
        for _, seconds, _ in ranks:
            if not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
                raise ValueError(f"timeout must be a positive number of seconds, got {seconds!r}")
        shared = None
        if transport != "all_to_all" and settings.world <= MAX_RANKS and all(each[2] for each in ranks):
            launch.dispatch_problem(settings, max_tokens)  # Raises if it is past the kernels' limits.
            shared = ipc.share(Layout(settings).nbytes, gather, rank)
        if shared is None and transport == "ipc":
            raise ValueError(
                f'transport="ipc" needs up to {MAX_RANKS} ranks on one node, whose GPUs can map each '
                "other's memory and, for fp8_combine, are sm_89 or newer"
            )
        peer = None if shared is None else Peer(settings, rank, shared.buffer, shared.peers, timeout)
        self._start(settings, peer, AllToAll(settings, group), shared)

    @staticmethod
    def _can_use_ipc(fp8_combine: bool) -> bool:
        if not torch.cuda.is_available():
            return False
        return not fp8_combine or capability(cuda_device(torch.cuda.current_device()).arch) >= 89

    def _start(
        self, settings: Settings, peer: Peer | None, all_to_all: AllToAll | None, shared: ipc.Shared | None
    ) -> None:
        self._settings, self._peer, self._all_to_all, self._shared = settings, peer, all_to_all, shared
        self._transport_name = "all_to_all" if peer is None else "ipc"
        # The latest dispatch, and its count of tokens.
        self._latest: tuple[RankDispatched | None, int] = None, 0

    @classmethod
    def _without_group(cls, settings: Settings, peer: Peer) -> "ExpertParallel":
        """For ranks that share a process."""
        made = cls.__new__(cls)
        made._start(settings, peer, None, None)
        return made

    @property
    def transport(self) -> str:
        """What CUDA tensors go over: "ipc" or "all_to_all". CPU tensors always take the latter."""
        return self._transport_name

    def _check_open(self) -> None:
        if self._peer is not None:
            self._peer.raise_if_failed()
        elif self._all_to_all is None:
            raise ValueError("this ExpertParallel is closed")

    def _transport_of(self, tensor: Tensor) -> Transport:
        self._check_open()
        if self._peer is not None and tensor.device == self._peer.device:
            return self._peer
        if self._all_to_all is None or not (tensor.is_cpu or (tensor.is_cuda and self._peer is None)):
            wanted = "a CUDA device" if self._peer is None else self._peer.device
            raise ValueError(f"tensors must be on {wanted} or the CPU, got {tensor.device}")
        return self._all_to_all

    def _check_dispatch(self, x: Tensor, topk_ids: Tensor, scales: Tensor | None) -> None:
        s = self._settings
        check_dtype("x", x, [s.dispatch_dtype])
        check_dtype("topk_ids", topk_ids, INDEX_DTYPES)
        if x.dim() != 2 or len(x) > s.max_tokens or x.shape[1] != s.columns:
            raise ValueError(
                f"x must have shape (at most max_tokens = {s.max_tokens}, {s.columns}), got {tuple(x.shape)}"
            )
        check_shape("topk_ids", topk_ids, (len(x), s.topk))
        if (scales is None) != (s.scale_dim == 0):
            raise ValueError(
                f"scales must be given if and only if scale_dim is positive, and it is {s.scale_dim}"
            )
        if scales is not None:
            check_dtype("scales", scales, [s.scale_dtype])
            check_shape("scales", scales, (len(x), s.scale_dim))
        check_one_device(x=x, topk_ids=topk_ids, scales=scales)

    def dispatch(
        self, x: Tensor, topk_ids: Tensor, *, scales: Tensor | None = None, config: KernelConfig | None = None
    ) -> RankDispatched:
        """The rows of this rank's experts, from all ranks' tokens. They last until the next dispatch."""
        self._check_dispatch(x, topk_ids, scales)
        check_config_type(launch_dispatch.FAMILY, config)
        with torch.no_grad():
            d = self._transport_of(x).dispatch(x, topk_ids, scales, config)
        if ops.wants_gradient(x, scales):
            d = dataclasses.replace(d, rows=_tracked(d.rows, x), scales=_tracked(d.scales, scales))
        self._latest = d, len(x)
        return d

    def _check_latest(self, d: RankDispatched) -> int:
        self._check_open()
        if d is None or d is not self._latest[0]:
            raise ValueError("d must be the result of this object's latest dispatch")
        return self._latest[1]

    def combine_buffer(self, d: RankDispatched) -> Tensor:
        """Where experts can write their rows, so that `combine` need not copy them."""
        self._check_latest(d)
        return self._transport_of(d.rows).combine_buffer()

    def _check_combine(
        self,
        rows: Tensor,
        d: RankDispatched,
        weights: Tensor | None,
        residual: Tensor | None,
        out: Tensor | None,
    ) -> None:
        s, tokens = self._settings, self._check_latest(d)
        check_dtype("expert_rows", rows, [s.dtype])
        check_shape("expert_rows", rows, (len(d.rows), s.hidden))
        check_terms((tokens, s.topk, s.hidden), weights, residual)
        if out is not None:
            check_out(out, (tokens, s.hidden), PTX_TYPES)
        check_one_device(d=d.rows, expert_rows=rows, topk_weights=weights, residual=residual, out=out)

    def combine(
        self,
        expert_rows: Tensor,
        d: RankDispatched,
        topk_weights: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        out: Tensor | None = None,
        config: KernelConfig | None = None,
    ) -> Tensor:
        """As `moe_combine`, for the tokens that this rank dispatched. `expert_rows` follow `d.rows`."""
        self._check_combine(expert_rows, d, topk_weights, residual, out)
        check_config_type(launch_combine.FAMILY, config)
        if out is not None:
            ops.check_no_gradient("combine", expert_rows, topk_weights, residual, out)
        with torch.no_grad():
            result = self._transport_of(expert_rows).combine(expert_rows, topk_weights, residual, out, config)
        tracked: Tensor = _tracked(result, expert_rows, topk_weights, residual)
        return tracked

    def check(self) -> None:
        """Waits for the GPU, and raises if a rank has failed to come."""
        if self._peer is not None:
            torch.cuda.synchronize(self._peer.device)
        self._check_open()

    def close(self) -> None:
        """Frees the buffers, as soon as the caller holds no tensor of them. It may be called again."""
        peer, shared = self._peer, self._shared
        self._peer, self._shared, self._all_to_all, self._latest = None, None, None, (None, 0)
        all_are_here = peer is not None and peer.close()
        if shared is not None:
            shared.close(all_are_here)

    def _describe_dispatch(self, c: explain.Call) -> explain.Request:
        self._check_dispatch(c.x, c.topk_ids, c.scales)
        problem = launch.dispatch_problem(self._settings, len(c.x))
        return explain.Request(launch_dispatch.FAMILY, problem, c.x.device)

    def _describe_combine(self, c: explain.Call) -> explain.Request:
        self._check_combine(c.expert_rows, c.d, c.topk_weights, c.residual, c.out)
        zero_copy = self._peer is not None and self._peer.is_in_place(c.expert_rows)
        problem = launch.combine_problem(self._settings, self._latest[1], zero_copy)
        return explain.Request(launch_combine.FAMILY, problem, c.expert_rows.device)


explain.register(ExpertParallel.dispatch, lambda c: c.self._describe_dispatch(c))
explain.register(ExpertParallel.combine, lambda c: c.self._describe_combine(c))
