"""Familiar functions over IR values."""

from rlx import ir
from rlx.ir import ops


def total(x, axis, combine=ops.add):
    return ops.reduce(x, combine=combine, axes=(axis % x.ndim,))


def kept(x, axis, combine=ops.add):
    """A reduction that broadcasts against `x`."""
    shape = list(x.shape)
    shape[axis] = 1
    return ir.reshape_to(total(x, axis, combine), shape)


def softmax(x, axis=-1):
    e = ops.exp(x - kept(x, axis, ops.maximum))
    return e / kept(e, axis)


def log_softmax(x):
    z = x - kept(x, -1, ops.maximum)
    return z - ops.log(kept(ops.exp(z), -1))


def layer_norm(x):
    centred = x - kept(x, -1) / x.shape[-1]
    return centred / ops.sqrt(kept(centred * centred, -1) / x.shape[-1] + 1e-5)


def gelu(x):
    return 0.5 * x * (1 + ops.tanh(0.79788 * (x + 0.044715 * x * x * x)))


def stencil_step(trip, x):
    size = x.shape[0] - 2
    new = (ir.slice_axis(x, 0, 0, size) + ir.slice_axis(x, 0, 2, size)) * 0.5
    return [ir.update_axis(x, new, 0, 1)]
