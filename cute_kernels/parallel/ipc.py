"""GPU memory that other processes of the node can map, through CUDA IPC.

It comes from the driver, since a handle to torch's memory would share the allocator's whole segment.
"""

import ctypes
import socket
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.family import round_up

# The driver puts smaller allocations together, and a handle would share them all.
_BLOCK_BYTES = 2**21


class DriverError(RuntimeError):
    pass


def _call(name: str, *arguments: Any) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{name} failed with {status.name}")
    return results[0] if results else None


def _release(name: str, address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # Kernels may still use it, and this thread may have no context yet.
        _call(name, address)


class _Memory:
    """It is released with its last reference."""

    def __init__(self, address: Any, nbytes: int, release: str, device: torch.device) -> None:
        self._address = int(address)
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (self._address, False),
            "version": 2,
        }
        self.release = weakref.finalize(self, _release, release, self._address, device)
        self.release.atexit = False

    def data_ptr(self) -> int:
        return self._address


class Shared(NamedTuple):
    buffer: Tensor
    # Each rank's buffer, as mapped here.
    peers: list[_Memory]
    rank: int
    gather: Callable[[Any], list[Any]]

    def close(self, all_are_here: bool) -> None:
        """CUDA forbids freeing memory that another process maps, as a missing rank may go on doing."""
        own = self.peers[self.rank]
        for peer in self.peers:
            if peer is not own:
                peer.release()
        if all_are_here:
            self.gather(None)
        else:
            own.release.detach()


def share(nbytes: int, gather: Callable[[Any], list[Any]], rank: int) -> Shared | None:
    """Each rank's buffer of zeros, on its current GPU. `gather` is an all-gather.

    Every rank gets None unless all are on one node and can map each other's buffers.
    """
    from cuda.bindings import driver

    if len(set(gather(socket.gethostname()))) > 1:
        return None
    device = torch.device("cuda", torch.cuda.current_device())
    torch.cuda.synchronize()  # Makes the context.
    try:
        own = _Memory(_call("cuMemAlloc", round_up(nbytes, _BLOCK_BYTES)), nbytes, "cuMemFree", device)
        buffer = torch.as_tensor(own, device=device).zero_()
        torch.cuda.synchronize()
        exported = _call("cuIpcGetMemHandle", own.data_ptr())
        mine: bytes | str = ctypes.string_at(exported.getPtr(), driver.CU_IPC_HANDLE_SIZE)
    except DriverError as error:
        mine = f"rank {rank} can't make its shared buffer of {nbytes} bytes: {error}"
    handles = gather(mine)
    if errors := [each for each in handles if isinstance(each, str)]:
        raise RuntimeError(errors[0])

    def mapped(contents: bytes) -> _Memory:
        handle = driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), contents, len(contents))
        address = _call(
            "cuIpcOpenMemHandle", handle, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        )
        return _Memory(address, nbytes, "cuIpcCloseMemHandle", device)

    try:
        peers = [own if other == rank else mapped(handle) for other, handle in enumerate(handles)]
    except DriverError:
        peers = []
    return Shared(buffer, peers, rank, gather) if all(gather(bool(peers))) else None
