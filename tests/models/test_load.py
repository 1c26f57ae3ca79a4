"""`load_nvfp4`."""

import re

import pytest
import torch
from safetensors.torch import save_file

import cute_kernels as ck

from .. import oracle
from .checkpoints import COMPRESSED, DIALECTS, FP8, nvfp4_layer, values_of, write_json, write_shards

INDEX = "model.safetensors.index.json"


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path, nvfp4_layer("a")[0] | nvfp4_layer("b")[0], 3)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("form", ["file", "folder", "shards", "index", "shards without an index"])
def test_reads_nvfp4_and_leaves_other_layers_out(tmp_path, file, dialect, form, device):
    layers = {"mlp.up": nvfp4_layer("mlp.up", dialect), "attn.k": nvfp4_layer("attn.k", dialect, (1, 16))}
    tensors = layers["mlp.up"][0] | layers["attn.k"][0]
    tensors |= {"mlp.up.bias": torch.ones(24), "attn.k.k_scale": torch.ones(()), "norm.weight": torch.ones(4)}
    tensors |= {"fp8.weight": zeros(4, 16, dtype=FP8), "fp8.weight_scale": torch.ones(())}
    tensors |= {"mxfp8.weight": zeros(4, 32, dtype=FP8), "mxfp8.weight_scale": zeros(4, 1)}
    tensors |= {"attn.in_proj_weight": torch.ones(4, 4), "attn.bias": zeros(1, 1, 4, 4)}
    if form in ("file", "folder"):
        save_file(tensors, file)
    else:
        write_shards(tmp_path, tensors, 3)
    if form == "shards without an index":
        (tmp_path / INDEX).unlink()
    loaded = ck.load_nvfp4({"file": str(file), "index": tmp_path / INDEX}.get(form, tmp_path), device=device)
    assert loaded.keys() == layers.keys()
    for name, (_, exact) in layers.items():
        assert loaded[name].device.type == device
        assert torch.equal(ck.dequantize(loaded[name], torch.float32).cpu().double(), exact)


def test_reads_either_dtype_of_data_and_scales(file):
    tensors, exact = nvfp4_layer("a")
    tensors["a.weight"] = tensors["a.weight"].view(torch.float4_e2m1fn_x2)
    tensors["a.weight_scale"] = tensors["a.weight_scale"].view(torch.uint8)
    save_file(tensors, file)
    assert torch.equal(values_of(ck.load_nvfp4(file)["a"]), exact)


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("scale_shape", [(), (4,), (4, 1, 1)])
@pytest.mark.parametrize(("n", "k"), [(4, 32), (16, 32), (2, 32), (24, 16)])
def test_fused_experts(file, transposed, scale_shape, n, k):
    """N equals, in turn, the number of experts, K/2 and K/16."""
    data, scales = oracle.random_nvfp4(4, n, k, device="cpu")
    factor = torch.rand(scale_shape)
    exact = oracle.values(data, scales) * factor.reshape(-1, 1, 1)
    if transposed:
        data, scales = data.mT.contiguous(), scales.mT.contiguous()
    parts = {"": data, "_weight_scale": scales.view(FP8), "_weight_scale_2": factor}
    parts |= {"_input_scale": torch.ones(()), "_bias": torch.ones(4, n)}
    save_file({f"experts.down_proj{part}": tensor for part, tensor in parts.items()}, file)
    ((name, weight),) = ck.load_nvfp4(file).items()
    assert name == "experts.down_proj"
    assert weight.data.is_contiguous()
    assert torch.equal(ck.dequantize(weight, torch.float32), exact.float())


# Changes to a good ModelOpt layer of (24, 64). None removes a tensor.
NO_MODELOPT = dict.fromkeys(["weight", "weight_scale", "weight_scale_2"])
BAD_LAYERS = {
    "no data": ({"weight": None}, "weight or weight_packed"),
    "data twice": ({"weight_packed": zeros(24, 32)}, "weight or weight_packed"),
    "no scales": ({"weight_scale": None}, "no weight_scale"),
    "only data": ({"weight_scale": None, "weight_scale_2": None}, "no weight_scale"),
    "no global scale": ({"weight_scale_2": None}, "weight_scale_2 and weight_global_scale, got neither"),
    "two global scales": ({"weight_global_scale": torch.ones(1)}, "one of weight_scale_2"),
    "NaN global scale": ({"weight_scale_2": torch.tensor(torch.nan)}, "finite"),
    "negative global scale": ({"weight_scale_2": torch.tensor(-1.0)}, "positive"),
    "zero divisor": ({"weight_scale_2": None, "weight_global_scale": torch.zeros(1)}, "positive"),
    "global scale per shard": ({"weight_scale_2": torch.ones(2)}, r"got \(2,\)"),
    "global scale per block": ({"weight_scale_2": torch.ones(24, 4)}, r"got \(24, 4\)"),
    "integer global scale": ({"weight_scale_2": torch.tensor(1)}, "int64"),
    "block of 32": ({"weight_scale": zeros(24, 2, dtype=FP8)}, "block of 32"),
    "padded scales": ({"weight_scale": zeros(128, 4, dtype=FP8)}, "unswizzled"),
    "flat scales": ({"weight_scale": zeros(96)}, "unswizzled"),
    "not packed": ({"weight": torch.ones(24, 64)}, "torch.float32"),
    "FP8 with a global scale": ({"weight": zeros(24, 32, dtype=FP8)}, "float8_e4m3fn"),
    "ModelOpt AWQ": ({"pre_quant_scale": torch.ones(64)}, "AWQ.*pre_quant_scale"),
    "unexported AWQ": ({"input_quantizer._pre_quant_scale": torch.ones(64)}, "pre_quant_scale"),
    "SVDQuant": ({"svdquant_lora_a": torch.ones(2, 64)}, "svdquant_lora_a"),
    "rotation": ({"v_input.weight": torch.eye(64)}, "run-time transform"),
    "zero point": ({"weight_zero_point": zeros(24, 4, dtype=FP8)}, "weight_zero_point"),
    "column order": ({"weight_g_idx": torch.arange(64)}, "weight_g_idx"),
    "MXFP4": ({"weight_scale": zeros(24, 2), "weight_scale_2": None}, "MXFP4"),
    "gpt-oss MXFP4": (NO_MODELOPT | {"w_blocks": zeros(2, 24, 2, 16), "w_scales": zeros(2, 24, 2)}, "MXFP4"),
    "ModelOpt INT4": ({"weight": zeros(12, 64), "weight_scale": torch.ones(24, 1)}, "isn't NVFP4"),
    "packed integers": ({"weight": None, "weight_packed": zeros(24, 8, dtype=torch.int32)}, "integers"),
    "GPTQ": (NO_MODELOPT | {"qweight": zeros(8, 24, dtype=torch.int32)}, "AWQ or GPTQ"),
    "bitsandbytes": (
        NO_MODELOPT | {"weight": zeros(768, 1), "weight.absmax": torch.ones(24)},
        "bitsandbytes",
    ),
    "experts without scales": (NO_MODELOPT | {"down_proj": zeros(2, 32, 24)}, "no weight_scale"),
}


@pytest.mark.parametrize(("changes", "message"), BAD_LAYERS.values(), ids=BAD_LAYERS)
def test_bad_layer_is_named_with_its_file(file, changes, message):
    tensors = nvfp4_layer("good")[0] | nvfp4_layer("mlp.bad", shape=(24, 64))[0]
    tensors |= {f"mlp.bad.{part}": tensor for part, tensor in changes.items()}
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, file)
    with pytest.raises(ValueError, match=rf"^{re.escape(str(file))}: layer 'mlp\.bad.*{message}"):
        ck.load_nvfp4(file.parent)


def transform(location):
    return {
        "transform_config": {"config_groups": {"v": {"apply": [{"targets": ["a"], "location": location}]}}}
    }


def group(**weights):
    return {"config_groups": {"group_0": {"targets": ["a"], "weights": {"num_bits": 4, **weights}}}}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", {"quantization_config": transform("input")}, r"\['a'\] need a run-time transform"),
        ("config.json", {"text_config": {"quantization_config": transform("q_attn")}}, "run-time transform"),
        ("config.json", {"quantization_config": group(type="float", group_size=32)}, "block of 32"),
        ("config.json", {"quantization_config": group(type="int", group_size=16)}, "integers"),
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ("config.json", [], "JSON object"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 32}}, "block of 32"),
    ],
)
def test_settings_that_change_the_meaning_are_refused(file, name, content, message):
    save_file(nvfp4_layer("a", COMPRESSED)[0], file)
    write_json(file.with_name(name), content)
    for path in (file, file.parent):
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            ck.load_nvfp4(path)


def test_transform_fused_into_the_weights_is_accepted(file):
    save_file(nvfp4_layer("a", COMPRESSED)[0], file)
    write_json(file.with_name("config.json"), {"quantization_config": transform("weight_input")})
    assert list(ck.load_nvfp4(file.parent)) == ["a"]


def test_file_that_may_be_swizzled_is_refused(file):
    save_file(nvfp4_layer("a", shape=(128, 64))[0], file, {"quantization_config": "{}"})
    with pytest.raises(ValueError, match="swizzled"):
        ck.load_nvfp4(file)


@pytest.mark.parametrize("kept", [0, 4, 40, -1])
def test_truncated_shard(tmp_path, shards, kept):
    shards[1].write_bytes(shards[1].read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{shards[1].name} is truncated"):
        ck.load_nvfp4(tmp_path)


@pytest.mark.parametrize("indexed", [True, False])
def test_missing_shard(tmp_path, shards, indexed):
    shards[2].unlink()
    if not indexed:
        (tmp_path / INDEX).unlink()
    with pytest.raises(ValueError, match=f"{shards[2].name} is missing"):
        ck.load_nvfp4(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {"a.we', "JSON"),
        ("{}", "weight_map"),
        ('{"weight_map": ["a"]}', "weight_map"),
        ('{"weight_map": {"a.weight": 1}}', "a.weight"),
        ('{"weight_map": {"a.weight": "../model.safetensors"}}', "in its folder"),
        ('{"weight_map": {"c.weight": "model-00001-of-00003.safetensors"}}', "doesn't hold 'c.weight'"),
    ],
)
def test_bad_index(tmp_path, shards, text, message):
    (tmp_path / INDEX).write_text(text)
    with pytest.raises(ValueError, match=message) as error:
        ck.load_nvfp4(tmp_path)
    assert INDEX in str(error.value)


def test_index_saved_by_a_windows_editor(tmp_path, shards):
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text() + "\r\n", encoding="utf-8-sig")
    assert sorted(ck.load_nvfp4(tmp_path)) == ["a", "b"]


def test_two_files_with_the_same_layer(tmp_path):
    for name in ("old", "new"):
        save_file(nvfp4_layer("a")[0], tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match=r"old\.safetensors and .*new\.safetensors both hold 'a\."):
        ck.load_nvfp4(tmp_path)


def test_nothing_to_load(tmp_path, file):
    with pytest.raises(ValueError, match="doesn't exist"):
        ck.load_nvfp4(file)
    with pytest.raises(ValueError, match=r"no \.safetensors file"):
        ck.load_nvfp4(tmp_path)
    save_file({"a.weight": torch.ones(4, 16)}, file)
    with pytest.raises(ValueError, match="no NVFP4 layer"):
        ck.load_nvfp4(file)
