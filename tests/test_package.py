"""Importing, and the command line."""

import json

import pytest
import torch

import cute_kernels as ck
from bench import report
from cute_kernels.cli import main
from cute_kernels.workloads import CASES
from cute_kernels.workloads.gemv import GemvCase

from .processes import output, start


def test_import_loads_no_compiler_starts_no_context_and_writes_nothing(tmp_path):
    script = """
import sys, torch, cute_kernels
print(sorted({"cutlass", "tvm_ffi", "torch._dynamo"} & set(sys.modules)), torch.cuda.is_initialized())
"""
    unset = dict.fromkeys(
        ["XDG_CACHE_HOME", "XDG_CONFIG_HOME", "CUTE_KERNELS_CACHE_DIR", "CUTE_KERNELS_TUNING_DIR"]
    )
    assert output(start("-c", script, HOME=tmp_path, **unset)) == "[] False"
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_demo_on_a_gpu(capsys):
    assert main(["demo"]) == 0
    assert capsys.readouterr().out.count("x the floor") == len(CASES)


def test_info(capsys, tuning_dir):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert ck.__version__ in printed
    assert str(tuning_dir) in printed


@pytest.mark.parametrize(
    ("shape", "message"),
    [("128,256", "a shape is M,K,BATCH"), ("0,256,1", "positive"), ("8,232,1", "K = 232")],
)
def test_tune_refuses_a_bad_shape(capsys, shape, message):
    assert main(["tune", "gemv", shape]) == 1
    assert message in capsys.readouterr().err


def test_tune_needs_a_gpu(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["tune", "gemv", "128x256x1"]) == 1
    assert "needs a CUDA GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_tune_writes_a_table_that_calls_use(tuning_dir):
    assert main(["tune", "gemv", "2000,64,3"]) == 0
    assert ck.explain(ck.gemv, *GemvCase(2000, 64, 4).arguments("cuda")).table.parent == tuning_dir


@pytest.mark.gpu
def test_tune_saves_no_wrong_candidate(capsys, monkeypatch, tuning_dir):
    monkeypatch.setattr(
        GemvCase, "run", lambda _, inputs, config: ck.gemv(*inputs, alpha=1.01, config=config)
    )
    assert main(["tune", "gemv", "2000,64,3"]) == 1
    assert "elements are wrong" in capsys.readouterr().err
    assert not list(tuning_dir.glob("*.json"))


def test_report_makes_a_table_and_a_plot(tmp_path):
    row = {"group": "gemv: tuned", "case": "m=8", "us": 3.0, "floor_us": 2.0, "bar_us": 2.1, "spaced_us": 4.0}
    row |= {"peers_us": {"peer": 9.0}, "source": "table", "gpu": "A card", "torch": "2"}
    (tmp_path / "run.json").write_text(json.dumps({"benchmarks": [{"extra_info": row}]}))
    report.main([str(tmp_path / "run.json"), "--dir", str(tmp_path)])
    cells = [cell.strip() for cell in (tmp_path / "gemv.md").read_text().splitlines()[-1].split("|")[1:-1]]
    assert cells == ["m=8", "3.00", "2.00", "1.50", "2.10 MISSED", "4.00", "9.00", "table"]
    assert (tmp_path / "gemv.png").read_bytes().startswith(b"\x89PNG")
