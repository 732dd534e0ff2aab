"""What the lower layers need of dicts and sets in other containers. See `python/pools.py`."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from rlx.errors import TraceError
from rlx.trace.core.containers import is_mutable, is_user_class
from rlx.trace.core.placeholders import Keyed, Tail

if TYPE_CHECKING:
    from rlx.trace.core.identities import Remade

#: The classes whose instances can get a `Keyed`.
CLASSES = (dict, set, collections.defaultdict, collections.Counter, collections.OrderedDict)


#: The only attribute of an object whose fields are in a pool.
CONTENTS = "<contents>"

#: Keys with their values, which in a set are None.
Pairs = Iterable[tuple[Any, Any]]
#: On the host, the function from some homes to the pairs of each.
Reader = Callable[[list[int]], Iterator[Pairs]]


class Pool:
    """Holds the contents of many dicts or sets of one class, each under a number: its *home*."""

    #: The pool for containers like one, given a name for it, and whether it holds only copies.
    of: ClassVar[Callable[[Any, Hashable, bool], Pool]]

    #: The pool that records of this one's kind are kept in, if any.
    for_record: ClassVar[Callable[[Any], Pool | None]]
    #: The same for a list, given the origin of the format that is to hold it, and its place there.
    for_list: ClassVar[Callable[[list[Any], Hashable, int], Pool | None]]
    #: Call where paths meet, with the containers that one place may hold. Lists may get a pool.
    before_merging: ClassVar[Callable[[Sequence[Any]], None]]
    #: Starts again with pools, if a change to a record has been refused and that is untried.
    try_for_records: ClassVar[Callable[[], None]]

    #: The class of its members, their fields if they are records, and their `default_factory`.
    cls: type
    fields: tuple[str, ...] = ()
    factory: Any
    #: A sample of each field that its records may gain.
    late: Mapping[str, Any] = {}

    #: The contents at a home, and a new dict or set that stands for them.
    member: Callable[[Any], Member]
    container: Callable[[Any], Any]
    #: The home of a container, which gets one if it has none.
    home_of: Callable[[Any], Any]
    #: The tree that the host needs, and what reads that there.
    exported: Callable[[], Any]
    reader: Callable[[Any, Remade], Reader]

    def filled(self, factory: Any, pairs: Pairs = ()) -> Any:
        """A plain dict or set of its class."""
        if self.cls is set:
            return {key for key, _ in pairs}
        made = self.cls(factory) if callable(factory) else self.cls()
        (dict if self.cls is collections.Counter else self.cls).update(made, pairs)  # type: ignore[attr-defined]
        return made

    def adopt(self, things: Sequence[Any]) -> None:
        """Give homes to many containers, which is quicker than one by one."""

    def open(self) -> None:
        """Call on making a container that may get members."""

    def outlive(self, start: int) -> None:
        """Call if a member may leave the region that began at the time `start`."""


class Member(Keyed):
    """The only key of a dict or a set whose contents are in a pool, or an object's `CONTENTS`."""

    read: Callable[[Any, Callable[[], Any]], Any]
    write: Callable[[Any, Any], None]

    def __init__(self, pool: Pool, home: Any) -> None:
        self.pool, self.home = pool, home

    def refuse(self) -> NoReturn:
        if not self.pool.fields:
            super().refuse()
        raise TraceError(
            f"This `{self.pool.cls.__name__}` is in a container that the data indexes, so it "
            "cannot be used in this way.",
            hint="Read and assign its fields one by one.",
        )

    def field_pairs(self) -> list[tuple[str, Any]]:
        """The names and values of a record's fields, but for any that it has gained."""
        return [(name, self.read(name, lambda: None)) for name in self.pool.fields]

    def layout(self) -> Hashable:
        return self.pool

    def items_on_host(self, remade: Remade) -> Pairs:
        homes = [int(self.home)]
        return [(self, None)] if self.pool.fields else next(remade.pairs(self.pool, homes))


def state_of(record: Any) -> dict[Any, Any]:
    return record if type(record) is dict else vars(record)


def fields_of(x: Any) -> dict[str, Any]:
    """Those of a plain *record*: a dict whose keys are strings, or an object with attributes."""
    if type(x) is dict:
        return x if all(type(key) is str for key in x) else {}
    is_plain = is_user_class(type(x)) and is_mutable(x) and not isinstance(x, dict | list)
    has_slots = any(vars(base).get("__slots__") for base in type(x).__mro__)
    state = getattr(x, "__dict__", {}) if is_plain and not has_slots else {}
    return {} if CONTENTS in state else state


def record_member(x: Any) -> Member | None:
    """What stands for the fields of a record that is in a pool."""
    if type(x) is dict:
        found = Keyed.of(x)
        return found if isinstance(found, Member) and found.pool.fields else None
    return vars(x).get(CONTENTS) if is_mutable(x) and type(x).__dictoffset__ else None


def pools_of(x: Any) -> Sequence[Pool]:
    """Those that a member or a tail draws on."""
    return [x.pool] if isinstance(x, Member) else x.format.pools if type(x) is Tail else ()
