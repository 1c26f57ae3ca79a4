"""Each op's cases, which the demo, the tuner, the benchmarks and the tests share."""

from .base import Case
from .conv2d import Conv2dCase
from .gemv import GemvCase
from .linear import LinearCase

__all__ = ["CASES", "Case"]

CASES: dict[str, type[Case]] = {"gemv": GemvCase, "linear": LinearCase, "conv2d": Conv2dCase}
