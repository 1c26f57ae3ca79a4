"""conv2d. Each algorithm has a host-side `plan` module, and its kernels beside that."""
