"""Chooses among the algorithms, each of which lists its own configs and estimates their times."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from ...runtime.compiler import KernelSpec
from ...runtime.device import Device
from .config import KernelConfig, Problem
from .cudnn import plan as cudnn
from .depthwise import plan as depthwise
from .fft import plan as fft
from .gemm import plan as gemm
from .stem import plan as stem

# Plain cuDNN is what torch would run, and the estimates are rough, so anything else must be well ahead.
_PLAIN_CUDNN = 0.85


class Algorithm(Protocol):
    """A module. All but `complete` take configs that have no size left at 0."""

    def complete(self, config: KernelConfig, problem: Problem) -> KernelConfig: ...

    def variants(self, problem: Problem, device: Device) -> list[KernelConfig]:
        """The configs worth a thought, legal or not."""

    def check(self, config: KernelConfig, problem: Problem, device: Device) -> None: ...

    def microseconds(self, config: KernelConfig, problem: Problem, device: Device) -> float:
        """An estimate, whose costs are fitted to sweeps on Hopper; see docs/tuning.md."""

    def kernels(self, problem: Problem, config: KernelConfig) -> list[KernelSpec]: ...

    def plan(
        self, problem: Problem, config: KernelConfig, weight: Tensor, bias: Tensor | None
    ) -> Callable[..., None]:
        """A `Prepared.fill` for (input, weight, bias, out)."""


ALGORITHMS: dict[str, Algorithm] = {
    "gemm": gemm,
    "stem": stem,
    "fft": fft,
    "depthwise": depthwise,
    "toeplitz": depthwise,
    "cudnn": cudnn,
}


def complete(config: KernelConfig, problem: Problem) -> KernelConfig:
    return ALGORITHMS[config.algorithm].complete(config, problem)


def check(config: KernelConfig, problem: Problem, device: Device) -> None:
    ALGORITHMS[config.algorithm].check(complete(config, problem), problem, device)


def _ranked(problem: Problem, device: Device) -> list[tuple[float, KernelConfig]]:
    timed = []
    for algorithm in dict.fromkeys(ALGORITHMS.values()):
        for config in algorithm.variants(problem, device):
            try:
                algorithm.check(config, problem, device)
            except ValueError:
                continue
            margin = _PLAIN_CUDNN if config == KernelConfig("cudnn") else 1
            timed.append((margin * algorithm.microseconds(config, problem, device), config))
    if not timed:
        raise ValueError(f"the images are too large for every algorithm, got {problem}")
    return sorted(timed, key=lambda pair: pair[0])


def heuristic(problem: Problem, device: Device) -> KernelConfig:
    return _ranked(problem, device)[0][1]


def candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    ranked = _ranked(problem, device)
    return [config for time, config in ranked if time <= 3 * ranked[0][0] + 10]
