"""One trip of a loop, forwards with what it must store, and backwards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rlx import ir
from rlx.ir import Graph, Node, Value, integers, ops
from rlx.ir.types import HALVES
from rlx.transforms.dependence import is_inexact
from rlx.transforms.residuals import Halves, Plan, range_of, size_of
from rlx.transforms.reverse import Flow, hands_back

#: The most that one loop keeps for its backward pass, in stacks and checkpoints.
BUDGET_BYTES = 1 << 30
#: A product or a factorisation of more elements is dearer to repeat than to store.
_MAX_REPEATED_OPERAND = 256
#: A carry is rolled back, not stored, if a trip overwrites no more than this much of it.
_ROLLBACK_FRACTION = 0.25


class _Write(NamedTuple):
    """A step on the way from a carry to its next value, and what it takes to undo the step."""

    node: Node
    kept: list[Value]

    def undo(self, known: dict[Value, Value]) -> None:
        before, after = self.node.inputs[0], known[self.node.outputs[0]]
        kept = [known.get(x, x) for x in self.kept]
        if self.node.op is ops.reshape:
            known[before] = ir.reshape_to(after, before.shape)
        else:
            plain = {"combine": None} if self.node.op is ops.scatter else {}
            known[before] = self.node.op(after, *kept, **self.node.attrs | plain)


class Trip:
    """The body of a loop whose inputs are the trip, `carries` carries, and `captures`."""

    def __init__(self, body: Graph, flow: Flow, captures: Sequence[Value], bound: int) -> None:
        self.captures, self.carries = captures, len(body.outputs) - 1
        ranges = [(0, max(bound - 1, 0)), *[None] * self.carries, *map(range_of, captures)]
        self.halves = halves = Halves(body, flow, ranges, _narrow(body))
        #: The carries that the backward loop carries too, with the writes that it undoes.
        self.rolled: dict[int, list[_Write]] = {}
        self._before_undo = Plan([], [])
        self._after_undo = self._stand_alone(bound) or self._store()
        self.residuals = self._before_undo.stored + self._after_undo.stored
        #: The body, with the residuals as further outputs.
        self.forward = halves.forward([*halves.outputs, *self.residuals])

    def _stand_alone(self, bound: int) -> Plan | None:
        """The plan for trips that need nothing from each other but counts and codes.

        Going backwards, each is simply run again, so that loop is as parallel as the first.
        """
        halves = self.halves
        number, fixed = halves.inputs[0], halves.inputs[1 + self.carries :]
        plan = halves.repeat_all({number, *fixed})
        has_effects = any(x.has_effects for x in plan.repeated)
        if has_effects or any(x.shape or is_inexact(x) for x in plan.stored):
            return None
        inner = (y for x in plan.repeated for graph in x.subgraphs.values() for y in graph.walk())
        nodes = [*plan.repeated, *inner]
        products = (x.inputs[0] for x in nodes if x.op is ops.matmul or x.op.library)
        if any(x.type.size > _MAX_REPEATED_OPERAND for x in products):
            usual = halves.plan(halves.needed, fixed=fixed, free=[number])
            return plan if bound * size_of(usual.stored) > BUDGET_BYTES else None
        return plan

    def _store(self) -> Plan:
        halves = self.halves
        number, fixed = halves.inputs[0], halves.inputs[1 + self.carries :]
        stored = set(halves.plan(halves.needed, fixed=fixed, free=[number]).stored)
        kept: list[Value] = []
        versions: list[Value] = []
        for carry, (before, after) in enumerate(zip(halves.inputs[1:], halves.outputs[1:])):
            writes = self._partial_writes(carry)
            chain = [after, *(node.inputs[0] for node in writes)]
            if writes and not stored.isdisjoint(chain):
                self.rolled[carry] = [self._keep_overwritten(node) for node in writes]
                kept += [x for write in self.rolled[carry] for x in write.kept]
                versions += chain
            elif before in stored and after in stored:
                # One stack serves for both: a trip ends with what the next one began with.
                self.rolled[carry] = []
                kept.append(before)
                versions.append(after)
        self._before_undo = halves.plan(kept, fixed=fixed, free=[number])
        free = [number, *versions, *self._before_undo.stored]
        return halves.plan(halves.needed, fixed=fixed, free=free)

    def _partial_writes(self, carry: int) -> list[Node]:
        """The nodes that make a carry's next value, last first, if they leave most of it alone."""
        start, x = self.halves.inputs[1 + carry], self.halves.outputs[1 + carry]
        writes = []
        while x.node and x.op in (ops.update, ops.scatter, ops.reshape):
            writes.append(x.node)
            x = x.inputs[0]
        written = size_of(new for node in writes for new in node.inputs[1:2])
        return writes if x is start and written <= _ROLLBACK_FRACTION * x.type.nbytes else []

    def _keep_overwritten(self, write: Node) -> _Write:
        if write.op is ops.reshape:
            return _Write(write, [])
        old, new, *place = write.inputs
        with self.halves.scope as scope, ir.at(write.source):
            if write.op is ops.update:
                overwritten = ops.window(old, *place, shape=new.shape, **write.attrs)
            else:
                overwritten = ops.gather(old, *place)
        # Reading first lets the write happen in place.
        read, position = scope.nodes.index(overwritten.node), scope.nodes.index(write)  # type: ignore[arg-type]
        scope.nodes.insert(min(read, position), scope.nodes.pop(read))
        return _Write(write, [overwritten, *place])

    def backward(
        self, number: Value, residuals: Sequence[Value], state: Sequence[Value]
    ) -> list[Value]:
        """Take `state` from after a trip to before it.

        It holds the cotangents of the carries, the totals of the captures, and the rolled carries.
        """
        halves, sums = self.halves, len(self.halves.total_types)
        known = {halves.inputs[0]: number, **dict(zip(self.residuals, residuals))}
        known.update(zip(halves.inputs[1 + self.carries :], self.captures))
        self._before_undo.restore(known)
        for (carry, writes), after in zip(self.rolled.items(), state[sums:]):
            known[halves.outputs[1 + carry]] = after
            for write in writes:
                write.undo(known)
        self._after_undo.restore(known)
        rolled = [known[halves.inputs[1 + carry]] for carry in self.rolled]
        return halves.backward(known, state[:sums]) + rolled


def _narrow(body: Graph) -> set[Value]:
    """The inputs and outputs whose cotangents are not sums over the trips, so need not be wide."""
    trip, *operands = body.inputs
    narrow: set[Value] = set()
    for before, after in zip(operands, body.outputs[1:]):
        if before.dtype in HALVES and before not in _handed_back(after):
            narrow |= {before, after}
    for x in operands[len(body.outputs) - 1 :]:
        readers = (node for node in body.nodes if x in node.inputs)
        if x.dtype in HALVES and all(_reads_own_row(node, trip) for node in readers):
            narrow.add(x)
    return narrow


def _handed_back(x: Value) -> set[Value]:
    """The values to which the cotangent of `x` may pass unchanged."""
    found, pending = {x}, [x]
    while pending:
        if (node := pending.pop().node) and hands_back(node):
            pending += set(node.inputs) - found
            found.update(node.inputs)
    return found


def _reads_own_row(node: Node, trip: Value) -> bool:
    """Whether no two trips read the same element through `node`."""
    return node.op is ops.window and any(
        size == 1 and integers.affine(start).terms.keys() == {trip}
        for start, size in zip(node.inputs[1:], node.attrs["shape"])
    )
