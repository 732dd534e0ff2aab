"""Stand-ins for the objects that compiled code cannot look inside, such as a file or a spline.

All that is done with one is a host call.
"""

from __future__ import annotations

import copy
import enum
import functools
import logging
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np

from rlx import ir, journal
from rlx.errors import TraceError
from rlx.trace.core import containers
from rlx.trace.core.containers import ByIdentity
from rlx.trace.core.state import Marker, current, is_tracing

END = Marker("the end of an iterator")
#: The dtype of a handle in a graph. Few programs use it, so it shows which carries may be handles.
HANDLE = np.dtype(np.uint64)

#: Objects that the tracer understands, or that only stand for code.
_TRANSPARENT = (
    *(types.NoneType, types.EllipsisType, types.NotImplementedType),
    *(type, enum.Enum, types.ModuleType, types.CodeType, logging.Logger, super),
    *(np.vectorize, np.errstate, np.finfo, np.iinfo),
    *(operator.attrgetter, operator.itemgetter, operator.methodcaller),
)
_TRANSPARENT_MODULES = (
    *("rlx.", "typing", "dataclasses", "inspect", "__future__", "ml_dtypes"),
    "numpy.lib._index_tricks",
)


@functools.cache
def _can_change(cls: type) -> bool:
    is_value = cls.__hash__ not in (None, object.__hash__) and not issubclass(cls, Mapping)
    is_code = hasattr(cls, "__get__") or cls.__name__.endswith("_gen")  # As SciPy's laws are.
    is_known = issubclass(cls, _TRANSPARENT) or cls.__module__.startswith(_TRANSPARENT_MODULES)
    return not (is_value or is_code or is_known or cls in (object, types.BuiltinFunctionType))


def has_state(x: Any) -> bool:
    """Whether `x`, which is no container, is neither a value that cannot change nor a function."""
    return _can_change(type(x)) and not (callable(x) and hasattr(x, "__name__"))  # type: ignore[arg-type]


@dataclass(frozen=True)
class MethodCaller:
    """Calls the method of this name. If the object is a handle, that is a host call."""

    name: str

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = Handle.method(x, self.name) if type(x) is Handle else getattr(x, self.name)
        return method(*args, **kwargs)


class Handle:
    """An object of the class `cls`, which exists only when the program runs.

    The caller's own is at a fixed `position` among the call's objects. One that a host call gave
    has a traced `number`, under which the call's journal holds it.
    """

    #: `world/operations.py` supplies these. `apply(function, *args)` is a host call.
    apply: ClassVar[Callable[..., Any]]
    special: ClassVar[Callable[[Any, str], Callable[..., Any] | None]]
    method: ClassVar[Callable[[Any, str], Callable[..., Any]]]
    as_array: ClassVar[Callable[[Any, np.dtype | None], Any]]
    attribute: ClassVar[Callable[[Any, str], Any]]
    loop: ClassVar[Callable[..., Any]]
    manager: ClassVar[Callable[[Any], Any]]

    def __init__(
        self, cls: type, number: Any = None, position: int | None = None, sample: Any = None
    ) -> None:
        """`sample` is an object like it, on which to try calls while tracing."""
        self.cls, self.number, self.position, self.sample = cls, number, position, sample

    def __repr__(self) -> str:
        return f"<a {self.cls.__name__} on the host>"

    def __iter__(self) -> Iterator[Any]:
        if isinstance(items := Handle.apply(tuple, self), Handle):
            self._refuse()
        return iter(items)

    def __getattr__(self, name: str) -> Any:
        """For code without source, and for built-ins such as `dict` that look for a method."""
        is_method = callable(getattr(self.cls, name, None))
        if (
            not is_method
            and is_tracing()
            and sys._getframe(1).f_code in current().outside.unrewritten
        ):
            return Handle.attribute(self, name)
        if name.startswith("_") or not is_method:
            raise AttributeError(name)
        return functools.partial(MethodCaller(name), self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return Handle.method(self, "__call__")(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return Handle.apply(operator.getitem, self, key)

    def combined(self, native: Any, traced: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`zip`, `enumerate` or the like, of arguments among which this is."""
        return Handle.apply(native, *args, **kwargs)

    def __copy__(self) -> Any:
        return Handle.apply(copy.copy, self)

    def __deepcopy__(self, memo: Any) -> Any:
        return Handle.apply(copy.deepcopy, self)

    def __hash__(self) -> int:
        return self._refuse() if self.position is None else self.position

    def __eq__(self, other: object) -> bool:
        if self.position is None or (isinstance(other, Handle) and other.position is None):
            self._refuse()
        return self is other

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            f"This `{self.cls.__name__}` exists only when the function runs, and is needed sooner.",
            hint="Turn it into an array or a number, or use it in a function marked `@rlx.host`.",
        )

    __bool__ = __len__ = __index__ = __float__ = __str__ = __format__ = __array__ = _refuse
    __lt__ = __gt__ = __fspath__ = _refuse


def _split(x: Handle) -> containers.Split:
    return (x.cls, [x.number]) if x.position is None else (ByIdentity(x), [])


def _make(_: type, description: Any, children: Sequence[Any]) -> Any:
    """A handle again while tracing, and the object itself when the program runs."""
    opened: Any = journal.current()
    if children:
        is_real = isinstance(children[0], np.generic)
        return opened.objects[int(children[0])] if is_real else Handle(description, children[0])
    return description.thing if is_tracing() else opened.given[description.thing.position]


containers.CONTAINERS[Handle] = containers.Container(_split, _make)


def real_error(error: Any) -> Handle | None:
    """The handle of the exception that a host call raised, if `error` stands for one."""
    return vars(error).get(containers.REAL_ERROR) if isinstance(error, BaseException) else None


def _count_objects() -> tuple[int]:
    return (len(journal.current().objects),)  # type: ignore[union-attr]


def _release(since: np.ndarray, *live: np.ndarray) -> None:
    journal.current().release(int(since), [*map(int, live)])  # type: ignore[union-attr]


def release_after_each_trip(body: ir.Scope, carries: Sequence[ir.Value]) -> None:
    """Drop the objects that a loop's trips make, unless they are among its next `carries`."""
    world = current().world
    live = [x for x in carries if x.dtype == HANDLE]
    if not world.calls or world.recording or any(x.shape for x in live):
        return
    inner = (x for node in body.nodes for graph in node.subgraphs.values() for x in graph.walk())
    calls = (x for x in (*body.nodes, *inner) if x.op is ir.ops.host)
    if any(x.dtype == HANDLE for node in calls for x in node.outputs):
        since = ir.ops.host(ir.TRUE, call=_count_objects, types=(ir.Type(np.dtype(np.int64)),))
        with body:
            ir.ops.host.bind(ir.TRUE, since, *live, call=_release, types=())
