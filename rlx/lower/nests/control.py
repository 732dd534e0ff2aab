"""Branches and loops. Their results land in fixed buffers, where possible those of operands."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

from rlx import ir
from rlx.ir import Graph, Node, Type, Value, integers, ops
from rlx.ir.types import BOOL, INT64
from rlx.lower.nests import costs, scalars, views
from rlx.lower.nests.block import Block, assign, read
from rlx.lower.nests.facts import unless_zero
from rlx.lower.nests.fusion import fuse
from rlx.lower.nests.plan import Choice, Count, Nest, Repeat, Step, rename
from rlx.lower.nests.results import (
    Moves,
    chain_ends,
    copies,
    cuts_of,
    deliver,
    finish,
    gather_results,
    in_cycles,
)
from rlx.lower.nests.scalars import Load
from rlx.lower.nests.terms import Buffer, Term

#: The most copies of a loop's body that are spent to bring swapped buffers back to their places.
MAX_PERIOD = 4

#: Lowers a subgraph from its arguments and the buffers that it may overwrite.
Lower = Callable[[Graph, Sequence[Term], Iterable[Buffer]], Block]


def settle(block: Block, values: Iterable[Value]) -> None:
    """Store those of `values` that are not worth recomputing inside a subgraph."""
    for x in values:
        term = block.term(x)
        is_slight = costs.work(block.target, term) <= 1 and len(costs.loads(term)) <= 1
        if not is_slight and not scalars.as_index(term):
            block.store(x)


def claim(block: Block, node: Node, place: int) -> Buffer | None:
    """The buffer of an operand, if `node` may overwrite it."""
    x, others = node.inputs[place], node.inputs[:place] + node.inputs[place + 1 :]
    return block.home(x) if x.type.size > 1 and block.home(x) and block.claim(x, others) else None


def branch(block: Block, node: Node, lower: Lower) -> list[Term]:
    predicate, *operands = node.inputs
    settle(block, operands)
    sizes = {(x.dtype, x.type.size) for x in node.outputs}
    useful = [i for i, x in enumerate(node.inputs) if (x.dtype, x.type.size) in sizes]
    given = {buffer for i in useful if (buffer := claim(block, node, i))}
    flag = block.buffer(predicate)
    arguments = [block.term(x) for x in operands]
    graphs: list[Graph] = [node.attrs["then"], node.attrs["otherwise"]]
    blanks = [[*map(views.is_blank, graph.outputs)] for graph in graphs]
    arms = [lower(_without(*pair), arguments, given) for pair in zip(graphs, blanks)]
    homes, unused = [], set(given)
    for i, result in enumerate(node.outputs):
        filled = (x for x in zip(arms, graphs, blanks) if not x[2][i])
        found = (arm.home(graph.outputs[i]) for arm, graph, _ in filled)
        homes.append(next((x for x in found if x in unused), None) or block.allocate(result.type))
        unused.discard(homes[-1])
    block.steps.append(Choice(flag, tuple(map(functools.partial(_arm, homes), arms, blanks))))
    return [read(home, x.shape) for home, x in zip(homes, node.outputs)]


def _without(graph: Graph, blanks: Sequence[bool]) -> Graph:
    outputs = tuple(x for x, is_blank in zip(graph.outputs, blanks) if not is_blank)
    return dataclasses.replace(graph, outputs=outputs) if any(blanks) else graph


def _arm(homes: Sequence[Buffer], arm: Block, blanks: Sequence[bool]) -> tuple[Step, ...]:
    """A result that may hold anything gets just one store, which makes its buffer live."""
    steps = deliver(arm, [home for home, is_blank in zip(homes, blanks) if not is_blank])
    unset = itertools.compress(homes, blanks)
    return *steps, *(assign(x, (), scalars.literal(0, x.type.dtype)) for x in unset)


def loop(block: Block, node: Node, lower: Lower) -> list[Term]:
    target, source = block.target, node.source
    limit, go, *operands = node.inputs
    carries, captures = operands[: len(node.outputs)], operands[len(node.outputs) :]
    settle(block, [limit, *captures])
    for x in (x for x in captures if target.has_counted_loops and x.type.size == 1):
        # Under a mask, the compiler that comes after would not move a load out of the loop.
        if isinstance(term := block.term(x), Load) and term.offset.weights:
            block.store(x)
    homes = [claim(block, node, 2 + i) or _new_carry(block, node, i) for i in range(len(carries))]
    end, zero = block.term(limit), scalars.literal(0, INT64)
    counts = target.has_counted_loops and ir.is_counted(node)
    least, most = integers.bounds(limit)
    if usual := unless_zero(end):
        least, most = max(least, min(usual.low, 0)), min(most, max(usual.high, 0))
    if counts and max(-least, most) <= scalars.SMALL_INTEGER:
        end = scalars.position(scalars.bounded(end, least, most))
    counter = block.allocate(Type(INT64)) if counts else block.copy(zero, Type(INT64))
    flag = block.copy(scalars.both(block.term(go), _is_before(zero, end)), Type(BOOL))
    graph = node.attrs["body"]
    # The first kernel of a trip sets the scalars aside, so the last can replace them as it runs.
    is_flat = not (target.has_counted_loops or any(inner.subgraphs for inner in graph.nodes))
    aside = {x: Buffer(x.type) for x in (counter, *homes) if x.type.size == 1 and is_flat}
    trip, bound = read(aside.get(counter, counter), ()), scalars.as_index(end)
    if bound and 0 < bound.high <= scalars.SMALL_INTEGER:
        trip = scalars.position(scalars.bounded(trip, 0, bound.high - 1))
    arguments = [read(aside.get(home, home), x.shape) for home, x in zip(homes, carries)]
    body = lower(graph, [trip, *arguments, *map(block.term, captures)], homes)
    body.steps[:0] = [assign(copy, (), read(home, ())) for home, copy in aside.items()]
    body.owned.update(aside.values())

    again, *results = body.graph.outputs
    arrays, numbers = gather_results(body, results, homes)
    move = functools.partial(copies, target=target, cuts=cuts_of(body, results, homes))
    following = scalars.apply("add", INT64, trip, scalars.literal(1, INT64))
    ticks = {counter: following, flag: scalars.both(body.term(again), _is_before(following, end))}
    steps, moves = finish(body, arrays, numbers if counts else numbers | ticks)
    is_known = ir.is_counted(node) and bound and not bound.weights
    trips = max(bound.offset, 0) if bound and is_known else None
    # Between the copies of its body, a loop that may end at any trip needs a branch.
    least_bytes = target.min_swapped_bytes + target.bytes_per_branch * (not ir.is_counted(node))
    turns = _turns(moves, made := body.owned - body.given, least_bytes)
    if len(turns) > 2:  # Fewer buffers stay in a cache, and take fewer copies of the body.
        fewer = in_cycles(steps, moves, made)
        if 1 < len(shorter := _turns(fewer[1], made, least_bytes)) < len(turns):
            (steps, moves), turns = fewer, shorter
    if counts and len(turns) > 1:  # Copies of the body take turns, so each must count itself.
        steps += [assign(x, (), ticks[x]) for x in (flag, counter)]
        block.steps.append(assign(counter, (), zero))
    count = None
    if ir.is_counted(node) and trips is None and len(turns) <= 2 and not target.has_counted_loops:
        period = scalars.literal(len(turns), INT64)
        count = block.copy(scalars.apply("floor_divide", INT64, end, period), Type(INT64))
    # Another buffer's name may change with the turns of a loop around this one.
    given = end if all(x.space == "input" for x in end.buffers) else None
    counters = (counter, aside.get(counter, counter))
    repeat = functools.partial(Repeat, flag, source=source, counters=counters, limit=given)
    if len(turns) == 1:
        whole = ((*steps, *move(moves)),)
        private = frozenset().union(*(x.writes for x in whole[0])).difference(homes)
        block.steps.append(
            Count(counter, end, whole, private, source)
            if counts
            else repeat(whole, trips, count=count, most=most)
        )
    elif trips is None and not count:
        block.steps.append(repeat((_alternate(steps, turns, moves, flag, move),)))
    else:
        # The odd trips come first, so that the flag still marks the end of the rest.
        rounds, odd = (None, 0) if trips is None else divmod(trips, len(turns))
        if count:
            rest = scalars.apply("remainder", INT64, end, period)
            is_odd = scalars.both(read(flag, ()), _is_before(zero, rest))
            block.steps.append(Choice(block.copy(is_odd, Type(BOOL)), ((*steps, *move(moves)), ())))
        # With temporary scalars of its own, each copy can also do the counting for the one before.
        passing = [x for x in made if x.type.size == 1 and aside]
        spares = ({x: block.allocate(x.type) for x in passing} for _ in turns)
        bodies = [rename(steps, names | spare) for names, spare in zip(turns, spares)]
        block.steps += [step for each in bodies[:odd] for step in each]
        cycle = tuple(step for each in bodies[odd:] + bodies[:odd] for step in each)
        if aside and isinstance(steps[-1], Nest) and steps[-1].space.size == 1:
            cycle = tuple(fuse(cycle, target))
        block.steps.append(repeat((cycle,), rounds, count=count, most=most // len(turns)))
        homes = [turns[odd].get(home, home) for home in homes]
        block.owned.update(homes)
    return [read(home, x.shape) for home, x in zip(homes, node.outputs)]


def _new_carry(block: Block, node: Node, place: int) -> Buffer:
    x = node.inputs[2 + place]
    buffer = block.allocate(x.type)
    if x.type.size <= 1 or not (ir.is_unspecified(x) or _is_overwritten(node, place)):
        mask = block.cuts[x].mask if x in block.cuts else scalars.TRUE
        block.add(assign(buffer, x.shape, block.term(x), mask=mask), x)
        return buffer
    # One store makes the buffer live from before the loop, so that no trip takes it for another.
    block.add(assign(buffer, (), scalars.literal(0, x.dtype)), x)
    return buffer


def _is_overwritten(loop: Node, place: int) -> bool:
    """Whether each trip writes its own row of a carry, and none reads it."""
    body = loop.attrs["body"]
    old, new = body.inputs[1 + place], body.outputs[1 + place]
    if not ir.is_counted(loop) or new.op is not ops.update or new.inputs[0] is not old:
        return False
    _, row, start, *_ = new.inputs
    is_row = start is body.inputs[0] and row.shape == (1, *old.shape[1:])
    if not is_row or new.attrs["overhang"] or ir.uniform(loop.inputs[0]) != old.shape[0]:
        return False
    uses = [*body.outputs, *(x for node in body.nodes for x in node.inputs)]
    return uses.count(old) == uses.count(new) == 1


def _is_before(trip: Term, end: Term) -> Term:
    if end is scalars.literal(ir.ops.NO_LIMIT, INT64):
        return scalars.TRUE
    return scalars.apply("less", BOOL, trip, end)


def _turns(moves: Moves, spare: set[Buffer], least_bytes: int) -> list[dict[Buffer, Buffer]]:
    """How to rename the body for each trip, so that it reads carries where the last left them.

    The first renames nothing. It is the only one if the carries had better be copied back.
    """
    sources = set(moves.values())
    is_permutation = len(sources) == len(moves) and sources <= spare | moves.keys()
    if not is_permutation or sum(home.type.nbytes for home in moves) < least_bytes:
        return [{}]
    turn = moves | {end: freed for freed, end in chain_ends(moves).items()}
    turns: list[dict[Buffer, Buffer]] = [{}]
    names = turn
    while any(old is not new for old, new in names.items()):
        if len(turns) == MAX_PERIOD:
            return [{}]
        turns.append(names)
        names = {old: turn[new] for old, new in names.items()}
    return turns


def _alternate(
    steps: Sequence[Step],
    turns: Sequence[dict[Buffer, Buffer]],
    moves: Moves,
    flag: Buffer,
    move: Callable[[Moves], list[Step]],
) -> tuple[Step, ...]:
    """One trip for each turn. A loop that ends midway copies its carries back, once."""
    rest: tuple[Step, ...] = ()
    for names in reversed(turns[1:]):
        back = move({home: names[home] for home in moves if names[home] is not home})
        rest = (Choice(flag, ((*rename(steps, names), *rest), tuple(back))),)
    return *steps, *rest
