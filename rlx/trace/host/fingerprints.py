"""A digest of the real things that code without source can reach.

What such code reads is compiled in, which stays right for as long as the digest is the same.
"""

from __future__ import annotations

import hashlib
import pickle
import types
from collections.abc import ItemsView, KeysView, Mapping, ValuesView
from typing import Any

from numpy.lib.npyio import NpzFile

_PROTOCOL = 5


class _Pickler(pickle.Pickler):
    """Pickles anything. What would fail, such as a lambda, a lock or a file, goes by identity."""

    def reducer_override(self, x: Any) -> Any:
        if x is _named:
            return NotImplemented
        if isinstance(x, types.MappingProxyType | KeysView | ValuesView | ItemsView):
            return _named, (list(x.items() if isinstance(x, Mapping) else x),)
        # Nothing that is compiled draws from a generator, so its state does not matter.
        if isinstance(x, type | types.FunctionType) or type(x).__module__.startswith(
            "numpy.random"
        ):
            return _named, (id(x),)
        if type(x).__module__.startswith("rlx.") and callable(x):
            return _named, (id(x),)
        if isinstance(x, NpzFile):  # Reading moves the file's position, and changes nothing else.
            return _named, (id(x), x.zip is None)
        try:
            reduced = x.__reduce_ex__(_PROTOCOL)
        except (TypeError, RuntimeError, pickle.PickleError):
            return _named, (id(x),)
        if isinstance(reduced, str):
            return _named, (id(x),)
        return _named, (), [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _named(*parts: Any) -> None:
    """Stands for every constructor, as these pickles are never loaded."""


def fingerprint(x: Any) -> bytes:
    digest = hashlib.sha256()
    _Pickler(types.SimpleNamespace(write=digest.update), _PROTOCOL).dump(x)
    return digest.digest()
