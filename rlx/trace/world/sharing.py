"""The user's own state, where a host call can reach it.

A host call gets copies of what compiled code holds, as that is at the time, and what it changes in
them comes back. A function is made again from its original code, over such copies of its closure.
The globals that it names, if compiled code uses them too, hold copies while the call lasts.
All other state is left to the host.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import logging
import types
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from typing import Any

import numpy as np

from rlx import journal
from rlx.errors import Error, TraceError, user_source
from rlx.journal import Journal
from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.core import containers, coverage
from rlx.trace.core.guesses import Site
from rlx.trace.core.handles import Handle
from rlx.trace.core.identities import KEEP_IDENTITIES
from rlx.trace.core.placeholders import Tail
from rlx.trace.core.python_state import Cell, Entry
from rlx.trace.core.state import UNBOUND, current
from rlx.trace.core.world import Exposed, is_noted, start_again
from rlx.trace.host import edits
from rlx.trace.host.arguments import Flat, Token, is_user_function
from rlx.trace.host.captures import Namespace, Root
from rlx.trace.host.lookups import names_in
from rlx.trace.host.recipes import Hole
from rlx.trace.host.results import HostBuilder, TreeTemplate
from rlx.trace.host.unrewritten import WRAPPED, globals_of
from rlx.trace.syntax.source import nested_code
from rlx.trace.world.outlines import Path

#: How far into a library's object to look for arrays, and what leads out of it.
_HELD_DEPTH, _MOST_HELD = 5, 10_000
_HOLD_NO_DATA = (type, types.ModuleType, types.FunctionType, logging.Logger)


def is_function(x: Any) -> bool:
    return type(x) is types.FunctionType


def is_copy(x: Any) -> bool:
    """Whether `x` is a function that runs only while tracing."""
    return is_function(x) and isinstance(x.__globals__, Namespace)


def _places(code: types.CodeType) -> set[tuple[Any, ...]]:
    return {x for x in code.co_positions() if x[2] is not None and x[2] != x[3]}


def original_code(copy: types.FunctionType) -> types.CodeType:
    """The code that the user wrote, of which `copy` has the rewritten form."""
    code, originals = copy.__code__, current().outside.originals
    if code in originals:
        return originals[code]
    nested = {x for outer in originals.values() for x in nested_code(outer)}
    named = (x for x in nested if (x.co_filename, x.co_name) == (code.co_filename, code.co_name))
    found = [x for x in named if x.co_firstlineno == code.co_firstlineno]
    if len(found) > 1:  # Lambdas on one line.
        found = [x for x in found if _places(x) & _places(code)]
    if len(found) != 1 or not {*found[0].co_freevars} <= {*code.co_freevars}:
        raise TraceError(
            f"`{code.co_name}` cannot be handed to Python, as its original code was not found.",
            hint="Define it with `def`, on lines of its own, and reload its module.",
        )
    return found[0]


def parts_of(x: Any) -> Mapping[Hashable, Any]:
    """What `x` holds, under keys that are the same for the trace's copy and for the host's."""
    if is_function(x):
        cells = dict(zip(x.__code__.co_freevars, x.__closure__ or ()))
        names = original_code(x).co_freevars if is_copy(x) else cells
        return {name: cells[name] for name in names} | {0: x.__defaults__, 1: x.__kwdefaults__}
    container = containers.container_of(x)
    if container is None or isinstance(x, Handle | containers.Text | Tail):
        return {}
    keys, children = container.split(x)
    return dict(zip(keys, children) if type(x) is dict and keys else enumerate(children))  # type: ignore[call-overload]


def follow(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key] if type(tree) in (tuple, list) else parts_of(tree)[key]
    return tree


def is_recipe(x: Any) -> bool:
    return coverage.members_of(x) is not None and coverage.RECIPE in vars(x)


def changeable(tree: Any) -> dict[Path, Any]:
    """The arrays, mutable containers and copies of functions in a traced tree, each once."""
    found: dict[int, tuple[Path, Any]] = {}

    def visit(x: Any, path: Path) -> None:
        is_array = isinstance(x, Tracer) and x.kind is Kind.ARRAY
        if id(x) in found or (is_function(x) and not is_copy(x)):
            return
        if is_array or is_copy(x) or containers.is_mutable(x):
            found[id(x)] = path, x
        if not (type(x).__module__.startswith("rlx.") or is_recipe(x)):  # The host's is unlike it.
            for key, part in parts_of(x).items():
                visit(part, (*path, key))

    visit(tree, ())
    return dict(found.values())


class _WithFunctions(Flat):
    def _add_other(self, x: Any) -> None:
        if is_copy(x):
            code, parts = original_code(x), [*parts_of(x).values()]
            self.tokens.append(("function", code, x.__globals__.owner, len(parts) - 2))
            self.add(*parts, None)
            self.remember(x)
        else:
            super()._add_other(x)


class _FunctionBuilder(HostBuilder):
    def function(self, token: Token, parts: list[Any]) -> Any:  # type: ignore[override]
        *cells, defaults, keyword_defaults, _ = parts
        for cell in cells:
            if Cell(cell).get() is UNBOUND:
                cell.cell_contents = None
                del cell.cell_contents
        function = types.FunctionType(token[1], token[2], None, defaults, tuple(cells))
        function.__kwdefaults__ = keyword_defaults
        return function


class _WithFactories(_WithFunctions):
    def _add_other(self, x: Any) -> None:
        is_factory = (
            self.objects
            and type(last := self.objects[-1]) is collections.defaultdict
            and x is last.default_factory
        )
        (_WithFunctions if is_factory else Flat)._add_other(self, x)


class Results(TreeTemplate):
    """What a call hands back. The only new functions in it are those of a `defaultdict`."""

    flat_class, builder_class = _WithFactories, _FunctionBuilder
    is_given_sizes = True


class Arguments(TreeTemplate):
    """What a host call is given, with real functions for the trace's copies."""

    flat_class, builder_class = _WithFunctions, _FunctionBuilder

    def __init__(self, tree: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(tree, *args, **kwargs)
        (flat := _WithFunctions(open_functions=False)).add(tree)
        pairs = zip(flat.leaves, self.recipes)
        #: By the `id` of each traced array or number, its position among the values.
        self.positions = {id(x): recipe.position for x, recipe in pairs if type(recipe) is Hole}

    def array_positions(self) -> list[int]:
        """Which of the values come out as arrays, and so may be written or kept."""
        holes = {x.position for x in self.recipes if type(x) is Hole and x.kind is Kind.ARRAY}
        return [i for i, x in enumerate(self.values) if x.shape or i in holes]

    def builder(self, tree: Sequence[Any]) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """Makes the tree of the run-time values. Most calls take only numbers and objects."""
        recipes, parts, constants = iter(self.recipes), list[str](), dict[str, Any]()
        for x, token in zip(tree, self.tokens[1:]):
            recipe = next(recipes) if token[0] in ("number", "scalar", "traced") else None
            if type(recipe) is Hole and not recipe.lengths:
                parts.append(f"values[{recipe.position}]{_TAKEN[recipe.kind]}")
            elif token[0] in ("atom", "opaque", "number", "scalar"):
                constants[name := f"constant{len(parts)}"] = x
                parts.append(name)
            elif type(x) is Handle and x.position is not None:
                parts.append(f"current().given[{x.position}]")
            else:
                return self.build
        return eval(
            f"lambda values: ({', '.join(parts)},)", constants | {"current": journal.current}
        )


class SharedArguments(Arguments):
    """For a host call that may tell whether two of its containers are one, as `pickle` does."""

    has_identities = True

    def __init__(self, tree: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(tree, *args, **kwargs)
        if self.may_part and not current().identities:
            start_again(KEEP_IDENTITIES)


_TAKEN = {Kind.ARRAY: "[...]", Kind.SCALAR: "[()]", Kind.PYTHON: ".item()"}


def key_of(root: Root) -> str:
    return f"{root.name} of {id(root.owner)}"


def _held_by(x: Any) -> list[Any]:
    """All that a real thing holds, through containers and the closures of the user's functions."""
    found: dict[int, Any] = {}
    pending = [x]
    while pending:
        if id(x := pending.pop()) not in found:
            found[id(x)] = x
            if is_user_function(x) or containers.container_of(x):
                pending += parts_of(x).values()
            elif callable(x) or hasattr(type(x), "__get__"):
                pending += filter(is_user_function, (getattr(x, name, None) for name in WRAPPED))
    return list(found.values())


def reach(things: Iterable[Any]) -> dict[str, Root]:
    """The globals and the attributes of classes and modules that Python code may get to."""
    roots: dict[str, Root] = {}
    names: set[str] = set()
    holders: dict[int, Any] = {}
    pending = list(things)

    def add(root: Root) -> None:
        if key_of(root) not in roots:
            roots[key_of(root)] = root
            pending.append(root.read())

    while pending:
        for x in _held_by([pending.pop() for _ in range(len(pending))]):
            if is_user_function(x):
                code = original_code(x) if is_copy(x) else x.__code__
                names.update(name for inner in nested_code(code) for name in inner.co_names)
                for name in globals_of(code):
                    add(Root(x.__globals__.owner if is_copy(x) else x.__globals__, name))
            owners = [x] if isinstance(x, types.ModuleType) else type(x).__mro__
            for owner in (*owners, *(x.__mro__ if isinstance(x, type) else ())):
                if containers.is_user_namespace(owner) and not current().birth(owner):
                    holders[id(owner)] = owner
        for holder in holders.values():
            is_class = isinstance(holder, type)
            for name, x in [*vars(holder).items()]:  # A library may call any method.
                if name in names or (is_class and is_function(x)):
                    add(Root(holder if is_class else vars(holder), name))
    return roots


def _is_used_by_the_trace(root: Root) -> bool:
    outside, value = current().outside, root.read()
    is_code = (
        callable(value) or isinstance(value, types.ModuleType) or hasattr(type(value), "__get__")
    )
    if root.name and outside.has_read(root) and not (is_code or value is UNBOUND):
        return True
    if root.name and outside.has_rebound(*root):  # type: ignore[arg-type]
        return True
    positions = (outside.flat.seen.get(id(x)) for x in _held_by(value))
    copies = (outside.objects[i] for i in positions if i is not None)
    return any(isinstance(x, Tracer) or containers.is_mutable(x) for x in copies)


def is_shared(root: Root) -> bool:
    """Whether compiled code uses what `root` holds. If not yet, `check_left_roots` asks again."""
    if is_noted(("shared", key_of(root))) or _is_used_by_the_trace(root):
        return True
    current().world.left_roots[key_of(root)] = root
    return False


def check_left_roots() -> None:
    left = current().world.left_roots
    if shared := [("shared", key) for key, root in left.items() if _is_used_by_the_trace(root)]:
        start_again(*shared)


def place_of(root: Root) -> Entry:
    """Where the trace keeps its copy."""
    return Entry(current().outside.namespace(root.owner), root.name or "")


@contextlib.contextmanager
def swapped(roots: Mapping[str, Root], values: dict[str, Any]) -> Iterator[None]:
    """Inside, the roots hold the `values`. Afterwards those are what the roots were left with."""
    before = {key: root.read() for key, root in roots.items()}
    try:
        for key, root in roots.items():
            _write(root, values[key])
        yield
    finally:
        for key, root in roots.items():
            values[key] = root.read()
            _write(root, before[key])


def _write(root: Root, value: Any) -> None:
    if names_in(root.owner).get(root.name or "", UNBOUND) is value:
        return
    if value is UNBOUND and type(root.owner) is dict:
        del root.owner[root.name]
    else:
        root.write(value)


def bits_differ(a: np.ndarray, b: np.ndarray) -> bool:
    if a.size < 1024 or a.itemsize > 8:
        return a.tobytes() != b.tobytes()
    return not np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def note_exposed_arrays(things: Iterable[Any]) -> None:
    """The caller's arrays are written when the call ends, too late for a library that holds one."""
    outside, world = current().outside, current().world
    written = [i for x, i in outside.arguments.items() if x.latest() is not outside.inputs[x]]
    arrays = {i for i in written if isinstance(outside.flat.objects[i], np.ndarray)}
    for thing in things if arrays else ():
        if type(thing) is Handle and thing.position is not None:
            world.exposed.setdefault(thing.position, (user_source(), set()))[1].update(arrays)


def refuse_stale_arrays(exposed: Exposed, objects: Sequence[Any]) -> None:
    """Call before each run, as any library object may have been given an array since the last."""
    for position, (source, arrays) in exposed.items():
        held, seen = [objects[position]], set[int]()
        for _ in range(_HELD_DEPTH):
            inside = gc.get_referents(*[x for x in held if not isinstance(x, _HOLD_NO_DATA)])
            held = [x for x in inside[:_MOST_HELD] if id(x) not in seen]
            seen.update(map(id, held))
            found = (x for x in held if isinstance(x, np.ndarray))
            if any(np.may_share_memory(x, objects[i]) for x in found for i in arrays):
                name = type(objects[position]).__name__
                raise TraceError(
                    f"This `{name}` holds an array that the function has written.",
                    hint="Make the object from a copy, or make it again after the write.",
                    where=source,
                )


def watch_kept(opened: Journal, key: Hashable, function: Any, site: Site | None) -> None:
    """A library has kept `function`. A later change to its variables would be lost."""
    things = _held_by(function)
    saved = [(x, edits.save(x)) for x in things if containers.is_mutable(x)]

    def check() -> None:
        if any(edits.between(*pair) for pair in saved):
            raise Error(
                f"A library has kept `{function.__name__}`, and later changes its variables by it.",
                hint="Have it return its results, or do all this in a function marked `@rlx.host`.",
                where=site.source if site else None,
            )

    opened.last_checks.pop(key, lambda: None)()
    opened.last_checks[key] = check


def keep_function(key: Hashable, copy: types.FunctionType, roots: Mapping[str, Root]) -> None:
    """While tracing: a library keeps the function, with copies of its variables as they are now."""
    world, mutable = current().world, filter(containers.is_mutable, changeable(copy).values())
    world.kept_roots |= roots
    world.kept_variables[key] = [(x, edits.save(x)) for x in mutable]


def aged_functions() -> list[Hashable]:
    kept = current().world.kept_variables
    return [key for key, saved in kept.items() if any(edits.between(*pair) for pair in saved)]


def expire(functions: MutableMapping[int, Any], site: Site | None) -> None:
    """Have these functions refuse to run. Most only await the garbage collector."""
    for function in [*functions.values()]:
        what = (
            f"A library calls `{function.__name__}`, whose variables have changed since it got it."
        )
        hint = "Bind them when it is made, as default arguments, or keep them in an array."
        function.__code__ = _raising(len(function.__closure__ or ()))
        function.__kwdefaults__ = {
            "_error": Error(what, hint=hint, where=site.source if site else None)
        }
    functions.clear()


@functools.cache
def _raising(cells: int) -> types.CodeType:
    """Code for a function with this many cells in its closure."""
    names = "".join(f"cell{i}, " for i in range(cells))
    text = f"def outer({names}):\n def inner(*args, _error, **kwargs):\n  raise _error; ({names})"
    return [*nested_code(compile(text, __file__, "exec"))][-1]
