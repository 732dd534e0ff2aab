"""What a list, a dict or a set holds in place of contents that are not known when compiling."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeGuard

import numpy as np

from rlx.errors import TraceError
from rlx.trace.core.state import NeedsValues

if TYPE_CHECKING:
    from rlx import ir
    from rlx.trace.arrays.tracer import Tracer
    from rlx.trace.core.identities import Remade
    from rlx.trace.flow.indexed_iterables import Series
    from rlx.trace.flow.row_formats import RowFormat


class Tail:
    """The last item of a list whose length the data decides. Use it through `GrowingList`.

    It stands for `count` items, which are rows of the `stacks`. They start at row `head`, and wrap
    around, so that a queue can drop its first item without moving the others. In a boxed list
    `head` is None, and `count` is an array that holds both.
    """

    __slots__ = ("count", "format", "head", "stacks")

    def __init__(
        self, format: RowFormat, count: int | Tracer, head: int | Tracer | None, *stacks: Tracer
    ) -> None:
        self.format, self.count, self.head, self.stacks = format, count, head, stacks

    def __repr__(self) -> str:
        return "<traced items>"

    def items_on_host(self, remade: Remade) -> list[Any]:
        """For a tail that has been built again after a run, with real numbers and arrays."""
        count: Any = self.count
        head: Any = self.head
        if head is None:
            count, head = np.asarray(count).tolist() or (self.format.length, 0)
        rows = np.arange(int(head), int(head) + int(count))
        return self.format.read_on_host(
            self.stacks, rows % len(self.stacks[0]) if self.stacks else rows, remade
        )


class Unread:
    """The only item in the copy of a list that the function has so far at most appended to.

    It stands for all that the caller's list holds, so a log can grow without a new compilation.
    """

    __slots__ = ("appended", "mark")

    def __init__(self, mark: ir.Value) -> None:
        self.mark = mark
        self.appended: list[Any] = []

    @staticmethod
    def of(x: Any) -> Unread | None:
        is_sequence = type(x) is list or type(x) is collections.deque
        return x[0] if is_sequence and x and isinstance(x[0], Unread) else None

    def need(self) -> NoReturn:
        raise NeedsValues({self.mark})


class MovedAway(Unread):
    """The only item or key of a container whose contents are now in another. See `moves.py`."""

    __slots__ = ("_give_up", "variable")

    def __init__(self, variable: str, give_up: Callable[[], NoReturn]) -> None:
        self.variable, self._give_up = variable, give_up

    def need(self) -> NoReturn:
        self._give_up()

    def __getattr__(self, name: str) -> NoReturn:
        self._give_up()  # It has been taken for the tail that was in its place.

    __repr__ = __reduce__ = need
    appended = property(need)  # type: ignore[assignment]


class Keyed:
    """The only key of a dict or a set whose real keys the data decides. See `python/tables.py`."""

    #: Gives a plain dict or set one of these, if it can, for paths that add these pairs to it.
    let_paths_differ: ClassVar[Callable[[Any, list[tuple[Any, Any]]], None]]

    #: What stands in for a special method of the container, if anything does.
    special: Callable[[Any, str], Callable[..., Any] | None]
    length: Callable[[], Any]
    series: Callable[[], Series]
    #: Raises Python's error for a loop over the keys, unless there are still this many.
    require_length: Callable[[Any], None]
    #: The keys with their values, for one that has been built again after a run.
    items_on_host: Callable[[Remade], Iterable[tuple[Any, Any]]]

    def refuse(self) -> NoReturn:
        raise TraceError(
            "The data decides this dict's or set's keys, so it cannot be used in this way.",
            hint="Loop over it, or turn it into a list first.",
        )

    def layout(self) -> Hashable:
        """What two of these must have in common to be merged."""
        return type(self).__name__

    @staticmethod
    def of(x: Any) -> Keyed | None:
        """That of a container, or `x` itself if it is one, as a view of the keys or values is."""
        if isinstance(x, dict | set):
            x = next(dict.__iter__(x) if isinstance(x, dict) else set.__iter__(x), None)
            if type(x) is MovedAway:
                x.need()
        return x if isinstance(x, Keyed) else None


class Sealed(Keyed):
    """A tuple or a frozenset whose items the data decides. See `python/sealed.py`."""

    #: The subclass that stands for each of those two, and which of them this one stands for.
    FOR: ClassVar[dict[type, type[Sealed]]] = {}
    cls: ClassVar[type]

    def __init__(self, contents: Any) -> None:
        #: A list or a set, which nothing changes.
        self.contents = contents

    @staticmethod
    def for_row(x: Any) -> Sealed:
        """One of these or a plain one, with contents that a row may take over."""
        raise NotImplementedError


def can_grow(x: Any) -> TypeGuard[list[Any] | collections.deque[Any]]:
    """Whether `x` is a list, or a deque with no `maxlen`."""
    return type(x) is list or (type(x) is collections.deque and x.maxlen is None)


def is_window(x: Any) -> TypeGuard[Any]:
    """Whether `x` is a deque that drops its oldest item to make room."""
    return type(x) is collections.deque and bool(x.maxlen)


def has_tail(x: Any) -> bool:
    return type(x) in (list, collections.deque) and bool(x) and type(x[-1]) is Tail


def is_box(tail: Tail) -> bool:
    return tail.head is None


def is_boxed(x: Any) -> bool:
    return has_tail(x) and is_box(x[-1])


def is_pooled(x: Any) -> bool:
    """Whether `x` is a list whose items are in a pool. See `python/list_pools.py`."""
    return is_boxed(x) and x[-1].format.is_in_pool


def is_growing(x: Any) -> bool:
    """`has_tail`, for code that is about to use the items of `x`."""
    if unread := Unread.of(x):
        unread.need()
    return has_tail(x)


def refuse_growing_list(x: Any) -> None:
    """Call before giving `x` to code that would take its `Tail` for an ordinary item."""
    if keyed := Keyed.of(x):
        keyed.refuse()
    if is_growing(x):
        raise TraceError(
            f"How many items this {type(x).__name__} has depends on the data, "
            "so it cannot be used in this way.",
            hint="Turn it into an array with `np.array` first.",
        )
