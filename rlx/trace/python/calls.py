"""What a call in rewritten code runs: the callee's own traceable form, or a stand-in for it."""

from __future__ import annotations

import bisect
import collections
import contextlib
import copy
import functools
import heapq
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from rlx import generators, ir
from rlx.errors import TraceError
from rlx.trace.arrays import dtypes, operations, subclasses
from rlx.trace.arrays.tracer import Tracer, lift
from rlx.trace.core import containers
from rlx.trace.core.coverage import Uncovered
from rlx.trace.core.handles import Handle
from rlx.trace.core.members import Pool
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import Keyed, Unread, refuse_growing_list
from rlx.trace.core.python_state import CONTAINER_KINDS, is_own_buffer, will_change
from rlx.trace.core.state import NeedsValues, current
from rlx.trace.flow import growing_lists, loops, untraced_callers
from rlx.trace.flow.branches import special, split_inside, splitting
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.list_reads import has_growing, joining_axis, with_arrays, with_joined_tail
from rlx.trace.flow.row_leaves import without_none
from rlx.trace.host.arguments import is_user_function
from rlx.trace.host.unrewritten import called_back
from rlx.trace.numpy import registry, ufuncs
from rlx.trace.numpy.vectorize import map_elements
from rlx.trace.python import (
    cached_functions,
    dataclass_bodies,
    list_methods,
    stdlib_bodies,
    tables,
    text,
)
from rlx.trace.python.operators import is_generated, natively
from rlx.trace.python.sealed import GrowingTuple, sealed_if_set
from rlx.trace.scipy import dense_matrices
from rlx.trace.syntax.source import in_python
from rlx.trace.world import bars, draws, folding, libraries, objects
from rlx.trace.world.calls import HostFunction
from rlx.trace.world.natures import ANYTHING, COMPUTES

#: What is called in place of a built-in or a library's function. The modules of stand-ins fill it.
STAND_INS: dict[Any, Callable[..., Any]] = {}

_READING_METHODS = {"get", "keys", "values", "items", "copy", "index", "count", "__getitem__"}
#: The methods that compare a container's items, and so may call the user's code.
_COMPARING_METHODS = {"sort", "index", "count", "remove"}
#: Functions that iterate over their arguments, with the position of the one that they call.
_CONSUMERS: dict[Any, int | None] = {
    **dict.fromkeys((list, tuple, set, frozenset, itertools.chain)),
    functools.reduce: 0,
}
#: The code of every function that these decorators return.
_MANAGER_CODE = contextlib.contextmanager(iter).__code__  # type: ignore[var-annotated, arg-type]
_ERRSTATE_CODE = np.errstate()(id).__code__
_DISPATCHER_CODE = functools.singledispatch(id).__code__  # type: ignore[attr-defined]
#: The modules that keep a list in order, by name.
_ORDERING_MODULES = {"heapq": heapq, "bisect": bisect}
#: These would mean something else for the copies that a host call is given.
_ON_RAW_MEMORY = (
    np.ndarray,
    np.shares_memory,
    np.may_share_memory,
    np.lib.stride_tricks.as_strided,
)
_JOINING = (np.concatenate, np.vstack, np.hstack, np.column_stack)
#: NumPy would warn of an empty list here, even on a path that no call takes.
_WARN_IF_EMPTY = (np.mean, np.median, np.std, np.var)


def callee(function: Any) -> Callable[..., Any]:
    """What to call in place of `function`. Every call in rewritten code asks this first."""
    if isinstance(function, Either):
        return lambda *args, **kwargs: splitting(lambda f: callee(f)(*args, **kwargs))(function)
    if is_user_function(function):
        function = current().outside.converted(function)
        call = current().outside.followed(function)
        if inspect.isgeneratorfunction(function):
            return lambda *args, **kwargs: current().made(call(*args, **kwargs))
        return call
    if type(function) is types.FunctionType and function.__code__ is _MANAGER_CODE:
        return contextlib.contextmanager(callee(vars(function)["__wrapped__"]))
    if type(function) is types.FunctionType and function.__code__ is _ERRSTATE_CODE:
        decorator = inspect.getclosurevars(function).nonlocals["self"]
        return decorator(callee(vars(function)["__wrapped__"]))
    if type(function) is types.FunctionType and function.__code__ is _DISPATCHER_CODE:
        return splitting(functools.partial(_dispatch, function))
    if isinstance(function, functools.partial):
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, types.MethodType) and is_user_function(
        inspect.unwrap(function.__func__)
    ):
        return functools.partial(callee(function.__func__), function.__self__)
    if isinstance(function, functools._lru_cache_wrapper) and is_user_function(
        function.__wrapped__
    ):
        return functools.partial(cached_functions.look_up, function, callee(function.__wrapped__))
    if type(function) in (operator.attrgetter, operator.methodcaller):
        return callee(_spelled_out(function))
    if type(function).__module__.startswith("numba.") and hasattr(function, "py_func"):
        return callee(function.py_func)
    if (
        getattr(function, "__module__", None) == "numba.misc.special"
        and function.__name__ == "prange"
    ):
        return STAND_INS[range]
    if isinstance(function, np.vectorize):
        return functools.partial(_vectorized, function)
    if isinstance(function, type) and containers.is_user_class(function):
        return functools.partial(_construct, function)
    if method := special(function, "__call__"):
        return method
    if isinstance(function, Hashable) and function in STAND_INS:
        return STAND_INS[function]
    return _library(function)


def if_ragged(function: Any, body: Any) -> Callable[..., Any]:
    """A stand-in that traces `body` if the data decides how many items an argument has."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        is_ragged = any(Keyed.of(x) or GrowingList.of(x) for x in args)
        return (callee(body) if is_ragged else _library(function))(*args, **kwargs)

    return stand_in


def on_a_list(function: Any) -> Callable[..., Any]:
    """A stand-in that gives a library's function the items of a generator or a table as a list."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        items = args[0] if args else None
        is_lazy = isinstance(items, loops.Comprehension) or hasattr(type(items), "__next__")
        if is_lazy or Keyed.of(items):
            args = STAND_INS[list](items), *args[1:]
        return _library(function)(*args, **kwargs)

    return stand_in


def _spelled_out(getter: Any) -> Callable[..., Any]:
    """An `attrgetter` or a `methodcaller` in Python, where its lookups are seen."""
    make, given = getter.__reduce__()
    if make is operator.attrgetter:
        return functools.partial(stdlib_bodies.get_attributes, given)
    call = functools.partial(make, *given)  # With keywords, `make` is itself a partial.
    return functools.partial(stdlib_bodies.call_method, call.args[0], call.args[1:], call.keywords)


def _dispatch(generic: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    chosen = current().outside.lookups.ask(generic.dispatch, STAND_INS[type](x))
    return callee(chosen)(x, *args, **kwargs)


def _construct(cls: Any, *args: Any, **kwargs: Any) -> Any:
    current().outside.class_attribute(type(cls), "__call__")  # Either may be replaced later.
    current().outside.class_attribute(cls, "__new__")
    if type(cls).__call__ is not type.__call__:
        return call_native(cls, *args, **kwargs)
    made = current().made(
        callee(cls.__new__)(cls, *args, **kwargs)
        if is_user_function(cls.__new__)
        else cls.__new__(cls, *args, **kwargs)
    )
    initialise = special(made, "__init__")
    if initialise and is_generated(initialise):
        dataclass_bodies.initialise(callee, initialise, *args, **kwargs)
    elif isinstance(made, cls):
        with called_back(*[made] if special(made, "__setattr__") else ()):
            (initialise or made.__init__)(*args, **kwargs)
    if pool := Pool.for_record(made):
        pool.home_of(made)
    elif any(region.is_loop for region in current().regions):  # It may be one link of many.
        current().suspect_records.append(made)
    return made


def _vectorized(function: np.vectorize, /, *args: Any, **kwargs: Any) -> Any:
    if function.signature or function.excluded:
        raise registry.unsupported("`np.vectorize` with `signature` or `excluded`")

    def by_position(*values: Any) -> Any:
        named = dict(zip(kwargs, values[len(args) :]))
        return callee(function.pyfunc)(*values[: len(args)], **named)

    return map_elements(by_position, [*args, *kwargs.values()], function.otypes)


def _library(function: Any) -> Callable[..., Any]:
    """`callee` for a function that is not the user's and has no stand-in."""
    owner: Any = getattr(function, "__self__", None)
    name, module = getattr(function, "__name__", ""), libraries.module_of(function)
    if folding.needs_the_host(owner):
        return objects.method(owner, name)
    if type(function).__module__.startswith("rlx") or module.startswith("rlx"):
        return function
    if is_own_buffer(owner) and name not in ("close", "detach", "getbuffer"):
        host = HostFunction(function, ANYTHING, libraries.name_of(function))
        change = functools.partial(_container_method, function)
        return splitting(functools.partial(folding.folded, host, change))
    if special_case := _method_of_program_object(function, owner, name):
        return special_case
    if type(owner) in generators.CLASSES:
        return objects.method(owner, name)
    if module.startswith(("jax.numpy", "jax._src.numpy")):
        raise TraceError("`jax.numpy` cannot be used in compiled code.", hint="Use `numpy` itself.")
    if bars.is_maker(function):
        return bars.maker(function)
    if isinstance(function, np.ufunc) or isinstance(owner, np.ufunc):
        return splitting(functools.partial(_on_arrays, _numerical, function))
    if (nature := libraries.nature_of(function)) is None:
        untraced_callers.use_iterator(owner)
        if module in _ORDERING_MODULES and inspect.isbuiltin(function):
            return splitting(functools.partial(_ordering, function, _ORDERING_MODULES[module]))
        return splitting(functools.partial(call_native, function))
    if module.startswith(libraries.NUMERICAL) and (nature is COMPUTES or registry.lookup(function)):
        return splitting(functools.partial(_on_arrays, _numerical, function))
    host = HostFunction(function, nature, libraries.name_of(function))
    if nature is COMPUTES:
        return splitting(
            functools.partial(folding.folded, host, functools.partial(call_native, function))
        )
    if libraries.makes_generator(function):
        return splitting(functools.partial(draws.make_generator, host))
    return draws.with_derivative(host) if name == "rvs" else host


def _method_of_program_object(function: Any, owner: Any, name: str) -> Callable[..., Any] | None:
    """The methods, written in C, of what the trace follows: containers, strings and classes."""
    is_bound = owner is not None and not isinstance(owner, types.ModuleType)
    if name == "__subclasses__" and is_bound:  # A class may gain one at any time.
        return lambda: current().made([*current().outside.lookups.ask(type.__subclasses__, owner)])
    if name == "cache_clear":
        return functools.partial(cached_functions.clear, owner)
    if issubclass(getattr(function, "__objclass__", type), CONTAINER_KINDS) and not is_bound:
        return lambda x, *args, **kwargs: _library(function.__get__(x))(*args, **kwargs)
    if name in ("__setattr__", "__delattr__"):
        return functools.partial(_changing_attribute, function)
    if issubclass(type(owner), CONTAINER_KINDS):
        if name == "extend" and (unread := Unread.of(owner)):
            return _library(unread.appended.extend)
        if name == "append" and type(owner) in (list, collections.deque):
            return functools.partial(growing_lists.append, owner)
        plain = functools.partial(_container_method, function)
        if list_methods.has_method(owner, name):
            return functools.partial(list_methods.call_method, name, plain, owner)
        return plain
    if type(owner) is frozenset:
        return functools.partial(_frozenset_method, function)
    if isinstance(owner, tuple) and name in ("index", "count"):
        plain = functools.partial(call_native, function)
        return functools.partial(list_methods.call_method, name, plain, owner)
    if isinstance(owner, str) and name in ("format", "join"):
        render = text.deferring(getattr(str, name))
        return lambda *args, **kwargs: render(
            owner, *([_listed(*args)] if name == "join" else args), **kwargs
        )
    return None


def _frozenset_method(method: Any, *args: Any) -> Any:
    if not tables.takes_part(set(), args) or not hasattr(set, name := method.__name__):
        return splitting(call_native)(method, *args)
    return sealed_if_set(callee(getattr(current().made(set(method.__self__)), name))(*args))


def _listed(items: Any) -> Any:
    return items if isinstance(items, Handle) else list(items)


def dropping(function: Any) -> Any:
    """What `callee` gave, for a call that is a statement. A host call then needs no guess."""
    if type(function) is functools.partial:
        return functools.partial(dropping(function.func), *function.args, **function.keywords)
    is_ours = type(function).__module__.startswith("rlx.")
    return function.dropped() if is_ours and hasattr(type(function), "dropped") else function


def has_effects(function: Any) -> bool:
    """Whether a call of `function` would be a host call, whatever its arguments."""
    is_users = is_user_function(function) or containers.is_user_class(type(function))
    if is_users or containers.is_user_namespace(function) or function is print:
        return False
    return isinstance(_library(function), HostFunction) and not type(
        function
    ).__module__.startswith("rlx")


def _container_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner, name = method.__self__, method.__name__
    if name == "sort" and type(owner) is list:
        return sort_list(owner, *args, **kwargs)
    if tables.takes_part(owner, args) and (body := tables.method(owner, name)):
        return body(*map(loops.temporary, args) if name == "update" else args, **kwargs)
    refuse_growing_list(owner)
    if name not in _READING_METHODS:
        will_change(owner)
    return (call_native if name in _COMPARING_METHODS else _on_items)(method, *args, **kwargs)


def _is_unknown(x: Any) -> bool:
    return isinstance(x, Either) or (isinstance(x, Tracer) and ir.known(x.value) is None)


def sort_list(items: list[Any], /, *, key: Any = None, reverse: bool = False) -> None:
    """`items.sort()`: in Python if the keys are known, and else in the graph."""
    keys = current().made([])
    loops.extend(keys, items, *[] if key is None else [callee(key)])
    if len(keys) < 2 and not GrowingList.of(keys):
        return None
    numbers = [x for key in keys for x in (key if isinstance(key, tuple | list) else [key])]
    if any(map(GrowingList.of, (keys, items, *keys))) or any(map(_is_unknown, numbers)):
        return list_methods.sort(items, keys, reverse)
    with called_back(keys):
        order = sorted(range(len(items)), key=keys.__getitem__, reverse=reverse)
    will_change(items)
    items[:] = [items[i] for i in order]


def call_native(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that rlx does not know, now, while tracing."""
    given = list(args)
    if isinstance(function, Hashable) and function in _CONSUMERS:
        given = [
            callee(x)
            if i == _CONSUMERS[function] and x is not None
            else untraced_callers.iterable(x)
            for i, x in enumerate(args)
        ]
    if kwargs.get("key") is not None and getattr(function, "__name__", "") == "sort":
        kwargs["key"] = callee(kwargs["key"])
    if function not in (copy.copy, copy.deepcopy):
        untraced_callers.refuse_partly_set(*args)
    copies = function in (list, tuple) or (
        function is dict and all(isinstance(x, dict) for x in args)
    )
    with called_back(
        *() if copies else (function, getattr(function, "__self__", None), given, kwargs)
    ):
        return _on_items(function, *given, **kwargs)


def _on_items(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    for arg in args:
        untraced_callers.use_iterator(arg)
    untraced_callers.use_keys(getattr(function, "__self__", None), *args[:1])
    return natively(function, *args, **kwargs)


def _changing_attribute(function: Any, *args: Any) -> None:
    x, name, *_ = (function.__self__, *args) if hasattr(function, "__self__") else args
    will_change(x, name)
    function(*args)


def _ordering(function: Any, module: Any, items: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`heapq` and `bisect`. On traced values, their versions in Python are traced."""
    if untraced_callers.is_traced(items, args, kwargs):
        return callee(in_python(module)[function.__name__])(items, *args, **kwargs)
    if not function.__name__.startswith("bisect"):
        will_change(items)
    return call_native(function, items, *args, **kwargs)


def _ufunc(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ == "at" and isinstance(args[0], list):
        raise TypeError("first operand must be array")
    # NumPy finds a tracer only among the operands themselves, not in a list that is one.
    operands = [
        operations.asarray(x) if isinstance(x, list) and operations.has_tracer(x) else x
        for x in args
    ]
    stays_weak = function.__name__ == "outer" and args and dtypes.is_python(args[0])
    if not isinstance(function, np.ufunc) and function.__name__ != "at" and not stays_weak:
        # The array of `np.add.reduce` may be a tuple, or real while only `initial` is traced.
        operands[:1] = map(operations.asarray, operands[:1])
    if isinstance(function, np.ufunc) and not any(isinstance(x, Tracer) for x in operands):
        return ufuncs.dispatch(function, "__call__", *operands, **kwargs)
    return function(*operands, **kwargs)


def _on_arrays(call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`call(function, ...)` for NumPy or SciPy, with lists made fit to be arrays.

    An `Either` of arrays in a list is branched on. One of scalars is left for `asarray` to merge.
    """

    def has_axes(x: Either) -> bool:
        return any(getattr(option, "ndim", 0) for option in options_of(x))

    args = dense_matrices.unwrapped(function, args)
    args = tuple(x.contents if isinstance(x, GrowingTuple) else x for x in args)
    growing = function in _JOINING and args and GrowingList.of(args[0])
    is_uneven = growing and (growing.format.is_padded or growing.format.has_spans)
    if growing and is_uneven and len(args) < 3 and "out" not in kwargs:
        if (axis := joining_axis(function, growing, *args[1:], **kwargs)) is not None:
            return with_joined_tail(growing, axis, lambda x: call(function, x, *args[1:], **kwargs))
        return callee(stdlib_bodies.joined)(function, *args, **kwargs)
    if any(map(has_growing, (*args, *kwargs.values()))):
        return with_arrays(_library(function), *args, **kwargs)
    if function in _WARN_IF_EMPTY and args and type(args[0]) is list and not args[0]:
        args = (operations.asarray([]), *args[1:])
    for arg in (*args, *kwargs.values()):
        untraced_callers.use_iterator(arg)
        containers.refuse_array_like(arg)
    args = tuple(map(_as_data, args))
    return split_inside(args, lambda plain: call(function, *plain, **kwargs), has_axes)


def _as_data(x: Any) -> Any:
    """A list or a deque of traced values as a list, with each checked not to be None."""
    return (
        list(map(without_none, x))
        if type(x) in (list, collections.deque) and operations.has_tracer(list(x))
        else x
    )


def _numerical(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Traced if rlx covers the call, worked out if its arguments are known, else on the host."""
    owner, given = getattr(function, "__self__", None), [*args, *kwargs.values()]
    is_ufunc = isinstance(function, np.ufunc) or isinstance(owner, np.ufunc)
    nature = COMPUTES if is_ufunc else libraries.nature_of(function) or COMPUTES
    host = HostFunction(function, nature, registry.name_of(function))
    items = (y for x in given for y in (x if type(x) in (list, tuple) else [x]))
    if any(map(folding.needs_the_host, items)):
        return host(*args, **kwargs)
    current().outside.expose(*given)
    try:
        return _without_the_host(host, is_ufunc, args, kwargs)
    except NeedsValues as needed:
        if not (_can_start_over(function, given) and folding.spares_compilations(function, needed)):
            raise
        current().world.spared |= needed.inputs
    return host(*args, **kwargs)


def _can_start_over(function: Any, given: list[Any]) -> bool:
    """Whether the host can make a call that was traced in part. That may have run user code."""
    has_run = (is_user_function(x) or hasattr(type(x), "__next__") for x in given)
    return function not in _ON_RAW_MEMORY and not any(has_run)


def _without_the_host(host: HostFunction, is_ufunc: bool, args: Any, kwargs: Any) -> Any:
    """A call of NumPy or SciPy, on the host only if fixing sizes would not help."""
    function, given, nature = host.function, [*args, *kwargs.values()], host.nature
    implementation, owner = registry.lookup(function), getattr(function, "__self__", None)
    if is_ufunc and ufuncs.is_covered(owner or function):
        implementation = functools.partial(_ufunc, function)
    if implementation and registry.needs_tracing(function, args, kwargs):
        try:
            traced = (
                functools.partial(folding.remade, host)
                if host.name.startswith("scipy")
                else operator.call
            )
            outcome = containers.map_data(_lifted, traced(implementation, *args, **kwargs))
            return subclasses.inherit(outcome, args) if is_ufunc else outcome
        except Uncovered as refusal:
            # The refusal may be that of the user's own function, which has run in part.
            is_own = getattr(refusal, "function", None) == host.name
            if current().world.closed_to or not _can_start_over(function, [] if is_own else given):
                raise
            folding.fix_sizes(given)
    if function in _ON_RAW_MEMORY:
        return _evaluated(function, *args, **kwargs)
    if nature is not COMPUTES:
        return host(*args, **kwargs)
    return folding.folded(host, functools.partial(_evaluated, function), *args, **kwargs)


def _evaluated(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, args, kwargs = folding.with_real_objects((function, args, kwargs))
    with called_back(*(x for x in args if containers.is_user_class(type(x)))):
        return natively(registry.evaluate, function, args, kwargs)


def _lifted(x: Any) -> Any:
    return lift(x) if isinstance(x, np.ndarray) else x
