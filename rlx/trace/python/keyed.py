"""What the stand-ins for the contents of dicts and sets have in common. See `tables.py`."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from rlx import ir
from rlx.errors import Error, user_source
from rlx.ir import integers
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core import containers
from rlx.trace.core.placeholders import Keyed, refuse_growing_list
from rlx.trace.core.runtime_errors import record
from rlx.trace.core.state import current
from rlx.trace.flow import branches, row_leaves
from rlx.trace.flow.indexed_iterables import Series
from rlx.trace.flow.key_words import Spelling, pattern_of, unfit
from rlx.trace.python import table_bodies


def traced(name: str) -> Callable[..., Any]:
    return current().outside.converted(getattr(table_bodies, name))


class Counted(Keyed):
    def require_length(self, length: Any) -> None:
        is_same = branches.truth(self.length() == length)
        branches.branch(is_same, lambda: None, changed_size)


def changed_size() -> None:
    raise RuntimeError("dictionary or set changed size during iteration")


def absent(key: Any) -> None:
    raise KeyError(key)


def refuse_new_key() -> NoReturn:
    """For the path on which a dict that fills in missing keys lacks one, and cannot get it."""
    what = "A key that depends on the data is missing from a dict that cannot gain it here."
    hint = "Read it with `get`, or give it all its keys beforehand."
    record(ir.TRUE, functools.partial(Error, what, hint=hint, where=user_source()), (), None)
    raise branches.Unreachable


class Collection(Counted):
    """What the special methods of a dict or a set do, in terms of a few that subclasses have."""

    has: Callable[[Any], Any]
    read: Callable[[Any, Callable[[], Any]], Any]
    write: Callable[[Any, Any], None]
    delete: Callable[[Any], None]
    length: Callable[[], Any]
    #: A series of keys, of values, or of both, as "keys", "values" or "items" says.
    listed: Callable[[str], Series]

    def series(self) -> Series:
        return self.listed("keys")

    def end(self, *, last: bool) -> Any:
        """The newest key or the oldest, of which there must be one."""
        series = self.series()
        return series.item(integers.linear((1, series.count), (1, -1)) if last else 0)

    def fill_in(self, x: Any, key: Any) -> None:
        """Give the `defaultdict` `x`, whose contents these are, a key that it may lack."""
        store = functools.partial(traced("store_default"), x, key)
        branches.branch(branches.truth(self.has(key)), lambda: None, store)

    def _subscript(self, x: Any, key: Any) -> Any:
        if getattr(x, "default_factory", None):
            packed = current().packed_arguments.get(id(x))
            if packed and not packed.packing.item.is_immutable:
                return self.read(key, functools.partial(packed.fill_in, key))
            self.fill_in(x, key)
        return self.read(key, lambda: 0 if isinstance(x, collections.Counter) else absent(key))

    def special(self, x: Any, name: str) -> Callable[..., Any] | None:
        own: dict[str, Callable[..., Any] | None] = {
            **dict.fromkeys(("__bool__", "__getattr__", "__call__")),
            "__contains__": self.has,
            "__len__": self.length,
        }
        if isinstance(x, dict):
            own["__getitem__"] = functools.partial(self._subscript, x)
            own |= {"__setitem__": self.write, "__delitem__": self.delete}
        if name not in own:
            refuse_growing_list(x)
        return own[name]


def picked(what: str, key: Callable[[], Any], value: Callable[[], Any]) -> Any:
    return key() if what == "keys" else value() if what == "values" else (key(), value())


def pairs_of(x: Any) -> list[tuple[Any, Any]]:
    """Those of a plain dict or set."""
    return [(key, None) for key in x] if isinstance(x, set) else list(x.items())


def can_equal(key: Any, spelling: Spelling) -> bool:
    """Whether `key` may be among keys so spelled. It raises if Python could not hash it."""
    if spelling.fits(key):
        return True
    hash(containers.map_tree(lambda x: 0 if row_leaves.is_stored(x) else x, key))
    if isinstance(key, Tracer) and key.ndim:
        hash(key)
    if pattern_of(key) is None and key is not None:
        raise unfit(key)
    return False


def spelling_of(keys: Sequence[Any]) -> Spelling:
    if not (spelling := Spelling.of(keys)):
        raise unfit(next((x for x in keys if not Spelling.of([x, keys[-1]])), keys[-1]))
    return spelling


def put_keyed(x: Any, keyed: Keyed) -> Any:
    """Make `keyed` all that the dict or the set `x` holds."""
    x.clear()
    x.add(keyed) if isinstance(x, set) else x.__setitem__(keyed, None)
    return x
