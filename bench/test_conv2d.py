import functools

import pytest
import torch
import torch.nn.functional as F

import cute_kernels as ck
from cute_kernels.workloads.conv2d import (
    CONTEST_CASES,
    WEAK_LAYERS,
    WIDE_LAYERS,
    Conv2dCase,
    contest_case,
    depthwise_case,
    in_both_layouts,
)

from .timm_layers import timm_layers

NEVER_SLOWER = 0.97
# Kept out of the tuning table and of the sweeps behind the cost estimates, which they put to the test.
UNTUNED_CASES = [
    contest_case(200, 11, 48, 3),
    contest_case(96, 21, 192, 2),
    contest_case(512, 25, 32, 1),
    Conv2dCase(16, 96, 160, 40, 40, 3, 1, 1, dtype="fp32"),
    depthwise_case(8, 96, 80, 9, dtype="fp32"),
    *in_both_layouts(
        [
            Conv2dCase(5, 3, 48, 640, 384, 6, 2, 2, dtype="fp16"),
            Conv2dCase(1, 3, 1024, 336, 336, 14, 14),
            Conv2dCase(2, 4, 320, 128, 128, 3, 1, 1, dtype="fp16"),
            Conv2dCase(12, 160, 320, 38, 38, 3, 1, 1),
            Conv2dCase(20, 384, 96, 30, 30, 1, dtype="fp16"),
            depthwise_case(12, 320, 20, 5),
            depthwise_case(6, 160, 64, 17, dtype="fp16"),
            depthwise_case(24, 144, 75, 3, 2),
        ]
    ),
]


@pytest.fixture(autouse=True)
def _autotuned_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def cudnn(tf32, cycle):
    torch.backends.cudnn.allow_tf32 = tf32  # Ours doesn't read it, and the fixture restores it.
    return [functools.partial(F.conv2d, *arguments) for arguments in cycle]


def record(recorder, group, case, speedup, against="cuDNN"):
    names = [against] if group == "GPU MODE's problem" or case.dtype != "fp32" else ["cuDNN", "cuDNN TF32"]
    peers = {name: functools.partial(cudnn, name.endswith("TF32")) for name in names}
    recorder.kernel(f"conv2d: {group}", case, lambda row: row["peers_us"][against] / speedup, peers)


@pytest.mark.parametrize(("case", "speedup"), list(zip(CONTEST_CASES, (1, 2, 3.3, 6), strict=True)), ids=str)
def test_contest(recorder, case, speedup):
    arguments = case.arguments("cuda")
    exact, _ = case.expected(*arguments)
    assert ((case.run(arguments) - exact).flatten(1).norm(dim=1) <= 1e-5 * exact.flatten(1).norm(dim=1)).all()
    record(recorder, "GPU MODE's problem", case, speedup, "cuDNN TF32")


@pytest.mark.parametrize(
    ("case", "speedup"),
    [
        (case, speedup)
        for layer, speedup in zip(
            WEAK_LAYERS + WIDE_LAYERS, (2, 3, 2, 5, NEVER_SLOWER, NEVER_SLOWER), strict=True
        )
        for case in in_both_layouts([layer])
    ],
    ids=str,
)
def test_layers(recorder, case, speedup):
    record(recorder, "layers of real models", case, speedup)


@pytest.mark.parametrize("case", in_both_layouts(timm_layers()), ids=str)
def test_timm(recorder, case):
    record(recorder, "ConvNeXt-T, ResNet-50 and ViT-B", case, NEVER_SLOWER)


@pytest.mark.parametrize("case", UNTUNED_CASES, ids=str)
def test_untuned(recorder, case):
    record(recorder, "layers not tuned on", case, NEVER_SLOWER)


# Each further launch or scratch tensor is allowed another `x + x`.
@pytest.mark.parametrize(
    ("algorithm", "multiple"), [("toeplitz", 2), ("gemm", 4), ("stem", 4), ("fft", 6), ("cudnn", None)]
)
def test_host(recorder, algorithm, multiple):
    arguments = Conv2dCase(1, 8, 8, 16, 16, 3, groups=8 if algorithm == "toeplitz" else 1).arguments("cuda")
    config = ck.Conv2dConfig(algorithm)
    recorder.host(
        "conv2d: host time per call",
        f"eager, {algorithm}",
        lambda: ck.conv2d(*arguments, config=config),
        multiple,
    )


@pytest.mark.parametrize("interface", ["F.conv2d", "module", "torch.compile"])
def test_host_of_interfaces(recorder, interface):
    module = ck.nn.Conv2d(8, 8, 7, padding=3, groups=8, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(1, 8, 16, 16, device="cuda").bfloat16()
    calls = {
        "F.conv2d": lambda x: F.conv2d(x, module.weight, module.bias, 1, 3, 1, 8),
        "module": module,
        "torch.compile": torch.compile(module, fullgraph=True),
    }
    with torch.no_grad():
        recorder.host(
            "conv2d: host time per call", f"{interface}, depthwise", functools.partial(calls[interface], x)
        )
