"""The edge of what rlx implements of a library."""

from __future__ import annotations

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any

from rlx.errors import TraceError

#: For a part of a library, such as "scipy.stats", the modules of rlx's that implement it.
FAMILIES: dict[str, list[str]] = {}
#: By a library's exact class, the implementations of its methods and properties. Each takes the
#: instance first. None is for an attribute of instances that only the host can read.
MEMBERS: dict[type, dict[str, Callable[..., Any] | None]] = {}
#: By class and name, the implementations of methods of objects that stay on the host.
HANDLE_METHODS: dict[tuple[type, str], Callable[..., Any]] = {}
#: For a class of rlx's that stands in for a library's, the class that the program sees.
STANDS_FOR: dict[type, type] = {}
#: An instance with this attribute was made of traced values. It holds the call that will make the
#: real one, and none of the attributes that the library would have given it.
RECIPE = "_rlx_recipe"


@functools.lru_cache(maxsize=1 << 12)
def load_family(name: str) -> None:
    """Import what rlx has of the part of a library that this dotted name is in."""
    for module in FAMILIES.get(".".join(name.split(".")[:2]), ()):
        importlib.import_module(module)


def members_of(x: Any) -> dict[str, Any] | None:
    """None unless rlx covers the class of `x`, which may then hold traced values."""
    load_family(str(type(x).__module__))
    return MEMBERS.get(type(x))


def getter(x: Any, name: str) -> Callable[[], Any] | None:
    """A method that reads `x.name`, if that would run the code of a class that rlx covers."""
    if (members := members_of(x)) is None or name in vars(x) or name.startswith("__"):
        return None
    found = getattr(type(x), name, None)
    is_missing = RECIPE in vars(x) and name in members and not callable(found)
    return types.MethodType(_reader(name), x) if isinstance(found, property) or is_missing else None


@functools.cache
def _reader(name: str) -> Callable[[Any], Any]:
    def read(x: Any) -> Any:
        return getattr(x, name)

    read.__name__ = name
    return read


class Uncovered(TraceError):
    """rlx cannot compile this call of a library's function.

    An implementation raises it before it has written anything, and the call then goes to the
    library's own function, on the host. The user sees it only where that is impossible.
    """


class NotCovered(Uncovered):
    """rlx implements this function, but not for these arguments."""

    def __init__(self, function: str, argument: str) -> None:
        super().__init__(
            f"`{function}` is not compiled with {argument}.",
            hint="Call it outside the compiled function, or in a way that docs/scipy.md lists.",
        )
        self.function = function
