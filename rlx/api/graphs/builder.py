"""Building a graph statement by statement, with the tracer's own values."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rlx import ir, passes
from rlx.api.graphs.checks import clear_checks, emit_checks
from rlx.api.graphs.standalone import frozen, outputs_of
from rlx.api.tracebacks import methods_hide_frames
from rlx.errors import Error
from rlx.ir import Graph, Type, Value, ops
from rlx.ir.builder import leak_error, root_scope
from rlx.ir.types import BOOL
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Tracer, new_array, supported_dtype
from rlx.trace.core.guesses import Guesses
from rlx.trace.core.state import Trace, activate
from rlx.trace.core.world import World
from rlx.trace.flow.branches import Unreachable
from rlx.trace.host.arguments import Token
from rlx.trace.host.captures import Outside
from rlx.trace.numpy import load_families
from rlx.trace.python import hooks
from rlx.trace.python.calls import STAND_INS, callee


@methods_hide_frames
class GraphBuilder:
    """Makes a graph. Operators, methods and NumPy's functions work on its values.

    A builder is open only for the length of each operation, so any number may be in use at once,
    with other work in between, and one that is never finished leaves nothing behind.
    """

    def __init__(self, name: str = "") -> None:
        load_families()
        self.name, self._scope = name, root_scope()
        self._trace = Trace(self._scope, Guesses())
        self._trace.world = World(closed_to="a graph")
        self._trace.owner = self._entered

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        trace = self._trace
        trace.outside = _Surroundings(trace, hooks, STAND_INS, (), set())
        clear_checks(trace)
        with self._scope, activate(trace):
            yield
            emit_checks(trace)

    def input(self, name: str, shape: int | Iterable[int], dtype: Any) -> Tracer:
        """A value that each run is fed."""
        return self._declare(ir.Input, name, shape, dtype)

    def param(self, name: str, shape: int | Iterable[int], dtype: Any) -> Tracer:
        """A value that is set once and seldom changes, such as a weight."""
        return self._declare(ir.Param, name, shape, dtype)

    def _declare(self, kind: type[ir.Input], name: str, shape: Any, dtype: Any) -> Tracer:
        if not isinstance(name, str) or name in ("", *(x.name for x in self._scope.inputs)):
            hint = "Give each input and parameter a string of its own."
            raise Error(f"{name!r} cannot be the name of a new input.", hint=hint)
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        if any(size < 0 for size in sizes):
            raise Error(f"{name!r} has the shape {sizes}.", hint="Give every axis its size.")
        with self._entered():
            return new_array(self._scope.input(Type(supported_dtype(dtype), sizes), name, kind))

    def constant(self, array: Any, dtype: Any = None) -> Tracer:
        """A copy of `array`, built into the graph."""
        with self._entered():
            return operations.asarray(np.asarray(array, dtype))

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Trace a call as `rlx.jit` would, Python's `if`, `while` and `for` included."""
        with self._entered():
            function, args, kwargs = self._trace.outside.admit((function, args, kwargs), "")
            try:
                return callee(function)(*args, **kwargs)
            except Unreachable:
                hint = "Let it return on some path."
                raise Error("The function raises whatever the data.", hint=hint) from None

    def cond(
        self, pred: Any, then_graph: Graph, else_graph: Graph, captures: Sequence[Any] = ()
    ) -> list[Tracer]:
        """The outputs of `then_graph` where `pred` is not zero, else those of `else_graph`.

        The inputs of both bind to `captures` by position. An array `pred` chooses by element.
        """
        with self._entered():
            operands = _operands(captures, then_graph=then_graph, else_graph=else_graph)
            _match("The outputs of `else_graph`", else_graph.output_types, then_graph.output_types)
            truth = _truth(_value(pred))
            if not truth.ndim:
                results = ops.if_.bind(truth, *operands, then=then_graph, otherwise=else_graph)
            else:
                then = _if_needed(truth, then_graph, operands)
                results = _choose(truth, then, _if_needed(~truth, else_graph, operands))
            return list(map(new_array, results))

    def while_loop(
        self,
        cond_graph: Graph,
        body_graph: Graph,
        carries: Sequence[Any],
        max_iterations: int | None = None,
    ) -> list[Tracer]:
        """The carries after applying `body_graph` while `cond_graph` of them is not zero.

        If the condition is an array, each element stops for good when its own condition fails.
        """
        limit = ops.NO_LIMIT if max_iterations is None else operator.index(max_iterations)
        if limit < 0:
            raise Error(f"`max_iterations` is {limit}.", hint="Give a count, or None for no bound.")

        def holds(trip: Value, values: Sequence[Value]) -> Value:
            return _truth(_if_needed(trip < limit, cond_graph, values)[0])

        def step(trip: Value, *values: Value) -> list[Value]:
            new = ir.inline(body_graph, values)
            return [holds(trip + 1, new), *new]

        def masked_step(trip: Value, active: Value, *values: Value) -> list[Value]:
            new = _choose(active, ir.inline(body_graph, values), values)
            active = active & holds(trip + 1, new)
            return [_any(active), active, *new]

        with self._entered():
            first = _operands(carries, cond_graph=cond_graph, body_graph=body_graph)
            _match("The outputs of `body_graph`", body_graph.output_types, body_graph.input_types)
            if len(cond_graph.outputs) != 1:
                what = f"`cond_graph` has {len(cond_graph.outputs)} outputs."
                raise Error(what, hint="Finish it with the condition alone.")
            if not (active := holds(ir.index(0), first)).ndim:
                last = ir.loop(step, first, limit=limit, go=active)
            else:
                last = ir.loop(masked_step, [active, *first], limit=limit, go=_any(active))[1:]
            return list(map(new_array, last))

    def finish(self, outputs: Sequence[Any]) -> Graph:
        """The graph of these outputs. The builder can go on, and be finished again."""
        with self._entered():
            listed = outputs if isinstance(outputs, list | tuple) else [outputs]
            values = outputs_of(map(operations.asarray, listed))
        if self._scope.captures(values):
            raise leak_error()
        return passes.eliminate_dead_code(self._scope.close(values, name=self.name))


class _Surroundings(Outside):
    """What a function traced into a builder reads: the builder's values, and else constants."""

    def _input(self, type: Type) -> Value:
        return frozen(self.flat.leaves[self.count - 1])

    def leaf(self, token: Token) -> Any:
        if token[0] != "traced":
            return super().leaf(token)
        self.count += 1
        return self.flat.leaves[self.count - 1]


def _value(x: Any) -> Value:
    return operations.static(operations.asarray(x), "A subgraph")


def _operands(given: Sequence[Any], **graphs: Graph) -> list[Value]:
    values = list(map(_value, given))
    for name, graph in graphs.items():
        _match(f"The inputs of `{name}`", graph.input_types, tuple(x.type for x in values))
    return values


def _match(what: str, found: tuple[Type, ...], wanted: tuple[Type, ...]) -> None:
    if found != wanted:
        texts = (", ".join(map(str, types)) for types in (found, wanted))
        raise Error(
            "{} are ({}), but must be ({}).".format(what, *texts),
            hint="They are matched by position, and nothing is converted or broadcast.",
        )


def _truth(x: Value) -> Value:
    return ir.reshape_to(ir.astype(x, BOOL), () if x.type.size == 1 else x.shape)


def _any(mask: Value) -> Value:
    axes = tuple(range(mask.ndim))
    return ops.reduce(mask, combine=ops.bitwise_or, axes=axes) if axes else mask


def _if_needed(mask: Value, graph: Graph, operands: Sequence[Value]) -> Sequence[Value]:
    """The outputs of `graph`, which must not fail, print or loop if no element needs them."""
    if not graph.has_effects and "while" not in graph.op_counts():
        return ir.inline(graph, operands)
    return ir.cond(
        _any(mask), lambda: ir.inline(graph, operands), lambda: [*map(ir.zeros, graph.output_types)]
    )


def _choose(mask: Value, chosen: Sequence[Value], others: Sequence[Value]) -> tuple[Value, ...]:
    for x in chosen:
        pairs = zip(reversed(mask.shape), reversed(x.shape))
        if mask.ndim > x.ndim or any(size not in (1, full) for size, full in pairs):
            raise Error(
                f"A condition of shape {mask.shape} cannot choose the elements of {x.type}.",
                hint="It must broadcast to every carry or result. Use `.any()` for one choice.",
            )
    return tuple(ops.where(ir.broadcast_to(mask, a.shape), a, b) for a, b in zip(chosen, others))
