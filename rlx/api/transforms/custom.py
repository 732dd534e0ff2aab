"""Functions that say how they are differentiated: `checkpoint`, `custom_jvp` and `custom_vjp`."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

from rlx import ir, transforms
from rlx.api.decorated import Decorated
from rlx.api.jit import transformed
from rlx.errors import Error
from rlx.ir.types import kind
from rlx.trace.arrays import operations
from rlx.trace.arrays.storage import entangle
from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.core import containers
from rlx.trace.core.guesses import end_path, has_ended_a_path
from rlx.trace.core.state import Marker, current, is_tracing, may_be_differentiated, now
from rlx.trace.core.world import Role
from rlx.trace.flow import subgraphs
from rlx.trace.flow.branches import Unreachable
from rlx.trace.flow.subgraphs import Staged, Unguessed, is_numeric, like, numeric_leaves, refill
from rlx.trace.python.calls import callee


def _checkpoint(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return subgraphs.through(transforms.checkpoint, lambda: callee(fn)(*args, **kwargs))


def checkpoint(fn: Callable[..., Any]) -> Any:
    """`fn`, which a gradient runs again in place of storing what it computed on the way."""
    return transformed(_checkpoint, fn)


class _InsideRules(threading.local):
    value = False


_inside_rules = _InsideRules()
_UNKNOWN = Marker("residuals that no run has shown yet")


def _is_inexact(x: Any) -> bool:
    return kind(x.dtype) in "fc"


def _spread(models: Sequence[Tracer], values: Sequence[ir.Value]) -> list[Tracer]:
    """A tangent for each of `models`: one of `values` if it is inexact, else zero."""
    rest = iter(values)
    return [
        like(x, next(rest) if _is_inexact(x) else ir.zeros(ir.Type(x.dtype, x.shape)))
        for x in models
    ]


def _fitted(tree: Any, given: Any, what: str, *, inexact: bool = True) -> list[Tracer]:
    """The leaves that a rule has `given`, in the types of those of `tree`. None is zero."""
    if containers.container_of(tree) and given is not None:
        try:
            pairs = containers.zip_children(tree, given)
        except ValueError as error:
            raise Error(f"A custom rule gave the wrong {what}. {error}") from None
        return [x for model, part in pairs for x in _fitted(model, part, what, inexact=inexact)]
    found = []
    for model in numeric_leaves(tree):
        if _is_inexact(model) or not inexact:
            leaf = (
                operations.full(model.dims, 0, model.dtype)
                if given is None
                else operations.asarray(given, model.dtype)
            )
            if leaf.dims != model.dims:
                raise Error(f"A custom rule gave {what} of shape {leaf.shape}, not {model.shape}.")
            found.append(leaf)
    return found


def _without_errors(make: Callable[[], Staged]) -> Staged:
    """A rule that is traced late has no operand by which its loops could see earlier errors."""
    error, world = current().error, current().world
    pending, error.value = error.value, ir.zeros(error.value.type)
    recording, world.recording = world.recording, None
    try:
        return make()
    finally:
        error.value, world.recording = pending, recording


def _as_rule(make: Callable[[], Staged]) -> Staged:
    with current().world.recorded(Role.RULE):
        return make()


def _or_unguessed(rule: Callable[[], Any], blank: Any) -> Any:
    """What `rule` gives; or `blank`, if it has a host call whose first run will end in a miss."""
    earlier = len(current().failures)
    try:
        return rule()
    except Unreachable:
        if has_ended_a_path(earlier):
            return blank
        raise


def _standing_for(plain: Any, ruled: Any, start: int, firsts: dict[Any, Any]) -> Any:
    """`ruled`, which is the result `plain` with the derivatives of a rule.

    A part that is older than `start`, or is there twice, is one object in Python. Here each place
    has a derivative of its own, and so a copy. Writes that would tell those apart are refused.
    """
    if not any(map(_is_inexact, numeric_leaves(ruled))):
        return plain
    if isinstance(plain, Tracer) and plain.kind is Kind.ARRAY:
        if plain.storage.born < start:
            entangle(ruled.storage, plain.storage)
        entangle(ruled.storage, firsts.setdefault(plain.storage, ruled.storage))
    if not (container := containers.container_of(plain)):
        return ruled
    trace, pairs = current(), containers.zip_children(plain, ruled)
    parts = [_standing_for(x, y, start, firsts) for x, y in pairs]
    made = container.build(type(plain), container.split(plain)[0], parts)
    first = plain if trace.birth(plain) < start else firsts.setdefault(id(plain), made)
    if container.fill and first is not made:
        trace.doubles[id(made)] = made, *trace.doubles.get(id(first), (first,))
        trace.conditional.frozen[id(first)] = first
        if trace.identities:
            trace.identities.give(made, trace.identities.of(first))
    return made


class _Custom(Decorated):
    """What both kinds share. The function's effects happen once, and its rules have none."""

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        super().__init__(fun)
        self.fun, self.nondiff_argnums = fun, tuple(nondiff_argnums)
        self.rules: tuple[Callable[..., Any], ...] = ()
        self.is_used = False

    def _parts(self) -> tuple[Any, ...]:
        return self.fun, self.nondiff_argnums, self.rules

    def _take_parts(self, *parts: Any) -> None:
        _Custom.__init__(self, *parts[:2])
        self.rules = parts[2]

    def _define(self, *rules: Callable[..., Any]) -> None:
        if self.is_used:
            raise Error(
                f"`{self.fun.__name__}` has been compiled with another rule already.",
                hint="Decorate the function again, and give the new one this rule.",
            )
        self.rules = rules

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return self.fun(*args, **kwargs)
        if not self.rules:
            raise Error(
                f"`{self.fun.__name__}` has no rule yet.", hint=f"Call `{self.definer}` first."
            )
        self.is_used = True
        for name in "fun", "nondiff_argnums", "rules":  # Autoreload replaces them.
            current().outside.lookups.find(self, name)
        bound = inspect.signature(self.fun).bind(*args, **kwargs)
        bound.apply_defaults()
        if named := kwargs.keys() & bound.kwargs.keys():
            raise Error(
                f"The rules of `{self.fun.__name__}` cannot take the keyword-only `{min(named)}`.",
                hint="Make it an ordinary argument, and list it in `nondiff_argnums` if need be.",
            )
        if not may_be_differentiated():
            return callee(self.fun)(*args, **kwargs)
        world = current().world
        with world.recorded(Role.RULE if world.role is Role.RULE else Role.FUNCTION):
            return self._trace(bound)

    def _trace(self, bound: inspect.BoundArguments) -> Any:
        call, world = _Call(self, bound.args), current().world
        function = functools.partial(callee(self.fun), **bound.kwargs)
        try:
            with world.recorded(Role.RULE if world.role is Role.RULE else Role.BODY):
                body = Staged(
                    lambda *values: (function(*call.arguments(values)), None),
                    call.types,
                    keeps_effects=True,
                )
        except Unguessed:
            function(*bound.args)  # This ends likewise, in the call that a run is to show.
            end_path()
            raise
        makers = [functools.partial(_as_rule, make) for make in self.stagers(call, body)]
        # Rules call their own function, so only the outermost can be traced at once. That is the
        # one chance to learn which values they close over.
        nested, _inside_rules.value = _inside_rules.value, True
        try:
            ready = [] if nested else [make() for make in makers]
        finally:
            _inside_rules.value = nested
        parts = [body, *ready]
        captures = list(
            dict.fromkeys(x for part in parts for x in part.scope.captures(part.values))
        )

        def closed(make: Callable[[], Staged]) -> ir.Graph:
            staged = _without_errors(make) if nested else make()
            staged.state = []
            if set(staged.scope.captures(staged.values)) - set(captures):
                raise Error(
                    f"A rule of `{self.fun.__name__}` closes over more than the function does.",
                    hint="For higher derivatives, pass that value as an argument.",
                )
            return transforms.without_effects(staged.close(captures))

        thunks = [functools.cache(functools.partial(closed, make)) for make in makers]
        operands = [*(x.value for x in call.leaves), *captures]
        graph, start = closed(lambda: body), now()
        plain = function(*bound.args)  # For its writes, effects and errors, and what it shares.
        results = body.tree_of(self.emit(graph, *thunks, operands, len(captures)))
        return _standing_for(plain, results, start, {})

    definer: str
    emit: Any
    stagers: Callable[[_Call, Staged], list[Callable[[], Staged]]]


class _Call:
    """The arguments of one call, some of which are not differentiated."""

    def __init__(self, custom: _Custom, args: tuple[Any, ...]) -> None:
        self.args, self.fixed = args, {i: args[i] for i in sorted(custom.nondiff_argnums)}
        self.tree = tuple(x for i, x in enumerate(args) if i not in self.fixed)
        self.given = [x for x in containers.leaves(self.tree) if is_numeric(x)]
        self.leaves = numeric_leaves(self.tree)
        self.types = [
            operations.static(x, "A function with a custom derivative").type for x in self.leaves
        ]

    def primals(self, values: Sequence[ir.Value]) -> Any:
        """An array that is given twice is one here too, so that a write shows by both names."""
        firsts: dict[int, Any] = {}
        # Python ints have no derivative, and may be needed as sizes.
        leaves = [x if type(x) in (int, bool) else like(x, v) for x, v in zip(self.given, values)]
        return refill(self.tree, [*map(firsts.setdefault, map(id, self.given), leaves)])

    def arguments(self, values: Sequence[ir.Value]) -> list[Any]:
        rest = iter(self.primals(values))
        return [self.fixed[i] if i in self.fixed else next(rest) for i in range(len(self.args))]


class custom_jvp(_Custom):
    """A function with a forward derivative of its own, given by `defjvp`."""

    definer, emit = "defjvp", staticmethod(transforms.custom_jvp)

    def defjvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """`rule(*nondiff_args, primals, tangents)` returns the result and its tangent."""
        self._define(rule)
        return rule

    def stagers(self, call: _Call, body: Staged) -> list[Callable[[], Staged]]:
        def rule(*values: ir.Value) -> tuple[Any, None]:
            tangents = refill(call.tree, _spread(call.leaves, values[len(call.types) :]))
            given = *call.fixed.values(), call.primals(values), tangents
            value, tangent = _or_unguessed(lambda: callee(self.rules[0])(*given), (None, None))
            models = body.models()
            return (
                _fitted(models, value, "result", inexact=False),
                _fitted(models, tangent, "tangent"),
            ), None

        return [
            functools.cache(lambda: Staged(rule, [*call.types, *filter(_is_inexact, call.types)]))
        ]


class custom_vjp(_Custom):
    """A function with a pullback of its own, given by `defvjp`."""

    definer, emit = "defvjp", staticmethod(transforms.custom_vjp)

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` returns the result and residuals, from which
        `bwd(*nondiff_args, residuals, cotangent)` returns a tuple of the arguments' cotangents."""
        self._define(fwd, bwd)

    def stagers(self, call: _Call, body: Staged) -> list[Callable[[], Staged]]:
        count, kept = len(body.values), []

        def forward(*values: ir.Value) -> tuple[Any, None]:
            value, residuals = _or_unguessed(
                lambda: callee(self.rules[0])(*call.arguments(values)), (None, _UNKNOWN)
            )
            kept.append(residuals)
            traced = [x for x in containers.leaves(residuals) if isinstance(x, Tracer)]
            return (_fitted(body.models(), value, "result", inexact=False), traced), None

        def backward(*values: ir.Value) -> tuple[Any, None]:
            rest = iter(values)
            residuals = containers.map_tree(
                lambda x: like(x, next(rest)) if isinstance(x, Tracer) else x, kept[0]
            )
            cotangent = refill(body.tree, _spread(body.results, list(rest)))
            pull = functools.partial(callee(self.rules[1]), *call.fixed.values(), residuals)
            cotangents = (
                None if residuals is _UNKNOWN else _or_unguessed(lambda: pull(cotangent), None)
            )
            return _fitted(call.tree, cotangents, "cotangents"), None

        staged_forward = functools.cache(lambda: Staged(forward, call.types))

        def staged_backward() -> Staged:
            inputs = [*staged_forward().values[count:], *filter(_is_inexact, body.values)]
            return Staged(backward, [x.type for x in inputs])

        return [staged_forward, functools.cache(staged_backward)]
