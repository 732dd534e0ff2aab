"""Calls of functions with a `functools.cache`.

A cached result may date from before this call, when the globals that the function reads were other
than they are now. Tracing the function's body could then give another answer than Python does. So:

- If the key is known and the cache is older than the call, the real cache is asked, and its answer
  is a hidden argument.
- If the key is traced, the body is traced, provided that it reads no state and changes none.
- If the cache or the key was made during this call, the trace keeps the entries itself.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from rlx.errors import TraceError
from rlx.trace.arrays.tracer import Kind, Tracer, depends_on_data
from rlx.trace.core import containers
from rlx.trace.core.path_dependent import options_of
from rlx.trace.core.python_state import Entry, cells_of
from rlx.trace.core.state import UNBOUND, Region, Register, activate, current
from rlx.trace.flow import branches, row_leaves
from rlx.trace.flow.branches import Thunk, split_inside
from rlx.trace.host.arguments import is_user_function
from rlx.trace.syntax.source import nested_code


@dataclasses.dataclass(eq=False)
class _Lookup:
    """An entry of a cache. As a hidden argument, it is asked for again before each call."""

    cached: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def entry(self) -> tuple[Any, ...]:
        """The result, and the key too, so that a call on other objects is traced again."""
        with activate(None):
            return self.cached(*self.args, **self.kwargs), self.args, tuple(self.kwargs.values())


def clear(cached: Any) -> None:
    trace = current()
    if trace.birth(cached) <= trace.conditional.start:
        _refuse(cached, "a `cache_clear`, which compiled code cannot repeat")
    trace.remembered = {key: x for key, x in trace.remembered.items() if key[0] is not cached}


def look_up(cached: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`cached(*args, **kwargs)`. `function` is the traceable form of what it wraps."""
    return split_inside((args, kwargs), lambda given: _look_up(cached, function, *given))


def _look_up(cached: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    trace = current()
    parts: list[Any] = []
    containers.map_data(parts.append, (args, kwargs))
    for x in (*args, *kwargs.values()):
        if getattr(x, "kind", None) is Kind.ARRAY or not isinstance(x, Hashable):
            hash(x)  # This raises the TypeError that the cache would.
    # A cache, or a key, that this call has made has no entries from before it.
    born = max(trace.birth(x) for x in (cached, *parts) if type(x).__hash__ is object.__hash__)
    if born or type(cached.__wrapped__.__globals__) is not dict:
        if any(map(depends_on_data, containers.reachable(parts))):
            return _entry(cached, function, args, kwargs, is_new=False)
        return _remembered(cached, born, function, *containers.map_data(_concrete, (args, kwargs)))
    real = dict(zip(map(id, trace.outside.objects), trace.outside.flat.objects))
    given = [(real[id(x)], x) for x in parts if id(x) in real and not inspect.isfunction(x)]

    def state() -> list[tuple[Any, Any]]:
        return [*given, *_state_of(cached.__wrapped__, set())]

    made = [x for x in parts if containers.container_of(x) and id(x) not in real]
    if not state() and (made or any(isinstance(x, Tracer) for x in parts)):
        return _afresh(cached, functools.partial(function, *args, **kwargs))
    if made or any(map(depends_on_data, parts)):
        _refuse(cached, "the data, and on state that may be older than this call")
    args, kwargs = containers.map_data(lambda x: real.get(id(x), _concrete(x)), (args, kwargs))
    lookup = trace.remembered.setdefault(_key(cached, args, kwargs), _Lookup(cached, args, kwargs))
    # Ask the cache here first, so that an entry that raises does not become a hidden argument.
    if not ((was_unchanged := _is_unchanged(state())) and lookup.entry and _is_unchanged(state())):
        trace.can_repeat = not was_unchanged  # Another trace would start from the changed state.
        _refuse(cached, "state that this call changes")
    return trace.outside.namespace(lookup)["entry"][0]


def _state_of(function: types.FunctionType, seen: set[Any]) -> Iterator[tuple[Any, Any]]:
    """The data that a function and its callees name: each thing, with the trace's copy of it."""
    seen.add(function)
    outside, scope = current().outside, function.__globals__
    steps = [x for code in nested_code(function.__code__) for x in dis.get_instructions(code)]
    names = {x.argval for x in steps if x.opname.endswith("_GLOBAL")} & scope.keys()
    found = [(scope[name], Entry(outside.namespace(scope), name).get()) for name in sorted(names)]
    cells = zip(cells_of(function), cells_of(outside.converted(function)))
    for real, copy in [*found, *((a.get(), b.get()) for a, b in cells)]:
        if not (callable(real) or isinstance(real, types.ModuleType)):
            yield real, copy
        elif is_user_function(inner := inspect.unwrap(real)) and inner not in seen:
            yield from _state_of(inner, seen)


def _is_unchanged(state: list[tuple[Any, Any]]) -> bool:
    """Whether each of the trace's copies still equals the real thing, which the cache sees."""
    trace = current()

    def same(a: Any, b: Any) -> bool:
        if isinstance(b, Tracer):
            given = trace.outside.feeds.get(b.storage.latest())  # type: ignore[arg-type]
            return given is not None and trace.outside.flat.leaves[given] is a
        return a is b or callable(a) or containers.container_of(a) is not None

    real, copies = (containers.nodes([pair[side] for pair in state]) for side in (0, 1))
    pairs = itertools.zip_longest(real, copies, fillvalue=UNBOUND)
    return all(itertools.starmap(same, pairs))


def _concrete(x: Any) -> Any:
    return x.concrete("as the key of a cache") if isinstance(x, Tracer) else x


def _key(cached: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A key that is equal when the cache's own is. There `f(1)` and `f(1.0)` are two entries."""
    typed = cached.cache_parameters()["typed"] or (len(args) == 1 and type(args[0]) is int)
    return cached, args, *kwargs.items(), *(map(type, (*args, *kwargs.values())) if typed else ())


def _remembered(cached: Any, born: int, function: Any, args: Any, kwargs: Any) -> Any:
    """The trace's own entry. It lasts as long as the branch that made it, unless it is constant."""
    trace, key = current(), _key(cached, args, kwargs)
    outcome, region = trace.remembered.get(key, (None, None))
    if region not in trace.regions:
        is_new = region is None and born > trace.conditional.start
        outcome = _entry(cached, function, args, kwargs, is_new=is_new)
        constant = type(outcome) in (bool, int, float, complex, str)
        trace.remembered[key] = outcome, trace.regions[0] if constant else trace.conditional
    return outcome


def _visible_state(roots: list[Any]) -> dict[Hashable, Any]:
    """What each variable, container and array holds that some functions and objects can reach."""
    found: dict[Hashable, Any] = {}
    seen: set[int] = set()
    while roots:
        if id(x := roots.pop()) in seen:
            continue
        seen.add(id(x))
        held: dict[Hashable, Sequence[Any]] = {}
        if isinstance(x, Tracer) and x.kind is Kind.ARRAY:
            found[x.storage] = [x.storage.latest()]
        elif is_user_function(x):
            held = {cell: [cell.get()] for cell in cells_of(x)}
            held |= {Entry(x.__globals__, name): [y] for name, y in x.__globals__.items()}
        elif container := containers.container_of(x):
            held = {containers.ByIdentity(x): container.split(x)[1]}
        found |= held
        roots += [part for parts in held.values() for part in parts] + options_of(x)
    return found


def _entry(cached: Any, function: Any, args: Any, kwargs: Any, *, is_new: bool) -> Any:
    """Compute an entry. Unless it `is_new`, Python may have had it in the cache on this path.

    Computing it again is then right only if all that the function can see is as it was before.
    """
    compute = functools.partial(function, *args, **kwargs)
    outcome = compute() if is_new else _afresh(cached, compute)
    first, is_same = current().remembered.get((cached,), ({}, True))
    state = _visible_state([function, *args, *kwargs.values()])
    for key in first.keys() & state.keys():
        pairs = itertools.zip_longest(first[key], state[key], fillvalue=UNBOUND)
        is_same = is_same and all(itertools.starmap(operator.is_, pairs))
    current().remembered[cached,] = state | first, is_same
    if not (is_new or is_same):
        _refuse(cached, "the path taken, and on state that this call changes")
    return outcome


def _afresh(cached: Any, compute: Thunk) -> Any:
    """Compute a result that Python might have found in the cache instead.

    So computing it must change nothing, and the result, which may be shared, is read-only.
    """
    trace = current()
    error = trace.error.value
    with trace.region(Region()) as region:
        outcome = branches.run_path(compute)
    if not all(isinstance(place, Register) for place in region.journal):
        _refuse(cached, "the data, and the function changes other state")
    return row_leaves.read_only(branches.arrived(outcome, error))


def _refuse(cached: Any, what: str) -> None:
    raise TraceError(
        f"What the cache of `{cached.__name__}` gives here depends on {what}.",
        hint="Remove the cache, or pass all that the function uses as arguments.",
    )
