"""`rlx.jit`: trace on the first call of each kind, and reuse what was compiled for the others."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from rlx import ir, passes, progress
from rlx.api.array import Array
from rlx.api.calls import overlap
from rlx.api.calls.compiled import Compiled
from rlx.api.calls.flexible import Flexible, NeedsExact
from rlx.api.calls.forms import CACHE_SIZE, Forms
from rlx.api.calls.pipeline import Options
from rlx.api.calls.rehearsal import Rehearsed
from rlx.api.debugging import paths
from rlx.api.debugging.modes import NANS, PLAIN, modes, switched
from rlx.api.debugging.nans import call_watched
from rlx.api.decorated import Decorated
from rlx.api.graphs.standalone import graph_of
from rlx.api.reports import advice
from rlx.api.reports.explain import Explanation, explain
from rlx.api.reports.profile import Profile, profile
from rlx.api.tracebacks import hide_frames, hides_frames
from rlx.errors import DeviceError, Error, user_source
from rlx.journal import Journal
from rlx.runtime.device import Device
from rlx.runtime.registry import get_device
from rlx.trace.core import budget, containers
from rlx.trace.core.guesses import Guesses, Miss
from rlx.trace.core.state import abandon, is_tracing
from rlx.trace.flow import subgraphs
from rlx.trace.host.arguments import Flat, flattened
from rlx.trace.host.edits import Conflict
from rlx.trace.host.traps import refuse_traps
from rlx.trace.host.variation import Choices
from rlx.trace.program import Call, Program, trace_call
from rlx.trace.python.calls import callee
from rlx.trace.syntax import texts
from rlx.trace.world.running import HostMiss

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
Positions = int | str | Iterable[int | str]

#: How many compilations it takes to warn that calls keep missing the cache.
MANY_COMPILATIONS = 12
#: Those of a `Jitted`. IPython's autoreload may add the last.
_OWN_ATTRIBUTES = {*functools.WRAPPER_ASSIGNMENTS, "__wrapped__", "_function", "_settings"}
_OWN_ATTRIBUTES |= {"_forms", "_shell", "_on_parts", "__code__"}


#: What a run may end in, after which its call may start over.
_SETBACKS = (Miss, Rehearsed, NeedsExact, Conflict, overlap.Overlap, MemoryError)


class Learning(enum.Enum):
    """How a new trace finds out what its host calls give, so that few compilations are wasted."""

    IF_UNSURE = "It is rehearsed, if it has a guess that no run has shown."
    FIRST = "It is rehearsed, as one miss seldom comes alone."
    BY_TRIALS = "It tries what it can on samples, and is compiled."


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that makes a compiled function what it is, besides the function."""

    device: str | None = None
    backend: str | None = None
    params: frozenset[int | str] = frozenset()
    static: frozenset[int | str] = frozenset()
    options: Options = Options()  # noqa: RUF009 (it is frozen)
    #: Whether the function also runs as plain Python, as a gradient does not.
    optional: bool = True
    #: Whether it serves many programs. A new size then says nothing of the next, or of a mistake.
    is_rlxs_own: bool = False


class Jitted(Decorated, Generic[P, R]):
    """A compiled function. See `rlx.jit`."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[P, R]

    def __init__(
        self, function: Callable[P, R], settings: Settings, forms: Forms | None = None
    ) -> None:
        """Any functions that have equal settings may share their `forms`."""
        super().__init__(function)
        self._function, self._settings, self._forms = function, settings, forms or Forms()
        self._shell = _Shell(settings, (), self._forms)

    @property
    def compilations(self) -> int:
        """How many times the function has been compiled."""
        return self._forms.count

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_tracing():
            return self._inline(lambda: callee(self._function)(*args, **kwargs))
        if (on := modes.get()) and PLAIN in on and self._settings.optional:
            return self._function(*args, **kwargs)
        try:
            found = None if on else self._forms.recognise(self._function, args, kwargs)
            if not found:
                return self._run(args, kwargs)
            if found[0].program.needs_journal:
                return self._run(args, kwargs, found)
            try:
                return found[0](found[1])
            except _SETBACKS as raised:
                setback = raised
            return self._run(args, kwargs, found, setback)
        except Exception as error:
            if isinstance(error, Error) and error.culprit is not None:
                paths.name_culprit(error, self._call(args, kwargs))
            hide_frames(error)
            raise

    def _run(self, args: Any, kwargs: Any, found: Any = None, setback: Any = None) -> Any:
        with Journal() as opened:
            return self._until_done(opened, args, kwargs, found, setback)

    def _until_done(self, opened: Journal, args: Any, kwargs: Any, found: Any, setback: Any) -> Any:
        """Run forms until one sees the call through. `setback` is what the last one raised."""
        exact = watches = NANS in (modes.get() or ())
        learning = Learning.IF_UNSURE
        while True:
            if setback:
                opened.pause()
                compiled, found = found[0], None
            match setback:
                case Miss():
                    self._forms.learn(setback, compiled)
                    learning = (
                        Learning.FIRST if isinstance(setback, HostMiss) else Learning.IF_UNSURE
                    )
                case Rehearsed():
                    learning = Learning.BY_TRIALS
                case NeedsExact():
                    exact = True
                case MemoryError():
                    self._forms.forget_guesses(compiled)
                    raise setback
                case Conflict() if not compiled.can_repeat:
                    raise setback
                case overlap.Overlap():
                    if (parts := overlap.as_parts(args)) is None:
                        raise setback
                    return self._on_parts._until_done(opened, parts, kwargs, None, None)
            found = found or self._compiled(args, kwargs, exact=exact, learning=learning)
            try:
                if watches:
                    return call_watched(found[0], found[1], self._call(args, kwargs))
                return found[0](found[1])
            except _SETBACKS as raised:
                setback = raised

    @functools.cached_property
    def _on_parts(self) -> Jitted[..., R]:
        function = functools.partial(overlap.call_on_parts, self._function)
        settings = dataclasses.replace(self._settings, params=frozenset(), optional=False)
        return Jitted(function, settings)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Jitted[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> Jitted[Q, R]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else BoundJitted(self, instance)

    def __repr__(self) -> str:
        return f"rlx.jit({self._function!r})"

    def _parts(self) -> tuple[Any, ...]:
        return self._function, self._settings

    def _take_parts(self, *parts: Any) -> None:
        vars(self).pop("_on_parts", None)
        Jitted.__init__(self, *parts)

    @hides_frames
    def trace(self, *args: Any, **kwargs: Any) -> ir.Graph:
        """The graph of a call as traced, from the arrays it is given to those it returns."""
        refuse_if_tracing("trace")
        return graph_of(self._call(args, kwargs))

    @hides_frames
    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """What a call is compiled to. It does not run the call."""
        refuse_if_tracing("explain")
        compiled, flat = self._compiled(args, kwargs)
        hints = tuple(advice.about(compiled, flat))
        name = compiled.device.name
        return explain(name, compiled.graph, compiled.executable, compiled.program, hints)

    @hides_frames
    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Where the time of a call goes. It is run several times, and writes only to copies."""
        refuse_if_tracing("profile")
        while True:
            compiled, flat = self._compiled(args, kwargs)
            try:
                return profile(compiled, flat)
            except Miss as miss:
                self._forms.learn(miss, compiled)

    def _inline(self, run: Callable[[], R]) -> R:
        """Inside another compiled function, only the precision still applies."""
        if not (precision := self._settings.options.precision):
            return run()
        return subgraphs.through(
            lambda graph, operands: ir.inline(passes.with_precision(graph, precision), operands),
            run,
        )

    def _call(self, args: Any, kwargs: Any) -> Call:
        params, static = self._settings.params, self._settings.static
        return Call(self._function, args, kwargs, params, static, guesses=self._forms.guesses)

    def _compiled(
        self, args: Any, kwargs: Any, *, exact: bool = True, learning: Learning = Learning.BY_TRIALS
    ) -> tuple[Compiled, Flat]:
        """The form for a call. With `exact`, it is one for the call's very sizes."""
        refuse_traps()
        call, visible = self._call(args, kwargs), flattened(self._function, args, kwargs)
        exact = exact or self._settings.is_rlxs_own
        if found := self._forms.find(call, visible, exact=exact):
            return found
        with self._forms.lock, budget.deep_stack():
            try:
                found = self._forms.find(call, visible, exact=exact)
                return found or self._compile(call, visible, learning, exact=exact)
            except KeyboardInterrupt:
                abandon()  # It may have come while a trace was being opened or closed.
                raise

    def _compile(
        self, call: Call, visible: Flat, learning: Learning, *, exact: bool
    ) -> tuple[Compiled, Flat]:
        device = self._device_for(visible)  # An absent one is reported before any work is done.
        variation = self._forms.variation(visible)
        before = copy.deepcopy(vars(variation))
        choices = Choices(variation, exact=exact, stagger=device.stagger, packs_large=not exact)
        name = getattr(self, "__name__", "a function")
        with progress.stage(f"tracing {name}") as tracing:
            program, flat = trace_call(call._replace(tries=learning is Learning.BY_TRIALS), choices)
        key = tuple(flat.tokens[: len(flat.tokens) - len(program.hidden)])
        device = self._device_for(flat)
        form = Flexible if program.sizes else Compiled
        if learning is Learning.FIRST or (learning is Learning.IF_UNSURE and program.is_unsure):
            vars(variation).update(before)  # Only a trace that is compiled counts.
            return form(program, device, self._settings.options, flat, rehearses=True), flat
        with progress.stage(f"compiling {name} for {device.name}") as compiling:
            compiled = form(program, device, self._settings.options, flat)
        compiled.stages = tracing, compiling
        forms = len(self._forms.history)
        self._forms.add(key, compiled)
        replaces_a_miss = len(self._forms.history) <= forms < CACHE_SIZE
        if forms and not replaces_a_miss and not self._settings.is_rlxs_own:
            self._tell_why(program)
        return compiled, flat

    def _tell_why(self, program: Program) -> None:
        (old_key, old), (key, _) = self._forms.history[-2:]
        by_value = (old_key, old.program.hidden) == (key, program.hidden) and not program.sizes
        what, name = "value" if by_value else "shape, type or structure", program.graph.name
        names = ", ".join(f"`{argument}`" for argument in self._forms.latest_change())
        message = (
            f"`{name}` has been compiled {self.compilations} times, last because the "
            f"{what} of {names or 'what it reads'} changed."
        )
        if program.needed_at:
            message += f" This line needs it to be fixed when compiling:\n{program.needed_at}"
        progress.logger.info(message)
        if len(self._forms.history) == MANY_COMPILATIONS and (call := user_source()):
            warnings.warn_explicit(message, UserWarning, call.file, call.line)

    def _device_for(self, flat: Flat) -> Device:
        found = {x.buffer.device for x in flat.leaves if isinstance(x, Array)}
        name, backend = self._settings.device, self._settings.backend
        chosen = None
        if name or backend or not found:
            chosen = get_device(name or next((device.name for device in found), None), backend)
            found.add(chosen.owner)
        if len(found) == 1:
            return chosen or found.pop()
        if len(names := sorted({device.name for device in found})) > 1:
            raise DeviceError(
                f"One call cannot span the devices {names}.",
                hint="Move the arrays to the function's device with `rlx.device_put`.",
            )
        raise DeviceError(
            f"One call cannot span two backends, or two meshes, of {names[0]!r}.",
            hint='Arrays on a GPU belong to rlx\'s own kernels: leave out backend="xla", or pass '
            "NumPy arrays. Put sharded arrays on one mesh.",
        )


class BoundJitted(functools.partial[Any]):
    """A compiled method of one instance, which `trace` and its kin are given too."""

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # `inspect.signature` would follow it, and show `self`.
            raise AttributeError(name)
        found = getattr(self.func, name)
        takes_call = name in ("trace", "explain", "profile")
        return functools.partial(found, *self.args) if takes_call else found

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, BoundJitted) and other.func is self.func
        return same and other.args[0] is self.args[0]  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.func, id(self.args[0])))

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.func.__doc__


def settings_of(function: Any) -> Settings:
    """Those of a compiled function, and otherwise the defaults."""
    if isinstance(function, Jitted):
        return function._settings
    if not isinstance(function, BoundJitted):
        return Settings()
    # A method's positions count `self`, but each is listed by its name too.
    own = settings_of(function.func)
    params, static = (
        frozenset(x for x in y if isinstance(x, str)) for y in (own.params, own.static)
    )
    return dataclasses.replace(own, params=params, static=static)


def guesses_of(function: Any) -> Guesses | None:
    """What the runs of a compiled function have shown."""
    function = function.func if isinstance(function, BoundJitted) else function
    return function._forms.guesses if isinstance(function, Jitted) else None


def refuse_if_tracing(name: str) -> None:
    if is_tracing():
        raise Error(f"`{name}` cannot be called in compiled code.", hint="Call it outside.")


def disable_jit(disable: bool = True) -> contextlib.AbstractContextManager[None]:
    """Within this context and thread, `rlx.jit` functions run as plain Python, for a debugger.

    `RLX_DISABLE_JIT=1` does so for a whole process. Gradients and other transforms still compile.
    """
    return switched(PLAIN, disable)


@dataclasses.dataclass(frozen=True)
class _Shell:
    """A compiled function without the function. A copy of a tree keeps what has been compiled."""

    settings: Settings
    attributes: tuple[str, ...]
    forms: Forms = dataclasses.field(compare=False)


def _split(x: Jitted[..., Any]) -> tuple[_Shell, list[Any]]:
    """Programs keep settings in the attributes of a function, so those come along."""
    if _OWN_ATTRIBUTES.issuperset(state := vars(x)):
        return x._shell, [x._function]
    added = {name: value for name, value in state.items() if name not in _OWN_ATTRIBUTES}
    return _Shell(x._settings, (*added,), x._forms), [x._function, *added.values()]


def _rebuilt(cls: type[Jitted[..., Any]], shell: _Shell, parts: Sequence[Any]) -> Any:
    made = cls(parts[0], shell.settings, shell.forms)
    vars(made).update(zip(shell.attributes, parts[1:]))
    return made


containers.CONTAINERS[BoundJitted] = containers.CONTAINERS[functools.partial]
# Inside a trace a compiled function is the function itself, with whatever that closes over.
containers.CONTAINERS[Jitted] = containers.Container(_split, _rebuilt)


def transformed(transform: Callable[..., Any], fn: Any, *details: Any) -> Jitted[..., Any]:
    """`transform(fn, *details, ...)` as a compiled function, which takes after `fn`."""
    if not callable(fn):
        raise TypeError(f"Only a function can be transformed, not {type(fn).__name__!r}")
    function = functools.partial(transform, fn, *details)
    functools.update_wrapper(function, fn, updated=())
    settings = _for_transforms(settings_of(fn))
    if is_tracing():
        return Jitted(function, settings)
    return Jitted(function, settings, _shared_forms(settings, transform, _kin(fn), repr(details)))


@functools.lru_cache(CACHE_SIZE)
def _for_transforms(settings: Settings) -> Settings:
    """The function's precision applies within it, as it is inlined."""
    return dataclasses.replace(settings, options=Options(), optional=False, is_rlxs_own=False)


def _kin(fn: Any) -> Any:
    """What `fn` has in common with those that a loop makes anew, such as lambdas."""
    if isinstance(fn, Jitted):
        return fn._forms
    if isinstance(fn, functools.partial):
        return _kin(fn.func)
    return getattr(fn, "__code__", None) or getattr(fn, "__name__", type(fn))


#: So that `rlx.grad(f)(x)` in a loop compiles once.
_shared_forms = functools.lru_cache(CACHE_SIZE)(lambda *key: Forms())


def compiles_itself(function: Callable[P, R]) -> Jitted[P, R]:
    """One of rlx's own functions. It is compiled for each size, and never warns of that."""
    return Jitted(function, Settings(optional=False, is_rlxs_own=True))


def _arguments(function: Any, option: str, positions: Positions) -> frozenset[int | str]:
    """The arguments that an option lists, by name too, as a call may pass them by keyword."""
    listed = [positions] if isinstance(positions, int | str) else list(positions)
    if not listed:
        return frozenset()
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have none.
        return frozenset(listed)
    declared = signature.parameters.values()
    kinds = {p.kind.name for p in declared}
    ordered = [p.name for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names = [p.name for p in declared if not p.kind.name.startswith("VAR")]
    for x in listed:
        named = isinstance(x, str) and (x in names or "VAR_KEYWORD" in kinds)
        placed = isinstance(x, int) and x >= 0 and (x < len(ordered) or "VAR_POSITIONAL" in kinds)
        if not named and not placed:
            raise Error(
                f"`{option}` lists {x!r}, but the function has no such argument.",
                hint=f"Give positions from 0, or names. Its arguments are {signature}.",
            )
    return frozenset([*listed, *(name for i, name in enumerate(ordered) if i in listed)])


class _Keywords(TypedDict, total=False):
    device: str | None
    params: Positions
    static: Positions
    precision: str | None
    backend: str | None


@overload
def jit(fn: Callable[P, R], **options: Unpack[_Keywords]) -> Jitted[P, R]: ...
@overload
def jit(
    fn: None = None, **options: Unpack[_Keywords]
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    *,
    device: str | None = None,
    params: Positions = (),
    static: Positions = (),
    precision: str | None = None,
    backend: str | None = None,
) -> Any:
    """Compile a NumPy function. Use it as `@rlx.jit` or `@rlx.jit(device="cuda")`.

    Args:
        device: where it runs; by default where its `rlx.Array` arguments are, else on the device
            that `RLX_DEVICE` names, else on the best one there is.
        params: the positions or names of arguments that seldom change, such as weights. Work that
            depends on them alone is done once, if they are on the device.
        static: the positions or names of arguments whose numbers are always compiled in.
        precision: "tf32", "bfloat16" or "float16", for matrix products at that precision.
        backend: "xla" to run through XLA, whatever the function; on "cpu", "native" never to.
    """

    def wrap(function: Callable[..., Any]) -> Jitted[..., Any]:
        if not callable(function):
            raise TypeError(f"rlx.jit takes a function, not {type(function).__name__!r}")
        if inspect.isfunction(function):  # Its file may be edited before the first call.
            texts.of_file(function.__code__.co_filename, function.__globals__)
        listed = _arguments(function, "params", params), _arguments(function, "static", static)
        return Jitted(function, Settings(device, backend, *listed, Options(precision)))

    return wrap if fn is None else wrap(fn)
