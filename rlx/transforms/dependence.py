"""Which results depend on which operands, seen through branches and loops."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Iterable, Sequence

from rlx.ir import Graph, Node, Value, ops
from rlx.ir.types import kind

Flags = tuple[bool, ...]

#: Floating ops whose derivative is zero wherever there is one.
FLAT = (ops.floor, ops.ceil, ops.trunc, ops.rint, ops.bitcast, ops.stop_gradient)

_found: weakref.WeakKeyDictionary[Graph, dict[bool, Dependence]] = weakref.WeakKeyDictionary()


def is_inexact(x: Value) -> bool:
    return kind(x.dtype) in "fc"


class Dependence:
    """For each result, the set of operands that it may depend on, as the bits of an integer."""

    def __init__(self, sources: Iterable[int], operands: int) -> None:
        self.sources, self.operands = list(sources), operands

    def results_of(self, operands: Iterable[bool]) -> Flags:
        """The results that depend on any of the marked operands."""
        marked = sum(1 << i for i, flag in enumerate(operands) if flag)
        return tuple(bool(source & marked) for source in self.sources)

    def operands_of(self, results: Iterable[bool]) -> Flags:
        """The operands that any of the marked results depends on."""
        return _flags(_union(itertools.compress(self.sources, results)), self.operands)

    def after(self, earlier: Sequence[int]) -> list[int]:
        """The sources of the results, given those of the operands."""
        through = {
            source: _union(itertools.compress(earlier, _flags(source, self.operands)))
            for source in set(self.sources)
        }
        return [through[source] for source in self.sources]


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _flags(bits: int, count: int) -> Flags:
    return tuple(bool(bits >> i & 1) for i in range(count))


def of_graph(graph: Graph, *, smooth: bool) -> Dependence:
    """With `smooth`, only the paths that a derivative can take count."""
    found = _found.setdefault(graph, {})
    if smooth not in found:
        sources: dict[Value, int] = {
            x: 1 << i for i, x in enumerate(graph.inputs) if is_inexact(x) or not smooth
        }
        for node in graph.nodes:
            earlier = [sources.get(x, 0) for x in node.inputs]
            sources.update(zip(node.outputs, of_node(node, smooth=smooth).after(earlier)))
        found[smooth] = Dependence((sources.get(x, 0) for x in graph.outputs), len(graph.inputs))
    return found[smooth]


def of_trips(body: Graph, carries: int, *, smooth: bool) -> Dependence:
    """How the outputs of a loop's body, on any trip, depend on the inputs of the first.

    The sources of a carry include itself, as the loop may make no trip at all.
    """
    step = of_graph(body, smooth=smooth)
    inputs, carried = [1 << i for i in range(step.operands)], slice(1, 1 + carries)
    while True:
        outputs = step.after(inputs)
        outputs[carried] = map(operator.or_, inputs[carried], outputs[carried])
        if outputs[carried] == inputs[carried]:
            return Dependence(outputs, step.operands)
        inputs[carried] = outputs[carried]


def of_node(node: Node, *, smooth: bool) -> Dependence:
    count = len(node.inputs)
    if node.op is ops.if_:
        then, otherwise = (of_graph(x, smooth=smooth).sources for x in node.subgraphs.values())
        sources = [(a | b) << 1 | (not smooth) for a, b in zip(then, otherwise)]
    elif node.op is ops.while_:
        go, *carries = of_trips(node.attrs["body"], len(node.outputs), smooth=smooth).sources
        control = 0 if smooth else go << 1 | 0b11
        sources = [source << 1 | control for source in carries]
    else:
        # This includes calls, whose rules need not follow their bodies.
        sources = [(1 << count) - 1] * len(node.outputs)
    if smooth:
        sources = [
            source if is_inexact(out) and node.op not in FLAT else 0
            for source, out in zip(sources, node.outputs)
        ]
    return Dependence(sources, count)
