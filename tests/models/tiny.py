"""Tiny random transformers models, and NVFP4 folders made from them."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import cute_kernels as ck

from .checkpoints import MODELOPT, nvfp4_layer, values_of, write_json, write_shards

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TOKENS = torch.tensor([[5, 9, 40, 3, 77, 21]])


def build(kind="Llama", dtype=torch.bfloat16, **options):
    config = getattr(transformers, f"{kind}Config")(**SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def write_folder(folder, model, dialect=MODELOPT, chosen=lambda name: name.endswith("_proj"), changes=None):
    """Saves `model` with random NVFP4 weights in the `chosen` layers. Returns their values by stored name."""
    model.save_pretrained(folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    exact = {}
    for key in list(tensors):
        if key.endswith(".weight") and chosen(name := key.removesuffix(".weight")):
            parts, exact[name] = nvfp4_layer(name, dialect, tensors.pop(key).shape)
            tensors |= parts
    tensors |= changes or {}
    write_shards(folder, {key: tensor for key, tensor in tensors.items() if tensor is not None}, 2)
    edit_config(folder, quantization_config={"quant_method": dialect})
    return exact


def edit_config(folder, **changes):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | changes)


def with_weights(model, exact):
    """`model`, with layers that compute in float64 from the `exact` weights and round once."""
    model = copy.deepcopy(model)
    for name, weight in exact.items():
        layer = model.get_submodule(name)
        layer.weight = nn.Parameter(weight.to(layer.weight.dtype))

        def forward(x, weight=weight, bias=layer.bias):
            return nn.functional.linear(x.double(), weight, None if bias is None else bias.double()).to(
                x.dtype
            )

        layer.forward = forward
    return model


def nvfp4_weights(model):
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, ck.nn.NVFP4Linear)}
    return {name: values_of(layer.weight).cpu() for name, layer in layers.items()}


@torch.no_grad()
def logits(model, **inputs):
    return model(TOKENS.to(model.get_input_embeddings().weight.device), **inputs).logits.cpu()
