"""Strings and `print`, where the values in them are known only at run time."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from typing import Any

from rlx.ir import ops
from rlx.trace import arrays, natives, trees
from rlx.trace.checks import no_error
from rlx.trace.either import Either
from rlx.trace.state import peek
from rlx.trace.templates import Template
from rlx.trace.tracer import Kind, Tracer
from rlx.trace.trees import Text


def deferring(render: Callable[..., str]) -> Callable[..., Any]:
    """`render`, put off until run time if what it is given is not known yet."""

    def function(*args: Any, **kwargs: Any) -> Any:
        leaves = trees.leaves((args, kwargs))
        if not any(isinstance(x, Tracer | Either) for x in leaves):
            with natives.watching(args, kwargs):
                return render(*args, **kwargs)
        if all(
            isinstance(x, Tracer) and _is_known(x) for x in leaves if isinstance(x, Tracer | Either)
        ):
            args, kwargs = trees.map_tree(_concrete, (args, kwargs))
            return render(*args, **kwargs)
        frozen = trees.map_tree(_as_it_is_now, (args, kwargs))
        return Text(_calling(render), *frozen)

    return function


@functools.lru_cache(maxsize=256)
def _calling(render: Callable[..., str]) -> Callable[..., str]:
    return lambda args, kwargs: render(*args, **kwargs)


def _is_known(x: Tracer) -> bool:
    return x.kind is not Kind.ARRAY and peek(x.value) is not None


def _concrete(x: Any) -> Any:
    return x.concrete("as text") if isinstance(x, Tracer) else x


def _as_it_is_now(x: Any) -> Any:
    return arrays.copy(x) if isinstance(x, Tracer) and x.kind is Kind.ARRAY else x


_CONVERSIONS: dict[int, Callable[[Any], Any]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


@deferring
def formatted(value: Any, conversion: int, spec: str) -> str:
    return format(_CONVERSIONS[conversion](value) if conversion > 0 else value, spec)


@deferring
def joined(*parts: str) -> str:
    return "".join(parts)


def print_(*args: Any, **kwargs: Any) -> None:
    template = Template((args, kwargs))

    def show(*values: Any) -> None:
        args, kwargs = template.build(values)
        builtins.print(*args, **kwargs)

    ops.print_.bind(no_error(), *template.values, show=show)
