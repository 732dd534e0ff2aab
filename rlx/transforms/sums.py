"""The gradient of reading a row is a row among zeros; summing those should cost the row."""

from __future__ import annotations

from rlx import ir
from rlx.ir import Type, Value, ops
from rlx.ir.types import FLOAT32, HALVES
from rlx.passes.views import is_at

#: A block is added into an array in place if the array is this many times its size. Larger blocks
#: are better summed in one pass.
_SPARSE_BLOCK = 4
#: A total of more terms than this is `wide`.
FEW_TERMS = 16
#: How many writes deep to look for the zeros under them.
_SPARSE_DEPTH = 32


def wide_type(type: Type) -> Type:
    """The type of a total of many terms. In bfloat16, a sum of ones would stop growing at 256."""
    return Type(FLOAT32, type.shape) if type.dtype in HALVES else type


def wide(x: Value) -> Value:
    return ir.astype(x, wide_type(x.type).dtype)


def accumulate(a: Value, b: Value) -> Value:
    """`a + b`, but for the signs of zeros: so this is for derivatives, and is not a pass.

    If one of them is a `wide` total, so is the sum.
    """
    if a.dtype != b.dtype:
        a, b = wide(a), wide(b)
    if a.op is b.op is ops.where and a.inputs[0] is b.inputs[0]:
        # Each arm of a choice has handed the same cotangent back, as `if test: total += x` does.
        for first, second in ((a, b), (b, a)):
            is_split = ir.uniform(first.inputs[2]) == ir.uniform(second.inputs[1]) == 0
            if is_split and first.inputs[1] is second.inputs[2]:
                return first.inputs[1]
    return _add_into(a, b) if _is_sparse(b) else _add_into(b, a) if _is_sparse(a) else a + b


def _added_block(x: Value) -> Value | None:
    """The block that the update `x` adds to its base, if that is what it does."""
    base, new, *starts = x.inputs
    if ir.uniform(base) == 0:
        return new
    if new.op is ops.add:
        for old, block in (new.inputs, new.inputs[::-1]):
            if is_at(old, ops.window, starts, new.shape, **x.attrs) and old.inputs[0] is base:
                return block
    return None


def _adds_little(x: Value) -> bool:
    if x.op is ops.scatter:
        return x.attrs["combine"] is ops.add
    small = x.op is ops.update and x.inputs[1].type.size * _SPARSE_BLOCK <= x.type.size
    return small and _added_block(x) is not None


def _is_sparse(x: Value) -> bool:
    """Whether `x` is zeros to which a few small blocks have been added."""
    for depth in range(_SPARSE_DEPTH):
        if x.op not in (ops.reshape, ops.permute) and not _adds_little(x):
            return depth > 0 and bool(ir.uniform(x) == 0)
        x = x.inputs[0]
    return False


def _add_into(total: Value, x: Value) -> Value:
    if x.op is ops.reshape:
        return ir.reshape_to(
            _add_into(ir.reshape_to(total, x.inputs[0].shape), x.inputs[0]), x.shape
        )
    if x.op is ops.permute:
        axes = x.attrs["axes"]
        inverse = map(axes.index, range(x.ndim))
        return ir.transpose(_add_into(ir.transpose(total, inverse), x.inputs[0]), axes)
    if x.op not in (ops.update, ops.scatter):
        return total
    base, new, *places = x.inputs
    total = _add_into(total, base)
    if x.op is ops.update:
        new = ops.window(total, *places, shape=new.shape, **x.attrs) + _added_block(x)
    return x.op(total, new, *places, **x.attrs)
