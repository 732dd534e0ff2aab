"""After paths have met: making Python values again of a layout and of what fills its slots."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import INT64, kind
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Extent
from rlx.trace.arrays.storage import Doubt, Link, Storage, entangle, with_hubs
from rlx.trace.arrays.tracer import Kind, Tracer, new_array, number, result
from rlx.trace.core import containers
from rlx.trace.core.containers import ByIdentity
from rlx.trace.core.path_dependent import either
from rlx.trace.core.python_state import DEAD, SavedContents
from rlx.trace.core.state import current
from rlx.trace.flow.joins import NEWER, Form, Option, Path, StateLayout, is_python_constant
from rlx.trace.flow.signatures import (
    ArraySignature,
    ContentsSignature,
    EqualSignature,
    ScalarSignature,
    Signature,
    TreeSignature,
    ValueSignature,
)


class Rebuilder:
    """Makes the state that a layout describes, given values for its varying slots."""

    def __init__(self, layout: StateLayout, values: Mapping[Path, ir.Value]) -> None:
        self.layout, self.trace = layout, current()
        self.slots: dict[Path, Any] = {**layout.slots, **values}
        self.built: dict[Path, Any] = {}
        #: What overlaps in a way that links cannot describe, and all that shares memory with that.
        self.twinned = {x for pair, same in layout.pairs.items() if not same for x in pair}
        while (
            more := {x for pair in layout.pairs if self.twinned & {*pair} for x in pair}
            - self.twinned
        ):
            self.twinned |= more
        #: For each array, the older storages that it may overlap in such a way, with their hubs.
        self._older_twins: dict[Path, set[Storage]] = {}
        for path, other in layout.pairs:
            if isinstance(other, Storage):
                self._older_twins.setdefault(path, set()).update(with_hubs(other))

    def root(self, key: Hashable) -> Any:
        return self._value(self.layout.forms[key], (key,))

    def finish(self) -> None:
        """Call after the last root, to relate those that share memory on some paths only."""
        self.trace.rebuilt |= {id(x): x for x in self.built.values()}
        twins: dict[Storage, list[Storage]] = {}
        for path, other in self.layout.pairs:
            a, b = (
                self.built.get(path),
                other if isinstance(other, Storage) else self.built.get(other),
            )
            if a is b or a is None or b is None or path not in self.twinned:
                continue
            if isinstance(a, Tracer):
                twins.setdefault(a.storage, []).append(b.storage if isinstance(b, Tracer) else b)
            else:
                self.trace.doubles |= {id(a): (a, b), id(b): (a, b)}
        for storage, others in twins.items():
            entangle(storage, *others)

    def _value(self, form: Form, path: Path) -> Any:
        if not form:
            return DEAD
        options = {
            signature: self._option(signature, option, (*path, signature))
            for signature, option in form.items()
        }
        return either(self.slots[path], options, self._merged(form, path))

    def _merged(self, form: Form, path: Path) -> ir.Value | None:
        """The slot of a float, if it also holds every other option, as `Snapshot` arranges."""
        scalars = [key for key in form if isinstance(key, ScalarSignature)]
        if len(form) == 1 or len(scalars) < len(form):
            return None
        slots = {key: self.slots[(*path, key.dtype)] for key in scalars}
        dtypes = {key.dtype for key, x in slots.items() if not is_python_constant(key, x)}
        constants = sum(is_python_constant(*item) for item in slots.items())
        if len(dtypes) != 1 or constants > 1 or kind(dtype := dtypes.pop()) != "f":
            return None
        return (
            self.slots[(*path, dtype)]
            if isinstance(self.layout.slots[(*path, dtype)], ir.Type)
            else None
        )

    def _option(self, signature: Signature, option: Option, path: Path) -> Any:
        # Build the children even if they go unused, as a later array may be linked to one of them.
        children = [self._value(child, (*path, i)) for i, child in enumerate(option.children)]
        if option.same:
            return option.same.thing
        if option.first in self.built:
            self.built[path] = self.built[option.first]
            return self.built[path]
        match signature:
            case ScalarSignature(kind=Kind.PYTHON):
                return number(self.slots[(*path[:-1], signature.dtype)])
            case ScalarSignature():
                value = self.slots[(*path[:-1], signature.dtype)]
                return value.array[()] if isinstance(value, ir.Constant) else result(value)
            case ValueSignature():
                return self.slots[path]
            case ContentsSignature(description):
                return SavedContents(description, tuple(children))
            case EqualSignature():
                return signature.value
            case ByIdentity():
                return signature.thing
            case TreeSignature(cls, description):
                self.built[path] = self._tree(cls, description, children, option)
                if (identity := self.slots.get((*path, "identity"))) and self.trace.identities:
                    self.trace.identities.give(self.built[path], identity)
            case ArraySignature(dims, dtype):
                self.built[path] = self._array(dtype, dims, option, path)
        return self.built[path]

    def _tree(self, cls: type, description: Hashable, children: list[Any], option: Option) -> Any:
        container = containers.CONTAINERS[cls]
        assert container
        made = container.build(cls, description, children)
        if origins := [origin.thing for origin in option.origins]:
            self.trace.doubles[id(made)] = (made, *origins)
            self.trace.has_copied_a_row |= any(x is NEWER for x in origins)
            self.trace.conditional.frozen |= {id(origin): origin for origin in origins}
        return made

    def _array(self, dtype: np.dtype, outline: axes.Dims, option: Option, path: Path) -> Tracer:
        links, unlinked = [], []
        for alias in option.aliases:
            hub, view = alias
            if not isinstance(hub, Storage) and path in self.twinned:
                continue
            if isinstance(hub, Storage) and self._is_twin(path, hub):
                unlinked.append(hub)  # A link would say that the two are apart on other paths.
                continue
            hub = hub if isinstance(hub, Storage) else self.built[hub].storage
            numbers = [self.slots[(*path, alias, i)] for i in range(len(view.numbers()))]
            count = sum(len(stage.starts) for stage in view.stages)
            starts = [int(x.array) if isinstance(x, ir.Constant) else x for x in numbers[:count]]
            holds = ops.equal(self.slots[(*path, "which")], self.trace.label(alias))
            links.append(Link(holds, hub, view.filled([*starts, *numbers[count:]])))
        is_own = option.fresh or bool(unlinked)
        if len(links) == 1 and not is_own:
            return Tracer(links[0].hub, links[0].view, writeable=option.writeable)
        dims = tuple(
            Extent(dim.bound, _within(self.slots[(*path, axis)], dim.bound))
            if isinstance(dim, Extent)
            else dim
            for axis, dim in enumerate(outline)
        )
        contents = self.slots[path]
        doubtful = isinstance(contents, Doubt)
        value = ir.zeros(ir.Type(dtype, axes.padded(dims))) if doubtful else contents
        array = new_array(value, dims, option.strides)
        array.storage, array.writeable = Storage(value, tuple(links)), option.writeable
        array.storage.contents, array.storage.own = contents, is_own
        array.storage.padded_strides = array.map.padded_strides
        if unlinked:
            entangle(array.storage, *unlinked)
        return array

    def _is_twin(self, path: Path, storage: Storage) -> bool:
        return not self._older_twins.get(path, set()).isdisjoint(with_hubs(storage))


def _within(length: ir.Value, bound: int) -> ir.Value:
    """A length that comes out of an If or a While, with its range made known again."""
    assert length.dtype == INT64
    return (
        length
        if "bounds" in length.cache or length.effort == 0
        else integers.assume(length, 0, bound)
    )
