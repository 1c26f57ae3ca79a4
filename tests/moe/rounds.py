"""A round of an expert-parallel layer, whose inputs every rank can make for all."""

import itertools
from typing import NamedTuple

import torch

from .data import assert_dispatched, assert_sum, random_bits, random_ids, terms_of


class Inputs(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    scales: torch.Tensor | None


def inputs_of_all(seed, counts, experts, topk, hidden, device, dtype=torch.bfloat16, scale_dim=0):
    torch.manual_seed(seed)
    return [
        Inputs(
            torch.randn(tokens, hidden).to(device, dtype),
            random_ids(tokens, topk, experts, device),
            torch.rand(tokens, topk).to(device),
            random_bits(tokens, scale_dim, dtype=torch.float32, device=device) if scale_dim else None,
        )
        for tokens in counts
    ]


def assert_received(d, everyone, rank, experts, align=1):
    x, ids, _, scales = (
        None if parts[0] is None else torch.cat(parts) for parts in zip(*everyone, strict=True)
    )
    local = experts // len(everyone)
    assert_dispatched(d, x, ids - rank * local, local, scales, align)


def run_experts(d, rank, out):
    """Expert e multiplies by e % 7 - 3. Rows that no expert has are NaN."""
    offsets, counts = d.expert_offsets.tolist(), d.expert_counts.tolist()
    out[: offsets[-1] + 8].fill_(torch.nan)
    for expert, start, count in zip(itertools.count(rank * len(counts)), offsets, counts, strict=False):
        out[start : start + count] = d.rows[start : start + count].float() * (expert % 7 - 3)
    return out


def assert_combined(result, mine, experts, fp8=False, residual=None):
    (tokens, topk), chosen = mine.ids.shape, (mine.ids >= 0) & (mine.ids < experts)
    rows = (mine.x.float()[:, None] * (mine.ids % 7 - 3)[..., None]).flatten(0, 1).bfloat16()
    slots = torch.arange(tokens * topk, device=rows.device).view(tokens, topk).where(chosen, -1)
    terms = terms_of(rows, slots, mine.weights, residual=residual)
    if fp8:  # Three bits of mantissa, and subnormals below 2**-14 of a group's largest value.
        assert ((result - terms.sum(1)).abs() <= 0.07 * terms.abs().sum(1) + 1e-3).all()
    else:
        assert_sum(result, terms)
