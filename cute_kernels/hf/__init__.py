"""Glue for Hugging Face transformers, which importing this package imports."""

from .pretrained import from_pretrained

__all__ = ["from_pretrained"]
