import functools

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime.timing import copies_to_evict_l2
from cute_kernels.workloads.gemv import CONTEST_SHAPES, UNTUNED_CASES, GemvCase


def cublas_bf16(cycle):
    """The same product on operands held in bf16."""
    m, half_k, batch = cycle[0][0].shape
    randn = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    return [
        functools.partial(torch.matmul, randn(batch, 1, 2 * half_k), randn(batch, m, 2 * half_k).mT)
        for _ in range(copies_to_evict_l2(4 * batch * m * half_k))
    ]


PEERS = {"cuBLAS bf16": cublas_bf16}


@pytest.mark.parametrize("scales", GemvCase.choices["scales"])
@pytest.mark.parametrize("shape", CONTEST_SHAPES, ids=str)
def test_tuned(recorder, shape, scales):
    recorder.kernel("gemv: tuned shapes", GemvCase(*shape, scales), lambda row: 1.05 * row["floor_us"], PEERS)


@pytest.mark.parametrize("case", UNTUNED_CASES, ids=str)
def test_untuned(recorder, case):
    recorder.kernel("gemv: shapes not tuned on", case, lambda row: 1.1 * row["floor_us"] + 1, PEERS)


@pytest.mark.parametrize("interface", ["eager", "eager with out and alpha", "torch.compile"])
def test_host(recorder, interface):
    arguments = GemvCase(128, 256, 1).arguments("cuda")
    call = torch.compile(ck.gemv, fullgraph=True) if interface == "torch.compile" else ck.gemv
    options = (
        {"out": ck.gemv(*arguments), "alpha": torch.ones(1, device="cuda")} if "out" in interface else {}
    )
    assert torch.equal(call(*arguments, **options), ck.gemv(*arguments))
    bar = None if interface == "torch.compile" else 2
    recorder.host("gemv: host time per call", interface, functools.partial(call, *arguments, **options), bar)
