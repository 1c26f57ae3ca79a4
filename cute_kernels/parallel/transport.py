"""What a way of moving rows between ranks must offer."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.utils import _pytree

from ..kernels.moe_combine.config import KernelConfig


@dataclass(frozen=True)
class RankDispatched:
    """The rows of one rank's experts, as in `Dispatched`. An expert's are in order of rank, then of token."""

    rows: Tensor
    scales: Tensor | None
    expert_offsets: Tensor
    expert_counts: Tensor


_pytree.register_dataclass(RankDispatched, serialized_type_name=f"{__name__}.RankDispatched")


class Transport(Protocol):
    """It takes checked arguments, and remembers the route of its latest dispatch."""

    def dispatch(
        self, x: Tensor, ids: Tensor, scales: Tensor | None, config: KernelConfig | None
    ) -> RankDispatched: ...

    def combine_buffer(self) -> Tensor: ...

    def combine(
        self,
        rows: Tensor,
        weights: Tensor | None,
        residual: Tensor | None,
        out: Tensor | None,
        config: KernelConfig | None,
    ) -> Tensor: ...
