"""Finding the kinks whose ties may be *tangled*: no input can undo one without moving another.

The chain rule gives each kink a slope of its own. That is right for kinks that lie side by side and
share their ties evenly. It fails for one that follows another, or that favours a side.

A layer's activations are untangled if it has a bias of its own, which moves them all to one side.
Without one they are tangled where the layer's weights or inputs are zero. But those of a large
model also tie by chance on most steps, as do the keys of a long sort, and that is let pass.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import ml_dtypes

from rlx.ir import Graph, Node, Value, ops
from rlx.ir.types import kind
from rlx.transforms.dependence import FLAT, is_inexact
from rlx.transforms.singular.decisions import Decision
from rlx.transforms.singular.expansion import is_view
from rlx.transforms.singular.kinks import count_of, is_spelled_out, orders_floats, test_of
from rlx.transforms.singular.walks import is_open, reaching

#: These give each element of their operands at most one place.
_REARRANGING = (ops.reshape, ops.permute, ops.window)
#: Two numbers of one scale are equal by chance up to this many times in `1 / eps`.
_LUCK = 8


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
    def own_weights(self) -> int:
        return self.weights & ~self.spent

    @property
    def is_layer(self) -> bool:
        """One product alone cannot move all its results to the same side."""
        return bool(self.own_weights) and self.sources.bit_count() > 1

    @property
    def bias(self) -> int:
        """Those that join a layer after its product."""
        return self.sources & ~self.weights & ~self.spent if self.own_weights else 0

    @property
    def mixed(self) -> _Past:
        return self._replace(shared=self.sources, spent=self.kinked)


def _joined(pasts: Iterable[_Past]) -> _Past:
    return _Past(*(functools.reduce(operator.or_, field) for field in zip(*pasts)))


class Tangles:
    """The kinks and decisions between the `varied` inputs of a graph and its `wanted` outputs."""

    def __init__(self, graph: Graph, varied: Sequence[bool], wanted: Sequence[bool]) -> None:
        self._pasts: dict[Value, _Past] = {
            x: _Past(1 << i) for i, x in enumerate(graph.inputs) if varied[i]
        }
        self._nodes: dict[Node, None] = {}
        self._follow(graph)
        #: The values that have a part in the derivative.
        self.needed = reaching(graph, wanted)
        used = reaching(graph, wanted, smooth=False)
        #: The steps that can follow a direction, but have no slope of their own.
        self.decisions = self._decisions(graph, used)
        kinks = {
            node: past
            for node in self._nodes
            if node.outputs and node.outputs[0] in (used if self.decisions else self.needed)
            if (test := test_of(node.outputs[0])) and test.node not in self.decisions
            if (past := self._of(test.inputs)).sources
        }
        found = {node: past for node, past in kinks.items() if node.outputs[0] in self.needed}
        for node, decision in self.decisions.items():
            found[node] = self._of(node.inputs[i] for i in decision.compared)
        crowded = _repeated(past.sources for past in found.values())
        contested = _repeated(past.bias for past in found.values())
        #: For each tangled step, how many ties it is taken to have by chance.
        self.tangled: dict[Node, int] = {}
        for node, past in found.items():
            is_activation = node.op.pointwise and node.op is not ops.equal
            has_bias = past.bias if is_activation else past.bias & ~contested
            if not has_bias and _is_tangled(node, past, crowded):
                chances = self.decisions[node].chances if node in self.decisions else 0
                size = node.outputs[0].type.size if past.is_layer else 0
                self.tangled[node] = _by_chance(node, max(chances, size))
        #: The tangled kinks, and the others that can follow a direction.
        self.kinks = {
            node
            for node in kinks
            if node in self.tangled or self.decisions or not _favours_a_side(node)
        }

    def beyond_chance(self, node: Node, ties: Value) -> Value:
        """The `ties` of a tangled step, or none if they are as few as chance would give."""
        return ties & (count_of(ties) > most) if (most := self.tangled[node]) else ties

    def is_varied(self, x: Value) -> bool:
        return x in self._pasts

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
            elif node.op not in (*FLAT, ops.host):
                for x in node.outputs:
                    self._learn(x, self._after(node, x))

    def _after(self, node: Node, x: Value) -> _Past:
        past, compared = self._of(node.inputs), self._compared(x)
        inner = (y for graph in node.subgraphs.values() for y in graph.walk())
        if any(y.op is ops.matmul for y in (node, *inner)):
            return past.mixed._replace(weights=past.sources)
        if compared.sources and past.sources:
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

    def _decisions(self, graph: Graph, used: set[Value]) -> dict[Node, Decision]:
        """If comparisons decide nothing but kinks, they are all left to those."""
        nodes = [node for node in self._nodes if not used.isdisjoint(node.outputs)]
        found = {x: y for x in nodes if self._of(x.inputs).sources and (y := Decision.of(x))}
        graphs = (graph, *(x for node in nodes for x in node.subgraphs.values()))
        deciding = {x for inner in graphs for x in inner.outputs}
        for node in reversed(nodes):
            out = node.outputs[0]
            is_mask = node.op is ops.cast and kind(out.dtype) == "f" and out not in deciding
            if not is_mask:
                test = test_of(out) if is_spelled_out(node) and out in self._pasts else None
                deciding.update(x for x in node.inputs if test not in (x, *x.inputs))
        tests = {x.outputs[0] for x in found if orders_floats(x.outputs[0])}
        if deciding.isdisjoint(tests):
            return {x: y for x, y in found.items() if x.outputs[0] not in tests}
        return found


def _repeated(sets: Iterable[int]) -> int:
    """The members of more than one of some sets of bits."""
    seen = again = 0
    for bits in sets:
        seen, again = seen | bits, again | (seen & bits)
    return again


def _favours_a_side(node: Node) -> bool:
    """Whether the chain rule sends all of a tie one way, where other kinks share it evenly."""
    return node.op is ops.scan or test_of(node.outputs[0]) is not node.outputs[0]


def _is_tangled(node: Node, past: _Past, crowded: int) -> bool:
    """`past` is that of what it compares, and the inputs in `crowded` reach several such steps."""
    has_company = bool(past.sources & crowded)
    if _favours_a_side(node):
        return bool(past.kinked or past.shared or has_company)
    if node.op.pointwise:
        return bool(past.kinked)
    # Pooling ties wherever an image is flat, in elements that move together.
    is_pooling = past.is_layer or (past.own_weights and past.kinked)
    return not is_pooling and bool(past.kinked or has_company)


def _by_chance(node: Node, chances: int) -> int:
    """How many ties rounding alone may well give, in that many chances."""
    dtype = next(x.dtype for x in node.inputs if kind(x.dtype) == "f")
    return int(chances * _LUCK * float(ml_dtypes.finfo(dtype).eps))
