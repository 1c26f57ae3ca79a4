"""The gradients of `causal_conv1d_fn`, whose arguments have been checked."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.causal_conv1d import families, launch, layouts, reference
from ..kernels.causal_conv1d.config import KernelConfig
from ..runtime import ops
from ..runtime.runner import Prepared, Runner
from . import explain


def causal_conv1d_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial: Tensor | None,
    dy: Tensor,
    silu: bool,
    *,
    config: KernelConfig | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of x, the weight, the bias and the initial states. Without such states, the last is empty."""
    results: Any = _run((x, weight, bias, seq_idx, initial, dy), None, (silu, config))
    return results  # type: ignore[no-any-return]


def _new_gradients(x: Tensor, weight: Tensor, bias: Tensor | None, initial: Tensor | None) -> list[Tensor]:
    """But for that of x."""
    return [
        weight.new_empty(weight.shape),
        (weight if bias is None else bias).new_empty(weight.shape[0]),
        x.new_empty((0, 0, 0)) if initial is None else torch.empty_like(initial),
    ]


def _is_read_in_place(dy: Tensor, dx: Tensor) -> bool:
    """Otherwise neighbouring threads would read far apart."""
    return all(dy.stride(dim) == 1 for dim in (1, 2) if dx.stride(dim) == 1 and dx.shape[dim] > 1)


def _prepare(*arguments: Any) -> Prepared:
    x, weight, bias, seq_idx, initial, dy, _, (silu, config) = arguments
    dx = torch.empty_like(x, device="meta")
    on_gpu, in_place = x.is_cuda and x.numel() > 0, _is_read_in_place(dy, dx)
    if on_gpu:
        operands, dinitial = (
            launch.Operands(x, weight, bias, dx, silu, config),
            _new_gradients(x, weight, bias, initial)[2],
        )
        kernels = launch.plan_backward(operands, seq_idx, initial, dy if in_place else dx, dinitial)

    def fill(*tensors: Any) -> tuple[Tensor, ...]:
        x, weight, bias, seq_idx, initial, dy, dx = tensors
        inputs, results = (x, weight, bias, seq_idx, initial), (dx, *_new_gradients(x, weight, bias, initial))
        if on_gpu:
            kernels(*inputs, dy if in_place else torch.empty_like(dx).copy_(dy), *results)
        else:
            exact = reference.gradients(dy, *inputs, silu)
            for result, values in zip(results, exact, strict=True):
                if result.numel():
                    result.copy_(values)
        return results

    return Prepared.like(dx, fill)._replace(several=True)


_run: Runner[Any] = Runner(_prepare)


def _describe(c: explain.Call) -> explain.Request:
    dx = torch.empty_like(c.x, device="meta")
    problem = layouts.tile_problem(c.weight, c.silu, c.x, dx, c.dy if _is_read_in_place(c.dy, dx) else dx)
    return explain.Request(families.BACKWARD, problem, c.x.device)


gradients_op = ops.define(
    "causal_conv1d_backward(Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? initial_states, "
    "Tensor dy, bool silu) -> (Tensor, Tensor, Tensor, Tensor)",
    causal_conv1d_backward,
    lambda x, weight, bias, _, initial, *rest: (
        torch.empty_like(x),
        *_new_gradients(x, weight, bias, initial),
    ),
)
ops.refuse_backward(gradients_op, "causal_conv1d_fn's backward")
explain.register(causal_conv1d_backward, _describe)
