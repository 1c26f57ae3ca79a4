"""Overlap-save FFT, for large kernels."""
