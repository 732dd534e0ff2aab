"""Identities of pointwise ops. Each is exact, so floats have few: `x * 0` is not 0, for one."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Constant, Op, Type, Value, integers, ops
from rlx.ir.types import BOOL, HALVES, INT64, kind
from rlx.passes.rewrite import Replacement, rewrites, rewrites_any

#: Whole powers up to this one are products, which stay within two ulp.
_PRODUCT_POWER = 4


def _is_whole(x: Value) -> bool:
    return kind(x.dtype) in "biu"


@rewrites_any(lambda op: op.pointwise)
def compute_before_broadcasting(op: Op, *operands: Value, **attrs: Any) -> Replacement:
    # A `where` that leaves padding unspecified spares storing that only at the array's own shape.
    if any(x.op is not ops.broadcast or ir.is_unspecified(x) for x in operands):
        return None
    sources = [x.inputs[0] for x in operands]
    if np.broadcast_shapes(*(x.shape for x in sources)) == operands[0].shape:
        return None
    return ir.broadcast_to(op(*sources, **attrs), operands[0].shape)


def _is_neutral(op: Op, x: Value) -> bool:
    """Whether `op(a, x)` is `a`."""
    number = ir.uniform(x)
    if number is None or kind(x.dtype) == "c":
        return False
    if op in (ops.add, ops.subtract):
        # -0.0 + 0.0 is 0.0, so the neutral zero is the one that is added with a minus sign.
        return bool(number == 0) and (_is_whole(x) or np.signbit(number) == (op is ops.add))
    if op in ops.COMBINERS:
        return bool(number == ops.identity(op, x.dtype))
    return bool(number == (op not in (ops.left_shift, ops.right_shift)))


_ONE_SIDED = (ops.subtract, ops.divide, ops.floor_divide, ops.left_shift, ops.right_shift)


@rewrites_any(lambda op: op in ops.COMBINERS or op in _ONE_SIDED)
def drop_neutral_operand(op: Op, a: Value, b: Value) -> Replacement:
    return a if _is_neutral(op, b) else b if op in ops.COMBINERS and _is_neutral(op, a) else None


@rewrites_any(lambda op: op in (ops.multiply, ops.bitwise_and, ops.bitwise_or))
def keep_absorbing_operand(op: Op, a: Value, b: Value) -> Replacement:
    if not _is_whole(a):
        return None
    absorbing = ops.identity(ops.bitwise_and, a.dtype) if op is ops.bitwise_or else 0
    return next((x for x in (a, b) if ir.uniform(x) == absorbing), None)


@rewrites(ops.maximum, ops.minimum, ops.bitwise_and, ops.bitwise_or)
def drop_repeated_operand(a: Value, b: Value) -> Replacement:
    return a if a is b else None


@rewrites_any(lambda op: op in (ops.bitwise_and, ops.bitwise_or))
def combine_with_opposite(op: Op, a: Value, b: Value) -> Replacement:
    opposite = any(x.op is ops.invert and x.inputs[0] is y for x, y in ((a, b), (b, a)))
    return ir.full(a.type, op is ops.bitwise_or) if opposite and a.dtype == BOOL else None


@rewrites_any(lambda op: op in (ops.negative, ops.invert))
def cancel_negations(op: Op, x: Value) -> Replacement:
    return x.inputs[0] if x.op is op else None


@rewrites_any(lambda op: op in (ops.add, ops.subtract))
def shorten_index_sum(op: Op, a: Value, b: Value) -> Replacement:
    """`(i + 1) - 1` is `i`, and `(i + 1) + 2` is `i + 3`."""
    if a.type != Type(INT64):
        return None
    form = integers.affine(a).plus(integers.affine(b), 1 if op is ops.add else -1)
    is_short = op is ops.add and isinstance(b, Constant) and form.terms == {a: 1}
    if is_short or list(form.terms.values()) not in ([], [1]) or abs(form.offset) >= 1 << 62:
        return None
    return ir.index(form.emit())


def _difference(a: Value, b: Value) -> tuple[int, int]:
    return (0, 0) if a is b else integers.gap(a, b)


COMPARISONS: dict[Op, Callable[[int, int], bool]] = {
    ops.less: operator.lt,
    ops.less_equal: operator.le,
    ops.equal: operator.eq,
    ops.not_equal: operator.ne,
}


def sure_answer(op: Op, gap: integers.Bounds) -> bool | None:
    """What a comparison gives for any integers whose difference is in `gap`."""
    low, high = gap
    answers = {COMPARISONS[op](x, 0) for x in (low, high, min(max(0, low), high))}
    return answers.pop() if len(answers) == 1 else None


@rewrites_any(lambda op: op in COMPARISONS)
def decide_comparison(op: Op, a: Value, b: Value) -> Replacement:
    answer = sure_answer(op, _difference(a, b)) if kind(a.dtype) in "iu" else None
    return None if answer is None else ir.full(Type(BOOL, a.shape), answer)


@rewrites_any(lambda op: op in (ops.maximum, ops.minimum))
def decide_extreme(op: Op, a: Value, b: Value) -> Replacement:
    if kind(a.dtype) not in "iu":
        return None
    low, high = _difference(a, b)
    if low < 0 < high:
        return None
    return a if (low >= 0) == (op is ops.maximum) else b


@rewrites_any(lambda op: op in (ops.equal, ops.not_equal))
def compare_choice(op: Op, a: Value, b: Value) -> Replacement:
    """A selector that is compared with a constant turns back into the conditions that set it."""
    if a.shape or a.op is not ops.where or not isinstance(b, Constant):
        return None
    condition, *choices = a.inputs
    if not all(isinstance(x, Constant) for x in choices):
        return None
    return ops.where(condition, *(op(x, b) for x in choices))


@rewrites(ops.where)
def simplify_where(condition: Value, a: Value, b: Value) -> Replacement:
    if (fixed := ir.uniform(condition)) is not None:
        return a if fixed else b
    if a is b:
        return a
    if condition.op is ops.invert:
        return ops.where(condition.inputs[0], b, a)
    if a.op is ops.where and a.inputs[0] is condition:
        return ops.where(condition, a.inputs[1], b)
    if b.op is ops.where and b.inputs[0] is condition:
        return ops.where(condition, a, b.inputs[2])
    if (
        condition.op in (ops.less, ops.less_equal)
        and a.dtype == INT64
        and {a, b} == {*condition.inputs}
    ):
        # Python's `min` and `max` are choices, but ranges follow more from their own ops.
        return (ops.minimum if a is condition.inputs[0] else ops.maximum)(a, b)
    if a.dtype == BOOL and (fixed := ir.uniform(a)) is not None:
        return condition | b if fixed else ~condition & b
    if a.dtype == BOOL and (fixed := ir.uniform(b)) is not None:
        return ~condition | a if fixed else condition & a
    return None


@rewrites(ops.scale)
def scale_by_constant(a: Value, b: Value) -> Replacement:
    for factor in (ir.uniform(a), ir.uniform(b)):
        if factor is not None and np.isfinite(factor):
            return a * b if factor else ir.zeros(a.type)
    return None


@rewrites(ops.power)
def multiply_out_power(x: Value, exponent: Value) -> Replacement:
    number = ir.uniform(exponent)
    highest = 2 if x.dtype in HALVES else _PRODUCT_POWER
    if number is None or kind(x.dtype) == "c" or number not in range(1, highest + 1):
        return None
    return x if number == 1 else x * ops.power(x, int(number) - 1)


def _is_lossless(source: np.dtype, target: np.dtype) -> bool:
    same_family = (kind(source) in "iu") == (kind(target) in "iu")
    wider = target.itemsize > source.itemsize and np.can_cast(source, target)
    return source == BOOL or (same_family and wider)


@rewrites(ops.cast)
def merge_casts(x: Value, *, dtype: np.dtype) -> Replacement:
    if x.dtype == dtype:
        return x
    if x.op is ops.cast and _is_lossless(x.inputs[0].dtype, x.dtype):
        return ops.cast(x.inputs[0], dtype=dtype)
    return None


@rewrites(ops.remainder)
def drop_idle_remainder(a: Value, b: Value) -> Replacement:
    return a if integers.bounds(a)[0] >= 0 and integers.gap(a, b)[1] < 0 else None


@rewrites_any(lambda op: op in (ops.real, ops.imag))
def take_part(op: Op, z: Value) -> Replacement:
    joined = z.op is ops.complex_ and z.inputs[0].dtype not in HALVES
    return z.inputs[op is ops.imag] if joined else None


RULES = (
    drop_neutral_operand,
    keep_absorbing_operand,
    drop_repeated_operand,
    combine_with_opposite,
    cancel_negations,
    shorten_index_sum,
    decide_comparison,
    decide_extreme,
    drop_idle_remainder,
    compare_choice,
    simplify_where,
    scale_by_constant,
    multiply_out_power,
    merge_casts,
    take_part,
    compute_before_broadcasting,
)
