"""Taking products out of counted loops, as in a recurrent network and its gradient.

A product whose operands do not depend on earlier trips is made for all trips before the loop. One
that is only summed over the trips is made after it. Either way, thin products become one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import Constant, Graph, Node, Type, Value, integers, ops
from rlx.ir.types import FLOAT32, HALVES, kind
from rlx.passes.axes import cut_length, is_zeroed, prefix_lengths
from rlx.passes.corners import within
from rlx.passes.rewrite import Replacement, rewrites, split_operands

#: A product is worth moving from this many multiplications on, and while the side along which the
#: trips would join it is no longer than this.
MIN_PRODUCT, MAX_SIDE = 1 << 16, 1024
#: The most bytes that a loop may keep for one product, over all its trips.
MAX_KEPT_BYTES = 1 << 28

_VIEWS = (ops.reshape, ops.permute, ops.cast)


@rewrites(ops.while_)
def move_products(limit: Value, go: Value, *operands: Value, body: Graph) -> Replacement:
    if not 2 <= integers.bounds(limit)[1] <= MAX_KEPT_BYTES:
        return None
    if not (ir.uniform(go) and ir.uniform(body.outputs[0])):
        return None
    loop = _Loop(limit, operands, body)
    return loop.emit() if loop.before or loop.after else None


def _swap(x: Value) -> Value:
    return ir.move_axis(x, -1, -2)


class _Joining(NamedTuple):
    """How a matrix for each trip makes one tall matrix, in which any padding comes last."""

    order: tuple[int, ...]
    end: Value | None

    def tall(self, x: Value) -> Value:
        x = ir.reshape_to(ir.transpose(x, self.order), (x.shape[0] * x.shape[1], x.shape[2]))
        return within({0: self.end} if self.end else {}, x, 0)

    def apart(self, x: Value, leading: tuple[int, ...]) -> Value:
        x = within({0: self.end} if self.end else {}, x, 0)
        shape = (*(leading[axis] for axis in self.order[:2]), x.shape[1])
        return ir.transpose(ir.reshape_to(x, shape), self.order)


class _Loop:
    def __init__(self, limit: Value, operands: Sequence[Value], body: Graph) -> None:
        self.limit, self.trips, self.body = limit, integers.bounds(limit)[1], body
        #: The length of an array with a row for each trip, if only a run can tell.
        self.ragged = {} if isinstance(limit, Constant) else {0: limit}
        self.carries, self.captures = split_operands(operands, body)
        captured = body.inputs[1 + len(self.carries) :]
        self.outside: dict[Value, Value] = dict(zip(captured, self.captures))
        self.users = Counter([*body.outputs, *(x for node in body.nodes for x in node.inputs)])
        #: The products to make before the loop.
        self.before = [node for node in body.nodes if self._can_precede(node)]
        #: Those to make after it: the carry that each is added to, and the node that adds it.
        self.after = {
            product: (place, addition)
            for place in range(len(self.carries))
            for product, addition in self._summed(place)
        }

    def _is_worthwhile(self, node: Node, side: int, *kept: Value) -> bool:
        a, b = node.inputs
        is_thin = side <= MAX_SIDE and a.type.size * b.shape[-1] >= MIN_PRODUCT
        fits = self.trips * sum(x.type.nbytes for x in kept) <= MAX_KEPT_BYTES
        return a.ndim == 2 and kind(a.dtype) == "f" and is_thin and fits

    def _can_precede(self, node: Node) -> bool:
        if node.op is not ops.matmul:
            return False
        (a, b), (result,) = node.inputs, node.outputs
        return any(
            self._row(x) and self._is_fixed(w) and self._is_worthwhile(node, side, x, result)
            for x, w, side in ((a, b, a.shape[0]), (b, a, b.shape[-1]))
        )

    def _summed(self, place: int) -> list[tuple[Node, Node]]:
        """The products that are added to a carry, if nothing else happens to it."""
        found, total = [], self.body.outputs[1 + place]
        while total.node and total.op is ops.add and self.users[total] == 1:
            addition, (total, term) = total.node, total.inputs
            while term.op in _VIEWS and self.users[term] == 1 and kind(term.dtype) == "f":
                term = term.inputs[0]
            if not (term.node and term.op is ops.matmul and self.users[term] == 1):
                return []
            is_worthwhile = self._is_worthwhile(term.node, term.inputs[1].shape[0], *term.inputs)
            if not is_worthwhile or term.node in self.before:
                return []
            found.append((term.node, addition))
        return found if total is self.body.inputs[1 + place] and self.users[total] == 1 else []

    # Values of the body that can be had outside it

    def _is_fixed(self, x: Value) -> bool:
        return self._is_fixed(x.inputs[0]) if x.op in _VIEWS else x in self.outside

    def _fixed(self, x: Value) -> Value:
        return x.op(self._fixed(x.inputs[0]), **x.attrs) if x.op else self.outside[x]

    def _outer(self, x: Value, trip: Value | int) -> Value | int | None:
        """An integer of the body as it is in one `trip`, if that follows from captures."""
        form, known = integers.affine(x), {**self.outside, self.body.inputs[0]: trip}
        if not form.terms.keys() <= known.keys():
            return None
        return integers.linear((1, form.offset), *((n, known[y]) for y, n in form.terms.items()))

    def _lengths(self, x: Value) -> dict[int, Value] | None:
        """If `x` is a `where` that zeroes padding, the lengths of its axes, as values outside."""
        lengths = prefix_lengths(x.inputs[0]) if is_zeroed(x) else {}
        if not lengths or not self.outside.keys() >= {*lengths.values()}:
            return None
        return {axis: self.outside[length] for axis, length in lengths.items()}

    def _row(self, x: Value) -> tuple[int, Value | int, int] | None:
        """If `x` is another row of a fixed array in each trip: the axis, the first and the step."""
        if x.op in _VIEWS or self._lengths(x):
            return self._row(x.inputs[x.op is ops.where])
        if x.op is not ops.window or x.attrs["overhang"] or x.inputs[0] not in self.outside:
            return None
        base, *starts = x.inputs
        axes = [axis for axis, size in enumerate(x.shape) if size != base.shape[axis]]
        if len(axes) != 1 or x.shape[axes[0]] != 1 or set(x.attrs["steps"]) != {1}:
            return None
        start, last_trip = starts[axes[0]], integers.linear((1, self.limit), (1, -1))
        step = integers.affine(start).terms.get(self.body.inputs[0], 0)
        first, last = (self._outer(start, trip) for trip in (0, last_trip))
        if not step or first is None or last is None:
            return None
        low, high = (first, last) if step > 0 else (last, first)
        is_inside = integers.bounds(low)[0] >= 0 and integers.bounds(high)[1] < base.shape[axes[0]]
        return (axes[0], first, step) if is_inside else None

    def _rows(self, x: Value) -> Value:
        """Such an `x` for every trip, along a new first axis."""
        if x.op is ops.permute:
            return ir.transpose(self._rows(x.inputs[0]), (0, *(1 + i for i in x.attrs["axes"])))
        if lengths := self._lengths(x):
            return within({1 + i: y for i, y in lengths.items()}, self._rows(x.inputs[1]), 0)
        if x.op in _VIEWS:
            rows = ir.astype(self._rows(x.inputs[0]), x.dtype)
        else:
            axis, first, step = self._row(x) or (0, 0, 0)
            base = ir.move_axis(self.outside[x.inputs[0]], axis, 0)
            starts, rest = map(ir.index, [first, *[0] * (x.ndim - 1)]), base.shape[1:]
            place = {"shape": (self.trips, *rest), "steps": (step, *[1] * len(rest))}
            rows = ops.window(base, *starts, **place, overhang=bool(self.ragged))
        return ir.reshape_to(rows, (self.trips, *x.shape))

    def _joining(self, x: Value, axis: int) -> _Joining:
        """How the trips join an axis of the matrix `x`."""
        length = self.outside.get(cut_length(x, axis))  # type: ignore[arg-type]
        if length and not self.ragged:
            return _Joining((1, 0, 2), length * self.trips)
        return _Joining((0, 1, 2), self.limit * x.shape[axis] if self.ragged else None)

    # The new loop

    def emit(self) -> list[Value]:
        made = {node: self._for_every_trip(node) for node in self.before}
        needed = (_unswapped(x) for node in self.after for x in node.inputs)
        kept = [x for x in dict.fromkeys(needed) if not self._row(x)]
        skipped = {addition for _, addition in self.after.values()}

        def step(trip: Value, *carries: Value) -> list[Value]:
            def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
                if node in made:
                    row = ir.slice_axis(made[node], 0, trip, 1)
                    return [ir.reshape_to(row, node.outputs[0].shape)]
                return inputs[:1] if node in skipped else ir.copy_node(node, inputs)

            count = len(self.carries)
            body = Graph(self.body.inputs, self.body.nodes, (*self.body.outputs[1:], *kept))
            trip = integers.assume_trip(trip, self.limit)
            results = ir.inline(body, [trip, *carries[:count], *self.captures], visit)
            rows = (ir.reshape_to(x, (1, *x.shape)) for x in results[count:])
            stacks = (ir.update_axis(x, row, 0, trip) for x, row in zip(carries[count:], rows))
            return [*results[:count], *stacks]

        blank = [ir.unspecified(Type(x.dtype, (self.trips, *x.shape))) for x in kept]
        results = list(ir.repeat(self.limit, step, [*self.carries, *blank]))
        stacks = dict(zip(kept, results[len(self.carries) :]))
        for place, _ in self.after.values():
            results[place] = self.carries[place]
        for node, (place, addition) in self.after.items():
            total = results[place]
            more = _viewed_like(addition.inputs[1], self._sum(node, stacks, total.dtype))
            results[place] = more if ir.uniform(total) == 0 else total + more
        return results[: len(self.carries)]

    def _for_every_trip(self, node: Node) -> Value:
        a, b = node.inputs
        is_left = self._is_fixed(b)
        rows = self._rows(a) if is_left else _swap(self._rows(b))
        weights = self._fixed(b) if is_left else _swap(self._fixed(a))
        joining = self._joining(a, 0) if is_left else self._joining(b, 1)
        product = ops.matmul(joining.tall(rows), weights, **node.attrs)
        product = joining.apart(product, rows.shape[:2])
        return product if is_left else _swap(product)

    def _sum(self, node: Node, stacks: dict[Value, Value], dtype: np.dtype) -> Value:
        def every(x: Value) -> Value:
            plain = _unswapped(x)
            rows = stacks.get(plain) or self._rows(plain)
            return rows if plain is x else _swap(rows)

        left, right = node.inputs
        joining = self._joining(left, 1)
        if joining.order != self._joining(right, 0).order:  # Only zeros times zeros may be skipped.
            joining = _Joining((0, 1, 2), None)
        a, b = joining.tall(_swap(every(left))), joining.tall(every(right))
        # Half precision is summed in float32, which a wider total can keep.
        is_wider = dtype == FLOAT32 and a.dtype in HALVES
        attrs = node.attrs | ({"dtype": dtype} if is_wider else {})
        return ir.astype(ops.matmul(_swap(a), b, **attrs), dtype)


def _unswapped(x: Value) -> Value:
    return x.inputs[0] if x.op is ops.permute and x.attrs["axes"] == (1, 0) else x


def _viewed_like(term: Value, product: Value) -> Value:
    """`product`, rearranged as the product under `term` is."""
    if term.op not in _VIEWS:
        return product
    inner = _viewed_like(term.inputs[0], product)
    return inner if term.op is ops.cast else term.op(inner, **term.attrs)
