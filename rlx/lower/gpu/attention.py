"""Attention as steps of a plan. Operands stay expressions, so views and masks cost no memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rlx.ir import Node, Type, Value, attention, ops
from rlx.ir.types import BOOL, FLOAT32, INT32, Shape
from rlx.lower.nests import scalars
from rlx.lower.nests.block import Block, at, read
from rlx.lower.nests.index import axes, axis_variables, of, ravel, stride
from rlx.lower.nests.plan import Template
from rlx.lower.nests.reductions import reduce_term
from rlx.lower.nests.scalars import TRUE, Load
from rlx.lower.nests.terms import Term

TAGS = frozenset(attention.CALLS)
_NAMES = ("q", "k", "v", "out", "log_sum", "lost", "d_out")
#: The arrays that have a row for each key. The others have one for each query.
_BY_KEY = ("k", "v", "dk", "dv")


def streamed(node: Node) -> Sequence[Value]:
    """The operands of a call that are read again and again, and so had better be in memory."""
    return node.inputs[: attention.FIRST_MASK[node.attrs["tag"]]]


def lower_call(block: Block, node: Node) -> list[Term]:
    form, operands = node.attrs["form"], dict(zip(_NAMES, streamed(node)))
    masks, lengths = attention.masks_and_lengths(node.inputs[len(operands) :])
    operands |= {"keep" if x.dtype == BOOL else "bias": x for x in masks}
    given = {name: block.term(x) for name, x in operands.items()}
    shapes = {name: x.shape for name, x in operands.items()}
    sizes = (*shapes["q"][:-1], shapes["k"][-2])
    ends = [*map(of, sizes)]
    for axis, length in zip(reversed(range(len(sizes))), lengths):
        ends[axis] = block.scalar_index(length, 0, sizes[axis])

    def existing(name: str, x: Term) -> Term:
        """`x`, of which nothing is read past a length."""
        *batch, query, key = ends
        shape, own = shapes[name], [*batch, key if name in _BY_KEY else query]
        tests = (scalars.negative(index - end) for index, end in zip(axes(shape), own))
        return scalars.only_where(scalars.all_of(tests), x)

    given |= {name: existing(name, given[name]) for name in _NAMES if name in given}

    def result(name: str, type: Type, like: str) -> dict[str, Load]:
        shapes[name] = type.shape
        return {name: _allocate(block, type, given[like], shapes[like])}

    def transposes(*names: str) -> dict[str, Term]:
        """Without tensor cores, threads that read down columns collide in shared memory."""
        copies = {}
        for name in names:
            is_plain = operands["v" if name == "d_out" else name].dtype == FLOAT32
            if is_plain and not form.precision:
                new = f"{name}_transposed"
                shapes[new], copies[new] = _transposed_copy(block, operands[name])
        return copies

    def add(name: str, reads: dict[str, Term], writes: dict[str, Load]) -> None:
        reads = reads | {f"end{axis}": end for axis, end in enumerate(ends)}
        step = Template(name, form, shapes, reads, writes, block.sources(), is_generated=True)
        block.steps.append(step)

    first, second, third = (x.type for x in node.outputs)
    if node.attrs["tag"] == attention.FORWARD:
        results = result("out", first, "q") | result("log_sum", second, "q")
        results |= result("lost", third, "q")
        for name in () if form.diagonal is None else "kv" if form.is_added else "v":
            shapes[f"{name}_spoilt"] = shape = (*shapes[name][:-2], shapes[name][-1])
            given[f"{name}_spoilt"] = _last_spoilt(block, given[name], shapes[name], shape)
        add("attention", given | transposes("k"), results)
        return [existing(*item) for item in results.items()]
    # Each kernel sums along one axis of the scores, so neither needs atomics.
    dq, mean = result("dq", first, "q"), result("mean", operands["lost"].type, "q")
    others = result("dk", second, "k") | result("dv", third, "v")
    add("attention_queries", given | transposes("k", "v"), dq | mean)
    del given["out"]
    add("attention_keys", given | mean | transposes("q", "d_out"), others)
    return [existing(*item) for item in (dq | others).items()]


def _last_spoilt(block: Block, x: Term, shape: Shape, result: Shape) -> Term:
    """For each feature, one more than the last position at which it is not finite, or zero.

    A query skips the keys past the diagonal, but their weight of zero would not hide such a number.
    """
    wide, axis = scalars.cast(x, FLOAT32), len(shape) - 2
    size = scalars.apply("absolute", FLOAT32, wide)
    is_finite = scalars.apply("less", BOOL, size, scalars.literal(math.inf, FLOAT32))
    place = scalars.cast(scalars.position(axes(shape)[axis] + 1), INT32)
    places = scalars.where(is_finite, scalars.literal(0, INT32), place)
    return reduce_term(block, places, shape, [axis], ops.maximum, Type(INT32, result))


def _transposed_copy(block: Block, x: Value) -> tuple[Shape, Term]:
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    *batch, feature, position = axes(shape)
    term = at(block.term(x), x.shape, [*batch, position, feature])
    return shape, read(block.copy(term, Type(x.dtype, shape)), shape)


def _allocate(block: Block, type: Type, like: Term, shape: Shape) -> Load:
    """A new array, with its axes in the same order in memory as those of `like`.

    Undoing the transpose that split the heads then moves nothing.
    """
    order = list(range(type.ndim))
    if isinstance(like, Load) and len(shape) == type.ndim:
        strides = [abs(stride(like.offset, x)) for x in axis_variables(shape)]
        moving = [axis for axis in order[:-1] if strides[axis]]
        for place, axis in zip(moving, sorted(moving, key=lambda axis: -strides[axis])):
            order[place] = axis
    stored = tuple(type.shape[axis] for axis in order)
    offset = ravel([axes(type.shape)[axis] for axis in order], stored)
    load = Load(block.allocate(Type(type.dtype, stored)), offset, TRUE)
    block.rearranged.add(load)
    return load
