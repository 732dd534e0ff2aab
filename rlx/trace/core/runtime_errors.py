"""Run-time errors as values.

A compiled program cannot raise. A check that fails sets an int32 error code instead, unless that is
set already, and the program runs on. Afterwards the host raises the exception that the code names.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlx import ir
from rlx.errors import Error, Source, user_source
from rlx.ir import ops
from rlx.trace.core.known import inputs_of, peek
from rlx.trace.core.python_state import Cell, Entry
from rlx.trace.core.state import NeedsValues, Region, Register, current


@dataclass(frozen=True, eq=False)
class Failure:
    """One way in which a call can fail. Its code is its position in the trace's list, plus one."""

    #: Makes the exception from the run-time contents of `details`.
    make: Callable[..., BaseException]
    details: tuple[Register, ...]
    source: Source | None
    #: Whether it is a wrong guess, which plain Python knows nothing of. See `guesses`.
    is_miss: bool = False


@dataclass(eq=False)
class Aftermath(Region):
    """The code that follows a check inside `try`.

    Python would not have run it if the check failed, and a handler must not see its writes. So they
    are journalled, for `branches.discard_aftermaths` to undo on the paths where `failed` holds.
    """

    failed: ir.Value = field(default=ir.FALSE)


def no_error() -> ir.Value:
    """Whether the path taken has come this far without failing."""
    code = current().error.value
    return ir.constant(code.array == 0) if isinstance(code, ir.Constant) else ops.equal(code, 0)


def check(ok: ir.Value, make: Callable[..., BaseException], *details: ir.Value) -> None:
    """Raise `make(*details)` when the program runs, unless every element of `ok` is true."""
    if ok.ndim:
        ok = ops.reduce(ok, combine=ops.bitwise_and, axes=tuple(range(ok.ndim)))
    verdict, trace = peek(ok), current()
    if verdict is None and (for_these_sizes := trace.guards.example(ok)) is not None:
        if for_these_sizes:
            trace.guards.hold(ok)
            return
        if not trace.conditional.conditional:  # With fixed sizes, the error is NumPy's own.
            raise NeedsValues(inputs_of(ok), always=False)
    if verdict is None:
        record(~ok, make, details, user_source())
        may_have_failed()
    elif not verdict:
        arrays = [peek(x) for x in details]
        raise make(
            *(np.zeros(x.shape, x.dtype) if a is None else a for x, a in zip(details, arrays))
        )


def refuse_unless(ok: ir.Value, what: str, hint: str) -> None:
    """A refusal that applies only to calls on which `ok` is false."""
    source = user_source()
    check(ok, lambda: Error(what, hint=hint, where=source))


def refuse_failures(before: ir.Value, handler: str) -> None:
    """Turn any failure since the error code was `before` into a refusal.

    This is for a construct that Python itself runs, such as `with`. It might have caught the
    exception, but has long been left when the host raises that. `handler` names it to the user.
    """
    trace, source = current(), user_source()
    if (code := trace.error.value) is not before:
        misses = (ops.equal(code, i) for i, x in enumerate(trace.failures, 1) if x.is_miss)
        missed = functools.reduce(ops.bitwise_or, [ir.FALSE, *misses])
        trace.assign(trace.error, ir.select(missed, code, before))
        what = f"An exception that depends on the data reaches {handler}."
        hint = "Catch it with `try` and `except` where it arises."
        record(ops.not_equal(code, 0), lambda: Error(what, hint=hint, where=source), (), source)


def record(
    bad: ir.Value,
    make: Callable[..., BaseException],
    details: Sequence[ir.Value],
    source: Source | None,
    *,
    is_miss: bool = False,
) -> None:
    """Set the error code where `bad` holds, unless something failed before."""
    trace = current()
    first = ir.both(no_error(), bad)
    # Failures share registers, so that a loop with many checks still carries few values.
    keys = [(x.type, [y.type for y in details[:i]].count(x.type)) for i, x in enumerate(details)]
    registers = [trace.details.setdefault(key, Register(None)) for key in keys]
    trace.failures.append(Failure(make, tuple(registers), source, is_miss))
    code = ir.constant(len(trace.failures), np.int32)
    for register, value in zip([trace.error, *registers], [code, *details]):
        old = register.value
        trace.assign(register, value if old is None else ir.select(first, value, old))


def may_have_failed() -> None:
    """Call after the error code has changed. Inside `try`, this opens an `Aftermath`."""
    trace = current()
    if trace.catching:
        open_here = trace.regions[trace.regions.index(trace.conditional) :]
        variables = tuple(dict.fromkeys(x for region in open_here for x in region.variables))
        # In `total += x[i]`, a global or nonlocal `total` was journalled before this check, but is
        # written after it. So the aftermath has to know of it as well.
        named = [x for x in trace.regions[-1].journal if isinstance(x, Entry | Cell)]
        journal = {place: place.get() for place in (*variables, *named)}
        trace.regions.append(Aftermath(journal=journal, variables=variables, failed=~no_error()))
