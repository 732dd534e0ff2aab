"""Strings, whose values may be known only at run time."""

from __future__ import annotations

import builtins
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlx.trace.arrays import arranging
from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.core import containers
from rlx.trace.core.containers import Text
from rlx.trace.core.known import peek
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.placeholders import Keyed, has_tail
from rlx.trace.core.state import current
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.host.unrewritten import called_back
from rlx.trace.world import folding, objects
from rlx.trace.world.calls import HostFunction
from rlx.trace.world.natures import REPORTS


def deferring(render: Callable[..., str]) -> Callable[..., Any]:
    """`render`, put off until run time if what it is given is not known yet."""

    def function(*args: Any, **kwargs: Any) -> Any:
        parts = containers.reachable([args, kwargs])
        if any(folding.needs_the_host(x) or _changes_in_place(x) for x in parts):
            return objects.text(render, *args, **kwargs)
        leaves = containers.leaves((args, kwargs))
        if not any(isinstance(x, Tracer | Either) for x in leaves):
            current().outside.expose(*leaves)
            with called_back(args, kwargs):
                return render(*args, **kwargs)
        if all(
            isinstance(x, Tracer) and _is_known(x) for x in leaves if isinstance(x, Tracer | Either)
        ):
            args, kwargs = containers.map_tree(_concrete, (args, kwargs))
            return render(*args, **kwargs)
        named = current().made({name: _frozen(x) for name, x in kwargs.items()})
        return Text(
            Calling(_styled(render) if _is_styled() else render), (*map(_frozen, args),), named
        )

    return function


@dataclass(frozen=True)
class Calling:
    render: Callable[..., str]

    def __call__(self, args: Any, kwargs: Any) -> str:
        return self.render(*args, **kwargs)


def _is_styled() -> bool:
    """Whether the program has changed how arrays are shown."""
    return np.get_printoptions() != current().world.surroundings[0]


def _styled(render: Callable[..., str]) -> Callable[..., str]:
    options = np.get_printoptions()

    def function(*args: Any, **kwargs: Any) -> str:
        with np.printoptions(**options):
            return render(*args, **kwargs)

    return function


def _changes_in_place(x: Any) -> bool:
    """Whether no copy of `x` can be kept for later, so that its text has to be made at once."""
    return bool(Keyed.of(x) or (has_tail(x) and x[-1].format.objects))


def _is_known(x: Tracer) -> bool:
    return x.kind is not Kind.ARRAY and peek(x.value) is not None


def _concrete(x: Any) -> Any:
    return x.concrete("as text") if isinstance(x, Tracer) else x


def _frozen(x: Any) -> Any:
    if growing := GrowingList.of(x):
        return growing.copy(_frozen)
    return x if isinstance(x, Text) else containers.map_tree(_as_it_is_now, x)


def _as_it_is_now(x: Any) -> Any:
    if isinstance(x, Either):
        return Either(x.selector, {key: _frozen(y) for key, y in x.options.items()}, x.merged)
    return arranging.copy(x) if isinstance(x, Tracer) and x.kind is Kind.ARRAY else x


_CONVERSIONS: dict[int, Callable[[Any], Any]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def field(value: Any, conversion: int, spec: str) -> str:
    return format(_CONVERSIONS[conversion](value) if conversion > 0 else value, spec)


def concatenated(*parts: str) -> str:
    return "".join(parts)


formatted, joined = deferring(field), deferring(concatenated)


def warn(message: Any, category: Any = None, stacklevel: int = 1, **kwargs: Any) -> None:
    """The host has no frames above the user's line, so that is where every warning points."""
    HostFunction(warnings.warn, REPORTS, "warnings.warn")(message, category, **kwargs)


print_ = HostFunction(builtins.print, REPORTS, "print")
