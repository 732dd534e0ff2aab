"""Following code that has no source, and so runs as it is.

Its arguments, closure and globals are the trace's copies. But what it finds in a class, a module or
a library's object is the real thing, and so are the globals of the methods that it calls. Its names
say what it could reach that way. All that is compiled in, and is compared before each call.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from rlx.errors import Source, TraceError
from rlx.trace.core import containers
from rlx.trace.core.coverage import RECIPE
from rlx.trace.core.handles import has_state
from rlx.trace.core.path_dependent import options_of
from rlx.trace.core.placeholders import refuse_growing_list
from rlx.trace.core.python_state import Contents, Entry, cells_of, will_change
from rlx.trace.core.state import UNBOUND, current
from rlx.trace.host.arguments import is_user_function
from rlx.trace.host.fingerprints import fingerprint
from rlx.trace.host.lookups import attribute_names, names_in
from rlx.trace.syntax.source import nested_code

if TYPE_CHECKING:
    from rlx.trace.host.captures import Outside

#: With these, code can reach an attribute that it does not name.
_REFLECTION = {"getattr", "hasattr", "setattr", "vars", "dir", "__dict__", "attrgetter"}
#: A traced value is of none of these types, unless a stand-in for `isinstance` says so.
_TYPES = {"ndarray", "generic", "number", "floating", "integer", "float", "int", "Number", "Real"}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
#: Where descriptors and decorators keep the user's functions.
WRAPPED = ("fget", "fset", "fdel", "__func__", "func", "__wrapped__")


def globals_of(code: types.CodeType, action: str = "") -> list[str]:
    steps = (step for inner in nested_code(code) for step in dis.get_instructions(inner))
    return sorted({x.argval for x in steps if x.opname.endswith(f"{action}_GLOBAL")})


def run(function: types.FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Call the trace's copy of a function that could not be rewritten."""
    reach = _Reach(current().outside, function.__code__)
    try:
        with _following(reach, function, args, kwargs):
            return function(*args, **kwargs)
    except AttributeError as error:
        # The copy of a SciPy object holds only its recipe, which SciPy's own methods cannot use.
        if RECIPE in getattr(error.obj, "__dict__", ()):
            reach.refuse(f"uses a `{type(error.obj).__name__}`")
        raise


def called_back(*arguments: Any) -> contextlib.AbstractContextManager[None]:
    """A context in which a built-in has `arguments`, and may call their real special methods."""
    things = containers.reachable(arguments)
    for thing in things:
        refuse_growing_list(thing)
    classes = {x if isinstance(x, type) else type(x) for x in things}
    wraps = any(type(x) is types.FunctionType and x.__closure__ for x in things)
    if not (wraps or any(map(containers.is_user_class, classes))):
        return contextlib.nullcontext()
    return _following(_Reach(current().outside, None), *arguments)


@contextlib.contextmanager
def _following(reach: _Reach, *things: Any) -> Iterator[None]:
    reach.follow([*things, np.random.mtrand._rand, vars(random)["_inst"]])
    reach.refuse_effects()
    saved = [(place, place.get()) for place in reach.places] if current().regions[1:] else []
    try:
        yield
    finally:
        for place, before in saved:
            _journal(place, before)
    reach.check()


def _journal(place: Any, before: Any) -> None:
    """Tell the open branches and loops of a write that has been made behind their backs."""
    after, is_container = place.get(), isinstance(place, Contents)
    if not (after.are(before) if is_container else after is before):
        place.set(before)
        if is_container:
            will_change(place.owner)
        else:
            current().touch(place, current().birth(place.owner))
        place.set(after)


def _is_code(x: Any) -> bool:
    return x is UNBOUND or isinstance(x, type | types.ModuleType) or hasattr(type(x), "__get__")


def _id_of(owner: Any, name: str) -> int:
    return id(names_in(owner).get(name, UNBOUND))


def _state_of(owner: Any, name: str) -> bytes:
    return fingerprint(names_in(owner).get(name, UNBOUND))


@functools.cache
def _state_under(name: str) -> Callable[[Any], bytes]:
    return functools.partial(_state_of, name=name)


def _held_by(function: types.FunctionType) -> list[Any]:
    parts = function.__defaults__, function.__kwdefaults__, function.__dict__
    return [*(cell.get() for cell in cells_of(function)), *filter(None, parts)]


def _function_state(function: types.FunctionType) -> tuple[types.CodeType, bytes]:
    held = _held_by(function)
    return function.__code__, fingerprint(held) if held else b""


class _Reach:
    """All that one call could read or write."""

    def __init__(self, outside: Outside, code: types.CodeType | None) -> None:
        """`code` is the function without source, or None for the methods that a built-in calls."""
        self.outside, self.code = outside, code
        self.names: set[str] = set()
        #: The user's classes and modules, by `id`; and the classes that could be called.
        self.holders: dict[int, Any] = {}
        self.constructed: set[int] = set()
        #: What it could write among the copies.
        self.places: list[Any] = []
        #: The real objects that it could reach, and the real names, each by `id`.
        self.real: dict[int, Any] = {}
        self.real_names: dict[tuple[int, str], Any] = {}
        #: A question, its subject, the answer before the call, and what to call the subject.
        self.states: list[tuple[Callable[[Any], Any], Any, Any, str]] = []
        self.calls_rewritten = False
        self._seen: dict[int, Any] = {}
        self._pending: list[tuple[Any, bool]] = []

    def follow(self, copies: Iterable[Any]) -> None:
        self._pending += [(x, False) for x in copies]
        while self._pending:
            while self._pending:
                x, is_real = self._pending.pop()
                if id(x) not in (seen := self.real if is_real else self._seen):
                    seen[id(x)] = x
                    self._pending += [(part, is_real) for part in self._parts(x, is_real)]
            for holder in [*self.holders.values()]:
                for name in filter(functools.partial(self._may_use, holder), [*vars(holder)]):
                    self._watch_name(holder, name)

    def _may_use(self, holder: Any, name: str) -> bool:
        is_method = isinstance(vars(holder)[name], staticmethod | classmethod | types.FunctionType)
        if is_method and name.startswith("__"):  # Python calls these without their being named.
            return name not in _CONSTRUCTORS or id(holder) in self.constructed or name in self.names
        return name in self.names or (bool(self.names & _REFLECTION) and name[:2] != "__")

    def _parts(self, x: Any, is_real: bool) -> Iterable[Any]:
        if is_user_function(x):
            return self._real_function(x) if type(x.__globals__) is dict else self._function(x)
        if isinstance(x, type):
            self.constructed.update(map(id, x.__mro__))
            self._hold(*x.__mro__)
        elif isinstance(x, types.ModuleType):
            self._hold(x)
        self._hold(*type(x).__mro__)
        if (is_real or not self.code) and type(x).__module__.startswith("rlx.api"):
            return ()  # A compiled function is traced as any other is.
        if container := containers.container_of(x):
            refuse_growing_list(x)
            if container.fill and not is_real:
                self.places.append(Contents(x))
            return container.split(x)[1]
        if type(x) in _GENERATORS:
            self.states.append((pickle.dumps, x, pickle.dumps(x), "a random generator"))
        elif isinstance(x, np.ndarray):  # Code without source has made it.
            if not is_real and current().conditional.conditional:
                self.states.append((fingerprint, x, fingerprint(x), "a plain array"))
        elif self.outside.is_opaque(x) and has_state(x) and not _is_code(x):
            self._watch(fingerprint, x, f"a `{type(x).__name__}`")
            self._pending += [(part, True) for part in getattr(x, "__dict__", {}).values()]
        elif callable(x) or _is_code(x):
            wrapped = (getattr(x, name, None) for name in WRAPPED)
            self._pending += [(part, True) for part in wrapped if is_user_function(part)]
        return options_of(x)

    def _hold(self, *things: Any) -> None:
        for x in things:
            if containers.is_user_namespace(x) and not current().birth(x):
                self.holders[id(x)] = x
                self.outside.lookups.ask(attribute_names, x)

    def _add_names(self, code: types.CodeType) -> set[str]:
        names = {name for inner in nested_code(code) for name in inner.co_names}
        self.names |= names
        steps = (step for inner in nested_code(code) for step in dis.get_instructions(inner))
        imported = (x.argval for x in steps if x.opname == "IMPORT_NAME")
        self._hold(*filter(None, map(sys.modules.get, imported)))
        return names

    def _function(self, copy: types.FunctionType) -> Iterable[Any]:
        code, namespace = copy.__code__, copy.__globals__
        if code not in self.outside.unrewritten:
            self.calls_rewritten = True
            return ()
        self._add_names(code)
        if deleted := globals_of(code, "DELETE"):
            self.refuse(f"deletes the global `{deleted[0]}`")
        self.places += [*cells_of(copy), *(Entry(namespace, x) for x in globals_of(code, "STORE"))]
        return [*_held_by(copy), *(Entry(namespace, name).get() for name in globals_of(code))]

    def _real_function(self, function: types.FunctionType) -> Iterable[Any]:
        names = self._add_names(function.__code__)
        if self.code and names & {"isinstance", "type"} and names & _TYPES:
            self.refuse(f"may call `{function.__qualname__}`, which tests the type of a number")
        self._watch(_function_state, function, f"the closure of `{function.__qualname__}`")
        for name in globals_of(function.__code__):
            self._watch_name(function.__globals__, name)
        self._pending += [(x, True) for x in (*_held_by(function), *(function.__closure__ or ()))]
        return ()

    def _watch_name(self, holder: Any, name: str) -> None:
        owner = vars(holder) if isinstance(holder, types.ModuleType) else holder
        if (id(owner), name) in self.real_names:
            return
        self.real_names[id(owner), name] = owner
        if _is_code(found := names_in(owner).get(name, UNBOUND)):
            before = id(self.outside.lookups.find(owner, name))
            self.states.append((functools.partial(_id_of, name=name), owner, before, f"`{name}`"))
        else:
            self._watch(_state_under(name), owner, f"`{name}`")
        self._pending.append((found, True))

    def _watch(self, question: Callable[[Any], Any], subject: Any, label: str) -> None:
        self.states.append((question, subject, self.outside.lookups.ask(question, subject), label))

    def refuse_effects(self) -> None:
        """What code without source does to the world would happen only while it is traced."""
        found = [*self._seen.values(), *self.real.values(), builtins] if self.code else []
        for x in found:
            if isinstance(x, types.ModuleType) and not containers.is_user_namespace(x):
                named = [vars(x)[name] for name in self.names & vars(x).keys()]
                found += [y for y in named if not any(y is other for other in found)]
            elif callable(x) and self.outside.hooks.has_effects(x):
                self.refuse(f"calls `{getattr(x, '__name__', type(x).__name__)}`")

    def check(self) -> None:
        """Call afterwards. The real things must be as they were, and as their copies are."""
        outside = self.outside
        if self.calls_rewritten:  # That may have returned anything which the trace has met.
            self.follow(x for token in outside.flat.tokens for x in _things_in(token))
        for question, subject, before, label in self.states:
            if question(subject) != before:
                self.refuse(f"changes {label}")
        for holder in self.holders.values():
            if outside.lookups.answers[attribute_names, id(holder)][2] != attribute_names(holder):
                self.refuse(f"gives `{holder.__name__}` another attribute")
        for (_, name), owner in self.real_names.items():
            if outside.has_rebound(owner, name):
                self.refuse(f"would not see this call's change to `{name}`")
        for x in filter(outside.has_changed, self.real.values()):
            self.refuse(f"would not see this call's change to a `{type(x).__name__}`")

    def refuse(self, what: str) -> NoReturn:
        if not (code := self.code):
            raise TraceError(
                f"A built-in calls the methods of these objects as they are, and one {what}.",
                hint="Call the method directly, or keep that value in an attribute of the object.",
            )
        raise TraceError(
            f"`{code.co_name}` runs as it is, since it has no source or uses `locals`, `eval` or "
            f"`exec`. It {what}, which rlx cannot follow there.",
            hint="Define it in a file or a notebook, or pass that state as an argument.",
            where=Source(code.co_filename, code.co_firstlineno, code.co_name),
        )


def _things_in(token: tuple[Any, ...]) -> list[Any]:
    if token[0] == "opaque":
        return [token[1].thing]
    return [token[1]] if token[0] in ("atom", "tree") else []
