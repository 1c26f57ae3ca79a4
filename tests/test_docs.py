import re

import pytest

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


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
