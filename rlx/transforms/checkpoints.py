"""Visiting the states of a loop from last to first, in fixed memory, for any number of steps.

This is binomial checkpointing (Griewank and Walther's "revolve"). With `slots` stored states, and
no step repeated more than `repeats` times, `comb(slots + repeats, repeats)` states can be visited.
The schedule is worked out as the loop runs, so one graph serves every length.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from rlx import ir
from rlx.ir import Constant, Value, ops
from rlx.ir.types import INT64
from rlx.transforms.common import get_row, new_stack, set_row, sum_over

#: The schedule is optimal up to this many repeats, and still correct past them.
_MOST_REPEATS = 32

Values = Sequence[Value]


def visit_backwards(
    count: Value,
    first: Values,
    advance: Callable[[Value, Value, Values], Values],
    visit: Callable[[Value, Values, Values], Values],
    results: Values,
    slots: int,
) -> Values:
    """Emit `results = visit(i, state i, results)` for each `i` from `count - 1` down to zero.

    `advance(i, steps, state i)` gives state `i + steps`. Besides `first`, at most `slots` states
    are stored.
    """
    # Each entry of the stack is a position and the state there. Positions rise towards the top.
    stacks = [set_row(new_stack(x.type, slots + 1), 0, x) for x in (ir.index(0), *first)]

    def step_back(trip: Value, top: Value, *rest: Value) -> Values:
        target = count - 1 - trip

        def push(_: Value, top: Value, *stacks: Value) -> Values:
            position, *state = (get_row(stack, top) for stack in stacks)
            steps = _stride(target + 1 - position, slots - top, slots)
            entry = [position + steps, *advance(position, steps, state)]
            return [
                entry[0] < target,
                top + 1,
                *map(set_row, stacks, [top + 1] * len(entry), entry),
            ]

        behind = get_row(rest[0], top) < target
        top, *filled = ir.loop(push, [top, *rest[: len(stacks)]], limit=slots, go=behind)
        state = [get_row(stack, top) for stack in filled[1:]]
        return [top - 1, *filled, *visit(target, state, rest[len(stacks) :])]

    return ir.repeat(count, step_back, [ir.index(0), *stacks, *results])[1 + len(stacks) :]


def _stride(states: Value, free: Value, slots: int) -> Value:
    """How far to go before storing again, with `states` to visit and `free` slots left."""
    reach = _reach(slots)
    repeats = sum_over(ir.astype(get_row(reach, free) < states, INT64), [0])
    repeats = ops.minimum(repeats, _MOST_REPEATS)
    # What lies beyond the new checkpoint must be within the reach of one slot fewer.
    least = states - ops.gather(reach, free - 1, repeats)
    return ops.maximum(ops.maximum(least, ops.gather(reach, free, repeats - 2)), 1)


@functools.cache
def _reach(slots: int) -> Constant:
    """How many states can be visited, by the number of free slots and of repeats."""
    table = [
        [min(math.comb(free + repeats, free), ops.NO_LIMIT) for repeats in range(_MOST_REPEATS + 1)]
        for free in range(slots + 1)
    ]
    return ir.constant(table, INT64)
