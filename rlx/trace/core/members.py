"""What the lower layers need of dicts and sets in other containers. See `python/pools.py`."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from rlx.trace.core.containers import Keyed, Tail

if TYPE_CHECKING:
    from rlx.trace.core.identities import Remade

#: The classes whose instances can get a `Keyed`.
CLASSES = (dict, set, collections.defaultdict, collections.Counter, collections.OrderedDict)


class Pool:
    """Holds the contents of many dicts or sets of one class, each under a number: its *home*."""

    #: The pool for containers like one, given a name for it, and whether it holds only copies.
    of: ClassVar[Callable[[Any, Hashable, bool], Pool]]

    #: The class of its members, and their `default_factory`.
    cls: type
    factory: Any

    #: The contents at a home, and a new dict or set that stands for them.
    member: Callable[[Any], Member]
    container: Callable[[Any], Any]
    #: The home of a container, which gets one if it has none.
    home_of: Callable[[Any], Any]
    #: The tree that the host needs; and given that, the function from a home to its pairs.
    exported: Callable[[], Any]
    reader: Callable[[Any], Callable[[int], list[tuple[Any, Any]]]]

    def filled(self, factory: Any, pairs: Sequence[tuple[Any, Any]] = ()) -> Any:
        """A plain dict or set of its class."""
        if self.cls is set:
            return {key for key, _ in pairs}
        made = self.cls(factory) if callable(factory) else self.cls()
        for key, value in pairs:
            made[key] = value
        return made

    def adopt(self, things: Sequence[Any]) -> None:
        """Give homes to many containers, which is quicker than one by one."""

    def open(self) -> None:
        """Call on making a container that may get members."""

    def outlive(self, start: int) -> None:
        """Call if a member may leave the region that began at the time `start`."""


class Member(Keyed):
    """The only key of a dict or a set whose contents are in a pool."""

    def __init__(self, pool: Pool, home: Any) -> None:
        self.pool, self.home = pool, home

    def layout(self) -> Hashable:
        return self.pool

    def items_on_host(self, remade: Remade) -> list[tuple[Any, Any]]:
        return remade.pairs(self.pool, int(self.home))


def pools_of(x: Any) -> Sequence[Pool]:
    """Those that a member or a tail draws on."""
    return [x.pool] if isinstance(x, Member) else x.format.pools if type(x) is Tail else ()
