"""Which names a piece of syntax binds and reads, and which are still needed after a statement."""

from __future__ import annotations

import ast
import collections
import math
import statistics
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)
_SMALL_SCOPES = (*_COMPREHENSIONS, ast.Lambda)
Names = frozenset[str]
#: The functions of `statistics` that first make a list of their data.
STATISTICS = tuple(
    getattr(statistics, name)
    for name in "mean fmean geometric_mean median mode stdev pstdev variance pvariance".split()
)
#: The functions that use up a generator at once, so that its loops can roll. The rewriter spots
#: their calls by name, and the hook checks that the name does mean one of them.
FOLDS: tuple[Any, ...] = (
    sum,
    min,
    max,
    any,
    all,
    list,
    tuple,
    sorted,
    next,
    math.prod,
    math.fsum,
    collections.deque,
    dict,
    set,
    frozenset,
    collections.Counter,
    collections.OrderedDict,
    np.fromiter,
    *STATISTICS,
)
_FOLD_NAMES = {f.__name__ for f in FOLDS} | {"extend"}


def name_of(function: ast.expr) -> str:
    """The last word of `sum` or of `np.sum`. It is empty for any other kind of expression."""
    return getattr(function, "id", getattr(function, "attr", ""))


def is_fold(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and bool(node.args) and name_of(node.func) in _FOLD_NAMES


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """`nodes` and all below them, without entering functions, classes or comprehension targets."""
    pending = [*nodes][::-1]
    while pending:
        yield (node := pending.pop())
        pending += _own_children(node)[::-1]


def _own_children(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.comprehension):
        return [node.iter, *node.ifs]
    return [] if isinstance(node, SCOPES) else [*ast.iter_child_nodes(node)]


def bound_names(nodes: Iterable[ast.AST]) -> Names:
    return Names().union(*(_summary(node).bound for node in nodes))


def yields(*nodes: ast.AST) -> bool:
    return any(_summary(node).yields for node in nodes)


class _Summary(NamedTuple):
    bound: Names
    yields: bool


#: Each level of a nest asks about all that is inside it, so statements keep their answers.
_summaries: weakref.WeakKeyDictionary[ast.AST, _Summary] = weakref.WeakKeyDictionary()


def _summary(node: ast.AST) -> _Summary:
    if node in _summaries:
        return _summaries[node]
    if isinstance(node, ast.Name):
        name = None if isinstance(node.ctx, ast.Load) else node.id
    elif isinstance(node, ast.alias):
        name = node.asname or node.name.partition(".")[0]
    else:
        name = getattr(node, "name", None)
    parts = [*map(_summary, _own_children(node))]
    found = _Summary(
        Names([name] if name else []).union(*(x.bound for x in parts)),
        isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) or any(x.yields for x in parts),
    )
    if isinstance(node, ast.stmt):
        _summaries[node] = found
    return found


def read_names(nodes: Iterable[ast.AST | None]) -> Names:
    """But for the variables of comprehensions and lambdas, which hide those of the same names."""
    names, pending = set[str](), [node for node in nodes if node]
    for node in pending:
        if isinstance(node, _SMALL_SCOPES):
            outside = node.args if isinstance(node, ast.Lambda) else node.generators[0].iter
            inside = read_names(ast.iter_child_nodes(node)) - _own_names(node)
            names |= read_names([outside]) | inside
            continue
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        pending += ast.iter_child_nodes(node)
    return frozenset(names)


def captured_names(body: Iterable[ast.AST]) -> Names:
    """The names that code which runs later may read: inner functions, and generators.

    Those that `sum`, `sorted` and the like are given do not outlast that call.
    """
    nodes = list(own_nodes(body))
    folds: list[Any] = [x for x in nodes if is_fold(x) and isinstance(x.func, ast.Name)]  # type: ignore[attr-defined]
    used_up: set[ast.AST] = {x.args[0] for x in folds if isinstance(x.args[0], ast.GeneratorExp)}
    keys = (y.value for x in folds for y in x.keywords if y.arg == "key")
    used_up |= {x for x in keys if isinstance(x, ast.Lambda) and not captured_names([x.body])}
    later = (x for x in nodes if isinstance(x, (*SCOPES, ast.GeneratorExp)))
    return Names().union(*(read_names([x]) - _own_names(x) for x in later if x not in used_up))


def _own_names(scope: ast.AST) -> Names:
    """The parameters of a function, or the variables of a comprehension."""
    if isinstance(scope, _COMPREHENSIONS):
        return bound_names(x.target for x in scope.generators)
    parameters = ast.iter_child_nodes(scope.args) if hasattr(scope, "args") else ()
    return Names(x.arg for x in parameters if isinstance(x, ast.arg))


class Live(NamedTuple):
    """The names that may be read after each way out of a statement."""

    through: Names
    broken: Names
    continued: Names
    returned: Names

    def adding(self, names: Names) -> Live:
        return Live(*(live | names for live in self))


class Liveness:
    """Which variables are *live*, that is, may yet be read. Only those are merged or carried."""

    def __init__(self, body: list[ast.stmt]) -> None:
        #: Inner functions may read these at any time.
        self.always = captured_names(body)
        self.after: dict[ast.AST, Live] = {}
        #: For each loop, the names that may be read after a trip.
        self.between_trips: dict[ast.AST, Names] = {}
        self._read_by_trip: dict[ast.AST, Names] = {}
        self.before(body, Live(*[self.always] * 4))

    def before(self, block: list[ast.stmt], live: Live) -> Names:
        """The names that are live before `block`, given those that are live after it."""
        for statement in reversed(block):
            self.after[statement] = live
            # Any statement may raise, so what is live after a `return` is live everywhere.
            live = live._replace(through=self._before(statement, live) | live.returned)
        return live.through

    def _before(self, node: ast.stmt, live: Live) -> Names:
        match node:
            case ast.Break():
                return live.broken
            case ast.Continue():
                return live.continued
            case ast.Return() | ast.Raise():
                return read_names([node])
            case ast.If():
                return (
                    read_names([node.test])
                    | self.before(node.body, live)
                    | self.before(node.orelse, live)
                )
            case ast.While() | ast.For():
                return self._loop(node, live)
            case ast.With():
                return read_names(node.items) | self.before(node.body, live)
            case ast.Try():
                live = (
                    live.adding(self.before(node.finalbody, live.adding(Names().union(*live))))
                    if node.finalbody
                    else live
                )
                handled = Names().union(
                    *(self.before(h.body, live) | read_names([h.type]) for h in node.handlers)
                )
                inside = live._replace(through=self.before(node.orelse, live))
                return self.before(node.body, inside.adding(handled))
            case ast.Assign():
                return (live.through - _certainly_bound(node.targets)) | read_names([node])
            case ast.FunctionDef():
                return (live.through - {node.name}) | read_names([node])
        return live.through | read_names([node])

    def _loop(self, node: ast.While | ast.For, live: Live) -> Names:
        header = [node.test] if isinstance(node, ast.While) else [node.target]
        if node not in self._read_by_trip:
            reads = self.before(node.body, Live(*[Names()] * 4))
            self._read_by_trip[node] = reads - _certainly_bound(header)
        head = live.through | self.before(node.orelse, live) | read_names(header)
        head |= self._read_by_trip[node] | live.returned
        self.before(node.body, Live(head, live.through, head, live.returned))
        self.between_trips[node] = head
        return head | (read_names([node.iter]) if isinstance(node, ast.For) else Names())


def _certainly_bound(targets: Iterable[ast.expr]) -> Names:
    return bound_names(
        t for t in targets if not any(isinstance(n, ast.NamedExpr) for n in ast.walk(t))
    )
