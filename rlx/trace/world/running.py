"""Making a host call when the program runs, or answering it from the journal."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import time
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rlx import generators, ir, journal
from rlx.errors import Error, Source
from rlx.journal import Journal
from rlx.trace.core.guesses import Miss, Site
from rlx.trace.core.handles import MethodCaller
from rlx.trace.core.world import Recording, Role
from rlx.trace.host import edits
from rlx.trace.host.arguments import Flat
from rlx.trace.world import outlines, sharing
from rlx.trace.world.natures import REPORTS, Nature
from rlx.trace.world.outlines import Options, Path, Raised, Seen, observe, outline_of

#: A result may have this many outlines.
MOST_OPTIONS = 8
#: What the journal takes for an answer besides its contents, and for an object, in bytes.
_ENTRY_BYTES, _OBJECT_BYTES = 100, 2000
_NO_EDITS = observe([()], 0, {})


class Answer(NamedTuple):
    """All that a host call did. If it only returned something, that stands for its answer."""

    result: Any
    #: The edits that it made to the containers that it was given.
    edits: Any = _NO_EDITS
    #: The new contents of the arrays that it wrote, and what it has kept of all that it was given.
    written: dict[Path, np.ndarray] = {}  # noqa: RUF012 (it is only read)
    kept: frozenset[Path] = frozenset()
    #: The generators that it drew from, each with the state that it left.
    drawn: Sequence[tuple[Any, Any]] = ()


class Guess(NamedTuple):
    """What the trace takes a host call's answers to be like."""

    results: Options = Options()
    edits: Options = Options([outline_of(_NO_EDITS)])
    written: tuple[Path, ...] = ()
    kept: frozenset[Path] = frozenset()


class Target(NamedTuple):
    """An array that a host call may write."""

    #: Its position among the operands.
    operand: int
    #: Whether it is no argument, but held by a library. If it is the library's own, and not one
    #: that it has kept, the position of its handle.
    is_mirror: bool = False
    handle: int | None = None


@functools.lru_cache(4096)
def _code_at(source: Source) -> types.CodeType:
    text = "\n" * (source.line - 1) + "lambda function, args, kwargs: function(*args, **kwargs)"
    code = compile(text, source.file, "eval").co_consts[0]
    # The columns would underline something else in the user's line.
    lines = b"".join([bytes([0b11101_000, 0])] * (len(code.co_code) // 2))
    return code.replace(co_name=source.function, co_linetable=lines)


def caller_at(source: Source | None, scope: dict[str, Any]) -> Callable[..., Any]:
    """Calls a function as if from the user's line, for warnings, log records and tracebacks."""
    return types.FunctionType(_code_at(source or Source("<rlx>", 1, "")), scope)


def surrounded(invoke: Callable[..., Any], settings: Sequence[Any]) -> Callable[..., Any]:
    """`invoke`, under those print options, error actions and warning filters that are not None."""
    options, actions, filters = settings

    def call(*arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if options:
                stack.enter_context(np.printoptions(**options))
            if actions:
                stack.enter_context(np.errstate(**actions))
            if filters is not None:
                stack.enter_context(warnings.catch_warnings())
                warnings.filters[:] = filters  # type: ignore[index]
            return invoke(*arguments)

    return call


@dataclass(eq=False, repr=False)
class HostCall:
    """The `call` of a host op."""

    name: str
    #: Both make the function of the operands, and then its arguments, the last of them by keyword.
    #: `build` is the quicker.
    template: Any
    build: Callable[[Sequence[Any]], Sequence[Any]]
    invoke: Callable[..., Any]
    #: The function, unless that has to be made too.
    function: Any = None
    keywords: tuple[str, ...] = ()
    nature: Nature = REPORTS
    #: What its calls are logged under, which is the same in every trace.
    key: Hashable = field(default_factory=object)
    #: The positions of the operands that are arrays. The call gets copies, which are read-only
    #: if they are `frozen`, as a write to those could not come back.
    arrays: Sequence[int] = ()
    frozen: Sequence[int] = ()
    targets: dict[Path, Target] = field(default_factory=dict)
    #: The containers and functions that it may change or keep, and the globals that it shares.
    others: Sequence[Path] = ()
    roots: dict[str, Any] = field(default_factory=dict)
    #: The functions that libraries have kept, whose variables compiled code has changed since.
    aged: Sequence[Hashable] = ()
    site: Site | None = None
    guess: Guess = field(default_factory=Guess)
    #: Whether its result is used, whether a handler waits for its exception, and whether an int
    #: that it gives is expected to vary.
    is_used: bool = False
    is_caught: bool = False
    varies: bool = False
    takes_objects: bool = False
    #: The bounds of the call's sizes, if the lengths of its results may follow those.
    bounds: Sequence[int] = ()
    expected: outlines.Outline | None = None
    #: Inside a transform, its last two operands are its position and a taint, which it passes on.
    recording: Recording | None = None
    role: Role = Role.NONE
    recalls: bool = False

    def __repr__(self) -> str:
        return self.name

    def settle(self) -> HostCall:
        """Call once its fields are final."""
        self._is_bare = not (self.targets or self.others or self.roots)
        self._is_confirmed = not self.site or self.site.guess is self.guess
        results = self.guess.results
        is_plain = self.guess[1:] == Guess()[1:] and not self.recording and self._is_confirmed
        is_number = len(results) == 1 and isinstance(results[0], outlines.Number)
        #: The class of the answers that are all that the graph takes, or that it ignores.
        self._quick = results[0].cls if is_plain and is_number else None
        self._is_silent = is_plain and not self.is_used and not results.types
        return self

    @functools.cached_property
    def again(self) -> HostCall:
        """The call that a gradient makes in place of this one, when it repeats the code."""
        twin = copy.copy(self)
        twin.recalls = self.role is not Role.RULE
        return twin

    @property
    def types(self) -> tuple[ir.Type, ...]:
        return (*self.guess.edits.types, *self.guess.results.types)

    def __call__(self, *operands: Any) -> Sequence[Any]:
        opened = journal.current() or Journal()
        if self.recording:
            answer = self._recorded(opened, operands)
        elif self.nature.is_draw:
            answer = self.answer(opened, operands)
        else:
            answer = self._logged(opened, operands)
        if type(answer) is self._quick:
            return (answer,)
        return () if answer is None and self._is_silent else self._encoded(answer, operands)

    def _logged(self, opened: Journal, operands: Sequence[Any]) -> Any:
        log, nature = opened.logs[self.key], self.nature
        number = log.reached
        log.reached = number + 1
        if number < log.made and (number in log.answers or not nature.is_repeatable):
            answer = log.answers.get(number)
            if self._is_worked_out_again(opened, answer, operands):
                with warnings.catch_warnings(action="ignore"):
                    answer = log.answers[number] = self.answer(opened, operands)
            for generator, state in answer.drawn if type(answer) is Answer else ():
                generators.restore(generator, state)
            return answer
        if number >= log.made:
            log.made = number + 1
        opened.is_harmless &= nature.is_harmless
        answer = self.answer(opened, operands)
        if answer is not None:
            weight, is_needed = _ENTRY_BYTES, not nature.is_repeatable
            if type(answer) is not self._quick:
                weight, has_objects = _weight(answer, operands)
                is_needed = is_needed or has_objects
            # The program's own size bounds the first answers of all its sites.
            if not number or opened.has_room(weight, is_needed=is_needed):
                log.answers[number] = answer
        return answer

    def _is_worked_out_again(self, opened: Journal, answer: Any, operands: Sequence[Any]) -> bool:
        """An earlier run may have rounded the operands otherwise, and `x == f(x)` would show it.

        Objects are made and read again too, unless some other call may have changed them.
        """
        if answer is None:
            return False
        if self.takes_objects or _weight(answer, operands)[1]:
            return opened.is_harmless and (self.takes_objects or self.nature.is_repeatable)
        return self.nature.is_repeatable and not opened.is_rehearsing

    def _recorded(self, opened: Journal, operands: Sequence[Any]) -> Any:
        place = self.recording, int(operands[-2])
        if self.recalls:
            return opened.recorded[place][0]
        arguments = (
            None if self.role is Role.NONE else _spelled(self.function, self.build(operands))
        )
        answer, earlier = opened.recorded.get(place, (None, None))
        if self.role is Role.RULE and arguments == earlier:
            return answer
        if self.role is Role.RULE and self.nature.is_draw:
            what = "A custom rule draws random numbers that its function does not."
            raise Error(what, hint="Pass them in.", where=self.site.source if self.site else None)
        answer = (self.answer if self.nature.is_draw else self._logged)(opened, operands)
        if self.role is not Role.RULE:
            opened.recorded[place] = answer, arguments
        return answer

    def answer(self, opened: Journal, operands: Sequence[Any]) -> Any:
        """Call the function for real."""
        if (times := opened.times) is not None:
            opened.times, start = None, time.perf_counter()
            answer = self.answer(opened, operands)
            opened.times = times
            times[self].append(time.perf_counter() - start)
            return answer
        if self.nature.may_draw and (opened.generators or opened.held_generators):
            every = [*opened.generators.values(), *opened.held_generators.values()]
            states = list(map(generators.state_of, every))
            answer = self._answer(opened, operands)
            after = zip(every, map(generators.state_of, every))
            drawn = [pair for pair, before in zip(after, states) if pair[1] != before]
            return _whole(answer)._replace(drawn=drawn) if drawn else answer
        return self._answer(opened, operands)

    def _answer(self, opened: Journal, operands: Sequence[Any]) -> Any:
        values = operands
        for key in self.aged:
            sharing.expire(opened.kept[key], self.site)
        if self.arrays:
            values = list(operands)
            for i in self.arrays:
                values[i] = np.array(values[i])
            for i in self.frozen:
                values[i].flags.writeable = False
        if self._is_bare:
            return self._result(self.build(values), {})
        built = [self.build(values)]
        del values
        return self._watched(opened, built, operands)

    def _result(self, built: Sequence[Any], given: dict[int, tuple[Any, Path]]) -> Any:
        function = built[0] if self.function is None else self.function
        args, named = built[1:], _NO_KEYWORDS
        if names := self.keywords:
            args, named = args[: -len(names)], dict(zip(names, args[-len(names) :]))
        try:
            if type(function) is MethodCaller:  # Its own frame would be taken for the user's.
                function, args = getattr(args[0], function.name), args[1:]
            outcome = [self.invoke(function, args, named)]
        except Exception as error:
            return Seen(Raised(type(error)), error)
        if not self.is_used:
            return None
        if type(outcome[0]) in outlines.ATOMS:
            return outcome[0]
        return observe(outcome, 0, given, opens_sparse=self.recording is not None)

    def _watched(self, opened: Journal, built: list[Any], operands: Sequence[Any]) -> Any:
        """Call the function, and find what it did to all that it was given."""
        tree = built.pop()
        things = {path: sharing.follow(tree, path) for path in self.others}
        arrays = {path: self._array(opened, tree, path, operands) for path in self.targets}
        own = [path for path, target in self.targets.items() if not target.is_mirror]
        given = {id(x): (x, path) for path, x in things.items() if not callable(x)}
        given |= {id(arrays[path]): (arrays[path], path) for path in own}
        saved = {path: edits.save(x) for path, x in things.items() if id(x) in given}
        with sharing.swapped(self.roots, tree[-1]) if self.roots else contextlib.nullcontext():
            result = self._result(tree[:-1] if self.roots else tree, given)
        made = [tuple(x for path in saved for x in edits.between(things[path], saved[path]))]
        changes = observe(made, 0, given, 1 << 30) if made[0] else _NO_EDITS
        written = {
            path: array.copy()
            for path, found in arrays.items()
            for array in (found if type(found) is list else [found])
            if _differs(array, operands[self.targets[path].operand])
        }
        functions = {x: weakref.ref(things[x]) for x in things if sharing.is_function(things[x])}
        copies = {x: weakref.ref(_memory_of(arrays[x])) for x in own}
        del tree, things, arrays, saved, made, given
        if isinstance(outline_of(result), Raised):  # Its traceback keeps everything.
            return Answer(result, changes, written)
        kept = frozenset(
            x for x, reference in (functions | copies).items() if reference() is not None
        )
        for path in kept:
            thing = (functions | copies)[path]()
            if thing is not None:
                opened.keep((self.key, path), thing, outlines.thing_of(result))
                if path in functions:
                    sharing.watch_kept(opened, (self.key, path), thing, self.site)
        is_plain = changes is _NO_EDITS and not written and not kept
        return result if is_plain else Answer(result, changes, written, kept)

    def _array(self, opened: Journal, tree: Any, path: Path, operands: Sequence[Any]) -> Any:
        """The real array of a target. Of one that libraries have kept, a list of all the copies."""
        target = self.targets[path]
        if not target.is_mirror:
            return sharing.follow(tree, path)
        if target.handle is None:
            return [*opened.kept[path[1]].values()]
        return opened.objects[int(operands[target.handle])]

    def _encoded(self, answer: Any, operands: Sequence[Any]) -> Sequence[Any]:
        whole, guess, values = _whole(answer), self.guess, list[Any]()
        result = whole.result
        if type(result) is Seen and isinstance(result.outline, Raised) and not self.is_caught:
            raise result.thing
        if self.site is None:
            return ()
        for path in guess.written:
            if path in self.targets:
                values.append(
                    _padded(whole.written.get(path), operands[self.targets[path].operand])
                )
        fits = whole.kept <= guess.kept and all(path in guess.written for path in whole.written)
        if not (fits and guess.edits.encode(whole.edits, values)):
            raise HostMiss(self.site, self.widened, whole)
        if not guess.results.encode(result, values):
            raise HostMiss(self.site, self.widened, whole)
        if not self._is_confirmed:
            self.site.revise(guess)
            self.site.guess = guess
            self.settle()
        return [*values, 0.0] if self.recording else values

    def widened(self, answer: Answer) -> Guess:
        """A guess that covers `answer`, and all the answers that earlier runs have shown."""
        assert self.site
        guess = self.site.guess or Guess(Options([self.expected] if self.expected else []))
        outline = outlines.with_open_lengths(outline_of(answer.result), self.bounds)
        guess = Guess(
            guess.results.widened(outlines.with_open_integers(outline) if self.varies else outline),
            _with_edits(guess.edits, outline_of(answer.edits)),
            tuple(dict.fromkeys([*guess.written, *answer.written])),
            guess.kept | answer.kept,
        )
        if max(len(guess.results), len(guess.edits)) > MOST_OPTIONS:
            raise Error(
                f"`{self.name}` gives or changes something else on call after call.",
                hint="Have it return numbers and arrays, in a structure that stays the same.",
                where=self.site.source,
            )
        return guess


class HostMiss(Miss):
    """A host call's answer is not what was guessed. The run ends at once."""


_NO_KEYWORDS: dict[str, Any] = {}


def _whole(answer: Any) -> Answer:
    return answer if type(answer) is Answer else Answer(answer)


def _with_edits(options: Options, outline: Any) -> Options:
    """Edits cannot become a handle, as a tuple of another length would."""
    for i, option in enumerate(options):
        merged: Any = option.merged(outline)
        if isinstance(merged, outlines.Tree) and all(
            type(x) is type(merged) for x in merged.children
        ):
            return Options((*options[:i], merged, *options[i + 1 :]))
    return Options((*options, outline))


def _weight(answer: Any, operands: Sequence[Any]) -> tuple[int, bool]:
    """Roughly the bytes that `answer` holds, and whether it holds objects, which may be large."""
    whole = _whole(answer)
    weight = _ENTRY_BYTES + outlines.weight_of(whole.result) + 3000 * len(whole.drawn)
    weight += sum(x.nbytes for x in whole.written.values())
    if has_objects := type(whole.result) is Seen and outlines.has_objects(whole.result.outline):
        weight += (
            _OBJECT_BYTES + sys.getsizeof(whole.result.thing) + sum(x.nbytes for x in operands)
        )
    return weight, has_objects


def _memory_of(x: np.ndarray) -> Any:
    return x if x.base is None else x.base


def _differs(array: np.ndarray, operand: np.ndarray) -> bool:
    old = operand if operand.shape == array.shape else operand[tuple(map(slice, array.shape))]
    return sharing.bits_differ(array, old)


def _padded(new: np.ndarray | None, old: np.ndarray) -> np.ndarray:
    if new is None or new.shape == old.shape:
        return old if new is None else new
    padded = np.array(old)
    padded[tuple(map(slice, new.shape))] = new
    return padded


def _spelled(function: Any, built: Any) -> Any:
    """Equal for two calls of one function on equal arguments."""
    (flat := Flat(open_functions=False)).add(*built)
    return function, flat.tokens, [np.asarray(x).tobytes() for x in flat.leaves]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For a call that the program did not ask for. It neither warns nor draws."""
    generator = np.random.mtrand._rand
    before = generators.state_of(generator)
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield
    finally:
        if generators.state_of(generator) != before:
            generators.restore(generator, before)
