"""Iterables whose `i`th item can be computed for a traced `i`, so that their loops can roll."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.trace.arrays import indexing, operations
from rlx.trace.arrays.dims import length
from rlx.trace.arrays.tracer import Kind, Tracer, as_dim, number
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.known import require
from rlx.trace.core.placeholders import Keyed, is_growing
from rlx.trace.core.python_state import Entry
from rlx.trace.core.runtime_errors import check
from rlx.trace.core.state import Retrace, current
from rlx.trace.flow import branches, list_reads, packed_lists, untraced_callers
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.row_items import are_alike
from rlx.trace.host.unrewritten import called_back

#: The position of an iterator that has come to its end. No list is that long.
_FINISHED = 1 << 62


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
        #: What Python checks on finding that there are no more items, if that takes a run.
        self.at_end: Callable[[], None] | None = None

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


class AdvancedInLoop(Retrace):
    """The body of a loop over an iterator advances that too, so the trips cannot be counted."""

    def __init__(self, iterator: SeriesIterator) -> None:
        self.iterator = iterator


class SeriesIterator:
    """What `iter`, `enumerate`, `zip` and their like return for series. It is used up as they are.

    Its position is a variable, which branches and loops carry like any other.
    """

    def __init__(self, series: Series, source: list[Any] | None = None) -> None:
        """Give the `source` if the series is that of a list, which may change before it is used."""
        self.series, self._source = series, source
        self.position: Any = 0
        #: Whether the program seems to hold it in order to use it more than once.
        self.is_held = self._is_counted_on = False
        current().made(self)

    @staticmethod
    def of(x: Any) -> SeriesIterator | None:
        """`iter(x)`, if `x` is a series."""
        if isinstance(x, SeriesIterator):
            return x
        if (series := as_series(x)) is None:
            return None
        made = SeriesIterator(series, x if type(x) is list else None)
        made.is_held = not Keyed.of(x)
        return made

    @contextlib.contextmanager
    def counted_on(self) -> Iterator[None]:
        """Goes around a loop that counts the items. Its body may raise `AdvancedInLoop`."""
        self._is_counted_on = True
        try:
            yield
        finally:
            self._is_counted_on = False

    def __iter__(self) -> SeriesIterator:
        return self

    def __next__(self) -> Any:
        position = int(require(ir.index(self._place()), "as the position of an iterator"))
        if position >= len(series := self._as_it_is()):
            series.require_unchanged()
            self.position = _FINISHED
            raise StopIteration
        self.position = position + 1
        return series.item(position)

    def _as_it_is(self) -> Series:
        return self.series if self._source is None else _of_list(self._source)

    def _place(self) -> Start:
        if self._is_counted_on:
            raise AdvancedInLoop(self)
        return integers.clamp(indexing.integer(self.position), 0, _FINISHED)

    def _move_to(self, position: Start) -> None:
        current().assign(Entry(vars(self), "position"), number(position), current().birth(self))

    def _move_past(self, position: Start) -> None:
        self._move_to(integers.linear((1, position), (1, 1)))

    def finish(self) -> None:
        """Once it has come to its end it stays there, though its list may grow."""
        if not self.series.live:
            self.series.require_unchanged()
        if self.series.at_end:
            self.series.at_end()
        self._move_to(_FINISHED)

    def has_more(self) -> Any:
        untraced_callers.refuse_spent(self)
        place, series = self._place(), self.series
        more = series.live.has(place) if series.live else ir.index(place) < series.count
        if series.watches or series.at_end:
            branches.branch(more, lambda: None, self.finish)
        return number(ir.TRUE if series.count == ops.NO_LIMIT else more)

    def take(self) -> Any:
        """The next item, on a path where it `has_more`."""
        self._move_past(place := self._place())
        return (self.series.live or self.series).item(place)

    def advance(self, *default: Any) -> Any:
        """`next`."""
        more = branches.truth(self.has_more())
        return branches.branch(more, self.take, lambda: next(iter(()), *default))

    def rest(self) -> SeriesIterator:
        """One over the items that are left, which moves this one as it gives them."""
        untraced_callers.refuse_spent(self)
        return _from(self._place(), self._as_it_is(), self._move_past)


def is_resumed(x: Any) -> TypeGuard[SeriesIterator]:
    """Whether `x` is an iterator whose position a loop has to keep, and cannot simply use up."""
    if not isinstance(x, SeriesIterator):
        return False
    has_begun = not isinstance(x.position, int) or x.position > 0
    return x.is_held or has_begun or current().birth(x) < current().conditional.start


def _from(first: Start, whole: Series, reach: Callable[[Start], None]) -> SeriesIterator:
    """The items from a position on. `reach` is told the position of each, before that is made."""

    def place(i: Start) -> Start:
        return integers.linear((1, i), (1, first))

    def later(item: Callable[[Start], Any], i: Start) -> Any:
        reach(place(i))
        return item(place(i))

    count = whole.count
    if count != ops.NO_LIMIT:
        count = integers.clamp(integers.linear((1, count), (-1, first)), 0, None)
    own = whole.live
    live = own and Live(lambda i: own.has(place(i)), functools.partial(later, own.item))
    rest = Series(count, functools.partial(later, whole.item), live)
    rest.watches = whole.watches
    return SeriesIterator(rest)


def as_series(x: Any) -> Series | None:
    """`x` as a series, if it is one. This does not advance an iterator."""
    if isinstance(x, range):
        return range_series(x.start, x.stop, x.step) if abs(x.start) + abs(x.stop) < 2**62 else None
    if isinstance(x, Tracer) and x.ndim:
        return Series(length(x.dims[0]), lambda i: x[number(i)])
    if growing := GrowingList.of(x):
        return _of_growing_list(growing)
    if keyed := Keyed.of(x):
        series = keyed.series()
        series.at_end = lambda: keyed.require_length(number(series.count))
        return series
    if packed_lists.is_worth_packing(x):
        return of_items(x)
    if isinstance(x, SeriesIterator):
        return None if is_resumed(x) else x.series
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

    return watched(items, len(items), item, watch)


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
    return _from(first, of_items(items), lambda _: None)


def _of_list(items: Any) -> Series:
    growing = GrowingList.of(items)
    return _of_growing_list(growing) if growing else of_items(items)


def _of_growing_list(growing: GrowingList) -> Series:
    version = growing.version()

    def watch() -> None:
        if growing.version() != version:
            raise Changed

    def item(i: Start) -> Any:
        return list_reads.item_at(growing, number(i))

    return watched(growing.items, growing.length(), item, watch)


def watched(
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
    live = Live(lambda i: ir.index(i) < _of_list(items).count, lambda i: _of_list(items).item(i))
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
