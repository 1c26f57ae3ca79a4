"""The tools that fit the heuristics' costs."""

import importlib
import runpy

import pytest

from bench.heuristics import costs
from bench.heuristics.shortlist import shortlist
from cute_kernels.kernels.gemv_nvfp4.linear.config import KernelConfig, Problem
from cute_kernels.kernels.gemv_nvfp4.linear.estimate import microseconds
from cute_kernels.runtime.device import typical_device

MODEL = """
_COST = {
    "start": 2,  # Stays a comment.
    "item": 1.0,
}
def microseconds(config, problem, device):
    return _COST["start"] + _COST["item"] * problem
"""


def test_costs_are_recovered_and_written_into_the_source(tmp_path, monkeypatch):
    (path := tmp_path / "fitted_model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    points = [costs.Point(None, items, 5 + 0.5 * items, 1) for items in range(100)]
    costs.fit(importlib.import_module("fitted_model"), points, None)
    assert runpy.run_path(path)["_COST"] == pytest.approx({"start": 5, "item": 0.5}, rel=0.02)
    assert "# Stays a comment." in path.read_text()


def test_a_shortlist_leaves_out_what_is_slow_or_banned():
    device, (fast, slow, banned) = typical_device("sm_90a"), (KernelConfig(stages=n) for n in (2, 3, 4))
    problems = [Problem(8, n, 4096, "bf16", True) for n in (512, 4096, 16384)]
    layers = [
        (p, {c: f * microseconds(fast, p, device) for c, f in ((fast, 1), (slow, 2), (banned, 1))})
        for p in problems
    ]
    factors, regrets = shortlist(layers, device, 3, {banned})
    assert (list(factors), regrets.tolist()) == ([fast], [1, 1, 1])
