"""Tracing a host call: what it is given, the guess at its answer, and what comes back."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rlx import ir, journal
from rlx.errors import TraceError, is_library_file, user_source
from rlx.ir import integers, ops
from rlx.ir.builder import current_scope
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import views
from rlx.trace.arrays.storage import entangle
from rlx.trace.arrays.tracer import Kind, Tracer, number, result
from rlx.trace.core import containers
from rlx.trace.core.guesses import Site, end_path
from rlx.trace.core.handles import HANDLE, Handle, has_state
from rlx.trace.core.known import inputs_of
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import refuse_growing_list
from rlx.trace.core.python_state import Cell, will_change
from rlx.trace.core.runtime_errors import no_error
from rlx.trace.core.state import current, is_tracing
from rlx.trace.core.world import Role, start_again, surroundings, will_outlast_tracing
from rlx.trace.flow import branches, indexed_iterables, loops, untraced_callers
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.host import edits
from rlx.trace.host.arguments import is_user_function
from rlx.trace.host.captures import Namespace, Root
from rlx.trace.world import outlines, running, sharing, trials
from rlx.trace.world.natures import ANYTHING, REPORTS, Nature
from rlx.trace.world.outlines import Options, Outline, Path
from rlx.trace.world.running import Guess, HostCall, Target


@dataclass(frozen=True)
class HostFunction:
    """What is called while tracing in place of `function`, which the host is to call."""

    function: Any
    nature: Nature
    name: str
    #: The arguments that come before those of each call.
    bound: tuple[Any, ...] = ()
    is_used: bool = True
    #: An outline that the result is sure to have in the end, or always.
    expected: Outline | None = None
    #: Whether an int that it gives is likely to be another each time.
    varies: bool = False

    def dropped(self) -> HostFunction:
        """For a call whose result the program does not keep."""
        return replace(self, is_used=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = (*self.bound, *map(_passable, args)), {k: _passable(x) for k, x in kwargs.items()}
        if self.nature is REPORTS:
            return _Emitter(self, *given).emit()
        return branches.split_inside(given, lambda x: _Emitter(self, *x).emit(), _may_be_changed)


def report(function: Callable[..., Any], name: str, *args: Any) -> None:
    HostFunction(function, REPORTS, name)(*args)


def _may_be_changed(x: Either) -> bool:
    return any(map(sharing.changeable, options_of(x)))


def _passable(x: Any) -> Any:
    """An iterator that was made while tracing cannot be run again, so its items are passed."""
    if isinstance(x, indexed_iterables.Series):
        return loops.concatenated(x)
    if hasattr(type(x), "__next__") and not current().outside.is_opaque(x):
        return x if has_state(x) and not current().birth(x) else _Items(loops.concatenated(x))
    return x


class _Items(NamedTuple):
    items: list[Any]


containers.CONTAINERS[_Items] = containers.Container(
    lambda x: (None, x), lambda cls, _, parts: (cls if is_tracing() else iter)(parts[0])
)


class Mirror(NamedTuple):
    """A traced copy of an array that a library holds."""

    key: tuple[Hashable, Hashable]
    array: Tracer
    #: None if the library's is a copy of this, which it was given and has kept.
    handle: ir.Value | None
    scope: ir.Scope

    @property
    def is_in_reach(self) -> bool:
        """Whether it was made on the path that is being traced, and has not been undone."""
        value: Any = self.handle or self.array.storage.latest()
        if not isinstance(value, ir.Value) or (self.handle and not self.scope.is_open):
            return False
        return not value.scope or (
            value.scope.is_open and (not value.node or value.node in value.scope.nodes)
        )


def _summary(x: Any, with_values: bool) -> Hashable:
    """What is fixed about an argument, as far as the type of the result is likely to follow it."""
    if isinstance(x, Tracer):
        ragged = tuple(isinstance(dim, axes.Extent) for dim in x.dims)
        return (x.dtype, axes.padded(x.dims), ragged) if x.kind is Kind.ARRAY else x.python_type
    if type(x) in (bool, int, str) and with_values:
        return repr(x)
    if type(x) is tuple or (type(x) is list and with_values and not GrowingList.of(x)):
        return tuple(_summary(part, with_values) for part in x)
    if isinstance(x, Handle):
        return x.cls
    return (
        x
        if isinstance(x, np.dtype) or (isinstance(x, type) and not current().birth(x))
        else type(x)
    )


def _user_globals() -> dict[str, Any]:
    frame: Any = sys._getframe()
    while frame.f_back and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_globals.owner if isinstance(frame.f_globals, Namespace) else frame.f_globals


class _Emitter:
    """Traces one call."""

    def __init__(self, host: HostFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.host, self.trace, self.world = host, current(), current().world
        self.arguments, self.keywords = (*args, *kwargs.values()), tuple(kwargs)
        self.nature, self.roots = host.nature, dict[str, Root]()
        self.mirrors: list[Mirror] = []
        self.aged: list[Hashable] = []
        self.values: Iterator[ir.Value] = iter(())

    def emit(self) -> Any:
        world, function = self.world, self.host.function
        things = containers.reachable([function, *self.arguments])
        self.takes_objects = Handle in map(type, things) or any(
            map(branches.is_callers_object, things)
        )
        if world.closed_to and (self.nature is not REPORTS or Handle in map(type, things)):
            raise TraceError(
                f"`{self.host.name}` runs in Python, which {world.closed_to} cannot do.",
                hint="Call it beforehand and pass its result in. For noise, use `rlx.random`.",
            )
        will_outlast_tracing(*things, getattr(function, "__self__", None))
        untraced_callers.refuse_partly_set(*self.arguments, is_remade=True)
        if self.nature is not REPORTS:
            function = self._share_state(function, things)
        is_built = sharing.is_copy(function) or untraced_callers.is_traced(function)
        is_built = is_built or any(map(containers.is_mutable, containers.reachable([function])))
        values = {key: sharing.place_of(root).get() for key, root in self.roots.items()}
        self.tree = (function if is_built else None, *self.arguments, *[values] * bool(values))
        only_shows = self.nature is REPORTS
        template = (sharing.Arguments if only_shows else sharing.SharedArguments)(self.tree)
        self.operands, self.positions = template.values, template.positions
        call = self.call = HostCall(
            self.host.name,
            template,
            template.builder(self.tree),
            self._invoker(),
            None if is_built else function,
            self.keywords,
            self.nature,
            roots=self.roots,
            aged=self.aged,
            arrays=template.array_positions(),
        )
        call.key = repr((Site(self.host.name).key, self.nature is REPORTS))
        if self.nature is REPORTS:
            ops.host.bind(no_error(), *self.operands, call=call.settle(), types=())
            return None
        return self._emit_with_answer(call)

    def _share_state(self, function: Any, things: list[Any]) -> Any:
        """Find the user's state that the call can reach. This gives the function to call."""
        world, outside = self.world, self.trace.outside
        if any(is_user_function(x) or containers.is_user_class(type(x)) for x in things):
            self.nature = ANYTHING
            roots = sharing.reach(things)
            self.roots = {key: root for key, root in roots.items() if sharing.is_shared(root)}
            is_real = is_user_function(function) and not sharing.is_copy(function)
            if is_real and sharing.is_shared(Root(function, None)):
                function = outside.converted(function)
        if self.takes_objects and not self.nature.is_draw:
            sharing.note_exposed_arrays(things)
            self.aged = sharing.aged_functions()
            self.roots = world.kept_roots | self.roots
            world.uses_objects = True
        made = [world.makers[id(x)][1] for x in things if id(x) in world.makers]
        if self.nature.changes and made:
            start_again(*made)
        world.calls += 1
        world.changes_objects |= self.nature.changes
        return function

    def _invoker(self) -> Callable[..., Any]:
        invoke = running.caller_at(user_source(), _user_globals())
        pairs = zip(surroundings(), self.world.surroundings)
        changed = [None if now == before else now for now, before in pairs]
        return invoke if changed == [None] * 3 else running.surrounded(invoke, changed)

    def _emit_with_answer(self, call: HostCall) -> Any:
        host, world, trace = self.host, self.world, self.trace
        self._find_targets(call)
        is_exact = self.nature.is_harmless
        details = _summary(self.arguments, is_exact), self.keywords
        site = call.site = Site(f"the result of `{host.name}`", details)
        call.is_used, call.is_caught = host.is_used, bool(trace.catching or world.watchers)
        call.varies, call.expected = host.varies or self.nature.is_draw, host.expected
        if self._may_follow_sizes():
            sizes = (x for x in trace.guards.sizes if x.dtype.kind in "iu")
            call.bounds = [high for _, high in map(integers.bounds, sizes) if high < 2**31]
        call.takes_objects = self.takes_objects
        guess, sample = self._guess(call, site)
        call.guess, call.role, call.recalls = guess, world.role, world.role is Role.BODY
        written = [path for path in guess.written if path in call.targets]
        arrays = [self.operands[call.targets[path].operand].type for path in written]
        outputs = self._bind(call, [*arrays, *guess.edits.types, *guess.results.types])
        self.values = iter(outputs)
        for path in written:
            self._write(path, next(self.values))
        if not guess.results:
            end_path()
            raise branches.Unreachable
        guess.edits.decode(self, None, lambda _, changes: self._edit(changes))
        for path in filter(guess.kept.__contains__, self.changeable):
            self._keep(path)
        return guess.results.decode(self, sample, _returned)

    def _may_follow_sizes(self) -> bool:
        """Whether it is given a size, or what another host call has made, perhaps of one."""
        sizes = self.trace.guards.sizes
        return bool(sizes) and any(
            x.node or x in sizes for y in self.operands for x in inputs_of(y)
        )

    def _find_targets(self, call: HostCall) -> None:
        self.changeable = sharing.changeable(self.tree) if self.nature.writes else {}
        arrays = {path: x for path, x in self.changeable.items() if isinstance(x, Tracer)}
        call.targets = {path: Target(self.positions[id(x)]) for path, x in arrays.items()}
        writable = {self.positions[id(x)] for x in arrays.values() if x.writeable is not False}
        if self.nature.changes:
            call.frozen = [i for i in call.arrays if i not in writable]
        if self.nature.changes or self.nature.is_draw:
            call.others = [path for path in self.changeable if path not in call.targets]
        if self.nature.changes or (self.takes_objects and self.world.kept_variables):
            self.mirrors = [x for x in self.world.mirrors.values() if x.is_in_reach]
        for key, array, handle, _ in self.mirrors:
            position = len(self.operands)
            call.targets["mirror", key] = Target(position, True, position + 1 if handle else None)
            self.operands += [array.value, *[handle] * bool(handle)]  # type: ignore[list-item]

    def _guess(self, call: HostCall, site: Site) -> tuple[Guess, Any]:
        """The guess, and a sample of the result if the call has been tried."""
        world, known = self.world, site.guess
        wants_sample = known is None or any(map(outlines.has_objects, known.results))
        tried = None
        if self.nature.is_harmless and (world.tries or self.nature.is_draw) and wants_sample:
            if site.key not in world.trials:
                world.trials[site.key] = trials.attempt(call, self.operands, self.tree)
            tried = world.trials[site.key]
        if tried:
            return known or call.widened(tried), tried.result
        if known:
            return known, None
        nothing = outlines.outline_of(None)
        expected = self.host.expected if self.host.is_used else nothing
        is_sure = expected and not (call.varies or call.targets or call.others)
        world.is_unsure |= not is_sure
        kin = (x for key, x in site.guesses.by_site.items() if site.is_kin(key))
        alike = next((x for x in kin if self._fits(x) and not call.bounds), None)
        return alike or Guess(Options([expected] if expected else [])), None

    def _fits(self, guess: Guess) -> bool:
        """Whether a guess for other arguments can stand for this call's, until a run."""
        return guess.edits == Guess().edits and "Given(" not in repr(guess.results)

    def _bind(self, call: HostCall, types: list[ir.Type]) -> Sequence[ir.Value]:
        if not (recording := self.world.recording):
            return ops.host.bind(no_error(), *self.operands, call=call.settle(), types=(*types,))
        has_objects = self.takes_objects or ir.Type(HANDLE) in types
        is_tainted = has_objects and not self.nature.is_draw and call.role is Role.NONE
        position, taint = recording.position.value, recording.taint.value
        call.recording = recording
        *outputs, taint = ops.host.bind(
            no_error(),
            *(*self.operands, position, taint if is_tainted else ir.constant(0.0)),
            call=call.settle(),
            types=(*types, taint.type),
        )
        self.trace.assign(recording.position, position + 1, recording.born)
        if is_tainted:
            self.trace.assign(recording.taint, taint, recording.born)
        return outputs

    def _write(self, path: Path, contents: ir.Value) -> None:
        if path in self.changeable:
            self.changeable[path].store(contents)
        else:
            mirror = self.world.mirrors[path[1]]
            (mirror.array.storage.replace if mirror.handle else mirror.array.store)(contents)

    def _keep(self, path: Path) -> None:
        key = self.call.key, path
        if isinstance(x := self.changeable[path], Tracer):
            x.storage.on_write |= {key: functools.partial(_pass_write_on, key, x)}
            self.world.mirrors[key] = Mirror(key, x, None, current_scope())
        else:
            sharing.keep_function(key, x, self.roots)

    def _edit(self, changes: Sequence[edits.Edit]) -> None:
        for function, x, *arguments in changes:
            if self.roots and x is self.tree[-1]:
                place = sharing.place_of(self.roots[arguments[0]])
                self.trace.assign(place, arguments[1])
            elif type(x) is types.CellType:
                name = next(path[-1] for path, y in self.changeable.items() if y is x)
                self.trace.assign(Cell(x, str(name)), arguments[1], self.trace.birth(x))
            elif function.thing is edits.extend:
                loops.extend(x, arguments[0])
            elif sharing.is_recipe(x):
                raise TraceError(
                    f"This `{type(x).__name__}` cannot be changed in compiled code.",
                    hint="Make a new one, or change it outside the function.",
                )
            else:
                refuse_growing_list(x)
                will_change(x, arguments[0] if function.thing is edits.set_attribute else None)
                function.thing(x, *arguments)

    def given(self, path: Path) -> Any:
        return sharing.follow(self.tree, path)

    def relate(self, array: Tracer, outline: outlines.Array) -> None:
        """Tie an array that the call gave to the memory that it shares."""
        if outline.is_view:
            for x in (x for x in self.changeable.values() if isinstance(x, Tracer)):
                entangle(array.storage, x.storage)
        if outline.is_shared:
            own = (x for x in self.world.mirrors.values() if x.handle and x.is_in_reach)
            key = self.call.key, sum(x.key[0] == self.call.key for x in own)
            mirror = Mirror(key, array, next(self.values), current_scope())
            self.world.mirrors[key] = mirror
            array.storage.on_write = {None: functools.partial(_write_through, mirror)}


def _returned(option: Outline, outcome: Any) -> Any:
    if isinstance(option, outlines.Raised):
        raise outcome
    return outcome


def _write_through(mirror: Mirror, view: views.View | None) -> None:
    assert mirror.handle
    owner = Handle(np.ndarray, result(mirror.handle))
    current().world.changes_objects = True
    _store(lambda x: [x], (owner,), mirror.array, view)


def _pass_write_on(key: Hashable, array: Tracer, view: views.View | None) -> None:
    """Repeat a write in the copies of `array` that a library has kept."""

    def copies() -> list[np.ndarray]:
        return [*journal.current().kept[key].values()]  # type: ignore[union-attr]

    _store(copies, (), array, view)


def _store(
    find: Callable[..., list[np.ndarray]], given: Any, array: Tracer, view: views.View | None
) -> None:
    """Have the host bring real arrays up to date, after a write to `array` through `view`."""
    whole = views.whole(array.storage.type.shape, None)
    is_simple = view and len(view.stages) == 1 and not view.part
    if not (view and is_simple and array.map._replace(strides=None) == whole):
        view = None

    def store(contents: np.ndarray, numbers: tuple[int, ...], *given: Any) -> None:
        for x in find(*given):
            x = view.filled(numbers).trimmed().apply(x) if view else x
            x[tuple(map(slice, np.shape(contents))) or ...] = contents

    numbers = tuple(map(number, view.numbers())) if view else ()
    report(store, "a write", Tracer(array.storage, view) if view else array, numbers, *given)
