"""What the demo, the tuner and the benchmarks need to know about an op."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..ops.explain import Request, request_of
from ..runtime.timing import Launch, copies_to_evict_l2

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Case(abc.ABC):
    """A problem on random data. A subclass has a field for each size, and one with a default per option."""

    op: ClassVar[Callable[..., Tensor]]
    # The values of each option that is a string.
    choices: ClassVar[Mapping[str, Sequence[str]]] = {}
    may_be_zero: ClassVar[Sequence[str]] = ()

    @classmethod
    @abc.abstractmethod
    def demo(cls) -> "Case":
        """A case that a GPU runs at full speed and a CPU in about a second."""

    @abc.abstractmethod
    def arguments(self, device: str) -> tuple[Any, ...]:
        """New random arguments for `op`."""

    @abc.abstractmethod
    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        """The float64 result, and how far from it each element may be."""

    @property
    @abc.abstractmethod
    def traffic(self) -> tuple[int, int]:
        """The fewest bytes that the op must read and write."""

    @property
    def passes(self) -> list[tuple[int, int]]:
        """The traffic of each pass over memory that the op can't do without."""
        return [self.traffic]

    def run(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        return type(self).op(*arguments, config=config)

    def outcome(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        """What `expected` describes."""
        return self.run(arguments, config)

    @classmethod
    def start(cls) -> bool:
        """Sets up what the op needs to run, and says whether this process is the one to report."""
        return True

    @staticmethod
    def agreed(time: float) -> float:
        """The same on every process that runs the case."""
        return time

    def request(self) -> Request:
        return request_of(type(self).op, *self.arguments("meta"))

    def argument_cycle(self) -> list[tuple[Any, ...]]:
        """Enough sets of arguments that a cycle through them finds none in L2."""
        return [self.arguments("cuda") for _ in range(copies_to_evict_l2(sum(self.traffic)))]

    def launches(self, cycle: Sequence[tuple[Any, ...]], config: Any = None) -> list[Launch]:
        return [functools.partial(self.run, arguments, config) for arguments in cycle]

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in vars(self).items())


class WrongResultError(RuntimeError):
    pass


def check_result(result: Tensor, expected: Tensor, tolerance: Tensor) -> None:
    wrong = ~((result.double() - expected).abs() <= tolerance)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise WrongResultError(
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; "
            f"at {at} expected {float(expected[at])}, got {float(result[at])}"
        )


def rounding_tolerance(expected: Tensor, magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """One rounding to `dtype`, plus fp32 accumulation of terms whose absolute values sum to `magnitude`."""
    info = torch.finfo(dtype)
    return info.eps / 2 * expected.abs().clamp(min=info.smallest_normal) + 2.0**-20 * magnitude
