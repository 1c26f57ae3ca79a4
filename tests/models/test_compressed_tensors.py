"""Checkpoints that the compressed-tensors package writes, against its own decompression."""

import pytest
import torch

import cute_kernels as ck

from .tiny import build, logits, nvfp4_weights, with_weights

compressors = pytest.importorskip("compressed_tensors.compressors")
quantization = pytest.importorskip("compressed_tensors.quantization")
helpers = pytest.importorskip("compressed_tensors.quantization.utils")
transform = pytest.importorskip("compressed_tensors.transform")


def calibrate(layer):
    """Sets the scales from each group's range, as llm-compressor's min-max observer does."""
    arguments, weight = layer.quantization_scheme.weights, layer.weight.data
    n, k = weight.shape
    blocks = {"tensor": (n, k), "channel": (1, k), "block": arguments.block_structure}
    rows, columns = blocks.get(arguments.strategy, (1, arguments.group_size))
    padded = torch.nn.functional.pad(weight, (0, -k % columns, 0, -n % rows))
    groups = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.data = helpers.generate_gparam(weight.min(), weight.max())
    scale, _ = helpers.calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), arguments, global_scale)
    layer.weight_scale.data.copy_(scale.reshape(layer.weight_scale.shape))


def write(folder, attention, mlp, rotation=None):
    """Saves a model with these schemes, and returns it as the package decompresses it."""
    model = build(hidden_size=128, intermediate_size=384 if mlp == "W4A16" else 192, num_hidden_layers=1)
    if rotation:
        applied = [transform.TransformArgs(targets=["re:.*q_proj"], location=rotation)]
        scheme = transform.TransformScheme(type="hadamard", apply=applied)
        transform.apply_transform_config(model, transform.TransformConfig(config_groups={"v": scheme}))
    groups = {
        "attention": quantization.preset_name_to_scheme(attention, [r"re:.*self_attn\.._proj$"]),
        "mlp": quantization.preset_name_to_scheme(mlp, [r"re:.*mlp\..*_proj$"]),
    }
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups=groups))
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            calibrate(layer)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="40KB")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


@pytest.mark.parametrize("scheme", ["NVFP4", "NVFP4A16"])
def test_agrees_with_its_dequantization(tmp_path, scheme):
    theirs = write(tmp_path, scheme, scheme)
    loaded = ck.load_nvfp4(tmp_path)
    assert len(loaded) == 7
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    for name, weight in loaded.items():
        assert torch.equal(ck.dequantize(weight), theirs.get_submodule(name).weight)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16"])
def test_mixed_with_fp8(tmp_path, scheme):
    theirs = write(tmp_path, "NVFP4", scheme)
    model = ck.hf.from_pretrained(tmp_path)
    exact = nvfp4_weights(model)
    assert exact.keys() == ck.load_nvfp4(tmp_path).keys()
    assert len(exact) == 4
    plain = build(hidden_size=128, intermediate_size=192, num_hidden_layers=1)
    plain.load_state_dict({key: theirs.state_dict()[key] for key in plain.state_dict()})
    for name, layer in model.model.layers[0].mlp.named_children():
        if name.endswith("_proj"):
            assert torch.equal(layer.weight, plain.model.layers[0].mlp.get_submodule(name).weight)
    torch.testing.assert_close(logits(model), logits(with_weights(plain, exact)))


@pytest.mark.parametrize(
    ("scheme", "message"), [("MXFP4A16", "MXFP4"), ("W4A16", "integers"), ("W8A8", "integers")]
)
def test_its_other_formats_are_refused(tmp_path, scheme, message):
    write(tmp_path, "NVFP4", scheme)
    with pytest.raises(ValueError, match=f"safetensors: layer 'model.layers.0.mlp.*{message}"):
        ck.load_nvfp4(tmp_path)


def test_only_run_time_rotations_are_refused(tmp_path):
    write(tmp_path / "fused", "NVFP4", "NVFP4", "weight_input")
    assert len(ck.load_nvfp4(tmp_path / "fused")) == 7
    write(tmp_path / "online", "NVFP4", "NVFP4", "input")
    with pytest.raises(ValueError, match=r"q_proj.*run-time transform"):
        ck.load_nvfp4(tmp_path / "online")
