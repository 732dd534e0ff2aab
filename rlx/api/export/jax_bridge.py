"""`rlx.to_jax`: a NumPy function in a jax program, differentiated and batched by rlx's rules."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx import ir, transforms
from rlx.api.array import Array
from rlx.api.calls.forms import CACHE_SIZE
from rlx.api.calls.pipeline import Options, optimized
from rlx.api.export.bridging import call_filled, hollowed
from rlx.api.graphs.checks import checks_as_outputs, raise_first
from rlx.api.graphs.standalone import graph_of
from rlx.api.tracebacks import hides_frames
from rlx.errors import TraceError
from rlx.ir import Graph, Value
from rlx.runtime.jax_start import import_jax
from rlx.trace.arrays import operations
from rlx.trace.flow import subgraphs
from rlx.trace.host.arguments import Flat
from rlx.trace.program import Call
from rlx.transforms.dependence import is_inexact


@dataclasses.dataclass(frozen=True)
class _Kind:
    """The calls that one trace serves."""

    structure: Any
    types: tuple[ir.Type, ...]
    #: What there is in `skeleton`, the leaves of the structure with holes for their arrays.
    contents: tuple[Any, ...]
    skeleton: list[Any] = dataclasses.field(compare=False)


def to_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as a function of jax arrays, for use under `jax.jit`, `jax.grad` and `jax.vmap`.

    As with `jax.jit`, what it captures is read when it is traced, and results are narrowed to 32
    bits unless jax has 64-bit types enabled. Leaves that are not arrays are compiled in.
    """
    import_jax()
    import jax

    @functools.lru_cache(CACHE_SIZE)
    def prepared(kind: _Kind) -> tuple[Any, Any]:
        results = []

        def call(*leaves: Any) -> Any:
            return call_filled("jax", fn, kind.structure.unflatten(leaves))

        def flat(*inputs: Any) -> list[Any]:
            outcome, shape = jax.tree.flatten(
                call_filled("jax", call, (kind.skeleton, {}), *inputs)
            )
            results.append(shape)
            outputs = [operations.asarray(x) for x in outcome]
            return [subgraphs.like(x, operations.static(x, "rlx.to_jax")) for x in outputs]

        examples = tuple(np.empty(x.shape, x.dtype) for x in kind.types)
        graph = graph_of(Call(flat, examples, {}))
        if not results:
            raise TraceError(
                "This function raises on every path, so it has no result for jax.",
                hint="Call it undecorated to see the exception.",
            )
        return _differentiable(graph), results[-1]

    @hides_frames
    @functools.wraps(fn, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        # A plain object is a leaf to jax, but may hold arrays, and may change between calls.
        leaves, structure = jax.tree.flatten((args, kwargs))
        skeleton, found = hollowed(leaves, jax.Array | np.ndarray | np.generic | Array)
        operands = [jax.numpy.asarray(np.asarray(x) if isinstance(x, Array) else x) for x in found]
        types = tuple(ir.Type(x.dtype, x.shape) for x in operands)
        (rest := Flat(open_functions=False)).add(skeleton)
        # Text tells -0.0 from 0.0.
        run, shape = prepared(_Kind(structure, types, (*rest.tokens, repr(rest.leaves)), skeleton))
        return shape.unflatten(run(*operands))

    return function


def _differentiable(original: Graph, times: int = 0) -> Callable[..., Any]:
    """A graph, pulled back so many `times`, as a jax function whose pullback is the next such."""
    import jax

    graph = functools.reduce(_pullback, range(times, 0, -1), original)
    function = jax.custom_vjp(_batchable(graph))
    pullback = functools.cache(lambda: _differentiable(original, times + 1))

    def backward(primals: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        seeds = (seed for seed, x in zip(cotangents, graph.outputs) if is_inexact(x))
        gradients = iter(pullback()(*primals, *seeds))
        return tuple(next(gradients) if is_inexact(x) else None for x in graph.inputs)

    function.defvjp(lambda *primals: (function(*primals), primals), backward)
    return jax.jit(function)


def _pullback(graph: Graph, order: int) -> Graph:
    """From the inputs and the cotangents of the inexact outputs, to those of the inexact inputs."""
    count, inexact = len(graph.inputs), [is_inexact(x) for x in graph.outputs]

    def pull(*inputs: Value) -> list[Value]:
        primals, seeds = inputs[:count], iter(inputs[count:])
        _, back = transforms.vjp(graph, primals, [True] * count, inexact, order)
        gradients = back([next(seeds) if flag else None for flag in inexact])
        return [g or ir.zeros(x.type) for g, x in zip(gradients, primals) if is_inexact(x)]

    seeds = [ir.Input(x.type) for x in graph.outputs if is_inexact(x)]
    return transforms.without_effects(ir.build(pull, [*graph.inputs, *seeds], graph.name))


def _batchable(graph: Graph) -> Callable[..., Any]:
    """jax would run both sides of a branch for every element, even a loop that never ends there."""
    import jax

    function = jax.custom_batching.custom_vmap(_lowered(graph))

    @function.def_vmap
    def batched(size: int, flags: Sequence[bool], *operands: Any) -> tuple[Any, list[bool]]:
        varying: list[bool] = []

        def run(*inputs: Value) -> list[Value]:
            outputs, varying[:] = transforms.batch(graph, inputs, flags, size)
            return outputs

        types = (ir.Type(x.dtype, y.shape) for x, y in zip(graph.inputs, operands))
        return _batchable(ir.build(run, list(map(ir.Input, types)), graph.name))(*operands), varying

    return function


def _lowered(graph: Graph) -> Callable[..., Any]:
    import jax

    from rlx.lower import xla

    checked, checks = checks_as_outputs(graph)

    def report(*found: Any) -> None:
        raise_first(checks, list(map(np.asarray, found)))

    def run(*operands: Any) -> list[Any]:
        dtypes = [jax.dtypes.canonicalize_dtype(x.dtype) for x in graph.outputs]
        with jax.enable_x64(True):
            inputs = (x.astype(model.dtype) for x, model in zip(operands, graph.inputs))
            outputs = xla.to_jax(optimized(checked, Options()))(*inputs)
            if checks:
                jax.debug.callback(report, *outputs[len(dtypes) :])
            return [x.astype(dtype) for x, dtype in zip(outputs, dtypes)]

    return run
