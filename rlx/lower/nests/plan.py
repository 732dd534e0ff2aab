"""A program as loop nests over buffers: a schedule before it has source code or addresses."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rlx.errors import Source
from rlx.ir import Graph, Op, Type
from rlx.ir.types import Shape
from rlx.lower.nests.index import Index, Variable, of
from rlx.lower.nests.scalars import TRUE, Load, accumulate, both, load
from rlx.lower.nests.spaces import Space
from rlx.lower.nests.substitute import replace_loads, substitute
from rlx.lower.nests.terms import Buffer, Term, walk


@dataclass(frozen=True)
class Store:
    """`buffer[offset] = value` where `mask` holds, once for each point of the `lanes`."""

    buffer: Buffer
    offset: Index
    value: Term
    #: Empty for a store that happens once in the whole kernel.
    lanes: frozenset[Variable]
    mask: Term = TRUE
    #: If set, the value is combined atomically with what is there.
    combine: Op | None = None
    #: Whether several points may have one offset.
    repeats: bool = False
    #: Whether the mask leaves out only padding, for which any value will do.
    omits_padding: bool = False
    #: The user's line, for reports.
    source: Source | None = field(default=None, compare=False)

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.offset, self.value, self.mask

    @functools.cached_property
    def is_ordered(self) -> bool:
        """Whether points may give one place different values, so that the last must win."""
        return self.repeats and not self.combine and bool(self.value.free)

    @functools.cached_property
    def loads(self) -> list[Load]:
        terms = walk(self.terms, lambda term: not term.buffers)
        return [term for term in terms if isinstance(term, Load)]


def spelled_out(store: Store) -> Store:
    """`store` as a load and a plain store, if it combines."""
    if not store.combine:
        return store
    old = load(store.buffer, store.offset, store.mask)
    return replace(store, value=accumulate(store.combine, old, store.value), combine=None)


def map_terms(stores: Sequence[Store], function: Callable[[list[Term]], list]) -> list[Store]:
    """Rewrite the expressions of `stores` together, so that what they share is visited once."""
    new = iter(function([term for store in stores for term in store.terms]))
    return [replace(x, offset=next(new), value=next(new), mask=next(new)) for x in stores]


def move(
    stores: Sequence[Store], indices: Mapping[Variable, Index], guard: Term = TRUE
) -> list[Store]:
    """`stores` over other loop variables, at those points where `guard` holds."""

    def lanes(store: Store) -> frozenset[Variable]:
        return frozenset().union(*(indices.get(x, x).free for x in store.lanes))

    moved = map_terms(stores, lambda terms: substitute(terms, indices, guard))
    if guard is not TRUE:
        moved = [replace(x, omits_padding=False) for x in moved]
    return [replace(x, lanes=lanes(x), mask=both(guard, x.mask)) if x.lanes else x for x in moved]


@dataclass(frozen=True, eq=False)
class Nest:
    """Stores that one kernel makes. Every load sees memory as it was before any of them."""

    space: Space
    stores: tuple[Store, ...]
    lines: tuple[Source, ...] = ()

    @property
    def terms(self) -> list[Term]:
        return [term for store in self.stores for term in store.terms]

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset().union(*(term.buffers for term in self.terms))

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(store.buffer for store in self.stores)


class _Compound:
    """A step that runs other steps, as a boolean in memory decides."""

    flag: Buffer
    blocks: tuple[tuple[Step, ...], ...]

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset([self.flag]).union(*(x.reads for block in self.blocks for x in block))

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset().union(*(x.writes for block in self.blocks for x in block))


@dataclass(frozen=True, eq=False)
class Choice(_Compound):
    """Run the first block if the flag is set, else the second."""

    flag: Buffer
    blocks: tuple[tuple[Step, ...], ...]


@dataclass(frozen=True, eq=False)
class Repeat(_Compound):
    """Run the one block while the flag is set."""

    flag: Buffer
    blocks: tuple[tuple[Step, ...], ...]
    trips: int | None = None
    source: Source | None = None
    #: Holds the number of trips from before the first, if only a run can tell that.
    count: Buffer | None = None
    #: The most that this can be.
    most: int = 0
    #: The scalars that hold the number of the trip, and what that stays below.
    counters: tuple[Buffer, ...] = ()
    limit: Term | None = None

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        inside = (x.reads for x in self.blocks[0])
        return frozenset([self.flag, self.count or self.flag]).union(*inside)


@dataclass(frozen=True)
class Sum:
    """A number or an array into which the trips of a loop only `combine` others."""

    buffer: Buffer
    combine: Op
    #: Whether it is a Python int, which must not overflow.
    is_checked: bool = False

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.buffer,)


@dataclass(frozen=True)
class Best:
    """A number that a trip replaces by a lesser one, or else a greater, as `test` compares them."""

    buffer: Buffer
    test: str
    is_least: bool
    #: The numbers that are replaced along with it, such as its position.
    followers: tuple[Buffer, ...]
    #: Whether the first follower is the trip that last replaced them.
    is_dated: bool = False

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.buffer, *self.followers


@dataclass(frozen=True)
class Mark:
    """A number that any trip may set to one constant."""

    buffer: Buffer
    value: Term

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.buffer,)


Total = Sum | Best | Mark


@dataclass(frozen=True, eq=False)
class Count:
    """Run the one block for each value of `variable`, from zero up to what `stop` is on entry."""

    variable: Buffer
    stop: Term
    blocks: tuple[tuple[Step, ...], ...]
    #: The scalars and arrays that each trip writes before it reads them, and nothing else uses.
    private: frozenset[Buffer]
    source: Source | None = None
    #: If the trips may run in any order: all that more than one of them writes. Otherwise None.
    totals: tuple[Total, ...] | None = None

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return self.stop.buffers.union(*(x.reads for x in self.blocks[0]))

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset([self.variable]).union(*(x.writes for x in self.blocks[0]))


@dataclass(frozen=True, eq=False)
class Check:
    """Give up the call if `failed`, as something that it was compiled to assume is then false."""

    failed: Term
    source: Source | None = None
    writes: frozenset[Buffer] = field(default=frozenset(), init=False)

    @property
    def reads(self) -> frozenset[Buffer]:
        return self.failed.buffers


@dataclass(frozen=True, eq=False)
class Opaque:
    """A graph of one node that is not a loop nest, over whole buffers."""

    graph: Graph
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]

    @property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(self.inputs)

    @property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(self.outputs)

    @property
    def lines(self) -> tuple[Source, ...]:
        return tuple(node.source for node in self.graph.nodes if node.source)


@dataclass(frozen=True, eq=False)
class Template:
    """A kernel with loops of its own. Its arrays are named expressions over their axes."""

    name: str
    details: Any
    shapes: Mapping[str, Shape]
    operands: Mapping[str, Term]
    #: Where each result is to be found afterwards.
    results: Mapping[str, Load]
    lines: tuple[Source, ...] = ()
    #: Whether it reads its operands as they are written, masks and all. A library reads arrays.
    is_generated: bool = False

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset().union(*(x.buffers for x in self.operands.values()))

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(x.buffer for x in self.results.values())


Step = Nest | Choice | Repeat | Count | Check | Opaque | Template


class Verdict(NamedTuple):
    """Whether the trips of one of the user's loops run at once, and why."""

    source: Source | None
    is_parallel: bool
    why: str


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    inputs: tuple[Type, ...]
    outputs: tuple[Buffer, ...]
    constants: tuple[np.ndarray, ...]
    loops: tuple[Verdict, ...] = ()
    #: The contents of each input, as the steps read them.
    arguments: Sequence[Term] = ()


def touched(step: Step) -> frozenset[Buffer]:
    return step.reads | step.writes


def flatten(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step, those inside others included."""
    for step in steps:
        yield step
        if isinstance(step, Choice | Repeat | Count):
            for block in step.blocks:
                yield from flatten(block)


def each_step(
    steps: Iterable[Step], function: Callable[[Step], Sequence[Step]]
) -> tuple[Step, ...]:
    """`steps`, with each one at any depth replaced by those that `function` gives."""

    def inside(step: Step) -> Step:
        if not isinstance(step, Choice | Repeat | Count):
            return step
        return replace(step, blocks=tuple(each_step(block, function) for block in step.blocks))

    return tuple(new for step in steps for new in function(inside(step)))


def own_terms(step: Step) -> list[Term]:
    """The terms that a step computes itself, rather than through the steps inside it."""
    match step:
        case Nest():
            return step.terms
        case Template():
            return [*step.operands.values(), *step.results.values()]
        case Check():
            return [step.failed]
        case Count():
            return [step.stop]
        case Repeat(count=Buffer() as count):
            return [Load(x, of(0), TRUE) for x in (step.flag, count)]
        case Choice() | Repeat():
            return [Load(step.flag, of(0), TRUE)]
    return [Load(x, of(0), TRUE) for x in step.inputs + step.outputs]


def own_buffers(step: Step) -> list[Buffer]:
    """Likewise its buffers, in an order that is the same in every process."""
    stored = [x.buffer for x in step.stores] if isinstance(step, Nest) else []
    return buffers_in(own_terms(step)) + ([step.variable] if isinstance(step, Count) else stored)


def buffers_in(terms: Iterable[Term]) -> list[Buffer]:
    return [x.buffer for x in walk(terms, lambda x: not x.buffers) if isinstance(x, Load)]


def uses(steps: Iterable[Step]) -> Counter[Buffer]:
    """How often the steps mention each buffer, at any depth."""
    return Counter(buffer for step in flatten(steps) for buffer in own_buffers(step))


def with_terms(step: Step, function: Callable[[list[Term]], list]) -> Step:
    """`step` with its own terms rewritten, but for a flag or a library's whole buffers."""
    match step:
        case Nest():
            return replace(step, stores=tuple(map_terms(step.stores, function)))
        case Template():
            operands, results = (
                dict(zip(x, function([*x.values()]))) for x in (step.operands, step.results)
            )
            return replace(step, operands=operands, results=results)
        case Check():
            return replace(step, failed=function([step.failed])[0])
        case Count():
            return replace(step, stop=function([step.stop])[0])
    return step


def rename(steps: Iterable[Step], names: Mapping[Buffer, Buffer]) -> list[Step]:
    """`steps` over other buffers."""

    def new(buffer: Buffer) -> Buffer:
        return names.get(buffer, buffer)

    def reload(terms: list[Term]) -> list:
        return replace_loads(terms, names, lambda x: Load(new(x.buffer), x.offset, x.mask))

    def total(x: Total) -> Total:
        x = replace(x, buffer=new(x.buffer))
        return replace(x, followers=tuple(map(new, x.followers))) if isinstance(x, Best) else x

    def renamed(step: Step) -> Step:
        if touched(step).isdisjoint(names):
            return step
        match step := with_terms(step, reload):
            case Opaque():
                return Opaque(
                    step.graph, tuple(map(new, step.inputs)), tuple(map(new, step.outputs))
                )
            case Nest():
                return replace(
                    step, stores=tuple(replace(x, buffer=new(x.buffer)) for x in step.stores)
                )
            case Choice():
                return replace(step, flag=new(step.flag), blocks=blocks(step))
            case Repeat():
                count = step.count and new(step.count)
                return replace(step, flag=new(step.flag), blocks=blocks(step), count=count)
            case Count():
                private, totals = (
                    frozenset(map(new, step.private)),
                    step.totals and tuple(map(total, step.totals)),
                )
                return replace(
                    step,
                    variable=new(step.variable),
                    blocks=blocks(step),
                    private=private,
                    totals=totals,
                )
        return step

    def blocks(step: Choice | Repeat | Count) -> tuple[tuple[Step, ...], ...]:
        return tuple(tuple(map(renamed, block)) for block in step.blocks)

    return [renamed(step) for step in steps]
