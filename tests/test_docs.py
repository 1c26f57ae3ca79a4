import ast
import inspect
import re

import pytest

import cute_kernels as ck

from .processes import ROOT

PAGES = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in ("gemv", "linear", "conv2d", "conv1d", "engines", "experts", "moe", "tuning")
    ),
]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page):
    # The first block of a page may only show signatures.
    blocks = re.findall(r"```python\n(import .*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {})


def test_the_index_has_every_public_name():
    index = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    names = [
        *set(ck.__all__) - {"nn"},
        *(f"{m}.{name}" for m in ("nn", "hf") for name in getattr(ck, m).__all__),
    ]
    assert not [name for name in names if f"`{name}`" not in index]


def test_signatures_are_those_of_the_code():
    text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    shown = re.findall(r"^ck\.(\w+)(\([^)]*\))", text, re.MULTILINE)
    assert len(shown) >= 12
    for name, parameters in shown:
        signature = inspect.signature(getattr(ck, name))
        plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        trees = [ast.parse(f"def f{each}: ...") for each in (parameters, inspect.Signature(plain))]
        assert ast.dump(trees[0]) == ast.dump(trees[1]), name


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
