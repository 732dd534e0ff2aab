"""The host steps that compute: NumPy's and SciPy's BLAS, LAPACK, FFTs and sorts."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rlx import lapack
from rlx.ir import Node, Op, ops
from rlx.ir.evaluate import evaluate_node
from rlx.passes.fourier import transform, transform_into


@np.errstate(all="ignore")
def run(node: Node, operands: list[np.ndarray], results: list[np.ndarray]) -> None:
    """Fill in `results`, which are in C order."""
    # BLAS and LAPACK may assume that a number's address is a multiple of its size.
    operands = [x if x.flags.aligned else x.copy() for x in operands]
    if "routine" in node.attrs:
        node.attrs["routine"](*results, *operands)
    elif node.op in _ROUTINES:
        _ROUTINES[node.op](*results, *operands, **node.attrs)
    else:
        for result, found in zip(results, evaluate_node(node, operands)):
            result[...] = found


_ROUTINES: dict[Op, Callable[..., object]] = {
    ops.matmul: lambda result, a, b, **_: np.matmul(a, b, out=result),
    transform: transform_into,
    ops.lu: lapack.lu,
    ops.triangular_solve: lapack.triangular_solve,
}
