"""Run-time errors as values: a failed check sets a code, and the host raises for it afterwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlx import ir
from rlx.errors import Error, Source, user_source
from rlx.ir import ops
from rlx.trace.core.python_state import Cell, Entry
from rlx.trace.core.state import Region, Register, current, peek


@dataclass(frozen=True, eq=False)
class Failure:
    """One way in which a call can fail. Its code is its position in the trace's list, plus one."""

    #: Makes the exception from the run-time contents of `details`.
    make: Callable[..., BaseException]
    details: tuple[Register, ...]
    source: Source | None


@dataclass(eq=False)
class Aftermath(Region):
    """What runs after a check inside `try`. Its writes must not count if the check failed."""

    failed: ir.Value = field(default=ir.FALSE)


def no_error() -> ir.Value:
    """Whether the path taken has come this far without failing."""
    code = current().error.value
    return ir.constant(code.array == 0) if isinstance(code, ir.Constant) else ops.equal(code, 0)


def check(ok: ir.Value, make: Callable[..., BaseException], *details: ir.Value) -> None:
    """Raise `make(*details)` when the program runs, unless every element of `ok` is true."""
    if ok.ndim:
        ok = ops.reduce(ok, combine=ops.bitwise_and, axes=tuple(range(ok.ndim)))
    verdict = peek(ok)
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
    """Make a refusal of any failure since the code was `before`, as `handler` cannot see it."""
    trace, source = current(), user_source()
    if (code := trace.error.value) is not before:
        trace.assign(trace.error, before)
        what = f"An exception that depends on the data reaches {handler}."
        hint = "Catch it with `try` and `except` where it arises."
        record(ops.not_equal(code, 0), lambda: Error(what, hint=hint, where=source), (), source)


def record(
    bad: ir.Value,
    make: Callable[..., BaseException],
    details: Sequence[ir.Value],
    source: Source | None,
) -> None:
    """Fail where `bad` holds, unless something failed before."""
    trace = current()
    first = ir.both(no_error(), bad)
    # Failures share registers, so that a loop with many checks still carries few values.
    keys = [(x.type, [y.type for y in details[:i]].count(x.type)) for i, x in enumerate(details)]
    registers = [trace.details.setdefault(key, Register(None)) for key in keys]
    trace.failures.append(Failure(make, tuple(registers), source))
    code = ir.constant(len(trace.failures), np.int32)
    for register, value in zip([trace.error, *registers], [code, *details]):
        old = register.value
        trace.assign(register, value if old is None else ir.select(first, value, old))


def may_have_failed() -> None:
    """Inside `try`, remember the state here, which is what a handler must find."""
    trace = current()
    if trace.catching:
        open_here = trace.regions[trace.regions.index(trace.conditional) :]
        variables = tuple(dict.fromkeys(x for region in open_here for x in region.variables))
        # A global or a nonlocal is journalled before its statement, which may be this very one.
        named = [x for x in trace.regions[-1].journal if isinstance(x, Entry | Cell)]
        journal = {place: place.get() for place in (*variables, *named)}
        trace.regions.append(Aftermath(journal=journal, variables=variables, failed=~no_error()))
