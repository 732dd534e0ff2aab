"""A container that a condition picks, as in `(low if v < pivot else high).append(v)`.

Paths that hold different containers usually merge into a copy, which must not change. In a trace by
reference, lists get a pool instead. A few others stay apart, as the options of an `Either`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rlx.trace.core import containers
from rlx.trace.core.members import Pool
from rlx.trace.core.placeholders import has_tail, is_boxed, is_pooled
from rlx.trace.core.state import Convert, current
from rlx.trace.flow.row_items import are_alike

#: Code that uses one of the containers that are kept apart is traced for each of them.
_MOST_APART = 8


def _before_merging(things: Sequence[Any]) -> None:
    trace = current()
    older = sorted(filter(containers.is_mutable, things), key=trace.birth)
    plain = [x for x in older if id(x) not in trace.doubles and not is_boxed(x)]
    if len(older) < 2 or not plain:
        return
    trace.has_stand_ins = True
    if not trace.by_reference:
        return
    like = next(filter(is_pooled, older), plain[0])
    if all(map(_suits_a_pool, plain)) and (pool := Pool.for_list(like, trace.origin(like), -1)):
        raise Convert(plain[-1], lambda: list(map(pool.home_of, plain)))
    if type(plain[0]) in map(type, trace.suspect_records):
        _keep_apart(plain)


def _suits_a_pool(x: Any) -> bool:
    return type(x) is list and bool(current().birth(x)) and (has_tail(x) or are_alike(x))


def _keep_apart(things: Sequence[Any]) -> None:
    trace = current()
    # Each pass over a loop makes its containers anew, and those of earlier ones do not count.
    known = {key: x for key, x in trace.kept_apart.items() if not x[1].is_undone}
    new = {
        id(x): (x, next(y for y in reversed(trace.regions) if y.start <= trace.birth(x)))
        for x in things
        if id(x) not in trace.kept_apart
    }
    if new and len(known) + len(new) <= _MOST_APART:
        raise Convert(things[-1], lambda: trace.kept_apart.update(new))


Pool.before_merging = _before_merging
