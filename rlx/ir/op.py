"""What an op is: a name, a type rule, and its meaning in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rlx.ir.builder import emit
from rlx.ir.graph import OPS, Value
from rlx.ir.types import Type


class Op:
    """A primitive. Operands are positional; attributes are hashable keywords, all required."""

    #: Each result element depends only on the operands' elements at the same position.
    pointwise = False

    def __init__(
        self,
        name: str,
        rule: Callable[..., Type | tuple[Type, ...]],
        reference: Callable[..., Any],
        *,
        effectful: bool = False,
        library: bool = False,
        is_listed: bool = True,
    ) -> None:
        self.name, self._rule, self.reference = name, rule, reference
        self.effectful = effectful
        #: Computed by a numerical library (FFT, LAPACK) rather than by generated code.
        self.library = library
        self.__doc__ = rule.__doc__
        if is_listed:  # An op that one backend makes for itself is in no other graph.
            OPS[name] = self

    def infer(self, *operands: Type, **attrs: Any) -> tuple[Type, ...]:
        """The result types, or a TypeError if the operands do not suit the op."""
        try:
            types = self._rule(*operands, **attrs)
        except TypeError as error:
            raise TypeError(f"{self.name}({', '.join(map(str, operands))}): {error}") from None
        return (types,) if isinstance(types, Type) else types

    def bind(self, *operands: Value, **attrs: Any) -> tuple[Value, ...]:
        """Emit a node and return all its results."""
        return emit(self, operands, attrs)

    def __call__(self, *operands: Any, **attrs: Any) -> Value:
        (result,) = self.bind(*operands, **attrs)
        return result

    def __repr__(self) -> str:
        return self.name


def op(reference: Callable[..., Any], **properties: bool) -> Callable[[Callable[..., Any]], Op]:
    """Define an op by its type rule. `reference` computes it from NumPy arrays."""
    return lambda rule: Op(rule.__name__.rstrip("_"), rule, reference, **properties)


def require(condition: object, message: str) -> None:
    if not condition:
        raise TypeError(message)
