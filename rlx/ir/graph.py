"""Values, nodes and graphs: pure, typed SSA."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rlx.errors import Source
from rlx.ir.types import Shape, Type

if TYPE_CHECKING:
    from rlx.ir.builder import Scope
    from rlx.ir.op import Op

#: Every op, by name.
OPS: dict[str, Op] = {}


def _operator(name: str, *, reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda a, b: OPS[name](b, a) if reflected else OPS[name](a, b)


class Value:
    """An array in a graph. Values compare by identity; the other operators emit nodes."""

    __slots__ = ("cache", "effort", "node", "scope", "type")
    __array_ufunc__ = None

    def __init__(self, type: Type, node: Node | None, scope: Scope | None, effort: float) -> None:
        self.type, self.node, self.scope = type, node, scope
        #: The largest array on the way here from constants; infinite if an input takes part.
        self.effort = effort
        #: What analyses have found out about this value.
        self.cache: dict[str, Any] = {}

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()

    @property
    def attrs(self) -> dict[str, Any]:
        return self.node.attrs if self.node else {}

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else type(self).__name__} {self.type}>"

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__ = _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("left_shift"), _operator("right_shift")
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)

    def __matmul__(self, other: Value) -> Value:
        return OPS["matmul"](self, other, dtype=self.dtype, precision=None)

    def __neg__(self) -> Value:
        return OPS["negative"](self)

    def __invert__(self) -> Value:
        return OPS["invert"](self)


class Input(Value):
    """A value that the caller, or the enclosing node, supplies."""

    __slots__ = ("name",)

    def __init__(self, type: Type, name: str = "", scope: Scope | None = None) -> None:
        super().__init__(type, None, scope, math.inf)
        self.name = name


class Param(Input):
    """An input that seldom changes between calls, such as a weight."""

    __slots__ = ()


class Constant(Value):
    """A fixed array. It belongs to no graph, so any graph or subgraph may use it."""

    __slots__ = ("array",)

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(Type(array.dtype, array.shape), None, None, 0)
        array.flags.writeable = False
        self.array = array


class Unspecified(Constant):
    """A zero that no result depends on, such as padding. A backend need not store it."""

    __slots__ = ()


def constant(data: Any, dtype: Any = None) -> Constant:
    """A copy of `data` as a constant. Equal scalars are one object, so equal nodes can merge."""
    with np.errstate(over="ignore"):
        array = np.array(data, dtype, order="C")
    return Constant(array) if array.ndim else _scalar(array.dtype, array.tobytes())


@functools.lru_cache(maxsize=1 << 16, typed=True)
def _scalar(dtype: np.dtype, data: bytes) -> Constant:
    return Constant(np.frombuffer(data, dtype).reshape(()))


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One application of an op."""

    op: Op
    inputs: tuple[Value, ...]
    attrs: dict[str, Any]
    source: Source | None
    outputs: tuple[Value, ...] = ()

    @property
    def subgraphs(self) -> dict[str, Graph]:
        return {name: attr for name, attr in self.attrs.items() if isinstance(attr, Graph)}

    @property
    def has_effects(self) -> bool:
        """Whether the node must run, once and in order, even if nothing uses its results."""
        return self.op.effectful or any(graph.has_effects for graph in self.subgraphs.values())


@dataclass(frozen=True, eq=False)
class Graph:
    """A closed function: its nodes, in order, use only its inputs, constants and earlier nodes."""

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    name: str = ""

    @property
    def input_types(self) -> tuple[Type, ...]:
        return tuple(value.type for value in self.inputs)

    @property
    def output_types(self) -> tuple[Type, ...]:
        return tuple(value.type for value in self.outputs)

    @functools.cached_property
    def has_effects(self) -> bool:
        return any(node.has_effects for node in self.nodes)

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs.values():
                yield from subgraph.walk()

    def op_counts(self) -> Counter[str]:
        """How often each op occurs, subgraphs included."""
        return Counter(node.op.name for node in self.walk())

    def __repr__(self) -> str:
        from rlx.ir.printer import format_graph

        return format_graph(self)
