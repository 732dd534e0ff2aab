"""Ops that hold subgraphs, and the one effect. Subgraph inputs bind to operands by position."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.ir.evaluate import evaluate
from rlx.ir.graph import Graph
from rlx.ir.op import op, require
from rlx.ir.types import BOOL, INT64, Type

#: The `limit` of a loop that only its condition ends.
NO_LIMIT = int(np.iinfo(INT64).max)
#: The tag of a call whose results a library also computes, as `routine(*results, *operands)` on
#: NumPy's arrays. A CPU runs that. If it is `pointwise`, it takes operands of any one shape. If it
#: `slices`, it cuts ragged operands to their lengths itself, and so needs no padding.
ROUTINE = "routine"
#: The tag of a call whose one result `loops(*operands)` also emits. A CPU compiles that.
LOOPS = "loops"
#: Such calls hold Python functions, which only native code has a use for.
CPU_TAGS = frozenset({ROUTINE, LOOPS})


def _if(predicate: Any, *operands: Any, then: Graph, otherwise: Graph) -> tuple[Any, ...]:
    return tuple(evaluate(then if predicate else otherwise, operands))


@op(_if)
def if_(predicate: Type, *operands: Type, then: Graph, otherwise: Graph) -> tuple[Type, ...]:
    """Run one of two graphs on the operands."""
    require(predicate == Type(BOOL), "the predicate must be a boolean scalar")
    require(then.input_types == otherwise.input_types == operands, "a branch takes other types")
    require(then.output_types == otherwise.output_types, "the branches give different types")
    return then.output_types


def _while(limit: Any, go: Any, *operands: Any, body: Graph) -> tuple[Any, ...]:
    count = len(body.outputs) - 1
    trip, carries = 0, list(operands[:count])
    while go and trip < limit:
        go, *carries = evaluate(body, [np.array(trip, INT64), *carries, *operands[count:]])
        trip += 1
    return tuple(carries)


@op(_while)
def while_(limit: Type, go: Type, *operands: Type, body: Graph) -> tuple[Type, ...]:
    """Repeat `go, *carries = body(trip, *carries, *captures)` while `go` and `trip < limit`.

    The operands are the carries, then the captures; the results are the last carries. Trips count
    from zero. The loop is *counted* if both `go`s are the constant True.
    """
    require((limit, go) == (Type(INT64), Type(BOOL)), "needs an int64 limit and a boolean")
    require(body.input_types == (limit, *operands), "the body takes other types")
    carries = operands[: len(body.outputs) - 1]
    require(body.output_types == (go, *carries), "the body changes the type of a carry")
    return carries


@op(lambda *operands, body, **_: tuple(evaluate(body, operands)))
def call(*operands: Type, body: Graph, tag: str, **details: Any) -> tuple[Type, ...]:
    """Run `body`. The tag and its `details` tell whoever knows it more; others inline the body."""
    require(body.input_types == operands, "the body takes other types")
    return body.output_types


def _host(enabled: Any, *operands: Any, call: Any, types: tuple[Type, ...]) -> tuple[Any, ...]:
    if not enabled:
        return tuple(np.zeros(x.shape, x.dtype) for x in types)
    return tuple(call(*operands) or ())


@op(_host, effectful=True)
def host(
    enabled: Type, *operands: Type, call: Callable[..., Any], types: tuple[Type, ...]
) -> tuple[Type, ...]:
    """If `enabled`, have Python run `call`, in program order. Otherwise the results mean nothing.

    `call` gets the operands as NumPy arrays, which it must neither write nor keep, and returns the
    results. If it raises, so does the run.
    """
    require(enabled == Type(BOOL), "`enabled` must be a boolean scalar")
    return types
