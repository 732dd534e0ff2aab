"""Finding that a list's length depends on the path taken, and deciding how much room it gets."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from rlx.errors import TraceError
from rlx.trace.core.placeholders import Keyed, Tail, can_grow, is_window
from rlx.trace.core.python_state import Contents, SavedContents
from rlx.trace.core.state import Place, current
from rlx.trace.flow import growing_lists
from rlx.trace.flow.growing_lists import GrowingList, ListOrDeque
from rlx.trace.flow.row_formats import RowFormat

#: How many lists one branch or loop may make room in. The limit matters for a list that a library
#: makes in there: it seems older than the branch, yet is a new one each time that is traced.
MOST_LISTS = 40
#: A loop that may make this many trips counts as one with no limit.
UNLIMITED_TRIPS = 1 << 31
#: The first room for what a loop with no limit appends to a list, in items and in bytes.
MOST_ROWS, MOST_BYTES = 1 << 16, 1 << 26
#: A loop with a limit gets room for all its trips at once, up to this many bytes.
MOST_PLANNED_BYTES = 1 << 26
#: Room is decided at the first `append` that tracing meets. This factor allows for later ones.
SPARE_ROOM = 4
#: The first room for what branches append to a list outside a While, in items and in bytes.
BRANCH_ROWS, BRANCH_BYTES = 256, 1 << 20


class Extension(NamedTuple):
    """A list, and the items that a path has added to it."""

    items: ListOrDeque
    #: The last may be a `Tail`, if a loop or a branch on that path made it a growing list.
    new: list[Any]

    @property
    def most_added(self) -> int:
        tails = (x for x in self.new if isinstance(x, Tail))
        return len(self.new) + sum(growing_lists.capacity(tail) - 1 for tail in tails)


def extensions(changes: Iterable[tuple[Place, tuple[Any, Any]]]) -> list[Extension]:
    """The lists that got longer, of some places with what each held before and after."""
    return [
        Extension(place.owner, list(after.children[len(before.children) :]))
        for place, (before, after) in changes
        if isinstance(place, Contents)
        and can_grow(place.owner)
        and len(after.children) > len(before.children)
    ]


class GrowthError(TraceError):
    """Paths that meet have left one container with different sizes.

    It is raised through the user's frames, until a branch or a loop can turn the container into a
    growing list and trace its body again. If none can, it reaches the user as a refusal.
    """

    def __init__(self, place: Contents, states: list[SavedContents]) -> None:
        keys = ", or which keys," * isinstance(place.owner, dict)
        super().__init__(
            f"How many items {place.name} has{keys} depends on the data here.",
            hint="Allocate an array at its full size, fill it in, and slice it at the end.",
        )
        self.place, self.longest = place, max(states, key=lambda state: len(state.children))

    @property
    def container(self) -> Any:
        return self.place.owner

    def extension(self) -> Extension | None:
        """What the longest path added, if the container is now a plain list, and is shorter."""
        found = extensions([(self.place, (self.place.get(), self.longest))])
        return found[0] if found and not GrowingList.of(self.container) else None


def let_keys_differ(growth: GrowthError) -> bool:
    """Let paths give a dict or a set different keys. False if it is neither, or if they cannot."""
    x, place = growth.container, growth.place
    if not isinstance(x, dict | set) or Keyed.of(x):
        return False
    longest = place.container.build(type(x), *growth.longest)
    if not Keyed.of(longest):
        pairs = [(key, None) for key in longest] if isinstance(x, set) else [*longest.items()]
        Keyed.let_paths_differ(x, pairs)
    return bool(Keyed.of(x))


def make_room(growth: GrowthError) -> bool:
    """Let a branch change a list's length. False if that is impossible, or is up to a loop."""
    if current().is_carried(growth.container):
        return False
    if (extension := growth.extension()) is None:
        return absorb(growth)
    GrowingList.start(
        extension.items,
        extension.new[-1],
        lambda format: max(branch_room(format), extension.most_added),
    )
    return True


def absorb(growth: GrowthError) -> bool:
    """Move a list's fixed items into its tail, so that paths can remove them. False if none is."""
    items, growing = growth.container, GrowingList.of(growth.container)
    if is_window(items) and not growing:
        GrowingList.absorb_window(items, growth.longest.children[-1])
        return True
    if not can_grow(items) or not (growing.fixed_count if growing else items):
        return False
    GrowingList.absorb(items, branch_room)
    return True


def branch_room(format: RowFormat) -> int:
    return min(max(BRANCH_BYTES // max(format.row_bytes, 1), SPARE_ROOM), BRANCH_ROWS)


def loop_room(trips: int, each: int, format: RowFormat) -> int:
    """The rows that a loop gets, if a trip seems to append `each` items."""
    size = max(format.row_bytes, 1)
    wanted, unlimited = trips * each + 1, min(MOST_ROWS, MOST_BYTES // size)
    planned = min(wanted, max(MOST_PLANNED_BYTES // size, unlimited))
    ample = max(planned, min(SPARE_ROOM * wanted, unlimited))
    return format.room.ample(unlimited if trips >= UNLIMITED_TRIPS else ample)
