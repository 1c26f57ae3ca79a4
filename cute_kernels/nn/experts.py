"""`NVFP4Experts`, and what it reads of transformers' layers of experts."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.gemv_nvfp4.config import BLOCK
from ..kernels.gemv_nvfp4.experts.reference import ACTIVATIONS
from ..ops.convert import quantize
from ..ops.grouped_linear import grouped_linear
from ..ops.moe_combine import moe_combine
from ..ops.moe_dispatch import moe_dispatch
from ..ops.moe_mlp import check_activation, moe_mlp
from ..runtime.ops import wants_gradient
from ..tensor import NVFP4Tensor
from .packed import DATA, GLOBAL_SCALE, KEYS, SCALES, PackedLayer, autocast

# The two products, as the state dict names them. Transformers would reshape keys that had its own names.
PRODUCTS = "gate_up", "down"
# Transformers' activations that the fused kernel has, by class.
_FUSED = {"SiLUActivation": "silu", "SiLU": "silu", "GELUActivation": "gelu"}
_FUSED |= {"GELUTanh": "gelu_tanh", "NewGELUActivation": "gelu_tanh"}


class _Product(PackedLayer):
    def __init__(self, weight: NVFP4Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias, ("E", "N", "K"))

    @property
    def weight(self) -> NVFP4Tensor:
        buffers = self._buffers
        return NVFP4Tensor(buffers[DATA], buffers[SCALES], buffers[GLOBAL_SCALE])

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        return grouped_linear(
            rows, self.weight, offsets, None if self.bias is None else self.bias.to(rows.dtype)
        )

    def extra_repr(self) -> str:
        return f"shape={tuple(self.weight.shape)}, bias={self.bias is not None}"


class NVFP4Experts(nn.Module):
    """A layer of experts with frozen NVFP4 weights, called with the tokens, their ids and their weights.

    `activation` is one of `moe_mlp`'s, or a function from the first product's rows to the second's.
    """

    def __init__(
        self,
        gate_up: NVFP4Tensor,
        down: NVFP4Tensor,
        activation: str | Callable[[Tensor], Tensor] = "silu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.gate_up, self.down = _Product(gate_up, gate_up_bias), _Product(down, down_bias)
        if not callable(activation):
            check_activation(activation)
        self.activation, self.num_experts = activation, down.shape[0]
        # In place of transformers' layer: how that one holds its dense weights.
        self._dense: _DenseLayout | None = None

    @classmethod
    def from_experts(cls, experts: nn.Module) -> "NVFP4Experts":
        """A quantized copy of one of transformers' layers, which shares its biases."""
        if not is_experts(experts):
            raise TypeError(f"experts must be a transformers layer of experts, got {type(experts).__name__}")
        if reason := reason_to_leave(experts):
            raise ValueError(f"{type(experts).__name__} can't be quantized: {reason}")
        layout = _DenseLayout(experts)
        return cls.in_place_of(
            experts, *(layout.quantized(name, getattr(experts, name)) for name in layout.names)
        )

    @classmethod
    def in_place_of(cls, experts: Any, *weights: NVFP4Tensor) -> "NVFP4Experts":
        layout, (gate_up, down) = _DenseLayout(experts), weights
        biases = [getattr(experts, f"{name}_bias") if experts.has_bias else None for name in layout.names]
        layer = cls(gate_up, down, "silu", *biases).train(experts.training)
        # The model's own functions run on its own class, but with this layer's parameters and submodules.
        shell, taken = copy.copy(experts), {*layout.names, *(f"{name}_bias" for name in layout.names)}
        for kind in ("_parameters", "_buffers", "_modules"):
            vars(layer)[kind].update(
                {name: each for name, each in vars(experts)[kind].items() if name not in taken}
            )
            vars(shell)[kind] = vars(layer)[kind]
        activation = shell._apply_gate if experts.has_gate else shell.act_fn
        if getattr(activation, "__name__", "") == "_default_apply_gate":
            activation = _FUSED.get(type(experts.act_fn).__name__, activation)
        vars(layer).update(activation=activation, _dense=layout)
        return layer

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # Read as attributes, these would go through Module.__getattr__.
        modules: dict[str, Any] = self._modules
        x, first, second = autocast(hidden_states), modules["gate_up"], modules["down"]
        dtype, x = x.dtype, x.bfloat16() if x.dtype == torch.float32 else x
        plain = first.bias is None and second.bias is None and not wants_gradient(x, top_k_weights)
        if plain and isinstance(self.activation, str):
            result = moe_mlp(
                x, first.weight, second.weight, top_k_index, top_k_weights, activation=self.activation
            )
            return result if dtype is x.dtype else result.to(dtype)
        d = moe_dispatch(x, top_k_index, self.num_experts)
        rows = second(self._activated(first(d.rows, d.expert_offsets)).to(x.dtype), d.expert_offsets)
        return moe_combine(rows, d.slots, top_k_weights, out_dtype=dtype)

    def _activated(self, rows: Tensor) -> Tensor:
        if not isinstance(self.activation, str):
            return self.activation(rows)
        gate, up = rows.chunk(2, -1)
        return ACTIVATIONS[self.activation](gate) * up

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # A state dict with dense experts is quantized as it loads.
        for product, name in zip(PRODUCTS, self._dense.names if self._dense else (), strict=False):
            if self._dense and prefix + name in state_dict:
                weight = self._dense.quantized(name, state_dict.pop(prefix + name))
                state_dict.update(
                    zip((f"{prefix}{product}.{key}" for key in KEYS), weight.fields, strict=True)
                )
            if f"{prefix}{name}_bias" in state_dict:
                state_dict[f"{prefix}{product}.bias"] = state_dict.pop(f"{prefix}{name}_bias")
        super()._load_from_state_dict(state_dict, prefix, *args)


class _DenseLayout:
    def __init__(self, experts: Any) -> None:
        self.names, self.transposed = dense_names(experts), experts.is_transposed
        self.halves = experts.has_gate and getattr(experts, "is_concatenated", True)

    def quantized(self, name: str, dense: Tensor) -> NVFP4Tensor:
        """Each expert has its own global scale, and so have its gate and its up half."""
        dense = dense.detach().mT if self.transposed else dense.detach()
        if self.halves and name == self.names[0]:
            return NVFP4Tensor.cat([quantize(half) for half in dense.chunk(2, 1)])
        return quantize(dense)


def dense_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def dense_shapes(experts: Any) -> list[torch.Size]:
    """As (E, N, K)."""
    weights = [getattr(experts, name) for name in dense_names(experts)]
    return [(weight.mT if experts.is_transposed else weight).shape for weight in weights]


def is_experts(module: nn.Module) -> bool:
    """Transformers' `use_experts_implementation` marks them so."""
    marked = {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()
    return marked and all(name in module._parameters for name in dense_names(module))


def reason_to_leave(experts: nn.Module) -> str | None:
    if getattr(experts, "has_post_expert_norm", False):
        return "each expert's result is normalised"
    if any(shape[2] % BLOCK for shape in dense_shapes(experts)):
        return f"the hidden or intermediate size isn't a multiple of {BLOCK}"
    return None
