"""`NVFP4Linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.gemv_nvfp4.operands import DATA_DTYPES, SCALE_DTYPES, check_k
from ..ops.convert import quantize
from ..ops.linear import linear
from ..runtime.arguments import PTX_TYPES, check_dtype, check_one_device, check_shape
from ..tensor import NVFP4Tensor, check_fields, check_global_scale, check_type
from .weight import LayerWeight

# The buffers, and so the state dict's keys: a stored format. Each name means what it does in published
# checkpoints. The data isn't `weight`, so that no loader takes it for a dense matrix, and the global scale
# isn't `weight_global_scale`, which divides.
DATA, SCALES, GLOBAL_SCALE = KEYS = "weight_packed", "weight_scale", "weight_scale_2"


class NVFP4Linear(nn.Module):
    """`nn.Linear` with a frozen NVFP4 weight of shape (N, K), whose memory it shares.

    The result has the input's dtype, or autocast's. An fp32 input is rounded to bf16 for the product.
    """

    bias: nn.Parameter | None
    _buffers: dict[str, Tensor]  # type: ignore[assignment]

    def __init__(self, weight: NVFP4Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        check_type("weight", weight)
        check_fields("weight", weight.data, weight.scales, weight.global_scale)
        if weight.data.dim() != 2:
            raise ValueError(f"weight must have shape (N, K), got {tuple(weight.shape)}")
        self.out_features, self.in_features = weight.shape
        if bias is not None:
            check_dtype("bias", bias, PTX_TYPES)
            check_shape("bias", bias, (self.out_features,))
            check_one_device(weight=weight.data, bias=bias)
            if not isinstance(bias, nn.Parameter):
                bias = nn.Parameter(bias.detach(), bias.requires_grad)
        self.register_buffer(DATA, weight.data.view(torch.uint8).contiguous())
        # As bytes, because pickle can't restore float8, and tools cast whatever is floating-point.
        self.register_buffer(SCALES, weight.scales.view(torch.uint8).contiguous())
        # A copy, since layers quantized with one global scale may later load different ones.
        global_scale = weight.global_scale.detach().clone()
        self.register_buffer(GLOBAL_SCALE, global_scale.reshape(() if global_scale.numel() == 1 else -1))
        self.register_parameter("bias", bias)
        # What `weight.dtype` reports. It follows casts of the module.
        self._dense_dtype = torch.bfloat16 if bias is None else bias.dtype

    @classmethod
    def from_linear(cls, linear: nn.Linear) -> "NVFP4Linear":
        """A quantized copy of `linear`, on its device."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
        check_dtype("linear.weight", linear.weight, PTX_TYPES)
        check_k(linear.weight.shape[-1], "linear.weight of shape", linear.weight.shape)
        bias = linear.bias
        copied = None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return cls.in_place_of(linear, quantize(linear.weight), copied)

    @classmethod
    def in_place_of(cls, linear: nn.Linear, weight: NVFP4Tensor, bias: Tensor | None) -> "NVFP4Linear":
        """A layer with the dtype and training mode of `linear`."""
        layer = cls(weight, bias).train(linear.training)
        layer._dense_dtype = linear.weight.dtype
        return layer

    @property
    def weight(self) -> LayerWeight:
        buffers = self._buffers
        scales = buffers[SCALES].view(torch.float8_e4m3fn)
        return LayerWeight(buffers[DATA], scales, buffers[GLOBAL_SCALE], self._dense_dtype)

    def forward(self, input: Tensor) -> Tensor:
        # Each buffer read as an attribute would go through Module.__getattr__.
        buffers, bias, dtype = self._buffers, self.bias, input.dtype
        weight = NVFP4Tensor(buffers[DATA], buffers[SCALES], buffers[GLOBAL_SCALE])
        if (
            dtype is torch.float32
            or (bias is not None and bias.dtype is not dtype)
            or torch._C._is_any_autocast_enabled()
        ):
            return _linear_with_casts(input, weight, bias)
        return linear(input, weight, bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "NVFP4Linear":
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
            check_global_scale(prefix + GLOBAL_SCALE, found[GLOBAL_SCALE], (self.out_features,))
            scale = found[GLOBAL_SCALE].reshape(() if found[GLOBAL_SCALE].numel() == 1 else -1)
            state_dict[prefix + GLOBAL_SCALE] = scale
            if scale.shape != self._buffers[GLOBAL_SCALE].shape:
                self._buffers[GLOBAL_SCALE] = self._buffers[GLOBAL_SCALE].new_empty(scale.shape)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _linear_with_casts(x: Tensor, weight: NVFP4Tensor, bias: Tensor | None) -> Tensor:
    check_dtype("input", x, PTX_TYPES)
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        x = x.to(torch.get_autocast_dtype(device))
    if x.dtype != torch.float32:
        return linear(x, weight, None if bias is None else bias.to(x.dtype))
    # bf16 has fp32's range, and rounds far less than 4-bit weights do.
    result = linear(x.bfloat16(), weight).float()
    return result if bias is None else result + bias
