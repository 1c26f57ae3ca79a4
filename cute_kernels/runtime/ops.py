"""Makes a function an op: a torch.library registration, and a shortcut past it for plain eager calls."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .arguments import byte_span
from .launch import PlanCache

# Two copies of the package in one process must not replace each other's ops.
NAMESPACE = re.sub(r"\W", "_", __name__.removesuffix(".runtime.ops"))

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

OptionsT = TypeVar("OptionsT", bound=Hashable)


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def define_backward(op: Any, backward: Callable[..., Any], setup: Callable[..., None]) -> None:
    torch.library.register_autograd(op, backward, setup_context=setup, lib=_library)


def _raise_no_backward(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, what: str) -> Tensor:
    raise RuntimeError(f"{what} has no backward; detach the input, or call it under torch.no_grad()")


# An op, so that torch.compile can trace the backward pass and only running it raises.
no_backward = define(
    "no_backward(Tensor gradient, SymInt[] shape, ScalarType dtype, str what) -> Tensor",
    _raise_no_backward,
    lambda gradient, shape, dtype, what: gradient.new_empty(shape, dtype=dtype),
)


def refuse_backward(op: Any, name: str) -> None:
    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.wanted = [(x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs]

    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(wanted and no_backward(gradient, *wanted, name) for wanted in ctx.wanted)

    define_backward(op, backward, setup)


def check_no_gradient(name: str, *tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        raise RuntimeError(f"{name} with out= doesn't support autograd, but an argument requires grad")


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """False for a plain eager call without gradients, which saves its host time by running directly."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES
            or tensor.is_neg()
            or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return torch._C._are_functorch_transforms_active()


class Prepared(NamedTuple):
    """How to run the calls of one signature."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    # Called with the input tensors, the scalars and the tensor to fill.
    fill: Callable[..., None]


class Runner(Generic[OptionsT]):
    """Runs an op that has one result. `prepare(*inputs, out, options)` is called once per signature."""

    def __init__(self, prepare: Callable[..., Prepared]) -> None:
        self._prepare = prepare
        self._plans: PlanCache[tuple[Prepared, torch.device, list[int]]] = PlanCache()

    def __call__(self, inputs: tuple[Any, ...], out: Tensor | None, options: OptionsT, *scalars: float) -> Tensor:
        try:
            signature: list[Hashable] = [options]
            for t in (*inputs, out):
                signature += (None,) if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15)
            key = tuple(signature)
            plan = self._plans.get(key)
        except (AttributeError, RuntimeError, TypeError):
            self._prepare(*inputs, out, options)  # Names the argument at fault.
            raise
        if plan is None:
            prepared = self._prepare(*inputs, out, options)
            spans = [0 if t is None else byte_span(t) for t in (*inputs, out)]
            plan = self._plans.remember(key, (prepared, inputs[0].device, spans))
        (shape, strides, dtype, fill), device, spans = plan
        if out is None:
            out = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            fill(*inputs, *scalars, out)
        elif _overlaps(out, inputs, spans):
            out.copy_(self(inputs, torch.empty_like(out), options, *scalars))
        else:
            fill(*inputs, *scalars, out)
            torch.autograd.graph.increment_version(out)
        return out


def _overlaps(out: Tensor, inputs: tuple[Tensor | None, ...], spans: list[int]) -> bool:
    start = out.data_ptr()
    for tensor, span in zip(inputs, spans, strict=False):
        if span and tensor is not None and -span < tensor.data_ptr() - start < spans[-1]:
            return not out.is_meta
    return False
