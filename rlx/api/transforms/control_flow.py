"""Control flow as functions, for code that has no source. They are traced as user code is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import tree
from rlx.api.jit import compiles_itself
from rlx.trace.staging import models_of

__traced__ = True


@compiles_itself
def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands)` if `pred` holds, else `false_fun(*operands)`."""
    return true_fun(*operands) if pred else false_fun(*operands)


@compiles_itself
def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Apply `body_fun` to the value for as long as `cond_fun` of it holds."""
    value = init_val
    while cond_fun(value):
        value = body_fun(value)
    return value


@compiles_itself
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` along the first axis of `xs`. Returns the carry and the `y`s."""
    lengths = [len(x) for x in tree.leaves(xs)] + ([] if length is None else [length])
    if len(set(lengths)) != 1:
        raise ValueError(f"`rlx.scan` needs one length from `xs` and `length`, not {lengths}.")
    count, carry = lengths[0], init
    ys = tree.map(
        lambda y: np.zeros((count, *np.shape(y)), np.asarray(y).dtype), _first_y(f, init, xs)
    )
    for i in reversed(range(count)) if reverse else range(count):
        carry, y = f(carry, tree.map(lambda x: x[i], xs))  # noqa: B023
        for stack, row in zip(tree.leaves(ys), tree.leaves(y)):
            stack[i] = row
    return carry, ys


def _first_y(f: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any) -> Any:
    return models_of(
        lambda x: f(init, x)[1], tree.map(lambda x: np.empty_like(x, shape=x.shape[1:]), xs)
    )
