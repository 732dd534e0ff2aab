"""Reading, writing and deleting `x[key]` in rewritten code."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers, ops
from rlx.trace.arrays import indexing, operations, subclasses
from rlx.trace.arrays.tracer import (
    UNTRACED_KINDS,
    Tracer,
    depends_on_data,
    lift,
    number,
)
from rlx.trace.core import containers
from rlx.trace.core.handles import Handle
from rlx.trace.core.known import peek
from rlx.trace.core.path_dependent import Either, either, options_of
from rlx.trace.core.placeholders import Keyed
from rlx.trace.core.python_state import will_change
from rlx.trace.core.runtime_errors import check, refuse_unless
from rlx.trace.core.state import convert, current
from rlx.trace.flow import branches, packed_lists, untraced_callers
from rlx.trace.flow.branches import special, split, split_inside, splitting
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.list_reads import item_at, with_arrays
from rlx.trace.flow.list_room import branch_room
from rlx.trace.flow.packed_lists import LARGEST_CHOICE
from rlx.trace.flow.signatures import Signature
from rlx.trace.host.unrewritten import called_back
from rlx.trace.numpy import registry
from rlx.trace.python import list_methods, stdlib_bodies, table_bodies, tables
from rlx.trace.python.calls import callee
from rlx.trace.python.keyed import absent, refuse_new_key
from rlx.trace.python.operators import natively, on_library_objects, operate


def _choose(x: Any, key: Any, function: Callable[[Any], Any]) -> Any:
    """`function(k)` for the key `k` of a Python container that the traced `key` equals."""
    if len(x) > LARGEST_CHOICE:
        raise TraceError(
            f"A {type(x).__name__} of {len(x)} items has an index that depends on the data.",
            hint="Make it an array with `np.array`.",
        )
    if not isinstance(x, dict):
        key = _list_index(x, key)

    def among(keys: list[Any]) -> Any:
        if not keys and isinstance(x, collections.Counter):
            return 0
        if not keys and hasattr(x, "__missing__"):
            refuse_new_key()
        if not keys:
            raise KeyError(key) if isinstance(x, dict) else IndexError("list index out of range")
        if len(keys) == 1 and not isinstance(x, dict):
            return function(keys[0])
        return branches.branch(
            branches.truth(operate("eq", key, keys[0])),
            lambda: function(keys[0]),
            lambda: among(keys[1:]),
        )

    return among(untraced_callers.like(key, x) if isinstance(x, dict) else list(range(len(x))))


def _missing(x: Any, key: Any) -> Any:
    return 0 if isinstance(x, collections.Counter) else absent(key)


def _list_index(x: Any, key: Tracer) -> Any:
    if key.python_type is np.bool_:
        raise TypeError(f"{type(x).__name__} indices must be integers or slices, not numpy.bool")
    index = ir.index(indexing.integer(key))
    low, high = integers.bounds(index)
    if low < -len(x) or high >= len(x):
        message = f"{type(x).__name__} index out of range"
        check((index >= -len(x)) & (index < len(x)), lambda: IndexError(message))
    return number(index if low >= 0 else ops.where(index < 0, index + len(x), index))


def _is_table(x: Any) -> bool:
    """Whether `x` is a sequence of Python numbers that an array can hold as they are."""
    alike = isinstance(x, list | tuple | range) and set(map(type, x)) in ({int}, {float})
    return alike and all(isinstance(y, float) or abs(y) < 2**63 for y in x)


def _item(x: Any, key: Any) -> Any:
    if isinstance(x, Tracer):
        return subclasses.inherit(x[_indices(key)], [x])
    if growing := GrowingList.of(x):
        is_slice = type(x) is list and type(key) is slice
        return list_methods.sliced(x, key, item) if is_slice else item_at(growing, key)
    if method := special(x, "__getitem__"):
        return method(key)
    is_text = isinstance(x, np.ndarray) and x.dtype.kind in UNTRACED_KINDS
    is_late_key = isinstance(key, Handle) and key.position is None
    if id(x) in current().world.origins or is_late_key or (is_text and operations.has_tracer(key)):
        return on_library_objects(operator.getitem, x, key)
    if isinstance(x, np.ndarray) and operations.has_tracer(key):
        return lift(x)[key]
    if type(x).__module__.startswith("numpy.lib._index_tricks") and x is not np.s_:
        traced = operations.has_tracer(containers.leaves(key))
        if traced and x in registry.FUNCTIONS:
            return registry.FUNCTIONS[x](key)
        return registry.evaluate(operator.getitem, (x, key), {}, f"numpy.{type(x).__name__}")
    if isinstance(key, Tracer) and _is_table(x) and peek(key.value) is None:
        position = ir.index(indexing.integer(_list_index(x, key)))
        return number(ops.gather(ir.constant(x), position))
    if type(x) is str and isinstance(key, Tracer) and packed_lists.is_packed_for((*x,), key):
        return packed_lists.copied_item((*x,), indexing.integer(_list_index(x, key)))
    if packed_lists.is_packed_for(x, key):
        if not packed_lists.holds_own_lists(x):
            return packed_lists.copied_item(x, indexing.integer(_list_index(x, key)))
        packed_lists.pack(x)
        return _item(x, key)
    if type(x) is list and type(key) is slice and _has_late_ends(x, key):
        return list_methods.sliced(x, key, item)
    if tables.has_many_lists(x, key):
        tables.tabulate(x)
        return _item(x, key)
    fills_in = getattr(x, "default_factory", None) and tables.is_computed(x, key)
    if fills_in and packed_lists.can_change(list(x.values())):
        tables.tabulate(x, (key, callee(x.default_factory)()))
        return _item(x, key)
    is_closed = type(x) in (dict, collections.OrderedDict, collections.Counter)
    if (is_closed or fills_in) and (position := tables.position_of(x, key)) is not None:
        otherwise = refuse_new_key if fills_in else functools.partial(_missing, x, key)
        values = list(x.values())
        return branches.branch(
            branches.truth(position >= 0), lambda: item(values, position), otherwise
        )
    if isinstance(x, dict) and type(key) is tuple and any(map(depends_on_data, key)):
        return _choose(x, key, x.__getitem__)
    is_python = isinstance(x, list | tuple | dict | str | collections.deque)
    if is_python and packed_lists.is_picked_at_run_time(x, key):
        return _choose(x, key, x.__getitem__)
    own = isinstance(x, type) and current().outside.class_attribute(x, "__class_getitem__")
    if isinstance(own, classmethod):
        return callee(own.__get__(None, x))(key)
    untraced_callers.use_keys(x, key)
    if hasattr(x, "__missing__") and key not in x:
        if isinstance(x, dict):
            will_change(x)
        if missing := special(x, "__missing__"):
            return missing(key)
        if isinstance(x, collections.defaultdict) and x.default_factory:
            x[key] = callee(x.default_factory)()
    with called_back(key):
        return natively(operator.getitem, x, key)


def _indices(key: Any) -> Any:
    """The key of an array, with arrays for the lists that are on the host."""
    if type(key) is tuple:
        return tuple(map(_indices, key))
    if not isinstance(key, Handle):
        return key
    return operations.asarray(key, np.intp if key.cls is list else None)


def _with_key(x: Any, key: Any, function: Callable[[Any], Any]) -> Any:
    """`function(key)`, with growing lists in the key as arrays, for each thing that it may be."""
    if all(map(tables.is_table, options_of(x))):
        return tables.with_pattern(options_of(x)[0], key, function)
    # `is not None` does not narrow a position. After a refusal, None is taken for no new axis.
    is_optional = isinstance(key, Either) and any(option is None for option in options_of(key))
    if is_optional and isinstance(x, Tracer) and current().packs(0):
        what, hint = "An array's index is None on this path only.", "Test for None first."
        refuse_unless(key.holds(lambda option: option is not None), what, hint)
        key = key.only(lambda option: option is not None)
    if any(map(GrowingList.of, parts := key if type(key) is tuple else (key,))):
        return with_arrays(lambda *arrays: split_inside(arrays, function), *parts)
    return split_inside(key, function)


def item(x: Any, key: Any) -> Any:
    return _with_key(x, key, lambda plain: split(x, lambda option: _item(option, plain)))


def owner(x: Any, key: Any) -> Any:
    """`x[key]`, about to be changed, as in `buckets[k].append(v)`.

    If the data picks among containers, merging them would give a copy. So the result is an `Either`
    of the very objects, and the change is made in a branch for each.
    """
    if packed_lists.is_packed_for(x, key) and packed_lists.can_change(x):
        packed_lists.pack(x)
    if tables.has_many_lists(x, key):
        tables.tabulate(x)
    growing = GrowingList.of(x)
    if growing and growing.fixed_count and packed_lists.holds_own_lists(x) and depends_on_data(key):
        convert(x, functools.partial(GrowingList.absorb, x, branch_room))
    is_arrays = growing or Keyed.of(x)
    is_python = type(x) in (list, tuple, dict) and not is_arrays and len(x) <= LARGEST_CHOICE
    if not (is_python and packed_lists.is_picked_at_run_time(x, key)):
        return item(x, key)
    keys = list(x if isinstance(x, dict) else range(len(x)))
    if not keys or not all(containers.is_mutable(x[k]) for k in keys):
        return item(x, key)
    position = ir.index(indexing.integer(_choose(x, key, keys.index)))
    options: dict[Signature, Any] = {containers.ByIdentity(x[k]): x[k] for k in keys}
    labels = [current().label(containers.ByIdentity(x[k])).array for k in keys]
    return either(ops.gather(ir.constant(np.array(labels)), position), options)


class Item:
    """`x[key]` as the target of an assignment."""

    def __init__(self, x: Any, key: Any) -> None:
        self.x, self.key = x, key

    @property
    def value(self) -> Any:
        return item(self.x, self.key)

    @value.setter
    def value(self, value: Any) -> None:
        _with_key(self.x, self.key, lambda key: split(self.x, lambda x: store_item(x, key, value)))

    @value.deleter
    def value(self) -> None:
        splitting(_delete_item)(self.x, self.key)


def _is_ragged_splice(x: Any, key: Any, value: Any) -> bool:
    if type(x) is not list or type(key) is not slice:
        return False
    return bool(GrowingList.of(x)) or list_methods.is_ragged(value) or _has_late_ends(x, key)


def _has_late_ends(x: list[Any], key: slice) -> bool:
    return any(packed_lists.is_picked_at_run_time(x, end) for end in containers.leaves(key))


def _delete_item(x: Any, key: Any) -> None:
    if _is_ragged_splice(x, key, ()):
        callee(stdlib_bodies.cut_out)(x, key)
    elif type(x) is list and (depends_on_data(key) or GrowingList.of(x)) and type(key) is not slice:
        callee(x.pop)(key)
    elif GrowingList.of(x) and type(key) is not slice:
        list_methods.pop(x, key)
    elif isinstance(x, collections.Counter) and (Keyed.of(x) or tables.is_computed(x, key)):
        callee(table_bodies.forget)(x, key, functools.partial(tables.remove, x))
    elif isinstance(x, dict) and tables.is_computed(x, key):
        tables.remove(x, key)
    else:
        if not Keyed.of(x):  # A table changes only what is inside it.
            will_change(x)
        (special(x, "__delitem__") or functools.partial(operator.delitem, x))(key)


def store_item(x: Any, key: Any, value: Any) -> None:
    if isinstance(x, Tracer):
        scalars = isinstance(value, Either) and all(
            isinstance(y, float) or getattr(y, "ndim", 1) == 0 for y in value.options.values()
        )
        split(
            operations.asarray(value, x.dtype) if scalars and x.dtype.kind == "f" else value,
            lambda new: _store_elements(x, _indices(key), new),
        )
    elif isinstance(value, Either) and type(key) is slice:
        split(value, functools.partial(store_item, x, key))
    elif _is_ragged_splice(x, key, value):
        callee(stdlib_bodies.splice)(x, key, value)
    elif GrowingList.of(x) and not isinstance(key, slice):
        list_methods.store(x, key, value)
    elif method := special(x, "__setitem__"):
        method(key, value)
    elif isinstance(x, dict) and tables.is_computed(x, key):
        tables.tabulate(x, (key, value))
        store_item(x, key, value)
    elif isinstance(x, np.ndarray):
        raise registry.unsupported("Writing to an array that was made by code without source")
    elif packed_lists.is_packed_to_write(x, key):
        packed_lists.pack(x)
        list_methods.store(x, key, value)
    elif isinstance(x, list | collections.deque) and packed_lists.is_picked_at_run_time(x, key):
        _choose(x, key, lambda k: store_item(x, k, value))
    else:
        will_change(x)
        untraced_callers.use_keys(x, key)
        x[key] = untraced_callers.iterable(value) if isinstance(key, slice) else value


def _store_elements(x: Tracer, key: Any, value: Any) -> None:
    if isinstance(value, Handle):
        value = operations.asarray(value, x.dtype)
    if GrowingList.of(value):
        return with_arrays(x.__setitem__, key, value)
    with called_back(value):
        return x.__setitem__(key, value)
