"""Finding the syntax tree that a function was compiled from.

A file may have changed since it was loaded. So a tree counts only if compiling it gives the
function's own code, wherever in the text it now stands.
"""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import textwrap
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from rlx.errors import Source, TraceError
from rlx.trace.syntax import texts

Definition = ast.FunctionDef | ast.Lambda

#: The class in which IPython's autoreload compiles a method that has changed.
_AUTORELOAD_CLASS = "__autoreload_class__"


class _Unit(NamedTuple):
    """Statements that were compiled together, and all the code that came of them."""

    tree: ast.Module
    compiled: list[types.CodeType]


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


@functools.cache
def in_python(module: types.ModuleType) -> dict[str, Any]:
    """The functions that a standard module defines in Python, even if C replaces them, to trace."""
    path, scope = str(module.__file__), vars(module) | {"__name__": __name__, "__traced__": True}
    nodes = ast.walk(texts.parse("".join(linecache.getlines(path))))
    outermost: Any = [x for x in nodes if isinstance(x, Definition) and not x.col_offset]
    exec(compile(ast.Module(outermost, []), path, "exec", dont_inherit=True), scope)
    return scope


def definition_of(code: types.CodeType, scope: dict[str, Any]) -> Definition | None:
    """The tree of `code`, which must not be changed, or None if its source cannot be found."""
    if is_from_dataclass(code):
        return None
    versions, bare = texts.of_file(code.co_filename, scope), _without_positions(code)
    has_file = bool(versions) and not code.co_filename.startswith("<")
    for text in itertools.chain(versions, () if has_file else texts.without_file(scope)):
        for tree, compiled in _units(text, code, scope):
            alike = [x for x in compiled if x.co_code == code.co_code]
            if twins := [x for x in alike if _without_positions(x) == bare]:
                return _node_of(min(twins, key=functools.partial(_distance, code)), tree)
    if has_file and texts.parse(versions[0]).body:
        raise TraceError(
            f"The source of `{code.co_name}` has changed since it was loaded.",
            hint="Reload its module, or restart Python. If that fails, delete its `__pycache__`.",
            where=Source(code.co_filename, code.co_firstlineno, code.co_name),
        )
    return None


def _without_positions(code: types.CodeType) -> types.CodeType:
    constants = [
        _without_positions(x) if isinstance(x, types.CodeType) else x for x in code.co_consts
    ]
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=tuple(constants))


def _distance(code: types.CodeType, twin: types.CodeType) -> tuple[int, bool]:
    """Of several equal definitions, errors should point at the one that `code` came from."""
    return abs(twin.co_firstlineno - code.co_firstlineno), twin.co_linetable != code.co_linetable


def _units(text: str, code: types.CodeType, scope: dict[str, Any]) -> Iterator[_Unit]:
    """`text` compiled in each way that may have given `code`, as the way shows in the bytecode."""
    if code.co_name.strip("<>") not in text:
        return
    # In a notebook, an earlier cell may have imported this.
    future = code.co_flags & annotations.compiler_flag
    asserts = any("@pytest_ar" in x.co_names for x in nested_code(code))
    pytest = (getattr(scope.get("__loader__"), "config", None),) if asserts else None
    yield (whole := _whole(text, future, pytest))
    # A notebook compiles a statement at a time.
    for statement in whole.tree.body:
        if _defines(statement, code):
            yield _compiled(ast.Module([statement], []), future)
    # Its autoreload compiles a function that has changed from a printed copy.
    for node in ast.walk(whole.tree):
        if isinstance(node, ast.FunctionDef) and _defines(node, code):
            yield _reprinted(node, code.co_qualname.startswith(_AUTORELOAD_CLASS))


def _defines(node: ast.AST, code: types.CodeType) -> bool:
    definitions = (x for x in ast.walk(node) if isinstance(x, Definition))
    return any(getattr(x, "name", "<lambda>") == code.co_name for x in definitions)


def _compiled(tree: ast.Module, future: int) -> _Unit:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | future
    try:
        with texts.parsing, warnings.catch_warnings(action="ignore"):
            return _Unit(tree, [*nested_code(compile(tree, "", "exec", flags, dont_inherit=True))])
    except SyntaxError:
        return _Unit(tree, [])


@functools.lru_cache(maxsize=64)
def _whole(text: str, future: int, pytest: tuple[Any] | None) -> _Unit:
    """`pytest` holds its configuration, if it has compiled its own version of each `assert`."""
    if pytest is None:
        return _compiled(texts.parse(text), future)
    from _pytest.assertion.rewrite import rewrite_asserts

    with texts.parsing, warnings.catch_warnings(action="ignore"):
        rewrite_asserts(tree := texts.parse(text), text.encode(), "", *pytest)
    return _Unit(texts.parse(text), _compiled(tree, future).compiled)


def _reprinted(function: ast.FunctionDef, is_method: bool) -> _Unit:
    text = ast.unparse(function)
    if is_method:
        text = f"class {_AUTORELOAD_CLASS}:\n{textwrap.indent(text, '    ')}"
    unit = _compiled(texts.parse(text), 0)
    printed = next(x for x in ast.walk(unit.tree) if isinstance(x, ast.FunctionDef))
    for copy, original in zip(ast.walk(printed), ast.walk(function)):
        vars(copy)["original"] = original
    return unit


def _node_of(code: types.CodeType, tree: ast.Module) -> Definition | None:
    """The definition in `tree` that has just been compiled to `code`."""

    def matches(node: Definition) -> bool:
        if isinstance(node, ast.Lambda):
            is_here = (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
            return is_here and _covers(node, code)
        line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return (node.name, line) == (code.co_name, code.co_firstlineno)

    # Of nested lambdas that cover the code, the innermost is the one; `ast.walk` gives it last.
    found = [node for node in ast.walk(tree) if isinstance(node, Definition) and matches(node)]
    return getattr(found[-1], "original", found[-1]) if found else None


def _covers(node: ast.Lambda, code: types.CodeType) -> bool:
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c is not None and (c or d)]
    return all(start <= first and last <= end for first, last in spans)  # type: ignore[operator]


def is_from_dataclass(code: types.CodeType) -> bool:
    """Whether `dataclasses` wrote a method, which then has no source."""
    return code.co_qualname.startswith("__create_fn__.")
