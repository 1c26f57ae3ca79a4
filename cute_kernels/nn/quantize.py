"""`quantize_model`."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import nn

from ..kernels.gemv_nvfp4.config import BLOCK
from ..ops.convert import quantize
from ..runtime.arguments import PTX_TYPES, check_dtype, check_one_device
from . import experts
from .linear import NVFP4Linear
from .packed import PackedLayer

_DEFAULT_SKIP = ("lm_head",)
_CALL_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)


def quantize_model[ModelT: nn.Module](model: ModelT, *, skip: str | Iterable[str] = _DEFAULT_SKIP) -> ModelT:
    """Replaces `nn.Linear` layers with `NVFP4Linear`, and transformers' experts with `NVFP4Experts`.

    It works in place. An entry of `skip` matches whole parts of a dotted name, may hold wildcards, and covers
    everything below it. Layers that can't be replaced stay dense, with a warning. Errors come before any
    change.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if experts.is_experts(model):
        raise ValueError("model is itself a layer of experts; use NVFP4Experts.from_experts")
    if isinstance(model, nn.Linear):
        raise ValueError(
            "model is itself a Linear, which can't be replaced in place; use NVFP4Linear.from_linear"
        )
    # One weight at a time, so that each dense one is freed before the next is quantized.
    for layers in _plan(model, [skip] if isinstance(skip, str) else list(skip)):
        _replace(model, layers)
    return model


def _plan(model: nn.Module, skip: list[str]) -> list[list[list[str]]]:
    """For each weight, for each layer that uses it, the layer's names."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold names of modules, got {type(pattern).__name__}")
        if pattern not in _DEFAULT_SKIP and not any(_matches(name, pattern) for name in modules):
            warnings.warn(f"skip has {pattern!r}, which matches no module", stacklevel=3)

    names_of: dict[nn.Module, list[str]] = {}
    for name, module in modules.items():
        if isinstance(module, nn.Linear) or experts.is_experts(module):
            names_of.setdefault(module, []).append(name)
    by_weight: dict[int, list[list[str]]] = {}
    left: dict[str, list[str]] = {}
    for layer, names in names_of.items():
        if any(_matches(name, pattern) for name in names for pattern in skip):
            continue
        if reason := _reason_to_leave(layer):
            left.setdefault(reason, []).append(names[0])
        else:
            _check_layer(names[0], layer)
            by_weight.setdefault(id(getattr(layer, "weight", layer)), []).append(names)

    for reason, names in left.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        warnings.warn(f"left {', '.join(names[:3])}{more} unquantized: {reason}", stacklevel=3)
    if not names_of and not any(isinstance(module, PackedLayer) for module in modules.values()):
        warnings.warn(f"{type(model).__name__} has no nn.Linear layer to quantize", stacklevel=3)
    return list(by_weight.values())


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _reason_to_leave(linear: nn.Module) -> str | None:
    if not isinstance(linear, nn.Linear):
        return experts.reason_to_leave(linear)
    if type(linear) is not nn.Linear:
        return f"{type(linear).__name__} is a subclass of nn.Linear, and may compute something else"
    if not isinstance(linear.weight, nn.Parameter):
        return "the weight is computed by a hook, as in pruning"
    if linear.in_features % BLOCK:
        return f"in_features isn't a multiple of {BLOCK}"
    return None


def _check_layer(name: str, linear: nn.Module) -> None:
    if "forward" in vars(linear):
        raise ValueError(
            f"{name} has a patched forward, as after loading onto several devices, which a new layer would "
            "lose; quantize the model before dispatching it, or add the layer to skip"
        )
    tensors = {f"{name}.{key}": tensor for key, tensor in linear.named_parameters(recurse=False)}
    for key, tensor in tensors.items():
        check_dtype(key, tensor, PTX_TYPES)
    check_one_device(**tensors)


# Buffers made in inference mode could never be reloaded, or used while a gradient is tracked.
@torch.inference_mode(False)
def _replace(model: nn.Module, layers: list[list[str]]) -> None:
    weight = None
    for names in layers:
        old = model.get_submodule(names[0])
        if isinstance(old, nn.Linear):
            weight = weight or quantize(old.weight)
            layer: nn.Module = NVFP4Linear.in_place_of(old, weight, old.bias)
        else:
            layer = experts.NVFP4Experts.from_experts(old)
        # The same dicts, so that the hooks' handles still remove them.
        vars(layer).update({hooks: vars(old)[hooks] for hooks in _CALL_HOOKS})
        for name in names:
            model.set_submodule(name, layer)
