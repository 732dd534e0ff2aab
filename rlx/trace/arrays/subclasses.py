"""The user's subclasses of `ndarray` that only add attributes and methods.

Such an array is traced as a plain one. The trace notes its class and its attributes beside it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.core import containers
from rlx.trace.core.state import UNBOUND, current

#: What a subclass may define anew, and still compute as a plain array does.
_HARMLESS = {"__new__", "__init__", "__array_finalize__", "__doc__", "__repr__", "__str__"}
_HARMLESS |= {"__reduce__", "__setstate__"}


class Extras(NamedTuple):
    array: Tracer
    cls: type
    attributes: dict[str, Any]


def only_adds(cls: Any) -> bool:
    if not (isinstance(cls, type) and issubclass(cls, np.ndarray)) or cls is np.ndarray:
        return False
    bases = [x for x in cls.__mro__ if x not in np.ndarray.__mro__]
    names = {name for base in bases for name in vars(base)} - _HARMLESS
    is_users = all(map(containers.is_user_class, bases)) and "__slots__" not in names
    return is_users and names.isdisjoint(dir(np.ndarray))


def extras_of(x: Any) -> Extras | None:
    return current().subclassed.get(id(x))


def derive(array: Any, cls: type, source: Any) -> Any:
    """Give a new `array` the class, as NumPy does when it makes one from `source`."""
    trace = current()
    trace.subclassed[id(array)] = Extras(array, cls, trace.made({}))
    if (finalize := trace.outside.class_attribute(cls, "__array_finalize__")) is not UNBOUND:
        trace.outside.hooks.callee(finalize)(array, source)
    return array


def inherit(outcome: Any, operands: Iterable[Any]) -> Any:
    """`outcome`, with the class of the first of the `operands` that has one of its own."""
    if not current().subclassed or not isinstance(outcome, Tracer) or extras_of(outcome):
        return outcome
    extras = next(filter(None, map(extras_of, operands)), None)
    is_array = outcome.kind is Kind.ARRAY
    return derive(outcome, extras.cls, extras.array) if extras and is_array else outcome


def _make(cls: type, _: Any, parts: Sequence[Any]) -> Any:
    array, attributes = parts
    if isinstance(array, Tracer):
        current().subclassed[id(array)] = Extras(array, cls, attributes)
    elif isinstance(array, np.ndarray):
        vars(array := array.view(cls)).update(attributes)
    return array


_CONTAINER = containers.Container(lambda x: (None, [np.asarray(x), vars(x)]), _make)
containers.CLASSIFIERS.append(lambda cls: _CONTAINER if only_adds(cls) else None)
