"""examples/quantize_smollm2.py, on a tiny model."""

import re
import runpy
import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import cute_kernels as ck

from ..processes import ROOT
from .tiny import TOKENS, build


def test_reports_the_perplexity_of_both_models(tmp_path, monkeypatch, capsys, device):
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(96)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    dense = build(initializer_range=0.2)
    dense.save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(map(str, TOKENS[0].tolist())))
    options = {"model": tmp_path, "text": tmp_path / "text", "save": tmp_path / "saved", "device": device}
    monkeypatch.setattr(
        sys, "argv", ["example", "--new-tokens=2", *(f"--{k}={v}" for k, v in options.items())]
    )
    runpy.run_path(str(ROOT / "examples" / "quantize_smollm2.py"), run_name="__main__")

    printed = re.findall(r"perplexity ([\d.]+) over 5 tokens", capsys.readouterr().out)
    inputs, targets = TOKENS[:, :-1].to(device), TOKENS[:, 1:].to(device)
    for score, model in zip(printed, (dense, ck.hf.from_pretrained(tmp_path / "saved")), strict=True):
        with torch.no_grad():
            loss = model.to(device)(inputs, labels=inputs, shift_labels=targets, use_cache=False).loss
        assert float(score) == pytest.approx(loss.exp().item(), abs=0.01)
