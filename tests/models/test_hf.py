"""`ck.hf.from_pretrained`."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import cute_kernels as ck

from ..processes import output, start
from .checkpoints import DIALECTS, FP8, nvfp4_layer
from .tiny import SIZES, TOKENS, build, edit_config, logits, nvfp4_weights, with_weights, write_folder

UP = "model.layers.0.mlp.up_proj"


def assert_same_weights(model, exact):
    found = nvfp4_weights(model)
    assert found.keys() == exact.keys()
    assert all(torch.equal(found[name], exact[name]) for name in exact)


def test_transformers_is_imported_on_first_use():
    script = "import sys, cute_kernels as ck; print('transformers' in sys.modules, hasattr(ck, 'absent'))"
    assert output(start("-c", script)) == "False False"


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("tied", [False, True])
def test_loads_a_working_model(tmp_path, dialect, tied, device):
    source = build("Qwen2", tie_word_embeddings=tied)
    torch.nn.init.normal_(source.model.layers[0].self_attn.q_proj.bias)
    source.generation_config.update(max_new_tokens=3, eos_token_id=[94, 95], min_new_tokens=3)
    exact = write_folder(tmp_path, source, dialect)
    model, info = ck.hf.from_pretrained(tmp_path, device=device, output_loading_info=True)
    assert type(model) is type(source)
    assert not any(info.values())
    assert not model.training
    assert model.name_or_path == str(tmp_path)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert model.generation_config.eos_token_id == [94, 95]
    assert model.generate(TOKENS.to(device)).shape == (1, TOKENS.shape[1] + 3)
    assert_same_weights(model, exact)
    # A GPU sums in another order, which moves some roundings to bf16.
    expected, found = logits(with_weights(source, exact)), logits(model)
    assert (found - expected).abs().max() <= (0 if device == "cpu" else 2**-5 * expected.abs().max())


def test_never_holds_a_dense_weight(tmp_path):
    write_folder(tmp_path, build(intermediate_size=208))
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not result.is_meta:
                seen.add(tuple(result.shape))
            return result

    with Watch():
        ck.hf.from_pretrained(tmp_path)
    assert (208, 16) in seen
    assert not seen & {(208, 32), (32, 208)}


@pytest.mark.parametrize(
    ("stored", "options", "dtype"),
    [
        ("float16", {}, torch.float16),
        ("float32", {"dtype": "auto"}, torch.float32),
        (None, {}, torch.bfloat16),
        ("bfloat16", {"dtype": torch.float16}, torch.float16),
        ("bfloat16", {"torch_dtype": "float16"}, torch.float16),
    ],
)
def test_dtype(tmp_path, stored, options, dtype):
    exact = write_folder(tmp_path, build(attention_bias=True))
    edit_config(tmp_path, dtype=stored)
    model = ck.hf.from_pretrained(tmp_path, **options)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert logits(model).dtype == model.get_submodule(UP).weight.dtype == dtype
    assert_same_weights(model, exact)


def test_arguments_reach_transformers(tmp_path):
    write_folder(tmp_path / "inner", build())
    options = {
        "attn_implementation": "eager",
        "rms_norm_eps": 0.5,
        "local_files_only": True,
        "subfolder": "inner",
    }
    options["generation_config"] = transformers.GenerationConfig(max_new_tokens=7)
    model = ck.hf.from_pretrained(tmp_path, **options)
    assert model.config._attn_implementation == "eager"
    assert model.model.norm.variance_epsilon == 0.5
    assert model.generation_config.max_new_tokens == 7
    base = ck.hf.from_pretrained(tmp_path / "inner", model_class=transformers.LlamaModel)
    assert_same_weights(base, nvfp4_weights(model.model))


def test_config_without_architectures_or_generation_settings(tmp_path):
    write_folder(tmp_path, build(eos_token_id=33))
    edit_config(tmp_path, architectures=None, quantization_config=None)
    (tmp_path / "generation_config.json").unlink()
    model = ck.hf.from_pretrained(tmp_path)
    assert type(model) is transformers.LlamaForCausalLM
    assert model.generation_config.eos_token_id == 33


@pytest.mark.parametrize("place", ["auto", "cpu", "disk"])
def test_device_map_and_offloading(tmp_path, device, place):
    write_folder(tmp_path, build())
    main = 0 if device == "cuda" else "cpu"
    device_map = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"], main
    )
    device_map |= {"lm_head": main, "model.layers.1": place}
    options = {"device_map": device_map, "offload_folder": tmp_path / "offload"}
    if place == "auto":
        options = {"device_map": "auto", "max_memory": {main: "100MB"}}
    model = ck.hf.from_pretrained(tmp_path, **options)
    assert torch.equal(logits(model), logits(ck.hf.from_pretrained(tmp_path, device=device)))
    assert model.model.layers[1].mlp.up_proj.weight.data.is_meta == (place not in ("auto", main))


@pytest.mark.parametrize(
    ("part", "shape", "block", "declared"),
    [
        ("weight_scale", (), (192, 32), None),
        ("weight_scale", (192,), (1, 32), None),
        ("weight_scale", (192, 1), (1, 32), None),
        ("weight_scale", (2, 1, 1, 1), (128, 32), None),
        ("weight_scale_inv", (2, 1), (128, 32), None),
        ("weight_scale_inv", (2, 2), (96, 16), [96, 16]),
    ],
)
def test_fp8_layers_are_dequantized(tmp_path, part, shape, block, declared):
    data, scales = torch.randn(192, 32).to(FP8), torch.rand(shape)
    changes = {f"{UP}.weight": data, f"{UP}.{part}": scales, f"{UP}.input_scale": torch.ones(())}
    write_folder(
        tmp_path, build(intermediate_size=192), chosen=lambda name: "q_proj" in name, changes=changes
    )
    edit_config(tmp_path, quantization_config={"weight_block_size": declared})
    grid = scales.reshape(-(-192 // block[0]), -1)
    factors = grid[torch.arange(192)[:, None] // block[0], torch.arange(32) // block[1]]
    assert torch.equal(
        ck.hf.from_pretrained(tmp_path).get_submodule(UP).weight, (data.float() * factors).bfloat16()
    )


@pytest.mark.parametrize("skip", [("lm_head",), ()])
def test_quantized_model_saves_and_loads(tmp_path, skip):
    source = ck.nn.quantize_model(build(tie_word_embeddings=True), skip=skip)
    source.save_pretrained(tmp_path / "first")
    model = ck.hf.from_pretrained(tmp_path / "first")
    model.tie_weights()
    model.save_pretrained(tmp_path / "second")
    twins = (
        ck.hf.from_pretrained(tmp_path / "second"),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    )
    for twin in (model, *twins):
        assert torch.equal(logits(twin), logits(source))
    assert logits(model.half()).dtype == torch.float16
    assert_same_weights(model, nvfp4_weights(source))


def test_compiles_whole(tmp_path):
    write_folder(tmp_path, build(num_hidden_layers=1))
    model = ck.hf.from_pretrained(tmp_path)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(logits(compiled, use_cache=False), logits(model, use_cache=False))


def test_model_whose_keys_transformers_renames(tmp_path):
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=transformers.LlamaConfig(**SIZES))
    source = transformers.LlavaForConditionalGeneration(config).half().eval()
    stored = write_folder(tmp_path, source, chosen=lambda name: "language" in name and name.endswith("_proj"))
    exact = {name.replace("language_model.model", "model.language_model"): w for name, w in stored.items()}
    assert not exact.keys() & stored.keys()
    model = ck.hf.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same_weights(model, exact)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


def test_model_that_reads_a_weight_itself(tmp_path):
    source = build("Mamba", time_step_rank=16)
    exact = write_folder(tmp_path, source)
    assert torch.equal(logits(ck.hf.from_pretrained(tmp_path)), logits(with_weights(source, exact)))


def test_layers_that_the_model_keeps_in_fp32_are_dequantized(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_ff=64, d_kv=16, num_layers=1, num_heads=2)
    source = transformers.T5ForConditionalGeneration(config)
    exact = write_folder(tmp_path, source, chosen=lambda name: name.endswith((".wi", ".wo")))
    model = ck.hf.from_pretrained(tmp_path, dtype=torch.float16)
    assert_same_weights(model, {name: weight for name, weight in exact.items() if name.endswith(".wi")})
    name = "encoder.block.0.layer.1.DenseReluDense.wo"
    assert torch.equal(model.get_submodule(name).weight, exact[name].float())
    assert logits(model, decoder_input_ids=TOKENS).isfinite().all()


def test_layers_that_the_model_does_not_use_are_ignored(tmp_path):
    exact = write_folder(tmp_path, build(), changes=nvfp4_layer("mtp.fc")[0])
    assert_same_weights(ck.hf.from_pretrained(tmp_path), exact)


def test_dense_experts_beside_nvfp4_attention(tmp_path):
    source = build("Mixtral", num_local_experts=2)
    exact = write_folder(tmp_path, source)
    assert torch.equal(logits(ck.hf.from_pretrained(tmp_path)), logits(with_weights(source, exact)))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_embeddings_are_refused(tmp_path, dialect):
    layer = "embed_tokens"
    write_folder(tmp_path, build("Mixtral", num_local_experts=2), dialect, lambda name: layer in name)
    with pytest.raises(ValueError, match=rf"safetensors: layer '.*{layer}.*plain nn\.Linear"):
        ck.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize("form", ["transposed", "one by one"])
def test_fused_experts_are_refused(tmp_path, form):
    source = build("Llama4Text", num_local_experts=2, intermediate_size_mlp=64, head_dim=16)
    name = "model.layers.0.feed_forward.experts"
    if form == "transposed":
        changes = {f"{name}.down_proj": torch.zeros(2, 32, 32, dtype=torch.uint8)}
        changes[f"{name}.down_proj_weight_scale"] = torch.ones(2, 4, 32).to(FP8)
        changes[f"{name}.down_proj_weight_scale_2"] = torch.ones(())
    else:
        changes = {f"{name}.down_proj": None} | nvfp4_layer(f"{name}.0.down_proj", shape=(32, 64))[0]
    write_folder(tmp_path, source, changes=changes)
    with pytest.raises(ValueError, match=f"{name}.*fused experts"):
        ck.hf.from_pretrained(tmp_path)


HEAD = torch.ones(96, 32).to(FP8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lacks 1 .*model.norm.weight"),
        ({"model.norm.weight": torch.ones(1)}, r"model.norm.weight.*\(1,\)"),
        (nvfp4_layer(UP, shape=(48, 32))[0], rf"{UP}' has shape \(48, 32\)"),
        ({f"{UP}.pre_quant_scale": torch.ones(32)}, "AWQ"),
        ({"model.norm.weight": None, "model.norm.weight_scale": torch.ones(())}, "weight or weight_packed"),
        ({"lm_head.weight": HEAD[None], "lm_head.weight_scale": torch.ones(())}, "only matrices"),
        (
            {"lm_head.weight": HEAD}
            | {f"lm_head.weight_{p}": torch.ones(1) for p in ("scale", "zero_point")},
            "zero",
        ),
        ({"lm_head.weight": HEAD}, "'lm_head' is FP8 and must have"),
        ({"lm_head.weight": HEAD, "lm_head.weight_scale": torch.ones(5, 3)}, "block size"),
    ],
)
def test_checkpoint_that_does_not_fit_the_model(tmp_path, changes, message):
    write_folder(tmp_path, build(), changes=changes)
    with pytest.raises(ValueError, match=message):
        ck.hf.from_pretrained(tmp_path)


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="model folder"):
        ck.hf.from_pretrained(tmp_path)
    write_folder(tmp_path, build())
    with pytest.raises(TypeError, match="dtype"):
        ck.hf.from_pretrained(tmp_path, dtype=torch.int8)
    with pytest.raises(ValueError, match="not both"):
        ck.hf.from_pretrained(tmp_path, device="cpu", device_map="auto")
    with pytest.raises(ValueError, match="tp_plan"):
        ck.hf.from_pretrained(tmp_path, tp_plan="auto")
