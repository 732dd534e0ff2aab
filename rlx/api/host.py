"""`rlx.host`: the user's own functions that compiled code leaves to Python."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rlx.api.decorated import Decorated
from rlx.trace.core.state import current, is_tracing
from rlx.trace.world.calls import HostFunction
from rlx.trace.world.natures import ANYTHING

F = TypeVar("F", bound=Callable[..., Any])


class Hosted(Decorated):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.function = function

    def _parts(self) -> tuple[Any, ...]:
        return (self.function,)

    def _take_parts(self, *parts: Any) -> None:
        Hosted.__init__(self, *parts)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._traced() if is_tracing() else self.function)(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"rlx.host({self.function!r})"

    def _traced(self) -> HostFunction:
        current().outside.lookups.find(self, "function")  # Autoreload replaces it.
        return HostFunction(self.function, ANYTHING, getattr(self, "__name__", "a function"))

    def dropped(self) -> HostFunction:
        return self._traced().dropped()


def host(fn: F) -> F:
    """Have compiled code call `fn` as plain Python: when it runs, once each time, and in order.

    `fn` sees its arguments, its closure and its globals as they are at that point, and what it
    changes in them comes back.
    """
    if not callable(fn):
        raise TypeError(f"rlx.host takes a function, not {type(fn).__name__!r}")
    return cast(F, Hosted(fn))
