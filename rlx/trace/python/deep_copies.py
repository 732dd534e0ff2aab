"""`copy.deepcopy`, which gives one copy of an object however often it meets it.

What a branch gave, or what was read from a row, only stands for an object. So two parts of a tree
may be one object in Python, though they are two here.
"""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from rlx.errors import TraceError
from rlx.trace.arrays.storage import entangle, with_hubs
from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.core import containers
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import Keyed, has_tail, is_boxed, is_growing
from rlx.trace.core.state import current
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.python import stdlib_bodies
from rlx.trace.python.calls import call_native, callee


def deepcopy(x: Any, memo: Any = None) -> Any:
    trace, parts = current(), containers.reachable([x], stop=_is_in_rows)
    older = set(map(id, containers.reachable([x, memo])))
    memo = trace.made({}) if memo is None else memo
    options = (y for part in parts if isinstance(part, Either) for y in options_of(part))
    if any(id(y) in trace.kept_apart for y in options):
        raise _repeats()
    if _may_repeat_a_row(x) or any(_kin([*filter(containers.is_mutable, parts)])):
        raise _repeats()
    for part in parts:
        if isinstance(part, Keyed):
            part.refuse()
        if _is_in_rows(part) and id(part) not in memo:
            if _format_of(part) in trace.shared_rows:
                raise _repeats()
            memo[id(part)] = callee(stdlib_bodies.deepcopy)(part)
    copied = memo[id(x)] if id(x) in memo else call_native(copy.deepcopy, x, memo)
    for part in containers.reachable([copied]):
        if id(part) not in older and containers.is_mutable(part):
            trace.made(part)
    for a, b in _kin([y for y in parts if isinstance(y, Tracer) and y.kind is Kind.ARRAY]):
        if a.map.outline().dims == b.map.outline().dims and {id(a), id(b)} <= memo.keys():
            entangle(memo[id(a)].storage, memo[id(b)].storage)
    return copied


def _is_in_rows(x: Any) -> bool:
    return bool(Keyed.of(x)) or is_growing(x)


def _format_of(x: Any) -> RowFormat | None:
    """That of a growing list's items, or of a table's values."""
    rows: Any = getattr(Keyed.of(x), "values", x)
    return rows[-1].format if has_tail(rows) else None


def _sources(x: Any) -> set[Hashable]:
    if isinstance(x, Tracer):
        return {z for y in with_hubs(x.storage) for z in (y, *y.twins)}
    return {id(y) for y in (x, *current().doubles.get(id(x), ())) if containers.is_mutable(y)}


def _kin(parts: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """The pairs that may be one object, as one of the two stands for another."""
    by_source, rebuilt = collections.defaultdict(list), current().rebuilt
    for x in parts:
        for source in _sources(x):
            by_source[source].append(x)
    for group in by_source.values():
        stand_ins = [x for x in group if id(x) in rebuilt]
        yield from ((a, b) for a, b in itertools.product(stand_ins, group) if a is not b)


def _may_repeat_a_row(x: Any) -> bool:
    """Whether `x` has a container from a row, beside another that is or may have been in one."""
    trace = current()

    def is_read(part: Any) -> bool:
        return id(part) in trace.rebuilt and (id(part) in trace.doubles or is_boxed(part))

    outer = containers.reachable([x], stop=lambda y: is_read(y) or _is_in_rows(y))
    stored = [y for y in outer if len(trace.doubles.get(id(y), ())) == 1 or is_boxed(y)]
    counts = collections.Counter(map(type, stored))
    holders = [y for y in outer if (format := _format_of(y)) and format.objects]
    return any(
        counts[type(y)] > 1 or any(z is not y for z in holders) for y in filter(is_read, stored)
    )


def _repeats() -> TraceError:
    return TraceError(
        "This container may hold one object twice, and its copy would not.",
        hint="Copy its items in a comprehension.",
    )
