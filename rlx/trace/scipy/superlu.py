"""`spsolve` and `splu` inside a transform: SciPy solves on the host, and `System` differentiates.

Outside any transform they are host calls like any other.
"""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from rlx import ir
from rlx.errors import Error
from rlx.ir import Value, ops
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.core import containers, coverage
from rlx.trace.core.coverage import NotCovered, Uncovered
from rlx.trace.core.guesses import Site
from rlx.trace.core.handles import Handle
from rlx.trace.core.runtime_errors import check
from rlx.trace.core.state import current
from rlx.trace.core.world import is_noted, start_again
from rlx.trace.host.results import TreeTemplate
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.scipy import sparse, sparse_parts
from rlx.trace.scipy.routines import fixed_shape
from rlx.trace.scipy.sparse_parts import Part
from rlx.trace.scipy.systems import System
from rlx.transforms.common import conjugate


@dataclass(eq=False, repr=False)
class _PureCall:
    """The `call` of a host op that has no effect, so that a gradient may simply make it again."""

    name: str
    function: Callable[..., Any]

    @property
    def again(self) -> _PureCall:
        return self

    def __call__(self, *operands: np.ndarray) -> tuple[np.ndarray]:
        return (np.asarray(self.function(*operands)),)

    def __repr__(self) -> str:
        return self.name

    def emit(self, type: ir.Type, *operands: Value) -> Value:
        return ops.host(ir.TRUE, *operands, call=self, types=(type,))


class _Factoriser:
    """Keeps the latest factors, one for each place in a program that makes some.

    So a gradient, or a loop of solves, factorises its matrix only once.
    """

    def __init__(self) -> None:
        self.places: set[Hashable] = set()
        self.kept: list[tuple[Any, Sequence[np.ndarray], Any]] = []

    def __call__(self, settings: _Settings, *arrays: np.ndarray) -> Any:
        """SciPy's factors of a matrix in coordinates, or None if it is singular."""
        for other, known, factors in self.kept:
            if other == settings and all(map(_is_same, arrays, known)):
                return factors
        matrix = scipy.sparse.csc_array((arrays[0], arrays[1:]), (settings.size,) * 2)
        try:
            factors = scipy.sparse.linalg.splu(matrix, **dict(settings.options))
        except RuntimeError:
            factors = None
        entry = settings, [x.copy() for x in arrays], factors
        self.kept = [entry, *self.kept][: len(self.places)]
        return factors


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b)


_FACTORISERS = weakref.WeakKeyDictionary[Any, _Factoriser]()


class _Settings(NamedTuple):
    name: str
    size: int
    options: tuple[tuple[str, Any], ...]
    factorise: _Factoriser
    #: Where the matrix is factorised.
    place: Hashable


@dataclass(frozen=True)
class _Factors:
    """Stands in for SciPy's `SuperLU`. It holds the matrix: its values, rows and columns."""

    settings: _Settings
    arrays: tuple[Tracer, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.settings.size, self.settings.size

    def solve(self, rhs: Array, trans: str = "N") -> Tracer:
        settings, operands = self.settings, [x.value for x in self.arrays]

        def on_host(trans: str, b: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
            if (factors := settings.factorise(settings, *arrays)) is not None:
                return factors.solve(b, trans)
            if settings.name.endswith("spsolve"):
                warnings.warn(
                    "Matrix is exactly singular", scipy.sparse.linalg.MatrixRankWarning, 2
                )
            return np.full_like(b, math.nan)

        def multiply(x: Value, data: Value, *places: Value) -> Value:
            return sparse_parts.product([Part("coo", self.shape, data, places)], x)

        right = _right_side(rhs, settings.size, operands[0].dtype)
        return _solution(settings.name, on_host, multiply, trans, right, operands)

    def __getattr__(self, name: str) -> Any:
        """For anything else, the real thing is needed."""
        if name.startswith("_") or not hasattr(scipy.sparse.linalg.SuperLU, name):
            raise AttributeError(f"'SuperLU' object has no attribute {name!r}")
        start_again(self.settings.place)


def _make_factors(cls: type, settings: _Settings, arrays: Sequence[Any]) -> Any:
    if operations.has_tracer(list(arrays)):
        return cls(settings, tuple(arrays))
    return settings.factorise(settings, *map(np.asarray, arrays))


containers.CONTAINERS[_Factors] = containers.Container(
    lambda x: (x.settings, x.arrays), _make_factors
)


def _right_side(b: Array, size: int, dtype: np.dtype) -> Value:
    b = operations.asarray(b)
    if b.ndim not in (1, 2) or len(b) != size:
        raise ValueError("b is of incompatible size")
    if not np.can_cast(b.dtype, dtype):
        raise TypeError(f"Cannot cast array data from {b.dtype!r} to {dtype!r}")
    return operations.static(operations.asarray(b, dtype), "SuperLU.solve")


def _solution(
    name: str,
    on_host: Callable[..., np.ndarray],
    multiply: Callable[..., Value],
    trans: str,
    b: Value,
    operands: Sequence[Value],
) -> Tracer:
    """`on_host(trans, b, *operands)` solves."""
    if trans not in ("N", "T", "H"):
        raise ValueError("trans must be N, T, or H")

    def solve(is_transposed: bool, b: Value, *operands: Value) -> Value:
        call = _PureCall(name, lambda *arrays: on_host("NT"[is_transposed], *arrays))
        return call.emit(b.type, b, *operands)

    flip = conjugate if trans == "H" else lambda x: x
    x = flip(System(multiply, solve).solution(flip(b), *operands, is_transposed=trans != "N"))
    return arranging.copy(new_array(x), "F")


def _is_wanted() -> bool:
    return current().world.recording is not None and not current().world.closed_to


def _factors(name: str, a: Any, dtype: np.dtype | None = None, **options: Any) -> _Factors:
    name = f"scipy.sparse.linalg.{name}"
    place, shape = Site("the factors", name).key, sparse.shape_of(a) if sparse.is_sparse(a) else ()
    is_plain = all(x is None or isinstance(x, str | int | float) for x in options.values())
    if not _is_wanted() or is_noted(place) or not is_plain or shape != shape[:1] * 2 or not shape:
        hint = "Use `scipy.sparse.linalg.cg`, or solve outside the function."
        raise Uncovered(f"`{name}` runs in Python, which is not possible here.", hint=hint)
    dtype = dtypes.promote(sparse.dtype_of(a), dtype or sparse.dtype_of(a), np.dtype(np.float32))
    factorise = _FACTORISERS.setdefault(current(), _Factoriser())
    factorise.places.add(place)
    arrays = sparse_parts.elements(sparse.numeric_parts(a, dtype))
    settings = _Settings(name, shape[0], tuple(options.items()), factorise, place)
    return _Factors(settings, tuple(map(new_array, arrays)))


@implements("scipy.sparse.linalg.spsolve", creates=True)
def spsolve(A: Any, b: Array, permc_spec: Any = None, use_umfpack: bool = True) -> Tracer:
    if not isinstance(b, Tracer | np.ndarray | list | tuple):
        raise NotCovered("scipy.sparse.linalg.spsolve", "a sparse right side")
    shape = fixed_shape(b := operations.asarray(b), "scipy.sparse.linalg.spsolve")
    factors = _factors("spsolve", A, b.dtype, permc_spec=permc_spec)
    return factors.solve(b[:, 0] if shape[1:] == (1,) else b)


@implements("scipy.sparse.linalg.splu", creates=True)
def splu(A: Any, permc_spec: Any = None, diag_pivot_thresh: Any = None) -> _Factors:
    factors = _factors("splu", A, permc_spec=permc_spec, diag_pivot_thresh=diag_pivot_thresh)
    settings = factors.settings
    call = _PureCall(settings.name, lambda *x: settings.factorise(settings, *x) is not None)
    is_regular = call.emit(ir.TRUE.type, *(x.value for x in factors.arrays))
    check(is_regular, lambda: RuntimeError("Factor is exactly singular"))
    return factors


@implements("scipy.sparse.linalg.factorized", creates=True)
def factorized(A: Any) -> Any:
    return splu(A).solve


def _solve_given(factors: Handle, rhs: Array, trans: str = "N") -> Tracer:
    """With factors that were made before the call, only the right side has a derivative."""
    b = operations.asarray(rhs)
    if not _is_wanted() or factors.position is None or b.dtype.char not in "fdFD":
        raise NotCovered("SuperLU.solve", "factors that a host call made")
    real, template = current().outside.flat.objects[factors.position], TreeTemplate(factors)
    dtype = real.solve(np.zeros(real.shape[0], np.float32)).dtype

    def on_host(trans: str, b: np.ndarray) -> np.ndarray:
        if (x := template().solve(b, trans)).dtype != b.dtype:
            raise Error(
                "These factors have changed their dtype.", hint="Compile the function anew."
            )
        return x

    right = _right_side(b, real.shape[0], dtype)
    return _solution("SuperLU.solve", on_host, lambda x: x, trans, right, [])


coverage.STANDS_FOR[_Factors] = scipy.sparse.linalg.SuperLU
coverage.HANDLE_METHODS[scipy.sparse.linalg.SuperLU, "solve"] = _solve_given
