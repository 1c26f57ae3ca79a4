"""Bad input, selection, gradients, graphs, streams and torch.compile, on one GPU."""

import functools

import pytest
import torch
from torch.utils import _pytree

import cute_kernels as ck
from cute_kernels.kernels.moe_combine.launch_dispatch import FAMILY
from cute_kernels.runtime.device import typical_device
from cute_kernels.runtime.ops import NAMESPACE
from cute_kernels.runtime.tables import table_path, write_entry

from .. import engine
from .data import Config, assert_sum, random_ids, terms_of


def inputs(device, tokens=6, hidden=16, dtype=torch.float32):
    x = torch.randn(tokens, hidden, device=device).to(dtype)
    return x, random_ids(tokens, 3, 5, device), torch.rand(tokens, 3, device=device)


def layer(x, ids, weights, config=None):
    d = ck.moe_dispatch(x, ids, 5, align=4, config=config)
    return ck.moe_combine(d.rows, d.slots, weights, residual=x, config=config)


@pytest.mark.parametrize(
    ("argument", "spoil", "error", "message"),
    [
        ("x", lambda t: t.double(), TypeError, "x's dtype must be"),
        ("x", lambda t: t[0], ValueError, r"x must have shape \(T, H\)"),
        ("x", lambda t: t[1:], ValueError, r"got \(5, 16\) and \(6, 3\)"),
        ("topk_ids", lambda t: t.float(), TypeError, "topk_ids's dtype"),
        ("topk_ids", lambda t: t.to("meta"), ValueError, "topk_ids must be on"),
        ("num_experts", lambda _: 0, ValueError, "num_experts must be a positive integer, got 0"),
        ("align", lambda _: 1.5, ValueError, "align must be a positive integer"),
        ("scales", lambda t: t[1:], ValueError, r"scales must have shape \(6, ...\)"),
        ("scales", lambda t: t.double(), TypeError, "scales's dtype"),
        (
            "config",
            lambda _: ck.GemvConfig(),
            ValueError,
            "config must be a .*moe_combine.config.KernelConfig",
        ),
    ],
)
def test_a_bad_argument_of_dispatch_is_named(device, argument, spoil, error, message):
    arguments = dict(zip(("x", "topk_ids", "scales"), inputs(device), strict=True), num_experts=5)
    ck.moe_dispatch(**arguments)
    with pytest.raises(error, match=message):
        ck.moe_dispatch(**{**arguments, argument: spoil(arguments.get(argument))})


@pytest.mark.parametrize(
    ("argument", "spoil", "error", "message"),
    [
        ("rows", lambda t: t.byte(), TypeError, "rows's dtype must be"),
        ("slots", lambda t: t[0], ValueError, r"slots \(T, topk\)"),
        ("topk_weights", lambda t: t[:, 1:], ValueError, r"topk_weights must have shape \(6, 3\)"),
        ("scales", lambda t: t[:, :3], ValueError, "a divisor of 16"),
        ("scales", lambda t: t.half(), TypeError, "scales's dtype"),
        ("residual", lambda t: t[1:], ValueError, r"residual must have shape \(6, 16\)"),
        ("out_dtype", lambda _: torch.float16, TypeError, "out's dtype must be torch.float16"),
        ("out_dtype", lambda _: "fp16", TypeError, "out_dtype must be"),
    ],
)
def test_a_bad_argument_of_combine_is_named_before_anything_is_written(
    device, argument, spoil, error, message
):
    arguments = dict(zip(("rows", "slots", "topk_weights"), inputs(device), strict=True))
    arguments |= {name: torch.full((6, 16), 7.0, device=device) for name in ("scales", "residual", "out")}
    with pytest.raises(error, match=message):
        ck.moe_combine(**{**arguments, argument: spoil(arguments.get(argument))})
    assert (arguments["out"] == 7).all()


@pytest.mark.parametrize(
    ("topk", "experts", "config", "message"),
    [
        (2, 8, Config(133, 32), "must all be resident"),
        (33, 64, None, "topk of up to 32"),
        (2, 5000, None, "4096"),
    ],
)
def test_what_no_gpu_can_run(topk, experts, config, message):
    x, ids = torch.empty(4, 8, device="meta"), torch.empty(4, topk, dtype=torch.int32, device="meta")
    with pytest.raises(ValueError, match=message):
        ck.explain(ck.moe_dispatch, x, ids, experts, config=config, arch="sm_90a")


@pytest.mark.parametrize(("entry", "served"), [(4, [0, 1, 4]), (16, [9, 16]), (8192, [4097, 70000])])
def test_token_counts_round_up_to_a_table_entry(tuning_dir, entry, served):
    def explained(tokens, **options):
        return ck.explain(ck.moe_dispatch, *inputs("cpu", tokens)[:2], 5, arch="sm_90a", **options)

    device, problem = (
        typical_device("sm_90a"),
        ck.ops.explain.request_of(ck.moe_dispatch, *inputs("cpu", entry)[:2], 5).problem,
    )
    write_entry(table_path(tuning_dir, FAMILY, device), FAMILY, device, problem, Config(7, 3), 1.0)
    assert {explained(tokens).config for tokens in served} == {Config(7, 3)}
    assert (explained(5).source, explained(entry, config=Config()).source) == ("heuristic", "override")


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["eager", "graph", "torch.compile"])
def test_an_override_reaches_the_launch(path, tmp_path):
    call = functools.partial(layer, *inputs("cuda"), Config(7, 3))
    if path == "graph":
        call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        call = graph.replay
    elif path == "torch.compile":
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    launches = [(e["args"]["grid"], e["args"]["block"]) for e in engine.launched_kernels(call, tmp_path)]
    assert launches == [([7, 1, 1], [96, 1, 1])] * 2


@pytest.mark.gpu
def test_a_decode_sized_dispatch_is_one_launch(tmp_path):
    x, ids = torch.randn(256, 7168, device="cuda").bfloat16(), random_ids(256, 8, 256, "cuda", torch.int64)
    assert len(engine.launched_kernels(lambda: ck.moe_dispatch(x, ids, 256), tmp_path)) == 1


def test_the_result_is_a_pytree(device):
    d = ck.moe_dispatch(*inputs(device)[:2], 5)
    assert torch.equal(_pytree.tree_map(torch.clone, d).slots, d.slots)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients(device, compiled):
    x, ids, weights = inputs(device)
    weights = weights.where((ids >= 0) & (ids < 5), torch.nan)
    tensors = x.requires_grad_(), weights.requires_grad_()
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    own = torch.arange(6, device=device)[:, None].where((ids >= 0) & (ids < 5), -1)
    results = call(x, ids, weights), terms_of(x, own, weights, residual=x).sum(1)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), tensors) for y in results))


def test_gap_rows_get_a_gradient_of_zero_and_shared_rows_a_sum(device):
    rows = torch.full((4, 2), torch.nan, device=device, requires_grad=True)
    ck.moe_combine(rows, torch.tensor([[2, 2], [0, 2], [-1, 9]], device=device)).sum().backward()
    assert rows.grad.tolist() == [[1, 1], [0, 0], [3, 3], [0, 0]]


def test_a_shared_rows_gradient_is_summed_in_fp32(device):
    rows = torch.ones(1, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    slots, weights = (torch.tensor([row], device=device) for row in ([0, 0, 0], [256.0, 1, 1]))
    ck.moe_combine(rows, slots, weights).sum().backward()
    assert rows.grad.item() == 258


def test_scales_have_a_gradient_in_dispatch_and_refuse_one_in_combine(device):
    x, ids, _ = inputs(device)
    d = ck.moe_dispatch(x, ids, 5, scales=(scales := torch.ones(6, device=device, requires_grad=True)))
    (gradient,) = torch.autograd.grad(d.scales, scales, torch.ones_like(d.scales), retain_graph=True)
    assert torch.equal(gradient, (d.slots >= 0).sum(1).float())
    with pytest.raises(RuntimeError, match="scales has no backward"):
        ck.moe_combine(d.rows.detach(), d.slots, scales=d.scales).sum().backward()


def test_torch_compile(device):
    torch._dynamo.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (6, 41):
        tensors = inputs(device, tokens)
        assert torch.equal(compiled(*tensors), layer(*tensors))


def test_registration(device):
    (x, ids, weights), ops = inputs(device), getattr(torch.ops, NAMESPACE)
    torch.library.opcheck(ops.moe_dispatch, (x.requires_grad_(), ids.clamp(0, 4), None, 5, 1, None))
    torch.library.opcheck(
        ops.moe_combine, (x, ids, weights.requires_grad_(), None, None, torch.float16, None)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("config", [None, Config(count_first=True), Config(scatter_warps=4)], ids=str)
def test_graphs_and_streams(config):
    call, sets = (
        functools.partial(layer, config=config),
        [inputs("cuda", 300, 2048, torch.bfloat16) for _ in range(4)],
    )
    expected = [call(*tensors) for tensors in sets]
    assert all(map(torch.equal, engine.on_own_streams(call, sets), expected))
    assert torch.equal(engine.replayed(call, sets[0], sets[1]), expected[1])


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    engine.require_free_memory(10)
    x, ids, weights = inputs("cuda", 70000, 16384, torch.bfloat16)
    ids.clamp_(0, 4)
    x = x.to(torch.float8_e4m3fn)
    d = ck.moe_dispatch(x, ids, 5)
    own = torch.arange(90, device="cuda")[:, None].expand(90, 3)
    assert_sum(ck.moe_combine(d.rows, d.slots, weights)[-90:], terms_of(x[-90:], own, weights[-90:]))
