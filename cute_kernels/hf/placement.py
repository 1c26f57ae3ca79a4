"""Matching a checkpoint's layers to the modules of a model that has no weights yet."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    build_glob_alternation,
)

from ..checkpoint.fp8 import read_fp8
from ..checkpoint.layers import ACTIVATION_PART, Layer
from ..checkpoint.reader import Checkpoint
from ..checkpoint.settings import declared_blocks
from ..nn.linear import NVFP4Linear
from ..nn.packed import KEYS
from ..ops.convert import dequantize
from .experts import place_experts
from .names import Deferred, Names, nearest_module


def place_layers(
    model: PreTrainedModel, checkpoint: Checkpoint, dtype: torch.dtype, key_mapping: dict[str, str] | None
) -> dict[str, Any]:
    """Gives `model` empty NVFP4 layers, and returns the state dict that fills it."""
    stored, names = checkpoint.stored, Names(model, key_mapping)
    claimed = {
        key for layer in checkpoint.nvfp4_layers + checkpoint.fp8_layers for key in layer.keys.values()
    }
    state: dict[str, Any] = {
        key: tensor
        for key, tensor in stored.tensors.items()
        if key not in claimed and (not ACTIVATION_PART.search(key) or names.target(key)[0] in names.expected)
    }
    for key, tensor in state.items():
        if tensor.is_floating_point() and tensor.itemsize == 1 and names.target(key)[0] in names.expected:
            raise stored.error(key, key, "is FP8, but has no weight_scale")
    blocks = declared_blocks(checkpoint.settings)
    for layer in checkpoint.fp8_layers:
        state[layer.dense_key] = Deferred(read_fp8(stored, layer, blocks).dequantize)

    fp32_patterns = list(model._get_dtype_plan(dtype))
    kept_in_fp32 = build_glob_alternation(fp32_patterns)[0] if fp32_patterns else None
    replaced = set()
    for layer in place_experts(model, names, checkpoint, state):
        weight = checkpoint.weights[layer.name]
        if (found := _find_linear(model, names, checkpoint, layer)) is None:
            # Transformers reports it as unexpected, or knows to ignore it.
            state[layer.dense_key] = weight.data
            continue
        path, linear = found
        if kept_in_fp32 and any(kept_in_fp32.search(f"{path}.{key}") for key in KEYS):
            # The model says that this layer overflows in 16 bits.
            state[layer.dense_key] = dequantize(weight, torch.float32)
            continue
        model.set_submodule(path, NVFP4Linear.in_place_of(linear, weight.to("meta"), linear.bias))
        replaced.add(f"{path}.weight")
        # Transformers converts each tensor to its buffer's dtype by value.
        fields = weight.data, weight.scales.view(torch.uint8), weight.global_scale
        state |= {f"{layer.name}.{key}": field for key, field in zip(KEYS, fields, strict=True)}
    _untie(model, replaced)
    return state


def _find_linear(
    model: PreTrainedModel, names: Names, checkpoint: Checkpoint, layer: Layer
) -> tuple[str, nn.Linear] | None:
    """None for a layer that the model doesn't use, such as a draft head."""
    target, is_reshaped = names.target(layer.dense_key)
    path, owner = nearest_module(model, target)
    is_fused = any(parameter.dim() > 2 for parameter in owner.parameters(recurse=False))
    if target not in names.expected and not (is_fused and "experts" in path):
        return None
    is_plain = type(owner).forward is nn.Linear.forward and target == f"{path}.weight"
    if not isinstance(owner, nn.Linear) or not is_plain or is_reshaped:
        problem = (
            f"is NVFP4, but {type(model).__name__} {'reshapes it into' if is_reshaped else 'keeps it in'} "
            f"{path} ({type(owner).__name__}). Only a plain nn.Linear and the usual layers of experts are "
            "supported, not embeddings or other fused experts; load_nvfp4 can still read the weights"
        )
        raise checkpoint.stored.error(layer.data_key, layer.name, problem)
    if (shape := checkpoint.weights[layer.name].shape) != owner.weight.shape:
        problem = f"has shape {tuple(shape)}, but the model's config gives it {tuple(owner.weight.shape)}"
        raise checkpoint.stored.error(layer.data_key, layer.name, problem)
    return path, owner


def _untie(model: PreTrainedModel, replaced: set[str]) -> None:
    """A head that was quantized has its own weight, whatever the config says of tying."""
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            prefix = f"{path}." if path else ""
            ties = module.all_tied_weights_keys
            cut = {target for target, source in ties.items() if {prefix + target, prefix + source} & replaced}
            if cut:
                module.all_tied_weights_keys = {key: ties[key] for key in ties if key not in cut}
                module._tied_weights_keys = dict(module.all_tied_weights_keys)
