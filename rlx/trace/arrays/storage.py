"""The memory behind an array. A write makes a new version of it, so the graph stays pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rlx import ir
from rlx.errors import TraceError, user_source
from rlx.trace.arrays.views import View
from rlx.trace.core.state import current, now


class Link(NamedTuple):
    """On the paths where `holds`, a storage is really this `view` of the older storage `hub`."""

    holds: ir.Value
    hub: Storage
    view: View


class Doubt(NamedTuple):
    """The contents of a storage after a write that may or may not have reached it."""

    error: TraceError


class Storage:
    """After `if c: x = x / 2`, `x` is a new array on one path and the old one on the other.

    Such a storage has links, through which writes travel both ways on the paths that call for it.
    Where even that is not known, storages are *twins*: a write to one puts the other in doubt.
    """

    __slots__ = ("born", "checked", "contents", "is_hub", "links", "own", "seen", "twins", "type")

    def __init__(self, value: ir.Value, links: tuple[Link, ...] = ()) -> None:
        self.type, self.links, self.born = value.type, links, now()
        #: Whether it has memory of its own on some path, where none of its links holds.
        self.own = True
        self.twins: list[Storage] = []
        self.contents: ir.Value | Doubt = value
        #: The hubs' contents when `contents` was last right.
        self.seen = self._hub_contents()
        #: The trace's `hub_writes` when the hubs were last found to be as `seen`.
        self.checked, self.is_hub = current().hub_writes if links else None, False
        for link in links:
            link.hub.is_hub = True

    def _hub_contents(self) -> tuple[ir.Value | Doubt, ...]:
        return tuple(link.hub.latest() for link in self.links)

    def get(self) -> tuple[ir.Value | Doubt, tuple[ir.Value | Doubt, ...]]:
        return self.contents, self.seen

    def set(self, value: tuple[ir.Value | Doubt, tuple[ir.Value | Doubt, ...]]) -> None:
        self.contents, self.seen = value
        self.checked = None
        if self.is_hub:
            current().hub_writes += 1

    def latest(self) -> ir.Value | Doubt:
        if not self.links or self.checked == current().hub_writes:
            return self.contents
        if (contents := self._latest_with_hubs()[self]) is self.contents:
            self.checked = current().hub_writes
        return contents

    def _latest_with_hubs(self) -> dict[Storage, ir.Value | Doubt]:
        """Each hub once, oldest first: there may be very many ways along the links to one."""
        found: dict[Storage, ir.Value | Doubt] = {}
        for storage in oldest_first(self):
            found[storage] = storage._given(found)
        return found

    def _given(self, hubs: dict[Storage, ir.Value | Doubt]) -> ir.Value | Doubt:
        contents = self.contents
        for link, seen in zip(self.links, self.seen):
            hub = hubs[link.hub]
            if hub is seen or isinstance(contents, Doubt):
                continue
            if isinstance(hub, Doubt):
                return hub
            contents = ir.select(link.holds, link.view.read(hub), contents)
        return contents

    def read(self) -> ir.Value:
        return _certain(self.latest())

    def replace(self, contents: ir.Value | Doubt) -> None:
        """Set contents that already agree with the hubs'."""
        current().assign(self, (contents, self._hub_contents()), self.born)

    def write(self, view: View, new: ir.Value, only: ir.Value | None = None) -> None:
        before = self._latest_with_hubs()
        after = {storage: _certain(contents) for storage, contents in before.items()}
        if any(storage in storage.twins for storage in before):  # Its own parts may overlap.
            raise _doubt().error
        after[self] = view.write(after[self], new, only)
        reached: dict[Storage, ir.Value] = {self: ir.TRUE}
        ways = Counter(link.hub for storage in before for link in storage.links)
        for storage in reversed(before):
            for holds, hub, onward in storage.links:
                taken = ir.both(reached[storage], holds)
                after[hub] = onward.write(after[hub], after[storage], taken)
                reached[hub] = reached[hub] | taken if hub in reached else taken
            # A hub that is also reached another way has to be read again.
            seen = tuple((after if ways[x.hub] == 1 else before)[x.hub] for x in storage.links)
            current().assign(storage, (after[storage], seen), storage.born)
        for twin in (twin for storage in before for twin in storage.twins):
            twin.replace(_doubt())
        self.replace(after[self])


def _certain(contents: ir.Value | Doubt) -> ir.Value:
    if isinstance(contents, Doubt):
        raise contents.error
    return contents


def _doubt() -> Doubt:
    error = TraceError(
        "This write may or may not reach another array that is used later. Whether the two share "
        "memory depends on the path taken, or on a memory order that is not known.",
        hint="Call `.copy()` where one of the two arrays is made from the other.",
        where=user_source(),
    )
    return Doubt(error)


def entangle(a: Storage, b: Storage) -> None:
    """Note that two storages may be the same memory."""
    for x in (*with_hubs(a), *a.twins):
        for y in (*with_hubs(b), *b.twins):
            # Between a storage and its hubs, the links say all that there is to know.
            if y not in x.twins and y not in with_hubs(x) and x not in with_hubs(y):
                x.twins.append(y)
                y.twins.append(x)


def with_hubs(storage: Storage) -> Iterator[Storage]:
    found, pending = {storage: None}, [storage]
    for known in pending:
        yield known
        hubs = {link.hub: None for link in known.links if link.hub not in found}
        found |= hubs
        pending += hubs


def oldest_first(storage: Storage) -> list[Storage]:
    """A storage and its hubs, each before those that are linked to it."""
    return sorted(with_hubs(storage), key=lambda x: (x.born, bool(x.links)))
