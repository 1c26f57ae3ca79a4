import copy
import pickle

import pytest
import torch

import cute_kernels as ck
from cute_kernels.nn.experts import dense_names, is_experts

from .checkpoints import DIALECTS, FP8, nvfp4_layer, values_of
from .tiny import TOKENS, build, write_folder

MOE = {"moe_intermediate_size": 48, "num_experts_per_tok": 2, "head_dim": 16}
KINDS = {
    "Qwen3Moe": {"num_experts": 4, **MOE},
    "Mixtral": {"num_local_experts": 3, "hidden_act": "gelu_pytorch_tanh"},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "NemotronH": {
        "n_routed_experts": 4,
        "layers_block_type": ["attention", "moe"],
        "moe_shared_expert_intermediate_size": 32,
        **MOE,
    },
    "DeepseekV4": {
        "n_routed_experts": 4,
        "swiglu_limit": 0.5,
        "q_lora_rank": 16,
        "o_lora_rank": 16,
        "o_groups": 2,
        **MOE,
    },
}


def tiny(kind):
    model = build(kind, **KINDS[kind])
    for layer in filter(is_experts, model.modules()):
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def experts_of(model):
    return {
        name: each
        for name, each in model.named_modules()
        if is_experts(each) or isinstance(each, ck.nn.NVFP4Experts)
    }


def routing(layer, device, tokens=9):
    weights, ids = torch.rand(tokens, layer.num_experts, device=device).topk(2)
    return torch.randn(tokens, 32, device=device).bfloat16(), ids, weights


def assert_same_arithmetic(ours, dense, device):
    """Transformers' own loop, in float64, on our weights' values."""
    dense = copy.deepcopy(dense).to(device, torch.float64)
    dense.config._experts_implementation = "eager"
    for name, product in zip(dense_names(dense), (ours.gate_up, ours.down), strict=True):
        values = values_of(product.weight)
        getattr(dense, name).data = values.mT if dense.is_transposed else values
    x, ids, weights = routing(ours, device)
    wide, narrow = x.double().requires_grad_(), x.clone().requires_grad_()
    expected = dense(wide, ids, weights.double())
    with torch.no_grad():
        assert (ours(x, ids, weights) - expected).norm() < 0.01 * expected.norm()
    for y in (expected, ours(narrow, ids, weights)):
        y.square().sum().backward()
    # The median, since rounding may put a token's value on the other side of a clamp.
    assert ((narrow.grad - wide.grad).norm(dim=1) / wide.grad.norm(dim=1)).median() < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_quantized_experts_keep_their_arithmetic(device, kind):
    model = tiny(kind).to(device)
    before = experts_of(model)
    skip = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    after = experts_of(ck.nn.quantize_model(model, skip=skip))
    assert before.keys() == after.keys() != set()
    for name, layer in after.items():
        assert isinstance(layer.activation, str) == (kind in ("Qwen3Moe", "Mixtral"))
        dense = before[name].down_proj.mT if before[name].is_transposed else before[name].down_proj
        assert (values_of(layer.down.weight) - dense).norm() < 0.12 * dense.norm()
        assert_same_arithmetic(layer, before[name], device)
    assert model.generate(TOKENS.to(device), max_new_tokens=2, min_new_tokens=2, do_sample=False).shape == (
        1,
        8,
    )


def test_each_expert_and_each_half_has_its_own_global_scale():
    dense = next(iter(experts_of(tiny("Qwen3Moe")).values()))
    dense.gate_up_proj.data[1, :48] *= 1e-6
    values = values_of(ck.nn.NVFP4Experts.from_experts(dense).gate_up.weight)
    assert (values[1, :48] - dense.gate_up_proj[1, :48]).norm() < 0.12 * dense.gate_up_proj[1, :48].norm()


@pytest.mark.parametrize("kind", ["Qwen3Moe", "GptOss"])
def test_copies_casts_and_torch_compile(device, kind):
    torch._dynamo.reset()
    layer = ck.nn.NVFP4Experts.from_experts(next(iter(experts_of(tiny(kind)).values()))).to(device)
    inputs = routing(layer, device)
    others = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).float()
    with torch.no_grad():
        for other in (*others, torch.compile(layer, fullgraph=True, backend="aot_eager")):
            assert torch.equal(other(*inputs), layer(*inputs))
        assert layer(inputs[0].float(), *inputs[1:]).dtype == torch.float32


@pytest.mark.parametrize("kind", ["Qwen3Moe", "GptOss"])
def test_a_state_dict_with_dense_experts_loads(kind):
    source = tiny(kind)
    stored = ck.nn.quantize_model(copy.deepcopy(source), skip=("lm_head", "experts")).state_dict()
    model = ck.nn.quantize_model(tiny(kind))
    model.load_state_dict(stored)
    torch.testing.assert_close(model.state_dict(), ck.nn.quantize_model(source).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:left .* unquantized")
def test_saved_models_load_again(tmp_path, kind):
    model = ck.nn.quantize_model(tiny(kind))
    model.save_pretrained(tmp_path)
    loaded = ck.hf.from_pretrained(tmp_path)
    for name, layer in experts_of(model).items():
        torch.testing.assert_close(
            loaded.get_submodule(name).state_dict(), layer.state_dict(), rtol=0, atol=0
        )


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("kind", "stored", "parts"),
    [
        ("Qwen3Moe", "model.layers.1.mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("Mixtral", "model.layers.1.block_sparse_moe", ["w1", "w3", "w2"]),
        ("NemotronH", "backbone.layers.1.mixer", ["up_proj", "down_proj"]),
    ],
)
def test_experts_stored_one_by_one(tmp_path, dialect, kind, stored, parts):
    source = tiny(kind)
    exact = write_folder(tmp_path, source, dialect, lambda name: ".experts." in name)
    name, layer = experts_of(ck.hf.from_pretrained(tmp_path)).popitem()
    for e in range(layer.num_experts):
        *first, down = (exact[f"{stored}.experts.{e}.{part}"] for part in parts)
        assert torch.equal(values_of(layer.gate_up.weight)[e], torch.cat(first))
        assert torch.equal(values_of(layer.down.weight)[e], down)
    assert_same_arithmetic(layer, source.get_submodule(name), "cpu")


def test_modelopts_fused_and_transposed_experts(tmp_path):
    source, name, changes, exact = tiny("GptOss"), "model.layers.0.mlp.experts", {}, []
    for product, shape in (("gate_up_proj", (4, 128, 32)), ("down_proj", (4, 32, 64))):
        parts, values = nvfp4_layer("", shape=shape)
        exact.append(values)
        changes[f"{name}.{product}"] = parts[".weight"].mT.contiguous()
        changes[f"{name}.{product}_weight_scale"] = (
            parts[".weight_scale"].view(torch.uint8).mT.contiguous().view(FP8)
        )
        changes[f"{name}.{product}_weight_scale_2"] = parts[".weight_scale_2"]
    write_folder(tmp_path, source, chosen=lambda _: False, changes=changes)
    layer = ck.hf.from_pretrained(tmp_path).get_submodule(name)
    assert all(map(torch.equal, (values_of(p.weight) for p in (layer.gate_up, layer.down)), exact))
    assert_same_arithmetic(layer, source.get_submodule(name), "cpu")


@pytest.mark.parametrize(
    ("dense", "message"),
    [
        ("experts.2.", "all of that layer's experts"),
        ("down_proj", "all of that layer's experts"),
        ("up_proj", "has shape"),
    ],
)
def test_partly_quantized_experts_are_refused(tmp_path, dense, message):
    write_folder(tmp_path, tiny("Qwen3Moe"), chosen=lambda name: ".experts." in name and dense not in name)
    with pytest.raises(ValueError, match=f"safetensors: layer '.*experts.*{message}"):
        ck.hf.from_pretrained(tmp_path)
