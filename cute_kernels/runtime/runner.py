"""The warm path of a call: one look-up, one allocation, one launch."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import byte_span
from .launch import Launcher
from .ops import is_traced, needs_dispatcher

# Its TensorGuards compare types, dtypes, devices, shapes, strides and autograd state in C++, and keep no
# reference to the tensors. Reading the same attributes from Python takes longer than the launch.
_guards: Any = torch._C._dynamo.guards
_MAX_KEYS, _MAX_PLANS_PER_KEY = 8192, 16
_runners: "weakref.WeakSet[Runner[Any]]" = weakref.WeakSet()


class Prepared(NamedTuple):
    """How to run every call whose arguments are laid out alike."""

    # Of a new result.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    # Called with the inputs, the tensor to fill and the scalars. A Launcher gets addresses for tensors.
    # None if `out` is laid out in a way that the kernel can't write.
    fill: Callable[..., object] | None
    # Whether `fill` makes further results, and returns them all.
    several: bool = False
    # Whether `fill` is right when `out` starts at the first input's address.
    in_place: bool = False

    @classmethod
    def like(cls, result: Tensor, fill: Callable[..., object] | None) -> "Prepared":
        return cls(tuple(result.shape), result.stride(), result.dtype, fill)


class _Plan(NamedTuple):
    matches: Callable[..., bool]
    prepared: Prepared
    device: torch.device
    gpu: int | None
    spans: list[int]


class Runner[OptionsT: Hashable]:
    """Runs an op. `prepare(*inputs, out, options)` checks and plans each new layout.

    Plans depend on shapes, strides, dtypes and alignment, never on an address.
    """

    def __init__(self, prepare: Callable[..., Prepared]) -> None:
        self._prepare = prepare
        self._plans: dict[Hashable, list[_Plan]] = {}
        _runners.add(self)

    def __call__(
        self, inputs: tuple[Any, ...], out: Tensor | None, options: OptionsT, *scalars: float
    ) -> Tensor:
        """For the op's torch.library implementation."""
        result: Tensor = self.shortcut(inputs, out, options, scalars, dispatched=True)
        return result

    def shortcut(
        self,
        inputs: tuple[Any, ...],
        out: Tensor | None,
        options: OptionsT,
        scalars: tuple[float, ...] = (),
        dispatched: bool = False,
    ) -> Any:
        """The result, or None if the call must go through the dispatcher."""
        if not dispatched and is_traced():
            return None
        tensors = (*inputs, out)
        features: list[Hashable] = [dispatched, torch.is_grad_enabled(), options]
        addresses, present = [], []
        try:
            for tensor in tensors:
                if tensor is None:
                    addresses.append(0)
                    features.append(None)
                else:
                    addresses.append(address := tensor.data_ptr())
                    features.append(tensor.numel() << 4 | address & 15)
                    present.append(tensor)
            plans = self._plans.get(key := tuple(features), ())
        except (AttributeError, RuntimeError, TypeError):
            if not dispatched:
                return None  # The op's checks will name the argument at fault.
            raise
        for plan in plans:
            if plan.matches(*present):
                break
        else:
            if not dispatched and needs_dispatcher(*present):
                return None
            if out is not None and any(out is tensor for tensor in inputs):
                # Guards never match a repeat.
                return out.copy_(self(inputs, torch.empty_like(out), options, *scalars))
            plan = self._remember(key, tensors, options)

        shape, strides, dtype, fill, several, in_place = plan.prepared
        if out is None:
            if plan.gpu is not None and plan.gpu == torch._C._cuda_getDevice():
                out = _guards._empty_strided_cuda(shape, strides, dtype)  # As compiled graphs allocate.
            else:
                out = torch.empty_strided(shape, strides, dtype=dtype, device=plan.device)
            addresses[-1] = out.data_ptr()
        elif fill is None or _overlaps(addresses, plan.spans, in_place and addresses[0] == addresses[-1]):
            return out.copy_(self(inputs, out.new_empty_strided(shape, strides), options, *scalars))
        else:
            torch.autograd.graph.increment_version(out)
        if type(fill) is Launcher:
            fill(*addresses, *scalars)
        elif fill is not None:
            results = fill(*inputs, out, *scalars)
            return results if several else out
        return out

    def _remember(self, key: Hashable, tensors: tuple[Any, ...], options: OptionsT) -> _Plan:
        prepared = self._prepare(*tensors, options)
        present = [tensor for tensor in tensors if tensor is not None]
        guards = _guards.TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        spans = [0 if tensor is None or tensor.is_meta else byte_span(tensor) for tensor in tensors]
        device = present[0].device
        plan = _Plan(guards.check, prepared, device, device.index if device.type == "cuda" else None, spans)
        if len(self._plans) >= _MAX_KEYS:
            self._plans.clear()
        self._plans[key] = [plan, *self._plans.get(key, [])[: _MAX_PLANS_PER_KEY - 1]]
        return plan


def _overlaps(addresses: list[int], spans: list[int], but_for_first: bool) -> bool:
    """Whether the last tensor's memory may be an earlier one's."""
    start, end = addresses[-1], addresses[-1] + spans[-1]
    for i in range(but_for_first, len(spans) - 1):
        if addresses[i] < end and start < addresses[i] + spans[i]:
            return True
    return False


def forget_plans() -> None:
    for runner in _runners:
        runner._plans.clear()
