"""`Conv2d`, and swapping it into a model."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.conv2d import conv2d


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d` on `conv2d`, with the same arguments and state dict, and an optional `activation`."""

    activation: str | None = None

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), "valid"
        return conv2d(
            input, weight, bias, self.stride, padding, self.dilation, self.groups, activation=self.activation
        )

    def extra_repr(self) -> str:
        shown: str = super().extra_repr()  # type: ignore[no-untyped-call]
        return shown + f", activation={self.activation!r}" * (self.activation is not None)


def replace_conv2d[ModelT: nn.Module](model: ModelT) -> ModelT:
    """Makes each `torch.nn.Conv2d` in `model` a `Conv2d`, in place, with its parameters and hooks.

    Subclasses are left alone, since they may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        if type(module) is nn.Conv2d:
            module.__class__ = Conv2d
    return model
