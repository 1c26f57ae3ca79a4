"""What each process of `test_processes` runs, under torchrun."""

import sys
import time

import pytest
import torch
import torch.distributed as dist

import cute_kernels as ck

from .rounds import assert_combined, assert_received, inputs_of_all, run_experts

DEVICE = sys.argv[1]
dist.init_process_group("gloo")
RANK, WORLD = dist.get_rank(), dist.get_world_size()
EXPERTS, TOPK, HIDDEN, MOST = 4 * WORLD, 3, 192, 20


def exchange(**changes):
    sizes = {"num_experts": EXPERTS, "topk": TOPK, "hidden": HIDDEN, "max_tokens": MOST}
    return ck.ExpertParallel(dist.group.WORLD, **{**sizes, "dtype": torch.bfloat16, **changes})


def inputs(seed, **options):
    counts = [(seed * 7 + rank * 13) % (MOST + 1) * (seed != 1) for rank in range(WORLD)]
    return inputs_of_all(seed, counts, EXPERTS, TOPK, HIDDEN, DEVICE, **options)


def rounds(count, align=1, fp8=False, dtype=torch.bfloat16, scale_dim=0, transport=None):
    ep = exchange(
        align=align, fp8_combine=fp8, dispatch_dtype=dtype, scale_dim=scale_dim, transport=transport
    )
    assert ep.transport == (transport or ("ipc" if torch.cuda.is_available() else "all_to_all"))
    for seed in range(count):
        everyone = inputs(seed, dtype=dtype, scale_dim=scale_dim)
        mine = everyone[RANK]
        time.sleep(1.5 if (seed, RANK, fp8) == (2, 1, True) else 0)
        d = ep.dispatch(mine.x, mine.ids, scales=mine.scales)
        assert_received(d, everyone, RANK, EXPERTS, align)
        rows = run_experts(
            d, RANK, ep.combine_buffer(d) if seed % 2 else torch.empty_like(ep.combine_buffer(d))
        )
        residual = mine.x.float()
        assert_combined(ep.combine(rows, d, mine.weights, residual=residual), mine, EXPERTS, fp8, residual)
    ep.check()
    ep.close()


def bad_settings():
    with pytest.raises(
        ValueError, match="hidden must be the same on every rank, got 192 on rank 0 and 8 on rank 1"
    ):
        exchange(hidden=8 if RANK == 1 else HIDDEN)
    with pytest.raises(ValueError, match=f"num_experts must be a multiple of the {WORLD} ranks"):
        exchange(num_experts=EXPERTS + 1)
    with pytest.raises(ValueError, match="timeout must be a positive number"):
        exchange(timeout=RANK)
    with pytest.raises(TypeError, match="dtype must be"):
        exchange(dtype=torch.float64)


def bad_calls():
    ep, (x, ids, weights, _) = exchange(), inputs(2)[0]
    with pytest.raises(ValueError, match=r"at most max_tokens = 20, 192\), got \(28, 192\)"):
        ep.dispatch(x.repeat(2, 1), ids.repeat(2, 1))
    with pytest.raises(ValueError, match="scales must be given if and only if"):
        ep.dispatch(x, ids, scales=weights)
    old, d = ep.dispatch(x, ids), ep.dispatch(x, ids)
    with pytest.raises(ValueError, match="latest dispatch"):
        ep.combine(old.rows, old)
    with pytest.raises(ValueError, match="topk_weights must have shape"):
        ep.combine(d.rows, d, weights[1:])
    assert ck.explain(ep.combine, d.rows, d, arch="sm_90a").source == "heuristic"
    with pytest.raises(RuntimeError, match="ExpertParallel has no backward"):
        ep.combine(d.rows, d, weights.requires_grad_()).sum().backward()
    ep.close()
    ep.close()
    with pytest.raises(ValueError, match="is closed"):
        ep.dispatch(x, ids)


def closing_frees_the_buffers():
    ep, before = exchange(max_tokens=1000), torch.cuda.memory_allocated()
    address = ep.combine_buffer(ep.dispatch(*inputs(2)[RANK][:2])).data_ptr()
    ep.close()
    assert torch.cuda.memory_allocated() <= before - WORLD * 1000 * TOPK * HIDDEN * 2
    from cuda.bindings import driver

    assert driver.cuMemGetAddressRange(address)[0] != driver.CUresult.CUDA_SUCCESS


def a_rank_never_comes():
    ep = exchange(timeout=1)
    if RANK != 1:
        ep.dispatch(*inputs(2)[RANK][:2])
        with pytest.raises(RuntimeError, match=r"rank 1 .*did not come"):
            ep.check()
    dist.barrier()
    ep.close()


rounds(6)
rounds(3, align=8, fp8=True, dtype=torch.float8_e4m3fn, scale_dim=3)
bad_settings()
bad_calls()
if DEVICE == "cuda":
    rounds(3, transport="all_to_all")
    closing_frees_the_buffers()
    a_rank_never_comes()
dist.barrier()
print("passed")
dist.destroy_process_group()
