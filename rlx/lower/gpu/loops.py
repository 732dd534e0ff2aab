"""Loops whose trips a GPU runs at once: a trip to each thread, or to each block of threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rlx import ir
from rlx.errors import Source
from rlx.ir import Graph, Node, Value, copies, integers, ops
from rlx.ir.types import kind
from rlx.lower.gpu.target import GPU, PROCESSORS, WARP
from rlx.lower.nests import bounds, control, costs, scalars, views
from rlx.lower.nests.block import Block
from rlx.lower.nests.index import Dynamic, Index
from rlx.lower.nests.lowering import lower_control, lower_inside
from rlx.lower.nests.plan import Choice, Count, Nest, Repeat, Step, Sum, Total, Verdict, flatten
from rlx.lower.nests.scalars import TRUE, Load
from rlx.lower.nests.spaces import Tiles, ceiling_divide, power_of_two
from rlx.lower.nests.target import Target
from rlx.lower.nests.terms import Term
from rlx.lower.parallel.failures import ErrorCarries, with_errors_apart
from rlx.lower.parallel.forms import Forms, most_trips
from rlx.lower.parallel.marking import ENDS_BY_TEST, TAKES_TURNS, judged

#: A loop with fewer trips is not worth the proof, nor is one that holds more loops or nests.
MIN_TRIPS, MAX_INNER_LOOPS, MAX_NESTS = 8, 8, 192
#: With this many trips, a thread for each keeps the GPU busy.
MANY_TRIPS = 1 << 15
#: Work on this many elements at a time can keep a block busy.
MIN_BLOCK_WIDTH = 2 * WARP
#: A lone thread takes too long over more elements, unless many others are sure to be at work.
MAX_LONE_WIDTH = 32 * WARP
#: The most programs for one loop. A GPU holds a few thousand at once, and is partly idle while the
#: last of them finish, so there should be several times as many.
MAX_PROGRAMS = 1 << 15
#: The most memory for the arrays that the trips under way have to themselves.
MAX_PRIVATE_BYTES = 1 << 29
#: One block gets through this many elements in the time of a launch.
ELEMENTS_PER_LAUNCH = 1 << 13
#: How many trips a loop is taken to make if nothing tells.
USUAL_TRIPS = 32

#: What a loop's body may do to a large array, if it is to have any chance of being parallel.
_PARTIAL_WRITES = (ops.update, ops.scatter, ops.reshape, ops.permute, ops.subtract, *ops.COMBINERS)


class Spread(NamedTuple):
    """How the trips of a loop are shared out. Each program takes every `programs`th share."""

    programs: int
    threads: int
    #: Whether a share has a trip for each thread, rather than one trip for them all.
    in_lanes: bool


def spread(loop: Count) -> Spread:
    trips = max(most_trips(loop), 1)
    private = sum(x.type.nbytes for x in loop.private if x.length > 1)
    room = MAX_PRIVATE_BYTES // max(private, 1)
    if in_lanes := suits_lanes(loop, is_alone=True) and room >= min(trips, MANY_TRIPS):
        # The lanes of a block wait for each other in a loop, so there a block is a single warp.
        has_loops = any(isinstance(x, Repeat | Count) for x in flatten(loop.blocks[0]))
        threads = WARP if has_loops or trips < MANY_TRIPS else 8 * WARP
        trips, room = ceiling_divide(trips, threads), room // threads
    else:
        widest = max((usual for usual, _ in _widths(loop)), default=1)
        most = 8 * WARP if trips > 2 * PROCESSORS else 32 * WARP
        threads = min(max(power_of_two(widest) // 4, WARP), most)
    programs = min(power_of_two(trips), MAX_PROGRAMS, max(power_of_two(room + 1) // 2, 1))
    return Spread(programs, threads, in_lanes)


def suits_lanes(loop: Count, *, is_alone: bool) -> bool:
    """Whether a trip had better have one thread. It `is_alone` if no loop around it is shared."""
    widths = list(_widths(loop))
    if is_alone and most_trips(loop) < MANY_TRIPS:
        return all(most < MIN_BLOCK_WIDTH for _, most in widths)
    widest = max((usual for usual, _ in widths), default=0)
    # A count that the data decides, such as that of `np.unique`, may be far below its bound.
    if widest > MAX_LONE_WIDTH and not bounds.is_given(loop.stop):
        return False
    return widest < MIN_BLOCK_WIDTH or (is_alone and _reads_side_by_side(loop))


def _widths(loop: Count) -> Iterator[tuple[int, int]]:
    """How many threads each nest or parallel loop in a trip could use: usually, and at most."""
    for step in flatten(loop.blocks[0]):
        if isinstance(step, Nest):
            ragged = bounds.stops(step.stores).items()
            share = math.prod(_usual(end, loop) / x.size for x, end in ragged)
            yield math.ceil(step.space.size * share), step.space.size
        elif isinstance(step, Count) and step.totals is not None:
            stop = scalars.as_index(step.stop)
            yield _usual(stop, loop) if stop else USUAL_TRIPS, most_trips(step)


def _usual(length: Index, loop: Count) -> int:
    """A length that comes from the data, as a sparse row's does, is taken as a trip's share."""
    if not length.weights:
        return length.high
    if all(bounds.is_given(x) or x.buffers == {loop.variable} for x in length.weights):
        return length.high // 2
    return max(length.high // most_trips(loop), min(length.high, USUAL_TRIPS))


def _reads_side_by_side(loop: Count) -> bool:
    """Whether neighbouring trips use neighbouring elements."""
    forms, nests = Forms(loop), [x for x in flatten(loop.blocks[0]) if isinstance(x, Nest)]
    accesses = [Load(x.buffer, x.offset, TRUE) for nest in nests for x in nest.stores]
    accesses += [y for nest in nests for x in nest.stores for y in x.loads]
    offsets = [forms.of(x.offset) for x in accesses if x.buffer not in loop.private]
    atoms = (x for offset in offsets for x in offset.weights if isinstance(x, Dynamic))
    is_picked = any(buffer.length > 1 for x in atoms for buffer in x.buffers)
    return not is_picked and all(abs(x.weights.get(forms.trip, 0)) <= WARP for x in offsets)


@dataclass
class Loops:
    """Lowers each loop of one graph, as a parallel one if it can."""

    #: Those of the graph's inputs.
    names: Sequence[str]
    errors: Mapping[Graph, ErrorCarries]
    #: Whether sums must be made in a fixed order.
    is_repeatable: bool
    verdicts: dict[Source | None, Verdict] = field(default_factory=dict)

    def lower(self, block: Block, node: Node) -> Sequence[Term]:
        if not (why := _unpromising(node)):
            fork = block.fork(_within_trip(block.target))
            terms, why = self._try(fork, node, is_inner=block.target.has_counted_loops)
            if terms is not None:
                block.adopt(fork)
                self.verdicts[node.source] = Verdict(node.source, True, why)
                return terms
        self.verdicts[node.source] = Verdict(node.source, False, why)
        return lower_control(block, node)

    def _try(
        self, block: Block, node: Node, *, is_inner: bool
    ) -> tuple[Sequence[Term] | None, str]:
        """The loop's results if it is parallel, and why it is or is not."""
        if errors := self.errors.get(node.attrs["body"]):
            terms = _lower_with_errors_apart(block, node, errors)
        else:
            terms = lower_control(block, node)
        loop = block.steps[-1]
        if not isinstance(loop, Count):
            return None, TAKES_TURNS
        loop, why = judged(loop, self.names, guesses=False)
        if loop.totals is None:
            return None, why
        block.steps[-1] = loop
        return (None, x) if (x := self._obstacle(loop, is_inner)) else (terms, why)

    def _obstacle(self, loop: Count, is_inner: bool) -> str:
        nests = [x for x in flatten(loop.blocks[0]) if isinstance(x, Nest)]
        if len(nests) > MAX_NESTS:
            return "its body is too long for one kernel"
        if not all(self._can_combine(x) for x in loop.totals or ()):
            return "its trips add into one array, in a way that threads cannot share"
        programs = spread(loop).programs
        launches, elements = _effort(loop.blocks[0])
        is_slower = elements / min(programs, PROCESSORS) > launches * ELEMENTS_PER_LAUNCH + (
            elements / PROCESSORS
        )
        if any(isinstance(x.space, Tiles) for x in nests) or (is_slower and not is_inner):
            return "each of its trips has work enough for the whole GPU"
        return ""

    def _can_combine(self, total: Total) -> bool:
        """An array of totals takes atomics, which have only some ops and dtypes."""
        dtype = total.buffer.element
        if total.buffer.length == 1:
            return True
        assert isinstance(total, Sum)
        if kind(dtype) == "f":
            return total.combine is ops.add and dtype.itemsize >= 4 and not self.is_repeatable
        return total.combine is not ops.multiply and dtype.itemsize >= 4


def _unpromising(loop: Node) -> str:
    """What the graph alone shows against a loop."""
    body = loop.attrs["body"]
    if not ir.is_counted(loop):
        return ENDS_BY_TEST
    if integers.bounds(loop.inputs[0])[1] < MIN_TRIPS:
        return "it has too few trips"
    if sum(x.op is ops.while_ for x in body.walk()) > MAX_INNER_LOOPS:
        return "its body is too long for one kernel"
    originals = copies.originals(body)

    def parents(x: Value) -> Sequence[Value]:
        return x.inputs[:2] if x.op in _PARTIAL_WRITES else originals.get(x, ())

    for old, new in zip(body.inputs[1:], body.outputs[1:]):
        if old.type.size > 1 and old not in copies.ancestry(new, parents):
            return "each trip replaces an array that the one before left"
    return ""


def _within_trip(target: Target) -> Target:
    """The work of a trip stays in one block, so nothing is split or repeated to spare a launch."""
    return replace(
        target,
        has_counted_loops=True,
        instructions_per_kernel=GPU.max_scalar_work,
        kernel_bound_size=1,
        max_inline_reduction=0,
        max_accumulated_row=0,
        chunk=lambda space, *_: space.columns,
        min_swapped_bytes=MAX_PRIVATE_BYTES,
        min_recycled_bytes=MAX_PRIVATE_BYTES,
        processors=1,
    )


def _lower_with_errors_apart(block: Block, loop: Node, errors: ErrorCarries) -> Sequence[Term]:
    def emit(*inputs: Value) -> Sequence[Value]:
        integers.assume(inputs[0], *integers.bounds(loop.inputs[0]))
        pairs = zip(inputs, map(views.is_blank, loop.inputs))
        with ir.at(loop.source):  # A blank array stays known as one, and so is not filled.
            given = [ir.unspecified(x.type) if is_blank else x for x, is_blank in pairs]
            return with_errors_apart(loop, given, errors)

    graph = ir.build(emit, [x.type for x in loop.inputs])
    control.settle(block, loop.inputs[2 + len(loop.outputs) :])
    given = [x for i in range(len(loop.outputs)) if (x := control.claim(block, loop, 2 + i))]
    # The new loop is judged by the caller. Those inside it take their own turns.
    rules = {**block.target.rules}
    inner = rules[ops.while_]
    rules[ops.while_] = lambda x, node: (lower_control if node in graph.nodes else inner)(x, node)
    block.target = replace(block.target, rules=rules)
    lowered = lower_inside(block, graph, [*map(block.term, loop.inputs)], given)
    block.steps += lowered.steps
    block.owned |= lowered.owned
    return [*map(lowered.term, graph.outputs)]


def _effort(steps: Sequence[Step]) -> tuple[float, float]:
    """How many launches `steps` would take by themselves, and how many elements they work on."""
    launches = elements = 0.0
    for step in steps:
        if isinstance(step, Nest):
            work = max(costs.instructions(*step.terms) / USUAL_TRIPS, 1)
            launches, elements = launches + 1, elements + step.space.size * work
        elif isinstance(step, Choice | Repeat | Count):
            more, each = _effort([x for block in step.blocks for x in block])
            trips = 1 if isinstance(step, Choice) else USUAL_TRIPS
            if isinstance(step, Count) and most_trips(step) <= scalars.SMALL_INTEGER:
                trips = most_trips(step)
            is_one_launch = isinstance(step, Count) and step.totals is not None
            launches += 1 if is_one_launch else trips * more
            elements += trips * each
    return launches, elements
