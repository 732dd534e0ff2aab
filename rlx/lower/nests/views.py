"""Ops that need no memory of their own: each gives an expression over those of its operands."""

from __future__ import annotations

from collections.abc import Sequence

from rlx import ir
from rlx.ir import Node, Value, ops
from rlx.ir.types import HALVES, Shape, kind
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.block import Block, assign, at, read
from rlx.lower.nests.bounds import is_by_lengths
from rlx.lower.nests.index import Index, axes, of, ravel, unravel
from rlx.lower.nests.scalars import TRUE, Apply, Literal, Load, Position
from rlx.lower.nests.terms import Term

#: An array of which more than this share is left blank gets its other parts written one by one.
MOSTLY = 0.75


def pointwise(block: Block, node: Node) -> Term:
    name, dtype = node.op.name, node.outputs[0].dtype
    operands = [block.term(x) for x in node.inputs]
    if node.op in (ops.add, ops.subtract) and kind(dtype) == "f":
        # Contracting here, and never in the compiler, gives a value the same bits in every kernel.
        for side, (x, product) in enumerate(zip(node.inputs, operands)):
            is_product = isinstance(product, Apply) and product.name == "multiply"
            is_only_use = block.users[x] == 1 and operands[0] is not operands[1]
            if is_product and x.op is ops.multiply and is_only_use:
                a, b, c = *product.operands, operands[1 - side]
                if node.op is ops.subtract:
                    a, c = (_negate(a), c) if side else (a, _negate(c))
                return Apply("fma", dtype, a, b, c)
    if node.op is ops.power and dtype not in HALVES and (short := _simple_power(*operands)):
        return short
    return scalars.apply(name, dtype, *operands)


def _simple_power(x: Term, exponent: Term) -> Term | None:
    """NumPy computes these constant powers without `pow`, which would differ at some values."""
    match exponent.value if isinstance(exponent, Literal) else None:
        case 2:
            return Apply("multiply", x.dtype, x, x)
        case 0.5:
            return Apply("sqrt", x.dtype, x)
        case -1:
            return Apply("divide", x.dtype, scalars.literal(1, x.dtype), x)
    return None


def _negate(x: Term) -> Term:
    return scalars.apply("negative", x.dtype, x)


def iota(block: Block, *, size: int) -> Term:
    return scalars.position(axes((size,))[0])


def repeated(block: Block, x: Value, size: int) -> Term:
    """The expression of `x` for a user that reads `size` elements of it."""
    # A reduction will spell out a short new axis, and compute `x` once for all of it.
    is_shared = size <= x.type.size * block.target.max_short_axis and block.is_reduced_expansion(x)
    if size > x.type.size and not is_shared:
        kernels = 0 if block.is_free_to_store(x) else 1
        if not costs.can_repeat(block.target, block.term(x), size, kernels, x.type.size):
            exists, _ = without_padding(block.term(x))
            block.store(x)
            if is_by_lengths(exists):  # Its users must still see where the positions end.
                block.terms[x] = scalars.where(exists, block.term(x), scalars.literal(-1, x.dtype))
    return block.term(x)


def broadcast(block: Block, x: Value, *, shape: Shape) -> Term:
    term = repeated(block, x, x.type._replace(shape=shape).size)
    return at(term, x.shape, axes(shape)[len(shape) - x.ndim :])


def _rearrange(block: Block, x: Value, position: Sequence[Index]) -> Term:
    term = at(block.term(x), x.shape, position)
    if block.is_whole(x):
        block.rearranged.add(term)
    return term


def reshape(block: Block, x: Value, *, shape: Shape) -> Term:
    return _rearrange(block, x, unravel(ravel(axes(shape), shape), x.shape))


def permute(block: Block, x: Value, **attrs: tuple[int, ...]) -> Term:
    order = attrs["axes"]
    new = axes(tuple(x.shape[axis] for axis in order))
    return _rearrange(block, x, [new[order.index(axis)] for axis in range(x.ndim)])


def is_blank(x: Value) -> bool:
    """Whether new memory, left as it is, will do for `x`."""
    return ir.is_unspecified(x) and x.type.size > 1


def _stays_mostly_room(block: Block, joining: Node) -> bool:
    """Whether most of a concatenation is blank, and no single write is about to fill that."""
    (whole,) = joining.outputs
    room = sum(x.type.size for x in joining.inputs if is_blank(x))
    if (user := block.last_user(whole)) and user.op is ops.update:
        room -= user.inputs[1].type.size
    return room > MOSTLY * whole.type.size


def concatenate(block: Block, *parts: Value, axis: int) -> Term:
    assert block.node
    type = block.node.outputs[0].type
    placed, end = [], 0
    for part in parts:
        if part.type.size:
            placed.append((part, end))
        end += part.shape[axis]
    if len(placed) > block.target.max_selected_parts or _stays_mostly_room(block, block.node):
        buffer = block.allocate(type)
        for part, start in (x for x in placed if not is_blank(x[0])):
            offset = ravel(_shifted(axes(part.shape), axis, start), type.shape)
            block.add(assign(buffer, part.shape, block.term(part), offset), part)
        return read(buffer, type.shape)
    result = None
    for part, start in placed:
        position = _shifted(axes(type.shape), axis, -start)
        inside = scalars.within(position[axis], part.shape[axis])
        term = at(block.term(part), part.shape, position, inside)
        result = scalars.where(inside, term, result) if result else term
    assert result
    return result


def _shifted(position: list[Index], axis: int, distance: int) -> list[Index]:
    return [index + distance if i == axis else index for i, index in enumerate(position)]


def all_within(position: Sequence[Index], shape: Shape) -> Term:
    return scalars.all_of(map(scalars.within, position, shape))


def window_origin(
    block: Block, base: Shape, starts: Sequence[Value], shape: Shape, steps: Shape, overhang: bool
) -> list[Index]:
    """Where a window starts. One that misses its base altogether is moved to just miss it."""
    origin = []
    for length, start, size, step in zip(base, starts, shape, steps):
        low, high = ops.start_limits(length, size, step)
        if overhang:
            span = (size - 1) * step
            low, high = -1 - max(span, 0), length - min(span, 0)
        origin.append(block.scalar_index(start, low, high))
    return origin


def window_position(origin: Sequence[Index], shape: Shape, steps: Shape) -> list[Index]:
    return [start + index * step for start, index, step in zip(origin, axes(shape), steps)]


def window(
    block: Block, x: Value, *starts: Value, shape: Shape, steps: Shape, overhang: bool
) -> Term:
    if not x.type.size:
        return block.term(x)
    origin = window_origin(block, x.shape, starts, shape, steps, overhang)
    position = window_position(origin, shape, steps)
    inside = all_within(position, x.shape) if overhang else TRUE
    return scalars.or_zero(inside, at(block.term(x), x.shape, position, inside))


def without_padding(index: Term) -> tuple[Term, Term]:
    """Where a ragged array of positions is not -1, and what it is there."""
    match index:
        case Apply(name="where", operands=(exists, place, Literal(value=-1))):
            if isinstance(place, Position) or is_by_lengths(exists):
                return exists, place
    return TRUE, index


def _as_runs(index: Term, length: int) -> Term | None:
    """`index`, with its steps in sight, if it counts on from a loaded start for each row."""
    match index:
        case Apply(name="where", operands=(exists, place, Literal(value=-1) as outside)):
            runs = _as_runs(place, length)
            return runs and scalars.where(exists, runs, outside)
        case Apply(name="add", operands=(Load() as start, Position(index=steps))):
            if start.free and start.free.isdisjoint(steps.free):
                # A run that misses the array altogether is moved to just miss it.
                first = scalars.clamp(start, -1 - steps.high, length - steps.low)
                return scalars.position(first + steps)
    return None


def picked(block: Block, base: Shape, indices: Sequence[Value], shape: Shape) -> tuple[list, Term]:
    """The element of `base` that each of `shape` picks, and whether that lies inside.

    What the data picks is clamped. A sum of positions is not, so that its steps still show.
    """
    position, inside, free_work = [], TRUE, 2 * block.target.instructions_per_byte
    for index, length in zip(indices, base):
        term = block.term(index)
        if runs := _as_runs(term, length):
            term = runs
        # Fetching what has been picked takes so long that some arithmetic is free.
        elif len(costs.loads(term)) > 1 or costs.work(block.target, term) > free_work:
            term = repeated(block, index, index.type._replace(shape=shape).size)
        exists, term = without_padding(term)
        inside = scalars.both(inside, exists)
        plain = scalars.as_index(term) if term.free else None
        position.append(plain or scalars.clamp(term, 0, length - 1) if length > 1 else of(0))
        inside = scalars.both(inside, scalars.is_between(term, 0, length))
    return position + axes(shape)[indices[0].ndim :], inside


def gather(block: Block, x: Value, *indices: Value) -> Term:
    if not x.type.size:
        return block.term(x)
    assert block.node
    result = block.node.outputs[0]
    term = repeated(block, x, result.type.size)
    position, inside = picked(block, x.shape, indices, result.shape)
    # A load whose place has been clamped needs no mask, and is quicker without one.
    guard = inside if is_by_lengths(inside) else all_within(position, x.shape)
    return scalars.or_zero(inside, at(term, x.shape, position, guard))
