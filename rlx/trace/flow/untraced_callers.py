"""Where Python or a library calls the user's code, which would then run as it is, not rewritten.

Such code reads the real globals and writes past the journal. The protocols of iteration and `with`
are steered to the rewritten methods; whatever else a library calls is watched.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rlx.errors import Error, TraceError, is_library_file
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core import containers
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.python_state import Entry, will_change
from rlx.trace.core.runtime_errors import refuse_failures
from rlx.trace.core.state import UNBOUND, NeedsValues, Retrace, current
from rlx.trace.flow.branches import Unreachable, special
from rlx.trace.syntax.source import is_from_dataclass, nested_code

#: A refusal, or a signal of the tracer's own, is not for the program to swallow.
UNCATCHABLE = (Error, Unreachable, NeedsValues, Retrace)


def use_iterator(x: Any) -> None:
    """Call before advancing `x`. Refuses an iterator whose position would depend on the data."""
    containers.refuse_growing_list(x)
    if not hasattr(type(x), "__next__"):
        return
    trace = current()
    older = trace.conditional.conditional and trace.birth(x) < trace.conditional.start
    if older or id(x) in trace.spent or trace.outside.is_opaque(x):
        raise TraceError(
            "This iterator is advanced in a way that compiled code cannot follow: it was made "
            "outside the function, or the data decides how far it gets.",
            hint="Turn it into a list or an array first, and index that.",
        )


def use_object(x: Any) -> None:
    """Call before a method of a library's object, such as a `StringIO`, whose state is hidden."""
    use_iterator(x)
    trace = current()
    has_identity = type(x).__hash__ in (None, object.__hash__) and not containers.container_of(x)
    if has_identity and not isinstance(x, type) and 0 < trace.birth(x) < trace.conditional.start:
        raise TraceError(
            f"A `{type(x).__name__}` is used where the data decides how often that happens.",
            hint="Keep the state in lists, dicts or arrays, or use it outside the branch or loop.",
        )


def _until(end: type[Exception], item: Callable[[int], Any]) -> Iterator[Any]:
    with contextlib.suppress(end):
        for position in itertools.count():
            yield item(position)


def _watched(items: Iterator[Any], collection: Any, _: int) -> Any:
    """The next item of a collection whose `__iter__` is the library's, and calls the user's."""
    with watching(collection, *gc.get_referents(collection)):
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

    def __enter__(self) -> Any:
        entered = self.enter()
        self.error = current().error.value
        return entered

    def __exit__(self, *exception: Any) -> Any:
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
            if special(key, "__hash__"):
                with watching(key):
                    hash(key), key == key


def like(key: Any, keys: Iterable[Any]) -> list[Any]:
    """Those of `keys` that may equal `key`. A NumPy scalar would broadcast against a tuple."""
    return [x for x in keys if isinstance(x, tuple) == isinstance(key, tuple)]


def is_partly_set(x: Any) -> bool:
    """Whether `x`, a variable's or an attribute's value, has been set on some paths only."""
    return isinstance(x, Either) and any(option is UNBOUND for option in x.options.values())


def refuse_partly_set(*things: Any) -> None:
    """Call before code that would take an attribute to be there on every path."""
    for x in filter(containers.is_mutable, things):
        if any(map(is_partly_set, getattr(x, "__dict__", {}).values())):
            raise TraceError(
                "Which attributes this object has depends on the data.",
                hint="Set them in `__init__`.",
            )


def is_traced(*roots: Any) -> bool:
    return any(isinstance(x, Tracer | Either) for x in containers.reachable(roots))


@contextlib.contextmanager
def watching(*arguments: Any) -> Iterator[None]:
    """While a library has `arguments`, vet each method of theirs that it calls."""
    things = containers.reachable(arguments)
    for thing in things:
        containers.refuse_growing_list(thing)
    classes = {x if isinstance(x, type) else type(x) for x in things}
    wraps = any(type(x) is types.FunctionType and x.__closure__ for x in things)
    if sys.getprofile() or not (wraps or any(map(containers.is_user_class, classes))):
        yield
        return
    sys.setprofile(_vet)
    try:
        yield
    finally:
        sys.setprofile(None)


def _vet(frame: types.FrameType, event: str, _: Any) -> None:
    """Journal what code that is not rewritten may change, and guard the globals that it reads."""
    code = frame.f_code
    if event != "call" or type(frame.f_globals) is not dict or is_library_file(code.co_filename):
        return
    if is_from_dataclass(code) and code.co_name == "__init__":
        return
    steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
    namespace, local = current().outside.namespace(frame.f_globals), frame.f_locals
    stale = [name for name in code.co_freevars if not _is_code(local.get(name))]
    for step in steps:
        if step.opname.endswith("_GLOBAL"):
            real = frame.f_globals.get(step.argval, UNBOUND)
            same = Entry(namespace, step.argval).get() is real or _is_code(real)
            stale += [] if same and step.opname == "LOAD_GLOBAL" else [step.argval]
    if stale:
        raise TraceError(
            f"A library calls `{code.co_qualname}`, whose use of `{stale[0]}` cannot be traced.",
            hint="Call it directly, or keep that value in an attribute of the object.",
        )
    if any(step.opname.startswith(("STORE_ATTR", "STORE_SUBSCR", "CALL")) for step in steps):
        for thing in filter(containers.is_mutable, containers.reachable(local.values())):
            will_change(thing)


def _is_code(x: Any) -> bool:
    return x is None or callable(x) or isinstance(x, types.ModuleType)
