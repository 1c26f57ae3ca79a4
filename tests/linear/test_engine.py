"""Bad input, configs, graphs, streams, torch.compile and memory."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.kernels.gemv_nvfp4.linear import dense
from cute_kernels.runtime.ops import NAMESPACE

from .. import engine
from .data import assert_product, random_weight

Config = ck.LinearConfig


def activations(*shape, device="cuda"):
    return torch.randn(shape, device=device).bfloat16()


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        (
            "x",
            lambda t: t.float(),
            TypeError,
            "x's dtype must be torch.bfloat16 or torch.float16, got torch.float32",
        ),
        ("x", lambda t: t[:, :32], ValueError, r"x must have shape \(3, 64\), got \(3, 32\)"),
        ("x", lambda t: t[0, 0], ValueError, "x must have shape"),
        ("weight", ck.dequantize, TypeError, "weight must be an NVFP4Tensor"),
        (
            "weight",
            lambda w: ck.NVFP4Tensor.stack([w, w]),
            ValueError,
            r"weight.data must have shape \(N, K/2\)",
        ),
        ("weight", lambda w: w.to("meta"), ValueError, "weight must be on"),
        ("weight", lambda w: ck.NVFP4Tensor(w.data[:, :28], w.scales, w.global_scale), ValueError, "K = 56"),
        (
            "weight",
            lambda w: ck.NVFP4Tensor(w.data, w.scales, w.global_scale.half()),
            TypeError,
            "global_scale",
        ),
        ("bias", lambda t: t.half(), TypeError, "bias's dtype must be torch.bfloat16"),
        ("bias", lambda t: t[:1], ValueError, r"bias must have shape \(8,\)"),
        ("out", lambda t: t.float(), TypeError, "out's dtype"),
        ("out", lambda t: t[:2], ValueError, "out must have shape"),
        ("config", lambda _: ck.GemvConfig(), ValueError, "config must be a .*linear.config.KernelConfig"),
    ],
)
def test_bad_argument_is_named_before_anything_is_written(device, name, spoil, error, message):
    out = activations(3, 8, device=device)
    arguments = {"x": activations(3, 64, device=device), "weight": random_weight(8, 64, device), "out": out}
    arguments["bias"] = activations(8, device=device)
    ck.linear(**arguments)
    out.fill_(7)
    with pytest.raises(error, match=message):
        ck.linear(**{**arguments, name: spoil(arguments.get(name))})
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("fields", "arch", "message"),
    [
        ({"tokens": 3}, "sm_90a", "tokens must be one of"),
        ({"k_warps": 8}, "sm_90a", "stage_k must be at least"),
        ({"row_warps": 8}, "sm_90a", "at most 1024 threads"),
        ({"wgmma": True}, "sm_90a", "multiple of 4 row_warps"),
        ({"stages": 8}, "sm_89", "bytes of shared memory"),
        ({"split_k": 2}, "sm_80", "split_k must be 1"),
        ({"wgmma": True, "row_warps": 4, "stages": 2}, "sm_100a", "wgmma needs sm_90a"),
    ],
)
def test_illegal_config_is_refused(fields, arch, message):
    with pytest.raises(ValueError, match=message):
        ck.explain(
            ck.linear,
            activations(3, 64, device="meta"),
            random_weight(8, 64, "meta"),
            config=Config(**fields),
            arch=arch,
        )


def test_out_may_be_x(device):
    x, weight = activations(4, 1024, device=device), random_weight(1024, 1024, device)
    shared = x.clone()
    assert ck.linear(shared, weight, out=shared) is shared
    assert_product(shared, x, weight)


def test_weights_get_no_silent_zero_gradient(device):
    x, weight = activations(3, 64, device=device), random_weight(8, 64, device)
    weight.global_scale.requires_grad_()
    with pytest.raises(RuntimeError, match="linear's weight has no backward"):
        ck.linear(x, weight).sum().backward()
    with pytest.raises(RuntimeError, match="out= doesn't support autograd"):
        ck.linear(x, weight, out=activations(3, 8, device=device))


def test_autocast_changes_nothing(device):
    x, weight = activations(600, 64, device=device).requires_grad_(), random_weight(8, 64, device)
    expected = ck.linear(x, weight)
    with torch.autocast(device, torch.float16):
        result = ck.linear(x, weight)
        (gradient,) = torch.autograd.grad(result.sum(), x)
    assert torch.equal(result, expected)
    assert torch.equal(gradient, torch.autograd.grad(expected.sum(), x)[0])


def test_torch_compile(device):
    weight, bias = random_weight(40, 96, device, per_row=True), activations(40, device=device)

    def model(x, out):
        ck.linear(x, weight, out=out, config=Config(tokens=4))
        return ck.linear(x, weight, bias)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    for tokens in (3, 20, 7):
        x, out = activations(2, tokens, 96, device=device), activations(2, tokens, 40, device=device)
        assert_product(compiled(x, out), x, weight, bias)
        assert_product(out, x, weight)


def test_op_passes_opcheck(device):
    x, weight = activations(3, 64, device=device).requires_grad_(), random_weight(8, 64, device)
    results = torch.library.opcheck(
        getattr(torch.ops, NAMESPACE).linear, (x, *vars(weight).values(), None, None)
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("k", [48, 2752, 2768])
@pytest.mark.parametrize(
    "config",
    [
        Config(1, 16, 1, 8, 2, 1024, 2),
        Config(2, 32, 3, 1, 8, 256, 5, prefetch_k=512),
        Config(16, 64, 1, 4, 1, 512, 2, split_k=3),
        Config(64, 32, 2, 2, 4, 256, 3, split_k=8),
        Config(8, 16, 4, 1, 1, 512, 2, wgmma=True),
        Config(32, 32, 4, 2, 4, 256, 3, split_k=2, prefetch_k=768, wgmma=True),
    ],
    ids=range(6),
)
def test_every_kind_of_config(config, k):
    if (config.wgmma or config.split_k > 1) and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    x, weight, bias = activations(37, k), random_weight(141, k, "cuda", per_row=True), activations(141)
    assert_product(ck.linear(x, weight, bias, config=config), x, weight, bias)


@pytest.mark.parametrize("tokens", [1, 16])
def test_a_layer_of_few_rows_still_makes_many_blocks(tokens):
    x, weight = activations(tokens, 32768, device="cpu"), random_weight(256, 32768, "cpu")
    config = ck.explain(ck.linear, x, weight, arch="sm_90a").config
    assert 256 // config.rows * config.split_k >= 64


@pytest.mark.gpu
def test_chosen_config_reaches_the_launch(tmp_path):
    x, weight = activations(5, 256), random_weight(100, 256, "cuda")
    (kernel,) = engine.launched_kernels(lambda: ck.linear(x, weight, config=Config(tokens=2)), tmp_path)
    assert (kernel["args"]["grid"], kernel["args"]["block"]) == ([4 * 3, 1, 1], [160, 1, 1])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 1000])
def test_graphs_threads_and_streams_give_equal_bits(tokens):
    weight = random_weight(1024, 8192, "cuda")
    inputs = [[activations(tokens, 8192)] for _ in range(4)]
    expected = [ck.linear(x, weight) for (x,) in inputs]
    assert all(map(torch.equal, engine.on_own_streams(lambda x: ck.linear(x, weight), inputs), expected))
    assert torch.equal(engine.replayed(lambda x: ck.linear(x, weight), inputs[0], inputs[1]), expected[1])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64])
def test_reads_what_the_launch_before_wrote(tokens):
    """Each layer's weights come straight from `quantize`, and its input from the layer before."""
    dense_weights = [activations(2048, 2048) / 45 for _ in range(2)]

    def chain(x, settle=lambda: None):
        for i in range(40):
            weight = ck.quantize(dense_weights[i % 2])
            settle()
            x = ck.linear(ck.linear(x, weight), weight)
            settle()
        return x

    x = activations(tokens, 2048)
    expected = chain(x, torch.cuda.synchronize)
    assert expected.isfinite().all()
    assert torch.equal(engine.replayed(chain, [x.clone()], [x]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 2048])
def test_memory_beyond_the_result_is_bounded(tokens):
    x, weight = activations(tokens, 16384), random_weight(20000, 16384, "cuda")
    ck.linear(x, weight)
    torch.cuda.reset_peak_memory_stats()
    result = ck.linear(x, weight)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert scratch <= {1: 0, 64: x.nbytes, 2048: dense.SCRATCH_BYTES}[tokens]
    assert result.shape == (tokens, 20000)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 40])
def test_offsets_past_4_gib(tokens):
    engine.require_free_memory(12)
    n = 2**20 + 40
    x, weight = activations(tokens, 8192), random_weight(n, 8192, "cuda")
    rows = torch.cat([torch.arange(0, n, 4099), torch.arange(n - 200, n)])
    part = ck.NVFP4Tensor(weight.data[rows], weight.scales[rows], weight.global_scale)
    assert_product(ck.linear(x, weight)[:, rows], x, part)
