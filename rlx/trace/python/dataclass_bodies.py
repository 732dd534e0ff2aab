"""Making dataclasses. Their own code would call factories and `__post_init__` untraced."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

#: `calls.callee`, which needs this module, and so passes itself in.
Callee = Callable[[Any], Callable[..., Any]]


def initialise(callee: Callee, method: Any, /, *args: Any, **kwargs: Any) -> None:
    """What a generated `__init__` does."""
    made = method.__self__
    cls: Any = next(base for base in type(made).__mro__ if "__init__" in vars(base))
    bound = inspect.signature(method).bind(*args, **kwargs)
    given = set(bound.arguments)
    bound.apply_defaults()
    values = dict(bound.arguments)
    store = object.__setattr__ if cls.__dataclass_params__.frozen else callee(setattr)
    for field in dataclasses.fields(cls):
        if field.name not in given and callable(field.default_factory):
            values[field.name] = callee(field.default_factory)()
        elif "__slots__" in vars(cls) and field.default is not dataclasses.MISSING:
            values.setdefault(field.name, field.default)
        if field.name in values:
            store(made, field.name, values.pop(field.name))
    if hasattr(cls, "__post_init__"):  # What is left are the `InitVar`s.
        rest = (values[name] for name in cls.__dataclass_fields__ if name in values)
        callee(callee(getattr)(made, "__post_init__"))(*rest)


def replace(callee: Callee, record: Any, /, **changes: Any) -> Any:
    for field in dataclasses.fields(record):
        if not field.init and field.name in changes:
            raise ValueError(f"field {field.name} is declared with init=False")
        if field.init and field.name not in changes:
            changes[field.name] = callee(getattr)(record, field.name)
    return callee(type(record))(**changes)
