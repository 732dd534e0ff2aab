"""Trees of arrays: tuples, lists, dicts, named tuples, dataclasses and plain objects, nested."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from rlx.trace.core import containers
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.placeholders import refuse_growing_list
from rlx.trace.core.state import UNBOUND, is_tracing
from rlx.trace.flow.branches import split
from rlx.trace.python.calls import callee

__all__ = ["leaves", "map", "register"]


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of `function` applied to the matching leaves of trees of one structure."""
    if not is_tracing():
        return containers.map_tree(function, tree, *others)

    def apply(x: Any, *rest: Any) -> Any:
        if _hides_structure(x):
            return split(x, lambda y: y if y is UNBOUND else map(function, y, *rest))
        return callee(function)(x, *rest)

    return containers.map_tree(apply, tree, *others)


def leaves(tree: Any) -> list[Any]:
    """The leaves in order. None is not one."""
    for part in containers.nodes(tree):
        refuse_growing_list(part)
        if _hides_structure(part):
            part.refuse()
    return containers.leaves(tree)


def _hides_structure(x: Any) -> bool:
    """Whether `x` is not a leaf on all paths."""
    options = x.options.values() if isinstance(x, Either) else ()
    return any(y is None or y is UNBOUND or containers.container_of(y) for y in options)


def register(
    cls: type,
    flatten: Callable[[Any], tuple[Iterable[Any], Hashable]],
    unflatten: Callable[[Any, list[Any]], Any],
) -> None:
    """Say how to look inside a class, where its attributes do not tell.

    `flatten(x)` gives the children and a hashable description, and `unflatten(description,
    children)` makes an instance of them. Compiled code cannot assign to its attributes.
    """

    def parts(x: Any) -> containers.Split:
        children, description = flatten(x)
        return description, list(children)

    containers.CONTAINERS[cls] = containers.Container(
        parts, lambda _, about, children: unflatten(about, [*children])
    )
