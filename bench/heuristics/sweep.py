"""Times many configs of many cases, more quickly and less exactly than the tuner."""

import json
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from cute_kernels.runtime.cache import precompile
from cute_kernels.runtime.device import Device, cuda_device
from cute_kernels.runtime.timing import GraphTimer, copies_to_evict_l2


class Swept(NamedTuple):
    case: Any
    problem: Any
    times: dict[Any, float]


def _time(case, configs, device):
    # Half of the benchmarks' cycle, which is still well beyond L2.
    cycle = [case.arguments("cuda") for _ in range(min(copies_to_evict_l2(2 * sum(case.traffic)), 64))]
    checked = case.arguments("cuda")  # Not of the cycle, whose states an op may update.
    usual, times = case.outcome(checked).float(), {}
    for config in configs(case.request().problem, device, times):
        result = case.outcome(checked, config)
        if not (result - usual).norm() <= 0.01 * usual.norm():
            raise RuntimeError(f"{config} disagrees with the usual config on {case}")
        result.fill_(torch.nan)  # The next config may be given this memory.
        timer = GraphTimer(case.launches(cycle, config))
        times[config] = round(min(timer.sample_us(), timer.sample_us()), 3)
    return times


def record(cases, configs, path):
    """`configs(problem, device, times)` yields what to time, and may look at the times so far."""
    torch.backends.cudnn.benchmark = True
    device, requests = cuda_device(torch.cuda.current_device()), [case.request() for case in cases]
    precompile(
        (k for f, p, _ in requests for c in configs(p, device, {}) for k in f.kernels(p, c)), device.arch
    )
    with path.open("w") as file:
        for case in tqdm(cases, "timing", unit="case"):
            times = [(vars(config), time) for config, time in _time(case, configs, device).items()]
            print(
                json.dumps({"device": vars(device), "case": vars(case), "times": times}),
                file=file,
                flush=True,
            )


def read(path, case_type):
    rows, swept = [json.loads(line) for line in path.read_text().splitlines()], []
    for row in rows:
        family, problem, _ = (case := case_type(**row["case"])).request()
        swept.append(
            Swept(case, problem, {family.config_type(**config): time for config, time in row["times"]})
        )
    return swept, Device(**rows[0]["device"])
