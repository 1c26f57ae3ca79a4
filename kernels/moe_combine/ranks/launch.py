"""From one rank's tensors to its launches: an offer that ends in a meeting, and then the one-GPU kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....runtime.arguments import PTX_TYPES
from ....runtime.compiler import KernelSpec
from ....runtime.device import WARP, cuda_device
from ....runtime.family import ceil_div, divisor
from ....runtime.launch import Launcher, addresses
from .. import launch_combine, launch_dispatch
from ..config import FP8_WIDTH, ROW_TYPES, KernelConfig, Problem
from ..geometry import PIECE_ACCESSES
from ..rows import RowInput, Rows, copy_geometry
from . import header as fields
from .buffer import Layout
from .settings import Settings


def dispatch_problem(s: Settings, tokens: int) -> Problem:
    return Problem(tokens, s.columns, s.topk, ROW_TYPES[s.dispatch_dtype], s.local_experts, s.align, s.world)


def combine_problem(s: Settings, tokens: int, zero_copy: bool) -> Problem:
    dtype = "e4m3" if s.fp8_combine else PTX_TYPES[s.dtype]
    return Problem(tokens, s.hidden, s.topk, dtype, s.local_experts, 1, s.world, zero_copy)


def token_offer(units: tuple[int, ...]) -> KernelSpec:
    return KernelSpec("moe_combine.ranks.offer_tokens", (units,))


def row_offer(unit: int, dtype: str, fp8_group: int) -> KernelSpec:
    return KernelSpec("moe_combine.ranks.offer_rows", (unit, dtype if fp8_group else "", fp8_group))


def plan_dispatch(
    s: Settings, buffer: Tensor, x: Tensor, ids: Tensor, scales: Tensor | None, config: KernelConfig | None
) -> Callable[..., None]:
    """It takes x, ids and scales, and fills the rows, their scales, the offsets, the counts and the parts."""
    import tvm_ffi

    problem, device, header = dispatch_problem(s, len(x)), buffer.device, buffer.data_ptr()
    config, staging = launch_dispatch.choose(problem, device, config), Layout(s).staging
    inputs = [RowInput(tensor) for tensor in (x, scales) if tensor is not None]
    parts, id_rank = [each.rows for each in inputs], 4 * s.max_tokens * s.topk
    offering = dataclasses.replace(config, blocks=min(config.blocks, max(len(x) * parts[0].pieces, 1)))
    offer = Launcher(
        token_offer(tuple(part.unit for part in parts)),
        device,
        copy_geometry(problem, offering, parts, (*launch_dispatch.id_fields(ids)[:3], id_rank)),
    )
    # The limits are checked on the most tokens that the other ranks can have.
    largest, staged = dispatch_problem(s, s.max_tokens), [Rows.dense(part.nbytes) for part in parts]
    sort = launch_dispatch.Sorter(largest, config, staged, (4 * s.topk, 4, 0, id_rank), device, header)
    offsets: Any = tvm_ffi.Array(list(staging))

    def fill(x: Tensor, ids: Tensor, scales: Tensor | None, *results: Tensor | None) -> None:
        x, scales = inputs[0].readable(x), None if scales is None else inputs[1].readable(scales)
        offer(*addresses(x, scales, ids), header, offsets)
        sort(staging.x, staging.scales, staging.slots, header + staging.ids, *addresses(*results))

    return fill


def _plan_row_offer(s: Settings, rows: Rows | None, device: torch.device) -> Launcher:
    """Without `rows`, it only meets the other ranks."""
    parts, group = [rows or Rows.dense(16)], s.fp8_group if rows else 0
    config = KernelConfig(cuda_device(device.index).sm_count, 16) if rows else KernelConfig(1, 1)
    problem = dataclasses.replace(combine_problem(s, s.capacity if rows else 0, False), topk=1, world=1)
    geometry = copy_geometry(problem, config, parts)
    if group:
        pieces = ceil_div(s.hidden, FP8_WIDTH * WARP * PIECE_ACCESSES)
        geometry = geometry._replace(pieces=divisor(pieces), scale_bytes=4 * s.hidden // group)
    return Launcher(row_offer(parts[0].unit, PTX_TYPES[s.dtype], group), device, geometry)


def plan_combine(
    s: Settings,
    buffer: Tensor,
    rows: Tensor | None,
    weights: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    config: KernelConfig | None,
) -> Callable[..., None]:
    """It takes the dispatch's offsets, then these four tensors. `rows` is None if they are in `buffer`."""
    layout, device, header = Layout(s), buffer.device, buffer.data_ptr()
    source = None if rows is None else RowInput(rows, 16 if s.fp8_combine else 1)
    offer = _plan_row_offer(s, None if source is None else source.rows, device)
    staged = (layout.fp8_rows, layout.fp8_scales) if s.fp8_combine else (layout.rows, 0)
    tensors = launch_combine.Tensors(
        torch.empty(
            s.capacity, s.hidden, dtype=torch.float8_e4m3fn if s.fp8_combine else s.dtype, device="meta"
        ),
        torch.empty(len(out), s.topk, dtype=torch.int32, device="meta"),
        weights,
        torch.empty(s.capacity, s.hidden // s.fp8_group, dtype=torch.float32, device="meta")
        if s.fp8_combine
        else None,
        residual,
        out,
    )
    summer = launch_combine.Summer(combine_problem(s, len(out), rows is None), tensors, device, config, True)

    def fill(
        offsets: Tensor, rows: Tensor | None, weights: Tensor | None, residual: Tensor | None, out: Tensor
    ) -> None:
        rows = None if rows is None or source is None else source.readable(rows)
        residual, last_offset = summer.readable_residual(residual), offsets.data_ptr() + 4 * s.local_experts
        offer(*addresses(rows), last_offset, header + staged[0], header + staged[1], header, fields.COMBINING)
        summer.launch(*staged, header + layout.staging.slots, *addresses(weights, residual, out), header)

    return fill


def meet_to_close(s: Settings, buffer: Tensor) -> None:
    _plan_row_offer(s, None, buffer.device)(0, 0, 0, 0, buffer.data_ptr(), fields.CLOSING)
