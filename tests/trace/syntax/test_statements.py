"""Statements keep their meaning when they are rewritten: scopes, unset names and `match`."""

import contextlib
import dataclasses

import numpy as np

import rlx
from tests.trace.vectors import CALLS, agrees, refused

SCALE = 1.0


@agrees
def test_read_before_assignment(x):
    if x[0] > 0:
        return late  # noqa: F821
    late = 1
    return late


@agrees
def test_deleted_while_unset(x):
    if x[0] > 0:
        y = 1
    del y


def test_global_bound_by_a_compound_statement(monkeypatch):
    @rlx.jit(device="reference")
    def rebind(x):
        global SCALE
        if x[0] > 0:
            with contextlib.nullcontext(5.0) as SCALE:
                pass

    for (x,) in CALLS:
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        rebind(x)
        assert SCALE == (5.0 if x[0] > 0 else 1.0)


@refused("`globals\\(\\)`")
def test_namespace(x):
    return x * globals().get("SCALE", 7)


@dataclasses.dataclass(order=True)
class Event:
    time: float
    kind: str = dataclasses.field(default="", compare=False)


@agrees
def test_patterns(x):
    found = []
    for subject in ((x[0], x[1]), x, {"a": x[3], "b": 1}, Event(x[4]), int(x[5]), [None, 1, 2]):
        match subject:
            case np.ndarray(ndim=1):
                found.append("vector")
            case (a, b) if a > b:
                found.append(a)
            case [a] | [_, a]:
                found.append(-a)
            case [None, *rest] | {"a": _, **rest}:
                found.append(rest)
            case Event(time, kind=""):
                found.append(time)
            case 1 | 2 as small:
                found.append(small + 10)
            case int(other):
                found.append(other)
    return found


@agrees
def test_patterns_of_what_the_path_decides(x):
    match [bool(x[0] > 0), None if x[1] > 0 else 1, [v for v in x if v > 1]]:
        case [True, _, [_, _, _]]:
            return 1
        case [_, None, [first, *_]]:
            return first
    return 0


@agrees
def test_assignments_in_expressions(x):
    i = 0
    while i < 7 and (value := x[i]) < 2:
        i += 1
    return value, [y for v in x if (y := 2 * v) > 0], y
