"""The body of a kernel: the loops for each of its nests, within its own branches and loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from rlx.ir import ops
from rlx.lower.cpu import lanes, trips
from rlx.lower.cpu.loops import Setting
from rlx.lower.cpu.products import product_loops
from rlx.lower.cpu.rows import row_loops
from rlx.lower.cpu.sweeps import sweep
from rlx.lower.nests import effort, scalars
from rlx.lower.nests.index import Index, Variable, axis_variables, of
from rlx.lower.nests.plan import Check, Choice, Count, Nest, Repeat, Step, Store, Template, flatten
from rlx.lower.nests.spaces import Rows, Tiles
from rlx.lower.nests.statements import Abandon, Assign, Draw, For, If, Poll, Statement, While
from rlx.lower.nests.terms import Term
from rlx.lower.parallel.forms import stop_of

#: A loop that may visit more points than this, in some tens of milliseconds, looks for Ctrl-C.
MAX_UNWATCHED_POINTS = 1 << 22
#: A parallel loop with fewer trips leaves the threads to a parallel loop inside it.
MIN_OUTER_TRIPS = 8
#: How much longer than usual an inner loop of unknown length is feared to be, where asking the
#: threads happens only once.
CAUTION = 32

Inside = Callable[[Sequence[Step]], list[Statement]]


def kernel_body(
    steps: Sequence[Step], setting: Setting, *, repeats: bool = False
) -> list[Statement]:
    """It `repeats` if it is inside a loop of its kernel."""
    statements: list[Statement] = []
    for step in steps:
        if isinstance(step, Check):
            statements.append(Abandon(step.failed))
        elif isinstance(step, Template):
            (enabled, *operands), (result,) = step.operands.values(), step.writes
            draw = Draw(step.details.attrs["call"].symbol, operands, result)
            statements.append(If(enabled, [draw]))
        elif isinstance(step, Nest):
            statements += _loops(step, setting)
        elif isinstance(step, Count) and step.totals is not None:
            statements += _parallel(step, setting, repeats)
        else:
            again = repeats or not isinstance(step, Choice)
            statements += control(step, partial(kernel_body, setting=setting, repeats=again))
    return statements


def _loops(nest: Nest, setting: Setting) -> list[Statement]:
    space = nest.space
    # Scalars that ride along with a nest are stored once. Only a single row's may be its totals.
    is_one_row = isinstance(space, Rows) and space.rows == 1
    once = [x for x in nest.stores if not (x.lanes or is_one_row)]
    each = [x for x in nest.stores if x.lanes or is_one_row]
    if not each:
        statements = []
    elif isinstance(space, Tiles):
        statements = product_loops(space, each, setting)
    elif isinstance(space, Rows):
        statements = row_loops(space, each, setting)
    else:
        statements = sweep(each, axis_variables(space.shape), setting)
    return statements + (sweep(once, [], setting) if once else [])


def control(step: Step, inside: Inside) -> list[Statement]:
    """A branch, or a loop that takes its trips in order."""
    if isinstance(step, Count):
        return _counted(step, of(0), step.stop, inside)
    assert isinstance(step, Choice | Repeat)
    flag = scalars.load(step.flag, of(0))
    if isinstance(step, Choice):
        return [If(flag, *map(inside, step.blocks))]
    return [While(flag, _polls(step) + inside(step.blocks[0]))]


def _counted(loop: Count, start: Term, stop: Term, inside: Inside) -> list[Statement]:
    trip = Variable("trip", ops.NO_LIMIT)
    count = Store(loop.variable, of(0), scalars.position(of(trip)), frozenset())
    return [For(trip, start, stop, [Assign([count]), *_polls(loop), *inside(loop.blocks[0])])]


def _polls(loop: Step) -> list[Statement]:
    return [Poll()] if most_points([loop]) > MAX_UNWATCHED_POINTS else []


def _parallel(loop: Count, setting: Setting, repeats: bool) -> list[Statement]:
    width = lanes.width(setting) if lanes.suits_lanes(loop, setting) else 1
    whole, work = stop_of(loop), trips.trip_work(loop.blocks[0]) + trips.SCALAR_COST

    def some(loop: Count, start: Index, stop: Index, setting: Setting) -> list[Statement]:
        inside = partial(kernel_body, setting=setting, repeats=True)
        if width == 1:
            return _counted(loop, start, stop, inside)
        vectors = lanes.in_lanes(loop, start, stop, _polls, setting)
        has_rest = whole.weights or whole.offset % width
        return vectors + (_counted(loop, stop // width * width, stop, inside) if has_rest else [])

    inner = list(flatten(loop.blocks[0]))
    is_shared_inside = whole.high < MIN_OUTER_TRIPS and any(
        isinstance(x, Count) and x.totals is not None for x in inner
    )
    if not repeats and most_points(loop.blocks[0]) > MAX_UNWATCHED_POINTS:
        work *= CAUTION
    shared = (
        setting.threads
        and not is_shared_inside
        and trips.in_tasks(
            loop, work / (1 if width == 1 else trips.SCALAR_COST), width, some, setting
        )
    )
    return shared or some(loop, of(0), whole, setting)


def most_points(steps: Sequence[Step]) -> float:
    """The most points that the nests of `steps` may visit in all."""

    def of_one(step: Step) -> float:
        if isinstance(step, Nest):
            return (
                step.space.size + (effort.flops(step) if isinstance(step.space, Tiles) else 0) / 64
            )
        if isinstance(step, Count | Repeat):
            return _most_trips(step) * (1 + most_points(step.blocks[0]))
        return max(map(most_points, step.blocks)) if isinstance(step, Choice) else 1

    return sum(map(of_one, steps))


def _most_trips(loop: Count | Repeat) -> float:
    if isinstance(loop, Repeat):
        return math.inf if loop.trips is None else max(loop.trips, 1)
    return max(stop.high, 1) if (stop := scalars.as_index(loop.stop)) else math.inf
