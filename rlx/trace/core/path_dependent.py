"""A value that is one of several things, which cannot share a type."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import ops
from rlx.trace.core.containers import ByIdentity
from rlx.trace.core.state import current

if TYPE_CHECKING:
    from rlx.trace.flow.signatures import Signature


class Either:
    """What `x` is after `x = None` on one path and `x = a.sum()` on another.

    Each thing that it may be is an *option*, keyed by its signature. At run time the `selector`
    equals `Trace.label` of the key of the option that holds. Rewritten code branches on it wherever
    the value is used (`branches.split`), so each path keeps its meaning. Other code is refused.
    """

    __slots__ = ("merged", "options", "selector")

    def __init__(
        self, selector: ir.Value, options: dict[Signature, Any], merged: ir.Value | None = None
    ) -> None:
        self.selector, self.options = selector, options
        #: Whichever option holds, as a float of this dtype, if that takes no choosing. A total that
        #: starts as `0` has this, so adding to it is a plain sum.
        self.merged = merged

    def holds(self, test: Callable[[Any], bool]) -> ir.Value:
        """Whether the option that holds passes `test`."""
        keys = [key for key, option in self.options.items() if test(option)]
        if len(keys) in (0, len(self.options)):
            return ir.constant(bool(keys))
        matches = (ops.equal(self.selector, current().label(key)) for key in keys)
        return functools.reduce(ops.bitwise_or, matches)

    def only(self, test: Callable[[Any], bool]) -> Any:
        """This value, on a path where it is known to pass `test`."""
        options = {key: x for key, x in self.options.items() if test(x)}
        return either(self.selector, options, self.merged)

    def select(self, value_of: Callable[[Any], ir.Value]) -> ir.Value:
        """`value_of(the option that holds)`, by computing it for every option and selecting."""
        (_, last), *others = self.options.items()
        value = value_of(last)
        for key, option in others:
            value = ir.select(
                ops.equal(self.selector, current().label(key)), value_of(option), value
            )
        return value

    def __deepcopy__(self, memo: Any) -> Either:
        """The copy shares the selector, and any option whose identity is its key."""
        options = self.options.items()
        copies = {k: x if isinstance(k, ByIdentity) else copy.deepcopy(x, memo) for k, x in options}
        return Either(self.selector, copies)

    def __repr__(self) -> str:
        return " or ".join(map(repr, self.options.values()))

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            f"Depending on the data this is {self!r}, and here it must be one of them.",
            hint="Give it one type and shape on every path, before the `if` or the loop.",
        )

    __bool__ = __index__ = __float__ = __array__ = __iter__ = __len__ = __call__ = refuse
    __eq__ = __lt__ = __gt__ = __hash__ = __str__ = __format__ = __getitem__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = refuse


def either(
    selector: ir.Value, options: dict[Signature, Any], merged: ir.Value | None = None
) -> Any:
    """An `Either`, or the option itself if there is only one."""
    return Either(selector, options, merged) if len(options) > 1 else next(iter(options.values()))


def options_of(x: Any) -> list[Any]:
    return list(x.options.values()) if isinstance(x, Either) else [x]
