"""Random cases of each op, from tiny to ten times the usual size."""

import math
import random
from collections.abc import Callable

from cute_kernels.workloads import Case
from cute_kernels.workloads.conv1d import BackwardCase, Conv1dCase, UpdateCase, VarlenCase
from cute_kernels.workloads.conv2d import Conv2dCase
from cute_kernels.workloads.convert import DequantizeCase, QuantizeCase
from cute_kernels.workloads.experts import GroupedCase, MlpCase
from cute_kernels.workloads.gemv import GemvCase
from cute_kernels.workloads.linear import LinearCase
from cute_kernels.workloads.moe import CombineCase, DispatchCase

_MOST_BYTES, _MOST_PRODUCTS = 1.5e9, 1.5e12


class Dice(random.Random):
    def size(self, least: int, most: int, multiple: int = 1) -> int:
        """Even on a log scale. Models' sizes are mostly round, so most of these are too."""
        value = least * (most / least) ** self.random()
        if multiple > 1 and self.random() < 0.75:
            multiple = max(multiple, min(128, 1 << int(math.log2(value))))
        return multiple * max(round(value / multiple), 1)

    def conv1d(self) -> tuple[int, str, str]:
        return self.choice((2, 3, 4, 4, 4, 8)), self.dtype(), self.choice(("last", "first"))

    def dtype(self) -> str:
        return self.choice(("bf16", "bf16", "fp32"))


def _mlp(d: Dice) -> Case:
    experts = d.size(4, 256)
    topk = min(d.size(1, 12), experts)
    return MlpCase(d.size(1, 8192), d.size(256, 8192, 16), d.size(128, 4096, 16), topk, experts, experts)


def _conv2d(d: Dice) -> Case:
    inputs, outputs, kernel, stride, groups = d.size(8, 1024, 4), d.size(8, 1024, 4), d.size(1, 7), 1, 1
    match d.choice(("dense", "stem", "depthwise", "large")):
        case "dense":
            stride = d.choice((1, 1, 2))
        case "stem":
            inputs, (kernel, stride) = 3, d.choice(((3, 1), (3, 2), (7, 2), (4, 4), (16, 16)))
        case "depthwise":
            outputs, groups, kernel, stride = inputs, inputs, d.size(3, 31) | 1, d.choice((1, 1, 2))
        case "large":
            inputs, outputs, kernel = d.size(8, 128, 4), d.size(8, 128, 4), d.size(8, 32)
    size, padding = d.size(max(kernel, 7), 512), kernel // 2 * (kernel > stride)
    options = d.dtype(), d.choice(("nchw", "nhwc"))
    return Conv2dCase(d.size(1, 128), inputs, outputs, size, size, kernel, stride, padding, groups, *options)


MAKERS: dict[str, Callable[[Dice], Case]] = {
    "gemv": lambda d: GemvCase(d.size(16, 200000, 2), d.size(64, 65536, 16), d.size(1, 32)),
    "linear": lambda d: LinearCase(
        d.size(1, 256) ** d.choice((1, 1, 2)), d.size(64, 200000, 8), d.size(64, 65536, 16)
    ),
    "quantize": lambda d: QuantizeCase(d.size(1, 100000), d.size(64, 32768, 16)),
    "dequantize": lambda d: DequantizeCase(d.size(1, 100000), d.size(64, 32768, 16)),
    "grouped_linear": lambda d: GroupedCase(
        d.size(1, 32768), d.size(2, 256), d.size(128, 8192, 8), d.size(128, 8192, 16)
    ),
    "moe_mlp": _mlp,
    "moe_dispatch": lambda d: DispatchCase(
        d.size(1, 65536), d.size(64, 16384, 8), d.size(1, 16), d.size(16, 1024)
    ),
    "moe_combine": lambda d: CombineCase(d.size(1, 65536), d.size(64, 16384, 8), d.size(1, 16)),
    "conv2d": _conv2d,
    "causal_conv1d": lambda d: Conv1dCase(
        d.size(1, 64), d.size(64, 16384, 8), d.size(4, 32768, 2), *d.conv1d()
    ),
    "causal_conv1d_backward": lambda d: BackwardCase(
        d.size(1, 64), d.size(64, 16384, 8), d.size(4, 32768, 2), *d.conv1d()
    ),
    "causal_conv1d_varlen": lambda d: VarlenCase(
        d.size(1, 512), d.size(64, 16384, 8), d.size(16, 65536), *d.conv1d()
    ),
    "causal_conv1d_update": lambda d: UpdateCase(
        d.size(1, 2048), d.size(64, 16384, 8), d.choice((1, 1, 4)), *d.conv1d()
    ),
}


def products(case: Case) -> int:
    """Those that a tensor core could do."""
    match case:
        case LinearCase():
            return case.tokens * case.n * case.k
        case GroupedCase():
            return case.rows * case.n * case.k
        case MlpCase():
            return 3 * case.tokens * case.topk * case.hidden * case.intermediate
        case Conv2dCase():
            problem = case.request().problem
            return problem.pixels * problem.out_channels * problem.terms
    return 0


def _is_affordable(case: Case) -> bool:
    held = sum(
        getattr(each, "data", each).nbytes for each in case.arguments("meta") if hasattr(each, "shape")
    )
    # cuDNN takes seconds over some of the larger convolutions.
    most = _MOST_PRODUCTS / ((300 if case.groups > 1 else 30) if isinstance(case, Conv2dCase) else 1)
    return max(sum(case.traffic), held) <= _MOST_BYTES and products(case) <= most


def random_cases(op: str, count: int, seed: int) -> list[Case]:
    dice, cases = Dice(f"{op} {seed}"), list[Case]()
    while len(cases) < count:
        if _is_affordable(case := MAKERS[op](dice)):
            cases.append(case)
    return cases
