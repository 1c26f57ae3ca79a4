"""From a call's tensors to its launches. x and those like it are (rows, channels, tokens)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.arguments import PTX_TYPES, Input, byte_span, index_field
from ...runtime.device import WARP, cuda_device
from ...runtime.family import KernelFamily, ceil_div, divisor, power_of_two_at_least
from ...runtime.launch import Launcher, addresses
from ...runtime.selection import select
from . import families, layouts, selector
from .config import PARTS_AT_A_TIME, VECTOR_BYTES, KernelConfig, Problem
from .geometry import Geometry, Variant

# With more, every block would spend longer on loading their starts than on a search.
_STAGED_SEQUENCES = 1025


class Operands(NamedTuple):
    """What every call has."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    y: Tensor
    silu: bool
    config: KernelConfig | None


def _strides(**tensors: Tensor | None) -> dict[str, int]:
    return {
        f"{name}_{dim}": step * tensor.itemsize
        for name, tensor in tensors.items()
        if tensor is not None
        for dim, step in zip(("row", "channel", "token"), tensor.stride(), strict=True)
    }


def _check_count(what: str, count: int, bits: int) -> None:
    if count >= 2**bits:
        raise ValueError(f"there must be fewer than 2**{bits} {what}, got {count}")


class _Grid:
    """A call's config and variant, and the fields of its geometry as they become known."""

    def __init__(self, family: KernelFamily[Problem, KernelConfig], problem: Problem, o: Operands) -> None:
        self.operands, self.gpu = o, cuda_device(o.x.device.index)
        self.config = select(family, problem, self.gpu, o.config).config
        weights, bias = (PTX_TYPES[t.dtype] for t in (o.weight, o.weight if o.bias is None else o.bias))
        self.variant = v = families.variant_of(problem, self.config)._replace(weights=weights, bias=bias)
        batch, channels, length = o.x.shape
        _check_count("tokens in a row", length, 30)
        _check_count("channels", channels, 24)
        row_tiles = ceil_div(length + (v.tokens - 1) * (v.layout == "ragged"), v.tokens)
        self.groups, self.tiles = channels // v.channels, batch * row_tiles
        self.lanes_across = min(WARP * self.config.warps_across, power_of_two_at_least(self.groups))
        self.fields = {
            "warps": self.config.warps,
            "prefetching_blocks": self.config.prefetch * self.gpu.sm_count * 1024 // self.config.threads,
            "batch": batch,
            "length": length,
            "channels": channels,
            "groups": divisor(self.groups),
            "row_tiles": divisor(max(row_tiles, 1)),
            "lanes_across": divisor(self.lanes_across),
            "blocks_across": divisor(ceil_div(self.groups, self.lanes_across)),
            "x_bytes": byte_span(o.x),
            **_strides(x=o.x, y=o.y),
        }

    def blocks_for(self, threads_per_group: int) -> int:
        if self.variant.layout != "last":
            return ceil_div(self.groups * threads_per_group, self.config.threads)
        down = ceil_div(threads_per_group, self.config.threads // self.lanes_across)
        return down * ceil_div(self.groups, self.lanes_across)

    def add_context(self, seq_idx: Tensor | None, initial: Tensor | None) -> None:
        if seq_idx is not None:
            self.variant = self.variant._replace(seq_idx=True)
            self.fields.update(
                seq_idx_row=seq_idx.stride(0) * seq_idx.itemsize, position_index=index_field(seq_idx)
            )
        if initial is not None and self.variant.halo:
            self.variant = self.variant._replace(history=PTX_TYPES[initial.dtype])
            self.fields.update(_strides(old=initial))

    def add_rolling(self, mode: str, old: Tensor, new: Tensor, sequences: int) -> int:
        """Returns the blocks that it takes."""
        self.variant = layouts.with_rolling(self.variant, mode, old, new)
        _check_count("slots or columns of states", max(len(new), new.shape[2]), 30)
        groups = new.shape[1] // self.variant.state_channels
        self.fields.update(
            _strides(old=old, new=new),
            state_groups=divisor(groups),
            state_blocks=ceil_div(sequences * groups, self.config.threads),
            sequences=sequences,
            slots=len(new),
            columns=divisor(max(new.shape[2], 1)),
        )
        return self.fields["state_blocks"]

    def launcher(self, kernel: str, blocks: int, **fields: int) -> Callable[..., None]:
        """A Launcher, or else a function of the same tensors that first copies the weight or the bias."""
        far = any({**self.fields, **fields}.get(f"{name}_token", 0) >= 2**32 for name in ("x", "y", "dy"))
        o, spec = self.operands, families.spec(kernel, self.variant._replace(far=far))
        _check_count("threads", blocks * self.config.threads, 31)
        launch = Launcher(spec, o.x.device, Geometry(blocks=blocks, **self.fields, **fields))
        weight, bias = (
            None if t is None else Input(t, t.shape, VECTOR_BYTES, t.dim()) for t in (o.weight, o.bias)
        )
        if not any(each and each.copied for each in (weight, bias)):
            return launch

        def with_copies(x: Tensor, *rest: Tensor | None) -> None:
            copies = [
                each.readable(t) if each and t is not None else t
                for each, t in zip((weight, bias), rest, strict=False)
            ]
            launch(*addresses(x, *copies, *rest[2:]))

        return with_copies


def of_tensors(fill: Callable[..., None]) -> Callable[..., None]:
    """The same for a caller that has tensors, where a Runner would give a Launcher addresses."""
    return (lambda *tensors: fill(*addresses(*tensors))) if isinstance(fill, Launcher) else fill


def plan_rows(
    o: Operands, seq_idx: Tensor | None, initial: Tensor | None, final: Tensor | None
) -> Callable[..., None]:
    """It takes x, weight, bias, seq_idx, the initial and final states, and y."""
    grid = _Grid(families.FORWARD, layouts.tile_problem(o.weight, o.silu, o.x, o.y), o)
    grid.add_context(seq_idx, initial)
    blocks = grid.blocks_for(grid.tiles)
    if final is not None and final.numel():
        blocks += grid.add_rolling("shift", final if initial is None else initial, final, len(final))
    return grid.launcher("forward", blocks)


def plan_packed(
    o: Operands, states: Tensor, slots: Tensor | None, starts: Tensor, flags: Tensor | None, pad_slot: int
) -> Callable[..., None]:
    """It takes x, weight, bias, these four tensors, and y."""
    grid = _Grid(families.FORWARD, layouts.tile_problem(o.weight, o.silu, o.x, o.y, varlen=True), o)
    grid.variant = grid.variant._replace(varlen=True, staged=len(starts) <= _STAGED_SEQUENCES)
    return grid.launcher(
        "forward",
        grid.blocks_for(grid.tiles) + grid.add_rolling("shift", states, states, len(starts) - 1),
        pad_slot=pad_slot,
        slot_index=index_field(slots),
        position_index=index_field(starts),
        flag_stride=0 if flags is None else flags.stride(0),
    )


def plan_update(
    o: Operands, states: Tensor, slots: Tensor | None, positions: Tensor | None, mode: str, pad_slot: int
) -> Callable[..., None]:
    """It takes x, weight, bias, these three tensors, and y."""
    grid = _Grid(families.UPDATE, layouts.update_problem(o.weight, o.silu, o.x, o.y, states, mode), o)
    grid.variant = grid.variant._replace(
        layout="last", tokens=1 if o.x.shape[2] == 1 else families.UPDATE_TOKENS
    )
    blocks, indices = grid.add_rolling(mode, states, states, len(o.x)), map(index_field, (slots, positions))
    return grid.launcher(
        "update", blocks, pad_slot=pad_slot, slot_index=next(indices), position_index=next(indices)
    )


def _totals(v: Variant, channels: int, parts: int, device: torch.device) -> Launcher:
    blocks, warps = ceil_div(channels * (v.width + 1), WARP), min(ceil_div(parts, PARTS_AT_A_TIME), 16)
    geometry = Geometry(blocks, warps, channels=channels, groups=divisor(channels), parts=divisor(parts))
    return Launcher(families.totals_kernel(v), device, geometry)


def plan_backward(
    o: Operands, seq_idx: Tensor | None, initial: Tensor | None, dy: Tensor, dinitial: Tensor
) -> Callable[..., None]:
    """`o.y` is dx. It takes x, weight, bias, seq_idx, initial and dy, and fills the four gradients."""
    grid = _Grid(families.BACKWARD, layouts.tile_problem(o.weight, o.silu, o.x, o.y, dy), o)
    grid.add_context(seq_idx, initial)
    v, channels, lanes = grid.variant, o.x.shape[1], 1 if grid.variant.layout == "last" else WARP
    _check_count("tiles of a channel", grid.tiles, 30)
    steps = min(grid.config.steps, 2**20) or selector.backward_steps(grid.tiles, grid.groups, v, grid.gpu)
    parts, fields = ceil_div(grid.tiles, steps * lanes), _strides(dy=dy, new=dinitial)
    fields.update(
        steps=steps, read_ahead=grid.config.read_ahead, parts=divisor(parts), dy_bytes=byte_span(dy)
    )
    sweep = of_tensors(grid.launcher("backward", grid.blocks_for(parts * lanes), **fields))
    device = o.x.device
    totals = _totals(v, channels, parts, device)

    def fill(*tensors: Tensor | None) -> None:
        dx, dweight, dbias, dinitial = tensors[6:]
        sums = torch.empty((parts, v.width + 1, channels), dtype=torch.float32, device=device)
        sweep(*tensors[:6], dx, dinitial, sums)
        totals(*addresses(sums, dweight, dbias))

    return fill
