"""A trip as one lane runs it: with every nest taken a number at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlx.ir.types import INT64
from rlx.lower.nests import bounds, scalars
from rlx.lower.nests.block import assign, local, read
from rlx.lower.nests.index import Index, Variable, axis_variables, of
from rlx.lower.nests.plan import (
    Count,
    Nest,
    Step,
    Store,
    each_step,
    flatten,
    map_terms,
    move,
    own_terms,
    with_terms,
)
from rlx.lower.nests.scalars import FALSE, Load, Reduce, Scan
from rlx.lower.nests.spaces import Elements, Rows
from rlx.lower.nests.substitute import replace_loads, replace_terms
from rlx.lower.nests.terms import Buffer, Term, walk

#: A loop this short is spelled out, so that the elements of a small array can be told apart.
MAX_SPELLED_OUT = 4
#: An array with more elements stays an array.
MAX_SEPARATE = 32


def one_at_a_time(loop: Count) -> Count:
    """`loop` with loops in place of its nests, and its small arrays as separate numbers."""
    maker = _Maker()
    body = each_step(loop.blocks[0], maker.step)
    numbers = {
        x: [maker.number(x.element) for _ in range(x.length)]
        for x in _only_at_fixed_places(body, loop.private)
    }

    def loaded(x: Load) -> Term:
        return scalars.load(numbers[x.buffer][x.offset.offset], of(0), x.mask)

    def stored(x: Store) -> Store:
        is_separate = x.buffer in numbers
        return (
            replace(x, buffer=numbers[x.buffer][x.offset.offset], offset=of(0))
            if is_separate
            else x
        )

    def separated(step: Step) -> list[Step]:
        step = with_terms(step, lambda terms: replace_loads(terms, numbers, loaded))
        if isinstance(step, Nest):
            step = replace(step, stores=tuple(map(stored, step.stores)))
        return [step]

    private = loop.private.union(maker.made).difference(numbers)
    return replace(loop, blocks=(each_step(body, separated),), private=private)


def _only_at_fixed_places(steps: Sequence[Step], buffers: frozenset[Buffer]) -> list[Buffer]:
    every = list(flatten(steps))
    stores = [x for step in every if isinstance(step, Nest) for x in step.stores]
    loads = [x for x in walk(y for step in every for y in own_terms(step)) if isinstance(x, Load)]
    accesses: list[Store | Load] = [*stores, *loads]
    moving = {
        x.buffer for x in accesses if x.offset.weights or not 0 <= x.offset.offset < x.buffer.length
    }
    found = dict.fromkeys(x.buffer for x in stores if x.buffer in buffers - moving)
    return [x for x in found if 1 < x.length <= MAX_SEPARATE]


def _terms(stores: Sequence[Store]) -> list[Term]:
    return walk(term for store in stores for term in store.terms)


def _replaced(stores: Sequence[Store], old: Term, new: Term) -> list[Store]:
    return map_terms(stores, lambda terms: replace_terms(terms, {old: new}))


class _Maker:
    def __init__(self) -> None:
        self.made: list[Buffer] = []

    def number(self, dtype: np.dtype) -> Buffer:
        self.made.append(local(dtype))
        return self.made[-1]

    def step(self, step: Step) -> list[Step]:
        if not isinstance(step, Nest):
            return [step]
        if isinstance(space := step.space, Rows):
            variables = [space.row, space.column]
        else:
            assert isinstance(space, Elements)
            variables = axis_variables(space.shape)
        return self._loops(list(step.stores), [x for x in variables if x.size > 1])

    def _loops(self, stores: list[Store], variables: Sequence[Variable]) -> list[Step]:
        steps: list[Step] = []
        while totals := [x for x in _terms(stores) if isinstance(x, Reduce) and not x.free]:
            total, running = totals[0], self.number(totals[0].dtype)
            new = scalars.accumulate(total.combine, read(running, ()), total.body)
            update = Store(running, of(0), new, frozenset([total.variable]))
            steps.append(assign(running, (), scalars.identity(total.combine, total.dtype)))
            steps += self._loop([update], [total.variable], bounds.extent_of_total(total))
            stores = _replaced(stores, total, read(running, ()))
        if each := [x for x in stores if x.lanes]:
            end = bounds.farthest([bounds.extent(x.mask, variables[0], FALSE) for x in each])
            steps += self._loop(each, variables, end)
        once = tuple(x for x in stores if not x.lanes and x.mask is not FALSE)
        return steps + [Nest(Elements(()), once)] * bool(once)

    def _loop(
        self, stores: list[Store], variables: Sequence[Variable], end: Index | None
    ) -> list[Step]:
        variable, *inner = variables
        steps: list[Step] = []
        while scans := [
            x for x in _terms(stores) if isinstance(x, Scan) and x.variable is variable
        ]:
            scan, running = scans[0], self.number(scans[0].dtype)
            new = scalars.apply(scan.combine.name, scan.dtype, read(running, ()), scan.body)
            steps.append(assign(running, (), scalars.neutral(scan.combine, scan.dtype)))
            update = Store(running, of(0), new, frozenset([variable]))
            stores = _replaced([*stores, update], scan, new)

        def at(place: Index) -> list[Step]:
            return self._loops(move(stores, {variable: place}), inner)

        if variable.size <= MAX_SPELLED_OUT:
            return steps + [x for i in range(variable.size) for x in at(of(i))]
        counter = self.number(INT64)
        body = at(scalars.bounded(read(counter, ()), 0, variable.size - 1))
        stop = scalars.position(end or of(variable.size))
        return [*steps, Count(counter, stop, (tuple(body),), frozenset())]
