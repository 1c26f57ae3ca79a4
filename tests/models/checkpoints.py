"""Small checkpoints in each dialect, with the float64 values that they stand for."""

import json

import torch
from safetensors.torch import save_file

from .. import oracle

MODELOPT, COMPRESSED = DIALECTS = "modelopt", "compressed-tensors"
FP8 = torch.float8_e4m3fn


def nvfp4_layer(name, dialect=MODELOPT, shape=(24, 48)):
    """Weights of about the size that a model starts with."""
    data, _ = oracle.random_nvfp4(*shape, device="cpu")
    scales = (64 + 384 * torch.rand(*shape[:-1], shape[-1] // 16)).to(FP8)
    # A power of two, so that dividing and multiplying agree exactly.
    factor = 2.0 ** -torch.randint(13, 16, ())
    if dialect == MODELOPT:
        parts = {"weight": data, "weight_scale_2": factor, "input_scale": torch.tensor(3.0)}
    else:
        parts = {
            "weight_packed": data,
            "weight_global_scale": 1 / factor[None],
            "input_global_scale": torch.ones(1),
        }
    parts["weight_scale"] = scales
    return {f"{name}.{part}": tensor for part, tensor in parts.items()}, oracle.values(data, scales) * factor


def values_of(weight):
    factor = weight.global_scale.double()
    return oracle.values(weight.data, weight.scales) * (factor[..., None] if factor.dim() else factor)


def write_json(file, content):
    file.write_text(json.dumps(content))


def write_shards(folder, tensors, count):
    """Deals the tensors out in turn, so that each layer is spread over the files."""
    names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    weight_map = {key: names[i % count] for i, key in enumerate(tensors)}
    for name in names:
        save_file({key: tensors[key] for key in tensors if weight_map[key] == name}, folder / name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    return [folder / name for name in names]
