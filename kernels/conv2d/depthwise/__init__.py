"""Convolutions in which each channel has one filter of its own."""
