"""How the host makes an array or a number of the values that a run gives."""

from __future__ import annotations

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
from rlx.trace.core.known import need_fixed_sizes
from rlx.trace.core.state import current
from rlx.trace.core.world import is_noted
from rlx.trace.host.arguments import Resident, borrowed

#: Makes one leaf from the run-time contents of the template's values, and the call's own objects.
Recipe = Callable[[Sequence[Any], Sequence[Any]], Any]


#: A note for later traces, that a list's items come out as copies even if the sizes are fixed.
_COPIED_ITEMS = "items are copies"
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


def _viewed(base: Any, view: View, values: Sequence[Any]) -> Any:
    numbers = (int(values[x.number]) if isinstance(x, _Position) else x for x in view.numbers())
    view = view.filled(numbers).trimmed()
    if isinstance(base, Resident):
        return base.viewed(view)
    if view.stages[0].base is _AS_GIVEN:
        view = view._replace(stages=(view.stages[0]._replace(base=base.shape),))
    return view.apply(base)


def _as_given(view: View) -> View:
    return view._replace(stages=(view.stages[0]._replace(base=_AS_GIVEN),))


def _compact(part: Any, padded: Any) -> Any:
    """A ragged result without gaps, and without much padding to keep alive."""
    if isinstance(part, Resident):
        return part
    is_dense = part.flags.c_contiguous or part.flags.f_contiguous
    return part if is_dense and MOST_PADDING * part.size >= padded.size else part.copy("K")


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


class ArrayExporter:
    """Makes the recipes. Arrays that share a storage come out as views of one real array."""

    def __init__(self, arguments: Mapping[Storage, int], *, is_given_sizes: bool) -> None:
        self.arguments, self.is_given_sizes = arguments, is_given_sizes
        self.values: list[ir.Value] = []
        #: How many of the arrays can be in each storage at once.
        self.uses = Counter[Storage]()
        #: The storages that come out whole rather than only in parts.
        self.wholes: set[Storage] = set()
        #: Those whose rows are the items of a list, and whether two items may be one array.
        self.stacks: dict[Storage, bool] = {}
        #: Those that the user never sees, as the host makes lists of numbers from them.
        self.unseen: set[Storage] = set()
        #: The position among the values of each storage that has been exported whole.
        self.bases: dict[Storage, int] = {}
        #: The ragged arrays that may as well come without their padding.
        self.ragged: list[Hole] = []

    def export(self, value: ir.Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def view(self, view: View) -> View:
        numbers = view.numbers()
        return view.filled(
            _Position(self.export(x)) if isinstance(x, ir.Value) else x for x in numbers
        )

    def length(self, dim: axes.Extent) -> int:
        """Reading a length from a device would wait for all its work, so the host's comes first."""
        leaf = current().outside.leaf_of(dim) if self.is_given_sizes else None
        return leaf or self.export(dim.length)

    def hole(self, x: Tracer) -> Hole:
        lengths = (self.length(d) if isinstance(d, axes.Extent) else None for d in x.dims)
        # The parts of a complex array are computed apart, and each would be stored to be cut.
        value = x.value if x.dtype.kind == "c" else axes.without_padding(x.value, x.dims)
        return Hole(x.kind, self.export(value), tuple(lengths) if axes.is_ragged(x.dims) else ())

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
        if remade := self.remade(x, uses=1):
            return remade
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
            if not (x.storage in self.stacks and is_noted(_COPIED_ITEMS)):
                need_fixed_sizes()
            if x.storage in self.stacks:
                current().guesses.by_site[_COPIED_ITEMS] = True
        is_read_only = x.writeable is False or is_copy
        is_part = any(view.part for _, _, view in choices) and x.storage not in self.arguments
        return guarded if is_read_only or is_part or not x.writeable else recipe

    def remade(self, x: Tracer, *, uses: int) -> Recipe | None:
        """For a reshape of a padded argument, which NumPy itself is to make of the caller's array.

        Nothing may have been written on the way, nor be returned apart from `x`.
        """
        outside, twin = current().outside, current().twins_made.get(x.storage)
        if not twin or x.storage.contents is not twin.contents or self.uses[x.storage] != uses:
            return None
        stage, *others = x.map.stages
        if others or stage.base != x.storage.type.shape or not x.writeable:
            return None
        if (source := twin.source.storage) in outside.ragged and source in self.arguments:
            is_plain = type(outside.flat.objects[self.arguments[source]]) is np.ndarray
            is_untouched = source.contents is outside.inputs[source]
            base = self.array(twin.source) if is_plain and is_untouched else None
        else:
            base = self.remade(twin.source, uses=0)
        if base is None:
            return None
        sizes = [self.length(d) if isinstance(d, axes.Extent) else None for d in twin.dims]
        whole, view = Hole(Kind.ARRAY, 0, tuple(sizes)), self.view(_as_given(x.map))
        padded = axes.padded(twin.dims)
        return lambda values, objects: _viewed(
            twin.make(base(values, objects), whole.shape(values, padded)), view, values
        )

    def unpadded(self, link: Link) -> Link:
        """A view of a padded argument, as one of the caller's own array."""
        outside, (stage, *others) = current().outside, link.view.stages
        if link.hub not in outside.ragged:
            return link
        given = outside.flat.objects[self.arguments[link.hub]]
        if others or stage.base != link.hub.type.shape or isinstance(given, Resident):
            outside.need_lengths(link.hub)
        return link._replace(view=_as_given(link.view))

    def may_be_a_copy(self, storage: Storage) -> bool:
        """Whether NumPy's array may share memory with an argument, another result or itself.

        Of two results, one stays writable: a whole array before a part, then the older.
        """

        def rank(x: Storage) -> tuple[bool, int]:
            return x not in self.wholes, x.born

        if storage in self.arguments or storage in self.unseen:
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
