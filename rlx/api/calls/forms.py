"""The compiled forms of one function, and which of them serves a call."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from typing import Any

from rlx import cache
from rlx.api.calls.compiled import Compiled
from rlx.api.debugging.paths import first_difference
from rlx.trace.call_matchers import recogniser
from rlx.trace.core.guesses import Guesses, Miss
from rlx.trace.host.arguments import Flat
from rlx.trace.host.loose_tokens import Fitted, is_loose
from rlx.trace.host.variation import Variation, without_lengths
from rlx.trace.program import Call

#: How many compiled forms a function keeps; the oldest goes first.
CACHE_SIZE = 64
#: A form gets a recogniser once it has been found this often, and this many are tried on a call.
WARM_CALLS, RECENT_FORMS = 2, 4

#: The tokens of a function and its arguments.
Key = tuple[Any, ...]

#: Weak references. Unlike a `WeakSet`, a set can be copied while another thread adds to it.
_everything: set[weakref.ref[Forms]] = set()


class Forms:
    """A key includes the function, so closures that were made by the same code can share these."""

    def __init__(self) -> None:
        #: Held while compiling.
        self.lock = threading.RLock()
        #: How many have ever been added.
        self.count = 0
        self.guesses = Guesses()
        self.history: list[tuple[Key, Compiled]] = []
        self._by_key: dict[Key, list[Compiled]] = {}
        self._loose_keys: list[Key] = []
        self._variations: dict[Key, Variation] = {}
        self._recent: list[Compiled] = []

    def recognise(self, function: Any, args: Any, kwargs: Any) -> tuple[Compiled, Flat] | None:
        """The quick way to find a form that has been used lately."""
        for compiled in self._recent:
            flat, program = compiled.recogniser(function, args, kwargs), compiled.program
            if flat and not (program.constants and program.changed_constants(flat)):
                return compiled, flat
        return None

    def find(self, call: Call, visible: Flat, *, exact: bool) -> tuple[Compiled, Flat] | None:
        """The form for a call, and the call's leaves with the hidden ones added.

        One for the call's very sizes comes first. With `exact`, no other will do.
        """
        flexible = None
        for key, given in self._keys(call, visible):
            for compiled in self._by_key.get(key, ()):
                program = compiled.program
                if compiled.has_missed or (program.sizes and (exact or flexible)):
                    continue
                if (flat := program.with_hidden(given)) and program.serves(flat):
                    if not program.sizes:
                        return self._remember(key, compiled, flat)
                    flexible = key, compiled, flat
        return flexible and self._remember(*flexible)

    def _keys(self, call: Call, visible: Flat) -> Iterator[tuple[Key, Flat]]:
        """The call's own key, and those with loose tokens that it fits."""
        yield tuple(visible.tokens), visible
        for key in self._loose_keys:
            flat = Fitted(key, Flat())
            flat.add(call.function, tuple(call.kwargs), *call.args, *call.kwargs.values())
            if tuple(flat.tokens) == key:
                yield key, flat

    def _remember(self, key: Key, compiled: Compiled, flat: Flat) -> tuple[Compiled, Flat]:
        compiled.uses += 1
        if compiled.uses >= WARM_CALLS and compiled not in self._recent:
            if not hasattr(compiled, "recogniser"):
                compiled.recogniser = recogniser(key, compiled.program)
            recent = [compiled, *self._recent]
            exact = [x for x in recent if not x.program.sizes]
            flexible = [x for x in recent if x.program.sizes]
            self._recent = exact[:RECENT_FORMS] + flexible[:RECENT_FORMS]
        return compiled, flat

    def variation(self, visible: Flat) -> Variation:
        """What has changed so far between the calls that differ from this one only in sizes."""
        kin = without_lengths(visible.tokens)
        self._variations[kin] = found = self._variations.pop(kin, None) or Variation()
        if len(self._variations) > CACHE_SIZE:
            del self._variations[next(iter(self._variations))]
        return found

    def learn(self, miss: Miss, compiled: Compiled) -> None:
        """Widen the guess that a form has missed."""
        with self.lock:
            miss.learn()
            compiled.has_missed = True
            self._recent = [x for x in self._recent if x is not compiled]

    def forget_guesses(self, compiled: Compiled) -> None:
        """A form does not fit in memory. If guesses made it so large, later calls start afresh."""
        with self.lock:
            if compiled.program.can_miss and self.guesses.by_site:
                self.guesses, compiled.has_missed = Guesses(), True
                self._recent = [x for x in self._recent if x is not compiled]

    def add(self, key: Key, compiled: Compiled) -> None:
        _everything.add(weakref.ref(self, _everything.discard))
        self._by_key[key] = [compiled, *(x for x in self._by_key.get(key, ()) if not x.has_missed)]
        self.history = [x for x in self.history if not (x[1].has_missed and x[0] == key)]
        self.history.append((key, compiled))
        if len(self.history) > CACHE_SIZE:
            old_key, old = self.history.pop(0)
            if rest := [x for x in self._by_key.pop(old_key, ()) if x is not old]:
                self._by_key[old_key] = rest
        self._loose_keys = [x for x in self._loose_keys if x in self._by_key and x != key]
        if is_loose(key):
            self._loose_keys = [key, *self._loose_keys]
        self.count += 1

    def latest_change(self) -> list[str]:
        """For each argument in which the last two forms differ, the first part that does."""
        before, now = (compiled.program.summary for _, compiled in self.history[-2:])
        changed = [name for name in sorted({*now, *before}) if now.get(name) != before.get(name)]
        return [first_difference(name, before.get(name), now.get(name)) for name in changed]

    def clear(self) -> None:
        with self.lock:
            self._by_key.clear()
            self.history.clear()
            self.guesses = Guesses()
            self._variations.clear()
            self._loose_keys, self._recent = [], []


@cache.on_clear
def _forget() -> None:
    for reference in _everything.copy():
        if forms := reference():
            forms.clear()
