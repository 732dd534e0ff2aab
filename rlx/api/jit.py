"""`rlx.jit`: trace on the first call of each kind, and reuse what was compiled for the others."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar, overload

from rlx import ir, passes
from rlx.api import overlap
from rlx.api.array import Array
from rlx.api.compiled import Compiled
from rlx.api.explain import Explanation
from rlx.api.graphs import graph_of
from rlx.api.pipeline import Options
from rlx.errors import DeviceError, Error
from rlx.runtime.device import Device
from rlx.runtime.registry import get_device
from rlx.trace import staging, trees
from rlx.trace.calls import callee
from rlx.trace.flat import Flat, Watch
from rlx.trace.program import Call, trace_call
from rlx.trace.state import is_tracing

P = ParamSpec("P")
R = TypeVar("R")
Positions = int | str | Iterable[int | str]

#: How many compiled forms a function keeps; the oldest goes first.
CACHE_SIZE = 64
#: How many compilations it takes to warn that calls keep missing the cache.
MANY_COMPILATIONS = 12

_disabled = contextvars.ContextVar("disabled", default=os.environ.get("RLX_DISABLE_JIT") == "1")


class Jitted(Generic[P, R]):
    """A compiled function. See `rlx.jit`."""

    _warns = True
    #: Whether the function also runs as plain Python, as a gradient does not.
    _optional = True

    def __init__(
        self,
        function: Callable[P, R],
        device: str | None,
        backend: str | None,
        params: Positions,
        static: Positions,
        options: Options,
    ) -> None:
        if not callable(function):
            raise TypeError(f"rlx.jit takes a function, not {type(function).__name__!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._device, self._backend = function, device, backend
        self._params = _arguments(function, "params", params)
        self._static, self._options = _arguments(function, "static", static), options
        self._watch = Watch(function)
        self._cache: dict[tuple[Any, ...], list[Compiled]] = {}
        self._history: list[tuple[tuple[Any, ...], Compiled]] = []
        self._lock = threading.RLock()
        #: How many times the function has been compiled.
        self.compilations = 0

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_tracing():
            return self._inline(lambda: callee(self._function)(*args, **kwargs))
        if _disabled.get() and self._optional:
            return self._function(*args, **kwargs)
        compiled, flat = self._compiled(args, kwargs)
        try:
            return compiled(flat)
        except overlap.Overlap:
            if (parts := overlap.as_parts(args)) is None:
                raise
        return self._on_parts(*parts, **kwargs)

    @functools.cached_property
    def _on_parts(self) -> Callable[..., R]:
        function = functools.partial(overlap.call_on_parts, self._function)
        jitted = Jitted(function, self._device, self._backend, (), self._static, self._options)
        jitted._optional = False
        return jitted

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else BoundJitted(self, instance)

    def trace(self, *args: Any, **kwargs: Any) -> ir.Graph:
        """The graph of a call as traced, from the arrays it is given to those it returns."""
        return graph_of(self._call(args, kwargs))

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """What a call is compiled to. It does not run the call."""
        compiled, flat = self._compiled(args, kwargs)
        report = compiled.executable.report()
        return Explanation(
            self._device_for(flat).name,
            compiled.graph,
            report.kernels,
            report.arena_bytes,
            report.host_steps,
            report.text,
            compiled.advice(self._options),
        )

    def _inline(self, run: Callable[[], R]) -> R:
        """Inside another compiled function, only the precision still applies."""
        if not (precision := self._options.precision):
            return run()
        return staging.through(
            lambda graph, operands: ir.inline(passes.with_precision(graph, precision), operands),
            run,
        )

    def _call(self, args: Any, kwargs: Any) -> Call:
        return Call(self._function, args, kwargs, self._params, self._static)

    def _compiled(self, args: Any, kwargs: Any) -> tuple[Compiled, Flat]:
        visible = self._watch.flattened(args, kwargs)
        key = tuple(visible.tokens)
        if found := self._lookup(key, visible):
            return found
        with self._lock:
            return self._lookup(key, visible) or self._compile(
                self._call(args, kwargs), key, visible
            )

    def _lookup(self, key: tuple[Any, ...], visible: Flat) -> tuple[Compiled, Flat] | None:
        for compiled in self._cache.get(key, ()):
            flat = compiled.program.with_hidden(visible)
            if flat and not compiled.program.changed_constants(flat):
                return compiled, flat
        return None

    def _compile(self, call: Call, key: tuple[Any, ...], visible: Flat) -> tuple[Compiled, Flat]:
        self._device_for(visible)  # An absent device is reported before any work is done.
        like, changed = None, []
        for earlier in self._cache.get(key, ()):
            if flat := earlier.program.with_hidden(visible):
                like, changed = earlier.program, earlier.program.changed_constants(flat)
                break
        program = trace_call(call, like, changed)
        flat = program.with_hidden(visible)
        assert flat, "tracing changes only copies"
        compiled = Compiled(program, self._device_for(flat), self._options, flat)
        self._cache[key] = [compiled, *self._cache.get(key, ())]
        self._history.append((key, compiled))
        if len(self._history) > CACHE_SIZE:
            old_key, old = self._history.pop(0)
            if rest := [x for x in self._cache.pop(old_key) if x is not old]:
                self._cache[old_key] = rest
        self.compilations += 1
        if self.compilations == MANY_COMPILATIONS and self._warns:
            self._warn(program.graph, bool(changed))
        return compiled, flat

    def _warn(self, graph: ir.Graph, by_value: bool) -> None:
        before = self._history[-2][1].program
        now = self._history[-1][1].program
        names = [
            name
            for name in {*now.summary, *before.summary}
            if now.summary.get(name) != before.summary.get(name)
        ]
        what = "value" if by_value else "shape, type or structure"
        warnings.warn(
            f"`{graph.name}` has been compiled {self.compilations} times, last because the {what} "
            f"of {', '.join(f'`{name}`' for name in sorted(names))} changed.",
            stacklevel=5,
        )

    def _device_for(self, flat: Flat) -> Device:
        found = {x.buffer.device for x in flat.leaves if isinstance(x, Array)}
        if self._device or self._backend or not found:
            name = self._device or next((device.name for device in found), None)
            found.add(get_device(name, self._backend))
        if len(found) > 1:
            raise DeviceError(
                f"One call cannot span the devices {sorted(device.name for device in found)}.",
                hint="Move the arrays to the function's device with `rlx.device_put`.",
            )
        return found.pop()


class BoundJitted(functools.partial[Any]):
    """A compiled method of one instance, which `trace` and `explain` are given too."""

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # `inspect.signature` would follow it, and show `self`.
            raise AttributeError(name)
        found = getattr(self.func, name)
        return functools.partial(found, *self.args) if name in ("trace", "explain") else found

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, BoundJitted) and other.func is self.func
        return same and other.args[0] is self.args[0]  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.func, id(self.args[0])))

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.func.__doc__


@contextlib.contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Within this context and thread, `rlx.jit` functions run as plain Python, for a debugger.

    `RLX_DISABLE_JIT=1` does so for a whole process. Gradients and other transforms still compile.
    """
    token = _disabled.set(disable)
    try:
        yield
    finally:
        _disabled.reset(token)


trees.CONTAINERS[BoundJitted] = trees.CONTAINERS[functools.partial]
# Inside a trace a compiled function is the function itself, with whatever that closes over.
trees.CONTAINERS[Jitted] = trees.Container(
    lambda x: (x._options, [x._function]),
    lambda cls, options, parts: cls(parts[0], None, None, (), (), options),
)


def transformed(transform: Callable[..., Any], fn: Any, *settings: Any) -> Jitted[..., Any]:
    """`transform(fn, *settings, ...)` as a compiled function, which takes after `fn`."""
    if not callable(fn):
        raise TypeError(f"Only a function can be transformed, not {type(fn).__name__!r}")
    if not is_tracing():
        with contextlib.suppress(TypeError):  # Something is unhashable.
            return _transformed_before(transform, fn, *settings)
    return _transformed(transform, fn, *settings)


def _transformed(transform: Callable[..., Any], fn: Any, *settings: Any) -> Jitted[..., Any]:
    function = functools.partial(transform, fn, *settings)
    functools.update_wrapper(function, fn, updated=())
    if isinstance(fn, Jitted):
        jitted = Jitted(function, fn._device, fn._backend, fn._params, fn._static, Options())
    elif isinstance(fn, BoundJitted):
        jitted = jit(function, device=fn._device, backend=fn._backend)
    else:
        jitted = jit(function)
    jitted._optional = False
    return jitted


#: So that `rlx.grad(f)(x)` in a loop compiles once.
_transformed_before = functools.lru_cache(CACHE_SIZE)(_transformed)


def compiles_itself(function: Callable[P, R]) -> Jitted[P, R]:
    """One of rlx's own functions. It serves many programs, so recompiling is no cause to warn."""
    jitted = jit(function)
    jitted._warns = jitted._optional = False
    return jitted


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


@overload
def jit(fn: Callable[P, R], **options: Any) -> Jitted[P, R]: ...
@overload
def jit(fn: None = None, **options: Any) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(  # type: ignore[misc]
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
        backend: "xla" to run on a GPU through XLA rather than through generated kernels.
    """

    def wrap(function: Callable[..., Any]) -> Jitted[..., Any]:
        return Jitted(function, device, backend, params, static, Options(precision))

    return wrap if fn is None else wrap(fn)
