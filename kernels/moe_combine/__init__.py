"""Mixture of experts: sorting tokens by expert, and summing the experts' rows back into tokens."""
