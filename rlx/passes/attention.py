"""Recognising `softmax(q @ kᵀ) @ v`, however it is spelled, as one call.

The search starts at a value that might be the result, and finds the `exp` behind it. The axes of
that `exp` are the frame from which every other value is seen, so layouts do not matter.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from rlx import ir
from rlx.ir import Graph, Node, Op, Value, attention, ops
from rlx.ir.types import BOOL, FLOAT32, FLOAT64, HALVES, INT64, kind
from rlx.passes.axes import prefix_length
from rlx.passes.corners import zeros_from
from rlx.passes.frames import View, row_major, triangle
from rlx.passes.pipeline import optimize
from rlx.passes.rewrite import reemit

T = TypeVar("T")

#: With fewer queries or keys the scores are small, and a tile of them would be mostly padding.
MIN_LENGTH = 32
#: Programs share out the queries, so a few of them against very many keys would idle a GPU.
MAX_KEYS_PER_QUERY = 16
#: The lengths of a query or a value whose tiles suit tensor cores and fit in registers.
MIN_FEATURES, MAX_FEATURES = 16, 128
#: A finite score this low, -1e9 in any precision, is meant as minus infinity.
HIDDEN = -9.9e8

#: How many values behind an operand are searched for a product.
_SEARCHED = 64
_PASSED = (ops.reshape, ops.permute, ops.cast)
_SCALING = (ops.multiply, ops.divide)


def recognise_attention(graph: Graph) -> Graph:
    """An optimised graph with a call for each attention whose intermediates have no other use."""
    if not any(node.op is ops.exp for node in graph.walk()):
        return graph
    sweep = _Sweep()
    result = sweep.graph(graph)
    return optimize(result) if sweep.has_matched else graph


class _Sweep:
    """Rebuilds a graph. A loop's body sees its captures themselves, hoisted masks among them."""

    def __init__(self) -> None:
        self.has_matched = False
        #: How many nodes use each value, in the old graph and in the new one.
        self.users: Counter[Value] = Counter()
        self.graph = functools.cache(self._graph)

    def _graph(self, graph: Graph) -> Graph:
        self._count(graph)
        return ir.build(lambda *xs: ir.inline(graph, xs, self._visit), graph.inputs, graph.name)

    def _count(self, graph: Graph) -> None:
        self.users.update(x for node in graph.nodes for x in set(node.inputs))
        self.users.update(graph.outputs)

    def _visit(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op is ops.call and node.attrs["tag"] not in attention.CALLS:
            return node.op.bind(*inputs, **node.attrs | {"body": self.graph(node.attrs["body"])})
        for subgraph in node.subgraphs.values():
            self._count(subgraph)
        results = reemit(node, inputs, self._visit)
        self.users.update({new: self.users[old] for new, old in zip(results, node.outputs)})
        if node.op is ops.matmul or node.op in _SCALING:
            for path in _paths(results[0], (ops.matmul,), _SCALING):
                with contextlib.suppress(_Mismatch):
                    results = [_Match(path).emit(self.users)]
                    self.has_matched = True
                    break
        return results


def _paths(x: Value, *needed: tuple[Op, ...]) -> Iterator[list[Value]]:
    """The ways from an `exp` to `x` through views, casts and one op of each `needed` kind."""
    rest = [choice for choice in needed if x.op not in choice]
    if x.op is ops.exp and not needed:
        yield [x]
    elif x.op is ops.where:  # It may hide the padding of ragged weights.
        yield from ([*path, x] for path in _paths(x.inputs[1], *needed))
    elif x.op in _PASSED or len(rest) < len(needed):
        for operand in x.inputs[:1] if x.op is ops.divide else x.inputs:
            yield from ([*path, x] for path in _paths(operand, *rest))


class _Mismatch(Exception):
    pass


def _need(found: T | None) -> T:
    if not found:
        raise _Mismatch
    return found


class _Step(NamedTuple):
    """One thing that is done to the scores, other than multiplying them by a constant."""

    op: Op
    #: What is added, multiplied by, or put in place of the scores where a condition fails.
    operand: View
    #: The constant that multiplies the result afterwards.
    factor: float
    #: For `where`: masks, each with the value that lets a score through.
    conditions: tuple[tuple[View, bool], ...] = ()


class _Match:
    """The parts of one attention. Anything that is not certain to be one raises `_Mismatch`."""

    def __init__(self, path: Sequence[Value]) -> None:
        self.exp, self.result = path[0], path[-1]
        _need(self.exp.type.size and kind(self.exp.dtype) == "f")
        self.frame = View(self.exp, self.exp.shape, row_major(self.exp.shape))
        #: Each intermediate value with each of its users that belongs to the attention.
        self.uses: set[tuple[Value, Value]] = set()
        #: The dtypes that scores and statistics are converted to, and those of the weights.
        self.roundings: set[np.dtype] = set()
        self.weight_roundings: set[np.dtype] = set()
        self.scale = 1.0
        #: Last first.
        self.steps: list[_Step] = []
        #: The run-time length of each ragged axis, and that of the keys in each statistic.
        self.lengths: dict[int, Value] = {}
        self.key_lengths: set[Value | None] = set()
        #: Whether the weights are cut to those lengths after they are divided by their sum.
        self.is_cut_last = False
        self.mixing = next(x for x in path if x.op is ops.matmul)
        scores = self._unshift(self._operand(self.frame))
        self._follow_weights(path[1:])
        self._split_product(self._follow_scores(scores))
        self._choose_queries()

    def _operand(self, view: View, position: int = 0) -> View:
        """Step from a pointwise value to an intermediate that it is computed from."""
        operand = view.value.inputs[position]
        self.uses.add((operand, view.value))
        return view.of(operand)

    def _bare(self, view: View, *skipped: Op) -> View:
        """Step back over views, and over casts from one kind of float to another."""
        while True:
            x = view.value
            if source := view.source():
                self.uses.add((source.value, x))
                view = source
            elif x.op in skipped or (x.op is ops.cast and kind(x.inputs[0].dtype) == "f"):
                self.roundings.add(x.dtype)
                view = self._operand(view)
            else:
                return view

    # The softmax

    def _unshift(self, view: View) -> View:
        """The scores from which `view` subtracts their maximum along what is then the key axis."""
        view = self._bare(view)
        while inner := self._unscale(view):
            view = self._bare(inner)
        _need(view.value.op is ops.subtract and view.value.shape == self.frame.shape)
        _need(view.strides == self.frame.strides)
        scores, peak = self._operand(view), self._bare(self._operand(view, 1), ops.stop_gradient)
        _need(peak.value.op is ops.reduce and len(peak.value.attrs["axes"]) == 1)
        (self.key,) = peak.value.attrs["axes"]
        self._check_statistic(peak, ops.maximum, scores)
        return scores

    def _check_statistic(self, view: View, combine: Op, of: View) -> None:
        """Check that `view` is, at each point, `of` combined along the key axis."""
        x, key, shape = view.value, self.key, self.frame.shape
        _need(x.op is ops.reduce and x.attrs == {"combine": combine, "axes": (key,)})
        _need(x.inputs[0].shape == shape)
        expected = row_major((*shape[:key], 1, *shape[key + 1 :]))
        _need(view.strides[: len(shape)] == expected and not any(view.strides[len(shape) :]))
        self.uses.add((x.inputs[0], x))
        combined, lengths = self._bare(self.frame.of(x.inputs[0])), {}
        if combined != self._bare(of):
            lengths = _lengths(combined, ops.identity(combine, combined.value.dtype))
            _need(self._bare(self._operand(combined, 1)) == self._bare(of) and [*lengths] == [key])
        self.key_lengths.add(lengths.get(key))

    def _follow_weights(self, path: Sequence[Value]) -> None:
        view = self.frame
        for x in path:
            self.uses.add((view.value, x))
            if x.op is ops.permute:
                view = _need(view.permuted(x))
            elif x.op is ops.matmul:
                view = self._mix(view, x)
            else:
                if x.op is ops.cast:
                    self.weight_roundings.add(x.dtype)
                elif x.op is ops.where:
                    _need(not self.lengths and view.shape == self.frame.shape)
                    self.lengths, self.is_cut_last = _lengths(view.of(x), 0), True
                elif x.op in _SCALING:
                    self._check_normalisation(view.of(x), x.inputs.index(view.value))
                    self.is_cut_last = False
                view = view.of(x)
        self.out = view
        _need(self.key_lengths == {self.lengths.get(self.key)})
        if end := self.lengths.get(self.key):  # Values that are skipped must not be infinite.
            _need(end in zeros_from(self.v.underneath().value).values())

    def _check_normalisation(self, view: View, position: int) -> None:
        total = self._bare(self._operand(view, 1 - position))
        if view.value.op is ops.multiply:
            _need(total.value.op is ops.divide and ir.uniform(total.value.inputs[0]) == 1)
            total = self._bare(self._operand(total, 1))
        self._check_statistic(total, ops.add, self.frame)

    def _mix(self, weights: View, product: Value) -> View:
        """Find the values, and give the view of the `product` of the weights with them."""
        a, b = product.inputs
        batch, (rows, depth), columns = math.prod(a.shape[:-2]), a.shape[-2:], b.shape[-1]
        _need(a is not b and depth == weights.shape[self.key])
        _need(weights.strides[self.key] == (1 if weights.value is a else columns))
        if weights.value is a:
            shape, features = (batch, rows, depth), columns
            v = _need(weights.moved(b, shape, (depth * columns, 0, columns))).with_axis(features, 1)
            out = _need(weights.moved(product, shape, (rows * columns, columns, 0)))
        else:
            shape, features = (batch, depth, columns), rows
            v = _need(weights.moved(a, shape, (rows * depth, 1, 0))).with_axis(features, depth)
            out = _need(weights.moved(product, shape, (rows * columns, 0, 1)))
        self.v = v
        return out.with_axis(features, 1 if weights.value is a else columns)

    # The scores

    def _unscale(self, view: View) -> View | None:
        """If `view` is something times a positive constant, that something."""
        x = view.value
        for position in (0, 1) if x.op is ops.multiply else (0,) if x.op is ops.divide else ():
            number = ir.uniform(x.inputs[1 - position])
            if number is not None and 0 < float(number) < math.inf:
                self.scale *= float(number) if x.op is ops.multiply else 1 / float(number)
                return self._operand(view, position)
        return None

    def _follow_scores(self, view: View) -> View:
        """Note what is done to the scores, and give the view of the product that they start as."""
        while (view := self._bare(view)).value.op is not ops.matmul:
            view = self._unscale(view) or self._undo_step(view)
        return view

    def _undo_step(self, view: View) -> View:
        x = view.value
        if x.op is ops.scatter:
            return self._undo_assignment(view)
        choices = {ops.add: (0, 1), ops.multiply: (0, 1), ops.where: (1, 2)}
        op = _need(x.op if x.op in (*choices, ops.subtract, ops.divide) else None)
        sides = choices.get(op, (0,))
        (position, *_) = _need([i for i in sides if _holds_product(x.inputs[i])])
        if op is ops.where:
            conditions = tuple(_conditions(view.of(x.inputs[0]), position == 1))
            step = _Step(op, view.of(x.inputs[3 - position]).underneath(), self.scale, conditions)
        else:
            step = _Step(op, view.of(x.inputs[1 - position]).underneath(), self.scale)
        self.steps.append(step)
        return self._operand(view, position)

    def _undo_assignment(self, view: View) -> View:
        """`scores[..., rows, columns] = number` is a `where` if the places are known."""
        x = view.value
        _, new, *indices = x.inputs
        number, places = ir.uniform(new), [ir.known(i, x.type.size) for i in indices]
        _need(x.attrs["combine"] is None and number is not None and new.type.size)
        written = np.zeros(x.shape[: len(indices)], BOOL)
        for place, length in zip(places, written.shape):
            _need(place is not None and 0 <= place.min() <= place.max() < length)
        written[tuple(places)] = True
        steps = row_major(written.shape) + (0,) * (x.ndim - written.ndim)
        mask = _need(view.moved(ir.constant(written), x.shape, steps))
        fill = View(ir.constant(number), view.shape, (0,) * len(view.shape))
        self.steps.append(_Step(ops.where, fill, self.scale, ((mask, False),)))
        return self._operand(view)

    def _split_product(self, view: View) -> None:
        self.product = view.value
        a, b = self.product.inputs
        (rows, depth), columns = a.shape[-2:], b.shape[-1]
        shape = (math.prod(a.shape[:-2]), rows, columns)
        left = _need(view.moved(a, shape, (rows * depth, depth, 0))).with_axis(depth, 1)
        right = _need(view.moved(b, shape, (depth * columns, 0, 1))).with_axis(depth, columns)
        self.q, self.k = (right, left) if left.strides[self.key] else (left, right)
        _need(not self.q.strides[self.key])

    def _choose_queries(self) -> None:
        """The longest axis along which keys and values stay the same. The others are batch axes."""
        shape = self.frame.shape
        others = [axis for axis in range(len(shape)) if axis != self.key]
        shared = [i for i in others if not self.k.strides[i] and not self.v.strides[i]]
        self.query = max(reversed(_need(shared)), key=shape.__getitem__)
        self.batch = [axis for axis in others if axis != self.query]

    # The call

    def emit(self, users: Counter[Value]) -> Value:
        shape, precision = self.frame.shape, self.product.attrs["precision"]
        queries, keys, feature = shape[self.query], shape[self.key], len(shape)
        _need(min(queries, keys) >= MIN_LENGTH)
        _need(keys <= MAX_KEYS_PER_QUERY * (self.exp.type.size // keys))
        for x in (self.q, self.v):
            _need(MIN_FEATURES <= x.shape[-1] <= MAX_FEATURES)
            _need(x.value.dtype in (*HALVES, FLOAT32))
        # Half precision may stay in float32, but nothing else may skip being rounded to it.
        harmless = {FLOAT32, FLOAT64, self.q.value.dtype}
        _need(self.roundings <= harmless)
        _need(self.weight_roundings <= harmless | {self.v.value.dtype})
        _need(self.mixing.attrs["precision"] == precision and _is_moderate(self.scale))
        _need(all(users[x] <= count for x, count in Counter(x for x, _ in self.uses).items()))

        def operand(view: View, position: int) -> Value:
            axes = [*self.batch, position, feature]
            return ir.broadcast_to(view.emit(axes), tuple(view.shape[axis] for axis in axes))

        q = self._scale_queries(operand(self.q, self.query))
        added = sum(step.op is not ops.where for step in self.steps)
        diagonal = self._take_diagonal()
        is_added = sum(step.op is not ops.where for step in self.steps) < added
        form = attention.Form(self.scale, diagonal, self.mixing.dtype, precision, is_added)
        k, v = operand(self.k, self.key), operand(self.v, self.key)
        out = attention.forward(q, k, v, *self._masks(), *self._ends(), form=form)[0]
        out = ir.transpose(out, self.out.order([*self.batch, self.query, feature]))
        return ir.astype(ir.reshape_to(out, self.result.shape), self.result.dtype)

    def _ends(self) -> list[Value]:
        """The lengths that the call takes."""
        axes = [self.key, self.query, *reversed(self.batch)] if self.lengths else []
        ends = [self.lengths.get(axis) or ir.index(self.frame.shape[axis]) for axis in axes]
        if self.key in self.lengths and self.is_cut_last:  # No weights at all give zero.
            ends[1] = ops.where(ends[0] > 0, ends[1], 0)
        return ends

    def _spread(self, view: View) -> Value:
        return view.emit([*self.batch, self.query, self.key])

    def _scale_queries(self, q: Value) -> Value:
        """Move to `q` the factors that come before any mask and are known only at run time."""
        while self.steps and self.steps[-1].op in _SCALING:
            op, factor, *_ = self.steps.pop()
            _need(not factor.strides[self.key])
            wide = (ir.astype(x, FLOAT32) for x in (q, self._spread(factor)))
            q = ir.astype(op(*wide), q.dtype)
        _need(all(step.op not in _SCALING for step in self.steps))
        return q

    def _take_diagonal(self) -> int | None:
        """Remove from the steps a causal mask whose blocks can be skipped, and say where it is."""
        for position, step in enumerate(self.steps):
            for diagonal, fill, rest in self._causal_parts(step):
                # A finite score does show in a row where all the others are as low.
                is_alone = len(self.steps) == 1 and not rest and diagonal >= 0
                lowest = float(ml_dtypes.finfo(self.product.dtype).min)
                is_low = fill <= max(HIDDEN, lowest) and math.exp(fill * step.factor) == 0
                if fill == -math.inf or (is_alone and is_low):
                    self.steps[position : position + 1] = rest
                    return diagonal
            if step.op is ops.where and ir.uniform(step.operand.value) != -math.inf:
                break  # It overwrites what earlier masks hid.
        return None

    def _causal_parts(self, step: _Step) -> Iterator[tuple[int, float, list[_Step]]]:
        """For each causal mask in `step`: its diagonal, its fill, and the step without it."""
        if step.op is not ops.where:
            found = triangle(step.operand, self.query, self.key)
            if found and found.diagonal is not None and found.numbers[0] == 0:
                yield (
                    found.diagonal,
                    float(found.numbers[1]) * (1 if step.op is ops.add else -1),
                    [],
                )
        elif (fill := ir.uniform(step.operand.value)) is not None:
            for mask, wanted in step.conditions:
                found = triangle(mask, self.query, self.key)
                is_causal = found and list(found.numbers) == [wanted, not wanted]
                if found and found.diagonal is not None and is_causal:
                    others = tuple(x for x in step.conditions if x != (mask, wanted))
                    rest = [step._replace(conditions=others)] if others else []
                    yield found.diagonal, float(fill), rest

    def _masks(self) -> list[Value]:
        """Where the products count, and what the steps make of products that are all zero."""
        keep: Value | None = None
        bias: Value | None = None
        for op, operand, factor, conditions in reversed(self.steps):
            _need(_is_moderate(factor) and factor <= 1)
            # What float64 adds to a large finite number, float32 would lose.
            _need(operand.value.dtype != FLOAT64 or _is_all_or_nothing(operand.value))
            term = ir.astype(self._spread(operand), FLOAT32) * factor
            if op is ops.where:
                masks = [
                    self._spread(x) if wanted else ~self._spread(x) for x, wanted in conditions
                ]
                passes = functools.reduce(ops.bitwise_and, masks)
                keep, bias = keep & passes if keep else passes, ops.where(passes, bias or 0, term)
            else:
                bias = op(bias or 0, term)
        return [x for x in (keep, bias) if x]


def _is_moderate(factor: float) -> bool:
    """Whether `factor` is so far from the ends of float32 that it can be moved."""
    return 2**-20 < factor < 2**20


def _is_all_or_nothing(x: Value) -> bool:
    """Whether every element of `x` is certainly zero or infinite."""
    if x.op is ops.where or x.op in _PASSED or x.op is ops.broadcast:
        return all(map(_is_all_or_nothing, x.inputs[-2:]))
    return isinstance(x, ir.Constant) and bool(np.isin(x.array, (0, -np.inf, np.inf)).all())


def _holds_product(result: Value) -> bool:
    """Whether `result` may be a matrix product that has been worked on, element by element."""
    found = [result]
    for x in found:
        if x.op is None:
            continue
        if x.op is ops.matmul:
            return True
        if x.op.pointwise or x.op in (*_PASSED, ops.scatter):
            found += [y for y in x.inputs if y not in found and len(found) < _SEARCHED]
    return False


def _lengths(view: View, fill: ArrayLike) -> dict[int, Value]:
    """By axis of the frame, the lengths past which a `where` puts `fill`, if it does no more."""
    x, found = view.value, dict[int, Value]()
    _need(x.op is ops.where and ir.uniform(x.inputs[2]) == fill)
    for mask, wanted in _conditions(view.of(x.inputs[0]), True):
        axes = [axis for axis, stride in enumerate(mask.strides) if stride]
        _need(wanted and len(axes) == 1 and (size := mask.value.type.size) in mask.value.shape)
        length = _need(prefix_length(mask.value, mask.value.shape.index(size)))
        _need(length.dtype == INT64 and found.setdefault(axes[0], length) is length)
    return found


def _conditions(mask: View, wanted: bool) -> Iterator[tuple[View, bool]]:
    """Masks that must all have their values for `mask` to have the `wanted` one."""
    mask = mask.underneath()
    x = mask.value
    if x.op is ops.invert:
        yield from _conditions(mask.of(x.inputs[0]), not wanted)
    elif x.op is (ops.bitwise_and if wanted else ops.bitwise_or):
        for operand in x.inputs:
            yield from _conditions(mask.of(operand), wanted)
    else:
        yield mask, wanted
