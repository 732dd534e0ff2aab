"""Where paths meet: one description of the program's state that fits what each path left.

A `Snapshot` describes the state at the end of one path through a branch or a loop body. It starts
from *roots*, the places that were written, and splits what they hold in two:

- The IR values, such as an array's contents. Each is in a *slot*, which is named by its `Path`.
- All that is fixed when compiling: types, shapes, structure, and what shares memory. That is a
  `StateLayout`, which has a `Form` for each root.

The layouts of two paths *unify* into one that fits both. The slots in which they differ become the
results of an If or the carries of a While, and `rebuilding.py` makes Python values of those.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import ops
from rlx.ir.builder import current_scope
from rlx.ir.types import kind
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import views
from rlx.trace.arrays.dims import Extent
from rlx.trace.arrays.storage import Doubt, Link, Storage, oldest_first, with_hubs
from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.arrays.views import View
from rlx.trace.core import containers, members
from rlx.trace.core.containers import ByIdentity
from rlx.trace.core.known import peek
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.placeholders import Tail
from rlx.trace.core.python_state import DEAD
from rlx.trace.core.state import Marker, current
from rlx.trace.flow.signatures import (
    ArraySignature,
    ContentsSignature,
    ScalarSignature,
    Signature,
    TreeSignature,
    ValueSignature,
    signature_of,
)

#: Where something lies in the state: a root, then a signature and a child's position by turns.
Path = tuple[Hashable, ...]
#: The things that a value may be. More than one make an `Either`, and none means that it is dead.
Form = dict[Signature, "Option"]
#: What an array may be a view of, and that view's outline. It is a storage from before the region,
#: or a new array that comes earlier in the snapshot.
Alias = tuple[Storage | Path, View]

#: If more variables than this may hold one new array, they become twins. Each pair needs a link.
_MOST_LINKED = 4
NEWER = Marker("a container that was made in the region")


@dataclass(frozen=True)
class Option:
    """All that is known about a value beyond its signature."""

    #: The object from before the region that it is on every path.
    same: ByIdentity | None = None
    #: Where this very array or container first occurs in the snapshot, if all paths agree on that.
    first: Path | None = None
    children: tuple[Form, ...] = ()
    #: The older containers that it may be.
    origins: frozenset[ByIdentity] = frozenset()
    #: The arrays that it may be a view of, as an ordered set.
    aliases: dict[Alias, None] = field(default_factory=dict)
    #: Whether on some path it is a view of none of those.
    fresh: bool = False
    strides: views.Strides = None
    writeable: bool | None = True

    def unify(self, other: Option) -> Option:
        return Option(
            self.same if self.same == other.same else None,
            self.first if self.first == other.first else None,
            tuple(map(_unify_forms, self.children, other.children)),
            self.origins | other.origins,
            self.aliases | other.aliases,
            self.fresh or other.fresh,
            self.strides if self.strides == other.strides else None,
            self.writeable if self.writeable == other.writeable else None,
        )


def _unify_forms(a: Form, b: Form) -> Form:
    return (
        a | b | {signature: a[signature].unify(b[signature]) for signature in a if signature in b}
    )


@dataclass(frozen=True)
class StateLayout:
    """What is fixed about the state when compiling, on one path or on several."""

    forms: dict[Hashable, Form]
    #: The slot's value, if every path has the same one from outside the region. Else its type.
    slots: dict[Path, ir.Value | ir.Type | Doubt]
    #: Pairs that share memory on some path, and whether they then are one and the same array.
    pairs: dict[tuple[Path, Path | Storage], bool]

    def unify(self, other: StateLayout) -> StateLayout:
        forms = self.forms | other.forms
        forms |= {
            key: _unify_forms(form, other.forms.get(key, {})) for key, form in self.forms.items()
        }
        slots = self.slots | other.slots
        for path, a in self.slots.items():
            b = slots[path]
            if isinstance(a, Doubt):
                slots[path] = a
            elif a is not b and not isinstance(b, Doubt):
                slots[path] = a.type if isinstance(a, ir.Value) else a
        pairs = {pair: same and other.pairs.get(pair, True) for pair, same in self.pairs.items()}
        return StateLayout(forms, slots, other.pairs | pairs)

    def without(self, root: Hashable) -> StateLayout:
        """For the last root, as no other refers to it."""

        def is_kept(*paths: Path | Storage) -> bool:
            return all(isinstance(x, Storage) or x[0] is not root for x in paths)

        return StateLayout(
            {key: form for key, form in self.forms.items() if key is not root},
            {path: slot for path, slot in self.slots.items() if is_kept(path)},
            {pair: same for pair, same in self.pairs.items() if is_kept(*pair)},
        )

    def offer_merged_containers(self) -> None:
        """Call before the state is rebuilt, as this may start the branch or the loop again."""
        options = [x for form in self.forms.values() for x in form.values()]
        for option in options:
            options += (x for form in option.children for x in form.values())
            if len(option.origins) > 1:
                members.Pool.before_merging([x.thing for x in option.origins])

    @property
    def varying(self) -> dict[Path, ir.Type]:
        """The slots that an If must return, or a While carry."""
        return {path: slot for path, slot in self.slots.items() if isinstance(slot, ir.Type)}


def _key_of(x: Any, start: int) -> Signature:
    """What `x` must share with another to be merged with it, in a region that began at `start`."""
    trace = current()
    is_apart = id(x) in trace.kept_apart and trace.birth(x) < start
    return ByIdentity(x) if is_apart else signature_of(x)


def _rekeyed(x: Either, start: int) -> Either:
    """`x` with its options keyed anew, as a container among them may have changed its signature."""
    selector, options = x.selector, dict[Signature, Any]()
    for old, option in x.options.items():
        is_apart = isinstance(old, ByIdentity) and id(old.thing) in current().kept_apart
        key = _key_of(option, start) if is_apart or isinstance(old, TreeSignature) else old
        if key != old:
            while isinstance(key, TreeSignature) and (key in options or key in x.options):
                key = key._replace(size=(key.size,))  # Any key that is not taken.
            holds = ops.equal(x.selector, current().label(old))
            selector = ir.select(holds, current().label(key), selector)
        options[key] = option
    return Either(selector, options, x.merged)


def _settled(scalar: ir.Value) -> ir.Value:
    return scalar if (known := peek(scalar)) is None else ir.constant(known)


def is_python_constant(key: ScalarSignature, value: ir.Value) -> bool:
    return key.kind is Kind.PYTHON and kind(key.dtype) in "if" and isinstance(value, ir.Constant)


class Snapshot:
    """`roots` as they are now, for a region that began at the time `start`."""

    def __init__(self, roots: Mapping[Any, Any], start: int, *, inside: bool = True) -> None:
        """`inside` is False for the state before a loop, none of whose values is the region's."""
        self.start = start
        self.values: dict[Path, ir.Value | Doubt] = {}
        self._firsts: dict[Hashable, Path] = {}
        #: Where each newer storage, or the `id` of each newer container, is held.
        self._holders: dict[Storage | int, list[Path]] = {}
        #: For each newer storage, the arrays that are all of it, and on what condition each is.
        self._wholes: dict[Storage, list[tuple[Path, ir.Value]]] = {}
        self._ancestors: set[int] = set()
        self._dims: dict[Path, axes.Dims] = {}
        #: Where a known Python int or float lies.
        self._constants: dict[Path, ir.Value] = {}
        forms = {key: self._describe(x, (key,)) for key, x in roots.items()}
        scope = current_scope() if inside else self
        slots = {
            path: x.type if isinstance(x, ir.Value) and x.scope is scope else x
            for path, x in self.values.items()
        }
        self.layout = StateLayout(
            forms, slots, dict(sorted(self._pairs(), key=lambda pair: not pair[1]))
        )

    def outputs(self, layout: StateLayout) -> list[ir.Value]:
        """This path's values for the varying slots; zeros where it has no use for one.

        A Python constant also fills the slots of the floats that it may meet, for `Either.merged`.
        """

        def spare(path: Path, type: ir.Type) -> ir.Value:
            is_float = isinstance(path[-1], np.dtype) and kind(type.dtype) == "f"
            known = self._constants.get(path[:-1]) if is_float else None
            if known:
                return ir.constant(ir.uniform(known), type.dtype)
            is_stack = type.size > 2 and any(getattr(x, "cls", None) is Tail for x in path)
            return ir.unspecified(type) if is_stack else ir.zeros(type)

        found: Any = self.values
        values = {
            path: found.get(path) or spare(path, type) for path, type in layout.varying.items()
        }
        return [axes.without_padding(x, self._dims.get(path, ())) for path, x in values.items()]

    def _pairs(self) -> Iterator[tuple[tuple[Path, Path | Storage], bool]]:
        """The entries of `StateLayout.pairs`."""
        for held, paths in self._holders.items():
            same = isinstance(held, Storage) and len(self._wholes.get(held, ())) == len(paths)
            yield from ((pair, same) for pair in itertools.combinations(paths, 2))
            for twin in held.twins if isinstance(held, Storage) else ():
                others: list[Any] = (
                    [twin] if twin.born < self.start else self._holders.get(twin, [])
                )
                yield from ((pair, False) for pair in itertools.product(paths, others))

    def _put(self, path: Path, value: ir.Value | int | Doubt) -> None:
        if isinstance(value, ir.Value) and not value.shape:
            value = _settled(value)
        self.values[path] = ir.index(value) if isinstance(value, int) else value

    def _describe(self, x: Any, path: Path) -> Form:
        if x is DEAD:
            return {}
        if isinstance(x, Either):
            x = _rekeyed(x, self.start)
            self._put(path, x.selector)
            self._put_scalars(x.options, path, x)
            return {
                key: self._option(option, key, (*path, key)) for key, option in x.options.items()
            }
        signature = ByIdentity(x) if id(x) in self._ancestors else _key_of(x, self.start)
        self._put(path, current().label(signature))
        if isinstance(signature, ScalarSignature):
            self._put_scalars({signature: x}, path, None)
        return {signature: self._option(x, signature, (*path, signature))}

    def _put_scalars(self, options: Mapping[Signature, Any], path: Path, x: Either | None) -> None:
        """Scalars of one dtype share a slot, so `0.0` and an `np.float64` are one number."""
        values = {
            key: _settled(y.value if isinstance(y, Tracer) else ir.constant(y, key.dtype))
            for key, y in options.items()
            if isinstance(key, ScalarSignature)
        }
        constants = {key: y for key, y in values.items() if is_python_constant(key, y)}
        if len(constants) == 1:
            (self._constants[path],) = constants.values()
        for key, value in values.items():
            if (slot := (*path, key.dtype)) in self.values:
                continue
            if x is not None and x.merged and x.merged.dtype == key.dtype:
                value = x.merged
            elif x is not None:
                takes_constants = kind(key.dtype) == "f"
                for other, y in values.items():
                    if other.dtype == key.dtype or (other in constants and takes_constants):
                        holds = ops.equal(x.selector, current().label(other))
                        value = ir.select(holds, _settled(ir.astype(y, key.dtype)), value)
            self._put(slot, value)

    def _option(self, x: Any, signature: Signature, path: Path) -> Option:
        match signature:
            case ValueSignature():
                self._put(path, x.latest() if isinstance(x, Storage) else x)
                self._dims[path] = x.dims if isinstance(x, Storage) else ()
            case ContentsSignature():
                return Option(children=self._children(x.children, path))
            case TreeSignature():
                return self._tree(x, path)
            case ArraySignature():
                return self._array(x, path)
        return Option()

    def _children(self, children: Any, path: Path) -> tuple[Form, ...]:
        return tuple(self._describe(child, (*path, i)) for i, child in enumerate(children))

    def _tree(self, x: Any, path: Path) -> Option:
        trace, container = current(), containers.container_of(x)
        assert container
        self._ancestors.add(id(x))
        children = self._children(container.split(x)[1], path)
        self._ancestors.remove(id(x))
        for pool in members.pools_of(x):
            pool.outlive(self.start)
        if container.fill is None:
            return Option(children=children)
        if trace.identities:
            self._put((*path, "identity"), trace.identities.of(x))
        first = self._firsts.setdefault(id(x), path)
        if trace.birth(x) < self.start:
            return Option(ByIdentity(x), first, children, frozenset([ByIdentity(x)]))
        doubles = trace.doubles.get(id(x), ())
        newer = {id(y) for y in (x, *doubles) if trace.birth(y) >= self.start}
        for identity in newer:
            self._holders.setdefault(identity, []).append(path)
        # Each pass over a loop's body makes other newer ones. Naming them would never settle.
        origins = frozenset(ByIdentity(NEWER if id(y) in newer else y) for y in doubles)
        return Option(None, first, children, origins)

    def _array(self, x: Tracer, path: Path) -> Option:
        """Its slots are its contents, its ragged lengths, which alias it is, and where in that."""
        contents = x.storage.latest()
        self._put(path, contents if isinstance(contents, Doubt) else x.map.read(contents))
        self._dims[path] = x.dims
        for axis, dim in enumerate(x.dims):
            if isinstance(dim, Extent):
                self._put((*path, axis), dim.length)
        which: ir.Value = current().label(None)
        numbers: dict[Alias, list[Any]] = {}
        sources = self._sources(ir.TRUE, x.storage, x.map, path)
        for holds, hub, view in sorted(sources, key=lambda source: isinstance(source[1], Storage)):
            alias = hub, view.outline()
            which = ir.select(holds, current().label(alias), which)
            numbers[alias] = [
                ir.select(holds, ir.index(new), ir.index(old))
                for new, old in zip(view.numbers(), numbers.get(alias) or view.numbers())
            ]
        self._put((*path, "which"), which)
        for alias, values in numbers.items():
            for position, value in enumerate(values):
                self._put((*path, alias, position), value)
        return Option(
            same=ByIdentity(x) if x.born < self.start else None,
            first=self._firsts.setdefault((x.storage, x.map), path),
            aliases=dict.fromkeys(numbers),
            fresh=any(s.own and s.born > self.start for s in with_hubs(x.storage)),
            strides=x.map.strides,
            # What the paths merge into would not pass a write on to a library's own array.
            writeable=None
            if x.storage.born > self.start and None in x.storage.on_write
            else x.writeable,
        )

    def _sources(
        self, when: ir.Value, first: Storage, seen: View, path: Path
    ) -> Iterator[tuple[ir.Value, Storage | Path, View]]:
        """Each thing that a view of a storage may be a view of: on what condition, and how."""
        # There may be exponentially many chains of links to one hub, so they are merged on the way.
        reached: dict[Storage, dict[View, ir.Value]] = {first: {seen: when}}
        for storage in reversed(oldest_first(first)):
            for view, holds in reached.get(storage, {}).items():
                if storage.born < self.start:
                    yield Link(holds, storage, view)
                    continue
                if storage.own:  # If not, it shares memory only through its hubs.
                    yield from self._hold(holds, storage, view, path)
                for link in storage.links:
                    ways, onward = reached.setdefault(link.hub, {}), link.view.through(view)
                    taken = ir.both(holds, link.holds)
                    ways[onward] = ways[onward] | taken if onward in ways else taken

    def _hold(
        self, holds: ir.Value, storage: Storage, view: View, path: Path
    ) -> Iterator[tuple[ir.Value, Path, View]]:
        """Note that `path` holds a newer storage. Gives the earlier paths that are all of it."""
        self._holders.setdefault(storage, []).append(path)
        if view._replace(strides=None) == (whole := views.whole(storage.type.shape, None)):
            wholes = self._wholes.setdefault(storage, [])
            if len(wholes) < _MOST_LINKED:
                yield from ((ir.both(holds, also), x, whole) for x, also in wholes if x != path)
                wholes.append((path, holds))
