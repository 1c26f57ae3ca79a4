"""An implicit GEMM for layers with so few terms that the weights can stay in shared memory."""
