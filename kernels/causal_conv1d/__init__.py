"""Causal depthwise convolution along tokens: whole sequences, packed ones, decoding steps and gradients."""
