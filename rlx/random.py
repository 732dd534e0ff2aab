"""Random numbers from explicit keys, in plain NumPy: they work inside and outside `rlx.jit`.

A key is an array of two uint32. Each draw is a pure function of its key, so use a key once and
`split` it for more. The bits are Threefry-2x32 of the element's position, and are the same on
every device. Floating arithmetic on them, in `normal`, `categorical` and a `uniform` with its own
limits, may round differently.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "fold_in",
    "integers",
    "key",
    "normal",
    "permutation",
    "split",
    "uniform",
]
#: Asks the tracer to rewrite this module as it does a user's.
__traced__ = True

_Shape = int | Sequence[int]

#: Threefry-2x32 with 20 rounds (Salmon et al., 2011): the rotations in each group of four rounds,
#: and the constant from which the third word of the key is made.
_ROTATIONS = (((13, 15, 26, 6), (17, 29, 16, 24)) * 3)[:5]
_PARITY = 0x1BD11BDA


def _halves(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The high and low 32 bits of some integers."""
    wide = numbers.astype(np.uint64)
    return (wide >> 32).astype(np.uint32), wide.astype(np.uint32)


def _threefry(key: np.ndarray, counters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two random words for each of a row of counters."""
    key = np.asarray(key)
    if key.dtype != np.uint32 or key.shape != (2,):
        raise TypeError(
            f"A key is two uint32, from `rlx.random.key(seed)`, not {key.dtype}{list(key.shape)}."
        )
    # Slices, as NumPy warns when a scalar wraps around.
    words = key[:1], key[1:], key[:1] ^ key[1:] ^ _PARITY
    a, b = _halves(counters)
    a, b = a + words[0], b + words[1]
    for group, rotations in enumerate(_ROTATIONS, 1):
        for rotation in rotations:
            a = a + b
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        a, b = a + words[group % 3], b + (words[(group + 1) % 3] + group)
    return a, b


def _one_integer(number: Any, name: str) -> np.ndarray:
    array = np.asarray(number)
    if array.ndim or array.dtype.kind not in "iu":
        raise TypeError(f"`{name}` must be one integer of at most 64 bits.")
    return array.reshape(1)


def _sizes(shape: Any) -> tuple[int, ...]:
    sizes = tuple([operator.index(size) for size in (shape if np.ndim(shape) else [shape])])
    if min(sizes, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    return sizes


def key(seed: int) -> np.ndarray:
    """The key for an integer seed."""
    return np.concatenate(_halves(_one_integer(seed, "seed")))


def split(key: np.ndarray, num: _Shape = 2) -> np.ndarray:
    """New, independent keys, in an array of shape `(*num, 2)`."""
    shape = _sizes(num)
    return np.stack(_threefry(key, np.arange(math.prod(shape))), axis=-1).reshape(*shape, 2)


def fold_in(key: np.ndarray, data: int) -> np.ndarray:
    """A new key for each integer, such as a step number. It is `split(key, n)[data]`."""
    return np.concatenate(_threefry(key, _one_integer(data, "data")))


def bits(key: np.ndarray, shape: _Shape = (), dtype: DTypeLike = np.uint32) -> np.ndarray:
    """Unsigned integers, all of whose bits are random."""
    shape, dtype = _sizes(shape), np.dtype(dtype)
    if dtype.kind != "u":
        raise TypeError(f"`bits` needs an unsigned dtype, not {dtype}.")
    a, b = _threefry(key, np.arange(math.prod(shape)))
    words = (a.astype(np.uint64) << 32) | b if dtype == np.uint64 else a ^ b
    return words.astype(dtype).reshape(shape)


def _working_dtype(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype).kind != "f" and dtype != ml_dtypes.bfloat16:
        raise TypeError(f"These draws need a floating dtype, not {np.dtype(dtype)}.")
    return np.dtype(np.float64 if np.dtype(dtype).itemsize > 4 else np.float32)


def _fractions(key: np.ndarray, shape: _Shape, dtype: DTypeLike) -> np.ndarray:
    """Evenly spaced numbers in [0, 1) that `dtype` holds exactly, in at least single precision."""
    working = _working_dtype(dtype)
    digits = ml_dtypes.finfo(dtype).nmant + 1
    words = bits(key, shape, f"u{working.itemsize}") >> (8 * working.itemsize - digits)
    return words.astype(working) * 2.0**-digits


def uniform(
    key: np.ndarray,
    shape: _Shape = (),
    dtype: DTypeLike = np.float64,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> np.ndarray:
    """Uniform in `[minval, maxval)`. With other limits than 0 and 1, rounding may give `maxval`."""
    fractions = _fractions(key, shape, dtype)
    low, high = (_fitted(limit, fractions.dtype, shape) for limit in (minval, maxval))
    return (low + fractions * (high - low)).astype(dtype)


def _fitted(parameter: ArrayLike, dtype: DTypeLike, shape: _Shape) -> np.ndarray:
    """A parameter for each draw. One that had more elements would make draws repeat."""
    return np.broadcast_to(np.asarray(parameter).astype(dtype), _sizes(shape))


def normal(key: np.ndarray, shape: _Shape = (), dtype: DTypeLike = np.float64) -> np.ndarray:
    """Standard normal, by the Box-Muller transform."""
    radial, angular = _fractions(key, (2, *_sizes(shape)), _working_dtype(dtype))
    return (np.sqrt(-2 * np.log(1 - radial)) * np.cos(2 * math.pi * angular)).astype(dtype)


def integers(
    key: np.ndarray,
    shape: _Shape,
    minval: ArrayLike,
    maxval: ArrayLike,
    dtype: DTypeLike = np.int64,
) -> np.ndarray:
    """Integers in `[minval, maxval)`, each as likely as any other to within one in `2**64`."""
    low, high = np.asarray(minval), np.asarray(maxval)
    if not {low.dtype.kind, high.dtype.kind, np.dtype(dtype).kind} <= {"i", "u"}:
        raise TypeError("`integers` needs integer limits and an integer dtype.")
    limits = np.iinfo(np.dtype(dtype).name)
    if np.any((low >= high) | (low < limits.min) | (high - 1 > limits.max)):
        raise ValueError(f"`integers` needs minval < maxval, within the range of {limits.dtype}.")
    low, high = (_fitted(limit, np.uint64, shape) for limit in (low, high))
    return np.add(low, bits(key, shape, np.uint64) % np.subtract(high, low)).astype(dtype)


def _dtype_for(parameter: np.ndarray) -> type:
    """Draws are as fine as the numbers that they are compared with."""
    return np.float64 if parameter.dtype.itemsize > 4 else np.float32


def bernoulli(key: np.ndarray, p: ArrayLike = 0.5, shape: _Shape | None = None) -> np.ndarray:
    """True with probability `p`. The shape is that of `p` unless it is given."""
    p = np.asarray(p)
    shape, dtype = p.shape if shape is None else shape, _dtype_for(p)
    return _fractions(key, shape, dtype) < _fitted(p, dtype, shape)


def categorical(
    key: np.ndarray, logits: ArrayLike, axis: int = -1, shape: _Shape | None = None
) -> np.ndarray:
    """Positions along `axis`, with probabilities `softmax(logits, axis)`.

    The shape is that of the other axes of `logits`, or a given one that they broadcast to.
    """
    logits = np.moveaxis(np.asarray(logits), axis, -1)
    shape = logits.shape if shape is None else (*_sizes(shape), logits.shape[-1])
    dtype = _dtype_for(logits)
    fractions = np.maximum(_fractions(key, shape, dtype), np.finfo(dtype).smallest_normal)
    return np.argmax(_fitted(logits, dtype, shape) - np.log(-np.log(fractions)), axis=-1)


def permutation(key: np.ndarray, x: Any, axis: int = 0) -> np.ndarray:
    """A copy of an array, shuffled along `axis`; for an integer, `np.arange(x)` shuffled."""
    count = x if np.ndim(x) == 0 else np.shape(x)[axis]
    order = np.argsort(bits(key, count, np.uint64), stable=True)
    return order if np.ndim(x) == 0 else np.take(x, order, axis)
