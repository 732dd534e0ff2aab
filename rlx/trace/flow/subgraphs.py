"""Tracing part of a program as a graph of its own, for a transform to work on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import Error
from rlx.trace.arrays import dtypes, operations
from rlx.trace.arrays.dims import Extent
from rlx.trace.arrays.tracer import Kind, Tracer, new_array, result
from rlx.trace.core import containers
from rlx.trace.core.guesses import end_path, has_ended_a_path
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.placeholders import refuse_growing_list
from rlx.trace.core.python_state import DEAD
from rlx.trace.core.state import Region, current
from rlx.trace.flow import branches
from rlx.trace.flow.joins import Snapshot
from rlx.trace.flow.untraced_callers import is_traced


def is_numeric(x: Any) -> bool:
    return isinstance(
        x, Tracer | Either | np.ndarray | np.number | np.bool_ | int | float | complex
    )


def like(model: Any, value: ir.Value) -> Tracer:
    """`value` as a new tracer, of the kind and the ragged axes of `model`."""
    tracer = new_array(
        value, model.dims if isinstance(model, Tracer) else operations.asarray(model).dims
    )
    if isinstance(model, Tracer):
        tracer.kind = model.kind
    elif not value.ndim:
        tracer.kind = Kind.PYTHON if dtypes.is_python(model) else Kind.SCALAR
    return tracer


def refill(tree: Any, leaves: Sequence[Any]) -> Any:
    """`tree` with other numeric leaves. What it has twice stays one object, if its leaves agree."""
    rest = iter(leaves)
    copy = containers.map_tree(lambda x: next(rest) if is_numeric(x) else x, tree)
    return _reunited(tree, copy, _contents, {}, ()) if repeats(tree) else copy


def repeats(tree: Any) -> tuple[tuple[int, int], ...]:
    """Where an array or a mutable container comes again in `tree`, and where it came first."""
    firsts: dict[int, int] = {}
    parts = [(i, x) for i, x in enumerate(containers.nodes(tree)) if _can_change(x)]
    return tuple((i, first) for i, x in parts if (first := firsts.setdefault(id(x), i)) != i)


def shared_like(model: Any, tree: Any) -> Any:
    """`tree`, with one object wherever a `model` of the same structure has one."""
    return _reunited(model, tree, lambda _: (), {}, ()) if repeats(model) else tree


def _can_change(x: Any) -> bool:
    if isinstance(x, Tracer):
        return x.kind is Kind.ARRAY
    return isinstance(x, np.ndarray) or containers.is_mutable(x)


def _contents(tree: Any) -> Hashable:
    leaves = containers.leaves(tree)
    return tuple((x.value, x.dims) if isinstance(x, Tracer) else id(x) for x in leaves)


def _reunited(
    x: Any,
    copy: Any,
    key: Callable[[Any], Hashable],
    firsts: dict[Any, Any],
    above: tuple[int, ...],
) -> Any:
    """`copy`, in which the copies of a part of `x` give way to the first with the same `key`."""
    if id(x) in above:
        return copy
    if container := containers.container_of(x):
        description, children = container.split(copy)
        pairs = zip(container.split(x)[1], children)
        parts = [_reunited(*pair, key, firsts, (*above, id(x))) for pair in pairs]
        if not container.fill:
            return container.make(type(copy), description, parts)
        container.fill(copy, description, parts)
    return firsts.setdefault((id(x), key(copy)), copy) if _can_change(x) else copy


def numeric_leaves(tree: Any) -> list[Tracer]:
    for node in containers.nodes(tree):
        refuse_growing_list(node)
    return [operations.asarray(x) for x in containers.leaves(tree) if is_numeric(x)]


class Unguessed(branches.Unreachable):
    """A function cannot be traced to its end before a run: a host call comes first."""

    def __init__(self, staged: Staged) -> None:
        self.staged = staged

    def emit(self, operands: Sequence[ir.Value]) -> None:
        """Emit the function as far as it was traced, for that run, which may fail sooner."""
        graph = self.staged.close()
        self.staged.resume(ir.inline(graph, [*operands, *self.staged.captures]))


class Staged:
    """A trace of `function` on inputs of some `types`. It returns a pair: arrays, and other data.

    The graph takes those values and then the `captures`. It returns the arrays, and then the
    *state*: the other data, and all that the function wrote. Nothing has happened to the program
    until that is handed to `resume`.
    """

    def __init__(
        self,
        function: Callable[..., tuple[Any, Any]],
        types: Sequence[ir.Type],
        *,
        resumed: bool = False,
        ragged: bool = False,
        keeps_effects: bool = False,
    ) -> None:
        """With `ragged`, its arrays may have lengths that were computed outside it.

        `resumed` says that `resume` will be called.

        If the function fails on every path, that failure is then left to `resume`. Otherwise it is
        raised at once, unless it follows an effect and the caller `keeps_effects`, by catching
        `Unguessed`.
        """
        trace, self.scope = current(), ir.Scope()
        self._keeps_effects = resumed or keeps_effects
        self.error, self.has_failed = trace.error.value, False
        with self.scope, trace.region(Region()) as region, trace.world.recorded():
            depth = len(trace.regions)
            try:
                pair = self._run(function, [*map(self.scope.input, types)], resumed)
                self.tree, data = branches.discard_aftermaths(pair, depth)
                self.results = numeric_leaves(self.tree)
                self.values = [self._value(x, ragged) for x in self.results]
                snapshot = Snapshot(branches.state_of(region.journal, data), region.start)
                self.layout = snapshot.layout
                self.state = snapshot.outputs(self.layout)
            finally:
                region.undo()
        if self.has_failed and not resumed:
            raise Unguessed(self)

    def _value(self, x: Tracer, ragged: bool) -> ir.Value:
        scopes = {dim.length.scope for dim in x.dims if isinstance(dim, Extent)}
        is_outer = ragged and self.scope not in scopes
        return x.value if is_outer else operations.static(x, "A transformed function")

    def _run(self, function: Callable[..., Any], inputs: list[ir.Input], resumed: bool) -> Any:
        trace, earlier = current(), len(current().failures)

        def has_effects() -> bool:
            return self._keeps_effects and any(x.has_effects for x in self.scope.nodes)

        try:
            return function(*inputs)
        except branches.Unreachable:
            is_late = resumed or has_effects() or has_ended_a_path(earlier)
            if not (is_late or trace.failures[-1].details):
                raise trace.failures[-1].make() from None
        except (Error, RecursionError):
            raise
        except Exception as error:
            is_first = trace.error.value is self.error and not trace.catching
            if (is_first or not resumed) and not (has_effects() or is_traced(error.args)):
                raise
            branches.fail(error)
        self.has_failed = True
        return None, None

    def close(self, captures: Sequence[ir.Value] | None = None) -> ir.Graph:
        """The graph. Its `captures` are the outer values that it uses, unless they are given."""
        outputs = [*self.values, *self.state]
        self.captures = self.scope.captures(outputs) if captures is None else list(captures)
        return self.scope.close(outputs, self.captures)

    def models(self) -> Any:
        """The function's tree of arrays, with zeros, for use outside it."""
        return self.tree_of([ir.zeros(x.type) for x in self.values])

    def tree_of(self, values: Sequence[ir.Value]) -> Any:
        """The function's tree of arrays, with these values."""
        return refill(self.tree, list(map(like, self.results, values)))

    def resume(self, outputs: Sequence[ir.Value]) -> Any:
        """Make the function's writes, given the graph's outputs, and return its other data."""
        state = dict(zip(self.layout.varying, outputs[len(self.values) :], strict=True))
        data = branches.install(self.layout, state)
        assert data is not DEAD
        return branches.arrived(DEAD if self.has_failed else data, self.error)


def through(
    transform: Callable[[ir.Graph, list[ir.Value]], Sequence[ir.Value]], thunk: Callable[[], Any]
) -> Any:
    """`thunk()`, but traced as a graph, which `transform(graph, operands)` then has to emit."""
    staged = Staged(lambda: ((), thunk()), [], resumed=True)
    return staged.resume(transform(staged.close(), staged.captures))


def models_of(function: Callable[[Any], Any], tree: Any, otherwise: Callable[[], Any]) -> Any:
    """Zeros in the shapes that `function` would return for arrays like those of `tree`.

    If it takes a run to tell, `otherwise` is traced, which must make the same host calls.
    """
    types = [x.value.type for x in numeric_leaves(tree)]
    try:
        return Staged(
            lambda *values: (function(refill(tree, [*map(result, values)])), None),
            types,
            keeps_effects=True,
        ).models()
    except Unguessed:
        otherwise()
        end_path()
        raise
