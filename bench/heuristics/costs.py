"""Fits the `_COST` of a module's estimate, and writes it back into the module's source."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

# How firmly a cost that the times say little about stays where it was.
_INERTIA = 0.12


class Point(NamedTuple):
    config: Any
    problem: Any
    time: float
    weight: float


def rewrite(module, pattern, replacement):
    path = Path(module.__file__)
    path.write_text(re.sub(pattern, replacement, path.read_text(), count=1, flags=re.DOTALL))


def fit(module, points, device, ranking=0.0):
    """`ranking` is the share of a problem's common error to ignore, since it changes no choice."""
    cost = module._COST
    start, measured = np.log(list(cost.values())), np.log([point.time for point in points])
    weights, numbers = np.array([point.weight for point in points]), {}
    problems = np.array([numbers.setdefault(point.problem, len(numbers)) for point in points])

    def errors(logarithms):
        cost.update(zip(cost, np.exp(logarithms).tolist(), strict=True))
        return (
            np.log([module.microseconds(point.config, point.problem, device) for point in points]) - measured
        )

    def residuals(change):
        error = errors(start + change)
        error -= ranking * (np.bincount(problems, error * weights) / np.bincount(problems, weights))[problems]
        return np.concatenate([error * weights**0.5, _INERTIA * change])

    change = least_squares(residuals, 0 * start, loss="soft_l1", f_scale=0.1, max_nfev=9).x
    spread = np.average(errors(start + change) ** 2, weights=weights) ** 0.5
    print(f"{module.__name__}: {len(points)} times, with an error of {spread:.0%}")
    for name, value in cost.items():
        cost[name] = float(f"{value:.3g}")
        rewrite(module, rf'(_COST = {{.*?"{name}": )[^,]+', rf"\g<1>{cost[name]:g}")
