import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.ops.conv1d_gradients import causal_conv1d_backward
from cute_kernels.ops.explain import request_of
from cute_kernels.runtime.device import typical_device

from ..layouts import views
from .data import (
    FLOATS,
    assert_close,
    exact,
    exact_by_sequence,
    random_filter,
    random_rows,
    random_seq_idx,
    rolled,
)

both_layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])


def check(x, weight, bias=None, seq_idx=None, initial=None, final=False, activation=None, dy=None):
    """The results, and with `dy` the gradients too."""
    tensors, width = [x, weight, bias, initial], weight.shape[1]
    leaves = [t.requires_grad_(dy is not None) for t in tensors if t is not None]
    wide = [None if t is None else t.detach().double().requires_grad_() for t in tensors]
    results = ck.causal_conv1d_fn(x, weight, bias, seq_idx, initial, final, None, activation)
    y, *states = results if final else [results]
    if seq_idx is None:
        expected = [exact(*wide, activation)]
    else:
        expected = [exact_by_sequence(*wide[:3], seq_idx, wide[3], activation)]
    assert (y.dtype, y.stride()) == (x.dtype, torch.empty_like(x).stride())
    assert_close(y, expected[0], width)
    if final:
        before = wide[0].new_zeros(*x.shape[:2], width - 1) if initial is None else wide[3]
        expected.append(rolled(before, wide[0]))
        assert torch.equal(states[0], expected[1].to(states[0].dtype))
    if dy is not None:
        ours = torch.autograd.grad(y, leaves, dy)
        wide = [t for t in wide if t is not None]
        theirs = torch.autograd.grad(expected[0] + 0 * sum(t.sum() for t in wide), wide, dy.double())
        for a, b in zip(ours, theirs, strict=True):
            assert_close(a, b, 4 * width, 1 if a.dim() == 3 else len(x) * x.shape[2])


@pytest.mark.parametrize(
    "shape", [(1, 64, 64, 4), (2, 128, 128, 4), (1, 256, 256, 3), (1, 128, 64, 8), (4, 64, 128, 4)], ids=str
)
def test_contest_sizes(device, shape):
    check(
        random_rows(*shape[:3], torch.float32, device),
        *random_filter(shape[1], shape[3], torch.float32, device),
    )


@both_layouts
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_lengths(device, dtype, last):
    for length in (1, 2, 3, 8, 16, 129, 130, 151, 372, 1026, 1134, 2048, 4099):
        x, dy = (random_rows(2, 64, length, dtype, device, last) for _ in range(2))
        check(x, *random_filter(64, 4, torch.float32, device), activation="silu", dy=dy)


@both_layouts
@pytest.mark.parametrize("width", [1, 2, 3, 5, 6, 7, 8, 9, 32])
def test_widths(device, width, last):
    for length in (5, 72):
        x, dy = (random_rows(2, 16, length, torch.bfloat16, device, last) for _ in range(2))
        initial = random_rows(2, 16, width - 1, x.dtype, device, not last)
        check(x, *random_filter(16, width, x.dtype, device), None, initial, True, "swish", dy)


@settings(max_examples=40)
@given(
    shape=st.tuples(
        st.integers(1, 3), st.sampled_from([1, 7, 12, 64, 144]), st.sampled_from([1, 2, 24, 45, 300])
    ),
    width=st.sampled_from([2, 4, 4, 7]),
    dtypes=st.tuples(*[st.sampled_from(FLOATS)] * 3),
    layouts=st.tuples(*[st.tuples(st.booleans(), views)] * 3),
    extras=st.sets(st.sampled_from(["bias", "seq_idx", "initial", "final", "silu"])),
)
def test_any_view_and_option(device, shape, width, dtypes, layouts, extras):
    torch.manual_seed(0)
    x, dy = (random_rows(*shape, dtypes[0], device, last, **view) for last, view in layouts[:2])
    initial = random_rows(*shape[:2], width - 1, dtypes[2], device, layouts[2][0], **layouts[2][1])
    weight, bias = random_filter(shape[1], width, dtypes[1], device)
    check(
        x,
        weight.mT.contiguous().mT if layouts[2][0] else weight,
        bias if "bias" in extras else None,
        random_seq_idx(shape[0], shape[2], device, torch.int64) if "seq_idx" in extras else None,
        initial if "initial" in extras else None,
        "final" in extras and "seq_idx" not in extras,
        "silu" if "silu" in extras else None,
        dy,
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(("last", "length"), [(False, 40), (False, 37), (True, 37)])
@pytest.mark.parametrize("with_seq_idx", [False, True])
def test_slices_of_a_projection(device, last, length, with_seq_idx):
    x, dy = (random_rows(3, 48, length, torch.bfloat16, device, last)[:, 16:] for _ in range(2))
    seq_idx = random_seq_idx(3, length, device) if with_seq_idx else None
    initial = random_rows(3, 32, 3, x.dtype, device, last)
    check(x, *random_filter(32, 4, torch.float32, device), seq_idx, initial, not with_seq_idx, "silu", dy)


@pytest.mark.parametrize(("last", "length"), [(False, 304), (False, 131), (True, 131)])
def test_the_tuners_candidates(device, last, length):
    x, dy = (random_rows(3, 96, length, torch.bfloat16, device, last) for _ in range(2))
    arguments = x, *random_filter(96, 4, x.dtype, device), None, None
    for op, rest in ((ck.causal_conv1d_fn, (False, None, "silu")), (causal_conv1d_backward, (dy, True))):
        (family, problem, _), usual = request_of(op, *arguments, *rest), op(*arguments, *rest)
        for config in family.candidates(problem, typical_device("sm_90a"))[:: 7 if x.is_cuda else 31]:
            torch.testing.assert_close(op(*arguments, *rest, config=config), usual)


@both_layouts
@pytest.mark.parametrize("length", [37, 40])
def test_nan_stays_in_its_row_and_sequence(device, last, length):
    x, dy = (random_rows(2, 16, length, torch.float16, device, last) for _ in range(2))
    seq_idx = (torch.arange(length, device=device) // 10).repeat(2, 1)
    seq_idx[:, 20:30] = -1
    for tensor in (x, dy):
        tensor[0, 3, 9], tensor[0, 5, -1], tensor[..., 20:30] = torch.nan, torch.nan, torch.nan
    weight, bias = (t.requires_grad_() for t in random_filter(16, 4, x.dtype, device))
    y = ck.causal_conv1d_fn(x.requires_grad_(), weight, bias, seq_idx, activation="silu")
    assert y.isnan().nonzero().tolist() == [[0, 3, 9], [0, 5, length - 1]]
    assert (y[..., 20:30] == 0).all()
    y.backward(dy)
    spoiled = [[0, 3, t] for t in range(6, 10)] + [[0, 5, t] for t in range(length - 4, length)]
    assert x.grad.isnan().nonzero().tolist() == spoiled
    assert weight.grad.isnan().any(1).nonzero().tolist() == bias.grad.isnan().nonzero().tolist() == [[3], [5]]


def test_a_tap_counts_wherever_its_seq_idx_is_equal(device):
    x, weight = torch.tensor([[[1.0, 10, 100, 1000]]], device=device), torch.ones(1, 4, device=device)
    seq_idx = torch.tensor([[5, 2, 5, 2]], device=device)
    assert ck.causal_conv1d_fn(x, weight, None, seq_idx).tolist() == [[[1, 10, 101, 1010]]]


@pytest.mark.parametrize("length", [1, 2, 9])
def test_gradients_flow_through_final_states(device, length):
    x, initial = (random_rows(2, 8, n, torch.float32, device, True).requires_grad_() for n in (length, 3))
    weight, _ = random_filter(8, 4, x.dtype, device)
    y, final = ck.causal_conv1d_fn(x, weight, None, None, initial, True, torch.empty_like(initial))
    y += final.sigmoid().sum(2, keepdim=True)
    expected = exact(x, weight, None, initial) + rolled(initial, x).sigmoid().sum(2, keepdim=True)
    ours, theirs = (torch.autograd.grad(each.square().sum(), (x, initial)) for each in (y, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)


@both_layouts
def test_chunks_carry_one_state_in_place(device, last):
    x, (weight, bias) = (
        random_rows(2, 24, 50, torch.bfloat16, device, last),
        random_filter(24, 4, torch.bfloat16, device),
    )
    state = x.new_zeros(2, 24, 3)
    chunks = [
        ck.causal_conv1d_fn(part, weight, bias, None, state, True, state)[0]
        for part in x.split([1, 0, 17, 32], 2)
    ]
    assert torch.equal(torch.cat(chunks, 2), ck.causal_conv1d_fn(x, weight, bias))
    assert torch.equal(state, x[..., -3:])


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)], ids=str)
def test_empty_tensors(device, shape):
    x, weight = torch.randn(shape, device=device), torch.randn(shape[1], 3, device=device, requires_grad=True)
    y, final = ck.causal_conv1d_fn(x, weight, return_final_states=True)
    y.sum().backward()
    assert y.shape == shape
    assert torch.equal(final, x.new_zeros(*shape[:2], 2))
    assert torch.equal(weight.grad, torch.zeros_like(weight))


def test_expanded_tensors(device):
    x = torch.randn(1, 8, 1, device=device).expand(3, 8, 21)
    check(x, *random_filter(8, 4, x.dtype, device), dy=torch.ones((), device=device).expand(3, 8, 21))


def test_backward_survives_a_state_that_is_carried_in_place(device):
    x, state = (random_rows(2, 8, n, torch.float32, device) for n in (9, 3))
    weight = random_filter(8, 4, x.dtype, device)[0].requires_grad_()
    (expected,) = torch.autograd.grad(exact(x, weight, None, state.clone()).sum(), weight)
    ck.causal_conv1d_fn(x, weight, None, None, state, True, state)[0].sum().backward()
    assert_close(weight.grad, expected.double(), terms=18)


def test_autocast_changes_nothing(device):
    x, weight = random_rows(2, 8, 9, torch.bfloat16, device), torch.randn(8, 4, device=device)
    with torch.autocast(device, torch.float16):
        y = ck.causal_conv1d_fn(x, weight)
    assert torch.equal(y, ck.causal_conv1d_fn(x, weight))
