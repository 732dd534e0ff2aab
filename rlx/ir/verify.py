"""A check that a graph is well formed."""

from __future__ import annotations

from collections.abc import Iterable

from rlx.errors import Error, Source
from rlx.ir.graph import Constant, Graph, Value
from rlx.ir.types import DTYPES


def verify(graph: Graph) -> Graph:
    """Return `graph`, or raise if a value is out of scope, defined twice or wrongly typed."""
    defined: set[Value] = set()

    def fail(problem: str, where: Source | None) -> Error:
        hint = "A pass built this graph wrongly; `print(graph)` shows it."
        return Error(f"Malformed graph: {problem}.", hint=hint, where=where)

    def define(values: Iterable[Value], where: Source | None) -> None:
        for x in values:
            if x in defined:
                raise fail(f"{x} is defined twice", where)
            if x.dtype not in DTYPES or not all(type(n) is int and n >= 0 for n in x.shape):
                raise fail(f"{x.dtype}{list(x.shape)} is not a type", where)
            defined.add(x)

    def use(values: Iterable[Value], where: Source | None) -> None:
        for x in values:
            if x not in defined and not isinstance(x, Constant):
                raise fail(f"{x} is used before it is defined, or outside its graph", where)

    define(graph.inputs, None)
    for node in graph.nodes:
        use(node.inputs, node.source)
        for subgraph in node.subgraphs.values():
            verify(subgraph)
        try:
            types = node.op.infer(*(x.type for x in node.inputs), **node.attrs)
        except TypeError as error:
            raise fail(str(error), node.source) from None
        if types != tuple(x.type for x in node.outputs):
            raise fail(f"the results of {node.op} have the wrong types", node.source)
        define(node.outputs, node.source)
    use(graph.outputs, None)
    return graph
