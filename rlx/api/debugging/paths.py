"""Naming the parts of what a call can reach, as the user would write them: `model.layers[0]`."""

from __future__ import annotations

import types
from collections.abc import Iterable, Iterator
from typing import Any

from rlx.errors import Error
from rlx.trace.core import containers
from rlx.trace.host.arguments import Token
from rlx.trace.host.captures import Root
from rlx.trace.program import Call


def reachable(call: Call, roots: Iterable[Root]) -> Iterator[tuple[str, Any]]:
    """The `parts` of the arguments and of the captured values."""
    given = [*zip(call.names(), call.args), *call.kwargs.items()]
    given += [("self", getattr(call.function, "__self__", call.function))]
    given += [(root.name or "", root.read()) for root in roots if not root.is_attribute]
    for name, tree in given:
        yield from parts(name, tree)


def name_culprit(error: Error, call: Call) -> None:
    """Say in a refusal which part of the arguments it is about."""
    if path := next((path for path, x in reachable(call, ()) if x is error.culprit), None):
        error.what += f" It is `{path}`."
    error.culprit = None


def parts(path: str, x: Any, ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """`x` and all that is in it, each with its path. A function stands for its closure."""
    if id(x) in ancestors:
        yield path, x
    elif isinstance(x, types.FunctionType):
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or ()):
            for contents in containers.CONTAINERS[types.CellType].split(cell)[1]:  # type: ignore[union-attr]
                yield from parts(name, contents, (*ancestors, id(x)))
    else:
        yield path, x
        if container := containers.container_of(x):
            about, children = container.split(x)
            for step, child in zip(_steps(type(x), about, len(children)), children):
                yield from parts(path + step, child, (*ancestors, id(x)))


def keys_of(about: Any, count: int) -> tuple[Any, ...]:
    """The keys of a container with this description and this many children, if it has any."""
    return about if isinstance(about, tuple) and len(about) == count else ()


def _steps(cls: type, about: Any, count: int) -> list[str]:
    if (keys := keys_of(about, count)) and not issubclass(cls, dict | list):
        return [f".{key}" for key in keys]
    return [f"[{key!r}]" for key in keys or range(count)]


def first_difference(name: str, before: Any, now: Any) -> str:
    """Where two summaries of an argument first differ. Each is its tokens and its fixed numbers."""
    if not (before and now):
        return name
    named = list(_named_tokens(name, iter(now[0])))
    for (path, token), old in zip(named, before[0]):
        if token != old:
            return path
    numbers = [path for path, token in named if token[0] == "number"]
    if len(numbers) == len(now[1]) == len(before[1]):  # Otherwise some are inputs.
        return next((path for path, x, y in zip(numbers, now[1], before[1]) if x != y), name)
    return name


def _named_tokens(path: str, tokens: Iterator[Token]) -> Iterator[tuple[str, Token]]:
    yield path, (token := next(tokens))
    match token:
        case "tree", cls, about, count:
            inner = [
                path + step * (cls is not types.CellType) for step in _steps(cls, about, count)
            ]
        case "function", code, *_:  # Its cells, two kinds of default, and its attributes.
            inner = [*code.co_freevars, path, path, path]
        case _:  # A view on a device is followed by where it starts.
            inner = [path] if token[0] == "resident" and token[2] else []
    for child in inner:
        yield from _named_tokens(child, tokens)
