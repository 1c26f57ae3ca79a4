"""Graphs, streams, torch.compile, memory and very large inputs."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import cute_kernels as ck
from cute_kernels.kernels.gemv_nvfp4.launch import FAMILY
from cute_kernels.runtime.device import cuda_device
from cute_kernels.runtime.ops import NAMESPACE
from cute_kernels.runtime.tables import table_path, write_entry

from .. import engine, layouts
from .data import FORMS, assert_product, in_form, operands

gemv32 = functools.partial(ck.gemv, out_dtype=torch.float32)


@pytest.mark.parametrize("form", ["batch first", "swizzled"])
def test_torch_compile(device, form):
    def model(a, b, sfa, sfb, alpha, out):
        ck.gemv(a, b, sfa, sfb, alpha=alpha, out=out)
        a, sfa = a.view(torch.float4_e2m1fn_x2), sfa.view(torch.float8_e4m3fn)
        return -ck.gemv(a, b, sfa, sfb, alpha=-0.5, out_dtype=torch.float32, config=ck.GemvConfig(rows=2))

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    for m, batch in [(130, 2), (260, 3), (300, 5)]:
        inputs = operands(m, 96, batch, device)
        arguments = in_form(form, *inputs)
        out = torch.zeros_like(gemv32(*arguments))
        assert_product(compiled(*arguments, torch.full((batch,), 2.0, device=device), out), *inputs, 0.5)
        assert_product(out, *inputs, 2.0)


def test_ops_pass_opcheck(device):
    inputs = in_form("cutlass", *operands(8, 64, 2, device))
    ops = getattr(torch.ops, NAMESPACE)
    results = torch.library.opcheck(ops.gemv, (*inputs, None, 1.0, torch.float32, None))
    assert set(results.values()) == {"SUCCESS"}
    results = torch.library.opcheck(ops.gemv_out, (*inputs, None, gemv32(*inputs), 1.0, torch.float32, None))
    assert set(results.values()) == {"SUCCESS"}


def test_tracing_records_the_op(device):
    traced = make_fx(lambda *inputs: gemv32(*inputs))(*operands(8, 64, 2, device))
    inputs = operands(8, 64, 2, device)
    assert_product(traced(*inputs), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_graph_replays_on_new_data(warm):
    # No other test uses this config, so that a cold call loads its kernel during the capture.
    call = functools.partial(
        gemv32, config=ck.GemvConfig(threads_per_row=16, block_threads=32 if warm else 64)
    )
    old, new = operands(200, 512, 2, "cuda"), operands(200, 512, 2, "cuda")
    if warm:
        call(*old)
    assert_product(engine.replayed(call, old, new), *new)


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [False, True])
def test_reads_what_the_launch_before_wrote(graph):
    """Each launch overlaps the one before, whose result is its vector."""
    a, b, sfa, sfb = operands(2048, 8192, 1, "cuda")
    sfa, sfb = sfa & 0x3F, sfb & 0x3F

    def chain(b, settle=lambda: None):
        buffers = [torch.ones(1, 2048, dtype=torch.float16, device="cuda") for _ in range(2)]
        buffers[0].view(torch.uint8).copy_(b)
        for i in range(100):
            ck.gemv(a, buffers[i % 2].view(torch.uint8), sfa, sfb, out=buffers[1 - i % 2])
            settle()
        return buffers[0]

    expected = chain(b, torch.cuda.synchronize)
    assert expected.unique().numel() > 100
    assert torch.equal(engine.replayed(chain, [b.clone()], [b]) if graph else chain(b), expected)


@pytest.mark.gpu
def test_threads_and_streams():
    input_sets = [operands(300 + i, 2048, 2, "cuda") for i in range(4)]
    for result, inputs in zip(engine.on_own_streams(gemv32, input_sets), input_sets, strict=True):
        assert_product(result, *inputs)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_other_than_the_current_one():
    inputs = operands(100, 256, 2, "cuda:1")
    assert_product(gemv32(*inputs), *inputs)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("k", [48, 256])
def test_allocates_only_its_output_and_never_syncs(form, k):
    arguments = in_form(form, *operands(130, k, 3, "cuda"))
    out = ck.gemv(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert engine.allocations(lambda: ck.gemv(*arguments, alpha=0.5)) == 1
        assert engine.allocations(lambda: ck.gemv(*arguments, out=out)) == 0
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["eager", "compiled", "table"])
def test_chosen_config_reaches_the_launch(path, tmp_path, tuning_dir):
    inputs = operands(100, 4096, 1, "cuda")
    config = ck.GemvConfig(threads_per_row=96, rows=2, block_threads=192)
    ck.gemv(*inputs)
    if path == "table":
        gpu, problem = cuda_device(0), FAMILY.problem_type(100, 4096, 1, swizzled=False, aligned=True)
        write_entry(table_path(tuning_dir, FAMILY, gpu), FAMILY, gpu, problem, config, 1.0)
        assert ck.explain(ck.gemv, *inputs).source == "table"
        config = None
    gemv = torch.compile(ck.gemv, fullgraph=True) if path == "compiled" else ck.gemv
    (kernel,) = engine.launched_kernels(lambda: gemv(*inputs, config=config), tmp_path)
    assert (kernel["args"]["grid"], kernel["args"]["block"]) == ([25, 1, 1], [192, 1, 1])


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("form", ["batch first", "swizzled"])
@pytest.mark.parametrize("k", [2096, 4160])
@pytest.mark.parametrize(
    "config",
    [(1, 1, 1, 32), (8, 8, 2, 64), (32, 2, 4, 128), (96, 4, 1, 192), (256, 8, 1, 256), (1024, 1, 2, 1024)],
    ids=str,
)
def test_every_kind_of_config(config, k, form):
    inputs = operands(171, k, 2, "cuda")
    assert_product(gemv32(*in_form(form, *inputs), config=ck.GemvConfig(*config)), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "batch", "form"), [(2**20 + 128, 1, "batch first"), (2**18 + 128, 5, "swizzled")]
)
def test_offsets_past_4_gib(m, batch, form):
    engine.require_free_memory(12)
    a, b, sfa, sfb = operands(m, 8192, batch, "cuda")
    result = gemv32(*in_form(form, a, b, sfa, sfb))
    result = result if result.dim() == 2 else result[:, 0].T
    rows = torch.cat([torch.arange(0, m, 4099), torch.arange(m - 200, m)])
    assert_product(result[:, rows], a[:, rows], b, sfa[:, rows], sfb)


@pytest.mark.gpu
def test_row_stride_past_4_gib():
    engine.require_free_memory(5)
    a, b, sfa, sfb = operands(2, 64, 1, "cuda")
    far = layouts.poisoned([2**32 + 64], torch.uint8, "cuda").as_strided(a.shape, (0, 2**32 + 16, 1)).copy_(a)
    assert_product(gemv32(far, b, sfa, sfb), a, b, sfa, sfb)
