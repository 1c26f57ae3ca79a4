"""Modules that run on the library's kernels."""

from .conv2d import Conv2d, replace_conv2d
from .experts import NVFP4Experts
from .linear import NVFP4Linear
from .quantize import quantize_model

__all__ = ["Conv2d", "NVFP4Experts", "NVFP4Linear", "quantize_model", "replace_conv2d"]
