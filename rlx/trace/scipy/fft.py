"""`scipy.fft`: NumPy's transforms under SciPy's signatures, and the cosine and sine transforms."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.fft
from numpy.lib.array_utils import normalize_axis_tuple

from rlx.ir.types import FLOAT32, FLOAT64, complex_dtype
from rlx.trace.arrays import operations
from rlx.trace.arrays.dims import is_ragged
from rlx.trace.arrays.routines import with_routine
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core import containers
from rlx.trace.core.coverage import NotCovered
from rlx.trace.numpy import fft  # noqa: F401 (registers NumPy's transforms)
from rlx.trace.numpy.pointwise import each_part
from rlx.trace.numpy.registry import FUNCTIONS, Array, implements
from rlx.trace.scipy.routines import fixed_shape

#: Element `k` of a transform sums `2 * x[n] * cos(pi * (k + a) * (n + b) / (length + c))`, or that
#: with a sine. By type, these are `a`, `b`, `c`, and the ends of `x` that count by half.
_COSINES = {1: (0, 0, -1, [0, -1]), 2: (0, 0.5, 0, []), 3: (0.5, 0, 0, [0]), 4: (0.5, 0.5, 0, [])}
_SINES = {1: (1, 1, 1, []), 2: (1, 0.5, 0, []), 3: (0.5, 1, 0, [-1]), 4: (0.5, 0.5, 0, [])}
_INVERSE_TYPES = {1: 1, 2: 3, 3: 2, 4: 4}
#: The power of the period by which each `norm` divides a forward transform.
_FORWARD_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _register(name: str, compute: Callable[..., Array]) -> None:
    """`compute` takes the array, and SciPy's options by name but for those that only tune it."""
    function = getattr(scipy.fft, name)

    @implements(f"scipy.fft.{name}", exact_order=True)
    def transform(*args: Any, **kwargs: Any) -> Array:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        x = operations.asarray(given.pop("x"))
        options = {**given, "overwrite_x": False}
        if not (is_numpys := is_ragged(x.dims) and hasattr(np.fft, name)):
            options = containers.map_data(_fixed, options)
        own = {key: y for key, y in options.items() if key not in ("overwrite_x", "workers")}
        along = own.get("axes")
        is_odd = along is not None and (
            not np.size(along) or len(set(np.ravel(along) % max(x.ndim, 1))) < np.size(along)
        )
        if "plan" in own or is_odd or not x.ndim or 0 in x.dims:
            raise NotCovered(f"scipy.fft.{name}", "a plan, these axes, or no elements")
        own |= {
            key: np.ravel(own[key]).tolist() for key in ("s", "axes") if own.get(key) is not None
        }
        if x.dtype.char not in "fdFD":
            x = operations.asarray(x, FLOAT32 if x.dtype.char == "e" else FLOAT64)
        if is_numpys:
            return compute(x, **own)
        fixed_shape(x, f"scipy.fft.{name}")

        def on_host(out: np.ndarray, x: np.ndarray) -> None:
            out[...] = function(x, **options)

        try:
            return with_routine(on_host, functools.partial(compute, **own), x)
        except ValueError as error:  # SciPy takes a few sizes that NumPy rejects.
            raise NotCovered(f"scipy.fft.{name}", f"these options ({error})") from None


def _fixed(x: Any) -> Any:
    return x.concrete("as an option of a transform") if isinstance(x, Tracer) else x


def _ends(size: int, ends: list[int], factor: float) -> Array:
    places = operations.arange(size)
    return math.prod((np.where(places == end % size, factor, 1.0) for end in ends), start=1.0)


def _real_transform(
    table: dict[int, Any], x: Array, type: int, power: float, is_orthogonal: bool
) -> Array:
    """Along the last axis, as a part of a Fourier transform of the whole period."""
    (a, b, c, halved), size = table[type], x.shape[-1]
    if size + c < 1:
        raise NotCovered("scipy.fft.dct", "one element")
    places, turn = operations.arange(size), -1j * math.pi / (size + c)
    before = np.exp(turn * a * places) * _ends(size, halved, 0.5**0.5 if is_orthogonal else 0.5)
    after = np.exp(turn * b * (places + a)) * (2 / (2 * (size + c)) ** power)
    after *= _ends(size, table[_INVERSE_TYPES[type]][3] * is_orthogonal, 0.5**0.5)
    before, after = (operations.asarray(y, complex_dtype(x.dtype)) for y in (before, after))
    found = np.fft.fft(x * before, 2 * (size + c))[..., :size] * after
    return found.real if table is _COSINES else -found.imag


def _real_grid(
    table: dict[int, Any],
    is_inverse: bool,
    x: Array,
    type: int = 2,
    s: Any = None,
    axes: Any = None,
    norm: str | None = None,
    orthogonalize: bool | None = None,
) -> Array:
    along = normalize_axis_tuple(range(-len(s or x.shape), 0) if axes is None else axes, x.ndim)
    sizes = [
        x.shape[axis] if n in (None, -1) else n for n, axis in zip(s or [None] * len(along), along)
    ]
    if (
        type not in table
        or norm not in _FORWARD_POWERS
        or len(s or along) != len(along)
        or min(sizes) < 1
    ):
        raise NotCovered("scipy.fft.dct", "these options")
    power, is_orthogonal = (
        _FORWARD_POWERS[norm],
        norm == "ortho" if orthogonalize is None else bool(orthogonalize),
    )
    options = (_INVERSE_TYPES[type], 1 - power) if is_inverse else (type, power)
    for axis, size in zip(along, map(int, sizes)):
        line: Array = np.moveaxis(x, axis, -1)[..., :size]
        line = np.pad(line, [(0, 0)] * (x.ndim - 1) + [(0, size - int(line.shape[-1]))])
        line = each_part(lambda part: _real_transform(table, part, *options, is_orthogonal), line)
        x = np.moveaxis(line, -1, axis)
    return x


def _real_line(*given: Any, n: Any = None, axis: int = -1, **options: Any) -> Array:
    if n is not None and n < 1:
        raise ValueError(f"invalid number of data points ({n}) specified")
    options |= {"s": [n], "axes": [axis]}
    return _real_grid(*given, **options)


for _prefix in ("", "i"):
    for _name in "fft fft2 fftn rfft rfft2 rfftn hfft".split():
        _register(_prefix + _name, getattr(np.fft, _prefix + _name))
    for _name, _table in (("dct", _COSINES), ("dst", _SINES)):
        _register(_prefix + _name, functools.partial(_real_line, _table, bool(_prefix)))
        _register(f"{_prefix}{_name}n", functools.partial(_real_grid, _table, bool(_prefix)))

for _name in ("fftshift", "ifftshift", "fftfreq", "rfftfreq"):
    FUNCTIONS[f"scipy.fft.{_name}"] = FUNCTIONS[getattr(np.fft, _name)]
