"""`demo`."""

import argparse

import torch

from ..kernels.floor.launch import floor_us
from ..runtime.cache import object_code
from ..runtime.device import cuda_device, typical_device
from ..runtime.folders import cache_dir
from ..runtime.selection import select
from ..runtime.timing import graph_us
from ..workloads import CASES, Case
from ..workloads.base import check_result

_ARCH_WITHOUT_GPU = "sm_90a"


def run(_: argparse.Namespace) -> None:
    """Run each op and check it; on a GPU, also time it against its floor."""
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        print(f"On {cuda_device(torch.cuda.current_device()).model}. A floor only moves the same bytes.")
    else:
        print(f"No GPU: running the torch references on the CPU, and compiling for {_ARCH_WITHOUT_GPU}.")
    for name, case_type in CASES.items():
        case = case_type.demo()
        print(f"{name} {case}: ", end="", flush=True)
        arguments = case.arguments("cuda" if on_gpu else "cpu")
        check_result(case.outcome(arguments), *case.expected(*arguments))
        print(_time(case) if on_gpu else _compile(case))


def _time(case: Case) -> str:
    time, floor = graph_us(case.launches(case.argument_cycle())), floor_us(*case.traffic)
    return f"matches float64; {time:.1f} us, which is {time / floor:.2f}x the floor of {floor:.1f} us"


def _compile(case: Case) -> str:
    family, problem, _ = case.request()
    config = select(family, problem, typical_device(_ARCH_WITHOUT_GPU)).config
    size = sum(len(object_code(k, _ARCH_WITHOUT_GPU, cache_dir())) for k in family.kernels(problem, config))
    return f"reference ran; kernel compiled ({size // 1024} KiB) but not run"
