"""Steps that NumPy runs for a CPU program, on XLA's own buffers.

NumPy sorts many times faster than XLA. It also multiplies a large matrix by a few vectors faster,
and reads that matrix where it lies, whereas XLA would first need an aligned copy. And it has vector
instructions for more functions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from rlx.ir import Graph, Node, Op, Type, Value, ops
from rlx.ir.ops.indexing import overlap
from rlx.ir.types import BOOL, FLOAT32, FLOAT64

#: Copying a smaller matrix costs about as much as calling back into Python.
BORROWED_BYTES = 1 << 20
#: With more vectors than this, a product costs far more than copying its matrix.
_FEW_VECTORS = 32
#: XLA sorts fewer elements in the time of a call back.
LARGE_SORT = 512
#: XLA computes these one element at a time, and NumPy up to forty times as fast.
_SLOW_FUNCTIONS = (
    *(ops.tan, ops.arcsin, ops.arccos, ops.arcsinh, ops.arccosh, ops.arctanh),
    *(ops.log1p, ops.log2, ops.log10, ops.cbrt, ops.power),
)
#: XLA computes fewer elements in the time of a few calls back.
MANY_ELEMENTS = 1 << 13


def run(function: Callable[..., Any], type: Type, *operands: Any) -> Array:
    """Have the program call `function(result, *operands)`, which fills in the result."""

    def callback(context: object, *buffers: Any) -> None:
        with np.errstate(all="ignore"):
            function(*map(np.asarray, buffers))

    return buffer_callback(callback, jax.ShapeDtypeStruct(type.shape, type.dtype))(*operands)


def on_calling_thread(results: list[Array]) -> list[Array]:
    """The same results, of a program that XLA runs at once rather than hand it to another thread.

    Waking that thread and being woken by it take longer than many programs do. jax avoids them if
    a program has a call back, even one that XLA finds unused and removes.
    """
    unused = run(lambda _: None, Type(BOOL))
    return [*jax.lax.optimization_barrier((unused, results[:1]))[1], *results[1:]]


def blanks_after(types: Sequence[Type], results: Sequence[Array]) -> Sequence[Array]:
    """Outputs made after `results` and never written, whose memory is free until then."""
    shapes = [jax.ShapeDtypeStruct(type.shape, type.dtype) for type in types]
    return buffer_callback(lambda *_: None, shapes)(*results) if types else []


def sort(result: np.ndarray, x: np.ndarray, *, axis: int) -> None:
    result[...] = x
    result.sort(axis)


def accumulate(result: np.ndarray, x: np.ndarray, *, combine: Op, axis: int) -> None:
    getattr(np, combine.name).accumulate(x, axis, x.dtype, result)


def argsort(result: np.ndarray, x: np.ndarray) -> None:
    """The unstable sort is much the faster, and gives the same order if there are no ties."""
    if x.itemsize > 2:
        result[...] = np.argsort(x)
        ordered = np.take_along_axis(x, result, -1)
        if (ordered[..., :-1] < ordered[..., 1:]).all():
            return
    result[...] = ops.argsort.reference(x)


def repeated_factor(node: Node) -> int | None:
    """For a large product of a matrix and its own transpose, which operand the matrix is."""
    if node.op is not ops.matmul or node.inputs[0].dtype not in (FLOAT32, FLOAT64):
        return None
    for side, (x, y) in enumerate([node.inputs, node.inputs[::-1]]):
        if x.ndim == 2 and _is_large(x) and y.op is ops.permute and y.inputs[0] is x:
            return side
    return None


def gram(result: np.ndarray, x: np.ndarray, *, side: int) -> None:
    """NumPy computes only half of it."""
    np.matmul(*((x.T, x) if side else (x, x.T)), out=result)


@dataclass(frozen=True)
class Borrowed:
    """An array that stays outside the program, or a view of one."""

    #: Gives the array from the contents of `operands`, which it takes from an iterator.
    find: Callable[[Iterator[np.ndarray]], np.ndarray]
    operands: Sequence[Any]


def _is_view(node: Node) -> bool:
    is_slice = node.op is ops.window and not node.attrs["overhang"]
    return (is_slice or node.op in (ops.reshape, ops.permute)) and _is_large(node.outputs[0])


def _is_large(x: Value) -> bool:
    return x.type.nbytes >= BORROWED_BYTES


def is_thin_product(node: Node) -> bool:
    if node.op is not ops.matmul or node.inputs[0].dtype not in (FLOAT32, FLOAT64):
        return False
    return any(map(_is_large, node.inputs)) and min(node.outputs[0].shape[-2:]) <= _FEW_VECTORS


def is_slow_function(node: Node) -> bool:
    if node.op not in _SLOW_FUNCTIONS:
        return False
    type = node.outputs[0].type
    return type.size >= MANY_ELEMENTS and type.dtype in (FLOAT32, FLOAT64)


def can_borrow(graph: Graph) -> set[int]:
    """The positions of the large inputs that only thin products use."""
    origins: dict[Value, int] = {x: i for i, x in enumerate(graph.inputs) if _is_large(x)}
    found = set(origins.values())
    for node in graph.nodes:
        if origins.keys().isdisjoint(node.inputs):
            continue
        if _is_view(node):
            origins[node.outputs[0]] = origins[node.inputs[0]]
            continue
        allowed = _borrowed_operands(node)
        found -= {origins.get(x) for i, x in enumerate(node.inputs) if i not in allowed}
    return found - {origins.get(x) for x in graph.outputs}


def _borrowed_operands(node: Node) -> set[int]:
    if node.op is ops.while_:
        body = node.attrs["body"]
        return {i + 1 for i in can_borrow(body) if i >= len(body.outputs)}
    if node.op is ops.if_:
        then, otherwise = map(can_borrow, node.subgraphs.values())
        return {i + 1 for i in then & otherwise}
    return {0, 1} if is_thin_product(node) else set()


def _slice(x: np.ndarray, *starts: np.ndarray, **attrs: Any) -> np.ndarray:
    return x[overlap(x.shape, starts, **attrs)[0]]


def apply(node: Node, *operands: Any) -> Borrowed | Array:
    """The result of a node that NumPy runs, as it must if some operand is borrowed."""
    parts = [x if isinstance(x, Borrowed) else Borrowed(next, [x]) for x in operands]
    passed = [x for part in parts for x in part.operands]
    is_view = _is_view(node)
    function = _slice if node.op is ops.window else node.op.reference
    function = functools.partial(function, **node.attrs)

    def find(contents: Iterator[np.ndarray]) -> np.ndarray:
        return function(*[part.find(contents) for part in parts])

    def fill(result: np.ndarray, *contents: np.ndarray) -> None:
        given = iter(contents)
        if node.op.pointwise:
            getattr(np, node.op.name)(*[part.find(given) for part in parts], out=result)
        else:
            result[...] = find(given)

    return Borrowed(find, passed) if is_view else run(fill, node.outputs[0].type, *passed)
