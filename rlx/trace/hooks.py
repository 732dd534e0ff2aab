"""What rewritten code calls. Each hook does what Python does, and understands traced values."""

# ruff: noqa: F401
from __future__ import annotations

import importlib
import types
from typing import Any

import numpy as np

from rlx.errors import TraceError
from rlx.trace import arrays, control, lists, natives, trees
from rlx.trace.access import Attribute, Item, attribute, bound, item, method, updating, will_rebind
from rlx.trace.calls import callee
from rlx.trace.control import BREAK, CONTINUE, Return, Thunk, Variables, boolean, returned, then
from rlx.trace.either import Either
from rlx.trace.expressions import and_, compare, if_, not_, operate, operate_in_place, or_
from rlx.trace.handlers import attempt, conclude, throwable
from rlx.trace.loop_patterns import make_room
from rlx.trace.loops import Comprehension, each, for_, while_
from rlx.trace.natives import UNCATCHABLE, around_yield, manager
from rlx.trace.places import UNBOUND, Entry, cells_of
from rlx.trace.rewrite_expressions import FOLDS
from rlx.trace.state import current
from rlx.trace.text import formatted, joined
from rlx.trace.tracer import Kind, Tracer

key = np.s_


def made(x: Any) -> Any:
    if isinstance(x, dict | set):
        natives.use_keys(x, *x)
    return current().made(x)


def assert_(test: Any, message: Thunk | None) -> None:
    def fail() -> None:
        raise AssertionError(message()) if message else AssertionError

    if __debug__:
        if_(test, lambda: None, fail)


def new_variables(closure: types.FunctionType) -> None:
    for variable in cells_of(closure):
        made(variable.owner)


def will_assign(closure: types.FunctionType) -> None:
    """Call before assigning the `nonlocal` and `global` names that `closure` mentions."""
    trace = current()
    for variable in cells_of(closure):
        trace.touch(variable, trace.birth(variable.owner))
    for name in closure.__code__.co_names:
        will_rebind(closure.__globals__, name)


def will_look_up(closure: types.FunctionType) -> None:
    """Call before a class body, which finds only the globals that have been read already."""
    for name in closure.__code__.co_names:
        Entry(closure.__globals__, name).get()


def delete_global(name: str) -> None:
    raise TraceError(f"The global `{name}` is deleted in compiled code.", hint="Set it to None.")


def imported(module: str, name: str) -> Any:
    return attribute(importlib.import_module(module), name)


def subject(x: Any, by_class: bool) -> Any:
    """What a `match` statement matches, which must be known."""

    def concrete(part: Any) -> Any:
        if isinstance(part, Either):
            part.refuse()
        tested = isinstance(part, Tracer) and (by_class or part.kind is not Kind.ARRAY)
        return part.concrete("in a `match` statement", "Use `if` and `elif`.") if tested else part

    unpacked = (arrays.has_tracer(x) and by_class) or isinstance(x, tuple | Tracer | Either)
    return trees.map_data(concrete, x) if unpacked else x


def iterable(x: Any) -> Any:
    """`x`, about to be iterated over by Python itself."""
    if isinstance(x, Either):
        return control.split(x, lambda option: tuple(iterable(option)))
    return natives.iterable(x)


def unpacked(x: Any) -> Any:
    """`x`, about to be unpacked into a target that unpacks its items as well."""
    for part in trees.nodes(x):
        trees.look_at(part)
    return iterable(x)


class _Spelling:
    def __getattribute__(self, name: str) -> str:
        return name


spelling = _Spelling()


def collected(run: Any) -> list[Any]:
    """The value of a list comprehension."""
    items = made([])
    run(lambda x: method(items, "append")(x))
    return items


def folding(function: Any, run: Any, generator: Thunk) -> Any:
    """The argument of a call like `sum(... for ...)`: loops that can roll, for the real `sum`."""
    folds = any(function is f for f in FOLDS.values())
    return Comprehension(run) if folds else generator()
