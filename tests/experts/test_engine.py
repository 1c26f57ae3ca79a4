import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime.ops import NAMESPACE

from .. import engine
from ..linear.data import weight_values
from .data import Config, assert_layer, random_experts, random_layer

NAMES = "x", "gate_up", "down", "topk_ids", "topk_weights"


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("x", lambda t: t.float(), TypeError, "x's dtype"),
        ("x", lambda t: t[1:], ValueError, r"x must have shape \(T, 64\) and topk_ids"),
        ("gate_up", lambda w: w.data, TypeError, "gate_up must be an NVFP4Tensor"),
        ("gate_up", lambda w: ck.NVFP4Tensor(*(f[1:] for f in w.fields)), ValueError, r"shape \(3, 64, 64\)"),
        (
            "down",
            lambda w: ck.NVFP4Tensor(*(f[0] for f in w.fields)),
            ValueError,
            r"down.data must have shape \(E",
        ),
        ("topk_ids", lambda t: t.float(), TypeError, "topk_ids's dtype"),
        ("topk_weights", lambda t: t[:, 1:], ValueError, r"topk_weights must have shape \(4, 2\)"),
        ("activation", lambda _: "relu", ValueError, "activation must be one of silu"),
        ("config", lambda _: ck.MoeConfig(), ValueError, "config must be"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(device, name, spoil, error, message):
    arguments = dict(zip(NAMES, random_layer(4, 64, 32, 2, 3, device), strict=True))
    out = torch.full_like(arguments["x"], 7)
    with pytest.raises(error, match=message):
        ck.moe_mlp(**{**arguments, name: spoil(arguments.get(name))}, out=out)
    assert (out == 7).all()


def test_offsets_have_one_entry_more_than_experts(device):
    x, weight = torch.ones(4, 64, device=device).half(), random_experts(3, 8, 64, device)
    with pytest.raises(ValueError, match=r"expert_offsets must have shape \(4,\)"):
        ck.grouped_linear(x, weight, torch.tensor([1, 2, 4], device=device))


@pytest.mark.parametrize(
    ("tokens", "config", "message"),
    [
        (4, Config(dense=True), "dense must be False"),
        (65, Config(split_k=2), "split_k must be 1"),
        (4, Config(16, 16, 4, 2, wgmma=True), "wgmma needs more than 64"),
    ],
)
def test_illegal_configs(tokens, config, message):
    with pytest.raises(ValueError, match=message):
        ck.explain(ck.moe_mlp, *random_layer(tokens, 64, 32, 2, 3, "cpu"), config=config, arch="sm_90a")


def test_torch_compile(device):
    torch._dynamo.reset()
    compiled = torch.compile(ck.moe_mlp, fullgraph=True, dynamic=True)
    for tokens in (6, 70):
        layer = random_layer(tokens, 64, 32, 2, 3, device)
        assert torch.equal(compiled(*layer), ck.moe_mlp(*layer))


def test_registration(device):
    (x, gate_up, down, *routing), ops = random_layer(4, 64, 32, 2, 3, device), getattr(torch.ops, NAMESPACE)
    torch.library.opcheck(ops.moe_mlp, (x, *gate_up.fields, *down.fields, *routing, "gelu", None))
    offsets = torch.tensor([0, 1, 1, 4], device=device)
    torch.library.opcheck(ops.grouped_linear, (x.requires_grad_(), *gate_up.fields, offsets, None, None))


def test_moe_mlp_refuses_backward(device):
    x, *rest = random_layer(4, 64, 32, 2, 3, device)
    with pytest.raises(RuntimeError, match="moe_mlp has no backward"):
        ck.moe_mlp(x.requires_grad_(), *rest).sum().backward()


def test_gradients_of_grouped_linear(device):
    rows, bias = (torch.randn(n, 32, device=device).half().requires_grad_() for n in (7, 3))
    weight, gradient = random_experts(3, 32, 32, device), torch.randn(7, 32, device=device).half()
    ck.grouped_linear(rows, weight, torch.tensor([0, 2, 2, 6], device=device), bias).backward(gradient)
    values, wide = weight_values(weight), gradient.double()
    expected = torch.cat([wide[:2] @ values[0], wide[2:6] @ values[2], 0 * wide[6:]])
    torch.testing.assert_close(rows.grad.double(), expected, atol=4e-3, rtol=2e-3)
    assert torch.equal(bias.grad, torch.stack([wide[:2].sum(0), 0 * wide[0], wide[2:6].sum(0)]).half())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40, 300])
def test_graphs_with_new_routing_and_streams(tokens):
    _, gate_up, down, *_ = random_layer(1, 1024, 256, 4, 16, "cuda")
    sets = [
        [each[i] for i in (0, 3, 4)]
        for each in (random_layer(tokens, 1024, 16, 4, 16, "cuda") for _ in range(4))
    ]

    def call(x, ids, weights):
        return ck.moe_mlp(x, gate_up, down, ids, weights)

    expected = [call(*tensors) for tensors in sets]
    assert all(map(torch.equal, engine.on_own_streams(call, sets), expected))
    assert torch.equal(engine.replayed(call, sets[0], sets[1]), expected[1])


@pytest.mark.gpu
def test_decoding_is_two_launches(tmp_path):
    layer = random_layer(64, 2048, 768, 8, 16, "cuda")
    assert len(engine.launched_kernels(lambda: ck.moe_mlp(*layer), tmp_path)) == 2
    assert_layer(ck.moe_mlp(*layer), *layer)


@pytest.mark.gpu
def test_experts_beyond_2_to_the_32_bytes():
    engine.require_free_memory(10)
    x, gate_up, down, _, weights = random_layer(3, 2048, 1024, 1, 1, "cuda")
    many = [[f.new_zeros(2100, *f.shape[1:]) for f in weight.fields] for weight in (gate_up, down)]
    for field, own in zip(many[0] + many[1], gate_up.fields + down.fields, strict=True):
        field[-1] = own[0]
    ids = torch.full((3, 1), 2099, device="cuda")
    assert_layer(
        ck.moe_mlp(x, *(ck.NVFP4Tensor(*f) for f in many), ids, weights), x, gate_up, down, 0 * ids, weights
    )
