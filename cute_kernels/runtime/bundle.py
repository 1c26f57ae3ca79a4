"""Loads kernels from a bundle: a shared library that `linker` made, and that needs no compiler."""

import ctypes
import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path

from .compiler import CompiledKernel, KernelSpec, sources_fingerprint
from .folders import named_path

VARIABLE = "CUTE_KERNELS_BUNDLE"
# The library's symbol for its `Manifest`, as JSON text.
MANIFEST = "cute_kernels_manifest"
# A bundle ends in this. Loading a library that was cut short would crash the process.
TRAILER = b"\0end of a cute_kernels bundle\0"


class BundleError(RuntimeError):
    """The bundle can't be used, or a kernel is in no bundle and there is no compiler."""


@dataclass(frozen=True)
class Manifest:
    archs: list[str]
    kernels: int
    sources: str
    dsl: str
    # The major version of the DSL's CUDA flavour.
    cuda: int
    tvm_ffi: str


class Bundle:
    def __init__(self, path: Path) -> None:
        import tvm_ffi  # The library finds its symbols, and those of torch's CUDA runtime, in the process.

        self.path = path
        try:
            with path.open("rb") as file:
                file.seek(max(path.stat().st_size - len(TRAILER), 0))
                if file.read() != TRAILER:
                    raise self._refusal("it is cut short, or is not a bundle")
            library = ctypes.CDLL(os.fspath(path))
        except OSError as error:
            raise self._refusal(error.strerror or str(error)) from None
        stored = json.loads(ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(library, MANIFEST))))
        if stored["sources"] != sources_fingerprint():
            raise self._refusal("it was built from another version of this package; build it again")
        self.manifest = Manifest(**stored)
        if self.manifest.tvm_ffi != tvm_ffi.__version__:
            raise self._refusal(
                f"it was built with apache-tvm-ffi {self.manifest.tvm_ffi}, and this is {tvm_ffi.__version__}"
            )
        if 0 < (driver := _driver_cuda()) < self.manifest.cuda:
            raise self._refusal(f"it needs a driver for CUDA {self.manifest.cuda}, and this one has {driver}")
        self._module = tvm_ffi.load_module(os.fspath(path))

    def kernel(self, spec: KernelSpec, arch: str) -> CompiledKernel | None:
        if arch not in self.manifest.archs:
            raise self._refusal(f"it is for {', '.join(self.manifest.archs)}, and this GPU is {arch}")
        symbol = spec.symbol(arch)
        return self._module[symbol] if self._module.implements_function(symbol) else None

    def _refusal(self, reason: str) -> BundleError:
        return BundleError(f"can't use the bundle {self.path}, which {VARIABLE} names: {reason}")


def _driver_cuda() -> int:
    """The newest major version that the driver runs, or 0 without a driver."""
    version = ctypes.c_int()
    ctypes.CDLL(None).cudaDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


_opened = functools.cache(Bundle)


def named_bundle() -> Bundle | None:
    path = named_path(VARIABLE)
    return None if path is None else _opened(path.absolute())
