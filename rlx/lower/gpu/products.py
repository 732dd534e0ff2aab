"""The forms that a large matrix product can take, and putting the chosen ones into a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rlx.ir import Type
from rlx.ir.types import HALVES
from rlx.lower.gpu.blocking import STREAMING, best_blocking, best_split
from rlx.lower.gpu.schedule import Gemm, Strides
from rlx.lower.gpu.target import GPU, PROCESSORS, VECTOR_BYTES, is_large
from rlx.lower.nests import scalars
from rlx.lower.nests.block import assign
from rlx.lower.nests.bounds import stops
from rlx.lower.nests.fusion import drop_unread, fuse, without_idle_tiles
from rlx.lower.nests.index import Variable, axes, of, ravel, stride
from rlx.lower.nests.plan import Choice, Nest, Plan, Repeat, Step, Template, flatten, map_terms
from rlx.lower.nests.scalars import TRUE, Dot, Load
from rlx.lower.nests.spaces import Tiles
from rlx.lower.nests.substitute import replace_terms, substitute
from rlx.lower.nests.terms import Buffer, Term, walk

#: Outside half precision, cuBLAS can win from this many multiplications on, whatever the shape.
MIN_WIDE_PRODUCT = 1 << 25

#: The batch, the row and the column of an element.
Axes = tuple[Variable, Variable, Variable]
#: The steps of each form of a product, by name. The first is the one to take without timing.
Forms = dict[str, list[Step]]


def dot_of(nest: Nest) -> Dot:
    (dot,) = (x for x in walk(nest.terms) if isinstance(x, Dot))
    return dot


def operands(space: Tiles, dot: Dot) -> list[tuple[Term, Axes]]:
    return [
        (dot.left, (space.batch, space.row, dot.depths[0])),
        (dot.right, (space.batch, dot.depths[1], space.column)),
    ]


def strides_of(x: Term, variables: Axes) -> Strides | None:
    """Where `x` lies, if it is plain matrices whose rows or columns follow one another."""
    if not isinstance(x, Load) or x.mask is not TRUE or not {*x.offset.weights} <= {*variables}:
        return None
    found = Strides(x.offset.offset, *(x.offset.weights.get(axis, 0) for axis in variables))
    _, rows, columns = (axis.size for axis in variables)
    is_plain = (found.column == 1 and found.row >= columns) or (
        found.row == 1 and found.column >= rows
    )
    return found if is_plain and found.batch >= 0 else None


def large_products(plan: Plan) -> list[Nest]:
    """Those for which cuBLAS may be the quickest."""

    def is_worthwhile(nest: Nest, space: Tiles) -> bool:
        dot = dot_of(nest)
        depth, is_half = dot.depths[0].size, dot.left.dtype in HALVES
        # cuBLAS would multiply the padding too, which is free only on processors that would idle.
        is_busy = best_blocking(space, dot.left.dtype, dot.precision).programs(space) >= PROCESSORS
        if dot.parts > 1 or (is_busy and stops(nest.stores)):
            return False
        return is_large(space, depth) or (not is_half and space.size * depth > MIN_WIDE_PRODUCT)

    nests = (step for step in flatten(plan.steps) if isinstance(step, Nest))
    return [x for x in nests if isinstance(x.space, Tiles) and is_worthwhile(x, x.space)]


def forms(nest: Nest, *, has_copy_engine: bool) -> Forms:
    """The forms that may be the quickest."""
    space, dot = nest.space, dot_of(nest)
    assert isinstance(space, Tiles)
    library = _through_library(nest, space, dot)
    depth, kind = dot.depths[0].size, (dot.left.dtype, dot.precision)
    # On a large product, a generated kernel only wins by what it fuses, and if it fills the GPU.
    if is_large(space, depth) and (len(library) == 1 or best_split(space, depth, *kind) > 1):
        return {"cublas": library}
    is_small = best_blocking(space, *kind).height < min(x.height for x in STREAMING.values())
    if has_copy_engine and not is_small and _can_stream(space, dot):
        spaces = {name: replace(space, streaming=name) for name in STREAMING}
    else:
        spaces = {"fused": space}
    return {**{name: [replace(nest, space=x)] for name, x in spaces.items()}, "cublas": library}


def with_forms(plan: Plan, chosen: Mapping[Nest, Sequence[Step]]) -> Plan:
    """`plan` with other steps for some nests. An epilogue set free may join a later kernel."""

    def rebuilt(steps: Sequence[Step]) -> tuple[Step, ...]:
        new: list[Step] = []
        for step in steps:
            if isinstance(step, Choice | Repeat):
                new.append(replace(step, blocks=tuple(map(rebuilt, step.blocks))))
            else:
                new += chosen.get(step, [step]) if isinstance(step, Nest) else [step]
        return tuple(new if len(new) == len(steps) else fuse(new, GPU))

    def pruned(steps: Sequence[Step], unread: frozenset[Buffer]) -> tuple[Step, ...]:
        return tuple(
            replace(x, blocks=tuple(pruned(block, unread) for block in x.blocks))
            if isinstance(x, Choice | Repeat)
            else x
            for x in drop_unread(steps, unread)
        )

    steps = rebuilt(plan.steps)
    unread = frozenset(x for step in steps for x in step.writes if x.space == "arena")
    return replace(plan, steps=pruned(steps, unread.difference(*(x.reads for x in steps))))


def _can_stream(space: Tiles, dot: Dot) -> bool:
    lanes = VECTOR_BYTES // dot.left.dtype.itemsize
    found = [strides_of(*operand) for operand in operands(space, dot)]
    is_aligned = all(x and x.start % lanes == max(x.row, x.column) % lanes == 0 for x in found)
    return is_aligned and dot.left.dtype in HALVES and space.batches == 1


def _through_library(nest: Nest, space: Tiles, dot: Dot) -> list[Step]:
    """Copies of any operands that cuBLAS cannot read, its call, and what is left of the nest."""
    steps: list[Step] = []
    places = [(_in_memory(x, axes, steps), axes) for x, axes in operands(space, dot)]
    variables = space.batch, space.row, space.column
    product = scalars.cast(dot, dot.left.dtype)
    if dot in walk(nest.terms, lambda x: x is product):
        product = dot
    result = Load(Buffer(Type(product.dtype, (space.size,))), space.position, TRUE)
    stores = list(nest.stores)
    for store in nest.stores:
        place = Load(store.buffer, store.offset, store.mask)
        is_plain = store.value is product and not store.combine and strides_of(place, variables)
        if is_plain and store.buffer not in nest.reads:
            result = place
            stores.remove(store)
            break
    places.append((result, variables))
    strides = tuple(filter(None, (strides_of(*place) for place in places)))
    a, b, c = (load for load, _ in places)
    sizes = space.batches, space.rows, space.columns, dot.depths[0].size
    gemm = Gemm(*sizes, strides, (a.dtype, b.dtype, c.dtype), dot.precision)
    steps.append(Template(gemm.name, gemm, {}, {"a": a, "b": b}, {"c": c}, nest.lines))
    if stores:
        stores = map_terms(stores, lambda terms: replace_terms(terms, {product: result}))
        steps.append(without_idle_tiles(Nest(space, tuple(stores), nest.lines)))
    return steps


def _in_memory(x: Term, variables: Axes, steps: list[Step]) -> Load:
    """`x` as plain matrices. If that takes a copy, it is added to `steps`."""
    if strides_of(x, variables):
        assert isinstance(x, Load)
        return x
    batch, row, column = variables
    if isinstance(x, Load) and stride(x.offset, row) == 1:
        row, column = column, row
    order = [batch, row, column] if batch in x.free else [row, column]
    shape = tuple(axis.size for axis in order)
    copy = Buffer(Type(x.dtype, shape))
    steps.append(assign(copy, shape, *substitute([x], dict(zip(order, axes(shape))))))
    return Load(copy, ravel(list(map(of, order)), shape), TRUE)
