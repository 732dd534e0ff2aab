"""The manual's code runs, its links lead somewhere, and the API page is complete."""

import re
import runpy
from pathlib import Path

import pytest

import rlx

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
@pytest.mark.native
def test_code_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page)))
    assert runpy.run_path(str(script))["rlx"] is rlx
    printed = re.sub(r"  # page.py:\d+", "", capsys.readouterr().out)
    for listing in blocks(page, "text") if page.name == "walkthrough.md" else ():
        assert re.search(".*?".join(map(re.escape, listing.split("..."))), printed, re.DOTALL), (
            listing
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("module", [rlx, rlx.nn, rlx.random, rlx.tree, rlx.passes])
def test_the_api_page_lists_every_public_name(module):
    listed = set(re.findall(r"`(?:\w+\.)*(\w+)", (ROOT / "docs" / "api.md").read_text()))
    assert set(module.__all__) - listed == set()
