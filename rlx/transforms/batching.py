"""Running a graph on a batch. A value is batched if it has one more axis than in the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rlx import ir
from rlx.ir import Graph, Node, Op, Type, Value, ops
from rlx.passes import corners
from rlx.passes.axes import prefix_length
from rlx.transforms import dependence
from rlx.transforms.batch_rules import Operand, batch_primitive
from rlx.transforms.common import align_left, find_rule, get_row, pick, set_row
from rlx.transforms.dependence import is_inexact

Values = Sequence[Value]

_SHORTENED = (ops.matmul, ops.cholesky, ops.lu, ops.triangular_solve)


class Batch(NamedTuple):
    size: int
    #: The elements whose own path leads here, if not all do. At least one does, wherever there is
    #: a loop or an effect. The others compute values that nothing uses.
    active: Value | None = None

    def run(self, graph: Graph, operands: Values) -> list[Value]:
        return ir.inline(graph, operands, self._visit)

    def _visit(self, node: Node, values: Values) -> Values:
        operands = [Operand(x, x.ndim > old.ndim) for x, old in zip(values, node.inputs)]
        for_each = self.active and node.has_effects and node.op is not ops.call
        if not for_each and not any(x.batched for x in operands):
            return ir.copy_node(node, values)
        if rule := find_rule(RULES, node):
            return rule(self, node, operands)
        if self.active and (node.op is ops.matmul or node.op.library):
            # A NaN in an idle element would cross these ops into the gradient of a shared operand.
            operands = self._blanked(node, operands, self.active)
        return batch_primitive(node, self.size, operands)

    @property
    def length(self) -> Value | None:
        """How many are active, if those are the first ones, as in a ragged batch."""
        return prefix_length(self.active, 0) if self.active else None

    def _blanked(self, node: Node, operands: Sequence[Operand], active: Value) -> list[Operand]:
        if not (length := self.length) or node.op not in _SHORTENED:
            return [self._blank_idle(x, active, node.op.library) for x in operands]

        def cut(x: Value, is_square: bool) -> Value:
            """`x`, padded as a ragged array would be, so that backends skip the idle ones."""
            own = corners.corner_of(x) if is_square else corners.zeros_from(x)
            own = own if own.get(0, length) is length else {}
            x, lengths = x.inputs[1] if own else x, {**own, 0: length}
            return corners.padded(lengths, x) if is_square else corners.within(lengths, x, 0)

        return [
            Operand(cut(x, node.op.library and not place), True) if batched else Operand(x, False)
            for place, (x, batched) in enumerate(operands)
        ]

    def _blank_idle(self, x: Operand, active: Value, even_shared: bool) -> Operand:
        if not is_inexact(x.value) or not (x.batched or even_shared):
            return x
        spread = x.spread(self.size)
        return Operand(ops.where(align_left(active, spread.ndim), spread, 0), True)

    def spread(self, values: Values, like: Values, flags: Sequence[bool]) -> list[Value]:
        """`values`, the marked ones with a batch axis before the shape of their `like`."""
        return [
            ir.broadcast_to(x, (self.size, *old.shape)) if flag else x
            for x, old, flag in zip(values, like, flags, strict=True)
        ]

    def type_of(self, type: Type, batched: bool = True) -> Type:
        return Type(type.dtype, (self.size, *type.shape)) if batched else type

    def among_active(self, mask: Value) -> Value:
        mask = ir.broadcast_to(mask, (self.size,))
        return mask & self.active if self.active else mask


def _any(mask: Value) -> Value:
    return ops.reduce(mask, combine=ops.bitwise_or, axes=(0,))


def _merge(mask: Value, a: Value, b: Value) -> Value:
    """`a` for the elements in `mask`, else `b`. Where one is a write to the other, it stays one."""
    if a is b:
        return a
    for chosen, written, old in ((mask, a, b), (~mask, b, a)):
        if written.op in (ops.update, ops.scatter) and written.inputs[0] is old:
            _, new, first, *rest = written.inputs
            if written.op is ops.scatter:
                first = ops.where(ops.gather(chosen, first), first, -1)
                return ops.scatter(old, new, first, *rest, **written.attrs)
            kept = ops.window(old, first, *rest, shape=new.shape, **written.attrs)
            along = written.attrs | {"shape": new.shape[:1], "steps": written.attrs["steps"][:1]}
            new = ops.where(align_left(ops.window(chosen, first, **along), new.ndim), new, kept)
            return ops.update(old, new, first, *rest, **written.attrs)
    return ops.where(align_left(mask, a.ndim), a, b)


def _if(batch: Batch, node: Node, operands: Sequence[Operand]) -> Values:
    predicate, *values = (x.value for x in operands)
    batched = dependence.of_node(node, smooth=False).results_of(x.batched for x in operands)
    branches = node.attrs["then"], node.attrs["otherwise"]

    def run(batch: Batch, graph: Graph) -> Values:
        return batch.spread(batch.run(graph, values), node.outputs, batched)

    if not operands[0].batched:
        return ir.cond(predicate, *(functools.partial(run, batch, graph) for graph in branches))

    def run_for(mask: Value, graph: Graph) -> Values:
        active = batch.among_active(mask)
        taken = functools.partial(run, Batch(batch.size, active), graph)
        if not graph.has_effects and not any(x.op in (ops.while_, ops.call) for x in graph.walk()):
            return taken()
        blank = [batch.type_of(type) for type in graph.output_types]
        return ir.cond(_any(active), taken, lambda: list(map(ir.zeros, blank)))

    then, otherwise = map(run_for, (predicate, ~predicate), branches)
    return [_merge(predicate, a, b) for a, b in zip(then, otherwise)]


def _while(batch: Batch, node: Node, operands: Sequence[Operand]) -> Values:
    body, count = node.attrs["body"], len(node.outputs)
    limit, go, *values = (x.value for x in operands)
    links = dependence.of_trips(body, count, smooth=False)
    go_varies, *batched = links.results_of([False, *(x.batched for x in operands[2:])])
    carries, captures = batch.spread(values[:count], node.outputs, batched), values[count:]

    def step(batch: Batch, trip: Value, carries: Values) -> Values:
        go, *results = batch.run(body, [trip, *carries, *captures])
        return [go, *batch.spread(results, node.outputs, batched)]

    if not (go_varies or operands[0].batched or operands[1].batched):
        return ir.loop(lambda trip, *state: step(batch, trip, state), carries, limit=limit, go=go)

    # Elements finish on different trips. A carry that is the same for all that still run, such as
    # a counter, stays unbatched in the body, and a batched copy keeps each element's last value.
    shared = [not flag for flag in batched]

    def divergent(trip: Value, alive: Value, *state: Value) -> Values:
        go, *results = step(Batch(batch.size, alive), trip, _interleave(state, shared))
        spread = batch.spread(results, node.outputs, shared)
        frozen = [_merge(alive, new, old) for new, old in zip(spread, state)]
        alive = alive & go & (trip + 1 < limit)
        return [_any(alive), alive, *frozen, *pick(results, shared)]

    alive = batch.among_active(go & (limit > 0))
    longest = ops.reduce(limit, combine=ops.maximum, axes=(0,)) if limit.ndim else limit
    start = [alive, *batch.spread(carries, node.outputs, shared), *pick(carries, shared)]
    return ir.loop(divergent, start, limit=longest, go=_any(alive))[1 : 1 + count]


def _interleave(state: Values, shared: Sequence[bool]) -> list[Value]:
    """The carries as the body sees them: the shared ones come from the end of `state`."""
    unbatched = iter(state[len(shared) :])
    return [next(unbatched) if flag else x for x, flag in zip(state, shared)]


def _host(batch: Batch, node: Node, operands: Sequence[Operand]) -> Values:
    enabled = batch.among_active(operands[0].value)

    def call(element: Value, *stacks: Value) -> Values:
        values = [get_row(x.value, element) if x.batched else x.value for x in operands[1:]]
        results = ir.copy_node(node, [get_row(enabled, element), *values])
        return [set_row(stack, element, x) for stack, x in zip(stacks, results)]

    stacks = [ir.zeros(batch.type_of(x.type)) for x in node.outputs]
    return ir.repeat(batch.size, call, stacks) if batch.size else stacks


def _routine(batch: Batch, node: Node, operands: Sequence[Operand]) -> Values:
    if not node.attrs["pointwise"]:
        return batch.run(node.attrs["body"], [x.value for x in operands])
    values, whole = [x.spread(batch.size) for x in operands], Batch(batch.size)
    body = ir.build(lambda *x: whole.run(node.attrs["body"], x), [x.type for x in values])
    return ops.call.bind(*values, **node.attrs | {"body": body})


#: The rules of effects and of nodes that hold graphs, by op or by the tag of a call.
RULES: dict[Op | str, Callable[[Batch, Node, Sequence[Operand]], Values]] = {
    ops.if_: _if,
    ops.while_: _while,
    ops.ROUTINE: _routine,
    ops.host: _host,
    ops.call: lambda batch, node, operands: batch.run(
        node.attrs["body"], [x.value for x in operands]
    ),
}
