"""Calling a function for another library, which passes it arrays and sees only what it returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rlx.errors import Error
from rlx.trace import trees
from rlx.trace.calls import callee
from rlx.trace.state import current


class _Hole:
    """Stands for an array in a tree."""


def hollowed(tree: Any, cls: Any) -> tuple[Any, list[Any]]:
    """`tree` with a hole for each leaf that is a `cls`, and those leaves."""
    skeleton = trees.map_tree(lambda x: _Hole if isinstance(x, cls) else x, tree)
    return skeleton, [x for x in trees.leaves(tree) if isinstance(x, cls)]


def call_filled(library: str, fn: Callable[..., Any], skeleton: Any, *inputs: Any) -> Any:
    """Trace a call. `skeleton` is its positional and keyword arguments, with holes for `inputs`."""
    rest = iter(inputs)
    arguments = trees.map_tree(lambda x: next(rest) if x is _Hole else x, skeleton)
    outside, before = current().outside, list(trees.nodes(arguments))
    outcome = callee(fn)(*arguments[0], **arguments[1])
    rearranged = list(map(id, before)) != list(map(id, trees.nodes(arguments)))
    written = any(s.read() is not x for s, x in outside.inputs.items())
    if rearranged or written or any(outside.changes()):
        raise Error(
            f"The function writes to an argument or a captured value, unseen by {library}.",
            hint="Write to a copy, and return that.",
        )
    return outcome
