"""The stem algorithm, which takes too few layers to share the others' tests."""

import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import cute_kernels as ck

from .. import engine
from ..layouts import assert_only_wrote, poisoned
from .data import ACTIVATIONS, DTYPES, Config, assert_convolution, each_layout, exact, layer, name, pairs

STEM = Config("stem")
each_product = pytest.mark.parametrize("config", [STEM, Config("stem", wgmma=False)], ids=name)


@each_product
@settings(max_examples=30)
@given(data=st.data())
def test_random_layers(device, config, data):
    draw = data.draw
    kernel, stride, dilation, padding = (draw(pairs(*span)) for span in ((1, 7), (1, 4), (1, 2), (0, 4)))
    size = [d * (k - 1) + more for d, k, more in zip(dilation, kernel, draw(pairs(1, 50)), strict=True)]
    inputs, outputs = (draw(st.sampled_from(sizes)) for sizes in ([1, 2, 3, 4, 8], [3, 8, 72]))
    torch.manual_seed(0)
    dtype, channels_last = draw(st.sampled_from(DTYPES[1:])), draw(st.booleans())
    tensors = layer((2, inputs, *size), outputs, kernel, device, dtype, channels_last)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "config": config}
    try:
        ck.explain(ck.conv2d, *tensors, **options, arch="sm_90a")
    except ValueError:
        reject()
    assert_convolution(*tensors, activation=draw(st.sampled_from([*ACTIVATIONS])), **options)


@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "options"),
    [
        ((2, 3, 21, 40), 40, 7, {"stride": 2, "padding": 3}),
        ((1, 3, 9, 18), 67, (2, 3), {"padding": "same"}),
        # More tiles than blocks, so that each block goes round its slots.
        pytest.param((600, 1, 4, 6), 4096, 3, {}, marks=pytest.mark.gpu),
    ],
)
def test_ragged_layers_write_nothing_beside_the_result(
    device, shape, outputs, kernel, options, channels_last
):
    tensors = layer(shape, outputs, kernel, device, torch.bfloat16, channels_last)
    like = ck.conv2d(*tensors, config=STEM, **options)
    out = poisoned([like.numel() + 4096], like.dtype, device).as_strided(like.shape, like.stride(), 2048)
    assert_only_wrote(assert_convolution(*tensors, config=STEM, out=out, **options))


@each_layout
@pytest.mark.parametrize(("kernel", "stride"), [(7, 2), (3, 1), (3, 4)])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_input_spoils_its_outputs_alone(device, bad, kernel, stride, channels_last):
    x, weight, bias = layer((3, 3, 24, 40), 8, kernel, device, torch.float16, channels_last)
    clean = ck.conv2d(x, weight, bias, stride, 3, config=STEM)
    x[1, 0, 0, 0] = x[1, 2, 23, 39] = x[1, 1, 9, 8] = x[1, 2, 17, 20] = x[1, 0, 5, 29] = bad
    result = ck.conv2d(x, weight, bias, stride, 3, config=STEM)
    depends = ~exact(x, weight, bias, stride, 3).isfinite()
    assert not result[depends].isfinite().any()
    assert torch.equal(result[~depends], clean[~depends])


@pytest.mark.gpu
@each_layout
def test_a_chain_of_calls_in_a_graph_waits_for_each_result(channels_last):
    x, weight, _ = layer((64, 4, 96, 96), 4, 3, "cuda", torch.bfloat16, channels_last)
    weight /= 6

    def chain(x):
        for _ in range(8):
            x = ck.conv2d(x, weight, padding=1, config=STEM)
        return x

    expected = x
    for _ in range(8):
        expected = assert_convolution(expected, weight, padding=1, config=STEM)
    assert torch.equal(engine.replayed(chain, [torch.zeros_like(x)], [x]), expected)
