import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cute_kernels as ck

from ..layouts import assert_only_wrote, embedded, views
from .data import FLOATS, Config, assert_close, exact, random_filter, random_rows, rolled


def indices(values, device, dtype=torch.int32):
    """Strided, as a column of a block table is."""
    return torch.tensor(values, dtype=dtype, device=device).repeat_interleave(2)[::2]


def check_update(x, states, weight, bias, slots, seqlens=None, activation="silu", **options):
    """Slots of -1, 0 and 99 are padding."""
    expected_states, expected, columns = states.clone(), torch.zeros_like(x).double(), states.shape[2]
    for row, slot in enumerate(slots):
        if slot not in (-1, 0, 99):
            turn = 0 if seqlens is None else seqlens[row]
            ordered = states[slot, None].roll(-turn % max(columns, 1), 2)
            expected[row] = exact(x[row, None], weight, bias, ordered, activation)[0]
            expected_states[slot] = rolled(ordered, x[row, None]).roll(
                turn + x.shape[2] if seqlens else 0, 2
            )[0]
    ring = None if seqlens is None else indices(seqlens, x.device, torch.int64)
    y = ck.causal_conv1d_update(
        x, states, weight, bias, activation, ring, indices(slots, x.device), pad_slot_id=0, **options
    )
    assert_close(y, expected, weight.shape[1])
    assert torch.equal(states, expected_states)
    return y


@settings(max_examples=50)
@given(
    channels=st.sampled_from([1, 7, 20, 272]),
    length=st.sampled_from([1, 1, 4, 5, 19]),
    width=st.sampled_from([1, 2, 3, 4, 4, 8, 32]),
    spare=st.sampled_from([0, 0, 1, 9]),
    dtypes=st.tuples(*[st.sampled_from(FLOATS)] * 3),
    layouts=st.tuples(*[st.tuples(st.booleans(), views)] * 2),
    ring=st.booleans(),
)
def test_random_updates(device, channels, length, width, spare, dtypes, layouts, ring):
    torch.manual_seed(0)
    x = random_rows(6, channels, length, dtypes[0], device, layouts[0][0], **layouts[0][1])
    states = random_rows(8, channels, width - 1 + spare, dtypes[1], device, layouts[1][0], **layouts[1][1])
    seqlens = torch.randint(1024, (6,)).tolist() if ring and states.shape[2] else None
    check_update(x, states, *random_filter(channels, width, dtypes[2], device), [5, -1, 2, 99, 7, 0], seqlens)


@pytest.mark.sanitize
@pytest.mark.parametrize("channels", [1, 2, 8])
@pytest.mark.parametrize(("last", "columns", "ring"), [(0, 3, 0), (0, 4, 0), (1, 3, 0), (1, 6, 0), (1, 5, 1)])
def test_updates_in_place(device, last, columns, ring, channels):
    for length in (1, 6):
        x, states = (
            random_rows(4, 40, n, torch.bfloat16, device, by) for n, by in ((length, True), (columns, last))
        )
        arguments = *random_filter(40, 4, x.dtype, device), [3, -1, 1, 0], [7, 8, 9, 10] if ring else None
        assert check_update(x, states, *arguments, out=x, config=Config(channels)) is x


def test_decoding_gives_the_bits_of_prefill(device):
    x, (weight, bias) = (
        random_rows(3, 64, 9, torch.bfloat16, device, True),
        random_filter(64, 4, torch.float32, device),
    )
    state = x.new_zeros(5, 64, 4)
    steps = [ck.causal_conv1d_update(x[..., t], state, weight, bias, "silu") for t in range(9)]
    assert torch.equal(torch.stack(steps, 2), ck.causal_conv1d_fn(x, weight, bias, activation="silu"))
    assert torch.equal(state[:3], x[..., -4:])
    assert (state[3:] == 0).all()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("width", "drafts", "last"), [(4, 3, True), (4, 6, False), (2, 1, True), (1, 2, False)]
)
def test_speculative_decoding_forgets_rejected_drafts(device, width, drafts, last):
    weight, bias = random_filter(24, width, torch.bfloat16, device)
    states = random_rows(3, 24, width + drafts - 1, torch.bfloat16, device, last)
    kept, accepted = [state[None, :, : width - 1].clone() for state in states], [1, 1, 1]
    unused = states[..., -1].clone()
    for _ in range(4):
        x = random_rows(3, 24, drafts, torch.bfloat16, device, True)
        y = ck.causal_conv1d_update(x, states, weight, bias, num_accepted_tokens=indices(accepted, device))
        accepted = torch.randint(1, drafts + 1, (3,)).tolist()
        for row in range(3):
            assert_close(y[row, None], exact(x[row, None], weight, bias, kept[row]), width)
            kept[row] = torch.cat([kept[row], x[row, None, :, : accepted[row]]], 2)
    assert torch.equal(states[..., -1], unused)


@pytest.mark.parametrize(
    ("name", "values"), [("num_accepted_tokens", [0, 4, -1]), ("cache_seqlens", [-1, -5, 2**40])]
)
def test_a_position_out_of_range_is_padding(device, name, values):
    x, states = random_rows(3, 8, 2, torch.float32, device), random_rows(3, 8, 5, torch.float32, device)
    before, positions = states.clone(), {name: indices(values, device, torch.int64)}
    assert (ck.causal_conv1d_update(x, states, *random_filter(8, 4, x.dtype, device), **positions) == 0).all()
    assert torch.equal(states, before)


def check_varlen(x, states, weight, bias, lengths, slots, flags, activation="silu", **options):
    """Slots of -1 and 999 are padding."""
    starts = [0, *itertools.accumulate(lengths)]
    expected_states, expected = states.clone(), torch.zeros_like(x).double()
    for i, slot in enumerate(range(len(lengths)) if slots is None else slots):
        if (slots is None or slot not in (-1, 999)) and lengths[i]:
            old, own = states[slot, None], slice(*starts[i : i + 2])
            old = old if flags and flags[i] else torch.zeros_like(old)
            expected[:, own] = exact(x[None, :, own], weight, bias, old, activation)[0]
            expected_states[slot] = rolled(old, x[None, :, own])[0]
    given = [
        v and indices(v, x.device, t)
        for v, t in ((starts, torch.int32), (slots, torch.int64), (flags, torch.bool))
    ]
    y = ck.causal_conv1d_varlen(x, weight, bias, states, *given, activation, **options)
    assert_close(y, expected, weight.shape[1])
    torch.testing.assert_close(states, expected_states, rtol=0, atol=0, equal_nan=True)
    return y


@settings(max_examples=50)
@given(
    channels=st.sampled_from([1, 7, 32, 136]),
    lengths=st.lists(st.sampled_from([0, 1, 1, 2, 3, 4, 8, 31, 150]), min_size=1, max_size=40),
    tail=st.sampled_from([0, 1, 20]),
    width=st.sampled_from([1, 2, 4, 4, 8, 11]),
    spare=st.sampled_from([0, 0, 1, 17]),
    dtypes=st.tuples(*[st.sampled_from(FLOATS)] * 2),
    layouts=st.tuples(*[st.tuples(st.booleans(), views)] * 2),
)
def test_random_packed_batches(device, channels, lengths, tail, width, spare, dtypes, layouts):
    torch.manual_seed(0)
    x = random_rows(1, channels, sum(lengths) + tail, dtypes[0], device, layouts[0][0], **layouts[0][1])[0]
    states = random_rows(44, channels, width - 1 + spare, dtypes[1], device, layouts[1][0], **layouts[1][1])
    slots = [{1: -1, 2: 999}.get(slot % 11, slot) for slot in torch.randperm(44)[: len(lengths)].tolist()]
    flags = (torch.rand(len(lengths)) < 0.6).tolist()
    check_varlen(x, states, *random_filter(channels, width, x.dtype, device), lengths, slots, flags)


@pytest.mark.sanitize
@pytest.mark.parametrize(("last", "tokens"), [(True, 45), (False, 45), (False, 48)])
def test_nothing_leaks_between_packed_sequences(device, last, tokens):
    x, states = (
        random_rows(1, 32, tokens, torch.bfloat16, device, last)[0],
        random_rows(6, 32, 3, torch.bfloat16, device, last),
    )
    x[:, 8], x[:, 10:20], x[:, 41:], states[1] = torch.nan, torch.nan, torch.nan, torch.nan
    lengths, slots, flags = [9, 0, 1, 10, 21], [0, 3, 1, -1, 4], [True, True, False, True, True]
    y = check_varlen(
        x, states, *random_filter(32, 4, x.dtype, device), lengths, slots, flags, config=Config(2)
    )
    assert y.isnan().any(0).nonzero().tolist() == [[8]]


@pytest.mark.parametrize("out", ["view", "x"])
def test_varlen_with_defaults_and_out(device, out):
    x, states = (
        random_rows(1, 16, 70, torch.float16, device, True)[0],
        random_rows(3, 16, 3, torch.float16, device),
    )
    out = x if out == "x" else embedded(torch.empty(16, 70, dtype=x.dtype, device=device), 3, 5)
    assert (
        check_varlen(x, states, random_filter(16, 4, x.dtype, device)[0], None, [30, 40], None, None, out=out)
        is out
    )
    assert_only_wrote(out)


@pytest.mark.sanitize
@pytest.mark.parametrize("starts", [[0], [0, 2**30, -4, 7], [50, 20, 5, 0]], ids=str)
def test_senseless_starts_write_only_their_tensors(device, starts):
    x, states = (
        random_rows(1, 8, 30, torch.float32, device, True)[0],
        random_rows(3, 8, 3, torch.float32, device, offset=8),
    )
    out = embedded(torch.zeros_like(x), 8, 8)
    ck.causal_conv1d_varlen(
        x, *random_filter(8, 4, x.dtype, device), states, indices(starts, device), out=out
    )
    assert_only_wrote(out)
    assert_only_wrote(states)


def test_very_many_packed_sequences(device):
    lengths = torch.randint(6, (1100,)).tolist()
    x, states = (
        random_rows(*shape, torch.bfloat16, device, True)
        for shape in ((1, 8, sum(lengths) + 9), (1100, 8, 3))
    )
    check_varlen(x[0], states, *random_filter(8, 4, x.dtype, device), lengths, None, [True] * 1100)
