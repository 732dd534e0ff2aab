"""A nest of rows as passes along them: one for each stage of reductions that depend on others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from rlx.ir import ops
from rlx.ir.types import FLOAT32, FLOAT64
from rlx.lower.cpu import axes, loops
from rlx.lower.cpu.loops import Setting, Span, around, in_blocks
from rlx.lower.cpu.sweeps import fill, is_for_lengths, sweep, work_of
from rlx.lower.cpu.target import CPU
from rlx.lower.cpu.vectors import MAX_LANES
from rlx.lower.nests import bounds, costs, scalars
from rlx.lower.nests.block import local
from rlx.lower.nests.digits import first_cut
from rlx.lower.nests.index import Variable, of
from rlx.lower.nests.plan import Store, map_terms
from rlx.lower.nests.scalars import TRUE, Apply, Negative, Reduce, Scan
from rlx.lower.nests.spaces import Rows, ceiling_divide
from rlx.lower.nests.statements import Statement
from rlx.lower.nests.substitute import replace_terms, substitute
from rlx.lower.nests.terms import Term, walk

#: Rows that lie side by side in memory are taken this many at a time. Their totals stay in the
#: nearest cache, and each step along them reads a long run.
SIDE_BY_SIDE = 4096
#: With fewer rows or blocks of rows than this, threads share each pass instead.
MIN_ROW_TASKS = 8
#: A longer float32 sum is kept in float64, since each addition rounds.
MAX_ROUNDED_SUM = 1 << 13
#: An element with this many instructions is kept for the later passes, in rows up to this long.
MIN_KEPT_WORK, MAX_KEPT_ROW = 10, 1 << 16
#: Totals side by side take this many elements at a step, in rows this long and nests this simple.
STEP, MIN_STEPPED_ROW, MAX_STEPPED_TERMS = 4, 64, 24


def row_loops(space: Rows, stores: Sequence[Store], setting: Setting) -> list[Statement]:
    is_across = costs.is_contiguous_across(
        costs.loads(*axes.terms_of(stores)), space.row, space.column
    )
    stores, variables = axes.without_divisions(stores, [space.row])
    variables = axes.in_memory_order(stores, variables)
    stores, variables = axes.joined(stores, variables)
    side = variables[-1] if is_across and variables else None
    size = min(SIDE_BY_SIDE, side.size) if side else 1
    stores, column = _in_longer_steps(stores, space.column) if side else (stores, space.column)
    bodies = [x.body for x in walk(axes.terms_of(stores)) if isinstance(x, Reduce | Scan)]
    work = (
        work_of([Store(stores[0].buffer, of(0), x, frozenset()) for x in bodies] + stores)
        * column.size
    )
    if side and setting.threads and any(column in x.lanes for x in stores):
        # Passes that store, scans among them, are shared out by narrower blocks.
        size = min(
            size, max(ceiling_divide(space.rows, 4 * MIN_ROW_TASKS * MAX_LANES), 2) * MAX_LANES
        )

    def passes(stores: list[Store], setting: Setting) -> list[Statement]:
        return _passes(column, side, size, stores, setting)

    def rows(stores: list[Store], setting: Setting) -> list[Statement]:
        if not side:
            return around(variables, stores, setting, passes)
        return around(variables[:-1], stores, setting, partial(in_blocks, side, size, passes))

    blocks = ceiling_divide(space.rows, size)
    has_long_passes = work * size >= 4 * loops.MIN_SHARED_WORK and not _has_scan(stores)
    shares_rows = setting.threads and not (blocks < MIN_ROW_TASKS and has_long_passes)
    # Two tasks would lose each other's updates if their rows were scattered to one place.
    shares_rows &= not any(x.repeats for x in stores)
    if shares_rows and (tasks := loops.tasks(variables, stores, setting, work=work, granule=size)):
        return tasks.run(rows(stores, tasks.setting))
    return rows(stores, setting)


def _in_longer_steps(stores: list[Store], column: Variable) -> tuple[list[Store], Variable]:
    """Plain totals of rows that lie side by side take in several elements for each update."""
    terms = walk(axes.terms_of(stores), is_for_lengths)
    totals = _first_totals(stores, column)
    is_plain = len(terms) <= MAX_STEPPED_TERMS and not any(
        isinstance(x, Scan | Negative) or (isinstance(x, Reduce) and x not in totals) for x in terms
    )
    if not is_plain or column.size < MIN_STEPPED_ROW or any(column in x.lanes for x in stores):
        return stores, column
    step = Variable(column.name, ceiling_divide(column.size, STEP))

    def stepped(total: Reduce) -> Term:
        neutral, parts = scalars.identity(total.combine, total.dtype), []
        for place in (of(step) * STEP + i for i in range(STEP)):
            inside = scalars.within(place, column.size)
            (part,) = substitute([total.body], {column: place}, inside)
            parts.append(scalars.where(inside, part, neutral))
        body = reduce(partial(scalars.accumulate, total.combine), parts)
        return Reduce(total.combine, body, step, None)

    return _replaced(stores, {x: stepped(x) for x in totals}), step


def _has_scan(stores: Sequence[Store]) -> bool:
    return any(isinstance(x, Scan) for x in walk(axes.terms_of(stores)))


def _passes(
    column: Variable, side: Variable | None, size: int, stores: list[Store], setting: Setting
) -> list[Statement]:
    """The work on one row, or on `size` rows that lie next to each other along `side`."""
    beside = [side] if side else []
    place, wanted = of(0), TRUE
    if side:
        start, stop, _ = setting.spans[side]
        place, wanted = of(side) - start, scalars.negative(of(side) - stop)
    lanes = frozenset([column, *beside])
    statements: list[Statement] = []
    end = bounds.stops(stores).get(column)  # No running total is read from there on.
    end = None if end and any(isinstance(x, Reduce) for x in walk([end])) else end
    is_read = scalars.negative(of(column) - end) if end else TRUE
    likely = bounds.likely_size(column, {column: end} if end else {})

    def one_pass(made: list[Store]) -> None:
        inside = setting
        while scan := next((x for x in walk(axes.terms_of(made)) if isinstance(x, Scan)), None):
            running = local(scan.dtype, size)
            statements.extend(fill(running, scalars.neutral(scan.combine, scan.dtype), setting))
            new = scalars.apply(
                scan.combine.name, scan.dtype, scalars.load(running, place), scan.body
            )
            made = _replaced([*made, Store(running, place, new, lanes, wanted)], {scan: new})
            # A mask would keep the running total out of a register, so the loop is cut short.
            # One that counts through several axes becomes a loop for each, with its own end.
            is_one_loop = not first_cut(axes.terms_of(made), [column])
            spans = {column: Span(of(0), end, column.size)} if end and is_one_loop else {}
            inside = replace(setting, spans={**setting.spans, **spans})
        statements.extend(sweep(made, [column, *beside], inside))

    counts = wanted
    while due := _first_totals(stores, column):
        made, found = [], dict[Term, Term]()
        for total in due:
            rounds = (total.dtype, total.combine) == (FLOAT32, ops.add)
            dtype = FLOAT64 if rounds and column.size > MAX_ROUNDED_SUM else total.dtype
            buffer, body = local(dtype, size), scalars.cast(total.body, dtype)
            statements += fill(buffer, scalars.identity(total.combine, dtype), setting)
            made.append(Store(buffer, place, body, lanes, counts, total.combine))
            found[total] = scalars.cast(scalars.load(buffer, place), total.dtype)
        stores = _replaced(stores, found)
        totals = {x.buffer for x in made}
        each = [x for x in stores if column in x.lanes]
        is_last = not _first_totals(stores, column)
        if is_last and not any(x.buffers & totals for x in axes.terms_of(each)):
            made, stores = made + each, [x for x in stores if column not in x.lanes]
        elif not side and likely <= MAX_KEPT_ROW and (end or not _is_ragged(made)):
            kept = {x: local(x.dtype, column.size) for x in _dear_and_shared(made, stores, column)}
            made += [Store(y, of(column), x, lanes, is_read) for x, y in kept.items()]
            stores = _replaced(stores, {x: scalars.load(y, of(column)) for x, y in kept.items()})
            if kept:  # What is kept ends early, and may have been all that said so.
                counts = scalars.both(wanted, is_read)
                stores = [_only_where(is_read, x) if column in x.lanes else x for x in stores]
        one_pass(made)
    if each := [x for x in stores if column in x.lanes]:
        one_pass(each)
    last = [x for x in stores if column not in x.lanes]
    return statements + (sweep(last, beside, setting) if last else [])


def _only_where(test: Term, store: Store) -> Store:
    return replace(store, mask=scalars.both(store.mask, test))


def _replaced(stores: Sequence[Store], new: dict[Term, Term]) -> list[Store]:
    return map_terms(stores, lambda terms: replace_terms(terms, new)) if new else [*stores]


def _first_totals(stores: Sequence[Store], column: Variable) -> list[Reduce]:
    """The reductions that wait for no other."""
    totals = [x for x in walk(axes.terms_of(stores)) if isinstance(x, Reduce)]
    return [x for x in totals if not any(isinstance(y, Reduce) for y in walk([x.body]))]


def _is_ragged(stores: Sequence[Store]) -> bool:
    """Whether a pass may stop at a run-time bound, which keeping whole rows would undo."""
    return any(isinstance(x, Negative) and x.buffers for x in walk(x.value for x in stores))


def _dear_and_shared(now: Sequence[Store], later: Sequence[Store], column: Variable) -> list[Term]:
    """The largest terms of this pass that later ones need, if they are worth keeping."""
    computed = {*walk(x.value for x in now)}
    rest = walk(axes.terms_of(later), computed.__contains__)
    used = dict.fromkeys([*(x for term in rest for x in term.operands), *axes.terms_of(later)])
    shared = (x for x in used if x in computed and isinstance(x, Apply) and column in x.free)
    return [x for x in shared if costs.work(CPU, x) >= MIN_KEPT_WORK]
