"""All that a traced function can see of the world outside: arguments, globals, closures, classes.

The function works on copies, in which every array is a tracer. Whatever it reads beyond its
arguments is recorded as a hidden argument, and whatever it changes is replayed after each call.
"""

from __future__ import annotations

import builtins
import itertools
import operator
import sys
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx import generators, ir
from rlx.errors import Source, TraceError
from rlx.ir.builder import leak_error
from rlx.trace.arrays import views
from rlx.trace.arrays.dims import Extent
from rlx.trace.arrays.storage import Storage
from rlx.trace.arrays.tracer import (
    PYTHON_DTYPES,
    Kind,
    Tracer,
    new_array,
    strides_of,
    supported_dtype,
)
from rlx.trace.core import containers
from rlx.trace.core.handles import HANDLE, Handle, has_state
from rlx.trace.core.state import UNBOUND, NeedsValues, Trace
from rlx.trace.host import edits, unrewritten
from rlx.trace.host.arguments import Builder, Flat, Token, is_user_function
from rlx.trace.host.lookups import Lookups
from rlx.trace.syntax.expressions import HOOKS
from rlx.trace.syntax.source import is_from_dataclass, nested_code
from rlx.trace.syntax.statements import rewritten

#: A smaller int is not the `id` of an array or a container.
_LEAST_ADDRESS = 1 << 24
#: The name under which the address of a random generator is a hidden argument.
ADDRESS = "<address>"
#: The built-ins that would give code without source a wrong answer for a traced value.
_STOOD_IN_FOR = (isinstance, type, print)
_bases = operator.attrgetter("__mro__")


class Root(NamedTuple):
    """Where a hidden argument is read from: a name in a module, a class or an object.

    With no name, it is a function itself, whose closure and defaults may change between calls.
    """

    owner: Any
    name: str | None

    @property
    def is_attribute(self) -> bool:
        """Whether it is of an object that a host call could change."""
        owner = self.owner
        is_object = type(owner) is Handle or (type(owner) is not dict and has_state(owner))
        return bool(self.name) and is_object

    def real_owner(self, objects: Sequence[Any]) -> Any:
        """A handle stands for one of a call's `objects`."""
        owner = self.owner
        return objects[owner.position or 0] if type(owner) is Handle else owner

    def read(self, objects: Sequence[Any] = ()) -> Any:
        return self.read_from(self.real_owner(objects))

    def read_from(self, owner: Any) -> Any:
        if (name := self.name) is None:
            return owner
        if name == ADDRESS:
            return HANDLE.type(generators.address_of(owner))
        if type(owner) is dict:
            return owner.get(name, UNBOUND)
        return (
            vars(owner).get(name, UNBOUND)
            if isinstance(owner, type)
            else getattr(owner, name, UNBOUND)
        )

    def write(self, value: Any) -> None:
        assert self.name
        if type(self.owner) is dict:
            self.owner[self.name] = value
        else:
            setattr(self.owner, self.name, value)


class Namespace(dict[str, Any]):
    """The copy of a module's globals, or of a class's attributes. It is filled in as it is read."""

    def __init__(self, outside: Outside, owner: Any) -> None:
        self.outside, self.owner = outside, owner
        if type(owner) is dict:  # Python looks these up without asking `__missing__`.
            self.update(
                {
                    k: owner[k]
                    for k in ("__name__", "__package__", "__spec__", "__builtins__", "__traced__")
                    if k in owner
                }
            )
            self[HOOKS] = outside.hooks

    def __missing__(self, name: str) -> Any:
        outside = self.outside
        if (value := outside.read(Root(self.owner, name))) is not UNBOUND:
            self[name] = value
            return value
        if type(self.owner) is dict:  # Python tries the built-ins next.
            builtin = outside.lookups.find(builtins, name)
            needs_stand_in = sys._getframe(1).f_code in outside.unrewritten
            if needs_stand_in and any(builtin is x for x in _STOOD_IN_FOR):
                return outside.stand_ins[builtin]
        raise KeyError(name)


class Outside(Builder):
    """Makes the copies, and remembers where each came from.

    Leaves are numbered in the order in which they are met. Each becomes an input or a constant.
    """

    def __init__(
        self,
        trace: Trace,
        hooks: types.ModuleType,
        stand_ins: Mapping[Any, Callable[..., Any]],
        traced: Collection[int],
        pinned: set[int],
    ) -> None:
        """`hooks` and `stand_ins` are for the copies of functions to find among their globals.

        A Python number is a constant, unless its leaf is among the `traced`. A NumPy scalar is an
        input, unless its leaf is among the `pinned`.
        """
        super().__init__([])
        self.trace, self.traced, self.pinned = trace, traced, pinned
        self.hooks, self.stand_ins = hooks, stand_ins
        #: All that has been admitted, and how many of its leaves have been copied.
        self.flat, self.count = Flat(), 0
        self.roots: list[Root] = []
        self.lookups = Lookups()
        #: The user's code that could not be rewritten, and so runs as it is.
        self.unrewritten: set[types.CodeType] = set()
        #: By its rewritten form, the code of each function that has been copied.
        self.originals: dict[types.CodeType, types.CodeType] = {}
        #: Which leaf each input of the graph is, and the value of each leaf that is a constant.
        self.feeds: dict[ir.Value, int] = {}
        self.constants: dict[int, Any] = {}
        #: For an argument's storage: the array's position among the objects, and its graph input.
        self.arguments: dict[Storage, int] = {}
        self.inputs: dict[Storage, ir.Value] = {}
        #: For the storage of an argument that is padded: the inputs that are its lengths.
        self.ragged: dict[Storage, set[ir.Value]] = {}
        #: By label, each argument's tokens and constants, to say later why a call did not match.
        self.summary: dict[str, Any] = {}
        #: These describe the argument that is being admitted.
        self.label, self.is_param = "", False
        #: By `id`: objects that get attributes on some paths only, with those names in order.
        self.reordered: dict[int, tuple[Any, list[str]]] = {}
        #: Where the function first called `id`. It gets a copy's, which must not outlive the call.
        self.took_id: Source | None = None
        self._copies: dict[tuple[int, str | None], Any] = {}
        self._namespaces: dict[int, Namespace] = {}
        #: The copies of mutable containers as they came in, by their position among the objects.
        self._entered: dict[int, edits.Saved] = {}
        #: By `id`, the position of each of those.
        self.positions: dict[int, int] = {}
        self._opaque: set[int] = set()
        self._labels: dict[str, int] = {}

    def admit(self, x: Any, label: str, *, is_param: bool = False) -> Any:
        """The copy of `x`. Its inputs are named after `label`."""
        tokens, objects = len(self.flat.tokens), len(self.objects)
        self.flat.add(x)
        self.label, self.is_param = label, is_param
        added = self.flat.tokens[tokens:]
        self._opaque |= {id(token[1].thing) for token in added if token[0] == "opaque"}
        constants = len(self.constants)
        copy = self.build(iter(added))
        self.summary[label] = added, [*itertools.islice(self.constants.values(), constants, None)]
        for position, thing in enumerate(self.objects[objects:], objects):
            if containers.is_mutable(thing):
                self._entered[position], self.positions[id(thing)] = edits.save(thing), position
        return copy

    def read(self, root: Root) -> Any:
        """The copy of a hidden argument, which is made the first time."""
        key = id(root.owner), root.name
        if key not in self._copies:
            self.roots.append(root)
            value = root.read(self.flat.objects)
            self._copies[key] = self.admit(value, root.name or root.owner.__name__)
        return self._copies[key]

    def has_read(self, root: Root) -> bool:
        return (id(root.owner), root.name) in self._copies

    def namespace(self, owner: Any) -> Namespace:
        if id(owner) not in self._namespaces:
            self._namespaces[id(owner)] = Namespace(self, owner)
        return self._namespaces[id(owner)]

    def leaf_of(self, dim: Extent) -> int | None:
        """The leaf that holds a length, if the host knows that before the run."""
        return None

    def need_lengths(self, storage: Storage) -> None:
        """Start again, if this is the storage of a padded argument, with its lengths fixed."""
        if storage in self.ragged:
            raise NeedsValues(self.ragged[storage])

    def is_opaque(self, x: Any) -> bool:
        """Whether `x` is the caller's own object, of which no copy could be made."""
        return id(x) in self._opaque

    def note_opaque(self, x: Any) -> None:
        """For an object that was found in a library's module, as `os.environ` is."""
        self._opaque.add(id(x))

    def expose(self, *things: Any) -> None:
        """A library that is given a class or a module may read any of its attributes."""
        for x in filter(containers.is_user_namespace, things):
            for owner in x.__mro__ if isinstance(x, type) else [x]:
                if containers.is_user_namespace(owner) and not self.trace.birth(owner):
                    self.lookups.find_all(owner)

    def converted(self, function: Any) -> Any:
        """The copy of a user's function. Anything else is left as it is."""
        real = is_user_function(function) and not isinstance(function.__globals__, Namespace)
        return self.read(Root(function, None)) if real else function

    def followed(self, copy: Any) -> Any:
        """What to call for the copy of a function."""
        if copy.__code__ not in self.unrewritten:
            return copy
        return lambda *args, **kwargs: unrewritten.run(copy, *args, **kwargs)

    def class_attribute(self, cls: type, name: str, after: type | None = None) -> Any:
        """The attribute as a user's class defines it, before any descriptor is applied.

        As for `super`, the search may start `after` one of the bases.
        """
        bases = cls.__mro__
        if containers.is_user_class(cls) and not self.trace.birth(cls):
            self.lookups.ask(_bases, cls)
        for base in bases[bases.index(after) + 1 :] if after else bases:
            is_users, is_new = containers.is_user_class(base), self.trace.birth(base)
            if name in vars(base) or name in self._namespaces.get(id(base), ()):
                if not is_users:
                    break
                return vars(base)[name] if is_new else self.namespace(base)[name]
            if is_users and not is_new:
                self.lookups.find(base, name)
        return UNBOUND

    def copies(self) -> list[Any]:
        """The copies of all the arrays and mutable containers, and of the hidden arguments."""
        return [*self.objects, *self._copies.values()]

    def has_rebound(self, owner: Any, name: str) -> bool:
        copy = self._copies.get((id(owner), name), UNBOUND)
        return id(owner) in self._namespaces and self.namespace(owner).get(name, copy) is not copy

    def has_changed(self, original: Any) -> bool:
        """Whether the function has changed its copy of an array or a container."""
        if (position := self.flat.seen.get(id(original))) is None:
            return False
        if isinstance(copy := self.objects[position], Tracer):
            return copy.storage.read() is not self.inputs[copy.storage]
        return position in self._entered and bool(edits.between(copy, self._entered[position]))

    def changes(self) -> tuple[list[edits.Edit], dict[int, Any]]:
        """The edits that were made to containers, and the roots that were rebound."""
        entered = self._entered.items()
        changed = [x for i, before in entered for x in edits.between(self.objects[i], before)]
        rebound = {
            position: self.namespace(owner)[name]
            for position, (owner, name) in enumerate(self.roots)
            if name and self.has_rebound(owner, name)
        }
        if self.took_id:
            self._refuse_addresses([self.flat.leaves, self.flat.objects, changed, rebound])
        return changed, rebound

    def _refuse_addresses(self, lasting: list[Any]) -> None:
        """Refuse if anything that outlasts the call holds an int that could be an `id`."""
        things = containers.reachable([lasting, self.objects])
        things += [key for x in things if isinstance(x, dict) for key in x]
        if any(type(x) is int and x >= _LEAST_ADDRESS for x in things):
            raise TraceError(
                "An `id` that is taken in compiled code means nothing outside that call.",
                hint="Use a name or a position as the key.",
                where=self.took_id,
            )

    def _input(self, type: ir.Type) -> ir.Value:
        uses = self._labels[self.label] = self._labels.get(self.label, -1) + 1
        name = f"{self.label}.{uses}" if uses else self.label
        value = self.trace.scope.input(type, name, ir.Param if self.is_param else ir.Input)
        self.feeds[value] = self.count - 1
        return value

    def leaf(self, token: Token) -> Any:
        position, x = self.count, self.flat.leaves[self.count]
        self.count += 1
        if token[0] == "traced":
            raise leak_error()
        if token[0] in ("array", "resident"):
            return self._array(x, token)
        python = token[0] == "number"
        if position in self.pinned or (python and (position not in self.traced or abs(x) >= 2**63)):
            self.constants[position] = x
            return x
        value = self._input(ir.Type(PYTHON_DTYPES[type(x)] if python else supported_dtype(x.dtype)))
        self.trace.pinnable.add(value)
        return self._old(
            Tracer(Storage(value), views.whole((), ()), Kind.PYTHON if python else Kind.SCALAR)
        )

    def _array(self, x: Any, token: Token) -> Tracer:
        if isinstance(x, np.ndarray):
            array = new_array(
                self._input(ir.Type(supported_dtype(x.dtype), x.shape)), None, strides_of(x)
            )
            array.writeable = x.flags.writeable
        elif token[3] < len(self.objects):  # An earlier `rlx.Array` has the same buffer.
            storage = self.objects[token[3]].storage
            shape = storage.type.shape
            view = x.map or views.whole(shape, views.dense_strides(shape))
            return self._old(Tracer(storage, view, writeable=x.writeable))
        else:
            array = new_array(self._input(x.buffer.type))
            array.map, array.writeable = x.map or array.map, x.writeable
        self.arguments[array.storage] = len(self.objects)
        self.inputs[array.storage] = array.storage.read()
        return self._old(array)

    def place(self, view: Tracer, numbers: tuple[Any, ...]) -> None:
        view.map = view.map.filled(x.value if isinstance(x, Tracer) else x for x in numbers)

    @staticmethod
    def _old(tracer: Tracer) -> Tracer:
        """Date an argument before every region, even if it is a hidden one first read in one."""
        tracer.born = tracer.storage.born = 0
        return tracer

    def function(self, token: Token, parts: list[Any]) -> Any:
        """The copy of a function: rewritten code, over copies of its closure and globals."""
        _, code, scope, _ = token
        *cells, defaults, keyword_defaults, attributes = parts
        named = dict(zip(code.co_freevars, cells))
        new = rewritten(code, scope.thing)
        self.originals[new] = code
        # What `dataclasses` and `namedtuple` generate touches nothing but its arguments.
        if new is code and not (is_from_dataclass(code) or "_tuple_new" in code.co_names):
            self.unrewritten.update(nested_code(code))
        closure = tuple(named.get(name) or types.CellType() for name in new.co_freevars)
        function = types.FunctionType(new, self.namespace(scope.thing), None, defaults, closure)
        function.__kwdefaults__ = keyword_defaults
        function.__dict__ = attributes or {}
        return function
