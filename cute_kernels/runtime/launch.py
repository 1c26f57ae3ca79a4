"""Launches a compiled kernel on a device's current stream.

Kernels take raw addresses and a packed record of sizes and strides. That spares each call the dtype
views and permutes that typed tensor arguments would need, which cost more than the launch itself.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .cache import load_kernel
from .compiler import KernelSpec
from .device import cuda_device


class Launcher:
    """A kernel bound to a device and a geometry. It is called as `kernel(*args, geometry, stream)`."""

    def __init__(self, spec: KernelSpec, device: torch.device, geometry: Sequence[int]) -> None:
        import tvm_ffi

        # The public forms of these two look-ups take several microseconds.
        self._current_stream, self._current_device = (
            torch._C._cuda_getCurrentRawStream,
            torch._C._cuda_getDevice,
        )
        self._index = device.index
        self._kernel = load_kernel(spec, cuda_device(device.index).arch)
        self._geometry = tvm_ffi.Array([int(value) for value in geometry])

    def __call__(self, *args: float) -> None:
        stream = self._current_stream(self._index)
        if self._current_device() == self._index:
            self._kernel(*args, self._geometry, stream)
        else:
            with torch.cuda.device(self._index):
                self._kernel(*args, self._geometry, stream)


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
