"""Results against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.kernels.gemv_nvfp4.linear import dense

from .. import layouts, oracle
from .data import assert_product, random_weight, weight_values

DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def fp32_cublas():
    """By default torch lets cuBLAS add partial sums in 16 bits."""
    flags = torch.backends.cuda.matmul
    before = {
        name: getattr(flags, name)
        for name in (f"allow_{t}_reduced_precision_reduction" for t in ("bf16", "fp16"))
    }
    for name in before:
        setattr(flags, name, False)
    yield
    for name, value in before.items():
        setattr(flags, name, value)


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 3, 16, 17, 64])
@pytest.mark.parametrize(("n", "k"), [(1, 16), (24, 48), (160, 4112), (131, 2880)])
def test_ragged_sizes(device, dtype, tokens, n, k):
    x, bias = torch.randn(tokens, k, device=device).to(dtype), torch.randn(n, device=device).to(dtype)
    weight = random_weight(n, k, device, per_row=True)
    assert_product(ck.linear(x, weight, bias), x, weight, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 8, 12, 32, 50, 64])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (1024, 28672), (18944, 1536), (72, 20496)])
def test_real_sizes(dtype, tokens, n, k):
    x, weight = torch.randn(tokens, k, device="cuda").to(dtype), random_weight(n, k, "cuda")
    assert_product(ck.linear(x, weight), x, weight)


@pytest.mark.gpu
@pytest.mark.usefixtures("fp32_cublas")
@pytest.mark.parametrize("tokens", [65, 200, 1100])
@pytest.mark.parametrize(("n", "k"), [(131, 272), (7168, 2048)])
def test_prefill(dtype, tokens, n, k):
    x, weight = torch.randn(tokens, k, device="cuda").to(dtype), random_weight(n, k, "cuda")
    assert_product(
        ck.linear(x, weight), x, weight, rounded_weights=ck.explain(ck.linear, x, weight).config.dense
    )


@pytest.mark.parametrize("k", [48, 64])
def test_every_nibble_and_scale_in_every_position_is_exact(device, dtype, k):
    scale, first = torch.cartesian_prod(torch.arange(256), torch.arange(16)).T.to(device, torch.uint8)
    codes = (first[:, None] + 5 * torch.arange(k, device=device, dtype=torch.uint8)) % 16
    scales = scale[:, None].repeat(1, k // 16)
    weight = ck.NVFP4Tensor(codes[:, 0::2] | codes[:, 1::2] << 4, scales, torch.ones((), device=device))
    result = ck.linear(torch.eye(k, dtype=dtype, device=device), weight)
    torch.testing.assert_close(result.double(), weight_values(weight).T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("k", [272, 320])
def test_nan_stays_in_its_row_or_token(device, dtype, k):
    x, weight = torch.randn(5, k, device=device).to(dtype), random_weight(40, k, device)
    weight.scales[7, 0] = weight.scales[20, -1] = 0x7F
    x[3, 0] = torch.nan
    result = ck.linear(x, weight)
    assert result.isnan().sum() == 40 + 2 * 4
    assert_product(result, x, weight)


def test_global_scale_brings_fp16_sums_back_into_range(device):
    x = torch.full((2, 512), 65504.0, dtype=torch.float16, device=device)
    weight = random_weight(24, 512, device)
    weight.data[:], weight.scales[:] = 0x77, 0x7E
    weight.global_scale.fill_(2.0**-21)
    assert torch.equal(ck.linear(x, weight), torch.full((2, 24), 65504 * 512 * 6 * 448 / 2**21).to(x))


def test_smallest_scale_counts_beside_the_largest(device, dtype):
    x, weight = torch.randn(2, 128, device=device).to(dtype), random_weight(24, 128, device)
    weight.scales[:], weight.scales[:, 0], weight.data[:12, :8] = 0x01, 0x7E, 0
    weight.global_scale.fill_(1)
    assert_product(ck.linear(x, weight), x, weight)


def test_fused_shards_keep_their_global_scales(device):
    shards = [
        ck.quantize(size * torch.randn(n, 256, device=device)) for n, size in ((64, 1), (24, 1e-3), (24, 50))
    ]
    x = torch.randn(3, 256, device=device).bfloat16()
    parts = ck.linear(x, ck.NVFP4Tensor.cat(shards)).split([64, 24, 24], -1)
    for part, shard in zip(parts, shards, strict=True):
        assert_product(part, x, shard)


@given(
    leading=st.lists(st.integers(1, 7), max_size=2),
    n=st.integers(1, 300),
    blocks=st.integers(1, 8) | st.integers(1, 300) | st.integers(1, 80).map(lambda b: 4 * b),
    dtype=st.sampled_from(DTYPES),
    placed=st.lists(st.just({}) | layouts.views, min_size=6, max_size=6),
)
def test_any_shape_and_strides(device, leading, n, blocks, dtype, placed):
    x, bias = (
        torch.randn(*leading, 16 * blocks, device=device).to(dtype),
        torch.randn(n, device=device).to(dtype),
    )
    weight = random_weight(n, 16 * blocks, device, per_row=True)
    tensors = x, bias, layouts.poisoned((*leading, n), dtype, device), *vars(weight).values()
    moved_x, moved_bias, out, *fields = (
        layouts.embedded(t, **view) for t, view in zip(tensors, placed, strict=True)
    )
    assert ck.linear(moved_x, ck.NVFP4Tensor(*fields), moved_bias, out=out) is out
    assert_product(out, x, weight, bias)
    layouts.assert_only_wrote(out)


@pytest.mark.parametrize(("shape", "n"), [((0, 32), 5), ((2, 0, 32), 5), ((3, 32), 0), ((3, 0), 5)])
def test_empty(device, shape, n):
    x, bias = torch.randn(shape, device=device).half(), torch.randn(n, device=device).half()
    weight = random_weight(n, shape[-1], device)
    assert_product(ck.linear(x, weight, bias), x, weight, bias)


@pytest.mark.gpu
@pytest.mark.usefixtures("fp32_cublas")
@pytest.mark.parametrize("view", [{}, {"gap": 8}, {"offset": 1, "gap": 1}, {"step": 2}], ids=str)
def test_prefill_in_slabs(monkeypatch, dtype, view):
    monkeypatch.setattr(dense, "SCRATCH_BYTES", 2 * 256 * 400)
    x, bias = torch.randn(2, 700, 400, device="cuda").to(dtype), torch.randn(603, device="cuda").to(dtype)
    weight = random_weight(603, 400, "cuda", per_row=True)
    out = layouts.embedded(layouts.poisoned((2, 700, 603), dtype, "cuda"), **view)
    ck.linear(layouts.embedded(x, **view), weight, bias, out=out, config=ck.LinearConfig(dense=True))
    assert_product(out, x, weight, bias, rounded_weights=True)
    layouts.assert_only_wrote(out)


@pytest.mark.usefixtures("fp32_cublas")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("leading", [(), (2, 5)], ids=str)
def test_gradients(monkeypatch, device, dtype, leading, compiled):
    monkeypatch.setattr(dense, "SCRATCH_BYTES", 2 * 128 * 72)
    x = torch.randn(*leading, 304, device=device).to(dtype).requires_grad_()
    bias = torch.randn(72, device=device).to(dtype).requires_grad_()
    weight, gradient = (
        random_weight(72, 304, device, per_row=True),
        torch.randn(*leading, 72, device=device).to(dtype),
    )
    torch.compiler.reset()
    linear = torch.compile(ck.linear, fullgraph=True, backend="aot_eager") if compiled else ck.linear
    linear(x, weight, bias).backward(gradient)
    values, gradient = weight_values(weight).float().to(dtype).double(), gradient.double()
    oracle.assert_rounded(x.grad, gradient @ values, gradient.abs() @ values.abs())
    oracle.assert_rounded(bias.grad, gradient.view(-1, 72).sum(0), gradient.view(-1, 72).abs().sum(0))
