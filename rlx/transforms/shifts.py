"""Finding the maxima that are subtracted only to keep `exp` in range, and so need no derivative.

Suppose that such a maximum were greater by some `c`. Each value that follows from it would then be
greater by a multiple of `c`, or be multiplied by a power of `exp(c)`. If these changes all cancel,
as in a softmax or a log-sum-exp, the results do not depend on the maximum at all.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import Graph, Node, Value, ops
from rlx.ir.types import kind
from rlx.passes.rewrite import reemit

_SIGNS = {ops.add: 1, ops.subtract: -1, ops.multiply: 1, ops.divide: -1}


class _Change(NamedTuple):
    """A value gains `times * c[which]`, or if it `is_factor`, is multiplied by the `exp` of it."""

    is_factor: bool
    times: float
    #: It has the value's shape, but is broadcast from an array as small as the maximum.
    which: np.ndarray


class _Lost(Exception):
    """An op changes in some other way."""


def without_idle_shifts(graph: Graph) -> Graph:
    """`graph`, with no derivative through the maxima that its results do not depend on."""
    if not (idle := set(_idle(graph))):
        return graph

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        results = reemit(node, inputs, visit)
        return [ops.stop_gradient(*results)] if node in idle else results

    return ir.build(lambda *inputs: ir.inline(graph, inputs, visit), graph.inputs, graph.name)


def _idle(graph: Graph) -> Iterator[Node]:
    changes: dict[Value, dict[Node, _Change]] = {}
    hopeful: set[Node] = set()
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            yield from _idle(subgraph)
        known = [changes.get(x, {}) for x in node.inputs]
        for peak in {peak for found in known for peak in found} & hopeful:
            try:
                change = _follow(node, [found.get(peak) for found in known])
            except _Lost:
                hopeful.remove(peak)
            else:
                if change.times:
                    changes.setdefault(node.outputs[0], {})[peak] = change
        if node.attrs.get("combine") is ops.maximum and node.op is ops.reduce:
            (x,) = node.outputs
            if kind(x.dtype) == "f":
                hopeful.add(node)
                which = np.arange(x.type.size).reshape(x.shape)
                changes.setdefault(x, {})[node] = _Change(False, 1, which)
    yield from hopeful.difference(*(changes.get(x, ()) for x in graph.outputs))


def _follow(node: Node, changes: Sequence[_Change | None]) -> _Change:
    """How the result of `node` changes, given that some of its operands do."""
    first, *others = filter(None, changes)
    op, is_factor = node.op, first.is_factor
    if any(x.is_factor != is_factor or not _same(x.which, first.which) for x in others):
        raise _Lost
    times = [x.times if x else 0 for x in changes]
    if op in ((ops.multiply, ops.divide) if is_factor else (ops.add, ops.subtract)):
        return first._replace(times=times[0] + _SIGNS[op] * times[1])
    if op is (ops.log if is_factor else ops.exp):
        return first._replace(is_factor=not is_factor)
    if op is ops.negative:
        return first if is_factor else first._replace(times=-first.times)
    if op is ops.cast and kind(node.outputs[0].dtype) == "f":
        return first
    if op in (ops.add, ops.where):
        # What is zero stays so when multiplied, and what is infinite when added to.
        for x, change in list(zip(node.inputs, times))[-2:]:
            fixed = ir.uniform(x)
            is_immune = fixed is not None and (fixed == 0 if is_factor else math.isinf(fixed))
            if change != first.times and not is_immune:
                raise _Lost
        return first
    if changes[0] and not others:
        return first._replace(which=_moved(node, first))
    raise _Lost


def _moved(node: Node, change: _Change) -> np.ndarray:
    """`which` for the result of an op that rearranges or combines the elements of an array."""
    op, which, shape = node.op, change.which, node.outputs[0].shape
    is_level = [not step or size == 1 for step, size in zip(which.strides, which.shape)]
    if op is ops.broadcast:
        return np.broadcast_to(which, shape)
    if op is ops.permute:
        return which.transpose(node.attrs["axes"])
    if op is ops.reshape:
        with contextlib.suppress(ValueError):
            return np.reshape(which, shape, copy=False)
    if op is ops.reduce and which.size and all(is_level[axis] for axis in node.attrs["axes"]):
        combine, axes = node.attrs["combine"], node.attrs["axes"]
        if combine is ops.maximum or (combine is ops.add and change.is_factor):
            return which[(*(0 if i in axes else slice(None) for i in range(which.ndim)), ...)]
    if op is ops.gather and which.size:
        places = [0 if level else ir.known(x) for level, x in zip(is_level, node.inputs[1:])]
        if all(x is not None and np.all((x >= 0) & (x < n)) for x, n in zip(places, which.shape)):
            picked = _compact(which)[(*places, ...)]  # type: ignore[index]
            return np.broadcast_to(picked, shape)
    raise _Lost


def _compact(which: np.ndarray) -> np.ndarray:
    return which[(*(slice(None) if step else slice(1) for step in which.strides), ...)]


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and bool(np.all(_compact(a) == _compact(b)))
