"""The calls that stand for attention and for its pullback. Their bodies say what they compute."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rlx.ir import ops
from rlx.ir.builder import build
from rlx.ir.compose import astype, move_axis, positions, reshape_to
from rlx.ir.graph import Value
from rlx.ir.op import Op
from rlx.ir.types import BOOL, FLOAT32, INT64

FORWARD, BACKWARD = "attention", "attention_backward"


class Form(NamedTuple):
    """What an attention needs besides its operands."""

    #: A positive factor of every product of a query and a key.
    scale: float
    #: If set, query `i` sees only the keys up to `i + diagonal`.
    diagonal: int | None
    #: The dtype of the result, and the `precision` of the products.
    dtype: np.dtype
    precision: str | None
    #: Whether the keys past the diagonal are hidden by adding minus infinity, which a NaN survives.
    is_added: bool = False


def forward(*operands: Value, form: Form) -> tuple[Value, ...]:
    """`softmax(scores) @ v`, the log-sum-exp of each row of scores, and what rounding took from it.

    The operands are `q`, `k` and `v`, as `[..., position, feature]` with equal leading axes, and
    up to two masks that broadcast to the scores. Where a boolean one is false, the product of
    query and key counts as zero. A float32 one is then added. Any integers after those are the
    lengths of the axes of the scores, from the last backwards. Keys past theirs are hidden, and
    the results are zero past any other.
    """
    return _call(_forward, FORWARD, operands, form)


def backward(*operands: Value, form: Form) -> tuple[Value, ...]:
    """The cotangents of `q`, `k` and `v`.

    The operands are `q`, `k`, `v`, the results of `forward`, the first's cotangent, and the masks.
    """
    return _call(_backward, BACKWARD, operands, form)


#: What emits the call that has each tag.
CALLS = {FORWARD: forward, BACKWARD: backward}
#: How many operands of each come before its masks.
FIRST_MASK = {FORWARD: 3, BACKWARD: 7}


def _call(
    function: Callable[..., Sequence[Value]], tag: str, operands: Sequence[Value], form: Form
) -> tuple[Value, ...]:
    body = build(functools.partial(function, form), [x.type for x in operands], tag)
    return ops.call.bind(*operands, body=body, tag=tag, form=form)


def _product(form: Form, a: Value, b: Value) -> Value:
    return ops.matmul(astype(a, b.dtype), b, dtype=FLOAT32, precision=form.precision)


def _swap(x: Value) -> Value:
    return move_axis(x, -1, -2)


def _column(x: Value) -> Value:
    return reshape_to(x, (*x.shape, 1))


def _along_rows(combine: Op, x: Value) -> Value:
    return ops.reduce(x, combine=combine, axes=(x.ndim - 1,))


def masks_and_lengths(operands: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    return [x for x in operands if x.dtype != INT64], [x for x in operands if x.dtype == INT64]


def _within(x: Value, lengths: Sequence[Value], fill: float, last: int = -1) -> Value:
    """`x`, with `fill` past the `lengths` of its axes from the `last` backwards."""
    for back, length in enumerate(lengths):
        x = ops.where(positions(x.shape, last - back) < reshape_to(length, ()), x, fill)
    return x


def _existing(q: Value, k: Value, v: Value, lengths: Sequence[Value]) -> list[Value]:
    """The operands with zeros for padding, since a weight of zero would not hide a NaN there."""
    by_key = [*lengths[:1], *lengths[2:]]
    return [_within(q, lengths[1:], 0, -2), *(_within(x, by_key, 0, -2) for x in (k, v))]


def _scores(form: Form, q: Value, k: Value, masks: Sequence[Value]) -> Value:
    scores = _product(form, q, _swap(k)) * form.scale
    for mask in masks:
        scores = ops.where(mask, scores, 0) if mask.dtype == BOOL else scores + mask
    if form.diagonal is None:
        return scores
    query, key = (positions(scores.shape[-2:], axis) for axis in range(2))
    return ops.where(
        key <= query + form.diagonal, scores, scores - np.inf if form.is_added else -np.inf
    )


def _forward(form: Form, q: Value, k: Value, v: Value, *rest: Value) -> list[Value]:
    masks, lengths = masks_and_lengths(rest)
    q, k, v = _existing(q, k, v, lengths)
    scores = _within(_scores(form, q, k, masks), lengths[:1], -np.inf)
    peak = ops.stop_gradient(_along_rows(ops.maximum, scores))
    weights = ops.exp(scores - _column(peak))
    total = _along_rows(ops.add, weights)
    # In a row that a mask of -1e9 hides altogether, the peak leaves no bits for the logarithm.
    log_sum = peak + ops.log(total)
    lost = (peak - log_sum) + ops.log(total)
    out = _product(form, _within(weights / _column(total), lengths[1:], 0, -2), v)
    return [astype(out, form.dtype), *(_within(x, lengths[1:], 0) for x in (log_sum, lost))]


def _backward(form: Form, q: Value, k: Value, v: Value, *rest: Value) -> list[Value]:
    (out, log_sum, lost, d_out), (masks, lengths) = rest[:4], masks_and_lengths(rest[4:])
    q, k, v = _existing(q, k, v, lengths)
    scores = _within(_scores(form, q, k, masks), lengths, -np.inf)
    d_out = _within(d_out, lengths[1:], 0, -2)
    mean = _along_rows(ops.add, ops.scale(astype(d_out, FLOAT32), astype(out, FLOAT32)))
    if masks or (form.diagonal or 0) < 0:
        # A row that sees no key has NaN for statistics. If it has no cotangent either, any finite
        # ones give it weights of zero, which keep it out of the cotangents of the values.
        unused = ops.not_equal(log_sum, log_sum) & ops.equal(mean, 0)
        log_sum, lost = (ops.where(unused, 0, x) for x in (log_sum, lost))
    weights = ops.exp(scores - _column(log_sum) - _column(lost))
    d_out = astype(d_out, v.dtype)
    d_scores = ops.scale(weights, _product(form, d_out, _swap(v)) - _column(mean))
    d_scores = ops.where(ops.equal(scores, -np.inf), 0, d_scores)
    for mask in masks:
        if mask.dtype == BOOL:
            d_scores = ops.where(mask, d_scores, 0)
    dq = _product(form, d_scores, k) * form.scale
    dk = _product(form, _swap(d_scores), q) * form.scale
    dv = _product(form, _swap(weights), d_out)
    return [astype(dq, q.dtype), astype(dk, k.dtype), astype(dv, v.dtype)]
