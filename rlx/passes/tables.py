"""Dear functions of mere positions, such as a rotary embedding's sines, worked out in advance.

With a run-time length the table is made for the bound, so a call costs no more than at one size.
"""

from __future__ import annotations

from collections.abc import Sequence

from rlx import ir
from rlx.ir import Graph, Op, Value, ops
from rlx.ir.types import kind
from rlx.passes.rewrite import Replacement, rewrite, rewrites_any

#: A larger table would not stay in a cache, and loading it would be no quicker than computing it.
MAX_ELEMENTS = 1 << 20

_DEAR = {ops.sin, ops.cos, ops.tan, ops.exp, ops.log, ops.power}


def tabulate(graph: Graph) -> Graph:
    if any(node.op in _DEAR and _is_worth_a_table(node.inputs) for node in graph.walk()):
        return rewrite(graph, [_table])
    return graph


def _is_worth_a_table(operands: Sequence[Value]) -> bool:
    # With one exponent for all, a power is mostly a square or a root.
    varies = kind(operands[-1].dtype) == "f" and operands[-1].op is not ops.broadcast
    return varies and all(x.effort <= MAX_ELEMENTS for x in operands)


@rewrites_any(_DEAR.__contains__)
def _table(op: Op, *operands: Value) -> Replacement:
    if not _is_worth_a_table(operands):
        return None
    table = ir.known(op(*operands))
    return None if table is None else ir.constant(table)
