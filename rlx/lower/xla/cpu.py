"""The lowering for a CPU: native loop nests, and NumPy for the steps at which it is faster."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from rlx.ir import Constant, Graph, Node, Value, ops
from rlx.lower.xla import axes, host
from rlx.lower.xla.fences import find_fences
from rlx.lower.xla.program import EXACT_OPTIONS, Lowering
from rlx.lower.xla.shifted import VIEWS, Shifted, sliced
from rlx.lower.xla.tuning import is_native, needs_second_buffer
from rlx.passes.rewrite import split_operands

#: XLA otherwise stores the operand of a reduction, to split it or to hand it to a library, which a
#: native loop cannot call; `reductions.py` arranges them instead. It would also store the slice of
#: a `Shifted` array ahead of a loop.
_STORING_PASSES = "tree_reduction_rewriter,while-loop-invariant-code-motion"
# Leave `xla_cpu_prefer_vector_width` alone: at 512, `arctan` gives zeros.
CPU_OPTIONS = EXACT_OPTIONS | {
    "xla_disable_hlo_passes": f"{EXACT_OPTIONS['xla_disable_hlo_passes']},{_STORING_PASSES}",
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


@dataclasses.dataclass(frozen=True)
class CpuLowering(Lowering):
    """For graphs from `tune_for_cpu`.

    Arguments that `can_borrow` lists may be `Borrowed`, and `streamed_inputs` may be `Shifted`.
    """

    barriers: bool = False
    native_loops: bool = True

    def schedule(self, graph: Graph, arrays: dict[Value, Any]) -> Iterator[Node]:
        fences = find_fences(graph)
        for node in graph.nodes:
            if held := [x for x in fences.get(node, ()) if isinstance(arrays.get(x), jax.Array)]:
                arrays.update(zip(held, _opaque(_pass_on)(*(arrays[x] for x in held))))
            yield node

    def run(self, graph: Graph, *arguments: Any) -> list[jax.Array]:
        return list(map(sliced, super().run(graph, *arguments)))

    def lower(self, node: Node, *operands: Any) -> Sequence[Any]:
        if node.op in VIEWS and isinstance(operands[0], Shifted):
            return [operands[0].viewed(node)]
        if host.is_thin_product(node) or host.is_slow_function(node):
            operands = tuple(x.borrowed() if isinstance(x, Shifted) else x for x in operands)
        kept = range(2 + len(node.outputs), len(operands)) if node.op is ops.while_ else range(0)
        if node.op in (ops.window, ops.gather) and isinstance(operands[0], Shifted):
            kept = range(0 if operands[0].views else 1)
        return super().lower(node, *(x if i in kept else sliced(x) for i, x in enumerate(operands)))

    def compute(self, node: Node, *operands: Any) -> Any:
        type = node.outputs[0].type
        if host.is_slow_function(node) or any(isinstance(x, host.Borrowed) for x in operands):
            return host.apply(node, *operands)
        if node.op is ops.call:  # Tuning leaves no other call than a sort.
            return host.run(functools.partial(host.sort, axis=node.attrs["axis"]), type, *operands)
        if node.op is ops.scan:
            return host.run(functools.partial(host.accumulate, **node.attrs), type, *operands)
        if node.op is ops.argsort and type.size >= host.LARGE_SORT:
            return host.run(host.argsort, type, *operands)
        if (side := host.repeated_factor(node)) is not None:
            return host.run(functools.partial(host.gram, side=side), type, operands[side])
        if node.op is ops.reduce:
            return axes.reduce(*operands, **node.attrs, library=False)
        return super().compute(node, *operands)

    def loop(self, node: Node, *operands: Any) -> Sequence[Any]:
        """XLA runs a loop by interpreting its steps, unless it is in a call marked as small."""
        if needs_second_buffer(node):
            return self._loop_in_pairs(node, *operands)
        if not (self.native_loops and is_native(node)):
            return super().loop(node, *operands)
        passed = [i for i, x in enumerate(node.inputs) if not isinstance(x, Constant)]

        def nest(*arrays: Any) -> Sequence[Any]:
            given = dict(zip(passed, arrays))
            inside = dataclasses.replace(self, native_loops=False)
            return inside.loop(node, *(given.get(i, x) for i, x in enumerate(operands)))

        # XLA aborts if the marked call ends up with a parameter that nothing uses. The barrier
        # keeps constants from replacing parameters, and the inner call uses every one of them.
        native = _opaque(_opaque(nest), xla_cpu_small_call="true")
        return native(*_pass_on(*(operands[i] for i in passed)))

    def _loop_in_pairs(self, node: Node, limit: Any, go: Any, *operands: Any) -> Sequence[Any]:
        """One trip writes to temporaries and the next writes back, so that neither has to copy."""
        carries, captures = split_operands(operands, body := node.attrs["body"])

        def trip(number: Any, carries: Sequence[Any]) -> Sequence[Any]:
            return self.run(body, number, *carries, *captures)[1:]

        def pair(number: Any, carries: Sequence[Any]) -> Sequence[Any]:
            return trip(2 * number + 1, _opaque(_pass_on)(*trip(2 * number, carries)))

        carries = jax.lax.fori_loop(np.int64(0), limit // 2, pair, list(carries))
        return trip(np.array(limit - 1), carries) if limit % 2 else carries


def _opaque(function: Callable[..., Any], **attributes: str) -> Callable[..., Any]:
    """`function` as a call that XLA neither inlines nor fuses across."""

    def call(*arrays: Any) -> Any:
        return set_xla_metadata(jax.jit(function)(*arrays), inlineable="false", **attributes)

    return call


def _pass_on(*arrays: jax.Array) -> Sequence[jax.Array]:
    """jax would lead a plain identity around its call. XLA drops this barrier before it fuses."""
    return jax.lax.optimization_barrier(arrays)
