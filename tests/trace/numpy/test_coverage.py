"""Most of NumPy is covered, and the page that says what is stays true."""

import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(DOCS / "numpy_coverage.py"))


def covered_names(page):
    """The pairs of a heading and a name that is listed as covered under it."""
    sections = re.findall(r"^#+ (.*)\n\n(`[^#]*?)(?:\n\n|\Z)", page, re.MULTILINE)
    return {(title, name) for title, text in sections for name in re.findall(r"`(\w+)`", text)}


def test_nine_tenths_are_covered(generator):
    for names in generator["overridable"]().values():
        assert sum(names.values()) >= 0.9 * len(names) > 0


def test_the_page_lists_what_is_registered(generator):
    written, fresh = (DOCS / "numpy.md").read_text(), generator["page"]()
    advice = "run `python docs/numpy_coverage.py`"
    assert ("numpy", "reshape") in covered_names(fresh)
    if re.search(r"in NumPy [\d.]+", written)[0] in fresh:
        assert written == fresh, advice
    else:  # Another NumPy has a few other functions, and lists some under other headings.
        missing = {name for _, name in covered_names(fresh)} - set(re.findall(r"`(\w+)`", written))
        assert not missing, advice
