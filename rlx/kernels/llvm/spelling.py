"""How LLVM spells NumPy's scalar operations, on one number or on a vector of them.

A bfloat16 is held as its bits, as half-precision numbers are only ever moved and converted.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from rlx.ir import Op, ops
from rlx.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, kind

_FLOATS = {FLOAT16: "half", FLOAT32: "float", FLOAT64: "double"}
_INTRINSICS = {"absolute f": "fabs", "rint": "roundeven", "fma": "fmuladd", "exact_fma": "fma"}
_INTRINSICS |= {name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign")}
_INTRINSICS |= {f"{x}imum {k}": f"{s}{x}" for x in ("max", "min") for k, s in zip("iub", "suu")}

#: By op and the kind of the operands' dtype, or else by op alone.
_INSTRUCTIONS = {
    **{"add": "add", "subtract": "sub", "multiply": "mul"},
    **{"add f": "fadd", "subtract f": "fsub", "multiply f": "fmul", "divide": "fdiv"},
    **{"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "negative f": "fneg"},
    **{
        "equal": "icmp eq",
        "not_equal": "icmp ne",
        "equal f": "fcmp oeq",
        "not_equal f": "fcmp une",
    },
    **{"less": "icmp ult", "less i": "icmp slt", "less f": "fcmp olt"},
    **{"less_equal": "icmp ule", "less_equal i": "icmp sle", "less_equal f": "fcmp ole"},
    # These are defined only for the operands that `definitions` gives them.
    **{"shift_up": "shl", "shift_down": "lshr", "shift_down i": "ashr"},
    **{"quotient": "udiv", "quotient i": "sdiv", "rest": "urem", "rest i": "srem"},
}

_REDUCTIONS: dict[Op, dict[str, str]] = {
    ops.add: {"f": "fadd", "": "add"},
    ops.multiply: {"f": "fmul", "": "mul"},
    ops.maximum: {"f": "fmaximum", "i": "smax", "": "umax"},
    ops.minimum: {"f": "fminimum", "i": "smin", "": "umin"},
    ops.bitwise_and: {"": "and"},
    ops.bitwise_or: {"": "or"},
    ops.bitwise_xor: {"": "xor"},
}


def vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    return vector("i1", lanes) if dtype == BOOL else stored_name(dtype, lanes)


def stored_name(dtype: np.dtype, lanes: int = 1) -> str:
    """The type in memory, where a bool is a byte."""
    return vector(_FLOATS.get(dtype) or f"i{8 * dtype.itemsize}", lanes)


def constant(value: Any, dtype: np.dtype) -> str:
    if dtype == BFLOAT16:
        return str(np.asarray(value, dtype).view(np.int16))
    if kind(dtype) == "f":
        return "0x" + struct.pack(">d", value).hex()
    return str(int(value))


def pointwise(name: str, operand: np.dtype, result: np.dtype, lanes: int, *names: str) -> str:
    """The instruction for the op `name`, whose first operand has the dtype `operand`."""
    old, new = type_name(operand, lanes), type_name(result, lanes)
    if name == "where":
        return f"select {old} {names[0]}, {new} {names[1]}, {new} {names[2]}"
    if name == "truncate":
        return f"fpto{'s' if kind(result) == 'i' else 'u'}i {old} {names[0]} to {new}"
    if name in ("cast", "bitcast"):
        return (
            f"{_conversion(operand, result) if name == 'cast' else name} {old} {names[0]} to {new}"
        )
    for key in (f"{name} {kind(operand)}", name):
        if key in _INTRINSICS:
            return f"call {new} @llvm.{_INTRINSICS[key]}({', '.join(f'{old} {x}' for x in names)})"
        if key in _INSTRUCTIONS:
            return f"{_INSTRUCTIONS[key]} {old} {', '.join(names)}"
    raise AssertionError(f"{name} of {operand} has no instruction.")


def _conversion(old: np.dtype, new: np.dtype) -> str:
    sign = "s" if kind(old) == "i" else "u"
    if kind(old) == kind(new) == "f":
        return "fpext" if new.itemsize > old.itemsize else "fptrunc"
    if kind(new) == "f":
        return f"{sign}itofp"
    if old == BOOL or new.itemsize > old.itemsize:
        return "sext" if sign == "s" else "zext"
    return "trunc" if new.itemsize < old.itemsize else "bitcast"


def reduction(combine: Op, dtype: np.dtype, lanes: int, x: str) -> str:
    """The instruction that combines the lanes of `x`."""
    name = _REDUCTIONS[combine].get(kind(dtype)) or _REDUCTIONS[combine][""]
    type, operands = type_name(dtype), f"{type_name(dtype, lanes)} {x}"
    if name in ("fadd", "fmul"):
        start = constant(-0.0 if name == "fadd" else 1.0, dtype)
        return f"call reassoc {type} @llvm.vector.reduce.{name}({type} {start}, {operands})"
    return f"call {type} @llvm.vector.reduce.{name}({operands})"
