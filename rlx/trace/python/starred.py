"""Calls such as `f(*items)`, where the data may decide how many items there are.

Some built-ins take them as one list. Any other call is traced for each number that runs have met.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from rlx import ir
from rlx.ir import ops
from rlx.trace.arrays import indexing
from rlx.trace.arrays.tracer import Tracer, number
from rlx.trace.core.guesses import Site
from rlx.trace.core.handles import Handle
from rlx.trace.core.known import insist
from rlx.trace.core.members import record_member
from rlx.trace.core.placeholders import refuse_growing_list
from rlx.trace.core.runtime_errors import check, refuse_unless
from rlx.trace.core.state import current
from rlx.trace.flow import branches, loops
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.indexed_iterables import Series, SeriesIterator, as_series
from rlx.trace.flow.row_items import known_length
from rlx.trace.flow.spans import Span
from rlx.trace.python import list_methods, stdlib_bodies, text
from rlx.trace.python.access import method
from rlx.trace.python.calls import callee, dropping


class _Many(NamedTuple):
    """Among a call's arguments, this stands for all the `items`."""

    items: Any


def arguments(x: Any) -> Any:
    """What `*x` gives to a `Starred` function."""
    if isinstance(x, Handle) or not list_methods.is_ragged(x):
        return current().outside.hooks.iterable(x)
    # Python takes the items now, and the next argument may yet change what holds them.
    if isinstance(x, Tracer):
        return [_Many(x.copy() if x.ndim == 1 else x)]  # Rows are views, and do see a write.
    items = loops.concatenated(x)
    return [_Many(items)] if list_methods.is_ragged(items) else items


def keywords(x: Any) -> Any:
    """What `**x` gives. Python would take the stand-in for a dict's contents to be a key."""
    if type(x) is dict and (member := record_member(x)) and not member.pool.late:
        return dict(member.field_pairs())
    refuse_growing_list(x)
    return x


class Starred:
    """What a call with a `*` runs. `of_many`, if given, takes a `_Many` as `traced` cannot."""

    def __init__(self, traced: Callable[..., Any], of_many: Callable[..., Any] | None) -> None:
        self._traced, self._of_many = traced, of_many

    def dropped(self) -> Starred:
        return Starred(dropping(self._traced), self._of_many)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._of_many and any(type(x) is _Many for x in args):
            return self._of_many(*args, **kwargs)
        return _by_length(self._traced, *args, **kwargs)


def starred_callee(function: Any) -> Starred:
    return Starred(callee(function), _OF_MANY.get(id(function)))


def starred_method(x: Any, name: str) -> Starred:
    of_many = None
    if type(x) is set and (of_many := _OF_MANY.get(id(getattr(set, name, None)))):
        of_many = functools.partial(of_many, x)
    elif x is set or x is math or x is itertools:
        of_many = _OF_MANY.get(id(getattr(x, name, None)))
    return Starred(method(x, name), of_many)


def _by_length(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    position = next((i for i, x in enumerate(args) if type(x) is _Many), None)
    if position is None:
        return function(*args, **kwargs)
    series = as_series(args[position].items)
    assert series is not None
    count, site = ir.index(series.count), Site("the number of these arguments", position)

    def call(length: int) -> Any:
        items = map(series.item, range(length))
        return _by_length(function, *args[:position], *items, *args[position + 1 :], **kwargs)

    def miss() -> NoReturn:
        site.check(ir.FALSE, lambda seen: (*(site.guess or ()), int(seen)), count)
        raise branches.Unreachable

    def among(lengths: tuple[int, ...]) -> Any:
        if not lengths:
            miss()
        is_first = ops.equal(count, lengths[0])
        return branches.branch(is_first, lambda: call(lengths[0]), lambda: among(lengths[1:]))

    return among(site.guess or ()) if (known := insist(count)) is None else call(int(known))


def _parts(args: tuple[Any, ...]) -> list[Any]:
    return [x.items if type(x) is _Many else (x,) for x in args]


def _listed(args: tuple[Any, ...]) -> list[Any]:
    return loops.concatenated(*_parts(args))


def _print(*args: Any, **kwargs: Any) -> None:
    parts = [loops.concatenated(x) for x in _parts(args)]
    dataclasses.replace(text.print_, function=_print_parts)(*parts, **kwargs)


def _print_parts(*parts: list[Any], **kwargs: Any) -> None:
    print(*itertools.chain(*parts), **kwargs)


def _extreme(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    count = ir.index(indexing.integer(callee(len)(items := _listed(args))))
    check(count > 0, lambda: TypeError(f"{function.__name__} expected at least 1 argument, got 0"))
    return branches.branch(
        ops.equal(count, 1),
        lambda: callee(function)(current().outside.hooks.item(items, 0), **kwargs),
        lambda: callee(function)(items, **kwargs),
    )


def _zip(*args: Any, **kwargs: Any) -> Any:
    growing = GrowingList.of(rows := args[0].items) if len(args) == 1 and not kwargs else None
    models = [growing.format.item, *growing.fixed] if growing else []
    lists = models[1:] if growing and growing.format.has_pooled_lists else models
    if not (growing and all(type(x) in (tuple, list, Span) for x in lists)):
        return _by_length(callee(zip), *args, **kwargs)
    what = "`zip(*rows)` gets no rows here, and gives fewer items than on other calls."
    refuse_unless(ir.index(growing.length()) > 0, what, "Test `if rows:` first.")
    widths = {known_length(x) if type(x) in (tuple, list) else None for x in models}
    column = functools.partial(callee(stdlib_bodies.column), rows)
    if len(widths) == 1 and (width := widths.pop()) is not None:
        return current().made(iter(list(map(column, range(width)))))
    shortest = indexing.integer(callee(stdlib_bodies.shortest)(rows))
    return SeriesIterator(Series(shortest, lambda i: column(number(i))))


def _reducing(function: Any, start: Any) -> Callable[..., Any]:
    return lambda *args: loops.fold(_listed(args), callee(function), start)


def _combined(name: str, /, *args: Any) -> Any:
    first, rest = (args[0], _listed(args[1:])) if type(args[0]) is set else (None, _listed(args))
    return callee(stdlib_bodies.combined_sets)(name, first, rest)


_OF_A_LIST: dict[Any, Callable[..., Any]] = {
    zip: _zip,
    min: functools.partial(_extreme, min),
    max: functools.partial(_extreme, max),
    itertools.chain: lambda *args: callee(stdlib_bodies.chain_from_iterable)(_listed(args)),
    math.gcd: _reducing(math.gcd, 0),
    math.hypot: _reducing(math.hypot, 0.0),
    set.union: functools.partial(_combined, "update"),
    set.intersection: functools.partial(_combined, "intersection_update"),
    math.lcm: _reducing(math.lcm, 1),
    print: _print,
}
_OF_MANY = {id(function): own for function, own in _OF_A_LIST.items()}
