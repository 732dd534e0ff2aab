"""Graphs as JSON data and a list of arrays: what a saved file holds, and what a digest is of.

Graphs, arrays and source lines are each listed once, and referred to by position. An operand is the
number of a value of its graph, or else `-1 - n` for the array `n`. Results' types are left out, as
they follow from the ops.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from rlx.errors import Source
from rlx.ir import attention, integers, ops
from rlx.ir.builder import at, build, emit
from rlx.ir.graph import OPS, Constant, Graph, Input, Param, Value
from rlx.ir.op import Op, require
from rlx.ir.types import DTYPES, INT64, Type
from rlx.ir.verify import verify

T = TypeVar("T")
#: Encodes or decodes, given its name, an attribute that is a Python function.
Functions = Callable[[str, Any], Any]

_DTYPES = {name: dtype for dtype, name in DTYPES.items()}
_COMBINERS = {op.name: op for op in ops.COMBINERS}
#: What a call of each tag has besides its body.
_DETAILS = {
    "checkpoint": set(),
    "custom_jvp": {"rule", "captures"},
    "custom_vjp": {"forward", "backward", "captures"},
    **{tag: {"form"} for tag in attention.CALLS},
}
TAGS = frozenset(_DETAILS)


class Encoder:
    """Collects graphs, each after those that it holds."""

    def __init__(self, functions: Functions, *, names: bool = True) -> None:
        """Without `names`, what is only for people is left out: names and source lines."""
        self.functions, self.names = functions, names
        self.graphs: list[Any] = []
        self.constants: dict[Constant, int] = {}
        self.sources: dict[Source, int] = {}
        self._places: dict[Graph, int] = {}

    def graph(self, graph: Graph) -> int:
        if graph not in self._places:
            self.graphs.append(self._contents(graph))
            self._places[graph] = len(self.graphs) - 1
        return self._places[graph]

    def source(self, source: Source | None) -> int | None:
        return self.sources.setdefault(source, len(self.sources)) if source and self.names else None

    def _contents(self, graph: Graph) -> Any:
        numbers: dict[Value, int] = {x: i for i, x in enumerate(graph.inputs)}
        constants, nodes = self.constants, []

        def operands(values: Iterable[Value]) -> list[int]:
            return [
                ~constants.setdefault(x, len(constants)) if isinstance(x, Constant) else numbers[x]
                for x in values
            ]

        for node in graph.nodes:
            attrs = {name: self._attribute(name, x) for name, x in node.attrs.items()}
            nodes.append([node.op.name, operands(node.inputs), attrs, self.source(node.source)])
            for x in node.outputs:
                numbers[x] = len(numbers)
        inputs = [
            [x.name if self.names else "", DTYPES[x.dtype], x.shape, isinstance(x, Param)]
            for x in graph.inputs
        ]
        name = graph.name if self.names else ""
        return {"name": name, "inputs": inputs, "nodes": nodes, "outputs": operands(graph.outputs)}

    def _attribute(self, name: str, x: Any) -> Any:
        if isinstance(x, tuple):
            return [self._attribute(name, part) for part in x]
        if isinstance(x, Graph):
            return self.graph(x)
        if isinstance(x, np.dtype):
            return DTYPES[x]
        if isinstance(x, Op):
            return x.name
        if callable(x):
            return self.functions(name, x)
        return x.item() if isinstance(x, np.generic) else x


def digest(graph: Graph, *, names: bool = False) -> bytes:
    """A hash of all that affects compiled code; with `names`, also of names and source lines.

    Compiled code holds no Python functions, of host calls or custom rules, so those are left out.
    """
    encoder = Encoder(lambda name, function: None, names=names)
    encoder.graph(graph)
    state = hashlib.sha256(json.dumps([encoder.graphs, list(encoder.sources)]).encode())
    # Code relies on the ranges of lengths.
    state.update(repr([integers.bounds(x) for x in graph.inputs if x.type == Type(INT64)]).encode())
    for x in encoder.constants:
        if "digest" not in x.cache:
            x.cache["digest"] = hashlib.sha256(bytes_of(x.array)).digest() + str(x.type).encode()
        state.update(x.cache["digest"])
    return state.digest()


def bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def checked(x: Any, cls: type[T]) -> T:
    require(type(x) is cls, f"{x!r:.40} is not of type {cls.__name__}")
    return x


def item(items: Sequence[T], position: Any) -> T:
    require(0 <= checked(position, int) < len(items), f"nothing has the number {position}")
    return items[position]


def decode_type(dtype: Any, shape: Any) -> Type:
    require(min(_integers(shape), default=0) >= 0, f"{shape} is not a shape")
    return Type(_DTYPES[dtype], tuple(shape))


def _integers(data: Any) -> tuple[int, ...]:
    return tuple(checked(x, int) for x in checked(data, list))


def _precision(data: Any) -> str | None:
    return {None: None, "tf32": "tf32"}[data]


def _form(data: Any) -> attention.Form:
    scale, diagonal, dtype, precision, *is_added = data
    diagonal = None if diagonal is None else checked(diagonal, int)
    return attention.Form(
        float(scale), diagonal, _DTYPES[dtype], _precision(precision), any(is_added)
    )


#: Backends write attributes into source code, so each is held to its type and none is free text.
_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("axes", "shape", "steps"), _integers),
    **dict.fromkeys(("axis", "captures", "size"), lambda x: checked(x, int)),
    **dict.fromkeys(("full", "inverse", "lower", "overhang", "unique"), lambda x: checked(x, bool)),
    "combine": lambda x: None if x is None else _COMBINERS[x],
    "dtype": _DTYPES.__getitem__,
    "form": _form,
    "precision": _precision,
    "types": lambda x: {0: ()}[len(checked(x, list))],  # Only a `print` can be saved.
    "tag": {tag: tag for tag in _DETAILS}.__getitem__,
}


class Decoder:
    """Makes graphs of data that is not trusted. A fault is a built-in exception or an `Error`."""

    def __init__(
        self, arrays: Iterable[np.ndarray], sources: Sequence[Source], functions: Functions
    ) -> None:
        self.constants, self.sources = list(map(Constant, arrays)), sources
        self.functions = functions
        self.graphs: list[Graph] = []

    def add(self, data: Any) -> Graph:
        """The next graph of the list."""

        def body(*inputs: Value) -> list[Value]:
            values = list(inputs)

            def operands(numbers: Any) -> tuple[Value, ...]:
                return tuple(item(values, n) if n >= 0 else self.constants[~n] for n in numbers)

            for op, given, attrs, source in data["nodes"]:
                attrs = {name: self._attribute(name, x) for name, x in attrs.items()}
                with at(self.source(source)):
                    values += emit(OPS[op], operands(given), attrs)
                if OPS[op] is ops.call:
                    _check_call(**attrs)
            return list(operands(data["outputs"]))

        inputs = [
            (Param if is_param else Input)(decode_type(dtype, shape), checked(name, str))
            for name, dtype, shape, is_param in data["inputs"]
        ]
        self.graphs.append(verify(build(body, inputs, checked(data["name"], str))))
        return self.graphs[-1]

    def source(self, position: Any) -> Source | None:
        return None if position is None else item(self.sources, position)

    def _attribute(self, name: str, data: Any) -> Any:
        if name in ("body", "then", "otherwise"):
            return item(self.graphs, data)
        return _ATTRIBUTES[name](data) if name in _ATTRIBUTES else self.functions(name, data)


def _check_call(body: Graph, tag: str, **details: Any) -> None:
    require(details.keys() == _DETAILS[tag], f"a call of {tag} has other attributes")
    if tag in attention.CALLS:  # Its kernel goes by the operands, whatever the body says.
        meant = build(lambda *x: attention.CALLS[tag](*x, **details), body.inputs)
        require(meant.output_types == body.output_types, f"a call of {tag} has other results")
