"""A hash table in arrays, from keys that are not known when compiling to the numbers of rows.

Rows count from one, so that zero means none. Those of one bucket form a chain, and all form a ring
in the order in which they were added, through a *home* row. That is row zero, unless several
containers share the table. Each then has a home and a ring of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import INT64
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Tracer, lift, new_array
from rlx.trace.arrays.views import Start
from rlx.trace.core.guards import room_for
from rlx.trace.core.state import current
from rlx.trace.flow import set_order
from rlx.trace.flow.key_words import FRACTION, Spelling
from rlx.trace.flow.row_leaves import row_of

#: An odd number whose bits look random, by which a key's words are mixed.
_MIXER = -0x61C8864680B583EB


def _bucket(words: Sequence[ir.Value], buckets: int) -> ir.Value:
    mixed = ir.zeros(words[0].type)
    for word in words:
        mixed = (
            mixed ^ (mixed >> 29) ^ (_folded(word) if word.ndim > mixed.ndim else word)
        ) * _MIXER
    return (mixed ^ (mixed >> 32)) & (buckets - 1)


def _folded(vector: ir.Value) -> ir.Value:
    mixed = (new_array(vector) + np.arange(vector.shape[-1]) * _MIXER) * _MIXER
    return operations.asarray(((mixed ^ mixed >> 32) * _MIXER).sum(-1)).value


def _get(array: Tracer, position: Start) -> ir.Value:
    return row_of(array, position).value


def _put(array: Tracer, position: Start, value: Start) -> None:
    row_of(array, position).store(ir.index(value))


class KeyIndex(NamedTuple):
    """Its arrays are changed in place."""

    #: For each bucket its first row, and for each row the next of its bucket, or the next free one.
    heads: Tracer
    chain: Tracer
    #: For each row, those before and after it in the ring.
    before: Tracer
    after: Tracer
    #: How many keys there are, how many rows have ever had one, and the first free row.
    counts: Tracer
    #: For each of a key's words, that of each row.
    words: tuple[Tracer, ...]

    @staticmethod
    def of(keys: Sequence[Any], spelling: Spelling, rows: int, *, homes: bool = False) -> KeyIndex:
        """An index with room for `rows` keys, of which these are known."""
        count, buckets = len(keys), room_for(rows)
        spelled = [[_known(x) for x in spelling.words(key)] for key in keys]
        columns = [
            np.array([np.zeros(shape, INT64), *(words[i] for words in spelled)], INT64)
            for i, shape in enumerate(spelling.shapes + [()] * homes)
        ]
        heads, chain = np.zeros(buckets, INT64), np.zeros(count + 1, INT64)
        chosen: Any = ir.known(_bucket(list(map(ir.constant, columns)), buckets))
        for row, bucket in enumerate(chosen.tolist()[1:], 1):
            heads[bucket], chain[row] = row, heads[bucket]

        def padded(start: np.ndarray) -> Tracer:
            blank = ir.unspecified(ir.Type(INT64, (rows + 1, *start.shape[1:])))
            return new_array(ir.update_axis(blank, ir.constant(start), 0, 0))

        ring = np.arange(count + 1)
        return KeyIndex(
            lift(heads) if count else operations.full((buckets,), 0, INT64),
            padded(chain),
            padded(np.roll(ring, 1)),
            padded(np.roll(ring, -1)),
            lift(np.array([count, count, 0])),
            tuple(map(padded, columns)),
        )

    @property
    def rows(self) -> int:
        return axes.bound(self.chain.dims[0]) - 1

    def _length_place(self, home: Start) -> tuple[Tracer, Start]:
        """A home is in no bucket, so its link is free to count its keys."""
        return (self.chain, home) if isinstance(home, ir.Value) or home else (self.counts, 0)

    def length(self, home: Start) -> ir.Value:
        return _get(*self._length_place(home))

    def used(self) -> ir.Value:
        return _get(self.counts, 1)

    def _bucket_of(self, words: Sequence[Start]) -> ir.Value:
        return _bucket(list(map(ir.index, words)), axes.bound(self.heads.dims[0]))

    def _follow(self, row: ir.Value, goes_on: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """The first row of a chain at which `goes_on` fails."""

        def step(trip: ir.Value, row: ir.Value) -> list[ir.Value]:
            return [goes_on(row := _get(self.chain, row)), row]

        return ir.loop(step, [row], limit=self.rows, go=goes_on(row))[0]

    def find(self, words: Sequence[Start]) -> ir.Value:
        """The row of a key, or zero. A lookup that nothing has changed since is not repeated."""
        trace = current()
        if (row := trace.remembered.get(self._question(words))) and row.scope.is_open:
            return row
        trace.lookups += 1

        def is_another(row: ir.Value) -> ir.Value:
            differs: ir.Value = ir.FALSE
            for column, word in zip(self.words, words):
                unequal = ops.not_equal(_get(column, row), ir.index(word))
                differs = differs | (new_array(unequal).any().value if unequal.shape else unequal)
            return differs & ops.not_equal(row, 0)

        first = _get(self.heads, self._bucket_of(words))
        self.remember(words, row := self._follow(first, is_another))
        return row

    def remember(self, words: Sequence[Start], row: ir.Value) -> None:
        """Have `find` give `row`, until the index changes."""
        current().remembered[self._question(words)] = row

    def _question(self, words: Sequence[Start]) -> tuple[Any, ...]:
        return KeyIndex, *(x.value for x in (self.heads, self.chain, *self.words)), *words

    def _free_row(self) -> ir.Value:
        free, used = _get(self.counts, 2), self.used()
        is_new = ops.equal(free, 0)
        row = ops.where(is_new, used + 1, free)
        _put(self.counts, 1, ops.maximum(used, row))
        _put(self.counts, 2, ops.where(is_new, 0, _get(self.chain, free)))
        return row

    def rows_needed(self) -> ir.Value:
        """How many there must be room for, if a key is to be added."""
        return self.used() + ir.astype(ops.equal(_get(self.counts, 2), 0), INT64)

    def add_homes(self, count: int) -> None:
        """They are the rows after those that have been used."""
        first = self.used() + 1
        _put(self.counts, 1, self.used() + count)
        homes = ops.iota(size=min(count, self.rows)) + first
        for arrays, value in (
            ((self.chain, self.owners), homes * 0),
            ((self.before, self.after), homes),
        ):
            for array in arrays:
                array.store(ir.update_axis(array.value, value, 0, first))

    @property
    def owners(self) -> Tracer:
        """In a shared table: a key's home, itself for a home that may be freed, and else zero."""
        return self.words[-1]

    @property
    def births(self) -> Tracer:
        """When each home that may be freed was added. A home has no key, so this word is spare."""
        return self.words[0]

    def add_home(self, birth: ir.Value) -> ir.Value:
        """One that may be freed."""
        row = self._free_row()
        for array, value in (self.chain, 0), (self.owners, row), (self.births, birth):
            _put(array, row, value)
        self._join(row, row)
        return row

    def add(self, words: Sequence[Start], home: Start) -> ir.Value:
        """A row for a key that has none."""
        bucket, last, row = self._bucket_of(words), _get(self.before, home), self._free_row()
        _put(*self._length_place(home), self.length(home) + 1)
        _put(self.chain, row, _get(self.heads, bucket))
        _put(self.heads, bucket, row)
        for column, word in zip(self.words, words):
            _put(column, row, word)
        self._join(last, row)
        self._join(row, home)
        return row

    def remove(self, row: ir.Value, home: Start) -> None:
        self.leave_bucket(row)
        self.free(row)
        _put(*self._length_place(home), self.length(home) - 1)
        self._join(_get(self.before, row), _get(self.after, row))

    def leave_bucket(self, row: ir.Value) -> None:
        words = [_get(column, row) for column in self.words]
        bucket, following = self._bucket_of(words), _get(self.chain, row)
        first = _get(self.heads, bucket)
        is_first = ops.equal(first, row)
        earlier = self._follow(first, lambda x: ~is_first & ops.not_equal(_get(self.chain, x), row))
        _put(self.heads, bucket, ops.where(is_first, following, first))
        _put(self.chain, earlier, following)

    def free(self, row: ir.Value) -> None:
        _put(self.chain, row, _get(self.counts, 2))
        _put(self.counts, 2, row)
        row_of(self.owners, row)[...] = 0

    def _join(self, first: Start, second: Start) -> None:
        _put(self.after, first, second)
        _put(self.before, second, first)

    def end(self, home: Start, *, last: bool) -> ir.Value:
        return _get(self.before if last else self.after, home)

    def in_order(self, home: Start) -> ir.Value:
        """The rows that have keys, oldest first, and then padding."""

        def step(trip: ir.Value, row: ir.Value, found: ir.Value) -> list[ir.Value]:
            row = _get(self.after, row)
            return [row, ir.update_axis(found, ir.reshape_to(row, (1,)), 0, trip)]

        blank = ir.unspecified(ir.Type(INT64, (self.rows,)))
        count = ops.minimum(self.length(home), self.rows)
        return ir.repeat(count, step, [ir.index(home), blank])[1]

    def in_set_order(self, rows: ir.Value, home: Start, spelling: Spelling) -> ir.Value:
        """What `in_order` gave, as a set would have them."""

        def hashed(row: ir.Value) -> ir.Value:
            *words, kinds = (_get(column, row) for column in self.words[: spelling.width])
            fractions = (ops.equal(kinds >> 2 * i & 3, FRACTION) for i in range(len(words)))
            return set_order.hash_of(spelling.pattern, zip(words, fractions))

        return set_order.reordered(rows, ops.minimum(self.length(home), self.rows), hashed)


def _known(word: Start) -> Any:
    return word if isinstance(word, int) else ir.known(word)
