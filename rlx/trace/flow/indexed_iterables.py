"""Iterables whose `i`th item can be computed for a traced `i`, so that their loops can roll."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.trace.arrays import indexing, operations
from rlx.trace.arrays.dims import length
from rlx.trace.arrays.tracer import Kind, Tracer, as_dim, number
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.handles import Handle
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import Keyed, is_boxed, is_growing
from rlx.trace.core.runtime_errors import check
from rlx.trace.core.state import current, require
from rlx.trace.flow import branches, list_reads, packed_lists, untraced_callers
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.row_items import are_alike
from rlx.trace.flow.row_leaves import is_numeric, is_stored
from rlx.trace.host.unrewritten import called_back

#: The most combinations or permutations whose positions are listed when compiling.
_MOST_SELECTIONS = 1 << 22


class Changed(TraceError):
    """A loop over a series that has a `Live` catches this, and follows the list instead."""

    def __init__(self) -> None:
        super().__init__(
            "A list whose length depends on the data changes while an iterator runs over it.",
            hint="Loop over the list itself, or over a copy.",
        )


class Live(NamedTuple):
    """An iterator that follows its lists as they change: whether it `has` an item, and that."""

    has: Callable[[Start], ir.Value]
    item: Callable[[Start], Any]


class Series:
    """`count` items, of which `item(i)` makes number `i`.

    The user's code gets one in place of a `range` with traced ends, so it acts like a range.
    """

    def __init__(
        self, count: Start, item: Callable[[Start], Any], live: Live | None = None
    ) -> None:
        """`live` is for a loop to fall back on, if `item` raises `Changed`."""
        self.count, self.item, self.live = count, item, live
        #: Each raises `Changed` if a list that the items come from has another length by now.
        self.watches: list[Callable[[], None]] = []

    def __len__(self) -> int:
        return int(require(ir.index(self.count), "as the length of a Python sequence"))

    def __iter__(self) -> Iterator[Any]:
        items = map(self.item, range(Series.__len__(self)))
        return itertools.chain(items, iter(self.require_unchanged, None)) if self.watches else items

    def require_unchanged(self) -> None:
        """Call at the end too, as the last trip may have added items."""
        for watch in self.watches:
            watch()

    def __getitem__(self, key: Any) -> Any:
        return list(self)[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(list(self), dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, range | Series) and list(self) == list(other)

    def __getattr__(self, name: str) -> Any:
        if hasattr(range, name):
            len(self)  # This refuses if the length is not known, which is the clearer error.
        raise AttributeError(name)

    def reversed(self) -> Series:
        last = integers.linear((1, self.count), (1, -1))

        def back(i: Start) -> Start:
            return integers.linear((1, last), (-1, i))

        live = (own := self.live) and Live(
            lambda i: (ir.index(back(i)) >= 0) & own.has(back(i)), lambda i: own.item(back(i))
        )
        return Series(self.count, lambda i: self.item(back(i)), live)


class RangeSeries(Series, operations.TracedRange):
    def __init__(self, start: Start, step: Start, count: Start, item: Callable[[Start], Any]):
        super().__init__(count, item)
        self._start, self._step = start, step

    def as_array(self) -> Tracer:  # type: ignore[override]
        return number(self._start) + number(self._step) * operations.arange(
            as_dim(number(self.count))
        )


class SeriesIterator:
    """What `enumerate`, `zip` and their like return for series. It is used up as they are."""

    def __init__(self, series: Series) -> None:
        self.series, self.position = series, 0
        current().made(self)

    def __iter__(self) -> SeriesIterator:
        return self

    def __next__(self) -> Any:
        if self.position >= len(self.series):
            self.series.require_unchanged()
            raise StopIteration
        self.position += 1
        return self.series.item(self.position - 1)


def as_series(x: Any) -> Series | None:
    """`x` as a series, if it is one. This does not advance an iterator."""
    if isinstance(x, range):
        return range_series(x.start, x.stop, x.step) if abs(x.start) + abs(x.stop) < 2**62 else None
    if isinstance(x, Tracer) and x.ndim:
        return Series(length(x.dims[0]), lambda i: x[number(i)])
    if growing := GrowingList.of(x):
        return _of_growing_list(growing)
    if keyed := Keyed.of(x):
        return keyed.series()
    if packed_lists.is_worth_packing(x):
        return of_items(x)
    if isinstance(x, SeriesIterator):
        return None if x.position else x.series
    return x if isinstance(x, Series) else None


def of_items(items: Sequence[Any]) -> Series:
    """The series of a list of like items. A traced position gets a copy of the item."""
    first = list(items)

    def watch() -> None:
        growing = GrowingList.of(items)  # The loop's body may have had it packed.
        if not integers.same(growing.length() if growing else len(items), len(first)):
            raise Changed

    def item(i: Start) -> Any:
        if growing := GrowingList.of(items):
            return list_reads.item_at(growing, number(i))
        if isinstance(i, int):
            return items[i]
        if not all(map(operator.is_, items, first)):
            raise TraceError("The list that it runs over changes.")
        return packed_lists.copied_item(items, i)

    return _watched(items, len(items), item, watch)


def later_numbers(items: Any, first: int) -> SeriesIterator | None:
    """The items from a position on, if they are like numbers or tuples of them in a list or tuple.

    Not so known integers, which may be sizes or offsets, and so are the quicker for being known.
    """

    def is_fit(x: Any) -> bool:
        return isinstance(x, tuple | float) or (isinstance(x, Tracer) and x.kind is not Kind.ARRAY)

    if type(items) not in (list, tuple) or is_growing(items) or not are_alike(items):
        return None
    if not all(is_fit(x) for item in items for x in containers.nodes(item)):
        return None
    if not current().packs(math.inf):
        return None
    whole = of_items(items)

    def later(function: Callable[[Start], Any]) -> Callable[[Start], Any]:
        return lambda i: function(integers.linear((1, i), (1, first)))

    rest = Series(
        len(items) - first, later(whole.item), whole.live and Live(*map(later, whole.live))
    )
    rest.watches = whole.watches
    return SeriesIterator(rest)


def _of_growing_list(growing: GrowingList) -> Series:
    version = growing.version()

    def watch() -> None:
        if growing.version() != version:
            raise Changed

    def item(i: Start) -> Any:
        return list_reads.item_at(growing, number(i))

    return _watched(growing.items, growing.length(), item, watch)


def _watched(
    items: Any, count: Start, item: Callable[[Start], Any], watch: Callable[[], None]
) -> Series:
    def checked(i: Start) -> Any:
        watch()
        return item(i)

    series = Series(count, checked, live_items(items))
    series.watches.append(watch)
    return series


def live_items(items: Any) -> Live | None:
    """Python follows a list as it changes, but lets no deque change under a loop."""

    def as_it_is() -> Series:
        growing = GrowingList.of(items)
        return _of_growing_list(growing) if growing else of_items(items)

    live = Live(lambda i: ir.index(i) < as_it_is().count, lambda i: as_it_is().item(i))
    return live if type(items) is list else None


def range_series(start: Start, stop: Start, step: Start) -> Series:
    if isinstance(step, int):
        if step == 0:
            raise ValueError("range() arg 3 must not be zero")
        count = indexing.range_length(start, stop, step)
        least, greatest = (
            integers.bounds(start if step > 0 else stop)[0],
            integers.bounds(stop if step > 0 else start)[1],
        )
        least, greatest = (least, greatest - 1) if step > 0 else (least + 1, greatest)

        def item(i: Start) -> Any:
            value = integers.linear((1, start), (step, i))
            if isinstance(value, ir.Value) and isinstance(i, ir.Value):
                low, high = integers.bounds(value)
                if low < least or high > greatest:
                    value = integers.narrowed(value, max(low, least), min(high, greatest))
            return number(value)

        return RangeSeries(start, step, count, item)
    check(ops.not_equal(step, 0), lambda: ValueError("range() arg 3 must not be zero"))
    count = ops.maximum(-((ir.index(start) - stop) // step), 0)
    return RangeSeries(start, step, count, lambda i: number(step * i + start))


def make_range(*args: Any) -> range | Series:
    with called_back(args):
        ends: list[Any] = list(map(indexing.integer, args))
    if not any(isinstance(end, ir.Value) for end in ends) or len(ends) > 3:
        return range(*ends)
    return range_series(*([0, *ends, 1] if len(ends) == 1 else [*ends, 1][:3]))


def _merged(x: Any) -> Any:
    """One series for all the lists that `x` may be, as an iterator could not leave a branch."""
    options = options_of(x)
    are_lists = len(options) > 1 and all(type(y) is list for y in options)
    if not are_lists or not any(map(GrowingList.of, options)):
        return x
    own: Any = {id(y): of_items(y) if (found := as_series(y)) is None else found for y in options}

    def picked(item: Callable[[Any], Any]) -> Any:
        return branches.split(x.only(lambda y: len(y) > 0), lambda y: item(own[id(y)]))

    live = Live(
        lambda i: x.select(lambda y: own[id(y)].live.has(i)),
        lambda i: picked(lambda y: y.live.item(i)),
    )
    count = x.select(lambda y: ir.index(own[id(y)].count))
    series = Series(count, lambda i: picked(lambda y: y.item(i)), live)
    series.watches = [watch for y in own.values() for watch in y.watches]
    return series


def _are_numbers(x: Any) -> bool:
    is_plain = type(x) in (list, tuple) and bool(x)
    return is_plain and all(is_numeric(y) and not getattr(y, "ndim", 0) for y in x)


def _combining(native: Callable[..., Any], combine: Callable[..., Series]) -> Callable[..., Any]:
    """`native`, but with a series for its result where all its arguments are series."""

    def function(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_merged, args))
        if any(isinstance(x, Either) for x in (*args, *kwargs.values())):
            return branches.splitting(function)(*args, **kwargs)
        if handles := [x for x in args if isinstance(x, Handle)]:
            return handles[0].combined(native, function, args, kwargs)
        if native is reversed and args and isinstance(args[0], set):
            return native(*args)  # A set has no order to reverse, so this raises.
        args = tuple(
            as_series(x) if GrowingList.of(x) or Keyed.of(x) else untraced_callers.with_position(x)
            for x in args
        )
        found = list(map(as_series, args))
        is_tiny = native is enumerate and args and type(args[0]) is list and len(args[0]) < 2
        if is_tiny and current().packs(0):
            found[0] = of_items(args[0])  # So that a loop can follow it, should it grow.
        if any(x is not None and isinstance(x.count, ir.Value) for x in found):
            found = [
                of_items(x) if y is None and _are_numbers(x) else y for x, y in zip(args, found)
            ]
        for arg in args:
            untraced_callers.use_iterator(arg)
        iterators = [id(x) for x in args if isinstance(x, SeriesIterator)]
        if not args or None in found or len(set(iterators)) < len(iterators):
            if native is reversed and containers.is_user_class(type(args[0])):
                with called_back(*args):
                    return current().made(iter(list(reversed(*args))))
            given = args if native is reversed else map(untraced_callers.iterable, args)
            return current().made(native(*given, **kwargs))
        current().spent |= {id(x): x for x in args if isinstance(x, SeriesIterator)}
        series = combine(*found, **kwargs)
        series.watches = [watch for x in found if x is not None for watch in x.watches]
        return SeriesIterator(series)

    return function


def _zip(*parts: Series, strict: bool = False) -> Series:
    count = parts[0].count
    for part in parts[1:]:
        if strict:
            equal = ops.equal(ir.index(part.count), ir.index(parts[0].count))
            check(equal, lambda: ValueError("zip() arguments differ in length"))
        count = integers.clamp(count, None, part.count)
    series = Series(count, lambda i: tuple(x.item(i) for x in parts))
    if strict or not any(x.live for x in parts):
        return series
    each = [x.live or Live(lambda i, x=x: ir.index(i) < x.count, x.item) for x in parts]  # type: ignore[misc]
    series.live = Live(
        lambda i: functools.reduce(ir.both, (x.has(i) for x in each)),
        lambda i: tuple(x.item(i) for x in each),
    )
    return series


def _zip_longest(*parts: Series, fillvalue: Any = None) -> Series:
    def item_of(part: Series, i: Start) -> Any:
        is_left = ir.index(i) < ir.index(part.count)
        return branches.branch(is_left, lambda: part.item(i), lambda: fillvalue)

    count = functools.reduce(lambda a, b: integers.clamp(a, b, None), (x.count for x in parts))
    return Series(count, lambda i: tuple(item_of(part, i) for part in parts))


def _product(*parts: Series, repeat: int = 1) -> Series:
    factors = parts * repeat
    counts: list[Any] = [part.count for part in factors]

    def item(i: Any) -> tuple[Any, ...]:
        places: list[Any] = []
        for count in reversed(counts):
            i, places = i // count, [i % count, *places]
        return tuple(part.item(place) for part, place in zip(factors, places))

    return Series(math.prod(counts), item)


def make_enumerate(iterable: Any, start: Any = 0) -> Any:
    def numbered(series: Series, start: Any) -> Series:
        first = indexing.integer(start)

        def pairs(item: Callable[[Start], Any]) -> Callable[[Start], Any]:
            return lambda i: (number(integers.linear((1, first), (1, i))), item(i))

        live = series.live and Live(series.live.has, pairs(series.live.item))
        return Series(series.count, pairs(series.item), live)

    return _combining(enumerate, numbered)(iterable, start=start)


def make_count(start: Any = 0, step: Any = 1) -> Any:
    if not all(np.issubdtype(getattr(x, "dtype", type(x)), np.integer) for x in (start, step)):
        return current().made(itertools.accumulate(itertools.repeat(step), initial=start))
    return SeriesIterator(Series(ops.NO_LIMIT, lambda i: start + number(i) * step))


def make_repeat(object: Any, times: Any = ops.NO_LIMIT) -> SeriesIterator:
    return SeriesIterator(
        Series(integers.clamp(indexing.integer(times), 0, None), lambda _: object)
    )


def make_cycle(iterable: Any, /) -> Any:
    series = _frozen_series(iterable)
    count: Any = 0 if series is None else series.count
    if series is None or integers.bounds(count)[0] < 1:
        return current().made(itertools.cycle(untraced_callers.iterable(iterable)))
    return SeriesIterator(Series(ops.NO_LIMIT, lambda i: series.item(i % count)))


def _pairwise(series: Series) -> Series:
    count = integers.clamp(integers.linear((1, series.count), (1, -1)), 0, None)
    return Series(count, lambda i: (series.item(i), series.item(integers.linear((1, i), (1, 1)))))


def make_pairwise(iterable: Any, /) -> Any:
    # Each item is read once, so a later write to it shows only in the second of a pair.
    is_vector = isinstance(iterable, Tracer) and iterable.ndim == 1
    if not (is_vector or type(iterable) is list) or (series := as_series(iterable)) is None:
        return _combining(itertools.pairwise, _pairwise)(iterable)
    first = _contents(iterable)

    def watch() -> None:
        now = _contents(iterable)
        if len(now) != len(first) or not all(map(operator.is_, now, first)):
            raise TraceError("What `pairwise` runs over changes.", hint="Give it a copy.")

    pairs = _pairwise(_watched(None, series.count, series.item, watch))
    pairs.watches = series.watches
    return SeriesIterator(pairs)


def _contents(x: Any) -> list[Any]:
    """Things that are all the same objects for as long as a vector or a list is not changed."""
    if isinstance(x, Tracer):
        return [x.storage.read()]
    return [y.storage.read() for y in (x[-1].count, *x[-1].stacks)] if is_boxed(x) else [*x]


def make_islice(iterable: Any, /, *ends: Any) -> Any:
    series = None if hasattr(type(iterable), "__next__") else as_series(iterable)
    key = slice(*ends)
    if series is None or any(type(x) is not int or x < 0 for x in ends if x is not None):
        return current().made(itertools.islice(untraced_callers.iterable(iterable), *ends))
    stop = series.count if key.stop is None else integers.clamp(series.count, None, key.stop)
    places = range_series(key.start or 0, stop, 1 if key.step is None else key.step)
    part = Series(places.count, lambda i: series.item(indexing.integer(places.item(i))))
    part.watches = series.watches
    return SeriesIterator(part)


def make_selections(native: Any, /, iterable: Any, *args: Any, **kwargs: Any) -> Any:
    """`combinations` and its kin. A table of positions, made when compiling, picks the items."""
    series = _frozen_series(iterable)
    size = 0 if series is None else len(series)
    places = list(itertools.islice(native(range(size), *args, **kwargs), _MOST_SELECTIONS))
    if series is None or len(places) == _MOST_SELECTIONS or not current().packs(len(places)):
        return current().made(native(untraced_callers.iterable(iterable), *args, **kwargs))
    table = operations.asarray(np.array(places, np.int64))

    def item(i: Start) -> tuple[Any, ...]:
        chosen = places[i] if isinstance(i, int) else table[number(i)]
        return tuple(series.item(indexing.integer(x)) for x in chosen)

    return SeriesIterator(Series(len(places), item))


def _frozen_series(x: Any) -> Series | None:
    """The series of the items that `x` has now, which `itertools` would read at the start."""
    if type(x) in (list, tuple) and x and not is_growing(x):
        is_alike = all(map(is_stored, containers.leaves(x))) and are_alike(x)
        is_numbers = not any(getattr(part, "ndim", 0) for part in containers.leaves(x))
        return of_items(tuple(x)) if is_alike and is_numbers else None
    return None if isinstance(x, SeriesIterator) else as_series(_as_it_is_now(x))


def _as_it_is_now(x: Any) -> Any:
    """The items of a vector or a container, which later changes to it leave alone."""
    if isinstance(x, Tracer):
        return x.copy() if x.ndim == 1 else x
    if is_growing(x) or Keyed.of(x):
        return current().outside.hooks.callee(list)(x)
    return current().made(x.copy()) if type(x) is list else x


def make_ndindex(*shape: Any) -> Any:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return make_product(*map(make_range, sizes))


def make_product(*iterables: Any, repeat: int = 1) -> Any:
    factors = list(map(_as_it_is_now, iterables))  # `itertools.product` reads them at the start.
    sizes = [len(x) for x in factors if type(x) in (list, tuple, range)]
    if current().packs(math.prod(sizes) ** repeat):
        factors = [
            x if type(x) not in (list, tuple) or (y := _frozen_series(x)) is None else y
            for x in factors
        ]
    return _combining(itertools.product, _product)(*factors, repeat=repeat)


make_zip = _combining(zip, _zip)
make_zip_longest = _combining(itertools.zip_longest, _zip_longest)
make_reversed = _combining(reversed, Series.reversed)
