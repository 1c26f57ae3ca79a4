import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.kernels.conv2d import launch
from cute_kernels.runtime.device import cuda_device

from ..layouts import assert_only_wrote, embedded, poisoned, views
from .data import (
    ACTIVATIONS,
    DENSE,
    DEPTHWISE,
    DTYPES,
    Config,
    assert_convolution,
    each_layout,
    exact,
    layer,
    name,
    pairs,
    relative_errors,
    skip_unless_legal,
)

# With the groups that a layer of 8 channels needs for it.
each_algorithm = pytest.mark.parametrize(
    ("config", "groups"), [*((c, 1) for c in DENSE), *((c, 8) for c in DEPTHWISE[:2])], ids=name
)


@pytest.mark.parametrize("config", [*DENSE, *DEPTHWISE[:2]], ids=name)
@settings(max_examples=30)
@given(data=st.data())
def test_random_layers(device, config, data):
    draw, algorithm = data.draw, config.algorithm
    dtype = draw(st.sampled_from(DTYPES[algorithm == "toeplitz" :]))
    plain = algorithm in ("fft", "toeplitz")
    stride, dilation = (draw(pairs(1, 1 if plain else most)) for most in (3, 2))
    kernel = draw(pairs(1, 13 if plain else 5))
    if algorithm in ("depthwise", "toeplitz"):
        groups, inputs, outputs = draw(st.sampled_from([1, 3, 8, 20, 40])), 1, 1
    else:
        groups = 1 if algorithm == "fft" else draw(st.sampled_from([1, 1, 2, 3]))
        inputs, outputs = (
            draw(st.sampled_from(sizes)) for sizes in ([1, 2, 3, 4, 5, 8, 24], [1, 3, 5, 8, 72])
        )
    padding = draw(st.one_of(pairs(0, 4), st.just("valid"), st.just("same" if stride == (1, 1) else 1)))
    size = [d * (k - 1) + more for d, k, more in zip(dilation, kernel, draw(pairs(1, 24)), strict=True)]
    shape = (*draw(st.sampled_from([(), (1,), (3,)])), groups * inputs, *size)
    torch.manual_seed(0)
    x, weight, bias = layer(shape, groups * outputs, kernel, device, dtype, draw(st.booleans()), groups)
    assert_convolution(
        x,
        weight,
        draw(st.sampled_from([bias, None])),
        activation=draw(st.sampled_from([None, *ACTIVATIONS])),
        config=config,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )


@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=name)
@pytest.mark.parametrize(
    ("config", "shape", "outputs", "kernel", "options"),
    [
        (Config("gemm"), (2, 3, 20, 22), 40, 7, {"stride": 2, "padding": 3}),
        (Config("gemm", warps=12), (2, 5, 9, 7), 70, (2, 3), {"padding": "same"}),
        (Config("gemm", wgmma=False), (1, 16, 9, 8), 16, 3, {"padding": 1, "groups": 2, "dilation": 2}),
        (Config("gemm"), (1, 1, 6, 8), 3, (6, 8), {}),
        (Config("cudnn"), (2, 5, 9, 7), 3, 3, {"activation": "relu"}),
        (Config("cudnn", transpose=True), (3, 24, 6, 10), 40, (2, 3), {"padding": "same"}),
        (Config("cudnn", transpose=True), (2, 64, 8, 12), 6, 3, {"padding": 1, "groups": 2}),
        (Config("fft", 16), (2, 5, 20, 23), 3, (4, 5), {"padding": "same"}),
        (Config("fft", 32), (1, 3, 32, 32), 70, 32, {}),
        (Config("fft", 64), (1, 1, 70, 9), 5, (9, 2), {"padding": 1}),
        (Config("depthwise"), (2, 5, 19, 17), 5, 3, {"stride": 2, "padding": 1, "groups": 5}),
        (Config("depthwise", 32, 16, 8), (1, 24, 34, 6), 24, (2, 5), {"padding": "same", "groups": 24}),
        (Config("toeplitz", 32, 16, 8), (1, 24, 28, 34), 24, 7, {"padding": 3, "groups": 24}),
        (Config("toeplitz"), (1, 3, 17, 18), 3, 31, {"padding": 15, "groups": 3}),
    ],
    ids=name,
)
def test_ragged_layers(device, config, shape, outputs, kernel, options, dtype, channels_last):
    skip_unless_legal(config, dtype)
    tensors = layer(shape, outputs, kernel, device, dtype, channels_last, options.get("groups", 1))
    assert_convolution(*tensors, config=config, **options)


@pytest.mark.parametrize("config", [None, *DENSE], ids=name)
@pytest.mark.parametrize(
    ("size", "kernel", "channels", "batch"),
    [(32, 4, 16, 1), (32, 4, 16, 2), (64, 4, 32, 1), (64, 8, 32, 2), (128, 8, 64, 1)],
)
def test_contest_sizes(device, config, size, kernel, channels, batch):
    x, weight, _ = layer((batch, channels, size, size), channels, kernel, device)
    assert (relative_errors(ck.conv2d(x, weight, config=config), exact(x, weight)) <= 1e-5).all()


@pytest.mark.gpu
@each_layout
@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "options", "dtype"),
    [
        ((2, 3, 64, 64), 200, 7, {"stride": 2, "padding": 3}, torch.bfloat16),
        ((2, 40, 14, 14), 136, 3, {"padding": 1}, torch.float32),
        ((2, 40, 36, 36), 40, 5, {"padding": 2, "groups": 40}, torch.float16),
        ((2, 40, 36, 36), 40, 3, {"padding": 1, "groups": 40}, torch.float32),
    ],
    ids=["stem", "dense", "depthwise", "depthwise-fp32"],
)
def test_every_candidate(shape, outputs, kernel, options, dtype, channels_last):
    tensors = layer(shape, outputs, kernel, "cuda", dtype, channels_last, options.get("groups", 1))
    problem = ck.ops.explain.request_of(ck.conv2d, *tensors, **options).problem
    for config in launch.FAMILY.candidates(problem, cuda_device(0)):
        assert_convolution(*tensors, config=config, **options).fill_(torch.nan)


@pytest.fixture
def tf32_allowed(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    yield
    assert torch.backends.cudnn.allow_tf32
    assert torch.backends.cuda.matmul.allow_tf32


@pytest.mark.gpu
@pytest.mark.usefixtures("tf32_allowed")
@each_layout
@pytest.mark.parametrize("config", DENSE, ids=name)
@pytest.mark.parametrize(("channels", "kernel"), [(512, 3), (64, 5), (128, 16)])
@pytest.mark.parametrize("positive", [False, True])
def test_long_fp32_sums_keep_their_accuracy_whatever_torch_allows(
    config, channels, kernel, positive, channels_last
):
    x, weight, _ = layer((4, channels, 28, 28), 64, kernel, "cuda", channels_last=channels_last)
    x, weight = (x.abs(), weight.abs()) if positive else (x, weight)
    assert (relative_errors(ck.conv2d(x, weight, config=config), exact(x, weight)) <= 1e-5).all()


@each_algorithm
@pytest.mark.parametrize("weight_scale", [1e-4, 1e4])
def test_each_image_has_fp32_accuracy_over_the_whole_range(device, config, groups, weight_scale):
    skip_unless_legal(config, torch.float32)
    x, weight, _ = layer((4, 8, 20, 20), 8, 6, device, groups=groups)
    x *= torch.tensor([1e-28, 1e31, 1, 1e-12], device=device).view(4, 1, 1, 1)
    result = ck.conv2d(x, weight * weight_scale, groups=groups, config=config)
    assert (relative_errors(result, exact(x, weight * weight_scale, groups=groups)) <= 1e-5).all()


@each_algorithm
@each_layout
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=name)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_input_spoils_its_outputs_and_no_other_image(
    device, config, groups, bad, dtype, channels_last
):
    skip_unless_legal(config, dtype)
    x, weight, bias = layer((3, 8, 18, 18), 8, 5, device, dtype, channels_last, groups)
    clean = ck.conv2d(x, weight, bias, padding=2, groups=groups, config=config)
    x[1, 0, 0, 0] = x[1, 7, 17, 17] = x[1, 3, 9, 8] = bad
    result = ck.conv2d(x, weight, bias, padding=2, groups=groups, config=config)
    depends = ~exact(x, weight, bias, padding=2, groups=groups).isfinite()
    assert not result[depends].isfinite().any()
    assert torch.equal(result[0::2], clean[0::2])
    if config.algorithm in ("gemm", "depthwise"):
        assert torch.equal(result[~depends], clean[~depends])


@pytest.mark.parametrize("config", [Config("gemm"), Config("depthwise")], ids=name)
@each_layout
def test_columns_between_strides_reach_no_result(device, config, channels_last):
    groups = 3 if config.algorithm == "depthwise" else 1
    x, weight, _ = layer((1, 3, 16, 16), 3, 3, device, torch.bfloat16, channels_last, groups)
    x[..., 3::4] = x[..., 3::4, :] = torch.nan
    assert assert_convolution(x, weight, config=config, stride=4, groups=groups).isfinite().all()


@each_algorithm
@pytest.mark.parametrize("activation", ["relu", "silu", "gelu"])
def test_activations_pass_nan_on(device, config, groups, activation):
    x, weight, bias = layer((1, 8, 12, 12), 8, 3, device, torch.float16, groups=groups)
    bias[:3] = torch.tensor([torch.nan, 300, -300])
    result = ck.conv2d(x, weight, bias, groups=groups, activation=activation, config=config)
    expected = ACTIVATIONS[activation](exact(x, weight, bias, groups=groups)).half()
    torch.testing.assert_close(result, expected, rtol=2e-3, atol=2e-2, equal_nan=True)


@each_algorithm
@settings(max_examples=8)
@given(layouts=st.tuples(views, views, views, views))
def test_any_view(device, config, groups, layouts):
    torch.manual_seed(0)
    tensors = (*layer((2, 8, 10, 12), 8, 3, device, torch.float16, groups=groups), torch.zeros(2, 8, 8, 10))
    *inputs, out = (
        embedded(t.to(device, torch.float16), **view) for t, view in zip(tensors, layouts, strict=True)
    )
    assert assert_convolution(*inputs, config=config, groups=groups, out=out) is out
    assert_only_wrote(out)


@each_algorithm
@each_layout
def test_out_is_written_in_place_and_nothing_beside_it(device, config, groups, channels_last):
    x, weight, bias = layer((3, 8, 11, 13), 8, 3, device, torch.bfloat16, channels_last, groups)
    like = ck.conv2d(x, weight, bias, groups=groups, config=config)
    out = poisoned([like.numel() + 4096], like.dtype, device).as_strided(like.shape, like.stride(), 2048)
    assert torch.equal(ck.conv2d(x, weight, bias, groups=groups, config=config, out=out), like)
    assert_only_wrote(out)


@pytest.mark.parametrize("shape", [(2, 4, 6, 6), (4, 6, 6)], ids=["batched", "unbatched"])
@each_layout
def test_the_result_has_the_inputs_memory_format_and_not_the_weights(device, shape, channels_last):
    x, weight, _ = layer(shape, 4, 3, device, channels_last=channels_last)
    for filters in (weight, weight.contiguous(memory_format=torch.channels_last)):
        result = assert_convolution(x, filters)
        assert (result.movedim(-3, -1) if channels_last else result).is_contiguous()


@each_algorithm
def test_a_weight_changed_in_place_is_read_again(device, config, groups):
    x, weight, _ = layer((1, 8, 12, 12), 8, 5, device, torch.bfloat16, groups=groups)
    assert_convolution(x, weight, config=config, groups=groups)
    weight.data.normal_()
    assert_convolution(x, weight, config=config, groups=groups)


@pytest.mark.sanitize
@settings(max_examples=6)
@given(scratch_mib=st.integers(1, 3), outputs=st.sampled_from([9, 50]), batch=st.sampled_from([1, 5]))
def test_fft_in_chunks_gives_the_same_bits(device, scratch_mib, outputs, batch):
    assume(outputs * batch > 9)
    tensors = layer((batch, 10, 40, 40), outputs, 9, device)
    result = assert_convolution(*tensors, config=Config("fft", 32, scratch_mib=scratch_mib))
    assert torch.equal(result, ck.conv2d(*tensors, config=Config("fft", 32)))


def test_every_tap_in_the_padding(device):
    tensors = layer((1, 6, 12, 1), 3, 1, device, channels_last=True, groups=3)
    assert_convolution(*tensors, stride=2, padding=(0, 1), dilation=(1, 2), groups=3)


def test_empty_tensors(device):
    x, weight, bias = layer((2, 3, 5, 5), 4, 3, device)
    assert ck.conv2d(x[:0], weight, bias).shape == (0, 4, 3, 3)
    assert ck.conv2d(x, weight[:0], bias[:0]).shape == (2, 0, 3, 3)
    assert torch.equal(ck.conv2d(x[:, :0], weight[:, :0]), torch.zeros(2, 4, 3, 3, device=device))
    only_padding = ck.conv2d(x[:, :, :0], weight, bias, padding=2, activation="relu")
    assert torch.equal(only_padding, bias.relu().view(4, 1, 1).expand(2, 4, 2, 7))
