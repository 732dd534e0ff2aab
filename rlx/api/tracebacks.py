"""Tracebacks that show the user's frames, and not rlx's."""

from __future__ import annotations

import functools
import inspect
import os
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rlx.errors import Error, is_library_file, user_frames

T = TypeVar("T", bound=Callable[..., Any])

_API = os.path.dirname(__file__) + os.sep
_RLX = os.path.dirname(os.path.dirname(__file__)) + os.sep


def hide_frames(error: Exception) -> None:
    """Any other exception from the layers below this one is rlx's own fault, and keeps them."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    *_, last = (x for x in files if x.startswith(_RLX) or not is_library_file(x))
    if isinstance(error, Error) or last.startswith(_API) or not last.startswith(_RLX):
        error.__traceback__ = user_frames(error.__traceback__)


def hides_frames(function: T) -> T:
    """For a function that users call."""

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hide_frames(error)
            raise

    return cast(T, entry)


def methods_hide_frames(cls: T) -> T:
    """For a class whose methods and operators users call, inherited ones too."""
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        is_private = name.startswith("_") and not name.endswith("__")
        if not is_private and name not in ("__init__", "__getattr__"):
            setattr(cls, name, hides_frames(method))
    return cls
