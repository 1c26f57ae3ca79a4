import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cute_kernels as ck

from ..layouts import assert_only_wrote, embedded, views
from .data import FLOATS, FP8S, Config, assert_sum, random_ids, terms_of


def check(rows, slots, weights=None, scales=None, residual=None, **options):
    result = ck.moe_combine(rows, slots, weights, scales=scales, residual=residual, **options)
    return assert_sum(result, terms_of(rows, slots, weights, scales, residual))


def optional(choices):
    return st.sampled_from([None, *choices])


@settings(max_examples=40)
@given(
    tokens=st.sampled_from([1, 5, 70]),
    hidden=st.sampled_from([1, 77, 1022, 2880, 3584]),
    topk=st.integers(1, 16),
    dtype=st.sampled_from(FLOATS + FP8S),
    others=st.tuples(optional(FLOATS), optional(FLOATS), optional(FLOATS)),
    slot_dtype=st.sampled_from([torch.int32, torch.int64]),
    config=optional([Config(1, 1), Config(7, 3), Config(0, 16)]),
)
def test_random_sums(device, tokens, hidden, topk, dtype, others, slot_dtype, config):
    torch.manual_seed(0)
    rows, slots = (
        torch.randn(50, hidden, device=device).to(dtype),
        random_ids(tokens, topk, 50, device, slot_dtype),
    )
    weights, residual = (
        kind and torch.randn(tokens, size, device=device).to(kind)
        for kind, size in zip(others, (topk, hidden), strict=False)
    )
    result = check(rows, slots, weights, None, residual, out_dtype=others[2], config=config)
    assert result.dtype == (others[2] or (dtype if dtype in FLOATS else others[1] or torch.bfloat16))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [*FP8S, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("hidden", "groups"), [(2880, (45,)), (264, ()), (90, (30,))])
def test_scales_multiply_groups_of_a_row(device, dtype, hidden, groups):
    rows, scales = torch.randn(20, hidden, device=device).to(dtype), torch.randn(20, *groups, device=device)
    weights, residual = torch.randn(7, 3, device=device), torch.randn(7, hidden, device=device)
    check(rows, random_ids(7, 3, 20, device), weights, scales, residual)


@pytest.mark.parametrize("dtype", FP8S, ids=str)
def test_every_fp8_value(device, dtype):
    rows = torch.arange(256, dtype=torch.uint8, device=device).view(dtype)[None]
    result = ck.moe_combine(
        rows, torch.zeros(1, 1, dtype=torch.int32, device=device), out_dtype=torch.float32
    )
    torch.testing.assert_close(result, rows.float(), rtol=0, atol=0, equal_nan=True)


def test_what_is_not_chosen_reaches_no_result(device):
    rows, scales = torch.randn(4, 64, device=device), torch.randn(4, 2, device=device)
    rows[::2] = scales[::2] = torch.nan
    slots = torch.tensor([[1, -1, 3], [4, -1, 2**32], [3, 3, 1]], device=device)
    weights = torch.randn(3, 3, device=device).where((slots == 1) | (slots == 3), torch.nan)
    assert check(rows, slots, weights, scales).isfinite().all()


def test_the_sum_is_in_order_of_choice(device):
    rows = torch.tensor([[2.0**25], [1.0], [-(2.0**25)]], device=device)
    assert ck.moe_combine(rows, torch.tensor([[0, 1, 2], [0, 2, 1]], device=device)).tolist() == [[0], [1]]


@settings(max_examples=12)
@given(layouts=st.tuples(*[views] * 6))
def test_any_view(device, layouts):
    torch.manual_seed(0)
    rows, weights, scales, residual, out = (
        torch.randn(shape, device=device) for shape in ((12, 48), (5, 3), (12, 3), (5, 48), (5, 48))
    )
    tensors = rows.half(), random_ids(5, 3, 12, device), weights, scales, residual, out.bfloat16()
    *inputs, out = (embedded(tensor, **view) for tensor, view in zip(tensors, layouts, strict=True))
    assert check(*inputs, out=out) is out
    assert_only_wrote(out)


def test_out_may_be_the_residual(device):
    rows, slots, residual = (
        torch.randn(9, 16, device=device),
        random_ids(4, 2, 9, device),
        torch.randn(4, 16, device=device),
    )
    terms = terms_of(rows, slots, residual=residual)
    assert_sum(ck.moe_combine(rows, slots, residual=residual, out=residual), terms)


@pytest.mark.parametrize(
    ("count", "hidden", "tokens", "topk"), [(0, 8, 3, 2), (4, 0, 3, 2), (4, 8, 0, 2), (4, 8, 3, 0)]
)
def test_empty_tensors(device, count, hidden, tokens, topk):
    rows, residual = torch.randn(count, hidden, device=device), torch.randn(tokens, hidden, device=device)
    check(rows, random_ids(tokens, topk, count, device), residual=residual)
