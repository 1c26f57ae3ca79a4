"""`quantize`, `dequantize` and `NVFP4Tensor`."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree

import cute_kernels as ck

from . import engine, layouts, oracle
from .gemv.data import assert_product

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


def nearest_code(sizes, table):
    """The index of the nearest entry, by search; of two, the even one."""
    distances = (sizes.double().clamp(max=table[-1])[..., None] - table).abs()
    is_nearest = distances == distances.amin(-1, keepdim=True)
    return (is_nearest * (2 - torch.arange(len(table)) % 2)).argmax(-1)


def assert_quantized(q, x):
    """Divisions are in fp32, as documented; finite input only."""
    blocks, factor = x.cpu().float().unflatten(-1, (-1, 16)), q.global_scale.cpu()[..., None]
    scales = nearest_code(blocks.abs().amax(-1) / (6 * factor), oracle.E4M3[:127])
    assert torch.equal(q.scales.cpu().view(torch.uint8).long(), scales)
    step = (oracle.E4M3[scales].float() * factor)[..., None]
    codes = torch.where(
        step > 0, nearest_code((blocks / step).abs(), oracle.E2M1[:8]) + 8 * blocks.signbit(), 0
    )
    codes = codes.flatten(-2)
    assert torch.equal(q.data.cpu().long(), codes[..., 0::2] + 16 * codes[..., 1::2])


def assert_dequantized(result, q):
    exact = oracle.values(q.data, q.scales) * q.global_scale.double()[..., None]
    torch.testing.assert_close(result, exact.float().to(result.dtype), rtol=0, atol=0, equal_nan=True)


def wide_range(*shape, device):
    return torch.randn(shape, device=device) * 2.0 ** torch.randint(-14, 6, (*shape[:-1], 1), device=device)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "shape", [(16,), (1, 48), (24, 4112), (160, 528), (3, 3, 32), (2, 3, 70, 272)], ids=str
)
def test_round_trip_with_each_matrix_own_scale(device, dtype, shape):
    x = wide_range(*shape, device=device).to(dtype)
    q = ck.quantize(x)
    largest = torch.atleast_2d(x).cpu().float().abs().amax((-2, -1))
    assert torch.equal(q.global_scale.cpu(), (largest[..., None] if x.dim() > 2 else largest) / 2688)
    assert (q.shape, q.data.dtype, q.scales.dtype) == (x.shape, torch.uint8, torch.float8_e4m3fn)
    assert_quantized(q, x)
    assert_dequantized(ck.dequantize(q, dtype), q)


@pytest.mark.parametrize("global_scale", [1.0, 0.3, 1.7e-3, 1e-25, 1e25, 1e-40])
def test_ties_and_their_neighbours_for_every_scale(device, global_scale):
    step = oracle.E4M3[1:127].float() * global_scale
    ties = step[:, None] * torch.tensor(
        [6, -0.0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5]
    )
    scale_ties = (
        (oracle.E4M3[:126] + oracle.E4M3[1:127]).float()[:, None]
        * 3
        * global_scale
        * torch.linspace(-1, 1, 16)
    )
    x = torch.cat([ties, scale_ties, 1e3 * ties])
    x = torch.cat([x, x.nextafter(2 * x), x.nextafter(0 * x)]).to(device)
    assert_quantized(ck.quantize(x, global_scale=global_scale), x)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 4096), (9, 300, 4112)], ids=str)
def test_kernels_match_the_references_bit_for_bit(dtype, shape):
    x = wide_range(*shape, device="cuda").to(dtype)
    on_gpu, on_cpu = ck.quantize(x), ck.quantize(x.cpu())
    for name, field in vars(on_gpu).items():
        assert torch.equal(
            field.cpu().flatten().view(torch.uint8), getattr(on_cpu, name).flatten().view(torch.uint8)
        )
    assert torch.equal(
        ck.dequantize(on_gpu, dtype).cpu().view(torch.uint8), ck.dequantize(on_cpu, dtype).view(torch.uint8)
    )


def test_zeros(device, dtype):
    x = torch.randn(2, 4, 32, device=device).to(dtype)
    x[0], x[1, 2, :16] = 0, 0
    q = ck.quantize(x)
    assert q.global_scale[0] == 1
    assert torch.equal(ck.dequantize(q)[x == 0], torch.zeros(4 * 32 + 16).to(device, torch.bfloat16))


def test_nan_spoils_its_block_and_infinity_saturates(device, dtype):
    x = torch.ones(2, 3, 32, dtype=dtype, device=device)
    x[0, 1, 17], x[0, 2, 3] = -torch.nan, -torch.inf
    values = ck.dequantize(ck.quantize(x, global_scale=1.0), torch.float32)
    assert values[0, 1, 16:].isnan().sum() == values.isnan().sum() == 16
    assert values[0, 2, 3] == -2688
    values = ck.dequantize(ck.quantize(x))
    assert values[0].isnan().all()
    assert (values[1] == 1).all()


def test_dequantize_every_byte_with_every_scale(device, dtype):
    everything = torch.arange(256, dtype=torch.uint8, device=device)
    data, scales = everything.repeat(256, 1).view(torch.float4_e2m1fn_x2), everything[:, None].repeat(1, 32)
    q = ck.NVFP4Tensor(data, scales, torch.tensor([0.37], device=device))
    assert_dequantized(ck.dequantize(q, dtype), q)


@given(
    rows=st.lists(st.integers(1, 5), max_size=3),
    blocks=st.integers(1, 700),
    dtype=st.sampled_from(DTYPES),
    varying=st.lists(st.booleans(), min_size=3, max_size=3),
    placed=st.lists(st.just({}) | layouts.views, min_size=4, max_size=4),
)
def test_any_shape_and_strides(device, rows, blocks, dtype, varying, placed):
    x = wide_range(*rows, 16 * blocks, device=device).to(dtype)
    factors = 0.01 + torch.rand(
        [size if varies else 1 for size, varies in zip(rows, varying, strict=False)], device=device
    )
    moved = layouts.embedded(x, **placed[0])
    assert torch.equal(ck.quantize(moved).global_scale, ck.quantize(x).global_scale)
    q = ck.quantize(moved, global_scale=layouts.embedded(factors, **placed[1]))
    assert_quantized(q, x)
    data, scales = (
        layouts.embedded(q.data, **placed[2]),
        layouts.embedded(q.scales.view(torch.uint8), **placed[3]),
    )
    assert_dequantized(ck.dequantize(ck.NVFP4Tensor(data, scales, q.global_scale), dtype), q)


@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (0, 4, 32), (2, 0, 32)], ids=str)
def test_empty(device, shape):
    assert ck.dequantize(ck.quantize(torch.zeros(shape, device=device))).shape == shape


def test_quantize_makes_the_vector_for_gemv(device):
    a, b = ck.quantize(torch.randn(40, 256, device=device)), ck.quantize(torch.randn(256, device=device))
    alpha = a.global_scale * b.global_scale
    assert_product(
        ck.gemv(a.data, b.data, a.scales, b.scales, alpha=alpha), a.data, b.data, a.scales, b.scales, alpha
    )


def test_as_many_experts_as_rows(device):
    experts = [ck.quantize(10.0**e * torch.randn(4, 32, device=device)) for e in range(4)]
    stacked = ck.NVFP4Tensor.stack(experts)
    assert stacked.global_scale.shape == (4, 1)
    assert torch.equal(ck.dequantize(stacked), torch.stack([ck.dequantize(expert) for expert in experts]))
    with pytest.raises(
        ValueError, match=r"global_scale must have one element, or the rank of \(4, 4\).*got shape \(4,\)"
    ):
        ck.dequantize(ck.NVFP4Tensor(stacked.data, stacked.scales, stacked.global_scale[:, 0]))


def test_cat_and_stack_nest(device):
    parts = [[ck.quantize((e + n) * torch.randn(n, 32, device=device)) for n in (3, 5)] for e in range(2)]
    expected = torch.stack([torch.cat([ck.dequantize(part) for part in expert]) for expert in parts])
    by_expert = ck.NVFP4Tensor.stack([ck.NVFP4Tensor.cat(expert) for expert in parts])
    by_shard = ck.NVFP4Tensor.cat([ck.NVFP4Tensor.stack(shard) for shard in zip(*parts, strict=True)])
    assert torch.equal(ck.dequantize(by_expert), expected)
    assert torch.equal(ck.dequantize(by_shard), expected)


def test_tensor_is_a_pytree_and_moves(device):
    q = ck.quantize(torch.randn(4, 32))
    for moved in (
        q.to(device),
        _pytree.tree_map(lambda t: t.to(device), q),
        copy.deepcopy(q).to(device),
        pickle.loads(pickle.dumps(q.to(device))),
    ):
        assert moved.device.type == device
        assert torch.equal(ck.dequantize(moved).cpu(), ck.dequantize(q))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, q: ck.quantize(x.double()), TypeError, "x's dtype must be"),
        (lambda x, q: ck.quantize(x[:, :232]), ValueError, "K must be a multiple of 16, got K = 232"),
        (lambda x, q: ck.quantize(x[0, 0]), ValueError, "x must have shape"),
        (lambda x, q: ck.quantize(x, global_scale=0.0), ValueError, "global_scale must be positive"),
        (lambda x, q: ck.quantize(x, global_scale=torch.nan), ValueError, "global_scale must be positive"),
        (lambda x, q: ck.quantize(x, global_scale="1"), TypeError, "global_scale must be a tensor"),
        (
            lambda x, q: ck.quantize(x, global_scale=x[0, :3]),
            ValueError,
            "global_scale must have one element",
        ),
        (lambda x, q: ck.quantize(x, global_scale=x[0, 0].to("meta")), ValueError, "global_scale must be on"),
        (lambda x, q: ck.dequantize(x), TypeError, "q must be an NVFP4Tensor"),
        (lambda x, q: ck.dequantize(q, torch.int8), TypeError, "dtype must be"),
        (
            lambda x, q: ck.dequantize(ck.NVFP4Tensor(q.data, q.scales[:, :8], q.global_scale)),
            ValueError,
            "q.scales",
        ),
        (
            lambda x, q: ck.dequantize(ck.NVFP4Tensor(q.data, q.scales, 1.0)),
            TypeError,
            "q.global_scale must be",
        ),
        (lambda x, q: ck.NVFP4Tensor.cat([]), ValueError, "at least one"),
        (
            lambda x, q: ck.NVFP4Tensor.cat([q, ck.quantize(x[:, :16])]),
            ValueError,
            r"shards\[1\] must have shape",
        ),
        (
            lambda x, q: ck.NVFP4Tensor.stack([q, ck.quantize(x[:2])]),
            ValueError,
            r"experts\[1\] must have shape",
        ),
        (lambda x, q: q.to(torch.bfloat16), TypeError, "`dequantize` converts"),
    ],
)
def test_bad_argument_is_named(device, call, error, message):
    x = torch.rand(4, 256, device=device)
    with pytest.raises(error, match=message):
        call(x, ck.quantize(x))


def round_trip(x, global_scale=None):
    return ck.dequantize(ck.quantize(x, global_scale=global_scale), x.dtype)


def test_backward_raises(device):
    x = torch.randn(4, 32, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="does not require grad"):
        round_trip(x).sum().backward()
    q = ck.quantize(x)
    q.global_scale.requires_grad_()
    with pytest.raises(RuntimeError, match="dequantize has no backward"):
        ck.dequantize(q).sum().backward()


def test_torch_compile(device):
    compiled = torch.compile(lambda x: (round_trip(x), round_trip(x, 0.01)), fullgraph=True)
    for rows in (3, 5):
        x = torch.randn(2, rows, 64, device=device)
        assert all(map(torch.equal, compiled(x), (round_trip(x), round_trip(x, 0.01))))


@pytest.mark.gpu
def test_graphs_threads_and_streams():
    inputs = [[wide_range(300, 2048, device="cuda")] for _ in range(4)]
    expected = [round_trip(x.cpu()) for (x,) in inputs]
    results = engine.on_own_streams(round_trip, inputs)
    assert all(torch.equal(result.cpu(), wanted) for result, wanted in zip(results, expected, strict=True))
    assert torch.equal(engine.replayed(round_trip, inputs[0], inputs[1]).cpu(), expected[1])


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    engine.require_free_memory(16)
    x = torch.randn(2**18 + 3, 8192, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 21
    q = ck.quantize(x)
    assert q.global_scale == 21 / 2688
    rows = torch.cat([torch.arange(0, len(x), 9973), torch.arange(len(x) - 5, len(x))])
    part = ck.NVFP4Tensor(q.data[rows], q.scales.view(torch.uint8)[rows], q.global_scale)
    assert_quantized(part, x[rows])
    assert_dequantized(ck.dequantize(q)[rows], part)
