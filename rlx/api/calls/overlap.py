"""Arguments that share memory that is written: they become views of one array that spans them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from rlx.errors import Error
from rlx.ir import Graph
from rlx.trace.arrays.tracer import Tracer, strides_of
from rlx.trace.core import containers
from rlx.trace.host.arguments import borrowed, is_foreign
from rlx.trace.python.calls import callee


class Overlap(Error):
    def __init__(self, written: str, other: str) -> None:
        super().__init__(
            f"The function writes to `{written}`, which shares memory with `{other}`.",
            hint="Pass both as arguments of their own, or pass their base and slice it inside.",
        )


def refuse_shared(arrays: Mapping[int, Any], written: Collection[int], graph: Graph) -> None:
    """Check the shared buffers among some inputs. A buffer is written whole, gaps and all."""
    reaching: list[tuple[int, int]] = []
    for low, high, i in sorted((*_bounds(x), i) for i, x in arrays.items() if x.size):
        reaching = [(end, j) for end, j in reaching if end > low]
        for _, j in reaching:
            both_numpy = isinstance(arrays[i], np.ndarray) and isinstance(arrays[j], np.ndarray)
            if not both_numpy and (i in written or j in written):
                pair = (i, j) if i in written else (j, i)
                raise Overlap(*(graph.inputs[position].name for position in pair))
        reaching.append((high, i))


def _bounds(x: Any) -> tuple[int, int]:
    if isinstance(x, np.ndarray):
        return byte_bounds(x)
    return x.buffer.address, x.buffer.address + x.buffer.type.nbytes


def refuse_repeats(x: np.ndarray, name: str) -> None:
    """`x` is written. A trace takes its elements to be distinct, which `as_strided` can undo."""
    axes = sorted((abs(stride), size) for stride, size in zip(x.strides, x.shape) if size > 1)
    reach = x.itemsize
    for stride, size in axes if x.size else ():
        if stride < reach:
            raise Error(
                f"The function writes to `{name}`, whose elements may share memory.",
                hint="Pass a copy, or pass the array that it is a view of.",
            )
        reach += stride * (size - 1)


class Part(NamedTuple):
    """Where an argument lies in the array that spans it, in elements."""

    span: Any
    start: int
    strides: tuple[int, ...]
    shape: tuple[int, ...]


def as_parts(args: tuple[Any, ...]) -> list[Any] | None:
    """`args`, with a `Part` for each array that may overlap another; None if there are none."""
    foreign = {id(x): borrowed(x) for x in args if not containers.container_of(x) and is_foreign(x)}
    arrays = [foreign.get(id(x), x) for x in args]
    groups: list[list[np.ndarray]] = []
    for x in arrays:
        if isinstance(x, np.ndarray) and x.flags.writeable and x.flags.aligned and strides_of(x):
            near = [
                g
                for g in groups
                if any(x.dtype == y.dtype and np.may_share_memory(x, y) for y in g)
            ]
            groups = [g for g in groups if all(g is not other for other in near)]
            groups.append([x, *(y for group in near for y in group)])
    parts = {}
    for group in (group for group in groups if len(group) > 1):
        lowest = min(group, key=lambda x: byte_bounds(x)[0])
        low, high, size = (
            byte_bounds(lowest)[0],
            max(byte_bounds(x)[1] for x in group),
            lowest.itemsize,
        )
        ascending = lowest[tuple(slice(None, None, -1 if s < 0 else 1) for s in lowest.strides)]
        span = as_strided(ascending, ((high - low) // size,), (size,))
        for x in group:
            start, rest = divmod(x.ctypes.data - low, size)
            if not rest:
                parts[id(x)] = Part(span, start, strides_of(x) or (), x.shape)
    return [parts.get(id(x), given) for x, given in zip(arrays, args)] if parts else None


def call_on_parts(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    def viewed(part: Part) -> Tracer:
        span: Tracer = part.span
        sizes = tuple(map(int, part.shape))
        return span.viewed(span.map.mapped([int(part.start)], [map(int, part.strides)], sizes))

    return callee(function)(*(viewed(x) if isinstance(x, Part) else x for x in args), **kwargs)
