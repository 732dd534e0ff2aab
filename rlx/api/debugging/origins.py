"""Evaluating a graph with NumPy while following each NaN and infinity from where it arose.

Beside an array that holds any goes an array of *marks*, which say of each such element where it
came from, and are zero elsewhere. Where several meet, the greatest mark wins.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlx import ir
from rlx.errors import Source
from rlx.ir import ops
from rlx.ir.evaluate import evaluate_node
from rlx.ir.types import INT64, kind

#: The least mark of each sort. Within a sort, an earlier origin has a greater mark.
_SORT = 1 << 32
_INFINITY, _GIVEN_NAN, _MADE_NAN = _SORT, 2 * _SORT, 3 * _SORT

#: Applied to marks in place of floats, these ops send each where its element goes.
_ROUTING = (
    *(ops.broadcast, ops.reshape, ops.permute, ops.concatenate, ops.where),
    *(ops.window, ops.update, ops.gather, ops.scatter, ops.reduce, ops.scan),
)


class Origin(NamedTuple):
    """An input at `position`, or else a line. An `operation` there made it, if not a constant."""

    source: Source | None = None
    operation: str = ""
    position: int | None = None
    #: The origin of an infinity that the operation was given.
    cause: Origin | None = None


class Marked(NamedTuple):
    array: np.ndarray
    marks: np.ndarray | None = None


def is_nan(array: np.ndarray) -> np.ndarray:
    return np.asarray(array != array)


class Origins:
    def __init__(self) -> None:
        self.found: dict[int, Origin] = {}
        #: The line being evaluated, and the greatest mark that it has tested.
        self._line: Source | None = None
        self._tested = 0

    def evaluate(self, graph: ir.Graph, arrays: Sequence[np.ndarray]) -> list[Marked]:
        """The outputs of `graph`, whose effects are left out."""
        with np.errstate(all="ignore"):
            return self._graph(graph, [self._input(i, x) for i, x in enumerate(arrays)])

    def _input(self, position: int, array: np.ndarray) -> Marked:
        if not _has_faults(array):
            return Marked(array)
        marks = np.zeros(array.shape, INT64)
        for sort, where in _faults(array, _GIVEN_NAN):
            marks[where] = self._add(sort, Origin(position=position))
        return Marked(array, marks)

    def _add(self, sort: int, origin: Origin) -> int:
        mark = sort + _SORT - 1 - len(self.found)
        self.found[mark] = origin
        return mark

    def _graph(self, graph: ir.Graph, inputs: Sequence[Marked]) -> list[Marked]:
        values: dict[ir.Value, Marked] = dict(zip(graph.inputs, inputs, strict=True))

        def read(x: ir.Value) -> Marked:
            return Marked(x.array) if isinstance(x, ir.Constant) else values[x]

        for node in graph.nodes:
            values.update(zip(node.outputs, self._node(node, [*map(read, node.inputs)])))
        return [*map(read, graph.outputs)]

    def _node(self, node: ir.Node, operands: list[Marked]) -> list[Marked]:
        if node.op.effectful:  # The journal has its answer.
            arrays = [x.array for x in operands]
            return [*map(Marked, evaluate_node(node, arrays))] if node.outputs else []
        if node.op is ops.call:
            results = self._graph(node.attrs["body"], operands)
        elif node.op is ops.if_:
            taken = node.attrs["then" if operands[0].array else "otherwise"]
            results = self._graph(taken, operands[1:])
        elif node.op is ops.while_:
            results = self._loop(node.attrs["body"], *operands)
        else:
            if node.source != self._line:
                self._line, self._tested = node.source, 0
            if kind(node.outputs[0].dtype) not in "fc":
                marks = [int(x.marks.max()) for x in operands if x.marks is not None]
                self._tested = max([self._tested, *marks])
            arrays = evaluate_node(node, [x.array for x in operands])
            return [self._marked(node, operands, x) for x in arrays]
        # A subgraph may return a constant, which no node has marked.
        return [x if x.marks is not None else self._marked(node, [], x.array) for x in results]

    def _loop(self, body: ir.Graph, limit: Marked, go: Marked, *operands: Marked) -> list[Marked]:
        count = len(body.outputs) - 1
        trip, carries = 0, list(operands[:count])
        while go.array and trip < limit.array:
            number = Marked(np.array(trip, INT64))
            go, *carries = self._graph(body, [number, *carries, *operands[count:]])
            trip += 1
        return carries

    def _marked(self, node: ir.Node, operands: list[Marked], array: np.ndarray) -> Marked:
        if not _has_faults(array):
            return Marked(array)
        inherited = np.broadcast_to(_inherited(node, operands), array.shape)
        marks = np.zeros(array.shape, INT64)
        for sort, where in _faults(array, _MADE_NAN):
            nans = sort != _INFINITY
            old = where & (inherited >= _GIVEN_NAN if nans else inherited // _SORT == 1)
            marks[old] = inherited[old]
            if (new := where & ~old).any():
                index = tuple(map(int, np.unravel_index(np.argmax(new), new.shape)))
                marks[new] = self._arisen(node, operands, index, sort, int(inherited[index]))
        return Marked(array, marks)

    def _arisen(
        self, node: ir.Node, operands: list[Marked], index: tuple[int, ...], sort: int, cause: int
    ) -> int:
        """The mark of an element that the node's operands did not hold."""
        fixed = [x.array for x in operands if x.marks is None and _has_faults(x.array)]
        given = any(sort == _INFINITY or is_nan(x).any() for x in fixed)
        if given or node.subgraphs or node.op is ops.bitcast:
            if sort == _INFINITY:
                return self._add(sort, Origin(node.source))
            # `np.median`, for one, passes a NaN on by choosing a constant in its place.
            passed_on = self._tested >= _GIVEN_NAN and not node.subgraphs
            return self._tested if passed_on else self._add(_GIVEN_NAN, Origin(node.source))
        name = f"{node.op.name} by {by}" if (by := node.attrs.get("combine")) else node.op.name
        if node.op.pointwise:
            name += f"({', '.join(str(x.array[index]) for x in operands)})"
        place = f"`{name}`" + f" at {list(index)}" * bool(index)
        return self._add(sort, Origin(node.source, place, cause=self.found.get(cause)))


def _has_faults(array: np.ndarray) -> bool:
    return kind(array.dtype) in "fc" and not np.isfinite(array).all()


def _faults(array: np.ndarray, nan_sort: int) -> list[tuple[int, np.ndarray]]:
    """Where the infinities are, and where the NaNs are."""
    nans = is_nan(array)
    return [(_INFINITY, np.isinf(array) & ~nans), (nan_sort, nans)]


def _inherited(node: ir.Node, operands: list[Marked]) -> np.ndarray | int:
    """For each element of the node's result, the greatest mark of those that it is made from."""
    marks = [x.marks for x in operands if x.marks is not None]
    if not marks:
        return 0
    if node.op.pointwise and node.op is not ops.where:
        return functools.reduce(np.maximum, marks)
    if node.op is not ops.matmul and node.op not in _ROUTING:
        return max(int(x.max()) for x in marks)
    stand_ins = [x.array if kind(x.array.dtype) not in "fc" else _or_zeros(x) for x in operands]
    if node.op is ops.matmul:
        rows, columns = stand_ins
        return np.maximum(rows.max(-1, keepdims=True), columns.max(-2, keepdims=True))
    combine = {"combine": ops.maximum} if node.attrs.get("combine") else {}
    return node.op.reference(*stand_ins, **node.attrs | combine)


def _or_zeros(x: Marked) -> np.ndarray:
    return np.zeros(x.array.shape, INT64) if x.marks is None else x.marks
