"""Numbers that tell containers apart at run time, so that a call hands back each of them once.

What a branch gives, or what is read from a row, is a copy of a container. If a trace finds that it
may hand back both, or two copies of one, it starts again with a number going along with each.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlx import ir
from rlx.trace.core.members import Pairs, Pool, Reader, state_of
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.state import Region, Register, current

#: A note for later traces, that they are to keep identities.
KEEP_IDENTITIES = "containers have identities"
#: More containers than any trace makes.
_MOST_CONTAINERS = 1 << 24
#: The identities of what lies in one column of a caller's container start at a multiple of this.
COLUMN = 1 << 32

#: From the caller's objects to the things in such a column.
Originals = Callable[[Sequence[Any]], Sequence[Any]]


class Identities:
    """The caller's objects count up from one, and the function's own down. Zero is no object."""

    def __init__(self) -> None:
        #: By `id`, the copies, each with the identity of what it stands for.
        self._given: dict[int, tuple[Any, ir.Value]] = {}
        #: By `id`, the other containers, each with its place in the order of first use.
        self._places: dict[int, tuple[Any, int]] = {}
        self._trips: dict[Region, ir.Value] = {}
        #: How many trips have begun, of all the loops that are this deep in others.
        self._counters = collections.defaultdict[int, Register](lambda: Register(ir.index(0)))

    def begin_trip(self, region: Region, number: ir.Value) -> None:
        """Each trip makes its own containers, so it gets a number that no other of its loop has."""
        trace = current()
        if depth := sum(x in self._trips for x in trace.regions):
            counter = self._counters[depth]
            trace.assign(counter, number := counter.value + 1)
        self._trips[region] = number

    @staticmethod
    def of_callers(x: Any) -> int:
        return current().outside.positions[id(x)] + 1

    def of(self, x: Any) -> ir.Value:
        trace = current()
        if isinstance(x, Either):
            return x.select(self.of)
        if id(x) in self._given:
            return self._given[id(x)][1]
        if id(x) in trace.outside.positions:
            return ir.index(self.of_callers(x))
        _, place = self._places.setdefault(id(x), (x, len(self._places) + 1))
        loops = [y for y in trace.regions if y in self._trips and y.start < trace.birth(x)]
        return self._trips[loops[-1]] * -_MOST_CONTAINERS - place if loops else ir.index(-place)

    def give(self, copy: Any, identity: ir.Value) -> None:
        self._given[id(copy)] = copy, identity


class Remade:
    """What has been made on the host so far, of the values that one run gave."""

    def __init__(
        self,
        callers: Sequence[Any],
        columns: Sequence[Originals],
        build_pool: Callable[[Pool, Remade], Any],
    ) -> None:
        self._column = functools.cache(lambda number: callers and columns[number - 1](callers))
        self._objects = dict(enumerate(callers, 1))
        self._build_pool = build_pool
        self._records: dict[Pool, dict[int, Any]] = {}
        self._unfilled: list[tuple[Pool, list[int]]] = []
        self._readers: dict[Pool, tuple[Any, Reader]] = {}

    def finish(self) -> None:
        while self._unfilled:
            pool, homes = self._unfilled.pop()
            for home, pairs in zip(homes, self.pairs(pool, homes)):
                state_of(self._records[pool][home]).update(pairs)

    def first(self, identity: int, made: Any) -> Any:
        """The one object that has this identity, which is `made` unless there is an earlier."""
        number, row = divmod(identity, COLUMN)
        if number > 0 and row < len(originals := self._column(number)):
            return originals[row]
        return self._objects.setdefault(identity, made) if identity else made

    def pairs(self, pool: Pool, homes: list[int]) -> Iterator[Pairs]:
        if pool not in self._readers:
            empty, contents = self._build_pool(pool, self)
            self._readers[pool] = (
                getattr(empty, "default_factory", None),
                pool.reader(contents, self),
            )
        return self._readers[pool][1](homes)

    def members(self, pool: Pool, homes: list[int]) -> list[Any]:
        if pool.fields:  # A record may lead back to itself, so it gets its fields last.
            records = self._records.setdefault(pool, {})
            new = [home for home in dict.fromkeys(homes) if home not in records]
            records.update((home, pool.filled(None)) for home in new)
            self._unfilled += [(pool, new)] * bool(new)
            return list(map(records.__getitem__, homes))
        pairs = self.pairs(pool, homes)
        return list(map(pool.filled, itertools.repeat(self._readers[pool][0]), pairs))
