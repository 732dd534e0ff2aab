"""Statements that are easier to trace as others: `match` as `if`, and a generator as its loops."""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from rlx.trace.syntax.expressions import HOOKS, parameters
from rlx.trace.syntax.liveness import own_nodes, yields


def parsed(source: str, like: ast.AST) -> Any:
    """The statements of `source`, at the place of `like`."""
    module = ast.parse(source)
    for node in ast.walk(module):
        ast.copy_location(node, like)
    return module.body


class _OwnStatements(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = visit_FunctionDef


class WithoutMatch(_OwnStatements):
    def __init__(self, names: Iterator[str]) -> None:
        self.names = names

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        self.generic_visit(node)
        subject = next(self.names)
        chain: list[ast.stmt] = []
        for case in reversed(node.cases):
            test, captures = _pattern(case.pattern, subject)
            tests = [test, *(f"(({name} := {part}),)" for name, part in captures.items())]
            (branch,) = parsed(f"if {' and '.join(tests)} and True: pass", case.pattern)
            branch.test.values[-1] = case.guard or branch.test.values[-1]
            branch.body, branch.orelse, chain = case.body, chain, [branch]
        (start,) = parsed(f"{subject} = None", node.subject)
        start.value = node.subject
        return [start, *chain]


def _pattern(node: ast.pattern, x: str) -> tuple[str, dict[str, str]]:
    """The test of whether the expression `x` matches, and an expression for each name bound."""
    parts: list[tuple[str, ast.pattern, str]] = []
    captures: dict[str, str] = {}
    match node:
        case ast.MatchValue(value):
            test = f"{x} == {ast.unparse(value)}"
        case ast.MatchSingleton(value):
            test = f"{x} is {value}"
        case ast.MatchAs(name=name) | ast.MatchStar(name=name):
            inner = getattr(node, "pattern", None)
            test, captures = _pattern(inner, x) if inner else ("True", {})
            captures |= {name: x} if name else {}
        case ast.MatchOr(patterns):
            options = [_pattern(pattern, x) for pattern in patterns]
            test = " or ".join(test for test, _ in options)
            for name, last in options[-1][1].items():
                earlier = (f"{found[name]} if {test} else " for test, found in options[:-1])
                captures[name] = f"({''.join(earlier)}{last})"
        case ast.MatchSequence(patterns):
            size = len(patterns)
            star = next((i for i, p in enumerate(patterns) if isinstance(p, ast.MatchStar)), size)
            test = f"{HOOKS}.is_sequence({x}, {size - (star < size)}, {star < size})"
            rest = f"{HOOKS}.builtins.list({x})[{star}:{star + 1 - size or ''}]"
            for i, pattern in enumerate(patterns):
                part = rest if i == star else f"{x}[{i if i < star else i - size}]"
                parts.append(("True", pattern, part))
        case ast.MatchMapping(keys, patterns, rest):
            test, names = f"{HOOKS}.is_mapping({x})", list(map(ast.unparse, keys))
            parts = [(f"{key} in {x}", p, f"{x}[{key}]") for key, p in zip(names, patterns)]
            captures = {rest: f"{HOOKS}.other_items({x}, [{', '.join(names)}])"} if rest else {}
        case ast.MatchClass(cls, patterns, attributes, named):
            kind = ast.unparse(cls)
            test = f"{HOOKS}.builtins.isinstance({x}, {kind})"
            for key, pattern in itertools.chain(enumerate(patterns), zip(attributes, named)):
                part = f"{HOOKS}.matched_attribute({x}, {kind}, {key!r})"
                parts.append((f"{HOOKS}.is_set({part})", pattern, part))
    for present, pattern, part in parts:
        inner_test, found = _pattern(pattern, part)
        test, captures = f"{test} and {present} and {inner_test}", captures | found
    return f"({test})", captures


class _Visiting(_OwnStatements):
    """Each `yield` calls a visitor in its place, and passes on any signal that that returns."""

    def visit_Expr(self, node: ast.Expr) -> Any:
        if not isinstance(node.value, ast.Yield | ast.YieldFrom):
            return node
        item, signal = f"{HOOKS}item", f"{HOOKS}signal"
        source = f"{signal} = {HOOKS}visitor({item})\nif {signal} is not None: return {signal}"
        steps = parsed(source, node)
        if isinstance(node.value, ast.Yield):
            steps[0].value.args = [node.value.value or ast.Constant(None)]
            return steps
        (loop,) = parsed(f"for {item} in (): pass", node)
        loop.iter, loop.body = node.value.value, steps
        return loop


def as_loops(generator: Any, names: list[str]) -> ast.FunctionDef | None:
    """A plain function of the parameters `names` and a visitor, if a generator is that simple."""
    if not yields(*generator.body):
        return None
    for node in own_nodes(generator.body):
        # What the visitor raises must not be caught, and a result would be taken for a signal.
        catches = isinstance(node, ast.With | ast.TryStar) or getattr(node, "handlers", None)
        if (catches and yields(node)) or (isinstance(node, ast.Return) and node.value):
            return None
    (loops,) = parsed(f"def {HOOKS}loops(): pass", generator)
    loops.args, loops.body = parameters(*names, f"{HOOKS}visitor"), copy.deepcopy(generator.body)
    _Visiting().generic_visit(loops)
    return None if yields(*loops.body) else loops
