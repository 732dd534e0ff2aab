"""Tokens that leave a length open, so that one trace serves arguments of many sizes.

`("ragged", dtype, shape, order, writeable)` is a NumPy array with None for each open axis, and
`("ragged resident", dtype, shape, place, writeable)` is one on a device.
`("packed", packing, shapes)` is a container whose leaves are its columns, of those shapes. A list
of its items comes before it among the objects.
`("unread", cls, maxlen)` is a list or a deque that the function at most adds to.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlx.ir.types import DTYPES
from rlx.trace.arrays import views
from rlx.trace.host.arguments import Flat, Resident, Token
from rlx.trace.host.columns import Columns

LOOSE_TAGS = ("ragged", "ragged resident", "packed", "unread")


@dataclass(frozen=True)
class _Place:
    device: Any
    #: Whether the array is used as it is, and is not first padded.
    is_taken_unpadded: bool


def is_dense(x: Any) -> bool:
    """Whether an array on a device, which starts its buffer, has no gaps between its rows."""
    return x.shape[1:] == x.buffer.type.shape[1:]


def is_loose(tokens: Sequence[Token]) -> bool:
    return any(token[0] in LOOSE_TAGS for token in tokens)


def array_token(x: Any, axes: Collection[int]) -> Token | None:
    """The token that leaves these `axes` of `x` open, if `x` is an array that can be padded."""
    place: Hashable
    if type(x) is np.ndarray:
        tag, flags = "ragged", x.flags
        place = "C" if flags.c_contiguous else "F" if flags.f_contiguous else x.strides
        writeable = flags.writeable
    elif isinstance(x, Resident) and _starts_its_buffer(x):
        tag, writeable = "ragged resident", x.writeable
        place = _Place(x.buffer.device, x.buffer.device.takes_unpadded and is_dense(x))
    else:
        return None
    shape = tuple([None if axis in axes else size for axis, size in enumerate(x.shape)])  # type: ignore[union-attr]
    return (tag, x.dtype, shape, place, writeable) if x.dtype in DTYPES and x.size else None  # type: ignore[union-attr]


def takes_plain_arrays(token: Token) -> bool:
    """Whether a token is of arrays in C order that need no padding."""
    if token[0] == "ragged resident":
        return token[3].is_taken_unpadded
    return token[0] == "ragged" and token[3] == "C"


def _starts_its_buffer(x: Resident) -> bool:
    """Whether `x` is its buffer, but for any padding, as a ragged result is."""
    buffer, view = x.buffer, x.map
    if buffer.shared or hasattr(buffer, "sharding"):
        return False
    whole = views.identity(buffer.type.shape)
    return not view or view.stages == (whole._replace(shape=view.stages[-1].shape),)


def columns_of(token: Token, x: Any) -> Columns | None:
    """The columns of `x`, if it can have this packed token."""
    _, packing, shapes = token
    if (columns := packing.columns(x)) is None:
        return None
    for column, shape in zip(columns.arrays, shapes):
        if column.ndim != len(shape) or any(a and a != b for a, b in zip(shape, column.shape)):
            return None
    return columns


def unread_token(x: Any) -> Token | None:
    is_sequence = type(x) in (list, collections.deque)
    return ("unread", type(x), getattr(x, "maxlen", None)) if is_sequence else None


def fits(token: Token, x: Any) -> bool:
    """Whether `x` can have this loose token, which is not a packed one."""
    if token[0] == "unread":
        return unread_token(x) == token
    return array_token(x, [axis for axis, size in enumerate(token[2]) if size is None]) == token


class LooseFlat(Flat):
    """A `Flat` in which subclasses may give arrays and lists loose tokens."""

    __slots__ = ()

    def is_new(self, x: Any) -> bool:
        """A padded copy would miss a write through another array of the same buffer."""
        return id(x.buffer if isinstance(x, Resident) else x) not in self.seen

    def add_packed(self, x: Any, token: Token, columns: Columns) -> None:
        self.tokens.append(token)
        self.leaves += columns.arrays
        self.objects.append(columns.items)
        self.remember(x)

    def add_loose(self, x: Any, token: Token) -> None:
        self.tokens.append(token)
        if isinstance(x, Resident):
            self.seen[id(x.buffer)] = len(self.objects)
        if token[0] == "unread":  # The list of what is appended to it stands for it too.
            self.objects.append(x)
        else:
            self.leaves.append(x)
        self.remember(x)


class Fitted(LooseFlat):
    """Takes each loose token among the `expected` ones that fits. It goes on from `start`."""

    __slots__ = ("expected",)

    def __init__(self, expected: Sequence[Token], start: Flat) -> None:
        super().__init__()
        self.expected = expected
        self.leaves, self.objects, self.seen = [*start.leaves], [*start.objects], {**start.seen}

    def add(self, *items: Any) -> None:
        for x in items:
            if len(self.tokens) >= len(self.expected):
                self.tokens.append(("surplus",))
                return
            token = self.expected[len(self.tokens)]
            is_loose = token[0] in LOOSE_TAGS and self.is_new(x)
            if is_loose and token[0] == "packed" and (columns := columns_of(token, x)):
                self.add_packed(x, token, columns)
            elif is_loose and token[0] != "packed" and fits(token, x):
                self.add_loose(x, token)
            else:
                super().add(x)
