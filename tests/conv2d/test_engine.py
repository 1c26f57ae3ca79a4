"""Bad input, selection, gradients, graphs, streams, torch.compile and memory."""

import numpy as np
import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime.ops import NAMESPACE
from cute_kernels.workloads.conv2d import CONTEST_CASES, WEAK_LAYERS, WIDE_LAYERS, in_both_layouts

from .. import engine
from .data import ACTIVATIONS, DENSE, DEPTHWISE, Config, assert_convolution, exact, layer, name

# With the groups that a layer of 8 channels needs for it.
ALGORITHMS = [*((c, 1) for c in DENSE if c.wgmma), *((c, 8) for c in DEPTHWISE[:2])]
each_algorithm = pytest.mark.parametrize(("config", "groups"), ALGORITHMS, ids=name)


@pytest.mark.parametrize(
    ("argument", "spoil", "error", "message"),
    [
        ("input", lambda t: t.double(), TypeError, "input's dtype must be .* got torch.float64"),
        ("input", lambda t: t[0, 0], ValueError, r"input must have shape \(N, C, H, W\)"),
        ("input", lambda t: t[:, :3], ValueError, r"weight must have shape .*3 / groups"),
        ("input", lambda t: t[..., :2], ValueError, "must fit in the padded input"),
        ("weight", lambda t: t.half(), TypeError, "weight's dtype must be torch.float32"),
        ("weight", lambda t: t[0], ValueError, "weight must have shape"),
        ("weight", lambda t: t[..., :0], ValueError, "kW > 0"),
        ("weight", lambda t: t.to("meta"), ValueError, "weight must be on"),
        ("weight", lambda _: None, TypeError, "weight must be a tensor"),
        ("bias", lambda t: t.half(), TypeError, "bias's dtype"),
        ("bias", lambda t: t[:1], ValueError, r"bias must have shape \(6,\)"),
        ("stride", lambda _: 0, ValueError, "stride must be one or two integers of at least 1, got 0"),
        ("stride", lambda _: 1.5, ValueError, "stride must be"),
        ("dilation", lambda _: (1, 1, 1), ValueError, "dilation must be"),
        ("padding", lambda _: -1, ValueError, "padding must be .* at least 0"),
        ("padding", lambda _: "full", ValueError, 'padding must be "same", "valid"'),
        ("groups", lambda _: 0, ValueError, "groups must be a positive integer"),
        ("groups", lambda _: 2, ValueError, "with groups=2"),
        ("activation", lambda _: "tanh", ValueError, "activation must be"),
        ("out", lambda t: t.half(), TypeError, "out's dtype"),
        ("out", lambda t: t[:1], ValueError, "out must have shape"),
        ("config", lambda _: "fft", ValueError, "config must be a .*conv2d.config.KernelConfig"),
    ],
)
def test_bad_argument_is_named_before_anything_is_written(device, argument, spoil, error, message):
    out = torch.empty(2, 6, 3, 3, device=device)
    arguments = dict(
        zip(("input", "weight", "bias"), layer((2, 4, 5, 5), 6, 3, device), strict=True), out=out
    )
    ck.conv2d(**arguments)
    out.fill_(7)
    with pytest.raises(error, match=message):
        ck.conv2d(**{**arguments, argument: spoil(arguments.get(argument))})
    assert (out == 7).all()


def test_same_padding_needs_a_stride_of_1():
    with pytest.raises(ValueError, match="needs a stride of 1"):
        ck.conv2d(*layer((1, 1, 5, 5), 1, 3, "cpu"), 2, "same")


def test_sizes_may_be_lists_or_numpy_integers(device):
    tensors = layer((1, 2, 9, 9), 2, 3, device)
    assert torch.equal(ck.conv2d(*tensors, [2], np.int64(1), [1, 2]), ck.conv2d(*tensors, 2, 1, (1, 2)))


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (Config("fft"), {"stride": 2}, "fft needs stride, dilation and groups of 1"),
        (Config("fft", 16), {}, "no larger than its tile of 16"),
        (Config("fft", 24), {}, "tile must be one of"),
        (Config("fft", scratch_mib=0), {}, "scratch_mib=0 is too little"),
        (Config("gemm", channels=192), {}, "channels must be one of"),
        (Config("gemm"), {"dilation": 3000, "padding": 30000}, "dilated kernel"),
        (Config("stem"), {}, "stem needs bf16 or fp16"),
        (Config("depthwise"), {}, "as many groups as"),
        (Config("toeplitz"), {"groups": 4}, "bf16 or fp16"),
        (Config("depthwise", 32, 32, 8), {"groups": 4, "stride": 2}, "shared memory"),
    ],
)
def test_illegal_config(config, options, message):
    tensors = layer((1, 4, 40, 40), 4, 17, "meta", groups=options.get("groups", 1))
    with pytest.raises(ValueError, match=message):
        ck.explain(ck.conv2d, *tensors, **options, config=config, arch="sm_90a")


def test_images_too_large_for_every_algorithm():
    with pytest.raises(ValueError, match="too large for every algorithm"):
        ck.explain(ck.conv2d, *layer((1, 3, 99999, 99999), 3, 1, "meta"), arch="sm_90a")


def test_unknown_algorithm():
    with pytest.raises(ValueError, match=r"algorithm must be one of .*'winograd'"):
        Config("winograd")


@pytest.mark.parametrize(
    ("case", "algorithm"),
    [
        *((case, "fft") for case in CONTEST_CASES),
        *((case, "stem") for case in in_both_layouts(WEAK_LAYERS[:1])),
        *((case, "gemm") for case in in_both_layouts(WEAK_LAYERS[1:2])),
        *((case, "toeplitz") for case in in_both_layouts(WEAK_LAYERS[2:])),
        *((case, "cudnn") for case in in_both_layouts(WIDE_LAYERS)[::2]),
    ],
    ids=str,
)
def test_explain_names_the_algorithm(case, algorithm):
    assert ck.explain(ck.conv2d, *case.arguments("meta"), arch="sm_90a").config.algorithm == algorithm


@pytest.mark.gpu
@each_algorithm
@pytest.mark.parametrize("compiled", [False, True])
def test_the_forced_algorithm_runs(config, groups, compiled, tmp_path):
    tensors = layer((2, 8, 20, 20), 8, 5, "cuda", torch.bfloat16, groups=groups)

    def call():
        return ck.conv2d(*tensors, groups=groups, config=config)

    torch._dynamo.reset()
    events = engine.launched_kernels(
        torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call, tmp_path
    )
    ours = [
        event["name"].split("conv2d_")[1].split("_")[0]
        for event in events
        if "cutlass_conv2d_" in event["name"]
    ]
    fft = ["transform", "transform", "spectra", "transform"]
    cudnn = ["relayout"] * (3 if config.transpose else 1)
    assert ours == {"gemm": ["arrange", "gemm"], "fft": fft, "cudnn": cudnn}.get(
        config.algorithm, ["depthwise"]
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 4, 9, 8), {"stride": 2, "padding": 1, "groups": 2}),
        ((4, 9, 8), {"padding": "same", "dilation": (2, 1)}),
    ],
)
def test_gradients(device, activation, shape, options, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    tensors = [t.requires_grad_() for t in layer(shape, 6, (3, 2), device, groups=options.get("groups", 1))]
    results = (
        ck.conv2d(*tensors, activation=activation, **options),
        ACTIVATIONS[activation](exact(*tensors, **options)),
    )
    ours, expected = (torch.autograd.grad(y.square().sum(), tensors, create_graph=True) for y in results)
    second = [torch.autograd.grad(first[0].square().sum(), tensors[1]) for first in (ours, expected)]
    for got, wanted in zip(ours + second[0], expected + second[1], strict=True):
        assert (got - wanted).norm() <= 1e-4 * wanted.norm()


def test_only_the_wanted_gradient_is_made(device):
    x, weight, bias = layer((1, 2, 5, 5), 3, 3, device)
    ck.conv2d(x, weight, bias.requires_grad_()).sum().backward()
    assert bias.grad.tolist() == [9, 9, 9]
    with pytest.raises(RuntimeError, match="out= doesn't support autograd"):
        ck.conv2d(x, weight, bias, out=torch.empty(1, 3, 3, 3, device=device))


def test_autocast(device):
    x, weight, bias = layer((1, 3, 8, 8), 4, 3, device)
    with torch.autocast(device, torch.bfloat16):
        result = ck.conv2d(x.bfloat16(), weight.requires_grad_(), bias)
    assert torch.equal(result, ck.conv2d(x.bfloat16(), weight.bfloat16(), bias.bfloat16()))
    result.sum().backward()
    assert weight.grad.dtype == torch.float32


@pytest.mark.parametrize("channels_last", [False, True])
def test_torch_compile(device, channels_last):
    def call(x, weight, bias, out):
        ck.conv2d(x, weight, stride=(2, 1), out=out, config=Config("gemm"))
        return ck.conv2d(x * 2, weight, bias, padding="same", activation="relu") + 1

    torch._dynamo.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for batch, size in ((2, 8), (5, 11)):
        tensors = layer((batch, 3, size, size), 4, 2, device, channels_last=channels_last)
        outs = [torch.empty(batch, 4, size // 2, size - 1, device=device) for _ in range(2)]
        result, expected = compiled(*tensors, outs[0]), call(*tensors, outs[1])
        assert torch.equal(result, expected)
        assert result.stride() == expected.stride()
        assert torch.equal(*outs)


def test_registration(device):
    tensors = [t.requires_grad_() for t in layer((2, 3, 8, 8), 4, 2, device, channels_last=True)]
    torch.library.opcheck(
        getattr(torch.ops, NAMESPACE).conv2d, (*tensors, [1, 1], None, [1, 1], 1, "silu", None)
    )


def test_out_may_be_the_input(device):
    x, weight, _ = layer((2, 4, 20, 20), 4, 3, device)
    expected = ck.conv2d(x, weight, padding=1)
    assert torch.equal(ck.conv2d(x, weight, padding=1, out=x), expected)


@pytest.mark.gpu
@each_algorithm
def test_graphs_and_streams(config, groups):
    def call(*tensors):
        return ck.conv2d(*tensors, groups=groups, config=config)

    sets = [layer((4, 8, 40, 40), 8, 5, "cuda", torch.bfloat16, groups=groups) for _ in range(4)]
    expected = [call(*tensors) for tensors in sets]
    assert all(map(torch.equal, engine.on_own_streams(call, sets), expected))
    assert torch.equal(engine.replayed(call, sets[0], sets[1]), expected[1])


@pytest.mark.gpu
@each_algorithm
def test_a_chain_of_calls_waits_for_each_result(config, groups):
    x, weight, _ = layer((16, 8, 64, 64), 8, 5, "cuda", torch.bfloat16, groups=groups)
    weight /= weight[0].numel() ** 0.5

    def chain(x, wait=lambda: None):
        for _ in range(8):
            x = ck.conv2d(x, weight, padding=2, groups=groups, config=config)
            wait()
        return x

    expected = chain(x, torch.cuda.synchronize)
    assert torch.equal(engine.replayed(chain, [torch.zeros_like(x)], [x]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("mib", [64, 1024])
def test_fft_scratch_memory_is_capped(mib):
    x, weight, _ = layer((24, 96, 256, 256), 96, 16, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = ck.conv2d(x, weight, config=Config("fft", scratch_mib=mib))
    # The allocator rounds each of the two up to 2 MiB.
    assert torch.cuda.max_memory_allocated() - before <= result.nbytes + (mib + 4) * 2**20
    torch.testing.assert_close(result[-1, :, -9:], exact(x[-1, :, -24:], weight).float(), rtol=0, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("config", "groups"), [*ALGORITHMS, (Config("stem"), 1)], ids=name)
@pytest.mark.parametrize("channels_last", [False, True])
def test_more_than_2_to_the_31_elements(config, groups, channels_last):
    engine.require_free_memory(24)
    image, weight, bias = layer((1, 8, 512, 512), 8, 3, "cuda", torch.bfloat16, channels_last, groups)
    x = image.new_empty_strided((1100, 8, 512, 512), (image.numel(), *image.stride()[1:])).zero_()
    x[-1] = image
    options = {"padding": 1, "groups": groups, "config": config}
    result = ck.conv2d(x, weight, bias, **options)
    torch.testing.assert_close(
        result[-1:], assert_convolution(image, weight, bias, **options), rtol=0.02, atol=0.02
    )
    assert (result[:-1:73] == bias.view(8, 1, 1)).all()
