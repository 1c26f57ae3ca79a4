"""The linear layer's inputs and their float64 product."""

import torch

import cute_kernels as ck

from .. import oracle


def random_weight(n, k, device, per_row=False):
    """Over every byte but the NaN scales. The global scale keeps results within fp16's range."""
    data, scales = oracle.random_nvfp4(n, k, device=device)
    return ck.NVFP4Tensor(data, scales, (0.5 + torch.rand((n,) if per_row else (), device=device)) / 2688)


def weight_values(weight):
    return oracle.values(weight.data, weight.scales) * weight.global_scale.double()[..., None]


def assert_product(result, x, weight, bias=None, rounded_weights=False):
    values = weight_values(weight)
    if rounded_weights:
        values = values.float().to(x.dtype).double()
    exact, magnitude = x.double() @ values.T, x.double().abs() @ values.abs().T
    if bias is not None:
        exact, magnitude = exact + bias, magnitude + bias.abs()
    assert result.dtype == x.dtype
    oracle.assert_rounded(result, exact, magnitude, oracle.tensor_core_drift(x.double(), values.T))
