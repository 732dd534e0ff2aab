"""Trying a harmless host call on samples, to guess its answer before any run has shown that."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx import generators, ir
from rlx.ir import integers
from rlx.ir.types import kind
from rlx.journal import Journal
from rlx.trace.core import containers
from rlx.trace.core.handles import Handle, has_state
from rlx.trace.core.known import peek
from rlx.trace.core.state import activate, current
from rlx.trace.world import running
from rlx.trace.world.outlines import Raised, outline_of
from rlx.trace.world.running import Answer, HostCall

#: The objects of these libraries can be copied, and hold nothing but numbers.
_NUMERICAL = ("numpy", "scipy")


class _NoSample(Exception):
    pass


def attempt(call: HostCall, operands: Sequence[ir.Value], tree: Any) -> Answer | None:
    """What the call does with samples of the `operands`, or None if that tells nothing."""
    trial, outside = Journal(), current().outside
    trial.given = given = list(outside.flat.objects)
    generator = tree[1] if call.nature.is_draw else None
    values = {x: _sample(x, i) for i, x in enumerate(operands)}
    try:
        for x in containers.reachable([tree]):
            if isinstance(x, Handle) and x.position is not None:
                given[x.position] = _stand_in(x.cls, given[x.position], call)
            elif isinstance(x, Handle):
                sample = _stand_in(x.cls, x.sample, call)
                values[x.number.value] = np.array(trial.hold(sample), x.number.dtype)
            elif not containers.container_of(x) and has_state(x) and x is not generator:
                raise _NoSample
    except _NoSample:
        return None
    twin = copy.copy(call)
    twin.targets = {path: x for path, x in call.targets.items() if x.handle is None}
    if type(generator) in generators.CLASSES:
        fresh = _stand_in(type(generator), None, call)
        twin.build = lambda values: (None, fresh, *call.build(values)[2:])
    with trial, activate(None), running.quietly():
        answer = twin.settle().answer(trial, [values[x] for x in operands])
    whole = answer if isinstance(answer, Answer) else Answer(answer)
    return None if isinstance(outline_of(whole.result), Raised) else whole


def _stand_in(cls: Any, sample: Any, call: HostCall) -> Any:
    if cls in generators.CLASSES:
        return np.random.default_rng(0) if cls is np.random.Generator else cls(0)
    if sample is None or not cls.__module__.startswith(_NUMERICAL):
        raise _NoSample
    try:
        return copy.deepcopy(sample) if call.nature.changes else sample
    except TypeError:
        raise _NoSample from None


def _sample(x: ir.Value, position: int) -> np.ndarray:
    """The real contents if they are at hand. Otherwise such as few functions reject."""
    outside = current().outside
    if (known := peek(x)) is not None:
        return known
    if (size := current().guards.example(x)) is not None:
        return np.array(size, x.dtype)
    leaf = outside.flat.leaves[outside.feeds[x]] if outside.feeds.get(x, -1) >= 0 else None
    if isinstance(leaf, np.ndarray | np.generic | int | float) and np.shape(leaf) == x.shape:
        return np.asarray(leaf, x.dtype)
    if kind(x.dtype) in "biu":
        low, high = (1, 1) if x.shape or kind(x.dtype) == "b" else integers.bounds(x)
        return np.full(x.shape, min(max(position + 1, low), high), x.dtype)
    if not x.shape:
        return np.array(1 - 1 / (position + 2), x.dtype)
    if x.ndim == 1:  # Rising, as the points of a spline are, and summing to one.
        steps = np.arange(1, x.type.size + 1)
        return (steps / max(steps.sum(), 1)).astype(x.dtype)
    noise = np.random.default_rng(0).random(x.shape)
    if x.shape[-1] == x.shape[-2]:  # Positive definite.
        noise = noise + noise.swapaxes(-1, -2) + 2 * x.shape[-1] * np.eye(x.shape[-1])
    return noise.astype(x.dtype)
