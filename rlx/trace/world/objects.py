"""What Python's syntax does with an object on the host: attributes, items, loops and `with`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, MappingView
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlx import generators, journal
from rlx.errors import Error, TraceError, user_source
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import METHODS, Tracer
from rlx.trace.core import containers, coverage
from rlx.trace.core.coverage import NotCovered
from rlx.trace.core.handles import END, Handle, MethodCaller
from rlx.trace.core.runtime_errors import refuse_failures
from rlx.trace.core.state import current
from rlx.trace.core.world import is_noted, start_again
from rlx.trace.flow import branches, loops
from rlx.trace.flow.signals import Signal, Variables
from rlx.trace.flow.untraced_callers import UNCATCHABLE
from rlx.trace.host.captures import ADDRESS, Root
from rlx.trace.world import draws, libraries, outlines, sharing
from rlx.trace.world.calls import HostFunction
from rlx.trace.world.natures import ANYTHING, READS, Nature

#: The note that attributes are read by host calls, and not before the call as hidden arguments.
_LATE_ATTRIBUTES = "attributes are read when the function runs"
_IN_PLACE = {f"i{x}" for x in "add sub mul matmul truediv floordiv mod pow and or xor".split()}
_LOCKS = ("_thread", "threading", "multiprocessing.synchronize")


def class_of(x: Any) -> type:
    return x.cls if isinstance(x, Handle) else type(x)


def _nature(x: Any, name: str) -> Nature:
    return libraries.nature_of_method(class_of(x), name)


def apply(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An operator or a built-in function, on the host. It reads its operands, unless in place."""
    name = function.__name__
    changes = function in (next, tuple) or name in _IN_PLACE
    always = {bool: bool, float: float, complex: complex, hasattr: bool, operator.contains: bool}
    expected = outlines.Number(always[function]) if function in always else None
    return HostFunction(function, ANYTHING if changes else READS, name, (), True, expected)(
        *args, **kwargs
    )


def text(render: Callable[..., str], *args: Any, **kwargs: Any) -> Any:
    """Text that shows an object as it is at this point."""
    return HostFunction(render, READS, "str", expected=outlines.Object(str))(*args, **kwargs)


def method(x: Any, name: str) -> Callable[..., Any]:
    cls = class_of(x)
    if cls in generators.CLASSES and draws.is_draw(cls, name):
        return draws.Draw(x, cls, name)
    if name == "acquire":
        _note_lock(cls)
    host = HostFunction(MethodCaller(name), _nature(x, name), f"{cls.__name__}.{name}", (x,))
    coverage.load_family(f"{cls.__module__}.{cls.__name__}")
    if isinstance(x, Handle) and (implementation := coverage.HANDLE_METHODS.get((cls, name))):
        return functools.partial(_if_covered, functools.partial(implementation, x), host)
    return host


def _if_covered(
    traced: Callable[..., Any], host: HostFunction, /, *args: Any, **kwargs: Any
) -> Any:
    try:
        return traced(*args, **kwargs)
    except NotCovered:
        return host(*args, **kwargs)


def _statement(function: Callable[..., Any], x: Any) -> HostFunction:
    return HostFunction(function, ANYTHING, function.__name__, (x,), is_used=False)


def special(x: Any, name: str) -> Callable[..., Any] | None:
    """As `branches.special`. Arithmetic is left to `operators`, as the other operand has a say."""
    cls = class_of(x)
    if name == "__bool__":
        has_truth = hasattr(cls, "__bool__") or hasattr(cls, "__len__")
        return functools.partial(apply, bool, x) if has_truth else lambda: True
    if not any(name in vars(base) for base in cls.__mro__):
        return None
    match name:
        case "__len__" | "__next__":
            return functools.partial(apply, len if name == "__len__" else next, x)
        case "__getitem__" | "__contains__":
            return functools.partial(apply, getattr(operator, name), x)
        case "__setitem__" | "__delitem__":
            return _statement(getattr(operator, name), x)
        case "__call__":
            return HostFunction(operator.call, _nature(x, name), cls.__name__, (x,))
        case "__iter__":
            return lambda: Handle.__iter__(x)
    return None


def _is_early(x: Any, name: str) -> bool:
    """Whether an attribute of the caller's object can be read before the call, as data."""
    module = type(x).__module__
    computes = module.startswith(libraries.NUMERICAL) and not module.startswith("numpy.random")
    if name.startswith("__") or not (computes or name in getattr(x, "__dict__", ())):
        return False
    return not callable(getattr(x, name, callable))


def reads_late() -> bool:
    return is_noted(_LATE_ATTRIBUTES)


def attribute(x: Any, name: str, *default: Any) -> Any:
    outside = current().outside
    if name == "__class__":
        return class_of(x)
    is_callers = isinstance(x, Handle) and x.position is not None
    if is_callers and not reads_late() and _is_early(outside.flat.objects[x.position], name):
        return outside.read(Root(x, name))
    return HostFunction(getattr, READS, f"{class_of(x).__name__}.{name}")(x, name, *default)


def has_attribute(x: Handle, name: str) -> Any:
    """What its class has as a method needs no asking."""
    return callable(getattr(x.cls, name, None)) or apply(hasattr, x, name)


def next_item(x: Any, *default: Any) -> Any:
    return HostFunction(next, ANYTHING, "next", varies=True)(x, *default)


def as_array(x: Handle, dtype: np.dtype | None) -> Any:
    if issubclass(x.cls, np.ndarray) and x.cls not in (np.ndarray, np.memmap):
        array: Any = x  # A plain view would lose its mask, or whatever else it has.
    else:
        array = HostFunction(np.asarray, READS, "numpy.asarray")(x, dtype)
    if isinstance(array, Handle):
        error = TraceError(
            f"This `{x.cls.__name__}` does not hold numbers that compiled code can compute with.",
            hint="Use a bool, integer, floating or complex dtype of at most 64 bits a part.",
        )
        error.culprit = None if x.position is None else current().outside.flat.objects[x.position]
        raise error
    return operations.asarray(array)


def set_attribute(x: Any, name: str, value: Any) -> None:
    _statement(setattr, x)(name, value)


def delete_attribute(x: Any, name: str) -> None:
    _statement(delattr, x)(name)


def finish() -> None:
    """Call at the end of a trace, which starts again if it has taken too much for granted."""
    world, outside = current().world, current().outside
    sharing.check_left_roots()
    early = [x for x in outside.roots if x.is_attribute and x.name != ADDRESS]
    if early and (world.uses_objects or world.changes_objects) and not reads_late():
        values = containers.reachable(x.read(outside.flat.objects) for x in early)
        rebound = (outside.has_rebound(x.owner, x.name or "") for x in early)
        if world.changes_objects or any(map(outside.has_changed, values)) or any(rebound):
            start_again(_LATE_ATTRIBUTES)
    if world.lock and (
        any(outside.changes()) or any(map(outside.has_changed, outside.flat.objects))
    ):
        raise TraceError(
            "A lock does not guard what compiled code writes, which is written when the call ends.",
            hint="Take the lock around the call.",
            where=world.lock,
        )


def loop(x: Any, body: loops.Body, variables: Variables) -> Signal:
    """A `for` loop, which asks the host for each item."""
    # A mapping's keys are most likely the same names each time, which the trace may need to know.
    if issubclass(class_of(x), Mapping | MappingView) and not isinstance(
        x := apply(tuple, x), Handle
    ):
        return branches.split(x, lambda items: loops.iterate(items, body, variables), variables)
    ask = HostFunction(next, ANYTHING, "next", expected=outlines.outline_of(END), varies=True)
    return loops.over_answers(functools.partial(ask, apply(iter, x), END), body, variables)


def _note_lock(cls: type) -> None:
    if cls.__module__ in _LOCKS:
        current().world.lock = current().world.lock or user_source()


def _enter(x: Any) -> Any:
    leave, entered = type(x).__exit__, type(x).__enter__(x)
    journal.current().exits.append(functools.partial(leave, x))  # type: ignore[union-attr]
    return entered


def _leave(error: BaseException | None) -> None:
    if journal.current().exits.pop()(error and type(error), error, None) and error:  # type: ignore[union-attr]
        raise Error(
            "An exception that depends on the data reaches a context manager.",
            hint="Catch it with `try` and `except` where it arises.",
        ) from error


@dataclass
class Manager:
    """`with` on the host. If the call fails inside, its journal leaves the statement."""

    thing: Any

    def __enter__(self) -> Any:
        _note_lock(cls := class_of(self.thing))
        entered = HostFunction(_enter, ANYTHING, f"with {cls.__name__}")(self.thing)
        self.error = current().error.value
        return entered

    def __exit__(self, cls: Any, error: BaseException | None, traceback: Any) -> None:
        if current().catching and (error is None or isinstance(error, branches.Unreachable)):
            refuse_failures(self.error, "a context manager, inside `try`")
        if not isinstance(error, UNCATCHABLE):
            HostFunction(_leave, ANYTHING, "the end of `with`", is_used=False)(error)


def is_left_to_host(x: Tracer, name: str) -> bool:
    is_method = callable(getattr(x.python_type, name, None)) and not name.startswith("_")
    changes_memory = name in ("resize", "setflags")
    return is_method and not (name in METHODS or changes_memory or current().world.closed_to)


def text_method(x: containers.Text, name: str) -> HostFunction:
    return HostFunction(MethodCaller(name), READS, f"str.{name}", (x,))


def array_method(x: Tracer, name: str) -> HostFunction:
    """A method of `ndarray` that rlx lacks, such as `tofile`."""
    nature = ANYTHING if name in ("tofile", "dump") else READS
    return HostFunction(MethodCaller(name), nature, f"{x.python_type.__name__}.{name}", (x,))


Handle.apply, Handle.special, Handle.method = staticmethod(apply), special, method
Handle.as_array, Handle.attribute = as_array, attribute
Handle.loop, Handle.manager = loop, lambda x: Manager(x)
