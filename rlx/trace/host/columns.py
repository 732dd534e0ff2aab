"""A caller's container of like items, taken apart into a few arrays on each call.

An *outline* says what all the items have in common. Each of its leaves gets a *column*, with one
row for each item. Lists or arrays that differ in length are laid end to end, as a further *level*
of rows, so the columns take no more room than the data.
"""

from __future__ import annotations

import collections
import itertools
import operator
import types
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlx.ir.types import DTYPES, FLOAT64, INT64
from rlx.trace.arrays.tracer import PYTHON_DTYPES
from rlx.trace.core import containers
from rlx.trace.core.containers import CLASSIFIERS
from rlx.trace.core.members import CLASSES

CODE = np.dtype(np.int8)
#: Lists that all have one length, of at most this, are like tuples.
_LONGEST_RECORD = 4
#: Fewer arrays of unlike lengths are more likely a model's layers than a batch of data.
_FEWEST_UNEVEN_ARRAYS = 8
#: Strings are labels if there are at most this many, and each comes this often on average.
_MOST_LABELS, _LEAST_USES = 16, 4
#: Items that nest deeper may well lead back to themselves.
_DEEPEST = 6
#: What a `defaultdict` may make its values with.
_FACTORIES = (None, int, float, bool, list, dict, set)


class Unfit(Exception):
    """Some items do not have the outline, or have none."""


def _require(condition: Any) -> None:
    if not condition:
        raise Unfit


def _one(values: Iterator[Any]) -> Any:
    _require(len(found := set(values)) == 1)
    return found.pop()


class Outline:
    #: Whether no item holds an array or a container that could be changed.
    is_immutable = True

    def columns(self, items: Sequence[Any]) -> list[np.ndarray]:
        return []

    def inside(self, items: Sequence[Any]) -> Iterator[tuple[Outline, Sequence[Any]]]:
        """The outlines of the parts, each with those parts of all the items."""
        return iter(())

    def walk(self, items: Sequence[Any] = ()) -> Iterator[tuple[Outline, Sequence[Any]]]:
        yield self, items
        for outline, parts in self.inside(items):
            yield from outline.walk(parts)

    def walk_mutable(self, items: Sequence[Any]) -> Iterator[tuple[Outline, Sequence[Any]]]:
        """As `walk`, without the cost of taking apart what holds only numbers."""
        if not self.is_immutable:
            yield self, items
        if not all(outline.is_immutable for outline, _ in self.inside(())):
            for outline, parts in self.inside(items):
                yield from outline.walk_mutable(parts)


@dataclass(frozen=True)
class Nothing(Outline):
    def columns(self, items: Sequence[Any]) -> list[np.ndarray]:
        _require(set(map(type, items)) == {type(None)})
        return []


@dataclass(frozen=True)
class Numbers(Outline):
    """The first of the `classes` has the `dtype`. With more, a second column has each one's."""

    classes: tuple[type, ...]
    dtype: np.dtype

    def columns(self, items: Sequence[Any]) -> list[np.ndarray]:
        _require(set(map(type, items)).issubset(self.classes))
        numbers = np.fromiter(items, self.dtype, len(items))
        if len(self.classes) == 1:
            return [numbers]
        codes = np.fromiter(map(self.classes.index, map(type, items)), CODE, len(items))
        is_rounded = np.array([np.dtype(x) != self.dtype for x in self.classes])
        _require((abs(numbers[is_rounded[codes]]) < 2**53).all())
        return [numbers, codes]


@dataclass(frozen=True)
class Labels(Outline):
    labels: tuple[str, ...]

    def columns(self, items: Sequence[Any]) -> list[np.ndarray]:
        _require(set(map(type, items)) == {str})
        return [np.fromiter(map(self.labels.index, items), CODE, len(items))]


@dataclass(frozen=True)
class Arrays(Outline):
    """Arrays of one shape."""

    dtype: np.dtype
    ndim: int
    is_immutable = False

    def require(self, items: Sequence[Any]) -> None:
        _require(set(map(type, items)) == {np.ndarray})
        _require(set(map(operator.attrgetter("dtype"), items)) == {self.dtype})
        _require(self.ndim == 1 or all(map(operator.attrgetter("flags.c_contiguous"), items)))

    def columns(self, items: Sequence[Any]) -> list[np.ndarray]:
        self.require(items)
        return [np.array(items)]


@dataclass(frozen=True)
class UnevenArrays(Arrays):
    """Arrays that differ in their first axis. The columns are their lengths, and all their rows."""

    def columns(self, items: Sequence[Any]) -> list[np.ndarray]:
        self.require(items)
        rows = np.concatenate(items)  # This refuses one without axes, which has no length.
        return [_lengths(items), rows]


@dataclass(frozen=True)
class Lists(Outline):
    """Lists, dicts or sets of any lengths. The first column has those, the others their items."""

    item: Outline
    cls: type = list
    is_immutable = False

    def inside(self, items: Sequence[Any]) -> Iterator[tuple[Outline, Sequence[Any]]]:
        yield self.item, _end_to_end(items, self.cls)

    def columns(self, items: Sequence[Any]) -> list[np.ndarray]:
        _require(set(map(type, items)) == {self.cls})
        ((_, inner),), lengths = self.inside(items), _lengths(items)
        _require(lengths.sum() == len(inner))  # Another thread may be changing them.
        return [lengths, *self.item.columns(inner)]


@dataclass(frozen=True)
class Records(Outline):
    """Tuples, short lists, dicts with named keys, or objects."""

    cls: type
    description: Hashable
    fields: tuple[Outline, ...]

    @property
    def is_immutable(self) -> bool:  # type: ignore[override]
        return issubclass(self.cls, tuple) and all(x.is_immutable for x in self.fields)

    def inside(self, items: Sequence[Any]) -> Iterator[tuple[Outline, Sequence[Any]]]:
        if not items:
            return ((x, ()) for x in self.fields)
        description, parts = _fields_of(items)
        _require((description, len(parts)) == (self.description, len(self.fields)))
        return zip(self.fields, parts)

    def columns(self, items: Sequence[Any]) -> list[np.ndarray]:
        _require(set(map(type, items)) == {self.cls})
        return [x for outline, parts in self.inside(items) for x in outline.columns(parts)]


def _end_to_end(items: Sequence[Any], cls: type) -> list[Any]:
    return list(
        itertools.chain.from_iterable(map(cls.items, items) if issubclass(cls, dict) else items)
    )


def _lengths(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(len, items), INT64, len(items))


def _fields_of(items: Sequence[Any]) -> tuple[Hashable, list[Sequence[Any]]]:
    """The description that some containers of one class share, and each child of them all."""
    if isinstance(first := items[0], tuple | list):
        names, keys = None, range(_one(map(len, items)))
    else:
        if hasattr(first, "__slots__"):
            split = containers.container_of(first).split  # type: ignore[union-attr]
            items = [dict(zip(*split(x))) for x in items]  # type: ignore[call-overload]
        elif type(first) is not dict:
            items = list(map(vars, items))
        names = keys = _one(map(tuple, items))
    return names, [list(map(operator.itemgetter(key), items)) for key in keys]


def _outline(items: Sequence[Any], depth: int = _DEEPEST) -> Outline:
    _require(len(items) > 1 and depth)
    classes = set(map(type, items))
    if (dtype := _holding_dtype(classes)) is not None:
        return Numbers(tuple(sorted(classes, key=lambda x: (np.dtype(x) != dtype, repr(x)))), dtype)
    if (cls := _one(iter(classes))) is type(None):
        return Nothing()
    if cls is str:
        labels = set(items)
        _require(len(labels) <= max(min(_MOST_LABELS, len(items) // _LEAST_USES), 1))
        return Labels(tuple(sorted(labels)))
    if cls is np.ndarray:
        first = items[0]
        _require(first.dtype in DTYPES and _one(x.ndim for x in items))
        is_even = len(set(map(len, items))) == 1
        _require(is_even or len(items) >= _FEWEST_UNEVEN_ARRAYS)
        return (Arrays if is_even else UnevenArrays)(first.dtype, first.ndim)
    if cls is list and (len(lengths := set(map(len, items))) > 1 or max(lengths) > _LONGEST_RECORD):
        item = _outline(_end_to_end(items, cls), depth - 1)
        _require(any(not isinstance(x, Nothing | Records) for x, _ in item.walk()))
        return Lists(item)
    if cls in CLASSES and cls is not collections.defaultdict and not _is_record(items[0]):
        item = _outline(_end_to_end(items, cls), depth - 1)
        _require(_has_keys(cls, item, "iub"))  # A float may be NaN, which only a table refuses.
        return Lists(item, cls)
    _require(_is_record(items[0]))
    description, parts = _fields_of(items)
    return Records(cls, description, tuple(_outline(x, depth - 1) for x in parts))


def _is_record(x: Any) -> bool:
    if type(x) is dict:
        return set(map(type, x)) == {str}
    if type(x) in (list, types.SimpleNamespace) or isinstance(x, tuple):
        return containers.container_of(x) is not None
    is_plain = not isinstance(x, list | dict | BaseException) and containers.is_user_class(type(x))
    return is_plain and containers.is_mutable(x) and not any(f(type(x)) for f in CLASSIFIERS)


def _holding_dtype(classes: Collection[type]) -> np.dtype | None:
    """That of an array which can hold numbers of these classes as they are."""
    if not all(cls in PYTHON_DTYPES or issubclass(cls, np.generic) for cls in classes):
        return None
    found = {np.dtype(cls) for cls in classes}
    dtype = FLOAT64 if found == {INT64, FLOAT64} else found.pop() if len(found) == 1 else None
    return dtype if dtype in DTYPES else None


class Columns(NamedTuple):
    #: The items as they were, whatever another thread does to their container during the call.
    items: list[Any]
    arrays: list[np.ndarray]


@dataclass(frozen=True)
class Packing:
    """A list, a long tuple, a deque, a set or a dict. The items of a dict are pairs."""

    cls: type
    #: That of a `defaultdict`.
    factory: Any
    item: Outline
    #: That of a deque.
    maxlen: int | None = None

    @staticmethod
    def of(x: Any) -> Packing | None:
        """How to take `x` apart, if there may be a way."""
        cls, factory = type(x), getattr(x, "default_factory", None)
        if not any(factory is y for y in _FACTORIES):
            return None
        try:
            item = _outline(items_of(x))
        except Unfit:
            return None
        is_fit = cls not in CLASSES or _has_keys(cls, item, "iubfc")
        is_fit &= cls is not tuple or item.is_immutable
        return Packing(cls, factory, item, getattr(x, "maxlen", None)) if is_fit else None

    def columns(self, x: Any) -> Columns | None:
        is_plain = type(x) is self.cls and getattr(x, "maxlen", None) == self.maxlen
        if not is_plain or getattr(x, "default_factory", None) is not self.factory:
            return None
        try:
            found = self.item.columns(items := items_of(x))
        except (
            Unfit,
            ValueError,
            OverflowError,
        ):  # NumPy's, for a shape or a number that is unfit.
            return None
        return Columns(items, found) if all(len(y) > 1 and y.size for y in found) else None

    @property
    def levels(self) -> list[int]:
        """For each column, a number that it shares with those whose rows stand for the same."""
        numbers = itertools.count(1)

        def of(outline: Outline, level: int) -> Iterator[int]:
            match outline:
                case Lists(item):
                    yield from (level, *of(item, next(numbers)))
                case UnevenArrays():
                    yield from (level, next(numbers))
                case Records(_, _, fields):
                    yield from (x for field in fields for x in of(field, level))
                case Numbers((_, _, *_)):
                    yield from (level, level)
                case Numbers() | Labels() | Arrays():
                    yield level

        return list(of(self.item, 0))

    @property
    def is_uneven(self) -> bool:
        """Whether two that have the same length may yet differ in structure."""
        return self.cls in CLASSES or any(
            isinstance(x, Lists | UnevenArrays) for x, _ in self.item.walk()
        )

    def mutable_parts(self, x: Any) -> tuple[list[np.ndarray], list[Any]]:
        """The arrays in `x`, and the mutable containers."""
        found: tuple[list[Any], list[Any]] = [], []
        for outline, parts in self.item.walk_mutable(items_of(x)):
            if parts and not isinstance(parts[0], tuple):
                found[not isinstance(outline, Arrays)].extend(parts)
        return found

    def parts(self, outline: Outline, items: list[Any]) -> Sequence[Any]:
        """What one part of the outline stands for, in the order of its rows."""
        return next(parts for x, parts in self.item.walk_mutable(items) if x is outline)

    def overwrite(self, level: Outline, given: list[Any], rows: Any, items: list[Any]) -> None:
        """Put `items` in these `rows` of one level of the `given` ones."""
        lists = self.parts(level, given)
        ends, rows = (lengths := _lengths(lists)).cumsum(), np.asarray(rows)
        owners = np.searchsorted(ends, rows, "right")
        places = rows - (ends - lengths)[owners]
        for owner, place, item in zip(owners.tolist(), places.tolist(), items):
            lists[owner][place] = item


def _has_keys(cls: type, item: Outline, kinds: str) -> bool:
    """Whether the keys of a dict or a set with such items are numbers of some kinds, or tuples."""

    def is_fit(x: Outline) -> bool:
        is_number = isinstance(x, Numbers) and len(x.classes) == 1 and x.dtype.kind in kinds
        return is_number or (isinstance(x, Records) and x.cls is tuple)

    key = item.fields[0] if cls is not set and isinstance(item, Records) else item
    return all(is_fit(x) for x, _ in key.walk())


def can_be_packed(x: Any) -> bool:
    return type(x) in (list, collections.deque, *CLASSES) or (type(x) is tuple and is_long(len(x)))


def is_long(count: int) -> bool:
    """Whether a tuple of this many items is more likely a sequence than a record or a shape."""
    return count > _LONGEST_RECORD


def items_of(x: Any) -> list[Any]:
    """A copy, made in one step, in which no other thread can change `x`."""
    return list(x.items() if isinstance(x, dict) else x)
