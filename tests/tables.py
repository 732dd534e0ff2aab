"""Ways to run a table of one-line functions against NumPy."""

import contextlib
import inspect

import ml_dtypes
import numpy as np
import pytest
from oracle import agree, rand

import rlx

DTYPES = [bool, np.int8, np.uint16, np.int64, np.float16, np.float32, np.complex64]
BFLOAT16 = ml_dtypes.bfloat16


def each(*functions):
    """Run a test for each function, under its source as a name."""
    names = [inspect.getsource(f).strip().partition(": ")[2].rstrip(",") for f in functions]
    table = pytest.mark.parametrize("function", functions, ids=names)
    return lambda test: table(pytest.mark.filterwarnings("ignore:.*has been compiled")(test))


def sample(*shape, dtype=np.float64):
    """Varied values with some zeros, and in float64 also a NaN and an infinity."""
    x = np.round(rand(*shape) * 2) * 3.25
    if dtype is np.float64:
        x.flat[3:5] = np.nan, -np.inf
    if dtype is np.complex64:
        return (x + 1j * rand(*shape, seed=1)).astype(dtype)
    return (np.abs(x) if dtype is np.uint16 else x).astype(dtype)


def over_dtypes(*shape):
    return [(sample(*shape, dtype=dtype),) for dtype in (np.float64, *DTYPES)]


def over_shapes(*shape):
    """The shape itself, and with each axis in turn of size one and empty."""
    others = [(*shape[:i], n, *shape[i + 1 :]) for i in range(len(shape)) for n in (1, 0)]
    return [(sample(*sizes),) for sizes in (shape, *others)]


def agree_widely(function, *shape):
    with np.errstate(all="ignore"):
        agree(function, *over_dtypes(*shape), *over_shapes(*shape)[1:])


def agree_when_ragged(function, *shape, axis=0, lengths=None):
    """As above for an array cut to a length that is data, with one compilation for all lengths."""

    def cut(x, length):
        return function(x[(slice(None),) * axis + (slice(length[0]),)])

    lengths = range(shape[axis] + 1) if lengths is None else lengths
    with np.errstate(all="ignore"):
        compiled = agree(cut, *[(sample(*shape), np.array([n])) for n in lengths])
    assert compiled.compilations == 1


def agree_on_memory(function, *shape):
    """The results share memory with the argument, and lie in memory, as NumPy's do.

    For arguments that are not in C order, a refusal to say is also right.
    """

    def listed(results):
        return results if isinstance(results, list | tuple) else [results]

    for layout in (np.asarray, np.asfortranarray, np.flip, lambda x: np.repeat(x, 2, -1)[..., ::2]):

        def after_write(x, layout=layout):
            x = layout(x)
            results = listed(function(x))
            x += 1
            return [y * 1 for y in results]

        def order(x, layout=layout):
            results = [y for y in listed(function(layout(x))) if y.ndim > 1]
            return [(y.flags.c_contiguous, y.flags.f_contiguous) for y in results]

        with contextlib.suppress(*[rlx.Error] * (layout is not np.asarray)):
            agree(after_write, (rand(*shape),))
        with contextlib.suppress(rlx.Error):
            agree(order, (rand(*shape),))


def refused(function, *args, match):
    with pytest.raises(rlx.Error, match=match):
        rlx.jit(function, device="reference")(*args)
