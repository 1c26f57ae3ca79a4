"""What selectors and builders need to know about a GPU."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

WARP = 32


@dataclass(frozen=True)
class Device:
    model: str
    arch: str
    sm_count: int
    # The most shared memory that a block can have.
    shared_bytes: int

    def __post_init__(self) -> None:
        if capability(self.arch) < 80:
            raise ValueError(f"cute_kernels needs a GPU of sm_80 or newer, but {self.model} is {self.arch}")


def capability(arch: str) -> int:
    """90 for "sm_90a"."""
    return int(arch.removeprefix("sm_").removesuffix("a"))


def blocks_by_shared_memory(block_bytes: int, shared_bytes: int) -> int:
    """How many fit on an SM whose blocks can have `shared_bytes`. Each takes 1 KiB more than it asks."""
    return (shared_bytes + 1024) // (block_bytes + 1024)


# The card that stands for an architecture when no GPU is at hand.
TYPICAL_DEVICES = {
    device.arch: device
    for device in (
        Device("NVIDIA A100-SXM4-80GB", "sm_80", 108, 163 * 1024),
        Device("NVIDIA A10", "sm_86", 72, 99 * 1024),
        Device("NVIDIA L40S", "sm_89", 142, 99 * 1024),
        Device("NVIDIA H100 80GB HBM3", "sm_90a", 132, 227 * 1024),
        Device("NVIDIA B200", "sm_100a", 148, 227 * 1024),
        Device("NVIDIA GeForce RTX 5090", "sm_120a", 170, 99 * 1024),
    )
}


def typical_device(arch: str) -> Device:
    if arch not in TYPICAL_DEVICES:
        raise ValueError(f"arch must be one of {', '.join(TYPICAL_DEVICES)}, got {arch!r}")
    return TYPICAL_DEVICES[arch]


@functools.cache
def cuda_device(index: int) -> Device:
    facts: Any = torch.cuda.get_device_properties(index)
    arch = f"sm_{facts.major}{facts.minor}{'a' if facts.major >= 9 else ''}"
    return Device(facts.name, arch, facts.multi_processor_count, facts.shared_memory_per_block_optin)
