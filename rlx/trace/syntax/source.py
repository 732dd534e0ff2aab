"""Finding the syntax tree that a function was compiled from."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any

from rlx.errors import Source, TraceError

Definition = ast.FunctionDef | ast.Lambda

#: The instructions that say what code means, and that are the same however it was compiled.
_OPERATIONS, _LOADS = (
    {"BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE"},
    {"LOAD_CONST", "LOAD_SMALL_INT"},
)
#: Neither `catch_warnings` nor Python 3.11's parser is safe in two threads at once.
_parsing = threading.RLock()


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=64)
def _parsed(text: str, path: str, future: int) -> tuple[list[Definition], list[types.CodeType]]:
    try:
        with _parsing, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | future
            module = compile(tree, path, "exec", flags, dont_inherit=True)
    except SyntaxError:
        return [], []
    return [node for node in ast.walk(tree) if isinstance(node, Definition)], list(
        nested_code(module)
    )


@functools.cache
def in_python(module: types.ModuleType) -> dict[str, Any]:
    """The functions that a standard module defines in Python, even if C replaces them, to trace."""
    path, scope = str(module.__file__), vars(module) | {"__name__": __name__, "__traced__": True}
    definitions, _ = _parsed("".join(linecache.getlines(path)), path, 0)
    outermost: Any = [x for x in definitions if not x.col_offset]
    exec(compile(ast.Module(outermost, []), path, "exec", dont_inherit=True), scope)
    return scope


def _meaning(code: types.CodeType) -> list[Any]:
    """Enough of a function to tell that its file has been edited since it was loaded."""
    steps = [
        (step.opname, step.argrepr)
        for step in dis.get_instructions(code)
        if step.opname in _OPERATIONS
        or (step.opname in _LOADS and isinstance(step.argval, int | float))
    ]
    return [sorted(code.co_varnames), sorted(code.co_cellvars), steps, [*_names(code)]]


def _names(code: types.CodeType) -> Iterator[Any]:
    return (
        s.argval
        for s in dis.get_instructions(code)
        if s.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
    )


def _covers(node: ast.Lambda, code: types.CodeType) -> bool:
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c is not None and (c or d)]
    return all(start <= first and last <= end for first, last in spans)  # type: ignore[operator]


def definition_of(code: types.CodeType, scope: dict[str, Any]) -> Definition | None:
    """The tree of `code`, which must not be changed, or None if its source cannot be found."""
    path = code.co_filename
    # In a notebook, an earlier cell may have imported this.
    future = code.co_flags & annotations.compiler_flag
    definitions, compiled = _parsed("".join(linecache.getlines(path, scope)), path, future)
    if not definitions:
        return None

    def matches(node: Definition) -> bool:
        if isinstance(node, ast.Lambda):
            return (
                code.co_name == "<lambda>"
                and node.lineno == code.co_firstlineno
                and _covers(node, code)
            )
        line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return (node.name, line) == (code.co_name, code.co_firstlineno)

    # Of nested lambdas that cover the code, the innermost is the one; `ast.walk` gives it last.
    found = [node for node in definitions if matches(node)]
    twins = [
        c for c in compiled if (c.co_name, c.co_firstlineno) == (code.co_name, code.co_firstlineno)
    ]
    # pytest compiles its own version of a function that asserts.
    asserts = any(name.startswith("@py") for name in code.co_names + code.co_varnames)
    if found and (asserts or _meaning(code) in map(_meaning, twins)):
        return found[-1]
    if not twins or found:
        raise TraceError(
            f"The source of `{code.co_name}` has changed since it was loaded.",
            hint="Reload its module, or restart Python.",
            where=Source(path, code.co_firstlineno, code.co_name),
        )
    return None
