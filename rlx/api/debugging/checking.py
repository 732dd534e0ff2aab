"""`rlx.check`: one call run both as plain Python and compiled, and where the two differ."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from rlx import generators
from rlx.api.array import Array, block_until_ready
from rlx.api.debugging import paths
from rlx.api.jit import BoundJitted, Jitted, disable_jit, jit, refuse_if_tracing
from rlx.api.tracebacks import hides_frames
from rlx.errors import Error
from rlx.ir.types import kind
from rlx.trace.core import containers
from rlx.trace.core.state import UNBOUND
from rlx.trace.host.arguments import Flat, borrowed, is_foreign
from rlx.trace.host.captures import Root

#: How many differences a report lists.
MOST_REPORTED = 10


@hides_frames
def check(fn: Callable[..., Any], /, *args: Any, rtol: float | None = None, **kwargs: Any) -> Any:
    """Call `fn` compiled, and raise `AssertionError` if plain Python does anything else.

    Results, exceptions, and writes to arguments and captured values are compared. The plain run
    is undone, so that this can stand in for the call. `rtol` bounds the error of a float relative
    to its size plus its array's median size; by default half of its digits must agree.
    """
    refuse_if_tracing("rlx.check")
    if isinstance(fn, BoundJitted):
        args, fn = (*fn.args, *args), fn.func
    jitted: Jitted[..., Any] = fn if isinstance(fn, Jitted) else jit(fn)
    if not jitted._settings.optional:
        raise Error(
            "A transformed or a loaded function has no plain Python to be compared with.",
            hint="Check the function that it was made from.",
        )
    compiled, flat = jitted._compiled(args, kwargs, exact=False)
    roots = compiled.program.roots

    def run(args: Any, kwargs: Any) -> tuple[Any, Exception | None, dict[str, Any]]:
        """The result or the exception, and a record of all that can be seen afterwards."""
        try:
            outcome = block_until_ready((jitted(*args, **kwargs), args, kwargs))[0]
        except Exception as error:
            return None, error, {}
        seen = [
            *paths.parts("result", outcome),
            *paths.reachable(jitted._call(args, kwargs), roots),
        ]
        return outcome, None, {path: _record(x) for path, x in seen}

    with _undone(flat, roots), disable_jit():
        _, plain_error, wanted = run(*_on_host((args, kwargs)))
    with disable_jit(False):
        outcome, error, found = run(args, kwargs)

    if type(error) is not type(plain_error):
        ours, theirs = (f"raises {x!r}" if x else "returns" for x in (error, plain_error))
        report = [f"it {ours}, where Python {theirs}"]
    elif error:
        raise error
    else:
        compared = ((x, _difference(found[x], wanted[x], rtol)) for x in wanted if x in found)
        report = [f"`{path}`: {difference}" for path, difference in compared if difference]
    if len(report) > MOST_REPORTED:
        report[MOST_REPORTED:] = [f"and {len(report) - MOST_REPORTED} more"]
    if report:
        heading = f"Compiled, `{compiled.program.graph.name}` differs from plain Python:"
        raise AssertionError("\n  ".join([heading, *report])) from error or plain_error
    return outcome


def _on_host(tree: Any) -> Any:
    """`tree` with NumPy arrays for its other arrays, which share memory as those do."""
    if foreign := {id(x): borrowed(x) for x in containers.leaves(tree) if is_foreign(x)}:
        tree = containers.map_tree(lambda x: foreign.get(id(x), x), tree)
    resident = [x for x in containers.leaves(tree) if isinstance(x, Array)]
    bases = {id(x.buffer): np.asarray(Array(x.buffer)) for x in resident}
    views = {
        id(x): x.map.apply(bases[id(x.buffer)]) if x.map else bases[id(x.buffer)] for x in resident
    }
    return containers.map_tree(lambda x: views.get(id(x), x), tree) if resident else tree


@contextlib.contextmanager
def _undone(flat: Flat, roots: Iterable[Root]) -> Iterator[None]:
    """Afterwards, put back the arrays, containers and variables that a call can reach."""
    arrays = [(x, np.array(x)) for x in flat.leaves if isinstance(x, np.ndarray | Array)]
    kinds = [(x, containers.container_of(x)) for x in flat.objects]
    saved = [(x, how.fill, how.split(x)) for x, how in kinds if how and how.fill]
    variables = [(root, root.read(flat.objects)) for root in roots if root.name]
    drawn = [np.random.mtrand._rand, vars(random)["_inst"], *flat.objects]
    states = [(x, generators.state_of(x)) for x in drawn if type(x) in generators.CLASSES]
    try:
        yield
    finally:
        for generator, state in states:
            generators.restore(generator, state)
        for array, contents in arrays:
            if np.asarray(array).tobytes() != contents.tobytes():
                with contextlib.suppress(ValueError):  # A read-only view is restored by its base.
                    array[...] = contents
        for container, fill, parts in saved:
            fill(container, *parts)
        for root, value in variables:
            if value is not UNBOUND and not root.is_attribute and root.read() is not value:
                root.write(value)


def _record(x: Any) -> Any:
    """A copy of a number or an array, or a description of anything else."""
    if container := containers.container_of(x):
        about, children = container.split(x)
        return f"a {type(x).__name__} of {paths.keys_of(about, len(children)) or len(children)}"
    if isinstance(x := borrowed(x), np.ndarray | np.generic | Array | int | float | complex):
        return np.array(x)
    return repr(x) if isinstance(x, str | bytes | None) else f"a {type(x).__name__}"


def _summary(x: Any) -> str:
    return x if isinstance(x, str) else f"{x.dtype}{list(x.shape)}"


def _difference(found: Any, wanted: Any, rtol: float | None) -> str | None:
    if _summary(found) != _summary(wanted):
        return f"{_summary(found)}, where Python has {_summary(wanted)}"
    if isinstance(wanted, str):
        return None
    if wanted.dtype.kind not in "OSUMm" and kind(wanted.dtype) in "fc":
        rtol = float(ml_dtypes.finfo(wanted.dtype).eps) ** 0.5 if rtol is None else rtol
        a, b = (x.astype(np.result_type(x, np.float64)) for x in (found, wanted))
        sizes = np.abs(b[np.isfinite(b)])
        agree = np.isclose(a, b, rtol, rtol * np.median(sizes) if sizes.size else 0, equal_nan=True)
    else:
        agree = np.asarray(found == wanted)
    if agree.all():
        return None
    first = np.unravel_index(np.argmin(agree), agree.shape)
    values = f"{found[first]}, where Python has {wanted[first]}"
    count = f"{np.count_nonzero(~agree)} of {agree.size} elements differ"
    return f"{count}; at {list(map(int, first))} it is {values}" if first else values
