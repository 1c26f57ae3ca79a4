"""Random inputs, and the convolution in float64 by way of `F.conv1d`. Shares nothing with the package."""

import torch
import torch.nn.functional as F

import cute_kernels as ck

from ..layouts import embedded
from ..oracle import assert_rounded

Config = ck.Conv1dConfig
FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def random_rows(batch, channels, length, dtype, device, last=False, **view):
    x = torch.randn(batch, channels, length, device=device).to(dtype)
    return embedded(x.mT, **view).mT if last else embedded(x, **view)


def random_filter(channels, width, dtype, device):
    return torch.randn(channels, width, device=device).to(dtype), torch.randn(channels, device=device).to(
        dtype
    )


def exact(x, weight, bias=None, history=None, activation=None):
    """`history` has at least W - 1 columns."""
    halo = weight.shape[1] - 1
    before = F.pad(x.double(), (halo, 0))[..., :halo] if history is None else history.double()
    joined = torch.cat([before[..., before.shape[2] - halo :], x.double()], 2)
    y = F.conv1d(
        joined, weight.double()[:, None], None if bias is None else bias.double(), groups=len(weight)
    )
    return F.silu(y) if activation else y


def exact_by_sequence(x, weight, bias, seq_idx, history, activation):
    """For `seq_idx` whose sequences are each in one piece."""
    rows = []
    for b, ids in enumerate(seq_idx):
        values, lengths = ids.unique_consecutive(return_counts=True)
        parts = []
        for i, (value, part) in enumerate(zip(values, x[b, None].split(lengths.tolist(), 2), strict=True)):
            own = history[b, None] if i == 0 and history is not None else None
            parts.append(
                exact(part, weight, bias, own, activation) if value >= 0 else torch.zeros_like(part).double()
            )
        rows.append(torch.cat(parts, 2))
    return torch.cat(rows)


def random_seq_idx(batch, length, device, dtype=torch.int32):
    """Sequences of about five tokens, with a quarter of them padding."""
    ids = (torch.rand(batch, length, device=device) < 0.2).cumsum(1)
    return ids.where(ids % 4 != 3, -1).to(dtype)


def assert_close(result, expected, width=4, terms=1):
    """For standard normal inputs: one rounding, after fp32 sums of `terms` results of so many taps."""
    assert_rounded(result.detach(), expected.detach(), 8 * width * terms**0.5)


def rolled(state, x):
    """The last inputs, in the state's size and dtype."""
    return torch.cat([state, x.to(state.dtype)], -1)[..., x.shape[-1] :]
