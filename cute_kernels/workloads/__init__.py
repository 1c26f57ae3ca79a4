"""Each op's cases, which the demo, the tuner, the benchmarks and the tests share."""

from .base import Case
from .conv1d import BackwardCase, Conv1dCase, UpdateCase, VarlenCase
from .conv2d import Conv2dCase
from .experts import GroupedCase, MlpCase
from .gemv import GemvCase
from .linear import LinearCase
from .moe import CombineCase, DispatchCase
from .ranks import RankCombineCase, RankDispatchCase

__all__ = ["CASES", "TUNABLE_CASES", "Case"]

CASES: dict[str, type[Case]] = {
    "gemv": GemvCase,
    "linear": LinearCase,
    "conv2d": Conv2dCase,
    "moe_dispatch": DispatchCase,
    "moe_combine": CombineCase,
    "moe_mlp": MlpCase,
    "causal_conv1d": Conv1dCase,
    "causal_conv1d_update": UpdateCase,
}
# The last two run under torchrun.
TUNABLE_CASES: dict[str, type[Case]] = {
    **CASES,
    "grouped_linear": GroupedCase,
    "causal_conv1d_varlen": VarlenCase,
    "causal_conv1d_backward": BackwardCase,
    "ep_dispatch": RankDispatchCase,
    "ep_combine": RankCombineCase,
}
