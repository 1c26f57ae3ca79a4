import functools

import pytest
import torch

import cute_kernels as ck
from cute_kernels.kernels.moe_combine.ranks.settings import Settings
from cute_kernels.workloads.base import check_result, rounding_tolerance
from cute_kernels.workloads.moe import MODELS, CombineCase, DispatchCase
from cute_kernels.workloads.one_gpu import OneGpuRanks

TUNED = [(tokens, *MODELS["r1"]) for tokens in (1, 8, 32, 128, 512, 4096, 8192)]
TUNED += [(tokens, *model) for model in list(MODELS.values())[1:] for tokens in (1, 64, 2048)]
# Kept out of every tuning table and of the sweeps behind the heuristics, which they put to the test.
UNTUNED = [
    (3, 2880, 4, 128),
    (4096, 2880, 4, 128),
    (200, 3584, 16, 1024),
    (1500, 5120, 1, 16),
    (48, 6144, 2, 8),
]
each_shape = pytest.mark.parametrize("shape", TUNED + UNTUNED, ids=str)


def torch_dispatch(x, ids, _):
    return x[ids.flatten().argsort(stable=True) // ids.shape[1]]


def torch_combine(rows, slots, weights):
    return (rows[slots] * weights[..., None]).sum(1).to(rows.dtype)


def eagerly(function):
    return {"torch": lambda cycle: [functools.partial(function, *arguments) for arguments in cycle]}


def group(op, shape):
    return f"moe: {op}, {'models' if shape in TUNED else 'other shapes'}"


@each_shape
def test_dispatch(recorder, shape):
    recorder.kernel(
        group("dispatch", shape),
        DispatchCase(*shape),
        lambda row: 1.15 * row["floor_us"] + 3,
        eagerly(torch_dispatch),
    )


@each_shape
def test_combine(recorder, shape):
    recorder.kernel(
        group("combine", shape),
        CombineCase(*shape[:3]),
        lambda row: 1.1 * row["floor_us"] + 1,
        eagerly(torch_combine),
    )


@pytest.mark.parametrize("step", ["dispatch", "combine from the buffer", "combine from elsewhere"])
@pytest.mark.parametrize("tokens", [16, 128])
def test_eight_ranks_on_one_gpu(recorder, tokens, step):
    case, repeats = DispatchCase(tokens, *MODELS["r1"]), 20
    sizes = case.experts, case.topk, case.hidden, tokens
    ranks = OneGpuRanks(Settings(8, *sizes, torch.bfloat16, torch.bfloat16, 0, torch.float32, 1, False))
    inputs = [case.arguments("cuda")[:2] for _ in range(8)]
    weights, outs = torch.ones(tokens, case.topk, device="cuda"), [torch.empty_like(x) for x, _ in inputs]
    ds = ranks.each(lambda rank, ep: ep.dispatch(*inputs[rank]))
    rows = [d.rows for d in ds]
    if step.endswith("buffer"):
        rows = [ep.combine_buffer(d).copy_(d.rows) for ep, d in zip(ranks.ranks, ds, strict=True)]

    # Each rank has an eighth of the GPU, as the heuristics expect it to have a whole one.
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    share = ck.MoeConfig(sms // 2, 4)

    def dispatch(rank, ep):
        ds[rank] = ep.dispatch(*inputs[rank], config=share if tokens < 64 else ck.MoeConfig(sms // 8, 32))

    def combine(rank, ep):
        ep.combine(rows[rank], ds[rank], weights, out=outs[rank], config=share)

    call = dispatch if step == "dispatch" else combine
    replay, _ = ranks.captured(lambda rank, ep: [call(rank, ep) for _ in range(repeats)])

    def sample_us():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replay()
        start.record()
        replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / repeats

    few, many = (8 * nbytes for nbytes in case.traffic)
    passes = (
        [(few, many)] if step == "dispatch" else [(many, few), *[(many, many)] * step.endswith("elsewhere")]
    )
    name = f"{step}, {tokens} tokens a rank"
    recorder.samples(
        "moe: eight ranks of r1 on one GPU", name, sample_us, passes, lambda row: 2 * row["floor_us"]
    )
    ranks.each(combine)
    for ep, out, (x, _) in zip(ranks.ranks, outs, inputs, strict=True):
        ep.check()
        exact = case.topk * x.double()
        check_result(out, exact, rounding_tolerance(exact, exact.abs(), out.dtype))


# Each further result is allowed another `x + x`.
@pytest.mark.parametrize(
    ("case", "multiple"), [(DispatchCase(4, 256, 2, 8), 5), (CombineCase(4, 256, 2), 2)], ids=str
)
def test_host(recorder, case, multiple):
    op = ck.moe_dispatch if isinstance(case, DispatchCase) else ck.moe_combine
    launch = functools.partial(op, *case.arguments("cuda"))
    recorder.host("moe: host time per call", f"{op.__name__}, eager", launch, multiple)
