"""Computing once what does not change: between the trips of a loop, or between calls."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rlx import ir
from rlx.ir import Constant, Graph, Input, Node, Param, Value, ops
from rlx.ir.builder import root_scope
from rlx.passes.axes import is_padding_filled
from rlx.passes.dead_code import eliminate_dead_code
from rlx.passes.rewrite import Replacement, reemit, reemit_while, rewrites, split_operands

#: These cost nothing where their result is used, so storing that would only add a copy.
_FREE = (ops.iota, ops.broadcast, ops.reshape, ops.permute, ops.window, ops.stop_gradient)


class _Invariants:
    """The values that follow from some fixed ones, and which of them are worth storing."""

    def __init__(self, fixed: Iterable[Value]) -> None:
        #: The bytes that computing each value reads from what is stored.
        self.reads = {x: x.type.nbytes for x in fixed}

    def covers(self, node: Node, inputs: Sequence[Value], *, certain: bool) -> bool:
        """Unless the node is `certain` to run, it may hold no loop, as that might never end."""
        if not all(x in self.reads or isinstance(x, Constant) for x in inputs) or node.has_effects:
            return False
        inner = (inner for graph in node.subgraphs.values() for inner in graph.walk())
        return certain or all(x.op is not ops.while_ for x in (node, *inner))

    def reading(self, inputs: Sequence[Value]) -> int:
        return sum(self.reads.get(x, x.type.nbytes) for x in set(inputs))

    def is_worth_storing(self, node: Node, inputs: Sequence[Value]) -> bool:
        if all(x.type.size == 1 for x in node.outputs):
            return node.op not in _FREE or not node.outputs[0].shape
        if is_padding_filled(node.outputs[0]):
            return False  # Beside its users, it tells them where their work ends.
        size = sum(x.type.nbytes for x in node.outputs)
        # A scan fuses with nothing that reads it, so its result is stored in any case.
        return node.op is ops.scan or (node.op not in _FREE and size <= self.reading(inputs))

    def add(self, results: Iterable[Value], inputs: Sequence[Value], stored: bool) -> None:
        for x in results:
            self.reads[x] = x.type.nbytes if stored else min(x.type.nbytes, self.reading(inputs))


@rewrites(ops.while_)
def hoist_invariants(limit: Value, go: Value, *operands: Value, body: Graph) -> Replacement:
    # Rules leave what they have only tried behind, and would try it anew after each hoisting.
    body = eliminate_dead_code(body)
    invariants, stored = _Invariants(body.inputs[len(body.outputs) :]), {}
    for node in body.nodes:
        if invariants.covers(node, node.inputs, certain=False):
            stored[node] = invariants.is_worth_storing(node, node.inputs)
            invariants.add(node.outputs, node.inputs, stored[node])
    return _hoisted(limit, go, operands, body, stored)


@rewrites(ops.while_)
def hoist_transposes(limit: Value, go: Value, *operands: Value, body: Graph) -> Replacement:
    """The `w.T` of `x @ w.T`, for a backend that would rearrange it for each product."""
    captured = body.inputs[len(body.outputs) :]
    factors = (node.inputs[1].node for node in body.nodes if node.op is ops.matmul)
    found = [x for x in factors if x and x.op is ops.permute and x.inputs[0] in captured]
    return _hoisted(limit, go, operands, body, dict.fromkeys(found, True))


def _hoisted(
    limit: Value, go: Value, operands: Sequence[Value], body: Graph, stored: Mapping[Node, bool]
) -> Replacement:
    """The loop after the nodes of `stored`. Its body repeats those that are not marked."""
    if not any(stored.values()):
        return None
    captures = split_operands(operands, body)[1]
    outside: dict[Value, Value] = dict(zip(body.inputs[len(body.outputs) :], captures))
    for node in stored:
        with ir.at(node.source):
            results = ir.copy_node(node, [outside.get(x, x) for x in node.inputs])
        outside.update(zip(node.outputs, results))

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        return (
            [outside[x] for x in node.outputs] if stored.get(node) else ir.copy_node(node, inputs)
        )

    return reemit_while(limit, go, operands, body, visit)


@dataclass(frozen=True)
class ParamSplit:
    """A graph in two parts: `prepare` runs when a parameter changes, and `main` on every call."""

    #: From the parameters in `prepare_params` to the boundary values.
    prepare: Graph
    #: Takes the graph's inputs, less the parameters that it has no use for, then the boundary.
    main: Graph
    #: The names of the inputs of `main` that the outputs of `prepare` bind to, in order.
    boundary: tuple[str, ...]
    prepare_params: tuple[str, ...]
    main_params: tuple[str, ...]
    #: The positions, among the graph's inputs, of the inputs that each part takes from there.
    prepare_positions: tuple[int, ...]
    main_positions: tuple[int, ...]


def split_param_invariant(graph: Graph, fixed: Collection[int] | None = None) -> ParamSplit | None:
    """Split off what depends only on parameters and constants, or return None if nothing does.

    What would take more memory than the parameters that it reads stays where it is. `fixed` gives
    the positions of the inputs to treat as parameters, in place of every `Param`.
    """
    if fixed is None:
        fixed = [i for i, x in enumerate(graph.inputs) if isinstance(x, Param)]
    splitter = _Splitter(graph, sorted(fixed))
    with splitter.main:
        outputs = ir.inline(graph, splitter.arguments, splitter.visit)
    main = eliminate_dead_code(splitter.main.close(outputs, name=graph.name))
    needed, count = _used(main), len(graph.inputs)
    boundary = [x for x in main.inputs[count:] if x in needed]
    if not boundary:
        return None
    taken = {x.name for x in graph.inputs}
    names = (name for i in itertools.count() if (name := f"prepared_{i}") not in taken)
    for x in boundary:
        x.name = next(names)
    prepare = eliminate_dead_code(splitter.prepare.close([splitter.twins[x] for x in boundary]))
    needed |= _used(prepare)
    read = {i: x for i, x in zip(sorted(fixed), prepare.inputs) if x in needed}
    kept = {i: x for i, x in enumerate(main.inputs[:count]) if x in needed or i not in fixed}
    return ParamSplit(
        prepare=Graph(tuple(read.values()), prepare.nodes, prepare.outputs, "prepare"),
        main=Graph((*kept.values(), *boundary), main.nodes, main.outputs, graph.name),
        boundary=tuple(x.name for x in boundary),
        prepare_params=tuple(x.name for x in read.values()),
        main_params=tuple(x.name for x in kept.values() if isinstance(x, Param)),
        prepare_positions=tuple(read),
        main_positions=tuple(kept),
    )


def _used(graph: Graph) -> set[Value]:
    return {*graph.outputs, *(x for node in graph.nodes for x in node.inputs)}


class _Splitter:
    """Builds both parts at once. Each invariant value of `main` has a twin in `prepare`."""

    def __init__(self, graph: Graph, fixed: Sequence[int]) -> None:
        self.main, self.prepare = root_scope(), root_scope()
        self.top_level = set(graph.nodes)
        self.arguments = [*map(self.main.input_like, graph.inputs)]
        params: list[Input] = [self.arguments[i] for i in fixed]
        self.twins: dict[Value, Value] = {x: self.prepare.input_like(x) for x in params}
        self.invariants = _Invariants(params)
        self.stored: dict[Value, Value] = {}

    def visit(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if not self.invariants.covers(node, inputs, certain=node in self.top_level):
            return reemit(node, inputs, self.visit)
        with self.prepare:
            twins = ir.copy_node(node, [self.twins.get(x, x) for x in inputs])
        stored = self.invariants.is_worth_storing(node, inputs)
        results = (
            list(map(self.boundary_for, twins)) if stored else reemit(node, inputs, self.visit)
        )
        self.invariants.add(results, inputs, stored)
        self.twins.update(zip(results, twins))
        return results

    def boundary_for(self, twin: Value) -> Value:
        if twin not in self.stored:
            self.stored[twin] = self.main.input(twin.type)
        return self.stored[twin]
