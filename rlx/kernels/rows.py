"""Writing a nest of rows: pointwise work, and reductions and scans that depend on one another.

A row that fits in one tile is read once. A longer one takes a pass for each stage of reductions,
which computes again whatever it needs.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence

from rlx.ir import ops
from rlx.kernels import extremes
from rlx.kernels.interiors import Interior, inside_borders, interior_of, tests_of_whole_tiles
from rlx.kernels.tiles import Tiling
from rlx.kernels.writer import Ready, Span, Writer
from rlx.lower.gpu.target import PROCESSORS, VECTOR_BYTES
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.bounds import extent, extent_of_total, farthest
from rlx.lower.nests.index import Index, Variable, of
from rlx.lower.nests.plan import Store, map_terms
from rlx.lower.nests.scalars import FALSE, Apply, Reduce, Scan
from rlx.lower.nests.spaces import Rows
from rlx.lower.nests.substitute import replace_terms
from rlx.lower.nests.terms import Term, walk

#: Loading ahead helps a kernel whose programs all start at once, and costs others registers.
MAX_EARLY_PROGRAMS = 4 * PROCESSORS
#: Bounds on what a loop fetches ahead into shared memory.
MAX_PREFETCHED_TILES, MAX_PREFETCH_BYTES = 3, 48 << 10
#: A loop over single columns takes this many in a trip, if each has no more terms than this.
UNROLLED_STEPS, MAX_UNROLLED_TERMS = 4, 100

_KEEP_NAN = ("add", "subtract", "multiply", "fma", "negative", "scale")


def write_rows(
    writer: Writer,
    tiling: Tiling,
    program: str,
    *,
    barrier: bool,
    ready: Ready | None = None,
) -> None:
    """Write what one `program` does. With `barrier`, stores wait for the loads of all threads.

    A nest that is a whole kernel is told which buffers are `ready` when it starts.
    """
    space, stores = tiling.space, list(tiling.nest.stores)
    once = [x for x in stores if not x.lanes and tiling.grid > 1]
    stores = [x for x in stores if x.lanes or tiling.grid == 1]
    parts = space.part.size
    if tiling.in_strips:
        blocks = tiling.grid // parts
        program = writer.let(f"{program} % {blocks} * {parts} + {program} // {blocks}", "program")
    if parts > 1:
        writer.bind(space.part, program if parts == tiling.grid else f"{program} % {parts}")
    if space.shared == "rows":
        writer.spread(space.column, "0", tiling.width, 1)
        partial = [x for x in stores if space.part in x.lanes]
        totals = [x.value for x in partial if isinstance(x.value, Reduce)]
        each = [x for x in stores if space.part not in x.lanes]
        _sweep(writer, tiling, space.row, totals, each, barrier)
        writer.store(partial, after_barrier=barrier)
    else:
        block = program if parts == 1 else f"{program} // {parts}"
        start = "0" if tiling.grid == parts else f"{block} * {tiling.height}"
        with _unless_padding(writer, tiling, stores, start):
            if space.rows > 1:
                writer.spread(space.row, start, tiling.height, 0)
            _columns(writer, tiling, stores, barrier, ready)
    write_once(writer, once, program, barrier=barrier)


def _unless_padding(
    writer: Writer, tiling: Tiling, stores: Sequence[Store], first_row: str
) -> contextlib.AbstractContextManager[None]:
    """A branch that the tiles in the padding of an inner axis do not take, if there are many."""
    row = tiling.space.row
    tests = tests_of_whole_tiles(stores, row, tiling.height)
    if not tests or tiling.grid <= MAX_EARLY_PROGRAMS:
        return contextlib.nullcontext()
    with writer.scope():
        writer.bind(row, first_row)
        exists = writer.value(scalars.all_of(tests))
    return writer.scope(f"if {exists}:")


def _columns(
    writer: Writer, tiling: Tiling, stores: Sequence[Store], barrier: bool, ready: Ready | None
) -> None:
    """Write what a program does with its rows."""
    space = tiling.space
    if tiling.has_passes:
        each = [x for x in stores if space.column in x.lanes]
        _passes(writer, tiling, stores, each, barrier)
        stores = [x for x in stores if space.column not in x.lanes]
    elif space.columns > 1:
        writer.spread(space.column, _chunk_start(writer, tiling), tiling.width, 1)
        terms = [term for store in stores for term in store.terms]
        if ready is not None and tiling.grid <= MAX_EARLY_PROGRAMS:
            writer.wait(terms, ready, is_small=True)
        elif space.shared and (
            inner := inside_borders(tiling) or interior_of(tiling, terms, stores)
        ):
            _store_by_region(writer, inner, stores, barrier)
            stores = []
    writer.store(stores, after_barrier=barrier)


def _store_by_region(
    writer: Writer, inner: Interior, stores: Sequence[Store], barrier: bool
) -> None:
    tests = []
    for variable, (low, high) in inner.ranges.items():
        span = writer.spans[variable]
        tests += [f"({span.start} >= {writer.value(low)})"] * (low is not of(0))
        tests += [f"({span.start} + {span.length} <= {writer.value(high)})"]
    with writer.scope(f"if {' & '.join(tests)}:"):
        for variable in inner.ranges:
            writer.assume(variable, ())
        plain = map_terms(stores, functools.partial(replace_terms, new=inner.answers))
        writer.store(plain, after_barrier=barrier)
    with writer.scope("else:"):
        writer.store(stores, after_barrier=barrier)


def write_share(writer: Writer, tiling: Tiling, first: str, step: int, *, barrier: bool) -> None:
    """Write every `step`th program from the `first` on, but none past a run-time bound."""
    parts = tiling.space.part.size
    down, across = tiling.reach
    count, turn = writer.value(down), writer.fresh("turn")
    columns = writer.value(across)
    with writer.scope(f"for {turn} in range({first}, {count} * {columns}, {step}):"):
        program = (
            turn
            if columns == str(parts) or count == "1"
            else f"{turn} // {columns} * {parts} + {turn} % {columns}"
        )
        write_rows(writer, tiling, writer.let(program, "program"), barrier=barrier)


def write_once(writer: Writer, stores: Sequence[Store], program: str, *, barrier: bool) -> None:
    """Write the scalar stores of a kernel with many programs."""
    if stores:
        with writer.scope(f"if {program} == 0:"):
            writer.store(stores, after_barrier=barrier)


def _chunk_start(writer: Writer, tiling: Tiling) -> str:
    space = tiling.space
    return writer.value(of(space.part) * space.chunk)


def _passes(
    writer: Writer, tiling: Tiling, stores: Sequence[Store], each: Sequence[Store], barrier: bool
) -> None:
    """Sweep the columns once for each stage. Stores for `each` column come in the last sweep."""
    column = tiling.space.column
    stage: dict[Term, int] = {}
    totals = []
    for term in walk(term for store in stores for term in store.terms):
        stage[term] = max((stage[x] for x in term.operands), default=0)
        if isinstance(term, Reduce) and term.variable is column:
            extreme = extremes.extreme_behind(term)
            stage[term] = stage[extreme] if extreme else stage[term] + 1
            totals.append(term)
    last = max([0, *map(stage.__getitem__, totals), *(stage[x] + 1 for s in each for x in s.terms)])
    for now in range(1, last + 1):
        due = [x for x in totals if stage[x] == now]
        if each and now == last:
            _sweep(writer, tiling, column, due, each, barrier)
        else:
            _sweep_hopefully(writer, tiling, due, barrier)


def _sweep_hopefully(
    writer: Writer, tiling: Tiling, totals: Sequence[Reduce], barrier: bool
) -> None:
    """Accumulate with plain products, and again with `scale` only if that gives a NaN."""
    column = tiling.space.column
    quick = [_with_plain_products(x) for x in totals]
    _sweep(writer, tiling, column, quick, [], barrier, bounded_by=totals)
    doubtful = {x: writer.let(writer.value(y)) for x, y in zip(totals, quick) if x is not y}
    if doubtful:
        # Rows past the end are all zeros, which may well give NaNs.
        span = writer.spans.get(tiling.space.row)
        inside = f" & {span.limit}" if span and span.limit else ""
        counts = (
            f"tl.sum((({x} != {x}){inside}).to(tl.int32) + tl.zeros([1, 1], tl.int32))"
            for x in doubtful.values()
        )
        with writer.scope(f"if {' + '.join(counts)} > 0:"):
            _sweep(writer, tiling, column, list(doubtful), [], barrier, bounded_by=totals)
            for total, name in doubtful.items():
                writer.line(f"{name} = {writer.value(total)}")
        writer.names.update(doubtful.items())


def _with_plain_products(total: Reduce) -> Reduce:
    """`total` with a product for each `scale` from which a NaN would reach it."""
    if total.combine is not ops.add:
        return total
    new: dict[Term, Term] = {}
    for x in walk([total.body], lambda x: not (isinstance(x, Apply) and x.name in _KEEP_NAN)):
        assert isinstance(x, Apply)
        name = "multiply" if x.name == "scale" else x.name
        new[x] = Apply(name, x.dtype, *(new.get(y, y) for y in x.operands))
    return Reduce(total.combine, new.get(total.body, total.body), total.variable, total.part)


def _sweep(
    writer: Writer,
    tiling: Tiling,
    variable: Variable,
    totals: Sequence[Reduce],
    stores: Sequence[Store],
    barrier: bool,
    bounded_by: Sequence[Reduce] = (),
) -> None:
    """Loop over this program's share of `variable`, accumulating `totals` and making `stores`.

    The shares follow from where the totals end. Sweeps that stand in for each other must agree on
    them, and so are `bounded_by` the same totals.
    """
    axis = int(variable is tiling.space.column)
    step = (tiling.height, tiling.width)[axis]
    places = {x: y for x in totals if (y := extremes.extreme_behind(x)) and y in totals}
    bodies = (x.body for x in totals if x not in places)
    terms = [*bodies, *(term for store in stores for term in store.terms)]
    writer.hoist(terms, variable)

    def start(x: Reduce | Scan, length: int) -> str:
        shape = writer.shape(x.free - {variable}) or [1, 1]
        shape[axis] = length
        first = scalars.neutral if isinstance(x, Scan) else scalars.identity
        neutral = writer.value(first(x.combine, x.dtype))
        return writer.let(f"tl.broadcast_to({neutral}, {shape})", "total")

    running = [start(x, step) for x in totals]
    scans = (x for x in walk(terms, writer.names.__contains__) if isinstance(x, Scan))
    writer.carries = {x: start(x, 1) for x in scans if x.variable is variable}
    steps = [
        extremes.next_place(x, places[x])
        if x in places
        else scalars.accumulate(x.combine, x, x.body)
        for x in totals
    ]

    def go_through(loop: str, inside: Sequence[Term] | None = None) -> Span:
        counter = writer.fresh("start")
        with writer.scope(f"for {counter} in {loop}:"):
            writer.spread(variable, counter, step, axis)
            if inside is not None:
                writer.assume(variable, inside)
            span = writer.spans[variable]
            # Inside the loop, a reduction stands for its running tile.
            writer.names.update(zip(totals, running))
            for name, new in zip(running, list(map(writer.value, steps))):
                new = f"tl.where({span.limit}, {new}, {name})" if span.limit else new
                writer.line(f"{name} = {new}")
            writer.store(stores, after_barrier=barrier)
        return span

    first, stop = _bounds(writer, tiling, variable, step, bounded_by or totals, stores)
    hint = ""
    if step == 1 == axis and len(walk(terms)) <= MAX_UNROLLED_TERMS:
        hint = f", loop_unroll_factor={UNROLLED_STEPS}"
    elif 1 < tiling.grid <= MAX_EARLY_PROGRAMS and not barrier and (step > 1 or not axis):
        # Many programs hide each other's waits. A few must fetch ahead, where that is safe.
        writer.spans[variable] = Span(axis, step, None)
        hint = f", num_stages={_stages(writer, terms, variable)}"
    if axis and (interior := interior_of(tiling, terms, stores)):
        whole = writer.value(interior.ranges[variable][1] // step * step)
        middle = writer.let(f"tl.maximum(tl.minimum({whole}, {stop}), {first})", "middle")
        go_through(f"tl.range({first}, {middle}, {step}{hint})", [*interior.answers])
        first, hint = middle, ""
    span = go_through(f"{'tl.' * bool(hint)}range({first}, {stop}, {step}{hint})")
    writer.carries = {}
    writer.spans[variable] = span
    tiles = dict(zip(totals, running))
    for total, name in tiles.items():
        if extreme := places.get(total):
            with writer.scope():
                choice = extremes.choice_of(total)
                writer.names.update({extreme.body: tiles[extreme], choice.operands[1]: name})
                name = writer.value(choice)
        writer.names[total] = writer.finish(total, name)


def _bounds(
    writer: Writer,
    tiling: Tiling,
    variable: Variable,
    step: int,
    totals: Sequence[Reduce],
    stores: Sequence[Store],
) -> tuple[str, str]:
    rows = frozenset({tiling.space.row} - {variable})
    ends = [extent_of_total(x, rows) for x in totals]
    end = farthest([*ends, *(extent(x.mask, variable, FALSE, rows) for x in stores)])
    stop = writer.value(end) if end else str(variable.size)
    if end and writer.shape(end.free):  # Each row has its own end.
        stop = writer.let(f"tl.max({stop})", "longest")
    space = tiling.space
    if variable is space.column and not stores and (last := _last_busy_row(space, totals)):
        first_row = f"tl.min({writer.value(space.row)})"
        stop = writer.let(f"tl.where({first_row} < {writer.value(last)}, {stop}, 0)", "stop")
    if space.part.size == 1:
        return "0", stop
    if end and not end.free:  # The parts share what exists, so that none is idle.
        all_parts = space.part.size * step
        chunk = writer.value((end + all_parts - 1) // all_parts * step)
        first = writer.let(f"{writer.value(space.part)} * {chunk}", "first")
    else:
        first, chunk = _chunk_start(writer, tiling), str(space.chunk)
    is_whole = stop == str(variable.size) and variable.size % space.chunk == 0
    return first, f"{first} + {chunk}" if is_whole else f"tl.minimum({first} + {chunk}, {stop})"


def _last_busy_row(space: Rows, totals: Sequence[Reduce]) -> Index | None:
    """The run-time row from which on all `totals` have nothing to combine."""
    ends = [extent(x.body, space.row, scalars.identity(x.combine, x.dtype)) for x in totals]
    return last if (last := farthest(ends)) and last.buffers else None


def _stages(writer: Writer, terms: Sequence[Term], variable: Variable) -> int:
    """How many tiles of a loop are on their way from memory at once."""
    loads = [x for x in costs.loads(*terms) if variable in x.free and x not in writer.names]
    tile_bytes = sum(math.prod(writer.shape(x.free)) * x.dtype.itemsize for x in loads)
    if not all(costs.is_aligned(x, VECTOR_BYTES) for x in loads if len(x.free) > 1):
        return 1
    return 1 + min(MAX_PREFETCH_BYTES // max(tile_bytes, 1), MAX_PREFETCHED_TILES)
