"""After `precompile`, calls of the kinds that docs/deploying.md lists compile nothing."""

import dataclasses
import random

import pytest
import torch

import cute_kernels as ck
from cute_kernels.cli.ahead import kernels_of
from cute_kernels.kernels.gemv_nvfp4 import launch as gemv_launch
from cute_kernels.ops.conv1d_gradients import causal_conv1d_backward
from cute_kernels.runtime.device import TYPICAL_DEVICES
from cute_kernels.runtime.tables import table_path, write_entry

from .planning import planned_for

H100 = TYPICAL_DEVICES["sm_90a"]
CARDS = [
    H100,
    dataclasses.replace(H100, model="NVIDIA H200"),
    dataclasses.replace(H100, model="", sm_count=78),
]
FLOATS = (torch.bfloat16, torch.float32)


def size(most, multiple=1):
    return multiple * round((most / multiple) ** random.random())


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def maybe(value):
    return random.choice([value, None])


def weight(*shape):
    data, scales = (empty(*shape[:-1], shape[-1] // group, dtype=torch.uint8) for group in (2, 16))
    return ck.NVFP4Tensor(data, scales, torch.ones(()))


def ids(*shape):
    return empty(*shape, dtype=torch.int32)


def gemv():
    batch, k = size(64), size(20000, 16)
    a, b = weight(batch, size(200000 // batch), k), weight(batch, k)
    ck.gemv(a.data, b.data, a.scales, b.scales)


def linear():
    k = size(20000, 16)
    ck.linear(empty(size(64), k), weight(size(50000), k))


def quantize():
    ck.dequantize(ck.quantize(empty(size(8000), size(8000, 16))))


def grouped_linear():
    experts, k = size(64), size(4096, 16)
    ck.grouped_linear(empty(size(8000), k), weight(experts, size(4096), k), ids(experts + 1))


def moe_mlp():
    experts, hidden, inner, tokens, topk = (
        size(128),
        size(8192, 16),
        48 + size(2048, 16),
        size(2000),
        size(16),
    )
    gate_up, down = weight(experts, 2 * inner, hidden), weight(experts, hidden, inner)
    shares, activation = empty(tokens, topk, dtype=random.choice(FLOATS)), random.choice(["silu", "gelu"])
    ck.moe_mlp(empty(tokens, hidden), gate_up, down, ids(tokens, topk), shares, activation=activation)


def moe_dispatch():
    tokens = size(8000)
    scales = maybe(empty(tokens, size(64), dtype=random.choice([torch.uint8, torch.float32])))
    ck.moe_dispatch(empty(tokens, size(8192, 8)), ids(tokens, size(16)), size(512), scales=scales)


def moe_combine():
    tokens, hidden, topk, fp8 = size(8000), size(8192, 128), size(16), random.random() < 0.5
    ck.moe_combine(
        empty(9, hidden, dtype=torch.float8_e4m3fn if fp8 else torch.bfloat16),
        ids(tokens, topk),
        maybe(empty(tokens, topk, dtype=random.choice(FLOATS))),
        scales=empty(9, hidden // 128, dtype=torch.float32) if fp8 else None,
        residual=maybe(empty(tokens, hidden)),
    )


def rows(batch, channels, length):
    return random.choice([empty(batch, channels, length), empty(batch, length, channels).mT])


def filters():
    channels, width, dtype = size(8192, 32), random.choice([2, 3, 4]), random.choice(FLOATS)
    return channels, width, (empty(channels, width, dtype=dtype), maybe(empty(channels, dtype=dtype)))


def context(x, width):
    return random.choice(
        [(None, None), (ids(len(x), x.shape[2]), None), (None, rows(*x.shape[:2], width - 1))]
    )


def causal_conv1d():
    channels, width, taps = filters()
    x = rows(size(8), channels, size(8000))
    seq_idx, initial = context(x, width)
    ck.causal_conv1d_fn(x, *taps, seq_idx, initial, seq_idx is None and maybe(True), None, maybe("silu"))


def backward():
    channels, width, taps = filters()
    x = rows(size(8), channels, size(8000))
    causal_conv1d_backward(x, *taps, *context(x, width), torch.empty_like(x), bool(maybe(True)))


def causal_conv1d_varlen():
    channels, width, taps = filters()
    x, states = rows(1, channels, size(8000))[0], rows(300, channels, width - 1)
    ck.causal_conv1d_varlen(x, *taps, states, ids(1 + size(300)), activation=maybe("silu"))


def causal_conv1d_update():
    (channels, width, taps), batch = filters(), size(512)
    mode = random.choice([None, "cache_seqlens", "num_accepted_tokens"])
    length, positions = size(6), {mode: ids(batch)} if mode else {}
    states = rows(batch, channels, width - 1 + (length - 1 if mode else size(2) - 1))
    ck.causal_conv1d_update(empty(batch, length, channels).mT, states, *taps, maybe("silu"), **positions)


CALLS = {
    **{call.__name__: call for call in (gemv, linear, quantize, grouped_linear, moe_mlp, moe_dispatch)},
    **{
        call.__name__: call
        for call in (moe_combine, causal_conv1d, causal_conv1d_varlen, causal_conv1d_update)
    },
    "causal_conv1d_backward": backward,
}


@pytest.mark.parametrize("op", CALLS)
def test_random_calls_need_no_other_kernel(op):
    random.seed(0)
    covered = set(kernels_of([op], "sm_90a", ["bf16"]))
    for card in CARDS:
        with planned_for(card) as needed:
            for _ in range(100):
                CALLS[op]()
        assert needed
        assert not needed.keys() - covered


def test_a_user_table_is_covered(tuning_dir):
    family, config = gemv_launch.FAMILY, ck.GemvConfig(64, rows=2, unroll=3)
    problem = gemv_launch.Problem(100, 4096, 1, False, True)
    (spec,) = family.kernels(problem, config)
    assert spec not in kernels_of(["gemv"], "sm_90a", ["bf16"])
    write_entry(table_path(tuning_dir, family, CARDS[2]), family, CARDS[2], problem, config, 1.0)
    assert spec in kernels_of(["gemv"], "sm_90a", ["bf16"])
