"""The structure of the items that a `RowFormat` keeps.

A format's *model* stands for all its items. It has a box in place of each boxed list, and a bare
`Member` in place of each dict or set that is kept in a pool. Arrays of many lengths are `Padded`.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.core import containers
from rlx.trace.core.members import CLASSES, Member, Pool
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import Keyed, Sealed, has_tail, is_box, is_growing
from rlx.trace.core.python_state import Contents, Entry
from rlx.trace.core.state import current
from rlx.trace.flow import row_leaves
from rlx.trace.flow.padded_items import Padded, Path
from rlx.trace.flow.row_leaves import is_stored, typical
from rlx.trace.flow.signatures import signature_of
from rlx.trace.flow.spans import Span


def is_collection(x: Any) -> bool:
    """Whether `x` is a set, or a dict other than a *record*, whose fields have names."""
    if type(x) not in CLASSES or isinstance(x, set) or not x or Keyed.of(x):
        return type(x) in CLASSES
    is_plain = type(x) in (dict, collections.OrderedDict)
    is_record = is_plain and all(isinstance(key, str) for key in x)
    return not is_record and are_alike(list(x.values()))


def outline(item: Any, *, loosely: bool = False) -> Hashable:
    """What an item is like, but for its collections' sizes; `loosely`, and its numbers' types."""
    if type(item := typical(item)) is list or is_collection(item) or Pool.for_record(item):
        return type(item).__name__
    if isinstance(item, Member):
        return item.pool.cls.__name__
    if type(item) in (frozenset, Sealed.FOR[frozenset]):
        return "frozenset"
    if container := containers.container_of(item):
        return type(item), *(outline(x, loosely=loosely) for x in container.split(item)[1])
    if row_leaves.is_numeric(item):
        is_number = getattr(item, "kind", None) is not Kind.ARRAY
        return "number" if loosely and is_number else signature_of(item)
    return "label" if is_stored(item) else repr(type(item))


def are_alike(items: Sequence[Any]) -> bool:
    """Whether one format seems able to hold them all. Only a few are looked at."""
    sample = (x for x in (*items[:2], *items[-2:]) if x is not None)
    return len({outline(x, loosely=True) for x in sample}) <= 1


def is_to_be_boxed(items: list[Any], *, boxes: bool) -> bool:
    """`boxes` is as for a `RowFormat`."""
    if is_growing(items) or not items:
        return current().packs(math.inf)
    return are_alike(items) and current().packs(math.inf if boxes else len(items))


def is_to_be_pooled(x: Any, *, boxes: bool, copies: bool) -> bool:
    if not is_collection(x):
        return isinstance(x, Member)
    if isinstance(x, set) or Keyed.of(x):
        return True
    has_arrays = any(getattr(value, "ndim", 0) for value in x.values())
    is_likely = not x or (boxes and not (copies and has_arrays))
    return is_likely and current().packs(math.inf)


def untraced(x: Any) -> Any:
    """Something of the same structure that can outlive the trace. Its collections are empty."""
    if isinstance(x, Padded):
        return untraced(x.contents)
    if isinstance(x, Span):
        return untraced(x.level.at(0))
    if pool := Pool.for_record(x := typical(x)):
        return pool.filled(None)
    if type(x) is list or is_collection(x):
        return type(x)()
    if container := containers.container_of(x):
        description, children = container.split(x)
        return container.build(type(x), description, list(map(untraced, children)))
    if isinstance(x, Tracer) and x.kind is Kind.ARRAY:
        return np.empty(axes.padded(x.dims), x.dtype)
    return row_leaves.blank(signature_of(x)) if is_stored(x) else x


def sealed(model: Any, x: Any, vary: Callable[[Path], None], path: Path = ()) -> Any:
    """`x`, sealed where the `model` is. `vary` is told of a tuple that has another length there."""
    if isinstance(model, Sealed):
        return type(model).for_row(x) if type(x) in (model.cls, type(model)) else x
    for option in options_of(x) if type(model) is tuple else ():
        if type(option) is Sealed.FOR[tuple] or (
            type(option) is tuple and len(option) != len(model)
        ):
            vary(path)
    if not isinstance(model, tuple) or type(x) is not type(model):
        return x
    parts = (sealed(*pair, vary, (*path, i)) for i, pair in enumerate(zip(model, x)))
    return tuple.__new__(type(x), parts)


def objects(model: Any, x: Any) -> Iterator[tuple[Any, Any]]:
    """The mutable containers of an item, outermost first, each after its part of the model."""
    if has_tail(model) or isinstance(model, Member):
        yield model, x
    elif (container := containers.container_of(model)) and type(x) is type(model):
        if container.fill:
            yield model, x
        for pair in zip(container.split(model)[1], container.split(x)[1]):
            yield from objects(*pair)


def undecided(item: Any) -> Either | None:
    """The first part of an item, or of its tuples, that is one of several containers."""
    if isinstance(item, tuple):
        return next((x for x in map(undecided, item) if x is not None), None)
    found = [x for x in options_of(item) if containers.container_of(x) or type(x) is frozenset]
    return item if len(found) > 1 else None


def decided(item: Any, part: Either, option: Any) -> Any:
    if isinstance(item, tuple):
        return tuple.__new__(type(item), [decided(x, part, option) for x in item])
    return option if item is part else item


def can_freeze(x: Any) -> bool:
    """Whether a copy can stand for `x` from now on. A later trip must not change it either."""
    trace = current()
    if trace.birth(x) > trace.conditional.start:
        return True
    places = (place for region in trace.regions if region.is_loop for place in region.journal)
    owners = {id(place.owner) for place in places if isinstance(place, Contents | Entry)}
    # What a library has made may seem old, and yet be another object on each trip.
    is_known = trace.birth(x) or id(x) in trace.outside.positions
    return bool(is_known) and owners.isdisjoint((id(x), id(getattr(x, "__dict__", x))))


def as_modelled(model: Any, x: Any, *, copy: bool) -> Any:
    """`x` with its lists boxed, and its dicts and sets in pools, as the `model` has them."""
    if has_tail(model):
        return model[-1].format.boxed(x, copy=copy)
    if isinstance(model, Member):
        return model.pool.member(model.pool.home_of(x))
    if isinstance(model, Padded | Span):
        return model.holding(x)
    if not (container := containers.container_of(model)) or type(x) is not type(model):
        return x
    description, children = container.split(x)
    pairs = itertools.zip_longest(container.split(model)[1], children)
    parts = [as_modelled(*pair, copy=copy or isinstance(x, Sealed)) for pair in pairs][
        : len(children)
    ]
    is_same = all(a is b for a, b in zip(parts, children))
    return x if is_same else container.build(type(x), description, parts)


def refilled(model: Any, leaves: Iterator[Any], identities: Iterator[ir.Value]) -> Any:
    """The traced item that has these leaves, and whose containers have these identities, if any."""
    if not (container := containers.container_of(model)):
        return next(leaves) if is_stored(model) else model
    identity = next(identities, None) if container.fill or isinstance(model, Member) else None
    description, children = container.split(model)
    parts = [refilled(x, leaves, identities) for x in children]
    if isinstance(model, Padded):
        return Padded(model.uneven, *parts).array()
    if isinstance(model, Span):
        return model.level.at(*parts)
    is_member = isinstance(model, Member)
    made = (
        model.pool.container(*parts)
        if is_member
        else container.build(type(model), description, parts)
    )
    if identity is not None and (kept := current().identities):
        kept.give(made, identity)
    return made


def is_remade(x: Any) -> bool:
    """Whether a part of an item is a new object each time that it is read from its row."""
    return isinstance(x, Tracer) or containers.container_of(x) is not None


def known_length(items: list[Any]) -> int | None:
    """This emits nothing, as the list may come from a pass that has been undone."""
    if not is_growing(items):
        return len(items)
    count = items[-1].format.length if is_box(items[-1]) else items[-1].count
    return len(items) - 1 + count if isinstance(count, int) else None
