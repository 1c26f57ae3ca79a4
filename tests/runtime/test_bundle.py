import shutil
import subprocess

import pytest
import torch

import cute_kernels as ck
from cute_kernels.cli import main
from cute_kernels.kernels.floor.launch import KERNELS
from cute_kernels.runtime import bundle, cache
from cute_kernels.runtime.compiler import KernelSpec
from cute_kernels.workloads import CASES
from cute_kernels.workloads.base import check_result

from ..processes import output, start

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="a bundle uses torch's CUDA runtime")

ARCH, OTHER_SPEC = "sm_90a", KernelSpec("floor.move", (64, 2))
# As if only torch and tvm-ffi were installed.
BARE = """
import sys
sys.modules.update(dict.fromkeys(["cutlass", "numpy", "safetensors", "tabulate", "tqdm", "transformers"]))
import torch, cute_kernels as ck
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTE_KERNELS_CACHE_DIR", str(folder / "cache"))
        path = folder / "-o a user's kernels, ü.so"
        assert main(["bundle", str(path), "--arch", ARCH, "--ops", "floor"]) == 0
    return path


@pytest.fixture
def path(built, tmp_path, monkeypatch):
    shutil.copytree(built.parent, tmp_path / "copy")
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "copy" / "cache"))
    monkeypatch.setenv(bundle.VARIABLE, str(tmp_path / "copy" / built.name))
    monkeypatch.setattr(cache, "_loaded", {})
    return tmp_path / "copy" / built.name


def test_loads_with_only_torch_and_tvm_ffi_and_names_a_missing_kernel(path):
    script = f"""{BARE}
from cute_kernels.runtime.cache import load_kernel
from cute_kernels.runtime.compiler import KernelSpec
assert all(callable(load_kernel(spec, {ARCH!r})) for spec in {KERNELS})
x = torch.ones(4, 16, dtype=torch.bfloat16)
assert ck.explain(ck.linear, x, ck.quantize(x), arch={ARCH!r}).source == "heuristic"
try:
    load_kernel({OTHER_SPEC}, {ARCH!r})
except ck.BundleError as error:
    print(error)
try:
    load_kernel({KERNELS[0]}, {ARCH!r})(0, 0, (1, 0, 0, 0, 0), 0)
except RuntimeError as error:
    print(error)
"""
    printed = output(start("-c", script, CUDA_VISIBLE_DEVICES=""))
    assert "CUDA" in printed.splitlines()[-1]  # A launch that fails raises.
    assert f"floor.move(64, 2) for {ARCH}" in printed
    assert f"{path} lacks it" in printed


def test_only_a_missing_kernel_is_compiled_and_cached_adds_it(path, caplog, capsys):
    caplog.set_level("INFO", "cute_kernels")
    shutil.rmtree(path.parent / "cache")
    assert all(callable(cache.load_kernel(spec, ARCH)) for spec in (*KERNELS, OTHER_SPEC))
    assert caplog.text.count("compiling") == 1
    cache.object_code(OTHER_SPEC, "sm_80", path.parent / "cache")
    assert main(["bundle", str(path.with_name("more.so")), "--arch", ARCH, "--ops", "--cached"]) == 0
    more = bundle.Bundle(path.with_name("more.so"))
    assert more.manifest.kernels == 1
    assert callable(more.kernel(OTHER_SPEC, ARCH))
    assert main(["info"]) == 0
    assert f"{path} (5 kernels for {ARCH}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("arch", "it is for sm_90a, and this GPU is sm_80"),
        ("sources", "another version of this package"),
        ("tvm-ffi", "and this is 0.0"),
        ("driver", "needs a driver for CUDA 1[23], and this one has 11"),
        ("missing", "No such file"),
        ("truncated", "cut short"),
        ("empty", "cut short"),
    ],
)
def test_refused_by_name(path, monkeypatch, fault, message):
    changes = {
        "arch": lambda: None,
        "sources": lambda: monkeypatch.setattr(bundle, "sources_fingerprint", lambda: "other"),
        "tvm-ffi": lambda: monkeypatch.setattr("tvm_ffi.__version__", "0.0"),
        "driver": lambda: monkeypatch.setattr(bundle, "_driver_cuda", lambda: 11),
        "missing": path.unlink,
        "truncated": lambda: path.write_bytes(path.read_bytes()[:20000]),
        "empty": lambda: path.write_bytes(b""),
    }
    changes[fault]()
    with pytest.raises(ck.BundleError, match=message) as raised:
        cache.load_kernel(KERNELS[0], "sm_80" if fault == "arch" else ARCH)
    assert str(path) in str(raised.value)


def test_host_code_runs_on_any_cpu(built):
    listing = subprocess.run(["objdump", "-d", built], capture_output=True, text=True, check=True).stdout
    assert "__tvm_ffi_floor_move" in listing
    assert "\tvmov" not in listing  # AVX, which the first x86-64 processors lack.


def test_a_failed_link_keeps_the_old_bundle(path, monkeypatch, capsys):
    before = path.read_bytes()
    monkeypatch.setenv("PATH", "")
    assert main(["bundle", str(path), "--arch", ARCH, "--ops", "floor"]) == 1
    assert "'cc'" in capsys.readouterr().err
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("precompile", "name the architecture"),
        ("bundle nowhere/a.so --arch sm_80", "a folder that exists"),
        ("bundle a.so --arch sm_80 --ops", "nothing to link"),
    ],
)
def test_bad_commands(monkeypatch, tmp_path, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err


def test_precompile_says_when_it_could_keep_nothing(path, monkeypatch, capsys):
    assert main(["precompile", "--arch", ARCH, "--ops", "floor"]) == 0
    assert "5 kernels" in (printed := capsys.readouterr().out)
    assert "0 of them new" in printed
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", "/proc/nowhere")
    assert main(["precompile", "--arch", ARCH, "--ops", "floor"]) == 1


@pytest.mark.gpu
def test_every_op_runs_from_a_bundle(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv(bundle.VARIABLE, raising=False)
    script = """
import sys, torch
from cute_kernels.workloads import CASES
for case in (case_type.demo() for case_type in CASES.values()):
    torch.manual_seed(0)
    torch.save(case.outcome(case.arguments("cuda")), f"{sys.argv[1]}/{type(case).__name__}")
"""
    (tmp_path / "bundled").mkdir()
    output(start("-c", script, tmp_path))
    assert main(["bundle", str(tmp_path / "all.so"), "--ops", "--cached"]) == 0
    output(start("-c", BARE + script, tmp_path / "bundled", CUTE_KERNELS_BUNDLE=tmp_path / "all.so"))
    for case in (case_type.demo() for case_type in CASES.values()):
        torch.manual_seed(0)
        result = torch.load(tmp_path / "bundled" / type(case).__name__)
        check_result(result, *case.expected(*case.arguments("cuda")))
