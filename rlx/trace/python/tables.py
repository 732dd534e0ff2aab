"""Dicts and sets whose keys the data decides.

Several variables may refer to such a container already, so it remains the same Python object. Its
only key is then a `Keyed`, which holds all the real ones. That is a `Table` if they are numbers or
tuples, and a `Sparse` if each is known but only some paths add it.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.ir.types import INT64
from rlx.trace.arrays import indexing
from rlx.trace.arrays.rooms import Room
from rlx.trace.arrays.tracer import KEY_HINT, Tracer, depends_on_data, new_array, number
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.containers import Keyed, Tail
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.python_state import Entry, will_change
from rlx.trace.core.runtime_errors import refuse_unless
from rlx.trace.core.state import UNBOUND, convert, current, inputs_of, peek
from rlx.trace.flow import branches, key_indexes, packed_lists, row_leaves, untraced_callers
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.indexed_iterables import Series, SeriesIterator, as_series
from rlx.trace.flow.key_indexes import KeyIndex, pattern_of, words_of
from rlx.trace.flow.loops import Comprehension
from rlx.trace.flow.row_formats import RowFormat, are_alike
from rlx.trace.flow.row_leaves import row_of, typical
from rlx.trace.python import table_bodies

#: The classes whose instances can get a `Keyed`.
CLASSES = (dict, set, collections.defaultdict, collections.Counter, collections.OrderedDict)
#: The first room of a table, in keys.
_FIRST_ROWS = 1024


def traced(name: str) -> Callable[..., Any]:
    return current().outside.converted(getattr(table_bodies, name))


class _Counted(Keyed):
    def require_length(self, length: Any) -> None:
        is_same = branches.truth(self.length() == length)
        branches.branch(is_same, lambda: None, _changed_size)


def _changed_size() -> None:
    raise RuntimeError("dictionary or set changed size during iteration")


def _absent(key: Any) -> None:
    raise KeyError(key)


class _Collection(_Counted):
    """What the special methods of a dict or a set do, in terms of a few that subclasses have."""

    has: Callable[[Any], Any]
    read: Callable[[Any, Callable[[], Any]], Any]
    write: Callable[[Any, Any], None]
    delete: Callable[[Any], None]
    length: Callable[[], Any]
    #: A series of keys, of values, or of both, as "keys", "values" or "items" says.
    listed: Callable[[str], Series]

    def series(self) -> Series:
        return self.listed("keys")

    def _subscript(self, x: Any, key: Any) -> Any:
        if getattr(x, "default_factory", None):
            traced("fill_in")(x, key)
        return self.read(key, lambda: 0 if isinstance(x, collections.Counter) else _absent(key))

    def special(self, x: Any, name: str) -> Callable[..., Any] | None:
        own: dict[str, Callable[..., Any] | None] = {
            **dict.fromkeys(("__bool__", "__getattr__", "__call__")),
            "__contains__": self.has,
            "__len__": self.length,
        }
        if isinstance(x, dict):
            own["__getitem__"] = functools.partial(self._subscript, x)
            own |= {"__setitem__": self.write, "__delitem__": self.delete}
        if name not in own:
            containers.refuse_growing_list(x)
        return own[name]


class Table(_Collection):
    """Row `r` of its index has the key at `r - 1` in `keys`, and the value at `places[r]`."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]], formats: _Formats) -> None:
        keys, values = ([pair[side] for pair in pairs] for side in range(2))
        rows = formats.room.rows(max(_FIRST_ROWS, 2 * len(pairs)))
        self.formats = formats
        self.index = KeyIndex.of(keys, formats.width, rows)
        self.keys = _filled(formats.keys, keys, rows)
        self.values = self.places = None
        if formats.values:
            self.values = _filled(formats.values, values, formats.values.room.rows(rows))
            self.places = new_array(ops.iota(size=rows + 1) - 1)

    def _find(self, key: Any) -> ir.Value:
        if pattern_of(key) != self.formats.pattern:
            hash(containers.map_tree(lambda x: 0 if row_leaves.is_stored(x) else x, key))
            if isinstance(key, Tracer) and key.ndim:
                hash(key)
            if pattern_of(key) is None and key is not None:
                raise _unfit(key)
            return ir.index(0)
        return self.index.find(words_of(key))

    def has(self, key: Any) -> Any:
        return branches.split(key, lambda x: number(ops.not_equal(self._find(x), 0)))

    def length(self) -> Any:
        return number(integers.clamp(self.index.length(), 0, self.index.rows))

    def _key(self, row: ir.Value) -> Any:
        return GrowingList(self.keys).read(row - 1)

    def _value(self, row: ir.Value) -> Any:
        if self.values is None or self.places is None:
            return None
        values = GrowingList(self.values)
        place = row_of(self.places, row).value if values.format.arrays else row - 1
        return row_leaves.freeze(values.read(place))

    def read(self, key: Any, otherwise: Callable[[], Any]) -> Any:
        row = self._find(key)
        return branches.branch(ops.not_equal(row, 0), lambda: self._value(row), otherwise)

    def write(self, key: Any, value: Any) -> None:
        if pattern_of(key) != self.formats.pattern:
            raise _unfit(key)
        found = self._find(key)
        row = branches.branch(ops.equal(found, 0), lambda: self._add(key), lambda: number(found))
        if self.values is None or self.places is None:
            return
        row, values = ir.index(indexing.integer(row)), GrowingList(self.values)
        if values.format.arrays:  # The value that it had may still be in use, so that stays.
            row_of(self.places, row).store(ir.index(values.row_count()))
            values.append(value)
        else:
            values.write(row - 1, value)
            values.recount(self.index.used())

    def _add(self, key: Any) -> Any:
        key_indexes.refuse_nan(key)
        row, keys = self.index.add(words_of(key)), GrowingList(self.keys)
        self.formats.room.check(row, self.index.rows)
        keys.write(row - 1, key)
        keys.recount(self.index.used())
        return number(row)

    def delete(self, key: Any) -> None:
        row = self._find(key)
        branches.branch(ops.equal(row, 0), lambda: _absent(key), lambda: None)
        will_change(self.keys)
        self.index.remove(row, words_of(key))

    def end(self, *, last: bool) -> Any:
        """The newest key or the oldest, of which there must be one."""
        return self._key(self.index.end(last=last))

    def listed(self, what: str) -> Series:
        is_set, index, count = self.values is None, self.index, self.length()
        rows = new_array(index.in_set_order(self.formats.pattern) if is_set else index.in_order())

        def item(i: Start) -> Any:
            self.require_length(count)
            row = row_of(rows, i).value
            return _picked(what, lambda: self._key(row), lambda: self._value(row))

        return Series(indexing.integer(count), item)

    def items_on_host(self) -> list[tuple[Any, Any]]:
        rows = self.index.in_order_on_host()
        if self.values is None:
            return [(self.keys[row - 1], None) for row in rows]
        places = np.asarray(self.places).tolist()
        return [(self.keys[row - 1], self.values[places[row]]) for row in rows]


class _Formats:
    """What the tables that are made at one place have in common, so that a loop can carry any."""

    def __init__(self, origin: Hashable, key: Any, values: list[Any] | None) -> None:
        self.pattern, self.width = pattern_of(key), len(words_of(_blank(key)))
        self.keys = RowFormat.shared(key, (origin, "keys"), boxes=False)
        self.values = (
            None
            if values is None
            else RowFormat.shared(typical(*values), (origin, "values"), boxes=True)
        )
        self.room = Room("the number of these keys", INT64.itemsize * (self.width + 5), origin)


def _blank(key: Any) -> Any:
    return containers.map_tree(lambda _: 0, key)


def _filled(format: RowFormat, items: list[Any], rows: int) -> list[Any]:
    return current().made([Tail(format, len(items), 0, *format.packed(items, rows))])


def _picked(what: str, key: Callable[[], Any], value: Callable[[], Any]) -> Any:
    return key() if what == "keys" else value() if what == "values" else (key(), value())


def _unfit(key: Any) -> TraceError:
    return TraceError(
        f"The data decides this container's keys, and {key!r:.60} is not like the others.",
        hint="Use numbers, strings or tuples of one length as all its keys.",
    )


class Sparse(_Collection):
    """Each of its `entries` is unset on the paths that lack it, or else says when it was added."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        self.entries = current().made({key: (i, value) for i, (key, value) in enumerate(pairs)})
        self.clock: Any = len(pairs)

    def _entry(self, key: Any) -> Any:
        if is_unknown(key):
            raise _unfit(key)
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
        self.read(key, lambda: _absent(key))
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
                return _picked(what, lambda: key, lambda: self.read(key, _changed_size))

            self.require_length(number(order.count))
            chosen = ir.index(indexing.integer(order.item(i)))

            def among(first: int) -> Any:
                is_it = first == len(keys) - 1 or ops.equal(chosen, first)
                return branches.branch(is_it, lambda: of(first), lambda: among(first + 1))

            return among(0)

        return Series(order.count, item)

    def items_on_host(self) -> list[tuple[Any, Any]]:
        present = [(x[0], key, x[1]) for key, x in self.entries.items() if x is not UNBOUND]
        return [(key, value) for _, key, value in sorted(present, key=lambda x: x[0])]


class View(_Counted):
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
        containers.refuse_growing_list(x)
        return None


class Cursor(SeriesIterator):
    """What `iter` gives."""

    def advance(self, *default: Any) -> Any:
        untraced_callers.use_iterator(self)
        series, position = self.series, self.position
        self.position += 1
        has_more = ir.index(series.count) > position
        if default:
            return branches.branch(has_more, lambda: series.item(position), lambda: default[0])
        refuse_unless(has_more, "`next` finds no more keys.", "Give it a default.")
        return series.item(position)


def _of(x: Any) -> _Collection:
    keyed = Keyed.of(x)
    assert isinstance(keyed, _Collection)
    return keyed


for _class in Table, Sparse:
    containers.CONTAINERS[_class] = containers.by_attributes(_class)


def is_unknown(key: Any) -> bool:
    parts = (x for leaf in containers.leaves(key) for x in options_of(leaf))
    return any(isinstance(x, Tracer) and not x.ndim and peek(x.value) is None for x in parts)


def is_computed(x: Any, key: Any) -> bool:
    """Whether `x` is a plain dict or set that needs a table to take this key."""
    if type(x) not in CLASSES or Keyed.of(x) or not is_unknown(key) or pattern_of(key) is None:
        return False
    trace = current()
    parts = [
        y for leaf in containers.leaves(key) for y in options_of(leaf) if isinstance(y, Tracer)
    ]
    if any(map(depends_on_data, parts)):
        return True
    # Unrolling a short loop, or compiling a number in, keeps the container plain.
    by_trips = any(inputs_of(part.value) & trace.trips for part in parts)
    return bool(trace.birth(x)) and not (by_trips and trace.can_unroll) and trace.packs(math.inf)


def has_many_lists(x: Any, key: Any) -> bool:
    """Whether `key` picks among the function's own lists or arrays in a long plain dict."""
    if type(x) is not dict or not is_computed(x, key) or not x:
        return False
    values = list(x.values())
    is_changeable = type(values[0]) is list or bool(getattr(values[0], "ndim", 0))
    return is_changeable and packed_lists.can_change(values) and current().packs(len(x))


def _pairs(x: Any) -> list[tuple[Any, Any]]:
    return [(key, None) for key in x] if isinstance(x, set) else list(x.items())


def _install(x: Any, make: Callable[[], Keyed]) -> None:
    def change() -> None:
        keyed = current().made(make())
        will_change(x)
        x.clear()
        x.add(keyed) if isinstance(x, set) else x.__setitem__(keyed, None)

    convert(x, change)


def tabulate(x: Any, *new: tuple[Any, Any]) -> None:
    """Give a plain dict or set a table, for pairs like its own and the `new` ones."""
    keys, values = zip(*_pairs(x), *new)
    if not packed_lists.can_change(list(x.values()) if isinstance(x, dict) else []):
        raise TraceError(
            "This dict holds the caller's arrays or containers, and gets a key from the data.",
            hint=KEY_HINT,
        )
    for key in (key for key in keys if pattern_of(key) != (pattern_of(keys[-1]) or "none")):
        raise _unfit(key)
    trace = current()
    formats = _Formats(trace.origin(x), keys[0], None if isinstance(x, set) else list(values))
    formats = trace.formats.setdefault((formats.keys, formats.values), formats)
    _install(x, lambda: Table(_pairs(x), formats))


def _let_paths_differ(x: Any, pairs: list[tuple[Any, Any]]) -> None:
    """Paths have left `x` with different keys, and one of them with these `pairs`."""
    if type(x) not in CLASSES or Keyed.of(x) or not current().packs(math.inf):
        return
    keys, values = ([pair[side] for pair in (*_pairs(x), *pairs)] for side in range(2))
    patterns = set(map(pattern_of, keys))
    is_numeric = not any(isinstance(key, str) for key in keys) and None not in patterns
    if is_numeric and len(patterns) == 1 and are_alike(values) and packed_lists.can_change(values):
        tabulate(x, *pairs)
    else:
        _install(x, lambda: Sparse(_pairs(x)))


Keyed.let_paths_differ = _let_paths_differ


def position_of(x: Any, key: Any) -> Any:
    """Where `key` comes among those of a long plain dict or set, or -1; None if they are unfit."""
    if len(x) <= packed_lists.LARGEST_CHOICE or not is_unknown(key) or not pattern_of(key):
        return None
    keys = [other for other in x if pattern_of(other) == pattern_of(key)]
    if len(keys) < len(x):
        return None
    words = words_of(key)
    return number(KeyIndex.of(keys, len(words), len(keys)).find(words) - 1)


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
        return branches.splitting(functools.partial(add if name == "add" else remove, x))
    if keyed and name == "popitem" and isinstance(x, dict):
        return lambda last=True: traced("popitem")(x, functools.partial(end, x, last))
    if keyed and name == "pop" and isinstance(x, set):
        return lambda: traced("pop_any")(x, functools.partial(end, x, False))
    if isinstance(x, dict) and name == "setdefault":
        return lambda key, default=None: traced(name)(x, key, lambda: fresh(default))
    bodies = next(
        table_bodies.METHODS[cls] for cls in type(x).__mro__ if cls in table_bodies.METHODS
    )
    return (
        functools.partial(current().outside.converted(bodies[name]), x) if name in bodies else None
    )


def operate(name: str, a: Any, b: Any) -> Any:
    """An operator, one of whose operands has keys that the data decides."""
    are_sets = isinstance(a, set) and isinstance(b, set | frozenset)
    is_plain = all(type(x) in (dict, collections.defaultdict) for x in (a, b))
    if name not in table_bodies.OPERATORS or not (are_sets or (is_plain and name in ("eq", "ne"))):
        containers.refuse_growing_list(a if Keyed.of(a) else b)
    outcome = current().outside.converted(table_bodies.OPERATORS[name])(a, b)
    return a if outcome is None else outcome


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


def end(x: Any, last: bool) -> Any:
    """The newest or the oldest key of a dict or a set that has some."""
    if isinstance(keyed := Keyed.of(x), Table):
        return keyed.end(last=last)
    series = _of(x).series()
    return series.item(integers.linear((1, series.count), (1, -1)) if last else 0)


def fresh(default: Any) -> Any:
    """A list that a branch can put in a table, in place of one that was made before the branch."""
    if type(default) is not list or containers.is_growing(default):
        return default
    return current().made(list(row_leaves.freeze(default)))
