"""NumPy 2's promotion rules, with bfloat16 promoting as float16 does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx.ir.types import BFLOAT16, FLOAT16, FLOAT32, kind
from rlx.trace.arrays.tracer import PYTHON_DTYPES, Kind, Tracer

#: A dtype, or `int`, `float` or `complex` for a Python number. That is *weak*: it takes on the
#: precision of the other operand.
Operand = np.dtype | type


def is_python(x: Any) -> bool:
    """Whether `x` is a Python number, real or traced."""
    if isinstance(x, Tracer):
        return x.kind is Kind.PYTHON
    return isinstance(x, int | float | complex) and not isinstance(x, np.generic)


def python_type(x: Any) -> type:
    return (
        x.python_type
        if isinstance(x, Tracer)
        else next(t for t in PYTHON_DTYPES if isinstance(x, t))
    )


def operand_type(x: Any) -> Operand:
    """How an array, a scalar or a number takes part in promotion."""
    if not is_python(x):
        return x.dtype
    return np.dtype(bool) if python_type(x) is bool else python_type(x)


def as_float16(
    rule: Callable[[list[Any]], Sequence[np.dtype]], operands: Sequence[Any]
) -> list[np.dtype]:
    """Apply one of NumPy's rules for dtypes to operands that may include bfloat16."""
    dtypes = [x for x in operands if isinstance(x, np.dtype)]
    if BFLOAT16 not in dtypes:
        return list(rule(list(operands)))
    stand_in = FLOAT32 if FLOAT16 in dtypes else FLOAT16
    found = rule([stand_in if isinstance(x, np.dtype) and x == BFLOAT16 else x for x in operands])
    return [BFLOAT16 if dtype == FLOAT16 else dtype for dtype in found]


def promote(*operands: Operand) -> np.dtype:
    def rule(types: list[Any]) -> list[np.dtype]:
        return [np.result_type(*(x() if isinstance(x, type) else x for x in types))]

    return as_float16(rule, operands)[0]


def loop_dtypes(
    ufunc: np.ufunc, operands: Sequence[Operand], dtype: np.dtype | None, casting: Any
) -> list[np.dtype]:
    """The dtypes in which `ufunc` takes its operands, followed by those of its results."""

    def rule(types: list[Any]) -> Sequence[np.dtype]:
        *inputs, wanted = types
        signature = (None,) * ufunc.nin + (wanted,) * ufunc.nout
        given = (*inputs, *[None] * ufunc.nout)
        return ufunc.resolve_dtypes(given, signature=signature, casting=casting)

    if casting == "equiv":  # No number is weak under it, and `resolve_dtypes` crashes on one.
        operands = list(map(np.dtype, operands))
    return as_float16(rule, [*operands, dtype])


def can_cast(source: np.dtype, target: np.dtype, casting: Any) -> bool:
    if BFLOAT16 in (source, target) and FLOAT16 in (source, target):
        return casting in ("same_kind", "unsafe")
    source, target = (FLOAT16 if dtype == BFLOAT16 else dtype for dtype in (source, target))
    return np.can_cast(source, target, casting)


def inexact(dtype: np.dtype) -> np.dtype:
    """The dtype of a mean."""
    return dtype if kind(dtype) in "fc" else np.dtype(np.float64)
