"""Results against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.kernels.gemv_nvfp4 import reference
from cute_kernels.workloads.gemv import CONTEST_TEST_SHAPES

from .. import layouts, oracle
from .data import FORMS, assert_product, in_form, operands

ONE, SMALLEST, LARGEST, NAN = 0x38, 0x01, 0x7E, 0x7F  # As e4m3.


def gemv32(*arguments, **options):
    return ck.gemv(*arguments, out_dtype=torch.float32, **options)


@pytest.mark.parametrize("form", ["batch first", "swizzled"])
@pytest.mark.parametrize("shape", CONTEST_TEST_SHAPES, ids=str)
def test_contest_sizes(device, shape, form):
    inputs = operands(*shape, device)
    assert_product(gemv32(*in_form(form, *inputs)), *inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "shape", [(1, 16, 1), (24, 48, 3), (160, 32, 2), (129, 4112, 2), (35, 8288, 1)], ids=str
)
def test_ragged_sizes_with_nan_in_all_padding(device, shape, form):
    inputs = operands(*shape, device)
    assert_product(gemv32(*in_form(form, *inputs)), *inputs)


def test_single_form_and_native_dtypes(device):
    a, b, sfa, sfb = (tensor[0] for tensor in operands(24, 64, 1, device))
    fp4, fp8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn
    result = ck.gemv(a.view(fp4), b.view(fp4), sfa.view(fp8), sfb.view(fp8), alpha=2**-10)
    assert result.dtype == torch.float16
    assert_product(result, a, b, sfa, sfb, 2**-10)


@pytest.mark.parametrize("k", [16, 32])
def test_every_pair_of_nibbles_in_every_position(device, k):
    def one_nibble_each(nibble, position):
        codes = (nibble[..., None] * (torch.arange(k) == position[..., None])).to(device, torch.uint8)
        return codes[..., 0::2] | codes[..., 1::2] << 4

    b_nibble, position = torch.cartesian_prod(torch.arange(16), torch.arange(k)).T
    a, b = one_nibble_each(torch.arange(16)[None], position[:, None]), one_nibble_each(b_nibble, position)
    ones = torch.full((16 * k, 16, k // 16), ONE, dtype=torch.uint8, device=device)
    assert torch.equal(
        gemv32(a, b, ones, ones[:, 0]).cpu().double(), oracle.E2M1[b_nibble, None] * oracle.E2M1
    )


@pytest.mark.parametrize("form", ["batch first", "swizzled"])
@pytest.mark.parametrize(("k", "block"), [(16, 0), (32, 0), (32, 1), (64, 3)])
def test_every_pair_of_scales_is_exact(device, k, block, form):
    a, b, sfa, sfb = operands(256, k, 256, device)
    sfa.zero_()
    sfa[..., block] = sfb[:, block] = torch.arange(256, dtype=torch.uint8, device=device)
    exact = (oracle.values(a, sfa) * oracle.values(b, sfb)[:, None]).sum(-1)
    result = gemv32(*in_form(form, a, b, sfa, sfb))
    result = result if result.dim() == 2 else result[:, 0].T
    torch.testing.assert_close(result.double(), exact, rtol=0, atol=0, equal_nan=True)


def test_smallest_scale_counts_beside_the_largest(device):
    a, b, sfa, sfb = operands(4, 64, 1, device)
    sfa[:], sfb[:] = SMALLEST, SMALLEST
    sfa[..., 0] = sfb[..., 0] = LARGEST
    a[:, :2, :8] = 0
    result = gemv32(a, b, sfa, sfb)
    assert result[0, :2].abs().min() > 0
    assert_product(result, a, b, sfa, sfb)


@pytest.mark.parametrize("form", ["batch first", "swizzled"])
@pytest.mark.parametrize("row", [0, 37, 129])
def test_nan_scale_spoils_its_own_row_only(device, row, form):
    a, b, sfa, sfb = operands(130, 1056, 2, device)
    sfa[1, row, -1] = NAN
    result = gemv32(*in_form(form, a, b, sfa, sfb))
    assert result.isnan().sum() == 1
    assert_product(result, a, b, sfa, sfb)


def test_alpha_brings_a_sum_back_into_fp16_range(device):
    a, b, sfa, sfb = operands(8, 256, 1, device)
    a[:], b[:], sfa[:], sfb[:] = 0x77, 0x77, LARGEST, LARGEST
    assert ck.gemv(a, b, sfa, sfb).isposinf().all()
    assert (ck.gemv(a, b, sfa, sfb, alpha=2**-16) == 256 * 36 * 448**2 / 2**16).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["number", "scalar tensor", "per batch", "strided", "column"])
def test_alpha_and_out_dtype(device, dtype, kind):
    inputs = operands(24, 96, 3, device)
    values = torch.tensor([3e-5, -2e-4, 1e-6], device=device)
    alpha = {
        "number": float(values[0]),
        "scalar tensor": values[0],
        "per batch": values,
        "strided": layouts.embedded(values, offset=1, step=3),
        "column": values[:, None],
    }[kind]
    result = ck.gemv(*inputs, alpha=alpha, out_dtype=dtype)
    assert result.dtype == dtype
    assert_product(result, *inputs, values[0] if kind in ("number", "scalar tensor") else values)


@given(
    m=st.integers(1, 300),
    blocks=st.integers(1, 8) | st.integers(1, 600),
    batch=st.integers(1, 4),
    form=st.sampled_from(FORMS),
    placed=st.lists(st.just({}) | layouts.views, min_size=5, max_size=5),
)
def test_any_shape_and_strides(device, m, blocks, batch, form, placed):
    inputs = operands(m, 16 * blocks, batch, device)
    arguments = in_form(form, *(layouts.embedded(t, **view) for t, view in zip(inputs, placed, strict=False)))
    shape = (batch, m) if form == "batch first" else (m, 1, batch)
    out = layouts.embedded(layouts.poisoned(shape, torch.float32, device), **placed[-1])
    assert ck.gemv(*arguments, out=out) is out
    assert_product(out, *inputs)
    layouts.assert_only_wrote(out)


@pytest.mark.sanitize
@pytest.mark.parametrize("relayout", ["contiguous", "offset"])
def test_cutlass_shapes_in_another_storage_order(device, relayout):
    inputs = operands(130, 160, 3, device)
    move = torch.Tensor.contiguous if relayout == "contiguous" else lambda t: layouts.embedded(t, offset=3)
    assert_product(gemv32(*map(move, in_form("swizzled", *inputs))), *inputs)


def test_broadcast_operands(device):
    a, b, sfa, sfb = operands(40, 64, 3, device)
    inputs = a[:1].expand_as(a), b, sfa[:, :1].expand_as(sfa), sfb[:1].expand_as(sfb)
    assert_product(gemv32(*inputs), *inputs)


@pytest.mark.parametrize("form", ["batch first", "cutlass", "swizzled"])
@pytest.mark.parametrize("shape", [(0, 32, 2), (5, 32, 0), (5, 0, 2)], ids=str)
def test_empty(device, shape, form):
    inputs = operands(*shape, device)
    assert_product(gemv32(*in_form(form, *inputs)), *inputs)


def test_more_batches_than_a_grid_dimension(device):
    inputs = operands(3, 32, 70_000, device)
    assert_product(gemv32(*inputs), *inputs)


@pytest.mark.parametrize("piece", [1, 200, 1000])
def test_reference_in_pieces(monkeypatch, piece):
    monkeypatch.setattr(reference, "PIECE_ELEMENTS", piece)
    inputs = operands(7, 64, 5, "cpu")
    assert_product(gemv32(*inputs), *inputs)
