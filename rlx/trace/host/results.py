"""Traced values on their way to the host: a result, an exception, the arguments of `print`.

A `TreeTemplate` takes such a tree apart while tracing. It lists the graph values that the host will
need, and keeps a *recipe* for making each leaf of them after every run.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlx import ir
from rlx.trace.arrays.storage import Storage, with_hubs
from rlx.trace.arrays.tracer import Kind, Tracer
from rlx.trace.core.containers import Text, container_of, is_mutable, leaves
from rlx.trace.core.identities import Remade
from rlx.trace.core.members import Pool, pools_of, record_member
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.placeholders import Keyed, has_tail
from rlx.trace.core.state import current, is_tracing
from rlx.trace.host.arguments import Builder, Flat, Token
from rlx.trace.host.recipes import ArrayExporter, Fixed, Hole, Recipe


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
        self._originals = current().originals if is_tracing() else []
        plain = not self.identities and all(_is_plain(token, len(known)) for token in flat.tokens)
        # Two options may be one container, which only the builder of the whole tree can tell.
        options = (y for x in self.recipes if isinstance(x, OneOf) for y in x.options.values())
        plain = plain and all(x._quick for x in options)
        self._quick: Recipe | None = (
            _nested(iter(self.tokens), iter(self.recipes)) if plain else None
        )

    @property
    def builder_class(self) -> type[HostBuilder]:
        return HostBuilder

    def build(
        self, values: Sequence[Any], objects: Sequence[Any] = (), remade: Remade | None = None
    ) -> Any:
        if self._quick:
            return self._quick(values, objects)
        own = remade or Remade(
            objects, self._originals, lambda pool, x: self.pools[pool].build(values, objects, x)
        )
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
    for packed in current().packed_arguments.values() if is_tracing() else ():
        packed.watch(flat, len(known))
    return flat


def _pools_in(flat: Flat) -> Iterator[Pool]:
    for x in flat.objects:
        yield from pools_of(x[-1] if has_tail(x) else record_member(x) or Keyed.of(x))


def _has_arrays(item: Any) -> bool:
    """Whether the user would find an array in `item`. Stacks of numbers come out as lists."""
    if has_tail(item):
        return _has_arrays(item[-1].format.item)
    if container := container_of(item):
        return any(map(_has_arrays, container.split(item)[1]))
    return getattr(item, "kind", None) is Kind.ARRAY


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
        if has_tail(found) and not found[-1].format.is_in_table:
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


class _Exporter(ArrayExporter):
    """Makes the recipes of a whole tree, with its options and pools."""

    def __init__(
        self,
        known: Sequence[Any],
        arguments: Mapping[Storage, int] | None,
        flat: Flat,
        template_class: type[TreeTemplate],
    ) -> None:
        super().__init__(arguments or {}, is_given_sizes=template_class.is_given_sizes)
        self.template_class, self.tokens = template_class, list[Token]()
        self.known, self.shares = known, arguments is not None
        #: The templates of the pools, and the new containers in the tree, its options and those.
        self.pools: dict[Pool, TreeTemplate] = {}
        self._counted, self._exported = set[Pool](), set[Pool]()
        self._containers: list[Any] = []
        self._has_identities = self.shares or template_class.has_identities
        if self._has_identities:
            self.uses = self.count_uses(flat)
        #: Whether one container may come out as two, unless the trace keeps identities.
        self.may_part = self._has_identities and self._may_part()
        #: The classes of the containers that may then do so, unless they are in rows.
        self.doubtful = self._doubtful() if self.may_part else set()

    def _flat(self, tree: Any) -> Flat:
        return _flat(tree, self.known, self.template_class.flat_class)

    def count_uses(self, flat: Flat) -> Counter[Storage]:
        uses: Counter[Storage] = Counter()
        for tail in (x[-1] for x in flat.objects if has_tail(x)):
            self.stacks |= dict.fromkeys((x.storage for x in tail.stacks), tail.format.repeats)
            if not _has_arrays([tail]):
                parts = (x for x in leaves(tail) if isinstance(x, Tracer))
                self.unseen.update(x.storage for x in parts)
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

    def recipe(self, x: Any) -> Recipe:
        if isinstance(x, Either):
            return self.either(x)
        if not isinstance(x, Tracer):
            return Fixed(x)
        if x.kind is Kind.ARRAY and self.shares:
            return self.array(x)
        return self.hole(x)

    def either(self, x: Either) -> Recipe:
        selector = self.export(x.selector)
        options = {
            int(current().label(key).array): self.template_class(option, self.known, exporter=self)
            for key, option in x.options.items()
        }
        return OneOf(selector, options, len(self.known))
