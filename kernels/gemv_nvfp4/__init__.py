"""Products with NVFP4 matrices."""
