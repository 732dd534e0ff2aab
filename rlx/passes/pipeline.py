"""The standard pipeline, and constant folding."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Constant, Graph, Op, Type, Value, ops
from rlx.passes import algebra, control, masks, views
from rlx.passes.carried_ranges import without_idle_comparisons
from rlx.passes.counters import without_counter_checks
from rlx.passes.dead_code import eliminate_dead_code
from rlx.passes.rewrite import Replacement, rewrite, rewrites_any

#: A folded constant may be this large even if its operands were smaller.
_FOLDED_BYTES = 256
#: Sweeps of a graph with control flow. Pruning its dead results may let the next one do more.
_SWEEPS = 3


def optimize(graph: Graph, *, cheap_branches: bool = False) -> Graph:
    """Fold constants, merge equal nodes, simplify and drop dead code. No answer changes.

    Calls and `stop_gradient` stay, so the result can still be differentiated. With
    `cheap_branches`, a small branch that holds dear arithmetic stays a branch.
    """
    rules = [_skip_empty, _fold, *algebra.RULES, *views.RULES, *masks.RULES, *control.RULES]
    if cheap_branches:
        rules[rules.index(control.run_both_tiny_branches)] = control.run_both_slight_branches
    graph = without_counter_checks(eliminate_dead_code(graph))
    for _ in range(_SWEEPS):
        before, graph = _size(graph), rewrite(graph, rules, repeat=True)
        if _size(graph) == before or not any(node.subgraphs for node in graph.nodes):
            break
    shorter = without_idle_comparisons(graph)
    return graph if shorter is graph else rewrite(shorter, rules, repeat=True)


def _size(graph: Graph) -> int:
    return sum(len(node.inputs) + len(node.outputs) for node in graph.walk())


def _is_plain(op: Op) -> bool:
    return not op.effectful and op not in (ops.if_, ops.while_, ops.call, ops.broadcast, ops.iota)


@rewrites_any(lambda op: _is_plain(op) and not op.library)
def _skip_empty(op: Op, *operands: Value, **attrs: Any) -> Replacement:
    if not any(0 in x.shape for x in operands) and 0 not in attrs.get("shape", ()):
        return None
    (type,) = op.infer(*(x.type for x in operands), **attrs)
    return None if type.size else ir.zeros(type)


@rewrites_any(_is_plain)
def _fold(op: Op, *operands: Value, **attrs: Any) -> Replacement:
    sources = []
    for x in operands:
        source = x.inputs[0] if x.op is ops.broadcast else x
        if not isinstance(source, Constant):
            return None
        sources.append(source)
    types = op.infer(*(x.type for x in operands), **attrs)
    budget = max(sum(x.type.nbytes for x in sources), _FOLDED_BYTES)
    if any(type.nbytes > budget for type in types) or any(x.type.size > budget for x in operands):
        return None
    arrays = (np.broadcast_to(source.array, x.shape) for source, x in zip(sources, operands))
    with np.errstate(all="ignore"):
        results = op.reference(*arrays, **attrs)
        return list(map(_as_value, results if isinstance(results, tuple) else [results], types))


def _as_value(data: Any, type: Type) -> Value:
    """An array whose elements all have the same bits becomes a broadcast."""
    array = np.asarray(data, type.dtype)
    bits = np.ascontiguousarray(array).view(np.uint8).reshape(-1, type.dtype.itemsize)
    if array.size and (bits == bits[0]).all():
        return ir.full(type, array.flat[0])
    return ir.constant(array)
