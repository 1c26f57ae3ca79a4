"""`explain`: the config that a call would use, and why."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ..runtime.device import cuda_device, typical_device
from ..runtime.family import KernelFamily
from ..runtime.selection import Selection, select


class Request(NamedTuple):
    """What a call asks of the selector."""

    family: KernelFamily[Any, Any]
    problem: Any
    device: torch.device


# A call's arguments by name, defaults included.
Call = SimpleNamespace

_describers: dict[object, tuple[inspect.Signature, Callable[[Call], Request]]] = {}


def register(op: Callable[..., Any], describe: Callable[[Call], Request]) -> None:
    _describers[op] = _describers[op.__qualname__] = inspect.signature(op), describe


def request_of(op: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Request:
    if inspect.ismethod(op):
        args, op = (op.__self__, *args), op.__func__
    if op not in _describers:
        names = ", ".join(name for name in _describers if isinstance(name, str))
        raise ValueError(f"op must be one of the functions {names}, or its name, got {op!r}")
    signature, describe = _describers[op]
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return describe(Call(**bound.arguments))


def explain(
    op: Callable[..., Any] | str, *args: Any, arch: str | None = None, config: Any = None, **kwargs: Any
) -> Selection[Any]:
    """The `config` that `op(*args, **kwargs)` would use and its `source`. Nothing is compiled or launched.

    With `arch`, such as "sm_90a", the answer is for a typical card of that architecture, and the tensors
    may be on the CPU or the meta device.
    """
    family, problem, where = request_of(op, *args, **kwargs)
    if arch is not None:
        device = typical_device(arch)
    elif where.type == "cuda":
        device = cuda_device(where.index)
    else:
        raise ValueError(f'arch must be given for tensors on {where}, which run no kernel; try arch="sm_90a"')
    return select(family, problem, device, config)
