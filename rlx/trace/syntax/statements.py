"""Rewriting a function so that its control flow can be traced.

The blocks of `if`, `while`, `for` and `try` become inner functions, which share the variables
through `nonlocal` and return a signal in place of `break`, `continue` and `return`. The hooks that
are given them decide when they run, and on untraced values they do what Python does. In outline:

    if x > 0:               def block():
        y = f(x)                nonlocal y
    rest                        y = hooks.callee(f)(x)
                            hooks.if_(x > 0, block, lambda: None, variables)
                            rest

If the statement may reach `break`, `continue` or `return`, the `rest` becomes a function too, which
`hooks.then` runs on the other paths.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import itertools
import types
import weakref
from collections.abc import Iterable
from typing import Any, TypeGuard

from rlx.trace.syntax.desugaring import WithoutMatch, as_loops, parsed
from rlx.trace.syntax.expressions import (
    HOOKS,
    OPERATORS,
    ExpressionRewriter,
    call,
    hook,
    load,
    parameters,
    thunk,
)
from rlx.trace.syntax.liveness import (
    SCOPES,
    Live,
    Liveness,
    bound_names,
    captured_names,
    own_nodes,
    read_names,
    yields,
)
from rlx.trace.syntax.source import Definition, definition_of, nested_code

Block = list[ast.stmt]
_COMPOUND = (ast.If, ast.While, ast.For, ast.Try, ast.With)
#: Code that uses these sees its own frame, so its blocks cannot move.
_FRAME_READERS = {"locals", "eval", "exec"}

_cache: dict[int, types.CodeType] = {}


def rewritten(code: types.CodeType, scope: dict[str, Any]) -> types.CodeType:
    """The traceable form of a function's code; the code itself if it has no source."""
    if id(code) not in _cache:
        definition = definition_of(code, scope)
        if definition is None or _reads_frame(definition, code):
            return code
        weakref.finalize(code, _cache.pop, id(code), None)
        _cache[id(code)] = _compile(rewritten_definition(definition), code)
    return _cache[id(code)]


def rewritten_definition(definition: Definition) -> Definition:
    return _Rewriter().definition(copy.deepcopy(definition))


def _reads_frame(definition: Definition, code: types.CodeType) -> bool:
    """Whether the function names one of the `_FRAME_READERS`.

    The source must name it too: the code's names include attributes, and the `locals` that pytest
    adds to an `assert`.
    """
    written = (node.id for node in ast.walk(definition) if isinstance(node, ast.Name))
    return bool(_FRAME_READERS.intersection(code.co_names, written))


def _compile(definition: Definition, original: types.CodeType) -> types.CodeType:
    """The code of a rewritten definition.

    It is compiled inside a function, so that it has the original's free variables, and inside a
    class of the original's name, so that private names are mangled alike.
    """
    parts = original.co_qualname.split(".")
    classes = [name for name, after in itertools.pairwise(parts) if "<locals>" not in (name, after)]
    owner = classes[-1] if classes and classes[-1].isidentifier() else "_"
    declaration = "" if owner in original.co_freevars else f"global {owner}"
    free = ", ".join(original.co_freevars)
    module: Any = ast.parse(f"def factory({free}):\n {declaration}\n class {owner}: pass")
    definition.args.defaults, definition.args.kw_defaults = (
        [],
        [None] * len(definition.args.kwonlyargs),
    )
    if isinstance(definition, ast.FunctionDef):
        definition.decorator_list = []
    module.body[0].body[-1].body = [
        ast.Expr(definition) if isinstance(definition, ast.Lambda) else definition
    ]
    compiled = compile(
        ast.fix_missing_locations(module), original.co_filename, "exec", dont_inherit=True
    )
    # The first three are the module, the factory and the class.
    code = next(
        c for c in itertools.islice(nested_code(compiled), 3, None) if c.co_name == original.co_name
    )
    return _renamed(code, code.co_name).replace(co_qualname=original.co_qualname)


def _renamed(code: types.CodeType, outer: str) -> types.CodeType:
    """Blocks take the name of their function, so that tracebacks read as they would have."""
    name = outer if code.co_name.startswith(HOOKS) else code.co_name
    constants = (_renamed(c, name) if isinstance(c, types.CodeType) else c for c in code.co_consts)
    return code.replace(co_name=name, co_consts=tuple(constants))


def _exits(nodes: Iterable[ast.AST], in_loop: bool = False) -> bool:
    """Whether a `return`, `break` or `continue` may leave these statements."""
    for node in nodes:
        if isinstance(node, ast.Return) or (
            isinstance(node, ast.Break | ast.Continue) and not in_loop
        ):
            return True
        if isinstance(node, ast.For | ast.While):
            if _exits(node.body, True) or _exits(node.orelse, in_loop):
                return True
        elif not isinstance(node, (*SCOPES, ast.expr)) and _exits(
            ast.iter_child_nodes(node), in_loop
        ):
            return True
    return False


def _with_late_containers(body: Block) -> Block:
    """`body`, with each `name = {}` or `name = []` moved down to the first use of `name`.

    If an early `return` lies between the two, the container then exists only on the paths that go
    on. Otherwise its length would depend on the path taken, which is costly or refused.
    """
    fixed = captured_names(body) | {
        name
        for n in own_nodes(body)
        if isinstance(n, ast.Global | ast.Nonlocal)
        for name in n.names
    }
    output: Block = []
    waiting: dict[str, ast.stmt] = {}
    for statement in body:
        named = bound_names([statement]) | read_names([statement]) if waiting else ()
        output += [waiting.pop(name) for name in list(waiting) if name in named]
        match statement:
            case ast.Assign([ast.Name(name)], ast.Dict([]) | ast.List([])) if name not in fixed:
                waiting[name] = statement
            case _:
                output.append(statement)
    return output + list(waiting.values())


def _has_finally(node: ast.AST) -> bool:
    return isinstance(node, ast.Try) and bool(node.finalbody)


def _is_assigned(node: ast.AST) -> TypeGuard[ast.Name]:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _closure(names: Iterable[str]) -> ast.expr:
    """A function that gives a hook the cells, or the globals, behind some names."""
    return thunk(ast.Tuple(list(map(load, sorted(names))), ast.Load()))


@dataclasses.dataclass
class _Function:
    """The function whose body is being rewritten."""

    liveness: Liveness
    globals: frozenset[str]
    nonlocals: frozenset[str]


class _Rewriter(ExpressionRewriter):
    """Rewrites one function. Its statements are rewritten in one of two modes.

    With `signals`, they are in an inner function, so `break`, `continue` and `return` become
    signals. Without, they are in the function's own frame, and jump as Python does. A statement
    that holds a `yield` has to stay there.
    """

    function: _Function

    def __init__(self) -> None:
        super().__init__()
        self.names = (f"{HOOKS}{n}" for n in itertools.count())

    def definition(self, node: Any) -> Any:
        node.args.defaults = list(map(self.visit, node.args.defaults))
        if isinstance(node, ast.Lambda):
            outer, self.in_lambda = self.in_lambda, True
            node.body, self.in_lambda = self.visit(node.body), outer
            return node
        inner = _Rewriter()
        inner.names = self.names
        given = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
        arguments = [*given, *filter(None, [node.args.vararg, node.args.kwarg])]
        inner.first_parameter = next((a.arg for a in node.args.posonlyargs + node.args.args), "")
        node.returns = None
        for argument in arguments:
            argument.annotation = None
        names = [a.arg for a in arguments]
        loops = as_loops(WithoutMatch(self.names).generic_visit(node), names)
        node.body = inner._body(node.body, set(names), self.marked)
        declared = sum(isinstance(s, ast.Global | ast.Nonlocal) for s in node.body)
        if node.args.kwarg:
            node.body[declared:declared] = parsed(f"{HOOKS}.made({node.args.kwarg.arg})", node)
        if loops:  # A generator offers its body as loops first: see `flow.loops.temporary`.
            values = ", ".join([*names, f"{HOOKS}visitor"])
            run = f"lambda {HOOKS}visitor: {loops.name}({values})"
            (offer,) = parsed(f"if {HOOKS}.wants_loops(): yield {run}", node)
            offer.body.insert(0, self.definition(loops))
            node.body.insert(declared, offer)
        return node

    visit_FunctionDef = visit_Lambda = definition

    def _body(self, body: Block, arguments: set[str], outer: frozenset[str]) -> Block:
        """A function's rewritten body. `outer` are the marked variables of those around it."""

        def declared(kind: Any) -> frozenset[str]:
            return frozenset(
                name for n in own_nodes(body) if isinstance(n, kind) for name in n.names
            )

        body = _with_late_containers(body)
        self.function = _Function(Liveness(body), declared(ast.Global), declared(ast.Nonlocal))
        marked = self._locals(body)
        self.marked = outer | marked | self.function.nonlocals | self.function.globals
        prologue = self._declarations(self.function.globals | self.function.nonlocals)
        prologue += [_assign(name, hook("UNBOUND")) for name in sorted(marked - arguments)]
        everything = (n for s in body for n in ast.walk(s))
        shared = {name for n in everything if isinstance(n, ast.Nonlocal) for name in n.names}
        shared |= {n.target.id for n in own_nodes(body) if isinstance(n, ast.NamedExpr)}
        if shared := shared & (self._locals(body) | arguments):
            prologue.append(ast.Expr(call("new_variables", _closure(shared))))
        if yields(*body) or not _exits(s for s in body if isinstance(s, _COMPOUND)):
            statements = self.block(body, signals=False)
        else:
            statements = []
            whole = ast.Call(self.closure(statements, body), [], [])
            statements.append(ast.Return(call("returned", whole)))
        return [
            ast.copy_location(s, s if hasattr(s, "lineno") else body[0])
            for s in prologue + statements
        ]

    def _locals(self, nodes: Iterable[ast.AST]) -> frozenset[str]:
        return bound_names(nodes) - self.function.globals - self.function.nonlocals

    def _declarations(self, names: frozenset[str]) -> Block:
        globals_, others = sorted(self.function.globals), sorted(names - self.function.globals)
        return [
            *([ast.Global(globals_)] if globals_ else []),
            *([ast.Nonlocal(others)] if others else []),
        ]

    def define(self, into: Block, binds: frozenset[str], body: Block, *names: str) -> ast.expr:
        """Append an inner function with a rewritten body, and return its name."""
        name = next(self.names)
        function: Any = ast.parse(f"def {name}(): pass").body[0]
        function.args, function.body = parameters(*names), self._declarations(binds) + body
        del function.lineno
        into.append(function)
        return load(name)

    def closure(self, into: Block, block: Block) -> ast.expr:
        """`block`, rewritten as an inner function that returns its signal."""
        if not block:
            return thunk(ast.Constant(None))
        return self.define(into, bound_names(block), self.block(block, signals=True))

    def variables(self, nodes: Iterable[ast.AST], live: Live) -> ast.expr:
        names = self._locals(nodes)
        return call("Variables", _closure(names), *(tuple(sorted(names & part)) for part in live))

    def block(self, block: Block, *, signals: bool) -> Block:
        output: Block = []
        for position, statement in enumerate(block):
            start, rest, exits = len(output), block[position + 1 :], _exits([statement])
            native = yields(statement) or (exits and not signals)
            if isinstance(statement, _COMPOUND):
                output += self.notice(statement)
            if not isinstance(statement, _COMPOUND):
                output += self.simple(statement, signals)
            elif native:
                output.append(self.in_frame(statement, signals=False))
                if isinstance(statement, ast.Try):
                    guard = ast.withitem(call("around_yield", bool(statement.handlers)))
                    statement.body = [ast.With([guard], statement.body)]
            elif not exits:
                output.append(ast.Expr(self.compound(output, statement)))
            else:
                signal = self.compound(output, statement)
                if rest:
                    variables = self.variables(rest, self.function.liveness.after[block[-1]])
                    signal = call("then", signal, self.closure(output, rest), variables)
                output.append(ast.Return(signal))
            for new in output[start:]:
                if not hasattr(new, "lineno"):
                    _locate(new, statement)
            if exits and signals:
                break
        return output or [ast.copy_location(ast.Pass(), block[0])] if block else []

    def notice(self, node: ast.AST) -> Block:
        """What must come before `node`, if it assigns `global` or `nonlocal` names."""
        outer = bound_names([node]) & (self.function.globals | self.function.nonlocals)
        return [ast.Expr(call("will_assign", _closure(outer)))] if outer else []

    def simple(self, node: ast.stmt, signals: bool) -> Block:
        """Rewrite a statement that has no blocks of its own to trace."""
        notice = self.notice(node)
        match node:
            case ast.Delete([ast.Name(name)]) if name in self.function.globals:
                return [ast.Expr(call("delete_global", name))]
            case ast.Delete([ast.Name(name)]):
                return [*notice, ast.Expr(self.visit(load(name))), _assign(name, hook("UNBOUND"))]
            case ast.Delete([_, _, *_] as targets):
                return [s for x in targets for s in self.simple(ast.Delete([x]), signals)]
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                return []
            case ast.Return(value) if signals:
                return [*notice, ast.Return(call("Return", value and self.visit(value)))]
            case ast.Break() | ast.Continue() if signals:
                return [ast.Return(hook(type(node).__name__.upper()))]
            case ast.Raise(ast.expr() as error, cause):
                thrown = call("throwable", self.visit(error))
                return [*notice, ast.Raise(thrown, cause and self.visit(cause))]
            case ast.Assert(test, message):
                text = thunk(self.visit(message)) if message else None
                return [*notice, ast.Expr(call("assert_", self.condition(test), text))]
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                return self.simple(ast.Assign([target], value), signals)
            case ast.AugAssign(ast.Name(name) as target, op, value):
                old = self.visit(ast.copy_location(load(name), target))
                if isinstance(op, ast.Add) and isinstance(value, ast.GeneratorExp):
                    new = self.loops_if(value, call("is_extendable", copy.deepcopy(old)))
                else:
                    new = self.visit(value)
                outcome = call("operate_in_place", OPERATORS[type(op)], old, new)
                return [*notice, _assign(name, outcome)]
            case ast.AugAssign(ast.Attribute() | ast.Subscript() as target, op, value):
                update = call("updating", self.target(target, self.owner), OPERATORS[type(op)])
                return [*notice, ast.Expr(ast.Call(update, [self.visit(value)], []))]
            case ast.Assign([target], value):
                items = self.unpacked(target, self.visit(value))
                rests = [x.value for x in ast.walk(target) if isinstance(x, ast.Starred)]
                lists = [call("made", load(x.id)) for x in rests if _is_assigned(x)]
                return [*notice, ast.Assign([self.visit(target)], items), *map(ast.Expr, lists)]
            case ast.Assign(targets, value):
                kept = next(self.names)
                each = (self.simple(ast.Assign([x], load(kept)), signals) for x in targets)
                return [*notice, _assign(kept, self.visit(value)), *itertools.chain(*each)]
            case ast.ImportFrom(str(module), aliases, 0):
                again = [
                    _assign(a.asname or a.name, call("imported", module, a.name)) for a in aliases
                ]
                return [*notice, node, *again]
            case ast.ClassDef():
                notice.append(ast.Expr(call("will_look_up", _closure(read_names(node.body)))))
                node.body = [
                    self.visit(s) if isinstance(s, ast.FunctionDef) else s for s in node.body
                ]
                return [*notice, node, ast.Expr(call("made", load(node.name)))]
            case ast.FunctionDef(decorator_list=[_, *_]):
                return [*notice, self.visit(node), ast.Expr(call("made", load(node.name)))]
            case ast.AsyncFunctionDef() | ast.AsyncFor() | ast.AsyncWith() | ast.TryStar():
                return [node]
        return [*notice, self.visit(node)]

    def in_frame(self, node: Any, *, signals: bool) -> ast.stmt:
        """A compound statement as it is, with its parts rewritten."""
        for part in [node, *getattr(node, "handlers", ())]:
            for name, value in ast.iter_fields(part):
                if name in ("body", "orelse", "finalbody"):
                    setattr(part, name, self.block(value, signals=signals))
                elif name == "test":
                    setattr(part, name, self.condition(value))
                elif name == "iter":
                    part.iter = call("iterable", self.visit(value))
                elif name in ("target", "type") and value:
                    setattr(part, name, self.visit(value))
                elif name == "items":
                    part.items = list(map(self.visit, value))
        if isinstance(node, ast.Try) and node.handlers:
            node.handlers.insert(0, ast.ExceptHandler(hook("UNCATCHABLE"), None, [ast.Raise()]))
        return node

    def compound(self, into: Block, node: Any) -> ast.expr:
        """Append the inner functions of a statement, and return an expression for its signal."""
        live, binds = self.function.liveness.after[node], bound_names([node])
        # A `finally` runs however the `try` ended, so keep all that the statement assigns alive.
        variables = self.variables([node], live.adding(binds) if _has_finally(node) else live)
        if isinstance(node, ast.If):
            test = self.condition(node.test)
            return call(
                "if_",
                test,
                self.closure(into, node.body),
                self.closure(into, node.orelse),
                variables,
            )
        if isinstance(node, ast.While | ast.For):
            return self.loop(into, node, variables)
        if not isinstance(node, ast.Try):
            return ast.Call(self.define(into, binds, [self.in_frame(node, signals=True)]), [], [])
        if not node.finalbody:
            return self.attempt(into, node, variables)
        if node.handlers:
            body: ast.expr = thunk(self.attempt(into, node, variables))
        else:
            body = self.closure(into, node.body)
        return call("conclude", body, self.closure(into, node.finalbody), variables)

    def loop(self, into: Block, node: ast.While | ast.For, outside: ast.expr) -> ast.expr:
        liveness = self.function.liveness
        between = liveness.between_trips[node]
        inside = self.variables(
            [node], Live(between, between, between, liveness.after[node].returned)
        )
        otherwise = self.closure(into, node.orelse) if node.orelse else None
        if isinstance(node, ast.While):
            binds, notice = bound_names([node.test]), self.notice(node.test)
            test = self.define(into, binds, [*notice, ast.Return(self.condition(node.test))])
            return call("while_", test, self.closure(into, node.body), otherwise, inside, outside)
        item, binds = next(self.names), bound_names([node.target, *node.body])
        start = self.simple(ast.Assign([node.target], load(item)), signals=True)
        body = self.define(into, binds, start + self.block(node.body, signals=True), item)
        return call("for_", self.looped(node.iter), body, otherwise, inside, outside)

    def attempt(self, into: Block, node: ast.Try, variables: ast.expr) -> ast.expr:
        """A `try`, but for its `finally`. Python picks the handler, by raising the error again."""
        error, binds = next(self.names), bound_names(node.handlers)
        inspected = any(
            h.name or any(isinstance(n, ast.Raise) and not n.exc for n in ast.walk(h))
            for h in node.handlers
        )
        body, otherwise = self.closure(into, node.body), self.closure(into, node.orelse)
        handling: Any = self.in_frame(ast.Try([], [*node.handlers], [], []), signals=True)
        handling.body = [ast.Raise(load(error), None)]
        caught = ast.Tuple([h.type or load("BaseException") for h in node.handlers], ast.Load())
        handle = self.define(into, binds, [handling], error)
        return call("attempt", body, thunk(caught), handle, otherwise, inspected, variables)


def _locate(new: ast.stmt, statement: ast.stmt) -> None:
    """Put new code on the first line of the statement that it stands for."""
    ast.copy_location(new, statement)
    if isinstance(statement, _COMPOUND):
        new.end_lineno, new.end_col_offset = statement.lineno, statement.col_offset + 1
