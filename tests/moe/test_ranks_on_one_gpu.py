"""The kernels of the "ipc" transport, with the ranks on the streams of one process."""

import pytest
import torch

from cute_kernels.kernels.moe_combine.ranks.settings import Settings
from cute_kernels.workloads.one_gpu import OneGpuRanks

from .. import engine
from ..layouts import assert_only_wrote, embedded
from .data import Config
from .rounds import assert_combined, assert_received, inputs_of_all, run_experts

pytestmark = pytest.mark.gpu


def ranks_of(world, *sizes, dtype=torch.bfloat16, scale_dim=0, align=1, fp8=False, timeout=20):
    return OneGpuRanks(
        Settings(world, *sizes, torch.bfloat16, dtype, scale_dim, torch.float32, align, fp8), timeout
    )


def check_round(ranks, everyone, experts, *, zero_copy=True, align=1, fp8=False, config=None):
    ds = ranks.each(lambda r, ep: ep.dispatch(*everyone[r][:2], scales=everyone[r].scales, config=config))
    rows, outs = [], [torch.empty_like(mine.x, dtype=torch.bfloat16) for mine in everyone]
    for rank, (ep, d) in enumerate(zip(ranks.ranks, ds, strict=True)):
        assert_received(d, everyone, rank, experts, align)
        buffer = ep.combine_buffer(d)
        rows.append(run_experts(d, rank, buffer if zero_copy else torch.empty_like(buffer)))
    ranks.each(lambda r, ep: ep.combine(rows[r], ds[r], everyone[r].weights, out=outs[r], config=config))
    for ep, out, mine in zip(ranks.ranks, outs, everyone, strict=True):
        ep.check()
        assert_combined(out, mine, experts, fp8)


@pytest.mark.parametrize(
    ("experts", "topk", "hidden", "most"),
    [(8, 2, 6144, 16), (64, 6, 2048, 32), (128, 4, 2880, 128), (128, 8, 4096, 256), (256, 8, 7168, 256)],
)
def test_eight_ranks(experts, topk, hidden, most):
    ranks = ranks_of(8, experts, topk, hidden, most)
    for seed, counts in enumerate([[most] * 8, [0, 1, most, 3, 0, most // 2, 7, 0], [0] * 8]):
        check_round(
            ranks, inputs_of_all(seed, counts, experts, topk, hidden, "cuda"), experts, zero_copy=seed != 1
        )


# A sanitizer may run one kernel at a time, which only a lone rank survives.
@pytest.mark.parametrize("world", [pytest.param(1, marks=pytest.mark.sanitize), 3])
@pytest.mark.parametrize(("hidden", "fp8"), [(77, False), (2880, True)])
@pytest.mark.parametrize("config", [None, Config(5, 3, count_first=True)], ids=str)
def test_fp8_and_gaps(world, hidden, fp8, config):
    options = {"dtype": torch.float8_e4m3fn, "scale_dim": 5}
    ranks = ranks_of(world, 6, 3, hidden, 40, align=8, fp8=fp8, **options)
    everyone = inputs_of_all(0, [40, 9, 33][:world], 6, 3, hidden, "cuda", **options)
    check_round(ranks, everyone, 6, zero_copy=False, align=8, fp8=fp8, config=config)


@pytest.mark.parametrize("view", [{"offset": 1, "gap": 1}, {"step": 2}], ids=str)
def test_views_and_a_residual(view):
    (ep,), (mine,) = ranks_of(1, 4, 2, 64, 9).ranks, inputs_of_all(0, [9], 4, 2, 64, "cuda")
    x, ids, weights, residual, out = (
        embedded(t, **view) for t in (mine.x, mine.ids.long(), mine.weights, -mine.x, mine.x)
    )
    d = ep.dispatch(x, ids)
    assert (
        ep.combine(run_experts(d, 0, embedded(d.rows, **view)), d, weights, residual=residual, out=out) is out
    )
    assert_combined(out, mine, 4, residual=residual)
    assert_only_wrote(out)


def echo(ep, mine, out):
    """With experts that change nothing."""
    d = ep.dispatch(mine.x, mine.ids)
    return ep.combine(d.rows, d, mine.weights, out=out)


def assert_echoed(out, mine, experts):
    factors = (mine.weights * ((mine.ids >= 0) & (mine.ids < experts))).double().sum(1, keepdim=True)
    torch.testing.assert_close(out.double(), mine.x * factors, rtol=2**-7, atol=0)


def test_a_thousand_uneven_rounds_lose_no_token():
    ranks, count = ranks_of(8, 32, 4, 256, 16), 1000
    routings = [inputs_of_all(i, torch.randint(17, (8,)).tolist(), 32, 4, 256, "cuda") for i in range(37)]
    outs = torch.zeros(count, 8, 16, 256, dtype=torch.bfloat16, device="cuda")
    done = [0] * 8
    torch.cuda._sleep(1)

    def step(rank, ep):
        i, done[rank] = done[rank], done[rank] + 1
        mine = routings[i % 37][rank]
        if i % 11 == rank:
            torch.cuda._sleep(500_000)
        if i % 5 == 0:  # Two dispatches in a row must not disturb each other.
            ep.dispatch(*routings[(i + 1) % 37][rank][:2])
        echo(ep, mine, outs[i, rank, : len(mine.x)])

    ranks.each(step, count)
    for rank, ep in enumerate(ranks.ranks):
        ep.check()
        for i, everyone in enumerate(routings):
            assert_echoed(outs[i, rank, : len(everyone[rank].x)], everyone[rank], 32)
    assert torch.equal(outs[37:], outs[:-37])


def test_a_graph_is_replayed_with_new_routing():
    ranks = ranks_of(4, 16, 4, 512, 24)
    held, *others = (inputs_of_all(seed, [24, 5, 0, 17], 16, 4, 512, "cuda") for seed in range(4))
    replay, outs = ranks.captured(lambda rank, ep: echo(ep, held[rank], None))
    for everyone in others:
        for old, new in zip(held, everyone, strict=True):
            torch._foreach_copy_(old[:3], new[:3])
        replay()
        for out, mine in zip(outs, everyone, strict=True):
            assert_echoed(out, mine, 16)


@pytest.mark.parametrize("path", ["eager", "graph"])
def test_an_override_reaches_the_launch(path, tmp_path):
    ranks, (mine,) = ranks_of(1, 4, 2, 64, 9), inputs_of_all(0, [9], 4, 2, 64, "cuda")

    def call(_, ep):
        d = ep.dispatch(*mine[:2], config=Config(7, 3))
        ep.combine(d.rows, d, config=Config(5, 2))

    ranks.each(call)
    run = ranks.captured(call)[0] if path == "graph" else lambda: ranks.each(call)
    launches = [(e["args"]["grid"][0], e["args"]["block"][0]) for e in engine.launched_kernels(run, tmp_path)]
    assert launches[1::2] == [(7, 96), (5, 64)]


def test_a_rank_that_never_comes_is_named_and_nothing_looks_valid():
    ranks, everyone = ranks_of(3, 6, 2, 64, 4, timeout=1.5), inputs_of_all(0, [4] * 3, 6, 2, 64, "cuda")

    def call(rank, ep):
        d = ep.dispatch(*everyone[rank][:2])
        return d.expert_counts, ep.combine(d.rows, d, everyone[rank].weights)

    everyone[1].weights.add(1)  # Loads the kernel that rank 1 runs instead.
    replay, results = ranks.captured(
        lambda rank, ep: everyone[1].weights + 1 if rank == 1 else call(rank, ep)
    )
    replay()
    for rank in (0, 2):
        with pytest.raises(RuntimeError, match=r"failed: rank 1 did not come within .* 1\.5 s"):
            ranks.ranks[rank].check()
        assert results[rank][0].tolist() == [0, 0]
        assert results[rank][1].isnan().all()
        with pytest.raises(RuntimeError, match="rank 1 did not come"):
            call(rank, ranks.ranks[rank])
    # It learns that the others gave up.
    d = ranks.ranks[1].dispatch(*everyone[1][:2])
    assert d.expert_counts.tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="rank 1 did not come"):
        ranks.ranks[1].check()


def test_ranks_that_make_different_calls_fail():
    ranks, everyone = ranks_of(2, 4, 2, 64, 4), inputs_of_all(0, [4] * 2, 4, 2, 64, "cuda")
    ds, out = ranks.each(lambda rank, ep: ep.dispatch(*everyone[rank][:2])), torch.zeros_like(everyone[0].x)
    ranks.each(
        lambda r, ep: (
            ep.dispatch(*everyone[r][:2])
            if r
            else ep.combine(ds[r].rows, ds[r], everyone[r].weights, out=out)
        )
    )
    assert out.isnan().all()
    for ep in ranks.ranks:
        with pytest.raises(RuntimeError, match="made another of the calls"):
            ep.check()
