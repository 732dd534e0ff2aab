"""The containers that rlx looks inside: how each is taken apart and put together.

Tuples, lists, dicts and instances of the user's classes are containers. Each splits into a hashable
*description*, such as a dict's keys, and its *children*. Nested containers form a *tree*, and
whatever else is in a tree is a *leaf*.
"""

from __future__ import annotations

import argparse
import collections
import enum
import functools
import gc
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from rlx.errors import TraceError, is_library_file
from rlx.trace.core import coverage
from rlx.trace.core.placeholders import Tail, refuse_growing_list
from rlx.trace.core.state import UNBOUND, current, is_tracing

Split = tuple[Hashable, Sequence[Any]]

#: `Py_TPFLAGS_IMMUTABLETYPE`, which no class that is written in Python has.
_IMMUTABLE_TYPE = 1 << 8
#: An exception with this attribute stands for one that a host call raised, which is its value.
REAL_ERROR = "_rlx_real"
_BUILTIN_CLASSES = {dict, collections.OrderedDict, list, set, collections.deque}


class Container(NamedTuple):
    #: Gives the description and the children.
    split: Callable[[Any], Split]
    #: Makes one from the class, the description and the children. A mutable one is made empty and
    #: then filled, so that it can hold itself.
    make: Callable[[Any, Any, Sequence[Any]], Any]
    #: Replaces the contents of a mutable container.
    fill: Callable[[Any, Any, Sequence[Any]], None] | None = None

    def build(self, cls: type, description: Hashable, children: Sequence[Any]) -> Any:
        made = self.make(cls, description, children)
        if self.fill:
            self.fill(made, description, children)
        return current().made(made) if self.fill and is_tracing() else made


class ByIdentity:
    """Any object, compared by identity."""

    __slots__ = ("thing",)

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.thing is self.thing


class Text:
    """A string that holds run-time values: `render(*parts)`, once the host has them."""

    __slots__ = ("parts", "render")

    def __init__(self, render: Callable[..., str], *parts: Any) -> None:
        self.render, self.parts = render, parts

    def __add__(self, other: Any) -> Text:
        return Text(str.__add__, self, other)

    def __radd__(self, other: Any) -> Text:
        return Text(str.__add__, other, self)

    def _refuse(self, *args: Any) -> NoReturn:
        raise TraceError(
            "This text holds values that are not known until the function runs.",
            hint="Such text can be printed, raised or returned. Work on it outside the function.",
        )

    __str__ = __format__ = __eq__ = __hash__ = __len__ = __iter__ = __getitem__ = _refuse
    __int__ = __float__ = __contains__ = __mod__ = __mul__ = __rmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse


class Method:
    """The key in `CONTAINERS` for bound built-in methods, such as `matrix.dot` or `table.get`.

    Their real class will not do, as plain functions such as `len` have it too.
    """


@functools.cache
def is_library_module(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None)
    return is_library_file(path) if path else name.partition(".")[0] in sys.stdlib_module_names


def is_user_class(cls: type) -> bool:
    if cls.__module__ == "builtins":  # So is that of a class from `exec(text, {})`.
        return not cls.__flags__ & _IMMUTABLE_TYPE and cls is not ExceptionGroup
    return not is_library_module(cls.__module__)


def is_user_namespace(x: Any) -> bool:
    """Whether `x` is a class or a module of the user's."""
    if isinstance(x, types.ModuleType):
        return not is_library_module(x.__name__)
    return isinstance(x, type) and is_user_class(x)


def is_labelled_array(cls: type) -> bool:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return hasattr(cls, "__array__") and not packages.isdisjoint(("pandas", "xarray"))


def refuse_array_like(x: Any) -> None:
    """Call before using `x` as an array. NumPy would ask a user's class what that means."""
    if hasattr(cls := type(x), "__array__") and container_of(x) and is_user_class(cls):
        raise TraceError(
            f"`{cls.__module__}.{cls.__name__}` is not supported as an array in compiled code.",
            hint="Use the array that it holds, or pass `np.asarray(x)`.",
        )


def builtin_class(x: Any) -> Any:
    """Whose methods to fill a container with. A subclass's own would do their work twice."""
    return next(base for base in type(x).__mro__ if base in _BUILTIN_CLASSES)


def _split_dict(x: dict[Any, Any]) -> Split:
    """Strings and ints as keys are the description. Other keys are children, like the values."""
    x = dict.copy(x)  # One step, in which no other thread can add a key.
    keys = tuple(x)
    if {str, int}.issuperset(map(type, keys)):
        return keys, list(x.values())
    return None, [part for item in x.items() for part in item]


def _fill_dict(x: dict[Any, Any], keys: Any, children: Sequence[Any]) -> None:
    keys, values = (children[::2], children[1::2]) if keys is None else (keys, children)
    # Clear it only if the keys differ, since that would derail a loop that is running over it.
    if builtin_class(x).__len__(x) and list(map(id, x)) != list(map(id, keys)):
        builtin_class(x).clear(x)
    if type(x) in (dict, collections.defaultdict, collections.Counter):
        return dict.update(x, zip(keys, values))
    store = builtin_class(x).__setitem__
    for key, value in zip(keys, values):
        store(x, key, value)


def _fill_sequence(x: Any, _: Any, children: Sequence[Any]) -> None:
    (cls := builtin_class(x)).clear(x)
    (cls.update if cls is set else cls.extend)(x, children)


def _split_defaultdict(x: Any) -> Split:
    keys, children = _split_dict(x)
    return keys, [x.default_factory, *children]


def _fill_defaultdict(x: Any, keys: Any, children: Sequence[Any]) -> None:
    x.default_factory = children[0]
    _fill_dict(x, keys, children[1:])


def _split_cell(cell: types.CellType) -> Split:
    try:
        return None, [cell.cell_contents]
    except ValueError:
        return None, []


def _fill_cell(cell: types.CellType, _: Any, children: Sequence[Any]) -> None:
    cell.cell_contents = children[0] if children else None
    if not children:
        del cell.cell_contents


def _attributes(pairs: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Leave out the attributes that the path taken did not set, though another path would have."""
    return [(name, value) for name, value in pairs if value is not UNBOUND]


def _make_exception(cls: Any, _: Any, children: Sequence[Any]) -> BaseException:
    if isinstance(real := children[1].get(REAL_ERROR), BaseException):
        return real
    error = cls.__new__(cls, *children[0])
    error.args = children[0]
    vars(error).update(_attributes(children[1].items()))
    return error


def _empty(cls: Any, description: Any, children: Any) -> Any:
    return cls.__new__(cls)


def by_attributes(cls: type) -> Container:
    slots = [
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.endswith("__")
    ]

    def split(x: Any) -> Split:
        state = {name: getattr(x, name) for name in slots if hasattr(x, name)}
        state.update(getattr(x, "__dict__", ()))
        return tuple(state), list(state.values())

    def fill(x: Any, names: Any, children: Sequence[Any]) -> None:
        (state := getattr(x, "__dict__", {})).clear()
        for name, child in zip(names, children):
            if child is UNBOUND:
                continue
            if name in slots:
                object.__setattr__(x, name, child)
            else:
                state[name] = child

    return Container(split, lambda cls, *_: object.__new__(cls), fill)


_DICT = Container(_split_dict, _empty, _fill_dict)
_SEQUENCE = Container(lambda x: (None, list(x)), _empty, _fill_sequence)
_TUPLE = Container(lambda x: (None, x), lambda cls, _, children: tuple.__new__(cls, children))
#: Its description keeps two with different numbers of arguments apart where paths meet.
_EXCEPTION = Container(lambda x: (len(x.args), [x.args, vars(x)]), _make_exception)

#: By exact class. `container_of` adds the classes that it meets, with None for a leaf.
CONTAINERS: dict[type, Container | None] = {
    tuple: _TUPLE,
    **dict.fromkeys((list, set), _SEQUENCE),
    **dict.fromkeys((dict, collections.OrderedDict, collections.Counter), _DICT),
    collections.defaultdict: Container(_split_defaultdict, _empty, _fill_defaultdict),
    collections.deque: Container(
        lambda x: (x.maxlen, list(x)), lambda cls, limit, _: cls((), limit), _fill_sequence
    ),
    slice: Container(lambda x: (None, [x.start, x.stop, x.step]), lambda cls, _, ends: cls(*ends)),
    types.CellType: Container(_split_cell, _empty, _fill_cell),
    types.SimpleNamespace: by_attributes(types.SimpleNamespace)._replace(make=_empty),
    **{
        x: by_attributes(x)
        for x in (argparse.Namespace, collections.ChainMap, collections.UserDict)
    },
    types.MappingProxyType: Container(
        lambda x: (None, gc.get_referents(x)), lambda cls, _, parts: cls(*parts)
    ),
    types.MethodType: Container(
        lambda x: (None, [x.__func__, x.__self__]), lambda cls, _, parts: cls(*parts)
    ),
    Method: Container(
        lambda x: (x.__name__, [x.__self__]), lambda _, name, parts: getattr(parts[0], name)
    ),
    functools.partial: Container(
        lambda x: (None, [x.func, x.args, x.keywords]), lambda cls, _, p: cls(p[0], *p[1], **p[2])
    ),
    Tail: Container(
        lambda x: (x.format, [x.count, x.head, *x.stacks]),
        lambda cls, format, parts: cls(format, *parts),
    ),
    Text: Container(lambda x: (x.render, x.parts), lambda cls, render, parts: cls(render, *parts)),
}


def _with_attributes(base: Container) -> Container:
    """A user's subclass of dict or list, which may have attributes as well as items."""

    def split(x: Any) -> Split:
        description, children = base.split(x)
        state = getattr(x, "__dict__", {})
        if state is x:  # After `self.__dict__ = self`, its items are its attributes.
            return (description, None), children
        return (description, tuple(state)), [*state.values(), *children]

    def fill(x: Any, description: Any, children: Sequence[Any]) -> None:
        assert base.fill
        if description[1] is None:
            object.__setattr__(x, "__dict__", x)
        names = description[1] or ()
        base.fill(x, description[0], children[len(names) :])
        getattr(x, "__dict__", {}).update(_attributes(zip(names, children)))

    return Container(split, _empty, fill)


#: Each gives the container for some further classes, and None for all others.
CLASSIFIERS: list[Callable[[type], Container | None]] = []


def _classify(cls: type) -> Container | None:
    coverage.load_family(str(cls.__module__))
    if cls in CONTAINERS:
        return CONTAINERS[cls]
    if found := next(filter(None, (classify(cls) for classify in CLASSIFIERS)), None):
        return found
    if issubclass(cls, BaseException):
        return _EXCEPTION
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _TUPLE
    if not is_user_class(cls) or issubclass(cls, enum.Enum) or hasattr(cls, "__del__"):
        return None
    if is_labelled_array(cls):
        return None
    if issubclass(cls, dict | list):
        return _with_attributes(_DICT if issubclass(cls, dict) else _SEQUENCE)
    try:
        object.__new__(cls)  # This fails if a base in C keeps state outside the attributes.
    except TypeError:
        return None
    return by_attributes(cls)


def container_of(x: Any) -> Container | None:
    """How to take `x` apart, or None if it is a leaf."""
    cls = type(x)
    if cls not in CONTAINERS:
        CONTAINERS[cls] = _classify(cls)
    return CONTAINERS[cls]


def is_mutable(x: Any) -> bool:
    container = container_of(x)
    return container is not None and container.fill is not None


def zip_children(tree: Any, *others: Any) -> list[tuple[Any, ...]]:
    """The matching children of containers of one structure. Lists match tuples; dicts go by key."""
    container = container_of(tree)
    if container is None:
        raise ValueError(f"{tree!r:.80} is not a container")
    description, children = container.split(tree)
    columns = []
    for other in others:
        if isinstance(tree, dict) and isinstance(other, dict) and tree.keys() == other.keys():
            other = container.build(type(tree), description, children) | other
        alike = isinstance(other, (list, tuple) if isinstance(tree, list | tuple) else type(tree))
        found, column = container.split(other) if alike else (container, ())
        if found != description or len(column) != len(children):
            raise ValueError(f"The trees differ in structure: {tree!r:.80} and {other!r:.80}")
        columns.append(column)
    return list(zip(children, *columns))


def map_tree(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the matching leaves of trees of one structure. None has no leaves."""
    return _mapped(function, {}, tree, *others)


def _mapped(function: Callable[..., Any], above: dict[int, Any], tree: Any, *others: Any) -> Any:
    """`above` has the copies of the mutable containers around `tree`, for a cycle to lead to."""
    if (container := container_of(tree)) is None:
        return None if tree is None else function(tree, *others)
    if id(tree) in above:
        return above[id(tree)]
    refuse_growing_list(tree)
    cls, description, rows = type(tree), container.split(tree)[0], zip_children(tree, *others)
    if container.fill is None:
        return container.make(cls, description, [_mapped(function, above, *row) for row in rows])
    made = container.make(cls, description, ())
    above = above | {id(tree): made}
    container.fill(made, description, [_mapped(function, above, *row) for row in rows])
    return current().made(made) if is_tracing() else made


def nodes(tree: Any, ancestors: tuple[int, ...] = ()) -> Iterator[Any]:
    """The tree and all that is in it, containers before their children."""
    yield tree
    if (container := container_of(tree)) and id(tree) not in ancestors:
        for child in container.split(tree)[1]:
            yield from nodes(child, (*ancestors, id(tree)))


def reachable(roots: Iterable[Any], stop: Callable[[Any], bool] | None = None) -> list[Any]:
    """`roots` and all that is in them, each once, but not what is in one at which to `stop`."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        if id(x := pending.pop()) not in found:
            found[id(x)] = x
            if (container := container_of(x)) and not (stop and stop(x)):
                pending += container.split(x)[1]
    return list(found.values())


def leaves(tree: Any) -> list[Any]:
    return [x for x in nodes(tree) if x is not None and container_of(x) is None]


def map_data(function: Callable[[Any], Any], x: Any) -> Any:
    """Apply `function` inside the tuples, lists, dicts and slices in which libraries take data."""
    container = container_of(x) if isinstance(x, tuple | list | dict | slice) else None
    if container is None:
        return function(x)
    description, children = container.split(x)
    return container.build(type(x), description, [map_data(function, c) for c in children])
