"""Glue for Hugging Face transformers, which importing this package imports."""

from .conv1d import use_causal_conv1d
from .pretrained import from_pretrained

__all__ = ["from_pretrained", "use_causal_conv1d"]
