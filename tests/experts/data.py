"""Random experts, and a loop over them in float64."""

import torch
import torch.nn.functional as F

import cute_kernels as ck

from .. import oracle
from ..linear.data import weight_values

Config = ck.LinearConfig
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def random_experts(experts, n, k, device, scales="row"):
    """Over every byte but the NaN scales. A product keeps about the size of its input."""
    shape = {"one": (), "expert": (experts, 1), "row": (experts, n)}[scales]
    factor = (0.5 + torch.rand(shape, device=device)) / (300 * k**0.5)
    return ck.NVFP4Tensor(*oracle.random_nvfp4(experts, n, k, device=device), factor)


def random_layer(tokens, hidden, inner, topk, experts, device, dtype=torch.bfloat16, scales="row"):
    """Ids repeat, and some are out of range."""
    x, ids = (
        torch.randn(tokens, hidden, device=device).to(dtype),
        torch.randint(-1, experts + 1, (tokens, topk), device=device),
    )
    weights = (
        random_experts(experts, 2 * inner, hidden, device, scales),
        random_experts(experts, hidden, inner, device, scales),
    )
    return x, *weights, ids, torch.rand(tokens, topk, device=device)


def assert_layer(result, x, gate_up, down, ids, weights, activation="silu"):
    """The gated values may be rounded once to x's dtype, and past 64 tokens each expert's result too."""
    exact, spread = torch.zeros_like(x).double(), torch.zeros_like(x).double()
    for e, (first, second) in enumerate(zip(weight_values(gate_up), weight_values(down), strict=True)):
        tokens, choices = (ids == e).nonzero(as_tuple=True)
        gate, up = (x[tokens].double() @ first.T).chunk(2, 1)
        gated, weight = ACTIVATIONS[activation](gate) * up, weights[tokens, choices, None].double()
        exact.index_add_(0, tokens, weight * (gated @ second.T))
        # Roundings of the gated values add as a random walk.
        own = 4 * (gated.square() @ second.T.square()).sqrt() + (len(x) > 64) * (gated @ second.T).abs()
        spread.index_add_(0, tokens, weight.abs() * own)
    info = torch.finfo(x.dtype)
    assert result.dtype == x.dtype
    oracle.assert_rounded(result, exact, 0, info.eps / 2 * spread + info.smallest_normal * (spread > 0))
