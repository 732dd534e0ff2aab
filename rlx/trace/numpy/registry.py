"""Which of NumPy's functions have a traced implementation, and how a call reaches it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rlx.errors import TraceError
from rlx.trace.arrays import arranging, dtypes, indexing, operations, views
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.storage import entangle
from rlx.trace.arrays.tracer import (
    METHODS,
    PROPERTIES,
    UNTRACED_KINDS,
    Kind,
    Tracer,
    lift,
    new_array,
)
from rlx.trace.core import containers, coverage
from rlx.trace.core.known import insist
from rlx.trace.core.state import current, now

#: What implementations take and return: a tracer, or anything that NumPy would make an array of.
Array = Any
Function = TypeVar("Function", bound=Callable[..., Any])

#: By NumPy function; by dotted name for SciPy's, so that SciPy need not be imported.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
#: Functions that are traced even with no traced argument, rather than run and made a constant.
CREATORS: set[Any] = set()
#: Functions that give items to loop over, whose number may depend on a size.
ITEMISERS: list[Any] = []


@functools.cache
def since(version: str) -> bool:
    """Whether NumPy is this new. Where versions differ, rlx does as the installed one does."""
    return bool(np.lib.NumpyVersion(np.__version__) >= f"{version}.0.dev0")


#: How an array of counts or choices must cast to int64. Only uint64 tells the two apart.
INDEX_CASTING = "same_kind" if since("2.6") else "safe"


def implements(
    *functions: Any,
    method: str = "",
    creates: bool = False,
    exact_order: bool = False,
    itemises: bool = False,
) -> Callable[[Function], Function]:
    """Register the implementation of some functions, and of the `ndarray` method so named.

    It takes NumPy's parameters under their names and in their order; one that it leaves out is
    refused. If it has an `out` parameter it may ignore it, as the result is stored there for it.
    A new array is taken to be in C order if the arguments are, and else in an unknown order,
    unless `exact_order` says that the implementation has set NumPy's order itself.
    `creates` and `itemises` add the functions to `CREATORS` and `ITEMISERS`.
    """

    def register(implementation: Function) -> Function:
        for function in functions:
            FUNCTIONS[function] = _entry(implementation, name_of(function), exact_order)
        if method:
            METHODS[method] = _entry(implementation, f"ndarray.{method}", exact_order)
        if creates:
            CREATORS.update(functions)
        if itemises:
            ITEMISERS.extend(functions)
        return implementation

    return register


def attribute(name: str) -> Callable[[Function], Function]:
    """Register the implementation of an attribute of `ndarray`."""

    def register(implementation: Function) -> Function:
        PROPERTIES[name] = implementation
        return implementation

    return register


def name_of(function: Any) -> str:
    if isinstance(function, str):
        return function
    name = getattr(function, "__name__", None) or repr(function)
    # SciPy's ufuncs do not say where they are from, and another library's may share their names.
    is_scipys = getattr(sys.modules.get("scipy.special"), name, None) is function
    module = getattr(function, "__module__", None) or ("scipy.special" if is_scipys else "")
    public = [part for part in module.split(".") if part and not part.startswith("_")]
    if public == ["scipy", "stats"] and hasattr(function, "__self__"):
        name = f"{getattr(function.__self__, 'name', type(function.__self__).__name__)}.{name}"
    is_nested = public[1:3] in (["spatial", "distance"], ["sparse", "linalg"])
    return ".".join([*public[: 3 if is_nested else 2], name])


def lookup(function: Any) -> Callable[..., Any] | None:
    if found := function.__hash__ and FUNCTIONS.get(function):
        return found
    owner = getattr(function, "__self__", None)
    if (members := coverage.members_of(owner)) is not None:
        member = members.get(function.__name__)
        return member and functools.partial(member, owner)
    coverage.load_family(name := name_of(function))
    return FUNCTIONS.get(name)


def needs_tracing(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call is left to its implementation, as against being worked out now."""
    given = [*args, *kwargs.values()]
    if function in CREATORS or operations.has_tracer(given) or name_of(function) in CREATORS:
        return True
    given.append(getattr(function, "__self__", None))
    objects = [x for x in given if coverage.members_of(x) is not None]
    return operations.has_tracer(containers.leaves(objects))


def unsupported(what: str) -> TraceError:
    """The refusal of a function or of one of its arguments. A call then goes to the host."""
    hint = "Write it with other NumPy functions, or in a function marked `@rlx.host`."
    return coverage.Uncovered(f"{what} is not supported in compiled code.", hint=hint)


def _entry(implementation: Callable[..., Any], name: str, exact_order: bool) -> Callable[..., Any]:
    signature = functools.cache(lambda: inspect.signature(implementation))

    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs = {key: value for key, value in kwargs.items() if value is not np._NoValue}  # type: ignore[attr-defined]
        try:
            bound = signature().bind(*args, **kwargs)
        except TypeError as error:
            raise unsupported(f"This call of `{name}` ({error})") from None
        if (dtype := bound.arguments.get("dtype")) is not None and not np.dtype(dtype).isnative:
            raise unsupported(f"`{name}` with a dtype of another byte order")
        if (out := bound.arguments.get("out")) is not None:
            check_writeable(out, name)
            casting = "unsafe" if kwargs.get("casting") == "unsafe" else "same_kind"
            return store_result(out, implementation(*args, **kwargs), name, casting)
        start = now()
        outcome = implementation(*args, **kwargs)
        given = (*args, *kwargs.values())
        return outcome if exact_order else with_usual_order(outcome, start, given)

    return call


def with_usual_order(outcome: Any, start: int, args: Any) -> Any:
    """Forget the memory order that an implementation's own steps happened to give its results."""
    if isinstance(outcome, tuple | list):
        make = getattr(outcome, "_make", type(outcome))
        parts = make(with_usual_order(item, start, args) for item in outcome)
        return current().made(parts) if make is list else parts
    if isinstance(outcome, np.ndarray):
        return lift(outcome)
    if not isinstance(outcome, Tracer) or outcome.storage.born < start or outcome.storage.twins:
        return outcome
    if outcome.kind is not Kind.ARRAY:
        return outcome
    given = [x for arg in args for x in (arg if type(arg) in (tuple, list) else [arg])]
    plain = outcome.ndim < 2 or all(
        views.is_dense_order(x.map) for x in given if isinstance(x, Tracer)
    )
    return new_array(outcome.value, outcome.dims, "C" if plain else None)


def check_writeable(out: Any, name: str) -> None:
    if not isinstance(out, Tracer) or out.kind is not Kind.ARRAY:
        if isinstance(out, np.ndarray):
            raise unsupported(f"An `out=` of `{name}` that was made outside compiled code")
        raise TypeError("return arrays must be of ArrayType")
    if not out.is_writeable():
        raise ValueError("output array is read-only")


def check_storable(dtype: np.dtype, out: Tracer, name: str, casting: str) -> None:
    if not dtypes.can_cast(dtype, out.dtype, casting):
        raise TypeError(
            f"Cannot cast {name!r} output from {dtype!r} to {out.dtype!r} "
            f"with casting rule {casting!r}"
        )


def as_mask(where: Any) -> Tracer | None:
    """A `where=` argument, or None for all. Numbers and lists are converted, but no array is."""
    if isinstance(where, Tracer) and where.kind is Kind.ARRAY and where.dtype != bool:
        raise TypeError(f"`where` must be boolean, not {where.dtype}")
    return None if where is True else operations.asarray(where, bool)


def store_result(
    out: Any, outcome: Any, name: str, casting: str = "same_kind", mask: Tracer | None = None
) -> Tracer:
    """What `out=` does."""
    check_writeable(out, name)
    check_storable((outcome := operations.asarray(outcome)).dtype, out, name, casting)
    if outcome.ndim > out.ndim:
        shapes = axes.describe(out.dims), axes.describe(outcome.dims)
        raise ValueError("output operand with shape {} doesn't match shape {}".format(*shapes))
    only = None if mask is None else arranging.broadcast_to(mask, out.dims).value
    out.store(indexing.fitted(outcome, out.dtype, out.dims), only)
    return out


def evaluate(function: Callable[..., Any], args: Any, kwargs: Any, name: str = "") -> Any:
    """Run a library's own function, which is possible if its traced arguments are all known."""
    given: list[tuple[Tracer, np.ndarray]] = []

    def concrete(x: Any) -> Any:
        if not isinstance(x, Tracer):
            return x
        if insist(x.value) is None:
            raise unsupported(f"`{name or name_of(function)}`")
        given.append((x, x.concrete("as a size")))
        if x.kind is Kind.ARRAY:
            given[-1][1].flags.writeable = False
        return given[-1][1]

    def traced(x: Any) -> Any:
        if type(x) is not np.ndarray or x.dtype.kind in UNTRACED_KINDS:
            return x
        tracer = lift(x)
        tracer.writeable = x.flags.writeable or bool(given)  # What was given was made read-only.
        for source, array in given:
            if np.may_share_memory(x, array):
                entangle(tracer.storage, source.storage)
        return tracer

    args, kwargs = containers.map_data(concrete, (args, kwargs))
    try:
        return containers.map_data(traced, function(*args, **kwargs))
    except ValueError as error:
        if given and "read-only" in str(error):
            raise unsupported(f"`{name or name_of(function)}`") from None
        raise


def _array_function(self: Tracer, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    implementation = lookup(function)
    return implementation(*args, **kwargs) if implementation else evaluate(function, args, kwargs)


METHODS["function"] = _array_function
