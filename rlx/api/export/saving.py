"""`rlx.save`: a traced call as a document that holds no code. `loading.py` reads it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rlx import ir, passes
from rlx.api.export import archive
from rlx.api.export.loading import DERIVATIVE_ORDERS, RULES
from rlx.api.graphs.standalone import closed_over, with_placeholders
from rlx.api.jit import BoundJitted, Jitted
from rlx.errors import Error
from rlx.ir import serial
from rlx.trace import outlines, text
from rlx.trace.calls import callee
from rlx.trace.flat import Flat, flattened
from rlx.trace.program import Call, Program, trace_call
from rlx.trace.state import current, is_tracing
from rlx.trace.templates import Hole, Template
from rlx.trace.tracer import Tracer


def save(f: Callable[..., Any], path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
    """Write `f`, for arguments like these, to a file that `rlx.load` can run without its source.

    The call is traced, not run. What `f` captures is saved as it is now.
    """
    if not callable(f):
        raise TypeError(f"rlx.save takes a function, not {type(f).__name__!r}")
    if is_tracing():
        raise Error("`rlx.save` cannot be called in compiled code.", hint="Call it outside.")
    target, recorder = Path(path), _Recorder()
    function = functools.partial(recorder.run, f)
    functools.update_wrapper(function, f, updated=())
    params, static = _options(f)
    call = with_placeholders(Call(function, args, kwargs, params, static, recorder.finish))
    # The numbers among the arguments become inputs, unless the trace turns out to need them.
    (captured := Flat()).add(function)
    given = range(len(captured.leaves), len(flattened(function, call.args, call.kwargs).leaves))
    recorder.names = [*call.names()[: len(args)], *kwargs]
    archive.write(target, *recorder.document(call, trace_call(call, changed=given)))


def _options(f: Any) -> list[frozenset[int | str]]:
    """The `params` and `static` of a compiled function. A method's positions count `self`."""
    if isinstance(f, BoundJitted):
        return [frozenset(x for x in listed if isinstance(x, str)) for listed in _options(f.func)]
    return [f._params, f._static] if isinstance(f, Jitted) else [frozenset(), frozenset()]


class _Recorder:
    """Notes what goes into a function and what comes out, each time that it is traced."""

    names: list[str]

    def run(self, f: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.inputs: list[Any] = []
        self.objects: list[Any] = []
        self.arguments = [outlines.describe(x, self._enter) for x in (*args, *kwargs.values())]
        return callee(f)(*args, **kwargs)

    def _enter(self, x: Any) -> Any:
        if outlines.has_identity(x):
            self.objects.append(x)
        if not isinstance(x, Tracer):
            return None
        self.inputs.append(x.storage.read())
        return outlines.describe(Hole(x.kind, len(self.inputs) - 1))

    def finish(self, outcome: Any) -> None:
        outside, numbers = current().outside, {id(x): i for i, x in enumerate(self.objects)}
        containers, rebound = outside.changes()
        changed = [thing for thing, *_ in containers]
        written: list[Any] = [x for storage, x in outside.inputs.items() if storage.read() is not x]
        outer = [
            *(f"`{outside.roots[position].name}`" for position in rebound),
            *(f"a captured `{type(x).__name__}`" for x in changed if id(x) not in numbers),
            *(f"the captured array `{x.name}`" for x in written if x not in self.inputs),
        ]
        if outer:
            what = f"A function that changes {outer[0]} cannot be saved."
            raise Error(what, hint="Pass what it changes as an argument.")
        changes = [(numbers[id(x)], outlines.shallow_copy(x)) for x in changed]
        template = Template((outcome, changes), self.objects)
        self.outputs = template.values
        self.outcome = outlines.describe_template(template, len(self.objects))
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
                    self.rules[rule] = rule()
                    self._trace_rules(rule().nodes, orders - 1)

    def document(self, call: Call, program: Program) -> tuple[dict[str, Any], list[Any]]:
        traced, outputs = program.graph, list(self.outputs)

        @functools.cache
        def output(position: int) -> int:
            outputs.append(traced.outputs[position])
            return len(outputs) - 1

        def function(name: str, x: Any) -> Any:
            if isinstance(x, text.Show):
                return outlines.describe_maker(x.arguments, 0)
            return encoder.graph(self.rules[x]) if x in self.rules else None

        encoder = serial.Encoder(function)
        writes = [
            [output(position), self.inputs.index(traced.inputs[fed])]
            for position, fed in program.writes.items()
        ]
        failures = [
            [
                outlines.describe_maker(make, len(details)),
                [*map(output, details)],
                encoder.source(at),
            ]
            for make, details, at in (program.failures if program.error is not None else ())
        ]
        error = None if program.error is None else output(program.error)
        graph = closed_over(call, program, self.inputs, outputs)
        encoder.graph(passes.eliminate_dead_code(graph))
        document = {
            "arguments": [
                [name, outline, name in call.params or position in call.params]
                for position, (name, outline) in enumerate(zip(self.names, self.arguments))
            ],
            "outcome": self.outcome,
            "writes": writes,
            "error": error,
            "failures": failures,
            "graphs": encoder.graphs,
            "sources": [[os.path.basename(x.file).strip("<>"), *x[1:]] for x in encoder.sources],
        }
        return document, [x.array for x in encoder.constants]
