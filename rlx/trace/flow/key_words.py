"""The integers, or *words*, that stand for a key. Keys that are equal in Python have the same.

A key's *pattern* is how it nests its tuples. At its ends are its *parts*: a number or a label, a
frozenset, or a tuple of any length. Each part has a word, and either of the last two also a vector
of the words of its items.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.ir.types import FLOAT64, INT64, Shape, kind
from rlx.trace.arrays import operations
from rlx.trace.arrays.rooms import Room
from rlx.trace.arrays.tracer import Tracer, number
from rlx.trace.arrays.views import Start
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import Sealed
from rlx.trace.core.runtime_errors import refuse_unless
from rlx.trace.core.state import current
from rlx.trace.flow.row_formats import RowFormat
from rlx.trace.flow.row_leaves import is_label
from rlx.trace.flow.signatures import ScalarSignature, signature_of

#: One of a key's words has two bits for each of its parts, which say what that is.
_WHOLE, FRACTION, _LABEL = range(3)
_MOST_PARTS = 31
#: The pattern of a number or a label. Those of the other parts are the classes themselves.
SINGLE = "single"
#: A vector has room for at least one item. This fills the rest of it, and sorts last.
_LEAST_WORDS, _PADDING = _MOST_PARTS + 1, np.iinfo(INT64).max


def pattern_of(key: Any) -> Any:
    """None if it is not made of real numbers and labels alone."""
    if isinstance(key, Sealed):
        return key.cls
    if type(key) is frozenset:
        return frozenset if all(_is_flat(pattern_of(x)) for x in key) else None
    if isinstance(key, tuple):
        pattern = tuple(map(pattern_of, key))
        if None in pattern:
            return None
        return tuple if len(list(_parts(key, pattern))) > _MOST_PARTS else pattern
    for signature in map(signature_of, options_of(key)):
        is_real = isinstance(signature, ScalarSignature) and kind(signature.dtype) != "c"
        if not (is_real or is_label(signature)):
            return None
    return SINGLE


def common_pattern(a: Any, b: Any) -> Any:
    """The one that serves for keys of both, if any does."""
    if type(a) is type(b) is tuple and len(a) == len(b):
        pattern = tuple(map(common_pattern, a, b))
        return None if None in pattern else pattern
    if all(x is tuple or (type(x) is tuple and _is_flat(x)) for x in (a, b)):
        return tuple
    return a if a == b else None


def has_sealed(key: Any) -> bool:
    return any(map(has_sealed, key)) if isinstance(key, tuple) else isinstance(key, Sealed)


def _is_flat(pattern: Any) -> bool:
    return all(map(_is_flat, pattern)) if type(pattern) is tuple else pattern == SINGLE


def _parts(key: Any, pattern: Any) -> Iterator[tuple[Any, Any]]:
    if type(pattern) is not tuple:
        yield key, pattern
    for pair in zip(key, pattern) if type(pattern) is tuple else ():
        yield from _parts(*pair)


def unfit(key: Any) -> TraceError:
    return TraceError(
        f"The data decides this container's keys, and {key!r:.60} is not like the others.",
        hint="Use numbers, strings, or tuples or frozensets of like ones, as all its keys.",
    )


class Spelling(NamedTuple):
    """How the keys of one container become words."""

    pattern: Any
    #: How many words a vector has. Without a `room`, no key that needs more is ever stored.
    longest: int = 0
    room: Room | None = None

    @staticmethod
    def of(keys: Sequence[Any]) -> Spelling | None:
        """One that has room for those of `keys` that are plain. None if they are unlike."""
        if (pattern := functools.reduce(common_pattern, set(map(pattern_of, keys)))) is None:
            return None
        parts = () if _is_flat(pattern) else (x for key in keys for x in _parts(key, pattern))
        plain = (x for x, inner in parts if inner != SINGLE and not isinstance(x, Sealed))
        sizes = (sum(Spelling(pattern_of(item)).width for item in x) for x in plain)
        return Spelling(pattern, max(_LEAST_WORDS, max(sizes, default=0)))

    @staticmethod
    def growing(pattern: Any, room: Room) -> Spelling:
        return Spelling(pattern, room.rows(_LEAST_WORDS), room)

    @property
    def width(self) -> int:
        """How many of a key's words are single ones. Its vectors come after those."""
        return len(list(_parts(self.pattern, self.pattern))) + 1

    @property
    def shapes(self) -> list[Shape]:
        vectors = sum(x != SINGLE for _, x in _parts(self.pattern, self.pattern))
        return [*[()] * self.width, *[(self.longest,)] * vectors]

    def fits(self, key: Any) -> bool:
        return common_pattern(pattern_of(key), self.pattern) == self.pattern

    def words(self, key: Any) -> list[Start]:
        pairs, vectors = [], []
        for part, pattern in _parts(key, self.pattern):
            if pattern == SINGLE:
                pairs.append(_spelled(part))
            else:
                word, vector = self._spelled_out(part, is_set=pattern is frozenset)
                pairs.append((_WHOLE, word))
                vectors.append(vector)
        kinds = sum(what * 4**i for i, (what, _) in enumerate(pairs))
        return [*(word for _, word in pairs), kinds, *vectors]

    def _spelled_out(self, part: Any, *, is_set: bool) -> tuple[Start, ir.Value]:
        """A word that tells the number and the pattern of its items, and the vector."""
        patterns: set[Any] = set()

        def words(item: Any) -> list[Any]:
            patterns.add(pattern := pattern_of(item))
            if len(patterns) > 1 or not _is_flat(pattern):
                raise unfit(item)
            refuse_nan(item)
            return list(map(number, Spelling(pattern).words(item)))

        vector = self._of_sealed(part, words) if isinstance(part, Sealed) else None
        if vector is None:
            rows = sorted(map(words, part)) if is_set else map(words, part)
            flat = [*(x for row in rows for x in row), *[_PADDING] * self.longest]
            vector = operations.asarray(flat[: self.longest], INT64)
        if not patterns:
            return 0, vector.value
        (pattern,), count = patterns, part.length() if isinstance(part, Sealed) else len(part)
        width, count = Spelling(pattern).width, count.value if isinstance(count, Tracer) else count
        if self.room:
            self.room.check(integers.linear((width, count)), self.longest, grows=False)
        if is_set and isinstance(part, Sealed):
            matrix = vector[: self.longest // width * width].reshape(-1, width)
            matrix[...] = matrix[np.lexsort(matrix.T[::-1])]
        return count * (1 + (int(current().label(pattern).array) << 32)), vector.value

    def _of_sealed(self, part: Sealed, words: Any) -> Tracer:
        vector = operations.full((self.longest,), _PADDING, INT64)

        def put(position: Start, item: Any) -> None:
            if item is None:  # A list that has had no item yet has None as its model.
                return refuse_unless(ir.FALSE, (error := unfit(item)).what, error.hint)
            row = operations.asarray(words(item), INT64).value
            start = ops.minimum(ir.index(position) * row.shape[0], self.longest - row.shape[0])
            return vector.store(ir.update_axis(vector.value, row, 0, start))

        def visit(position: Start, item: Any) -> None:
            if pattern_of(item):
                return put(position, item)
            return RowFormat.split(item, functools.partial(put, position))

        RowFormat.visit(part.contents, visit)
        return vector


def _spelled(part: Any) -> tuple[Start, Start]:
    """What a part of a key is, and its word. Equal numbers of any types have the same."""
    if isinstance(part, Either):
        pairs = {id(x): _spelled(x) for x in options_of(part)}
        what, word = (part.select(lambda x, i=i: ir.index(pairs[id(x)][i])) for i in range(2))  # type: ignore[misc]
        return what, word
    if isinstance(part, int | np.integer):
        return _WHOLE, int(part)
    if is_label(signature := signature_of(part)):
        return _LABEL, int(current().label(signature).array)
    if kind((value := operations.asarray(part).value).dtype) != "f":
        return _WHOLE, operations.to_integer(value)
    value = ir.astype(value, FLOAT64)
    is_whole = ops.equal(ops.floor(value), value) & (ops.absolute(value) < 2.0**63)
    word = ops.where(is_whole, ir.astype(value, INT64), ops.bitcast(value, dtype=INT64))
    return ir.astype(~is_whole, INT64) * FRACTION, word


def refuse_nan(key: Any) -> None:
    """Python finds a NaN by its identity, which a traced number does not have."""
    for part, _ in _parts(key, pattern_of(key)):
        signatures = [signature_of(x) for x in options_of(part)]
        kinds = {kind(x.dtype) if isinstance(x, ScalarSignature) else None for x in signatures}
        if "f" in kinds and None not in kinds:
            value = operations.asarray(part, FLOAT64).value
            what = "A NaN is added to a set, or as a key to a dict."
            refuse_unless(ops.equal(value, value), what, "Test for it with `np.isnan` first.")
