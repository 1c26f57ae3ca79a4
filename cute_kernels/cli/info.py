"""`info`."""

import argparse

import torch
from tabulate import tabulate

from .. import __version__
from ..runtime.bundle import named_bundle
from ..runtime.cache import has_compiler
from ..runtime.compiler import toolchain_fingerprint
from ..runtime.device import cuda_device, typical_device
from ..runtime.folders import cache_dir, user_tables_dir
from ..runtime.selection import table_paths
from ..runtime.tables import read_table
from ..workloads import CASES


def _compiler_rows() -> list[tuple[str, str]]:
    if not has_compiler():
        return [("nvidia-cutlass-dsl", "not installed, so only a bundle's kernels can run")]
    import cutlass

    kernels = len(list((cache_dir() / toolchain_fingerprint()).glob("*.bin")))
    return [
        ("nvidia-cutlass-dsl", f"{cutlass.__version__}, CUDA {cutlass.CUDA_VERSION.major}"),
        ("compile cache", f"{cache_dir()} ({kernels} kernels)"),
    ]


def _bundle_text() -> str:
    if (bundle := named_bundle()) is None:
        return "none"
    m = bundle.manifest
    return f"{bundle.path} ({m.kernels} kernels for {', '.join(m.archs)}, by DSL {m.dsl} for CUDA {m.cuda})"


def run(_: argparse.Namespace) -> None:
    """Show versions, GPUs, the compile cache, the bundle and the tuning tables."""
    import tvm_ffi

    devices = [cuda_device(index) for index in range(torch.cuda.device_count())]
    rows = [
        ("cute_kernels", __version__),
        ("torch", torch.__version__),
        ("apache-tvm-ffi", tvm_ffi.__version__),
        *_compiler_rows(),
        ("bundle", _bundle_text()),
        *[(f"GPU {i}", f"{d.model}, {d.arch}, {d.sm_count} SMs") for i, d in enumerate(devices)],
        *([] if devices else [("GPU", "none; CPU tensors run the torch references")]),
        ("your tuning tables", str(user_tables_dir())),
    ]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    for device in dict.fromkeys(devices or [typical_device("sm_90a")]):
        print(f"\nTables for {device.model}:")
        for family in (case_type.demo().request().family for case_type in CASES.values()):
            found = [(path, len(read_table(path, family, device))) for path in table_paths(family, device)]
            tables = [f"{count} entries in {path}" for path, count in found if count]
            print(f"  {family.name}: {'; '.join(tables) or 'none'}")
