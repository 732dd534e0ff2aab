"""Dropping what no output and no effect needs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from rlx.ir import Graph, Node, Value, ops

Positions = tuple[int, ...]
T = TypeVar("T")


def eliminate_dead_code(graph: Graph) -> Graph:
    """`graph` without unused nodes, If results, carries and captures. Its signature stays."""
    return _Pruner().whole(graph)


def _pick(items: Sequence[T], positions: Iterable[int]) -> tuple[T, ...]:
    return tuple(items[position] for position in positions)


def _every(items: Sequence[object]) -> Positions:
    return tuple(range(len(items)))


class _Use(NamedTuple):
    """The operands and the results that a node keeps."""

    operands: Positions
    results: Positions


class _Liveness(NamedTuple):
    inputs: frozenset[int]
    #: The nodes that stay, last first. Only control flow can stay in part.
    nodes: list[tuple[Node, _Use | None]]


def _body_outputs(carries: Iterable[int]) -> Positions:
    return (0, *(1 + position for position in carries))


class _Pruner:
    def __init__(self) -> None:
        # Remembering answers keeps the fixed points of nested loops from multiplying.
        self.liveness = functools.cache(self._liveness)
        self.prune = functools.cache(self._prune)

    def whole(self, graph: Graph) -> Graph:
        return self.prune(graph, _every(graph.inputs), _every(graph.outputs))

    def _liveness(self, graph: Graph, outputs: Positions) -> _Liveness:
        live = set(_pick(graph.outputs, outputs))
        nodes = []
        for node in reversed(graph.nodes):
            if not live.isdisjoint(node.outputs) or node.has_effects:
                use = self.use(node, live) if node.op in (ops.if_, ops.while_) else None
                live.update(_pick(node.inputs, use.operands) if use else node.inputs)
                nodes.append((node, use))
        return _Liveness(frozenset(i for i, x in enumerate(graph.inputs) if x in live), nodes)

    def use(self, node: Node, live: set[Value]) -> _Use:
        results = tuple(i for i, x in enumerate(node.outputs) if x in live)
        if node.op is ops.if_:
            then, otherwise = (self.liveness(x, results).inputs for x in node.subgraphs.values())
            return _Use((0, *(1 + i for i in sorted(then | otherwise))), results)
        while True:
            inputs = self.liveness(node.attrs["body"], _body_outputs(results)).inputs
            operands = sorted({*results, *(i - 1 for i in inputs if i)})
            carries = tuple(i for i in operands if i < len(node.outputs))
            if carries == results:
                return _Use((0, 1, *(2 + i for i in operands)), results)
            results = carries

    def subgraphs(self, node: Node, use: _Use | None) -> dict[str, Graph]:
        if use is None:
            return {name: self.whole(graph) for name, graph in node.subgraphs.items()}
        # A While's `go` lines up with its body's trip, as both come just before the carries.
        inputs = tuple(i - 1 for i in use.operands[1:])
        outputs = use.results if node.op is ops.if_ else _body_outputs(use.results)
        return {name: self.prune(graph, inputs, outputs) for name, graph in node.subgraphs.items()}

    def _prune(self, graph: Graph, inputs: Positions, outputs: Positions) -> Graph:
        renamed: dict[Value, Value] = {}
        nodes = []
        for node, use in reversed(self.liveness(graph, outputs).nodes):
            attrs = node.attrs | self.subgraphs(node, use) if node.subgraphs else node.attrs
            if attrs != node.attrs or not renamed.keys().isdisjoint(node.inputs):
                operands = _pick(node.inputs, use.operands) if use else node.inputs
                results = _pick(node.outputs, use.results) if use else node.outputs
                node = Node(node.op, tuple(renamed.get(x, x) for x in operands), attrs, node.source)
                node.outputs = tuple(Value(x.type, node, x.scope, x.effort) for x in results)
                renamed.update(zip(results, node.outputs))
            nodes.append(node)
        results = tuple(renamed.get(x, x) for x in _pick(graph.outputs, outputs))
        parts = _pick(graph.inputs, inputs), tuple(nodes), results
        unchanged = parts == (graph.inputs, graph.nodes, graph.outputs)
        return graph if unchanged else Graph(*parts, graph.name)
