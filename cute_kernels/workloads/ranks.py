"""The cases of `ExpertParallel`, for tuning under torchrun."""

import atexit
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops.explain import Request, request_of
from ..parallel import ExpertParallel
from .base import DTYPES, rounding_tolerance
from .moe import DispatchCase


@functools.lru_cache(maxsize=1)
def _exchange(case: "RankDispatchCase") -> ExpertParallel:
    sizes = {"num_experts": case.experts, "topk": case.topk, "hidden": case.hidden, "max_tokens": case.tokens}
    return ExpertParallel(None, **sizes, dtype=DTYPES[case.dtype], transport="ipc")  # type: ignore[arg-type]


@dataclass(frozen=True)
class RankDispatchCase(DispatchCase):
    """`tokens` are each rank's, and `experts` those of all. A result is checked by a round trip."""

    @classmethod
    def start(cls) -> bool:
        if "LOCAL_RANK" not in os.environ:
            raise ValueError("this op runs on several ranks; start it with `torchrun --nproc-per-node N -m`")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group("gloo")
        atexit.register(dist.destroy_process_group)
        torch.manual_seed(dist.get_rank())
        return dist.get_rank() == 0

    @staticmethod
    def agreed(time: float) -> float:
        slowest = torch.tensor(time, dtype=torch.float64, device="cpu")
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return float(slowest)

    def request(self) -> Request:
        return request_of(_exchange(self).dispatch, *self.arguments("cuda")[:2])

    def argument_cycle(self) -> list[tuple[Any, ...]]:
        return [self.arguments("cuda")]

    def run(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        return _exchange(self).dispatch(*arguments[:2], config=config).rows

    def outcome(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        _exchange(self).dispatch(-arguments[0], arguments[1])  # So that no stale row can pass.
        d = _exchange(self).dispatch(*arguments[:2], config=config)
        return _exchange(self).combine(d.rows, d)

    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        exact = self.topk * arguments[0].double()
        return exact, rounding_tolerance(exact, exact.abs(), DTYPES[self.dtype])


@dataclass(frozen=True)
class RankCombineCase(RankDispatchCase):
    # Where the experts wrote: in the `combine_buffer`, or elsewhere.
    rows: str = "buffer"

    choices: ClassVar[Mapping[str, Sequence[str]]] = {"dtype": tuple(DTYPES), "rows": ("buffer", "elsewhere")}

    def arguments(self, device: str) -> tuple[Any, ...]:
        x, ids, _ = super().arguments(device)
        d = _exchange(self).dispatch(x, ids)
        return x, _exchange(self).combine_buffer(d).copy_(d.rows) if self.rows == "buffer" else d.rows, d

    def request(self) -> Request:
        return request_of(_exchange(self).combine, *self.arguments("cuda")[1:])

    def run(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        return _exchange(self).combine(*arguments[1:], config=config)

    outcome = run
