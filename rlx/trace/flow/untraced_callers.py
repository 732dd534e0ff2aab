"""Where Python or a library calls the user's code, which would then run as it is, not rewritten.

Such code reads the real globals and writes past the journal. The protocols of iteration and `with`
are steered to the rewritten methods; whatever else a built-in calls is followed by its names.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rlx.errors import Error, TraceError
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core import containers
from rlx.trace.core.handles import Handle
from rlx.trace.core.members import record_member
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.placeholders import Sealed, refuse_growing_list
from rlx.trace.core.runtime_errors import refuse_failures
from rlx.trace.core.state import UNBOUND, NeedsValues, Retrace, current
from rlx.trace.core.world import will_outlast_tracing
from rlx.trace.flow.branches import Unreachable, is_callers_object, special
from rlx.trace.host.unrewritten import called_back

#: A refusal, or a signal of the tracer's own, is not for the program to swallow.
UNCATCHABLE = (Error, Unreachable, NeedsValues, Retrace)


def use_iterator(x: Any) -> None:
    """Call before advancing `x`. Refuses an iterator whose position would depend on the data."""
    refuse_growing_list(x)
    if not hasattr(type(x), "__next__"):
        return
    trace = current()
    older = trace.conditional.conditional and trace.birth(x) < trace.conditional.start
    if older or trace.outside.is_opaque(x):
        raise _lost_iterator()
    refuse_spent(x)


def refuse_spent(x: Any) -> None:
    if id(x) in current().spent:
        raise _lost_iterator()


def _lost_iterator() -> TraceError:
    return TraceError(
        "This iterator is advanced in a way that compiled code cannot follow: it was made "
        "outside the function, or the data decides how far it gets.",
        hint="Turn it into a list or an array first, and index that.",
    )


def _until(end: type[Exception], item: Callable[[int], Any]) -> Iterator[Any]:
    with contextlib.suppress(end):
        for position in itertools.count():
            current().awaits_an_end += 1
            try:
                found = item(position)
            finally:
                current().awaits_an_end -= 1
            yield found


def _watched(items: Iterator[Any], collection: Any, _: int) -> Any:
    """The next item of a collection whose `__iter__` is the library's, and calls the user's."""
    with called_back(collection, *gc.get_referents(collection)):
        return next(items)


def iterable(x: Any) -> Any:
    """`x`, about to be iterated over by Python itself."""
    use_iterator(x)
    if method := special(x, "__iter__"):
        x = current().made(method())
    elif getattr(getattr(type(x), "__iter__", None), "__module__", "") == "collections.abc":
        return current().made(_until(StopIteration, functools.partial(_watched, iter(x), x)))
    elif not hasattr(type(x), "__iter__") and (method := special(x, "__getitem__")):
        return current().made(_until(IndexError, method))
    return iterator(x)


def has_own_iterator(x: Any) -> bool:
    return containers.is_user_class(type(x)) and bool(special(x, "__iter__"))


def with_position(x: Any) -> Any:
    """`x`, but an iterator if it is `ndarray.flat`, which is otherwise traced as an array."""
    return iter(x) if isinstance(x, Tracer) and x.python_type is np.flatiter else x


def iterator(x: Any) -> Any:
    """`x`, about to be advanced by Python itself."""
    x = with_position(x)
    if advance := special(x, "__next__"):
        return current().made(_until(StopIteration, lambda _: advance()))
    use_iterator(x)
    return x


class _Manager:
    """Wraps a context manager, so that `with` calls the rewritten `__enter__` and `__exit__`.

    `__exit__` never sees a run-time failure, so one is refused if it might have been swallowed.
    """

    def __init__(self, x: Any) -> None:
        self.enter = special(x, "__enter__") or x.__enter__
        self.leave = (own := special(x, "__exit__")) or x.__exit__
        self.catches = isinstance(x, contextlib.suppress | contextlib.ExitStack) or (
            own and (current().catching or _reads_arguments(own.__code__))
        )
        self.is_watching = bool(self.catches) or isinstance(x, contextlib._GeneratorContextManager)

    def __enter__(self) -> Any:
        entered = self.enter()
        self.error = current().error.value
        current().world.watchers += self.is_watching
        return entered

    def __exit__(self, *exception: Any) -> Any:
        current().world.watchers -= self.is_watching
        swallows = self.leave(*exception)
        if (swallows or self.catches) and not isinstance(exception[1], Error | Retrace):
            refuse_failures(self.error, "a context manager")
        return swallows and not isinstance(exception[1], UNCATCHABLE)


def _reads_arguments(method: types.CodeType) -> bool:
    """Whether a method names any of its positional arguments but the first."""
    count = method.co_argcount + bool(method.co_flags & inspect.CO_VARARGS)
    named = (step.argval for step in dis.get_instructions(method))
    names = [y for x in named for y in (x if isinstance(x, tuple) else [x])]
    return any(name in names for name in method.co_varnames[1:count])


def manager(x: Any) -> Any:
    """`x`, about to be entered by a `with` statement."""
    if isinstance(x, Handle) or (is_callers_object(x) and not containers.is_user_class(type(x))):
        return Handle.manager(x)
    will_outlast_tracing(x)
    return _Manager(x) if isinstance(x, contextlib.AbstractContextManager) else x


@contextlib.contextmanager
def around_yield(has_handlers: bool) -> Iterator[None]:
    """Goes around the body of a `try` that has a `yield`, and so is run by Python itself.

    Its handlers cannot catch a run-time failure, so one is refused. A bare `finally` is harmless,
    unless a handler further out would see what it did.
    """
    trace = current()
    error = trace.error.value
    try:
        yield
    except (Error, Retrace, GeneratorExit):
        error = trace.error.value
        raise
    finally:
        if error is not trace.error.value and (has_handlers or trace.catching):
            refuse_failures(error, "a `try` around `yield`")


def use_keys(container: Any, *keys: Any) -> None:
    """Call before a dict or a set looks `keys` up, which runs their methods as they are."""
    if isinstance(container, dict | set | frozenset):
        for key in containers.reachable(keys):
            if type(key).__hash__ is object.__hash__ and id(key) in current().doubles:
                raise TraceError(
                    f"This `{type(key).__name__}` is a key, and the data decides which it is.",
                    hint="Use its number or its position as the key.",
                )
            if special(key, "__hash__"):
                with called_back(key):
                    hash(key), key == key


def like(key: Any, keys: Iterable[Any]) -> list[Any]:
    """Those of `keys` that may equal `key`. A NumPy scalar would broadcast against a tuple."""
    return [x for x in keys if isinstance(x, tuple) == isinstance(key, tuple)]


def is_partly_set(x: Any) -> bool:
    """Whether `x`, a variable's or an attribute's value, has been set on some paths only."""
    return isinstance(x, Either) and any(option is UNBOUND for option in x.options.values())


def refuse_partly_set(*things: Any, is_remade: bool = False) -> None:
    """Call before code that would take an attribute to be there on every path.

    A record in a pool has none, unless it `is_remade` on the host first.
    """
    for x in filter(containers.is_mutable, things):
        if not is_remade and (member := record_member(x)):
            member.refuse()
        if any(map(is_partly_set, getattr(x, "__dict__", {}).values())):
            raise TraceError(
                "Which attributes this object has depends on the data.",
                hint="Set them in `__init__`.",
            )


def is_traced(*roots: Any) -> bool:
    return any(isinstance(x, Tracer | Either | Sealed) for x in containers.reachable(roots))
