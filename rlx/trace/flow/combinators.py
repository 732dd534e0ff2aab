"""`enumerate`, `zip` and the functions of `itertools`, which make a series of other series."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.trace.arrays import indexing, operations
from rlx.trace.arrays.tracer import Tracer, number
from rlx.trace.arrays.views import Start
from rlx.trace.core import containers
from rlx.trace.core.handles import Handle
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import Keyed, is_boxed, is_growing
from rlx.trace.core.runtime_errors import check
from rlx.trace.core.state import current
from rlx.trace.flow import branches, untraced_callers
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.indexed_iterables import (
    Live,
    Series,
    SeriesIterator,
    as_series,
    make_range,
    of_items,
    range_series,
    watched,
)
from rlx.trace.flow.row_items import are_alike
from rlx.trace.flow.row_leaves import is_numeric, is_stored
from rlx.trace.host.unrewritten import called_back

#: The most combinations or permutations whose positions are listed when compiling.
_MOST_SELECTIONS = 1 << 22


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
    if any(x.at_end for x in parts):
        series.at_end = functools.partial(_end_of_zip, count, *parts)
    if strict or not any(x.live for x in parts):
        return series
    each = [x.live or Live(lambda i, x=x: ir.index(i) < x.count, x.item) for x in parts]  # type: ignore[misc]
    series.live = Live(
        lambda i: functools.reduce(ir.both, (x.has(i) for x in each)),
        lambda i: tuple(x.item(i) for x in each),
    )
    return series


def _end_of_zip(count: Start, first: Series, *rest: Series) -> None:
    """Each part is asked for one more item, until one has none."""
    if first.at_end:
        first.at_end()
    if any(x.at_end for x in rest):
        has_more = ir.index(first.count) > count
        branches.branch(has_more, lambda: _end_of_zip(count, *rest), lambda: None)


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
        made = Series(series.count, pairs(series.item), live)
        made.at_end = series.at_end
        return made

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

    pairs = _pairwise(watched(None, series.count, series.item, watch))
    pairs.watches = series.watches
    return SeriesIterator(pairs)


def _contents(x: Any) -> list[Any]:
    """Things that are all the same objects for as long as a vector or a list is not changed."""
    if isinstance(x, Tracer):
        return [x.storage.read()]
    return [y.storage.read() for y in (x[-1].count, *x[-1].stacks)] if is_boxed(x) else [*x]


def make_islice(iterable: Any, /, *ends: Any) -> Any:
    series = None if hasattr(type(iterable), "__next__") else as_series(iterable)
    # `islice` would put a ValueError in place of the refusal of a number that is not known.
    ends = tuple(operator.index(x) if isinstance(x, Tracer) else x for x in ends)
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
