"""How a ufunc is called: promotion, broadcasting, `out=`, `where=` and `dtype=`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir.types import FLOAT32, FLOAT64, HALVES, INT64, kind, limits
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays.tracer import METHODS, Tracer, new_array, supported_dtype
from rlx.trace.numpy import registry
from rlx.trace.numpy.sizes import memory_order

#: What each ufunc computes, from values that already have its loop's dtypes and one shape.
#: SciPy's are listed by dotted name.
UFUNCS: dict[Any, Callable[..., Any]] = {}
#: `reduce`, `at` and the like. Each takes the ufunc, then the method's own arguments.
UFUNC_METHODS: dict[str, Callable[..., Any]] = {}
#: Ufuncs that are undefined for some operands. Each takes those as tracers and checks them.
PRECONDITIONS: dict[np.ufunc, Callable[..., None]] = {}
#: Ufuncs that must see half precision as it is.
BITWISE_ON_FLOATS = {np.nextafter, np.spacing}

_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}


def ufunc(*functions: Any) -> Callable[[registry.Function], registry.Function]:
    """Register what some ufuncs compute. Half-precision operands arrive as float32."""

    def register(compute: registry.Function) -> registry.Function:
        UFUNCS.update(dict.fromkeys(functions, compute))
        return compute

    return register


def operand(x: Any) -> Any:
    """A tracer, unless `x` is a Python number, which must stay weakly typed."""
    return x if dtypes.is_python(x) else operations.asarray(x)


def _compared_exactly(x: Any, dtype: np.dtype) -> np.dtype:
    """A Python int may be compared with integers of any dtype, even one that cannot hold it."""
    if not dtypes.is_python(x) or kind(dtype) not in "iuO":
        return dtype
    if isinstance(x, Tracer):
        return INT64
    fitting = [t for t in (dtype, INT64, np.dtype(np.uint64)) if t.kind != "O"]
    return next((t for t in fitting if limits(t)[0] <= x <= limits(t)[1]), FLOAT64)


def check_operands(function: np.ufunc, *operands: Any) -> None:
    if function in PRECONDITIONS:
        PRECONDITIONS[function](*operands)


def compute(function: np.ufunc, *values: ir.Value) -> tuple[ir.Value, ...]:
    """The results of a ufunc, not yet narrowed to their dtypes."""
    if function not in BITWISE_ON_FLOATS:
        values = tuple(ir.astype(x, FLOAT32) if x.dtype in HALVES else x for x in values)
    found = (UFUNCS.get(function) or UFUNCS[registry.name_of(function)])(*values)
    return found if isinstance(found, tuple) else (found,)


def closed(function: np.ufunc, *values: ir.Value) -> ir.Value:
    """The result of a ufunc, with the type of its first operand."""
    (found,) = compute(function, *values)
    return ir.broadcast_to(ir.astype(found, values[0].dtype), values[0].shape)


def call(
    function: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
    **others: Any,
) -> Any:
    name = registry.name_of(function)
    if others:
        raise registry.unsupported(f"The argument `{next(iter(others))}` of `{name}`")
    # If several things are wrong, NumPy complains of them in this order.
    targets = out if isinstance(out, tuple) else (out,) * function.nout
    for target in targets:
        if target is not None:
            registry.check_writeable(target, name)
    operands, mask = [operand(x) for x in inputs], registry.as_mask(where)
    wanted = None if dtype is None else supported_dtype(dtype)
    types = dtypes.loop_dtypes(function, [*map(dtypes.operand_type, operands)], wanted, casting)
    taken, given = types[: function.nin], types[function.nin :]
    if function in _COMPARISONS:
        taken = list(map(_compared_exactly, operands, taken))
    cast = list(map(operations.asarray, operands, taken))
    for target, made in zip(targets, given):
        if target is not None:
            registry.check_storable(made, target, name, casting)

    def narrowed(*values: ir.Value) -> tuple[ir.Value, ...]:
        return tuple(map(ir.astype, compute(function, *values[: function.nin]), given))

    # The mask and the other `out` take part in broadcasting too.
    shaping = [x for x in (mask, *targets * (function.nout > 1)) if x is not None]
    types = [*taken, *(x.dtype for x in shaping)]
    results = list(operations.pointwise(narrowed, *operands, *shaping, dtypes=types))
    if function in PRECONDITIONS:
        used: list[Any] = [x if mask is None else np.where(mask, x, 1) for x in cast]
        check_operands(function, *(arranging.broadcast_to(x, results[0].dims) for x in used))
    order = memory_order(order, "K")
    for position, (target, found) in enumerate(zip(targets, results)):
        if target is not None:
            results[position] = registry.store_result(target, found, name, casting, mask)
        elif order != "K" and found.ndim > 1:
            strides = None if order == "A" else arranging.strides_like(found, order, found.dims)
            results[position] = new_array(found.value, found.dims, strides)
    return tuple(results) if function.nout > 1 else results[0]


def is_covered(function: np.ufunc) -> bool:
    found = registry.lookup(function)
    return bool(found) or function in UFUNCS or registry.name_of(function) in UFUNCS


def dispatch(function: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """Trace `function.method(*inputs, **kwargs)`."""
    name = registry.name_of(function)
    if (implementation := registry.lookup(function)) and method == "__call__":
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        return implementation(*inputs, **kwargs)
    if function in UFUNCS or name in UFUNCS:
        if method == "__call__":
            return call(function, *inputs, **kwargs)
        if method in UFUNC_METHODS:
            return UFUNC_METHODS[method](function, *inputs, **kwargs)
    full_name = name if method == "__call__" else f"{name}.{method}"
    return registry.evaluate(getattr(function, method), inputs, kwargs, full_name)


METHODS["ufunc"] = lambda self, *args, **kwargs: dispatch(*args, **kwargs)
