"""From a kernel's description to an object file, and from that to a callable. Needs no GPU."""

import functools
import hashlib
import importlib
import multiprocessing
import os
import platform
import tempfile
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CompiledKernel = Callable[..., None]

_PACKAGE = __name__.removesuffix(".runtime.compiler")

# Two threads inside the DSL's compiler can abort the process.
_dsl_lock = threading.Lock()


def _renew_lock() -> None:
    global _dsl_lock
    _dsl_lock = threading.Lock()


# A forked child would wait forever for a thread that it doesn't have.
os.register_at_fork(after_in_child=_renew_lock)


@dataclass(frozen=True)
class KernelSpec:
    """One compiled kernel: `build(arch, *args)` in the module kernels/<builder>.

    `build` returns a `cute.jit` host function and an example of each of its arguments but the last,
    which is the stream. The `repr` of `args` must tell any two different kernels apart.
    """

    builder: str
    args: tuple[Hashable, ...]

    def symbol(self, arch: str) -> str:
        digest = hashlib.sha256(repr((self.builder, self.args, arch)).encode()).hexdigest()
        return f"{self.builder.replace('.', '_')}_{digest[:24]}_{arch}"


@functools.cache
def sources_fingerprint() -> str:
    here, digest = Path(__file__).parent, hashlib.sha256()
    for source in sorted([*here.glob("*.py"), *(here.parent / "kernels").rglob("*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


@functools.cache
def toolchain_fingerprint() -> str:
    """Changes whenever the same spec could compile to something else."""
    import cutlass
    import tvm_ffi

    versions = cutlass.__version__, str(cutlass.CUDA_VERSION), tvm_ffi.__version__, platform.machine()
    return hashlib.sha256(repr((*versions, sources_fingerprint())).encode()).hexdigest()[:24]


def compile_kernel(spec: KernelSpec, arch: str, *, forbid_spills: bool = False) -> Any:
    options = f"--enable-tvm-ffi --gpu-arch {arch}"
    if forbid_spills:
        options += " --ptxas-options='--warn-on-spills --warn-on-local-memory-usage --warning-as-error'"
    with _dsl_lock:
        from cutlass import cute

        builder = importlib.import_module(f"{_PACKAGE}.kernels.{spec.builder}")
        host, examples = builder.build(arch, *spec.args)
        return cute.compile(host, *examples, cute.runtime.make_fake_stream(), options=options)


def _target_any_cpu(module: Any) -> None:
    """Or the host's side would use all that this very CPU has, and crash on another machine's."""
    from cutlass._mlir import ir

    with module.context:
        cpu = ir.StringAttr.get("x86-64" if platform.machine() == "x86_64" else "generic")
        for op in module.body.operations:
            if op.operation.name == "llvm.func":
                op.attributes["target_cpu"] = cpu
                op.attributes["target_features"] = ir.Attribute.parse("#llvm.target_features<[]>")


def compile_object(spec: KernelSpec, arch: str) -> bytes:
    compiled = compile_kernel(spec, arch)
    with _dsl_lock, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        _target_any_cpu(compiled.ir_module)
        compiled.export_to_c(str(path), function_name=spec.symbol(arch))
        return path.read_bytes()


def process_pool() -> ProcessPoolExecutor:
    """Workers for compiling. They fork from a server that has imported the DSL but never touched CUDA."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "cutlass.cute"])
    return ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), 32), context)


def load_object(code: bytes, symbol: str) -> CompiledKernel:
    with _dsl_lock, tempfile.NamedTemporaryFile(suffix=".o") as file:
        from cutlass import cute

        file.write(code)
        file.flush()
        kernel: CompiledKernel = cute.runtime.load_module(file.name, enable_tvm_ffi=True)[symbol]
        return kernel
