"""Conditions on a call's sizes, which the host tests before it picks a compiled form.

A *size* is an input that the host knows before the run: the length of an argument's ragged axis, or
a number that serves as one. Whatever follows from sizes alone can be worked out for the call being
traced. A *guard* makes that answer hold for every call that the form serves, so the trace takes the
path that it would for fixed sizes, and the program has nothing to check.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.evaluate import evaluate_node
from rlx.ir.types import BOOL, FLOAT64, INT64, kind, limits

#: From a call's leaves to its sizes, or to None if a guard fails.
Measure = Callable[[Sequence[Any]], tuple[Any, ...] | None]

#: The least bound of an axis. Smaller ones would be outgrown at once.
LEAST_BOUND = 64
#: How many steps may lie between a size and what is worked out from it.
_DEPTH = 40
#: Sizes are followed through arrays of this many integers, as in `np.prod(x.shape)`.
_SHORT = 8

#: What these make of a size, or a division by at least this, is the same for many sizes.
_FLATTENING, _COARSE_DIVISOR = (ops.log, ops.log2, ops.log10, ops.sqrt, ops.right_shift), 4

#: Python's spelling of the commonest ops, which is a hundred times quicker than NumPy's meaning.
_ON_REALS = {ops.less: "{} < {}", ops.less_equal: "{} <= {}", ops.where: "{1} if {0} else {2}"}
_ON_REALS |= {ops.equal: "{} == {}", ops.not_equal: "{} != {}"}
_ON_BOOLEANS = {ops.bitwise_and: "{} & {}", ops.bitwise_or: "{} | {}", ops.invert: "not {}"}
_ON_INTEGERS = {ops.add: "{} + {}", ops.subtract: "{} - {}", ops.multiply: "{} * {}"}
_ON_INTEGERS |= {ops.maximum: "max({}, {})", ops.minimum: "min({}, {})", ops.negative: "-{}"}
_ON_FLOATS = {op: _ON_INTEGERS[op] for op in (ops.add, ops.subtract, ops.multiply, ops.negative)}
_ON_FLOATS |= {ops.absolute: "abs({})"}
_DIVISIONS = {ops.floor_divide: "{1} and {0} // {1}", ops.remainder: "{1} and {0} % {1}"}


def room_for(size: int, least: int | None = None, stagger: int = 0) -> int:
    """The bound that an axis of this size gets. A long one has `stagger` elements to spare."""
    bound = max(1 << max(size - 1, 0).bit_length(), least or LEAST_BOUND)
    return bound + stagger * (bound > LEAST_BOUND)


class _Step(NamedTuple):
    """One variable of the code that tests the guards."""

    name: str
    expression: str
    operands: tuple[_Step, ...]
    #: What it is in the call being traced.
    example: Any


class Guards:
    def __init__(self) -> None:
        self.sizes: dict[ir.Value, _Step] = {}
        #: Whether a choice that follows from the sizes is made now, rather than at run time.
        self.decides = True
        self._steps: dict[ir.Value, _Step | None] = {}
        self._names: dict[str, Any] = {}
        #: The lines of the test, as an ordered set.
        self._lines: dict[str, None] = {}

    def add_size(self, value: ir.Value, expression: str, example: Any) -> None:
        """Make a size of the input `value`, which is `expression` in terms of the `leaves`."""
        self.sizes[value] = self._steps[value] = step = self._step(expression, (), example)
        self._define(step)

    def shape_of(self, leaf: int) -> str:
        """An expression for the shape of a leaf, which is looked up only once."""
        self._lines[f"shape{leaf} = leaves[{leaf}].shape"] = None
        return f"shape{leaf}"

    def limit(self, size: ir.Value, low: int, high: int) -> None:
        integers.assume(size, low, high)
        self._require(f"{low} <= {self.sizes[size].name} <= {high}")

    def keep_within(self, x: ir.Value, high: int) -> bool:
        """Guard that an integer stays between zero and `high`, if the sizes say that it is now."""
        if (example := self.example(x)) is None or not 0 <= example <= high:
            return False
        step: Any = self._steps[x]
        self._define(step)
        self._require(f"0 <= {step.name} <= {high}")
        return True

    def also_is(self, size: ir.Value, expression: str) -> None:
        self._require(f"{self.sizes[size].name} == {expression}")

    def example(self, value: ir.Value) -> Any:
        """What a scalar is in the call being traced; None unless it follows from the sizes."""
        step = self._follow(value, _DEPTH) if self.sizes and not value.shape else None
        return step and step.example

    def hold(self, condition: ir.Value) -> bool:
        """Guard that a condition which has an `example` stays as it is now, and return that."""
        step = self._follow(condition, _DEPTH)
        assert step
        self._define(step)
        self._require(step.name if step.example else f"not {step.name}")
        return bool(step.example)

    def decide(self, condition: ir.Value) -> bool | None:
        """Which way a branch goes, if the sizes settle that."""
        return self.hold(condition) if self._can_decide(condition) else None

    def assure(self, condition: ir.Value) -> bool:
        """Guard a condition, but only if the sizes say that it holds now."""
        return self._can_decide(condition) and self.example(condition) and self.hold(condition)

    def fix_if_coarse(self, x: ir.Value) -> Any:
        """Guard that an integer stays as it is, if many sizes give the same. Otherwise None."""
        if kind(x.dtype) not in "biu" or not self._can_decide(x) or not self._is_coarse(x):
            return None
        self.hold(ops.equal(x, example := self.example(x)))
        return example

    def _is_coarse(self, x: ir.Value) -> bool:
        pending, seen = [x], {x}
        for y in pending:
            is_quotient = y.op in (ops.floor_divide, ops.divide) and not y.shape
            divisor = ir.known(y.inputs[1], 1 << 10) if is_quotient else None
            if y.op not in _FLATTENING and y.dtype != BOOL and (divisor or 0) < _COARSE_DIVISOR:
                pending += {*y.inputs} - seen
                seen.update(y.inputs)
        return seen.isdisjoint(self.sizes)

    def simplified(self, x: ir.Value | int) -> ir.Value | int:
        """An integer, without the minima and maxima that the sizes settle."""
        if not isinstance(x, ir.Value) or not self._can_decide(x):
            return x

        def chosen(term: ir.Value) -> ir.Value | int:
            if term.op is ops.where:
                condition, first, second = term.inputs
            elif term.op in (ops.minimum, ops.maximum):
                first, second = term.inputs
                condition = first <= second if term.op is ops.minimum else first >= second
            else:
                return term
            return self.simplified(first if self.hold(condition) else second)

        form = integers.affine(x)
        return integers.linear((1, form.offset), *((n, chosen(y)) for y, n in form.terms.items()))

    def as_length(self, x: ir.Value, bound: int) -> ir.Value | int:
        """A length that has an `example`, as one value that every branch and loop can share."""
        if not isinstance(simple := self.simplified(x), ir.Value):
            return simple
        low, high = integers.bounds(length := self._hoisted(simple))
        if (low < 0 or high > bound) and 0 <= self.example(length) <= bound:
            self.hold((length >= 0) & (length <= bound))
            integers.assume(length, max(low, 0), min(high, bound))
        return length

    def _hoisted(self, x: ir.Value) -> ir.Value:
        scope: Any = next(iter(self.sizes)).scope
        if not x.node or x.scope is scope:
            return x
        operands = list(map(self._hoisted, x.inputs))
        with scope:
            return ir.copy_node(x.node, operands)[x.node.outputs.index(x)]

    def measure(self, last: Sequence[ir.Value]) -> Measure:
        """The test of all the guards so far. No text of the user's goes into its source.

        It gives the sizes, and ends with the values `last`, each of which is a size or is guarded.
        """
        steps: list[Any] = [self._steps[x] for x in (*(self.sizes.keys() - last), *last)]
        sizes = "".join(f"{step.name}, " for step in steps)
        names = dict(self._names)
        exec("\n ".join(["def measure(leaves):", *self._lines, f"return {sizes}"]), names)
        return names.pop("measure")

    def _can_decide(self, x: ir.Value) -> bool:
        return self.decides and self.example(x) is not None

    def _require(self, test: str) -> None:
        self._lines[f"if not ({test}): return"] = None

    def _define(self, step: _Step) -> None:
        if step.expression and (line := f"{step.name} = {step.expression}") not in self._lines:
            for operand in step.operands:
                self._define(operand)
            self._lines[line] = None

    def _step(self, expression: str, operands: tuple[_Step, ...], example: Any) -> _Step:
        self._names[name := f"v{len(self._names)}"] = example
        return _Step(name, expression, operands, example)

    def _follow(self, value: ir.Value, depth: int) -> _Step | None:
        if value not in self._steps:
            is_short = value.type.size <= _SHORT and (not value.shape or kind(value.dtype) in "biu")
            self._steps[value] = self._derive(value, depth) if is_short and depth else None
        return self._steps[value]

    def _derive(self, value: ir.Value, depth: int) -> _Step | None:
        if (known := ir.known(value, 1 << 10)) is not None:
            return self._step("", (), known.tolist())
        if not (node := value.node) or node.subgraphs or node.has_effects or node.outputs[1:]:
            return None
        operands = []
        for x in node.inputs:
            if not (operand := self._follow(x, depth - 1)):
                return None
            operands.append(operand)
        names = [operand.name for operand in operands]
        if spelling := not value.shape and _spelling(value):
            expression = spelling.format(*names)
        else:
            function = self._step("", (), functools.partial(_evaluated, node))
            expression = f"{function.name}({', '.join(names)})"
        return self._step(expression, tuple(operands), eval(expression, self._names))


def _spelling(value: ir.Value) -> str | None:
    """Python's operator, where that does just what the op does."""
    op: Any = value.op
    dtypes = {x.dtype for x in value.inputs}
    if op is ops.cast:
        return "float({})" if (value.dtype, dtypes) == (FLOAT64, {INT64}) else None
    if dtypes == {BOOL} and op in _ON_BOOLEANS:
        return _ON_BOOLEANS[op]
    if dtypes == {INT64} and op in _ON_INTEGERS:  # Python's integers would not wrap around.
        return _ON_INTEGERS[op] if integers.bounds(value) != limits(INT64) else None
    if dtypes == {FLOAT64} and op in _ON_FLOATS:
        return _ON_FLOATS[op]
    if dtypes == {INT64} and op in _DIVISIONS:
        dividend, divisor = (integers.bounds(x)[0] for x in value.inputs)
        return _DIVISIONS[op] if dividend > limits(INT64)[0] or divisor >= 0 else None
    return _ON_REALS.get(op) if all(kind(dtype) != "c" for dtype in dtypes) else None


def _evaluated(node: ir.Node, *numbers: Any) -> Any:
    arrays = [
        np.asarray(number, x.dtype).reshape(x.shape) for number, x in zip(numbers, node.inputs)
    ]
    return evaluate_node(node, arrays)[0].tolist()
