"""What the layers with an NVFP4 weight share: how it is stored, moved and loaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.gemv_nvfp4.operands import DATA_DTYPES, SCALE_DTYPES
from ..runtime.arguments import PTX_TYPES, check_dtype, check_one_device, check_shape
from ..tensor import NVFP4Tensor, check_fields, check_global_scale, check_type

# The buffers, and so the state dict's keys: a stored format. Each name means what it does in published
# checkpoints. The data isn't `weight`, so that no loader takes it for a dense matrix, and the global scale
# isn't `weight_global_scale`, which divides.
DATA, SCALES, GLOBAL_SCALE = KEYS = "weight_packed", "weight_scale", "weight_scale_2"


class PackedLayer(nn.Module):
    bias: nn.Parameter | None
    _buffers: dict[str, Tensor]  # type: ignore[assignment]

    def __init__(self, weight: NVFP4Tensor, bias: Tensor | None, dims: tuple[str, ...]) -> None:
        super().__init__()
        check_type("weight", weight)
        check_fields("weight", weight.data, weight.scales, weight.global_scale)
        if weight.data.dim() != len(dims):
            raise ValueError(f"weight must have shape ({', '.join(dims)}), got {tuple(weight.shape)}")
        if bias is not None:
            check_dtype("bias", bias, PTX_TYPES)
            check_shape("bias", bias, weight.shape[:-1])
            check_one_device(weight=weight.data, bias=bias)
            if not isinstance(bias, nn.Parameter):
                bias = nn.Parameter(bias.detach(), bias.requires_grad)
        self.register_buffer(DATA, weight.data.view(torch.uint8).contiguous())
        # As bytes, because pickle can't restore float8, and tools cast whatever is floating-point.
        self.register_buffer(SCALES, weight.scales.view(torch.uint8).contiguous())
        # A copy, since layers quantized with one global scale may later load different ones.
        self.register_buffer(GLOBAL_SCALE, _stored(weight.global_scale.detach().clone()))
        self.register_parameter("bias", bias)
        # What `weight.dtype` reports. It follows casts of the module.
        self._dense_dtype = torch.bfloat16 if bias is None else bias.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedLayer":
        """Behind `to`, `half`, `to_empty` and the like. The weight moves, but is never converted."""
        packed = [self._buffers[key] for key in KEYS]
        self._dense_dtype = fn(packed[0].new_empty(0, dtype=self._dense_dtype)).dtype

        def spare_weight(tensor: Tensor) -> Tensor:
            if not any(tensor is field for field in packed):
                return fn(tensor)
            # Casts leave integers alone, except for Module.type.
            bits = tensor.view(torch.int32 if tensor.itemsize == 4 else torch.uint8)
            moved = fn(bits)
            if moved is bits or moved.dtype != bits.dtype:
                return tensor.to(moved.device)
            return moved.view(tensor.dtype)

        super()._apply(spare_weight, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Torch would convert other dtypes by value, which for packed bits is never right. It passes a copy of
        # the dict, so entries can be replaced.
        found = {key: state_dict[prefix + key] for key in KEYS if prefix + key in state_dict}
        if found and len(found) < len(KEYS):
            missing = [prefix + key for key in KEYS if key not in found]
            raise ValueError(f"state_dict must have all of a weight's tensors or none, but lacks {missing}")
        if found:
            for key, dtypes in ((DATA, DATA_DTYPES), (SCALES, SCALE_DTYPES)):
                check_dtype(prefix + key, found[key], dtypes)
                check_shape(prefix + key, found[key], self._buffers[key].shape)
                state_dict[prefix + key] = found[key].view(torch.uint8)
            check_global_scale(prefix + GLOBAL_SCALE, found[GLOBAL_SCALE], self._buffers[DATA].shape[:-1])
            scale = _stored(found[GLOBAL_SCALE])
            state_dict[prefix + GLOBAL_SCALE] = scale
            if scale.shape != self._buffers[GLOBAL_SCALE].shape:
                self._buffers[GLOBAL_SCALE] = self._buffers[GLOBAL_SCALE].new_empty(scale.shape)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _stored(global_scale: Tensor) -> Tensor:
    return global_scale.reshape(()) if global_scale.numel() == 1 else global_scale


def autocast(x: Tensor) -> Tensor:
    if not torch._C._is_any_autocast_enabled():
        return x
    device = x.device.type
    return (
        x.to(torch.get_autocast_dtype(device))
        if device != "meta" and torch.is_autocast_enabled(device)
        else x
    )
