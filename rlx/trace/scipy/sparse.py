"""`scipy.sparse`: the methods of CSR, CSC, COO and diagonal matrices.

A matrix that was given has its arrays traced. One that is made here is a recipe, for an
`Operation`: SciPy's own for the host, together with the parts that it comes to in the graph.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import INT64
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Tracer, new_array, number, result
from rlx.trace.core.coverage import RECIPE, NotCovered
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.state import current
from rlx.trace.numpy.registry import Array
from rlx.trace.scipy import objects, sparse_parts
from rlx.trace.scipy.dense_matrices import dense_matrix
from rlx.trace.scipy.objects import Recipe
from rlx.trace.scipy.routines import assume, fixed_shape
from rlx.trace.scipy.sparse_parts import Part

Matrix = Any
FORMATS = "csr", "csc", "coo", "dia"
CLASSES = [getattr(scipy.sparse, f"{x}_{y}") for x in FORMATS for y in ("array", "matrix")]
#: Each use of a recipe traces all its steps again, so a longer one is left to the host.
_MOST_STEPS = 32


class Operation(NamedTuple):
    """Both of these take the arguments of a recipe."""

    on_host: Callable[..., Matrix]
    parts: Callable[..., list[Part]]


@dataclass(frozen=True)
class _Step:
    """The function of a recipe, with what is fixed about the matrix that it makes."""

    operation: Operation
    shape: tuple[int, ...]
    dtype: np.dtype
    #: How many operations it takes, with those that make its operands.
    count: int

    def __call__(self, *args: Any) -> Matrix:
        return self.operation.on_host(*args)


def made(cls: type, operation: Operation, *args: Any) -> Matrix:
    steps = (vars(x)[RECIPE].function.count for x in args if is_sparse(x) and RECIPE in vars(x))
    if (count := 1 + sum(steps)) > _MOST_STEPS:
        raise NotCovered("scipy.sparse", f"a matrix that takes over {_MOST_STEPS} steps to make")
    first, *_ = operation.parts(*args)
    step = _Step(operation, first.outer_shape, first.data.dtype, count)
    return objects.from_recipe(cls, Recipe(step, args))


def is_sparse(x: Any) -> bool:
    return type(x) in CLASSES


def _not_covered(a: Matrix, method: str, argument: str) -> NotCovered:
    return NotCovered(f"scipy.sparse.{type(a).__name__}.{method}", argument)


def stored(format: str, shape: Any, data: Array, *places: Array) -> Part:
    """The part that SciPy's arrays describe. Their padding, if they are ragged, is no element."""
    data, arrays = operations.asarray(data), [*map(operations.asarray, places)]
    height, width = map(operator.index, shape[:: -1 if format == "csc" else 1])
    values = [operations.masked(x, -1 if format == "coo" else 0) for x in arrays]
    if format == "dia":
        return Part(format, (height, width), operations.static(data, "dia_array"), (*values,))
    lengths = [data.dims, data.dims if format == "coo" else (height + 1,)]
    values = [axes.fit(*triple) for triple in zip(values, (x.dims for x in arrays), lengths)]
    contents = operations.masked(data, 0)
    if format == "coo":
        return Part(format, (height, width), contents, (*values,))
    return Part("csr", (height, width), contents, (*values,), is_transposed=format == "csc")


def parts_of(a: Matrix) -> list[Part]:
    recipe = vars(a).get(RECIPE)
    if Either in map(type, recipe.args if recipe else vars(a).values()):
        raise NotCovered("scipy.sparse", "a matrix whose making depends on the path")
    if recipe:
        return recipe.function.operation.parts(*recipe.args)
    if a.ndim != 2:
        raise _not_covered(a, "ndim", "other than two axes")
    names = {"dia": ["offsets"], "coo": []}.get(a.format, ["indices", "indptr"])
    part = stored(a.format, a.shape, a.data, *([getattr(a, x) for x in names] or a.coords))
    # What the program has computed may be anything at all, once it has failed.
    is_given = all(isinstance(x, ir.Constant) or x in current().outside.feeds for x in part.places)
    return [part._replace(is_safe=True) if is_given else part.made_safe()]


def shape_of(a: Matrix) -> tuple[int, ...]:
    return vars(a)[RECIPE].function.shape if RECIPE in vars(a) else a.shape


def dtype_of(a: Matrix) -> np.dtype:
    return vars(a)[RECIPE].function.dtype if RECIPE in vars(a) else a.data.dtype


def numeric_parts(a: Matrix, dtype: np.dtype) -> list[Part]:
    """The parts in `dtype`. Booleans and narrow integers add up otherwise than that would."""
    parts, own = parts_of(a), dtype_of(a)
    if dtype.kind == "b" or (RECIPE in vars(a) and own.kind in "biu" and own.itemsize < 4):
        raise _not_covered(a, "dtype", str(own))
    return [part.cast(dtype) for part in parts]


@functools.cache
def _sample_matrix(name: str, dtype: np.dtype) -> Matrix:
    return getattr(scipy.sparse, name)(np.eye(2, dtype=dtype))


def sample(x: Any) -> Any:
    """A small real operand, on which SciPy shows the class and the dtype of a result."""
    if is_sparse(x):
        return _sample_matrix(type(x).__name__, dtype_of(x))
    if isinstance(x, Tracer | np.ndarray):
        ones = np.ones((2,) * x.ndim, x.dtype)
        return x.host(ones) if isinstance(x, Tracer) else ones
    return x


def snapshot(x: Any) -> Any:
    """A copy that later writes leave alone."""
    if is_sparse(x):
        return _with_attributes(x, {name: snapshot(y) for name, y in vars(x).items()})
    if isinstance(x, Recipe):
        return Recipe(x.function, snapshot(x.args), x.kwargs)
    if isinstance(x, tuple | list):
        return tuple(map(snapshot, x))
    return arranging.copy(x) if isinstance(x, Tracer) and x.ndim else x


def _with_attributes(a: Matrix, attributes: dict[str, Any], cls: Any = None) -> Matrix:
    twin: Any = current().made(object.__new__(cls or type(a)))
    vars(twin).update(vars(a) | attributes)
    return twin


def derived(operation: Operation, *args: Any, shares: bool = False) -> Matrix:
    """The matrix that `operation` makes. With `shares`, it sees later writes to its operands."""
    cls = type(operation.on_host(*map(sample, args)))
    if cls not in CLASSES:
        raise NotCovered(f"scipy.sparse.{cls.__name__}", "any arguments")
    return made(cls, operation, *(args if shares else snapshot(args)))


def _mapping_values(on_host: Callable[..., Matrix], compute: Callable[..., Array]) -> Any:
    """A method that changes only the stored values, linearly: `compute(values, *operands)`."""

    def values(a: Matrix, data: Array, *others: Any) -> Tracer:
        dtype = on_host(*map(sample, (a, *others))).dtype
        return operations.asarray(compute(operations.asarray(data, dtype), *others), dtype)

    def parts(a: Matrix, *others: Any) -> list[Part]:
        given = numeric_parts(a, dtype_of(a))
        return [x._replace(data=values(a, new_array(x.data), *others).value) for x in given]

    operation = Operation(on_host, parts)

    def method(a: Matrix, *others: Any) -> Matrix:
        if RECIPE in vars(a):
            return derived(operation, a, *others)
        return _with_attributes(snapshot(a), {"data": values(a, a.data, *others)})

    return method


_scaled = _mapping_values(operator.mul, operator.mul)
_divided = _mapping_values(
    operator.truediv, lambda data, divisor: data * np.true_divide(1.0, divisor)
)
_negated = _mapping_values(operator.neg, operator.neg)


def _is_scalar(x: Any) -> bool:
    return isinstance(x, int | float | complex | np.generic) or getattr(x, "ndim", None) == 0


def _dense_operand(a: Matrix, method: str, x: Any) -> Tracer:
    if not isinstance(x, Tracer | list | tuple) and type(x) is not np.ndarray:
        raise _not_covered(a, method, f"a `{type(x).__name__}`")
    if (x := operations.asarray(x)).ndim not in (1, 2):
        raise _not_covered(a, method, f"an array of {x.ndim} axes")
    return x


def _product(a: Matrix, x: Tracer, *, transposed: bool = False) -> Tracer:
    dtype = (sample(a) @ sample(x)).dtype
    parts = [part.transposed() if transposed else part for part in numeric_parts(a, dtype)]
    height, width = parts[0].outer_shape
    axes.agree(width, x.dims[0], f"matmul: dimension mismatch: {width} against {x.dims[0]}")
    value = axes.fit(ir.astype(x.value, dtype), x.dims, (width, *x.dims[1:]))
    return new_array(sparse_parts.product(parts, value), (height, *x.dims[1:]))


def _main_diagonal(a: Matrix) -> Tracer | None:
    """The diagonal of a square matrix that is known to have no other."""
    parts, (height, width) = parts_of(a), shape_of(a)
    offsets = [ir.known(part.places[0]) if part.format == "dia" else None for part in parts]
    is_diagonal = height == width and all(x is not None and not x.any() for x in offsets)
    return new_array(sparse_parts.diagonal(parts, 0)) if is_diagonal else None


def _parts_times(a: Matrix, x: Array) -> list[Part]:
    x = np.atleast_2d(x)
    if any(side not in (1, own) for side, own in zip(x.dims, shape_of(a))):
        raise _not_covered(a, "multiply", "shapes that differ")
    dtype = sample(a).multiply(sample(x)).dtype
    factors = ir.astype(x.value, dtype)
    return [sparse_parts.times_elements(part, factors) for part in numeric_parts(a, dtype)]


def _parts_of_product(a: Matrix, b: Matrix) -> list[Part]:
    if shape_of(a)[1] != shape_of(b)[0]:
        raise ValueError(f"matmul: dimension mismatch: {shape_of(a)} and {shape_of(b)}")
    if (left := _main_diagonal(a)) is not None:
        return _parts_times(b, left[:, None])
    if (right := _main_diagonal(b)) is not None:
        return _parts_times(a, right)
    raise _not_covered(a, "__matmul__", "two sparse matrices, of which neither is diagonal")


def _parts_of_sum(sign: int, a: Matrix, b: Matrix) -> list[Part]:
    if shape_of(a) != shape_of(b):
        raise ValueError("inconsistent shapes")
    dtype = (sample(a) + sample(b)).dtype
    second = [x if sign > 0 else x._replace(data=-x.data) for x in numeric_parts(b, dtype)]
    return numeric_parts(a, dtype) + second


_SUMS = {
    operator.add: Operation(operator.add, functools.partial(_parts_of_sum, 1)),
    operator.sub: Operation(operator.sub, functools.partial(_parts_of_sum, -1)),
}
_PRODUCT = Operation(operator.matmul, _parts_of_product)
_TIMES = Operation(lambda a, x: a.multiply(x), _parts_times)
_TRANSPOSE = Operation(lambda a: a.T, lambda a: [part.transposed() for part in parts_of(a)])
_CONVERT = Operation(lambda a, format: a.asformat(format), lambda a, format: parts_of(a))


def matmul(a: Matrix, x: Any) -> Any:
    if is_sparse(x):
        return derived(_PRODUCT, a, x)
    return _product(a, _dense_operand(a, "__matmul__", x))


def _reflected_matmul(a: Matrix, x: Any) -> Tracer:
    return _product(a, _dense_operand(a, "__rmatmul__", x).T, transposed=True).T


def multiply(a: Matrix, x: Any) -> Matrix:
    if _is_scalar(x):
        return _scaled(a, x)
    if (x := _dense_operand(a, "multiply", x)).dims in ((1,), (1, 1)):
        raise _not_covered(a, "multiply", "an array of one element")
    return derived(_TIMES, a, x)


def _star(as_matrices: Callable[[Matrix, Any], Any], a: Matrix, x: Any) -> Any:
    is_matrix = isinstance(a, scipy.sparse.spmatrix) and not _is_scalar(x)
    return as_matrices(a, x) if is_matrix else multiply(a, x)


def _divide(a: Matrix, x: Any) -> Matrix:
    if not _is_scalar(x):
        raise _not_covered(a, "__truediv__", "other than a number")
    if dtypes.is_python(x):
        operations.check_all(x != 0, lambda: ZeroDivisionError("float division by zero"))
    return _divided(a, x)


def _in_place(plain: Any, combine: Callable[[Any, Any], Any], a: Matrix, x: Any) -> Any:
    if not _is_scalar(x):
        return objects.call(plain, a, x)
    if RECIPE in vars(a):
        raise _not_covered(a, "__imul__", "a matrix that was made in compiled code")
    combine(operations.asarray(a.data), x)
    return a


def _sum_with(combine: Any, a: Matrix, x: Any, *, reflected: bool = False) -> Any:
    if is_sparse(x):
        return derived(_SUMS[combine], *((x, a) if reflected else (a, x)))
    x = _dense_operand(a, "__add__", x)
    if isinstance(a, scipy.sparse.spmatrix) or x.dims != shape_of(a):
        raise _not_covered(a, "__add__", "a dense array")
    return combine(x, toarray(a)) if reflected else combine(toarray(a), x)


def transpose(a: Matrix, axes: Any = None, copy: bool = False) -> Matrix:
    if axes is not None or len(shape_of(a)) != 2:
        raise _not_covered(a, "transpose", "`axes`, or other than two of them")
    a = snapshot(a) if copy else a
    if RECIPE in vars(a) or a.format not in ("csr", "csc"):
        return derived(_TRANSPOSE, _with_attributes(a, {}), shares=a.format != "dia")
    return _with_attributes(a, {"_shape": a.shape[::-1]}, type(sample(a).T))


def asformat(a: Matrix, format: str | None, copy: bool = False) -> Matrix:
    if format in (None, a.format):
        return snapshot(a) if copy else a
    return derived(_CONVERT, a, format)


def astype(a: Matrix, dtype: Any, casting: str = "unsafe", copy: bool = True) -> Matrix:
    if np.dtype(dtype) == dtype_of(a):
        return snapshot(a) if copy else a
    if np.dtype(dtype).kind not in "fc" or casting != "unsafe":
        raise _not_covered(a, "astype", "`casting`, or a dtype that is not inexact")
    numeric_parts(a, dtype_of(a) if RECIPE in vars(a) else np.dtype(dtype))
    return derived(_CAST, a, np.dtype(dtype))


_CAST = Operation(lambda a, dtype: a.astype(dtype), numeric_parts)


def toarray(a: Matrix) -> Tracer:
    found = new_array(sparse_parts.dense(numeric_parts(a, dtype_of(a))))
    return arranging.copy(found, "F") if a.format == "csc" else found


def diagonal(a: Matrix, k: int = 0) -> Tracer:
    return new_array(sparse_parts.diagonal(numeric_parts(a, dtype_of(a)), operator.index(k)))


def total(a: Matrix, axis: int | None = None) -> Any:
    if axis not in (None, 0, 1, -1, -2):
        raise _not_covered(a, "sum", "this `axis`")
    dtype, along = sample(a).sum().dtype, 1 if axis is None else axis % 2
    parts = [part if along else part.transposed() for part in numeric_parts(a, dtype)]
    sums = sparse_parts.product(parts, ir.full(ir.Type(dtype, parts[0].outer_shape[1:]), 1))
    if axis is None:
        return result(ops.reduce(sums, combine=ops.add, axes=(0,)))
    return _as_its_kind(a, new_array(sums), (-1, 1) if along else (1, -1))


def _as_its_kind(a: Matrix, x: Tracer, shape: Any) -> Any:
    """What a sparse array gives as an array, a sparse matrix gives as an `np.matrix` of `shape`."""
    return dense_matrix(x.reshape(shape)) if isinstance(a, scipy.sparse.spmatrix) else x


def _parts_at(a: Matrix, rows: Tracer, columns: Tracer) -> list[Part]:
    down, across = (_moves(x, side).value for x, side in zip((rows, columns), shape_of(a)))
    return [sparse_parts.selected(x, down, across, (len(rows), len(columns))) for x in parts_of(a)]


def _moves(places: Tracer, side: int) -> Tracer:
    """For each row or column, its position among `places` counting from one, or else zero."""
    zeros, numbers = ir.zeros(ir.Type(INT64, (side,))), ops.iota(size=len(places)) + 1
    return new_array(ops.scatter(zeros, numbers, places.value, combine=ops.maximum, unique=False))


_SELECT = Operation(lambda a, rows, columns: a[rows][:, columns], _parts_at)


def submatrix(a: Matrix, key: Any) -> Matrix:
    """Slices, or one vector of distinct indices and a slice."""
    key = key if type(key) is tuple else (key, slice(None))
    is_plain = len(key) == 2 and slice in map(type, key) and a.format in ("csr", "csc")
    if not is_plain or any(type(x) is not slice and np.ndim(x) != 1 for x in key):
        raise _not_covered(a, "__getitem__", "this index")
    places = [operations.arange(side)[x] for x, side in zip(key, shape_of(a))]
    if 0 in (fixed_shape(x, "a sparse matrix's index")[0] for x in places):
        raise _not_covered(a, "__getitem__", "an empty index")
    for x, side in zip(places, shape_of(a)):
        is_distinct = (_moves(x, side) > 0).sum() == len(x)
        if not assume(is_distinct.value, "the index of a sparse matrix"):
            raise _not_covered(a, "__getitem__", "an index that repeats")
    return made(type(a), _SELECT, snapshot(a), *places)


def _stored_array(name: str, a: Matrix) -> Any:
    """The program may write to it, so a recipe will not do."""
    return objects.make_on_host(a, name) if RECIPE in vars(a) else getattr(a, name)


def _count(a: Matrix) -> Any:
    if RECIPE in vars(a) or a.format == "dia":
        raise _not_covered(a, "nnz", "a diagonal matrix, or one that was made in compiled code")
    if a.format == "coo":
        return a.data.size
    return number(ir.astype(operations.asarray(a.indptr)[-1].value, INT64))


_MEMBERS: dict[str, Callable[..., Any]] = {
    "shape": shape_of,
    "ndim": lambda a: len(shape_of(a)),
    "dtype": dtype_of,
    "format": lambda a: a.format,
    **dict.fromkeys(("nnz", "size"), _count),
    **dict.fromkeys(("T", "transpose"), transpose),
    "__matmul__": matmul,
    "__rmatmul__": _reflected_matmul,
    "dot": lambda a, x: _scaled(a, x) if _is_scalar(x) else matmul(a, x),
    "multiply": multiply,
    "__mul__": functools.partial(_star, matmul),
    "__rmul__": functools.partial(_star, _reflected_matmul),
    "__truediv__": _divide,
    "__neg__": _negated,
    "__add__": functools.partial(_sum_with, operator.add),
    "__sub__": functools.partial(_sum_with, operator.sub),
    "__radd__": functools.partial(_sum_with, operator.add, reflected=True),
    "__rsub__": functools.partial(_sum_with, operator.sub, reflected=True),
    "__iadd__": functools.partial(_sum_with, operator.add),
    "__isub__": functools.partial(_sum_with, operator.sub),
    "__imul__": functools.partial(_in_place, operator.mul, operator.imul),
    "__itruediv__": functools.partial(
        _in_place, operator.truediv, lambda data, x: operator.imul(data, 1.0 / x)
    ),
    **{f"to{x}": lambda a, copy=False, x=x: asformat(a, x, copy) for x in FORMATS[:3]},
    "asformat": asformat,
    "astype": astype,
    "copy": snapshot,
    "__getitem__": submatrix,
    "toarray": toarray,
    "todense": lambda a: _as_its_kind(a, toarray(a), shape_of(a)),
    "diagonal": diagonal,
    "trace": lambda a, offset=0: diagonal(a, offset).sum(),
    "sum": total,
}
_ARRAYS = {"coo": "data coords row col", "dia": "data offsets"}
for _class in CLASSES:
    _names = _ARRAYS.get(_class.__name__[:3], "data indices indptr").split()
    objects.cover(_class, _MEMBERS | {x: functools.partial(_stored_array, x) for x in _names})
