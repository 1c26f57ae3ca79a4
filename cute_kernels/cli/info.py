"""Show versions, GPUs, the compile cache and the tuning tables."""

import argparse

import torch
from tabulate import tabulate

from .. import __version__
from ..runtime.cache import cache_dir
from ..runtime.compiler import toolchain_fingerprint
from ..runtime.device import cuda_device, typical_device
from ..runtime.selection import table_paths
from ..runtime.tables import read_table, user_tables_dir
from ..workloads import CASES


def run(_: argparse.Namespace) -> None:
    import cutlass
    import tvm_ffi

    devices = [cuda_device(index) for index in range(torch.cuda.device_count())]
    kernels = len(list((cache_dir() / toolchain_fingerprint()).glob("*.bin")))
    rows = [
        ("cute_kernels", __version__),
        ("torch", torch.__version__),
        ("nvidia-cutlass-dsl", f"{cutlass.__version__}, CUDA {cutlass.CUDA_VERSION.major}"),
        ("apache-tvm-ffi", tvm_ffi.__version__),
        *[(f"GPU {i}", f"{d.model}, {d.arch}, {d.sm_count} SMs") for i, d in enumerate(devices)],
        *([] if devices else [("GPU", "none; CPU tensors run the torch references")]),
        ("compile cache", f"{cache_dir()} ({kernels} kernels)"),
        ("your tuning tables", str(user_tables_dir())),
    ]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    for device in dict.fromkeys(devices or [typical_device("sm_90a")]):
        print(f"\nTables for {device.model}:")
        for family in (case_type.demo().request().family for case_type in CASES.values()):
            found = [(path, len(read_table(path, family, device))) for path in table_paths(family, device)]
            tables = [f"{count} entries in {path}" for path, count in found if count]
            print(f"  {family.name}: {'; '.join(tables) or 'none'}")
