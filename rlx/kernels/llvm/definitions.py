"""The ops on which LLVM's instructions differ from NumPy, in terms of those on which they agree."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rlx.ir.types import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    INT64,
    kind,
    limits,
)
from rlx.kernels import elementary
from rlx.kernels.numbers import Number, apply, where
from rlx.lower.nests.scalars import Apply, Literal
from rlx.lower.nests.terms import Term

UINT16, UINT32, UINT64 = (np.dtype(f"u{size}") for size in (2, 4, 8))
#: Processors divide integers one at a time, so from this many on that is done through floats.
MIN_DIVIDED_LANES = 8


def definition(term: Apply, lanes: int) -> Term | None:
    """What `term` stands for in a vector of this many `lanes`, unless it is one instruction."""
    operands = [Number(x) for x in term.operands]
    if term.name == "cast":
        found = _cast(operands[0], term.dtype)
    elif term.name in ("quotient", "rest"):
        found = _divided(term.name, *operands) if lanes >= MIN_DIVIDED_LANES else None
    else:
        function = _DEFINITIONS.get(f"{term.name} {kind(operands[0].dtype)}") or _DEFINITIONS.get(
            term.name
        )
        found = function(*operands) if function else None
    return found.term if found else None


def _cast(x: Number, new: np.dtype) -> Number | None:
    if new == BOOL:
        return x.differs(0)
    if x.dtype == BFLOAT16:
        return (x.bits.to(UINT32) << 16).view(FLOAT32)
    if new == BFLOAT16:
        rounded = (x.bits + 0x7FFF + ((x.bits >> 16) & 1)) >> 16
        return where(x.equals(x), rounded, 0x7FC0).to(UINT16).view(new)
    if (x.dtype, new) == (FLOAT64, FLOAT16):
        # Rounding to an odd float32 first gives the same result as rounding once.
        single = x.to(FLOAT32)
        back = single.to(FLOAT64)
        odd = (single.bits - (abs(back) > abs(x)).to(UINT32)) | 1
        return where(back.equals(x), single, odd.view(FLOAT32)).to(new)
    if x.dtype in HALVES or kind(x.dtype) != "f" or kind(new) == "f":
        return None
    # A float that does not fit is undefined to LLVM. These are NumPy's answers on x86.
    via = INT32 if np.can_cast(new, INT32) else INT64
    least = limits(via)[0]
    whole = where(abs(x) < -float(least), _truncated(x, via), least).to(new)
    return where((x > 0) & (x < 2.0**64), _truncated(x, new), whole) if new == UINT64 else whole


def _truncated(x: Number, dtype: np.dtype) -> Number:
    return Number(Apply("truncate", dtype, x.term))


def _shift(x: Number) -> int | None:
    """The exponent of a constant power of two."""
    number = int(x.term.value) if isinstance(x.term, Literal) else 0
    return number.bit_length() - 1 if number > 0 and number.bit_count() == 1 else None


def _safe(b: Number) -> Number:
    """A divisor with which no division traps."""
    return where(b.equals(0) | b.equals(-1) if kind(b.dtype) == "i" else b.equals(0), 1, b)


def _rounds_up(a: Number, b: Number) -> Number:
    rest = apply("rest", a, _safe(b))
    return rest.differs(0) & ((rest ^ b) < 0)


def _floor_divide(a: Number, b: Number) -> Number:
    if (shift := _shift(b)) is not None:
        return a >> shift
    quotient = apply("quotient", a, _safe(b))
    if kind(a.dtype) == "i":
        quotient = quotient - _rounds_up(a, b).to(a.dtype)
    return where(_safe(b).equals(b), quotient, a * b)


def _remainder(a: Number, b: Number) -> Number:
    if _shift(b) is not None:
        return a & (b - 1)
    rest = apply("rest", a, _safe(b))
    return where(_rounds_up(a, b), rest + b, rest) if kind(a.dtype) == "i" else rest


def _divided(name: str, a: Number, b: Number) -> Number | None:
    """The "quotient" that is rounded towards zero, or its "rest", for a `_safe` divisor."""
    if a.dtype.itemsize < 8:
        if not b.term.buffers and not b.term.free:
            return None  # LLVM multiplies by a constant's reciprocal.
        quotient = _truncated(a.to(FLOAT64) / b.to(FLOAT64), a.dtype)
    elif a.dtype == UINT64:
        quotient = _unsigned_quotient(a, b)
    else:
        size = _unsigned_quotient(abs(a).bits, abs(b).bits).view(a.dtype)
        quotient = where((a ^ b) < 0, 0 - size, size)
    return quotient if name == "quotient" else a - quotient * b


def _unsigned_quotient(a: Number, b: Number) -> Number:
    """An estimate is never too large, and has 49 good bits. So two fall short by one at most."""
    reciprocal = (1 - 2.0**-50) / b.to(FLOAT64)
    first = _truncated(a.to(FLOAT64) * reciprocal, UINT64)
    rest = a - first * b
    second = _truncated(rest.to(FLOAT64) * reciprocal, UINT64)
    return first + second + (rest - second * b >= b).to(UINT64)


def _is_short(b: Number) -> Number:
    return b.bits < 8 * b.dtype.itemsize


_DEFINITIONS: dict[str, Callable[..., Number | None]] = {
    **elementary.FUNCTIONS,
    "negative i": lambda x: 0 - x,
    "negative u": lambda x: 0 - x,
    "absolute i": lambda x: apply("maximum", x, 0 - x),
    "invert": lambda x: x ^ x.like(~np.zeros((), x.dtype)),
    "maximum f": lambda a, b: where(a.equals(a), where(a > b, a, b), a),
    "minimum f": lambda a, b: where(a.equals(a), where(a < b, a, b), a),
    "scale": lambda a, b: where(a.equals(0) | b.equals(0), 0, a * b),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "left_shift": lambda a, b: where(_is_short(b), a << b, 0),
    "right_shift u": lambda a, b: where(_is_short(b), a >> b, 0),
    "right_shift i": lambda a, b: a >> where(_is_short(b), b, 8 * a.dtype.itemsize - 1),
}
