"""The innermost loop of a nest, as vectors.

Most vectors lie well inside every array, where no mask excludes a lane. They get a copy of the
body with those masks folded away, and a second copy takes the borders and the end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rlx.ir.types import BOOL, kind
from rlx.lower.cpu.axes import terms_of
from rlx.lower.cpu.loops import Setting, assuming, loop, span_of
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.bounds import (
    Edge,
    edge,
    extreme,
    is_given,
    is_midway,
    other_answer,
    usual_answer,
)
from rlx.lower.nests.facts import Facts
from rlx.lower.nests.index import Index, Variable, of
from rlx.lower.nests.plan import Store, move, spelled_out
from rlx.lower.nests.scalars import FALSE, TRUE, Apply, Load, Negative, parts
from rlx.lower.nests.spaces import ceiling_divide, power_of_two
from rlx.lower.nests.statements import Assign, If, Statement
from rlx.lower.nests.terms import Term, walk

#: No vector has more lanes. Any other width that a long loop gets divides this one.
MAX_LANES = 64
#: How many registers a vector takes up. An addition must wait for the last one to the same
#: register, so running totals take more, unless the loop may be short.
REGISTERS, REGISTERS_FOR_TOTALS = 2, 4
#: An argument mostly fills half of its bound, so from this one on its loop is not short.
LONG_BOUND = 4096
#: A body with more terms has no registers to spare.
MAX_DOUBLED_TERMS = 96
#: A loop of at least `MIN_PART` vectors is cut into parts, at up to `MAX_SEAMS` places.
MAX_SEAMS, MIN_PART = 3, 8


class _Interior(NamedTuple):
    """The masks have these `answers` from `low` up to `high`, on the condition `steady`."""

    answers: dict[Term, Term]
    low: Index
    high: Index
    steady: Term


def width_for(variable: Variable, stores: Sequence[Store], setting: Setting, totals: int) -> int:
    """How many values of `variable` to take at once, with this many running `totals`."""
    terms = walk(terms_of(stores), lambda x: variable not in x.free)
    numbers = [x for x in terms if isinstance(x, Load | Apply) and kind(x.dtype) == "f"]
    arrays = [*(x for x in terms if isinstance(x, Load)), *(x.value for x in stores)]
    lanes = setting.vector_bytes // max(scalars.wide(x.dtype).itemsize for x in numbers + arrays)
    registers = REGISTERS if len(terms) <= MAX_DOUBLED_TERMS else 1
    lengths = [x for x in terms if isinstance(x, Negative) and x.buffers]
    if totals == 1 and not lengths:
        registers = max(min(REGISTERS_FOR_TOTALS, power_of_two(variable.size) // (4 * lanes)), 1)
    elif totals == 1 and variable.size >= LONG_BOUND and all(map(is_given, lengths)):
        registers = REGISTERS_FOR_TOTALS
    return min(lanes * registers, MAX_LANES, variable.size)


def in_vectors(
    variable: Variable, width: int, stores: list[Store], setting: Setting
) -> list[Statement]:
    (start, stop), answers = span_of(variable, stores, setting)
    if width == 1:
        if stop.buffers:
            answers = _with_consequences(answers | _before(variable, stop), stores)
        return loop(variable, start, stop, [Assign(_updates(assuming(stores, answers)))])
    whole, rest = divmod(variable.size, width)
    block = Variable(f"{variable.name}_vector", ceiling_divide(variable.size, width))
    first, end = start // width, (stop + width - 1) // width

    def body(stores: list[Store], at: Index, lanes: int = width) -> list[Statement]:
        lane = Variable("lane", lanes)
        index = at * width + of(lane)
        moved = move(stores, {variable: index}, scalars.within(index, variable.size))
        return [Assign(_updates(moved), lane)]

    if width == variable.size:
        return body(stores, of(0))

    def plain(part: _Interior) -> list[Statement]:
        return body(assuming(stores, part.answers), of(Variable(block.name, whole)))

    def blocks(part: _Interior) -> tuple[Index, Index]:
        return (part.low + width - 1) // width, extreme("minimum", [part.high // width, end])

    seams = MAX_SEAMS if variable.size >= MIN_PART * width else 0
    part, *others = _interiors(variable, stop, stores, setting, seams)
    low, high = blocks(part)
    if not part.answers:
        ending = (
            loop(block, extreme("maximum", [first, of(whole)]), end, body(stores, of(whole), rest))
            if rest
            else []
        )
        return loop(block, first, high, plain(part)) + ending
    if others or low.high > 0:
        chosen = body(stores, of(block))
        for each in (*others, part):
            low, high = blocks(each)
            tests = each.steady, *map(scalars.negative, (low - of(block) - 1, of(block) - high))
            chosen = [If(scalars.all_of(tests), plain(each), chosen)]
        return loop(block, first, end, chosen)
    high = extreme("maximum", [first, high])
    if part.steady is not TRUE:
        either = scalars.where(part.steady, scalars.position(high), scalars.position(first))
        high = scalars.bounded(either, first.low, high.high)
    return loop(block, first, high, plain(part)) + loop(block, high, end, body(stores, of(block)))


def _updates(stores: Sequence[Store]) -> list[Store]:
    return [spelled_out(x) for x in stores if x.mask is not FALSE]


def _interiors(
    variable: Variable, stop: Index, stores: Sequence[Store], setting: Setting, seams: int
) -> list[_Interior]:
    """One for either side of at most this many `seams`, such as a concatenation or a roll has."""
    if not (seams and (seam := _seam(variable, stop, stores, setting))):
        return [_interior(variable, stop, stores, setting)]
    test, (at, beyond, _) = seam
    found: list[_Interior] = []
    for answer, end in (other_answer(beyond), extreme("minimum", [stop, at])), (beyond, stop):
        known = _with_consequences({test: answer} | _before(variable, end), stores)
        known = {x: known[x] for x in known if variable in x.free}  # The rest are read outside too.
        left, start = seams - max(len(found), 1), at if answer is beyond else of(0)
        for part in _interiors(variable, end, assuming(stores, known), setting, left):
            ends = extreme("maximum", [part.low, start]), extreme("minimum", [part.high, end])
            found.append(_Interior(known | part.answers, *ends, part.steady))
    return found


def _seam(
    variable: Variable, stop: Index, stores: Sequence[Store], setting: Setting
) -> tuple[Term, Edge] | None:
    """A test that chooses between two loaded values, and changes far from the loop's ends."""
    for x in reversed(walk(terms_of(stores), lambda x: variable not in x.free)):
        if isinstance(x, Apply) and x.name == "where" and all(map(costs.loads, x.operands[1:])):
            for test, _ in map(_plain_test, parts(x.operands[0], "bitwise_and")):
                found = edge(test, variable, setting.outer)
                if found and found.is_sharp and is_midway(found, variable, stop):
                    return test, found
    return None


def _interior(
    variable: Variable, stop: Index, stores: Sequence[Store], setting: Setting
) -> _Interior:
    answers: dict[Term, Term] = {}
    lows, highs, steady = [of(0)], [of(variable.size)], TRUE
    for test, answer in _requirements(stores, variable):
        if test in answers:
            continue
        if variable not in test.free:
            if isinstance(test, Negative) and not test.buffers:
                answer = TRUE if costs.excluded_share(test) < 0.5 else FALSE
            answers[test] = answer
            steady = scalars.both(
                steady, test if answer is TRUE else scalars.apply("invert", BOOL, test)
            )
        elif (found := edge(test, variable, setting.outer)) and found.is_sharp:
            answers[test] = answer = usual_answer(found, variable, stop) or answer
            (lows if answer is found.beyond else highs).append(found.at)
    ends = extreme("maximum", lows), extreme("minimum", highs)
    return _Interior(_with_consequences(answers, stores), *ends, steady)


def _before(variable: Variable, end: Index) -> dict[Term, Term]:
    test = scalars.negative(of(variable) - end)
    return {test: TRUE} if test.free else {}


def _with_consequences(answers: dict[Term, Term], stores: Sequence[Store]) -> dict[Term, Term]:
    """`answers`, and the other tests in `stores` that must then hold."""
    facts = Facts().where(scalars.all_of(x for x, answer in answers.items() if answer is TRUE))
    others = (x for x in walk(terms_of(stores)) if isinstance(x, Negative) and x not in answers)
    return answers | dict.fromkeys(filter(facts.prove, others), TRUE)


def _requirements(stores: Sequence[Store], variable: Variable) -> Iterator[tuple[Term, Term]]:
    """The tests that make a vector dearer, each with the answer that lets an access happen."""
    terms = walk(terms_of(stores), lambda x: variable not in x.free)
    guards = [x.mask for x in terms if isinstance(x, Load) and not x.is_inside]
    others = [x.mask for x in (*stores, *terms) if isinstance(x, Store | Load)]
    others += [x.operands[0] for x in terms if isinstance(x, Apply) and x.name == "where"]
    needed = [x for mask in guards for x in parts(mask, "bitwise_and") if x is not TRUE]
    moving = [x for mask in others for x in parts(mask, "bitwise_and") if variable in x.free]
    return map(_plain_test, needed + moving)


def _plain_test(x: Term) -> tuple[Term, Term]:
    """A test that is not inverted, and its answer wherever `x` holds."""
    return (x.operands[0], FALSE) if isinstance(x, Apply) and x.name == "invert" else (x, TRUE)
