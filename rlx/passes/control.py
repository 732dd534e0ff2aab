"""Simplifying Ifs and Whiles."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rlx import ir
from rlx.ir import Constant, Graph, Node, Type, Value, integers, ops
from rlx.ir.types import INT64
from rlx.passes.invariants import hoist_invariants
from rlx.passes.rewrite import Replacement, reemit, reemit_if, rewrites, split_operands

#: Running this many ops on this many elements costs less than branching around them.
_TINY_NODES, _TINY_ELEMENTS = 48, 16
#: An inner loop this short would keep the one around it out of vector lanes, so it is unrolled.
#: That takes a small body, or a product of many short ranges would be unrolled whole.
_UNROLLED_COLUMNS, _UNROLLED_NODES = 4, 64
_CHEAP = (ops.broadcast, ops.reshape, ops.permute, ops.window, ops.gather, ops.iota)
_SLIGHT = {*ops.COMBINERS, ops.subtract, ops.negative, ops.absolute, ops.invert, ops.where}
_SLIGHT |= {ops.less, ops.less_equal, ops.equal, ops.not_equal}
_SLIGHT |= {ops.cast, ops.bitcast, ops.left_shift, ops.right_shift}


@rewrites(ops.if_)
def take_known_branch(
    predicate: Value, *operands: Value, then: Graph, otherwise: Graph
) -> Replacement:
    if (known := ir.uniform(predicate)) is not None:
        return ir.inline(then if known else otherwise, operands)
    return None


def _is_generated(x: Value) -> bool:
    """Whether `x` costs nothing to make again, so that capturing it would only waste memory."""
    return x.op in (ops.broadcast, ops.iota) or (x.op is ops.reshape and _is_generated(x.inputs[0]))


def _regenerate(x: Value) -> Value:
    if x.node is None or not _is_generated(x):
        return x
    return ir.copy_node(x.node, [_regenerate(operand) for operand in x.inputs])[0]


@rewrites(ops.if_)
def move_into_branches(
    predicate: Value, *operands: Value, then: Graph, otherwise: Graph
) -> Replacement:
    """Each branch knows the predicate, and makes its own broadcasts."""
    if not any(x is predicate or _is_generated(x) for x in operands):
        return None

    def branch(graph: Graph, truth: Value) -> list[Value]:
        return ir.inline(graph, [truth if x is predicate else _regenerate(x) for x in operands])

    return ir.cond(predicate, lambda: branch(then, ir.TRUE), lambda: branch(otherwise, ir.FALSE))


def _is_tiny(x: Value) -> bool:
    return x.type.size <= _TINY_ELEMENTS


def _is_tiny_write(x: Value) -> bool:
    return x.op is ops.update and not _is_tiny(x) and _is_tiny(x.inputs[1])


def _written_input(graph: Graph, x: Value) -> int | None:
    """The position of the input that becomes `x` after some tiny writes."""
    while _is_tiny_write(x):
        x = x.inputs[0]
    return graph.inputs.index(x) if isinstance(x, ir.Input) else None


def _is_cheap(node: Node) -> bool:
    if node.op is ops.update:
        return _is_tiny(node.inputs[1])
    return (node.op.pointwise or node.op in _CHEAP) and _is_tiny(node.outputs[0])


def _write_only_if(taken: Value, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    if not _is_tiny_write(node.outputs[0]):
        return ir.copy_node(node, inputs)
    x, new, *starts = inputs
    old = ops.window(x, *starts, shape=new.shape, **node.attrs)
    return ir.copy_node(node, [x, ops.where(taken, new, old), *starts])


@rewrites(ops.if_)
def run_both_tiny_branches(*operands: Value, then: Graph, otherwise: Graph) -> Replacement:
    """Results are selected. A large array passes through both branches, whose writes are masked."""
    return _run_both(*operands, then=then, otherwise=otherwise)


@rewrites(ops.if_)
def run_both_slight_branches(*operands: Value, then: Graph, otherwise: Graph) -> Replacement:
    """The same for a CPU, on which a branch costs less than a division or a function does."""
    nodes = (*then.nodes, *otherwise.nodes)
    is_slight = all(node.op in _SLIGHT or not node.op.pointwise for node in nodes)
    return _run_both(*operands, then=then, otherwise=otherwise) if is_slight else None


def _run_both(predicate: Value, *operands: Value, then: Graph, otherwise: Graph) -> Replacement:
    nodes = (*then.nodes, *otherwise.nodes)
    if len(nodes) > _TINY_NODES or not all(map(_is_cheap, nodes)):
        return None
    written: dict[int, int] = {}
    for result, (a, b) in enumerate(zip(then.outputs, otherwise.outputs)):
        if not _is_tiny(a):
            position = _written_input(then, a)
            if position is None or position in written or position != _written_input(otherwise, b):
                return None
            written[position] = result
    first = ir.inline(then, operands, functools.partial(_write_only_if, predicate))
    after = [first[written[i]] if i in written else x for i, x in enumerate(operands)]
    second = ir.inline(otherwise, after, functools.partial(_write_only_if, ~predicate))
    return [ops.where(predicate, a, b) if _is_tiny(a) else b for a, b in zip(first, second)]


@rewrites(ops.if_)
def pass_around_branches(
    predicate: Value, *operands: Value, then: Graph, otherwise: Graph
) -> Replacement:
    """A result that neither branch computes is chosen outside the If."""

    def given(graph: Graph) -> list[Value | None]:
        outside: dict[Value, Value] = dict(zip(graph.inputs, operands))
        return [None if x.node else outside.get(x, x) for x in graph.outputs]

    chosen = {
        i: ops.where(predicate, a, b)
        for i, (a, b) in enumerate(zip(given(then), given(otherwise)))
        if a and b and (a is b or _is_tiny(a))
    }
    if not chosen:
        return None
    branches = [
        Graph(
            graph.inputs,
            graph.nodes,
            tuple(x for i, x in enumerate(graph.outputs) if i not in chosen),
        )
        for graph in (then, otherwise)
    ]
    rest = iter(reemit_if(predicate, operands, branches))
    return [chosen.get(i) or next(rest) for i in range(len(then.outputs))]


@rewrites(ops.while_)
def drop_short_loop(limit: Value, go: Value, *operands: Value, body: Graph) -> Replacement:
    least, greatest = integers.bounds(limit)
    if greatest <= 0 or ir.uniform(go) == 0:
        return split_operands(operands, body)[0]
    if least == greatest == 1 and ir.uniform(go):
        return ir.inline(body, [ir.index(0), *operands])[1:]
    return None


@rewrites(ops.while_)
def shed_operands(limit: Value, go: Value, *operands: Value, body: Graph) -> Replacement:
    """A carry that never changes becomes a capture, and the body makes its own broadcasts."""
    carries, captures = split_operands(operands, body)
    outside: dict[Value, Value] = dict(zip(body.inputs[len(body.outputs) :], captures))
    changing = [
        i
        for i, (before, after) in enumerate(zip(body.inputs[1:], body.outputs[1:]))
        if after is not before and outside.get(after, after) is not carries[i]
    ]
    if len(changing) == len(carries) and not any(map(_is_generated, captures)):
        return None

    def step(trip: Value, *values: Value) -> list[Value]:
        given = dict(zip(changing, values))
        inputs = (given.get(i) or _regenerate(x) for i, x in enumerate(operands))
        go, *results = ir.inline(body, [integers.assume_trip(trip, limit), *inputs])
        return [go, *(results[i] for i in changing)]

    last = dict(zip(changing, ir.loop(step, [carries[i] for i in changing], limit=limit, go=go)))
    return [last.get(i, x) for i, x in enumerate(carries)]


@rewrites(ops.while_)
def count_by_trips(limit: Value, go: Value, *operands: Value, body: Graph) -> Replacement:
    """A carry that rises steadily, as a list's length does, ties no trip to the one before."""
    carries = split_operands(operands, body)[0]
    steps = {
        i: form.offset
        for i, (before, after) in enumerate(zip(body.inputs[1:], body.outputs[1:]))
        if after.type == Type(INT64) and (form := integers.affine(after)).terms == {before: 1}
    }
    if not (any(steps.values()) and ir.uniform(go) and ir.uniform(body.outputs[0])):
        return None
    others = [i for i in range(len(carries)) if i not in steps]

    def after(trips: Value | int, values: Sequence[Value]) -> list[Value]:
        found = dict(zip(others, values))
        found |= {
            i: ir.index(integers.linear((1, carries[i]), (x, trips))) for i, x in steps.items()
        }
        return [found.get(i, x) for i, x in enumerate(operands)]

    def step(trip: Value, *values: Value) -> list[Value]:
        go, *results = ir.inline(body, [integers.assume_trip(trip, limit), *after(trip, values)])
        return [go, *(results[i] for i in others)]

    last = ir.loop(step, [carries[i] for i in others], limit=limit, go=go)
    return after(integers.clamp(limit, 0, None), last)[: len(carries)]


def _rows(limit: Value, columns: Value, divisions: Sequence[Node]) -> Value | None:
    """How many rows of `columns` trips there are, if they are surely whole."""
    if isinstance(columns, Constant) and len(divisions) < 2:
        return None  # A lone `i % 10` marks every tenth trip, and is no place in a grid.
    if limit.op is ops.multiply and any(integers.same(x, columns) for x in limit.inputs):
        rows = limit.inputs[integers.same(limit.inputs[0], columns)]
    elif isinstance(limit, Constant) and isinstance(columns, Constant) and columns.array > 1:
        if limit.array % columns.array:
            return None
        rows = ir.index(int(limit.array // columns.array))
    else:
        return None
    ends = [*integers.bounds(rows), *integers.bounds(columns)]
    return rows if 0 <= min(ends) <= max(ends) < 1 << 31 else None


@rewrites(ops.while_)
def split_trips(limit: Value, go: Value, *operands: Value, body: Graph) -> Replacement:
    """A loop over `n * m` that divides its trip by `m`, as `np.ndindex` does, becomes two loops."""
    if not (ir.uniform(go) and ir.uniform(body.outputs[0])):
        return None
    carries, captures = split_operands(operands, body)
    outside: dict[Value, Value] = dict(zip(body.inputs[len(body.outputs) :], captures))
    divisions: dict[Value, list[Node]] = {}
    for node in body.nodes:
        if node.op in (ops.floor_divide, ops.remainder) and node.inputs[0] is body.inputs[0]:
            divisions.setdefault(outside.get(node.inputs[1], node.inputs[1]), []).append(node)
    grids = ((_rows(limit, x, nodes), x) for x, nodes in divisions.items())
    rows, columns = next((grid for grid in grids if grid[0] is not None), (None, limit))
    if rows is None:
        return None
    is_short = isinstance(columns, Constant) and columns.array <= _UNROLLED_COLUMNS
    if is_short and len(list(body.walk())) > _UNROLLED_NODES:
        return None

    def row(i: Value, *values: Value) -> Sequence[Value]:
        integers.assume_trip(i, rows)

        def step(j: Value, *values: Value) -> Sequence[Value]:
            def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
                if node not in divisions[columns]:
                    return reemit(node, inputs, visit)
                return [i if node.op is ops.floor_divide else j]

            return ir.inline(body, [i * columns + j, *values, *captures], visit)[1:]

        if is_short:
            for j in range(integers.bounds(columns)[1]):
                values = (*step(ir.index(j), *values),)
            return values
        return ir.repeat(columns, lambda j, *x: step(integers.assume_trip(j, columns), *x), values)

    return ir.repeat(rows, row, carries)


@rewrites(ops.host)
def drop_disabled_effect(
    enabled: Value, *values: Value, call: object, types: Sequence[ir.Type]
) -> Replacement:
    return [*map(ir.zeros, types)] if enabled is ir.FALSE else None


RULES = (
    drop_disabled_effect,
    take_known_branch,
    move_into_branches,
    pass_around_branches,
    run_both_tiny_branches,
    drop_short_loop,
    shed_operands,
    count_by_trips,
    split_trips,
    hoist_invariants,
)
