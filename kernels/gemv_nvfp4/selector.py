"""gemv's heuristic, and the configs that the tuner tries."""

import dataclasses
import itertools

from ...runtime.device import Device, capability
from ...runtime.family import ceil_div, power_of_two_at_least
from .config import WARP, KernelConfig, Problem

# A matrix up to this size is fetched whole during the kernel before. Fetching part of a larger one is
# no gain: while the first blocks work on that part, nothing keeps the memory busy.
_PREFETCH_KIB = 10 * 1024
_LARGEST_TEAM = 512


def _kib(problem: Problem) -> int:
    return problem.batch * problem.m * problem.k * 9 // 16 // 1024


def heuristic(problem: Problem, device: Device) -> KernelConfig:
    chunks, slots = problem.chunks, problem.slots * problem.batch
    # Nearly all the threads that fit. With fewer, blocks that start early pile up on the first SMs to free.
    enough_threads = 960 * device.sm_count
    small = _kib(problem) <= _PREFETCH_KIB
    widest = min(max(power_of_two_at_least(chunks), 4), _LARGEST_TEAM)

    # More rows share the decoding of the vector, but few rows in all need more teams.
    rows = min(4 if problem.aligned or small else 8, power_of_two_at_least(problem.slots))
    enough_teams = device.sm_count // 2 if chunks > widest else 60 * device.sm_count // widest
    while rows > 1 and slots // rows < enough_teams:
        rows //= 2

    # Several steps per thread spread the cost of starting and of adding up.
    team = min(max(power_of_two_at_least(ceil_div(chunks, 4)), 8, rows), max(widest, rows), 256)
    while team < widest and slots // rows * team < (
        enough_threads // 2 if small or rows == 8 else enough_threads
    ):
        team *= 2
    while max(rows, 4) < team <= WARP and ceil_div(chunks, team // 2) <= 1.6 * ceil_div(chunks, team):
        team //= 2  # A fifth fewer lanes idle.

    return KernelConfig(
        threads_per_row=team,
        rows=rows,
        unroll=4 if rows == 1 and chunks >= 4 * team else 1,
        block_threads=max(team, 128 if small else 256),
        prefetch_kib=_PREFETCH_KIB if small else 0,
    )


def candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    shapes = [
        KernelConfig(team, rows, unroll, block)
        for team, (rows, unroll) in itertools.product(
            (4, 8, 16, 32, 64, 128, 256, _LARGEST_TEAM),
            ((1, 1), (1, 4), (2, 1), (2, 2), (4, 1), (4, 2), (8, 1)),
        )
        for block in sorted(
            {max(team, size) for size in ((128, 256, 512) if (rows, unroll) == (4, 1) else (128,))}
        )
        if rows <= min(team, power_of_two_at_least(problem.slots))
        and team * unroll < 2 * max(problem.chunks, 4)
        and (16 * team * unroll >= problem.chunks or team == _LARGEST_TEAM)
    ]
    overlaps = [(0, True)]
    if capability(device.arch) >= 90:
        overlaps += [(0, False), (2048, True), (4096, True), (4096, False), (_PREFETCH_KIB, True)]
    found = [
        dataclasses.replace(s, prefetch_kib=kib, release=release) for s in shapes for kib, release in overlaps
    ]
    return list(dict.fromkeys([heuristic(problem, device), *found]))
