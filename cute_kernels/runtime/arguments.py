"""Argument checks and layout tests that every op needs."""

import numbers
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
INDEX_DTYPES = (torch.int32, torch.int64)
ITEM_BYTES = {name: dtype.itemsize for dtype, name in PTX_TYPES.items()}


def _either(options: Collection[object]) -> str:
    return " or ".join(str(option) for option in options)


def check_dtype(name: str, tensor: object, dtypes: Collection[torch.dtype]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor of {_either(dtypes)}, got {type(tensor).__name__}")
    check_dtype_choice(f"{name}'s dtype", tensor.dtype, dtypes)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"{name} must be a dense tensor, got a sparse or nested one")


def check_dtype_choice(name: str, dtype: object, dtypes: Collection[torch.dtype]) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in dtypes:
        raise TypeError(f"{name} must be {_either(dtypes)}, got {dtype!r}")


def check_shape(name: str, tensor: Tensor, *shapes: Sequence[int]) -> None:
    shape = tuple(tensor.shape)
    if not any(len(shape) == len(wanted) and shape == tuple(wanted) for wanted in shapes):
        raise ValueError(f"{name} must have shape {_either([tuple(s) for s in shapes])}, got {shape}")


def check_positive(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral | torch.SymInt) or count < 1:
            raise ValueError(f"{name} must be a positive integer, got {count!r}")


def check_one_device(**tensors: Tensor | None) -> None:
    (first_name, first), *others = ((name, t) for name, t in tensors.items() if t is not None)
    if first.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"{first_name} must be on a CUDA device or the CPU, got {first.device}")
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(f"{name} must be on {first.device}, as {first_name} is, got {tensor.device}")


def check_out(out: Tensor, shape: Sequence[int], dtypes: Collection[torch.dtype], name: str = "out") -> None:
    check_dtype(name, out, dtypes)
    check_shape(name, out, shape)
    if out.numel() and any(
        size > 1 and step == 0 for size, step in zip(out.shape, out.stride(), strict=True)
    ):
        raise ValueError(
            f"{name} must give each element its own memory, got an expanded tensor: {out.stride()}"
        )


def is_dense(tensor: Tensor, dims: int) -> bool:
    """Whether the last `dims` dimensions are contiguous."""
    expected = 1
    for size, stride in zip(tensor.shape[: -dims - 1 : -1], tensor.stride()[::-1], strict=False):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _address(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize if tensor.is_meta else tensor.data_ptr()


def is_aligned(tensor: Tensor, nbytes: int, dense_dims: int = 1) -> bool:
    """Whether every slice along the last `dense_dims` dimensions starts on a multiple of `nbytes`."""
    outer = zip(tensor.shape[:-dense_dims], tensor.stride(), strict=False)
    return _address(tensor) % nbytes == 0 and all(
        size == 1 or step * tensor.itemsize % nbytes == 0 for size, step in outer
    )


def byte_span(tensor: Tensor) -> int:
    """From the first byte to just past the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def index_field(indices: Tensor | None) -> int:
    """For a geometry: twice the last stride in bytes, plus 1 for int64."""
    return 0 if indices is None else 2 * indices.stride(-1) * indices.itemsize + (indices.itemsize == 8)


def viewed(tensor: Tensor, shape: Sequence[int]) -> Tensor | None:
    """None if only a copy could have this shape."""
    try:
        return tensor.view(shape)
    except RuntimeError:
        return None


class Input:
    """How a kernel that needs dense, aligned rows reads an argument: in place, or else from a copy."""

    def __init__(
        self,
        tensor: Tensor,
        shape: Sequence[int],
        alignment: int,
        dense_dims: int = 1,
        short_dim: int | None = None,
    ) -> None:
        """The kernel sees `tensor` with `shape`, and holds the stride of `short_dim` in 32 bits."""
        view = viewed(tensor, shape)
        self.copied = not (
            view is not None
            and is_dense(view, dense_dims)
            and is_aligned(view, alignment, dense_dims)
            and (short_dim is None or shape[short_dim] == 1 or view.stride(short_dim) * view.itemsize < 2**32)
        )
        # The strides and alignment that the kernel will see. It holds no memory, so a plan may keep it.
        self.layout = torch.empty(shape, dtype=tensor.dtype, device="meta")
        if view is not None and not self.copied:
            offset = _address(view) % 16 // view.itemsize
            storage = self.layout.new_empty(offset + byte_span(view) // view.itemsize)
            self.layout = storage.as_strided(shape, view.stride(), offset)

    def readable(self, tensor: Tensor) -> Tensor:
        if not self.copied:
            return tensor
        # torch can't copy packed fp4 as such.
        return (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).clone(
            memory_format=torch.contiguous_format
        )


def is_void(tensor: Tensor) -> bool:
    """Whether there are no values to read."""
    return tensor.is_meta or tensor.numel() == 0
