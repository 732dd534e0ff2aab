"""Recognising what trips only accumulate into: sums, extremes, flags and histograms.

Such a value may be kept in parts, one for each group of trips, and those combined at the end. That
is only so if nothing else looks at it on the way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rlx.ir import OPS, Type, ops
from rlx.ir.types import INT64
from rlx.lower.nests.plan import (
    Best,
    Check,
    Count,
    Mark,
    Nest,
    Store,
    Sum,
    Total,
    flatten,
    own_terms,
)
from rlx.lower.nests.scalars import TRUE, Apply, Literal, Load, parts
from rlx.lower.nests.terms import Buffer, Term, walk

#: The op whose total each op adds to, if the total is its first operand.
_ONE_SIDED = {"subtract": "add", "divide": "multiply"}
_COMBINERS = {x.name for x in ops.COMBINERS}


class _Choice(NamedTuple):
    """A store gives `new` in place of `old`, which is the total, where `test` holds."""

    test: Term
    new: Term
    old: Term


#: How a store may change a total: by an op of this name, or by a choice.
_Update = str | _Choice


class _NotATotal(Exception):
    pass


class _Flow:
    """The buffers through which one value passes in a trip, and how it is changed on the way."""

    def __init__(self, loop: Count, buffer: Buffer) -> None:
        self.buffer, self.holders = buffer, {buffer}
        self.steps = list(flatten(loop.blocks[0]))
        stores = [x for step in self.steps if isinstance(step, Nest) for x in step.stores]
        scalars = [x for x in stores if x.buffer in loop.private and x.buffer.length == 1]
        while buffer.length == 1 and (
            more := {x.buffer for x in scalars if self._holds(x.value)} - self.holders
        ):
            self.holders |= more
        self.stores = [x for x in stores if x.buffer in self.holders]
        self.updates = {update for x in self.stores for update in self._of_store(x)}

    def reads(self, x: Term) -> bool:
        return not x.buffers.isdisjoint(self.holders)

    def _holds(self, x: Term) -> bool:
        """Whether `x` is computed from the value, rather than merely chosen by it."""
        is_choice = isinstance(x, Apply) and x.name == "where"
        return any(map(self._holds, x.operands[1:])) if is_choice else self.reads(x)

    def _of_store(self, store: Store) -> Iterator[_Update]:
        if self.reads(store.offset) or self.reads(store.mask):
            raise _NotATotal
        if store.combine and not self.reads(store.value):
            yield store.combine.name
        elif store.combine or (store.lanes and store.repeats):
            raise _NotATotal
        elif not self.reads(store.value):
            yield _Choice(store.mask, store.value, Load(store.buffer, store.offset, TRUE))
        else:
            yield from self._of_value(store.value, store)

    def _of_value(self, x: Term, store: Store) -> Iterator[_Update]:
        if (
            isinstance(x, Load)
            and x.buffer in self.holders
            and x.offset is store.offset
            and x.mask in (TRUE, store.mask)
        ):
            return
        if not isinstance(x, Apply):
            raise _NotATotal
        held = [y for y in x.operands if self.reads(y)]
        if x.name == "where":
            test, new, old = x.operands
            if self.reads(new) and self.reads(old) and not self.reads(test):
                yield from self._of_value(new, store)
            elif not self.reads(new):
                yield _Choice(test, new, old)
            elif self.reads(test):
                raise _NotATotal
            else:
                yield _Choice(Apply("invert", test.dtype, test), old, new)
                old = new
            yield from self._of_value(old, store)
            return
        if x.name in _COMBINERS and len(held) == 1:
            yield x.name
        elif x.name in _ONE_SIDED and held == [x.operands[0]]:
            yield _ONE_SIDED[x.name]
        elif x.name == "fma" and held == [x.operands[2]]:
            yield "add"
        else:
            raise _NotATotal
        yield from self._of_value(held[0], store)

    @property
    def choices(self) -> set[_Choice]:
        """The updates, if all of them are choices."""
        found = {x for x in self.updates if isinstance(x, _Choice)}
        return found if found == self.updates else set()

    def comparison(self, choice: _Choice) -> tuple[str, bool] | None:
        """How `choice` compares its new value with the total, and whether the new one is first."""
        held = [x for x in parts(choice.test, "bitwise_and") if self.reads(x)]
        if len(held) != 1 or not (
            isinstance(x := held[0], Apply) and x.name in ("less", "less_equal")
        ):
            return None
        is_first = x.operands[0] is choice.new
        new, old = x.operands if is_first else x.operands[::-1]
        is_direct = new is choice.new and old is choice.old and isinstance(old, Load)
        return (x.name, is_first) if is_direct else None

    @property
    def route(self) -> list[object]:
        """Where and under which tests a value that only choices change is copied and replaced."""
        numbers = {self.buffer: 0}

        def number(holder: Buffer) -> int:
            return numbers.setdefault(holder, len(numbers))

        def outline(x: Term) -> object:
            if not self.reads(x):
                return None
            if isinstance(x, Load):
                return number(x.buffer)
            return x.operands[0], *map(outline, x.operands[1:])

        return [
            (step, x.mask, number(x.buffer), outline(x.value))
            for step in self.steps
            if isinstance(step, Nest)
            for x in step.stores
            if x.buffer in self.holders
        ]

    def watchers(self, others: Sequence[_Flow] = ()) -> Iterator[tuple[object, Term]]:
        """The terms that read the value, outside its own stores and those of the `others`."""
        own = {x.buffer for flow in (self, *others) for x in flow.stores}
        for step in self.steps:
            stores = (
                [x for x in step.stores if x.buffer not in own] if isinstance(step, Nest) else None
            )
            terms = own_terms(step) if stores is None else [y for x in stores for y in x.terms]
            yield from ((step, x) for x in terms if self.reads(x))

    def only_tests_overflow(self, test: Term) -> bool:
        """Whether `test` reads the value only as in `total + x < total`."""

        def is_test(x: Term) -> bool:
            is_comparison = isinstance(x, Apply) and x.name == "less"
            try:
                return is_comparison and all(
                    {*self._of_value(y, self.stores[0])} <= {"add"} for y in x.operands
                )
            except _NotATotal:
                return False

        rest = walk([test], lambda x: not self.reads(x) or is_test(x))
        return not any(isinstance(x, Load) and x.buffer in self.holders for x in rest)


def find_totals(loop: Count, buffers: Collection[Buffer], *, guesses: bool) -> list[Total]:
    """Those of `buffers` that are totals. With `guesses`, a sum may be checked for overflow."""
    flows = []
    for buffer in buffers:
        with contextlib.suppress(_NotATotal):
            flows.append(_Flow(loop, buffer))
    found = [x for flow in flows if (x := _sum(flow, guesses) or _best(flow, flows))]
    taken = {x for total in found for x in total.buffers}
    return found + [x for flow in flows if flow.buffer not in taken and (x := _mark(flow))]


def _sum(flow: _Flow, guesses: bool) -> Total | None:
    if len(flow.updates) != 1 or not isinstance(name := next(iter(flow.updates)), str):
        return None
    watchers = list(flow.watchers())
    may_check = guesses and name == "add" and flow.buffer.type == Type(INT64)
    if not all(
        may_check and isinstance(step, Check) and flow.only_tests_overflow(x)
        for step, x in watchers
    ):
        return None
    return Sum(flow.buffer, OPS[name], is_checked=bool(watchers))


def _best(flow: _Flow, flows: Sequence[_Flow]) -> Total | None:
    comparisons = {flow.comparison(x) for x in flow.choices}
    if len(comparisons) != 1 or not (found := comparisons.pop()) or flow.buffer.length > 1:
        return None
    tests = {x.test for x in flow.choices}
    followers = [
        x
        for x in flows
        if x is not flow
        and x.buffer.length == 1
        and x.choices
        and x.route == flow.route
        and not any(flow.reads(y.new) for y in x.choices)
        and not any(x.reads(test) for test in tests)
        and not any(x.watchers())
    ]
    # If the last of equal values wins, a part cannot tell whether it has met one.
    if any(flow.watchers(followers)) or (followers and found[0] != "less"):
        return None
    return Best(flow.buffer, *found, tuple(x.buffer for x in followers))


def _mark(flow: _Flow) -> Total | None:
    values = {x.new for x in flow.choices}
    is_watched = any(flow.watchers()) or any(flow.reads(x.test) for x in flow.choices)
    if len(values) != 1 or is_watched or not isinstance(value := values.pop(), Literal):
        return None
    return (
        Mark(flow.buffer, value) if flow.buffer.length == 1 and value.dtype.kind in "biu" else None
    )
