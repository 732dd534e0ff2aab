"""Arguments that XLA cannot take as they are, read in place from the aligned memory around them.

XLA mostly fuses a slice with its uses, but may store it. So no use slices much more than it reads.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from rlx.ir import Graph, Node, Value, ops
from rlx.ir.types import Shape
from rlx.lower.xla import host, indexing

VIEWS = (ops.reshape, ops.permute)
#: In a loop, the rows that a window lies in may be this many times its size.
_SPARSEST = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shifted:
    """An array that starts somewhere in a flat one, which may hold its bits as another type."""

    flat: jax.Array
    start: jax.Array
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    shape: Shape = dataclasses.field(metadata={"static": True})
    #: A permutation of the array, and the views that have been taken since.
    views: tuple[Node, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def viewed(self, node: Node) -> Shifted:
        if node.op is ops.reshape and not self.views:
            return dataclasses.replace(self, shape=node.outputs[0].shape)
        return dataclasses.replace(self, views=(*self.views, node))

    def borrowed(self) -> host.Borrowed:
        dtype, size, shape, views = self.dtype, self.size, self.shape, self.views

        def find(contents: Iterator[np.ndarray]) -> np.ndarray:
            flat, start = next(contents), int(next(contents))
            return _through(views, flat[start : start + size].view(dtype).reshape(shape))

        return host.Borrowed(find, [self.flat, self.start])

    def offset(self, places: Sequence[Any], sizes: Sequence[int]) -> Any:
        """Where the nearest block of `sizes` at `places` on the leading axes starts in `flat`."""
        return self.start + sum(
            indexing.clamp(place, 0, self.shape[axis] - size) * math.prod(self.shape[axis + 1 :])
            for axis, (place, size) in enumerate(zip(places, sizes))
        )


def _through(views: tuple[Node, ...], x: Any) -> Any:
    for node in views:
        is_reshape = node.op is ops.reshape
        x = x.reshape(node.attrs["shape"]) if is_reshape else x.transpose(node.attrs["axes"])
    return x


def sliced(x: Any) -> Any:
    """`x` as a jax array, if it is `Shifted`."""
    return (
        _through(x.views, _block(x, [0] * len(x.shape), x.shape)) if isinstance(x, Shifted) else x
    )


def _whole_rows(base: Shape, block: Sequence[int]) -> tuple[int, Shape]:
    """The least contiguous part of an array around a block, and how many axes it cuts."""
    count = next((axis + 1 for axis, size in enumerate(block) if size > 1), len(block))
    return count, (*block[:count], *base[count:])


@indexing.block.register(Shifted)
def _block(x: Shifted, starts: Sequence[Any], shape: Sequence[int]) -> jax.Array:
    count, rows = _whole_rows(x.shape, shape)
    flat = indexing.block(x.flat, [x.offset(starts[:count], shape)], [math.prod(rows)])
    return indexing.block(flat.reshape(rows), [*[0] * count, *starts[count:]], shape).view(x.dtype)


@indexing.rows.register(Shifted)
def _rows(x: Shifted, indices: Sequence[jax.Array]) -> jax.Array:
    batch, rest = indices[0].shape, x.shape[len(indices) :]
    offsets = lax.expand_dims(x.offset(indices, [1] * len(indices)), [len(batch)])
    numbers = lax.GatherDimensionNumbers((len(batch),), (), (0,))
    found = lax.gather(x.flat, offsets, numbers, [math.prod(rest)], mode="clip")
    return found.reshape(batch + rest).view(x.dtype)


class _Use(enum.IntEnum):
    """What is done with an array, from the least demanding up."""

    STREAMED = enum.auto()
    INDEXED = enum.auto()
    STORED = enum.auto()


def streamed_inputs(graph: Graph) -> list[int]:
    """The inputs that are best `Shifted`, since nothing needs them stored by themselves."""
    return [i for i, use in enumerate(_uses(graph, in_loop=False)) if use is not _Use.STORED]


def _uses(graph: Graph, in_loop: bool) -> list[_Use]:
    uses: dict[Value, _Use] = collections.defaultdict(lambda: _Use.STREAMED)
    for node in reversed(graph.nodes):
        found = [_Use.STORED] * len(node.inputs)
        if node.op is ops.while_:
            count = len(node.outputs)
            found[2 + count :] = _uses(node.attrs["body"], in_loop=True)[1 + count :]
        elif node.op in VIEWS:
            use = uses[node.outputs[0]]
            found[0] = use if node.op is ops.reshape or use is _Use.STREAMED else _Use.STORED
        elif node.op is ops.gather or (node.op is ops.window and (not in_loop or _is_dense(node))):
            found[0] = _Use.INDEXED
        elif node.op.pointwise or node.op in (ops.update, ops.reduce) or host.is_thin_product(node):
            continue
        for x, use in zip(node.inputs, found):
            uses[x] = max(uses[x], use)
    return [uses[x] for x in graph.inputs]


def _is_dense(window: Node) -> bool:
    (block,), steps = window.outputs, window.attrs["steps"]
    spans = [(size - 1) * abs(step) + 1 for size, step in zip(block.shape, steps)]
    return math.prod(_whole_rows(window.inputs[0].shape, spans)[1]) <= _SPARSEST * block.type.size
