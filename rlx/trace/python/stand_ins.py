"""Stand-ins, which understand traced values, for the built-ins and the standard library.

Those that compute with numbers are in `number_stand_ins`.
"""

from __future__ import annotations

import abc
import collections
import copy
import dataclasses
import functools
import heapq
import itertools
import math
import operator
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError, user_source
from rlx.ir import ops
from rlx.ir.types import INT64, kind
from rlx.trace.arrays import indexing
from rlx.trace.arrays.tracer import Kind, Tracer, number
from rlx.trace.core import containers, coverage
from rlx.trace.core.handles import Handle
from rlx.trace.core.members import record_member
from rlx.trace.core.placeholders import Keyed, Sealed
from rlx.trace.core.state import UNBOUND, current
from rlx.trace.flow import branches, combinators, indexed_iterables, loops, untraced_callers
from rlx.trace.flow.branches import boolean, special, splitting
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.indexed_iterables import SeriesIterator, is_resumed
from rlx.trace.flow.loops import fold
from rlx.trace.host.traps import refuse_traps
from rlx.trace.host.unrewritten import called_back
from rlx.trace.python import (
    dataclass_bodies,
    deep_copies,
    list_methods,
    records,
    stdlib_bodies,
    tables,
    text,
)
from rlx.trace.python.access import Attribute, attribute, class_of_array, method, usual_attribute
from rlx.trace.python.calls import STAND_INS, call_native, callee, if_ragged, on_a_list, sort_list
from rlx.trace.python.items import Item, item
from rlx.trace.python.operators import if_, natively, not_, operate, operate_in_place
from rlx.trace.python.sealed import GrowingTuple, sealed_if_set, tuple_of
from rlx.trace.syntax.expressions import OPERATORS
from rlx.trace.syntax.liveness import STATISTICS
from rlx.trace.world import folding, objects

_SELECTIONS = (
    itertools.combinations,
    itertools.combinations_with_replacement,
    itertools.permutations,
)


def _selections(native: Any, /, iterable: Any, *args: Any, **kwargs: Any) -> Any:
    if not list_methods.is_ragged(iterable) or isinstance(iterable, Handle) or len(args) != 1:
        return combinators.make_selections(native, iterable, *args, **kwargs)
    if (size := operator.index(*args)) < 0:
        raise ValueError("r must be non-negative")
    return callee(stdlib_bodies.selections)(native.__name__, as_list(iterable), size, ())


def _opened(x: Any) -> Any:
    """The iterator of a user's object, which may be one over a series; else `x`."""
    return untraced_callers.iterable(x) if untraced_callers.has_own_iterator(x) else x


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    iterable = _opened(iterable)
    if isinstance(iterable, loops.Comprehension) or is_resumed(iterable):
        return callee(stdlib_bodies.numbered)(iterable, start)
    return combinators.make_enumerate(iterable, start)


def _zip(*iterables: Any, **kwargs: Any) -> Any:
    iterables = tuple(map(_opened, iterables))
    if not kwargs and any(map(is_resumed, iterables)):
        iterators = list(map(SeriesIterator.of, iterables))
        if all(iterators):
            return callee(stdlib_bodies.zipped)(iterators[0], iterators[1:])
    return combinators.make_zip(*iterables, **kwargs)


def _islice(iterable: Any, /, *ends: Any) -> Any:
    if is_resumed(iterable) and len(ends) == 1 and ends[0] is not None:
        return callee(stdlib_bodies.first_items)(iterable, *ends)
    return splitting(combinators.make_islice)(iterable, *ends)


#: The stand-ins that other modules define.
_ELSEWHERE: dict[Any, Callable[..., Any]] = {
    range: splitting(indexed_iterables.make_range),
    enumerate: _enumerate,
    zip: _zip,
    reversed: combinators.make_reversed,
    itertools.product: splitting(combinators.make_product),
    itertools.count: splitting(combinators.make_count),
    itertools.cycle: splitting(combinators.make_cycle),
    itertools.zip_longest: combinators.make_zip_longest,
    itertools.repeat: combinators.make_repeat,
    itertools.pairwise: splitting(combinators.make_pairwise),
    itertools.islice: _islice,
    **{x: splitting(functools.partial(_selections, x)) for x in _SELECTIONS},
    np.ndindex: splitting(combinators.make_ndindex),
    print: text.print_,
    warnings.warn: text.warn,
    bool: lambda x=False: boolean(x),
    **{function: text.deferring(function) for function in (str, repr, format)},
}
STAND_INS |= _ELSEWHERE


def stands_in(*functions: Any) -> Callable[[Any], Any]:
    """Register a stand-in, for the calls of `functions` that have a traced argument.

    It is given the real function, and then the call's arguments.
    """

    def register(stand_in: Callable[..., Any]) -> Any:
        def choose(function: Any, *args: Any, **kwargs: Any) -> Any:
            if function is len and (growing := GrowingList.of(*args)):
                return number(growing.length())
            if any(map(folding.needs_the_host, args)) and not containers.is_user_class(
                type(args[0])
            ):
                return objects.apply(function, *args, **kwargs)
            if any(isinstance(x, Tracer | indexed_iterables.Series) for x in args):
                return stand_in(function, *args, **kwargs)
            method = special(args[0], f"__{function.__name__}__") if args else None
            if method:
                return method(*args[1:])
            with called_back(*() if function is len else args):
                return natively(function, *args, **kwargs)

        STAND_INS.update({f: splitting(functools.partial(choose, f)) for f in functions})
        return stand_in

    return register


@stands_in(len)
def _len(function: Any, x: Any) -> Any:
    found = indexed_iterables.as_series(x)
    return len(x) if found is None else number(found.count)


def _type(x: Any, *args: Any, **kwargs: Any) -> Any:
    if args:
        return natively(type, x, *args, **kwargs)
    stands_for = {
        indexed_iterables.RangeSeries: range,
        containers.Text: str,
        **{x: x.cls for x in Sealed.FOR.values()},
        **coverage.STANDS_FOR,
    }
    if isinstance(x, Handle):
        return x.cls
    if isinstance(x, tables.View):
        return type(getattr(type(x.x)(), x.what)())
    return class_of_array(x) if isinstance(x, Tracer) else stands_for.get(type(x), type(x))


def _isinstance(x: Any, classes: Any) -> bool:
    classes = type if classes is STAND_INS[type] else classes  # Code without source has that.
    for cls in classes if isinstance(classes, tuple) else [classes]:
        # An abstract class may register another later, or find a method that it has gained.
        is_abstract = type(cls) is abc.ABCMeta
        if is_abstract and (containers.is_user_class(cls) or containers.is_user_class(_type(x))):
            current().outside.lookups.ask(cls.__subclasscheck__, _type(x))
    return isinstance(x, classes) if _type(x) is type(x) else issubclass(_type(x), classes)


def _callable(x: Any) -> bool:
    if isinstance(x, Handle):
        return any("__call__" in vars(base) for base in x.cls.__mro__)
    current().outside.class_attribute(type(x), "__call__")  # It may be added later.
    return callable(x)


def _sorted(iterable: Any, /, **options: Any) -> list[Any]:
    sort_list(items := as_list(iterable), **options)
    return items


def as_list(iterable: Any = (), /) -> list[Any]:
    return (
        loops.concatenated(iterable)
        if list_methods.is_ragged(iterable) or list_methods.is_long(iterable)
        else call_native(list, iterable)
    )


def _tuple(iterable: Any = (), /) -> Any:
    if type(iterable) in (tuple, GrowingTuple):
        return iterable
    is_ragged = list_methods.is_ragged(iterable) and not isinstance(iterable, Handle)
    return tuple_of(iterable) if is_ragged else call_native(tuple, iterable)


def _deque(iterable: Any = (), maxlen: Any = None) -> Any:
    if not list_methods.is_ragged(iterable):
        return call_native(collections.deque, as_list(iterable), maxlen)
    loops.extend(queue := current().made(call_native(collections.deque, (), maxlen)), iterable)
    return queue


def _collection(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """`dict`, `OrderedDict`, `set` or `Counter`."""
    if len(args) != 1 or not tables.takes_part(made := current().made(cls()), args):
        return records.admitted(call_native(cls, *args, **kwargs))
    method(made, "update")(*args, **kwargs)
    return made


def _frozenset(*args: Any) -> Any:
    if len(args) != 1 or not tables.takes_part(set(), args):
        return call_native(frozenset, *args)
    return sealed_if_set(_collection(set, *args))


def _from_keys(cls: Any, keys: Any, value: Any = None, /) -> Any:
    if not tables.takes_part(made := current().made(cls()), [keys]):
        return call_native(cls.fromkeys, keys, value)
    loops.each(keys, lambda key: setattr(Item(made, key), "value", value))
    return made


def _groupby(iterable: Any, key: Any = None) -> Any:
    is_ragged = list_methods.is_ragged(iterable)
    is_traced = (is_ragged or untraced_callers.is_traced(iterable)) and not isinstance(
        iterable, Handle
    )
    if is_traced and current().packs(math.inf if is_ragged else 0):
        return callee(stdlib_bodies.groupby)(iterable, key)
    return call_native(itertools.groupby, iterable, key)


def _iter(x: Any, *end: Any) -> Any:
    if isinstance(x, Handle):
        return objects.apply(iter, x)
    if not end and untraced_callers.has_own_iterator(x):
        return current().made(method(x, "__iter__")())
    x = untraced_callers.with_position(x)
    is_own = Keyed.of(x) or isinstance(x, SeriesIterator) or current().packs(math.inf)
    return (is_own and not end and SeriesIterator.of(x)) or call_native(iter, x, *end)


def _copy(x: Any) -> Any:
    if not (member := record_member(x)) or member.pool.late:
        return if_ragged(copy.copy, stdlib_bodies.copy)(x)
    if hasattr(x, "__copy__"):
        return method(x, "__copy__")()
    return current().made(member.pool.filled(None, member.field_pairs()))


def traced(function: Any) -> Callable[..., Any]:
    """A stand-in that traces one of the `stdlib_bodies`."""
    return lambda *args, **kwargs: callee(function)(*args, **kwargs)


def _is_python_int(x: Any) -> bool:
    if isinstance(x, Tracer):
        return x.kind is Kind.PYTHON and x.dtype == INT64
    return type(x) is int and x.bit_length() < 64


def _extreme(function: Any, *args: Any, key: Any = None, default: Any = UNBOUND) -> Any:
    """The first of the least or the greatest items, which keeps its own type as in Python."""
    if len(args) > 1 and key is None and default is UNBOUND and all(map(_is_python_int, args)):
        # Unlike a branch, these ops tell the range of the result, which may spare an index a check.
        op = ops.minimum if function is min else ops.maximum
        found = [*map(indexing.integer, args)]
        is_known = all(isinstance(x, int) for x in found)
        return function(found) if is_known else number(functools.reduce(op, map(ir.index, found)))
    beats = "lt" if function is min else "gt"
    key = key and callee(key)

    def step(best: Any, item: Any) -> Any:
        candidate = (key(item) if key else item, item)

        def against(old: Any) -> Any:
            if old is None:
                return candidate
            return if_(operate(beats, candidate[0], old[0]), lambda: candidate, lambda: old)

        return branches.split(best, against)

    def finish(best: Any) -> Any:
        if best is None and default is UNBOUND:
            raise ValueError(f"{function.__name__}() iterable argument is empty")
        return default if best is None else best[1]

    return branches.split(fold(args[0] if len(args) == 1 else args, step, None), finish)


def _sum(iterable: Any, /, start: Any = 0) -> Any:
    if (
        type(iterable) is Tracer
        and iterable.ndim
        and kind(iterable.dtype) in "fc"
        and isinstance(iterable.dims[0], int)
        and iterable.dims[0]
    ):
        return operate(
            "add", start, iterable.sum(0, **{} if type(start) is int else {"initial": None})
        )
    if type(iterable) in (list, tuple) and all(type(x) in (int, float) for x in (start, *iterable)):
        return sum(iterable, start)
    return fold(iterable, functools.partial(operate, "add"), start)


def _next(iterator: Any, *default: Any) -> Any:
    if isinstance(iterator, loops.Comprehension):
        return list_methods.first(iterator, *default)
    if isinstance(iterator, Handle):
        return objects.next_item(iterator, *default)
    if isinstance(iterator := untraced_callers.with_position(iterator), SeriesIterator):
        return iterator.advance(*default)
    return next(untraced_callers.iterator(iterator), *default)


@splitting
def _attribute_or(x: Any, name: str, default: Any) -> Any:
    if isinstance(x, Handle):
        return objects.attribute(x, name, default)

    def found(option: Any) -> Any:
        try:
            return attribute(x, name, is_unset=option is UNBOUND)
        except AttributeError:
            return default

    own = getattr(x, "__dict__", {}).get(name)  # Perhaps it is set on some paths only.
    return branches.split(own, lambda y: found(y) if y is own or y is UNBOUND else y)


def _hasattr(x: Any, name: str) -> Any:
    if isinstance(x, Tracer) and not current().subclassed:
        return hasattr(x.python_type, name)
    if isinstance(x, Handle):
        return objects.has_attribute(x, name)
    if isinstance(x, tables.View | Sealed) or GrowingList.of(x):
        return hasattr(_type(x), name)
    return branches.split(_attribute_or(x, name, UNBOUND), lambda found: found is not UNBOUND)


def _set_error_actions(function: Any, *args: Any, **actions: Any) -> Any:
    refuse_traps([*args, *actions.values()])
    return function(*args, **actions)


def _filter_warnings(function: Any, *args: Any, **kwargs: Any) -> Any:
    if "error" in (*args[:1], kwargs.get("action")) or kwargs.get("record"):
        raise TraceError(
            "Compiled code does not raise or record warnings, as this asks.",
            hint="Test the result with `np.isfinite`.",
        )
    return function(*args, **kwargs)


def _id(x: Any) -> int:
    trace = current()
    if (
        id(x) in trace.rebuilt
        or (isinstance(x, Handle) and x.position is None)
        or (isinstance(x, Tracer) and x.kind is not Kind.ARRAY)
    ):
        raise TraceError(
            "A traced number, or an object that the data has picked, has no `id`.",
            hint="Use a name or a position as the key.",
        )
    trace.outside.took_id = trace.outside.took_id or user_source()
    return id(x)


def _vars(*given: Any) -> Any:
    if len(given) != 1 or isinstance(given[0], type | types.ModuleType):
        raise TraceError(
            "`vars` takes only an instance in compiled code.", hint="Use the name itself."
        )
    return attribute(given[0], "__dict__")


def _dir(x: Any) -> list[str]:
    owner = x if isinstance(x, type | types.ModuleType) or current().outside.is_opaque(x) else None
    current().outside.lookups.ask(dir, _type(x) if owner is None else owner)
    untraced_callers.refuse_partly_set(x)
    return current().made(dir(x.python_type if isinstance(x, Tracer) else x))


def _globals() -> None:
    raise TraceError("`globals()` is not supported in compiled code.", hint="Use the name itself.")


for _filter in (warnings.simplefilter, warnings.filterwarnings, warnings.catch_warnings):
    STAND_INS[_filter] = functools.partial(_filter_warnings, _filter)

for _name in OPERATORS.values():
    if hasattr(operator, f"__{_name}__"):
        STAND_INS[getattr(operator, f"__{_name}__")] = functools.partial(operate, _name)
    if hasattr(operator, f"__i{_name}__"):
        STAND_INS[getattr(operator, f"__i{_name}__")] = functools.partial(operate_in_place, _name)

STAND_INS[object.__getattribute__] = usual_attribute
STAND_INS |= {
    min: functools.partial(_extreme, min),
    max: functools.partial(_extreme, max),
    sum: _sum,
    math.prod: lambda items, *, start=1: fold(items, functools.partial(operate, "mul"), start),
    any: lambda items: fold(items, lambda _, x: boolean(x), False, boolean),
    all: lambda items: fold(items, lambda _, x: boolean(x), True, not_),
    next: lambda iterator, *default: branches.split(iterator, lambda x: _next(x, *default)),
    iter: _iter,
    itertools.groupby: _groupby,
    type: splitting(_type),
    isinstance: splitting(_isinstance),
    operator.iconcat: functools.partial(operate_in_place, "add"),
    globals: _globals,
    dir: splitting(_dir),
    callable: splitting(_callable),
    vars: splitting(_vars),
    id: splitting(_id),
    np.errstate: functools.partial(_set_error_actions, np.errstate),
    np.seterr: functools.partial(_set_error_actions, np.seterr),
    hasattr: splitting(_hasattr),
    getattr: lambda x, *args: _attribute_or(x, *args) if args[1:] else attribute(x, *args),
    setattr: lambda x, name, value: setattr(Attribute(x, name), "value", value),
    delattr: lambda x, name: delattr(Attribute(x, name), "value"),
    operator.getitem: lambda x, key: item(x, key),
    operator.setitem: lambda x, key, value: setattr(Item(x, key), "value", value),
    operator.delitem: lambda x, key: delattr(Item(x, key), "value"),
}
STAND_INS |= {sorted: splitting(_sorted), list: splitting(as_list), tuple: splitting(_tuple)}
STAND_INS |= {
    frozenset: splitting(_frozenset),
    collections.deque: splitting(_deque),
    copy.deepcopy: splitting(deep_copies.deepcopy),
    copy.copy: splitting(_copy),
}
STAND_INS |= {
    x: splitting(functools.partial(_collection, x))
    for x in (dict, set, collections.Counter, collections.OrderedDict)
}
for _class in (dict, collections.OrderedDict, collections.defaultdict):
    STAND_INS[_class.fromkeys] = splitting(functools.partial(_from_keys, _class))
_IF_RAGGED = (functools.reduce, itertools.chain, collections.defaultdict)
STAND_INS |= {x: if_ragged(x, getattr(stdlib_bodies, x.__name__)) for x in _IF_RAGGED}
STAND_INS |= {x: on_a_list(x) for x in STATISTICS}
STAND_INS[itertools.chain.from_iterable] = traced(stdlib_bodies.chain_from_iterable)
STAND_INS[dataclasses.replace] = splitting(functools.partial(dataclass_bodies.replace, callee))
_BODIES = (filter, map, heapq.nsmallest, heapq.nlargest, itertools.takewhile, itertools.starmap)
_FILTERS = (itertools.dropwhile, itertools.filterfalse, itertools.compress)
for _function in (*_BODIES, *_FILTERS, itertools.accumulate, np.fromiter):
    STAND_INS[_function] = traced(getattr(stdlib_bodies, _function.__name__))
