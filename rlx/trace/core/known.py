"""Asking what a traced value holds: cheaply, or at the cost of fixing the numbers behind it."""

from __future__ import annotations

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.trace.core.state import NeedsValues, current

#: `peek` works out a value that follows from constants, if the arrays on the way are this small.
CHEAP_EFFORT = 1 << 16


def peek(value: ir.Value) -> np.ndarray | None:
    """The contents of `value`, if they are known and cheap to work out."""
    return ir.known(value, CHEAP_EFFORT)


def insist(value: ir.Value) -> np.ndarray | None:
    """The contents of `value` at any cost, or None if they depend on an array argument.

    If they depend only on scalar arguments, this restarts the trace with those as constants. Of
    sizes, that is the last resort.
    """
    if (array := ir.known(value)) is not None:
        return array
    if (held := current().guards.fix_if_coarse(value)) is not None:
        return np.asarray(held, value.dtype)
    if (inputs := inputs_of(value)) and inputs <= current().pinnable:
        raise NeedsValues(inputs)
    return None


def varies(value: ir.Value) -> bool:
    """Whether only a run is to know `value`. Unlike `insist`, this leaves the sizes open."""
    return current().guards.example(value) is not None or insist(value) is None


def need_fixed_sizes() -> None:
    """Start again with fixed sizes, if any is open. Ragged axes would give another outcome here."""
    if sizes := current().guards.sizes:
        raise NeedsValues(set(sizes))


def inputs_of(value: ir.Value) -> set[ir.Value]:
    """The inputs, of any open scope, and the answers of the host that `value` is computed from."""

    def is_source(x: ir.Value) -> bool:
        return x.node.has_effects if x.node else isinstance(x, ir.Input)

    seen, pending = {value}, [value]
    while pending:
        x = pending.pop()
        unseen = set(() if is_source(x) else x.cache.get("inputs", x.inputs)) - seen
        pending += unseen
        seen |= unseen
    # Cached, so that asking for each value of a long chain takes linear time in all.
    value.cache["inputs"] = set(filter(is_source, seen))
    return value.cache["inputs"]


class NotKnown(TraceError):
    """The refusal of a value that is needed while tracing, and that the data decides."""


def require(value: ir.Value, purpose: str, hint: str = "") -> np.ndarray:
    """The contents of `value`, or a refusal that says what they were needed for."""
    if (array := insist(value)) is None:
        raise NotKnown(
            f"A value that depends on the data is used {purpose}, which is fixed when compiling.",
            hint=hint or "Compute it from shapes and Python numbers, or pass it as an argument.",
        )
    return array
