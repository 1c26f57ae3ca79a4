"""What `NVFP4Linear.weight` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from ..ops.convert import dequantize
from ..tensor import NVFP4Tensor


@dataclass(frozen=True, eq=False)
class LayerWeight(NVFP4Tensor):
    """An `NVFP4Tensor` that code written for `nn.Linear.weight` can read.

    Models cast inputs to `layer.weight.dtype`, or skip the layer's forward and compute `layer.weight @ x`.
    So torch functions and tensor methods get the dequantized values. Writes, which would be lost, raise.
    """

    # Of the dense weight that this stands for.
    dtype: torch.dtype

    requires_grad = False
    # Without it, transformers' initializers would write to the weight.
    _is_hf_initialized = True

    @property
    def is_cuda(self) -> bool:
        return self.data.is_cuda

    @property
    def ndim(self) -> int:
        return 2

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """An `NVFP4Tensor` for a device alone, and the dense values for a dtype."""
        if "dtype" in kwargs or any(isinstance(arg, (torch.dtype, Tensor)) for arg in args):
            return _dense(self).to(*args, **kwargs)
        return NVFP4Tensor(
            *(field.to(*args, **kwargs) for field in (self.data, self.scales, self.global_scale))
        )

    def __matmul__(self, other: Tensor) -> Tensor:
        return _dense(self) @ other

    def __getitem__(self, index: Any) -> Tensor:
        return _dense(self)[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"an NVFP4Linear's weight has no attribute {name!r}")
        if name.endswith("_"):
            raise _read_only(name)
        return getattr(_dense(self), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():  # Dynamo can't read a function's name.
            _check_not_written(function.__name__, args, kwargs)
        elif function is Tensor.matmul:
            # Dynamo (in torch 2.13) passes `weight @ x` as `x.matmul(weight)`. Eager mode keeps the order.
            torch._dynamo.graph_break()
        return function(*_densified(args), **{key: _densified(value) for key, value in kwargs.items()})


_pytree.register_dataclass(LayerWeight, serialized_type_name=f"{__name__}.LayerWeight")


def _dense(weight: LayerWeight) -> Tensor:
    return dequantize(weight, weight.dtype)


def _densified(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_densified(item) for item in value])
    return _dense(value) if isinstance(value, LayerWeight) else value


def _check_not_written(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    in_place = name.endswith("_") and not name.endswith("__")
    # torch.nn.init passes the tensor to fill by keyword.
    first = args[0] if args else kwargs.get("tensor")
    if isinstance(first if in_place else kwargs.get("out"), LayerWeight):
        raise _read_only(name)


def _read_only(operation: str) -> ValueError:
    return ValueError(
        f"{operation} can't change an NVFP4Linear's weight; quantize new values into a new layer"
    )
