"""Making the real items of a growing list or a table, once the program has run.

There may be millions, so each part of their structure is made for all of them at once.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rlx.trace.arrays.tracer import Kind
from rlx.trace.core import containers
from rlx.trace.core.identities import Remade
from rlx.trace.core.members import Member, fields_of
from rlx.trace.core.placeholders import Tail, has_tail
from rlx.trace.flow.padded_items import Padded
from rlx.trace.flow.row_leaves import Leaf, blank, is_stored
from rlx.trace.flow.signatures import ArraySignature, ScalarSignature, Signature
from rlx.trace.flow.spans import Span

if TYPE_CHECKING:
    from rlx.trace.flow.row_formats import RowFormat

#: For each item its row and, if it is in a boxed list, its position in each list around it.
Rows = tuple[np.ndarray, ...]


def items(format: RowFormat, stacks: Sequence[Any], rows: Rows, remade: Remade) -> list[Any]:
    if format.has_origins:
        return _given_or_new(format, stacks, rows, remade)
    if not format.lesson.has_none:
        return _Reader(format, stacks, rows, remade).made(format.item)
    is_present = np.asarray(stacks[-1])[rows] == 0
    present = tuple(x[is_present] for x in rows)
    found = iter(_Reader(format, stacks, present, remade).made(format.item))
    return [next(found) if x else None for x in is_present.tolist()]


def _given_or_new(
    format: RowFormat, stacks: Sequence[Any], rows: Rows, remade: Remade
) -> list[Any]:
    """The new items get stacks of their own, or each would keep a copy of all the others alive."""
    origins = np.asarray(stacks[format.identity_stacks[-1]])[rows]
    new = rows[0][origins == 0]
    own = [x[new] if i in format.arrays else np.asarray(x)[new] for i, x in enumerate(stacks)]
    made = iter(_Reader(format, own, (np.arange(len(new)),), remade).made(format.item))
    return [remade.first(x, None) if x else next(made) for x in origins.tolist()]


class _Reader:
    """It uses up the stacks in the order in which a model has their leaves."""

    def __init__(self, format: RowFormat, stacks: Sequence[Any], rows: Rows, remade: Remade):
        self._rows, self._count, self._remade = rows, len(rows[0]), remade
        codes = format.codes(stacks)
        self._leaves = ((x, stacks[i], codes.get(i)) for i, x in enumerate(format.leaves))
        self._identities = (stacks[i] for i in format.identity_stacks)

    def made(self, model: Any) -> list[Any]:
        if not (container := containers.container_of(model)):
            return self._leaf(*next(self._leaves)) if is_stored(model) else [model] * self._count
        if isinstance(model, Span):
            return [model.level.original(x, self._remade) for x in self.made(model.position)]
        is_member = isinstance(model, Member)
        identities = next(self._identities, None) if container.fill or is_member else None
        if is_member:
            made = self._remade.members(model.pool, self.made(model.home))
        elif has_tail(model):
            made = self._boxes(model[-1])
        else:
            description, children = container.split(model)
            made = self._containers(model, description, list(map(self.made, children)))
        if identities is None or (is_member and model.pool.fields):
            return made
        return list(map(self._remade.first, np.asarray(identities)[self._rows].tolist(), made))

    def _containers(self, model: Any, description: Any, parts: list[list[Any]]) -> list[Any]:
        cls, rows = type(model), zip(*parts) if parts else itertools.repeat((), self._count)
        if cls is tuple or cls is list:
            return list(rows if cls is tuple else map(list, rows))
        if cls is containers.Text or cls is Padded:
            return list(itertools.starmap(model.on_host if cls is Padded else description, rows))
        fields = fields_of(model)
        is_guarded = any(
            inspect.isdatadescriptor(inspect.getattr_static(cls, x, 0)) for x in fields
        )
        if is_guarded or tuple(fields) != description:
            build = containers.CONTAINERS[cls].build  # type: ignore[union-attr]
            return [build(cls, description, row) for row in rows]
        made = list(map(cls.__new__ if cls is dict else object.__new__, [cls] * self._count))
        store: Any = dict.__setitem__ if cls is dict else object.__setattr__
        for name, values in zip(fields, parts):
            any(map(store, made, itertools.repeat(name), values))
        return made

    def _boxes(self, box: Tail) -> list[Any]:
        numbers, *stacks = (np.asarray(next(self._leaves)[1]) for _ in range(len(box.stacks) + 1))
        room = box.format.boxed_rows
        if box.format.length is None:
            lengths, heads = numbers[self._rows].T
        else:
            lengths, heads = np.full(self._count, box.format.length), np.zeros(self._count, int)
        lengths = lengths.clip(0, room)  # A row that was never written may hold anything.
        ends = lengths.cumsum()
        positions = np.arange(lengths.sum()) + (heads - ends + lengths).repeat(lengths)
        rows = (*(x.repeat(lengths) for x in self._rows), positions % room)
        found, cuts = items(box.format, stacks, rows, self._remade), [0, *ends.tolist()]
        return [found[start:end] for start, end in itertools.pairwise(cuts)]

    def _leaf(self, leaf: Leaf, stack: Any, codes: Any) -> list[Any]:
        def variant(signature: Signature) -> list[Any]:
            if isinstance(signature, ArraySignature):
                return [stack[*row, ...] for row in zip(*(x.tolist() for x in self._rows))]
            if not isinstance(signature, ScalarSignature):
                return [blank(signature)] * self._count
            with np.errstate(all="ignore"):  # Rows of other variants may not fit.
                numbers = np.asarray(stack)[self._rows].astype(signature.dtype, copy=False)
            return numbers.tolist() if signature.kind is Kind.PYTHON else list(numbers)

        first, *others = found = list(map(variant, leaf.variants))
        chosen = np.asarray(codes)[self._rows].tolist() if others else ()
        return [found[code][i] for i, code in enumerate(chosen)] if others else first
