"""`rlx.load`: a saved function, as one that adds its graph to whatever trace calls it.

So it compiles, and works with `jit` and the transforms, as any other function does.
"""

from __future__ import annotations

import inspect
import os
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlx import ir
from rlx.api.export import archive, saved_trees
from rlx.api.export.saved_trees import Outline, Parts, TracingReader
from rlx.api.jit import Jitted, Settings
from rlx.api.tracebacks import hides_frames
from rlx.errors import Error, Source
from rlx.ir import integers, ops, serial
from rlx.ir.op import require
from rlx.ir.types import DTYPES
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import operations
from rlx.trace.arrays.storage import with_hubs
from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.core import containers
from rlx.trace.core.python_state import will_change
from rlx.trace.core.runtime_errors import Failure, may_have_failed, no_error, record, refuse_unless
from rlx.trace.core.state import current
from rlx.trace.flow import subgraphs

#: The attributes of a call that are custom derivative rules, and how deep those are saved.
RULES, DERIVATIVE_ORDERS = ("rule", "forward", "backward"), 3


@hides_frames
def load(
    path: str | os.PathLike[str], *, device: str | None = None, backend: str | None = None
) -> Jitted[..., Any]:
    """The function that `rlx.save` wrote, compiled for `device` as by `rlx.jit`."""
    source = Path(path)
    try:
        saved = _Saved(*archive.read(source))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as e:
        raise Error(
            f"{str(source)!r} holds no function that this rlx understands: {e!r:.200}",
            hint="If a later release saved it, upgrade rlx.",
        ) from e
    return Jitted(saved, Settings(device, backend, saved.params, optional=False))


def _source(file: Any, line: Any, function: Any) -> Source:
    """Python never opens a file whose name is in angle brackets."""
    return Source(f"<{file}>", serial.checked(line, int), serial.checked(function, str))


def _unsaved_rule() -> ir.Graph:
    raise Error(
        "A custom rule of this loaded function was not saved for a derivative of this order.",
        hint=f"At most {DERIVATIVE_ORDERS} orders are. Save the derivative itself.",
    )


class _Saved:
    """A function that `rlx.save` wrote."""

    def __init__(self, document: dict[str, Any], constants: Sequence[np.ndarray]) -> None:
        def function(name: str, data: Any) -> Callable[..., Any]:
            if name == "call":
                return saved_trees.loaded_print(data)
            require(name in RULES, f"no op has the attribute {name!r}")
            rule = None if data is None else serial.item(decoder.graphs, data)
            return lambda: rule or _unsaved_rule()

        decoder = serial.Decoder(constants, [_source(*x) for x in document["sources"]], function)
        *_, self.graph = map(decoder.add, document["graphs"])
        self.outlines = {name: outline for name, outline, _ in document["arguments"]}
        self.params = frozenset(name for name, _, is_param in document["arguments"] if is_param)
        self.__name__ = self.__qualname__ = self.graph.name
        self._contents = document, constants
        either_way = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(x, either_way) for x in self.outlines]
        )
        self.outcome, self.error = document["outcome"], document["error"]
        self.identities = [(number, x) for number, x in document.get("identities", ())]
        self.writes = {fed: output for output, fed in document["writes"]}
        self.failures = [
            (Outline(outline), details, decoder.source(source))
            for outline, details, source in document["failures"]
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Saved, self._contents

    def __repr__(self) -> str:
        return f"<saved function {self.__name__}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given, args = _Arguments(self.graph), self.__signature__.bind(*args, **kwargs).args
        for (name, outline), x in zip(self.outlines.items(), args):
            given.match(outline, x, name)
        reader = given.reader
        reader.values = outputs = self._inline(given.operands)
        if self.error is not None:
            self._pass_failures_on(outputs)
        for fed, output in self.writes.items():
            target = given.writable(fed)
            target.store(axes.resized(outputs[output], axes.padded(target.dims)))
        for number, identity in self.identities:
            reader.note_argument(number, identity)
        outcome, changes = reader.read(self.outcome)
        for number, new in changes:
            given.refill(number, new)
        # A result may be a copy of one of these, and would not see a later change to it.
        current().conditional.frozen |= {id(x): x for x in reader.identified}
        return outcome

    def _inline(self, operands: list[ir.Value]) -> Sequence[ir.Value]:
        """After the caller has failed, nothing may be printed, and a loop might never end."""
        graph, ok = self.graph, no_error()
        if ir.uniform(ok) or not (graph.has_effects or "while" in graph.op_counts()):
            return ir.inline(graph, operands)
        zeros = map(ir.zeros, graph.output_types)
        return ir.cond(ok, lambda: ir.inline(graph, operands), lambda: list(zeros))

    def _pass_failures_on(self, outputs: Sequence[ir.Value]) -> None:
        """The saved failures become the trace's, under codes that follow its own."""
        trace, code = current(), outputs[self.error]
        new = ir.select(ops.equal(code, 0), code, code + len(trace.failures))
        new = ir.select(no_error(), new, trace.error.value)
        positions = sorted({i for _, details, _ in self.failures for i in details})
        # Recorded as one, which passes on all the details at once, and then told apart.
        record(ops.not_equal(code, 0), Exception, [outputs[i] for i in positions], None)
        registers = dict(zip(positions, trace.failures.pop().details))
        trace.failures += [
            Failure(make, tuple(registers[i] for i in details), source)
            for make, details, source in self.failures
        ]
        trace.assign(trace.error, new)
        may_have_failed()


class _Arguments:
    """The arguments of one call, held to the outlines of those that were saved."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.reader = graph, TracingReader()
        self.operands: list[ir.Value] = []
        #: By the input that it is fed to: where an argument is among the others, and what it is.
        self.inputs: dict[int, tuple[str, Tracer]] = {}

    def match(self, outline: Any, x: Any, path: str) -> None:
        tag = outline[0] if isinstance(outline, list) else None
        if tag in saved_trees.CONTAINERS:
            self._match_container(Parts(*outline), x, path)
        elif tag in saved_trees.HOLES:
            self._match_input(saved_trees.HOLES[tag], outline[2], x, path)
        else:
            fixed = self.reader.read(outline)
            if isinstance(x, Tracer) and x.kind is not Kind.ARRAY:
                x = x.concrete("as a value that is built into a saved function")
            if type(x) is not type(fixed) or repr(x) != repr(fixed):
                raise self._mismatch(path, _shown(x), f"the value {fixed!r}")

    def _match_input(self, kind: Kind, lengths: list[int | None], x: Any, path: str) -> None:
        """`lengths` has a position for each axis that may be shorter than the input's."""
        type = self.graph.inputs[len(self.operands)].type
        bounded = [axis for axis, position in enumerate(lengths) if position is not None]
        sizes = (f"<={n}" if axis in bounded else str(n) for axis, n in enumerate(type.shape))
        wanted = f"{kind.value} of type {DTYPES[type.dtype]}[{','.join(sizes)}]"
        tracer = operations.asarray(x) if subgraphs.is_numeric(x) else None
        if tracer is None or (tracer.dtype, tracer.ndim) != (type.dtype, len(type.shape)):
            raise self._mismatch(path, _shown(x), wanted)
        for axis, (dim, size) in enumerate(zip(tracer.dims, type.shape)):
            if dim != size and (axis not in bounded or (isinstance(dim, int) and dim > size)):
                raise self._mismatch(path, _shown(x), wanted)
            if axes.bound(dim) > size:
                too_long = self._mismatch(path, "longer", wanted)
                refuse_unless(ir.index(axes.length(dim)) <= size, too_long.what, too_long.hint)
        if isinstance(x, np.ndarray):  # Only a copy would be written.
            tracer.writeable = False
        self.inputs[len(self.operands)] = path, tracer
        self.operands.append(axes.resized(tracer.value, type.shape))
        for axis in bounded:
            length = integers.clamp(axes.length(tracer.dims[axis]), 0, type.shape[axis])
            self.operands.append(ir.index(length))
        if kind is Kind.ARRAY:
            self.reader.arguments.append(x)

    def _match_container(self, saved: Parts, x: Any, path: str) -> None:
        parts, name = saved_trees.parts_of(x), saved.names[0]
        # Where a class is not to hand, a tuple or a namespace with its contents will do.
        nameless = type(x) in (tuple, types.SimpleNamespace) or saved.tag == "dict"
        if parts is None or parts.tag != saved.tag or not (nameless or parts.names[0] == name):
            raise self._mismatch(path, _shown(x), f"a `{name}`")
        keys, items = saved.keys and list(map(self.reader.read, saved.keys)), parts.items
        if saved.tag == "object" and set(parts.keys or ()) == set(keys or ()):
            items = [items[(parts.keys or []).index(key)] for key in keys or ()]
        elif parts.keys is not None and parts.keys != keys:
            raise self._mismatch(path, f"keyed by {parts.keys}", f"the keys {keys}, in that order")
        if len(items) != len(saved.items):
            raise self._mismatch(path, f"of length {len(items)}", f"length {len(saved.items)}")
        if saved_trees.has_identity(x):
            self.reader.arguments.append(x)
        if type(x) is not tuple and saved.tag != "dict":
            self.reader.classes[saved.tag, name] = type(x)
        for i, (outline, item) in enumerate(zip(saved.items, items)):
            step = (
                f".{keys[i]}" if keys and saved.tag != "dict" else f"[{keys[i] if keys else i!r}]"
            )
            self.match(outline, item, path + step)

    def _mismatch(self, path: str, found: str, wanted: str) -> Error:
        return Error(
            f"`{path}` is {found}, but `{self.graph.name}` was saved for {wanted}.",
            hint="Pass arguments like those given to `rlx.save`, or save it again for these.",
        )

    def writable(self, position: int) -> Tracer:
        """The graph has each input apart, so it would miss a write's effect on another."""
        path, x = self.inputs[position]
        memory = {*with_hubs(x.storage), *x.storage.twins}
        for i, (other, y) in self.inputs.items():
            if i != position and not memory.isdisjoint(with_hubs(y.storage)):
                raise self._shared(f"writes to `{path}`, which shares memory with `{other}`")
        return x

    def refill(self, number: int, new: Any) -> None:
        old = self.reader.arguments[number]
        if sum(x is old for x in self.reader.arguments) > 1:
            raise self._shared(f"changes a `{type(old).__name__}` that it is given twice")
        container: Any = containers.container_of(old)
        will_change(old)
        container.fill(old, *container.split(new))

    def _shared(self, what: str) -> Error:
        return Error(f"The loaded `{self.graph.name}` {what}.", hint="Pass a copy.")


def _shown(x: Any) -> str:
    if isinstance(x, Tracer):
        return f"{x.kind.value} of type {x.value.type}"
    simple = x is None or isinstance(x, int | float | complex | str | np.generic)
    return f"{x!r:.60}" if simple else f"a `{type(x).__name__}`"
