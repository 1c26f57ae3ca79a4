"""From the conversions' tensors to their launches."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ....runtime.arguments import PTX_TYPES, Input
from ....runtime.compiler import KernelSpec
from ....runtime.family import ceil_div, reciprocal
from ....runtime.launch import Launcher
from ..config import BLOCK
from . import reference
from .geometry import THREADS, UNITS_PER_THREAD, Geometry

# The kernels count a matrix's units in 31 bits.
MAX_MATRIX_ELEMENTS = 2**33 - 1

Convert = Callable[[Tensor, Tensor, Tensor, Tensor], None]


def spec(kernel: str, *args: str | bool) -> KernelSpec:
    return KernelSpec(f"gemv_nvfp4.convert.{kernel}", args)


KERNELS = [
    *(spec(kernel, dtype) for kernel in ("quantize", "dequantize") for dtype in PTX_TYPES.values()),
    *(spec("amax", dtype, final) for dtype in PTX_TYPES.values() for final in (False, True)),
]


def _stack_shape(tensor: Tensor) -> tuple[int, int, int]:
    *matrices, rows, columns = torch.atleast_2d(tensor).shape
    return math.prod(matrices), rows, columns


def _geometry(kernel: str, row_units: int, *stacks: Tensor, block_multiple: int = 1) -> Geometry:
    """`stacks` are in the order of the kernel's addresses."""
    matrices, rows, columns = stacks[0].shape
    if rows * columns > MAX_MATRIX_ELEMENTS:
        raise ValueError(f"a matrix must have fewer than 2**33 elements, got {rows} x {columns}")
    blocks = ceil_div(rows * row_units, THREADS * UNITS_PER_THREAD[kernel])
    blocks = blocks if blocks == 1 else ceil_div(blocks, block_multiple) * block_multiple
    strides = [stride * stack.itemsize for stack in stacks for stride in stack.stride()[:2]]
    sizes = (
        matrices * blocks,
        blocks,
        *reciprocal(blocks),
        rows * row_units,
        row_units,
        *reciprocal(row_units),
    )
    return Geometry(*sizes, *strides)


def plan_conversion(
    kernel: str, dense: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor
) -> Convert:
    """`kernel` is "quantize" or "dequantize". Its outputs must be contiguous, and nothing may be empty."""
    device = global_scale.device
    shape = _stack_shape(dense)
    row_shape = (*dense.shape[:-1], 1) if dense.dim() > 1 else (1, 1)

    def per_row(scale: Tensor) -> Tensor:
        return (scale.reshape(()) if scale.numel() == 1 else scale)[..., None].expand(row_shape)

    tensors = dense, data, scales, per_row(global_scale)
    if not global_scale.is_cuda:

        def by_reference(dense: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor) -> None:
            stacks = [
                t.reshape(_stack_shape(t)) for t in (dense, data.view(torch.uint8), scales.view(torch.uint8))
            ]
            getattr(reference, kernel)(*stacks, per_row(global_scale).reshape(shape[:2]))

        return by_reference

    inputs = [
        Input(t, _stack_shape(t), alignment) for t, alignment in zip(tensors, (16, 4, 1, 4), strict=True)
    ]
    unit = BLOCK if kernel == "quantize" else 8
    geometry = _geometry(kernel, shape[2] // unit, *(each.layout for each in inputs))
    launch = Launcher(spec(kernel, PTX_TYPES[dense.dtype]), device, geometry)

    if not any(each.copied for each in inputs):
        return lambda *tensors: launch(*map(Tensor.data_ptr, tensors))

    def convert(*tensors: Tensor) -> None:
        if inputs[3].copied:
            tensors = (*tensors[:3], per_row(tensors[3]))
        held = list(map(Input.readable, inputs, tensors))
        launch(*(tensor.data_ptr() for tensor in held))

    return convert


def plan_global_scale(dense: Tensor) -> Callable[[Tensor, Tensor], None]:
    """Each launch leaves one value for each of its blocks, until there is one for each matrix."""
    if not dense.is_cuda:
        return lambda dense, out: reference.default_global_scale(dense.reshape(_stack_shape(dense)), out)
    source = Input(dense, _stack_shape(dense), 16)
    stack, levels = source.layout, []
    while True:
        # A multiple of four fp32 results makes whole units for the next launch.
        geometry = _geometry("amax", stack.shape[2] * stack.itemsize // 16, stack, block_multiple=4)
        final = geometry.matrix_blocks == 1
        launch = Launcher(spec("amax", PTX_TYPES[stack.dtype], final), dense.device, geometry)
        levels.append((launch, 0 if final else geometry.blocks))
        if final:
            break
        stack = torch.empty(stack.shape[0], 1, geometry.matrix_blocks, dtype=torch.float32, device="meta")

    def reduce(dense: Tensor, out: Tensor) -> None:
        values = source.readable(dense)
        for launch, partials in levels:
            results = out.new_empty(partials) if partials else out
            launch(values.data_ptr(), 0, 0, results.data_ptr())
            values = results

    return reduce
