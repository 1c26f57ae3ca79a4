"""GPU kernels for inference, in NVIDIA's CuTe DSL."""

from .kernels.gemv_nvfp4.config import KernelConfig as GemvConfig
from .kernels.gemv_nvfp4.linear.config import KernelConfig as LinearConfig
from .ops.convert import dequantize, quantize
from .ops.explain import explain
from .ops.gemv import gemv
from .ops.linear import linear
from .runtime.selection import Selection
from .runtime.tables import TuningTableError
from .tensor import NVFP4Tensor

__version__ = "0.1.0"

__all__ = [
    "GemvConfig",
    "LinearConfig",
    "NVFP4Tensor",
    "Selection",
    "TuningTableError",
    "dequantize",
    "explain",
    "gemv",
    "linear",
    "quantize",
]
