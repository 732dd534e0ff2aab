"""Deciding comparisons by the range that an integer keeps through all the trips of a loop.

That removes the index and overflow checks from a bisection, or from `while i < n: x[i]; i += 1`.
A range grows from the first value until no trip leaves it (Cousot and Cousot, 1977).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rlx import ir
from rlx.ir import Graph, Node, Type, Value, integers, ops
from rlx.ir.integers import Bounds
from rlx.ir.types import BOOL, INT64
from rlx.passes.algebra import COMPARISONS, sure_answer
from rlx.passes.rewrite import reemit

#: After this many rounds, an end that still moves is given up.
MAX_ROUNDS = 6

_INTEGER, _ANY = Type(INT64), (-1 << 63, (1 << 63) - 1)


def without_idle_comparisons(graph: Graph) -> Graph:
    """`graph` itself, if there are none."""
    loops = (x for x in graph.walk() if x.op is ops.while_)
    if not any(y.type == _INTEGER for x in loops for y in x.outputs):
        return graph
    answers: dict[Node, bool] = {}
    _Ranges(answers).follow(graph, [*map(integers.bounds, filter(_is_integer, graph.inputs))])
    if not answers:
        return graph

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node in answers:
            return [ir.constant(answers[node], BOOL)]
        return reemit(node, inputs, visit)

    return ir.build(lambda *inputs: ir.inline(graph, inputs, visit), graph.inputs, graph.name)


def _is_integer(x: Value) -> bool:
    return x.type == _INTEGER


def _hull(a: Bounds, b: Bounds) -> Bounds:
    return min(a[0], b[0]), max(a[1], b[1])


class _Ranges(dict[Value, Bounds]):
    """Without `answers` to fill, the ranges are only on trial, and inner loops are not entered."""

    def __init__(self, answers: dict[Node, bool] | None) -> None:
        self.answers = answers

    def __missing__(self, x: Value) -> Bounds:
        return integers.bounds(x)

    def of(self, values: Sequence[Value]) -> list[Bounds]:
        return [self[x] for x in values if _is_integer(x)]

    def follow(self, graph: Graph, inputs: Sequence[Bounds]) -> list[Bounds]:
        """From the ranges of the integers among the inputs, those among the outputs."""
        self.update(zip(filter(_is_integer, graph.inputs), inputs, strict=True))
        for node in graph.nodes:
            results = [*filter(_is_integer, node.outputs)]
            if node.op is ops.if_:
                arms = (self.follow(x, self.of(node.inputs)) for x in node.subgraphs.values())
                self.update(zip(results, map(_hull, *arms)))
            elif node.op is ops.while_ and self.answers is not None:
                self.update(zip(results, self._loop(node)))
            elif node.op in COMPARISONS and _is_integer(node.inputs[0]):
                self._compare(node)
            elif results and node.op.pointwise and (found := self._derived(results[0])):
                self[results[0]] = found
        return self.of(graph.outputs)

    def _derived(self, x: Value) -> Bounds | None:
        found, (least, greatest) = integers.from_operands(x, self.__getitem__), integers.bounds(x)
        if not found or _hull(found, _ANY) != _ANY:  # It may have wrapped round.
            return None
        return max(found[0], least), min(found[1], greatest)

    def _compare(self, node: Node) -> None:
        if self.answers is None:
            return
        a, b = node.inputs
        gap = integers.exact_bounds(ops.subtract, self[a], self[b])
        if a.op in (ops.add, ops.subtract) and a.inputs[0] is b and self._derived(a):
            gap = integers.exact_bounds(a.op, (0, 0), self[a.inputs[1]])
        if (answer := sure_answer(node.op, gap)) is not None:
            self.answers[node] = answer

    def _loop(self, loop: Node) -> list[Bounds]:
        body, count = loop.attrs["body"], len(loop.outputs)
        trip = 0, max(self[loop.inputs[0]][1] - 1, 0)
        carries, captures = self.of(loop.inputs[2 : 2 + count]), self.of(loop.inputs[2 + count :])
        orders = list(_orders(loop))
        # An end that moves is tried at each number that the loop mentions, and just beyond.
        known = [*carries, *captures, *(self[y] for x in body.nodes for y in _constants(x))]
        marks = sorted({end + step for x in known for end in x for step in (-1, 0, 1)})

        def on_entry() -> list[Bounds]:
            ranges = {x: self[x] for order in orders for x in order[:2]}
            inputs = [*filter(_is_integer, body.inputs)]
            ranges |= zip(inputs, [trip, *carries, *captures])
            for lesser, greater, gap in orders:
                (low, high), (least, greatest) = ranges[lesser], ranges[greater]
                if low + gap <= greatest:
                    ranges[lesser] = low, min(high, greatest - gap)
                    ranges[greater] = max(least, low + gap), greatest
            return [ranges[x] for x in inputs]

        rounds = 0
        while carries:
            following = list(map(_hull, carries, _Ranges(None).follow(body, on_entry())))
            if following == carries:
                break
            rounds += 1
            carries = [
                _widened(*pair, marks if rounds < MAX_ROUNDS else ())
                for pair in zip(carries, following)
            ]
        return list(map(_hull, self.of(loop.inputs[2 : 2 + count]), self.follow(body, on_entry())))


def _constants(node: Node) -> list[Value]:
    return [x for x in node.inputs if isinstance(x, ir.Constant) and _is_integer(x)]


def _widened(old: Bounds, new: Bounds, marks: Sequence[int]) -> Bounds:
    low = max([_ANY[0], *(x for x in marks if x <= new[0])])
    high = min([_ANY[1], *(x for x in marks if x >= new[1])])
    return old[0] if old[0] == new[0] else low, old[1] if old[1] == new[1] else high


def _orders(loop: Node) -> Iterator[tuple[Value, Value, int]]:
    """Each `a + gap <= b` that the loop's test shows of its body's inputs and constants."""
    body = loop.attrs["body"]
    first = dict(zip(body.inputs[1:], loop.inputs[2:]))
    names = {x: x for x in body.inputs[len(body.outputs) :]}
    names |= zip(body.outputs[1:], body.inputs[1:])
    before = {(x.op, *x.inputs) for x in _conjuncts(loop.inputs[1]) if x.node}
    for test in (x for x in _conjuncts(body.outputs[0]) if x.op in (ops.less, ops.less_equal)):
        a, b = (x if isinstance(x, ir.Constant) else names.get(x) for x in test.inputs)
        if a and b and _is_integer(a):
            start, gap = [first.get(x, x) for x in (a, b)], int(test.op is ops.less)
            is_sure = integers.bounds(start[0])[1] + gap <= integers.bounds(start[1])[0]
            if is_sure or (test.op, *start) in before:
                yield a, b, gap


def _conjuncts(test: Value) -> list[Value]:
    found = [test]
    for x in found:
        found += [y for y in x.inputs if y not in found] if x.op is ops.bitwise_and else []
    return found
