"""`grad` and its kin. Each stages the function as a graph, and has a transform emit that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlx import ir, transforms
from rlx.api.array import Array
from rlx.api.jit import compiles_itself, transformed
from rlx.api.tracebacks import hides_frames
from rlx.api.transforms.batching import map_batch, promoted
from rlx.api.transforms.tangled_ties import TieGuess
from rlx.errors import Error
from rlx.ir.builder import current_scope
from rlx.ir.types import kind
from rlx.trace.arrays import dims, operations
from rlx.trace.arrays.storage import Link, Storage
from rlx.trace.arrays.tracer import Kind, Tracer, new_array
from rlx.trace.core import containers
from rlx.trace.core.handles import Handle
from rlx.trace.core.python_state import Contents, SavedContents, will_change
from rlx.trace.core.state import current, derivative_order, is_tracing
from rlx.trace.flow import branches
from rlx.trace.flow.subgraphs import Staged, Unguessed, is_numeric, like, numeric_leaves, refill
from rlx.trace.python.calls import callee
from rlx.trace.world.objects import class_of

Argnums = int | Sequence[int]

#: It runs the function again in a later call, when the host's answers are gone.
_LATER_PULLBACK = "a pullback that is called outside compiled code"


@contextlib.contextmanager
def differentiated() -> Iterator[None]:
    """What is traced inside will be differentiated."""
    token = derivative_order.set(derivative_order.get() + 1)
    try:
        yield
    finally:
        derivative_order.reset(token)


def _varies(leaf: Any) -> bool:
    """Integers among floats, such as a model's number of heads, are held fixed."""
    return (
        is_numeric(leaf) and type(leaf) is not int and kind(operations.asarray(leaf).dtype) in "fc"
    )


def _closed_parts(tree: Any) -> list[Any]:
    return [*containers.leaves(tree), *(x for x in containers.nodes(tree) if isinstance(x, Handle))]


def _inexact_leaves(primals: Sequence[Any], positions: Sequence[int]) -> list[Tracer]:
    for primal, position in zip(primals, positions):
        if closed := [x for x in map(class_of, _closed_parts(primal)) if issubclass(x, Mapping)]:
            raise Error(
                f"Argument {position} holds a `{closed[0].__name__}`, with no derivative.",
                hint="Pass its arrays in a dict: `dict(x)`.",
            )
        if not any(map(_varies, containers.leaves(primal))) and (others := numeric_leaves(primal)):
            raise Error(
                f"Argument {position} has dtype {others[0].dtype}, which has no derivative.",
                hint="Make it a float, or leave that argument out of `argnums`.",
            )
    return [operations.asarray(x) for x in containers.leaves(tuple(primals)) if _varies(x)]


def _stand_in(x: Any, value: ir.Value) -> Tracer:
    """An input in place of the leaf `x`. What is written to it reaches `x`."""
    tracer = like(x, value)
    if isinstance(x, Tracer) and x.kind is Kind.ARRAY:
        tracer.storage = Storage(value, (Link(ir.TRUE, x.storage, x.map),))
        tracer.map, tracer.writeable = tracer.map._replace(strides=x.map.strides), x.writeable
    return tracer


def _outdated(
    x: Any, old: SavedContents, new: SavedContents, others: list[SavedContents]
) -> Iterator[Any]:
    """What other names for `x` still show, after one copy of it has gone from `old` to `new`.

    Each place in the arguments has a copy, and a global or a closure may have `x` itself. Of an
    array this gives the value, whose uses show in the graph.
    """
    kept = {*map(id, new.children)}
    gone = [i for i, child in enumerate(old.children) if id(child) not in kept]
    for contents in Contents(x).get(), *others:
        parts = [child for i, child in enumerate(contents.children) if i in gone]
        for leaf in containers.leaves(parts):
            if isinstance(leaf, Tracer) and (others or _varies(leaf)):
                yield leaf.storage.read()
            elif others:
                yield leaf


def _stage(
    function: Callable[..., Any], primals: Sequence[Any], leaves: list[Tracer], has_aux: bool
) -> Staged:
    stale: list[Any] = []

    def run(*values: ir.Value) -> tuple[Any, Any]:
        rest = iter(values)
        copies = containers.map_tree(
            lambda x: _stand_in(x, next(rest)) if _varies(x) else x, tuple(primals)
        )
        pairs = list(zip(containers.nodes(tuple(primals)), containers.nodes(copies)))
        mutable = [(x, Contents(copy)) for x, copy in pairs if containers.is_mutable(x)]
        before = [place.get() for _, place in mutable]
        outcome = function(*copies)
        originals = {id(copy): x for x, copy in pairs}
        for (x, place), old in zip(mutable, before):
            if not (new := place.get()).are(old):
                others = [y for (z, _), y in zip(mutable, before) if z is x and y is not old]
                stale.extend(_outdated(x, old, new, others))
                will_change(x)
                children = tuple(originals.get(id(child), child) for child in new.children)
                Contents(x).set(new._replace(children=children))
        if has_aux and not (isinstance(outcome, tuple | list) and len(outcome) == 2):
            raise Error(
                "With `has_aux=True` the function must return a pair.", hint="Return `value, aux`."
            )
        value, aux = outcome if has_aux else (outcome, None)
        return promoted(value), aux

    with differentiated():
        try:
            staged = Staged(run, [x.value.type for x in leaves], ragged=True, keeps_effects=True)
        except Unguessed as unguessed:
            unguessed.emit([x.value for x in leaves])
            raise
    used = (
        {*staged.values, *(x for node in staged.scope.nodes for x in node.inputs)} if stale else ()
    )
    if any(not isinstance(x, ir.Value) or x in used for x in stale):
        raise Error(
            "A differentiated function changes a container that it also reads by another name.",
            hint="Use one name for it. Each place in the arguments has its own derivative.",
        )
    return staged


def _matching(tree: Any, models: list[Tracer], what: str) -> list[ir.Value | None]:
    """The leaves of `tree` as values of the types of `models`."""
    given = [x for x in containers.leaves(tree) if is_numeric(x)]
    shapes = [operations.asarray(x).dims for x in given]
    if shapes != [x.dims for x in models]:
        raise Error(
            f"The {what} have shapes {shapes}, where {[x.dims for x in models]} are needed.",
            hint=f"Give the {what} the structure and the shapes of the values that they go with.",
        )
    if any(np.iscomplexobj(x) and kind(model.dtype) == "f" for x, model in zip(given, models)):
        raise Error(
            f"The {what} of real values must be real.", hint="Make those values complex as well."
        )
    return [
        operations.masked(operations.asarray(x, model.dtype), 0)
        if kind(model.dtype) in "fc"
        else None
        for x, model in zip(given, models)
    ]


def _or_zeros(values: Sequence[ir.Value | None], models: list[Tracer]) -> list[Tracer]:
    return [like(x, value or ir.zeros(x.value.type)) for value, x in zip(values, models)]


def _vjp(
    function: Callable[..., Any], primals: Sequence[Any], positions: Sequence[int], has_aux: bool
) -> tuple[Any, Callable[[Any], tuple[Any, ...]], Any]:
    leaves = _inexact_leaves(primals, positions)
    operands = [x.value for x in leaves]
    skeleton = containers.map_tree(lambda x: 0 if _varies(x) else None, tuple(primals))
    staged = _stage(function, primals, leaves, has_aux)
    graph = staged.close()
    wrt = [True] * len(leaves) + [False] * len(staged.captures)
    differentiable = [kind(x.dtype) in "fc" for x in staged.values] + [False] * len(staged.state)
    operands += staged.captures
    order, ties = derivative_order.get(), TieGuess()
    outputs, pull = transforms.vjp(graph, operands, wrt, differentiable, order, ties)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        seeds = _matching(cotangent, staged.results, "cotangents")
        gradients = _or_zeros(pull([*seeds, *[None] * len(staged.state)]), leaves)
        ties.check(gradients)
        return refill(skeleton, gradients)

    return staged.tree_of(outputs), pullback, staged.resume(outputs)


def _partial(
    fn: Any, argnums: Argnums, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], list[Any], list[int]]:
    """`fn` as a function of the arguments at `argnums`; those arguments; and their positions."""
    listed = [argnums] if isinstance(argnums, int) else list(argnums)
    positions = [i % len(args) for i in listed if -len(args) <= i < len(args)]
    if len(set(positions)) != len(listed):
        raise Error(
            f"`argnums={argnums}` does not fit the {len(args)} arguments given by position.",
            hint="Pass by position the arguments to differentiate.",
        )

    def function(*primals: Any) -> Any:
        chosen = dict(zip(positions, primals))
        return callee(fn)(*(chosen.get(i, x) for i, x in enumerate(args)), **kwargs)

    return function, [args[i] for i in positions], positions


def _value_and_grad(fn: Any, argnums: Argnums, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    value, pullback, aux = _vjp(*_partial(fn, argnums, args, kwargs), has_aux)
    if not isinstance(value, Tracer) or value.ndim or kind(value.dtype) != "f":
        found = (
            f"{value.dtype}{list(value.shape)}"
            if isinstance(value, Tracer)
            else type(value).__name__
        )
        raise Error(
            f"A gradient needs a real floating scalar, but the function returns {found}.",
            hint="Sum the result, return extra data with `has_aux=True`, or use `rlx.jacobian`.",
        )
    gradients = pullback(1.0)
    gradient = gradients[0] if isinstance(argnums, int) else gradients
    return ((value, aux) if has_aux else value), gradient


def _grad(fn: Any, argnums: Argnums, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    value, gradients = _value_and_grad(fn, argnums, has_aux, *args, **kwargs)
    return (gradients, value[1]) if has_aux else gradients


def _jacobian(fn: Any, argnums: Argnums, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    value, pullback, aux = _vjp(*_partial(fn, argnums, args, kwargs), has_aux)
    outputs = numeric_leaves(value)
    if any(kind(x.dtype) != "f" for x in outputs):
        raise Error("A Jacobian needs real floating results.", hint="Return their parts as floats.")

    def rows(output: Tracer) -> Any:
        def row(seed: Tracer) -> Any:
            seeds = [seed.reshape(x.shape) if x is output else np.zeros_like(x) for x in outputs]
            gradients = pullback(seeds)
            return gradients[0] if isinstance(argnums, int) else gradients

        places = operations.arange(dims.product(output.dims))
        stacked = map_batch(row, 0, 0, (places[:, None] == places).astype(output.dtype))
        return containers.map_tree(lambda x: x.reshape(output.shape + x.shape[1:])[()], stacked)

    jacobians = refill(value, list(map(rows, outputs)))
    return (jacobians, aux) if has_aux else jacobians


def grad(fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Any:
    """The gradient of a scalar function, in the structure of the arguments at `argnums`.

    It is taken at the values on entry; the function's writes happen once. With `has_aux`, `fn`
    returns `value, aux`, and the result is `gradient, aux`.
    """
    return transformed(_grad, fn, argnums, has_aux)


def value_and_grad(fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Any:
    """As `grad`, but the result is `value, gradient`, or `(value, aux), gradient`."""
    return transformed(_value_and_grad, fn, argnums, has_aux)


def jacobian(fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Any:
    """The Jacobian, by reverse mode: the axes of a result, then those of an argument."""
    return transformed(_jacobian, fn, argnums, has_aux)


def hessian(fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Any:
    """The second derivatives: the Jacobian of the Jacobian."""
    return jacobian(jacobian(fn, argnums, has_aux), argnums, has_aux)


@compiles_itself
def jvp(
    fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> Any:
    """`fn(*primals)` and its derivative along `tangents`; with `has_aux`, `aux` comes third."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            "The primals and the tangents of `rlx.jvp` are tuples, an item an argument."
        )
    leaves = _inexact_leaves(primals, range(len(primals)))
    ordered = containers.map_tree(
        lambda x, dx: dx if _varies(x) else None, tuple(primals), tuple(tangents)
    )
    operands, seeds = [x.value for x in leaves], _matching(ordered, leaves, "tangents")
    staged = _stage(callee(fn), primals, leaves, has_aux)
    graph = staged.close()
    seeds += [None] * len(staged.captures)
    order, ties = derivative_order.get(), TieGuess()
    outputs, slopes = transforms.jvp(graph, operands + staged.captures, seeds, order, ties)
    derivatives = _or_zeros(slopes, list(map(like, staged.results, outputs)))
    pair = staged.tree_of(outputs), refill(staged.tree, derivatives)
    aux = staged.resume(outputs)
    ties.check(derivatives)
    return (*pair, aux) if has_aux else pair


@hides_frames
def hvp(fn: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """The Hessian in the first argument, times `tangents`. Tuples hold several arguments."""
    if not isinstance(primals, tuple):
        primals, tangents = (primals,), (tangents,)
    return jvp(grad(fn), primals, tangents)[1]


@hides_frames
def vjp(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> Any:
    """`fn(*primals)`, and a function from its cotangent to a tuple of theirs; then any `aux`.

    Outside compiled code, that function runs `fn` again, without its effects, on copies of all
    that it read.
    """
    if is_tracing():
        value, pull, aux = _vjp(callee(fn), primals, range(len(primals)), has_aux)
    else:
        saved, outcome = _forward(fn, primals, has_aux)
        value, aux = outcome if has_aux else (outcome, None)
        pull = functools.partial(_backward, *saved)

    @hides_frames
    def pullback(cotangent: Any) -> tuple[Any, ...]:
        return pull(containers.map_tree(lambda _, x: x, value, cotangent))

    return (value, pullback, aux) if has_aux else (value, pullback)


@compiles_itself
def _forward(fn: Any, primals: tuple[Any, ...], has_aux: bool) -> tuple[Any, Any]:
    """What `_backward` needs, and then the outcome of `fn`."""

    def gradients() -> tuple[Any, None]:
        scope = current_scope()
        value, pull, _ = _vjp(callee(fn), primals, range(len(primals)), has_aux)
        return pull([like(x, scope.input(x.value.type)) for x in numeric_leaves(value)]), None

    try:
        with current().world.closed(_LATER_PULLBACK):
            staged = Staged(gradients, [], keeps_effects=True)
    except Unguessed:
        callee(fn)(*primals)  # This ends likewise, after its effects.
        raise
    staged.state = []
    recipe = containers.ByIdentity((transforms.without_effects(staged.close()), staged.tree_of))
    return (recipe, list(map(new_array, staged.captures))), callee(fn)(*primals)


@compiles_itself
def _backward(recipe: containers.ByIdentity, read: list[Any], cotangent: Any) -> Any:
    graph, tree_of = recipe.thing
    zeros = [ir.zeros(type) for type in graph.input_types[: len(graph.inputs) - len(read)]]
    seeds = _matching(cotangent, list(map(new_array, zeros)), "cotangents")
    operands = [seed or zero for seed, zero in zip(seeds, zeros)]
    return tree_of(ir.inline(graph, operands + [operations.asarray(x).value for x in read]))


@compiles_itself
def pull_back(fn: Any, primals: tuple[Any, ...], cotangent: Any, has_aux: bool) -> Any:
    with current().world.closed(_LATER_PULLBACK):
        staged = Staged(
            lambda: (_vjp(callee(fn), primals, range(len(primals)), has_aux)[1](cotangent), None),
            [],
        )
    return staged.tree_of(ir.inline(transforms.without_effects(staged.close()), staged.captures))


def stop_gradient(x: Any) -> Any:
    """A copy of the tree `x` that derivatives treat as a constant."""

    def stop(leaf: Any) -> Any:
        if isinstance(leaf, Tracer) and kind(leaf.dtype) in "fc":
            return like(leaf, ir.ops.stop_gradient(leaf.value))
        if isinstance(leaf, Tracer) and leaf.kind is Kind.ARRAY:
            return leaf.__copy__()
        return leaf.copy() if isinstance(leaf, np.ndarray | Array) else leaf

    return containers.map_tree(lambda leaf: branches.split(leaf, stop), x)
