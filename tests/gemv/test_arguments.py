"""Bad input, `out=` and gradients."""

import pytest
import torch

import cute_kernels as ck

from .data import assert_product, in_form, operands


def named(device, form="batch first"):
    return dict(zip(["a", "b", "sfa", "sfb"], in_form(form, *operands(8, 64, 2, device)), strict=True))


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("a", lambda t: t.half(), TypeError, "a's dtype must be torch.uint8 or .*got torch.float16"),
        ("b", lambda t: t.view(torch.int8), TypeError, "b's dtype"),
        ("sfa", lambda t: t.view(torch.float8_e5m2), TypeError, "sfa's dtype.*e4m3fn.*got.*e5m2"),
        ("sfb", lambda t: t.tolist(), TypeError, "sfb must be a tensor.*got list"),
        ("sfb", lambda t: t.cpu().numpy(), TypeError, "sfb must be a tensor.*got ndarray"),
        ("sfb", lambda t: None, TypeError, "sfb must be a tensor"),
        ("a", lambda t: t.to_sparse(), ValueError, "a must be a dense tensor"),
        ("a", lambda t: t[0], ValueError, r"a must have shape \(L, M, K/2\).*got \(8, 32\)"),
        ("b", lambda t: t[:, :8], ValueError, r"b must have shape \(2, 32\), got \(2, 8\)"),
        ("b", lambda t: t[None, None], ValueError, "b must have shape"),
        ("sfa", lambda t: t[..., :2], ValueError, r"sfa must have shape \(2, 8, 4\), got \(2, 8, 2\)"),
        ("sfb", lambda t: t[:1], ValueError, "sfb must have shape"),
        ("sfb", lambda t: t.to("meta"), ValueError, "sfb must be on .*got meta"),
        ("alpha", lambda _: "2", TypeError, "alpha must be a number"),
        ("alpha", lambda _: torch.ones(2).double(), TypeError, "alpha's dtype"),
        ("alpha", lambda _: torch.ones(3), ValueError, "alpha must hold 1 value or L = 2"),
        ("out_dtype", lambda _: torch.int32, TypeError, "out_dtype must be"),
        ("out_dtype", lambda _: torch.float32, TypeError, "out's dtype must be torch.float32"),
        ("out", lambda t: t.double(), TypeError, "out's dtype"),
        ("out", lambda t: t.T, ValueError, r"out must have shape \(2, 8\), got \(8, 2\)"),
        ("out", lambda t: t[:1].expand(2, 8), ValueError, "out must give each element its own memory"),
        ("config", lambda _: {"rows": 4}, ValueError, "config must be a .*KernelConfig"),
    ],
)
def test_bad_argument_is_named_before_anything_is_written(device, name, spoil, error, message):
    out = torch.zeros(2, 8, dtype=torch.float16, device=device)
    arguments = {**named(device), "out": out}
    ck.gemv(**arguments)  # A remembered plan must not let the bad call through.
    out.fill_(7)
    with pytest.raises(error, match=message):
        ck.gemv(**{**arguments, name: spoil(arguments.get(name))})
    assert (out == 7).all()


def test_k_of_232_is_refused(device):
    a, b, sfa, sfb = operands(4, 240, 1, device)
    with pytest.raises(ValueError, match="K must be a multiple of 16, got K = 232"):
        ck.gemv(a[..., :116], b[..., :116], sfa, sfb)


def test_several_vectors_are_refused(device):
    arguments = named(device, "padded vector")
    with pytest.raises(
        ValueError, match=r"b must have shape \(1, 32, 2\) or \(128, 32, 2\), got \(4, 32, 2\)"
    ):
        ck.gemv(**{**arguments, "b": arguments["b"][:4]})


def test_too_many_rows_are_refused():
    with pytest.raises(ValueError, match=r"M \* L must be below 2\*\*31"):
        ck.explain(ck.gemv, *operands(2**20, 16, 2**11, "meta"), arch="sm_90a")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["a", "b", "sfa", "sfb", "alpha", "out"])
def test_mixed_devices_are_refused(name):
    arguments = {**named("cuda"), "alpha": torch.ones(1).cuda(), "out": torch.ones(2, 8).cuda()}
    with pytest.raises(ValueError, match="must be on"):
        ck.gemv(**{**arguments, name: arguments[name].cpu()})


def test_out_may_share_memory_with_an_input(device):
    inputs = operands(4096, 2048, 1, device)
    a = inputs[0].clone()
    out = a.view(torch.float32).flatten()[None, -4096:]
    assert_product(ck.gemv(a, *inputs[1:], out=out), *inputs)


def test_meta_tensors_give_the_layout():
    result = ck.gemv(**named("meta", "cutlass"), out_dtype=torch.bfloat16)
    assert (result.shape, result.dtype, result.is_meta) == ((8, 1, 2), torch.bfloat16, True)
    assert result.permute(2, 0, 1).is_contiguous()


def test_lazily_negated_alpha(device):
    inputs = operands(8, 64, 2, device)
    alpha = torch.tensor([2j], device=device).conj().imag
    assert_product(ck.gemv(*inputs, alpha=alpha, out_dtype=torch.float32), *inputs, -2.0)


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_raises(device, compiled):
    inputs = operands(8, 64, 2, device)
    alpha = torch.ones(1, device=device, requires_grad=True)
    gemv = torch.compile(ck.gemv, fullgraph=True, backend="aot_eager") if compiled else ck.gemv
    result = gemv(*inputs, alpha=alpha, out_dtype=torch.float32)
    assert_product(result.detach(), *inputs)
    with pytest.raises(RuntimeError, match="gemv has no backward"):
        result.sum().backward()


def test_out_with_a_gradient_raises_unless_grad_is_off(device):
    inputs = operands(8, 64, 2, device)
    options = {
        "alpha": torch.ones(1, device=device, requires_grad=True),
        "out": torch.zeros(2, 8, device=device),
    }
    with pytest.raises(RuntimeError, match="out= doesn't support autograd"):
        ck.gemv(*inputs, **options)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            options["out"].zero_()
            assert_product(ck.gemv(*inputs, **options), *inputs)


def test_autograd_notices_that_out_was_overwritten(device):
    out = torch.ones(2, 8, device=device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    ck.gemv(**named(device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "fields",
    [{"rows": 3}, {"rows": 4.0}, {"unroll": 0}, {"threads_per_row": 2}, {"threads_per_row": 48},
     {"block_threads": 2048}, {"threads_per_row": 0}, {"threads_per_row": 256}, {"prefetch_kib": -1}],
    ids=str,
)  # fmt: skip
def test_illegal_config_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        ck.GemvConfig(**fields)
