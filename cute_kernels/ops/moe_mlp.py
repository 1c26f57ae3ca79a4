"""`moe_mlp`: a whole layer of gated NVFP4 experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.gemv_nvfp4.experts import launch, reference
from ..kernels.gemv_nvfp4.experts.selector import products
from ..kernels.gemv_nvfp4.linear.config import KernelConfig
from ..runtime import ops
from ..runtime.arguments import INDEX_DTYPES, PTX_TYPES, check_dtype, check_one_device, check_out, check_shape
from ..runtime.family import ceil_div
from ..runtime.runner import Prepared, Runner
from ..runtime.selection import check_config_type
from ..tensor import NVFP4Tensor, check_type
from . import explain
from .grouped_linear import check_experts
from .linear import ACTIVATION_DTYPES
from .moe_combine import moe_combine
from .moe_dispatch import moe_dispatch

SCRATCH_BYTES = 2**30


def moe_mlp(
    x: Tensor,
    gate_up: NVFP4Tensor,
    down: NVFP4Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str = "silu",
    out: Tensor | None = None,
    config: KernelConfig | None = None,
) -> Tensor:
    """`sum_k topk_weights[t, k] * down[e] @ (activation(gate[e] @ x[t]) * (up[e] @ x[t]))`.

    Here e is `topk_ids[t, k]`, and one that is out of range adds nothing. `x` is (T, H), `gate_up` is
    (E, 2I, H) with the gate's rows first, and `down` is (E, H, I).
    """
    check_type("gate_up", gate_up)
    check_type("down", down)
    inputs = x, *gate_up.fields, *down.fields, topk_ids, topk_weights
    result: Tensor | None = _run.shortcut(inputs, out, (activation, config))
    if result is not None:
        return result
    _check(*inputs, out, (activation, config))
    return _ops(inputs, out, activation, config=config)


def check_activation(activation: object) -> None:
    if not isinstance(activation, str) or activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(reference.ACTIVATIONS)}, got {activation!r}")


def _check(x: Tensor, *arguments: Any) -> None:
    gate_up, down, (ids, weights, out, (activation, config)) = arguments[:3], arguments[3:6], arguments[6:]
    check_dtype("x", x, ACTIVATION_DTYPES)
    check_dtype("topk_ids", ids, INDEX_DTYPES)
    check_dtype("topk_weights", weights, PTX_TYPES)
    check_config_type(launch.FAMILY, config)
    (experts, hidden, inner), found = check_experts("down", down), check_experts("gate_up", gate_up)
    if found != (experts, 2 * inner, hidden):
        raise ValueError(
            f"gate_up must have shape {(experts, 2 * inner, hidden)}, to match down, got {found}"
        )
    if x.dim() != 2 or ids.dim() != 2 or x.shape[1] != hidden or ids.shape[0] != x.shape[0]:
        raise ValueError(
            f"x must have shape (T, {hidden}) and topk_ids (T, topk), "
            f"got {tuple(x.shape)} and {tuple(ids.shape)}"
        )
    check_shape("topk_weights", weights, ids.shape)
    check_activation(activation)
    if out is not None:
        check_out(out, x.shape, [x.dtype])
    check_one_device(x=x, gate_up=gate_up[0], down=down[0], topk_ids=ids, topk_weights=weights, out=out)


def _plan(x: Tensor, *arguments: Any) -> Callable[..., None]:
    layers, (ids, weights, out, (activation, config)) = (arguments[:3], arguments[3:6]), arguments[6:]
    problem, device = launch.problem_of(x, layers, ids.shape[1]), x.device
    config, (first, second) = launch.choose(problem, device, config), map(launch.WeightInput, layers)
    gate_up, down = (
        each.with_options(activation, PTX_TYPES[weights.dtype]) for each in products(problem, config)
    )
    if problem.routed:
        return launch.plan_routed(problem, (gate_up, down), (first, second), x, ids, weights, out)
    # Rows, their arranged copy and the gated values are alive together.
    token_bytes = 2 * problem.topk * (2 * max(problem.k, problem.n) + min(problem.k, problem.n))
    chunk = ceil_div(len(x), ceil_div(len(x) * token_bytes, SCRATCH_BYTES))
    rows, gated = (
        x.new_empty((chunk * problem.topk, size), device="meta") for size in (problem.k, problem.n)
    )
    offsets = torch.empty(problem.experts + 1, dtype=torch.int32, device="meta")
    run_gate_up = launch.plan_grouped(problem, gate_up, first, (rows, offsets, None, gated), device)
    run_down = launch.plan_grouped(problem, down, second, (gated, offsets, None, rows), device)

    def dispatched(x: Tensor, *rest: Tensor) -> None:
        layers = first.readable(rest), second.readable(rest[3:])
        for tokens, ids, weights, out in zip(*(t.split(chunk) for t in (x, *rest[6:])), strict=True):
            d, values = moe_dispatch(tokens, ids, problem.experts), x.new_empty(gated.shape)
            run_gate_up(d.rows, layers[0], d.expert_offsets, None, values)
            run_down(values, layers[1], d.expert_offsets, None, d.rows)
            moe_combine(d.rows, d.slots, weights, out=out)
            del d, values  # Or two chunks' would be alive.

    return dispatched


def _prepare(x: Tensor, *arguments: Any) -> Prepared:
    _check(x, *arguments)
    new, (out, options) = x.new_empty(x.shape, device="meta"), arguments[8:]
    if x.is_meta or arguments[6].numel() == 0:
        return Prepared.like(new, lambda *tensors: tensors[-1].zero_())
    if not x.is_cuda:
        return Prepared.like(
            new, lambda x, *t: t[8].copy_(reference.moe_mlp(x, t[:3], t[3:6], t[6], t[7], options[0]))
        )
    return Prepared.like(new, _plan(x, *arguments[:8], new if out is None else out, options))


_run: Runner[Any] = Runner(_prepare)


def _describe(c: explain.Call) -> explain.Request:
    check_type("gate_up", c.gate_up)
    check_type("down", c.down)
    _check(c.x, *c.gate_up.fields, *c.down.fields, c.topk_ids, c.topk_weights, c.out, (c.activation, None))
    problem = launch.problem_of(c.x, [c.gate_up.fields, c.down.fields], max(c.topk_ids.shape[1], 1))
    return explain.Request(launch.FAMILY, problem, c.x.device)


_WEIGHTS = ", ".join(
    f"Tensor {name}_{field}" for name in ("up", "down") for field in ("data", "scales", "factor")
)
_ops = ops.OpPair(
    "moe_mlp",
    f"Tensor x, {_WEIGHTS}, Tensor topk_ids, Tensor topk_weights",
    ["str activation"],
    KernelConfig,
    lambda inputs, out, *options: _run(inputs, out, options),
    lambda x, *_: x.new_empty(x.shape),
)
ops.refuse_backward(_ops.functional, "moe_mlp")
explain.register(moe_mlp, _describe)
