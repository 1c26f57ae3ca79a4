"""`quantize_model`."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import cute_kernels as ck

from .checkpoints import values_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(16, 16) for name in names})


def quantized(model):
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, ck.nn.NVFP4Linear)]


def test_replaces_layers_in_place_and_frees_their_weights(device):
    model = nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 5, bias=False)).to(
        device, torch.bfloat16
    )
    first, second = ck.quantize(model[0].weight), ck.quantize(model[2].weight)
    bias, dense = model[0].bias, weakref.ref(model[0].weight)
    assert ck.nn.quantize_model(ck.nn.quantize_model(model)) is model
    x = torch.randn(3, 32, device=device, dtype=torch.bfloat16)
    assert torch.equal(model(x), ck.linear(ck.linear(x, first, bias).relu(), second))
    assert model[0].bias is bias
    assert dense() is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["mlp.gate", "mlp.gate_proj"]),
        ({"skip": ()}, ["mlp.gate", "mlp.gate_proj", "text.lm_head"]),
        ({"skip": "gate"}, ["mlp.gate_proj", "text.lm_head"]),
        ({"skip": ["mlp"]}, ["text.lm_head"]),
        ({"skip": ["mlp.*_proj", "lm_head"]}, ["mlp.gate"]),
    ],
)
def test_skip(options, expected):
    model = nn.ModuleDict({"mlp": layers("gate", "gate_proj"), "text": layers("lm_head")})
    assert quantized(ck.nn.quantize_model(model, **options)) == expected


def test_mistyped_skip_and_nothing_to_do_warn():
    with pytest.warns(UserWarning, match="'lmhead', which matches no module"):
        ck.nn.quantize_model(layers("lm_head"), skip=["lmhead"])
    with pytest.warns(UserWarning, match="no nn.Linear"):
        ck.nn.quantize_model(nn.Sequential(nn.Conv1d(16, 16, 1)))


def test_shared_layers_and_weights_stay_shared():
    model = layers("a", "tied", "lm_head")
    model.again, model.head_again = model.a, model.lm_head
    model.tied.weight = model.a.weight
    assert quantized(ck.nn.quantize_model(model)) == ["a", "tied", "again"]
    assert model.again is model.a
    assert model.tied.weight.data.data_ptr() == model.a.weight.data.data_ptr()
    assert model.tied.bias is not model.a.bias


def test_head_tied_to_an_embedding():
    model = layers("lm_head")
    model.embed = nn.Embedding(16, 16)
    model.lm_head.weight = model.embed.weight
    before = model.embed.weight.clone()
    assert ck.nn.quantize_model(model).lm_head.weight is model.embed.weight
    assert quantized(ck.nn.quantize_model(model, skip=())) == ["lm_head"]
    assert torch.equal(model.embed.weight, before)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Linear(232, 16), "multiple of 16"),
        (lambda: Doubled(16, 16), "subclass"),
        (lambda: parametrizations.weight_norm(nn.Linear(16, 16)), "subclass"),
        (lambda: prune.identity(nn.Linear(16, 16), "weight"), "hook"),
    ],
)
def test_layers_that_cannot_be_replaced_are_named(make, reason):
    model = layers("a")
    model.odd = make()
    with pytest.warns(UserWarning, match=f"left odd unquantized.*{reason}"):
        assert quantized(ck.nn.quantize_model(model)) == ["a"]


def test_errors_come_before_any_change():
    model = layers("a", "b")
    model.b.double()
    with pytest.raises(TypeError, match=r"b\.weight"):
        ck.nn.quantize_model(model)
    model.b.float().forward = lambda x: x
    with pytest.raises(ValueError, match="b has a patched forward"):
        ck.nn.quantize_model(model)
    with pytest.raises(TypeError, match="skip"):
        ck.nn.quantize_model(model, skip=[model.b])
    with pytest.raises(ValueError, match="from_linear"):
        ck.nn.quantize_model(model.a)
    assert quantized(model) == []


def test_hooks_still_run_and_can_be_removed():
    model, calls = layers("a"), []
    handle = model.a.register_forward_hook(lambda module, *_: calls.append(module))
    ck.nn.quantize_model(model).a(torch.ones(16))
    handle.remove()
    model.a(torch.ones(16))
    assert calls == [model.a]


def test_quantizing_in_inference_mode_gives_ordinary_layers():
    model = layers("a")
    with torch.inference_mode():
        ck.nn.quantize_model(model)
    model.a(torch.ones(16, requires_grad=True)).sum().backward()
    assert model.a.bias.grad.tolist() == [1] * 16


def test_meta_model_takes_a_saved_state():
    saved = ck.nn.quantize_model(layers("a"))
    with torch.device("meta"):
        model = ck.nn.quantize_model(layers("a"))
    model.load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(model.a(torch.ones(16)), saved.a(torch.ones(16)))


@torch.no_grad()
def test_torch_encoder_layer_whose_fast_path_reads_weights(device):
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, device=device).eval()
    dense = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="self_attn.out_proj"):
        assert quantized(ck.nn.quantize_model(model)) == ["linear1", "linear2"]
    for name in quantized(model):
        dense.get_submodule(name).weight.copy_(values_of(model.get_submodule(name).weight))
    x = torch.randn(2, 5, 32, device=device)
    # Outputs are normalized, so this is a few roundings to bf16.
    torch.testing.assert_close(model(x), dense(x), atol=2**-7, rtol=0)
