"""GPU kernels for inference, in NVIDIA's CuTe DSL."""

import importlib
from typing import TYPE_CHECKING

from . import nn
from .checkpoint import load_nvfp4
from .kernels.causal_conv1d.config import KernelConfig as Conv1dConfig
from .kernels.conv2d.config import KernelConfig as Conv2dConfig
from .kernels.gemv_nvfp4.config import KernelConfig as GemvConfig
from .kernels.gemv_nvfp4.linear.config import KernelConfig as LinearConfig
from .kernels.moe_combine.config import KernelConfig as MoeConfig
from .ops.conv1d import causal_conv1d_fn
from .ops.conv1d_states import causal_conv1d_update, causal_conv1d_varlen
from .ops.conv2d import conv2d
from .ops.convert import dequantize, quantize
from .ops.explain import explain
from .ops.gemv import gemv
from .ops.grouped_linear import grouped_linear
from .ops.linear import linear
from .ops.moe_combine import moe_combine
from .ops.moe_dispatch import Dispatched, moe_dispatch
from .ops.moe_mlp import moe_mlp
from .parallel import ExpertParallel, RankDispatched
from .runtime.bundle import BundleError
from .runtime.selection import Selection
from .runtime.tables import TuningTableError
from .tensor import NVFP4Tensor

__version__ = "0.1.0"

__all__ = [
    "BundleError",
    "Conv1dConfig",
    "Conv2dConfig",
    "Dispatched",
    "ExpertParallel",
    "GemvConfig",
    "LinearConfig",
    "MoeConfig",
    "NVFP4Tensor",
    "RankDispatched",
    "Selection",
    "TuningTableError",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv1d_varlen",
    "conv2d",
    "dequantize",
    "explain",
    "gemv",
    "grouped_linear",
    "linear",
    "load_nvfp4",
    "moe_combine",
    "moe_dispatch",
    "moe_mlp",
    "nn",
    "quantize",
]

if TYPE_CHECKING:
    from . import hf as hf
else:

    def __getattr__(name):
        # `hf` imports transformers, which is optional and slow to load.
        if name == "hf":
            return importlib.import_module(".hf", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
