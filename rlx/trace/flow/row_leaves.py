"""One leaf of the items that a `RowFormat` keeps: what it may be, and how a stack holds that."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir.types import FLOAT64, INT64, kind
from rlx.trace.arrays import dtypes, operations
from rlx.trace.arrays.tracer import PYTHON_TYPES, Kind, Tracer, new_array
from rlx.trace.arrays.views import Start, Strides
from rlx.trace.core import containers
from rlx.trace.core.containers import ByIdentity
from rlx.trace.core.path_dependent import Either, either, options_of
from rlx.trace.core.placeholders import is_pooled
from rlx.trace.core.runtime_errors import refuse_unless
from rlx.trace.core.state import current
from rlx.trace.flow.signatures import (
    PYTHON_INT,
    ArraySignature,
    EqualSignature,
    ScalarSignature,
    Signature,
    signature_of,
)

CODE = np.dtype(np.int8)
#: How many variants one leaf may have.
_MOST_VARIANTS = 64


class Leaf:
    """A number, an array or a label, with the variants that it has had so far."""

    def __init__(self, first: Any, dtype: np.dtype | None) -> None:
        """`dtype` is that of its stack, if that is to be wider than the `first` one needs."""
        signature = signature_of(first)
        self.variants = [signature]
        self.is_array = isinstance(signature, ArraySignature)
        self.is_number = isinstance(signature, ScalarSignature)
        self.dtype = getattr(signature, "dtype", CODE) if dtype is None else dtype
        self.dims = first.dims if self.is_array else ()
        #: An array's memory order in NumPy, or None once two rows have differed in it.
        self.strides = _strides(first)

    def holding(self, x: Any) -> np.dtype | None:
        """The dtype of a stack that could hold `x` too, if there is one."""
        dtype = self.dtype
        for option in options_of(x):
            signature = signature_of(option)
            if self.is_number and isinstance(signature, ScalarSignature):
                dtype = _wider(dtype, signature.dtype)
            elif self.is_number:
                dtype = dtype if option is None and isinstance(x, Either) else None
            elif self.is_array:
                dtype = (
                    dtype if signature == self.variants[0] and option.dims == self.dims else None
                )
            elif not is_label(signature):
                dtype = None
            if dtype is None:
                break
        return dtype

    def fitting(self, x: Any) -> Any:
        """`x` without the options of other shapes, such as the mean of a list that may be empty."""

        def fits(option: Any) -> bool:
            return option is None or self.holding(option) is not None

        # A short loop is better unrolled, so this waits until the first way has been refused.
        if not self.is_array or len({*map(fits, options_of(x))}) == 1 or not current().packs(0):
            return x
        refuse_unless(x.holds(fits), (error := mismatch()).what, error.hint)
        return x.only(fits)

    def learn(self, x: Any) -> bool:
        """Note that a row holds `x`. True if rows have to be read in another way from now on."""
        before = self.strides, self.variants
        self.strides = self.strides if self.strides == _strides(x) else None
        self.variants = list(dict.fromkeys([*self.variants, *map(signature_of, options_of(x))]))
        if len(self.variants) > _MOST_VARIANTS:
            raise mismatch()
        return (self.strides, self.variants) != before

    def code(self, x: Any) -> ir.Value:
        def of(option: Any) -> ir.Value:
            return ir.constant(self.variants.index(signature_of(option)), CODE)

        return x.select(of) if isinstance(x, Either) else of(x)

    def require_exact(self, x: Any) -> None:
        """An integer among floats has to survive the round trip."""

        def is_wide(option: Any) -> bool:
            return getattr(signature_of(option), "dtype", None) is INT64

        if self.dtype != FLOAT64 or not any(map(is_wide, options_of(x))):
            return
        if type(x) is not int or abs(x) >= 2**53:
            whole = x.holds(is_wide) if isinstance(x, Either) else ir.TRUE
            size = ir.ops.absolute(operations.asarray(x, FLOAT64).value)
            what = "A list whose length depends on the data gets floats, and an int past 2**53."
            refuse_unless(~whole | (size < 2.0**53), what, "Make it a float.")

    def read(self, stack: Tracer, codes: Tracer | None, row: Start) -> Any:
        def variant(signature: Signature) -> Any:
            if not isinstance(signature, ArraySignature | ScalarSignature):
                return _label(signature)
            view = row_of(stack, row)
            if isinstance(signature, ArraySignature):
                return Tracer(view.storage, view.map._replace(strides=self.strides))
            # A number at a known row stays a view, so that `np.array` of many is one slice. Any
            # other is copied out now, so that later writes to the stack can be done in place.
            if signature.dtype != view.dtype or not isinstance(row, int):
                view = new_array(ir.astype(view.value, signature.dtype))
            return Tracer(view.storage, view.map, signature.kind)

        selector: ir.Value = current().label(self.variants[0])
        for code, signature in enumerate(self.variants[1:], 1):
            assert codes is not None
            taken = ir.ops.equal(row_of(codes, row).value, code)
            selector = ir.select(taken, current().label(signature), selector)
        return either(selector, {x: variant(x) for x in self.variants})

    def column(self, stack: Tracer, codes: Tracer | None) -> tuple[Tracer, Any]:
        """The rows in the dtype that `np.array` gives them, and whether any of them has that."""
        numbers = [x for x in self.variants if isinstance(x, ScalarSignature)]
        if self.is_array:
            return stack, True
        dtype = dtypes.promote(*(x.dtype for x in numbers))
        if not (narrow := [x for x in numbers if x.dtype != dtype]):
            return operations.asarray(stack, dtype), True
        if dtype != FLOAT64 or not {*narrow} <= {PYTHON_INT, ScalarSignature(Kind.SCALAR, INT64)}:
            raise mismatch()
        assert codes is not None
        return stack, np.isin(codes, [i for i, x in enumerate(numbers) if x.dtype == dtype]).any()


def _wider(a: np.dtype, b: np.dtype) -> np.dtype | None:
    if a == b:
        return a
    if {kind(a), kind(b)} & {"c"} or np.uint64 in (a, b):
        return None
    return FLOAT64 if "f" in (kind(a), kind(b)) else INT64


def typical(*items: Any) -> Any:
    """Of the things that `items` may be, the one whose stack can best hold the others."""

    def width(x: Any) -> tuple[bool, ...]:
        signature = signature_of(x)
        is_float = isinstance(signature, ScalarSignature) and signature.dtype == FLOAT64
        return x is not None, isinstance(signature, ArraySignature), is_float

    distinct = {id(x): x for x in items}.values()
    return max((option for x in distinct for option in options_of(x)), key=width, default=None)


def is_numeric(x: Any) -> bool:
    return isinstance(signature_of(typical(x)), ArraySignature | ScalarSignature)


def is_flat(item: Any) -> bool:
    """Whether `item` is a number or an array, or a tuple or a list of those."""
    return all(map(is_numeric, item if isinstance(item, tuple | list) else [item]))


def is_label(signature: Signature) -> bool:
    return isinstance(_label(signature), str | enum.Enum)


def is_stored(x: Any) -> bool:
    """Whether a leaf has a stack. Any other, such as a function, is the same in every item."""
    signature = signature_of(typical(x) if isinstance(x, Either) else x)
    return isinstance(signature, ArraySignature | ScalarSignature) or is_label(signature)


def without_none(x: Any) -> Any:
    """`x`, with a run-time check that it is not None.

    `if x is not None:` does not narrow an `Either`, so None is still among its options there.
    """
    if not isinstance(x, Either):
        return x
    what = "A list of numbers has None in it on this path."
    refuse_unless(x.holds(lambda option: option is not None), what, "Use NaN in place of None.")
    return x.only(lambda option: option is not None)


def freeze(item: Any) -> Any:
    """Refuse later changes to the containers in `item`, which a copy of it would not follow."""
    doubles = current().doubles
    for x in filter(containers.is_mutable, containers.nodes(item)):
        if is_pooled(x):
            continue  # No copy is made of it, and it may be plain again if this pass is undone.
        for same in doubles.get(id(x), (x,)):
            doubles.setdefault(id(same), (same,))
    return item


def read_only(copy: Any) -> Any:
    """`freeze`, which also refuses writes to the arrays in `copy`."""
    for x in (option for part in containers.nodes(copy) for option in options_of(part)):
        if isinstance(x, Tracer) and x.kind is Kind.ARRAY:
            x.writeable = None
    return freeze(copy)


def blank(signature: Signature) -> Any:
    """A real number or label that has this signature."""
    if not isinstance(signature, ScalarSignature):
        return _label(signature)
    return (
        PYTHON_TYPES[signature.dtype]() if signature.kind is Kind.PYTHON else signature.dtype.type()
    )


def mismatch() -> TraceError:
    return TraceError(
        "The items of a list whose length or order depends on the data differ in type or in shape.",
        hint="Allocate an array at its full size, fill it in, and slice it at the end.",
    )


def row_of(stack: Tracer, i: Start) -> Tracer:
    """`stack[i, ...]`, with no bounds check."""
    rank = stack.ndim - 1
    steps = ([int(axis == source - 1) for axis in range(rank)] for source in range(rank + 1))
    return Tracer(stack.storage, stack.map.mapped([i, *[0] * rank], steps, stack.dims[1:]))


def _strides(x: Any) -> Strides:
    found = {option.map.strides if isinstance(option, Tracer) else () for option in options_of(x)}
    return found.pop() if len(found) == 1 else None


def _label(signature: Signature) -> Any:
    """The one object that has this signature, or None if there are many."""
    if isinstance(signature, ByIdentity):
        return signature.thing
    return signature.value if isinstance(signature, EqualSignature) else None
