"""Naming the parts of what a call can reach, as the user would write them: `model.layers[0]`."""

from __future__ import annotations

import types
from collections.abc import Iterable, Iterator
from typing import Any

from rlx.trace import trees
from rlx.trace.outside import Root
from rlx.trace.program import Call


def reachable(call: Call, roots: Iterable[Root]) -> Iterator[tuple[str, Any]]:
    """The `parts` of the arguments and of the captured values."""
    given = [*zip(call.names(), call.args), *call.kwargs.items()]
    given += [("self", getattr(call.function, "__self__", call.function))]
    given += [(root.name or "", root.read()) for root in roots]
    for name, tree in given:
        yield from parts(name, tree)


def parts(path: str, x: Any, ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """`x` and all that is in it, each with its path. A function stands for its closure."""
    if id(x) in ancestors:
        yield path, x
    elif isinstance(x, types.FunctionType):
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or ()):
            for contents in trees.CONTAINERS[types.CellType].split(cell)[1]:  # type: ignore[union-attr]
                yield from parts(name, contents, (*ancestors, id(x)))
    else:
        yield path, x
        keys, children = contents_of(x) or ((), ())
        for key, child in zip(keys or range(len(children)), children):
            step = f".{key}" if keys and not isinstance(x, dict) else f"[{key!r}]"
            yield from parts(path + step, child, (*ancestors, id(x)))


def contents_of(x: Any) -> tuple[tuple[Any, ...], Any] | None:
    """The keys of a container, if it has any, and its children."""
    if not (container := trees.container_of(x)):
        return None
    about, children = container.split(x)
    return about if isinstance(about, tuple) and len(about) == len(children) else (), children
