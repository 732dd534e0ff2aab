"""Rewriting expressions into calls of the hooks, which see what tracers alone cannot."""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from rlx.trace.syntax.liveness import is_fold, name_of, own_nodes

#: The global under which rewritten code finds the hooks, and the prefix of its own names.
HOOKS = "_rlx_"

OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.MatMult: "matmul"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in"},
}

#: The functions that draw on one iterable as they are drawn on, each with that one's position. As
#: with the `FOLDS`, the rewriter spots them by name.
LAZY: dict[Any, int] = {
    **dict.fromkeys((enumerate, itertools.accumulate), 0),
    **dict.fromkeys((map, filter, itertools.starmap, itertools.filterfalse), 1),
    **dict.fromkeys((itertools.takewhile, itertools.dropwhile), 1),
}
_LAZY_NAMES = {function.__name__: position for function, position in LAZY.items()}

#: From some items to the syntax of a container of them.
Display = Callable[[list[Any]], ast.expr]


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def hook(name: str) -> ast.expr:
    return ast.Attribute(load(HOOKS), name, ast.Load())


def call(name: str, *args: Any) -> ast.Call:
    """A call of a hook. Arguments that are not syntax are constants."""
    return ast.Call(
        hook(name), [x if isinstance(x, ast.expr) else ast.Constant(x) for x in args], []
    )


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(parameters(), body)


def _is_named(node: ast.expr) -> bool:
    """Whether `node` is a name with attributes, which may as well be looked up twice."""
    return _is_named(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


def _after(first: ast.expr, then: ast.expr) -> ast.expr:
    return ast.Subscript(ast.Tuple([first, then], ast.Load()), ast.Constant(1), ast.Load())


def _names(node: ast.AST, context: type[ast.expr_context]) -> list[ast.Name]:
    return [x for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, context)]


def _captured_targets(node: ast.ListComp | ast.GeneratorExp) -> list[str]:
    """The variables of a comprehension that a closure in it may read after their trip."""
    inner: list[Any] = [part for part in ast.walk(node) if part is not node]
    folded = [part.args[0] for part in inner if is_fold(part)]
    closures = (x for x in inner if isinstance(x, ast.Lambda | ast.GeneratorExp))
    read = {name.id for x in closures if x not in folded for name in _names(x, ast.Load)}
    return sorted(read & {name.id for x in node.generators for name in _names(x.target, ast.Store)})


def _all_of(conditions: tuple[ast.expr, ...]) -> ast.expr:
    return ast.Tuple(copy.deepcopy([*conditions]), ast.Load())


def _pair(key: ast.expr, value: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Tuple([key, value], ast.Load()), key)


def _nested(target: ast.expr) -> bool:
    return any(isinstance(x, ast.Tuple | ast.List) for x in getattr(target, "elts", ()))


def _pattern(target: ast.expr) -> tuple[Any, ...] | None:
    """How a target nests, with None for a name. One with a star is empty."""
    if not isinstance(target, ast.Tuple | ast.List):
        return None
    has_star = any(isinstance(x, ast.Starred) for x in target.elts)
    return () if has_star else tuple(map(_pattern, target.elts))


class ExpressionRewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        #: The variables that hold `UNBOUND` while they have no value. Each read checks for it.
        self.marked: frozenset[str] = frozenset()
        #: What a bare `super()` takes as `self`, which it would not find from an inner function.
        self.first_parameter = ""
        #: A lambda's variables are not in cells, so `:=` there is left to Python.
        self.in_lambda = False

    def _binding(self) -> tuple[type, ...]:
        """The kinds of expression that belong to the frame that they are written in."""
        return ast.Yield, ast.YieldFrom, ast.Await, *[ast.NamedExpr] * self.in_lambda

    def must_stay_in_frame(self, nodes: Iterable[ast.AST]) -> bool:
        """Whether moving the expressions into a lambda would change their meaning."""
        return any(isinstance(n, self._binding()) for n in own_nodes(nodes))

    def is_simple(self, node: ast.expr) -> bool:
        """Whether `node` is a comprehension whose parts can be moved into lambdas, and so roll."""
        return isinstance(node, ast.ListComp | ast.GeneratorExp) and not any(
            isinstance(part, self._binding()) or getattr(part, "is_async", 0)
            for part in ast.walk(node)
        )

    def looped(self, node: ast.expr) -> ast.expr:
        """Rewrite what a `for` runs over. A generator that only this loop sees gives its loops."""
        if isinstance(node, ast.GeneratorExp) and self.is_simple(node):
            return call("Comprehension", self.as_loops(node))
        if not isinstance(node, ast.Call):
            return self.visit(node)
        return call("temporary", self.used_up(node))

    def used_up(self, node: ast.Call, *conditions: ast.expr) -> ast.expr:
        """Rewrite a call whose result one loop uses up, if the `conditions` hold.

        A generator that `enumerate`, `map` or the like draws on can then give its loops too.
        """
        position = _LAZY_NAMES.get(name_of(node.func))
        is_plain = _is_named(node.func) and ast.Starred not in map(type, node.args)
        if position is None or not is_plain or not position < len(node.args) <= 2:
            return self.visit(node)
        inner = node.args[position]
        conditions = *conditions, call("is_lazy", self.visit(copy.deepcopy(node.func)))
        if isinstance(inner, ast.GeneratorExp):
            given = self.loops_if(inner, *conditions)
        elif isinstance(inner, ast.Call):
            given = call("temporary_if", _all_of(conditions), self.used_up(inner, *conditions))
        else:
            return self.visit(node)
        node.args[position] = ast.Constant(None)
        rewritten = self.visit(node)
        rewritten.args[position] = ast.copy_location(given, inner)
        return rewritten

    def loops_if(self, node: ast.GeneratorExp, *conditions: ast.expr) -> ast.expr:
        """Rewrite a generator expression, which gives its loops if the `conditions` hold."""
        if not self.is_simple(node):
            return self.visit(node)
        both = self.as_loops(copy.deepcopy(node)), thunk(self.visit(node))
        return call("loops_if", _all_of(conditions), *both)

    def unpacked(self, target: ast.expr, value: ast.expr) -> ast.expr:
        """`value`, about to be assigned to `target`."""
        if not isinstance(target, ast.Tuple | ast.List):
            return value
        star = next((i for i, x in enumerate(target.elts) if isinstance(x, ast.Starred)), None)
        if star is None:
            value = call("of_length", value, len(target.elts))
        elif not _nested(target):
            return call("around_star", value, star, len(target.elts) - star - 1)
        return (
            call("unpacked", value, _pattern(target))
            if _nested(target)
            else call("iterable", value)
        )

    def owner(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression whose value is about to be changed, as `a[i]` in `a[i].x = 0`."""
        if not isinstance(node, ast.Subscript):
            return self.visit(node)
        return ast.copy_location(call("owner", *self.target(node, self.owner).args), node)

    def visit(self, node: ast.AST) -> Any:
        new = super().visit(node)
        return ast.copy_location(new, node) if isinstance(new, ast.expr) else new

    def condition(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so that `and` and `or` give booleans."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node, self.condition)
        return ast.copy_location(call("boolean", self.visit(node)), node)

    def _short_circuit(self, node: ast.BoolOp, rewrite: Any) -> ast.expr:
        if self.must_stay_in_frame(node.values[1:]):
            return ast.BoolOp(node.op, list(map(rewrite, node.values)))
        *firsts, chain = map(rewrite, node.values)
        for first in reversed(firsts):
            name = "and_" if isinstance(node.op, ast.And) else "or_"
            chain = ast.copy_location(call(name, first, thunk(chain)), node)
        return chain

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._short_circuit(node, self.visit)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if self.must_stay_in_frame([node.body, node.orelse]):
            return self.generic_visit(node)
        return call(
            "if_",
            self.condition(node.test),
            thunk(self.visit(node.body)),
            thunk(self.visit(node.orelse)),
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return call("not_", self.condition(node.operand))
        return call("operate", OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return call(
            "operate", OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right)
        )

    def visit_Compare(self, node: ast.Compare) -> Any:
        if self.must_stay_in_frame(node.comparators[1:]):
            return self.generic_visit(node)
        names = tuple(OPERATORS[type(op)] for op in node.ops)
        left, right, *rest = map(self.visit, [node.left, *node.comparators])
        return call("compare", names, left, right, *map(thunk, rest))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.marked and isinstance(node.ctx, ast.Load):
            return call("bound", node, node.id)
        return node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        if self.in_lambda:
            return self.generic_visit(node)
        return call("assign", thunk(load(node.target.id)), self.visit(node.value))

    def attribute_name(self, name: str) -> Any:
        """Python mangles a private name only where it is written as an attribute."""
        return ast.Attribute(hook("spelling"), name, ast.Load()) if name.startswith("__") else name

    def target(self, node: ast.Attribute | ast.Subscript, rewrite: Any) -> ast.Call:
        """A call that makes an object whose `value` property stands for the attribute or item."""
        if isinstance(node, ast.Attribute):
            return call("Attribute", rewrite(node.value), self.attribute_name(node.attr))
        key = ast.Subscript(hook("key"), self.visit(node.slice), ast.Load())
        return call("Item", rewrite(node.value), key)

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> ast.expr:
        if not isinstance(node.ctx, ast.Load):
            target = ast.copy_location(self.target(node, self.owner), node)
            return ast.Attribute(target, "value", node.ctx)
        name = "attribute" if isinstance(node, ast.Attribute) else "item"
        return call(name, *self.target(node, self.visit).args)

    visit_Subscript = visit_Attribute

    def visit_Call(self, node: ast.Call) -> ast.expr:
        function = node.func
        if isinstance(function, ast.Name) and function.id == "super" and not node.args:
            return ast.Call(function, [load("__class__"), load(self.first_parameter)], [])
        args, is_method = (
            node.args,
            getattr(function, "attr", "extend") not in ("extend", "fromiter"),
        )
        first: list[ast.expr] = []
        starred = "starred_" * any(isinstance(x, ast.Starred) for x in args)
        if (
            is_fold(node)
            and not starred
            and isinstance(args[0], ast.GeneratorExp)
            and self.is_simple(args[0])
        ):
            loops, native = self.as_loops(copy.deepcopy(args[0])), thunk(self.visit(args[0]))
            callee, args = call("folding", self.visit(function), loops, native), args[1:]
        elif is_fold(node) and not starred and isinstance(args[0], ast.Call) and not is_method:
            inner = args[0].func
            is_lazy = _is_named(inner) and name_of(inner) in _LAZY_NAMES
            makers = [self.visit(copy.deepcopy(inner))] if is_lazy else []
            if _is_named(function) and len(args) == 1:
                uses_up = call("uses_up", self.visit(copy.deepcopy(function)))
                first, args = [self.used_up(args[0], uses_up)], []
            callee = call("consuming", self.visit(function), *makers)
        elif isinstance(function, ast.Attribute):
            callee = call(f"{starred}method", *self.target(function, self.owner).args)
        else:
            callee = call(f"{starred}callee", self.visit(function))
        given = [*first, *map(self._argument, args)]
        return ast.Call(callee, given, [*map(self.visit, node.keywords)])

    def _argument(self, node: ast.expr) -> ast.expr:
        if not isinstance(node, ast.Starred):
            return self.visit(node)
        items = ast.copy_location(call("arguments", self.looped(node.value)), node)
        return ast.copy_location(ast.Starred(items, node.ctx), node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        is_call = isinstance(node.value, ast.Call)
        self.generic_visit(node)
        if is_call and isinstance(node.value, ast.Call):
            node.value.func = call("dropping", node.value.func)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        inner = self.visit(node.value)
        return ast.Starred(
            call("iterable", inner) if isinstance(node.ctx, ast.Load) else inner, node.ctx
        )

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.expr:
        return ast.YieldFrom(call("iterable", self.visit(node.value)))

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        node.context_expr = call("manager", node.context_expr)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.target, ast.Tuple | ast.List):
            node.iter = call("unpacked_items", node.iter, _nested(node.target))
        else:
            node.iter = call("iterable", node.iter)
        node.ifs = [call("boolean", test) for test in node.ifs]
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.keyword:
        value = self.visit(node.value)
        return ast.keyword(node.arg, value if node.arg else call("keywords", value))

    def _made(self, node: ast.expr) -> ast.expr:
        return call("made", self.generic_visit(node))

    visit_GeneratorExp = _made

    def visit_List(self, node: ast.List) -> Any:
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        if any(isinstance(x, ast.Starred) for x in node.elts):
            return self._spread(node.elts, lambda items: ast.List(items, ast.Load()))
        return self._made(node)

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        kinds = set(map(type, node.elts))
        if isinstance(node.ctx, ast.Load) and ast.Starred in kinds and ast.Slice not in kinds:
            return self._spread(node.elts, lambda items: ast.Tuple(items, ast.Load()))
        return self.generic_visit(node)

    def visit_Dict(self, node: ast.Dict | ast.Set) -> Any:
        """A display whose keys may be traced is filled in key by key."""
        is_set = isinstance(node, ast.Set)
        keys: list[Any] = node.elts if isinstance(node, ast.Set) else node.keys
        if all(isinstance(key, ast.Constant) for key in keys):
            return self._made(node)
        items = keys
        if isinstance(node, ast.Dict):
            pairs = zip(keys, node.values)
            items = [_pair(key, x) if key else ast.Starred(x, ast.Load()) for key, x in pairs]
        if not any(isinstance(x, ast.Starred) for x in items):
            return call("keyed", is_set, ast.Tuple(list(map(self.visit, items)), ast.Load()))
        if is_set:
            # Joining sets would change the order in which their items are added.
            return self._spread(items, ast.Set, lambda run: ast.Tuple(run, ast.Load()))
        return self._spread(
            items, lambda pairs: ast.Dict(*([x.elts[i] for x in pairs] for i in (0, 1)))
        )

    def _spread(
        self, items: list[ast.expr], display: Display, listed: Display | None = None
    ) -> Any:
        """A display with `*` or `**`, as an empty one that takes in each part in turn."""
        whole = self.visit(display([]))
        for is_starred, run in itertools.groupby(items, lambda x: isinstance(x, ast.Starred)):
            for part in [x.value for x in run] if is_starred else [(listed or display)([*run])]:  # type: ignore[attr-defined]
                if isinstance(part, ast.GeneratorExp) and self.is_simple(part):
                    part = ast.copy_location(ast.ListComp(part.elt, part.generators), part)
                whole = call("spread", whole, self.visit(part))
        return whole

    visit_Set = visit_Dict

    def visit_DictComp(self, node: ast.DictComp | ast.SetComp) -> Any:
        item = node.elt if isinstance(node, ast.SetComp) else _pair(node.key, node.value)
        items = ast.copy_location(ast.GeneratorExp(item, node.generators), node)
        if not self.is_simple(items):
            return self._made(node)
        return call("keyed", isinstance(node, ast.SetComp), self.looped(items))

    visit_SetComp = visit_DictComp

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        return call("collected", self.as_loops(node)) if self.is_simple(node) else self._made(node)

    def as_loops(self, node: ast.ListComp | ast.GeneratorExp) -> ast.expr:
        """A function that calls its argument on each item of a comprehension."""
        visit, item = f"{HOOKS}visit", f"{HOOKS}item"
        shared, first = _captured_targets(node), node.generators[0]
        outermost = self.looped(first.iter)
        body: ast.expr = ast.Call(load(visit), [self.visit(node.elt)], [])
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                body = call("if_", self.condition(test), thunk(body), thunk(ast.Constant(None)))
            for name in (x for x in _names(clause.target, ast.Store) if x.id in shared):
                variable, name.id = thunk(load(name.id)), f"{HOOKS}new_{name.id}"
                body = _after(call("assign", variable, load(name.id)), body)
            # A lambda cannot unpack its argument, but a comprehension of one item can.
            unpacked = self.unpacked(clause.target, load(item))
            once = ast.comprehension(
                self.visit(clause.target), ast.Tuple([unpacked], ast.Load()), [], 0
            )
            bound = ast.Subscript(ast.ListComp(body, [once]), ast.Constant(0), ast.Load())
            items = load(item) if shared else outermost
            items = items if clause is first else self.looped(clause.iter)
            body = call("each", items, ast.Lambda(parameters(item), bound))
        if shared:  # As in Python, the closures of all trips see one variable.
            cells = call("new_variables", thunk(ast.Tuple([*map(load, shared)], ast.Load())))
            scope = ast.Lambda(parameters(item, *shared), _after(cells, body))
            body = ast.Call(scope, [outermost, *(hook("UNBOUND") for _ in shared)], [])
        return ast.Lambda(parameters(visit), body)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return call("joined", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return call("formatted", self.visit(node.value), node.conversion, spec)
