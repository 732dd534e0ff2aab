"""The memory behind an array. A write makes a new version of it, so the graph stays pure.

Whether two arrays share memory may depend on the path taken. After `y = x` and `if c: y = y / 2`,
`y` is a new array on one path and `x` on the other. `y` then gets a storage of its own, with a
*link* to that of `x`, which is its *hub*. The link holds where `c` is false. A write to either
array reaches the other through a select, on just those paths.

Where it is not even known when or how two storages overlap, they are *twins*. A write to one leaves
the other *in doubt*, and only reading that one afterwards is refused.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from rlx import ir
from rlx.errors import TraceError, user_source
from rlx.ir.builder import current_scope
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import views
from rlx.trace.arrays.dims import Dims
from rlx.trace.arrays.views import View
from rlx.trace.core.state import current, now


class Link(NamedTuple):
    """On the paths where `holds`, a storage is really this `view` of the older storage `hub`."""

    holds: ir.Value
    hub: Storage
    view: View


class Doubt(NamedTuple):
    """Takes the place of a storage's contents after a write that may or may not have reached it."""

    error: TraceError


class Storage:
    """An array's memory. It is a `Place`, so regions journal its writes.

    A write goes on to the hubs at once. A hub does not know what is linked to it, so a linked
    storage catches up with writes to its hubs when it is next read.
    """

    __slots__ = (
        *("born", "checked", "contents", "dims", "is_hub", "links"),
        *("on_write", "own", "padded_strides", "scope", "seen", "twins", "type"),
    )

    def __init__(self, value: ir.Value, links: tuple[Link, ...] = (), dims: Dims = ()) -> None:
        #: If they are given, nothing past these is ever used.
        self.dims = dims
        #: The `padded_strides` of the whole array. A view may have cut those axes to fixed sizes.
        self.padded_strides = 0
        self.type, self.links, self.born = value.type, links, now()
        self.scope = current_scope()
        #: Whether it has memory of its own on some path, where none of its links holds.
        self.own = True
        self.twins: list[Storage] = []
        self.contents: ir.Value | Doubt = value
        #: What the hubs held when `contents` was last brought up to date.
        self.seen = self._hub_contents()
        #: The trace's `hub_writes` when the hubs were last found to be as `seen`.
        self.checked = current().hub_writes if links else None
        self.is_hub = False
        #: If a library holds this memory too: what to call after a write, with its view or None.
        #: The key None says that the memory is the library's own.
        self.on_write: dict[Hashable, Callable[[View | None], None]] = {}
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
        """The contents, with any writes that have reached them through a hub."""
        if not self.links or self.checked == current().hub_writes:
            return self.contents
        if (contents := self._latest_with_hubs()[self]) is self.contents:
            self.checked = current().hub_writes
        return contents

    def _latest_with_hubs(self) -> dict[Storage, ir.Value | Doubt]:
        """`latest` of this storage and of all its hubs, oldest first.

        This is not a recursion, as there may be exponentially many chains of links to one hub.
        """
        found: dict[Storage, ir.Value | Doubt] = {}
        for storage in oldest_first(self):
            found[storage] = storage._given(found)
        return found

    def _given(self, hubs: dict[Storage, ir.Value | Doubt]) -> ir.Value | Doubt:
        """The contents, given the latest contents of the hubs."""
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
        """Set the contents, without passing the change on to hubs or twins."""
        current().assign(self, (contents, self._hub_contents()), self.born)

    def write(
        self, view: View, new: ir.Value, only: ir.Value | None = None, *, spares_twins: bool = False
    ) -> None:
        """Write through `view`, where `only` holds, and on through the links to the hubs."""
        before = self._latest_with_hubs()
        after = {storage: _certain(contents) for storage, contents in before.items()}
        if not spares_twins and any(x in x.twins for x in before):  # It may overlap itself.
            raise _doubt().error
        # Padding need not be kept, so a write to all that exists is a new array like any other.
        is_all = view.dims == self.dims and view.stages == views.whole(self.dims, None).stages
        target = view._replace(dims=axes.padded(view.dims)) if is_all else view
        after[self] = target.write(after[self], new, only)
        is_update = after[self].op is ir.ops.update and ir.uniform(after[self].inputs[0]) is None
        if is_update and axes.is_nearly_all(view.dims, self.dims):
            # With its own length, a stencil's result can go to a new array in one pass.
            after[self] = axes.cut_to(after[self], self.dims)
        # On which paths the write gets to each hub.
        reached: dict[Storage, ir.Value] = {self: ir.TRUE}
        ways = Counter(link.hub for storage in before for link in storage.links)
        for storage in reversed(before):
            for holds, hub, onward in storage.links:
                taken = ir.both(reached[storage], holds)
                after[hub] = onward.write(after[hub], after[storage], taken)
                reached[hub] = reached[hub] | taken if hub in reached else taken
            # A hub with several links to it may get another write yet, so it counts as not seen.
            seen = tuple((after if ways[x.hub] == 1 else before)[x.hub] for x in storage.links)
            current().assign(storage, (after[storage], seen), storage.born)
        for twin in (twin for storage in before for twin in storage.twins if not spares_twins):
            twin.replace(_doubt())
        self.replace(after[self])
        for storage in before:
            for tell in storage.on_write.values():
                tell(view if storage is self else None)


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


def entangle(a: Storage, *others: Storage) -> None:
    """Make `a` a twin of each of the `others`, and so too all that those and `a` may be."""

    def kin(*storages: Storage) -> dict[Storage, set[Storage]]:
        found: dict[Storage, None] = {}
        for storage in storages:
            # What was made in a branch or a pass that has ended is of no more use.
            storage.twins[:] = [x for x in storage.twins if x.scope.is_open]
            found |= dict.fromkeys((*with_hubs(storage), *storage.twins))
        return {x: {*with_hubs(x)} if x.links else {x} for x in found}

    firsts, seconds = kin(a), kin(*others)
    for x, hubs in firsts.items():
        known = {*x.twins}
        for y, others_hubs in seconds.items():
            # Between a storage and its hubs, the links say all that there is to know.
            if y not in known and y not in hubs and x not in others_hubs:
                x.twins.append(y)
                y.twins.append(x)


def with_hubs(storage: Storage) -> Iterator[Storage]:
    """A storage, its hubs, their hubs and so on, each once."""
    found, pending = {storage: None}, [storage]
    for known in pending:
        yield known
        hubs = {link.hub: None for link in known.links if link.hub not in found}
        found |= hubs
        pending += hubs


def oldest_first(storage: Storage) -> list[Storage]:
    """A storage and its hubs, each before those that are linked to it."""
    return sorted(with_hubs(storage), key=lambda x: (x.born, bool(x.links)))
