"""`np.vectorize`: a function of scalars, in a loop over the elements."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx.trace.arrays import arranging, operations, views
from rlx.trace.arrays.tracer import Kind, new_array, number
from rlx.trace.core.path_dependent import options_of
from rlx.trace.flow import branches, indexed_iterables, loops
from rlx.trace.numpy import registry


def map_elements(function: Callable[..., Any], args: Sequence[Any], otypes: Any) -> Any:
    operands: Any = np.broadcast_arrays(*map(operations.asarray, args))
    columns = [x.ravel() for x in operands]

    def element(i: Any) -> Any:
        # NumPy hands the function Python numbers, unless it was given NumPy scalars.
        pairs = zip(map(_holds_scalars, args), (column[i] for column in columns))
        return function(*(x if stays else number(_widest(x).value) for stays, x in pairs))

    if not otypes:
        message = "cannot call `vectorize` on size 0 inputs unless `otypes` is set"
        operations.check_all(columns[0].size > 0, lambda: ValueError(message))
        firsts = options_of(function(*(column[0] for column in columns)))
        found = {tuple(operations.asarray(part).dtype for part in _parts(x)) for x in firsts}
        if len(found) > 1:
            raise registry.unsupported(
                "`np.vectorize` without `otypes`, of results of several types,"
            )
        otypes = found.pop()
    outputs = [operations.full(columns[0].dims, 0, np.dtype(dtype)) for dtype in otypes]

    def store(i: Any, outcome: Any) -> None:
        for output, part in zip(outputs, _parts(outcome), strict=True):
            output[i] = part

    count = indexed_iterables.make_range(columns[0].size)
    loops.each(count, lambda i: branches.split(element(i), functools.partial(store, i)))
    dims, plain = operands[0].dims, all(views.is_dense_order(x.map) for x in operands)
    results = [
        new_array(arranging.reshape(x, dims).value, dims, "C" if plain else None) for x in outputs
    ]
    return tuple(results) if len(results) > 1 else results[0]


def _holds_scalars(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return all(map(_holds_scalars, x))
    return isinstance(x, np.generic) or getattr(x, "kind", None) is Kind.SCALAR


def _parts(outcome: Any) -> tuple[Any, ...]:
    return outcome if isinstance(outcome, tuple) else (outcome,)


def _widest(x: Any) -> Any:
    return operations.asarray(
        x, {"b": bool, "i": int, "u": int, "c": complex}.get(x.dtype.kind, float)
    )
