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


class TieGuess:
    """For one derivative. A tie that makes it NaN, or that is counted, is the miss."""

    def __init__(self) -> None:
        self._site: Site | None = None
        self.count: ir.Value | None = None

    def holds(self) -> bool:
        """A graph that is handed out cannot be traced again, and a custom rule drops its checks."""
        site, world = Site("whether this derivative's kinks tie"), current().world
        if not (site.guess or world.closed_to or world.role is not Role.NONE):
            self._site = site
        return bool(self._site)

    def check(self, derivatives: list[Tracer]) -> None:
        if self._site and self.count:
            self._site.check(ops.equal(self.count, 0), lambda: True)
        elif self._site:
            values = (operations.masked(x, 0) for x in derivatives)
            nans = functools.reduce(
                operator.or_, (any_of(ops.not_equal(x, x)) for x in values), ir.FALSE
            )
            self._site.check(~nans, lambda: True)
