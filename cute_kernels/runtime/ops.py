"""torch.library registration, and when a call may skip it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .family import config_from_ints, config_to_ints

# Two copies of the package in one process must not replace each other's ops.
NAMESPACE = re.sub(r"\W", "_", __name__.removesuffix(".runtime.ops"))

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def define[ResultT](
    schema: str, run: Callable[..., ResultT], fake: Callable[..., ResultT]
) -> Callable[..., ResultT]:
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    op: Callable[..., ResultT] = getattr(getattr(torch.ops, NAMESPACE), name).default
    return op


class OpPair:
    """The ops `name` and `name_out`, since one that fills a tensor can have no backward."""

    def __init__(
        self,
        name: str,
        inputs: str,
        options: Sequence[str],
        config_type: type[Any],
        run: Callable[..., Tensor],
        fake: Callable[..., Tensor],
    ) -> None:
        """`inputs` and `options` are schema text. Both ops call `run(inputs, out, *options, config)`."""
        count, rest = inputs.count(",") + 1, ", ".join([*options, "int[]? config"])

        def new(*args: Any) -> Tensor:
            return run(args[:count], None, *args[count:-1], config_from_ints(config_type, args[-1]))

        def fill(*args: Any) -> None:
            run(args[:count], *args[count:-1], config_from_ints(config_type, args[-1]))

        self._name = name
        self.functional = define(f"{name}({inputs}, {rest}) -> Tensor", new, fake)
        self._filling = define(f"{name}_out({inputs}, Tensor(a!) out, {rest}) -> ()", fill, lambda *_: None)

    def __call__(self, inputs: Sequence[Any], out: Tensor | None, *options: Any, config: Any) -> Tensor:
        ints = None if config is None else config_to_ints(config)
        if out is None:
            return self.functional(*inputs, *options, ints)
        check_no_gradient(self._name, *inputs, out)
        self._filling(*inputs, out, *options, ints)
        return out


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
        ctx.wanted = [
            (x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs
        ]

    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(wanted and no_backward(gradient, *wanted, name) for wanted in ctx.wanted)

    define_backward(op, backward, setup)


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def check_no_gradient(name: str, *tensors: Tensor | None) -> None:
    if wants_gradient(*tensors):
        raise RuntimeError(f"{name} with out= doesn't support autograd, but an argument requires grad")


def is_traced() -> bool:
    """Whether a compiler, a dispatch mode or a transform is watching for ops."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def needs_dispatcher(*tensors: Tensor) -> bool:
    """False for a plain eager call without gradients, which saves host time by running directly."""
    return is_traced() or any(
        type(t) not in _PLAIN_TYPES or t.is_neg() or (t.requires_grad and torch.is_grad_enabled())
        for t in tensors
    )
