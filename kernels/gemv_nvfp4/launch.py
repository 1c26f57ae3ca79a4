"""From gemv's tensors to a launch."""

from pathlib import Path

import torch
from torch import Tensor

from ...runtime.arguments import is_aligned, is_dense
from ...runtime.compiler import KernelSpec
from ...runtime.device import cuda_device
from ...runtime.family import KernelFamily, ceil_div, reciprocal
from ...runtime.launch import Launcher
from ...runtime.selection import select
from . import config as configs
from . import selector
from .config import TILE_BLOCKS, KernelConfig, Problem
from .geometry import OUT_BF16, OUT_F16, OUT_F32, Geometry
from .operands import Operands, batch_first, result_batch_first

OUT_TYPES = {torch.float16: OUT_F16, torch.bfloat16: OUT_BF16, torch.float32: OUT_F32}


def kernels(problem: Problem, config: KernelConfig) -> list[KernelSpec]:
    import dataclasses
    config = dataclasses.replace(config, lead_kib=0, opening_blocks=0)
    return [KernelSpec("gemv_nvfp4.dp4a", (config, problem.swizzled, problem.aligned))]


FAMILY = KernelFamily(
    name="gemv",
    problem_type=Problem,
    config_type=KernelConfig,
    shipped_tables=Path(__file__).with_name("tuning"),
    bucket=configs.bucket,
    check=configs.check,
    heuristic=selector.heuristic,
    candidates=selector.candidates,
    kernels=kernels,
)


def readable_in_place(operands: Operands) -> list[bool]:
    a, b, sfa, sfb = operands
    sfa_dense = is_dense(sfa, 4) and is_aligned(sfa, 16, 4) if operands.sfa_swizzled else is_dense(sfa, 1)
    return [
        is_dense(a, 1) and is_aligned(a, 8) and a.stride(1) < 2**32,
        is_dense(b, 1) and is_aligned(b, 8),
        sfa_dense and sfa.stride(1) < 2**32,
        is_dense(sfb, 1) and sfb.stride(1) < 2**32,
    ]


def as_launched(operands: Operands) -> Operands:
    """The layouts that the kernel will see: a meta tensor stands for each operand that must be copied."""
    return Operands._make(
        tensor if in_place else torch.empty(tensor.shape, dtype=torch.uint8, device="meta")
        for tensor, in_place in zip(operands, readable_in_place(operands), strict=True)
    )


def problem_of(operands: Operands) -> Problem:
    a, b, sfa, sfb = as_launched(operands)
    batch, m, half_k = a.shape
    aligned = half_k % 16 == 0 and all(map(is_aligned, (a, b, sfa, sfb), (16, 16, 2, 2)))
    return Problem(m, 2 * half_k, batch, operands.sfa_swizzled, aligned)


class Plan:
    """A launch for every call whose arguments are laid out as these. No size may be 0."""

    def __init__(
        self, operands: Operands, alpha: Tensor | None, out: Tensor, config: KernelConfig | None
    ) -> None:
        device = operands.a.device
        problem = problem_of(operands)
        config = select(FAMILY, problem, cuda_device(device.index), config).config
        self._in_place = readable_in_place(operands)
        self._copies = not all(self._in_place)
        a, b, sfa, sfb = as_launched(operands)
        out = result_batch_first(out)
        teams_per_batch = ceil_div(problem.slots, config.rows)
        multiplier, shift = reciprocal(teams_per_batch)
        blocks = ceil_div(teams_per_batch * problem.batch, config.block_threads // config.threads_per_row)
        a_bytes, sfa_bytes = (t.numel() if config.lead_kib and t.is_contiguous() else 0 for t in (a, sfa))
        a_share, sfa_share = (128 * ceil_div(size, 128 * blocks) for size in (a_bytes, sfa_bytes))
        lead_blocks = min(blocks, ceil_div(1024 * config.lead_kib, max(a_share + sfa_share, 1)))
        opening_blocks = min(lead_blocks, config.opening_blocks)
        geometry = Geometry(
            m=problem.m,
            chunks=problem.chunks,
            teams=teams_per_batch * problem.batch,
            teams_per_batch=teams_per_batch,
            batch_multiplier=multiplier,
            batch_shift=shift,
            a_bytes=a_bytes,
            a_share=a_share,
            sfa_bytes=sfa_bytes,
            sfa_share=sfa_share,
            opening_blocks=opening_blocks,
            opening_shares=ceil_div(lead_blocks, max(opening_blocks, 1)),
            a_batch=a.stride(0),
            a_row=a.stride(1),
            b_batch=b.stride(0),
            sfa_batch=sfa.stride(0),
            sfa_row=sfa.stride(1),
            sfb_batch=sfb.stride(0),
            sfb_group=sfb.stride(1) if operands.sfb_swizzled else TILE_BLOCKS,
            alpha_batch=0 if alpha is None or alpha.numel() == 1 else 4 * alpha.squeeze().stride(0),
            out_batch=out.stride(0) * out.itemsize,
            out_row=out.stride(1) * out.itemsize,
            out_type=OUT_TYPES[out.dtype],
        )
        self._launch = Launcher(kernels(problem, config)[0], device, geometry)

    def __call__(
        self, a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, alphas: Tensor | None, alpha: float, out: Tensor
    ) -> None:
        if self._copies:
            a, b, sfa, sfb = (
                tensor if in_place else tensor.clone(memory_format=torch.contiguous_format)
                for tensor, in_place in zip(batch_first(a, b, sfa, sfb), self._in_place, strict=True)
            )
        alphas_at = 0 if alphas is None else alphas.data_ptr()
        self._launch(a.data_ptr(), b.data_ptr(), sfa.data_ptr(), sfb.data_ptr(), out.data_ptr(), alphas_at, alpha)
