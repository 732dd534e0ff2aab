"""One pass over a loop space, making some stores at each point.

A store that combines into one place from many points is a running total. Each lane and each task
keeps a total of its own, and those are combined at the end, in a fixed order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from rlx.lower.cpu import axes, loops
from rlx.lower.cpu.loops import Setting, around, in_blocks
from rlx.lower.cpu.target import CPU
from rlx.lower.cpu.vectors import MAX_LANES, in_vectors, width_for
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.block import local
from rlx.lower.nests.bounds import is_by_lengths
from rlx.lower.nests.index import Dynamic, Index, Variable, of, stride
from rlx.lower.nests.plan import Store
from rlx.lower.nests.scalars import Reduce
from rlx.lower.nests.statements import Assign, Statement
from rlx.lower.nests.terms import Buffer, Term, walk

#: The instructions that a load or a store of one element counts as.
ACCESS_WORK = 2
#: A task gets totals of its own only if it has this many updates for each of them.
UPDATES_PER_TOTAL = 16
#: The most tasks that get totals of their own, and the most elements that all those may have.
MAX_PARTIALS, MAX_PARTIAL_ELEMENTS = 64, 1 << 18
#: A transposing loop reads this many lines of memory side by side, so that they stay in the cache.
TRANSPOSED_LINES = MAX_LANES


def work_of(stores: Sequence[Store]) -> float:
    """About how many instructions one point takes."""
    terms = axes.terms_of(stores)
    work = costs.work(CPU, *terms) - costs.work(CPU, *filter(is_for_lengths, walk(terms)))
    return work + ACCESS_WORK * (len(costs.loads(*terms)) + len(stores))


def is_for_lengths(x: Term) -> bool:
    """Whether `x` is a mask or a stride of a ragged array, which most vectors do without."""
    return is_by_lengths(x) or (isinstance(x, Dynamic) and not costs.loads(x))


def fill(buffer: Buffer, value: Term, setting: Setting) -> list[Statement]:
    return _fill_part(buffer, of(0), buffer.length, value, setting)


def _fill_part(
    buffer: Buffer, start: Index, size: int, value: Term, setting: Setting
) -> list[Statement]:
    place = Variable("place", size)
    store = Store(buffer, start + of(place), value, frozenset([place]))
    return sweep([store], [place], replace(setting, threads=False))


def sweep(
    stores: Sequence[Store], variables: Sequence[Variable], setting: Setting
) -> list[Statement]:
    """Make `stores` at every point of `variables`: in that order, where the order matters."""
    stores, variables = axes.without_divisions(stores, variables, setting.spans)
    if not any(_is_in_order(x, variable) for x in stores for variable in variables):
        variables = axes.in_memory_order(stores, variables)
    stores, variables = axes.joined(stores, variables, setting.spans)
    stores, variables = axes.without_short_axis(stores, variables, setting.spans)
    if not variables:
        return in_vectors(Variable("once", 1), 1, stores, setting)
    return _in_tasks(stores, variables, setting) or _in_tiles(stores, variables, setting)


def _is_in_order(store: Store, variable: Variable) -> bool:
    """Whether a point needs what the one before it along `variable` stored, or must overrule it."""
    is_carried = not store.combine and variable not in store.offset.free
    return store.is_ordered or (is_carried and store.buffer in store.value.buffers)


def _in_tasks(stores: list[Store], variables: list[Variable], setting: Setting) -> list[Statement]:
    free = [x for x in variables if x not in setting.spans]
    if not setting.threads or any(_is_in_order(x, y) for x in stores for y in variables):
        return []
    totals = [x for x in stores if x.combine and (x.repeats or not {*free} <= x.offset.free)]
    if any(x.buffer.has_gaps or x.buffer.is_unpadded for x in totals):
        return []  # The tasks' partial totals would be combined into every element.
    lengths = (setting.spans[x].most if x in setting.spans else x.size for x in variables)
    points, most = math.prod(lengths), loops.MAX_TASKS
    if totals:
        room = min(points // UPDATES_PER_TOTAL, MAX_PARTIAL_ELEMENTS)
        most = min(room // sum(x.buffer.length for x in totals), MAX_PARTIALS)
    work = work_of(stores) * points / math.prod(x.size for x in free)
    granule = MAX_LANES if variables[-1] in free else 1
    tasks = loops.tasks(free, stores, setting, work=work, granule=granule, most=most)
    if not tasks:
        return []
    before, after = [], []
    for total in totals:
        assert total.combine
        length, dtype = total.buffer.length, total.buffer.element
        # Whole cache lines keep the threads' totals apart.
        room = length + -length % (64 // dtype.itemsize)
        partial, start = local(dtype, tasks.variable.size * room), of(tasks.variable) * room
        neutral = scalars.neutral(total.combine, dtype)
        before += _fill_part(partial, start, length, neutral, tasks.setting)
        stores[stores.index(total)] = replace(total, buffer=partial, offset=start + total.offset)
        place = Variable("place", length)
        done = scalars.negative(of(tasks.variable) - tasks.count)
        value, lanes = scalars.load(partial, start + of(place)), frozenset([tasks.variable, place])
        whole = Store(total.buffer, of(place), value, lanes, done, total.combine)
        after += _in_tiles([whole], [tasks.variable, place], setting)
    return tasks.run(before + _in_tiles(stores, variables, tasks.setting)) + after


def _in_tiles(stores: list[Store], variables: list[Variable], setting: Setting) -> list[Statement]:
    """An array that lies the other way round is walked a few of its lines at a time."""
    *leading, last = variables
    offsets = [
        x.offset
        for x in axes.accesses(stores)
        if abs(stride(x.offset, last)) > axes.MAX_SHUFFLED_STRIDE
    ]
    across = [x for x in leading if any(abs(stride(offset, x)) == 1 for offset in offsets)]
    if (
        not across
        or last.size <= 2 * TRANSPOSED_LINES
        or any(
            x.combine or x.repeats or _is_in_order(x, across[0]) or _is_in_order(x, last)
            for x in stores
        )
    ):
        return _with_totals(stores, variables, setting)

    def tile(stores: list[Store], setting: Setting) -> list[Statement]:
        return _with_totals(stores, [across[-1], last], setting)

    tiles = functools.partial(in_blocks, last, TRANSPOSED_LINES, tile)
    return around([x for x in leading if x is not across[-1]], stores, setting, tiles)


def _with_totals(
    stores: list[Store], variables: list[Variable], setting: Setting
) -> list[Statement]:
    """Totals along the innermost loops stay in vectors until those loops end."""
    last = variables[-1]
    totals = [x for x in stores if x.combine and not x.repeats and last not in x.offset.free]
    is_serial = any(
        (_is_in_order(x, last) and not x.repeats) or axes.may_collide(x, last) for x in stores
    )
    width = 1 if is_serial else width_for(last, stores, setting, len(totals))

    def innermost(stores: list[Store], setting: Setting) -> list[Statement]:
        return in_vectors(last, width, stores, setting)

    if width == 1 or not totals:
        return around(variables[:-1], stores, setting, innermost)
    placed = [i + 1 for i, x in enumerate(variables) if any(x in y.offset.free for y in totals)]
    depth, lane = max(placed, default=0), Variable("lane", width)

    def summed(current: list[Store], setting: Setting) -> list[Statement]:
        starts, ends, running = [], [], []
        for store, original in zip(current, stores):
            if original in totals:
                assert store.combine
                vector = local(store.value.dtype, width)
                neutral = scalars.neutral(store.combine, vector.element)
                starts.append(Store(vector, of(lane), neutral, frozenset([lane])))
                whole = Reduce(store.combine, scalars.load(vector, of(lane)), lane, None)
                old = scalars.load(store.buffer, store.offset)
                ends.append(
                    Store(
                        store.buffer,
                        store.offset,
                        scalars.accumulate(store.combine, old, whole),
                        frozenset(),
                    )
                )
                store = replace(store, buffer=vector, offset=of(last) % width)
            running.append(store)
        inside = around(variables[depth:-1], running, setting, innermost)
        return [Assign(starts, lane), *inside, Assign(ends, lane)]

    return around(variables[:depth], stores, setting, summed)
