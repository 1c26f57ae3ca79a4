"""The convolution in plain torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
}
# From the result's gradient and the activation's input.
ACTIVATION_GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda gradient, x: torch.ops.aten.threshold_backward(gradient, x, 0),
    # torch's own can't be differentiated again.
    "silu": lambda gradient, x: (gradient * (s := x.float().sigmoid()) * (1 + x * (1 - s))).to(x.dtype),
    "gelu": torch.ops.aten.gelu_backward,
}


class Settings(NamedTuple):
    """Pairs are for the height and the width."""

    stride: tuple[int, int]
    # Of both sides together.
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int
    activation: str

    @property
    def side_padding(self) -> list[int]:
        """What torch's convolutions take, after `pad_unevenly`."""
        return [total // 2 for total in self.padding]

    def pad_unevenly(self, x: Tensor, sign: int = 1) -> Tensor:
        """Adds the last row or column of an odd padding. A `sign` of -1 takes it off."""
        rows, columns = (sign * (total % 2) for total in self.padding)
        return F.pad(x, (0, columns, 0, rows)) if rows or columns else x


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings, dtype: torch.dtype) -> Tensor:
    """Worked out and returned in `dtype`."""
    # Padded here, since oneDNN can crash on a channels-last row whose taps all lie in the padding.
    sides = [side for total in settings.padding[::-1] for side in (total // 2, total - total // 2)]
    with torch.autocast(x.device.type, enabled=False):
        sums = F.conv2d(
            F.pad(x.to(dtype), sides),
            weight.to(dtype),
            None if bias is None else bias.to(dtype),
            settings.stride,
            0,
            settings.dilation,
            settings.groups,
        )
    return ACTIVATIONS[settings.activation](sums)
