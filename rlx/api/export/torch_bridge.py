"""`rlx.to_torch`: a NumPy function as an operation of PyTorch's, with rlx's derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.api.array import Array
from rlx.api.export.bridging import call_filled, hollowed
from rlx.api.jit import Jitted, Settings
from rlx.api.tracebacks import hides_frames
from rlx.api.transforms.derivatives import differentiated, pull_back
from rlx.ir.types import kind
from rlx.runtime.dlpack import Memory
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.core import containers
from rlx.trace.core.state import current
from rlx.trace.flow import subgraphs


def to_torch(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as a differentiable function of torch tensors, which runs on their device.

    The backward pass runs it again, on copies of all that it read besides the tensors. It may not
    write to its arguments or to what it captures.
    """
    import torch

    @functools.cache
    def compiled(order: int, device: str, is_taped: bool) -> Callable[..., Any]:
        run = functools.partial(_with_replay if is_taped else _alone)
        functools.update_wrapper(run, fn, ("__name__",), ())
        return Jitted(run, Settings(device, optional=False))

    # torch.compile cannot follow a compiled call, so it is told to run this and `operation` as
    # they are.
    @torch.compiler.disable
    def apply(order: int, function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
        """Run `function`, which is a derivative of this `order`, and put it on torch's tape."""
        device = next((str(x.device) for x in tensors if x.is_cuda), "cpu")
        is_taped = not order and torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        outcome, saved = compiled(order, device, is_taped)(function, *(x.detach() for x in tensors))
        again = functools.partial(_replay, *saved) if is_taped else function

        def backward(needed: Sequence[bool], *tensors: Any) -> Any:
            return apply(order + 1, functools.partial(_pullback, again, needed), tensors)

        found = [_tensor(x) for x in containers.leaves(outcome) if _is_array(x)]
        results = iter(_tape_entry().apply(found, backward, *tensors))
        return containers.map_tree(lambda x: next(results) if _is_array(x) else x, outcome)

    @torch.compiler.disable
    @hides_frames
    @functools.wraps(fn, updated=())
    def operation(*args: Any, **kwargs: Any) -> Any:
        skeleton, tensors = hollowed((args, kwargs), torch.Tensor)
        return apply(0, functools.partial(call_filled, "torch", fn, skeleton), tensors)

    return operation


@functools.cache
def _tape_entry() -> Any:
    import torch

    class Compiled(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, results: list[Any], backward: Any, *tensors: Any) -> tuple[Any, ...]:
            ctx.pull = backward
            ctx.save_for_backward(*tensors)
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
            needed, primals = ctx.needs_input_grad[2:], ctx.saved_tensors
            found = iter(ctx.pull(needed, *primals, *cotangents))
            pairs = zip(primals, needed)
            return None, None, *(next(found).to(x.device) if flag else None for x, flag in pairs)

    return Compiled


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic | Array)


def _tensor(x: Any) -> Any:
    import torch

    source = x if isinstance(x, Array) else Memory.of_array(np.asarray(x)).capsule()
    return torch.from_dlpack(source)


def _alone(function: Callable[..., Any], *inputs: Tracer) -> tuple[Any, tuple[()]]:
    return _fresh(function(*inputs)), ()


def _with_replay(function: Callable[..., Any], *inputs: Tracer) -> tuple[Any, tuple[Any, ...]]:
    """The outcome of `function`, and the leading arguments of a `_replay` of this very call."""

    def run(*values: ir.Value) -> tuple[Any, None]:
        return function(*map(subgraphs.like, inputs, values)), None

    with differentiated(), current().world.closed("a function that torch differentiates"):
        staged = subgraphs.Staged(run, [x.value.type for x in inputs])
    staged.state = []
    recipe = containers.ByIdentity(staged.close())
    return _fresh(function(*inputs)), (recipe, list(map(new_array, staged.captures)))


def _replay(recipe: containers.ByIdentity, read: list[Any], *inputs: Tracer) -> list[Tracer]:
    operands = [operations.asarray(x).value for x in (*inputs, *read)]
    return list(map(new_array, ir.inline(recipe.thing, operands)))


def _fresh(outcome: Any) -> Any:
    """torch must be able to write to each result without changing any other tensor."""
    return containers.map_tree(
        lambda x: operations.asarray(x).__copy__() if subgraphs.is_numeric(x) else x,
        outcome,
    )


def _pullback(function: Callable[..., Any], needed: Sequence[bool], *inputs: Tracer) -> Any:
    """From the inputs and the cotangents of `function`, to the gradients that are `needed`."""
    primals, cotangents = inputs[: len(needed)], inputs[len(needed) :]

    def results(*varied: Tracer) -> list[Tracer]:
        rest = iter(varied)
        given = (next(rest) if flag else x for x, flag in zip(primals, needed))
        return subgraphs.numeric_leaves(function(*given))

    varied = tuple(x for x, flag in zip(primals, needed) if flag)
    return _conjugates(pull_back(results, varied, _conjugates(cotangents), False))


def _conjugates(values: Sequence[Any]) -> list[Any]:
    """torch's complex gradients are the conjugates of rlx's."""
    return [np.conj(x) if kind(x.dtype) == "c" else x for x in values]
