"""Compiled kernels, kept in memory and on disk."""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import warnings
from collections.abc import Iterable
from concurrent.futures import as_completed
from pathlib import Path

import platformdirs

from . import compiler
from .compiler import CompiledKernel, KernelSpec

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_loaded: dict[tuple[KernelSpec, str], CompiledKernel] = {}


def cache_dir() -> Path:
    chosen = os.environ.get("CUTE_KERNELS_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("cute_kernels")


def load_kernel(spec: KernelSpec, arch: str) -> CompiledKernel:
    """The kernel, which stays loaded for good: a captured graph may refer to it."""
    key = (spec, arch)
    if key not in _loaded:
        _loaded.setdefault(key, compiler.load_object(object_code(spec, arch, cache_dir()), spec.symbol(arch)))
    return _loaded[key]


def object_code(spec: KernelSpec, arch: str, root: Path) -> bytes:
    """The kernel's object file: from the disk, or else compiled and stored there."""
    from filelock import FileLock

    with contextlib.ExitStack() as held:
        try:
            entry = _entry_path(spec, arch, root)
            code = _read(entry)
            if code is None:
                # Of several processes that miss together, one compiles and the others read its entry.
                held.enter_context(FileLock(entry.with_suffix(".lock")))
                code = _read(entry)
        except OSError as error:
            _warn_unusable(root, error.strerror or str(error))
            return _compile(spec, arch)
        if code is None:
            code = _compile(spec, arch)
            _write(entry, code)
        return code


def precompile(specs: Iterable[KernelSpec], arch: str) -> None:
    """Fills the disk cache, on every core."""
    from tqdm import tqdm

    root = cache_dir().absolute()
    try:
        missing = [spec for spec in dict.fromkeys(specs) if _read(_entry_path(spec, arch, root)) is None]
    except OSError:
        return  # The workers' results would have nowhere to go; `load_kernel` says so and compiles.
    if not missing:
        return
    with compiler.process_pool() as pool:
        jobs = [pool.submit(object_code, spec, arch, root) for spec in missing]
        for job in tqdm(as_completed(jobs), "compiling", len(jobs), leave=False, unit="kernel"):
            job.result()


def _compile(spec: KernelSpec, arch: str) -> bytes:
    _log.info("compiling %s for %s", spec, arch)
    return compiler.compile_object(spec, arch)


def _entry_path(spec: KernelSpec, arch: str, root: Path) -> Path:
    folder = root / compiler.toolchain_fingerprint()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    # Entries are run as code, so nobody else may have been able to write them.
    status = folder.stat()
    if status.st_uid not in (0, os.getuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {folder}")
    return folder / f"{spec.symbol(arch)}.bin"


def _read(entry: Path) -> bytes | None:
    """None for an entry that is missing or damaged."""
    try:
        stored = entry.read_bytes()
    except FileNotFoundError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if _checksum(entry, code) == checksum else None


def _write(entry: Path, code: bytes) -> None:
    # The entry's lock is held, so one name serves, and what a killed writer left is overwritten.
    partial = entry.with_suffix(".part")
    try:
        partial.write_bytes(_checksum(entry, code) + code)
        partial.replace(entry)
    except OSError as error:
        _warn_unusable(entry.parent.parent, error.strerror or str(error))


def _checksum(entry: Path, code: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + code).digest()


@functools.cache
def _warn_unusable(folder: Path, reason: str) -> None:
    warnings.warn(
        f"can't keep compiled kernels in {folder} ({reason}), so each process compiles its own; "
        "set CUTE_KERNELS_CACHE_DIR to a private, writable folder",
        stacklevel=2,
    )
