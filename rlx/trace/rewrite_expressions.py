"""Rewriting expressions into calls of the hooks, which see what tracers alone cannot."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable
from typing import Any

from rlx.trace.liveness import own_nodes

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
#: The built-in functions that consume a generator at once.
FOLDS = {f.__name__: f for f in (sum, min, max, any, all, list, sorted, next)}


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


def must_stay_in_frame(nodes: Iterable[ast.AST]) -> bool:
    """Whether moving the expressions into a lambda would change their meaning."""
    return any(
        isinstance(n, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await)
        for n in own_nodes(nodes)
    )


def _is_simple(node: ast.ListComp | ast.GeneratorExp) -> bool:
    """Whether nothing in a comprehension can outlive its trip, or bind a name outside it."""
    lasting = (ast.Lambda, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
    inner = [part for part in ast.walk(node) if part is not node]
    folded = [
        c.args[0]
        for c in inner
        if isinstance(c, ast.Call) and getattr(c.func, "id", "") in FOLDS and c.args
    ]
    return not any(
        isinstance(part, lasting)
        or getattr(part, "is_async", 0)
        or (isinstance(part, ast.GeneratorExp) and part not in folded)
        for part in inner
    )


class ExpressionRewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        #: Variables that hold a marker, and not nothing, while they are unbound.
        self.marked: frozenset[str] = frozenset()
        self.first_parameter = ""

    def visit(self, node: ast.AST) -> Any:
        new = super().visit(node)
        return ast.copy_location(new, node) if isinstance(new, ast.expr) else new

    def condition(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so that `and` and `or` give booleans."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node, self.condition)
        return ast.copy_location(call("boolean", self.visit(node)), node)

    def _short_circuit(self, node: ast.BoolOp, rewrite: Any) -> ast.expr:
        if must_stay_in_frame(node.values[1:]):
            return ast.BoolOp(node.op, list(map(rewrite, node.values)))
        *firsts, chain = map(rewrite, node.values)
        for first in reversed(firsts):
            name = "and_" if isinstance(node.op, ast.And) else "or_"
            chain = ast.copy_location(call(name, first, thunk(chain)), node)
        return chain

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._short_circuit(node, self.visit)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if must_stay_in_frame([node.body, node.orelse]):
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
        if must_stay_in_frame(node.comparators[1:]):
            return self.generic_visit(node)
        names = tuple(OPERATORS[type(op)] for op in node.ops)
        left, right, *rest = map(self.visit, [node.left, *node.comparators])
        return call("compare", names, left, right, *map(thunk, rest))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.marked and isinstance(node.ctx, ast.Load):
            return call("bound", node, node.id)
        return node

    def attribute_name(self, name: str) -> Any:
        """Python mangles a private name only where it is written as an attribute."""
        return ast.Attribute(hook("spelling"), name, ast.Load()) if name.startswith("__") else name

    def target(self, node: ast.Attribute | ast.Subscript) -> ast.expr:
        """An object whose `value` is the attribute or the item."""
        if isinstance(node, ast.Attribute):
            return call("Attribute", self.visit(node.value), self.attribute_name(node.attr))
        return call(
            "Item",
            self.visit(node.value),
            ast.Subscript(hook("key"), self.visit(node.slice), ast.Load()),
        )

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> ast.expr:
        target: Any = ast.copy_location(self.target(node), node)
        if not isinstance(node.ctx, ast.Load):
            return ast.Attribute(target, "value", node.ctx)
        return call("attribute" if isinstance(node, ast.Attribute) else "item", *target.args)

    visit_Subscript = visit_Attribute

    def visit_Call(self, node: ast.Call) -> ast.expr:
        function = node.func
        if isinstance(function, ast.Name) and function.id == "super" and not node.args:
            return ast.Call(function, [load("__class__"), load(self.first_parameter)], [])
        folds = isinstance(function, ast.Name) and function.id in FOLDS
        if (
            folds
            and node.args
            and isinstance(first := node.args[0], ast.GeneratorExp)
            and _is_simple(first)
        ):
            loops, native = self.as_loops(copy.deepcopy(first)), thunk(self.visit(first))
            args = [call("folding", function, loops, native), *map(self.visit, node.args[1:])]
            return ast.Call(call("callee", function), args, list(map(self.visit, node.keywords)))
        if isinstance(function, ast.Attribute):
            callee = call("method", self.visit(function.value), self.attribute_name(function.attr))
        else:
            callee = call("callee", self.visit(function))
        return ast.Call(
            callee, list(map(self.visit, node.args)), list(map(self.visit, node.keywords))
        )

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
        node.iter = call("iterable", node.iter)
        node.ifs = [call("boolean", test) for test in node.ifs]
        return node

    def visit_List(self, node: Any) -> Any:
        self.generic_visit(node)
        return (
            call("made", node) if isinstance(getattr(node, "ctx", ast.Load()), ast.Load) else node
        )

    visit_Dict = visit_Set = visit_DictComp = visit_SetComp = visit_GeneratorExp = visit_List

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        return call("collected", self.as_loops(node)) if _is_simple(node) else self.visit_List(node)

    def as_loops(self, node: ast.ListComp | ast.GeneratorExp) -> ast.expr:
        """A function that calls its argument on each item of a comprehension."""
        visit, item = f"{HOOKS}visit", f"{HOOKS}item"
        body: ast.expr = ast.Call(load(visit), [self.visit(node.elt)], [])
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                body = call("if_", self.condition(test), thunk(body), thunk(ast.Constant(None)))
            # A lambda cannot unpack its argument, but a comprehension of one item can.
            unpacked = (
                load(item) if isinstance(clause.target, ast.Name) else call("iterable", load(item))
            )
            once = ast.comprehension(
                self.visit(clause.target), ast.Tuple([unpacked], ast.Load()), [], 0
            )
            bound = ast.Subscript(ast.ListComp(body, [once]), ast.Constant(0), ast.Load())
            body = call("each", self.visit(clause.iter), ast.Lambda(parameters(item), bound))
        return ast.Lambda(parameters(visit), body)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return call("joined", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return call("formatted", self.visit(node.value), node.conversion, spec)
