"""The guess that a derivative meets no tangled ties, which spares it the work of undoing them."""

from __future__ import annotations

import functools
import operator

from rlx import ir
from rlx.ir import ops
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core.guesses import Site
from rlx.trace.core.state import current
from rlx.trace.core.world import Role
from rlx.transforms.common import any_of
from rlx.transforms.singular import Care


class TieGuess:
    """For one derivative. Each miss asks for the next level of care."""

    def __init__(self) -> None:
        self._site: Site | None = None
        self.has_failed: ir.Value | None = None

    def care(self) -> Care:
        """A graph that is handed out cannot be traced again, and a custom rule drops its checks."""
        site, world = Site("whether this derivative's kinks tie"), current().world
        if site.guess is Care.UNDO or world.closed_to or world.role is not Role.NONE:
            return Care.UNDO
        self._site = site
        return site.guess or Care.WATCH

    def check(self, derivatives: list[Tracer]) -> None:
        if self._site:
            more = Care((self._site.guess or Care.WATCH) + 1)
            self._site.check(~(self.has_failed or _has_nans(derivatives)), lambda: more)


def _has_nans(arrays: list[Tracer]) -> ir.Value:
    values = (operations.masked(x, 0) for x in arrays)
    return functools.reduce(operator.or_, (any_of(ops.not_equal(x, x)) for x in values), ir.FALSE)
