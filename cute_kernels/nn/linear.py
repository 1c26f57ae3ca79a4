"""`NVFP4Linear`."""

import torch
from torch import Tensor, nn

from ..kernels.gemv_nvfp4.operands import check_k
from ..ops.convert import quantize
from ..ops.linear import linear
from ..runtime.arguments import PTX_TYPES, check_dtype
from ..tensor import NVFP4Tensor
from .packed import DATA, GLOBAL_SCALE, SCALES, PackedLayer, autocast
from .weight import LayerWeight


class NVFP4Linear(PackedLayer):
    """`nn.Linear` with a frozen NVFP4 weight of shape (N, K), whose memory it shares.

    The result has the input's dtype, or autocast's. An fp32 input is rounded to bf16 for the product.
    """

    def __init__(self, weight: NVFP4Tensor, bias: Tensor | None = None) -> None:
        super().__init__(weight, bias, ("N", "K"))
        self.out_features, self.in_features = weight.shape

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


def _linear_with_casts(x: Tensor, weight: NVFP4Tensor, bias: Tensor | None) -> Tensor:
    check_dtype("input", x, PTX_TYPES)
    x = autocast(x)
    if x.dtype != torch.float32:
        return linear(x, weight, None if bias is None else bias.to(x.dtype))
    # bf16 has fp32's range, and rounds far less than 4-bit weights do.
    result = linear(x.bfloat16(), weight).float()
    return result if bias is None else result + bias
