"""The texts that code may have been compiled from. `source` finds out which one it really was."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

#: How many versions of an edited file are remembered.
_VERSIONS = 8
#: What a statement must hold to be of use in compiling a function again.
_DEFINING = (ast.FunctionDef, ast.Lambda, ast.Import, ast.ImportFrom)

#: Neither `catch_warnings` nor Python 3.11's parser is safe in two threads at once.
parsing = threading.RLock()
#: By file name, newest first.
_versions: dict[str, list[str]] = {}
#: The definitions that came with a pickle.
_received: dict[str, None] = {}


def parse(text: str) -> ast.Module:
    """The tree of a text, which is empty if the text is not Python."""
    try:
        with parsing, warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def of_file(path: str, scope: dict[str, Any]) -> list[str]:
    """A file or a notebook's cell as it is now, then as it was when seen before."""
    linecache.checkcache(path)
    text = "".join(linecache.getlines(path, scope))
    versions = dict.fromkeys(filter(None, [text, *_versions.get(path, ())]))
    _versions[path] = [*versions][:_VERSIONS]
    return _versions[path]


def without_file(scope: dict[str, Any]) -> Iterator[str]:
    """Where else to look for code with these globals, if its file name leads nowhere."""
    if isinstance(path := scope.get("__file__"), str):  # cloudpickle drops the file name of code.
        yield from of_file(path, scope)
    yield from sys.orig_argv[1:]  # The program of `python -c`.
    for cell in (x for x in _cells() if "_magic(" in x):  # The body of `%%time`, say.
        constants = (x.value for x in ast.walk(parse(cell)) if isinstance(x, ast.Constant))
        yield from (x for x in constants if isinstance(x, str))
    yield from [*_received]


def _cells() -> list[str]:
    """A notebook gives `linecache` its cells with no time of change."""
    entries: list[Any] = [*linecache.cache.values()]
    return ["".join(x[2]) for x in entries if len(x) > 2 and x[1] is None]


def to_send() -> list[str]:
    """The definitions of the script or the notebook, for a worker that may be unable to read it."""
    found = [*_cells(), *without_file(vars(sys.modules["__main__"]))]
    return [*filter(None, map(_definitions, found))]


@functools.lru_cache(maxsize=1024)
def _definitions(text: str) -> str:
    """`text`, with blank lines for its other statements."""
    lines, kept = text.split("\n"), set[int]()
    for statement in parse(text).body:
        if any(isinstance(node, _DEFINING) for node in ast.walk(statement)):
            first = min(x.lineno for x in (statement, *getattr(statement, "decorator_list", ())))
            kept.update(range(first - 1, statement.end_lineno or first))
    return "\n".join(line if i in kept else "" for i, line in enumerate(lines)).rstrip()


def receive(texts: list[str]) -> None:
    _received.update(dict.fromkeys(texts))
