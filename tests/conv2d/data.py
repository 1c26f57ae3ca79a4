"""Random layers, and a convolution in float64 that shares nothing with the package."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import cute_kernels as ck

from ..oracle import assert_rounded

Config = ck.Conv2dConfig
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
DENSE = [
    Config("gemm"),
    Config("gemm", wgmma=False),
    Config("fft"),
    Config("cudnn"),
    Config("cudnn", transpose=True),
]
DEPTHWISE = [Config("depthwise"), Config("toeplitz"), Config("gemm"), Config("cudnn")]
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
}
each_layout = pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def name(value):
    if isinstance(value, Config):
        return value.algorithm + "-mma" * (not value.wgmma) + "-transpose" * value.transpose
    return str(value).removeprefix("torch.")


def layer(shape, outputs, kernel, device, dtype=torch.float32, channels_last=False, groups=1):
    """Input, weight and bias."""
    kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
    x = torch.randn(shape, device=device).to(dtype)
    weight = torch.randn(outputs, shape[-3] // groups, *kernel, device=device).to(dtype)
    if channels_last:
        x = x.movedim(-3, -1).contiguous().movedim(-1, -3)
    return x, weight, torch.randn(outputs, device=device).to(dtype)


def skip_unless_legal(config, dtype):
    if config.algorithm == "toeplitz" and dtype == torch.float32:
        pytest.skip("toeplitz takes 16-bit floats")


def exact(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    """One tap at a time, from the definition."""
    stride, dilation = ((v, v) if isinstance(v, int) else v for v in (stride, dilation))
    reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    if padding == "same":
        sides = [(r // 2, r - r // 2) for r in reach]
    else:
        padding = 0 if padding == "valid" else padding
        sides = [(p, p) for p in ((padding, padding) if isinstance(padding, int) else padding)]
    x = F.pad(x.double(), (*sides[1], *sides[0])).unflatten(-3, (groups, -1))
    weight, total = weight.double().unflatten(0, (groups, -1)), 0
    for i, j in itertools.product(*map(range, weight.shape[3:])):
        top, left = i * dilation[0], j * dilation[1]
        rows = slice(top, x.shape[-2] - reach[0] + top, stride[0])
        window = x[..., rows, left : x.shape[-1] - reach[1] + left : stride[1]]
        total = total + torch.einsum("...gchw,goc->...gohw", window, weight[..., i, j])
    return total.flatten(-4, -3) + (0 if bias is None else bias.double()[:, None, None])


def relative_errors(result, expected):
    """Of each image."""
    return (result - expected).flatten(-3).norm(dim=-1) / expected.flatten(-3).norm(dim=-1)


def assert_convolution(x, weight, bias=None, *, activation=None, config=None, out=None, **settings):
    result = ck.conv2d(x, weight, bias, activation=activation, config=config, out=out, **settings)
    sums = exact(x, weight, bias, **settings)
    assert (result.shape, result.dtype) == (sums.shape, x.dtype)
    expected = ACTIVATIONS[activation](sums)
    # fp32's error, over the size of an image's terms: with few outputs, they may all but cancel.
    squares = exact(
        x.double() ** 2, weight.double() ** 2, None if bias is None else bias.double() ** 2, **settings
    )
    size = squares.mean((-3, -2, -1), keepdim=True).sqrt()
    algorithm = x.is_cuda and ck.explain(ck.conv2d, x, weight, config=config, **settings).config.algorithm
    if x.dtype == torch.float32:
        assert ((result - expected).square().mean((-3, -2, -1), keepdim=True).sqrt() <= 1e-5 * size).all()
    elif algorithm == "cudnn":  # It rounds before the bias, as torch does.
        assert ((result - expected).abs() <= 2 * torch.finfo(x.dtype).eps * (sums.abs() + size)).all()
    else:
        assert_rounded(result, expected, 0, 3e-5 * size)
    return result
