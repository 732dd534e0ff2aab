"""`try` and `except` around code that may fail at run time: a branch on the error code."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import Error
from rlx.ir import ops
from rlx.trace.arrays.tracer import new_array
from rlx.trace.core.containers import Text
from rlx.trace.core.handles import Handle
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.python_state import DEAD
from rlx.trace.core.runtime_errors import Failure, may_have_failed
from rlx.trace.core.state import Region, current
from rlx.trace.flow import branches, row_leaves
from rlx.trace.flow.branches import Unreachable
from rlx.trace.flow.signals import Block, Raised, Signal, Variables


def attempt(
    body: Block,
    caught: Callable[[], Any],
    handle: Callable[[BaseException], Signal],
    otherwise: Block,
    inspected: bool,
    variables: Variables,
) -> Signal:
    """A `try` statement.

    `caught()` gives the classes that its handlers name, `handle` runs the right one of those, and
    `otherwise` is its `else`. `inspected` says whether a handler looks at more than the error's
    type. If none does, all the failures of one type share one traced copy of their handler.
    """
    trace, raised = current(), None
    signal: Any = DEAD
    first, error = len(trace.failures), trace.error.value
    trace.catching += 1
    try:
        with trace.region(Region(variables=variables.places())):
            depth = len(trace.regions)
            try:
                signal = body()
            except (Error, RecursionError):
                raise
            except Exception as static:
                raised = static
            except Unreachable:
                pass
            # A check before the `raise` may fail first, so both have to be decided at run time.
            if raised and trace.error.value is not error:
                branches.fail(raised)
                raised = None
            signal = branches.discard_aftermaths(signal, depth)
    finally:
        trace.catching -= 1
    if raised:
        return handle(raised)

    # The body's failures that a handler catches, each with its error code.
    groups: dict[int | type, list[tuple[int, BaseException]]] = {}
    for code, failure in enumerate(trace.failures[first:], first + 1):
        exception = _stand_in(failure)
        if isinstance(exception, caught()) and not isinstance(exception, Error):
            groups.setdefault(code if inspected else type(exception), []).append((code, exception))

    def recover(exception: BaseException) -> Signal:
        trace.assign(trace.error, ir.constant(0, np.int32))
        return handle(exception)

    def dispatch(rest: list[list[tuple[int, BaseException]]]) -> Signal:
        if not rest:
            if signal is DEAD:
                raise Unreachable
            if trace.error.value is not error:
                may_have_failed()
            return branches.then(signal, otherwise, variables)
        matches = (ops.equal(trace.error.value, code) for code, _ in rest[0])
        handled = functools.reduce(ops.bitwise_or, matches)
        return branches.branch(
            handled, lambda: recover(rest[0][0][1]), lambda: dispatch(rest[1:]), variables
        )

    return dispatch(list(groups.values()))


def throwable(error: Any) -> Any:
    """`error`, about to be raised. If the path decides what it is, each path raises its own."""

    def throw(option: Any) -> None:
        if type(option) is Handle:
            Handle.apply(_raise, option)
            raise branches.Unreachable
        raise option

    return branches.split(error, throw) if isinstance(error, Either | Handle) else error


def _raise(error: BaseException) -> None:
    raise error


def conclude(body: Block, final: Block, variables: Variables) -> Signal:
    """`try` with `finally`."""

    def resume(signal: Signal) -> Signal:
        if isinstance(signal, Raised):
            raise throwable(signal.error)
        return signal

    signal = attempt(body, lambda: BaseException, Raised, lambda: None, True, variables)
    return branches.then(final(), lambda: branches.split(signal, resume, variables), variables)


def _stand_in(failure: Failure) -> BaseException:
    """The exception as a handler sees it, made of traced values.

    If making it needs the real values, it gets just a message, which is rendered at run time.
    """

    def message(*arrays: np.ndarray) -> str:
        real = failure.make(*arrays)
        if any(isinstance(x, Collection) and type(x) is not str for x in real.args):
            raise Error(
                "A handler reads a container from an exception, and the data decides its size.",
                hint="Keep it in a variable.",
                where=failure.source,
            )
        return str(real)

    values = [register.value for register in failure.details]
    with contextlib.suppress(Error):
        exception = failure.make(*map(new_array, values))
        row_leaves.read_only([exception.args, list(vars(exception).values())])
        return exception
    exception = failure.make(*(np.zeros(x.shape, x.dtype) for x in values))
    if values:
        exception.args = (Text(message, *map(new_array, values)),)
        vars(exception).clear()
    return exception
