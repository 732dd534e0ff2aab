"""The lowering for a CPU, which stores the values that XLA would never finish fusing."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from rlx.ir import Graph, Node, Value, ops, uniform
from rlx.lower.xla.program import EXACT_OPTIONS, Ask, Lowering, prepare

# XLA otherwise stores the operand of a reduction, to hand it to a library.
# Leave `xla_cpu_prefer_vector_width` alone: at 512, `arctan` gives zeros.
CPU_OPTIONS = EXACT_OPTIONS | {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}
#: Ops that choose among their operands, and the most of them that one step computes in passing,
#: counting each use of one.
_JOINING = (ops.concatenate, ops.update)
_MOST_JOINS = 16
_REPEATING = (ops.broadcast, ops.gather, ops.concatenate)
#: Fewer bytes are not computed as vectors.
_LEAST_BYTES = 32


def to_jax_on_cpu(graph: Graph, ask: Ask | None = None) -> Callable[..., list[jax.Array]]:
    """Like `to_jax`, for compiling with `CPU_OPTIONS`."""
    graph = prepare(graph)
    graphs = [graph, *(x for node in graph.walk() for x in node.subgraphs.values())]
    stored = (x for y in graphs for x in (*_deep_joins(y), *filter(_doubles_bytes, _repeated(y))))
    return functools.partial(_CpuLowering(False, ask, stored=frozenset(stored)).whole, graph)


@dataclasses.dataclass
class _CpuLowering(Lowering):
    stored: frozenset[Node] = frozenset()

    def lower(self, node: Node, *operands: Any) -> Sequence[Any]:
        results = super().lower(node, *operands)
        if node not in self.stored:
            return results
        # XLA drops a barrier before it fuses, but does not fuse across a call that it keeps.
        return set_xla_metadata(jax.jit(jax.lax.optimization_barrier)(results), inlineable="false")


def _repeated(graph: Graph) -> list[Node]:
    """The nodes whose elements may be taken several times each, further on."""
    wanted: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op in _REPEATING or not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
    return [node for node in graph.nodes if not wanted.isdisjoint(node.outputs)]


def _doubles_bytes(node: Node) -> bool:
    """On x86, LLVM never finishes compiling a step that doubles bytes and then repeats them."""
    if node.op not in (ops.add, ops.multiply, ops.left_shift):
        return False
    a, b = node.inputs
    if a.dtype.itemsize > 1 or a.type.size < _LEAST_BYTES:
        return False
    if node.op is ops.multiply:
        return 2 in (uniform(a), uniform(b))
    return a is b if node.op is ops.add else uniform(b) == 1


def _deep_joins(graph: Graph) -> set[Node]:
    """XLA compiles the operands of a join once for each use, so nested ones grow exponentially."""
    joins: collections.Counter[Value] = collections.Counter()
    found = set()
    for node in graph.nodes:
        inner = [joins[x] for x in node.inputs]
        count = 1 + sum(inner) if node.op in _JOINING else max(inner, default=0)
        if count > _MOST_JOINS:
            found.add(node)
        elif not node.subgraphs:
            joins.update(dict.fromkeys(node.outputs, count))
    return found
