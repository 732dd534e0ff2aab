"""`rlx.save`: a traced call as a document that holds no code. `loading.py` reads it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import keyword
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rlx import ir, passes
from rlx.api.export import archive, saved_trees
from rlx.api.export.loading import DERIVATIVE_ORDERS, RULES
from rlx.api.graphs.standalone import closed_over, with_placeholders
from rlx.api.jit import guesses_of, refuse_if_tracing, settings_of
from rlx.api.tracebacks import hides_frames
from rlx.errors import Error
from rlx.ir import ops, serial
from rlx.trace.arrays.dims import Extent, is_ragged
from rlx.trace.arrays.tracer import Tracer, supported_dtype
from rlx.trace.core import budget, containers
from rlx.trace.core.identities import KEEP_IDENTITIES, Identities
from rlx.trace.core.state import current
from rlx.trace.core.world import start_again
from rlx.trace.host.arguments import Flat, borrowed
from rlx.trace.host.recipes import Hole
from rlx.trace.host.variation import Choices
from rlx.trace.program import Call, Program, trace_call
from rlx.trace.python.calls import callee
from rlx.trace.world.running import HostCall


@dataclasses.dataclass(frozen=True)
class _Bounded:
    example: np.ndarray
    bounds: dict[int, int]


@hides_frames
def up_to(bound: int, example: Any, axis: int | Sequence[int] = 0) -> Any:
    """An example for `rlx.save`, whose `axis` may have any length up to `bound` once it is loaded.

    Give it the result of another call for axes with different bounds.
    """
    inner = (
        example if isinstance(example, _Bounded) else _Bounded(np.asarray(borrowed(example)), {})
    )
    chosen = normalize_axis_tuple(axis, inner.example.ndim)
    if operator.index(bound) < 1:
        raise ValueError(f"The bound of an axis must be at least 1, not {bound}.")
    # Its own length does not count, and may be zero.
    shape = [1 if i in chosen else size for i, size in enumerate(inner.example.shape)]
    blank = np.empty(shape, supported_dtype(inner.example.dtype))
    return _Bounded(blank, inner.bounds | dict.fromkeys(chosen, int(bound)))


@hides_frames
@budget.deep_stack()
def save(f: Callable[..., Any], path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
    """Write `f`, for arguments like these, to a file that `rlx.load` can run without its source.

    The call is traced, not run. What `f` captures is saved as it is now.
    """
    if not callable(f):
        raise TypeError(f"rlx.save takes a function, not {type(f).__name__!r}")
    refuse_if_tracing("rlx.save")
    target, recorder = Path(path), _Recorder()
    function = functools.partial(recorder.run, f)
    functools.update_wrapper(function, f, updated=())
    params, static = settings_of(f).params, settings_of(f).static
    call = with_placeholders(Call(function, args, kwargs, params, static, recorder.finish))
    bounds: dict[int, dict[int, int]] = {}

    def unwrapped(x: Any) -> Any:
        if isinstance(x, _Bounded):
            bounds[id(example := x.example.view())] = x.bounds
            return example
        return x

    args, kwargs = containers.map_tree(unwrapped, (call.args, call.kwargs))
    call = call._replace(
        args=args, kwargs=kwargs, closed_to="a saved function", guesses=guesses_of(f)
    )
    # The numbers among the arguments become inputs, unless the trace turns out to need them.
    recorder.names = _names(call)
    archive.write(
        target,
        *recorder.document(call, *trace_call(call, Choices(inputs=recorder.names, bounds=bounds))),
    )


def _names(call: Call) -> list[str]:
    """Those of the arguments, which become the loaded function's signature."""
    names = [*call.names()[: len(call.args)], *call.kwargs]
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name) or names.count(name) > 1:
            what = f"An argument called {name!r} cannot be saved."
            raise Error(what, hint="Give it another name, or pass it in a dict.")
    return names


def _portable(graph: ir.Graph) -> ir.Graph:
    """A file holds no code, so the body of a call stands in for what a CPU would run."""
    has_code = any(node.attrs.get("tag") in ops.CPU_TAGS for node in graph.walk())
    return passes.inline_calls(graph, serial.TAGS) if has_code else graph


class _Recorder:
    """Notes what goes into a function and what comes out, each time that it is traced."""

    names: list[str]

    def run(self, f: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.inputs: list[Any] = []
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.arguments = [saved_trees.describe(x, self._enter) for x in (*args, *kwargs.values())]
        return callee(f)(*args, **kwargs)

    def _enter(self, x: Any) -> Any:
        if saved_trees.has_identity(x):
            if id(x) in self.numbers and not isinstance(x, Tracer):  # Only a cycle is met twice.
                what = f"An argument with a `{type(x).__name__}` that holds itself cannot be saved."
                raise Error(what, hint="Bind it beforehand, with `functools.partial`.")
            self.numbers[id(x)] = len(self.objects)
            self.objects.append(x)
        if not isinstance(x, Tracer):
            return None
        position = self._input(x.storage.read())
        lengths = [self._input(dim.length) if isinstance(dim, Extent) else None for dim in x.dims]
        return saved_trees.describe(Hole(x.kind, position, (*lengths,) * is_ragged(x.dims)))

    def _input(self, value: ir.Value) -> int:
        self.inputs.append(value)
        return len(self.inputs) - 1

    def finish(self, outcome: Any) -> None:
        outside, numbers = current().outside, self.numbers
        edits, rebound = outside.changes()
        changed = {id(thing): thing for _, thing, *_ in edits}.values()
        written: list[Any] = [x for storage, x in outside.inputs.items() if storage.read() is not x]
        outer = [
            *(f"`{outside.roots[position].name}`" for position in rebound),
            *(f"a captured `{type(x).__name__}`" for x in changed if id(x) not in numbers),
            *(f"the captured array `{x.name}`" for x in written if x not in self.inputs),
        ]
        if outer:
            what = f"A function that changes {outer[0]} cannot be saved."
            raise Error(what, hint="Pass what it changes as an argument.")
        changes = [(numbers[id(x)], saved_trees.shallow_copy(x)) for x in changed]
        template = saved_trees.Outcome((outcome, changes), self.objects)
        if template.may_part and not current().identities:
            start_again(KEEP_IDENTITIES)
        self.identities = [
            [number, Identities.of_callers(x)]
            for number, x in enumerate(self.objects)
            if type(x) in template.doubtful
        ]
        self.outputs = template.values
        self.outcome = saved_trees.describe_template(template, len(self.objects))
        self.rules: dict[Any, ir.Graph] = {}
        self._trace_rules(current().scope.nodes, DERIVATIVE_ORDERS)

    def _trace_rules(self, nodes: Iterable[ir.Node], orders: int) -> None:
        """A custom rule is traced on demand, and may call its own function without end."""
        for node in nodes:
            for graph in node.subgraphs.values():
                self._trace_rules(graph.nodes, orders)
            for rule in (node.attrs[name] for name in RULES if orders and name in node.attrs):
                # A higher derivative that rlx would refuse is refused when it is asked for.
                with contextlib.suppress(Error):
                    self.rules[rule] = _portable(rule())
                    self._trace_rules(rule().nodes, orders - 1)

    def document(
        self, call: Call, program: Program, flat: Flat
    ) -> tuple[dict[str, Any], list[Any]]:
        traced, outputs = program.graph, list(self.outputs)

        @functools.cache
        def output(position: int) -> int:
            outputs.append(traced.outputs[position])
            return len(outputs) - 1

        def function(name: str, x: Any) -> Any:
            if isinstance(x, HostCall):
                return saved_trees.describe_print(x)
            return encoder.graph(self.rules[x]) if x in self.rules else None

        encoder = serial.Encoder(function)
        writes = [
            [output(position), self.inputs.index(traced.inputs[fed])]
            for position, fed in program.writes.items()
        ]
        failures = [
            [
                saved_trees.describe_maker(make, len(details)),
                [*map(output, details)],
                encoder.source(at),
            ]
            for make, details, at in (program.failures if program.error is not None else ())
        ]
        error = None if program.error is None else output(program.error)
        graph = passes.eliminate_dead_code(closed_over(flat, program, self.inputs, outputs))
        for node in graph.walk():
            if node.op is ir.ops.host and node.attrs["call"].function is not print:
                what = "A warning or a log line cannot be saved."
                raise Error(what, hint="Use `print`.", where=node.source)
        encoder.graph(_portable(graph))
        document = {
            "arguments": [
                [name, outline, name in call.params or position in call.params]
                for position, (name, outline) in enumerate(zip(self.names, self.arguments))
            ],
            "outcome": self.outcome,
            "identities": self.identities,
            "writes": writes,
            "error": error,
            "failures": failures,
            "graphs": encoder.graphs,
            "sources": [[os.path.basename(x.file).strip("<>"), *x[1:]] for x in encoder.sources],
        }
        return document, [x.array for x in encoder.constants]
