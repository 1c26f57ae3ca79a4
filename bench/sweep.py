"""Times each op on random shapes, through each interface, and lists the worst against their limits."""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from tqdm import tqdm

import cute_kernels as ck
from cute_kernels.kernels.floor.launch import floor_us
from cute_kernels.runtime.timing import Launch, graph_us
from cute_kernels.workloads import Case
from cute_kernels.workloads.base import check_result
from cute_kernels.workloads.conv1d import BackwardCase

from .report import Row
from .shapes import MAKERS, products, random_cases

# Past this, the float64 reference takes longer than all the timing.
_CHECKED_BYTES, _CHECKED_PRODUCTS = 1e8, 2e9


@functools.cache
def _us_per_product() -> float:
    x = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    return graph_us([lambda: x @ x]) / 4096**3


def _limit_us(op: str, case: Case, cycle: Sequence[tuple[Any, ...]]) -> float:
    """cuDNN's time for conv2d. Otherwise the floor, or cuBLAS's time for as many products if that is more."""
    if op == "conv2d":
        return graph_us([functools.partial(F.conv2d, *arguments) for arguments in cycle], 3)
    return max(sum(floor_us(*traffic) for traffic in case.passes), products(case) * _us_per_product())


def _wall_us(launch: Launch, gpu_us: float) -> float:
    """Of calls made back to back, so the slower of the host and the GPU."""
    calls = min(max(int(3000 / gpu_us), 3), 50)
    launch()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        launch()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def _peak_bytes(launch: Launch) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    launch()
    return torch.cuda.max_memory_allocated() - before


def _conv2d_module(x: torch.Tensor, weight: torch.Tensor, _: None, *settings: int) -> Launch:
    module = ck.nn.Conv2d(x.shape[1], len(weight), weight.shape[2:], *settings, bias=False, device="meta")
    module.weight = torch.nn.Parameter(weight)
    return functools.partial(module, x)


_MODULES: dict[str, Callable[..., Launch]] = {
    "linear": lambda x, weight: functools.partial(ck.nn.NVFP4Linear(weight), x),
    "moe_mlp": lambda x, gate_up, down, *rest: functools.partial(ck.nn.NVFP4Experts(gate_up, down), x, *rest),
    "conv2d": _conv2d_module,
}


def measure(op: str, case: Case, compiles: bool) -> Row:
    cycle = case.argument_cycle()
    if sum(case.traffic) <= _CHECKED_BYTES and products(case) <= _CHECKED_PRODUCTS:
        check_result(case.outcome(cycle[0]), *case.expected(*cycle[0]))
    launches = case.launches(cycle)
    us, limit = graph_us(launches, 3), _limit_us(op, case, cycle)
    row = {"op": op, "case": str(case), "ratio": us / limit, "graph": us, "limit": limit}
    row |= {
        "eager": _wall_us(launches[0], us),
        "scratch MB": (_peak_bytes(launches[0]) - case.traffic[1]) / 1e6,
    }
    if op in _MODULES:
        row["module"] = _wall_us(_MODULES[op](*cycle[0]), us)
    # Users reach backward only through autograd, so there is no call of it to compile.
    if compiles and not isinstance(case, BackwardCase):
        torch.compiler.reset()
        row["compiled"] = _wall_us(functools.partial(torch.compile(case.run, fullgraph=True), cycle[0]), us)
    return row


def _summary(op: str, rows: Sequence[Row]) -> Row:
    ratios = [row["ratio"] for row in rows]
    summary = {"op": op, "cases": len(rows), "median": statistics.median(ratios), "worst": max(ratios)}
    for interface in ("eager", "module", "compiled"):
        if added := [row[interface] - row["graph"] for row in rows if interface in row]:
            summary[f"{interface} adds"] = statistics.median(added)
    return summary | {"scratch MB": max(0, *(row["scratch MB"] for row in rows))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=MAKERS, default=MAKERS)
    parser.add_argument("--count", type=int, default=24, help="cases of each op")
    parser.add_argument("--compiled", type=int, default=2, help="how many of them go through torch.compile")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="a file for every row")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch.set_grad_enabled(False)
    rows: list[Row] = []
    for op in arguments.ops:
        for number, case in enumerate(
            tqdm(random_cases(op, arguments.count, arguments.seed), op, leave=False)
        ):
            rows.append(measure(op, case, number < arguments.compiled))
        if arguments.json:
            arguments.json.write_text(json.dumps(rows, indent=1))
    summaries = [_summary(op, [row for row in rows if row["op"] == op]) for op in arguments.ops]
    print(f"Microseconds on {torch.cuda.get_device_name()}, and ratios to the limit.\n")
    for table in (summaries, sorted(rows, key=lambda row: -row["ratio"])[:20]):
        print(tabulate(table, "keys", floatfmt=".2f"), end="\n\n")


if __name__ == "__main__":
    main()
