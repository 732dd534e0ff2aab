"""Graph to graph: rewrites that keep a graph's meaning.

A pass is any function from a graph to a graph. `rewrite` makes one from rules.
"""

# The names that `__all__` leaves out are for rlx's own layers.
# ruff: noqa: F401
from rlx.passes.attention import recognise_attention
from rlx.passes.complex import split_complex
from rlx.passes.dead_code import eliminate_dead_code
from rlx.passes.expand import inline_calls, resolve_duplicates
from rlx.passes.flatten import inline_if, lower_control_flow, unroll_while
from rlx.passes.invariants import ParamSplit, split_param_invariant
from rlx.passes.old_rows import with_old_rows_aside
from rlx.passes.pipeline import optimize
from rlx.passes.precision import with_precision
from rlx.passes.rewrite import rewrite, rewrites
from rlx.passes.tables import tabulate

__all__ = [
    "ParamSplit",
    "eliminate_dead_code",
    "inline_if",
    "lower_control_flow",
    "optimize",
    "rewrite",
    "rewrites",
    "split_param_invariant",
    "unroll_while",
]
