"""Control flow as functions, for code that has no source. They are traced as user code is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import tree
from rlx.api.jit import compiles_itself
from rlx.errors import Error
from rlx.trace.flow.subgraphs import models_of, repeats, shared_like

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
    row = shared_like(xs, tree.map(lambda x: np.empty_like(x, shape=x.shape[1:]), xs))
    widest = models_of(
        lambda x: _widest_y(f, init, x, count),
        row,
        lambda: _step_through(f, init, xs, count, reverse),
    )
    ys = tree.map(lambda y: np.zeros((count, *np.shape(y)), np.asarray(y).dtype), widest)
    shares_alike = True
    for i in reversed(range(count)) if reverse else range(count):
        carry, y = f(carry, _row(xs, i))
        shares_alike = shares_alike and repeats(y) == repeats(widest)
        for stack, row in zip(tree.leaves(ys), tree.leaves(y)):
            if np.result_type(stack, row) != stack.dtype:
                raise Error(
                    f"A later `y` of `rlx.scan` does not fit the {stack.dtype} of the first ones.",
                    hint="Give it one dtype on every step: `1.0`, say, rather than `1`.",
                )
            stack[i] = row
    return carry, shared_like(widest, ys) if shares_alike else ys


def _row(xs: Any, i: int) -> Any:
    return shared_like(xs, tree.map(lambda x: x[i], xs))


def _step_through(f: Any, carry: Any, xs: Any, count: int, reverse: bool) -> None:
    for i in reversed(range(count)) if reverse else range(count):
        carry, _ = f(carry, _row(xs, i))


def _widest_y(f: Callable[[Any, Any], tuple[Any, Any]], carry: Any, x: Any, steps: int) -> Any:
    """A `y` with room for that of any step. A carry that starts as `0` may go on as floats."""
    before = _types(carry)
    carry, y = f(carry, x)
    if _types(carry) == before or (type(steps) is int and steps <= 1):
        return y
    later = _widest_y(f, carry, x, steps - 1)
    return shared_like(y, tree.map(lambda a, b: np.where(True, a, b), y, later))


def _types(carry: Any) -> list[Any]:
    return [(type(x), getattr(x, "dtype", None), np.shape(x)) for x in tree.leaves(carry)]
