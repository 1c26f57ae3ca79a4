"""Matching a checkpoint's NVFP4 experts, stored one by one or fused, to a model's layers of experts."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..checkpoint.layers import Layer
from ..checkpoint.reader import Checkpoint
from ..kernels.gemv_nvfp4.config import BLOCK
from ..nn.experts import PRODUCTS, NVFP4Experts, dense_names, dense_shapes, is_experts, reason_to_leave
from ..nn.packed import KEYS
from ..tensor import NVFP4Tensor
from .names import Deferred, Names, nearest_module

# What a converter may do to the experts' matrices, which `_joined` does to the packed ones.
_JOINS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
# By (expert, part along N). A fused weight has the one key (-1, 0).
_Pieces = dict[tuple[int, int], Layer]


def place_experts(
    model: PreTrainedModel, names: Names, checkpoint: Checkpoint, state: dict[str, Any]
) -> list[Layer]:
    """Gives `model` empty `NVFP4Experts` and adds their tensors to `state`. Returns the other layers."""
    found: dict[str, list[_Pieces]] = defaultdict(lambda: [{}, {}])
    others = []
    for layer in checkpoint.nvfp4_layers:
        if (place := _place(model, names, checkpoint, layer)) is None:
            others.append(layer)
        else:
            found[place[0]][place[1]][place[2]] = layer
    for path, products in found.items():
        experts, weights = model.get_submodule(path), []
        for product, pieces, shape in zip(PRODUCTS, products, dense_shapes(experts), strict=True):
            some = next(iter((pieces or products[0] or products[1]).values()))
            parts = _checked(checkpoint, pieces, shape, f"{path}'s {product}", some)
            factor = _joined([[_empty(part) for part in own] for own in parts]).global_scale
            factor = factor.reshape(()) if factor.numel() == 1 else factor
            packed = [
                torch.empty(*shape[:2], shape[2] // n, dtype=torch.uint8, device="meta") for n in (2, BLOCK)
            ]
            weights.append(NVFP4Tensor(packed[0], packed[1], factor.to("meta")))
            fields = [Deferred(functools.partial(_packed, parts, name, shape)) for name in ("data", "scales")]
            state.update(zip((f"{path}.{product}.{key}" for key in KEYS), (*fields, factor), strict=True))
        model.set_submodule(path, NVFP4Experts.in_place_of(experts, *weights))
        biases = {
            f"{path}.{old}_bias": f"{path}.{new}.bias"
            for old, new in zip(dense_names(experts), PRODUCTS, strict=True)
        }
        for key in [key for key in state if key.endswith("_bias") and names.target(key)[0] in biases]:
            state[biases[names.target(key)[0]]] = state.pop(key)
    return others


def _place(
    model: PreTrainedModel, names: Names, checkpoint: Checkpoint, layer: Layer
) -> tuple[str, int, tuple[int, int]] | None:
    """The module's path, which product, and which piece of it."""
    target, pattern = names.target(layer.dense_key)
    path, owner = nearest_module(model, target)
    if not is_experts(owner) or reason_to_leave(owner):
        return None
    name = target.removeprefix(f"{path}.").removesuffix(".weight")
    product = next((known.index(name) for known in (dense_names(owner), PRODUCTS) if name in known), None)
    if product is None:
        return None
    if checkpoint.weights[layer.name].data.dim() == 3:
        steps = (
            [] if pattern is None else [type(step).__name__ for step in names.converter(pattern).operations]
        )
        return (path, product, (-1, 0)) if set(steps) <= {"Transpose"} else None
    numbers = re.findall(r"\.(\d+)\.", layer.dense_key)
    if pattern is None or not numbers or owner.is_transposed:
        return None
    converter = names.converter(pattern)
    if [type(step).__name__ for step in converter.operations] not in _JOINS:
        return None
    return path, product, (int(numbers[-1]), converter.source_patterns.index(pattern))


def _checked(
    checkpoint: Checkpoint, pieces: _Pieces, shape: torch.Size, what: str, some: Layer
) -> list[list[NVFP4Tensor]]:
    """Each expert's parts, or else the one fused weight."""
    count = 1 + max((part for _, part in pieces), default=0)
    experts, wanted = ([-1], shape) if (-1, 0) in pieces else (range(shape[0]), (shape[1] // count, shape[2]))
    if pieces.keys() != {(expert, part) for expert in experts for part in range(count)}:
        problem = (
            f"is NVFP4, so all of that layer's experts must be, but {what} has {len(pieces)} "
            f"such matrices for {shape[0]} experts"
        )
        raise checkpoint.stored.error(some.data_key, some.name, problem)
    for layer in pieces.values():
        if (stored := checkpoint.weights[layer.name].shape) != tuple(wanted):
            problem = f"has shape {tuple(stored)}, but the model's config gives it {tuple(wanted)}"
            raise checkpoint.stored.error(layer.data_key, layer.name, problem)
    return [[checkpoint.weights[pieces[expert, part].name] for part in range(count)] for expert in experts]


def _joined(parts: Sequence[Sequence[NVFP4Tensor]]) -> NVFP4Tensor:
    if parts[0][0].data.dim() == 3:
        return parts[0][0]
    return NVFP4Tensor.stack([NVFP4Tensor.cat(own) if len(own) > 1 else own[0] for own in parts])


def _packed(parts: Sequence[Sequence[NVFP4Tensor]], name: str, shape: torch.Size) -> Tensor:
    """As `_joined` would give the data or the scales, with one copy of that field alone."""
    fields = [getattr(part, name).view(torch.uint8) for own in parts for part in own]
    return (torch.cat(fields) if len(fields) > 1 else fields[0].contiguous()).view(*shape[:2], -1)


def _empty(part: NVFP4Tensor) -> NVFP4Tensor:
    """With its global scale, but no columns."""
    return NVFP4Tensor(part.data[..., :0], part.scales[..., :0], part.global_scale)
