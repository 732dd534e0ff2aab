"""Tests of whether a vector is all zeros, such as `w.any()` and `abs(w).sum() == 0`.

Each gets a needless test of the vector's length as well, since a formula has a series in that.
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

from rlx import ir
from rlx.ir import Type, Value, ops
from rlx.ir.types import BOOL, INT64, kind
from rlx.transforms.common import held, sum_over
from rlx.transforms.singular.expansion import COMPARISONS


class ZeroTest(NamedTuple):
    w: Value
    #: Whether it holds if some of `w` is not zero, rather than if all is.
    is_any: bool
    #: The elements that count, as of a ragged array.
    mask: Value | None

    def with_length(self, outcome: Value) -> Value:
        """The test's `outcome`, which is unchanged."""
        squares = self.w * self.w
        if self.mask:
            squares = ops.where(self.mask, squares, 0)
        length = sum_over(squares, range(squares.ndim))
        if outcome.node and outcome.op in COMPARISONS:  # The length is to be its only guard.
            (outcome,) = ir.copy_node(outcome.node, [*map(held, outcome.inputs)])
        return outcome | (length > 0) if self.is_any else outcome & ops.equal(length, 0)


def zero_test(outcome: Value, squared: Container[Type]) -> ZeroTest | None:
    """The test that gives `outcome`, if it is one.

    A sum or a maximum of `abs(w)` has a series of its own, which serves unless the program also
    takes the length. So that counts only if arrays of its type are `squared`.
    """
    if outcome.type != Type(BOOL) or outcome.op not in (ops.reduce, ops.cast, *COMPARISONS):
        return None
    total, is_any = outcome, outcome.attrs.get("combine") is ops.bitwise_or
    if outcome.op is not ops.reduce:
        total, *zero = outcome.inputs[:: -1 if outcome.op is ops.less else 1]
        is_any = outcome.op in (ops.not_equal, ops.less, ops.cast)
        if total.op is not ops.reduce or any(ir.uniform(x) != 0 for x in zero):
            return None
    combines = (ops.bitwise_or, ops.bitwise_and) if total is outcome else (ops.add, ops.maximum)
    if (combine := total.attrs["combine"]) not in combines:
        return None
    items, mask, is_all = _uncounted(total.inputs[0]), None, combine is ops.bitwise_and
    fill = -math.inf if combine is ops.maximum else 0
    is_filled = items.op is ops.where and ir.uniform(items.inputs[2]) == fill
    if is_all and items.op is ops.bitwise_or and items.inputs[0].op is ops.invert:
        mask, items = items.inputs[0].inputs[0], items.inputs[1]
    elif not is_all and (is_filled or items.op is ops.bitwise_and):
        mask, items = items.inputs[0], _uncounted(items.inputs[1])
    if items.op not in ((ops.equal,) if is_all else (ops.not_equal, ops.absolute)):
        return None
    w, *others = items.inputs
    is_vector = kind(w.dtype) == "f" and w.op is not ops.imag  # That would only choose a dtype.
    is_found = is_vector and all(ir.uniform(x) == 0 for x in others)
    is_found &= items.op is not ops.absolute or w.type in squared
    return ZeroTest(w, is_any, mask) if is_found else None


def _uncounted(x: Value) -> Value:
    is_count = x.op is ops.cast and (x.inputs[0].dtype, x.dtype) == (BOOL, INT64)
    return x.inputs[0] if is_count else x
