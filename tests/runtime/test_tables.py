"""Tuning tables and selection, with gemv as the op."""

import dataclasses
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import cute_kernels as ck
from cute_kernels.kernels.gemv_nvfp4.config import Problem
from cute_kernels.kernels.gemv_nvfp4.launch import FAMILY
from cute_kernels.runtime.device import typical_device
from cute_kernels.runtime.runner import Prepared, Runner
from cute_kernels.runtime.selection import select
from cute_kernels.runtime.tables import read_table, table_path, write_entry
from cute_kernels.workloads.gemv import CONTEST_SHAPES, GemvCase

H100 = typical_device("sm_90a")
KEY = "m=100,k=512,batch=4,swizzled=false,aligned=true"
PROBLEM = Problem(100, 512, 4, swizzled=False, aligned=True)
CONFIG = ck.GemvConfig(threads_per_row=16, rows=2, unroll=3, block_threads=64, prefetch_kib=100)


def explain(m=100, k=512, batch=4, arch="sm_90a", **options):
    return ck.explain(ck.gemv, *GemvCase(m, k, batch).arguments("meta"), arch=arch, **options)


def document(entries=None, **header):
    entries = {KEY: {"config": dataclasses.asdict(CONFIG)}} if entries is None else entries
    return {"format": 1, "op": "gemv", "gpu": H100.model, "entries": entries, **header}


@pytest.fixture
def path(tuning_dir):
    tuning_dir.mkdir()
    return table_path(tuning_dir, FAMILY, H100)


def test_override_beats_table_beats_heuristic(path):
    assert explain().source == "heuristic"
    path.write_text(json.dumps(document()))
    assert explain() == ck.Selection(CONFIG, "table", path)
    assert explain(config=ck.GemvConfig()) == ck.Selection(ck.GemvConfig(), "override")
    assert explain(arch="sm_80").source == explain(m=101).source == "heuristic"


def test_batch_rounds_up(path):
    path.write_text(json.dumps(document()))
    assert [explain(batch=batch).source for batch in (2, 3, 4, 5)] == [
        "heuristic",
        "table",
        "table",
        "heuristic",
    ]


def test_users_entry_beats_the_shipped_one_and_hides_no_other(tuning_dir):
    h200 = dataclasses.replace(H100, model="NVIDIA H200")
    path = table_path(tuning_dir, FAMILY, h200)
    first, second, _ = (GemvCase(*shape).request().problem for shape in CONTEST_SHAPES)
    assert select(FAMILY, first, h200).table.parent == FAMILY.shipped_tables
    write_entry(path, FAMILY, h200, first, CONFIG, 1.0)
    assert select(FAMILY, first, h200) == ck.Selection(CONFIG, "table", path)
    assert select(FAMILY, second, h200).table.parent == FAMILY.shipped_tables


def test_changed_table_drops_remembered_plans(path):
    explain()
    planned = []
    run = Runner(lambda x, *_: Prepared.like(x, planned.append(x) or (lambda *_: None)))
    for _ in range(2):
        run((torch.ones(2),), None, None)
        explain()
    assert len(planned) == 1
    path.write_text(json.dumps(document()))
    explain()
    run((torch.ones(2),), None, None)
    assert len(planned) == 2


def test_format_1_keeps_opening(path):
    shutil.copy(Path(__file__).with_name("table_format_1.json"), path)
    assert read_table(path, FAMILY, H100) == {PROBLEM: CONFIG}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_table_as_an_editor_saves_it(path, encoding):
    entries = {
        "k=512, m=100, batch=4, aligned=true, swizzled=false": {"config": {"rows": 2}, "note": "naïve"}
    }
    path.write_text(json.dumps(document(entries), indent="\t", ensure_ascii=False), encoding, newline="\r\n")
    assert explain().config == ck.GemvConfig(rows=2)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "not valid JSON"),
        (json.dumps(document())[:-20], "not valid JSON.*line 1"),
        ("[]", "expected a JSON object"),
        ('{"format": 1, "format": 1}', "'format' appears twice"),
        (json.dumps(document(format=2)), '"format" must be 1, got 2'),
        (json.dumps(document(op="conv2d")), '"op" must be "gemv"'),
        (json.dumps(document(gpu="NVIDIA H200")), '"gpu" must be'),
        (json.dumps(document([])), '"entries" must be an object'),
    ],
)
def test_malformed_table_is_reported_and_never_overwritten(path, text, reason):
    path.write_text(text)
    for use in (explain, lambda: write_entry(path, FAMILY, H100, PROBLEM, CONFIG, 1.0)):
        with pytest.raises(ck.TuningTableError, match=reason) as caught:
            use()
        assert str(path) in str(caught.value)
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("key", "entry", "reason"),
    [
        (KEY, {"config": {"rows": 3}}, "rows must be 1, 2, 4 or 8, got 3"),
        (KEY, {"config": {"rows": "4"}}, "rows must be of type int"),
        (KEY, {"config": {"rows": True}}, "rows must be of type int"),
        (KEY, {"config": {"row": 4}}, "unknown field 'row'"),
        (KEY, {"rows": 4}, 'expected an object with a "config"'),
        (KEY.replace("batch=4", "batch=3"), {"config": {}}, "looked up as .*batch=4"),
        (KEY.replace("k=512", "k=232"), {"config": {}}, "k must be a multiple of 16"),
        (KEY.replace("m=100", "m=many"), {"config": {}}, "m must be of type int"),
        (KEY.replace("k=512", "k=many"), {"config": {}}, "k must be of type int"),
        ("m=100", {"config": {}}, "field 'k' is missing"),
    ],
)
def test_illegal_entry_is_reported_with_its_file_and_key(path, key, entry, reason):
    path.write_text(json.dumps(document({key: entry})))
    with pytest.raises(ck.TuningTableError, match=reason) as caught:
        explain(m=7)
    message = str(pickle.loads(pickle.dumps(caught.value)))
    assert str(path) in message
    assert repr(key) in message


def test_writers_keep_each_others_entries(path):
    path.write_text(json.dumps(document(note="mine")))
    problems = [dataclasses.replace(PROBLEM, m=m, batch=3) for m in range(96, 112)]
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda problem: write_entry(path, FAMILY, H100, problem, ck.GemvConfig(), 1.0), problems)
        )
    assert read_table(path, FAMILY, H100) == dict.fromkeys(map(FAMILY.bucket, problems), ck.GemvConfig())
    assert json.loads(path.read_text())["note"] == "mine"


def test_explain_says_what_it_needs():
    arguments = GemvCase(8, 64, 1).arguments("cpu")
    assert ck.explain("gemv", *arguments, arch="sm_120a").source == "heuristic"
    with pytest.raises(ValueError, match="arch must be given for tensors on cpu"):
        ck.explain(ck.gemv, *arguments)
    with pytest.raises(ValueError, match=r"arch must be one of sm_80, .*got 'sm_75'"):
        ck.explain(ck.gemv, *arguments, arch="sm_75")
    with pytest.raises(ValueError, match=r"op must be one of the functions .*gemv"):
        ck.explain(print, *arguments)
