"""Reading the NVFP4 checkpoints that ModelOpt and compressed-tensors write."""

from .reader import load_nvfp4

__all__ = ["load_nvfp4"]
