"""The ways to get the package, each tried outside the checkout."""

import shutil
import subprocess

import pytest

from cute_kernels.workloads import CASES

from .processes import ROOT, output, start

SOURCES = ("cute_kernels", "kernels")


def files_under(folder):
    paths = [parent / name for parent, _, names in folder.walk(follow_symlinks=True) for name in names]
    return {path.relative_to(folder): path.read_bytes() for path in paths if path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A repository with the files as they are now, since a build leaves litter."""
    folder = tmp_path_factory.mktemp("project")
    for name in SOURCES:
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


def test_a_wheel_an_sdist_and_a_git_url_install_the_same_working_package(project, tmp_path):
    output(start("-m", "build", "--no-isolation", "--sdist", "--wheel", "--outdir", tmp_path, cwd=project))
    sources = [*tmp_path.glob("*.whl"), *tmp_path.glob("*.tar.gz"), f"git+{project.as_uri()}"]
    assert len(sources) == 3
    for number, source in enumerate(sources):
        site = tmp_path / f"site{number}"
        options = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site
        output(start("-m", "pip", "install", *options, source, cwd=tmp_path))
        assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["cute_kernels"]
        assert files_under(site / "cute_kernels") == files_under(ROOT / "cute_kernels")
    assert output(start("-c", "import cute_kernels as ck; print(*ck.__path__)", cwd=site)).startswith(
        str(site)
    )
    printed = output(start("-m", "cute_kernels", "demo", cwd=site, CUDA_VISIBLE_DEVICES=""))
    assert printed.startswith("No GPU")
    assert printed.count("but not run") == len(CASES)


def test_vendored_copy_works_beside_the_original(tmp_path):
    shutil.copytree(
        ROOT / "cute_kernels", tmp_path / "engine" / "fast", ignore=shutil.ignore_patterns("__pycache__")
    )
    script = """
import sys, torch
from engine import fast
from engine.fast.cli import main
assert main(["precompile", "--arch", "sm_90a", "--ops", "floor"]) == 0
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(4, 32, dtype=torch.bfloat16, device=device, requires_grad=True)
y = fast.linear(x, fast.quantize(x))
assert "cute_kernels" not in sys.modules
import cute_kernels as ck
assert torch.equal(y, ck.linear(x, ck.quantize(x)))
y.sum().backward()
print(torch.ops.engine_fast.gemv, torch.ops.cute_kernels.gemv)
"""
    script = f"import sys; sys.path.append({str(tmp_path)!r})\n{script}"
    printed = output(start("-c", script, CUTE_KERNELS_CACHE_DIR=tmp_path / "cache"))
    assert printed.endswith("engine_fast.gemv cute_kernels.gemv")
