"""What an object needs that takes the place of a function: to be pickled, and to be reloaded."""

from __future__ import annotations

import copyreg
import functools
import sys
from collections.abc import Callable
from typing import Any

from rlx.trace.syntax import texts


class _ByValue(type):
    """A class that holds a `value` for cloudpickle, which copies code. `pickle` makes it None.

    cloudpickle sends an unnamed class whole, before it would look at what `copyreg` says.
    """

    value: Any

    @classmethod
    def of(cls, value: Any) -> _ByValue:
        return cls("Parcel", (), {"value": value})


def _nothing() -> Any:
    return None


copyreg.pickle(_ByValue, lambda _: (_nothing, ()))


def _named(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), sys.modules[module])


def _found(cls: type, name: str, by_value: _ByValue | None) -> Any:
    return object.__new__(cls) if by_value else _named("__main__", name)


def _blank(cls: type) -> Any:
    return object.__new__(cls)


class Decorated:
    """Subclasses give what they were made of, and take it back."""

    __qualname__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        # IPython's autoreload brings up to date only the kinds of object that it has a rule for.
        autoreload = sys.modules.get("IPython.extensions.autoreload")
        if autoreload and _RELOAD_RULE not in autoreload.UPDATE_RULES:
            autoreload.UPDATE_RULES.append(_RELOAD_RULE)

    def _parts(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _take_parts(self, *parts: Any) -> None:
        raise NotImplementedError

    def _has_its_name(self) -> bool:
        try:
            return _named(self.__module__, self.__qualname__) is self
        except (AttributeError, KeyError):
            return False

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As for a plain function: by name, but a script's goes to cloudpickle's workers whole."""
        if (is_named := self._has_its_name()) and self.__module__ != "__main__":
            return self.__qualname__
        parts, sources = self._parts(), _ByValue.of(texts.to_send())
        if not is_named:
            return _blank, (type(self),), (parts, sources)
        return _found, (type(self), self.__qualname__, sources), (_ByValue.of(parts), sources)

    def __setstate__(self, state: tuple[Any, _ByValue | None]) -> None:
        parts, sources = state
        if sources:
            texts.receive(sources.value)
        if parts:
            self._take_parts(*getattr(parts, "value", parts))


_RELOAD_RULE = (
    lambda old, new: isinstance(old, Decorated) and type(new) is type(old),
    lambda old, new: old._take_parts(*new._parts()),
)
