"""Assignments in which NumPy reads an element that it has already written, which are refused.

NumPy usually copies a right side that overlaps the left, and compiled code always does so.
But NumPy moves one element at a time through a mask, through `flat`, and between *lines*
(one-dimensional views) that run the same way in memory, as in `m[:, j] = m[i]`. These checks find
out, at run time, whether that would change the result.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import INT64
from rlx.trace.arrays import arranging, operations, views
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.storage import Storage, oldest_first, with_hubs
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.core.known import need_fixed_sizes
from rlx.trace.core.runtime_errors import refuse_unless


def _refuse(spoiled: ir.Value) -> None:
    what = (
        "The two sides of this assignment overlap, and NumPy would read what it has just written."
    )
    refuse_unless(~spoiled, what, "Assign a `.copy()` of the right side.")


def _as_views_of_hubs(x: Tracer) -> dict[tuple[Storage, views.View], ir.Value]:
    """`x` as a view of its own storage and of each hub, with the condition under which it is."""
    found: dict[tuple[Storage, views.View], ir.Value] = {(x.storage, x.map): ir.TRUE}
    for storage in reversed(oldest_first(x.storage)):
        for view, holds in [(key[1], y) for key, y in found.items() if key[0] is storage]:
            for link in (link for link in storage.links if not link.view.part):
                key, taken = (link.hub, link.view.through(view)), ir.both(holds, link.holds)
                found[key] = found[key] | taken if key in found else taken
    return found


def _overlaps(target: Tracer, source: Tracer) -> Iterator[tuple[ir.Value, Tracer, Tracer]]:
    """Each way in which the two may share a storage: its condition, and both as views of that."""
    if any(source.storage in storage.twins for storage in with_hubs(target.storage)):
        need_fixed_sizes()
    if target.storage is source.storage:
        yield ir.TRUE, target, source
    elif not {*with_hubs(target.storage)}.isdisjoint(with_hubs(source.storage)):
        pairs = itertools.product(
            _as_views_of_hubs(target).items(), _as_views_of_hubs(source).items()
        )
        for (a, a_holds), (b, b_holds) in pairs:
            if a[0] is b[0]:
                yield ir.both(a_holds, b_holds), Tracer(*a), Tracer(*b)


def _times_written(target: Tracer, key: Any, source: Tracer) -> tuple[Any, Any]:
    """At which step `target[key] = ...` writes each element of `source`, or -1; and the steps."""
    marks = new_array(ir.full(ir.Type(INT64, target.storage.type.shape), -1))
    dims = marks.viewed(target.map)[key].dims
    times = operations.arange(axes.product(dims))
    marks.viewed(target.map)[key] = arranging.reshape(times, dims)
    return marks.viewed(source.map).flatten(), times.size


def refuse_reading_back(target: Tracer, key: Any, source: Any) -> None:
    """For `target[key] = source` in row-major order, with `source` repeated as often as needed."""
    if not isinstance(source, Tracer) or not source.ndim:
        return
    for holds, written, read in _overlaps(target, source):
        writes, count = _times_written(written, key, read)
        reads = operations.arange(writes.dims[0])
        last_reads = reads + (count - 1 - reads) // writes.size * writes.size
        _refuse(holds & ((writes >= 0) & (writes < last_reads) & (writes != reads)).any().value)


def refuse_crossing(target: Tracer, source: Any) -> None:
    """For `target[...] = source`. NumPy goes backwards if `source` starts lower in memory."""
    if not isinstance(source, Tracer) or target.ndim != 1:
        return
    if not source.ndim or 1 in (target.dims[0], source.dims[-1]):
        return
    source = source.viewed(source.map.picked([source.ndim - 1], target.dims))
    strides = [x.map.strides[0] for x in (target, source) if x.map.strides]
    if len(strides) == 2 and (strides[0] == strides[1] or strides[0] * strides[1] <= 0):
        return
    for holds, written, read in _overlaps(target, source):
        if (writes := _positions_in(written, read)) is not None:
            _refuse(holds & _spoiled(writes, axes.length(target.dims[0]), strides))


def _spoiled(writes: ir.Value, length: views.Start, strides: list[int]) -> ir.Value:
    """Which elements of a source are written before they are read.

    `writes` has their indices in the target. Without both `strides`, the direction is not known,
    and any element that moves counts.
    """
    reads = ops.iota(size=writes.shape[0])
    spoiled = (writes >= 0) & (writes < length) & (reads < length)
    spoiled = spoiled & ops.not_equal(writes, reads)
    if len(strides) == 2:
        if strides[0] < 0:
            writes, reads = length - 1 - writes, length - 1 - reads
        backwards = reads * abs(strides[1]) > writes * abs(strides[0])
        spoiled = spoiled & ops.equal(backwards, writes > reads)
    return spoiled


def _positions_in(target: Tracer, source: Tracer) -> ir.Value | None:
    """The index in `target`, if any, of each element of `source`. None if none can matter."""
    (*outer, written), (*other, read) = target.map.stages, source.map.stages
    if outer != other:
        return _times_written(target, ..., source)[0].value
    (start, step), (first, stride) = _progression(written), _progression(read)
    if step == stride or not step or _are_mirrored(written, read):
        return None
    distance = ops.iota(size=written.shape[0]) * stride + integers.linear((1, first), (-1, start))
    return ops.where(ops.equal(distance % step, 0), distance // step, -1)


def _are_mirrored(a: views.Stage, b: views.Stage) -> bool:
    """Lines such as `m[i:, i]` and `m[i, i:]` have the same index for any element they share."""
    if a.base != b.base or len(a.base) < 2 or sum(step != (0,) for step in a.steps) > 1:
        return False
    order = (*range(len(a.base) - 2), -1, -2)
    starts, steps = [b.starts[i] for i in order], tuple(b.steps[i] for i in order)
    return a.steps == steps and all(map(integers.same, a.starts, starts))


def _progression(line: views.Stage) -> tuple[views.Start, int]:
    """Where a line starts in its flattened base, and how far each step takes it."""
    units = views.dense_strides(line.base)
    step = sum(unit * row[0] for unit, row in zip(units, line.steps))
    return integers.linear(*zip(units, line.starts)), step
