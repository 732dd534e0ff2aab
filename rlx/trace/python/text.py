"""Strings, `print`, warnings and logging, whose values may be known only at run time."""

from __future__ import annotations

import builtins
import functools
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlx.errors import user_source
from rlx.ir import ops
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.core import containers
from rlx.trace.core.containers import Text
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.runtime_errors import no_error
from rlx.trace.core.state import current, peek
from rlx.trace.flow import untraced_callers
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.host.results import TreeTemplate


def deferring(render: Callable[..., str]) -> Callable[..., Any]:
    """`render`, put off until run time if what it is given is not known yet."""

    def function(*args: Any, **kwargs: Any) -> Any:
        leaves = containers.leaves((args, kwargs))
        if not any(isinstance(x, Tracer | Either) for x in leaves):
            current().outside.expose(*leaves)
            with untraced_callers.watching(args, kwargs):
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
    return np.get_printoptions() != current().print_options


def _styled(render: Callable[..., str]) -> Callable[..., str]:
    options = np.get_printoptions()

    def function(*args: Any, **kwargs: Any) -> str:
        with np.printoptions(**options):
            return render(*args, **kwargs)

    return function


def _is_known(x: Tracer) -> bool:
    return x.kind is not Kind.ARRAY and peek(x.value) is not None


def _concrete(x: Any) -> Any:
    return x.concrete("as text") if isinstance(x, Tracer) else x


def _frozen(x: Any) -> Any:
    if growing := GrowingList.of(x):
        return growing.copy(_frozen)
    return x if isinstance(x, Text) else containers.map_tree(_as_it_is_now, x)


def _as_it_is_now(x: Any) -> Any:
    return operations.copy(x) if isinstance(x, Tracer) and x.kind is Kind.ARRAY else x


_CONVERSIONS: dict[int, Callable[[Any], Any]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def field(value: Any, conversion: int, spec: str) -> str:
    return format(_CONVERSIONS[conversion](value) if conversion > 0 else value, spec)


def concatenated(*parts: str) -> str:
    return "".join(parts)


formatted, joined = deferring(field), deferring(concatenated)


@dataclass(frozen=True, eq=False, repr=False)
class Show:
    """Prints the positional and keyword `arguments` that are made from run-time values."""

    arguments: Callable[..., Any]

    def __call__(self, *values: Any) -> None:
        args, kwargs = self.arguments(*values)
        builtins.print(*args, **kwargs)

    def __repr__(self) -> str:
        return "show"


def _when_run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Call `function` on the host each time that the program gets here, in order with `print`."""
    template = TreeTemplate((args, kwargs))

    def show(*values: Any) -> None:
        args, kwargs = template(*values)
        function(*args, **kwargs)

    ops.print_.bind(no_error(), *template.values, show=show)


def warn(message: Any, category: Any = None, stacklevel: int = 1) -> None:
    source = user_source()
    assert source
    _when_run(warnings.warn_explicit, message, category or UserWarning, source.file, source.line)


def logged(log: Callable[..., None]) -> Callable[..., None]:
    return functools.partial(_when_run, log)


def print_(*args: Any, **kwargs: Any) -> None:
    if current().birth(file := kwargs.get("file") or sys.stdout):  # It ends with this call.
        untraced_callers.use_object(file)
        return builtins.print(*map(deferring(str), args), **kwargs)
    template = TreeTemplate((tuple(map(deferring(str), args)) if _is_styled() else args, kwargs))
    ops.print_.bind(no_error(), *template.values, show=Show(template))
    return None
