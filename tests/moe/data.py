"""Random routings, and dispatch and combine from their definitions. Shares nothing with the package."""

import torch

import cute_kernels as ck

from ..oracle import assert_rounded

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
FP8S = [torch.float8_e4m3fn, torch.float8_e5m2]
Config = ck.MoeConfig


def random_bits(*shape, dtype, device):
    """Every pattern, NaNs included."""
    return torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[..., 0].to(device)


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def random_ids(tokens, topk, experts, device, dtype=torch.int32):
    """With repeats, and some that are -1 or `experts`."""
    return torch.randint(-1, experts + 1, (tokens, topk), dtype=dtype).to(device)


def sorted_by_hand(ids, experts, align):
    """The offsets, the counts, the slots, and each row's token or -1."""
    members = [[] for _ in range(experts)]
    for token, choices in enumerate(ids.tolist()):
        for choice, expert in enumerate(choices):
            if 0 <= expert < experts:
                members[expert].append((token, choice))
    offsets, tokens, slots = [0], [], [[-1] * ids.shape[1] for _ in ids]
    for pairs in members:
        for token, choice in pairs:
            slots[token][choice] = len(tokens)
            tokens.append(token)
        tokens += [-1] * (-len(tokens) % align)
        offsets.append(len(tokens))
    return offsets, [len(pairs) for pairs in members], slots, tokens


def assert_dispatched(d, x, ids, experts, scales=None, align=1):
    offsets, counts, slots, tokens = sorted_by_hand(ids, experts, align)
    assert d.expert_offsets.dtype == d.expert_counts.dtype == torch.int32
    assert (d.expert_offsets.tolist(), d.expert_counts.tolist()) == (offsets, counts)
    if isinstance(d, ck.Dispatched):
        assert (d.slots.dtype, d.slots.tolist()) == (torch.int32, slots)
    assert (d.scales is None) == (scales is None)
    for moved, source in ((d.rows, x), (d.scales, scales))[: 1 + (scales is not None)]:
        assert (moved.dtype, moved.shape[1:]) == (source.dtype, source.shape[1:])
        with_zeros = torch.cat([bits(source), bits(source).new_zeros(1, *source.shape[1:])])
        assert torch.equal(bits(moved)[: len(tokens)], with_zeros[tokens])
    return d


def terms_of(rows, slots, weights=None, scales=None, residual=None):
    """(T, topk + 1, H) in float64."""
    values = rows.double()
    if scales is not None:
        factors = scales if scales.dim() == 2 else scales[:, None]
        values = values * factors.repeat_interleave(rows.shape[1] // factors.shape[1], 1)
    chosen = (slots >= 0) & (slots < len(rows))
    terms = torch.cat([values, values.new_zeros(1, rows.shape[1])])[slots.where(chosen, -1)]
    if weights is not None:
        terms = terms * weights.double().where(chosen, 0)[..., None]
    first = terms.new_zeros(len(slots), rows.shape[1]) if residual is None else residual.double()
    return torch.cat([first[:, None], terms], 1)


def assert_sum(result, terms):
    assert_rounded(result, terms.sum(1), terms.abs().sum(1))
    return result
