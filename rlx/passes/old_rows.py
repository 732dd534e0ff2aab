"""Setting aside the rows of an array that a loop or a branch reads after the array is written.

An item taken from a list is a view of the list's rows. A loop that reads the item while it appends
to the list would need the old rows beside the new, and so a copy of them all.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from rlx import ir
from rlx.ir import Graph, Node, Type, Value, copies, ops
from rlx.passes.rewrite import Replacement, reemit_if, reemit_while, rewrite, rewrites

#: An array with fewer rows costs about as little to copy as the rows that are read.
FEWEST_ROWS = 8


def with_old_rows_aside(graph: Graph) -> Graph:
    """Such a loop or branch captures just the rows, which a backend can read before the write."""
    graphs = [graph, *(x for node in graph.walk() for x in node.subgraphs.values())]
    types = {x.type for each in graphs for x in _outlived(each)}
    if not (types := {x for x in types if x.ndim > 1 and x.shape[0] >= FEWEST_ROWS}):
        return graph

    @rewrites(ops.while_)
    def for_loop(limit: Value, go: Value, *operands: Value, body: Graph) -> Replacement:
        count = len(body.outputs)
        visit = _Rows(types, [body], count, operands[count - 1 :])
        return reemit_while(limit, go, operands, body, visit) if visit.rows else None

    @rewrites(ops.if_)
    def for_branch(predicate: Value, *operands: Value, **arms: Graph) -> Replacement:
        both = arms["then"], arms["otherwise"]
        visit = _Rows(types, both, 0, operands)
        return reemit_if(predicate, operands, both, visit) if visit.rows else None

    return rewrite(graph, [for_loop, for_branch])


def _outlived(graph: Graph) -> Iterator[Value]:
    """The arrays that a subgraph captures once they may have been written over."""
    written: set[Value] = set()
    for node in graph.nodes:
        if node.op is ops.while_:
            first = 2 + len(node.outputs)
            written.update(node.inputs[2:first])
            yield from written.intersection(node.inputs[first:])
        elif node.op is ops.if_:
            yield from written.intersection(node.inputs)
            results = {x.type for x in node.outputs}
            written.update(x for x in node.inputs if x.type in results)
        elif node.op in (ops.update, ops.scatter):
            written.add(node.inputs[0])


class _Rows:
    """Emits the rows that some subgraphs read of their captures, and then visits their nodes."""

    def __init__(
        self, types: set[Type], graphs: Sequence[Graph], first: int, captures: Sequence[Value]
    ) -> None:
        """The inputs of each of the `graphs` are the `captures`, from the position `first` on."""
        self.rows: dict[Node, Value] = {}
        for graph in graphs:
            outside: dict[Value, Value] = dict(zip(graph.inputs[first:], captures))
            for node in graph.nodes:
                is_read = node.op is ops.window and node.outputs[0].shape[:1] == (1,)
                x = outside.get(node.inputs[0]) if is_read else None
                if x and x.type in types and (row := _computed_outside(node.inputs[1], outside)):
                    starts, shape = [ir.index(0)] * (x.ndim - 1), (1, *x.shape[1:])
                    attrs = node.attrs | {"shape": shape, "steps": (1,) * x.ndim}
                    with ir.at(node.source):
                        self.rows[node] = ops.window(x, row, *starts, **attrs)

    def __call__(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node in self.rows:
            inputs = [self.rows[node], ir.index(0), *inputs[2:]]
        return ir.copy_node(node, inputs)


def _computed_outside(x: Value, outside: Mapping[Value, Value]) -> Value | None:
    """A subgraph's number `x`, if arithmetic on its captures gives it."""

    def parents(y: Value) -> Sequence[Value]:
        return y.inputs if y.node and y.node.op.pointwise else ()

    def copied(y: Value) -> Value:
        if y.node and y not in known:
            known[y] = ir.copy_node(y.node, [*map(copied, y.inputs)])[0]
        return known.get(y, y)

    known = dict(outside)
    leaves = (y for y in copies.ancestry(x, parents) if not parents(y))
    return copied(x) if all(y in known or isinstance(y, ir.Constant) for y in leaves) else None
