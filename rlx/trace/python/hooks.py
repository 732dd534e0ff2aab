"""What rewritten code calls. Each hook does what Python does, and understands traced values.

The rewriter names a hook as an attribute of this module, so the imports here are hooks too.
"""

# ruff: noqa: F401
from __future__ import annotations

import builtins
import functools
import importlib
import types
from collections import abc
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import ops
from rlx.trace.core import containers
from rlx.trace.core.handles import Handle
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.placeholders import Keyed, can_grow, refuse_growing_list
from rlx.trace.core.python_state import Entry, cells_of
from rlx.trace.core.runtime_errors import check
from rlx.trace.core.state import UNBOUND, current
from rlx.trace.flow import branches, list_reads, untraced_callers
from rlx.trace.flow.branches import Thunk, boolean, returned, splitting, then
from rlx.trace.flow.exceptions import attempt, conclude, throwable
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.indexed_iterables import Series, as_series
from rlx.trace.flow.loops import (
    Comprehension,
    concatenated,
    each,
    for_,
    temporary,
    wants_loops,
    while_,
)
from rlx.trace.flow.signals import BREAK, CONTINUE, Return, Variables
from rlx.trace.flow.untraced_callers import UNCATCHABLE, around_yield, manager
from rlx.trace.python import (
    number_stand_ins,  # This and the last two fill in `calls.STAND_INS`.
    records,
    stand_ins,
    stdlib_bodies,
)
from rlx.trace.python.access import Attribute, attribute, bound, method, updating, will_rebind
from rlx.trace.python.calls import callee, dropping, has_effects
from rlx.trace.python.items import Item, item, owner
from rlx.trace.python.operators import (
    and_,
    compare,
    if_,
    is_extendable,
    not_,
    operate,
    operate_in_place,
    or_,
)
from rlx.trace.python.starred import arguments, keywords, starred_callee, starred_method
from rlx.trace.python.text import formatted, joined
from rlx.trace.syntax.expressions import LAZY
from rlx.trace.syntax.liveness import FOLDS

#: `key[1:, 2]` is the key of that subscript, as a value.
key = np.s_
#: The classes whose pattern `cls(x)` matches the subject itself.
_SELF_MATCHING = (bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def made(x: Any) -> Any:
    """Note that the program has just made `x`, as with a list or dict display."""
    if isinstance(x, dict | set):
        untraced_callers.use_keys(x, *x)
    return records.admitted(current().made(x))


def assert_(test: Any, message: Thunk | None) -> None:
    def fail() -> None:
        raise AssertionError(message()) if message else AssertionError

    if __debug__:
        if_(test, lambda: None, fail)


def new_variables(closure: types.FunctionType) -> None:
    """Call on entering a function, for its variables that `nonlocal` or `:=` may assign."""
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


def assign(closure: types.FunctionType, value: Any) -> Any:
    """`name := value`, for the one name that `closure` mentions."""
    will_assign(closure)
    for variable in cells_of(closure):
        variable.set(value)
    closure.__globals__.update(dict.fromkeys(closure.__code__.co_names, value))
    return value


def _is_instance(x: Any, classes: Any) -> Any:
    return callee(isinstance)(x, classes)


@splitting
def is_sequence(x: Any, size: int, or_more: bool) -> Any:
    """Whether a sequence pattern of this size fits."""
    fits = _is_instance(x, abc.Sequence) and not _is_instance(x, str | bytes | bytearray)
    return fits and operate("ge" if or_more else "eq", callee(len)(x), size)


def is_mapping(x: Any) -> Any:
    return _is_instance(x, abc.Mapping)


def is_set(x: Any) -> Any:
    return compare(("is not",), x, UNBOUND)


def other_items(x: Any, keys: list[Any]) -> Any:
    """What `**rest` matches in a mapping pattern that names these `keys`."""
    return made({key: item(x, key) for key in iterable(x) if key not in keys})


def matched_attribute(x: Any, cls: type, key: int | str) -> Any:
    """What a class pattern matches under a name or at a position, or UNBOUND."""
    if isinstance(key, int):
        if key == 0 and issubclass(cls, _SELF_MATCHING) and not hasattr(cls, "__match_args__"):
            return x
        if key >= len(names := getattr(cls, "__match_args__", ())):
            raise TypeError(f"{cls.__name__}() accepts {len(names)} positional sub-patterns")
        key = names[key]
    return callee(getattr)(x, key, UNBOUND)


def iterable(x: Any) -> Any:
    """`x`, about to be iterated over by Python itself."""
    if isinstance(x, Either):
        return branches.split(x, lambda option: tuple(iterable(option)))
    return untraced_callers.iterable(x)


def of_length(x: Any, count: int) -> Any:
    """`x`, about to be unpacked into `count` targets, which settles its length if that varies."""
    if isinstance(x, Either):  # An option of another length raises, on its own path.
        return branches.split(
            x, lambda option: _counted(tuple(iterable(of_length(option, count))), count)
        )
    if not (GrowingList.of(x) or Keyed.of(x)) or (series := as_series(x)) is None:
        return x
    fits = ops.equal(ir.index(series.count), count)
    check(fits, lambda: ValueError(f"wrong number of values to unpack (expected {count})"))
    return tuple(map(series.item, range(count)))


def _counted(items: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    if len(items) != count:
        raise ValueError(f"wrong number of values to unpack (expected {count})")
    return items


def around_star(x: Any, before: int, after: int) -> Any:
    """`x`, about to be unpacked into this many targets on each side of a starred one.

    If the data decides its length, the starred list gets a `Tail`, and so is a growing one.
    """
    if not (GrowingList.of(x) or Keyed.of(x)) or (series := as_series(x)) is None:
        return iterable(x)
    count, least = ir.index(series.count), before + after
    check(count >= least, lambda: ValueError(f"not enough values to unpack (expected {least})"))
    rest = concatenated(Series(ops.maximum(count - least, 0), lambda i: series.item(i + before)))
    ends = (series.item(count - after + i) for i in range(after))
    return *map(series.item, range(before)), *rest, *ends


def unpacked_items(x: Any, nested: bool) -> Any:
    """The items of `x`, each about to be unpacked; with `nested`, into a nested target."""
    return map(unpacked if nested else iterable, iterable(x))


def unpacked(x: Any, pattern: tuple[Any, ...] = ()) -> Any:
    """`x`, about to be unpacked into a target that unpacks its items as `pattern` says."""

    def refuse(part: Any, inner: tuple[Any, ...]) -> None:
        refuse_growing_list(part)
        if not inner or type(part) not in (list, tuple):
            for node in containers.nodes(part):
                refuse_growing_list(node)
        for child, target in zip(part, inner) if type(part) in (list, tuple) else ():
            if target is not None:
                refuse(child, target)

    refuse(x, pattern)
    return iterable(x)


class _Spelling:
    def __getattribute__(self, name: str) -> str:
        return name


#: `spelling.__x` is the string "__x" as Python mangles it there, which is "_Class__x" in a class.
spelling = _Spelling()


def collected(run: Any) -> list[Any]:
    """The value of a list comprehension."""
    items = made([])
    run(lambda x: method(items, "append")(x))
    return items


def keyed(is_set: bool, items: Any) -> Any:
    """The value of a display or a comprehension that makes a set, or a dict of pairs."""
    found = made(set() if is_set else {})

    def put(item: Any) -> None:
        if is_set:
            method(found, "add")(item)
        else:
            Item(found, item[0]).value = item[1]

    each(items, put)
    return found


def spread(whole: Any, part: Any) -> Any:
    """A display so far, having taken in `*part` or `**part`."""
    if not isinstance(whole, list | dict | set):
        return operate("add", whole, callee(tuple)(part))
    if isinstance(whole, dict):
        branches.split(part, _require_mapping)
    method(whole, "extend" if isinstance(whole, list) else "update")(part)
    return whole


def _require_mapping(x: Any) -> None:
    if not (isinstance(x, Handle) or hasattr(x, "keys")):
        raise TypeError(f"{type(x).__name__!r} object is not a mapping")


def folding(function: Any, run: Any, generator: Thunk) -> Any:
    """What a call like `sum(... for ...)` runs.

    If `function` really is `sum` or one of its kin, it gets the generator's loops, `run`, which can
    roll. Any other function gets the real `generator()`.
    """
    items = Comprehension(run) if _folds(function) else generator()
    return functools.partial(callee(function), items)


def consuming(function: Any, maker: Any = None) -> Any:
    """What a call like `sum(f())` runs, where `f` may be a generator.

    `next` leaves a generator fit for more, so it takes one as loops only from a lazy `maker`.
    """
    if not (uses_up(function) or (function is next and is_lazy(maker))):
        return callee(function)

    def consume(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_item = args and function in (min, max)
        return callee(function)(x if is_item else temporary(x), *args, **kwargs)

    return consume


def uses_up(function: Any) -> bool:
    return _folds(function) and function is not next


def is_lazy(function: Any) -> bool:
    return any(function is f for f in LAZY)


def loops_if(conditions: tuple[bool, ...], run: Any, generator: Thunk) -> Any:
    """The argument in `enumerate(... for ...)`, given whether each call around is what it seems."""
    return Comprehension(run) if all(conditions) else generator()


def temporary_if(conditions: tuple[bool, ...], x: Any) -> Any:
    """The same for `enumerate(f())`, where `f` may be a generator."""
    return temporary(x) if all(conditions) else x


def _folds(function: Any) -> bool:
    target = function.__self__ if isinstance(function, types.BuiltinMethodType) else None
    extends = can_grow(target) and function.__name__ == "extend"
    return extends or any(function is f for f in FOLDS)
