"""`vmap`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlx import ir, transforms
from rlx.api.debugging import paths
from rlx.api.jit import transformed
from rlx.errors import Error
from rlx.ir import integers
from rlx.trace.arrays import arranging, dtypes, operations
from rlx.trace.arrays.dims import Dim, agree, bound, fit, is_ragged, length, mask
from rlx.trace.arrays.storage import Storage
from rlx.trace.arrays.tracer import Tracer, new_array, result, size_of
from rlx.trace.core import containers
from rlx.trace.core.guesses import end_path
from rlx.trace.core.known import peek
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.state import Register, current, derivative_order
from rlx.trace.flow import loops
from rlx.trace.flow.indexed_iterables import make_range
from rlx.trace.flow.subgraphs import Staged, Unguessed, is_numeric, numeric_leaves, refill
from rlx.trace.program import Call
from rlx.trace.python.calls import callee


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Any:
    """`fn` applied to each element along an axis of its arguments, with the results stacked.

    An axis is an int, or None for what all elements share; a tuple or a tree gives one for each
    part. Keyword arguments are mapped along their first axis. Elements may take different paths.
    """
    return transformed(map_batch, fn, in_axes, out_axes)


def _axes_of(axes: Any, tree: Any, name: str) -> list[Any]:
    """The axis of each numeric leaf of `tree`, given a prefix of it."""
    if axes is None or is_numeric(axes):
        return [axes] * sum(map(is_numeric, containers.leaves(tree)))
    try:
        pairs = containers.zip_children(tree, axes)
    except ValueError:
        raise Error(
            f"`{name}` has {axes!r} for {tree!r:.200}, whose structure is another.",
            hint="Give an int or None, or a tuple with one entry for each argument or result.",
        ) from None
    return [axis for part, inner in pairs for axis in _axes_of(inner, part, name)]


def _moved(x: Any, source: int, destination: int) -> Tracer:
    return np.moveaxis(x, source, destination)


def _element(batch: Tracer, value: ir.Value) -> Tracer:
    """`value`, in the memory order of a row of `batch`."""
    return result(value, batch.dims[1:], batch.map.strides and batch.map.strides[1:])


def _operand(batch: Tracer, size: Dim) -> ir.Value:
    if is_ragged([size]) and integers.bounds(length(size))[0] < 1:
        operations.static(batch, "rlx.vmap")
    return fit(batch.value, batch.dims, (size, *batch.dims[1:]))


def _with_shared(axes: Any, tree: Any, copy: Any) -> Any:
    """`copy`, with the parts of `tree` that are not mapped, so that changes to them count."""
    if axes is None or not any(map(is_numeric, containers.leaves(tree))):
        return tree
    if is_numeric(axes) or not (container := containers.container_of(tree)):
        return copy
    parts = [_with_shared(a, x, y) for x, a, y in containers.zip_children(tree, axes, copy)]
    return container.build(type(tree), container.split(tree)[0], parts)


def promoted(tree: Any) -> Any:
    """Give one dtype to each result that has several, as `x if x > 0 else 0` does."""

    def promote(x: Any) -> Any:
        if not isinstance(x, Either) or not all(map(is_numeric, options := options_of(x))):
            return x
        return operations.asarray(x, dtypes.promote(*map(dtypes.operand_type, options)))

    return refill(tree, [promote(x) for x in containers.leaves(tree) if is_numeric(x)])


@contextlib.contextmanager
def _marked(storages: list[Storage]) -> Iterator[dict[Storage, ir.Value]]:
    """Give each storage an equal value that no copy of it has, so that a read of it shows."""
    before = {storage: storage.contents for storage in storages}
    marks = {x: ir.ops.reshape(x.read(), shape=x.type.shape) for x in storages}
    try:
        for storage, mark in marks.items():
            storage.contents = mark
        yield marks
    finally:
        for storage, contents in before.items():
            storage.contents = contents


def _overlap(a: Tracer, b: Tracer) -> bool:
    if a.storage is not b.storage:
        return False
    shared = peek(operations.asarray(np.shares_memory(a, b)).value)
    return shared is None or bool(shared)


def map_batch(fn: Any, in_axes: Any, out_axes: Any, /, *args: Any, **kwargs: Any) -> Any:
    leaves = [x for x in containers.leaves((args, kwargs)) if is_numeric(x)]
    axes = _axes_of((in_axes, 0), (args, kwargs), "in_axes")
    # An array that is mapped twice along one axis gives each element one array, by two names.
    seen: dict[tuple[int, Any], int] = {}
    firsts = [seen.setdefault((id(x), a), i) for i, (x, a) in enumerate(zip(leaves, axes))]
    given = {i: (operations.asarray(leaves[i]), axes[i]) for i in firsts if axes[i] is not None}

    def name(i: int) -> str:
        named = [*zip(Call(fn, args, kwargs).names(), args), *kwargs.items()]
        return [path for pair in named for path, x in paths.parts(*pair) if is_numeric(x)][i]

    for i, (x, axis) in given.items():
        if not -x.ndim <= axis < x.ndim:
            raise np.exceptions.AxisError(
                f"`rlx.vmap` cannot map axis {axis} of `{name(i)}`, whose shape is {x.shape}. For "
                "what all elements share, pass it by position, with None in `in_axes`."
            )
    mapped = {i: _moved(x, axis, 0) for i, (x, axis) in given.items()}
    sizes = {x.dims[0]: i for i, x in mapped.items()}
    message = "The mapped axes of `rlx.vmap` must have one size"
    if len(sizes) != 1 and not is_ragged(sizes):
        found = " and ".join(f"{size} in `{name(i)}`" for size, i in sizes.items()) or "none"
        raise ValueError(f"{message}, but have {found}.")
    dim = functools.reduce(lambda a, b: agree(a, b, message), sizes)
    size, operands = bound(dim), [_operand(x, dim) for x in mapped.values()]
    per_argument = (in_axes,) * len(args) if is_numeric(in_axes) else in_axes
    written: list[int] = []

    def run(*values: ir.Value) -> tuple[Any, None]:
        elements = dict(zip(mapped, map(_element, mapped.values(), values)))
        copies = refill((args, kwargs), [*map(elements.get, firsts, leaves)])
        positional, named = _with_shared((per_argument, 0), (args, kwargs), copies)
        outcome = promoted(callee(fn)(*positional, **named))
        written.extend(i for i, value in zip(mapped, values) if elements[i].value is not value)
        return (outcome, [elements[i] for i in written]), None

    def element(i: Any) -> Any:
        elements = {j: x[i] for j, x in mapped.items()}
        copies = refill((args, kwargs), [*map(elements.get, firsts, leaves)])
        positional, named = _with_shared((per_argument, 0), (args, kwargs), copies)
        return promoted(callee(fn)(*positional, **named))

    world = current().world
    calls = world.calls
    try:
        with _marked([x.storage for x in mapped.values()]) as marks:
            staged = Staged(
                run,
                [ir.Type(x.dtype, x.shape[1:]) for x in operands],
                ragged=True,
                keeps_effects=True,
            )
    except Unguessed:
        _in_turn(element, dim, None, out_axes)
        end_path()
        raise
    if world.calls > calls:
        return _in_turn(element, dim, staged.models()[0], out_axes)
    graph = staged.close()
    if graph.has_effects and size != dim:  # The padding would have them too.
        operations.static(operations.arange(dim), "rlx.vmap")
    for i in written:
        twice = any(_overlap(mapped[i], x) for j, x in mapped.items() if j != i)
        if twice or marks[mapped[i].storage] in staged.captures:
            raise Error(
                f"Under `rlx.vmap`, `{name(i)}` is written while it is also used by another name.",
                hint="Make that other one a `.copy()` beforehand.",
            )
    flags = [True] * len(operands) + [False] * len(staged.captures)
    outputs, batched = transforms.batch(
        graph, [*operands, *staged.captures], flags, size, mask((dim,)), derivative_order.get() - 1
    )
    count, outcome = len(staged.values), staged.tree[0]
    staged.resume([*outputs[:count], *_shared_state(staged, outputs[count:], batched[count:], dim)])

    def placed(position: int, axis: Any) -> Tracer:
        value, dims = outputs[position], staged.results[position].dims
        if axis is None and batched[position]:
            raise Error(
                "A result differs between elements, but its `out_axes` is None.",
                hint="Give it an axis.",
            )
        if axis is None:
            return result(value, dims)
        stacked = value if batched[position] else ir.broadcast_to(value, (size, *value.shape))
        return arranging.copy(_moved(new_array(stacked, (dim, *dims)), 0, axis))

    for position, i in enumerate(written, count - len(written)):
        mapped[i][...] = placed(position, 0)
    return refill(
        outcome, [placed(*pair) for pair in enumerate(_axes_of(out_axes, outcome, "out_axes"))]
    )


def _in_turn(element: Callable[[Any], Any], dim: Dim, models: Any, out_axes: Any) -> Any:
    """The elements one after another, as their host calls must come in that order."""
    rows = numeric_leaves(models)
    made = {id(x): operations.full((dim, *x.dims), 0, x.dtype) for x in rows}
    stacks = [made[id(x)] for x in rows]

    def store(i: Any) -> None:
        for stack, x in zip(stacks, numeric_leaves(element(i))):
            stack[i] = x

    loops.each(make_range(size_of(dim)), store)
    axes = _axes_of(out_axes, models, "out_axes") if stacks else []
    if None in axes:
        raise Error(
            "With a host call, each result needs an axis.", hint="Give it one in `out_axes`."
        )
    return refill(models, [arranging.copy(_moved(x, 0, axis)) for x, axis in zip(stacks, axes)])


def _shared_state(
    staged: Staged, values: list[ir.Value], batched: list[bool], dim: Dim
) -> list[ir.Value]:
    """The state after all elements. Only their errors may differ, and the first one counts."""
    places = [path[0] for path in staged.layout.varying]
    if any(differs and not isinstance(place, Register) for place, differs in zip(places, batched)):
        raise Error(
            "Under `rlx.vmap`, each element writes its own value to something that they all share.",
            hint="Return the value, or map over the array that is written.",
        )
    codes = [
        x
        for x, place, differs in zip(values, places, batched)
        if differs and place is current().error
    ]
    if not any(batched) or 0 in values[batched.index(True)].shape[:1]:
        return [
            ir.zeros(ir.Type(x.dtype, x.shape[1:])) if differs else x
            for x, differs in zip(values, batched)
        ]
    first = np.argmax(new_array(codes[0], (dim,)) != 0) if codes else 0
    return [new_array(x)[first].value if differs else x for x, differs in zip(values, batched)]
