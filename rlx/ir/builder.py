"""Building graphs: calling an op appends a node to the innermost open scope."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rlx.errors import Source, TraceError, user_source
from rlx.ir.graph import Constant, Graph, Input, Node, Value
from rlx.ir.types import Type

if TYPE_CHECKING:
    from rlx.ir.op import Op

#: The effort of a loop over constants: it can be evaluated, but only if there is no other way.
LOOP_EFFORT = 1e18


class _Context(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.sources: list[Source | None] = []


_context = _Context()


class Scope:
    """A graph under construction.

    Nodes may use the values of enclosing scopes; `close` turns those into extra inputs. A scope
    can be entered again until then. Equal nodes are emitted once, which is all there is to CSE.
    """

    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self.is_open = False
        #: Offered `(op, inputs, attrs)` before each node is made; results that it gives stand in.
        self.rewriter: Callable[..., tuple[Value, ...] | None] | None = None
        if _context.scopes and not isinstance(self, _Root):
            self.rewriter = _context.scopes[-1].rewriter
        self._emitted: dict[tuple[Any, ...], Node] = {}
        self._depths: list[tuple[int, int]] = []

    def __enter__(self) -> Scope:
        self._depths.append((len(_context.scopes), len(_context.sources)))
        _context.scopes.append(self)
        self.is_open = True
        return self

    def __exit__(self, *exception: object) -> None:
        # By depth, as Ctrl-C may have cut short the exit of something inside.
        scopes, sources = self._depths.pop()
        del _context.scopes[scopes:], _context.sources[sources:]
        self.is_open = bool(self._depths)

    def input(self, type: Type, name: str = "", kind: type[Input] = Input) -> Input:
        self.inputs.append(kind(type, name, self))
        return self.inputs[-1]

    def input_like(self, x: Input) -> Input:
        """An input with the name and the range of `x`, and a `Param` if that is one."""
        _pass_on_range(x, new := self.input(x.type, x.name, type(x)))
        return new

    def truncate(self, count: int) -> None:
        """Forget all but the first `count` nodes."""
        for node in self.nodes[count:]:
            self._emitted.pop(_key(node.op, node.inputs, node.attrs), None)
        del self.nodes[count:]

    def captures(self, outputs: Iterable[Value]) -> list[Value]:
        """The values of enclosing scopes that the nodes or `outputs` use."""
        used = dict.fromkeys([*(x for node in self.nodes for x in node.inputs), *outputs])
        return [x for x in used if x.scope is not self and not isinstance(x, Constant)]

    def close(
        self, outputs: Sequence[Value], captures: Sequence[Value] = (), name: str = ""
    ) -> Graph:
        """The finished graph. Its inputs are the scope's own, then one for each of `captures`."""
        inner: dict[Value, Value] = {x: self.input(x.type) for x in captures}
        for outer, x in inner.items():
            _pass_on_range(outer, x)
        if inner:
            for node in self.nodes:
                node.inputs = tuple(inner.get(x, x) for x in node.inputs)
                for x in node.outputs:
                    x.cache.pop("affine", None)  # Its terms may be values that are now outside.
        self._emitted.clear()
        results = tuple(inner.get(x, x) for x in outputs)
        return Graph(tuple(self.inputs), tuple(self.nodes), results, name)


def _pass_on_range(old: Value, new: Value) -> None:
    """What `integers` knows of a length or a count stays known in the input that stands for it."""
    if "bounds" in old.cache:
        new.cache["bounds"] = old.cache["bounds"]


def current_scope() -> Scope:
    if not _context.scopes:
        raise leak_error()
    return _context.scopes[-1]


def leak_error() -> TraceError:
    return TraceError(
        "A traced value is used outside the function, branch or loop that computed it.",
        hint="Return the value, or keep it in a variable, attribute, list or dict. A "
        "GraphBuilder's values stay in that builder, and reach compiled functions by `b.call`.",
    )


class at:
    """Attribute the nodes emitted inside to `source`, not to the user line that is running."""

    def __init__(self, source: Source | None) -> None:
        self._source, self._depth = source, len(_context.sources)

    def __enter__(self) -> None:
        _context.sources.append(self._source)

    def __exit__(self, *exception: object) -> None:
        del _context.sources[self._depth :]


def abandon() -> None:
    """Forget whatever this thread was building, after a Ctrl-C that may have skipped an exit."""
    _context.scopes.clear()
    _context.sources.clear()


def _key(op: Op, inputs: tuple[Value, ...], attrs: dict[str, Any]) -> tuple[Any, ...]:
    return op, inputs, *sorted(attrs.items())


def emit(op: Op, inputs: tuple[Value, ...], attrs: dict[str, Any]) -> tuple[Value, ...]:
    scope = current_scope()
    effort, scalar = 0.0, True
    for x in inputs:
        if x.scope is not None and not x.scope.is_open:
            raise leak_error()
        effort = max(effort, x.effort)
        scalar = scalar and not x.type.shape
    key = _key(op, inputs, attrs)
    # Sharing an array with an enclosing scope would keep it in memory; sharing a scalar is free.
    for visible in _context.scopes if scalar and op.pointwise else (scope,):
        if (node := visible._emitted.get(key)) and (visible is scope or _encloses(visible)):
            return node.outputs
    if scope.rewriter and (results := scope.rewriter(op, inputs, attrs)) is not None:
        return results
    types = op.infer(*(x.type for x in inputs), **attrs)
    node = Node(op, inputs, attrs, _context.sources[-1] if _context.sources else user_source())
    if node.subgraphs:
        effort = max(effort, LOOP_EFFORT)
    if op.effectful:
        effort = math.inf
    node.outputs = tuple(Value(type, node, scope, max(effort, type.size)) for type in types)
    scope.nodes.append(node)
    if not node.has_effects:
        scope._emitted[key] = node
    return node.outputs


class _Root(Scope):
    """A scope that must use nothing from the scopes open around it."""


def _encloses(scope: Scope) -> bool:
    inside = _context.scopes[_context.scopes.index(scope) + 1 :]
    return not any(isinstance(other, _Root) for other in inside)


def root_scope() -> Scope:
    """A scope for a graph that stands alone, whatever else is being built."""
    return _Root()


def build(
    function: Callable[..., Sequence[Value]], inputs: Sequence[Type | Input], name: str = ""
) -> Graph:
    """The graph of `function`, which may use only its arguments and constants.

    An `Input` among `inputs` passes on its name, its range, and whether it is a `Param`.
    """
    with root_scope() as scope:
        arguments = [
            scope.input_like(x) if isinstance(x, Input) else scope.input(x) for x in inputs
        ]
        outputs = function(*arguments)
    if scope.captures(outputs):
        raise leak_error()
    return scope.close(outputs, name=name)


def copy_node(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    return emit(node.op, tuple(inputs), node.attrs)


def inline(
    graph: Graph,
    arguments: Sequence[Value],
    visit: Callable[[Node, Sequence[Value]], Sequence[Value]] = copy_node,
) -> list[Value]:
    """Emit `graph` into the current scope, each node as `visit(node, its new inputs)` does."""
    values: dict[Value, Value] = dict(zip(graph.inputs, arguments, strict=True))
    for node in graph.nodes:
        with at(node.source):
            results = visit(node, [values.get(x, x) for x in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
    return [values.get(x, x) for x in graph.outputs]
