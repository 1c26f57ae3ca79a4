"""`precompile` and `bundle`, which compile the same kernels. Neither needs a GPU."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from ..kernels.causal_conv1d import coverage as conv1d
from ..kernels.conv2d import coverage as conv2d
from ..kernels.floor import launch as floor
from ..kernels.gemv_nvfp4 import coverage as nvfp4
from ..kernels.moe_combine import coverage as moe
from ..runtime import cache
from ..runtime.arguments import PTX_TYPES
from ..runtime.choices import Choices
from ..runtime.compiler import KernelSpec
from ..runtime.device import TYPICAL_DEVICES, cuda_device, typical_device
from ..runtime.folders import cache_dir
from ..runtime.linker import link
from ..workloads.base import DTYPES

OPS: dict[str, Sequence[Callable[[Choices], Iterable[KernelSpec]]]] = {
    "gemv": [nvfp4.gemv],
    "linear": [nvfp4.linear],
    "quantize": [nvfp4.convert],
    "grouped_linear": [nvfp4.grouped_linear],
    "moe_mlp": [nvfp4.moe_mlp, moe.dispatch, moe.combine],
    "moe_dispatch": [moe.dispatch],
    "moe_combine": [moe.combine],
    "expert_parallel": [moe.expert_parallel],
    "conv2d": [conv2d.conv2d],
    "causal_conv1d": [conv1d.forward],
    "causal_conv1d_update": [conv1d.update],
    "causal_conv1d_varlen": [conv1d.varlen],
    "causal_conv1d_backward": [conv1d.backward],
    "floor": [lambda _: floor.KERNELS],
}


def kernels_of(ops: Iterable[str], arch: str, dtypes: Iterable[str]) -> list[KernelSpec]:
    choices = Choices(typical_device(arch), [PTX_TYPES[DTYPES[name]] for name in dtypes])
    parts = dict.fromkeys(part for op in ops for part in OPS[op])
    return list(dict.fromkeys(spec for part in parts for spec in part(choices)))


def add_precompile_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", nargs="+", choices=TYPICAL_DEVICES, help="default: that of this GPU")
    parser.add_argument("--ops", nargs="*", choices=OPS, default=OPS, metavar="OP", help=", ".join(OPS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES, help="default: all")


def add_bundle_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="the library to write, such as kernels.so")
    add_precompile_arguments(parser)
    parser.add_argument("--cached", action="store_true", help="add all else that is in the compile cache")


def _compiled(arguments: argparse.Namespace) -> dict[str, list[KernelSpec]]:
    if not arguments.arch and not torch.cuda.is_available():
        raise ValueError("torch sees no GPU, so name the architecture, as in --arch sm_90a")
    found = {}
    for arch in dict.fromkeys(arguments.arch or [cuda_device(torch.cuda.current_device()).arch]):
        found[arch] = kernels_of(arguments.ops, arch, arguments.dtypes)
        compiled = cache.precompile(found[arch], arch)
        print(f"{arch}: {len(found[arch])} kernels in {cache_dir()}, {compiled} of them new")
    return found


def precompile(arguments: argparse.Namespace) -> None:
    """Fill the compile cache with the kernels that the ops can choose."""
    _compiled(arguments)


def bundle(arguments: argparse.Namespace) -> None:
    """Link the kernels that the ops can choose into a library that needs no compiler."""
    path: Path = arguments.path
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"the path must name a file in a folder that exists, got {path}")
    found = _compiled(arguments)
    objects = {s.symbol(a): cache.object_code(s, a, cache_dir()) for a, specs in found.items() for s in specs}
    if arguments.cached:
        objects |= {symbol: code for arch in found for symbol, code in cache.stored_objects(arch)}
    if not objects:
        raise ValueError("there is nothing to link: name some ops, or run your program first")
    manifest = link(objects.values(), list(found), path)
    print(f"Wrote {path}: {manifest.kernels} kernels, {path.stat().st_size / 2**20:.1f} MiB")
