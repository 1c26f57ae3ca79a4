import dataclasses
import functools
import importlib.util

import pytest
import torch
import torch.nn.functional as F

import cute_kernels as ck
from cute_kernels.workloads.conv1d import BackwardCase, Conv1dCase, UpdateCase, VarlenCase

CONTEST = [(1, 768, 512), (1, 1536, 2048), (1, 2560, 2048), (1, 2560, 4096)]
TUNED_ROWS = [Conv1dCase(*shape, 4, "fp32", "first", "none") for shape in CONTEST] + [
    Conv1dCase(1, 8192, 2048),
    Conv1dCase(8, 4096, 2048),
    Conv1dCase(8, 4096, 2048, layout="first"),
    Conv1dCase(32, 4096, 131, layout="first"),
]
TUNED = [
    *TUNED_ROWS,
    *(BackwardCase(**vars(case)) for case in TUNED_ROWS[3:]),
    *(VarlenCase(*shape) for shape in ((4, 8192, 2048), (64, 8192, 8192))),
    *(UpdateCase(batch, 8192, 1, layout=layout) for layout in ("first", "last") for batch in (1, 64, 256)),
]
# Kept out of every tuning table and of the sweeps behind the heuristics, which they put to the test.
UNTUNED = [
    Conv1dCase(1, 1792, 90),
    Conv1dCase(3, 5376, 1500, dtype="fp16"),
    Conv1dCase(2, 10240, 9000),
    Conv1dCase(4, 2048, 3000, 3, activation="none"),
    Conv1dCase(4, 3072, 1024, 8),
    Conv1dCase(2, 3328, 1111, dtype="fp32"),
    Conv1dCase(5, 1001, 2000),
    Conv1dCase(6, 1536, 1000, 2, "fp16", "first"),
    Conv1dCase(3, 5120, 2400, 7, layout="first"),
    Conv1dCase(2, 5120, 4099, layout="first"),
    Conv1dCase(7, 1536, 1026, 3, "fp32", "first"),
    BackwardCase(3, 5376, 1500, dtype="fp16"),
    BackwardCase(4, 2048, 3000, 3, activation="none"),
    BackwardCase(6, 3072, 1000, layout="first"),
    BackwardCase(2, 3328, 1111, dtype="fp32"),
    VarlenCase(3, 6144, 700),
    VarlenCase(200, 12288, 5000),
    VarlenCase(20, 4352, 6000, layout="first"),
    UpdateCase(7, 5376, 1, dtype="fp16", layout="first"),
    UpdateCase(100, 12288, 1),
    UpdateCase(900, 6144, 1, layout="first"),
    UpdateCase(48, 10240, 4),
    UpdateCase(150, 2048, 1, 3, "fp32"),
]
KINDS = {Conv1dCase: "forward", BackwardCase: "backward", VarlenCase: "varlen", UpdateCase: "update"}


def bar(case, row):
    if isinstance(case, UpdateCase):
        return 1.2 * row["floor_us"] + 0.7
    if case.layout == "first" and case.length % 8:
        return 1.3 * row["floor_us"]
    return 1.25 * row["floor_us"] if isinstance(case, BackwardCase) else 1.05 * row["floor_us"] + 0.5


def torch_rows(x, weight, bias, *options):
    y = F.conv1d(x, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))[..., : x.shape[2]]
    return F.silu(y) if options[-1] else y


def torch_update(x, states, weight, bias, activation, _, slots):
    joined = torch.cat([states[slots], x], 2)
    states[slots] = joined[..., x.shape[2] :]
    y = F.conv1d(joined, weight[:, None], bias, groups=len(weight))
    return F.silu(y) if activation else y


def peers(case):
    """torch, and the causal-conv1d package where it is installed and takes the case."""
    found = {Conv1dCase: {"torch": torch_rows}, UpdateCase: {"torch": torch_update}}.get(type(case), {})
    if (
        found
        and 2 <= case.width <= 4
        and case.channels % 8 == 0
        and importlib.util.find_spec("causal_conv1d")
    ):
        found["causal-conv1d"] = getattr(importlib.import_module("causal_conv1d"), type(case).op.__name__)
    return {name: functools.partial(launches, function) for name, function in found.items()}


def launches(function, cycle):
    return [functools.partial(function, *arguments) for arguments in cycle]


@pytest.mark.parametrize("case", TUNED + UNTUNED, ids=lambda case: f"{KINDS[type(case)]} {case}")
def test_kernels(recorder, case):
    group = f"causal_conv1d: {KINDS[type(case)]}{', not tuned on' * (case in UNTUNED)}"
    recorder.kernel(group, case, functools.partial(bar, case), peers(case))


@pytest.mark.parametrize(
    "interface", ["fn", "fn with final states", "varlen", "update", "update in place", "compiled"]
)
def test_host(recorder, interface):
    case = {"fn": Conv1dCase, "varlen": VarlenCase}.get(interface.split()[0], UpdateCase)(2, 64, 16)
    arguments = (dataclasses.replace(case, length=1) if isinstance(case, UpdateCase) else case).arguments(
        "cuda"
    )
    launch = {
        "fn with final states": functools.partial(
            ck.causal_conv1d_fn, *arguments[:3], return_final_states=True
        ),
        "update in place": functools.partial(ck.causal_conv1d_update, *arguments, out=arguments[0]),
        "compiled": functools.partial(torch.compile(ck.causal_conv1d_update, fullgraph=True), *arguments),
    }.get(interface, functools.partial(type(case).op, *arguments))
    # A further result is allowed another `x + x`.
    multiple = None if interface == "compiled" else 2 + ("final" in interface)
    recorder.host("causal_conv1d: host time per call", interface, launch, multiple)
