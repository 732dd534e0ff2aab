"""What the tracer learns from CPython's reference counts and garbage collector.

Python does not promise either, so each has a test that fails if a new version changes it.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator, MappingView
from typing import Any

_LIST_ITERATORS = type(iter([0])), type(reversed([0]))


def _counted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, int]:
    outcome = function(*args, **kwargs)
    count = sys.getrefcount(outcome)
    return outcome, count


#: What `_counted` counts for an object that nothing else refers to.
_UNSHARED = _counted(list)[1]


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
    """The call's result, and whether that is a new object, as nothing else refers to it."""
    outcome, references = _counted(function, *args, **kwargs)
    return outcome, references == _UNSHARED


def sources_of(iterator: Iterator[Any]) -> list[Any]:
    """`iterator`, and the iterators and lists that it takes its items from."""
    found: list[Any] = [iterator]
    for x in found:
        parts = [] if type(x) is list else gc.get_referents(x)
        if type(x) in (zip, map):  # These keep their iterators in a tuple.
            parts = [item for part in parts if type(part) is tuple for item in part]
        for part in parts:
            wanted = type(x) in _LIST_ITERATORS or hasattr(type(part), "__next__")
            if wanted and not any(part is known for known in found):
                found.append(part)
    return found


def are_being_read(things: list[Any], is_listed: Callable[[Any], bool]) -> bool:
    """Whether an iterator or a view that is in use refers to any of these containers.

    One for which `is_listed` holds has a reference that does not count.
    """
    found = [x for x in gc.get_referrers(*things) if issubclass(type(x), Iterator | MappingView)]
    counts = map(sys.getrefcount, [object(), *found])
    unused = next(counts) + 1  # The others are also in `found`.
    return any(count > unused + listed for count, listed in zip(counts, [*map(is_listed, found)]))
