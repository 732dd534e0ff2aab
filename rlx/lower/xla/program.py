"""A graph as a jax function: one lowering for each op, and native control flow."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from rlx.ir import Constant, Graph, Node, Op, Value, is_counted, ops, uniform
from rlx.ir.types import BOOL, INT64, kind
from rlx.lower.xla import axes, indexing
from rlx.lower.xla.pointwise import POINTWISE
from rlx.passes.complex import split_complex
from rlx.passes.expand import inline_calls, resolve_duplicates
from rlx.passes.rewrite import rewrite
from rlx.passes.windows import stack_windows_by_taps

_LOWERINGS: dict[Op, Callable[..., Any]] = {
    **POINTWISE,
    **axes.LIBRARY,
    ops.iota: lambda *, size: lax.iota(INT64, size),
    ops.broadcast: lambda x, *, shape: lax.broadcast_in_dim(
        x, shape, range(len(shape) - x.ndim, len(shape))
    ),
    ops.reshape: lambda x, *, shape: lax.reshape(x, shape),
    ops.permute: lambda x, *, axes: lax.transpose(x, axes),
    ops.concatenate: lambda *parts, axis: lax.concatenate(parts, axis),
    ops.window: indexing.window,
    ops.update: indexing.update,
    ops.gather: indexing.gather,
    ops.scatter: indexing.scatter,
    ops.reduce: axes.reduce,
    ops.scan: axes.scan,
    ops.argsort: axes.argsort,
    ops.matmul: axes.matmul,
}


#: XLA otherwise turns `x / c` into `x * (1 / c)` and `(x + c) - c` into `x`, and skips roundings.
EXACT_OPTIONS: dict[str, str | bool] = {
    "xla_disable_hlo_passes": "algsimp",
    "xla_allow_excess_precision": False,
}


#: Makes a host call on some operands. It gives the results, or None if the program is to stop.
Ask = Callable[[Callable[..., Any], Sequence[np.ndarray]], Sequence[Any] | None]


def to_jax(
    graph: Graph, *, barriers: bool = True, ask: Ask | None = None
) -> Callable[..., list[Array]]:
    """`graph` as a function of jax arrays. Trace and call it under `jax.enable_x64(True)`.

    `barriers` hide floating-point operands from XLA's simplifier, at some cost in speed. They can
    be left out of a function that is compiled with `EXACT_OPTIONS`.
    """
    return functools.partial(Lowering(barriers, ask).whole, prepare(graph))


def prepare(graph: Graph) -> Graph:
    """`graph` with only such ops as XLA has, and runs well."""
    graph = inline_calls(graph)
    if any(node.op is ops.gather for node in graph.walk()):
        graph = rewrite(graph, [stack_windows_by_taps])
    return split_complex(resolve_duplicates(graph))


@dataclasses.dataclass
class Lowering:
    barriers: bool
    ask: Ask | None = None
    #: Whether no host call has stopped the program so far, if one can. XLA cannot raise, so after
    #: that it only leaves each loop.
    alive: Any = None

    def whole(self, graph: Graph, *arguments: Any) -> list[Array]:
        return dataclasses.replace(self, alive=self.ask and np.True_).run(graph, *arguments)

    def run(self, graph: Graph, *arguments: Any) -> list[Array]:
        arrays: dict[Value, Any] = dict(zip(graph.inputs, arguments, strict=True))

        def read(x: Value) -> Any:
            return x.array if isinstance(x, Constant) else arrays[x]

        for node in graph.nodes:
            results = self.lower(node, *map(read, node.inputs))
            arrays.update(zip(node.outputs, results, strict=True))
        return [jnp.asarray(x.array) if isinstance(x, Constant) else read(x) for x in graph.outputs]

    def lower(self, node: Node, *operands: Any) -> Sequence[Any]:
        if node.op is ops.if_:
            return self.branch(node, *operands)
        if node.op is ops.while_:
            return self.loop(node, *operands)
        if node.op is ops.host:
            return self.host(node, *operands)
        if not any(x.type.size for x in node.outputs):
            return [lax.full(x.shape, 0, x.dtype) for x in node.outputs]
        results = self.compute(node, *operands)
        return results if len(node.outputs) > 1 else [results]

    def compute(self, node: Node, *operands: Any) -> Any:
        hidden = (
            lax.optimization_barrier(array) if self.must_hide(node, x) else array
            for x, array in zip(node.inputs, operands)
        )
        return _LOWERINGS[node.op](*hidden, **node.attrs)

    def must_hide(self, node: Node, operand: Value) -> bool:
        if not node.op.pointwise or kind(operand.dtype) != "f":
            return False
        # No option stops XLA from dropping `x + 0.0`, which turns -0.0 into 0.0.
        return self.barriers or (node.op is ops.add and uniform(operand) == 0)

    def branch(self, node: Node, predicate: Any, *operands: Any) -> Sequence[Any]:
        def arm(graph: Graph) -> tuple[Sequence[Any], Any]:
            inner = dataclasses.replace(self)
            return inner.run(graph, *operands), inner.alive if node.has_effects else None

        arms = (functools.partial(arm, node.attrs[name]) for name in ("then", "otherwise"))
        results, alive = lax.cond(predicate, *arms)
        self.alive = alive if node.has_effects else self.alive
        return results

    def loop(self, node: Node, limit: Any, go: Any, *operands: Any) -> Sequence[Any]:
        count, counted = len(node.outputs), is_counted(node)

        def step(state: Sequence[Any]) -> list[Any]:
            trip, _, alive, *carries = state
            inner = dataclasses.replace(self, alive=alive)
            go, *carries = inner.run(node.attrs["body"], trip, *carries, *operands[count:])
            return [trip + 1, None if counted else go, inner.alive, *carries]

        def proceed(state: Sequence[Any]) -> Array:
            flags = (x for x in state[1:3] if x is not None)
            return functools.reduce(operator.and_, flags, state[0] < limit)

        first = [np.zeros((), INT64), None if counted else go, self.alive, *operands[:count]]
        _, _, self.alive, *results = lax.while_loop(proceed, step, first)
        return results

    def host(self, node: Node, enabled: Any, *values: Any) -> Sequence[Any]:
        ask = self.ask or (lambda call, operands: call(*operands) or ())
        blanks = [np.zeros(x.type.nbytes, np.uint8) for x in node.outputs]

        def callback(*data: Array) -> tuple[Any, list[np.ndarray]]:
            pairs = zip(data, node.inputs[1:])
            given = [np.array(x).reshape(-1).view(v.dtype).reshape(v.shape) for x, v in pairs]
            if (found := ask(node.attrs["call"], given)) is None:
                return np.False_, blanks
            arrays = (np.ascontiguousarray(x, v.dtype) for x, v in zip(found, node.outputs))
            return np.True_, [x.reshape(-1).view(np.uint8) for x in arrays]

        def call() -> Any:
            return io_callback(callback, (np.True_, blanks), *map(_to_bytes, values), ordered=True)

        alive, results = lax.cond(enabled, call, lambda: (np.True_, blanks))
        self.alive = self.alive & alive if self.ask else None
        return list(map(_from_bytes, results, node.outputs))


def _to_bytes(x: Array) -> Array:
    """Callbacks run on threads where jax narrows 64-bit types, so values cross as bytes."""
    if x.dtype.kind == "c":
        x = jnp.stack([x.real, x.imag], -1)
    return x.astype(np.uint8) if x.dtype == BOOL else lax.bitcast_convert_type(x, np.uint8)


def _from_bytes(data: Array, like: Value) -> Array:
    return data.view(like.dtype).reshape(like.shape)
