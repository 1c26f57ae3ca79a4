"""The three kernel families, and the kernel that a problem and a config stand for."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ...runtime.compiler import KernelSpec
from ...runtime.device import Device
from ...runtime.family import KernelFamily
from . import selector
from .config import KernelConfig, Problem, bucket, check, vector_items
from .geometry import Rolling, State, Variant

# With several tokens in an update, a thread loads so many at a time.
UPDATE_TOKENS = 4


def spec(kernel: str, v: Variant) -> KernelSpec:
    return KernelSpec(f"causal_conv1d.{kernel}", (v,))


def variant_of(p: Problem, config: KernelConfig) -> Variant:
    """With weights in x's dtype, and no states."""
    tokens = config.tokens if p.layout == "last" else vector_items(p.dtype)
    return Variant(
        p.width, p.dtype, p.dtype, p.dtype, p.silu, p.layout, config.channels, tokens, config.sm_warps
    )


def _usual_rolling(p: Problem, layout: str) -> Rolling:
    state = State(p.dtype, layout if p.width > 1 else "ragged")
    return Rolling("shift", state, state, p.width - 1, False)


def _forward_kernels(p: Problem, config: KernelConfig) -> list[KernelSpec]:
    v = variant_of(p, config)._replace(
        varlen=p.varlen, staged=p.varlen, rolling=_usual_rolling(p, "last") if p.varlen else None
    )
    return [spec("forward", v)]


def _update_kernels(p: Problem, config: KernelConfig) -> list[KernelSpec]:
    v = variant_of(p, config)._replace(layout="last", tokens=1, rolling=_usual_rolling(p, p.layout))
    return [spec("update", v)]


def totals_kernel(v: Variant) -> KernelSpec:
    return KernelSpec("causal_conv1d.totals", (v.width, v.weights, v.bias))


def _backward_kernels(p: Problem, config: KernelConfig) -> list[KernelSpec]:
    v = variant_of(p, config)
    return [spec("backward", v), totals_kernel(v)]


def _family(
    name: str,
    heuristic: Callable[[Problem, Device], KernelConfig],
    candidates: Callable[[Problem, Device], Sequence[KernelConfig]],
    kernels: Callable[[Problem, KernelConfig], Sequence[KernelSpec]],
) -> KernelFamily[Problem, KernelConfig]:
    tables = Path(__file__).with_name("tuning")
    return KernelFamily(name, Problem, KernelConfig, tables, bucket, check, heuristic, candidates, kernels)


FORWARD = _family("causal_conv1d", selector.forward_heuristic, selector.forward_candidates, _forward_kernels)
UPDATE = _family(
    "causal_conv1d_update", selector.update_heuristic, selector.update_candidates, _update_kernels
)
BACKWARD = _family(
    "causal_conv1d_backward", selector.backward_heuristic, selector.backward_candidates, _backward_kernels
)
