"""Progress bars. A loop runs over the bar's items as usual, and tells it how far it has come."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from typing import Any

from rlx.ir import integers
from rlx.trace.arrays.tracer import number
from rlx.trace.core import containers
from rlx.trace.core.handles import Handle
from rlx.trace.core.state import is_tracing
from rlx.trace.flow import branches, indexed_iterables, loops
from rlx.trace.flow.signals import Signal, Variables
from rlx.trace.world import outlines
from rlx.trace.world.calls import HostFunction, report
from rlx.trace.world.natures import ANYTHING

#: A bar is moved at most about this often in one loop.
MOST_STEPS = 1000


class Bar(Handle):
    """A `tqdm`, with the `items` that it was made for, and the trips to a step."""

    def __init__(self, handle: Handle, items: Any, stride: Any) -> None:
        super().__init__(handle.cls, handle.number)
        self.handle, self.items, self.stride = handle, items, stride

    def loop(self, body: loops.Body, variables: Variables) -> Signal:  # type: ignore[override]
        begun, stride = loops.new_variable("trips", 0), self.stride

        def trip(item: Any) -> Signal:
            done = begun.get()
            loops.assign(begun, done + 1)
            is_due = branches.truth((done > 0) & (done % stride == 0))
            branches.branch(
                is_due, lambda: report(_move, "tqdm.update", self.handle, stride), lambda: None
            )
            return body(item)

        signal = branches.split(self.items, lambda x: loops.iterate(x, trip, variables), variables)
        has_ended = (
            number(ended) if not isinstance(ended := loops.ran_to_end(signal), bool) else ended
        )
        report(_finish, "tqdm.close", self.handle, begun.get(), stride, has_ended)
        return signal

    def combined(self, native: Any, traced: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        items = traced(*(self.items if x is self else x for x in args), **kwargs)
        return Bar(self.handle, items, self.stride)

    def __iter__(self) -> Iterator[Any]:
        return iter(loops.concatenated(self))


def _move(bar: Any, trips: int) -> None:
    bar.update(trips)


def _finish(bar: Any, begun: int, stride: int, has_ended: bool) -> None:
    bar.update(begun and (begun - 1) % stride + has_ended)
    bar.close()


def _split(x: Bar) -> containers.Split:
    """Its items are no part of what the host is given, so paths merge only if they share those."""
    return containers.ByIdentity(x.items), [x.handle, x.stride]


containers.CONTAINERS[Bar] = containers.Container(
    _split,
    lambda cls, items, parts: cls(parts[0], items.thing, parts[1]) if is_tracing() else parts[0],
)


def is_maker(function: Any) -> bool:
    is_class = isinstance(function, type) and hasattr(function, "format_meter")
    is_range = getattr(function, "__name__", "") in ("trange", "tnrange")
    return (is_class or is_range) and function.__module__.startswith("tqdm.")


def maker(function: Any) -> Callable[..., Any]:
    """What to call in place of `tqdm`, a class like it, or `trange`."""
    cls = function if isinstance(function, type) else function.__globals__["tqdm"]
    host = HostFunction(cls, ANYTHING, "tqdm", expected=outlines.Object(cls))

    def make(iterable: Any = None, *args: Any, **kwargs: Any) -> Any:
        if iterable is None or isinstance(iterable, Handle):
            return host(iterable, *args, **kwargs)
        series, stride = indexed_iterables.as_series(iterable), 1
        has_length = isinstance(iterable, Sized | indexed_iterables.Series)
        count = number(series.count) if series is not None else has_length and len(iterable)
        if has_length and len(args) < 2 and kwargs.get("total") is None:
            kwargs["total"] = count
        if series is not None and integers.bounds(series.count)[0] < 2**62:
            stride = count // MOST_STEPS + 1  # type: ignore[operator]
        return Bar(host(None, *args, **kwargs), iterable, stride)

    if cls is function:
        return branches.splitting(make)
    return lambda *args, **kwargs: make(indexed_iterables.make_range(*args), **kwargs)
