"""The type of a value: a NumPy dtype and a static shape."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
COMPLEX64, COMPLEX128 = np.dtype(np.complex64), np.dtype(np.complex128)
HALVES = (FLOAT16, BFLOAT16)

#: Every dtype of the IR, with the name it prints under.
DTYPES: dict[np.dtype, str] = {
    BOOL: "bool",
    **{np.dtype(f"{sign}{size}"): f"{sign}{8 * size}" for sign in "iu" for size in (1, 2, 4, 8)},
    **{FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "f32", FLOAT64: "f64"},
    **{COMPLEX64: "c64", COMPLEX128: "c128"},
}


#: A ragged result is copied out of an array that is more than this many times as large.
MOST_PADDING = 4


def kind(dtype: np.dtype) -> str:
    """NumPy's `dtype.kind` ("b", "i", "u", "f" or "c"), with bfloat16 among the floats."""
    return "f" if dtype == BFLOAT16 else dtype.kind


def real_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of the real part."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def complex_dtype(dtype: np.dtype) -> np.dtype:
    """The smallest complex dtype that holds a floating `dtype`."""
    return COMPLEX128 if real_dtype(dtype) == FLOAT64 else COMPLEX64


def limits(dtype: np.dtype) -> tuple[Any, Any]:
    """The least and the greatest value of a real dtype."""
    if kind(dtype) in "iu":
        info = np.iinfo(dtype)
        return info.min, info.max
    return (False, True) if dtype == BOOL else (-math.inf, math.inf)


class Type(NamedTuple):
    dtype: np.dtype
    shape: Shape = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{DTYPES[self.dtype]}[{','.join(map(str, self.shape))}]"
