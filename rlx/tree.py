"""Trees of arrays: tuples, lists, dicts, named tuples, dataclasses and plain objects, nested."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from rlx.trace import trees
from rlx.trace.calls import callee
from rlx.trace.state import is_tracing

__all__ = ["leaves", "map", "register"]


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of `function` applied to the matching leaves of trees of one structure."""
    return trees.map_tree(callee(function) if is_tracing() else function, tree, *others)


def leaves(tree: Any) -> list[Any]:
    """The leaves in order. None is not one."""
    return trees.leaves(tree)


def register(
    cls: type,
    flatten: Callable[[Any], tuple[Iterable[Any], Hashable]],
    unflatten: Callable[[Any, list[Any]], Any],
) -> None:
    """Say how to look inside a class, where its attributes do not tell.

    `flatten(x)` gives the children and a hashable description, and `unflatten(description,
    children)` makes an instance of them. Compiled code cannot assign to its attributes.
    """

    def split(x: Any) -> trees.Parts:
        children, description = flatten(x)
        return description, list(children)

    trees.CONTAINERS[cls] = trees.Container(
        split, lambda _, about, parts: unflatten(about, [*parts])
    )
