"""The cases of the causal convolution: whole rows, their gradients, packed sequences and decoding steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels.causal_conv1d import reference
from ..ops.conv1d import causal_conv1d_fn
from ..ops.conv1d_gradients import causal_conv1d_backward
from ..ops.conv1d_states import causal_conv1d_update, causal_conv1d_varlen
from .base import DTYPES, Case, rounding_tolerance

_CHOICES = {"dtype": tuple(DTYPES), "layout": ("last", "first"), "activation": ("silu", "none")}


@dataclass(frozen=True)
class Conv1dCase(Case):
    """`layout` says whether the channels come last in memory."""

    batch: int
    channels: int
    length: int
    width: int = 4
    dtype: str = "bf16"
    layout: str = "last"
    activation: str = "silu"

    op: ClassVar[Callable[..., Any]] = causal_conv1d_fn
    choices: ClassVar[Mapping[str, Sequence[str]]] = _CHOICES

    @classmethod
    def demo(cls) -> "Conv1dCase":
        return cls(1, 4096, 1024)

    @property
    def silu(self) -> bool:
        return self.activation == "silu"

    def random(self, rows: int, length: int, device: str, layout: str | None = None) -> Tensor:
        last = (layout or self.layout) == "last"
        shape = (rows, length, self.channels) if last else (rows, self.channels, length)
        tensor = torch.randn(shape, dtype=DTYPES[self.dtype], device=device)
        return tensor.mT if last else tensor

    def filter(self, device: str) -> tuple[Tensor, Tensor]:
        weight = torch.randn(self.channels, self.width, dtype=DTYPES[self.dtype], device=device)
        return weight, torch.randn_like(weight[:, 0])

    def arguments(self, device: str) -> tuple[Any, ...]:
        x = self.random(self.batch, self.length, device)
        return x, *self.filter(device), None, None, False, None, "silu" if self.silu else None

    def exact(self, *arguments: Any) -> Tensor:
        x, weight, bias = arguments[:3]
        return reference.convolve(x, weight, bias, None, None, self.silu, torch.float64)

    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        exact = self.exact(*arguments)
        # Normal numbers' products add up to less than this for each tap.
        return exact, rounding_tolerance(exact, exact.new_tensor(8.0 * self.width), DTYPES[self.dtype])

    def bytes_of(self, rows: int, length: int) -> int:
        return rows * self.channels * length * DTYPES[self.dtype].itemsize

    @property
    def traffic(self) -> tuple[int, int]:
        """That of a copy."""
        return (self.bytes_of(self.batch, self.length),) * 2


@dataclass(frozen=True)
class BackwardCase(Conv1dCase):
    op = causal_conv1d_backward

    def arguments(self, device: str) -> tuple[Any, ...]:
        return *super().arguments(device)[:5], self.random(self.batch, self.length, device), self.silu

    def run(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        return causal_conv1d_backward(*arguments, config=config)[0]

    def outcome(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        return torch.cat([each.flatten() for each in causal_conv1d_backward(*arguments, config=config)[:3]])

    def expected(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, weight, bias, _, _, dy, silu = arguments
        parts = reference.gradients(dy, x, weight, bias, None, None, silu, torch.float64)[:3]
        exact, terms = torch.cat([part.flatten() for part in parts]), self.batch * self.length
        magnitude = torch.full_like(exact, 8.0 * self.width * terms**0.5)
        magnitude[: parts[0].numel()] = 32.0 * self.width
        return exact, rounding_tolerance(exact, magnitude, DTYPES[self.dtype])

    @property
    def traffic(self) -> tuple[int, int]:
        return 2 * super().traffic[0], super().traffic[1]


def _slots(count: int, device: str) -> Tensor:
    return torch.randperm(count, dtype=torch.int32, device=device)


@dataclass(frozen=True)
class VarlenCase(Conv1dCase):
    """`batch` sequences of random lengths, with `length` tokens in all."""

    op = causal_conv1d_varlen

    def arguments(self, device: str) -> tuple[Any, ...]:
        starts = torch.randint(self.length, (self.batch + 1,), dtype=torch.int32, device=device).sort().values
        starts[0], starts[-1] = 0, self.length
        x, states = (
            self.random(1, self.length, device)[0],
            self.random(self.batch, self.width - 1, device, "last"),
        )
        flags, activation = torch.rand(self.batch, device=device) < 0.5, "silu" if self.silu else None
        return x, *self.filter(device), states, starts, _slots(self.batch, device), flags, activation

    def outcome(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        return self.run((*arguments[:3], arguments[3].clone(), *arguments[4:]), config)

    def exact(self, *arguments: Any) -> Tensor:
        x, weight, bias, states, starts, slots, flags, _ = arguments
        tensors = x[None], weight, bias, states.clone(), slots, starts, flags
        return reference.varlen(*tensors, self.silu, -1, torch.float64)[0]

    @property
    def traffic(self) -> tuple[int, int]:
        tokens, states = self.bytes_of(1, self.length), self.bytes_of(self.batch, self.width - 1)
        return tokens + states // 2, tokens + states


@dataclass(frozen=True)
class UpdateCase(Conv1dCase):
    """`layout` is that of the states, which keep W - 1 inputs."""

    op = causal_conv1d_update

    @classmethod
    def demo(cls) -> "UpdateCase":
        return cls(64, 8192, 1)

    def arguments(self, device: str) -> tuple[Any, ...]:
        x, states = (
            self.random(self.batch, self.length, device, "last"),
            self.random(self.batch, self.width - 1, device),
        )
        return (
            x,
            states,
            *self.filter(device),
            "silu" if self.silu else None,
            None,
            _slots(self.batch, device),
        )

    def outcome(self, arguments: tuple[Any, ...], config: Any = None) -> Tensor:
        return self.run((arguments[0], arguments[1].clone(), *arguments[2:]), config)

    def exact(self, *arguments: Any) -> Tensor:
        x, states, weight, bias, *_, slots = arguments
        return reference.convolve(x, weight, bias, None, states[slots], self.silu, torch.float64)

    @property
    def traffic(self) -> tuple[int, int]:
        moved = self.bytes_of(self.batch, self.length + self.width - 1)
        return moved + self.bytes_of(1, self.width + 1), moved
