"""What the expressions inside kernels share: equal ones are one object, and they form a DAG."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rlx.ir import Type
from rlx.ir.types import real_dtype


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory for one row-major array. Unlike a value, it may be written again and again."""

    type: Type
    #: A "local" one belongs to a single run of a kernel, or to one thread in it.
    space: Literal["input", "output", "constant", "arena", "local"] = "arena"
    #: The number of the input, output or constant.
    place: int = 0
    #: Whether only those elements exist that the masks of its loads and stores let through.
    is_unpadded: bool = False
    #: Whether elements of other arrays lie between those that its loads and stores reach.
    has_gaps: bool = False

    @functools.cached_property
    def element(self) -> np.dtype:
        """What one load gives. A complex number is two elements."""
        return real_dtype(self.type.dtype)

    @functools.cached_property
    def length(self) -> int:
        return self.type.nbytes // self.element.itemsize


_instances: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        with _lock:
            term = _instances.get(key)
            if term is None:
                term = _instances[key] = super().__call__(*fields)
        return term


class Term(metaclass=_Interned):
    """An immutable expression. Terms built from equal fields are the same object."""

    dtype: np.dtype

    def __init__(self, *operands: Term) -> None:
        self.operands = operands
        #: The loop variables that it varies with.
        self.free: frozenset[Any] = frozenset().union(*(x.free for x in operands))
        #: The buffers that it reads.
        self.buffers: frozenset[Buffer] = frozenset().union(*(x.buffers for x in operands))


def walk(roots: Iterable[Term], skip: Callable[[Term], object] = lambda term: False) -> list[Term]:
    """The terms under `roots`, each once and after its operands, without entering any to `skip`."""
    order: list[Term] = []
    seen: set[Term] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        term, expanded = pending.pop()
        if expanded:
            order.append(term)
        elif term not in seen and not skip(term):
            seen.add(term)
            pending.append((term, True))
            pending += [(x, False) for x in reversed(term.operands)]
    return order
