"""Reverse mode through While.

If the residuals of every trip fit in memory, the forward loop stacks them. Otherwise it only counts
its trips, and the backward pass takes them a block at a time: it gets the block's first state from
checkpoints, repeats the block to stack its residuals, and unwinds it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rlx import ir
from rlx.ir import Graph, Node, Value, integers, ops
from rlx.passes.dead_code import eliminate_dead_code
from rlx.transforms import dependence
from rlx.transforms.checkpoints import visit_backwards
from rlx.transforms.common import Tangent, get_row, new_stack, pack, plus, set_row, unpack
from rlx.transforms.effects import without_effects
from rlx.transforms.residuals import size_of
from rlx.transforms.reverse import Flow, Recorded
from rlx.transforms.trips import BUDGET_BYTES, Trip

#: With this many checkpoints, and trips in a block, 137,000 trips are repeated at most three times,
#: and 3 million four times.
CHECKPOINTS = BLOCK_TRIPS = 64
#: Fewer checkpoints would repeat a long loop hundreds of times, so these may exceed the budget.
FEWEST_CHECKPOINTS = 4
#: Trips that store little come in blocks of this size, which repay the cost of scheduling them.
SMALL_BLOCK_BYTES = 1 << 14

Values = Sequence[Value]


def record_while(node: Node, inputs: Values, flow: Flow) -> Recorded:
    body, count = node.attrs["body"], len(node.outputs)
    limit, go, carries, captures = inputs[0], inputs[1], inputs[2 : 2 + count], inputs[2 + count :]
    carried, captured = slice(2, 2 + count), slice(2 + count, None)
    bound = max(min(integers.bounds(x)[1] for x in (limit, node.inputs[0])), 0)

    links = dependence.of_node(node, smooth=True)
    varied, useful = links.results_of(flow.wanted), links.operands_of(flow.seeded)[carried]
    active, summed = tuple(a and b for a, b in zip(varied, useful)), flow.wanted[captured]
    inner = Flow((False, *active, *summed), (False, *active), (False,) * (1 + count) + summed)
    trip = Trip(body, inner, captures, bound)

    # A loop that stops on the values being differentiated usually stops far short of its limit.
    converges = dependence.of_trips(body, count, smooth=False).results_of(inner.wanted)[0]
    stacked = bound * size_of(trip.residuals) <= (
        _block_trips(trip, 0) * size_of(trip.residuals) if converges else BUDGET_BYTES
    )
    stacks = [new_stack(x.type, max(bound, 1)) for x in trip.residuals if stacked]
    if not any(x.op is ops.while_ for x in body.walk()):
        # Only a batch's finished elements read rows that no trip wrote, and no loop runs on those.
        stacks = [ir.unspecified(x.type) if dependence.is_inexact(x) else x for x in stacks]

    def forward(number: Value, _: Value, *state: Value) -> Values:
        go, *results = ir.inline(trip.forward, [number, *state[:count], *captures])
        rows = _store(state[count:], number, results[count:])
        return [go, number + 1, *results[:count], *rows]

    trips, *results = ir.loop(forward, [ir.index(0), *carries, *stacks], limit=limit, go=go)
    outputs, stacks = results[:count], results[count:]
    # The clamp tells a later transform how long the backward loop can be.
    trips = ir.index(integers.clamp(limit if ir.is_counted(node) else trips, 0, bound))

    def pullback(cotangents: Sequence[Tangent], totals: Sequence[Tangent]) -> list[Tangent]:
        given = pack(cotangents, outputs, active) + pack(totals[captured], captures, summed)
        sums = [ir.astype(x, type.dtype) for x, type in zip(given, trip.halves.total_types)]
        if stacked:
            finals = [outputs[carry] for carry in trip.rolled]
            sums = _unwind(trip, 0, trips, stacks, sums, finals)
        else:
            sums = _unwind_blocks(trip, trips, bound, carries, sums)
        results = unpack(sums, active + summed)
        return [None, None, *map(plus, totals[carried], results[:count]), *results[count:]]

    return outputs, pullback


def _store(stacks: Values, row: Value, residuals: Values) -> list[Value]:
    return [set_row(stack, row, x) for stack, x in zip(stacks, residuals)]


def _unwind(
    trip: Trip, first: Value | int, count: Value, stacks: Values, sums: Values, finals: Values
) -> list[Value]:
    """Run `count` trips backwards, from their stacked residuals and their final rolled carries."""

    def backward(step: Value, *state: Value) -> Values:
        row = count - 1 - step
        number = ir.index(integers.linear((1, first), (1, row)))
        return trip.backward(number, [get_row(stack, row) for stack in stacks], state)

    return list(ir.repeat(count, backward, [*sums, *finals])[: len(sums)])


def _block_trips(trip: Trip, state_bytes: int) -> int:
    """How many trips to stack at once: enough that copying a state costs no more than they do."""
    row_bytes = max(size_of(trip.residuals), 1)
    trips = max(BLOCK_TRIPS, max(SMALL_BLOCK_BYTES, state_bytes) // row_bytes)
    return max(min(trips, BUDGET_BYTES // 2 // row_bytes), 1)


def _checkpoints(trip: Trip, state_bytes: int) -> int:
    """How many states to store. A loop that fills a large state row by row ends in a few blocks,
    and clearing every slot would take longer than the loop does."""
    room = min(BUDGET_BYTES // 2, CHECKPOINTS * BLOCK_TRIPS * size_of(trip.residuals))
    return min(max(room // max(state_bytes, 1), FEWEST_CHECKPOINTS), CHECKPOINTS)


class _Replay(NamedTuple):
    """A trip, cut down to the carries that its residuals depend on and with no effects."""

    #: From the trip's number, those carries and the captures, to those carries and the residuals.
    graph: Graph
    carries: list[int]


def _replay(trip: Trip) -> _Replay:
    body, count = without_effects(trip.forward), trip.carries
    marked = [i > count for i in range(len(body.outputs))]
    read = dependence.of_trips(body, count, smooth=False).operands_of(marked)
    carries = [carry for carry in range(count) if read[1 + carry] or carry in trip.rolled]

    kept = [1 + carry for carry in carries]
    inputs = (body.inputs[0], *(body.inputs[i] for i in kept), *body.inputs[1 + count :])
    outputs = (*(body.outputs[i] for i in kept), *body.outputs[1 + count :])
    pruned = eliminate_dead_code(Graph(body.inputs, body.nodes, outputs))
    return _Replay(Graph(inputs, pruned.nodes, pruned.outputs), carries)


def _unwind_blocks(
    trip: Trip, trips: Value, bound: int, carries: Values, sums: Values
) -> list[Value]:
    replay = _replay(trip)
    first = [carries[carry] for carry in replay.carries]
    block, size = min(_block_trips(trip, size_of(first)), bound), len(first)
    slots = min(_checkpoints(trip, size_of(first)), -(-bound // block))

    def run(start: Value, count: Value, state: Values, stacks: Values) -> Values:
        def body(step: Value, *state: Value) -> Values:
            results = ir.inline(replay.graph, [start + step, *state[:size], *trip.captures])
            return [*results[:size], *_store(state[size:], step, results[size:])]

        return ir.repeat(count, body, [*state, *stacks])

    def advance(position: Value, blocks: Value, state: Values) -> Values:
        return run(
            position * block, ir.index(integers.clamp(blocks * block, None, bound)), state, []
        )

    def unwind(position: Value, state: Values, sums: Values) -> Values:
        start = position * block
        count = ops.minimum(trips - start, block)
        results = run(start, count, state, [new_stack(x.type, block) for x in trip.residuals])
        finals = [results[replay.carries.index(carry)] for carry in trip.rolled]
        return _unwind(trip, start, count, results[size:], sums, finals)

    return list(visit_backwards((trips - 1) // block + 1, first, advance, unwind, sums, slots))
