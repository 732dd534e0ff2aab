"""Plain NumPy as the oracle: run a function both ways and compare all that can be observed."""

import collections
import contextlib
import copy
import dataclasses
import functools
import io
import random
import sys
import types
import weakref

import numpy as np
import pytest

import rlx
from rlx import ir

TOLERANCE = {"float64": 1e-9, "complex128": 1e-9, "float32": 2e-5, "complex64": 2e-5}
TOLERANCE |= {"float16": 4e-3, "bfloat16": 3e-2}


@functools.cache
def verify_every_graph():
    """From now on, verify each graph that the tracer, a pass or a transform of rlx makes."""
    initialise, verify, sound = ir.Graph.__init__, ir.verify, weakref.WeakSet()

    def verify_once(graph):
        if graph not in sound:
            sound.add(verify(graph))
        return graph

    def checked(graph, *args, **kwargs):
        initialise(graph, *args, **kwargs)
        if sys._getframe(1).f_globals["__name__"].startswith("rlx."):
            verify_once(graph)

    ir.Graph.__init__ = checked
    sys.modules[verify.__module__].verify = verify_once  # It calls itself on subgraphs.


def rand(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_same(got, want, path="result"):
    """Equal in structure, type, dtype and shape, and in value up to rounding."""
    assert type(got) is type(want), f"{path} is a {type(got)}, expected a {type(want)}"
    if dataclasses.is_dataclass(want) or isinstance(want, types.SimpleNamespace):
        got, want = vars(got), vars(want)
    if hasattr(want, "toarray"):  # A sparse matrix.
        got, want = ((x.nnz, x.toarray()) for x in (got, want))
    if isinstance(want, dict):
        assert list(got) == list(want), path
        for key in want:
            assert_same(got[key], want[key], f"{path}[{key!r}]")
    elif isinstance(want, list | tuple | collections.deque):
        assert len(got) == len(want), path
        for position, (a, b) in enumerate(zip(got, want)):
            assert_same(a, b, f"{path}[{position}]")
    elif isinstance(want, np.ndarray | np.generic | float | complex):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), path
        if tolerance := TOLERANCE.get(want.dtype.name):
            wide = np.complex128 if want.dtype.kind == "c" else np.float64
            got, want = got.astype(wide), want.astype(wide)
            np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=path)
        else:
            np.testing.assert_array_equal(got, want, err_msg=path)
    else:
        assert got == want, path


def sharing(tree):
    """For each mutable container in `tree`, the position at which that very object first occurs."""
    firsts, found = {}, []

    def visit(x):
        is_object = hasattr(x, "__dict__") and not callable(x)
        if is_object or isinstance(x, list | dict | set | collections.deque):
            found.append(firsts.setdefault(id(x), len(found)))
            if found[-1] < len(found) - 1:
                return
        parts = vars(x) if is_object else x
        if isinstance(parts, dict | list | tuple | collections.deque):
            for part in parts.values() if isinstance(parts, dict) else parts:
                visit(part)

    visit(tree)
    return found


def latest_form(compiled):
    """What was compiled last. `explain` would show a form for exact sizes."""
    return compiled._forms.history[-1][1]


def agree_on_sharing(function, *calls, device="reference"):
    """As `agree`, and the results and the arguments have the same objects in common."""
    compiled = agree(function, *calls, device=device)
    for call in calls:
        plain, traced = copy.deepcopy(call), copy.deepcopy(call)
        assert sharing((traced, compiled(*traced))) == sharing((plain, function(*plain)))
    return compiled


def agree(function, *calls, device="reference"):
    """Each call, a tuple of arguments, gives NumPy's results and writes, or NumPy's exception.

    Every call goes through one compiled function, which is returned.
    """
    assert calls and all(isinstance(call, tuple | list) for call in calls)
    compiled = rlx.jit(function, device=device)
    for call in calls:
        plain, traced = copy.deepcopy(call), copy.deepcopy(call)
        try:
            want = function(*plain)
        except Exception as error:
            with pytest.raises(type(error)):
                compiled(*traced)
            assert_same(traced, call, "arguments")
        else:
            assert_same(compiled(*traced), want)
            assert_same(traced, plain, "arguments")
    return compiled


def agree_on_effects(function, *calls, device="reference", backend=None):
    """As `agree`, and what is printed and the state of every generator are the same as well.

    Each call is a function that makes the arguments. The global generators are seeded before it.
    """
    compiled = rlx.jit(function, device=device, backend=backend)

    def observed(run, seed, make):
        np.random.seed(seed), random.seed(seed)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            args = make()
            try:
                outcome = [run(*args), [x for x in args if isinstance(x, np.ndarray | list | dict)]]
            except Exception as error:
                if run is compiled and type(error) is not want[0]:
                    raise
                outcome = type(error)
        own = [x for x in args if isinstance(x, np.random.Generator | np.random.RandomState)]
        draws = [x.standard_normal() for x in (np.random, *own)], random.gauss(0, 1)
        return outcome, printed.getvalue(), repr(draws)

    for seed, make in enumerate(calls or [tuple]):
        want = observed(function, seed, make)
        assert_same(observed(compiled, seed, make), want)
    return compiled
