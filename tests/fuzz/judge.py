"""Running a random program both ways, and cutting one that fails down to its cause."""

import ast
import copy
import itertools
import linecache
import re
import sys
import types
import warnings

import numpy as np
from fuzz import chains, programs, signatures
from oracle import assert_same, sharing

import rlx
from rlx.errors import DeviceError

#: The share of programs that are chains, of those that are large, and of all that are smooth.
CHAINS, LARGE, SMOOTH = 0.45, 0.18, 0.18
#: Numbers of statements. Compiling takes time in proportion, and most faults need few.
LENGTHS = [3] * 8 + [4] * 8 + [5] * 6 + [6] * 4 + [8] * 4 + [12] * 2 + [25]
_FILES = (f"<program {n}>" for n in itertools.count())


def generate(random, scale=1):
    """A program of any kind, drawn from `random`, and `scale` times the usual length."""

    def chance(share):
        return random.choice(range(100)) >= 100 * (1 - share)  # Hypothesis favours small draws.

    smooth, length = chance(SMOOTH), random.choice(LENGTHS) * scale
    if chance(CHAINS):
        return chains.generate(random, smooth, length + 2, chance(LARGE))
    return programs.generate(random, smooth, length)


def load(source, **names):
    """The globals of a module with this source, which rlx can read."""
    # Some of the standard library finds its own globals by way of `sys.modules`.
    sys.modules["program"] = types.ModuleType("program")
    path, module = next(_FILES), vars(sys.modules["program"])
    module.update(names)
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    exec(compile(source, path, "exec"), module)
    return module


def run(function, module, inputs):
    """All that a call shows: its result and the state after it, or the exception."""
    arguments, state = copy.deepcopy(inputs)
    module.update(state)
    try:
        result = function(*arguments)
    except rlx.Error:
        raise
    except Exception as error:
        return error
    results = result if isinstance(result, tuple) else (result,)
    arrays = [x for x in results if isinstance(x, np.ndarray)]
    given = [x for x in arguments if isinstance(x, np.ndarray)]
    shared = [np.shares_memory(x, y) for x in arrays for y in given]
    return result, arguments, {name: module[name] for name in state}, shared


def _compare_values(case, module, device):
    compiled, is_call = rlx.jit(module["f"], device=device), isinstance(case, signatures.Call)
    for inputs in map(case.inputs, case.calls):
        with warnings.catch_warnings(record=True, action="always") as caught:
            want = run(module["f"], module, inputs)
        if any("encountered in cast" in str(x.message) for x in caught):
            return "skipped: NumPy leaves the cast open"
        got = run(compiled, module, inputs)
        if isinstance(want, Exception):
            public = next(cls for cls in type(want).__mro__ if cls.__module__ == "builtins")
            if not isinstance(got, public) and is_call and signatures.is_misuse(got, want):
                return "raised: another complaint of a malformed call"
            assert isinstance(got, public), f"expected {want!r}, got {got!r:.200}"
        elif isinstance(got, Exception):
            raise AssertionError(f"unexpected {got!r}") from got
        else:
            (case.assert_same if is_call else assert_same)(got, want)
            assert is_call or sharing(got[:3]) == sharing(want[:3]), "other objects are shared"
    return "raised" if isinstance(want, Exception) else "agreed"


def compare_gradients(case, module, device):
    (*floats, p, k), state = case.inputs(0)
    directions = case.inputs(1)[0][:3]

    def value(step):
        moved = [np.asarray(x + step * direction) for x, direction in zip(floats, directions)]
        outcome = run(module["f"], module, ((*moved, p, k), state))
        return (
            outcome[0] if isinstance(outcome, tuple) and isinstance(outcome[0], float) else np.nan
        )

    # Where the slopes on the two sides differ there is a kink, and no derivative to check.
    left, right = ((value(step) - value(0)) / step for step in (-1e-6, 1e-6))
    if not np.isclose(left, right, 1e-4, 1e-4):
        return "skipped: not smooth"
    gradient = rlx.jit(rlx.grad(module["f"], argnums=(0, 1, 2)), device=device)
    outcome = run(gradient, module, ((*floats, p, k), state))
    if isinstance(outcome, Exception):
        raise AssertionError(f"unexpected {outcome!r}") from outcome
    slope = sum(np.sum(g * direction) for g, direction in zip(outcome[0], directions))
    np.testing.assert_allclose(slope, (left + right) / 2, 2e-4, 2e-4)
    return "agreed"


def check(case, device, compare=None):
    """How a case went, in a few words. A wrong answer is an AssertionError."""
    compare = compare or (compare_gradients if case.smooth else _compare_values)
    with warnings.catch_warnings(action="ignore"):
        try:
            return compare(case, load(case.source), device)
        except rlx.Error as refusal:
            assert "Malformed graph" not in refusal.what, refusal
            assert not isinstance(refusal, DeviceError), refusal
            return "refused: " + re.sub(r"`.*?`|\d+", "_", refusal.what)[:60]


def verdict(case, device, compare=None):
    """How a case went, and the whole story if it went wrong."""
    try:
        return check(case, device, compare), ""
    except AssertionError as error:
        cause = error.__cause__
        return f"WRONG: {type(cause).__name__ if cause else 'answer'}", str(error)


def _smaller(body):
    """The function's body with one statement left out or unwrapped, or one expression cut short."""
    for renaming in re.finditer(r"^ +(v\d+) = (\w+)\n", body, re.MULTILINE):
        yield re.sub(rf"\b{renaming[1]}\b", renaming[2], body.replace(renaming[0], ""))
    tree = ast.parse(f"def f():\n{body}").body[0]
    for node in ast.walk(tree):
        for field, old in ast.iter_fields(node):
            for new in _replacements(field, old):
                setattr(node, field, new)
                lines = ast.unparse(tree).splitlines(keepends=True)
                setattr(node, field, old)
                yield "".join(lines[1:]) + "\n"


def _replacements(field, old):
    if field in ("body", "orelse", "finalbody", "elts", "keywords") and isinstance(old, list):
        for i, item in enumerate(old):
            yield old[:i] + old[i + 1 :]
            if isinstance(item, ast.stmt) and hasattr(item, "body"):
                yield old[:i] + item.body + old[i + 1 :]
    elif isinstance(old, ast.Call):
        yield from (x for x in (getattr(old.func, "value", None), *old.args) if _is_value(x))
    elif isinstance(old, ast.BinOp | ast.IfExp | ast.BoolOp | ast.UnaryOp):
        yield from (part for part in ast.iter_child_nodes(old) if isinstance(part, ast.expr))


def _is_value(node):
    return node is not None and ast.unparse(node) not in ("np", "np.add", "np.maximum")


def shrink(case, holds):
    """A case of which `holds` is still true, and in which nothing more can be left out."""
    position, changed = 0, False
    while True:
        body = next(itertools.islice(_smaller(case.body), position, None), None)
        if body is None and not changed:
            return case
        if body is None:
            position, changed = 0, False
        elif _compiles(smaller := case._replace(body=body)) and holds(smaller):
            case, changed = smaller, True
        else:
            position += 1


def _compiles(case):
    """Whether a shrunken case is Python, and its `while` loops still use up their fuel."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(case.source, "", "exec")
    except SyntaxError:
        return False
    return case.body.count("while ") == len(re.findall(r"while (fuel\d+) < .*\s+\1 \+=", case.body))
