"""The Python state that a program can overwrite, as places that a region can journal."""

from __future__ import annotations

import collections
import io
from collections.abc import Callable, Hashable, MutableMapping, MutableSequence, MutableSet
from typing import Any, NamedTuple, TypeGuard

from rlx.errors import TraceError
from rlx.trace.core import containers, moves
from rlx.trace.core.state import UNBOUND, Marker, current
from rlx.trace.core.world import will_outlast_tracing

#: Stands for a value that nothing will read: a variable past its last use, or the result of a path
#: that is certain to raise.
DEAD = Marker("dead")

CONTAINER_KINDS = (MutableSequence, MutableMapping, MutableSet)
BUFFERS = (bytearray, io.BytesIO, io.StringIO)
#: The containers whose items a place can hold.
_FOLLOWED = (list, dict, set, collections.deque)


class _Place:
    def __init__(self, owner: Any, name: str = "") -> None:
        self.owner, self.name = owner, name

    def __hash__(self) -> int:
        return id(self.owner)

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other.owner is self.owner and other.name == self.name


class Cell(_Place):
    """A closure cell. The rewriter keeps in one every variable that a block assigns."""

    def get(self) -> Any:
        try:
            return self.owner.cell_contents
        except ValueError:
            return UNBOUND

    def set(self, value: Any) -> None:
        self.owner.cell_contents = value


class Entry(_Place):
    """A key of a dict that serves as a namespace: a global, or an attribute of an object."""

    def get(self) -> Any:
        try:
            return self.owner[self.name]
        except KeyError:
            return UNBOUND

    def set(self, value: Any) -> None:
        if value is UNBOUND:
            self.owner.pop(self.name, None)
        else:
            self.owner[self.name] = value


class SavedContents(NamedTuple):
    """What a container held at some moment, as `Container.split` gave it."""

    description: Hashable
    children: tuple[Any, ...]

    def are(self, other: SavedContents) -> bool:
        """Whether the two have the same description, and the very same objects as children."""
        identities = [list(map(id, parts.children)) for parts in (self, other)]
        return self.description == other.description and identities[0] == identities[1]


class Contents(_Place):
    """All that a list, a dict, a set or an object with slots holds."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner, f"a {type(owner).__name__}")
        self.container: Any = containers.container_of(owner)

    def get(self) -> SavedContents:
        description, children = self.container.split(self.owner)
        return SavedContents(description, tuple(children))

    def set(self, value: SavedContents) -> None:
        self.container.fill(self.owner, *value)


class _Buffer(_Place):
    """The bytes or the text of one of the `BUFFERS`, and where a stream stands."""

    def get(self) -> Any:
        owner = self.owner
        return bytes(owner) if type(owner) is bytearray else owner.__getstate__()

    def set(self, value: Any) -> None:
        if type(self.owner) is bytearray:
            self.owner[:] = value
        else:
            self.owner.__setstate__(value)


def is_own_buffer(x: Any) -> bool:
    """Whether `x` was made from constants, and so can be read and changed while tracing."""
    return type(x) in BUFFERS and id(x) in current().world.origins


def is_variable(place: object) -> TypeGuard[Cell | Entry | Contents]:
    """Whether containers may be moved to and from `place`. A dict's values count as one."""
    is_dict = isinstance(place, Contents) and type(place.owner) is dict
    return is_dict or isinstance(place, Cell | Entry)


def cells_of(function: Callable[..., object]) -> list[Cell]:
    return list(map(Cell, function.__closure__ or (), function.__code__.co_freevars))


def will_change(thing: Any, attribute: str | None = None) -> None:
    """Call before changing a container's items, or one of an object's attributes.

    This journals what is about to be overwritten, and refuses a change that could not be undone.
    """
    trace = current()
    if is_own_buffer(thing) and trace.birth(thing) >= trace.conditional.start:
        return trace.touch(_Buffer(thing), trace.birth(thing))
    will_outlast_tracing(thing)
    foreign = isinstance(thing, CONTAINER_KINDS) and not isinstance(thing, _FOLLOWED)
    if foreign and not attribute and trace.birth(thing) <= trace.conditional.start:
        raise TraceError(
            f"Changes to this `{type(thing).__name__}` cannot be followed in compiled code.",
            hint="Use a list, a dict, a set or an array.",
        )
    if not containers.is_mutable(thing):
        if 0 < trace.birth(thing) < trace.conditional.start:
            raise TraceError(
                f"A `{type(thing).__name__}` is changed where the data decides how often.",
                hint="Keep the state in lists, dicts, arrays or objects of your own classes.",
            )
        if (
            attribute
            and containers.container_of(thing)
            and containers.is_user_class(type(thing))
            and not isinstance(thing, tuple | BaseException)
            and trace.birth(thing) <= trace.regions[-1].start
        ):
            raise TraceError(
                f"A registered `{type(thing).__name__}` cannot be changed in compiled code.",
                hint="Make a new one and return it, or leave the class unregistered.",
            )
        return
    if id(thing) in trace.doubles or any(id(thing) in region.frozen for region in trace.regions):
        moves.try_moving(thing)
        trace.suspect_records.append(thing)
        raise TraceError(
            f"This {type(thing).__name__} is changed, but whether another variable refers to it "
            "too depends on the path taken, or a custom derivative has copied it.",
            hint="Make a new one rather than changing it, or change it on every path.",
        )
    single = attribute and hasattr(thing, "__dict__") and not hasattr(thing, "__slots__")
    place = Entry(vars(thing), attribute or "") if single else Contents(thing)
    trace.touch(place, trace.birth(thing))
