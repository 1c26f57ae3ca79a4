"""Modules that run on the library's kernels."""

from .linear import NVFP4Linear
from .quantize import quantize_model

__all__ = ["NVFP4Linear", "quantize_model"]
