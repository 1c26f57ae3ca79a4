"""Implicit GEMM, for any convolution."""
