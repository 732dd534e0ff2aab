"""How Triton spells NumPy's scalar operations, with helper functions where the two differ."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rlx.ir import Op, ops
from rlx.ir.types import BOOL, FLOAT32, HALVES, INT32, INT64, kind, limits

_LIBDEVICE = """exp expm1 log log1p sin cos tan sinh cosh tanh fmod floor ceil trunc erf erfc lgamma
sqrt rsqrt copysign"""
_ARCS = ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")

#: By op, then by op and the kind or the name of the operands' dtype, which takes precedence.
_TEMPLATES = {
    **{name: f"libdevice.{name}({{all}})" for name in _LIBDEVICE.split()},
    **{f"arc{name}": f"libdevice.a{name}({{all}})" for name in _ARCS},
    "rint": "libdevice.nearbyint({0})",
    "cbrt": "cbrt({0})",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "fma": "tl.fma({all})",
    "exact_fma": "tl.fma({all})",
    "divide": "{0} / {1}",
    "divide float32": "tl.div_rn({all})",
    "divide_shared": "divide_shared({all})",
    "exp float32": "exp({0})",
    "tanh float32": "tanh({0})",
    "sqrt float32": "tl.sqrt_rn({0})",
    "scale": "scale({all})",
    "negative": "-{0}",
    # Triton subtracts from zero, which loses the sign of a zero.
    "negative f": "{0} * -1",
    "absolute": "tl.abs({0})",
    "maximum": "tl.maximum({all})",
    "minimum": "tl.minimum({all})",
    "maximum f": "maximum({all})",
    "minimum f": "minimum({all})",
    "maximum b": "{0} | {1}",
    "minimum b": "{0} & {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "invert": "~{0}",
    "invert u": "{0} ^ {greatest}",
    "floor_divide": "floor_divide({all})",
    "remainder": "remainder({all})",
    "floor_divide u": "tl.where({1} == 0, 0, {0} // tl.maximum({1}, {one}))",
    "remainder u": "{0} % tl.maximum({1}, {one})",
    "left_shift": "tl.where(({1} >= 0) & ({1} < {bits}), {0} << {1}, 0)",
    "right_shift": "{0} >> tl.where(({1} >= 0) & ({1} < {bits}), {1}, {bits} - 1)",
    "right_shift u": "tl.where({1} < {bits}, {0} >> {1}, 0)",
    "shift_up": "{0} << {1}",
    "shift_down": "{0} >> {1}",
    "where": "tl.where({all})",
    "bitcast": "{0}.to({result}, bitcast=True)",
}

#: A module defines those that its kernel calls.
HELPERS = {
    "maximum": "(a, b):\n    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "(a, b):\n    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "add": "(a, b):\n    return a + b",
    "multiply": "(a, b):\n    return a * b",
    "bitwise_and": "(a, b):\n    return a & b",
    "bitwise_or": "(a, b):\n    return a | b",
    "bitwise_xor": "(a, b):\n    return a ^ b",
    "scale": """(a, b):
    return tl.where(tl.minimum(tl.abs(a), tl.abs(b)) == 0, 0, a * b)""",
    "distinct": """(a):
    # Triton takes a variable for constant in a loop if one trip gives it a value that it had.
    return tl.where(True, a, a)""",
    "divide_shared": """(a, b):
    # No quotient of float32s is near enough to a tie for this to round differently from a / b.
    return (a.to(tl.float64) * (1 / b.to(tl.float64))).to(tl.float32)""",
    "exp": """(x):
    # What rounding the power loses is made good to first order. An infinite power loses NaN.
    power = x * 1.44269504
    lost = tl.fma(power, 1.90465432e-9, tl.fma(power, -0.693147182, x))
    return tl.exp2(power) * tl.maximum(1 + lost, 0.5)""",
    "tanh": """(x):
    # Within 2 ulp, like libdevice's, which is several times slower because it branches.
    square = x * x
    series = tl.fma(tl.fma(square, 0.0156126244, -0.0522118024), square, 0.133131166)
    near = tl.fma(tl.fma(series, square, -0.333325975) * square, x, x)
    far = 1 - libdevice.fast_dividef(2.0, tl.exp2(tl.abs(x) * 2.88539008) + 1)
    return libdevice.copysign(tl.where(square < 0.36, near, far), x)""",
    "cbrt": """(x):
    # AMD's libdevice has none. A step of Newton's method makes up for the rounded exponent.
    size = tl.abs(x)
    root = libdevice.pow(size, (tl.zeros_like(x) + 1) / 3)
    closer = root - (root - size / (root * root)) / 3
    return libdevice.copysign(tl.where(closer == closer, closer, root), x)""",
    "floor_divide": """(a, b):
    safe = tl.where((b == 0) | (b == -1), 1, b)
    rounded_up = (a % safe != 0) & ((a < 0) != (safe < 0))
    return tl.where(b == safe, a // safe - rounded_up.to(a.dtype), a * b)""",
    "remainder": """(a, b):
    rest = a % tl.where((b == 0) | (b == -1), 1, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)""",
}

_ATOMICS: dict[Op, str] = {
    ops.add: "add",
    ops.maximum: "max",
    ops.minimum: "min",
    ops.bitwise_and: "and",
    ops.bitwise_or: "or",
    ops.bitwise_xor: "xor",
}


def type_name(dtype: np.dtype) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def constant(value: Any, dtype: np.dtype) -> str:
    if dtype in HALVES:
        return f"{constant(value, FLOAT32)}.to({type_name(dtype)})"
    if kind(dtype) != "f":
        return f"tl.full([], {int(value)}, {type_name(dtype)})"
    if math.isnan(value) or (value == 0 and np.signbit(value)):
        bits = np.array(value, dtype).view(f"i{dtype.itemsize}")
        return f"{constant(bits, bits.dtype)}.to({type_name(dtype)}, bitcast=True)"
    number = f'float("{value}")' if math.isinf(value) else repr(float(value))
    return f"tl.full([], {number}, {type_name(dtype)})"


def pointwise(name: str, operand: np.dtype, result: np.dtype, *names: str) -> str:
    """The op `name` on variables, the first of which has the dtype `operand`."""
    if name == "cast":
        return _cast(names[0], operand, result)
    keys = (f"{name} {operand.name}", f"{name} {kind(operand)}", name)
    template = next(_TEMPLATES[key] for key in keys if key in _TEMPLATES)
    facts = {"all": ", ".join(names), "bits": 8 * operand.itemsize, "result": type_name(result)}
    if kind(operand) == "u":
        facts |= {"one": constant(1, operand), "greatest": constant(limits(operand)[1], operand)}
    return template.format(*names, **facts)


def _cast(x: str, old: np.dtype, new: np.dtype) -> str:
    if new == BOOL:
        return f"{x} != 0"
    if kind(old) != "f" or kind(new) == "f":
        return f"{x}.to({type_name(new)})"
    # A float that does not fit is undefined to the compiler. These are NumPy's answers on x86.
    via = INT32 if np.can_cast(new, INT32) else INT64
    least = limits(via)[0]
    whole = f"tl.where(tl.abs({x}) < {-float(least)}, {x}.to({type_name(via)}), {least})"
    if new == np.uint64:
        is_large = f"({x} > 0) & ({x} < {-2.0 * least})"
        return f"tl.where({is_large}, {x}.to(tl.uint64), {whole}.to(tl.uint64))"
    return whole if new == via else f"{whole}.to({type_name(new)})"


def reduction(combine: Op, x: str, axis: int | None, *, keep: bool = False) -> str:
    options = ", keep_dims=True" if keep else ""
    if combine is ops.add:
        return f"tl.sum({x}, {axis}{options})"
    return f"tl.reduce({x}, {axis}, {combine.name}{options})"


def scan(combine: Op, x: str) -> str:
    return f"tl.associative_scan({x}, 1, {combine.name})"


def atomic(combine: Op) -> str:
    return f"tl.atomic_{_ATOMICS[combine]}"


def unforeseen(test: str) -> str:
    """Triton 3.6 crashes on a block that it can prove dead, so the condition is hidden from it."""
    return f"{test} == (tl.program_id(1) == 0)"
