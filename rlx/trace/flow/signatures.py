"""Signatures: what two values must have in common to be merged into one where paths meet.

Two float32 arrays of one shape have the same signature, so an If can return whichever the path
made. A float and None do not, so they stay apart, as the options of an `Either`.

Signatures are tuples, as they are hashed very often. The `tag` keeps two classes from being equal.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.ir.types import DTYPES
from rlx.trace.arrays.dims import Dims
from rlx.trace.arrays.storage import Storage
from rlx.trace.arrays.tracer import PYTHON_DTYPES, Kind, Tracer
from rlx.trace.core import containers
from rlx.trace.core.containers import ByIdentity
from rlx.trace.core.placeholders import Keyed, Sealed, Tail, Unread
from rlx.trace.core.python_state import SavedContents


class ScalarSignature(NamedTuple):
    """A Python number or a NumPy scalar, real or traced."""

    kind: Kind
    dtype: np.dtype
    tag: str = "scalar"


class ArraySignature(NamedTuple):
    #: A ragged axis has only its bound here, as its length may differ from path to path.
    dims: Dims
    dtype: np.dtype
    tag: str = "array"


class ValueSignature(NamedTuple):
    """An IR value that the tracer keeps for itself: the error code, or a storage's contents."""

    type: ir.Type
    tag: str = "value"


class TreeSignature(NamedTuple):
    """A container. Its children have signatures of their own."""

    cls: type
    description: Hashable
    size: Hashable
    tag: str = "tree"


class ContentsSignature(NamedTuple):
    """What a container holds, where the paths changed that container in place."""

    description: Hashable
    size: Hashable
    tag: str = "contents"


class EqualSignature(NamedTuple):
    """A string, bytes, a range, a long int or an empty frozenset, which merges with its equals."""

    value: Hashable
    tag: str = "equal"


#: Any other object merges only with itself, so its signature is a `ByIdentity`.
Signature = (
    ScalarSignature
    | ArraySignature
    | ValueSignature
    | TreeSignature
    | ContentsSignature
    | EqualSignature
    | ByIdentity
)

_PYTHON_NUMBERS = {cls: ScalarSignature(Kind.PYTHON, x) for cls, x in PYTHON_DTYPES.items()}
PYTHON_INT = _PYTHON_NUMBERS[int]


def signature_of(x: Any) -> Signature:
    if isinstance(x, Tracer):
        if x.kind is not Kind.ARRAY:
            return ScalarSignature(x.kind, x.dtype)
        return ArraySignature(x.map.outline().dims, x.dtype)
    if type(x) in _PYTHON_NUMBERS and not (type(x) is int and not -(2**63) <= x < 2**63):
        return _PYTHON_NUMBERS[type(x)]
    if isinstance(x, np.generic) and x.dtype in DTYPES:
        return ScalarSignature(Kind.SCALAR, x.dtype)
    if isinstance(x, ir.Value | Storage):
        return ValueSignature(x.type)
    if isinstance(x, SavedContents):
        return ContentsSignature(x.description, _size(x.children))
    if container := containers.container_of(x):
        description, children = container.split(x)
        size = signature_of(x.contents) if isinstance(x, Sealed) else _size(children)
        return TreeSignature(type(x), description, size)
    is_value = type(x) in (str, bytes, int, range) or (type(x) is frozenset and not x)
    return EqualSignature(x) if is_value else ByIdentity(x)


def _size(children: Sequence[Any]) -> Hashable:
    """Growing lists merge only if their rows have one format, and equal room. So do tables."""
    if tables := [x for x in children[:2] if isinstance(x, Keyed)]:
        return len(children), tables[0].layout()
    last = children[-1] if children else None
    if type(last) is Unread:  # Its length is not known, so it merges with no other.
        return ByIdentity(last)
    rows = (last.format, *(x.dims for x in last.stacks)) if type(last) is Tail else None
    return len(children), rows
