"""What a host call gives: how that is noted, guessed, and passed through the graph.

An *outline* is all that the trace takes as fixed about a result. `observe` notes a real result with
its exact outline. A guess is a few outlines, the *options*, which misses widen.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlx import ir, journal
from rlx.ir import integers, ops
from rlx.ir.types import DTYPES, INT64
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import PYTHON_DTYPES, Tracer, new_array, number, result
from rlx.trace.core import containers, coverage
from rlx.trace.core.containers import ByIdentity
from rlx.trace.core.guards import room_for
from rlx.trace.core.handles import HANDLE, Handle
from rlx.trace.core.state import Marker
from rlx.trace.flow import branches

#: A longer list stays on the host.
MOST_ITEMS = 64
#: An axis of a result that is no longer than this is not expected to follow the sizes of a call.
_LONGEST_FIXED = 8
#: Where something lies in what a host call is given.
Path = tuple[Hashable, ...]

_CONSTANTS = (
    type(NotImplemented),
    type(None),
    str,
    bytes,
    type,
    np.dtype,
    enum.Enum,
    Marker,
    ByIdentity,
    type(...),
)
#: Results of these classes are noted as they are.
ATOMS = {type(None), str, *PYTHON_DTYPES, *(x.type for x in DTYPES)} - {int}


class Seen(NamedTuple):
    """A result that is no atom, as it was when the call returned."""

    outline: Outline
    thing: Any
    #: A copy of an array, or what was seen of a container's children.
    contents: Any = None


class Reader(Protocol):
    """Supplies what an outline needs to make a traced result."""

    values: Iterator[ir.Value]

    def given(self, path: Path) -> Any: ...

    def relate(self, array: Tracer, outline: Array) -> None: ...


class Outline:
    cls: type

    @property
    def types(self) -> list[ir.Type]:
        return []

    def encode(self, seen: Any, into: list[Any]) -> bool:
        """Append the values of `seen`, or return False if it has another outline."""
        return outline_of(seen) == self

    def decode(self, reader: Reader, sample: Any) -> Any:
        """The traced result. `sample` is what was seen of one like it, or None."""
        raise NotImplementedError

    def merged(self, other: Outline) -> Outline | None:
        """An outline that covers both, unless they are better kept as two options."""
        if self == other:
            return self
        is_alike = self.cls is other.cls and not isinstance(other, Given | Raised)
        return Object(self.cls) if is_alike else None


@dataclass(frozen=True)
class Constant(Outline):
    cls: type
    value: Any

    def decode(self, reader: Reader, sample: Any) -> Any:
        return self.value

    def merged(self, other: Outline) -> Outline | None:
        if self != other and self.cls is int and isinstance(other, Constant | Number):
            return Number(int).merged(other)
        is_word = self.cls in (str, bytes, int) or self == other
        return super().merged(other) if is_word else None


@dataclass(frozen=True)
class Number(Outline):
    cls: type

    @property
    def types(self) -> list[ir.Type]:
        return [ir.Type(np.dtype(np.dtype(self.cls).name if self.cls is np.longlong else self.cls))]

    def encode(self, seen: Any, into: list[Any]) -> bool:
        into.append(seen)
        return type(seen) is self.cls

    def decode(self, reader: Reader, sample: Any) -> Any:
        return (number if self.cls in PYTHON_DTYPES else result)(next(reader.values))

    def merged(self, other: Outline) -> Outline | None:
        is_int = isinstance(other, Constant) and other.cls is self.cls
        return self if is_int else super().merged(other)


@dataclass(frozen=True)
class Object(Outline):
    """Anything of its class, as a handle."""

    cls: type

    @property
    def types(self) -> list[ir.Type]:
        return [ir.Type(HANDLE)]

    def encode(self, seen: Any, into: list[Any]) -> bool:
        opened: Any = journal.current()
        if fits := type(thing := thing_of(seen)) is self.cls:
            fits = not isinstance(outline_of(seen), Given | Raised)
            into.append(opened.hold(thing))
        return fits

    def decode(self, reader: Reader, sample: Any) -> Any:
        return Handle(self.cls, result(next(reader.values)), sample=thing_of(sample))


@dataclass(frozen=True)
class Raised(Outline):
    """The call raised an exception of this class."""

    cls: type

    @property
    def types(self) -> list[ir.Type]:
        return [ir.Type(HANDLE)]

    def encode(self, seen: Any, into: list[Any]) -> bool:
        opened: Any = journal.current()
        into.append(opened.hold(thing_of(seen)))
        return outline_of(seen) == self

    def decode(self, reader: Reader, sample: Any) -> Any:
        error = self.cls.__new__(self.cls)  # type: ignore[call-overload]
        vars(error)[containers.REAL_ERROR] = Handle(self.cls, result(next(reader.values)))
        return error

    def merged(self, other: Outline) -> Outline | None:
        return self if self == other else None


@dataclass(frozen=True)
class Given(Outline):
    """One of the arrays or containers that the call was given."""

    cls: type
    path: Path

    def decode(self, reader: Reader, sample: Any) -> Any:
        return reader.given(self.path)

    def merged(self, other: Outline) -> Outline | None:
        return self if self == other else None


@dataclass(frozen=True)
class Array(Outline):
    dtype: np.dtype
    #: The size of each axis, or its bound if it is among the `ragged`.
    shape: tuple[int, ...]
    ragged: tuple[int, ...] = ()
    #: "C", "F", or "" for any other.
    order: str = "C"
    #: Whether the library holds its memory too, and whether that is memory that it was given.
    is_shared: bool = False
    is_view: bool = False
    writeable: bool = True
    cls: type = np.ndarray

    @property
    def types(self) -> list[ir.Type]:
        lengths = [ir.Type(INT64)] * len(self.ragged)
        return [ir.Type(self.dtype, self.shape), *lengths, *[ir.Type(HANDLE)] * self.is_shared]

    def encode(self, seen: Any, into: list[Any]) -> bool:
        if (other := outline_of(seen)) != self and self.merged(other) != self:
            return False
        array, opened = seen.contents, journal.current()
        if array.shape != self.shape:
            array = np.zeros(self.shape, self.dtype)
            array[tuple(map(slice, seen.contents.shape))] = seen.contents
        into += [array, *[seen.contents.shape[axis] for axis in self.ragged]]
        if self.is_shared and opened:
            into.append(opened.hold(seen.thing))
        return True

    def decode(self, reader: Reader, sample: Any) -> Any:
        value, dims = next(reader.values), list[axes.Dim](self.shape)
        for axis in self.ragged:
            length = ops.minimum(ops.maximum(next(reader.values), 0), self.shape[axis])
            dims[axis] = axes.extent(integers.assume(length, 0, self.shape[axis]), self.shape[axis])
        strides = np.cumprod([1, *self.shape[:-1]]).tolist() if self.order == "F" else None
        array = new_array(value, tuple(dims), "C" if self.order == "C" else strides and (*strides,))
        array.writeable = self.writeable
        reader.relate(array, self)
        return array

    def merged(self, other: Outline) -> Outline | None:
        if not isinstance(other, Array) or self._kind() != other._kind():
            return None
        shape, ragged = list(self.shape), set(self.ragged)
        for axis, (old, new) in enumerate(zip(self.shape, other.shape)):
            if axis in other.ragged:
                shape[axis] = max(old, new)
                ragged.add(axis)
            elif new > old or (new < old and axis not in ragged):
                shape[axis] = 1 << (2 * max(old, new) - 1).bit_length()
                ragged.add(axis)
        return replace(
            self,
            shape=tuple(shape),
            ragged=tuple(sorted(ragged)),
            order=self.order if self.order == other.order else "",
            is_shared=self.is_shared or other.is_shared,
            is_view=self.is_view or other.is_view,
        )

    def _kind(self) -> tuple[Any, ...]:
        return self.dtype, len(self.shape), self.writeable


@dataclass(frozen=True)
class Tree(Outline):
    cls: type
    description: Hashable
    children: tuple[Outline, ...]

    @property
    def types(self) -> list[ir.Type]:
        return [type for child in self.children for type in child.types]

    def _is_like(self, other: Outline) -> bool:
        return (
            isinstance(other, Tree)
            and (other.cls, other.description) == (self.cls, self.description)
            and len(other.children) == len(self.children)
        )

    def encode(self, seen: Any, into: list[Any]) -> bool:
        return self._is_like(outline_of(seen)) and all(
            child.encode(x, into) for child, x in zip(self.children, seen.contents)
        )

    def decode(self, reader: Reader, sample: Any) -> Any:
        samples = sample.contents if self._is_like(outline_of(sample)) else [None] * MOST_ITEMS
        children = [child.decode(reader, x) for child, x in zip(self.children, samples)]
        container: Any = containers.CONTAINERS[self.cls]
        return container.build(self.cls, self.description, children)

    def merged(self, other: Outline) -> Outline | None:
        if not self._is_like(other):
            return super().merged(other) if self.cls in (list, tuple, dict) else None
        children = [a.merged(b) for a, b in zip(self.children, other.children)]  # type: ignore[attr-defined]
        return None if None in children else replace(self, children=tuple(children))  # type: ignore[arg-type]


def thing_of(seen: Any) -> Any:
    return seen.thing if type(seen) is Seen else seen


def outline_of(seen: Any) -> Outline:
    if type(seen) is Seen:
        return seen.outline
    is_constant = type(seen) is int or isinstance(seen, _CONSTANTS)
    return Constant(type(seen), seen) if is_constant else Number(type(seen))


def with_open_integers(outline: Outline) -> Outline:
    """An int is taken to stay as it is, as it may be a size. That will not do for a draw."""
    if isinstance(outline, Tree):
        return replace(outline, children=tuple(map(with_open_integers, outline.children)))
    return Number(int) if isinstance(outline, Constant) and outline.cls is int else outline


def with_open_lengths(outline: Outline, bounds: Sequence[int]) -> Outline:
    """For a call that is given sizes with these `bounds`. A fixed result would fix those too."""
    if isinstance(outline, Tree):
        children = (with_open_lengths(x, bounds) for x in outline.children)
        return replace(outline, children=tuple(children))
    if not (bounds and isinstance(outline, Array)):
        return outline
    ragged = tuple(axis for axis, size in enumerate(outline.shape) if size > _LONGEST_FIXED)
    shape = (
        min((x for x in bounds if x >= size), default=room_for(2 * size))
        if axis in ragged
        else size
        for axis, size in enumerate(outline.shape)
    )
    return replace(outline, shape=tuple(shape), ragged=ragged)


def _count(holder: Sequence[Any], position: int) -> int:
    return sys.getrefcount(holder[position])


#: What `_count` gives for an object to which only its holder refers.
_ALONE = _count([[]], 0)


def _is_memory_shared(x: np.ndarray) -> bool:
    base = [x.base]
    while isinstance(base[0], np.ndarray):
        if _count(base, 0) > _ALONE + 1:
            return True
        base[0] = base[0].base
    return base[0] is not None and type(base[0]).__name__ not in ("PyCapsule", "bytes")


def observe(
    holder: Sequence[Any],
    position: int,
    given: Mapping[int, tuple[Any, Path]],
    extra: int = 0,
    *,
    opens_sparse: bool = False,
) -> Any:
    """Note `holder[position]`. `given` has by `id` what the call was given, with its path.

    If more than `extra` others refer to the thing, the library may still change it. With
    `opens_sparse`, a sparse matrix comes as its arrays, so that its products have derivatives.
    """
    is_shared = _count(holder, position) > _ALONE + extra
    x = holder[position]
    if (cls := type(x)) in ATOMS or (cls is int and -(2**63) <= x < 2**63):
        return x
    if id(x) in given:
        return Seen(Given(cls, given[id(x)][1]), None)
    if isinstance(x, _CONSTANTS) and not isinstance(x, np.generic):
        return x
    if cls is np.ndarray and x.dtype in DTYPES:
        is_view = any(np.may_share_memory(x, y) for y, _ in given.values() if type(y) is np.ndarray)
        is_shared = not is_view and (is_shared or _is_memory_shared(x))
        order = "C" if x.flags.c_contiguous else "F" * x.flags.f_contiguous
        outline = Array(x.dtype, x.shape, (), order, is_shared, is_view, x.flags.writeable)
        return Seen(outline, x, x.copy() if is_shared or is_view else x)
    container = containers.container_of(x)
    is_sparse = opens_sparse and coverage.members_of(x) is not None and hasattr(x, "toarray")
    if container and (is_sparse or _can_open(x)) and not (is_shared and container.fill):
        description, children = container.split(x)
        if len(children) <= MOST_ITEMS:
            others = -_ALONE if is_shared else int(children is not x)
            parts = [observe(children, i, given, others) for i in range(len(children))]
            return Seen(Tree(cls, description, tuple(map(outline_of, parts))), x, parts)
    return Seen(Object(cls), x)


def _can_open(x: Any) -> bool:
    if isinstance(x, tuple):
        return not getattr(x, "__dict__", None)  # Some of SciPy's results have further attributes.
    is_users = containers.is_user_class(type(x)) and not isinstance(x, BaseException)
    return type(x) in (list, dict, slice) or is_users


def weight_of(seen: Any) -> int:
    """Roughly how many bytes it takes to keep."""
    if type(seen) is not Seen:
        return sys.getsizeof(seen)
    if isinstance(seen.outline, Tree):
        return sum(map(weight_of, seen.contents), 400)
    return 400 + getattr(seen.contents, "nbytes", 0)


def has_objects(outline: Outline) -> bool:
    return ir.Type(HANDLE) in outline.types


class Options(tuple[Outline, ...]):
    """The outlines that a result may have. If there are several, the first value tells which."""

    @property
    def types(self) -> list[ir.Type]:
        return [ir.Type(INT64)] * (len(self) > 1) + [x for option in self for x in option.types]

    def encode(self, seen: Any, into: list[Any]) -> bool:
        if len(self) == 1:
            return self[0].encode(seen, into)
        for which, option in enumerate(self):
            if option.encode(seen, values := list[Any]()):
                into.append(which)
                for other in self:
                    blanks = (np.zeros(x.shape, x.dtype) for x in other.types)
                    into += values if other is option else blanks
                return True
        return False

    def decode(self, reader: Reader, sample: Any, then: Callable[[Outline, Any], Any]) -> Any:
        """`then(the option, the result)`, traced for each option."""
        selector = next(reader.values) if len(self) > 1 else ir.index(0)
        values = [[next(reader.values) for _ in option.types] for option in self]
        rest = reader.values

        def chosen(which: int) -> Any:
            reader.values = iter(values[which])
            return then(self[which], self[which].decode(reader, sample))

        def among(which: int) -> Any:
            holds = which == len(self) - 1 or ops.equal(selector, which)
            return branches.branch(holds, lambda: chosen(which), lambda: among(which + 1))

        try:
            return among(0)
        finally:
            reader.values = rest

    def widened(self, outline: Outline) -> Options:
        for i, option in enumerate(self):
            if merged := option.merged(outline):
                return Options((*self[:i], merged, *self[i + 1 :]))
        return Options((*self, outline))
