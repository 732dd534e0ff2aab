"""The state of lowering one graph: each live value as an expression, and the steps so far."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlx.errors import Source
from rlx.ir import Constant, Graph, Node, Type, Value, ops
from rlx.ir.types import Shape, kind
from rlx.lower.nests import costs, expansions, scalars
from rlx.lower.nests.index import Index, axes, axis_variables, of, ravel, stride
from rlx.lower.nests.plan import Nest, Step, Store
from rlx.lower.nests.scalars import TRUE, Load, Reduce
from rlx.lower.nests.spaces import Elements
from rlx.lower.nests.substitute import substitute
from rlx.lower.nests.target import Target
from rlx.lower.nests.terms import Buffer, Term, walk

#: A value that reads what one of this many latest steps wrote is likely to fuse with that step.
RECENT_STEPS = 4
#: An array of this many elements stays in the cache, so storing it costs next to nothing.
MAX_CACHED_SIZE = 1 << 22


class Cut(NamedTuple):
    """The part of an array that is not padding, by lengths that stay the same for a whole call."""

    shape: Shape
    mask: Term


def local(dtype: np.dtype, *shape: int) -> Buffer:
    return Buffer(Type(dtype, shape), "local")


def read(buffer: Buffer, shape: Shape) -> Term:
    """The contents of `buffer` as an array of `shape`."""
    if not buffer.length:
        return scalars.literal(0, buffer.type.dtype)
    offset = ravel(axes(shape), shape)
    if kind(buffer.type.dtype) == "c":
        return scalars.pair(*(scalars.load(buffer, offset * 2 + part) for part in range(2)))
    return scalars.load(buffer, offset)


def at(x: Term, shape: Shape, position: Sequence[Index], guard: Term = TRUE) -> Term:
    """The element at `position` of an array of `shape`. It may lie outside where `guard` fails."""
    return substitute([x], dict(zip(axis_variables(shape), position, strict=True)), guard)[0]


def assign(
    buffer: Buffer,
    shape: Shape,
    value: Term,
    offset: Index | None = None,
    mask: Term = TRUE,
) -> Nest:
    """A nest that stores each element of `value`, by default in row-major order."""
    space = Elements(shape)
    offset, lanes = offset or space.position, space.position.free
    if kind(value.dtype) == "c":
        parts = enumerate(value.operands)
        return Nest(space, tuple(Store(buffer, offset * 2 + i, x, lanes) for i, x in parts))
    return Nest(space, (Store(buffer, offset, value, lanes, mask),))


def _memory_order(x: Term, shape: Shape) -> list[int]:
    """The axes, ending with one along which all the whole temporary arrays of `x` are laid."""
    variables = axis_variables(shape)
    long = {axis for axis in variables if axis.size > 1}
    whole = [y for y in costs.loads(x) if y.buffer.space == "arena" and y.offset.free == long]
    laid = (
        i for i, axis in enumerate(variables) if all(stride(y.offset, axis) == 1 for y in whole)
    )
    last = next(laid, None) if whole and len(long) > 2 else None
    return sorted(range(len(shape)), key=lambda axis: axis == last)


def _reads_first(graph: Graph) -> list[Node]:
    """The nodes, with any read of part of an array before the first write that replaces the array.

    A view is only read when it is used, so the read may come after the write, which would then have
    to work on a copy.
    """
    times: dict[Node | None, float] = {None: -1}
    written: dict[Value, float] = {}
    for time, node in enumerate(graph.nodes):
        times[node] = time
        if node.op in (ops.window, ops.gather) and (x := node.inputs[0]) in written:
            ready = max(times.get(y.node, -1) for y in node.inputs)
            if ready < written[x] and node.outputs[0].type.size < x.type.size:
                times[node] = max(ready, written[x] - 0.5)
        elif node.op in (ops.update, ops.scatter, ops.if_, ops.while_):
            results = {x.type for x in node.outputs}
            for x in node.inputs if node.subgraphs else node.inputs[:1]:
                if x.type in results:
                    written.setdefault(x, time)
    return sorted(graph.nodes, key=times.__getitem__)


class Block:
    """Values stay expressions, over the axis variables of their shape, until they must be stored.

    The block may overwrite the buffers that it `owns`: those it made, and those it was `given`.
    """

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[Term],
        given: Iterable[Buffer],
        constants: dict[Constant, Buffer],
        target: Target,
    ) -> None:
        self.graph, self.constants, self.target = graph, constants, target
        self.terms: dict[Value, Term] = dict(zip(graph.inputs, arguments, strict=True))
        self.given = frozenset(given)
        self.owned = set(self.given)
        #: Loads that reach each element of their buffer exactly once, in any order.
        self.rearranged: set[Term] = set()
        #: The rows and columns of the reductions so far that give each program whole rows.
        self.reduced: set[tuple[int, int]] = set()
        self.cuts: dict[Value, Cut] = {}
        self.steps: list[Step] = []
        self.lines: dict[Value, tuple[Source, ...]] = {}
        #: The node being lowered, and its number.
        self.node: Node | None = None
        self.now = 0
        self.nodes = _reads_first(graph)
        self.last_use: dict[Value, float] = {
            x: time for time, node in enumerate(self.nodes) for x in node.inputs
        }
        self.last_use.update(dict.fromkeys(graph.outputs, math.inf))
        self.users = Counter(x for node in graph.nodes for x in set(node.inputs))
        self.users.update(set(graph.outputs))
        #: How many of those users are about all of the value, shifted or rolled.
        self.shifts = Counter(
            node.inputs[0]
            for node in graph.nodes
            if node.op in (ops.window, ops.gather)
            and 1 <= 2 * node.outputs[0].type.size // max(node.inputs[0].type.size, 1) <= 2
        )
        self.reductions = expansions.count_reductions(graph, target)

    def fork(self, target: Target) -> Block:
        """A copy in which to try something out, for another target."""
        twin = copy.copy(self)
        for name in ("terms", "owned", "rearranged", "reduced", "steps", "lines", "constants"):
            setattr(twin, name, getattr(self, name).copy())
        twin.target = target
        return twin

    def adopt(self, fork: Block) -> None:
        """Go on from where `fork` has got to."""
        self.constants |= fork.constants
        vars(self).update(vars(fork), target=self.target, constants=self.constants)

    def last_user(self, x: Value) -> Node | None:
        """The last node to use `x`, unless the graph gives it as a result."""
        last = self.last_use.get(x, math.inf)
        return self.nodes[int(last)] if last < math.inf else None

    def term(self, x: Value) -> Term:
        if not x.type.size:
            return scalars.literal(0, x.dtype)
        if not isinstance(x, Constant):
            return self.terms[x]
        if x.type.size == 1:
            return scalars.literal(x.array.reshape(()), x.dtype)
        if x not in self.constants:
            self.constants[x] = Buffer(x.type, "constant", len(self.constants))
        return read(self.constants[x], x.shape)

    def allocate(self, type: Type) -> Buffer:
        buffer = Buffer(type)
        self.owned.add(buffer)
        return buffer

    def add(self, nest: Nest, *origins: Value) -> None:
        """Append a nest that computes `origins`, or else the current node."""
        if nest.space.size:
            node = origins[-1].node if origins else self.node
            stores = tuple(replace(x, source=node.source if node else None) for x in nest.stores)
            self.steps.append(Nest(nest.space, stores, self.sources(*origins)))

    def sources(self, *origins: Value) -> tuple[Source, ...]:
        """The user's lines behind `origins`, or behind the current node, since they were stored."""
        node = None if origins else self.node
        lines = [line for x in (node.inputs if node else origins) for line in self.lines.get(x, ())]
        return tuple(dict.fromkeys([*lines, node.source] if node and node.source else lines))

    def copy(self, term: Term, type: Type, *origins: Value) -> Buffer:
        """A new buffer that holds `term`."""
        buffer = self.allocate(type)
        self.add(assign(buffer, type.shape, term), *origins)
        return buffer

    def home(self, x: Value) -> Buffer | None:
        """The buffer that holds exactly `x`, in row-major order, if there is one."""
        term = self.term(x)
        if len(term.buffers) == 1:
            (buffer,) = term.buffers
            fits = (buffer.type.dtype, buffer.type.size) == (x.dtype, x.type.size)
            return buffer if fits and term is read(buffer, x.shape) else None
        return None

    def store(self, x: Value) -> None:
        """Move `x` to new memory, in as few bytes as hold it, and transposed as its sources are."""
        term = scalars.narrowest(self.term(x))
        order = _memory_order(term, x.shape)
        shape = tuple(x.shape[axis] for axis in order)
        position = [axes(shape)[order.index(axis)] for axis in range(x.ndim)]
        buffer = self.copy(at(term, x.shape, position), Type(term.dtype, shape), x)
        stored = at(read(buffer, shape), shape, [axes(x.shape)[axis] for axis in order])
        self.rearranged.add(stored)
        self._now_is(x, stored)

    def buffer(self, x: Value) -> Buffer:
        """A buffer that holds exactly `x`."""
        if not (buffer := self.home(x)):
            buffer = self.copy(self.term(x), x.type, x)
            self._now_is(x, read(buffer, x.shape))
        return buffer

    def _now_is(self, x: Value, stored: Term) -> None:
        self.terms[x] = scalars.cast(stored, x.dtype)
        self.lines.pop(x, None)

    def is_free_to_store(self, x: Value) -> bool:
        """Whether a kernel just before could store `x` as it goes, with no launch of its own."""
        term = self.term(x)
        recent = (step.writes for step in self.steps[-RECENT_STEPS:] if isinstance(step, Nest))
        fresh = term.buffers & frozenset().union(*recent)
        follows = 1 < x.type.size <= MAX_CACHED_SIZE and any(b.length == x.type.size for b in fresh)
        return follows and not any(isinstance(part, Reduce) for part in walk([term]))

    def is_reduced_expansion(self, x: Value) -> bool:
        """Whether `x` is far larger than what it loads, and only ever ends up in reductions."""
        size = x.type.size
        return x in self.reductions and expansions.is_expansion(self.target, self.term(x), size)

    def is_whole(self, x: Value) -> bool:
        """Whether `x` is all of one buffer, perhaps reshaped and transposed."""
        term = self.term(x)
        fits = isinstance(term, Load) and term.buffer.length == x.type.size
        return fits and (term in self.rearranged or bool(self.home(x)))

    def claim(self, x: Value, also_read: Iterable[Value] = ()) -> Load | None:
        """Where `x` lies, if the current node may overwrite it.

        Values that still need the old contents, `also_read` among them, are stored first if they
        are smaller than a copy.
        """
        term, needed = self.term(x), set(also_read)
        if not (isinstance(term, Load) and term.buffer in self.owned and self.is_whole(x)):
            return None
        readers = [
            value
            for value, other in self.terms.items()
            if term.buffer in other.buffers
            and (value in needed or self.last_use.get(value, -1) > self.now)
        ]
        if sum(value.type.size for value in readers) >= x.type.size:
            return None
        for value in readers:
            self.store(value)
        return term

    def scalar_index(self, x: Value, low: int, high: int) -> Index:
        """An int64 scalar, clamped to a range."""
        return of(low) if low == high else scalars.clamp(self.term(x), low, high)
