"""`rlx.jit`: trace on the first call of each kind, and reuse what was compiled for the others."""

from __future__ import annotations

import functools
import threading
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from rlx import ir
from rlx.api.array import Array
from rlx.api.compiled import Compiled
from rlx.api.explain import Explanation
from rlx.api.pipeline import Options
from rlx.errors import DeviceError
from rlx.runtime.device import Device
from rlx.runtime.registry import get_device
from rlx.trace.calls import callee
from rlx.trace.flat import Flat
from rlx.trace.program import Call, trace_call
from rlx.trace.state import is_tracing

P = ParamSpec("P")
R = TypeVar("R")
Positions = int | str | Iterable[int | str]

#: How many compiled forms a function keeps; the oldest goes first.
CACHE_SIZE = 64
#: How many compilations it takes to warn that calls keep missing the cache.
MANY_COMPILATIONS = 12


class Jitted(Generic[P, R]):
    """A compiled function. See `rlx.jit`."""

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
        self._params, self._static, self._options = _as_set(params), _as_set(static), options
        self._cache: dict[tuple[Any, ...], list[Compiled]] = {}
        self._history: list[tuple[tuple[Any, ...], Compiled]] = []
        self._lock = threading.RLock()
        #: How many times the function has been compiled.
        self.compilations = 0

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_tracing():
            return callee(self._function)(*args, **kwargs)
        compiled, flat = self._compiled(args, kwargs)
        return compiled(flat)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def trace(self, *args: Any, **kwargs: Any) -> ir.Graph:
        """The graph of a call, as traced."""
        return trace_call(self._call(args, kwargs)).graph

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
        )

    def _call(self, args: Any, kwargs: Any) -> Call:
        return Call(self._function, args, kwargs, self._params, self._static)

    def _compiled(self, args: Any, kwargs: Any) -> tuple[Compiled, Flat]:
        call = self._call(args, kwargs)
        visible = call.flattened()
        key = tuple(visible.tokens)
        if found := self._lookup(key, visible):
            return found
        with self._lock:
            return self._lookup(key, visible) or self._compile(call, key, visible)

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
        if self.compilations == MANY_COMPILATIONS:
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


def _as_set(positions: Positions) -> frozenset[int | str]:
    return frozenset([positions] if isinstance(positions, int | str) else positions)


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
