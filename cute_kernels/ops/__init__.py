"""The public functions: each checks its arguments, registers its torch op and calls kernels/."""
