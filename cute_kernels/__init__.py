"""GPU kernels for inference, in NVIDIA's CuTe DSL."""

from .kernels.gemv_nvfp4.config import KernelConfig as GemvConfig
from .ops.explain import explain
from .ops.gemv import gemv
from .runtime.selection import Selection
from .runtime.tables import TuningTableError

__version__ = "0.1.0"

__all__ = ["GemvConfig", "Selection", "TuningTableError", "explain", "gemv"]
