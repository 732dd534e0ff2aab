"""The intermediate representation: pure, typed SSA graphs with static shapes."""

from rlx.ir import ops
from rlx.ir.builder import Scope, at, build, copy_node, inline
from rlx.ir.compose import (
    FALSE,
    TRUE,
    astype,
    both,
    broadcast_to,
    cond,
    full,
    index,
    is_counted,
    is_unspecified,
    loop,
    move_axis,
    positions,
    repeat,
    reshape_to,
    select,
    slice_axis,
    transpose,
    uniform,
    unspecified,
    update_axis,
    zeros,
)
from rlx.ir.evaluate import evaluate, known
from rlx.ir.graph import OPS, Constant, Graph, Input, Node, Param, Value, constant
from rlx.ir.op import Op
from rlx.ir.serial import digest as digest
from rlx.ir.types import Type
from rlx.ir.verify import verify

__all__ = [
    "FALSE",
    "OPS",
    "TRUE",
    "Constant",
    "Graph",
    "Input",
    "Node",
    "Op",
    "Param",
    "Scope",
    "Type",
    "Value",
    "astype",
    "at",
    "both",
    "broadcast_to",
    "build",
    "cond",
    "constant",
    "copy_node",
    "evaluate",
    "full",
    "index",
    "inline",
    "is_counted",
    "is_unspecified",
    "known",
    "loop",
    "move_axis",
    "ops",
    "positions",
    "repeat",
    "reshape_to",
    "select",
    "slice_axis",
    "transpose",
    "uniform",
    "unspecified",
    "update_axis",
    "verify",
    "zeros",
]
