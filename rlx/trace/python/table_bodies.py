"""The methods of dicts and sets, as Python that needs only `in`, subscripts, `add` and loops."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

__traced__ = True

_NOTHING: Any = ...


def store_default(table: Any, key: Any) -> None:
    table[key] = table.default_factory()


def positions_in_order(times: list[int]) -> Any:
    """The positions of the times that are not negative, earliest first."""
    array = np.array(times, np.int64)
    return np.argsort(array)[np.count_nonzero(array < 0) :]


def mark_reachable(marks: Any, columns: list[Any], tag: int) -> None:
    """Mark the records that marked ones lead to, by the tagged homes in their rows of `columns`."""
    pending = np.argsort(~marks[:-1])
    count, done = np.count_nonzero(marks[:-1]), 0
    while done < count:
        for column in columns:
            for home in column[pending[done]]:
                if 0 <= (row := home - tag) < len(pending) and not marks[row]:
                    marks[row], pending[count] = True, row
                    count += 1
        done += 1


def is_among(items: Iterable[Any], wanted: Any) -> bool:
    return any(item == wanted for item in items)


def get(table: Any, key: Any, default: Any = None, /) -> Any:
    return table[key] if key in table else default  # noqa: SIM401 (this is `dict.get`)


def setdefault(table: Any, key: Any, default: Callable[[], Any]) -> Any:
    if key not in table:
        table[key] = default()
    return table[key]


def pop(table: Any, key: Any, default: Any = _NOTHING, /) -> Any:
    if key in table:
        value = table[key]
        del table[key]
        return value
    if default is _NOTHING:
        raise KeyError(key)
    return default


def popitem(table: Any, end: Callable[[], Any]) -> tuple[Any, Any]:
    if not table:
        raise KeyError("popitem(): dictionary is empty")
    key = end()
    return key, pop(table, key)


def move_to_end(table: Any, key: Any, last: bool = True) -> None:
    table[key] = pop(table, key)
    if not last:  # A table gains keys only at its end, so all the others go round.
        for other in list(table)[:-1]:
            table[other] = pop(table, other)


def update(table: Any, other: Any = (), /, **more: Any) -> None:
    pairs: Any
    for pairs in other, more:
        for key, value in pairs.items() if hasattr(pairs, "keys") else pairs:
            table[key] = value


def assign(table: Any, other: Any) -> None:
    for key, value in other.items():
        table[key] = value


def empty_like(table: Any) -> Any:
    is_default = isinstance(table, collections.defaultdict)
    return type(table)(table.default_factory) if is_default else type(table)()


def copy(table: Any) -> Any:
    new = empty_like(table)
    (add_all if isinstance(table, set) else assign)(new, table)
    return new


def clear(table: Any) -> None:
    while table:
        table.pop() if isinstance(table, set) else table.popitem()


def is_equal(a: Any, b: Any) -> bool:
    if not isinstance(b, set | frozenset if isinstance(a, set) else dict):
        return False
    if isinstance(b, dict):
        return len(a) == len(b) and all(key in b and a[key] == b[key] for key in a)
    return len(a) == len(b) and issubset(a, b)


def count(counter: Any, items: Any = (), /, **more: Any) -> None:
    _tally(counter, items, operator.add)
    _tally(counter, more, operator.add)


def forget(counter: Any, key: Any, remove: Callable[[Any], None]) -> None:
    """`del counter[key]`, for which a missing key is no error."""
    if key in counter:
        remove(key)


def _tally(counter: Any, items: Any, function: Callable[[Any, Any], Any]) -> None:
    if isinstance(items, dict):
        for key, number in items.items():
            counter[key] = function(counter[key], number)
    else:
        for item in items:
            counter[item] = function(counter[item], 1)


def most_common(counter: Any, n: int | None = None) -> list[tuple[Any, Any]]:
    pairs = sorted(counter.items(), key=operator.itemgetter(1), reverse=True)
    return pairs if n is None else pairs[: max(n, 0)]


def pop_any(items: Any, end: Callable[[], Any]) -> Any:
    if not items:
        raise KeyError("pop from an empty set")
    items.remove(item := end())
    return item


def discard(items: Any, item: Any, /) -> None:
    if item in items:
        items.remove(item)


def add_all(items: Any, *others: Iterable[Any]) -> None:
    for other in others:
        for item in other:
            items.add(item)


def discard_all(items: Any, other: Iterable[Any], /) -> None:
    for item in list(other):
        discard(items, item)


def union(items: Any, *others: Iterable[Any]) -> Any:
    new: set[Any] = set()
    add_all(new, items, *others)
    return new


def _as_set(items: Any) -> Any:
    return items if isinstance(items, set | frozenset) else set(items)


def intersection(items: Any, *others: Iterable[Any]) -> Any:
    return _filtered(items, others, wanted=True)


def difference(items: Any, *others: Iterable[Any]) -> Any:
    return _filtered(items, others, wanted=False)


def _filtered(items: Any, others: tuple[Iterable[Any], ...], *, wanted: bool) -> Any:
    for other in others:
        members = _as_set(other)
        items = {item for item in items if (item in members) == wanted}
    return items if others else copy(items)


def intersection_update(items: Any, *others: Iterable[Any]) -> None:
    discard_all(items, difference(items, intersection(items, *others)))


def symmetric_difference_update(items: Any, other: Iterable[Any], /) -> None:
    for item in list(set(other)):
        items.remove(item) if item in items else items.add(item)


def symmetric_difference(items: Any, other: Iterable[Any], /) -> Any:
    other = _as_set(other)
    return union(difference(items, other), difference(other, items))


def issubset(items: Any, other: Iterable[Any], /) -> bool:
    other = _as_set(other)
    return all(item in other for item in items)


def issuperset(items: Any, other: Iterable[Any], /) -> bool:
    return all(item in items for item in other)


def isdisjoint(items: Any, other: Iterable[Any], /) -> bool:
    return not any(item in items for item in other)


def is_proper_subset(a: Any, b: Any) -> bool:
    return len(a) < len(b) and issubset(a, b)


def is_proper_superset(a: Any, b: Any) -> bool:
    return is_proper_subset(b, a)


def merged(a: Any, b: Any) -> Any:
    """`a | b`. It takes after the first whose class has an operator of its own."""
    own = [x for x in (a, b) if isinstance(x, collections.defaultdict | collections.OrderedDict)]
    new = empty_like(own[0]) if own else {}
    assign(new, a)
    assign(new, b)
    return new


def subtract(counter: Any, items: Any = (), /, **more: Any) -> None:
    _tally(counter, items, operator.sub)
    _tally(counter, more, operator.sub)


def total(counter: Any) -> Any:
    return sum(counter.values())


def elements(counter: Any) -> Iterator[Any]:
    for key, number in counter.items():
        for _ in range(number):
            yield key


def combined(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """A counter of what `function` gives for the two counts of each key, where that is positive."""
    new: Any = collections.Counter()
    for key in merged(a, b):
        if (number := function(a[key], b[key])) > 0:
            new[key] = number
    return new


def combine(function: Callable[[Any, Any], Any], a: Any, b: Any) -> None:
    new = combined(function, a, b)
    clear(a)
    assign(a, new)


def signed(function: Callable[[Any, Any], Any], counter: Any) -> Any:
    return combined(function, collections.Counter(), counter)


def compare_counts(function: Callable[[Any, Any], Any], a: Any, b: Any) -> bool:
    return all(function(a[key], b[key]) for key in merged(a, b))


def compare_counts_strictly(function: Callable[[Any, Any], Any], a: Any, b: Any) -> bool:
    return compare_counts(function, a, b) and not compare_counts(operator.eq, a, b)


def is_equal_in_order(a: Any, b: Any) -> bool:
    return is_equal(a, b) and all(first == second for first, second in zip(a, b))


_COUNTING: dict[str, Any] = {"add": operator.add, "sub": operator.sub, "or": max, "and": min}
#: By the class of both operands, and by their names in `operator`. One that works in place returns
#: nothing.
OPERATORS: dict[type, dict[str, Callable[..., Any]]] = {
    set: {"or": union, "and": intersection, "sub": difference, "xor": symmetric_difference}
    | {"ior": add_all, "iand": intersection_update, "isub": discard_all}
    | {"ixor": symmetric_difference_update, "eq": is_equal}
    | {"le": issubset, "ge": issuperset, "lt": is_proper_subset, "gt": is_proper_superset},
    collections.Counter: {name: functools.partial(combined, f) for name, f in _COUNTING.items()}
    | {x: functools.partial(compare_counts, getattr(operator, x)) for x in ("eq", "le", "ge")}
    | {"lt": functools.partial(compare_counts_strictly, operator.le)}
    | {"gt": functools.partial(compare_counts_strictly, operator.ge)}
    | {"pos": functools.partial(signed, operator.add)}
    | {"neg": functools.partial(signed, operator.sub)}
    | {f"i{name}": functools.partial(combine, f) for name, f in _COUNTING.items()},
    collections.OrderedDict: {"eq": is_equal_in_order, "or": merged},
    dict: {"eq": is_equal, "or": merged},
}
_OF_DICTS = {"get": get, "pop": pop, "update": update, "copy": copy, "clear": clear}
_OF_SETS = (
    *(discard, copy, clear, isdisjoint, issubset, issuperset, union, intersection, difference),
    *(symmetric_difference, intersection_update, symmetric_difference_update),
)
METHODS: dict[type, dict[str, Any]] = {
    dict: _OF_DICTS,
    collections.OrderedDict: _OF_DICTS | {"move_to_end": move_to_end},
    collections.Counter: _OF_DICTS
    | {"update": count}
    | {f.__name__: f for f in (most_common, subtract, total, elements)},
    set: {"update": add_all, "difference_update": discard_all} | {f.__name__: f for f in _OF_SETS},
}
