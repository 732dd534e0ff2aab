"""One traced call: its graph, which calls it serves, and how to finish such a call on the host."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rlx import ir, journal
from rlx.errors import Error, Source, TraceError, user_frames
from rlx.ir.builder import leak_error, root_scope
from rlx.trace import scipy  # noqa: F401 (registers its families)
from rlx.trace.arrays.rooms import tighten_vast_rooms
from rlx.trace.attempts import Attempts
from rlx.trace.core.budget import Budget
from rlx.trace.core.guesses import Guesses
from rlx.trace.core.handles import Handle
from rlx.trace.core.identities import KEEP_IDENTITIES
from rlx.trace.core.state import (
    UNBOUND,
    LoopDecision,
    NeedsValues,
    Trace,
    activate,
)
from rlx.trace.core.world import Exposed, World, start_again, will_outlast_tracing
from rlx.trace.flow import branches
from rlx.trace.flow.untraced_callers import is_traced
from rlx.trace.host import edits
from rlx.trace.host.arguments import Flat, Token
from rlx.trace.host.captures import ADDRESS, Namespace, Root
from rlx.trace.host.lookups import Lookups
from rlx.trace.host.loose_tokens import Fitted, is_loose
from rlx.trace.host.results import TreeTemplate
from rlx.trace.host.traps import refuse_traps
from rlx.trace.host.variation import Choices
from rlx.trace.loose_arguments import LooseOutside, Sizes
from rlx.trace.numpy import load_families
from rlx.trace.python import (  # noqa: F401
    hooks,
    list_pools,
    numpy_callbacks,
    picked_containers,
    pools,
    records,
    splitting,
)
from rlx.trace.python.calls import STAND_INS, callee
from rlx.trace.world import objects, sharing


class Call(NamedTuple):
    """A function with its arguments, and which of those are weights or must not be traced."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    params: Collection[int | str] = ()
    static: Collection[int | str] = ()
    #: Given the outcome while the trace is still open; the program returns what this does.
    export: Callable[[Any], Any] = lambda outcome: outcome
    #: What earlier runs of the function have shown.
    guesses: Guesses | None = None
    #: What is being made, if that can hold no host call; and whether to try calls on samples.
    closed_to: str = ""
    tries: bool = False

    def names(self) -> list[str]:
        """The name of each positional argument."""
        try:
            listed = list(inspect.signature(self.function).parameters.values())
        except (TypeError, ValueError):
            listed = []
        names = [p.name for p in listed if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return [*names, *(f"arg{i}" for i in range(len(names), len(self.args)))]


@dataclass(frozen=True)
class Program:
    """A call's graph, with all that is needed to feed it and to use its outputs."""

    graph: ir.Graph
    #: The hidden arguments, and their tokens.
    roots: tuple[Root, ...]
    hidden: list[Token]
    lookups: Lookups
    #: The leaf that each input of the graph takes, and the value of each leaf that is built in.
    feeds: tuple[int, ...]
    constants: dict[int, Any]
    #: Set if it serves calls of many sizes. Otherwise, the line that needs one which has changed.
    sizes: Sizes | None
    needed_at: Source | None
    #: Maps each output that is an argument's new contents to that argument's input.
    writes: dict[int, int]
    #: The outputs that hold the error code and each failure's details, if the call can fail.
    error: int | None
    failures: tuple[tuple[Callable[..., BaseException], tuple[int, ...], Source | None], ...]
    #: Whether a run may end in a `Miss`, and its call have to start over.
    can_miss: bool
    #: Whether it makes host calls that do more than report, and whether any guess is unproven.
    calls_host: bool
    is_unsure: bool
    needs_journal: bool
    exposed: Exposed
    #: The result, or with `has_changes` also the edits to containers and the rebound roots.
    template: TreeTemplate
    has_changes: bool
    can_conflict: bool
    #: What was fixed about each argument, by name, to say why a call needed another trace.
    summary: dict[str, Any]
    #: Which loops were rolled or unrolled, and why.
    loops: tuple[LoopDecision, ...]

    def with_hidden(self, flat: Flat) -> Flat | None:
        """`flat` with the hidden arguments added, if they still have the form that was traced."""
        if not self.lookups.still_hold():
            return None
        flat = Fitted(self.hidden, flat) if self._has_loose_roots else flat.fork()
        try:
            for root in self.roots:
                flat.add(root.read(flat.objects))
        except (IndexError, AttributeError):  # An earlier one no longer has the same objects.
            return None
        return flat if flat.tokens == self.hidden else None

    @functools.cached_property
    def _has_loose_roots(self) -> bool:
        return is_loose(self.hidden)

    def serves(self, flat: Flat) -> bool:
        """Whether a call with this program's tokens has its constants, and passes its guards."""
        return not self.changed_constants(flat) and (not self.sizes or self.sizes.fit(flat))

    def begin_run(self, flat: Flat) -> None:
        """Make the open journal ready for a run on `flat`."""
        opened: Any = journal.current()
        sharing.refuse_stale_arrays(self.exposed, flat.objects)
        opened.given = flat.objects
        opened.start_over()
        for root in self._addresses:
            opened.draw_from(root.real_owner(flat.objects))

    @functools.cached_property
    def _addresses(self) -> list[Root]:
        return [x for x in self.roots if x.name == ADDRESS]

    def changed_constants(self, flat: Flat) -> list[int]:
        """The leaves that are built in, and have another value in this call."""
        # `repr` tells -0.0 from 0.0, and finds NaN equal to itself.
        leaves = flat.leaves
        return [
            i
            for i, x in self.constants.items()
            if leaves[i] is not x and repr(leaves[i]) != repr(x)
        ]

    def raise_failure(self, code: int, output: Callable[[int], np.ndarray]) -> NoReturn:
        make, details, source = self.failures[code - 1]
        raise_at(make(*map(output, details)), source)

    def finish_with_changes(
        self, outputs: Sequence[Any], flat: Flat, write_arrays: Callable[[], None]
    ) -> Any:
        """The call's result, after making the changes that it made to Python objects."""
        outcome, changed, rebound = self.template.build(outputs, flat.objects)
        edits.apply(changed, write_arrays)
        for position, value in rebound:
            if value is not UNBOUND:
                self.roots[position].write(value)
        return outcome


def raise_at(error: BaseException, source: Source | None) -> NoReturn:
    """Raise `error` with a traceback that ends at the user's line."""
    if source is None:
        raise error
    # Run a `raise` that has been compiled with that file name and line number.
    stub = ast.parse("raise error")
    for node in (x for x in ast.walk(stub) if isinstance(x, ast.stmt | ast.expr)):
        node.lineno = node.end_lineno = source.line
        node.col_offset = node.end_col_offset = -1
    exec(compile(stub, source.file, "exec").replace(co_name=source.function), {"error": error})
    raise AssertionError


def trace_call(call: Call, choices: Choices | None = None) -> tuple[Program, Flat]:
    """Trace a call. The `choices` say which of its numbers and lengths become inputs.

    The call comes back flat as it was traced, since another thread may be changing its containers.
    """
    load_families()
    guesses, choices = call.guesses or Guesses(), choices or Choices()
    attempts = Attempts()
    while True:
        with root_scope() as scope:
            trace = Trace(scope, guesses)
            trace.world = World(closed_to=call.closed_to, tries=call.tries)
            scope.rewriter = functools.partial(_before_each_op, trace.budget)
            attempts.prepare(trace)
            outside = trace.outside = LooseOutside(trace, hooks, STAND_INS, choices)
            try:
                with activate(trace):
                    program = _trace(call, trace, outside)
            except NeedsValues as needed:
                outside.give(needed)
            except Error as error:
                # A refusal may go away if lists are kept in another way, or if more is fixed.
                if not trace.can_repeat:
                    raise _cleaned(error) from error.__cause__
                if attempts.go_on(trace, error):
                    continue
                refusal = attempts.refusal or error
                if _relax(trace, outside, refusal):
                    attempts.refusal = None
                elif not records.keep_in_pools(guesses, attempts.suspects):
                    raise _cleaned(refusal) from refusal.__cause__
                elif any(id(x) in trace.doubles for x in attempts.suspects):
                    attempts.refusal = None  # It was about a record, so the next will say more.
            except Exception as error:
                # Records that refer to each other are followed without end, unless they are pooled.
                is_endless = isinstance(error, RecursionError)
                if is_endless and records.keep_in_pools(guesses, attempts.suspects):
                    continue
                if not trace.guards.sizes:
                    _cleaned(error)
                    raise
                choices.exact = True  # So that the error has NumPy's own words.
            else:
                choices.keep(guarded=bool(program.sizes))
                return program, outside.flat


def _relax(trace: Trace, outside: LooseOutside, refusal: Error) -> bool:
    """Fix more of the arguments, or leave more objects to the host. False if neither is left."""
    sites = {site for _, site in trace.world.origins.values() if not trace.world.closed_to}
    if outside.narrow(refusal.where):
        return True
    trace.guesses.by_site.update(dict.fromkeys(sites, True))
    return bool(sites)


def _cleaned(error: Exception) -> Exception:
    return error.with_traceback(user_frames(error.__traceback__))


def _before_each_op(budget: Budget, *node: Any) -> None:
    refuse_traps()  # A decorator or a saved `np.errstate` may have switched them on.
    budget.count_operation()


def _trace(call: Call, trace: Trace, outside: LooseOutside) -> Program:
    def admit(x: Any, name: str, position: int | None) -> Any:
        is_param, is_static = (name in y or position in y for y in (call.params, call.static))
        return outside.admit(x, name, is_param=is_param, is_static=is_static)

    function = outside.admit(call.function, "captured")
    outside.admit(tuple(call.kwargs), "")
    args = [admit(x, name, i) for i, (name, x) in enumerate(zip(call.names(), call.args))]
    kwargs = {name: admit(x, name, None) for name, x in call.kwargs.items()}
    visible, start = len(outside.flat.tokens), trace.error.value
    trace.first_frame = sys._getframe()
    records.open_pools()
    list_pools.open_pools()
    pools.open_lasting()
    outside.open_packed()
    try:
        outcome = callee(function)(*args, **kwargs)
    except branches.Unreachable:
        outcome = None
    except (Error, RecursionError):
        raise
    except (Exception, SystemExit) as error:
        is_first = trace.error.value is start and not any(x.has_effects for x in trace.scope.nodes)
        if is_first and not is_traced(error.args):
            raise
        branches.fail(error)  # An earlier failure, or a `print`, comes first.
        outcome = None
    finally:
        trace.first_frame = None

    outcome = call.export(outcome)
    tighten_vast_rooms()
    objects.finish()
    changed, rebound = outside.changes()
    has_changes = bool(changed or rebound)
    exported = (outcome, changed, [*rebound.items()]) if has_changes else outcome
    template = sharing.Results(exported, outside.objects, outside.arguments)
    _refuse_escaping_code(template)
    if template.may_part and not trace.identities:
        start_again(KEEP_IDENTITIES)
    outputs, inputs = list(template.values), {x: i for i, x in enumerate(outside.feeds)}

    def export(value: ir.Value) -> int:
        outputs.append(value)
        return len(outputs) - 1

    written = {s: x for s, x in outside.inputs.items() if s.read() is not x}
    writes = {export(storage.read()): inputs[x] for storage, x in written.items()}
    can_fail = trace.error.value is not start
    registers = [r for r in trace.details.values() if can_fail and r.value is not None]
    details = {register: export(register.value) for register in registers}
    error_output = export(trace.error.value) if can_fail else None
    if trace.scope.captures(outputs):
        raise leak_error()
    return Program(
        graph=trace.scope.close(outputs, name=getattr(call.function, "__name__", "")),
        roots=tuple(outside.roots),
        hidden=outside.flat.tokens[visible:],
        lookups=outside.lookups,
        feeds=tuple(outside.feeds.values()),
        constants=outside.constants,
        sizes=outside.sizes(),
        needed_at=outside.choices.needed_at(),
        writes=writes,
        error=error_output,
        failures=tuple(
            (f.make, tuple(details.get(r, 0) for r in f.details), f.source) for f in trace.failures
        ),
        can_miss=trace.world.calls > 0 or (can_fail and any(f.is_miss for f in trace.failures)),
        calls_host=trace.world.calls > 0,
        needs_journal=any(x.has_effects for x in trace.scope.nodes)
        or (can_fail and Handle in map(type, outside.objects)),
        exposed=trace.world.exposed,
        is_unsure=trace.world.is_unsure,
        template=template,
        has_changes=has_changes,
        can_conflict=any(map(edits.can_conflict, changed)),
        summary=outside.summary,
        loops=tuple(dict.fromkeys(trace.loops)),
    )


def _refuse_escaping_code(template: TreeTemplate) -> None:
    for token in template.all_tokens:
        thing = token[1].thing if token[0] == "opaque" else None
        will_outlast_tracing(thing)
        # The tracer's own functions are the methods of its arrays.
        traced = isinstance(thing, types.FunctionType) and (
            isinstance(thing.__globals__, Namespace)
            or str(thing.__globals__.get("__package__")).startswith(__package__)
        )
        if traced or hasattr(type(thing), "__next__"):
            raise TraceError(
                "A function or an iterator that is made in compiled code cannot leave it.",
                hint="Return the arrays that it works on, or a list of its items.",
            )
