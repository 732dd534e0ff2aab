"""A program as explicit loops. Nothing is left to decide, so a printer only spells it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rlx.errors import Source
from rlx.lower.nests.index import Variable
from rlx.lower.nests.plan import Store, buffers_in
from rlx.lower.nests.terms import Buffer, Term


@dataclass(frozen=True, eq=False)
class Assign:
    """Compute all the stores, then make them: for every value of `lane` at once, as vectors."""

    stores: Sequence[Store]
    lane: Variable | None = None


@dataclass(frozen=True, eq=False)
class For:
    """Terms find a variable by its name, so they may give it a smaller range than the loop does."""

    variable: Variable
    start: Term
    stop: Term
    body: Sequence[Statement]


@dataclass(frozen=True, eq=False)
class Share:
    """Tasks, counted by `variable`, that may run in any order and on any threads.

    The local buffers that only the body uses are private to each thread.
    """

    variable: Variable
    stop: Term
    #: Whether there is work enough to pay for other threads.
    pays: Term
    body: Sequence[Statement]


@dataclass(frozen=True, eq=False)
class If:
    test: Term
    body: Sequence[Statement]
    otherwise: Sequence[Statement] = ()


@dataclass(frozen=True, eq=False)
class While:
    test: Term
    body: Sequence[Statement]


@dataclass(frozen=True, eq=False)
class Abandon:
    """End the call if `test` holds, as something that it was compiled to assume is false."""

    test: Term


@dataclass(frozen=True, eq=False)
class Poll:
    """Let Python see a Ctrl-C, if it is time to."""


@dataclass(frozen=True, eq=False)
class Host:
    """Have Python run the program's host step with this number."""

    number: int


@dataclass(frozen=True, eq=False)
class Draw:
    """Store what a sampler gives. Its first operand is the address of a generator."""

    symbol: str
    operands: Sequence[Term]
    result: Buffer


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function of some buffers, no two of which overlap."""

    name: str
    parameters: Sequence[Buffer]
    body: Sequence[Statement]


@dataclass(frozen=True, eq=False)
class Invoke:
    kernel: Kernel
    arguments: Sequence[Buffer]
    lines: tuple[Source, ...]
    #: About how many bytes it reads and writes, and its products' floating-point operations.
    traffic: int
    flops: int


Statement = Assign | For | Share | If | While | Abandon | Poll | Host | Draw | Invoke


def inner(statement: Statement) -> Sequence[Statement]:
    if isinstance(statement, If):
        return [*statement.body, *statement.otherwise]
    return statement.body if isinstance(statement, For | Share | While) else ()


def every(statements: Iterable[Statement]) -> Iterator[Statement]:
    """The statements, and those inside them."""
    for statement in statements:
        yield statement
        yield from every(inner(statement))


def own_terms(statement: Statement) -> list[Term]:
    match statement:
        case Assign():
            return [term for store in statement.stores for term in store.terms]
        case For():
            return [statement.start, statement.stop]
        case Share():
            return [statement.stop, statement.pays]
        case If() | While() | Abandon():
            return [statement.test]
        case Draw():
            return [*statement.operands]
    return []


def own_buffers(statement: Statement) -> Iterator[Buffer]:
    yield from buffers_in(own_terms(statement))
    if isinstance(statement, Assign):
        yield from (store.buffer for store in statement.stores)
    elif isinstance(statement, Invoke):
        yield from statement.arguments
    elif isinstance(statement, Draw):
        yield statement.result


def mentions(statements: Iterable[Statement]) -> Iterator[Buffer]:
    """The buffers of each statement in turn, in an order that is the same in every process."""
    return (x for statement in every(statements) for x in own_buffers(statement))


def written(statements: Iterable[Statement]) -> set[Buffer]:
    assigns = (x for x in every(statements) if isinstance(x, Assign))
    drawn = {x.result for x in every(statements) if isinstance(x, Draw)}
    return {store.buffer for x in assigns for store in x.stores} | drawn
