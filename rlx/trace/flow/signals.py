"""How a block of statements ended, and which variables the code after it will read.

The rewriter turns each arm of an `if` and each loop body into a function, out of which `break`,
`continue` and `return` cannot jump. So the function returns a *signal* that says which of them was
reached, or None if it ran to its end. If the data decides that, the signal is an `Either`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from rlx import ir
from rlx.trace.core.containers import ByIdentity
from rlx.trace.core.path_dependent import Either, either, options_of
from rlx.trace.core.python_state import Cell, cells_of
from rlx.trace.core.state import Place, current


class Jump(enum.Enum):
    BREAK = "break"
    CONTINUE = "continue"


BREAK, CONTINUE = Jump.BREAK, Jump.CONTINUE


class Return(NamedTuple):
    value: Any


class Raised(NamedTuple):
    """The signal of a block that ended in an exception, on its way through `finally`."""

    error: BaseException


Signal = Jump | Return | Raised | Either | None
#: A rewritten block of statements.
Block = Callable[[], Signal]


def ran_to_end(signal: Signal) -> ir.Value | bool:
    return signal.holds(lambda x: x is None) if isinstance(signal, Either) else signal is None


def jumped(signal: Signal) -> Signal:
    """`signal`, on the paths where the block is known not to have run to its end."""
    return signal.only(lambda x: x is not None) if isinstance(signal, Either) else signal


def without_continue(signal: Signal) -> Signal:
    """The signal of a loop's trip, for which `continue` is the same as reaching the body's end."""
    if not isinstance(signal, Either):
        return None if signal is CONTINUE else signal
    to_end = ByIdentity(None)
    selector = ir.select(
        signal.holds(lambda x: x is CONTINUE), current().label(to_end), signal.selector
    )
    options = {
        to_end if x is CONTINUE else key: None if x is CONTINUE else x
        for key, x in signal.options.items()
    }
    return either(selector, options)


class Variables(NamedTuple):
    """The local variables that a statement assigns, as the rewriter found them."""

    #: A function that closes over them, which is how the tracer gets at their cells.
    closure: Callable[[], object] | None = None
    #: The names that may be read later, if the statement runs to its end, or reaches `break`,
    #: `continue` or `return`.
    through: Collection[str] = ()
    broken: Collection[str] = ()
    continued: Collection[str] = ()
    returned: Collection[str] = ()

    def places(self) -> tuple[Place, ...]:
        return tuple(cells_of(self.closure)) if self.closure else ()

    def assign(self, place: Place, value: Any) -> None:
        """Set any variable. The statement's own are in its region's journal from the start."""
        if place not in self.places():
            current().touch(place)
        place.set(value)

    def dead(self, places: Iterable[Place], signal: object) -> list[Place]:
        """Those of `places` that nothing reads after `signal`, and so need not be merged."""
        if current().catching:  # A handler may read any of them.
            return []
        after = {id(None): self.through, id(BREAK): self.broken, id(CONTINUE): self.continued}
        live = {name for x in options_of(signal) for name in after.get(id(x), self.returned)}
        # In a class, the cell of `__x` is named `_Class__x`, and would not be found in `live`.
        named = (place for place in places if isinstance(place, Cell) and "__" not in place.name)
        return [place for place in named if place.name not in live]


NO_VARIABLES = Variables()
