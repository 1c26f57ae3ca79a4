"""gemv's heuristic, and the configs that the tuner tries."""

import dataclasses
import itertools

from ...runtime.device import WARP, Device, capability
from ...runtime.family import ceil_div, power_of_two_at_least
from .config import KernelConfig, Problem

# A matrix up to this size is fetched whole during the kernel before. Of a larger one, more than a little
# is a loss: while the first blocks work on that part, nothing keeps the memory busy.
_WHOLE_KIB, _OPENING_KIB = 10 * 1024, 4 * 1024
_TEAMS = (4, 8, 16, 32, 64, 96, 128, 192, 256, 512)


def _threads_per_sm(team: int) -> int:
    """How many the registers allow. Teams within a warp each hold their own addresses, and take more."""
    return 896 if team < WARP else 1152 if team < 256 else 1024


def _trimmed(team: int, chunks: int, rows: int) -> int:
    """A smaller team, if a fifth fewer of its lanes would idle."""
    while max(rows, 4) < team <= WARP and ceil_div(chunks, team // 2) <= 1.6 * ceil_div(chunks, team):
        team //= 2
    return team


def _block(team: int, threads: int) -> int:
    return team * max(1, threads // team)


def heuristic(problem: Problem, device: Device) -> KernelConfig:
    chunks, slots = problem.chunks, problem.slots * problem.batch
    small = problem.batch * problem.m * problem.k * 9 // 16 <= 1024 * _WHOLE_KIB
    widest = min(max(power_of_two_at_least(chunks), 4), _TEAMS[-1])

    # More rows share the decoding of the vector, but few rows in all need more teams.
    rows = min(
        8 if not (problem.aligned or small) and chunks >= 64 else 4, power_of_two_at_least(problem.slots)
    )
    enough_teams = device.sm_count // 2 if chunks > widest else 60 * device.sm_count // widest
    while rows > 1 and slots // rows < enough_teams:
        rows //= 2
    teams = ceil_div(slots, rows)
    narrowest = WARP if rows == 8 else min(8, widest)

    def config(team: int, threads: int, prefetch_kib: int, release: bool = True) -> KernelConfig:
        team = _trimmed(team, chunks, narrowest if rows == 8 else rows)
        unroll = 4 if rows == 1 and chunks >= 4 * team else 1
        return KernelConfig(team, rows, unroll, _block(team, threads), prefetch_kib, release)

    def fill(team: int) -> float:
        return teams * team / (_threads_per_sm(team) * device.sm_count)

    if small:
        # Half the GPU, so that the next kernel fits beside this one.
        team = min(max(power_of_two_at_least(ceil_div(chunks, 4)), narrowest), 256)
        while team < widest and teams * team < 480 * device.sm_count:
            team *= 2
        return config(team, 128, _WHOLE_KIB)

    # One wave of blocks is best, and just over one is worst.
    fitting = [team for team in _TEAMS if narrowest <= team <= widest and fill(team) <= 1]
    if fitting and (fitting[-1] >= WARP or chunks <= 8 * fitting[-1]):
        # Released into a GPU with room to spare, the next kernel's blocks pile up on a few SMs.
        full = fill(fitting[-1]) > 0.9
        return config(fitting[-1], 128, _OPENING_KIB * full, release=full)
    return config(min(max(power_of_two_at_least(ceil_div(chunks, 8)), narrowest), 256), 256, _OPENING_KIB)


def candidates(problem: Problem, device: Device) -> list[KernelConfig]:
    shapes = [
        KernelConfig(team, rows, unroll, block)
        for team, (rows, unroll) in itertools.product(
            _TEAMS,
            ((1, 1), (1, 4), (2, 1), (2, 2), (4, 1), (4, 2), (8, 1)),
        )
        for block in sorted(
            {_block(team, size) for size in ((128, 256, 512) if (rows, unroll) == (4, 1) else (128,))}
        )
        if rows <= min(team, power_of_two_at_least(problem.slots))
        and team * unroll < 2 * max(problem.chunks, 4)
        and (16 * team * unroll >= problem.chunks or team == _TEAMS[-1])
    ]
    overlaps = [(0, True)]
    if capability(device.arch) >= 90:
        overlaps += [(0, False), (2048, True), (_OPENING_KIB, True), (_WHOLE_KIB, True)]
    found = [
        dataclasses.replace(s, prefetch_kib=kib, release=release) for s in shapes for kib, release in overlaps
    ]
    return list(dict.fromkeys([heuristic(problem, device), *found]))
