"""Rewrites that leave only ops with a loop nest, or with a library routine worth calling."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Graph, Node, Op, Value, ops
from rlx.ir.types import HALVES
from rlx.lower.cpu import corners, sorting
from rlx.lower.cpu.target import CPU, CPU_WITH_LOOPS
from rlx.lower.nests import factorisations
from rlx.lower.nests.lowering import lower
from rlx.lower.nests.plan import Plan
from rlx.passes import inline_calls, split_complex
from rlx.passes.algebra import simplify_where
from rlx.passes.expand import multiply_and_add
from rlx.passes.fourier import with_transforms
from rlx.passes.invariants import hoist_transposes
from rlx.passes.recurrences import move_products
from rlx.passes.rewrite import Replacement, reemit, rewrite, rewrites

#: A product of matrices with this few multiplications is quicker as a reduction.
MAX_TINY_PRODUCT = 1 << 9
#: Powers up to this one, in steps of a half, are made of products and a square root.
HIGHEST_POWER = 4


def plan_for_cpu(graph: Graph, replaced: Mapping[int, int]) -> Plan:
    graph = inline_calls(graph, ops.CPU_TAGS)
    if any("loops" in node.attrs for node in graph.walk()):
        graph = rewrite(graph, [_as_loops])
    used = {node.op for node in graph.walk()}
    target = CPU
    if {ops.while_, ops.matmul} <= used:
        graph, target = rewrite(rewrite(graph, [move_products]), [hoist_transposes]), CPU_WITH_LOOPS
    if not used.isdisjoint(_VALUES_ONLY):
        graph = _without_vectors(graph)
    if any(op.library for op in used):
        graph = rewrite(graph, corners.FACTORISATIONS)
    graph = split_complex(with_transforms(graph, corners.transform_rows), keeps_spectra=True)
    used = {node.op for node in graph.walk()}
    later = (
        _multiply_and_add,
        corners.deep_product,
        *sorting.ORDERS,
        _small_power,
        _frame,
        *factorisations.RULES,
    )
    if ops.argsort in used:  # What masks a ragged result again makes its own padding needless.
        graph = rewrite(graph, [sorting.sort_directly, simplify_where])
    if any(rule.applies(op) for rule in later for op in used):
        graph = rewrite(graph, later)
    return lower(graph, replaced, target)


@rewrites(ops.call)
def _as_loops(*operands: Value, tag: str, **details: Any) -> Replacement:
    return details["loops"](*operands) if tag == ops.LOOPS else None


@rewrites(ops.matmul)
def _multiply_and_add(a: Value, b: Value, *, dtype: np.dtype, precision: str | None) -> Replacement:
    rows, depth, columns = a.shape[-2], *b.shape[-2:]
    is_thin = min(rows, columns) == 1 or depth <= CPU.max_unrolled
    if not is_thin and rows * columns * depth > MAX_TINY_PRODUCT:
        return None
    return multiply_and_add(a, b, dtype)


@rewrites(ops.concatenate)
def _frame(*parts: Value, axis: int) -> Replacement:
    """An array that is padded along several axes is copied once, and not once for each."""
    if len(parts) != 3 or (fill := ir.uniform(parts[0])) is None:
        return None

    def is_fill(x: Value) -> bool:
        return repr(ir.uniform(x)) == repr(fill)  # It tells -0.0 from 0.0.

    before, middle, after = parts
    starts, steps = [ir.index(0)] * middle.ndim, (1,) * middle.ndim
    if middle.op is ops.concatenate and len(middle.inputs) == 3:
        low, x, high = middle.inputs
        starts[middle.attrs["axis"]] = ir.index(low.shape[middle.attrs["axis"]])
    elif middle.op is ops.update and middle.attrs == {"steps": steps, "overhang": False}:
        low, x, *starts = middle.inputs
        high = low
    else:
        return None
    places = [ir.uniform(start) for start in starts]
    fits = all(i is not None and 0 <= i <= a - b for i, a, b in zip(places, middle.shape, x.shape))
    if not (fits and all(map(is_fill, (after, low, high)))):
        return None
    starts[axis] += before.shape[axis]
    shape = [*middle.shape]
    shape[axis] += before.shape[axis] + after.shape[axis]
    whole = ir.full(ir.Type(x.dtype, tuple(shape)), fill)
    return ops.update(whole, x, *starts, steps=steps, overhang=False)


@rewrites(ops.power)
def _small_power(x: Value, exponent: Value) -> Replacement:
    number = ir.uniform(exponent)
    if number is None or x.dtype in HALVES or number == 0.5 or not 0 < abs(number) <= HIGHEST_POWER:
        return None
    whole, fraction = divmod(abs(float(number)), 1)
    factors = [x] * int(whole)
    if fraction == 0.5:
        root = ops.where(ops.equal(x, -math.inf), math.inf, ops.absolute(ops.sqrt(x)))
        factors = [root, *map(ops.absolute, factors)]
    elif fraction:
        return None
    product = math.prod(factors[1:], start=factors[0])
    return product if number > 0 else 1 / product


#: For each decomposition: where its values are among its results, and what finds only those.
_VALUES_ONLY: dict[Op, tuple[int, Callable[..., np.ndarray]]] = {
    ops.eigh: (0, np.linalg.eigvalsh),
    ops.eig: (0, np.linalg.eigvals),
    ops.svd: (1, np.linalg.svdvals),
}


def _without_vectors(graph: Graph) -> Graph:
    """A decomposition takes half the time if nothing uses its vectors."""
    used = {x for node in graph.walk() for x in node.inputs} | {*graph.outputs}
    used |= {x for node in graph.walk() for inner in node.subgraphs.values() for x in inner.outputs}

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        place, find = _VALUES_ONLY.get(node.op, (0, None))
        if not find or used.intersection(node.outputs) != {node.outputs[place]}:
            return reemit(node, inputs, visit)

        def routine(values: np.ndarray, a: np.ndarray) -> None:
            try:
                values[...] = find(a)
            except np.linalg.LinAlgError:  # The op gives NaNs for just the matrices that fail.
                values[...] = node.op.reference(a, **node.attrs)[place]

        values = ir.with_routine(routine, lambda a: ir.copy_node(node, [a])[place], *inputs)
        return [values if i == place else ir.zeros(x.type) for i, x in enumerate(node.outputs)]

    return ir.build(lambda *inputs: ir.inline(graph, inputs, visit), graph.inputs, graph.name)
