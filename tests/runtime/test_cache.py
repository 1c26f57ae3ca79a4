import errno
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cute_kernels.runtime import cache, compiler
from cute_kernels.runtime.compiler import KernelSpec

from ..processes import output, start

SPEC, OTHER_SPEC, ARCH = KernelSpec("floor.move", (128, 2)), KernelSpec("floor.move", (128, 4)), "sm_90a"
PRELUDE = f"""
import logging, multiprocessing, os, pathlib, signal, sys
from cute_kernels.runtime import cache, compiler
from cute_kernels.runtime.compiler import KernelSpec
logger = logging.getLogger("cute_kernels")
logger.setLevel("INFO")
logger.addHandler(logging.StreamHandler(sys.stdout))
def load():
    assert callable(cache.load_kernel({SPEC}, {ARCH!r}))
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    folder = tmp_path / "a cache's folder, ü"
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(folder))
    monkeypatch.setattr(cache, "_loaded", {})
    return folder


@pytest.fixture
def compiles(caplog):
    caplog.set_level("INFO", "cute_kernels")
    return lambda: caplog.text.count("compiling")


def entries(root):
    return sorted(root.glob("*/*.bin"))


def test_memory_then_disk(root, compiles):
    assert cache.load_kernel(SPEC, ARCH) is cache.load_kernel(SPEC, ARCH)
    assert "compiling" not in output(start("-c", PRELUDE + "load()"))
    assert compiles() == len(entries(root)) == 1


def test_key_has_the_arguments_and_the_architecture(root, compiles):
    codes = {cache.object_code(spec, arch, root) for spec in (SPEC, OTHER_SPEC) for arch in (ARCH, "sm_80")}
    assert len(codes) == compiles() == 4


@pytest.mark.parametrize("changed", ["move.py", "launch.py", "cutlass.__version__", "cutlass.CUDA_VERSION"])
def test_key_has_the_sources_and_the_tools(monkeypatch, changed):
    before, read_bytes = compiler.toolchain_fingerprint(), Path.read_bytes
    monkeypatch.setattr(compiler, "sources_fingerprint", compiler.sources_fingerprint.__wrapped__)
    assert compiler.toolchain_fingerprint.__wrapped__() == before
    if changed.startswith("cutlass"):
        monkeypatch.setattr(changed, "other")
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"#" * (path.name == changed))
    assert compiler.toolchain_fingerprint.__wrapped__() != before


@pytest.mark.parametrize("damage", ["empty", "truncated", "one bit", "another kernel"])
def test_damaged_entry_is_a_miss_and_is_mended(root, compiles, damage):
    cache.object_code(SPEC, ARCH, root)
    (entry,) = entries(root)
    cache.object_code(OTHER_SPEC, ARCH, root)
    (other,) = set(entries(root)) - {entry}
    good = entry.read_bytes()
    flipped = good[:5000] + bytes([good[5000] ^ 1]) + good[5001:]
    entry.write_bytes(
        {"empty": b"", "truncated": good[:-99], "one bit": flipped}.get(damage, other.read_bytes())
    )
    assert callable(cache.load_kernel(SPEC, ARCH))
    cache.object_code(SPEC, ARCH, root)
    assert compiles() == 3


def test_eight_forked_processes_compile_once(root):
    script = """
import cutlass.cute
with compiler._dsl_lock:  # As if another thread were compiling at the moment of the fork.
    children = [multiprocessing.get_context("fork").Process(target=load) for _ in range(8)]
    for child in children:
        child.start()
for child in children:
    child.join()
sys.exit(any(child.exitcode for child in children))
"""
    assert output(start("-c", PRELUDE + script)).count("compiling") == 1
    assert len(entries(root)) == 1


def test_threads_compile_each_kernel_once(compiles):
    with ThreadPoolExecutor(8) as pool:
        kernels = list(pool.map(lambda spec: cache.load_kernel(spec, ARCH), [SPEC, OTHER_SPEC] * 4))
    assert len({id(kernel) for kernel in kernels}) == compiles() == 2


def test_writer_killed_halfway(root, compiles):
    script = """
write = pathlib.Path.write_bytes
def die(path, data):
    write(path, data[: len(data) // 2])
    os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.write_bytes = die
load()
"""
    process = start("-c", PRELUDE + script)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert list(root.glob("*/*.part"))
    assert callable(cache.load_kernel(SPEC, ARCH))
    assert compiles() == len(entries(root)) == 1
    assert not list(root.glob("*/*.part"))


def test_unwritable_home_costs_a_compile(monkeypatch):
    for name in ("CUTE_KERNELS_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", "/proc")  # Which not even root can write to.
    with pytest.warns(UserWarning, match="can't keep compiled kernels in /proc/.cache/cute_kernels"):
        assert callable(cache.load_kernel(SPEC, ARCH))


def test_full_disk_costs_a_compile(root, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", refuse)
    with pytest.warns(UserWarning, match="No space left"):
        assert callable(cache.load_kernel(SPEC, ARCH))
    assert not entries(root)


def test_folder_is_private_and_an_open_one_is_not_trusted(root, compiles):
    cache.object_code(SPEC, ARCH, root)
    folder = entries(root)[0].parent
    assert stat.S_IMODE(root.stat().st_mode) == stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        cache.object_code(SPEC, ARCH, root)
    assert compiles() == 2


def test_precompile_fills_the_disk(root, compiles):
    cache.precompile([SPEC, OTHER_SPEC, SPEC], ARCH)
    assert len(entries(root)) == 2
    cache.load_kernel(OTHER_SPEC, ARCH)
    assert compiles() == 0
