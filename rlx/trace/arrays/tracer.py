"""The stand-in for an array or a number while a function is traced."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers
from rlx.ir.types import DTYPES, kind
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import views
from rlx.trace.arrays.dims import Dim, Dims, Extent
from rlx.trace.arrays.rooms import guessed_bound
from rlx.trace.arrays.storage import Storage
from rlx.trace.arrays.views import Strides, View
from rlx.trace.core.guards import room_for
from rlx.trace.core.known import inputs_of, insist, peek, require
from rlx.trace.core.state import current, current_owner, now, owned

#: A tracer's methods, indexing, arithmetic and NumPy protocols. The modules that implement them
#: need this one, so they register them here.
METHODS: dict[str, Callable[..., Any]] = {}
PROPERTIES: dict[str, Callable[[Any], Any]] = {}

PYTHON_DTYPES: dict[type, np.dtype] = {t: np.dtype(t) for t in (bool, int, float, complex)}
PYTHON_TYPES = {dtype: t for t, dtype in PYTHON_DTYPES.items()}
#: The dtype kinds of objects, text and times, which stay NumPy's own.
UNTRACED_KINDS = "OSUMm"
KEY_HINT = "Index an array with it: of booleans for a set, or from `np.bincount` for counts."


class Kind(enum.Enum):
    """What a tracer stands for."""

    ARRAY = "a NumPy array"
    SCALAR = "a NumPy scalar"
    PYTHON = "a Python number"

    __hash__ = object.__hash__  # Enum's own is written in Python, and merging paths calls it often.


def _supplied(name: str, *bound: Any) -> Callable[..., Any]:
    return owned(lambda *args, **kwargs: METHODS[name](*bound, *args, **kwargs))


def _arithmetic(name: str) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    reflected = owned(lambda a, b: METHODS["operator"](name, b, a))
    return _supplied("operator", name), reflected, _supplied("operator_in_place", name)


class Tracer:
    """What the user's code holds in place of an array or a number: a view (`map`) of a `storage`.

    Several tracers may share a storage, as NumPy's views share memory. The attributes that
    `ndarray` lacks are for rlx's own use.
    """

    __slots__ = ("born", "kind", "map", "owner", "storage", "writeable")

    def __init__(
        self, storage: Storage, view: View, kind: Kind = Kind.ARRAY, writeable: bool | None = True
    ) -> None:
        """If `writeable` is False, a write raises NumPy's error. If it is None, it is refused."""
        self.storage, self.map, self.kind, self.writeable = storage, view, kind, writeable
        self.born, self.owner = now(), current_owner()

    @property
    def value(self) -> ir.Value:
        """The contents now, padded to the bound of any ragged axis."""
        return self.map.read(self.storage.read())

    @property
    def dims(self) -> Dims:
        return self.map.dims

    @property
    def dtype(self) -> np.dtype:
        return self.storage.type.dtype

    @property
    @owned
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_of, self.dims))

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    @owned
    def size(self) -> Any:
        return size_of(axes.product(self.dims))

    @property
    def python_type(self) -> type:
        """The type that the program would see were it not traced."""
        if self.kind is Kind.PYTHON:
            return PYTHON_TYPES[self.dtype]
        return np.ndarray if self.kind is Kind.ARRAY else self.dtype.type

    def viewed(self, view: View, *, writeable: bool | None = True) -> Tracer:
        """Another view of the same storage. A view of a scalar gets a copy, as in NumPy."""
        storage = self.storage if self.kind is Kind.ARRAY else Storage(self.storage.read())
        return Tracer(storage, view, writeable=self.writeable and writeable)

    def is_writeable(self) -> bool:
        if self.writeable is None:
            raise TraceError(
                "This array is read-only on some paths only, or its elements overlap.",
                hint="Write to a `.copy()` of it.",
            )
        return self.writeable

    def store(self, value: ir.Value, only: ir.Value | None = None) -> None:
        """Overwrite the contents with a value of the same type; with `only`, where that holds."""
        if not self.is_writeable():
            raise ValueError("assignment destination is read-only")
        self.storage.write(self.map, value, only)

    @owned
    def concrete(self, purpose: str, hint: str = "") -> Any:
        """The real array or number, which must be known when compiling."""
        sizes = (int(require(ir.index(axes.length(dim)), purpose, hint)) for dim in self.dims)
        existing: Any = (*map(slice, sizes), ...)
        return self.host(require(self.value, purpose, hint)[existing])

    def host(self, array: np.ndarray) -> Any:
        """`array` as the kind of thing that this tracer stands for."""
        if self.kind is Kind.ARRAY:
            return array
        return array[()] if self.kind is Kind.SCALAR else array.item()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.python_type, name):
            raise AttributeError(f"{self.python_type.__name__!r} object has no attribute {name!r}")
        if name in PROPERTIES:
            return owned(PROPERTIES[name])(self)
        if name in METHODS:
            return functools.partial(owned(METHODS[name]), self)
        raise TraceError(
            f"`{self.python_type.__name__}.{name}` is not supported in compiled code.",
            hint="Use it outside the compiled function, on an argument or a result.",
        )

    def __repr__(self) -> str:
        return f"<traced {DTYPES[self.dtype]}{axes.describe(self.dims)}>"

    def __str__(self) -> str:
        return str(self.concrete("as text"))

    def __format__(self, spec: str) -> str:
        return format(self.concrete("as text"), spec)

    def __bool__(self) -> bool:
        hint = (
            "rlx compiles `if` and `while` in functions whose source it can read, but not in a "
            "generator that is kept for later. There use a loop, `np.where`, `rlx.cond` or "
            "`rlx.while_loop`."
        )
        return bool(self.concrete("as a plain Python condition", hint))

    def __index__(self) -> int:
        if kind(self.dtype) not in "biu" or self.ndim:
            name = self.python_type.__name__
            raise TypeError(f"{name!r} object cannot be interpreted as an integer")
        return int(self.concrete("as a size, an axis or an index into a Python container"))

    def __int__(self) -> int:
        return int(self.concrete("by code that needs a real `int`"))

    def __float__(self) -> float:
        return float(self.concrete("by code that needs a real `float`"))

    def __complex__(self) -> complex:
        return complex(self.concrete("by code that needs a real `complex`"))

    def __hash__(self) -> int:
        if self.kind is Kind.ARRAY:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self.concrete("as the key of a dict or a set", KEY_HINT))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        hint = "Call that code outside the compiled function, or write it with NumPy."
        return np.asarray(self.concrete("by code that needs a real array", hint), dtype)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return int(
            require(ir.index(axes.length(self.dims[0])), "as the length of a Python sequence")
        )

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError(f"{self.python_type.__name__!r} object is not iterable")
        return (self[i] if self.ndim > 1 else self._element(i) for i in range(len(self)))

    @owned
    def _element(self, i: int) -> Tracer:
        """`self[i]`, kept as a view of the contents, so that `np.array(list(x))` is one slice."""
        current()  # This raises if the tracer has leaked out of its function.
        return Tracer(Storage(self.storage.read()), self[i, ...].map, Kind.SCALAR)

    def __copy__(self) -> Any:
        return self.copy("K") if self.kind is Kind.ARRAY else self

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    __array_ufunc__, __array_function__ = _supplied("ufunc"), _supplied("function")
    __getitem__, __setitem__ = _supplied("getitem"), _supplied("setitem")
    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("sub")
    __mul__, __rmul__, __imul__ = _arithmetic("mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floordiv")
    __mod__, __rmod__, __imod__ = _arithmetic("mod")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("matmul")
    __and__, __rand__, __iand__ = _arithmetic("and")
    __or__, __ror__, __ior__ = _arithmetic("or")
    __xor__, __rxor__, __ixor__ = _arithmetic("xor")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("lshift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("rshift")
    __eq__, __ne__ = _supplied("operator", "eq"), _supplied("operator", "ne")
    __lt__, __le__ = _supplied("operator", "lt"), _supplied("operator", "le")
    __gt__, __ge__ = _supplied("operator", "gt"), _supplied("operator", "ge")
    __neg__, __pos__ = _supplied("operator", "neg"), _supplied("operator", "pos")
    __abs__, __invert__ = _supplied("operator", "abs"), _supplied("operator", "invert")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self


def new_array(value: ir.Value, dims: Dims | None = None, strides: Strides | str = "C") -> Tracer:
    """A new array. `dims` is needed only if it is ragged."""
    order = views.dense_strides(value.shape) if isinstance(strides, str) else strides
    dims = value.shape if dims is None else dims
    storage, view = Storage(value, dims=dims), views.whole(dims, order)
    storage.padded_strides = view.padded_strides
    return Tracer(storage, view)


def result(value: ir.Value, dims: Dims | None = None, strides: Strides | str = "C") -> Tracer:
    """What a computation returns: a new array, or a NumPy scalar if it has no axes."""
    tracer = new_array(value, dims, strides)
    tracer.kind = Kind.ARRAY if value.shape else Kind.SCALAR
    return tracer


def number(value: ir.Value | int) -> Any:
    """A Python number: a real one if its value is known, else a traced one."""
    if not isinstance(value, ir.Value):
        return value
    if (known := peek(value)) is not None:
        return known.item()
    return Tracer(Storage(value), views.whole((), ()), Kind.PYTHON)


def depends_on_data(x: Any) -> bool:
    """Whether `x` is a number that neither pinning scalars nor unrolling loops would make known."""
    if not isinstance(x, Tracer) or x.ndim or peek(x.value) is not None:
        return False
    return not inputs_of(x.value) <= current().trips | current().pinnable


def size_of(dim: Dim) -> Any:
    """An axis's size as the program sees it."""
    return number(dim.length) if isinstance(dim, Extent) else dim


#: A traced size that could be larger than this has, in effect, no bound.
_LARGEST_BOUND = (1 << 31) - 2


def as_dim(size: Any) -> Dim:
    """The axis for a size that the program gave. A traced size makes it ragged."""
    if isinstance(size, Extent):
        return size
    if isinstance(size, Tracer) and kind(size.dtype) in "iu" and not size.ndim:
        value = ir.astype(size.value, np.dtype(np.int64))
        high, guards = integers.bounds(value)[1], current().guards
        if (example := guards.example(value)) is not None and guards.hold(value >= 0):
            if high > _LARGEST_BOUND:
                guards.hold(value <= (high := room_for(example)))
            return axes.extent(value, high)
        if insist(value) is None:
            current().last_traced_size = now()
            if high <= _LARGEST_BOUND:
                return axes.extent(value, high)
            high = guessed_bound(value)
            return axes.extent(integers.clamp(value, 0, high), high)
    # `range` raises Python's own TypeError for what is not an integer.
    return size.__index__() if hasattr(size, "__index__") else range(size).stop


def supported_dtype(dtype: Any) -> np.dtype:
    native = np.dtype(dtype).newbyteorder("=") if not np.dtype(dtype).isnative else np.dtype(dtype)
    if native not in DTYPES:
        raise TraceError(
            f"Arrays of dtype {native} are not supported in compiled code.",
            hint="Use a bool, integer, floating or complex dtype of at most 64 bits a part.",
        )
    return np.dtype(native.name) if native.kind in "iu" else native


def lift(array: np.ndarray | np.generic) -> Tracer:
    """A real array or NumPy scalar as a constant of the graph."""
    dtype = supported_dtype(array.dtype)
    uniform = array.size > 1 and not any(array.strides)
    value = ir.constant(np.ravel(array)[0] if uniform else array, dtype)
    tracer = result(ir.broadcast_to(value, array.shape), strides=strides_of(array))
    if isinstance(array, np.ndarray):
        tracer.kind = Kind.ARRAY
    return tracer


def strides_of(array: np.ndarray | np.generic) -> Strides:
    if math.gcd(*array.strides, array.itemsize) != array.itemsize:
        return None
    return tuple(stride // array.itemsize for stride in array.strides)
