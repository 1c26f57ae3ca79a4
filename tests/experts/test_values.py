import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.kernels.gemv_nvfp4.experts import launch, selector
from cute_kernels.kernels.gemv_nvfp4.experts.config import Product
from cute_kernels.kernels.gemv_nvfp4.experts.grid import grid
from cute_kernels.runtime.device import cuda_device

from ..layouts import assert_only_wrote, embedded, poisoned, views
from ..linear.data import assert_product
from .data import ACTIVATIONS, Config, assert_layer, random_experts, random_layer

DTYPES = [torch.bfloat16, torch.float16]


def on_hopper(device):
    return device == "cpu" or cuda_device(0).arch == "sm_90a"


def check_grouped(rows, weight, offsets, bias=None, **options):
    result = ck.grouped_linear(rows, weight, torch.tensor(offsets, device=rows.device), bias, **options)
    for e, own in enumerate(itertools.starmap(slice, itertools.pairwise(offsets))):
        factor = weight.global_scale[e] if weight.global_scale.dim() else weight.global_scale
        one = ck.NVFP4Tensor(weight.data[e], weight.scales[e], factor)
        assert_product(result[own], rows[own], one, None if bias is None else bias[e])


@settings(max_examples=25)
@given(
    counts=st.lists(st.sampled_from([0, 0, 1, 3, 8, 9, 70, 130]), min_size=1, max_size=40),
    n=st.sampled_from([1, 24, 160]),
    k=st.sampled_from([16, 48, 320, 1040]),
    dtype=st.sampled_from(DTYPES),
    scales=st.sampled_from(["one", "expert", "row"]),
    with_bias=st.booleans(),
)
def test_random_groups(device, counts, n, k, dtype, scales, with_bias):
    torch.manual_seed(0)
    offsets = list(itertools.accumulate(counts, initial=2))
    rows = torch.randn(offsets[-1] + 5, k, device=device).to(dtype)
    rows[:2], rows[-5:] = torch.nan, torch.nan
    bias = torch.randn(len(counts), n, device=device).to(dtype) if with_bias else None
    check_grouped(rows, random_experts(len(counts), n, k, device, scales), offsets, bias)


@pytest.mark.sanitize
@pytest.mark.parametrize("k", [576, 272])
@pytest.mark.parametrize("config", [None, Config(32, 16, 4, 2, 2, 256, 2, wgmma=True)], ids=["mma", "wgmma"])
def test_as_many_experts_as_rows_in_a_view(device, k, config):
    if config and not on_hopper(device):
        pytest.skip("needs sm_90a")
    rows, out = (
        torch.randn(50, k, device=device).bfloat16(),
        embedded(torch.zeros(50, 6, device=device).bfloat16(), 1, 3),
    )
    check_grouped(
        rows, random_experts(6, 6, k, device, "expert"), [0, 1, 1, 40, 41, 41, 50], out=out, config=config
    )
    assert_only_wrote(out)


@pytest.mark.sanitize
@pytest.mark.parametrize("rows", [9, 300])
def test_senseless_offsets_write_only_the_result(device, rows):
    x, out = (
        torch.randn(rows, 64, device=device).half(),
        embedded(torch.zeros(rows, 8, device=device).half(), 8, 8),
    )
    ck.grouped_linear(
        x, random_experts(4, 8, 64, device), torch.tensor([7, 2, -3, 2**40, 5], device=device), out=out
    )
    assert_only_wrote(out)


@settings(max_examples=30)
@given(
    tokens=st.sampled_from([1, 2, 7, 33, 64, 65, 200]),
    sizes=st.sampled_from([(16, 16), (48, 80), (320, 192), (1088, 768)]),
    topk=st.sampled_from([1, 2, 8]),
    experts=st.sampled_from([1, 3, 40]),
    dtype=st.sampled_from(DTYPES),
    scales=st.sampled_from(["one", "expert", "row"]),
    activation=st.sampled_from(list(ACTIVATIONS)),
)
def test_random_layers(device, tokens, sizes, topk, experts, dtype, scales, activation):
    torch.manual_seed(0)
    layer = random_layer(
        tokens, *sizes, topk, min(experts, 2**22 // (sizes[0] * sizes[1])), device, dtype, scales
    )
    assert_layer(ck.moe_mlp(*layer, activation=activation), *layer, activation)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("tokens", "hidden", "inner"), [(1, 320, 64), (40, 320, 64), (5, 272, 48), (70, 320, 80)]
)
def test_what_no_token_chose_is_never_read(device, tokens, hidden, inner):
    x, gate_up, down, ids, weights = layer = random_layer(tokens, hidden, inner, 3, 5, device)
    ids[ids == 2], ids[0] = -1, 4
    spoiled = [ck.NVFP4Tensor(*(field.clone() for field in weight.fields)) for weight in (gate_up, down)]
    for weight in spoiled:
        weight.scales[2], weight.global_scale[2] = 0x7F, torch.nan
    chosen = (ids >= 0) & (ids < 5)
    idle = x.where(chosen.any(1, keepdim=True), torch.nan)
    assert_layer(ck.moe_mlp(idle, *spoiled, ids, weights.where(chosen, torch.nan)), *layer)


@pytest.mark.parametrize("tokens", [5, 70])
def test_nan_spoils_its_own_token(device, tokens):
    x, gate_up, down, ids, weights = random_layer(tokens, 64, 32, 2, 3, device)
    x[3, 9] = torch.nan
    result = ck.moe_mlp(x, gate_up, down, ids.clamp(0, 2), weights)
    assert result.isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize(
    ("tokens", "expert"), [(64, 1), (64, -1), (0, 0)], ids=["one expert", "dropped", "none"]
)
def test_odd_routings(device, tokens, expert):
    layer = random_layer(tokens, 64, 32, 4, 3, device)
    layer[3].fill_(expert)
    assert_layer(ck.moe_mlp(*layer), *layer)


@settings(max_examples=10)
@given(layouts=st.tuples(*[views] * 5), tokens=st.sampled_from([6, 70]))
def test_any_view(device, layouts, tokens):
    torch.manual_seed(0)
    x, gate_up, down, ids, weights = layer = random_layer(tokens, 64, 64, 2, 3, device)
    weights.copy_(weights.half())
    moved = [ck.NVFP4Tensor(*(embedded(field, **layouts[1]) for field in w.fields)) for w in (gate_up, down)]
    out, routing = embedded(poisoned(x.shape, x.dtype, device), **layouts[4]), (ids.int(), weights.half())
    ck.moe_mlp(
        embedded(x, **layouts[0]),
        *moved,
        *(embedded(t, **v) for t, v in zip(routing, layouts[2:4], strict=True)),
        out=out,
    )
    assert_layer(out, *layer)
    assert_only_wrote(out)


def test_many_tokens_go_in_chunks(device, monkeypatch):
    monkeypatch.setattr("cute_kernels.ops.moe_mlp.SCRATCH_BYTES", 50_000)
    layer = random_layer(211, 64, 48, 2, 3, device)
    assert_layer(ck.moe_mlp(*layer), *layer)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("tokens", "topk", "experts"), [(64, 32, 70), (23, 10, 700), (2, 17, 4096), (90, 3, 1500)]
)
def test_many_choices_and_experts(device, tokens, topk, experts):
    x, gate_up, down, ids, weights = random_layer(tokens, 64, 64, topk, 7, device)
    numbers = torch.linspace(0, experts - 1, 7, device=device).long()
    spread = [[f.new_zeros(experts, *f.shape[1:]) for f in weight.fields] for weight in (gate_up, down)]
    for field, own in zip(spread[0] + spread[1], gate_up.fields + down.fields, strict=True):
        field[numbers] = own
    # The other experts are zeros, and add nothing.
    others = torch.randint_like(ids, experts)
    others[torch.isin(others, numbers)] = experts
    chosen = numbers[ids.clamp(0, 6)].where((ids >= 0) & (ids < 7), others)
    result = ck.moe_mlp(x, *(ck.NVFP4Tensor(*f) for f in spread), chosen, weights)
    assert_layer(result, x, gate_up, down, ids, weights)


def skip_unless_legal(layer, config):
    try:
        ck.explain(ck.moe_mlp, *layer, config=config)
    except ValueError as error:
        pytest.skip(str(error))


@pytest.fixture(params=[(1088, 64), (48, 1040)], ids=["aligned", "unaligned"])
def sizes(request, monkeypatch):
    """Small, since racecheck is slow. With few blocks, each still takes several tiles."""

    def few_blocks(product, *rest):
        usual = grid(product, *rest)
        return usual if product.end == "combined" else usual._replace(blocks=max(usual.blocks // 3, 1))

    monkeypatch.setattr(launch, "grid", few_blocks)
    return request.param


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("number", range(1 + max(len(selector.GATED), len(selector.COMBINED))))
def test_each_tile_of_decoding(monkeypatch, sizes, number):
    config, down = (
        dataclasses.replace([selector.SMALLEST, *tiles][number % (1 + len(tiles))], split_k=1 + number % 8)
        for tiles in (selector.GATED, selector.COMBINED)
    )
    monkeypatch.setattr(selector, "_down", lambda problem, *_: Product.of(problem, down, "combined"))
    layer = random_layer(max(config.tokens, down.tokens) + 3, *sizes, 4, 2, "cuda")
    skip_unless_legal(layer, config)
    assert_layer(ck.moe_mlp(*layer, config=config), *layer)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("config", [*selector.GROUPED, selector.SMALLEST])
def test_each_tile_of_prefill(sizes, config):
    layer = random_layer(max(config.tokens + 9, 65), *sizes, 1, 2, "cuda")
    skip_unless_legal(layer, config)
    assert_layer(ck.moe_mlp(*layer, config=config), *layer)
    check_grouped(layer[0], layer[1], [0, config.tokens + 3, config.tokens + 9], config=config)
