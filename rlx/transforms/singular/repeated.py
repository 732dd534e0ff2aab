"""Equal eigenvalues or singular values, whose vectors have no derivative though `f(A)` has one.

The derivative of the vectors divides by the gaps between the values. For a result such as
`(v * f(w)) @ v.T`, which does not depend on the choice among the vectors, that is zero over zero.
By l'Hôpital's rule it is the rate at which the result starts to depend on that choice as the values
are moved apart.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from rlx import ir
from rlx.ir import Constant, Graph, Node, Value, ops
from rlx.ir.types import BOOL, kind
from rlx.transforms import factorisations
from rlx.transforms.calls import checkpoint
from rlx.transforms.common import (
    Tangent,
    align_left,
    dense,
    held,
    insert_axes,
    sum_over,
    swap,
    types_of,
)
from rlx.transforms.dependence import is_inexact
from rlx.transforms.effects import without_effects
from rlx.transforms.factorisations import TIE_ROUNDINGS, are_ties, denominators, inverted
from rlx.transforms.forward import push
from rlx.transforms.singular.shadows import Shadow, shadow_of

#: A larger computation on the vectors would take too long to compile three more times.
_MOST_NODES = 400

Values = Sequence[Value]


def has_vectors(node: Node) -> bool:
    return node.op in (ops.eigh, ops.eig, ops.svd) and bool(node.inputs[0].type.size)


def _values_of(node: Node) -> Value:
    return node.outputs[node.op is ops.svd]


def _ties(node: Node, by_largest: bool) -> list[Value]:
    """Which denominators are lost in the rounding of the largest value, or else of their own."""
    values, like = held(_values_of(node)), node.outputs[-1]
    is_square = node.inputs[0].shape[-1] == node.inputs[0].shape[-2]
    count = 1 if node.op is not ops.svd else 2 if is_square and kind(like.dtype) == "f" else 3
    largest = ops.reduce(ops.absolute(values), combine=ops.maximum, axes=(values.ndim - 1,))
    size = align_left(largest, like.ndim) if by_largest else None
    return are_ties(values, like, size)[:count]


def _over_all(combine: ir.Op, x: Value) -> Value:
    return ops.reduce(x, combine=combine, axes=tuple(range(x.ndim)))


def _change(a: Value) -> Value:
    """Zeros that have the derivative of `a`."""
    return a - held(a)


def shadows_of_vectors(node: Node, order: int) -> Iterator[tuple[Value, Shadow]]:
    change = _change(node.inputs[0])
    if kind(change.dtype) == "c":
        change = ops.real(change) + ops.imag(change)
    matrix = (change.ndim - 2, change.ndim - 1)
    zeros = insert_axes(sum_over(shadow_of(change, order), matrix), matrix)
    # Where `with_repeated_values` has declined, tiny values have been told apart by the results.
    tied = functools.reduce(ops.bitwise_or, _ties(node, order > 1 or node.op is ops.eig))
    tied = insert_axes(ops.reduce(tied, combine=ops.bitwise_or, axes=matrix[:1]), matrix[:1])
    row = ops.where(tied, zeros, 0)
    for position, vectors in enumerate(node.outputs):
        if vectors is not _values_of(node):
            is_rows = position == 2
            shape, origin = (*row.shape[:-1], vectors.shape[-1 - is_rows]), [ir.index(0)] * row.ndim
            line = ops.window(row, *origin, shape=shape, steps=(1,) * row.ndim, overhang=True)
            line = ir.broadcast_to(swap(line) if is_rows else line, vectors.shape)
            yield vectors, Shadow(line, jumps=True)


def with_repeated_values(graph: Graph, varied: Sequence[bool]) -> Graph:
    """`graph`, with first derivatives for the results that products of such vectors give."""
    if not any(varied) or not any(map(has_vectors, graph.walk())):
        return graph
    moving: set[Value] = set()
    #: For each factorisation, what follows from it, and how many vectors multiply in each.
    degrees: dict[Node, dict[Value, int]] = {}

    def visit(node: Node, operands: Values) -> Values:
        attrs = node.attrs
        if moving.isdisjoint(operands):
            return ir.copy_node(node, operands)
        if node.attrs.get("tag", "checkpoint") == "checkpoint":
            inner = node.subgraphs.items()
            attrs = attrs | {k: with_repeated_values(x, [True] * len(x.inputs)) for k, x in inner}
        results = list(node.op.bind(*operands, **attrs))
        for source, known in degrees.items():
            if found := [known[x] for x in operands if x in known]:
                multiplies = node.op in (ops.multiply, ops.scale, ops.matmul)
                degree = sum(found) if multiplies else max(found) * (2 if node.subgraphs else 1)
                if degree > 1 and (node.op in (ops.matmul, ops.reduce) or node.subgraphs):
                    results = [_with_limit(source, known, x) for x in results]
                else:
                    known.update(dict.fromkeys(results, degree))
        if has_vectors(node) and node.op is not ops.eig and (copy := results[0].node):
            degrees.setdefault(copy, {x: int(x is not _values_of(copy)) for x in results})
        moving.update(results)
        return results

    def body(*inputs: Value) -> Values:
        moving.update(x for x, flag in zip(inputs, varied) if flag)
        return ir.inline(graph, inputs, visit)

    return ir.build(body, graph.inputs, graph.name)


def _between(source: Node, known: dict[Value, int], result: Value) -> tuple[Graph, list[Value]]:
    """The graph from the outputs of `source` and some other values to `result`, and those."""
    nodes: dict[Node, None] = {}
    pending = [result]
    while pending:
        if (node := pending.pop().node) and node is not source and node not in nodes:
            nodes[node] = None
            pending += [x for x in node.inputs if x in known]
    assert result.scope
    ordered = [node for node in result.scope.nodes if node in nodes]
    given = {x: None for node in ordered for x in node.inputs if x.node not in nodes}
    others = [x for x in given if x.node is not source and not isinstance(x, Constant)]

    def body(*inputs: Value) -> Values:
        new = dict(zip([*source.outputs, *others], inputs))
        for node in ordered:
            with ir.at(node.source):
                new.update(
                    zip(node.outputs, ir.copy_node(node, [new.get(x, x) for x in node.inputs]))
                )
        return [new[result]]

    return without_effects(ir.build(body, types_of([*source.outputs, *others]))), others


def _with_limit(source: Node, known: dict[Value, int], result: Value) -> Value:
    if not (is_inexact(result) and result.type.size):
        return result
    graph, others = _between(source, known, result)
    if sum(1 for _ in graph.walk()) > _MOST_NODES:
        return result
    ties = _ties(source, by_largest=True)
    operands = [source.inputs[0], *map(held, source.outputs), *others]

    def limit(a: Value, *inputs: Value) -> Values:
        return _limit(source, graph, a, inputs[: -len(ties)], inputs[-len(ties) :])

    # Under a checkpoint, the usual path stores nothing for this one.
    is_free, found = ir.cond(
        _over_all(ops.bitwise_or, functools.reduce(ops.bitwise_or, ties)),
        lambda: checkpoint(ir.build(limit, types_of([*operands, *ties])), [*operands, *ties]),
        lambda: [ir.full(ir.Type(BOOL, result.shape), False), ir.zeros(result.type)],
    )
    return ops.where(is_free, held(result) - (held(found) - found), result)


def _limit(source: Node, graph: Graph, a: Value, inputs: Values, ties: Values) -> Values:
    """Which elements of the result do not depend on the choice of vectors, and a stand-in for them.

    The `inputs` of `graph` start with the outputs of `source`, held fixed.
    """
    count, place = len(source.outputs), int(source.op is ops.svd)
    parts, others, values = inputs[:count], inputs[count:], inputs[place]
    fixed = [*map(held, inputs)]
    spread = ir.astype(values.shape[-1] - ir.positions(values.shape, values.ndim - 1), values.dtype)

    def moved(da: Value, at_ties: bool) -> list[Value]:
        """The change in the parts: all but that across ties, or only that, were they `spread`."""
        gaps = denominators(spread if at_ties else values, parts[-1])
        chosen = [tie if at_ties else ~tie for tie in ties]
        rule = factorisations.DERIVATIVES[source.op]
        return list(rule([da], *parts, a, **source.attrs, inverses=inverted(gaps, chosen, 0)))

    def of_vectors(changes: Values) -> list[Tangent]:
        return [*(None if i == place else x for i, x in enumerate(changes)), *[None] * len(others)]

    def of_values(change: Value) -> list[Tangent]:
        return [change if i == place else None for i in range(len(inputs))]

    def slope(primals: Values, tangents: Sequence[Tangent]) -> Value:
        (out,), (tangent,) = push(graph, primals, tangents)
        return dense(tangent, out)

    change = _change(a)
    (plain,) = ir.inline(graph, [*map(ops.add, parts, moved(change, False)), *others])
    spreading = ir.build(
        lambda change, *primals: [slope(primals, of_values(change))], types_of([spread, *inputs])
    )
    _, (mixed,) = push(spreading, [spread, *fixed], [None, *of_vectors(moved(change, True))])
    # Second derivatives would need the next term.
    unforeseen = ops.scale(_over_all(ops.add, change * change), math.nan)

    turned = slope(fixed, of_vectors(moved(_arbitrary(a), True)))
    sizes = held(plain), slope(fixed, of_values(spread * values))
    size = ops.add(*(_over_all(ops.maximum, ops.absolute(x)) for x in sizes))
    noise = size * (4 * TIE_ROUNDINGS * float(np.finfo(values.dtype).eps))
    found = plain + dense(mixed, plain) + ir.astype(unforeseen, plain.dtype)
    is_finite = held(noise + ops.absolute(found)) < math.inf
    return [(held(ops.absolute(turned)) <= held(noise)) & is_finite, found]


def _arbitrary(like: Value) -> Value:
    """A matrix with no pattern that a program could share."""
    rows, columns = (ir.astype(ir.positions(like.shape, axis), like.dtype) for axis in (-2, -1))
    angles = (rows + 1) * (columns * 2 + 3)
    return ops.exp(angles * 1j) if kind(like.dtype) == "c" else ops.sin(angles)
