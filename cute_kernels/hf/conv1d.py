"""Makes transformers' models call our causal convolution."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import integrations
from transformers.activations import ACT2FN
from transformers.integrations import hub_kernels

from ..ops import conv1d, conv1d_states
from ..runtime.arguments import PTX_TYPES
from ..runtime.ops import wants_gradient

_Function = Callable[..., Tensor]
_BINDER = "use_kernel_func_from_hub_with_fallback"


def _takes(*tensors: Tensor | None) -> bool:
    if torch._C._are_functorch_transforms_active():
        return False  # torch.func can't differentiate a torch.library op.
    return all(t is None or (t.dtype in PTX_TYPES and t.device.type in ("cuda", "cpu")) for t in tensors)


def _fused(activation: str | None) -> str | None:
    return activation if activation in conv1d.ACTIVATIONS else None


def _finished(y: Tensor, activation: str | None) -> Tensor:
    return y if activation in conv1d.ACTIVATIONS else ACT2FN[activation](y)


def _prefill(
    theirs: _Function,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **keywords: Any,
) -> Tensor:
    """Models hand on every keyword that they were given."""
    seq_idx = keywords.get("seq_idx")
    packed_otherwise = seq_idx is None and keywords.get("cu_seqlens") is not None
    if keywords.get("dilation", 1) != 1 or packed_otherwise or not _takes(hidden_states, weight, bias):
        return theirs(hidden_states, weight, bias, activation=activation, **keywords)
    if seq_idx is not None and (earlier := hidden_states.shape[2] - seq_idx.shape[1]) > 0:
        # A cache has put its tokens, or zeros, before the first sequence.
        seq_idx = torch.cat([seq_idx[:, :1].expand(-1, earlier), seq_idx], 1)
    y = conv1d.causal_conv1d_fn(hidden_states, weight, bias, seq_idx, activation=_fused(activation))
    return _finished(y, activation)


def _decode(
    theirs: _Function,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    tensors = hidden_states, conv_state, weight, bias
    if wants_gradient(*tensors) or not _takes(*tensors):
        return theirs(*tensors, activation=activation)
    return _finished(conv1d_states.causal_conv1d_update(*tensors, _fused(activation)), activation)


_OURS: dict[str, _Function] = {"causal_conv1d_fn": _prefill, "causal_conv1d_update": _decode}


def _instead_of(name: str, theirs: _Function) -> _Function:
    ours = _OURS[name]

    def function(*args: Any, **kwargs: Any) -> Tensor:
        return ours(theirs, *args, **kwargs)

    function.__name__ = name
    return function


@functools.cache
def use_causal_conv1d() -> None:
    """From now on transformers' models use our kernels, whether they were imported before or not."""
    for module_name, module in list(sys.modules.items()):
        # Those that bind functions have the binder; asking a lazy module for it would import more.
        if module_name.startswith("transformers.models.") and _BINDER in getattr(module, "__dict__", ()):
            for name in _OURS.keys() & vars(module):
                setattr(module, name, _instead_of(name, getattr(module, name)))
    bind = getattr(hub_kernels, _BINDER)

    def bind_ours(func_name: str, *args: Any, **kwargs: Any) -> Any:
        theirs = bind(func_name, *args, **kwargs)
        if func_name not in _OURS:
            return theirs
        replaceable = hub_kernels.use_kernel_forward_from_hub(func_name)
        # The `kernels` package compares signatures before it replaces a function.
        return lambda plain: replaceable(functools.wraps(plain)(_instead_of(func_name, theirs(plain))))

    for module in (hub_kernels, integrations):
        setattr(module, _BINDER, bind_ours)
