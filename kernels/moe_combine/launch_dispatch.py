"""From a dispatch's tensors to its launches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...runtime.compiler import KernelSpec
from ...runtime.device import cuda_device
from ...runtime.family import KernelFamily, ceil_div
from ...runtime.launch import Launcher, addresses
from ...runtime.selection import select
from . import selector
from .config import DISPATCH_WARPS, ROW_TYPES, KernelConfig, Problem, bucket, check
from .geometry import PARTS
from .rows import RowInput, Rows, byte_strides, check_count, copy_geometry


def steps(units: tuple[int, ...], config: KernelConfig, ranked: bool) -> list[KernelSpec | None]:
    """The count, the dispatch and the scatter."""
    copies = ranked or not config.scatter_warps
    return [
        KernelSpec("moe_combine.count", (ranked,)) if config.count_first else None,
        KernelSpec("moe_combine.dispatch", (units, config.count_first, ranked, copies)),
        None if copies else KernelSpec("moe_combine.scatter", (units,)),
    ]


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    """For dense rows without scales."""
    return list(filter(None, steps((Rows.dense(problem.row_bytes).unit,), config, problem.world > 1)))


FAMILY = KernelFamily(
    name="moe_dispatch",
    problem_type=Problem,
    config_type=KernelConfig,
    shipped_tables=Path(__file__).with_name("tuning"),
    bucket=bucket,
    check=functools.partial(check, DISPATCH_WARPS),
    heuristic=selector.dispatch_heuristic,
    candidates=selector.dispatch_candidates,
    kernels=kernels,
)


def problem_of(x: Tensor, ids: Tensor, experts: int, align: int) -> Problem:
    return Problem(len(x), x.shape[1], ids.shape[1], ROW_TYPES[x.dtype], experts, align)


def choose(problem: Problem, device: torch.device, config: KernelConfig | None) -> KernelConfig:
    """The config, with a count of blocks."""
    gpu = cuda_device(device.index)
    chosen = select(FAMILY, problem, gpu, config).config
    return dataclasses.replace(
        chosen, blocks=chosen.blocks or selector.dispatch_heuristic(problem, gpu).blocks
    )


def id_fields(ids: Tensor) -> list[int]:
    return [*byte_strides(ids), ids.dtype == torch.int64, 0]


class Sorter:
    """A dispatch's launches. Between ranks, `header` is the address of this rank's buffer."""

    def __init__(
        self,
        problem: Problem,
        config: KernelConfig,
        parts: Sequence[Rows],
        ids: Sequence[int],
        device: torch.device,
        header: int = 0,
    ) -> None:
        count, dispatch, scatter = steps(tuple(part.unit for part in parts), config, header != 0)
        assert dispatch is not None
        geometry, self._header = copy_geometry(problem, config, parts, ids), header
        self._count = count and Launcher(count, device, geometry)
        self._dispatch, self._scatter = Launcher(dispatch, device, geometry), None
        if scatter:
            items = problem.tokens * sum(part.pieces for part in parts)
            grid = KernelConfig(max(ceil_div(items, config.scatter_warps), 1), config.scatter_warps)
            self._scatter = Launcher(scatter, device, copy_geometry(problem, grid, parts, ids))

    def __call__(self, *tensors: int) -> None:
        """The addresses of `dispatch.Tensors`, up to `parts`, which only `count_first` needs."""
        if self._count:
            self._count(tensors[3], tensors[8], self._header)
        self._dispatch(*tensors, self._header)
        if self._scatter:
            self._scatter(*tensors[:3], *tensors[4:6])


def new_parts(experts: int, device: torch.device) -> Tensor:
    return torch.empty((PARTS, experts), dtype=torch.int32, device=device)


def plan(
    x: Tensor,
    ids: Tensor,
    scales: Tensor | None,
    rows: Tensor,
    experts: int,
    align: int,
    config: KernelConfig | None,
) -> Callable[..., None]:
    """It takes x, ids and scales, and fills the rows, their scales, the offsets, the counts and the slots."""
    check_count("rows", len(rows))
    problem, inputs = problem_of(x, ids, experts, align), [RowInput(t) for t in (x, scales) if t is not None]
    chosen = choose(problem, x.device, config)
    sort = Sorter(problem, chosen, [each.rows for each in inputs], id_fields(ids), x.device)

    def fill(x: Tensor, ids: Tensor, scales: Tensor | None, *results: Tensor | None) -> None:
        x, scales = inputs[0].readable(x), None if scales is None else inputs[1].readable(scales)
        parts = new_parts(experts, x.device) if chosen.count_first else None
        sort(*addresses(x, scales, results[4], ids, *results[:4], parts))

    return fill
