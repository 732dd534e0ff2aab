"""The ways in which a refused function is traced again, with its containers kept otherwise."""

from __future__ import annotations

import math
from typing import Any

from rlx.errors import Error
from rlx.trace.core import moves
from rlx.trace.core.identities import KEEP_IDENTITIES, Identities
from rlx.trace.core.state import MUST_UNROLL, PACK_ALL, PACKINGS, Trace


class Attempts:
    """A *round* tries each of the `PACKINGS`, and the last that packs again by reference."""

    def __init__(self) -> None:
        #: The refusal to show if no way succeeds, and the containers whose changes were refused.
        self.refusal: Error | None = None
        self.suspects: list[Any] = []
        self._classes: set[type] = set()
        self._packings, self._by_reference = list(PACKINGS), False
        self._keeps_sizes, self._has_kept_a_size, self._has_kept_a_loop = True, False, False

    def prepare(self, trace: Trace) -> None:
        notes, self._classes = trace.guesses.by_site, set(map(type, self.suspects))
        if PACK_ALL in notes:
            self._packings.sort()
        trace.packs_from, trace.suspect_records = self._packings[0], self.suspects
        trace.by_reference, trace.keeps_sizes = self._by_reference, self._keeps_sizes
        if self._by_reference or KEEP_IDENTITIES in notes:
            trace.identities = Identities()

    def go_on(self, trace: Trace, error: Error) -> bool:
        """Note a refusal. False if no way is left, and a new round begins."""
        is_past_the_first = self._by_reference and list in self._classes
        self.refusal = error if is_past_the_first else self.refusal or error
        self._has_kept_a_size |= trace.has_kept_a_size
        self._has_kept_a_loop |= trace.has_kept_a_loop
        later = self._later_packings(trace)
        is_last_to_pack = self._packings[0] < min(later, default=math.inf) == math.inf
        # Only containers of a suspect's class are kept apart, so a new class is worth another try.
        is_untried = not self._by_reference or set(map(type, self.suspects)) != self._classes
        self._by_reference = is_last_to_pack and trace.has_stand_ins and is_untried
        if self._by_reference:
            return True
        self._packings = later or list(PACKINGS)
        if not later and self._has_kept_a_loop:
            trace.guesses.by_site[MUST_UNROLL] = True
            self._has_kept_a_loop, self.refusal = False, None
            return True
        if not later and self._keeps_sizes and self._has_kept_a_size:
            self._keeps_sizes, self.refusal = False, None
            return True
        return bool(later) or moves.give_up_all(trace)

    def _later_packings(self, trace: Trace) -> list[float]:
        """Those after the first, from the first on which the trace would have gone another way."""
        first, *later = self._packings
        if later and later[0] < first and False not in trace.packed:
            del later[0]
        return later if later[1:] or True in trace.packed else []
