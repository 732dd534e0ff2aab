"""Finding the kinks whose ties may be *tangled*: no input can undo one without moving another.

The chain rule gives each kink a slope of its own. That is right for kinks that lie side by side and
share their ties evenly. It fails for one that follows another, or that favours a side.

The activations of a network's layers count as untangled, as each layer has weights of its own that
move them. They tie by chance on most steps of a large model, whose cost would otherwise triple.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rlx.ir import Graph, Node, Value, ops
from rlx.transforms.dependence import FLAT, is_inexact
from rlx.transforms.singular.expansion import is_view
from rlx.transforms.singular.kinks import is_spelled_out, orders_floats, test_of
from rlx.transforms.singular.walks import is_open, reaching

#: These give each element of their operands at most one place.
_REARRANGING = (ops.reshape, ops.permute, ops.window)


class _Past(NamedTuple):
    """How a value depends on the varied inputs. Each field is a set of those, as bits."""

    sources: int = 0
    #: Those of which several elements may depend on one.
    shared: int = 0
    #: Those that reach it through a matrix product.
    weights: int = 0
    #: Those that reach it through a kink; and through a kink and then a sum, a product or a trip.
    kinked: int = 0
    spent: int = 0

    @property
    def mixed(self) -> _Past:
        return self._replace(shared=self.sources, spent=self.kinked)


def _joined(pasts: Iterable[_Past]) -> _Past:
    return _Past(*(functools.reduce(operator.or_, field) for field in zip(*pasts)))


class Tangles:
    """The kinks on the way from the `varied` inputs of a graph to its `wanted` outputs."""

    def __init__(self, graph: Graph, varied: Sequence[bool], wanted: Sequence[bool]) -> None:
        self._pasts: dict[Value, _Past] = {
            x: _Past(1 << i) for i, x in enumerate(graph.inputs) if varied[i]
        }
        self._nodes: dict[Node, None] = {}
        self._follow(graph)
        needed = reaching(graph, wanted)
        found = {
            node: past
            for node in self._nodes
            if node.outputs and node.outputs[0] in needed
            if (past := self._compared(node.outputs[0])).sources
        }
        if not self._can_overrule(found):
            found = {node: past for node, past in found.items() if not is_spelled_out(node)}
        users = Counter(i for past in found.values() for i in _members(past.sources))
        crowded = sum(1 << i for i, count in users.items() if count > 1)
        self.tangled = {node for node, past in found.items() if _is_tangled(node, past, crowded)}
        #: Those, and the others that can follow a direction without changing their lone slopes.
        self.kinks = self.tangled | {node for node in found if not is_spelled_out(node)}

    def _of(self, values: Iterable[Value]) -> _Past:
        return _joined(self._pasts[x] for x in values if x in self._pasts)

    def _compared(self, x: Value) -> _Past:
        return self._of(test.inputs) if (test := test_of(x)) else _Past()

    def _learn(self, x: Value, past: _Past) -> bool:
        """Add to what is known of `x`, and say whether that is news."""
        old = self._pasts.get(x, _Past())
        if past.sources and is_inexact(x) and (new := _joined([old, past])) != old:
            self._pasts[x] = new
            return True
        return False

    def _follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            self._nodes[node] = None
            if is_open(node):
                self._enter(node)
            elif node.op not in FLAT:
                for x in node.outputs:
                    self._learn(x, self._after(node, x))

    def _after(self, node: Node, x: Value) -> _Past:
        past, compared = self._of(node.inputs), self._compared(x)
        inner = (y for graph in node.subgraphs.values() for y in graph.walk())
        if any(y.op is ops.matmul for y in (node, *inner)):
            return past.mixed._replace(weights=past.sources)
        if compared.sources:
            past = _joined([past, compared, _Past(kinked=compared.sources)])
        if compared.sources or node.op.pointwise or node.op in _REARRANGING:
            return past
        return past._replace(shared=past.sources) if is_view(node) else past.mixed

    def _enter(self, node: Node) -> None:
        for graph in node.subgraphs.values():
            for x, operand in zip(graph.inputs[::-1], node.inputs[::-1]):
                self._learn(x, self._of([operand]))
            self._follow(graph)
            results: Sequence[Value] = graph.outputs
            if node.op is ops.while_:
                results, carries = graph.inputs[1:], [*zip(graph.inputs[1:], graph.outputs[1:])]
                while sum(self._learn(x, self._of([y]).mixed) for x, y in carries):
                    self._follow(graph)
            for out, result in zip(node.outputs, results):
                self._learn(out, self._of([result]))

    def _can_overrule(self, kinks: Iterable[Node]) -> bool:
        """Whether comparisons decide nothing but `kinks`. Any other use would keep its own side."""
        tests = {
            x
            for node in self._nodes
            for x in filter(orders_floats, node.outputs)
            if any(y in self._pasts or y.op is ops.stop_gradient for y in x.inputs)
        }
        masks = {x.outputs[0] for x in self._nodes if x.op is ops.cast and x.inputs[0] in tests}
        choices, known = {*filter(is_spelled_out, kinks)}, tests | masks
        users = (x for x in self._nodes if not known.isdisjoint(x.inputs))
        return all(x in choices or not masks.isdisjoint(x.outputs) for x in users)


def _members(bits: int) -> list[int]:
    return [i for i in range(bits.bit_length()) if bits >> i & 1]


def _is_tangled(kink: Node, past: _Past, crowded: int) -> bool:
    """`past` is that of what it compares, and the inputs in `crowded` reach several kinks."""
    has_weights, has_company = bool(past.weights & ~past.spent), bool(past.sources & crowded)
    if is_spelled_out(kink):  # One product alone cannot move all its results to the same side.
        is_layer = has_weights and past.sources.bit_count() > 1
        return not is_layer and bool(past.kinked or past.shared or has_company)
    return not has_weights and bool(past.kinked or (has_company and kink.op is ops.reduce))
