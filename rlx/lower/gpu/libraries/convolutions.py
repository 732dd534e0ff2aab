"""Convolutions and their gradients, found among products with sliding windows, for cuDNN.

To follow axes through reshapes and transposes, each long axis of the windows has its number as a
label. An axis of an operand of a product is then a run of labels.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Graph, Op, Type, Value, ops
from rlx.ir.types import FLOAT32, HALVES, Shape, kind
from rlx.lower.gpu.libraries.routines import routine
from rlx.passes.axes import source_axes
from rlx.passes.rewrite import Replacement, rewrite, rewrites
from rlx.passes.windows import Windows, add_block, windows_of

#: A convolution of fewer multiplications, or with fewer filters or taps, is left to generated code.
MIN_WORK, MIN_SIDE = 1 << 25, 8
#: Longer windows than this, as frames of a sound are, make a good plain product.
MAX_WINDOW = 32
#: cuDNN counts in 32 bits, and along this many axes of an image.
MAX_ELEMENTS, MAX_RANK = (1 << 31) - 1, 3
#: The three arrays of a convolution. The routine computes any one from the other two, in order.
ROLES = ("image", "filter", "response")

Labels = list[int]
#: The label of the axis that the windows lack: which filter.
_FILTER = -1


def _convolve(a: np.ndarray, b: np.ndarray, **attrs: Any) -> np.ndarray:
    wanted, shapes, groups = attrs["wanted"], attrs["shapes"], attrs["groups"]
    if attrs["channels_last"]:
        a, b = (np.moveaxis(x, -1, 1) for x in (a, b))
    given = [a.astype(np.float64, "C"), b.astype(np.float64, "C")]
    given.insert(ROLES.index(wanted), np.zeros(shapes[ROLES.index(wanted)]))
    given[0] = np.pad(given[0], [(0, 0), (0, 0), *((x, x) for x in attrs["margins"])])
    inside: Any = [slice(x, x + n) for x, n in zip(attrs["margins"], shapes[0][2:])]
    result = given[0][..., *inside] if wanted == "image" else given[ROLES.index(wanted)]
    image, filter, response = (
        x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :])
        for x, axis in zip(given, (1, 0, 1))
    )
    for tap in np.ndindex(shapes[1][2:]):
        moves = zip(tap, attrs["dilations"], attrs["strides"], shapes[2][2:])
        block: Any = [slice(i * gap, i * gap + n * step, step) for i, gap, step, n in moves]
        x = image[..., *block]
        if wanted == "response":
            response += np.einsum("ngc...,goc->ngo...", x, filter[..., *tap])
        elif wanted == "image":
            x += np.einsum("ngo...,goc->ngc...", response, filter[..., *tap])
        else:
            x, y = (z.reshape(*z.shape[:3], -1) for z in (x, response))
            filter[..., *tap] = np.einsum("ngcp,ngop->goc", x, y)
    return np.moveaxis(result, 1, -1) if attrs["channels_last"] else result


@routine(_convolve)
def cudnn(a: Type, b: Type, *, wanted: str, shapes: tuple[Shape, ...], **attrs: Any) -> Type:
    """`shapes` have the channels second, whether or not the arrays have their `channels_last`."""
    count, channels, *rest = shapes[ROLES.index(wanted)]
    shape = (count, *rest, channels) if attrs["channels_last"] else (count, channels, *rest)
    return Type(a.dtype, shape)


def with_convolutions(graph: Graph) -> Graph:
    """`graph` with routines for its large convolutions."""
    if not {ops.gather, ops.matmul} <= {node.op for node in graph.walk()}:
        return graph
    # A product that is then summed, or a scatter that is then cropped, must be seen whole first.
    for rules in (_summed_product, _cropped_scatter), (_product, rewrites(ops.scatter)(_scattered)):
        graph = rewrite(graph, rules)
    return graph


@rewrites(ops.matmul)
def _product(a: Value, b: Value, **attrs: Any) -> Replacement:
    return _with_windows(a, b, (), **attrs)


@rewrites(ops.reduce)
def _summed_product(x: Value, *, combine: Op, axes: tuple[int, ...]) -> Replacement:
    if x.op is not ops.matmul or combine is not ops.add or not axes or axes[-1] >= x.ndim - 2:
        return None
    found = _with_windows(x.inputs[0], x.inputs[1], axes, **x.attrs)
    return found and ir.reshape_to(found, (n for i, n in enumerate(x.shape) if i not in axes))


def _with_windows(
    a: Value, b: Value, summed: Sequence[int], *, dtype: np.dtype, precision: str | None
) -> Value | None:
    """`a @ b`, if one of them is windows. The `summed` axes of the batch come out one long."""
    for is_right, (x, other) in enumerate(((a, b), (b, a))):
        *chain, gather = _views(x, ())
        if gather.op is not ops.gather or dtype != x.dtype:
            continue
        base, *indices = gather.inputs
        windows = windows_of(base.shape, indices)
        runs = _relabel(gather.shape, [(y.shape, y.attrs.get("axes")) for y in chain[::-1]])
        if not (windows and runs):
            continue
        *batch, free, depth = (*runs[:-2], runs[-1], runs[-2]) if is_right else runs
        other = other if is_right else ir.move_axis(other, -1, -2)
        repeated = [i for i in _repeated_axes((b, a)[is_right]) if i not in summed]
        sides = _joined(batch, repeated) + free, _joined(batch, summed) + depth
        if not (layer := _layer(windows, sides, other.shape[-2], dtype, precision)):
            continue
        given, wanted = ROLES[1:] if layer.positions[0] in sides[0] else ROLES[:0:-1]
        known = {
            "image": layer.image(base),
            given: layer.take(given, other, [*batch, [_FILTER], depth], repeated),
        }
        kept = [[] if i in summed else run for i, run in enumerate(batch)]
        result = layer.give(wanted, known, [*kept, [_FILTER], free])
        return result if is_right else ir.move_axis(result, -1, -2)
    return None


@rewrites(ops.window)
def _cropped_scatter(
    x: Value, *starts: Value, shape: Shape, steps: Shape, overhang: bool
) -> Replacement:
    """The gradient of an image that was padded."""
    margins = [(whole - part) / 2 for whole, part in zip(x.shape, shape)]
    sums = x.inputs[0] if x.op is ops.cast else x
    if sums.op is not ops.scatter or ir.uniform(sums.inputs[0]) != 0 or set(steps) != {1}:
        return None
    if overhang or list(map(ir.uniform, starts)) != margins:
        return None
    found = _scattered(*sums.inputs, **sums.attrs, crop=shape)
    return found and ir.astype(found, x.dtype)


def _scattered(
    total: Value, new: Value, *indices: Value, combine: Op | None, unique: bool, crop: Shape = ()
) -> Value | None:
    """The gradient of the image, if `new` is a product. With `crop`, only its middle."""
    *chain, product = _views(new, (ops.cast,))
    if combine is not ops.add or product.op is not ops.matmul:
        return None
    (a, b), windows = product.inputs, windows_of(total.shape, indices)
    undone = ((y.inputs[0].shape, y.attrs.get("axes")) for y in chain)
    runs = _relabel(new.shape, [(shape, axes and np.argsort(axes)) for shape, axes in undone])
    if (
        not (windows and runs)
        or any(kind(y.dtype) != "f" for y in chain)
        or a.dtype != product.dtype
    ):
        return None
    *batch, rows, columns = runs
    in_a = _repeated_axes(a)
    in_b = [i for i in _repeated_axes(b) if i not in in_a]
    sides = _joined(batch, in_b) + rows, _joined(batch, in_a) + columns
    if not (layer := _layer(windows, sides, a.shape[-1], a.dtype, product.attrs["precision"])):
        return None
    if not layer.pad(crop or total.shape, total.shape) and crop:
        return None
    left, right = ROLES[:0:-1] if layer.positions[0] in sides[0] else ROLES[1:]
    known = {
        left: layer.take(left, a, [*batch, rows, [_FILTER]], in_a),
        right: layer.take(right, b, [*batch, [_FILTER], columns], in_b),
    }
    block = ir.astype(layer.give("image", known, layer.base_runs), total.dtype)
    total = ir.zeros(Type(total.dtype, crop)) if crop else total
    return add_block(total, block, windows.starts, layer.base_steps)


def _views(x: Value, also: Sequence[Op]) -> list[Value]:
    """`x`, and each value that it is rearranged from."""
    chain = [x]
    while chain[-1].op in (ops.reshape, ops.permute, *also):
        chain.append(chain[-1].inputs[0])
    return chain


def _relabel(shape: Shape, views: Sequence[tuple[Shape, Any]]) -> list[Labels] | None:
    """The labels of each axis after some views, unless one of them cuts an axis of `shape` up.

    Each view is its shape, and the order of its axes if it is a transpose.
    """
    runs = [[axis] if size > 1 else [] for axis, size in enumerate(shape)]
    for new, order in views:
        if order is not None:
            runs = [runs[axis] for axis in order]
            continue
        rest, runs = _joined(runs, range(len(runs))), [[] for _ in new]
        for run, size in zip(runs, new):
            while rest and math.prod(shape[label] for label in run) < size:
                run.append(rest.pop(0))
            if math.prod(shape[label] for label in run) != size:
                return None
    return runs


def _joined(runs: Sequence[Labels], which: Iterable[int]) -> Labels:
    return [label for axis in which for label in runs[axis]]


def _repeated_axes(x: Value) -> list[int]:
    """The axes of the batch along which an operand of a product is broadcast."""
    sources = source_axes(x) if x.op is ops.broadcast else None
    return [axis for axis, source in enumerate((sources or [])[:-2]) if source is None]


class _Layer:
    """Which labels make up the axes of each array of a convolution.

    A product sums over one of two sides. Those with the positions count images, the others
    channels, and those on neither side groups.
    """

    def __init__(
        self, windows: Windows, sides: Sequence[Labels], filters: int, precision: str | None
    ) -> None:
        self.windows, self.precision, pairs = windows, precision, windows.pairs
        self.sizes = {**dict(enumerate(windows.shape)), _FILTER: filters}
        moving = [[label for pair in pairs for label in pair if label in side] for side in sides]
        (self.taps, inner), (self.positions, outer) = sorted(
            zip(moving, sides), key=lambda side: math.prod(self.sizes[label] for label in side[0])
        )
        plain = [axes[0] for axes in windows.movers if len(axes) == 1]
        images, channels = ([label for label in plain if label in x] for x in (outer, inner))
        self.groups = [label for label in plain if label not in (*images, *channels)]
        # cuDNN takes a line as an image of one row.
        row: list[Labels] = [[]] * (len(pairs) == 1)
        places, taps = (row + [[label] for label in x] for x in (self.positions, self.taps))
        self.runs = {
            "image": [images, self.groups + channels, *places],
            "filter": [[*self.groups, _FILTER], channels, *taps],
            "response": [images, [*self.groups, _FILTER], *places],
        }
        self.base_runs = [[i for i in axes if i not in self.taps] for axes in windows.movers]
        self.base_steps = [windows.steps[x[0]] if len(x) == 1 else 1 for x in windows.movers]
        #: For the label of each position, the image's length and the zeros on either side of it.
        self.lengths = {
            i: n
            for run, n in zip(self.base_runs, windows.extents)
            for i in run
            if i in self.positions
        }
        self.margins = dict.fromkeys(self.lengths, 0)

    def pad(self, inner: Shape, base: Shape) -> bool:
        """Take the `inner` block in the middle of the base as the image, if cuDNN can pad it."""
        windows, lengths, margins = self.windows, {}, {}
        for run, start, extent, part, whole in zip(
            self.base_runs, windows.starts, windows.extents, inner, base
        ):
            if run and (label := run[0]) in self.positions:
                step, margin = windows.steps[label], (whole - part) // 2
                span = extent - (windows.shape[label] - 1) * step
                if start or whole - extent >= step or margin >= span:
                    return False
                lengths[label], margins[label] = part, margin
            elif part != whole:
                return False
        self.lengths, self.margins = lengths, margins
        return True

    def shape(self, role: str, runs: Sequence[Labels]) -> Shape:
        sizes = self.sizes | self.lengths if role == "image" else self.sizes
        return tuple(math.prod(sizes[label] for label in run) for run in runs)

    def _stored(self, role: str, dtype: np.dtype) -> list[Labels]:
        count, channels, *rest = self.runs[role]
        return [count, *rest, channels] if self._channels_last(dtype) else [count, channels, *rest]

    def _channels_last(self, dtype: np.dtype) -> bool:
        """Tensor cores want that."""
        return dtype in HALVES or (dtype == FLOAT32 and self.precision == "tf32")

    def _regroup(self, role: str, x: Value, old: Sequence[Labels], new: Sequence[Labels]) -> Value:
        before, after = (_joined(runs, range(len(runs))) for runs in (old, new))
        x = ir.reshape_to(x, self.shape(role, [[label] for label in before]))
        return ir.reshape_to(ir.transpose(x, map(before.index, after)), self.shape(role, new))

    def take(self, role: str, x: Value, runs: list[Labels], repeated: Sequence[int]) -> Value:
        """`x`, which has these `runs`, as the routine takes it."""
        for axis in repeated:
            x, runs[axis] = ir.slice_axis(x, axis, 0, 1), []
        return self._regroup(role, x, runs, self._stored(role, x.dtype))

    def image(self, base: Value) -> Value:
        inner = base
        while inner.op is ops.concatenate and len(inner.inputs) == 3:
            before, middle, after = inner.inputs
            if before is not after or ir.uniform(before) != 0:
                break
            inner = middle
        base = inner if self.pad(inner.shape, base.shape) else base
        shape, starts = self.shape("image", self.base_runs), map(ir.index, self.windows.starts)
        block = ops.window(base, *starts, shape=shape, steps=(*self.base_steps,), overhang=False)
        return self.take("image", block, self.base_runs, ())

    def give(self, role: str, known: Mapping[str, Value], runs: Sequence[Labels]) -> Value:
        """The array that is not `known`, with these `runs`."""
        a, b = (known[name] for name in ROLES if name != role)
        strides, dilations = (
            tuple(self.windows.steps[run[0]] if run else 1 for run in self.runs[name][2:])
            for name in ("response", "filter")
        )
        result = cudnn(
            a,
            b,
            wanted=role,
            shapes=tuple(self.shape(name, self.runs[name]) for name in ROLES),
            margins=tuple(self.margins[run[0]] if run else 0 for run in self.runs["image"][2:]),
            strides=strides,
            dilations=dilations,
            groups=self.shape(role, [self.groups])[0],
            channels_last=self._channels_last(a.dtype),
        )
        return self._regroup(role, result, self._stored(role, a.dtype), runs)


def _layer(
    windows: Windows, sides: Sequence[Labels], filters: int, dtype: np.dtype, precision: str | None
) -> _Layer | None:
    """The convolution, if the sides make one that is worth a call."""
    is_split = all((a in side) != (b in side) for a, b in windows.pairs for side in sides)
    if kind(dtype) != "f" or not is_split or len(windows.pairs) > MAX_RANK:
        return None
    layer = _Layer(windows, sides, filters, precision)
    shapes = [layer.shape(role, layer.runs[role]) for role in ROLES]
    is_thin = min(filters, math.prod(shapes[1][1:])) < MIN_SIDE or max(shapes[1][2:]) > MAX_WINDOW
    is_slight = math.prod(windows.shape) * filters < MIN_WORK
    return None if is_thin or is_slight or max(map(math.prod, shapes)) > MAX_ELEMENTS else layer
