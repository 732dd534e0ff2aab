"""The page that lists SciPy's compiled functions stays true, and no program pays for the others."""

import re
import subprocess
import sys
from pathlib import Path

import scipy.sparse.linalg

from rlx.trace import scipy as families  # noqa: F401 (registers them)
from rlx.trace.core import coverage
from rlx.trace.numpy import registry, ufuncs

PAGE = Path(__file__).parents[3] / "docs" / "scipy.md"


def test_each_registered_name_is_scipys_and_is_on_the_page():
    for family in coverage.FAMILIES:
        coverage.load_family(family)
    names = {x for x in (*registry.FUNCTIONS, *ufuncs.UFUNCS) if str(x).startswith("scipy.")}
    listed = set(re.findall(r"`(\w+)`", PAGE.read_text()))
    assert len(names) > 150
    assert {name.rpartition(".")[2] for name in names} - listed == set()
    for name in names - {"scipy.issparse"}:
        assert registry.name_of(eval(name, {"scipy": scipy})) == name


def test_only_the_families_in_use_are_loaded():
    program = """
import sys, numpy, rlx, scipy.fft
rlx.jit(lambda x: scipy.fft.dct(x), device="reference")(numpy.ones(2))
print(*(name in sys.modules for name in ("rlx.trace.scipy.fft", "scipy.stats", "scipy.sparse")))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert printed == "True False False\n"
