"""Checks of the rules that every op keeps for inference engines."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def require_free_memory(gib):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


def launched_kernels(call, tmp_path):
    """The profiler's record of each kernel that `call` launches."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == "kernel"]


def allocations(call):
    call()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    call()
    return torch.cuda.memory_stats()["allocation.all.allocated"] - before


def replayed(call, inputs, new_inputs):
    """The result of capturing `call(*inputs)` and replaying it with the values of `new_inputs`."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(*inputs)
    for tensor, new in zip(inputs, new_inputs, strict=True):
        tensor.copy_(new)
    graph.replay()
    return result


def on_own_streams(call, input_sets, repeats=50):
    """Each set's last result, from a thread and a stream of its own."""

    def work(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            late = [torch.zeros_like(tensor) for tensor in inputs]
            # A launch on any other stream would find the zeros.
            torch.cuda._sleep(20_000_000)
            for tensor, values in zip(late, inputs, strict=True):
                tensor.copy_(values)
            results = [call(*late) for _ in range(repeats)]
            torch.cuda.current_stream().synchronize()
        assert all(torch.equal(result, results[0]) for result in results)
        return results[-1]

    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(input_sets)) as pool:
        return list(pool.map(work, input_sets))
