"""What the selectors can choose on a device, for compiling ahead of time."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from .device import Device
from .family import KernelFamily, Record
from .folders import user_tables_dir
from .tables import read_table

BOOLS = (False, True)


def sizes(largest: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on."""
    steps = (factor << shift for shift in range(largest.bit_length()) for factor in (1, 3))
    return sorted(size for size in steps if size <= largest)


@dataclass(frozen=True)
class Choices:
    device: Device
    # Of activations, as in a `Problem`.
    dtypes: Collection[str]

    def of[ProblemT: Record, ConfigT: Record](
        self, family: KernelFamily[ProblemT, ConfigT], problems: Iterable[ProblemT]
    ) -> Iterator[tuple[ProblemT, ConfigT]]:
        """The heuristic's config for each problem, and the tables' entries."""
        chosen = ((problem, family.heuristic(problem, self.device)) for problem in problems)
        return itertools.chain(chosen, self.in_tables(family))

    def in_tables[ProblemT: Record, ConfigT: Record](
        self, family: KernelFamily[ProblemT, ConfigT]
    ) -> Iterator[tuple[ProblemT, ConfigT]]:
        """A table names its card but no architecture, so this has every card's entries that could run."""
        for folder in (user_tables_dir(), family.shipped_tables):
            for path in sorted(folder.glob(f"{family.name}.*.json")):
                for problem, config in read_table(path, family, None).items():
                    with contextlib.suppress(ValueError):
                        family.check(config, problem, self.device)
                        if not hasattr(problem, "dtype") or problem.dtype in self.dtypes:
                            yield problem, config
