"""Tests of one-line programs, which the fuzzer's judge runs plain and compiled.

A line is statements and then a result, joined by semicolons. It may use any of the `ARGUMENTS`.
"""

import re

import pytest
from fuzz import judge, signatures

ARGUMENTS = {
    "x": "np.array([1.5, -2, 0.25, 4, 0, 3])",
    "h": "np.array([1.5, -2, 3], 'f4')",
    "n": "np.array([1, nan, 3, inf])",
    "z": "np.array([1 + 2j, complex(2, nan)])",
    "m": "np.array([[4.0, 1, 2], [1, 5, 0], [3, 7, 6]])",
    "p": "np.array([2, 0, 1, 2])",
    "u": "np.array([1, 200, 255], 'u1')",
    "w": "np.uint64(2**64 - 1)",
    "k": "np.int64(3)",
}


def verdict(program):
    *statements, result = program.split("; ")
    body = "".join(f"    {line}\n" for line in [*statements, f"return {result}"])
    used = {name: x for name, x in ARGUMENTS.items() if re.search(rf"\b{name}\b", program)}
    return judge.check(signatures.Call(body, used, ""), "reference")


def agreeing(lines):
    """A test that each line gives NumPy's result."""

    @pytest.mark.parametrize("program", lines.strip().splitlines())
    def test(program):
        assert verdict(program) == "agreed"

    return test


def failing(lines):
    """A test that each line raises NumPy's exception."""

    @pytest.mark.parametrize("program", lines.strip().splitlines())
    def test(program):
        assert verdict(program) == "raised"

    return test


def refusing(lines):
    """A test that each line is refused."""

    @pytest.mark.parametrize("program", lines.strip().splitlines())
    def test(program):
        assert verdict(program).startswith("refused")

    return test
