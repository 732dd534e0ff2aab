"""Derivatives at the points where the chain rule fails: kinks, guards, roots and poles.

A formula can be smooth where its steps are not, as `sign(x) * abs(x)` and `cos(sqrt(x))` are at
zero. Before a graph is differentiated, `points` finds where its steps are singular, `expansion`
works out a formula's power series there, and `formulas` has the derivative follow that series at
exactly those elements. `shadows` makes NaN of a slope that stays infinite and might later be
multiplied by zero. `settling` walks the graph with those two. Before that, `guarded` treats the
guards around work on whole arrays, at its `ties` and with the series of `arrays`, `skipped` those
that choose indices, and `repeated` equal eigenvalues. Last, `directions` treats the `kinks` and
`decisions` that tie together without testing one value, which `tangles` finds. Until a call has met
such a tie, `alarms` only watches for one. No value of the graph changes.
"""

from rlx.transforms.singular.directions import Care, Hope, untangled, with_choices_held
from rlx.transforms.singular.repeated import with_repeated_values
from rlx.transforms.singular.settling import ready_to_batch, settled, with_own_cases

__all__ = [
    "Care",
    "Hope",
    "ready_to_batch",
    "settled",
    "untangled",
    "with_choices_held",
    "with_own_cases",
    "with_repeated_values",
]
