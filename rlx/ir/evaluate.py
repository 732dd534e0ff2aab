"""The meaning of a graph: each op's NumPy reference, applied in order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx.ir.graph import Constant, Graph, Node, Value


def evaluate_node(node: Node, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        results = node.op.reference(*arrays, **node.attrs)
        if not isinstance(results, tuple):
            results = (results,)
        return [np.asarray(x, out.dtype) for x, out in zip(results, node.outputs, strict=True)]


def evaluate(graph: Graph, arguments: Sequence[Any]) -> list[np.ndarray]:
    """The outputs of `graph`. They may be read-only, or share memory with the arguments."""
    arrays: dict[Value, np.ndarray] = dict(
        zip(graph.inputs, map(np.asarray, arguments), strict=True)
    )

    def read(x: Value) -> np.ndarray:
        return x.array if isinstance(x, Constant) else arrays[x]

    for node in graph.nodes:
        arrays.update(zip(node.outputs, evaluate_node(node, [read(x) for x in node.inputs])))
    return [read(x) for x in graph.outputs]


def known(value: Value, effort: float = math.inf) -> np.ndarray | None:
    """The contents of `value`, if it follows from constants with less than the given effort."""
    if value.effort >= effort:
        return None

    def found(x: Value) -> Any:
        return x.array if isinstance(x, Constant) else x.cache.get("known")

    pending = [value]
    while pending:
        node = pending[-1].node
        if found(pending[-1]) is not None:
            pending.pop()
        elif node is None or node.has_effects:
            return None
        elif missing := [x for x in node.inputs if found(x) is None]:
            pending += missing
        else:
            for out, array in zip(node.outputs, evaluate_node(node, list(map(found, node.inputs)))):
                out.cache["known"] = array
    return found(value)
