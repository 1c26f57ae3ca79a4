"""Sweeps the configs of linear and conv2d on a GPU, and fits their selectors to the times."""
