"""Steps that native code hands to Python: BLAS, LAPACK, FFTs, long sorts and host calls.

Their operands are NumPy views of the memory in which the arrays already lie.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from rlx.ir import Node, Type, Value
from rlx.ir.types import FLOAT32, FLOAT64, Shape, kind
from rlx.lower.cpu.checks import assumption_failed
from rlx.lower.nests import reductions
from rlx.lower.nests.block import Block, assign, read
from rlx.lower.nests.index import Index, Quotient, axis_variables, linear, of
from rlx.lower.nests.plan import Check, Nest, Template
from rlx.lower.nests.scalars import TRUE, Load, Negative
from rlx.lower.nests.terms import Buffer, Term, walk
from rlx.passes.axes import cut_length
from rlx.samplers import Sampler

#: The name of a step that draws a number without Python.
DRAW = "draw"
#: A product goes to BLAS if it has this many multiplications, and no side shorter than this.
MIN_BLAS_PRODUCT, MIN_BLAS_SIDE = 1 << 26, 128
#: BLAS's threads spin for milliseconds after a product, on the cores that a loop's own threads
#: wait for at every trip. A function with a loop leaves it only products that outlast that.
MIN_BLAS_PRODUCT_BESIDE_LOOP = 1 << 29


class View(NamedTuple):
    """Where an array lies in a buffer, in the buffer's elements."""

    buffer: Buffer
    type: Type
    start: Index
    strides: Shape


def lower_call(block: Block, node: Node, name: str = "host") -> list[Term]:
    outputs = [block.allocate(x.type) for x in node.outputs]
    operands = {str(i): block.term(x) for i, x in enumerate(node.inputs)}
    results = {str(i): Load(x, of(0), TRUE) for i, x in enumerate(outputs)}
    block.steps.append(Template(name, node, {}, operands, results, block.sources()))
    return [read(x, x.type.shape) for x in outputs]


def lower_effect(block: Block, node: Node) -> list[Term]:
    if isinstance(call := node.attrs["call"], Sampler) and call.is_native:
        return lower_call(block, node, DRAW)
    if call is not assumption_failed:
        return lower_call(block, node)
    block.steps.append(Check(block.term(node.inputs[0]), node.source))
    return []


def lower_product(block: Block, node: Node, least: int = MIN_BLAS_PRODUCT) -> list[Term]:
    """Generated code takes the products that it can shorten, or that BLAS is slow to start on."""
    a, b = node.inputs
    sides = a.shape[-2], *b.shape[-2:]
    is_large = is_deep(a, b) or (math.prod(sides) >= least and min(sides) >= MIN_BLAS_SIDE)
    parts = walk(map(block.term, node.inputs))
    is_plain = not any(
        isinstance(x, Quotient) or (isinstance(x, Negative) and x.buffers) for x in parts
    )
    if is_large and is_plain and not _is_ragged(block, node) and a.dtype in (FLOAT32, FLOAT64):
        return lower_call(block, node)
    return [reductions.matmul(block, a, b, **node.attrs)]


def _is_ragged(block: Block, product: Node) -> bool:
    """Whether an operand, or what is kept of the result, ends at a run-time length."""
    user = block.last_user(product.outputs[0])
    kept = user.outputs[:1] if user else ()
    matrices = (x for x in (*product.inputs, *kept) if x.ndim > 1)
    return any(cut_length(x, x.ndim - back) for x in matrices for back in (1, 2))


def is_deep(a: Value, b: Value) -> bool:
    """Generated code shares out only the rows and the columns, of which such a product has few."""
    is_large = a.ndim == 2 and a.type.size * b.shape[-1] >= MIN_BLAS_PRODUCT
    return (
        is_large and max(a.shape[0], b.shape[1]) < MIN_BLAS_SIDE and a.dtype in (FLOAT32, FLOAT64)
    )


def in_memory(x: Term, type: Type) -> tuple[list[Nest], View]:
    """The view that `x` is, after the nests that copy it if it is none."""
    # A number is quicker to copy than to find anew, if its place moves.
    if (view := _as_view(x, type)) and (type.shape or not view.start.weights):
        return [], view
    buffer = Buffer(type)
    return [assign(buffer, type.shape, x)] if type.size else [], whole(buffer, type)


def whole(buffer: Buffer, type: Type) -> View:
    parts = 2 if kind(type.dtype) == "c" else 1
    strides = tuple(parts * math.prod(type.shape[axis + 1 :]) for axis in range(type.ndim))
    return View(buffer, type, of(0), strides)


def _as_view(x: Term, type: Type) -> View | None:
    if kind(type.dtype) == "c":
        x, imaginary = x.operands
        if not isinstance(x, Load) or imaginary is not Load(x.buffer, x.offset + 1, TRUE):
            return None
    if not isinstance(x, Load) or x.mask is not TRUE:
        return None
    variables = axis_variables(type.shape)
    strides = tuple(x.offset.weights.get(variable, 0) for variable in variables)
    start = x.offset - linear(zip(variables, strides))
    return None if start.free else View(x.buffer, type, start, strides)
