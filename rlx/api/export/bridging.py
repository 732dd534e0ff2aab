"""Calling a function for another library, which passes it arrays and sees only what it returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rlx.errors import Error
from rlx.trace.core import containers
from rlx.trace.core.state import current
from rlx.trace.python.calls import callee


class _Hole:
    """Stands for an array in a tree."""


def hollowed(tree: Any, cls: Any) -> tuple[Any, list[Any]]:
    """`tree` with a hole for each leaf that is a `cls`, and those leaves."""
    skeleton = containers.map_tree(lambda x: _Hole if isinstance(x, cls) else x, tree)
    return skeleton, [x for x in containers.leaves(tree) if isinstance(x, cls)]


def call_filled(library: str, fn: Callable[..., Any], skeleton: Any, *inputs: Any) -> Any:
    """Trace a call. `skeleton` is its positional and keyword arguments, with holes for `inputs`."""
    rest = iter(inputs)
    arguments = containers.map_tree(lambda x: next(rest) if x is _Hole else x, skeleton)
    outside, before = current().outside, list(containers.nodes(arguments))
    outcome = callee(fn)(*arguments[0], **arguments[1])
    rearranged = list(map(id, before)) != list(map(id, containers.nodes(arguments)))
    written = any(s.read() is not x for s, x in outside.inputs.items())
    if rearranged or written or any(outside.changes()):
        raise Error(
            f"The function writes to an argument or a captured value, unseen by {library}.",
            hint="Write to a copy, and return that.",
        )
    return outcome
