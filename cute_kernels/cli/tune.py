"""`tune`."""

import argparse
import contextlib
import dataclasses
import itertools
import re
import statistics
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..runtime.cache import precompile
from ..runtime.device import Device, cuda_device
from ..runtime.folders import user_tables_dir
from ..runtime.tables import read_table, table_path, write_entry
from ..runtime.timing import GraphTimer, graph_us
from ..workloads import TUNABLE_CASES, Case
from ..workloads.base import WrongResultError, check_result

_FINALISTS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ops = parser.add_subparsers(required=True, dest="op")
    for name, case_type in TUNABLE_CASES.items():
        op = ops.add_parser(name)
        sizes = _size_names(case_type)
        example = ",".join(str(getattr(case_type.demo(), size)) for size in sizes)
        op.add_argument("shapes", nargs="+", metavar=",".join(sizes).upper(), help=f"such as {example}")
        for option, choices in case_type.choices.items():
            default = getattr(case_type, option)
            op.add_argument(
                f"--{option}", nargs="+", choices=choices, default=[default], help=f"default: {default}"
            )
        op.add_argument("--dir", type=Path, help="the table's folder; by default, that of your tuning tables")


def _size_names(case_type: type[Case]) -> list[str]:
    return [field.name for field in dataclasses.fields(case_type) if field.name not in case_type.choices]


def parse_cases(arguments: argparse.Namespace) -> list[Case]:
    case_type = TUNABLE_CASES[arguments.op]
    names = _size_names(case_type)
    options = list(itertools.product(*(getattr(arguments, option) for option in case_type.choices)))
    cases = []
    for shape in arguments.shapes:
        sizes = re.split(r"\s*[,x]\s*", shape.strip("() "))
        if len(sizes) != len(names) or not all(
            size.isdecimal() and (int(size) or name in case_type.may_be_zero)
            for name, size in zip(names, sizes, strict=True)
        ):
            raise ValueError(f"a shape is {','.join(names).upper()}, each a positive integer, got {shape!r}")
        cases += [case_type(*map(int, sizes), *values) for values in options]
    return list(dict.fromkeys(cases))


def run(arguments: argparse.Namespace) -> None:
    """Time an op's candidate configs on your shapes, and save the best in your tuning table."""
    cases = parse_cases(arguments)
    if not torch.cuda.is_available():
        raise ValueError("tuning times kernels, so it needs a CUDA GPU, and torch sees none")
    reports = cases[0].start()
    device = cuda_device(torch.cuda.current_device())
    family = cases[0].request().family
    path = table_path(arguments.dir or user_tables_dir(), family, device)
    # What would stop the results from being saved should stop the sweep from starting.
    read_table(path, family, device)
    path.parent.mkdir(parents=True, exist_ok=True)

    problems = [case.request().problem for case in cases]
    kernels = (k for p in problems for c in family.candidates(p, device) for k in family.kernels(p, c))
    with contextlib.suppress(OSError):  # Without a cache, each is compiled when it runs, with a warning.
        precompile(kernels, device.arch)
    for case, problem in zip(cases, problems, strict=True):
        try:
            times = _sweep(case, device)
        except torch.OutOfMemoryError:
            raise ValueError(f"{case} doesn't fit in the GPU's free memory") from None
        best, usual = min(times, key=times.__getitem__), times[family.heuristic(problem, device)]
        if reports:
            write_entry(path, family, device, problem, best, times[best])
            print(f"{case}: {times[best]:.2f} us (heuristic: {usual:.2f}) {best}")
    if reports:
        print(f"Saved in {path}")


def _sweep(case: Case, device: Device) -> dict[Any, float]:
    """The times of the heuristic's config and of the best few."""
    family, problem, _ = case.request()
    torch.cuda.empty_cache()
    # Not of the cycle, whose states an op may update.
    checked = case.arguments("cuda")
    expected = case.expected(*checked)
    for config in tqdm(family.candidates(problem, device), str(case), leave=False, unit="config"):
        result = case.outcome(checked, config)
        try:
            check_result(result, *expected)
        except WrongResultError as error:
            raise WrongResultError(f"{config} on {case}: {error}") from None
        result.fill_(torch.nan)  # The next candidate may be given this memory, and must write all of it.
    # Made last, since a combine between ranks only takes the latest dispatch.
    cycle = case.argument_cycle()
    rough = {c: graph_us(case.launches(cycle, c), 3, case.agreed) for c in family.candidates(problem, device)}
    # The finalists take turns, so that a drift in the GPU's clock favours none.
    finalists = [family.heuristic(problem, device), *sorted(rough, key=rough.__getitem__)[:_FINALISTS]]
    timers = {config: GraphTimer(case.launches(cycle, config), case.agreed) for config in finalists}
    rounds = [{config: timer.sample_us() for config, timer in timers.items()} for _ in range(15)]
    return {config: case.agreed(statistics.median(times[config] for times in rounds)) for config in timers}
