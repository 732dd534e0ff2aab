"""Arguments as a flat list of leaves, and a list of tokens that says all else about them.

The leaves are the arrays and numbers. A token is a tuple that starts with a tag, and holds what a
trace takes as fixed: an array's dtype and shape, a container's class and keys, a string's value.
The tokens are in prefix order, so that a `Builder` can put the arguments together again. They are
plain tuples, since they are made and compared on every call that has no matcher.
"""

from __future__ import annotations

import array
import types
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from rlx.errors import Error, TraceError, is_library_file
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.arrays.views import View
from rlx.trace.core import containers
from rlx.trace.core.containers import CONTAINERS, ByIdentity
from rlx.trace.core.handles import Handle, has_state
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.placeholders import Keyed, Unread, refuse_growing_list
from rlx.trace.core.state import Marker

Token = tuple[Any, ...]

#: Classes whose instances cannot change, and compare by what they are.
_ATOMS = {type(None), bool, str, bytes, type, types.ModuleType, np.ufunc, range, type(...), Marker}
_PLAIN = (np.ndarray, np.memmap)
_NUMBERS = {cls: ("number", cls) for cls in (int, float, complex)}
#: Buffers that would be compiled in as they are now, and then go stale.
_UNFOLLOWED = (array.array, bytearray, memoryview)


class Resident:
    """An array that lives on a device: all of a buffer, or a view of one."""

    __slots__ = ("buffer", "map", "writeable")
    buffer: Any
    map: View | None
    writeable: bool
    viewed: Callable[[View], Resident]
    read_only: Callable[[], Resident]
    #: Another library's array as one of these or as NumPy's. The layer that knows devices sets it.
    imported: ClassVar[Callable[[Any], Any]]


def is_user_function(x: Any) -> bool:
    """Whether `x` is a function to be rewritten. rlx's own modules opt in with `__traced__`."""
    if type(x) is not types.FunctionType:
        return False
    return not is_library_file(x.__code__.co_filename) or "__traced__" in x.__globals__


def holds_numbers(x: np.ndarray | np.generic) -> bool:
    """If not, it stays on the host: it has objects, text, dates, records or long doubles."""
    return x.dtype.char not in "OSUTMmgG" and x.dtype.names is None


def is_foreign(x: Any) -> bool:
    """Whether `x`, a leaf, is an array of some other library."""
    ours = np.generic | Resident | Tracer | Either | type
    is_array = hasattr(type(x), "__array__") and (
        isinstance(x, np.ndarray) or hasattr(type(x), "__dlpack__")
    )
    return is_array and not isinstance(x, ours) and type(x) not in _PLAIN


def borrowed(x: Any) -> Any:
    """A view of `x` as NumPy's array or as rlx's, if it is another library's; otherwise `x`."""
    if not is_foreign(x):
        return x
    # A plain view would silently lose a masked array's mask, a data frame's labels and the like.
    if isinstance(x, np.ndarray) or not hasattr(x, "__dlpack__"):
        raise TraceError(
            f"`{type(x).__module__}.{type(x).__name__}` is not supported in compiled code.",
            hint="Pass a plain array: `np.asarray(x)`.",
        )
    return Resident.imported(x)


class Flat:
    """Some values, taken apart.

    One trace serves two calls if their tokens are equal, and so are any numbers that it built in.
    """

    __slots__ = ("leaves", "objects", "open_functions", "seen", "sizes", "tokens")
    #: What the guards of a form for many sizes have measured.
    sizes: Any

    def __init__(self, *, open_functions: bool = True) -> None:
        """Without `open_functions`, a function is opaque, and its closure is not looked into."""
        self.tokens: list[Token] = []
        self.leaves: list[Any] = []
        #: The arrays and mutable containers, each once; a second occurrence refers back to these.
        self.objects: list[Any] = []
        #: By `id`, the position of each of those.
        self.seen: dict[int, int] = {}
        self.open_functions = open_functions

    def fork(self) -> Flat:
        """A copy to add to, which holds none of the tokens so far."""
        other = Flat()
        other.leaves, other.objects, other.seen = [*self.leaves], [*self.objects], {**self.seen}
        return other

    def remember(self, x: Any) -> None:
        self.seen[id(x)] = len(self.objects)
        self.objects.append(x)

    def _leaf(self, x: Any, token: Token) -> None:
        self.tokens.append(token)
        self.leaves.append(x)

    def add(self, *items: Any) -> None:
        """Whatever goes into a token here must be checked in `call_matchers` too."""
        tokens, leaves, objects, seen = self.tokens, self.leaves, self.objects, self.seen
        for x in items:
            cls = type(x)
            if cls in _ATOMS:
                tokens.append(("atom", x))
            elif cls in _NUMBERS:
                tokens.append(_NUMBERS[cls])
                leaves.append(x)
            elif (identity := id(x)) in seen:
                tokens.append(("again", seen[identity]))
            elif (cls is np.ndarray or cls is np.memmap) and holds_numbers(x):
                seen[identity] = len(objects)
                objects.append(x)
                leaves.append(x)
                tokens.append(("array", x.dtype, x.shape, x.strides, x.flags.writeable))
            elif isinstance(x, Resident):
                seen[identity] = position = len(objects)
                buffer, view = x.buffer, x.map
                first, outline = seen.setdefault(id(buffer), position), view and view.outline()
                objects.append(x)
                leaves.append(x)
                tokens.append(
                    (
                        "resident",
                        buffer.type,
                        outline,
                        first,
                        buffer.device,
                        x.writeable,
                        buffer.shared,
                    )
                )
                if view:  # Where a view starts can change between calls, as any number can.
                    self.add(tuple(view.numbers()))
            elif container := CONTAINERS.get(cls) or containers.container_of(x):
                if container.fill:
                    self.remember(x)
                description, children = container.split(x)
                tokens.append(("tree", cls, description, len(children)))
                self.add(*children)
            else:
                self._add_other(x)

    def _add_other(self, x: Any) -> None:
        if self.open_functions and is_user_function(x):
            cells = x.__closure__ or ()
            self.tokens.append(("function", x.__code__, ByIdentity(x.__globals__), len(cells)))
            self.add(*cells, x.__defaults__, x.__kwdefaults__, x.__dict__ or None)
            self.remember(x)
        elif isinstance(x, np.generic) and holds_numbers(x):
            self._leaf(x, ("scalar", x.dtype))
        elif isinstance(x, Tracer | Either):
            self.remember(x)
            self._leaf(x, ("traced",))
        elif isinstance(x, np.dtype | np.generic):
            self.tokens.append(("atom", x, type(x)))  # A dtype equals its name, and even None.
        elif type(x) is types.BuiltinMethodType and self._is_data(x.__self__):
            self.tokens.append(("tree", containers.Method, x.__name__, 1))
            self.add(x.__self__)
        elif isinstance(x, Keyed):  # A view of the keys or the values.
            refuse_growing_list(x)
        elif type(x) is Unread:
            x.need()
        elif isinstance(x, _UNFOLLOWED):
            self.add(np.asarray(memoryview(x).toreadonly()))
        elif isinstance(x, np.ndarray) and self.open_functions:
            self.tokens.append(("object", type(x)))
            self.remember(x)
        elif is_foreign(x):
            position = self.seen[id(x)] = len(self.objects)
            try:
                self.add(borrowed(x))
            except Error as error:
                error.culprit = x
                raise
            self.objects[position] = x  # Results that refer to it get the original, not the view.
        elif self._is_handled(x):
            self.tokens.append(("object", type(x)))
            self.remember(x)
        else:
            self.tokens.append(("opaque", ByIdentity(x)))

    def _is_handled(self, x: Any) -> bool:
        """Whether `x` is a caller's object of a library's, for which the trace gets a handle."""
        return self.open_functions and has_state(x) and not containers.is_user_class(type(x))

    def _is_data(self, x: Any) -> bool:
        return type(x) in _PLAIN or containers.is_mutable(x) or self._is_handled(x)


def flattened(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flat:
    """A call, without its hidden arguments."""
    flat = Flat()
    flat.add(function, tuple(kwargs), *args, *kwargs.values())
    return flat


class Builder:
    """Puts together again what a `Flat` took apart. Subclasses say what the leaves become."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects

    leaf: Callable[[Token], Any]
    function: Callable[[Token, list[Any]], Any]

    def place(self, view: Any, numbers: tuple[Any, ...]) -> None:
        """Give the copy of an `rlx.Array` that is a view its place in the buffer."""

    def tree(self, cls: type, description: Any, children: list[Any]) -> Any:
        return CONTAINERS[cls].make(cls, description, children)  # type: ignore[union-attr]

    def children(self, tokens: Iterator[Token], count: int) -> list[Any]:
        return [self.build(tokens) for _ in range(count)]

    def kept(self, made: Any) -> Any:
        """What stands for the next of the objects, which is a container about to be filled."""
        return made

    def filling(self, cls: type, children: list[Any]) -> list[Any]:
        """What a mutable container is filled with."""
        return children

    def build(self, tokens: Iterator[Token]) -> Any:
        token = next(tokens)
        tag = token[0]
        if tag == "tree":
            _, cls, description, count = token
            container = CONTAINERS[cls]
            assert container
            if container.fill is None:
                return self.tree(cls, description, self.children(tokens, count))
            self.objects.append(kept := self.kept(made := container.make(cls, description, ())))
            container.fill(made, description, self.filling(cls, self.children(tokens, count)))
            return kept
        if tag in ("number", "scalar"):
            return self.leaf(token)
        if tag == "atom":
            return token[1]
        if tag == "opaque":
            return token[1].thing
        if tag == "again":
            return self.objects[token[1]]
        if tag == "object":
            made = Handle(token[1], position=len(self.objects))
        elif tag == "function":
            made = self.function(token, [self.build(tokens) for _ in range(token[3] + 3)])
        else:
            made = self.leaf(token)
        self.objects.append(made)
        if tag == "resident" and token[2]:
            self.place(made, self.build(tokens))
        return made
