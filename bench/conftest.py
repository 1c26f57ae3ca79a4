"""Feeds GPU times to pytest-benchmark, and prints them beside their floors and peers."""

import functools
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest
import torch

import cute_kernels as ck
from cute_kernels.kernels.floor.launch import floor_us
from cute_kernels.runtime.timing import GraphTimer, Launch, graph_us, host_us
from cute_kernels.workloads import Case
from cute_kernels.workloads.base import check_result

from .report import Row, tables

# Given sets of our op's arguments, a peer returns a launch for each set that it needs to stay out of L2.
Peer = Callable[[Sequence[tuple[Any, ...]]], Sequence[Launch]]
# The time to beat, from a row's floor and peers.
Bar = Callable[[Row], float | None]

# Ranks on the streams of one process each need a hardware queue of their own.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

_ROWS = pytest.StashKey[list[Row]]()


class Clock:
    """pytest-benchmark's timer. Each sample advances it by the time of one launch."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __call__(self) -> float:
        return self.seconds


_clock = Clock()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if "recorder" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.benchmark(timer=_clock))
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))


class Recorder:
    def __init__(self, benchmark: Any, rows: list[Row]) -> None:
        self._benchmark = benchmark
        self._rows = rows

    def kernel(self, group: str, case: Case, bar: Bar, peers: Mapping[str, Peer] | None = None) -> None:
        torch.cuda.empty_cache()
        cycle = case.argument_cycle()
        check_result(case.outcome(cycle[0]), *case.expected(*cycle[0]))
        choice = ck.explain(type(case).op, *cycle[0])
        if hasattr(choice.config, "algorithm"):
            self._benchmark.extra_info["algorithm"] = choice.config.algorithm
        self._benchmark.extra_info.update(
            source=choice.source,
            peers_us={name: graph_us(peer(cycle)) for name, peer in (peers or {}).items()},
        )
        self.launches(group, str(case), case.launches(cycle), [case.traffic], bar)

    def launches(
        self, group: str, name: str, launches: Sequence[Launch], passes: Sequence[tuple[int, int]], bar: Bar
    ) -> None:
        """`passes` has the bytes read and written by each pass over memory that the op can't do without."""
        self.samples(group, name, GraphTimer(launches).sample_us, passes, bar)["spaced_us"] = _spaced_us(
            launches
        )

    def samples(
        self,
        group: str,
        name: str,
        sample_us: Callable[[], float],
        passes: Sequence[tuple[int, int]],
        bar: Bar,
    ) -> Row:
        row = self._record(group, name, sample_us)
        row["floor_us"] = sum(floor_us(*traffic) for traffic in passes)
        row["bar_us"] = bar(row)
        return row

    def host(self, group: str, name: str, launch: Launch, bar: float | None = None) -> None:
        """`bar` is a multiple of the host time of `x + x`, which serves as the floor."""
        launch()
        x = torch.ones(8, device="cuda")
        floors = []

        def sample() -> float:
            floors.append(host_us(lambda: x + x))
            return host_us(launch)

        # Many short turns, so that both see the same spells of a busy CPU.
        row = self._record(group, name, sample, rounds=201)
        row["floor_us"] = statistics.median(floors)
        row["bar_us"] = bar and bar * row["floor_us"]

    def _record(self, group: str, name: str, sample_us: Callable[[], float], rounds: int = 9) -> Row:
        samples = []

        def sample() -> None:
            samples.append(sample_us())
            _clock.seconds += samples[-1] * 1e-6

        self._benchmark.group = group
        self._benchmark.pedantic(sample, rounds=rounds)
        row: Row = self._benchmark.extra_info
        row.update(group=group, case=name, us=statistics.median(samples))
        row.update(gpu=torch.cuda.get_device_name(), torch=torch.__version__)
        self._rows.append(row)
        return row


def _spaced_us(launches: Sequence[Launch]) -> float:
    """The time that a launch adds between ordinary kernels, which don't let it start early."""
    spacer = functools.partial(torch.neg_, torch.ones(8, device="cuda"))

    def spaced(launch: Launch) -> object:
        spacer()
        return launch()

    return graph_us([functools.partial(spaced, launch) for launch in launches]) - graph_us([spacer])


@pytest.fixture
def recorder(benchmark: Any, request: pytest.FixtureRequest) -> Recorder:
    torch.manual_seed(0)
    return Recorder(benchmark, request.config.stash.setdefault(_ROWS, []))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    rows = [row for row in config.stash.get(_ROWS, []) if "floor_us" in row]
    for group, table in tables(rows, "simple").items():
        terminalreporter.section(f"{group}: microseconds on {rows[0]['gpu']}")
        terminalreporter.write_line(table)
