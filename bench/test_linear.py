import functools

import pytest
import torch

import cute_kernels as ck
from cute_kernels.kernels.floor.launch import floor_us
from cute_kernels.workloads.linear import TUNED_LAYERS, UNTUNED_LAYERS, LinearCase

from .linear_peers import cublas_bf16, fp4_peers

CUBLAS = "cuBLAS bf16"


def bar(case, row):
    """None where it depends on peers that aren't installed."""
    if case.tokens == 1:
        return 1.1 * row["floor_us"] + 1.5
    if case.tokens > 64:
        return 1.25 * (row["peers_us"][CUBLAS] + floor_us(case.n * case.k * 9 // 16, 2 * case.n * case.k))
    best = min((time for name, time in row["peers_us"].items() if name != CUBLAS), default=None)
    return best and (best / 1.1 if case.tokens <= 16 else best * 1.15)


def record(recorder, group, case):
    peers = {CUBLAS: cublas_bf16, **(fp4_peers(case) if case.tokens <= 64 else {})}
    recorder.kernel(f"linear: {group}", case, functools.partial(bar, case), peers)


@pytest.mark.parametrize("tokens", [1, 8, 16, 32, 64, 256, 2048])
@pytest.mark.parametrize("layer", TUNED_LAYERS, ids=str)
def test_tuned(recorder, layer, tokens):
    record(recorder, "tuned layers", LinearCase(tokens, *layer))


@pytest.mark.parametrize("tokens", [1, 12, 48])
@pytest.mark.parametrize("layer", UNTUNED_LAYERS, ids=str)
def test_untuned(recorder, layer, tokens):
    record(recorder, "layers not tuned on", LinearCase(tokens, *layer))


@pytest.mark.parametrize("tokens", [1, 16])
def test_fp16(recorder, tokens):
    case = LinearCase(tokens, *TUNED_LAYERS[2], "fp16")
    recorder.kernel("linear: fp16", case, functools.partial(bar, case))


@pytest.mark.parametrize(
    ("interface", "tokens"), [("eager", 1), ("eager", 16), ("eager", 64), ("module", 1), ("torch.compile", 1)]
)
def test_host(recorder, interface, tokens):
    x, weight = LinearCase(tokens, 256, 512).arguments("cuda")
    call = ck.nn.NVFP4Linear(weight) if interface == "module" else lambda x: ck.linear(x, weight)
    call = torch.compile(call, fullgraph=True) if interface == "torch.compile" else call
    assert torch.equal(call(x), ck.linear(x, weight))
    # A second launch and its scratch tensor are each allowed another `x + x`.
    multiple = 2 + 2 * ck.explain(ck.linear, x, weight).config.wgmma if interface == "eager" else None
    recorder.host(
        "linear: host time per call", f"{interface}, tokens={tokens}", functools.partial(call, x), multiple
    )
