import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cute_kernels as ck

from ..layouts import embedded, views
from .data import FLOATS, FP8S, Config, assert_dispatched, random_bits, random_ids

CONFIGS = [None, Config(1, 1), Config(3, 5), Config(70, 32), Config(9, 4, count_first=True)]
CONFIGS += [Config(5, 2, scatter_warps=3), Config(0, 16, True, 8)]


def check(x, ids, experts, scales=None, align=1, config=None):
    d = ck.moe_dispatch(x, ids, experts, scales=scales, align=align, config=config)
    return assert_dispatched(d, x, ids, experts, scales, align)


@given(
    tokens=st.sampled_from([0, 1, 2, 31, 130, 700]),
    hidden=st.sampled_from([1, 77, 1024, 2880, 3584]),
    topk=st.integers(1, 16),
    experts=st.sampled_from([1, 2, 33, 256, 1024]),
    align=st.sampled_from([1, 1, 3, 16, 40]),
    dtype=st.sampled_from([*FLOATS, *FP8S, torch.uint8]),
    id_dtype=st.sampled_from([torch.int32, torch.int64]),
    config=st.sampled_from(CONFIGS),
)
def test_random_routings(device, tokens, hidden, topk, experts, align, dtype, id_dtype, config):
    torch.manual_seed(0)
    x = random_bits(tokens, hidden, dtype=dtype, device=device)
    check(x, random_ids(tokens, topk, experts, device, id_dtype), experts, align=align, config=config)


@pytest.mark.sanitize
@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "scale_shape"),
    [
        (torch.float8_e4m3fn, torch.float32, (23,)),
        (torch.float8_e5m2, torch.bfloat16, ()),
        (torch.float4_e2m1fn_x2, torch.float8_e4m3fn, (3, 61)),
    ],
    ids=str,
)
def test_scales_move_with_their_rows(device, dtype, scale_dtype, scale_shape, config):
    x = random_bits(150, 2896, dtype=torch.uint8, device=device).view(dtype)
    scales = random_bits(150, *scale_shape, dtype=scale_dtype, device=device)
    check(x, random_ids(150, 7, 19, device), 19, scales, 8, config)


@pytest.mark.parametrize(
    "ids",
    [[[-1, 4], [4, -1]], [[2, 2], [2, 2]], [[3, 0], [-1, -1]], [[2**32, 2**32 + 1], [-(2**32), 1]]],
    ids=["all dropped", "one expert", "a token with no id", "beyond 32 bits"],
)
def test_odd_routings(device, ids):
    check(torch.randn(2, 8, device=device), torch.tensor(ids, device=device), 4, align=2)


@pytest.mark.parametrize("config", [None, Config(2, 16), Config(3, 8, scatter_warps=4)], ids=str)
@pytest.mark.parametrize(("topk", "experts"), [(1, 1), (2, 4096)])
def test_many_tokens(device, topk, experts, config):
    x = torch.randn(70000, 4, device=device)
    check(x, random_ids(len(x), topk, experts, device), experts, config=config)


@settings(max_examples=12)
@given(layouts=st.tuples(views, views, views))
def test_any_view(device, layouts):
    torch.manual_seed(0)
    tensors = (
        torch.randn(9, 40, device=device).half(),
        random_ids(9, 3, 5, device),
        torch.randn(9, 5, device=device),
    )
    x, ids, scales = (embedded(tensor, **view) for tensor, view in zip(tensors, layouts, strict=True))
    check(x, ids, 5, scales)


@pytest.mark.parametrize("config", [None, Config(scatter_warps=2)], ids=str)
@pytest.mark.parametrize(("tokens", "hidden", "topk"), [(0, 8, 2), (3, 0, 2), (3, 8, 0)])
def test_empty_tensors(device, tokens, hidden, topk, config):
    x = torch.randn(tokens, hidden, device=device)
    check(x, random_ids(tokens, topk, 4, device), 4, align=4, config=config)


def test_the_rows_feed_a_grouped_gemm(device):
    x, ids = torch.randn(40, 64, device=device).bfloat16(), random_ids(40, 2, 4, device)
    experts = torch.randn(4, 32, 64, device=device).bfloat16()
    d = ck.moe_dispatch(x, ids, 4, align=8)
    rows = torch.nn.functional.grouped_mm(d.rows, experts.mT, offs=d.expert_offsets[1:])
    chosen = (ids[..., None] == torch.arange(4, device=device)).sum(1).double()
    expected = torch.einsum("te,enk,tk->tn", chosen, experts.double(), x.double())
    assert (ck.moe_combine(rows, d.slots) - expected).norm() <= 2**-7 * expected.norm()
