"""NumPy on an `rlx.Array` outside compiled code: each operation is a small compiled function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rlx import cache
from rlx.errors import TraceError
from rlx.trace.arrays.tracer import METHODS, PROPERTIES
from rlx.trace.core import containers
from rlx.trace.core.state import is_tracing
from rlx.trace.host.arguments import Resident
from rlx.trace.numpy import load_families, registry, ufuncs
from rlx.trace.python.calls import callee

if TYPE_CHECKING:
    from rlx.api.array import Array


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One for each operation, so that none pushes another's compiled forms out of the cache."""
    # An operation on an `Array` is a compiled call, and a compiled call makes an `Array`.
    from rlx.api.jit import compiles_itself

    return compiles_itself(lambda *args, **kwargs: callee(function)(*args, **kwargs))


cache.on_clear(_compiled.cache_clear)


def on_device(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_tracing():
        raise TraceError(
            "This `rlx.Array` is held by an object that rlx cannot look inside.",
            hint="Pass the array as an argument.",
        )
    return _compiled(function)(*args, **kwargs)


def subscript(access: Callable[..., Any], x: Array, index: Any, *value: Any) -> Any:
    """Read or write `x[index]`. A bad index from the host raises now, and leaves `x` unharmed."""
    if not any(isinstance(part, Resident) for part in containers.leaves(index)):
        np.broadcast_to(False, x.shape)[index]
    return on_device(access, x, index, *value)


def _on_host(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """NumPy's own code, on copies. They are read-only, as a write to one would be lost."""

    def copy(x: Any) -> Any:
        if isinstance(x, Resident):
            x = np.asarray(x)
            x.flags.writeable = False
        return x

    args, kwargs = containers.map_data(copy, (args, kwargs))
    return function(*args, **kwargs)


def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a NumPy function or a ufunc's method: on the device, if rlx can compile it."""
    load_families()
    ufunc = getattr(function, "__self__", function)
    known = registry.lookup(ufunc) or ufuncs.UFUNCS.keys() & {ufunc, registry.name_of(ufunc)}
    return (on_device if known else _on_host)(function, *args, **kwargs)


@functools.cache
def _method(name: str) -> Callable[..., Any]:
    return lambda x, /, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def attribute(x: Array, name: str) -> Any:
    """An attribute of `ndarray`."""
    load_families()
    if name in PROPERTIES:
        return on_device(PROPERTIES[name], x)
    return functools.partial(on_device if name in METHODS else _on_host, _method(name), x)
