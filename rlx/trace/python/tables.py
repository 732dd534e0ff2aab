"""Dicts and sets whose keys the data decides.

Several variables may refer to such a container already, so it remains the same Python object. Its
only key is then a `Keyed`, which holds all the real ones. That is a `Table` if they are numbers or
tuples, and a `Sparse` if each is known but only some paths add it.
"""

from __future__ import annotations

import collections
import functools
import math
from collections import abc
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import ops
from rlx.trace.arrays import indexing
from rlx.trace.arrays.tracer import KEY_HINT, Tracer, depends_on_data, number
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.identities import Remade
from rlx.trace.core.known import inputs_of, peek
from rlx.trace.core.members import CLASSES, Member, Pairs
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import Keyed, refuse_growing_list
from rlx.trace.core.python_state import Entry, will_change
from rlx.trace.core.state import UNBOUND, convert, current
from rlx.trace.core.world import is_noted, start_again
from rlx.trace.flow import branches, packed_lists, untraced_callers
from rlx.trace.flow.indexed_iterables import Series, as_series
from rlx.trace.flow.key_indexes import KeyIndex
from rlx.trace.flow.key_words import SINGLE, Spelling, has_sealed, pattern_of, unfit
from rlx.trace.flow.loops import Comprehension
from rlx.trace.flow.row_items import are_alike, is_collection
from rlx.trace.python import records, table_bodies
from rlx.trace.python.hash_tables import Formats, Table
from rlx.trace.python.keyed import (
    Collection,
    Counted,
    absent,
    changed_size,
    pairs_of,
    picked,
    put_keyed,
    spelling_of,
    traced,
)
from rlx.trace.python.sealed import KeyedFrozenset, sealed_if_set

#: A note for later traces, that a `Sparse` has met a key which only a table can take.
_HAS_COMPUTED_KEYS = "dicts need tables"


class Sparse(Collection):
    """Each of its `entries` is unset on the paths that lack it, or else says when it was added."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        self.entries = current().made({key: (i, value) for i, (key, value) in enumerate(pairs)})
        self.clock: Any = len(pairs)

    def _entry(self, key: Any) -> Any:
        if is_unknown(key) and not is_noted(_HAS_COMPUTED_KEYS):
            start_again(_HAS_COMPUTED_KEYS)
        if is_unknown(key):
            raise unfit(key)
        return self.entries.get(key, UNBOUND)

    def _assign(self, key: Any, entry: Any) -> None:
        will_change(self, "clock")
        current().assign(Entry(self.entries, key), entry, current().birth(self.entries))

    def has(self, key: Any) -> Any:
        def is_set(entry: Any) -> Any:
            is_some = isinstance(entry, Either)
            return (
                number(entry.holds(lambda x: x is not UNBOUND)) if is_some else entry is not UNBOUND
            )

        return branches.split_inside(key, lambda x: is_set(self._entry(x)))

    def length(self) -> Any:
        return sum(map(self.has, self.entries))

    def read(self, key: Any, otherwise: Callable[[], Any]) -> Any:
        return branches.split(self._entry(key), lambda x: otherwise() if x is UNBOUND else x[1])

    def write(self, key: Any, value: Any) -> None:
        added = branches.split(self._entry(key), lambda x: self.clock if x is UNBOUND else x[0])
        self._assign(key, (added, value))
        self.clock = self.clock + 1

    def delete(self, key: Any) -> None:
        self.read(key, lambda: absent(key))
        self._assign(key, UNBOUND)

    def listed(self, what: str) -> Series:
        def added(key: Any) -> Any:
            return branches.split(self.entries[key], lambda x: -1 if x is UNBOUND else x[0])

        keys = list(self.entries)
        order = as_series(traced("positions_in_order")(list(map(added, keys))))
        assert order is not None

        def item(i: Start) -> Any:
            def of(position: int) -> Any:
                key = keys[position]
                return picked(what, lambda: key, lambda: self.read(key, changed_size))

            self.require_length(number(order.count))
            chosen = ir.index(indexing.integer(order.item(i)))

            def among(first: int) -> Any:
                is_it = first == len(keys) - 1 or ops.equal(chosen, first)
                return branches.branch(is_it, lambda: of(first), lambda: among(first + 1))

            return among(0)

        return Series(order.count, item)

    def items_on_host(self, remade: Remade) -> Pairs:
        present = [(x[0], key, x[1]) for key, x in self.entries.items() if x is not UNBOUND]
        return [(key, value) for _, key, value in sorted(present, key=lambda x: x[0])]


class View(Counted):
    """What `keys`, `values` or `items` gives."""

    def __init__(self, x: Any, what: str) -> None:
        self.x, self.what = x, what

    def length(self) -> Any:
        return _of(self.x).length()

    def series(self) -> Series:
        return _of(self.x).listed(self.what)

    def special(self, x: Any, name: str) -> Callable[..., Any] | None:
        if name == "__contains__":
            return (
                _of(self.x).has if self.what == "keys" else functools.partial(traced("is_among"), x)
            )
        if name in ("__len__", "__bool__"):
            return self.length
        refuse_growing_list(x)
        return None


def _of(x: Any) -> Collection:
    keyed = Keyed.of(x)
    assert isinstance(keyed, Collection)
    return keyed


containers.CONTAINERS[Sparse] = containers.by_attributes(Sparse)


def is_unknown(key: Any) -> bool:
    parts = (x for leaf in containers.leaves(key) for x in options_of(leaf))
    scalars = (x for x in parts if isinstance(x, Tracer) and not x.ndim)
    return has_sealed(key) or any(peek(x.value) is None for x in scalars)


def is_computed(x: Any, key: Any) -> bool:
    """Whether `x` is a plain dict or set that needs a table to take this key."""
    if type(x) not in CLASSES or Keyed.of(x) or not is_unknown(key) or pattern_of(key) is None:
        return False
    trace = current()
    parts = [
        y for leaf in containers.leaves(key) for y in options_of(leaf) if isinstance(y, Tracer)
    ]
    if has_sealed(key) or any(map(depends_on_data, parts)):
        return True
    # Unrolling a short loop, or compiling a number in, keeps the container plain.
    by_trips = any(inputs_of(part.value) & trace.trips for part in parts)
    return bool(trace.birth(x)) and trace.packs(0 if by_trips and trace.can_unroll else math.inf)


def is_table(x: Any) -> bool:
    keyed = Keyed.of(x)
    return isinstance(keyed, Table) or (isinstance(keyed, Member) and not keyed.pool.fields)


def with_pattern(x: Any, key: Any, function: Callable[[Any], Any]) -> Any:
    """`function(key)`, traced once for each pattern that a key of the dict or set `x` may have.

    One lookup in a table serves for numbers and labels of all types.
    """
    if not isinstance(key, Either) or not is_table(x):
        return branches.split_inside(key, function, lambda y: y is key or not pattern_of(y))

    def is_single(option: Any) -> bool:
        return pattern_of(option) == SINGLE

    def other() -> Any:
        rest = key.only(lambda option: not is_single(option))
        return branches.split(rest, lambda option: with_pattern(x, option, function))

    return branches.branch(key.holds(is_single), lambda: function(key.only(is_single)), other)


def has_many_lists(x: Any, key: Any) -> bool:
    """Whether `key` picks among the function's own containers or arrays in a long plain dict."""
    if type(x) is not dict or not is_computed(x, key) or not x:
        return False
    values = list(x.values())
    is_changeable = type(values[0]) in (list, *CLASSES) or bool(getattr(values[0], "ndim", 0))
    are_many = is_collection(values[0]) or packed_lists.are_many_buckets(values[0], len(x))
    return (
        is_changeable
        and packed_lists.can_change(values)
        and current().packs(math.inf if are_many else len(x))
    )


def _install(x: Any, make: Callable[[], Keyed]) -> None:
    def change() -> None:
        keyed = current().made(make())
        will_change(x)
        put_keyed(x, keyed)

    convert(x, change)


def tabulate(x: Any, *new: tuple[Any, Any]) -> None:
    """Give a plain dict or set a table, for pairs like its own and the `new` ones."""
    keys, values = zip(*pairs_of(x), *new)
    if not packed_lists.can_change(list(x.values()) if isinstance(x, dict) else []):
        raise TraceError(
            "This dict holds the caller's arrays or containers, and gets a key from the data.",
            hint=KEY_HINT,
        )
    spelling_of(keys)
    trace = current()
    formats = Formats(trace.origin(x), keys[0], None if isinstance(x, set) else list(values))
    formats = trace.formats.setdefault((formats.keys, formats.values), formats)
    _install(x, lambda: Table(pairs_of(x), formats))


def _let_paths_differ(x: Any, pairs: list[tuple[Any, Any]]) -> None:
    """Paths have left `x` with different keys, and one of them with these `pairs`."""
    if type(x) not in CLASSES or Keyed.of(x) or not current().packs(math.inf):
        return
    keys, values = ([pair[side] for pair in (*pairs_of(x), *pairs)] for side in range(2))
    patterns = set(map(pattern_of, keys))
    is_numeric = not any(isinstance(key, str) for key in keys) and None not in patterns
    is_needed = is_noted(_HAS_COMPUTED_KEYS) and packed_lists.can_change(values[: len(x)])
    is_apt = are_alike(values) and packed_lists.can_change(values)
    if is_numeric and len(patterns) == 1 and (is_needed or is_apt):
        tabulate(x, *pairs)
    else:
        records.note_new_keys(x, pairs)
        _install(x, lambda: Sparse(pairs_of(x)))


Keyed.let_paths_differ = _let_paths_differ


def position_of(x: Any, key: Any) -> Any:
    """Where `key` comes among those of a long plain dict or set, or -1; None if they are unfit."""
    if not is_unknown(key) or not pattern_of(key):
        return None
    is_nested = isinstance(x, dict) and is_collection(next(iter(x.values()), None))
    is_picked = is_nested and any(map(depends_on_data, containers.leaves(key)))
    is_long = len(x) > packed_lists.LARGEST_CHOICE or has_sealed(key)
    if not (is_long or (is_picked and current().packs(math.inf))):
        return None
    if not (spelling := Spelling.of([*x, key])):
        return None
    return number(KeyIndex.of([*x], spelling, len(x)).find(spelling.words(key)) - 1) if x else -1


def takes_part(x: Any, args: Sequence[Any]) -> bool:
    """Whether a call of a method of `x` may have to do with keys that the data decides."""

    def is_open(arg: Any) -> bool:
        is_lazy = isinstance(arg, Series | Comprehension | View) or hasattr(type(arg), "__next__")
        return is_lazy or untraced_callers.is_traced(list(arg) if isinstance(arg, dict) else arg)

    return type(x) in CLASSES and (bool(Keyed.of(x)) or any(map(is_open, args[:1])))


def method(x: Any, name: str) -> Callable[..., Any] | None:
    """A method of a dict or a set, as Python that needs only `in`, subscripts and loops."""
    keyed = Keyed.of(x)
    if keyed and isinstance(x, dict) and name in ("keys", "values", "items"):
        return lambda: View(x, name)
    if isinstance(x, set) and name in ("add", "remove"):
        return lambda key: with_pattern(
            x, key, functools.partial(add if name == "add" else remove, x)
        )
    if keyed and name == "popitem" and isinstance(x, dict):
        return lambda last=True: traced("popitem")(x, lambda: _of(x).end(last=last))
    if keyed and name == "pop" and isinstance(x, set):
        return lambda: traced("pop_any")(x, lambda: _of(x).end(last=False))
    if isinstance(x, dict) and name == "setdefault":
        return functools.partial(_setdefault, x)
    bodies = next(
        table_bodies.METHODS[cls] for cls in type(x).__mro__ if cls in table_bodies.METHODS
    )
    return functools.partial(_callee(bodies[name]), x) if name in bodies else None


def _callee(body: Callable[..., Any]) -> Callable[..., Any]:
    return current().outside.hooks.callee(body)


def operate(name: str, a: Any, b: Any) -> Any:
    """An operator, one of whose operands has keys that the data decides."""
    if name == "ne":
        return current().outside.hooks.not_(operate("eq", a, b))
    if type(a) in (frozenset, KeyedFrozenset):
        own = a.contents if isinstance(a, KeyedFrozenset) else current().made(set(a))
        return sealed_if_set(operate(name.removeprefix("i"), own, b))
    if name == "ior" and type(a) in (dict, collections.defaultdict, collections.OrderedDict):
        _callee(table_bodies.update)(a, b)
        return a
    b = b.contents if isinstance(b, KeyedFrozenset) else b
    operands = [_callee(set)(x) if _is_like_a_set(x) else x for x in (a, b)]
    classes = {set if type(x) is frozenset else type(x) for x in operands}
    are_dicts = classes <= {*CLASSES} - {set}
    is_mixed = len(classes) > 1 or collections.defaultdict in classes
    bodies = table_bodies.OPERATORS.get(dict if are_dicts and is_mixed else type(operands[0]), {})
    if name not in bodies or not (are_dicts or classes == {set}):
        (Keyed.of(a) or Keyed.of(b) or Keyed()).refuse()
    outcome = _callee(bodies[name])(*operands)
    return operands[0] if outcome is None else outcome


def signed(name: str, x: Any) -> Any:
    """`+x` or `-x`, which only a counter has."""
    if name not in (bodies := table_bodies.OPERATORS.get(type(x), {})):
        raise TypeError(f"bad operand type for a unary operator: {type(x).__name__!r}")
    return _callee(bodies[name])(x)


def _is_like_a_set(x: Any) -> bool:
    return (
        x.what != "values" if isinstance(x, View) else isinstance(x, abc.KeysView | abc.ItemsView)
    )


def add(x: Any, key: Any) -> None:
    """`x.add(key)`, for any set."""
    if is_computed(x, key):
        tabulate(x, (key, None))
    if Keyed.of(x):
        _of(x).write(key, None)
    else:
        will_change(x)
        x.add(key)


def remove(x: Any, key: Any) -> None:
    """`x.remove(key)` for any set, or `del x[key]` for any dict."""
    if is_computed(x, key):
        if not x:
            raise KeyError(key)
        tabulate(x)
    if Keyed.of(x):
        _of(x).delete(key)
    else:
        will_change(x)
        (x.remove if isinstance(x, set) else x.__delitem__)(key)


class _GivenAway(Keyed):
    def special(self, x: Any, name: str) -> NoReturn:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise TraceError(
            "This dict or set is used after `setdefault` may have stored it.",
            hint="Use what `setdefault` returns.",
        )


_GIVEN_AWAY = _GivenAway()


def _setdefault(x: Any, key: Any, default: Any = None) -> Any:
    """A new, empty dict or set is made again on the path that stores it, so that no other pays."""
    trace = current()
    is_new = trace.birth(default) > trace.conditional.start and id(default) not in trace.doubles
    if not (is_new and type(default) in CLASSES and not default and is_unknown(key)):
        return traced("setdefault")(x, key, lambda: default)
    empty = default.copy()
    will_change(default)
    put_keyed(default, _GIVEN_AWAY)
    return traced("setdefault")(x, key, lambda: trace.made(empty.copy()))
