"""Graphs as text, in a stable form for people to read."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rlx.ir.graph import Constant, Graph, Input, Param, Value
from rlx.ir.types import DTYPES

#: Constants with more elements print as their type alone.
_SHOWN_ELEMENTS = 8


def format_graph(graph: Graph) -> str:
    return "\n".join(_Printer().lines(graph, f"graph {graph.name}".strip(), ""))


def _attribute(value: Any) -> str:
    if isinstance(value, np.dtype):
        return DTYPES[value]
    return getattr(value, "__name__", None) or repr(value)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}

    def define(self, values: Iterable[Value]) -> str:
        texts = []
        for x in values:
            named = isinstance(x, Input) and x.name
            name = self.names[x] = f"%{named or len(self.names)}"
            texts.append(f"{'param ' if isinstance(x, Param) else ''}{name}: {x.type}")
        return ", ".join(texts)

    def use(self, x: Value) -> str:
        if not isinstance(x, Constant):
            return self.names.get(x, "%undefined")
        return str(x.array.tolist()) if x.array.size <= _SHOWN_ELEMENTS else f"constant {x.type}"

    def lines(self, graph: Graph, title: str, indent: str) -> Iterator[str]:
        yield f"{indent}{title}({self.define(graph.inputs)}):"
        for node in graph.nodes:
            plain = {key: value for key, value in node.attrs.items() if key not in node.subgraphs}
            arguments = [*map(self.use, node.inputs)]
            arguments += [f"{key}={_attribute(value)}" for key, value in plain.items()]
            results = f"{self.define(node.outputs)} = " if node.outputs else ""
            where = node.source and f"  # {os.path.basename(node.source.file)}:{node.source.line}"
            yield f"{indent}  {results}{node.op.name}({', '.join(arguments)}){where or ''}"
            for name, subgraph in node.subgraphs.items():
                yield from self.lines(subgraph, name, indent + "    ")
        yield f"{indent}  return {', '.join(map(self.use, graph.outputs))}".rstrip()
