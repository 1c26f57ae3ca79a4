"""Compiled kernels, kept in memory and on disk."""

import contextlib
import functools
import hashlib
import importlib.util
import logging
import os
import stat
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import as_completed
from pathlib import Path

from . import compiler
from .bundle import VARIABLE, BundleError, named_bundle
from .compiler import CompiledKernel, KernelSpec
from .folders import cache_dir

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_loaded: dict[tuple[KernelSpec, str], CompiledKernel] = {}


def load_kernel(spec: KernelSpec, arch: str) -> CompiledKernel:
    """The kernel, which stays loaded for good: a captured graph may refer to it."""
    key = (spec, arch)
    if key not in _loaded:
        _loaded.setdefault(key, _load(spec, arch))
    return _loaded[key]


def has_compiler() -> bool:
    return importlib.util.find_spec("cutlass") is not None


def _load(spec: KernelSpec, arch: str) -> CompiledKernel:
    bundle = named_bundle()
    if bundle is not None and (kernel := bundle.kernel(spec, arch)) is not None:
        return kernel
    if not has_compiler():
        where = f"{VARIABLE} names no bundle" if bundle is None else f"the bundle {bundle.path} lacks it"
        raise BundleError(
            f"this call needs the kernel {spec.builder}{spec.args} for {arch}, but {where}, and "
            "nvidia-cutlass-dsl is not installed. Where it is, make the call once and run `bundle --cached`"
        )
    return compiler.load_object(object_code(spec, arch, cache_dir()), spec.symbol(arch))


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


def precompile(specs: Iterable[KernelSpec], arch: str) -> int:
    """Fills the disk cache, on every core, and says how many kernels it lacked."""
    from tqdm import tqdm

    root = cache_dir().absolute()
    missing = [spec for spec in dict.fromkeys(specs) if _read(_entry_path(spec, arch, root)) is None]
    pool = compiler.process_pool()
    try:
        jobs = [pool.submit(_store, spec, arch, root) for spec in missing]
        for job in tqdm(as_completed(jobs), "compiling", len(jobs), leave=False, unit="kernel", delay=1):
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return len(missing)


def _store(spec: KernelSpec, arch: str, root: Path) -> None:
    if object_code(spec, arch, root) != _read(_entry_path(spec, arch, root)):
        raise OSError(f"can't keep compiled kernels in {root}")


def stored_objects(arch: str) -> Iterator[tuple[str, bytes]]:
    """Each sound entry's symbol and object file."""
    for entry in sorted(_folder(cache_dir()).glob(f"*_{arch}.bin")):
        if (code := _read(entry)) is not None:
            yield entry.stem, code


def _compile(spec: KernelSpec, arch: str) -> bytes:
    _log.info("compiling %s for %s", spec, arch)
    return compiler.compile_object(spec, arch)


def _entry_path(spec: KernelSpec, arch: str, root: Path) -> Path:
    return _folder(root) / f"{spec.symbol(arch)}.bin"


def _folder(root: Path) -> Path:
    folder = root / compiler.toolchain_fingerprint()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    # Entries are run as code, so nobody else may have been able to write them.
    status = folder.stat()
    if status.st_uid not in (0, os.getuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {folder}")
    return folder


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
