"""The values that a user gives a graph: checking them, converting them and keeping them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlx import ir
from rlx.api.array import Array
from rlx.api.graphs.standalone import named_inputs
from rlx.errors import Error
from rlx.ir.types import BOOL, DTYPES, kind, limits
from rlx.runtime.device import Data, DeviceBuffer
from rlx.trace.host.arguments import borrowed, is_foreign

#: A conversion to a kind of lower rank would drop an imaginary part, a fraction or a magnitude.
_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


class Bindings:
    """The inputs of a graph by name, and the values that stay bound to them between runs."""

    def __init__(self, graph: ir.Graph) -> None:
        self._inputs = named_inputs(graph)
        self._bound: dict[str, Data] = {}

    def set_param(self, name: str, array: Any) -> None:
        """Give a parameter its value. A NumPy array is copied."""
        self._bound[name] = self._kept(self._converted(name, array, ir.Param))

    def set_param_typed(self, name: str, data: Any, dtype: Any) -> None:
        """Give a parameter its value, as little-endian bytes of `dtype`."""
        self.set_param(name, self._decoded(name, data, dtype, ir.Param))

    def bind_handle(self, name: str, array: Any) -> None:
        """Give an input the value that it has in each run which does not feed it."""
        self._bound[name] = self._kept(self._converted(name, array, ir.Input))

    def _kept(self, data: Data) -> Data:
        """`data`, in the form in which it is held."""
        return np.array(Array(data) if isinstance(data, DeviceBuffer) else data)

    def _operands(self, feeds: Mapping[str, Any] | None) -> dict[str, Data]:
        """The value of every input and parameter, in the graph's order."""
        if not isinstance(feeds := {} if feeds is None else feeds, Mapping):
            raise TypeError(f"Feeds are a dict by name, not {type(feeds).__name__!r}.")
        given = self._bound | {name: self._converted(name, feeds[name], ir.Input) for name in feeds}
        for name, x in self._inputs.items():
            if name not in given and isinstance(x, ir.Param):
                what = f"The parameter {name!r}, of type {x.type}, has not been set."
                raise Error(what, hint="Call `set_param` first.")
            if name not in given:
                what = f"The input {name!r}, of type {x.type}, has not been fed."
                raise Error(what, hint="Add it to the feeds, or bind it with `bind_handle`.")
        return {name: self._current(given[name]) for name in self._inputs}

    def _current(self, data: Data) -> Data:
        """Another library may have written to shared memory, so each run gets a new copy."""
        if isinstance(data, DeviceBuffer) and data.shared:
            return self._kept(np.asarray(Array(data)))
        return data

    def _type(self, name: str, role: type[ir.Input], given: str) -> ir.Type:
        if type(found := self._inputs.get(name)) is role:
            assert found
            return found.type
        listed = [f"{key!r}: {x.type}" for key, x in self._inputs.items() if type(x) is role]
        noun = "parameter" if role is ir.Param else "input"
        hint = f"Its {noun}s are {', '.join(listed)}." if listed else f"It has no {noun}s."
        if found:
            way = "an input: feed it" if role is ir.Param else "a parameter: use `set_param`"
            hint += f" {name!r}, of type {found.type}, is {way}."
        raise Error(f"The graph has no {noun} {name!r}, for which {given} was given.", hint=hint)

    def _converted(self, name: str, value: Any, role: type[ir.Input]) -> Data:
        """`value` with exactly the input's type. Floats may be rounded, but no more is lost."""
        whole = isinstance(value, Array) and value.map is None
        array = value if whole else _as_array(value)
        wanted = self._type(name, role, given := _describe(array.dtype, array.shape))
        if whole and value.buffer.type == wanted:
            return value.buffer
        array = np.asarray(array)
        if array.dtype not in DTYPES:
            raise _mismatch(name, wanted, given, "Give an array of numbers.")
        if array.shape not in (wanted.shape, (wanted.size,)):
            raise _mismatch(name, wanted, given, f"Give that shape, or {wanted.size} values flat.")
        array = array.reshape(wanted.shape)
        if array.dtype == wanted.dtype:
            return array
        with np.errstate(over="ignore"):
            converted = array.astype(wanted.dtype) if _fits(array, wanted.dtype) else None
        if converted is None or (np.isfinite(array) != np.isfinite(converted)).any():
            raise _lossy(name, wanted, given)
        return converted

    def _decoded(self, name: str, data: Any, dtype: Any, role: type[ir.Input]) -> np.ndarray:
        """Bytes as a flat array. The input's dtype must hold every value of theirs."""
        raw = np.frombuffer(data, np.uint8)
        with contextlib.suppress(TypeError):
            dtype = dtype and np.dtype(dtype)
        wanted = self._type(name, role, given := f"{raw.size} bytes of {dtype}")
        if not isinstance(dtype, np.dtype) or dtype not in DTYPES:
            raise _mismatch(name, wanted, given, "Name a little-endian dtype, such as 'float16'.")
        if raw.size % dtype.itemsize == 0:
            given = f"{_describe(dtype, (raw.size // dtype.itemsize,))} ({given})"
        if raw.size != wanted.size * dtype.itemsize:
            raise _mismatch(name, wanted, given, f"Give {wanted.size * dtype.itemsize} bytes.")
        if not np.can_cast(dtype, wanted.dtype):
            raise _lossy(name, wanted, given)
        return raw != 0 if dtype == BOOL else raw.view(dtype)


def _as_array(value: Any) -> np.ndarray:
    if is_foreign(value) and hasattr(value, "__dlpack__"):
        value = borrowed(value)
    try:
        array = np.asarray(value)
    except ValueError:
        if not isinstance(value, list | tuple):
            raise
        return np.empty(len(value), object)  # Its rows differ in length.
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _fits(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether converting loses neither the kind of the values nor the range of integers."""
    if not array.size:
        return kind(array.dtype) != "c"
    if _RANKS[kind(array.dtype)] > _RANKS[kind(dtype)]:
        return False
    if kind(dtype) not in "iu":
        return True
    least, greatest = limits(dtype)
    return least <= int(array.min()) and int(array.max()) <= greatest


def _describe(dtype: np.dtype, shape: tuple[int, ...]) -> str:
    return str(ir.Type(dtype, shape)) if dtype in DTYPES else f"{dtype}{list(shape)}"


def _mismatch(name: str, wanted: ir.Type, given: str, hint: str) -> Error:
    return Error(f"{name!r} is {wanted}, but was given {given}.", hint=hint)


def _lossy(name: str, wanted: ir.Type, given: str) -> Error:
    hint = f"Converting to {wanted.dtype} would lose range or kind. If that is meant, use `astype`."
    return _mismatch(name, wanted, given, hint)
