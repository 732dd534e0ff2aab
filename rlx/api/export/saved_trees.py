"""Trees as JSON, with holes for a graph's values: a saved function's arguments, results and text.

None, booleans, integers and strings stand for themselves. Anything else is a list that starts with
a tag. Reading one imports nothing, and calls only the functions that are listed here.
"""

from __future__ import annotations

import builtins
import collections
import functools
import operator
import string
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.errors import DeviceError, Error, Source, TraceError
from rlx.ir import ops, serial
from rlx.ir.builder import current_scope
from rlx.ir.types import DTYPES
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Kind, Tracer, new_array
from rlx.trace.core import containers
from rlx.trace.core.containers import Text
from rlx.trace.core.guesses import Miss
from rlx.trace.core.placeholders import Keyed, Tail
from rlx.trace.core.state import current, is_tracing
from rlx.trace.flow import branches
from rlx.trace.host.arguments import Builder, Token
from rlx.trace.host.recipes import Fixed, Hole
from rlx.trace.host.results import OneOf, TreeTemplate
from rlx.trace.python import text
from rlx.trace.world.running import HostCall

HOLES = {"array": Kind.ARRAY, "scalar": Kind.SCALAR, "number": Kind.PYTHON}
CONTAINERS = ("tuple", "list", "dict", "object", "error")

_KNOWN_CLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        *(tuple, list, dict, collections.OrderedDict, types.SimpleNamespace),
        *(Error, TraceError, DeviceError, np.linalg.LinAlgError),
        *(x for x in vars(builtins).values() if isinstance(x, type) and BaseException in x.__mro__),
    )
}


def _refuse_lookups(pattern: str) -> str:
    """Through attributes, a format string reaches objects that do more than print."""
    for _, name, spec, _ in string.Formatter().parse(pattern):
        if name and not {".", "["}.isdisjoint(name):
            raise Error(f"The format field `{{{name}}}` cannot be saved.", hint="Use an f-string.")
        if spec:
            _refuse_lookups(spec)
    return pattern


_RENDERERS: dict[str, Callable[..., str]] = {
    "concatenate": text.concatenated,
    "field": text.field,
    "fill": lambda pattern, /, *args, **kwargs: _refuse_lookups(pattern).format(*args, **kwargs),
    "format": format,
    "join": str.join,
    "percent": operator.mod,
    "repr": repr,
    "str": str,
}
_RENDERER_NAMES = {render: name for name, render in _RENDERERS.items()} | {str.format: "fill"}


class Parts(NamedTuple):
    """A container taken apart."""

    tag: str
    #: The name of its class. An exception that is not built in also lists the bases that are.
    names: list[str]
    #: The keys of a dict, or the names of fields.
    keys: list[Any] | None
    items: list[Any]


def parts_of(x: Any) -> Parts | None:
    cls, names = type(x), [type(x).__name__]
    if isinstance(x, BaseException):
        bases = [base for base in cls.__mro__ if _KNOWN_CLASSES.get(base.__name__) is base]
        names += [] if cls in bases else [base.__name__ for base in bases]
        return Parts("error", names, ["args", *vars(x)], [x.args, *vars(x).values()])
    if cls in (dict, collections.OrderedDict):
        return Parts("dict", names, list(x), list(x.values()))
    if cls in (tuple, list):
        return Parts(names[0], names, None, list(x))
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return Parts("tuple", names, list(x._fields), list(x))
    ordinary = containers.is_user_class(cls) and not isinstance(x, dict | list | tuple)
    if (ordinary or cls is types.SimpleNamespace) and containers.container_of(x):
        state: Any = object.__getstate__(x) or {}
        state = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state
        return Parts("object", names, list(state), list(state.values()))
    return None


def has_identity(x: Any) -> bool:
    """Whether `x` is an array or a container that can change, rather than just a value."""
    if isinstance(x, Tracer):
        return x.kind is Kind.ARRAY
    return (parts := parts_of(x)) is not None and parts.tag in ("list", "dict", "object")


def shallow_copy(x: Any) -> Any:
    parts = parts_of(x)
    assert parts, "an argument has been described"
    return _assembled(type(x), parts)


def _assembled(cls: Any, parts: Parts) -> Any:
    if parts.tag == "tuple":
        return tuple.__new__(cls, parts.items)
    if parts.tag == "list":
        made: Any = list(parts.items)
    elif parts.tag == "dict":
        made = cls(zip(parts.keys or (), parts.items))
    else:
        own = parts.tag == "object" and cls is not types.SimpleNamespace
        made = object.__new__(cls) if own else cls.__new__(cls)
        for name, item in zip(parts.keys or (), parts.items):
            object.__setattr__(made, name, item)
    return current().made(made) if is_tracing() else made


@functools.cache
def _stand_in(tag: str, name: str, bases: tuple[str, ...], fields: tuple[str, ...]) -> type:
    """A class in place of one that is not here, with its name but none of its methods."""
    if tag == "tuple":
        return collections.namedtuple(name, fields, module="<saved>")

    def show(x: Any) -> str:
        return f"{name}({', '.join(f'{key}={item!r}' for key, item in vars(x).items())})"

    body = {"__module__": "<saved>"} | ({"__repr__": show} if tag == "object" else {})
    return type(name, tuple(_KNOWN_CLASSES[base] for base in bases), body)


def describe(x: Any, special: Callable[[Any], Any] = lambda x: None) -> Any:
    """The outline of a tree. `special` may give that of any part, or else None."""
    cls = type(x)
    if x is None or cls in (bool, int, str):
        return x
    if (found := special(x)) is not None:
        return found
    if cls in (float, complex):
        return [cls.__name__, repr(x)]
    if isinstance(x, np.ndarray | np.generic) and x.dtype in DTYPES:
        shape = list(x.shape) if isinstance(x, np.ndarray) else None
        return ["numpy", DTYPES[x.dtype], shape, x.tobytes().hex()]
    if cls is Hole:
        return [next(tag for tag in HOLES if HOLES[tag] is x.kind), x.position, list(x.lengths)]
    if cls is Text:
        return _describe_text(x, special)
    if cls is Source:
        return None
    if x is sys.stdout or x is sys.stderr:
        return ["stdout" if x is sys.stdout else "stderr"]
    return _describe_container(x, special)


def _describe_container(x: Any, special: Callable[[Any], Any]) -> Any:
    if (parts := parts_of(x)) is None:
        raise _unsavable(x)
    if (
        parts.tag == "error"
        and parts.names[1:]
        and (cls := type(x)).__str__ is not _plain_str(parts)
    ):
        raise Error(
            f"`{cls.__name__}` cannot be saved, as it makes its message with its own `__str__`.",
            hint="Raise an exception whose argument is the message.",
        )
    keys = parts.keys and [describe(key) for key in parts.keys]
    return [parts.tag, parts.names, keys, [describe(item, special) for item in parts.items]]


def _plain_str(error: Parts) -> Any:
    return _stand_in("error", error.names[0], tuple(error.names[1:]), ()).__str__


def _describe_text(x: Text, special: Callable[[Any], Any]) -> Any:
    if x.render is str.__add__:
        x = Text(text.Calling(text.concatenated), x.parts, {})
    if not isinstance(x.render, text.Calling):
        what = "The text of a caught error cannot be saved if it holds run-time values."
        raise Error(what, hint="Print or raise a message of your own.")
    if x.render.render is str.format:
        _refuse_lookups(x.parts[0][0])
    return ["text", _RENDERER_NAMES[x.render.render], *(describe(p, special) for p in x.parts)]


def _unsavable(x: Any) -> Error:
    if isinstance(x, Tail):
        what = "A list whose length depends on the data cannot be saved."
        return Error(what, hint="Turn it into an array with `np.array`.")
    if isinstance(x, Keyed):
        what = "A dict whose keys depend on the data cannot be saved."
        return Error(what, hint="Turn its keys and its values into arrays.")
    name = getattr(x, "__name__", None)
    return Error(
        f"`{name}` cannot be saved." if name else f"A `{type(x).__name__}` cannot be saved.",
        hint="A saved function takes, returns, prints and raises arrays, numbers, strings and "
        "None, in tuples, lists, dicts and plain objects. Bind other arguments beforehand, with "
        "`functools.partial`.",
    )


class Outcome(TreeTemplate):
    """What a saved function hands back, in which one container may be in several places."""

    has_identities = True


class _Argument(NamedTuple):
    number: int


class _WithHoles(Builder):
    def __init__(self, template: TreeTemplate, known: int) -> None:
        self.objects, self.recipes = list(map(_Argument, range(known))), iter(template.recipes)

    def leaf(self, token: Token) -> Any:
        recipe = next(self.recipes)
        return recipe.value if isinstance(recipe, Fixed) else recipe


def describe_template(template: TreeTemplate, known: int = 0) -> Any:
    """The outline of a template that has no `arguments`, and this many `known` objects."""

    builder = _WithHoles(template, known)
    tree = builder.build(iter(template.tokens))
    positions = {id(x): i for i, x in enumerate(builder.objects) if has_identity(x)}
    repeated = {token[1] for token in template.tokens if token[0] == "again"}
    seen: set[int] = set()

    def special(x: Any) -> Any:
        if isinstance(x, OneOf):
            options = [[key, describe_template(option, known)] for key, option in x.options.items()]
            return ["choice", x.selector, options]
        if isinstance(x, _Argument):
            return ["argument", x.number]
        if not template.has_identities or (position := positions.get(id(x))) is None:
            return None
        if position in seen:
            return ["again", position]
        outline = _describe_container(x, special)
        seen.add(position)
        if type(x) in template.doubtful:
            identity = template.identities[position]
            fixed = identity.value if isinstance(identity, Fixed) else identity
            outline = ["identity", describe(fixed), outline]
        return ["first", position, outline] if position in repeated else outline

    return describe(tree, special)


def describe_maker(make: Callable[..., Any], count: int) -> Any:
    """The outline of what is printed or raised, which `make` makes of `count` values."""
    if isinstance(make, Outline):
        return make.data
    if isinstance(make, TreeTemplate):
        return describe_template(make)
    # One of rlx's own errors, which can only put the values into its message.
    error = make(*(f"\0{i}\0" for i in range(count)))
    if isinstance(error, Miss):  # A file cannot be traced again, so there is nothing to learn.
        return describe(Error(error.what, hint=error.hint, where=error.where))
    if count:
        pieces = error.args[0].split("\0")
        pieces[1::2] = (
            Text(text.Calling(format), (Hole(Kind.SCALAR, int(i)),), {}) for i in pieces[1::2]
        )
        error.args = (Text(text.Calling(text.concatenated), tuple(pieces), {}),)
    return describe(error)


class Reader:
    """Makes trees of outlines, on the host."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values
        #: The arrays and mutable containers among the arguments, and the classes met there.
        self.arguments: list[Any] = []
        self.classes: dict[tuple[str, str], type] = {}

    def read(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        match data:
            case ["float" | "complex" as tag, digits]:
                return float(digits) if tag == "float" else complex(digits)
            case ["numpy", dtype, shape, digits]:
                type = serial.decode_type(dtype, shape or [])
                array = np.frombuffer(bytearray.fromhex(digits), type.dtype).reshape(type.shape)
                return array[()] if shape is None else array
            case ["stdout" | "stderr" as tag]:
                return getattr(sys, tag)
            case ["argument", number]:
                return self.arguments[number]
            case ["choice", selector, options]:
                return self.choice(self.values[selector], options)
            case ["text", name, args, kwargs]:
                return self.text(text.Calling(_RENDERERS[name]), self.read(args), self.read(kwargs))
            case [tag, position, lengths] if tag in HOLES:
                return self.hole(Hole(HOLES[tag], position, tuple(lengths)))
            case [tag, names, keys, items] if tag in CONTAINERS:
                keys = keys and list(map(self.read, keys))
                parts = Parts(tag, names, keys, list(map(self.read, items)))
                return _assembled(self._class(parts), parts)
        raise Error(f"The saved function is malformed: {data!r:.60} is not an outline.")

    def _class(self, parts: Parts) -> type:
        name, *bases = parts.names
        if found := self.classes.get((parts.tag, name)):
            return found
        named_tuple = parts.tag == "tuple" and parts.keys is not None
        known = name == "SimpleNamespace" if parts.tag == "object" else not (bases or named_tuple)
        fields = tuple(parts.keys or ()) if named_tuple else ()
        return _KNOWN_CLASSES[name] if known else _stand_in(parts.tag, name, tuple(bases), fields)

    def hole(self, hole: Hole) -> Any:
        return hole(self.values, ())

    def choice(self, selector: Any, options: list[Any]) -> Any:
        return self.read(dict(options).get(int(selector), options[0][1]))

    def text(self, render: text.Calling, args: Any, kwargs: Any) -> Any:
        return render(args, kwargs)


class TracingReader(Reader):
    """Makes trees of tracers, of the values of a graph."""

    def __init__(self) -> None:
        super().__init__(())
        self._tracers: dict[tuple[Hole, ir.Scope], Any] = {}
        #: By its number, each container that occurs again in the outline or the option being read.
        self._firsts: dict[int, Any] = {}
        #: By class, the identities in the file, each with an object whose own stands for it here.
        self._identities = collections.defaultdict[type, list[tuple[ir.Value, Any]]](list)
        self.identified: list[Any] = []

    def read(self, data: Any) -> Any:
        match data:
            case ["first", number, outline]:
                self._firsts[number] = made = self.read(outline)
                return made
            case ["again", number]:
                return self._firsts[number]
            case ["identity", identity, outline]:
                return self._identified(self.read(outline), identity)
        return super().read(data)

    def note_argument(self, number: int, identity: int) -> None:
        """Call for each argument that a result may be, with its identity in the file."""
        self.identified.append(x := self.arguments[number])
        self._identities[type(x)].append((ir.index(identity), x))

    def _identified(self, made: Any, identity: Any) -> Any:
        """`made` is a copy, as what a branch gives is. Only a run can tell of what."""
        trace, earlier = current(), self._identities[type(made)]
        callers = [x for x in self.identified if type(x) is type(made)]
        trace.doubles[id(made)] = (made, *callers)
        if kept := trace.identities:
            saved = self.values[identity[1]] if isinstance(identity, list) else ir.index(identity)
            own = kept.of(marker := trace.made([]))
            for other, x in reversed(earlier):
                own = ir.select(ops.equal(saved, other), kept.of(x), own)
            kept.give(made, own)
            earlier.append((saved, marker))
        return made

    def _option(self, data: Any) -> Any:
        """Each option numbers its own containers."""
        outer, self._firsts = self._firsts, {}
        try:
            return self.read(data)
        finally:
            self._firsts = outer

    def hole(self, hole: Hole) -> Any:
        """A hole that occurs twice is one array."""
        if (key := (hole, current_scope())) not in self._tracers:
            value = self.values[hole.position]
            dims: list[axes.Dim] = list(value.shape)
            for axis, i in enumerate(hole.lengths):
                if i is not None:  # This call's arguments may bound it more tightly.
                    dims[axis] = axes.extent(self.values[i], value.shape[axis])
                    value = ir.slice_axis(value, axis, 0, axes.bound(dims[axis]))
            self._tracers[key] = new_array(value, tuple(dims))
            self._tracers[key].kind = hole.kind
        return self._tracers[key]

    def choice(self, selector: Any, options: list[Any]) -> Any:
        (key, first), *rest = options
        if not rest:
            return self._option(first)
        chosen = ops.equal(selector, serial.checked(key, int))
        return branches.branch(
            chosen, lambda: self._option(first), lambda: self.choice(selector, rest)
        )

    def text(self, render: text.Calling, args: Any, kwargs: Any) -> Any:
        return Text(render, args, kwargs)


@dataclass(frozen=True, eq=False)
class Outline:
    """Makes what a loaded function prints or raises, of run-time values."""

    data: Any

    def __call__(self, *values: Any) -> Any:
        return Reader(values).read(self.data)


def describe_print(call: HostCall) -> Any:
    """The outline of its positional arguments and of its keywords."""
    if isinstance(call.template, Outline):
        return call.template.data
    *_, items = describe_template(call.template)
    split = len(items) - len(call.keywords)
    args = ["tuple", ["tuple"], None, items[1:split]]
    return ["tuple", ["tuple"], None, [args, ["dict", ["dict"], [*call.keywords], items[split:]]]]


def loaded_print(data: Any) -> HostCall:
    def invoke(function: Any, given: Any, _: Any) -> None:
        print(*given[0], **given[1])

    outline = Outline(data)
    return HostCall(
        "print", outline, lambda values: (None, *outline(*values)), invoke, print
    ).settle()
