"""Straight-line code that flattens a call, if that would give a certain list of tokens.

It is several times quicker than making the tokens and comparing them. It may decline a call that
would match, but never accepts one that would not. No text of the user's goes into its source.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from rlx.trace.core.containers import CONTAINERS
from rlx.trace.core.handles import Handle
from rlx.trace.core.state import UNBOUND
from rlx.trace.host.arguments import Flat, Resident, Token, holds_numbers
from rlx.trace.host.captures import Root
from rlx.trace.host.lookups import Lookups, names_in
from rlx.trace.host.loose_tokens import LOOSE_TAGS, columns_of, fits, is_loose, takes_plain_arrays
from rlx.trace.host.traps import is_trapping, numpy_settings
from rlx.trace.program import Program

#: From a function, its positional arguments and the others. The result has no tokens.
Recogniser = Callable[[Any, tuple[Any, ...], dict[str, Any]], Flat | None]


def recogniser(visible: Sequence[Token], program: Program) -> Recogniser:
    """For calls that have the tokens `visible`, and hidden arguments as `program` had them."""
    code = _Code()
    code.require(f"not {code.name(is_trapping)}({code.name(numpy_settings)}())")
    code.unpack("function, tuple(kwargs), *args, *kwargs.values()", iter(visible))
    code.look_up(program.lookups)
    hidden = iter(program.hidden)
    for root in program.roots:  # One may be an attribute of an earlier one.
        code.unpack(f"{code.read(root)},", hidden, 1)
    if is_loose([*visible, *program.hidden]):  # What has a loose token may be of any kind.
        code.by_kind = {None: [*dict.fromkeys(code.objects)]}
    for alike in (*code.by_kind.values(), [*code.buffers.values()]):
        code.require_distinct(alike)
    code.lines += [
        f"flat = {code.name(object.__new__)}({code.name(Flat)})",
        f"flat.leaves, flat.objects = [{', '.join(code.leaves)}], [{', '.join(code.objects)}]",
    ]
    if program.sizes:
        code.lines.append(f"flat.sizes = {code.name(program.sizes.measure)}(flat.leaves)")
        code.require("flat.sizes")
    code.lines.append("return flat")
    # Unpacking the wrong number of items is a ValueError, and so is reading an empty cell.
    lines = ["def recognise(function, args, kwargs):", " try:", *(f"  {x}" for x in code.lines)]
    exec("\n".join([*lines, " except (KeyError, ValueError): return"]), code.constants)
    return code.constants.pop("recognise")


def _is_fixed(owner: Any) -> bool:
    """An instance's `__dict__` can be replaced. That of a class or a module cannot."""
    return type(owner) is dict or isinstance(owner, type | types.ModuleType)


class _Code:
    """Each case of `match` mirrors one of `Flat.add`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        #: The variables that hold the leaves and the objects, and the buffer of each resident one.
        self.leaves: list[str] = []
        self.objects: list[str] = []
        self.buffers: dict[int, str] = {}
        #: The objects again, in groups. Two that have matched different kinds cannot be one.
        self.by_kind: dict[Hashable, list[str]] = {}

    def name(self, thing: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = thing
        return name

    def require(self, *tests: str) -> None:
        self.lines.append(f"if not ({' and '.join(tests)}): return")

    def require_distinct(self, variables: list[str]) -> None:
        if len(variables) == 2:
            self.require(" is not ".join(variables))
        elif len(variables) > 2:
            self.require(f"len({{{', '.join(f'id({x})' for x in variables)}}}) == {len(variables)}")

    def add_object(self, x: str, kind: Hashable) -> None:
        self.objects.append(x)
        self.by_kind.setdefault(kind, []).append(x)

    def has(self, x: str, **attributes: Any) -> Iterator[str]:
        return (f"{x}.{name} == {self.name(value)}" for name, value in attributes.items())

    def read(self, root: Root) -> str:
        """An expression for `root.read()`."""
        if root.name is None:
            return self.name(root.owner)
        if isinstance(root.owner, Handle):
            return f"{self.name(root.read_from)}({self.objects[root.owner.position or 0]})"
        if type(root.owner) is dict or isinstance(root.owner, type):
            return f"{self.names_in(root.owner)}.get({self.name(root.name)}, {self.name(UNBOUND)})"
        return f"{self.name(root.read)}()"

    def names_in(self, owner: Any) -> str:
        return self.name(names_in(owner)) if _is_fixed(owner) else f"{self.name(owner)}.__dict__"

    def look_up(self, lookups: Lookups) -> None:
        """Mirrors `Lookups.still_hold`."""
        name = self.name
        for owner, expected in lookups.names.values():
            names = self.names_in(owner)
            if missing := frozenset(key for key, x in expected.items() if x is UNBOUND):
                keys = name(names_in(owner).keys()) if _is_fixed(owner) else f"{names}.keys()"
                self.require(f"{keys}.isdisjoint({name(missing)})")
            for key, x in expected.items():
                if x is not UNBOUND:
                    self.require(f"{names}[{name(key)}] is {name(x)}")
        for question, subject, answer in lookups.answers.values():
            self.require(f"{name(question)}({name(subject)}) == {name(answer)}")

    def unpack(self, items: str, tokens: Iterator[Token], count: int | None = None) -> None:
        """Match each of `items`: `count` of them, or as many as there are tokens for."""
        line, names = len(self.lines), list[str]()
        self.lines.append("")
        while len(names) != count and (token := next(tokens, None)):
            names.append(f"x{line}_{len(names)}")
            self.match(names[-1], token, tokens)
        self.lines[line] = f"[{', '.join(names)}] = {items}"

    def match(self, x: str, token: Token, tokens: Iterator[Token]) -> None:
        name = self.name
        match token:
            case "atom", value, *_:
                same = f"type({x}) is {name(type(value))} and {x} == {name(value)}"
                self.require(f"{x} is {name(value)} or {same}")
            case "opaque", opaque:
                self.require(f"{x} is {name(opaque.thing)}")
            case "object", cls:
                self.require(f"type({x}) is {name(cls)}")
                if cls in (np.ndarray, np.memmap):  # One that holds numbers is no mere object.
                    self.require(f"not {name(holds_numbers)}({x})")
                self.add_object(x, cls)
            case "again", position:
                self.require(f"{x} is {self.objects[position]}")
            case "number", cls:
                self.require(f"type({x}) is {name(cls)}")
            case "scalar", dtype:
                self.require(f"isinstance({x}, {name(np.generic)})", *self.has(x, dtype=dtype))
            case "array", dtype, shape, strides, writeable:
                facts = self.has(x, shape=shape, dtype=dtype, strides=strides)
                flags = self.has(f"{x}.flags", writeable=writeable)
                self.require(f"type({x}) is {name(np.ndarray)}", *facts, *flags)
                self.add_object(x, (dtype, shape))
            case "resident", type_, None, first, device, writeable, shared:
                self.require(f"isinstance({x}, {name(Resident)})", f"{x}.map is None")
                self.lines.append(f"{x}b = {x}.buffer")
                facts = self.has(f"{x}b", type=type_, device=device, shared=shared)
                self.require(*facts, *self.has(x, writeable=writeable))
                if self.buffers.setdefault(first, f"{x}b") != f"{x}b":
                    self.require(f"{x}b is {self.buffers[first]}")
                self.add_object(x, Resident)
            case "packed", _, shapes:
                self.require(f"({x}c := {name(columns_of)}({name(token)}, {x}))")
                self.objects += f"{x}c.items", x
                self.leaves += (f"{x}c.arrays[{i}]" for i in range(len(shapes)))
            case tag, *_ if tag in LOOSE_TAGS:
                self.require(f"{self._plainly_fits(x, token)} or {name(fits)}({name(token)}, {x})")
                if tag == "ragged resident":
                    self.buffers[len(self.objects)] = f"{x}.buffer"
                self.objects += [x] * (2 if tag == "unread" else 1)
                self.leaves += [x] * (tag != "unread")
            case "function", code, namespace, cells:
                parts = (
                    f"{x}.__code__ is {name(code)}",
                    f"{x}.__globals__ is {name(namespace.thing)}",
                )
                self.require(f"type({x}) is {name(types.FunctionType)}", *parts)
                self.unpack(f"{x}.__closure__ or ()", tokens, cells)
                self.unpack(
                    f"{x}.__defaults__, {x}.__kwdefaults__, {x}.__dict__ or None", tokens, 3
                )
                self.add_object(x, code)
            case "tree", cls, description, count:
                self.require(f"type({x}) is {name(cls)}")
                self._container(x, cls, description, count, tokens)
            case _:  # A view on a device is always declined. Its numbers follow in a tuple.
                self.lines.append("return")
                self.objects.append(x)
                self.unpack("()", tokens, 1)
        if token[0] in ("number", "scalar", "array", "resident"):
            self.leaves.append(x)

    def _plainly_fits(self, x: str, token: Token) -> str:
        """A quicker test for a loose token, which takes only arrays in C order with no padding."""
        if not takes_plain_arrays(token):
            return "False"
        _, dtype, shape, place, writeable = token
        if token[0] == "ragged":
            tests = [f"type({x}) is {self.name(np.ndarray)}", f"(flags := {x}.flags).c_contiguous"]
            tests += self.has("flags", writeable=writeable)
        else:
            tests = [f"isinstance({x}, {self.name(Resident)})", f"{x}.map is None"]
            tests += self.has(f"{x}.buffer", device=place.device, shared=False)
            tests += self.has(x, writeable=writeable)
            x = f"{x}.buffer.type"
        tests += [f"{x}.dtype is {self.name(dtype)}", f"len(shape := {x}.shape) == {len(shape)}"]
        tests += (f"shape[{i}]" + f" == {size}" * bool(size) for i, size in enumerate(shape))
        return " and ".join(tests)

    def _container(
        self, x: str, cls: type, description: Any, count: int, tokens: Iterator[Token]
    ) -> None:
        if CONTAINERS[cls].fill:  # type: ignore[union-attr]
            self.add_object(x, cls)
        if cls in (list, tuple):
            self.unpack(x, tokens, count)
        elif cls is types.CellType and count:
            self.unpack(f"{x}.cell_contents,", tokens, count)
        else:
            self.lines.append(f"fixed, children = {self.name(CONTAINERS)}[type({x})].split({x})")
            self.require(f"(fixed,) == {self.name((description,))}")
            self.unpack("children", tokens, count)
