"""Writing the trips of a parallel loop with one in each thread of a program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rlx.ir import ops
from rlx.ir.types import BOOL, INT32
from rlx.kernels import spelling
from rlx.kernels.writer import Writer
from rlx.lower.gpu.target import WARP
from rlx.lower.nests import scalars, statements
from rlx.lower.nests.index import Variable
from rlx.lower.nests.plan import Count, Repeat, Store, flatten, own_terms
from rlx.lower.nests.scalars import Load, Reduce
from rlx.lower.nests.statements import Assign, For, If, Statement, While
from rlx.lower.nests.terms import Term, walk
from rlx.lower.parallel import idling
from rlx.lower.parallel.forms import stop_of
from rlx.lower.parallel.lanes import Lanes

#: Asking whether any lane is left takes as long as a trip of a little arithmetic, so such a loop
#: asks after this many trips.
TRIPS_BETWEEN_TESTS, MAX_SHORT_TRIP = 4, 96
#: Several warps vote through shared memory, which takes as long as this many instructions.
BLOCK_VOTE = 256


class _Threads(Lanes):
    def add_to_table(self, store: Store) -> tuple[list[Store], list[Statement]]:
        """An atomic is dear, so none is made that would add nothing."""
        mask = scalars.both(store.mask, scalars.all_of(idling.needed_for_change(store)))
        return [replace(store, mask=mask)], []

    def needs_mask(self, load: Load) -> bool:
        return True

    def trips_between_tests(self, loop: Repeat) -> int:
        steps = list(flatten(loop.blocks[0]))
        terms = walk(term for step in steps for term in own_terms(step))
        waits = any(isinstance(x, Load) and x.offset.weights for x in terms)
        has_loops = any(isinstance(x, Repeat | Count) for x in steps)
        return 1 if waits or has_loops or len(terms) > MAX_SHORT_TRIP else TRIPS_BETWEEN_TESTS

    def cost_of_asking(self) -> int:
        return BLOCK_VOTE if self.lane.size > WARP else 0

    def any(self, test: Term) -> Term:
        if self.lane not in test.free:
            return test
        votes = Reduce(ops.bitwise_or, scalars.cast(test, INT32), self.lane, None)
        return scalars.cast(votes, BOOL)


def write_lanes(writer: Writer, loop: Count, threads: int, first: str, stride: int) -> None:
    """Every `stride`th group of as many trips as there are `threads`, from the `first` on."""
    lanes, stop = _Threads(loop, threads), stop_of(loop)
    begin, body, end = lanes.begin(), lanes.trips(scalars.negative(lanes.trip - stop)), lanes.end()
    outside = dict(writer.registers)
    with writer.scope():
        writer.spread(lanes.lane, "0", threads, None)
        for buffer in dict.fromkeys(statements.mentions([*begin, *body, *end])):
            zero = spelling.constant(0, buffer.element)
            if buffer in lanes.vectors:
                writer.registers[buffer] = writer.let(f"tl.broadcast_to({zero}, [{threads}])", "v")
            elif buffer.length == 1 and (buffer in lanes.loop.private or buffer.space == "local"):
                writer.registers.setdefault(buffer, writer.let(zero, "scalar"))
            elif buffer.space == "local":
                writer.share_out(buffer)
        _write(writer, begin)
        _for(writer, lanes.group, first, (stop + threads - 1) // threads, stride, body)
        writer.line("tl.debug_barrier()")
        _write(writer, end)
    if any(x.buffer not in writer.registers for x in lanes.totals):
        writer.line("tl.debug_barrier()")
    writer.registers = outside


def _for(
    writer: Writer,
    variable: Variable,
    first: str,
    stop: Term,
    stride: int,
    body: Sequence[Statement],
) -> None:
    counter = writer.fresh("turn")
    with writer.scope(f"for {counter} in range({first}, {writer.now(stop)}, {stride}):"):
        writer.bind(variable, counter)
        _write(writer, body)


def _write(writer: Writer, body: Sequence[Statement]) -> None:
    for x in body:
        if isinstance(x, Assign):
            with writer.scope():
                writer.store(x.stores, after_barrier=False)
        elif isinstance(x, For):
            _for(writer, x.variable, writer.now(x.start), x.stop, 1, x.body)
        elif isinstance(x, If) and [*map(type, x.body)] == [Assign] and not x.otherwise:
            # Nothing is stored in between, so the arm can use what the test has computed.
            with writer.scope(), writer.scope(f"if {spelling.unforeseen(writer.value(x.test))}:"):
                _write(writer, x.body)
        elif isinstance(x, If):
            headers = f"if {spelling.unforeseen(writer.now(x.test))}:", "else:"
            for header, arm in zip(headers, (x.body, x.otherwise)):
                with writer.scope(header):
                    _write(writer, arm)
        else:
            assert isinstance(x, While)
            going = writer.let(spelling.unforeseen(writer.now(x.test)), "going")
            with writer.scope(f"while {going}:"):
                _write(writer, x.body)
                writer.line(f"{going} = {spelling.unforeseen(writer.now(x.test))}")
