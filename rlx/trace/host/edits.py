"""Repeating on the caller's containers what a call did to its copies of them.

Only what the call changed is written, so that other threads keep their own keys and items.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx.errors import Error
from rlx.trace.core import containers
from rlx.trace.core.containers import ByIdentity, builtin_class
from rlx.trace.core.placeholders import Keyed, has_tail
from rlx.trace.core.state import UNBOUND

#: A function of this module, wrapped so that a template leaves it alone; a container; arguments.
Edit = tuple[Any, ...]

#: Held from checking a call's edits until they have been made.
_lock = threading.RLock()


class Conflict(Error):
    """Another thread has changed what this call was about to. Nothing has been written back."""


class Saved(NamedTuple):
    """What a container holds. The items of a dict or a set are pairs, under `_identity(key)`."""

    attributes: dict[str, Any]
    items: dict[Hashable, tuple[Any, Any]] | list[Any]


def _slots(cls: type) -> tuple[str, ...]:
    members = (pair for base in cls.__mro__ for pair in vars(base).items())
    named = (name for name, x in members if isinstance(x, types.MemberDescriptorType))
    return ("cell_contents",) if cls is types.CellType else (*(x for x in named if x[-2:] != "__"),)


def _identity(key: Any) -> Hashable:
    return key if type(key) in (str, int) else ByIdentity(key)


def save(x: Any) -> Saved:
    attributes = {}
    for name in _slots(type(x)):
        with contextlib.suppress(AttributeError, ValueError):  # An empty slot, or an empty cell.
            attributes[name] = object.__getattribute__(x, name)
    if (state := getattr(x, "__dict__", ())) is not x:
        attributes.update(state)
    if isinstance(x, dict | set):
        pairs = builtin_class(x).items(x) if isinstance(x, dict) else zip(x, itertools.repeat(None))
        return Saved(attributes, {_identity(key): (key, value) for key, value in pairs})
    is_sequence = isinstance(x, list | collections.deque)
    return Saved(attributes, [*builtin_class(x).__iter__(x)] if is_sequence else [])


def between(x: Any, before: Saved) -> list[Edit]:
    """The edits that take a container from how it was `before` to how it is now."""
    if keyed := Keyed.of(x):
        return [(ByIdentity(_refill), x, {keyed} if isinstance(x, set) else {keyed: None})]
    after = save(x)
    slots, old, new = _slots(type(x)), before.attributes, after.attributes
    # Slots have no order, so setting one for the first time moves none of the others.
    found: list[Edit] = [
        (_set_slot, name, new.get(name, UNBOUND))
        for name in slots
        if new.get(name, UNBOUND) is not old.get(name, UNBOUND)
    ]
    others = (
        {name: (name, y) for name, y in own.items() if name not in slots} for own in (old, new)
    )
    gone, moved, assigned = _difference(*others)
    pairs = [*((name, UNBOUND) for name, _ in gone), *assigned, *moved]
    found += [(set_attribute, *pair) for pair in pairs]
    if isinstance(before.items, dict) and isinstance(after.items, dict):
        found += _keyed_edits(before.items, after.items)
    else:
        found += _sequence_edits([*before.items], [*after.items])
    return [(ByIdentity(function), x, *rest) for function, *rest in found]


def _difference(before: dict[Any, Any], after: dict[Any, Any]) -> tuple[list[Any], ...]:
    """The pairs to take out, those to add at the end, and those that only get another value."""
    older = iter(before)  # Each test moves it on, so these keys are in their old order.
    staying = dict.fromkeys(itertools.takewhile(lambda key: key in older, after))
    return (
        [pair for key, pair in before.items() if key not in staying],
        [pair for key, pair in after.items() if key not in staying],
        [after[key] for key in staying if after[key][1] is not before[key][1]],
    )


def _keyed_edits(before: dict[Any, Any], after: dict[Any, Any]) -> Iterator[Any]:
    gone, added, assigned = _difference(before, after)
    yield from ((_remove_key, key) for key, _ in gone)
    yield from ((_set_key, *pair) for pair in assigned)
    for key, value in added:
        # Two threads may both have made the list in `groups.setdefault(key, []).append(item)`.
        is_first = _identity(key) not in before and containers.is_mutable(value)
        yield _add_key if is_first else _set_key, key, value


def _sequence_edits(before: list[Any], after: list[Any]) -> Iterator[Any]:
    old, new = [*map(id, before)], [*map(id, after)]
    if len(old) == len(new) and not has_tail(after):
        changed = [i for i in range(len(old)) if old[i] != new[i]]
        if set(old).isdisjoint(new[i] for i in changed) or len(changed) == 1:
            yield from ((_set_item, i, after[i]) for i in changed)
            return
    dropped = old.index(new[0]) if new and new[0] in old else 0
    if old[dropped:] == new[: (kept := len(old) - dropped)]:  # As in a queue.
        yield from [(splice, 0, before[:dropped], [])] * bool(dropped)
        yield from [(extend, after[kept:])] * (len(new) > kept)
        return
    start = _common(old, new)
    end = _common(old[start:][::-1], new[start:][::-1])
    yield splice, start, before[start : len(old) - end], after[start : len(new) - end]


def _common(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def set_attribute(x: Any, name: str, value: Any) -> None:
    _set_key(vars(x), name, value)


def _set_slot(x: Any, name: str, value: Any) -> None:
    if value is not UNBOUND:
        object.__setattr__(x, name, value)
    else:
        with contextlib.suppress(AttributeError):
            object.__delattr__(x, name)


def _remove_key(x: Any, key: Any) -> None:
    if isinstance(x, set):
        x.discard(key)
    else:
        builtin_class(x).pop(x, key, None)


def _set_key(x: Any, key: Any, value: Any) -> None:
    if isinstance(x, set):
        x.add(key)
    elif value is UNBOUND:  # The dict is an object's `__dict__`, and this path set nothing.
        _remove_key(x, key)
    else:
        builtin_class(x).__setitem__(x, key, value)


def _add_key(x: Any, key: Any, value: Any) -> None:
    """As `_set_key`, for a key that must still be absent."""
    _set_key(x, key, value)


def _refill(x: Any, contents: Any) -> None:
    cls = builtin_class(x)
    # A dict that has only gained keys is never empty, as another thread may be reading it.
    if isinstance(x, set) or [*x] != [*itertools.islice(contents, len(x))]:
        cls.clear(x)
    cls.update(x, contents)


def _set_item(x: Any, position: int, value: Any) -> None:
    builtin_class(x).__setitem__(x, position, value)


def extend(x: Any, items: list[Any]) -> None:
    builtin_class(x).extend(x, items)


def splice(x: Any, start: int, old: list[Any], new: list[Any]) -> None:
    if isinstance(x, list):
        list.__setitem__(x, slice(start, start + len(old)), new)
        return
    for _ in old:
        del x[start]
    for offset, item in enumerate(new):
        x.insert(start + offset, item)


def _still_applies(function: Any, x: Any, *arguments: Any) -> bool:
    if function is splice:
        start, old, _ = arguments
        now = list(itertools.islice(x, start, start + len(old)))
        return len(x) >= start and len(now) == len(old) and all(map(_is_same, now, old))
    return (arguments[0] in x) == (function is _remove_key)


def _is_same(a: Any, b: Any) -> bool:
    """Arrays and mutable containers are the caller's own. Numbers and tuples have been rebuilt."""
    if a is b or isinstance(a, np.ndarray) or containers.is_mutable(a):
        return a is b
    if (container := containers.container_of(a)) and type(a) is type(b):
        first, second = (container.split(x)[1] for x in (a, b))
        return len(first) == len(second) and all(map(_is_same, first, second))
    return bool(np.all(a == b) or (np.all(a != a) and np.all(b != b)))


def can_conflict(edit: Edit) -> bool:
    """Whether another thread's change to the same container may leave `edit` no place."""
    return edit[0].thing in (splice, _remove_key, _add_key)


def apply(edits: Sequence[Edit], first: Callable[[], None]) -> None:
    """Call `first` and make the edits, unless another thread has got there before."""
    has_company = threading.active_count() > 1
    delicate = has_company and list(filter(can_conflict, edits))
    if not delicate:
        return _make(edits, first)
    with _lock:
        for function, x, *arguments in delicate:
            if not _still_applies(function.thing, x, *arguments):
                raise Conflict(
                    f"Another thread has just changed the same part of a {type(x).__name__}.",
                    hint="Hold a lock around the call, or give each thread its own part.",
                )
        return _make(edits, first)


def _make(edits: Sequence[Edit], first: Callable[[], None]) -> None:
    first()
    for function, *arguments in edits:
        function.thing(*arguments)
