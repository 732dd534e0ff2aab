"""Reshaping a graph for XLA on a CPU, where a loop of small steps should be one native function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rlx import ir
from rlx.ir import Graph, Node, Op, Value, ops
from rlx.ir.builder import current_scope
from rlx.ir.types import HALVES
from rlx.lower.xla import elementary, host, reductions
from rlx.lower.xla.bits import carry_as_bits
from rlx.lower.xla.branches import branch_in_place
from rlx.lower.xla.fences import LEAST_SIZE
from rlx.lower.xla.ragged import loop_to_lengths
from rlx.lower.xla.reshaped import write_through_reshapes
from rlx.passes import inline_calls, optimize, resolve_duplicates, split_complex
from rlx.passes.axes import source_axes, underneath
from rlx.passes.rewrite import Replacement, reemit, rewrite, rewrites, rewrites_any
from rlx.passes.views import merge_reshapes

#: From this many products on, a library multiplies two matrices faster than a plain loop.
_LIBRARY_PRODUCT = 1 << 12
#: A body of so few nodes, run so many times, is worth compiling more than once.
_SHORT_BODY, _MANY_TRIPS = 100, 8


def tune_for_cpu(graph: Graph) -> Graph:
    """An equivalent graph for `CpuLowering`."""
    tuned = _with_products_in_passing(loop_to_lengths(split_complex(inline_calls(graph))))
    tuned = carry_as_bits(tuned)
    for rules in (
        (*elementary.RULES, _scan_in_order, _sort_directly, write_through_reshapes),
        (_spell_out_small_loop,),
        (reductions.arrange, branch_in_place),
    ):
        if any(rule.applies(op) for op in {node.op for node in tuned.walk()} for rule in rules):
            tuned = rewrite(tuned, rules)
    tuned = resolve_duplicates(tuned)
    if any(map(_regroups, (x for node in tuned.walk() for x in node.outputs))):
        tuned = rewrite(tuned, [_compute_before_reshaping, merge_reshapes], repeat=True)
    return graph if tuned is graph else optimize(tuned)


def _work(node: Node) -> int:
    """How many elements a step touches."""
    if node.op is ops.matmul:
        return node.inputs[0].type.size * node.outputs[0].shape[-1]
    if node.op in (ops.update, ops.scatter):
        return node.inputs[1].type.size
    if node.op is ops.reduce:
        return node.inputs[0].type.size
    return 0 if node.subgraphs or node.op is ops.reshape else node.outputs[0].type.size


def _is_small(node: Node) -> bool:
    if node.op.library or node.op in (ops.print_, ops.call, ops.argsort, ops.scan):
        return False
    if host.is_slow_function(node):
        return False
    has_matrices = node.op is ops.matmul and 1 not in node.outputs[0].shape[-2:]
    return _work(node) < (_LIBRARY_PRODUCT if has_matrices else reductions.SMALL_STEP)


def is_native(loop: Node) -> bool:
    """Whether a While of a tuned graph can and should be compiled as one function."""
    nodes = loop.attrs["body"].walk()
    return all(node.op not in (ops.matmul, ops.scatter) and _is_small(node) for node in nodes)


def needs_second_buffer(loop: Node) -> bool:
    """Whether a simple, counted loop computes large arrays that cannot replace what it reads."""
    body, limit = loop.attrs["body"], loop.inputs[0]
    if not (ir.is_counted(loop) and isinstance(limit, ir.Constant) and limit.array >= _MANY_TRIPS):
        return False
    if len(body.nodes) > _SHORT_BODY or any(node.subgraphs for node in body.nodes):
        return False
    pairs = zip(body.inputs[1:], body.outputs[1:])
    anew = {x for x, y in pairs if y.op and y.op.pointwise and y.type.size >= reductions.SMALL_STEP}
    # A fence takes care of small windows.
    views = (node for node in body.nodes if node.op in (ops.window, ops.permute))
    moved = (x.inputs[0] for x in views if _work(x) * LEAST_SIZE > x.inputs[0].type.size)
    return len(anew) > 1 or not anew.isdisjoint(moved)


@rewrites(ops.while_)
def _spell_out_small_loop(*operands: Value, body: Graph) -> Replacement:
    """Products and scatters are library calls too, unless they are written as simpler ops."""
    if not all(map(_is_small, body.walk())):
        return None
    rules = rewrites(ops.matmul)(reductions.multiply_and_sum), _store_one_by_one
    return ops.while_.bind(*operands, body=rewrite(body, rules))


def _with_products_in_passing(graph: Graph) -> Graph:
    stored = set(graph.outputs)

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        is_free = node.op is ops.matmul and stored.isdisjoint(node.inputs)
        found = is_free and _multiply_in_passing(*inputs, **node.attrs)
        return [found] if found else reemit(node, inputs, visit)

    if not any(x.op is ops.matmul and _work(x) >= reductions.SMALL_STEP for x in graph.walk()):
        return graph
    return ir.build(lambda *inputs: ir.inline(graph, inputs, visit), graph.inputs, graph.name)


def _multiply_in_passing(a: Value, b: Value, **attrs: Any) -> Value | None:
    """A product with a vector goes to a library only once, and only if its matrix is in memory."""
    matrix = a if b.shape[-1] == 1 else b if a.shape[-2] == 1 else None
    if matrix is None or matrix.type.size < reductions.SMALL_STEP:
        return None
    is_turned = matrix.op is ops.permute and matrix.attrs["axes"][-1] == matrix.ndim - 2
    source = matrix.inputs[0] if is_turned else matrix
    is_computed = source.dtype in HALVES or (source.op and source.op.pointwise)
    if source.scope is current_scope() and not is_computed:
        return None
    if not is_turned:
        return reductions.multiply_and_sum(a, b, **attrs)
    turned = (ir.move_axis(x, -1, -2) for x in (b, a))
    return ir.move_axis(reductions.multiply_and_sum(*turned, **attrs), -1, -2)


@rewrites(ops.scatter)
def _store_one_by_one(x: Value, new: Value, *indices: Value, combine: Op | None, **_: Any) -> Value:
    count, rest = indices[0].type.size, x.shape[len(indices) :]
    rows = ir.reshape_to(new, (count, *rest))
    places = [ir.reshape_to(index, (count,)) for index in indices]
    block, how = (1,) * len(indices) + rest, {"steps": (1,) * x.ndim, "overhang": True}

    def store(trip: Value, x: Value) -> Sequence[Value]:
        starts = [ir.reshape_to(ir.slice_axis(place, 0, trip, 1), ()) for place in places]
        starts += [ir.index(0)] * len(rest)
        row = ir.reshape_to(ir.slice_axis(rows, 0, trip, 1), block)
        row = combine(ops.window(x, *starts, shape=block, **how), row) if combine else row
        return [ops.update(x, row, *starts, **how)]

    return ir.repeat(count, store, [x])[0] if count else x


@rewrites(ops.scan)
def _scan_in_order(x: Value, *, combine: Op, axis: int) -> Replacement:
    """XLA scans by a tree, which takes several passes. A long scan of scalars is left to NumPy."""
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    if not x.type.size:
        return x
    if shape[2] == 1 and shape[1] >= host.MANY_ELEMENTS and x.dtype not in HALVES:
        return None
    source = ir.reshape_to(reductions.widened(x), shape)
    block, how = (1, 1, shape[2]), {"steps": (1, 1, 1), "overhang": False}

    def line(i: Value, out: Value) -> Sequence[Value]:
        def step(j: Value, out: Value, total: Value) -> Sequence[Value]:
            total = combine(total, ops.window(source, i, j, ir.index(0), shape=block, **how))
            return ops.update(out, total, i, j, ir.index(0), **how), total

        neutral = ops.identity(combine, source.dtype)
        first = ir.full(ir.Type(source.dtype, block), -neutral if combine is ops.add else neutral)
        return ir.repeat(shape[1], step, [out, first])[:1]

    (out,) = ir.repeat(shape[0], line, [ir.zeros(source.type)])
    return ir.astype(ir.reshape_to(out, x.shape), x.dtype)


def _sorted_axis(x: Value, indices: Sequence[Value]) -> int | None:
    """The axis along which `x[*indices]` is `x` in the order of its own `argsort`."""
    if len(indices) != x.ndim or indices[0].shape != x.shape:
        return None
    long = [axis for axis, size in enumerate(x.shape) if size > 1]
    moved = [axis for axis in long if underneath(indices[axis], axis)[0].op is not ops.iota]
    if len(moved) != 1 or any(ir.uniform(indices[a]) != 0 for a in range(x.ndim) if a not in long):
        return None
    order, last = underneath(indices[moved[0]], moved[0])
    if order.op is not ops.argsort or last != order.ndim - 1:
        return None
    for axis in long:
        found, place = underneath(indices[moved[0]], axis)
        if found is not order or underneath(order.inputs[0], place) != underneath(x, axis):
            return None
    return moved[0]


@rewrites(ops.gather)
def _sort_directly(x: Value, *indices: Value) -> Replacement:
    if x.type.size < host.LARGE_SORT or x.dtype in HALVES:
        return None
    if (axis := _sorted_axis(x, indices)) is None:
        return None

    def sort(x: Value) -> list[Value]:
        order = ir.move_axis(ops.argsort(ir.move_axis(x, axis, -1)), -1, axis)
        places = (order if a == axis else ir.positions(x.shape, a) for a in range(x.ndim))
        return [ops.gather(x, *places)]

    return ops.call(x, body=ir.build(sort, [x.type]), tag="sort", axis=axis)


def _regroups(x: Value) -> bool:
    return x.op is ops.reshape and source_axes(x) is None


@rewrites_any(lambda op: op.pointwise)
def _compute_before_reshaping(op: Op, *operands: Value, **attrs: Any) -> Replacement:
    """A reshape in the middle of a fusion keeps XLA from writing its result in place."""
    varying = [x for x in operands if x.op is not ops.broadcast or x.inputs[0].shape]
    if not all(map(_regroups, varying)) or len(shapes := {x.inputs[0].shape for x in varying}) != 1:
        return None
    (shape,) = shapes
    return ir.reshape_to(
        op(*(ir.reshape_to(x, shape) for x in operands), **attrs), varying[0].shape
    )
