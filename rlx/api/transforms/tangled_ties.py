"""The guess that a derivative meets no tangled ties, which spares it the work of undoing them."""

from __future__ import annotations

import functools
import operator

from rlx import ir
from rlx.ir import ops
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core.guesses import Site
from rlx.trace.core.state import current, may_be_differentiated
from rlx.trace.core.world import Role
from rlx.transforms.common import any_of


class TieGuess:
    """For one derivative. Until a run has missed, such a tie makes it NaN, which is the miss."""

    def __init__(self) -> None:
        self._site: Site | None = None

    def hopes(self) -> bool:
        """A check would miss the NaNs of a later derivative, and a custom rule drops its checks."""
        site = Site("whether this derivative's kinks tie")
        if not (site.guess or may_be_differentiated() or current().world.role is not Role.NONE):
            self._site = site
        return bool(self._site)

    def check(self, derivatives: list[Tracer]) -> None:
        if self._site:
            values = (operations.masked(x, 0) for x in derivatives)
            nans = functools.reduce(
                operator.or_, (any_of(ops.not_equal(x, x)) for x in values), ir.FALSE
            )
            self._site.check(~nans, lambda: True)
