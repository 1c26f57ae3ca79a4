"""A thread's place in a grid whose blocks' size is only known at run time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, cute

from ...runtime.device import WARP
from . import memory, overlap
from .ptx import pick

NONE = 0xFFFFFFFF


class Place(NamedTuple):
    thread: Uint32
    threads: Uint32
    lane: Uint32
    warp: Uint32
    warps: Uint32
    block: Uint32
    blocks: Uint32


def place() -> Place:
    thread, threads = Uint32(cute.arch.thread_idx()[0]), Uint32(cute.arch.block_dim()[0])
    warp = Uint32(cute.arch.make_warp_uniform(Int32(thread // WARP)))
    block, blocks = Uint32(cute.arch.block_idx()[0]), Uint32(cute.arch.grid_dim()[0])
    return Place(thread, threads, thread % WARP, warp, threads // WARP, block, blocks)


def start(
    kernel: Any,
    arch: str,
    blocks: Any,
    warps: Any,
    stream: Any,
    shared_bytes: Any = 0,
    most_warps: int = 32,
) -> None:
    kernel.launch(
        grid=[blocks],
        block=[Int32(warps) * WARP],
        smem=shared_bytes,
        max_number_threads=[most_warps * WARP, 1, 1],
        min_blocks_per_mp=1,  # Or the assembler may spill to fit two.
        stream=stream,
        use_pdl=overlap.supported(arch),
    )


def load_indices(addresses: Sequence[tuple[Int64, Boolean]], wide: Int64, limit: Uint32) -> list[Uint32]:
    """From each (address, wanted), an int32 or else a `wide` int64. Out of range or unwanted, it is NONE."""
    words = [
        (wanted, memory.load(at, 4, where=wanted)[0], memory.load(at + 4, 4, where=wanted & (wide != 0))[0])
        for at, wanted in addresses
    ]
    return [pick(wanted & (high == 0) & (low < limit), low, NONE) for wanted, low, high in words]


def index_address(address: Int64, field: Int64, i: Uint32) -> Int64:
    return address + Int64(i) * (field >> 1)


def index(address: Int64, field: Int64, i: Uint32, wanted: Boolean | bool = True) -> Uint32:
    """Element `i` of a vector whose `index_field` the host gave. NONE if negative, or not below 2**31."""
    entry = index_address(address, field, i), Boolean(wanted)
    return load_indices([entry], field & 1, Uint32(1 << 31))[0]


def exists(number: Uint32) -> Boolean:
    return Int32(number) >= 0
