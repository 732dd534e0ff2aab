"""Traced values on their way to the host: a result, an exception, the arguments of `print`.

A `TreeTemplate` takes such a tree apart while tracing. It lists the graph values that the host will
need, and keeps a *recipe* for making each leaf of them after every run.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.ir.types import MOST_PADDING, Shape
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import views
from rlx.trace.arrays.storage import Link, Storage, with_hubs
from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.arrays.views import View
from rlx.trace.core.containers import Text, is_mutable
from rlx.trace.core.identities import Remade
from rlx.trace.core.members import Pool, pools_of, record_member
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.placeholders import Keyed, has_tail
from rlx.trace.core.state import current, need_fixed_sizes
from rlx.trace.host.arguments import Builder, Flat, Resident, Token, borrowed

#: Makes one leaf from the run-time contents of the template's values, and the call's own objects.
Recipe = Callable[[Sequence[Any], Sequence[Any]], Any]


#: In a view of an argument that was padded, this stands for the argument's own shape.
_AS_GIVEN = (-1,)


class _Position(NamedTuple):
    """In a view, a number that is to be taken from the run-time values."""

    number: int


@dataclass(frozen=True, eq=False)
class Fixed:
    """A leaf that is the same after every run."""

    value: Any

    def __call__(self, values: Sequence[Any], objects: Sequence[Any]) -> Any:
        return self.value.copy() if isinstance(self.value, np.ndarray) else self.value


@dataclass(frozen=True)
class Hole:
    """A number, or an array that shares no memory, whose contents are the value at `position`."""

    kind: Kind
    position: int
    #: If the array is ragged: for each axis, None or the position of its length.
    lengths: tuple[int | None, ...] = ()

    def shape(self, values: Sequence[Any], padded: Shape) -> Shape:
        """That of a ragged array. An option that was not taken may have any lengths."""
        pairs = zip(self.lengths, padded)
        return tuple(
            [size if i is None else min(max(int(values[i]), 0), size) for i, size in pairs]
        )

    def has_padding(self, values: Sequence[Any]) -> bool:
        for i, size in zip(self.lengths, values[self.position].shape):  # Quicker than `any`.
            if i is not None and int(values[i]) != size:
                return True
        return False

    def __call__(self, values: Sequence[Any], objects: Sequence[Any]) -> Any:
        value = values[self.position]
        if self.kind is Kind.PYTHON:
            return value.item()
        if self.kind is Kind.SCALAR:
            return value if isinstance(value, Resident) else value[()]
        return value[*(slice(None if i is None else int(values[i])) for i in self.lengths), ...]


@dataclass(frozen=True, eq=False)
class OneOf:
    """The option whose key is the value at the position `selector`."""

    selector: int
    options: dict[int, TreeTemplate]
    #: How many of the objects are the caller's own. An option numbers its new ones from there.
    known: int

    def __call__(
        self, values: Sequence[Any], objects: Sequence[Any], remade: Remade | None = None
    ) -> Any:
        # After a failure the selector may be garbage, and then any option will do.
        option = self.options.get(int(values[self.selector])) or next(iter(self.options.values()))
        return option.build(values, objects[: self.known], remade)


def _viewed(base: Any, view: View, values: Sequence[Any]) -> Any:
    numbers = (int(values[x.number]) if isinstance(x, _Position) else x for x in view.numbers())
    view = view.filled(numbers).trimmed()
    if isinstance(base, Resident):
        return base.viewed(view)
    if view.stages[0].base is _AS_GIVEN:
        view = view._replace(stages=(view.stages[0]._replace(base=base.shape),))
    return view.apply(base)


def _compact(part: Any, padded: Any) -> Any:
    """A ragged result without gaps, and without much padding to keep alive."""
    if isinstance(part, Resident):
        return part
    is_dense = part.flags.c_contiguous or part.flags.f_contiguous
    return part if is_dense and MOST_PADDING * part.size >= padded.size else part.copy("K")


class TreeTemplate:
    """`tree`, with holes for the `values` of a graph.

    `known` are the traced function's copies of its caller's objects, and `arguments` says which of
    those each argument's storage belongs to. What refers to them comes out as the originals.
    Without `arguments`, no two arrays come out sharing memory.
    """

    flat_class = Flat
    #: Whether it tells containers apart by their identities, even without `arguments`.
    has_identities = False
    #: Whether the call's sizes follow the values, at the positions -1, -2 and so on.
    is_given_sizes = False

    def __init__(
        self,
        tree: Any,
        known: Sequence[Any] = (),
        arguments: Mapping[Storage, int] | None = None,
        exporter: _Exporter | None = None,
    ) -> None:
        flat = _flat(tree, known, self.flat_class)
        exporter = exporter or _Exporter(known, arguments, flat, type(self))
        self.tokens, self.values = flat.tokens, exporter.values
        #: Those of the whole tree, with its options and pools.
        self.all_tokens = exporter.tokens
        self.all_tokens += flat.tokens
        self.recipes = list(map(exporter.recipe, flat.leaves))
        self.ragged, self.may_part = exporter.ragged, exporter.may_part
        self.doubtful, self.pools = exporter.doubtful, exporter.export_pools(flat)
        #: By its position among the objects, the identity of each container, if those are kept.
        self.identities = exporter.identities(flat)
        plain = not self.identities and all(_is_plain(token, len(known)) for token in flat.tokens)
        self._quick = _nested(iter(self.tokens), iter(self.recipes)) if plain else None

    @property
    def builder_class(self) -> type[HostBuilder]:
        return HostBuilder

    def build(
        self, values: Sequence[Any], objects: Sequence[Any] = (), remade: Remade | None = None
    ) -> Any:
        if self._quick:
            return self._quick(values, objects)
        own = remade or Remade(objects, lambda pool, x: self.pools[pool].build(values, objects, x))
        built = self.builder_class(self, values, list(objects), own).build(iter(self.tokens))
        if not remade:
            own.finish()
        return built

    def __call__(self, *values: Any) -> Any:
        return self.build(values)


def _flat(tree: Any, known: Sequence[Any], cls: type[Flat] = Flat) -> Flat:
    flat = cls(open_functions=False)
    for thing in known:
        flat.remember(thing)
    flat.add(tree)
    return flat


def _pools_in(flat: Flat) -> Iterator[Pool]:
    for x in flat.objects:
        yield from pools_of(x[-1] if has_tail(x) else record_member(x) or Keyed.of(x))


def _is_plain(token: Token, known: int) -> bool:
    """Whether `_nested` can make it, which keeps no list of the objects that it has made."""
    if token[0] == "again":
        return token[1] < known
    if token[0] == "tree":
        return token[1] in (list, tuple)
    return token[0] not in ("resident", "function")


def _nested(tokens: Iterator[Token], recipes: Iterator[Recipe]) -> Recipe:
    """One recipe for lists and tuples of leaves, which is what most calls return and change."""
    tag, *details = next(tokens)
    if tag == "again":
        return lambda values, objects: objects[details[0]]
    if tag in ("atom", "opaque"):
        thing = details[0].thing if tag == "opaque" else details[0]
        return lambda values, objects: thing
    if tag != "tree":
        return next(recipes)
    cls, _, count = details
    parts = [_nested(tokens, recipes) for _ in range(count)]
    return lambda values, objects: cls([part(values, objects) for part in parts])


class HostBuilder(Builder):
    def __init__(
        self, template: TreeTemplate, values: Sequence[Any], objects: list[Any], remade: Remade
    ) -> None:
        self.objects, self.recipes, self.values = objects, iter(template.recipes), values
        self.identities, self.remade = template.identities, remade
        self.has_records = any(pool.fields for pool in template.pools)

    def build(self, tokens: Iterator[Token]) -> Any:
        position, made = len(self.objects), super().build(tokens)
        if self.has_records and (member := record_member(made)):
            (made,) = self.remade.members(member.pool, [int(member.home)])
            self.objects[position] = made
        return made

    def leaf(self, token: Token) -> Any:
        if isinstance(recipe := next(self.recipes), OneOf):
            return recipe(self.values, self.objects, self.remade)
        return recipe(self.values, self.objects)

    def kept(self, made: Any) -> Any:
        identity = self.identities.get(len(self.objects))
        return self.remade.first(int(identity(self.values, ())), made) if identity else made

    def children(self, tokens: Iterator[Token], count: int) -> list[Any]:
        found = super().children(tokens, count)
        if has_tail(found):
            found[-1:] = found[-1].items_on_host(self.remade)
        return found

    def filling(self, cls: type, children: list[Any]) -> list[Any]:
        is_set = issubclass(cls, set)
        at = len(children) - (1 if is_set else 2)
        if at < 0 or not issubclass(cls, dict | set) or not isinstance(children[at], Keyed):
            return children
        pairs = children[at].items_on_host(self.remade)
        parts = (
            map(operator.itemgetter(0), pairs) if is_set else itertools.chain.from_iterable(pairs)
        )
        return [*children[:at], *parts]

    def tree(self, cls: type, description: Any, children: list[Any]) -> Any:
        return description(*children) if cls is Text else super().tree(cls, description, children)


def _memory_order(x: Tracer) -> list[int] | None:
    """The axes from slowest to fastest, if a NumPy result is to have another order than C's."""
    strides = x.map.strides
    if strides is None:
        return None
    order = sorted(range(x.ndim), key=lambda axis: -abs(strides[axis]))
    moving = [axis for axis in order if x.dims[axis] != 1]
    if moving == sorted(moving) or not strides[moving[-1]]:  # A broadcast has no order.
        return None
    return (
        None if any(isinstance(leaf, Resident) for leaf in current().outside.flat.leaves) else order
    )


class _Exporter:
    """Makes the recipes. Arrays that share a storage come out as views of one real array."""

    def __init__(
        self,
        known: Sequence[Any],
        arguments: Mapping[Storage, int] | None,
        flat: Flat,
        template_class: type[TreeTemplate],
    ) -> None:
        self.template_class, self.tokens = template_class, list[Token]()
        self.values: list[ir.Value] = []
        self.known, self.arguments = known, arguments or {}
        self.shares = arguments is not None
        #: The storages that come out whole rather than only in parts.
        self.wholes: set[Storage] = set()
        #: Those whose rows are the items of a list, and whether two items may be one array.
        self.stacks: dict[Storage, bool] = {}
        #: The templates of the pools, and the new containers in the tree, its options and those.
        self.pools: dict[Pool, TreeTemplate] = {}
        self._counted, self._exported = set[Pool](), set[Pool]()
        self._containers: list[Any] = []
        self._has_identities = self.shares or template_class.has_identities
        #: How many of the arrays can be in each storage at once.
        self.uses = self.count_uses(flat) if self._has_identities else Counter()
        #: Whether one container may come out as two, unless the trace keeps identities.
        self.may_part = self._has_identities and self._may_part()
        #: The classes of the containers that may then do so, unless they are in rows.
        self.doubtful = self._doubtful() if self.may_part else set()
        #: The position among the values of each storage that has been exported whole.
        self.bases: dict[Storage, int] = {}
        #: The ragged arrays that may as well come without their padding.
        self.ragged: list[Hole] = []

    def _flat(self, tree: Any) -> Flat:
        return _flat(tree, self.known, self.template_class.flat_class)

    def count_uses(self, flat: Flat) -> Counter[Storage]:
        uses: Counter[Storage] = Counter()
        for tail in (x[-1] for x in flat.objects if has_tail(x)):
            self.stacks |= dict.fromkeys((x.storage for x in tail.stacks), tail.format.repeats)
        self._containers += filter(is_mutable, flat.objects[len(self.known) :])
        for pool in _pools_in(flat):
            if pool not in self._counted:
                self._counted.add(pool)
                uses.update(self.count_uses(self._flat(pool.exported())))
        for x in flat.leaves:
            if isinstance(x, Tracer):
                uses.update(with_hubs(x.storage))
                if x.dims == x.storage.type.shape and x.storage not in self.stacks:
                    self.wholes.update(with_hubs(x.storage))
            elif isinstance(x, Either):
                options = map(self._flat, x.options.values())
                uses.update(functools.reduce(operator.or_, map(self.count_uses, options)))
        return uses

    def _may_part(self) -> bool:
        trace, found = current(), self._containers
        has_rows = any(has_tail(x) and x[-1].format.objects for x in found)
        if (has_rows and trace.shared_rows) or len(set(map(id, found))) < len(found):
            return True
        copied = {*trace.doubles, *trace.conditional.frozen}
        has_callers = not copied.isdisjoint(map(id, self.known))
        has_company = has_rows or len(found) > 1 or has_callers
        return has_company and not trace.doubles.keys().isdisjoint(map(id, found))

    def _doubtful(self) -> set[type]:
        counts, doubles = Counter(map(id, self._containers)), current().doubles
        return {type(x) for x in self._containers if id(x) in doubles or counts[id(x)] > 1}

    def export_pools(self, flat: Flat) -> dict[Pool, TreeTemplate]:
        for pool in _pools_in(flat):
            if pool not in self._exported:
                self._exported.add(pool)
                self.pools[pool] = self.template_class(
                    (pool.filled(pool.factory), pool.exported()), self.known, exporter=self
                )
        return self.pools

    def identities(self, flat: Flat) -> dict[int, Recipe]:
        def recipe(value: ir.Value) -> Recipe:
            if isinstance(value, ir.Constant):
                return Fixed(int(value.array))
            return Hole(Kind.ARRAY, self.export(value))

        if not self._has_identities or not (kept := current().identities):
            return {}
        new = enumerate(flat.objects[len(self.known) :], len(self.known))
        return {position: recipe(kept.of(x)) for position, x in new if is_mutable(x)}

    def export(self, value: ir.Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def view(self, view: View) -> View:
        numbers = view.numbers()
        return view.filled(
            _Position(self.export(x)) if isinstance(x, ir.Value) else x for x in numbers
        )

    def recipe(self, x: Any) -> Recipe:
        if isinstance(x, Either):
            return self.either(x)
        if not isinstance(x, Tracer):
            return Fixed(x)
        if x.kind is Kind.ARRAY and self.shares:
            return self.array(x)
        return self.hole(x)

    def length(self, dim: axes.Extent) -> int:
        """Reading a length from a device would wait for all its work, so the host's comes first."""
        leaf = current().outside.leaf_of(dim) if self.template_class.is_given_sizes else None
        return leaf or self.export(dim.length)

    def hole(self, x: Tracer) -> Hole:
        lengths = (self.length(d) if isinstance(d, axes.Extent) else None for d in x.dims)
        # The parts of a complex array are computed apart, and each would be stored to be cut.
        value = x.value if x.dtype.kind == "c" else axes.without_padding(x.value, x.dims)
        return Hole(x.kind, self.export(value), tuple(lengths) if axes.is_ragged(x.dims) else ())

    def either(self, x: Either) -> Recipe:
        selector = self.export(x.selector)
        options = {
            int(current().label(key).array): self.template_class(option, self.known, exporter=self)
            for key, option in x.options.items()
        }
        return OneOf(selector, options, len(self.known))

    def base(self, storage: Storage) -> Recipe:
        """The array of which results are views."""
        if (argument := self.arguments.get(storage)) is not None:
            return lambda values, objects: borrowed(objects[argument])
        if storage not in self.bases:
            self.bases[storage] = self.export(storage.read())
        position = self.bases[storage]
        return lambda values, objects: values[position]

    def array(self, x: Tracer) -> Recipe:
        """A view of an argument or of another result on the paths where it is one."""
        choices = [
            (None if holds is ir.TRUE else self.export(holds), self.base(hub), self.view(view))
            for holds, hub, view in map(
                self.unpadded, self.sources(Link(ir.TRUE, x.storage, x.map))
            )
        ]
        hole = None
        if self.is_shared(x.storage):
            pass  # The last choice always holds, so it needs no contents of its own.
        elif order := _memory_order(x):
            position = self.export(ir.transpose(x.value, order))
            stored = views.whole(tuple(x.dims[axis] for axis in order), None)
            own: View | None = self.view(stored.picked([*map(order.index, range(x.ndim))], x.dims))
        else:
            position = (hole := self.hole(x)).position
            self.ragged += [hole] * bool(hole.lengths)
            lengths = (_Position(i) for i in hole.lengths if i is not None)
            own = (
                views.whole(x.dims, None).filled([*[0] * x.ndim, *lengths])
                if hole.lengths
                else None
            )

        def recipe(values: Sequence[Any], objects: Sequence[Any]) -> Any:
            for holds, base, view in choices:
                given = base(values, objects)
                # A buffer on a device has one dtype, so a part of a complex one is a copy.
                viewable = not (view.part and isinstance(given, Resident))
                if viewable and (holds is None or values[holds]):
                    return _viewed(given, view, values)
            value = values[position]
            if own is None or (hole and not hole.has_padding(values)):
                return value
            is_slice = hole and not isinstance(value, Resident)  # Slicing is much the quicker.
            return _compact(hole(values, ()) if is_slice else _viewed(value, own, values), value)  # type: ignore[misc]

        def guarded(values: Sequence[Any], objects: Sequence[Any]) -> Any:
            found = recipe(values, objects)
            if isinstance(found, Resident):
                return found.read_only()
            if is_read_only and found.flags.writeable:
                found = found.view()
                found.flags.writeable = False
            return found

        # A write to a copy of what NumPy may share would be lost.
        if is_copy := self.may_be_a_copy(x.storage):
            need_fixed_sizes()
        is_read_only = x.writeable is False or is_copy
        is_part = any(view.part for _, _, view in choices) and x.storage not in self.arguments
        return guarded if is_read_only or is_part or not x.writeable else recipe

    def unpadded(self, link: Link) -> Link:
        """A view of a padded argument, as one of the caller's own array."""
        outside, (stage, *others) = current().outside, link.view.stages
        if link.hub not in outside.ragged:
            return link
        given = outside.flat.objects[self.arguments[link.hub]]
        if others or stage.base != link.hub.type.shape or isinstance(given, Resident):
            outside.need_lengths(link.hub)
        return link._replace(view=link.view._replace(stages=(stage._replace(base=_AS_GIVEN),)))

    def may_be_a_copy(self, storage: Storage) -> bool:
        """Whether NumPy's array may share memory with an argument, another result or itself.

        Of two results, one stays writable: a whole array before a part, then the older.
        """

        def rank(x: Storage) -> tuple[bool, int]:
            return x not in self.wholes, x.born

        if storage in self.arguments:
            return False
        return self.stacks.get(storage) or any(
            twin in self.arguments or (self.uses[twin] and rank(twin) <= rank(own))
            for own in with_hubs(storage)
            for twin in own.twins
        )

    def is_shared(self, storage: Storage) -> bool:
        return storage in self.arguments or self.uses[storage] > 1

    def sources(self, link: Link) -> Iterator[Link]:
        """The shared storages that a view may lie in, each before those that are linked to it."""
        holds, storage, view = link
        for x in storage.links:
            yield from self.sources(Link(ir.both(holds, x.holds), x.hub, x.view.through(view)))
        if self.is_shared(storage):
            yield link
