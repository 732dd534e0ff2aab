"""Leaving jax's settings as the user had them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")


def restores_x64(function: Callable[P, R]) -> Callable[P, R]:
    """Ctrl-C in the entry or exit of `jax.enable_x64` would leave the user's own jax in 64 bits."""

    @functools.wraps(function)
    def restoring(*args: P.args, **kwargs: P.kwargs) -> R:
        before = jax.enable_x64.get_local()
        try:
            return function(*args, **kwargs)
        except KeyboardInterrupt:
            jax.enable_x64.set_local(before)
            raise

    return restoring


def in_x64(function: Callable[P, R]) -> Callable[P, R]:
    """`function` under `jax.enable_x64(True)`, at a fraction of the cost of that context."""

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        before = jax.enable_x64.get_local()
        try:
            jax.enable_x64.set_local(True)
            return function(*args, **kwargs)
        finally:
            jax.enable_x64.set_local(before)

    return call
