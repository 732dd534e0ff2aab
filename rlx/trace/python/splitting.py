"""Splitting an array into a list of views. If the data decides how many, that takes a loop."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Tracer, as_dim
from rlx.trace.core.state import current
from rlx.trace.flow import loops
from rlx.trace.flow.combinators import make_pairwise
from rlx.trace.flow.indexed_iterables import make_range
from rlx.trace.numpy import shapes
from rlx.trace.numpy.registry import Array, implements
from rlx.trace.numpy.sizes import along
from rlx.trace.python.calls import callee
from rlx.trace.python.list_methods import is_long, is_ragged


def _is_count(x: Any) -> bool:
    return not x.ndim if hasattr(x, "ndim") else not np.iterable(x)


@implements(np.array_split, exact_order=True, itemises=True)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    x = operations.asarray(ary)
    size, given = x.shape[axis], indices_or_sections
    cuts = _even_cuts(size, callee(int)(given)) if _is_count(given) else given

    def part(ends: tuple[Any, Any]) -> Tracer:
        return along(x, axis % x.ndim, slice(*ends))

    if not (axes.is_ragged(getattr(cuts, "dims", ())) or is_long(cuts)):
        return list(map(part, itertools.pairwise([0, *cuts, None])))
    ends, parts = np.concatenate([[0], operations.asarray(cuts), [size]]), current().made([])
    loops.extend(parts, make_pairwise(ends), part)
    return parts


def _even_cuts(size: Any, count: Any) -> Any:
    operations.check_all(count > 0, lambda: ValueError("number sections must be larger than 0."))
    if not is_ragged(make_range(count)):
        return [*itertools.accumulate((size + count - 1 - i) // count for i in range(count - 1))]
    before = operations.arange(as_dim(count))[1:]
    return before * (size // count) + np.minimum(before, size % count)


@implements(np.split, exact_order=True, itemises=True)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    x = operations.asarray(ary)
    if _is_count(indices_or_sections):
        message = "array split does not result in an equal division"
        operations.check_all(x.shape[axis] % indices_or_sections == 0, lambda: ValueError(message))
    return array_split(x, indices_or_sections, axis)


def _splitter(least: int, axis: int) -> Callable[..., list[Tracer]]:
    def split_along(ary: Array, indices_or_sections: Any) -> list[Tracer]:
        if (x := operations.asarray(ary)).ndim < least:
            raise ValueError(f"this split only works on arrays of {least} or more dimensions")
        return split(x, indices_or_sections, min(axis, x.ndim - 1))

    return split_along


implements(np.hsplit, exact_order=True, itemises=True)(_splitter(least=1, axis=1))
implements(np.vsplit, exact_order=True, itemises=True)(_splitter(least=2, axis=0))
implements(np.dsplit, exact_order=True, itemises=True)(_splitter(least=3, axis=2))


@implements(np.unstack, exact_order=True, itemises=True)
def unstack(x: Array, /, *, axis: int = 0) -> tuple[Tracer, ...]:
    return tuple(shapes.moveaxis(x, axis, 0))
