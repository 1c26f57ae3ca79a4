"""Programmatic dependent launch: from sm_90 on, a kernel starts while the one before it is finishing.

Until `await_inputs` returns, a kernel may only do arithmetic and prefetch into L2. The kernel before it
may still be writing its inputs, or reading the memory that is now its output.
"""

from cutlass import cute

from ...runtime.device import capability


def supported(arch: str) -> bool:
    return capability(arch) >= 90


def await_inputs(arch: str) -> None:
    if supported(arch):
        cute.arch.griddepcontrol_wait()


def release_next(arch: str) -> None:
    """Lets the next kernel start. Call it after `await_inputs`, so that at most two kernels overlap."""
    if supported(arch):
        cute.arch.griddepcontrol_launch_dependents()
