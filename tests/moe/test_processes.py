"""`ExpertParallel` on real processes. With a GPU they share it, over CUDA IPC."""

import json
import re

import pytest
import torch

from cute_kernels.cli import main

from ..processes import output, start


def torchrun(ranks, *arguments):
    flags = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    return output(start("-m", "torch.distributed.run", *flags, "-m", *arguments))


def test_three_processes(device):
    assert torchrun(3, "tests.moe.ranks_program", device).count("passed") == 3


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["dispatch", "combine"])
def test_tune_under_torchrun(op, tuning_dir):
    assert torchrun(2, "cute_kernels", "tune", f"ep_{op}", "3,64,2,4").count("Saved in") == 1
    (table,) = tuning_dir.glob(f"moe_{op}.*.json")
    (key,) = json.loads(table.read_bytes())["entries"]
    assert key.startswith("tokens=4,hidden=64,topk=2,dtype=bf16,experts=2,align=1,world=2")


def test_tune_of_ranks_needs_torchrun(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert main(["tune", "ep_combine", "3,64,2,4"]) == 1
    assert "torchrun" in capsys.readouterr().err


def test_the_example_of_a_layer_across_ranks(device):
    if (device == "cuda") != torch.cuda.is_available():
        pytest.skip("the example takes a GPU if there is one")
    errors = re.findall(r"([\d.]+)% from the layer", torchrun(2, "examples.expert_parallel"))
    assert len(errors) == 2
    assert max(map(float, errors)) < 1
