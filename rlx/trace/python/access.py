"""Reading and writing variables, attributes and items in rewritten code."""

from __future__ import annotations

import collections
import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import Error, TraceError, user_source
from rlx.ir import integers, ops
from rlx.trace.arrays import indexing, operations, subclasses
from rlx.trace.arrays.tracer import (
    KEY_HINT,
    PROPERTIES,
    UNTRACED_KINDS,
    Kind,
    Tracer,
    depends_on_data,
    lift,
    number,
)
from rlx.trace.core import containers, coverage
from rlx.trace.core.handles import Handle, real_error
from rlx.trace.core.path_dependent import Either, either
from rlx.trace.core.python_state import Entry, will_change
from rlx.trace.core.runtime_errors import check, record
from rlx.trace.core.state import UNBOUND, current, peek
from rlx.trace.flow import branches, packed_lists, untraced_callers
from rlx.trace.flow.branches import special, split, split_inside, splitting
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.list_reads import item_at, with_arrays
from rlx.trace.flow.packed_lists import LARGEST_CHOICE
from rlx.trace.flow.signatures import Signature
from rlx.trace.host.unrewritten import called_back
from rlx.trace.numpy import registry
from rlx.trace.python import list_methods, stdlib_bodies, tables
from rlx.trace.python.calls import callee
from rlx.trace.python.operators import natively, on_library_objects, operate, operate_in_place
from rlx.trace.world import folding, objects

_DELETED = "<deleted>"


def bound(x: Any, name: str) -> Any:
    """The value of a variable that may not have one."""
    if x is not UNBOUND and not isinstance(x, Either):
        return x
    message = f"cannot access local variable {name!r} where it is not associated with a value"
    return _if_set(x, lambda: UnboundLocalError(message))


def _if_set(x: Any, error: Callable[[], Exception]) -> Any:
    if x is UNBOUND:
        raise error()
    if not isinstance(x, Either):
        return x
    check(x.holds(lambda option: option is not UNBOUND), error)
    return x.only(lambda option: option is not UNBOUND)


def will_rebind(namespace: Any, name: str) -> None:
    """Call before assigning a name in the copy of a module's or a class's namespace."""
    place = Entry(namespace, name)
    place.get()  # Only a name that has been read is written back after the call.
    current().touch(place)


def _namespace(x: Any) -> Any:
    """The copy of the attributes of a module, a class or an object that could not be copied."""
    trace = current()
    if isinstance(x, types.ModuleType):
        return (
            None if containers.is_library_module(x.__name__) else trace.outside.namespace(vars(x))
        )
    if isinstance(x, type):
        return (
            trace.outside.namespace(x)
            if containers.is_user_class(x) and not trace.birth(x)
            else None
        )
    return trace.outside.namespace(x) if trace.outside.is_opaque(x) else None


def attribute(x: Any, name: str, *, is_unset: bool = False) -> Any:
    """`x.name`. With `is_unset`, this is a path on which `x` lacks it, unlike some others."""
    if isinstance(x, Tracer):
        if not hasattr(x.python_type, name):  # Hide the tracer's own attributes.
            return _added_attribute(x, name)
        return (
            class_of_array(x) if name == "__class__" else subclasses.inherit(getattr(x, name), [x])
        )
    if isinstance(x, containers.Text) and hasattr(str, name):
        return getattr(str(x), name)  # `str` refuses, which is clearer than an AttributeError.
    if isinstance(x, Either):
        return split(x, lambda option: attribute(option, name))
    if isinstance(x, Handle) or (_is_data_of_callers(x, name) and objects.reads_late()):
        return objects.attribute(x, name)
    if (error := real_error(x)) is not None and name != "__class__":
        return objects.attribute(error, name)
    if isinstance(x, super):
        return _from_above(x, name)
    if isinstance(x, np.ndarray):
        return getattr(lift(x), name) if x.dtype.kind not in UNTRACED_KINDS else getattr(x, name)
    if override := _override(x, "__getattribute__"):
        return override(name)
    if getter := coverage.getter(x, name):
        return callee(getter)()
    return usual_attribute(x, name, is_unset=is_unset)


def class_of_array(x: Tracer) -> type:
    return extras.cls if (extras := subclasses.extras_of(x)) else x.python_type


def _added_attribute(x: Tracer, name: str) -> Any:
    """One that only a subclass of `ndarray` can have."""
    if extras := subclasses.extras_of(x):
        if name in extras.attributes or name == "__dict__":
            return extras.attributes.get(name, extras.attributes)
        if (found := current().outside.class_attribute(extras.cls, name)) is not UNBOUND:
            return _bound_to(found, x, extras.cls, name)
    elif x.born > 0 and x.kind is Kind.ARRAY and not _is_finalizing():
        others = current().subclassed.values()
        if any(name in y.attributes or hasattr(y.cls, name) for y in others):
            raise TraceError(
                f"This array may have lost its class on the way here, and with it `{name}`.",
                hint="Take the attribute from the array that it was computed from.",
            )
    raise AttributeError(f"{class_of_array(x).__name__!r} object has no attribute {name!r}")


def _is_finalizing() -> bool:
    """`__array_finalize__` usually asks a plain array for the attributes that it may have."""
    return (source := user_source()) is not None and source.function == "__array_finalize__"


def _array_method(x: Tracer, name: str, /, *args: Any, **kwargs: Any) -> Any:
    cls: Any = kwargs.get("type", args[0] if len(args) == 1 else None)
    if name == "view" and subclasses.only_adds(cls):
        return subclasses.derive(x[...], cls, x)
    if name == "view" and cls is np.ndarray:
        return x[...]
    return subclasses.inherit(with_arrays(attribute(x, name), *args, **kwargs), [x])


def _is_data_of_callers(x: Any, name: str) -> bool:
    """Whether `x` is a real object from outside, and no code of the user's gives its `name`."""
    if not branches.is_callers_object(x) or not _is_data(x, name):
        return False
    return not isinstance(current().outside.class_attribute(type(x), name), property)


def _override(x: Any, name: str) -> Callable[..., Any] | None:
    return special(x, name) if containers.is_user_class(type(x)) else None


def usual_attribute(x: Any, name: str, *, is_unset: bool = False) -> Any:
    """`x.name` as `object` and `type` look it up."""
    outside, is_class = current().outside, isinstance(x, type)
    if name == "__dict__" and _namespace(x) is not None and isinstance(x, type | types.ModuleType):
        raise TraceError(
            "Only an instance's `__dict__` can be used in compiled code.", hint="Use `getattr`."
        )
    if is_class and (inherited := outside.class_attribute(x, name)) is not UNBOUND:
        return _bound_to(inherited, None, x, name)
    inherited = outside.class_attribute(type(x), name)
    if outside.is_opaque(x) and isinstance(inherited, types.MemberDescriptorType):
        inherited = UNBOUND  # The slot is the real object's, and is read as its other data is.
    state = {} if is_class or is_unset else getattr(x, "__dict__", {})
    own = name in state
    if own and untraced_callers.is_partly_set(state[name]):
        return split(
            state[name], lambda y: usual_attribute(x, name, is_unset=True) if y is UNBOUND else y
        )
    if name == "__dict__":
        untraced_callers.refuse_partly_set(x)
        _refuse_unknown_order(x)
    if isinstance(inherited, functools.cached_property) and not own:
        Attribute(x, name).value = found = callee(inherited.func)(x)
        return found
    is_first = isinstance(inherited, property) or not own or _override(inherited, "__set__")
    if inherited is not UNBOUND and is_first:
        _note_lookup(x, name)
        return _bound_to(inherited, x, type(x), name)
    namespace = None if is_class else _namespace(x)
    if namespace is not None and (name in namespace or _is_data(x, name)):
        found = Entry(namespace, name).get()
        asks_module = found is UNBOUND and isinstance(x, types.ModuleType)
        if asks_module and (fallback := Entry(namespace, "__getattr__").get()) is not UNBOUND:
            return callee(fallback)(name)
        return _if_set(found, lambda: _missing(x, name))
    if not hasattr(type(x), name) and not own and (fallback := special(x, "__getattr__")):
        return fallback(name)
    if is_unset:
        raise _missing(x, name)
    if own and containers.is_mutable(x):  # Not `getattr`, which may be the user's and run twice.
        return _if_set(natively(lambda: state[name]), lambda: _missing(x, name))
    try:
        found = getattr(x, name)
    finally:  # Afterwards, as a module may load the attribute on demand.
        _note_lookup(x, name)
    found = natively(lambda: found)
    folding.note_attribute(x, found)
    return _if_set(found, lambda: _missing(x, name))


def _note_lookup(x: Any, name: str) -> None:
    """A module, or an object of which the trace has no copy, may get the attribute later."""
    outside = current().outside
    if isinstance(x, types.ModuleType) or (outside.is_opaque(x) and hasattr(x, "__dict__")):
        found = outside.lookups.find(x, name)
        if type(found) is list:  # Such as `sys.argv`.
            outside.lookups.ask(list.copy, found)


def _note_place(x: Any, name: str) -> None:
    """Call before an attribute is added or deleted, which changes the order of `vars(x)`."""
    trace = current()
    on_some_paths = trace.birth(x) < trace.conditional.start
    if on_some_paths or id(x) in trace.outside.reordered:
        trace.outside.reordered.setdefault(id(x), (x, []))[1].append(name)


def _refuse_unknown_order(x: Any) -> None:
    """All paths share one `__dict__`, whose order is right only if they agree on it."""
    names = current().outside.reordered.get(id(x), (x, []))[1]
    firsts, lasts = [*dict.fromkeys(names)], [*dict.fromkeys(names[::-1])][::-1]
    if firsts != lasts or _DELETED in names:
        raise TraceError(
            "The order of this object's attributes depends on the data.",
            hint="Set them all in `__init__`.",
        )


def _missing(x: Any, name: str) -> AttributeError:
    owner = f"module {x.__name__!r}" if inspect.ismodule(x) else f"{type(x).__name__!r} object"
    return AttributeError(f"{owner} has no attribute {name!r}")


def _bound_to(found: Any, instance: Any, cls: type, name: str) -> Any:
    """What a class has under `name`, as its `instance` gives it, or the class if that is None."""
    if isinstance(found, property) and instance is not None:
        return callee(found.fget)(instance)
    if not hasattr(type(found), "__get__"):
        return _if_set(found, lambda: AttributeError(name))
    describe = special(found, "__get__") or found.__get__
    return current().outside.converted(describe(instance, cls))


def _from_above(proxy: Any, name: str) -> Any:
    """`super().name`."""
    x, cls = proxy.__self__, proxy.__self_class__
    found = current().outside.class_attribute(cls, name, after=proxy.__thisclass__)
    if found is not UNBOUND:
        return _bound_to(found, None if x is cls else x, cls, name)
    if name == "__getattribute__":
        return functools.partial(usual_attribute, x)
    return natively(getattr, proxy, name)


def _is_data(x: Any, name: str) -> bool:
    """Whether an attribute may change between calls, and so must be a hidden argument."""
    if isinstance(x, types.ModuleType):
        return name in vars(x) or not hasattr(type(x), name)
    return not callable(getattr(x, name, None)) and not name.startswith("__")


def method(x: Any, name: str) -> Any:
    """`x.name`, about to be called."""
    if isinstance(x, Either):
        return lambda *args, **kwargs: split(
            x, lambda option: method(option, name)(*args, **kwargs)
        )
    if isinstance(x, Handle):
        return objects.method(x, name)
    if isinstance(x, Tracer) and objects.is_left_to_host(x, name):
        return objects.array_method(x, name)
    if isinstance(x, containers.Text) and hasattr(str, name):
        return objects.text_method(x, name)
    if isinstance(x, Tracer) and hasattr(x.python_type, name):
        return splitting(functools.partial(_array_method, x, name))
    return callee(attribute(x, name))


class Attribute:
    """`x.name` as the target of an assignment."""

    def __init__(self, x: Any, name: str) -> None:
        self.x, self.name = x, name

    @property
    def value(self) -> Any:
        return attribute(self.x, self.name)

    @value.setter
    def value(self, value: Any) -> None:
        split(self.x, lambda x: self._store(x, value))

    @value.deleter
    def value(self) -> None:
        if untraced_callers.is_partly_set(getattr(self.x, "__dict__", {}).get(self.name)):
            untraced_callers.refuse_partly_set(self.x)
        if isinstance(self.x, Handle):
            return objects.delete_attribute(self.x, self.name)
        if _namespace(self.x) is not None:
            raise registry.unsupported(f"Deleting an attribute of a `{type(self.x).__name__}`")
        will_change(self.x, self.name)
        _note_place(self.x, _DELETED)
        delattr(self.x, self.name)

    def _store(self, x: Any, value: Any) -> None:
        name = self.name
        if isinstance(x, Tracer):
            if name in ("real", "imag", "flat"):
                PROPERTIES[name](x)[...] = value
            elif name == "shape" and x.born > current().regions[-1].start:
                x.map = x.reshape(value, copy=False).map
            elif (extras := subclasses.extras_of(x)) and not hasattr(extras.cls, name):
                _store_item(extras.attributes, name, value)
            else:
                raise registry.unsupported(f"Assigning to this `ndarray.{name}`")
        elif isinstance(x, Handle) or (_is_data_of_callers(x, name) and objects.reads_late()):
            objects.set_attribute(x, name, value)
        elif isinstance(inherited := current().outside.class_attribute(type(x), name), property):
            callee(inherited.fset or functools.partial(type(inherited).__set__, inherited))(
                x, value
            )
        elif describe := special(inherited, "__set__"):
            describe(x, value)
        elif isinstance(x, types.FunctionType):
            if not vars(x) and any(x is copy for copy in current().outside.objects):
                raise registry.unsupported("Giving a function its first attribute")
            will_change(vars(x))
            setattr(x, name, value)
        elif (namespace := _namespace(x)) is not None:
            will_rebind(namespace, name)
            namespace[name] = value
        elif callable(x) and containers.container_of(x) and not containers.is_mutable(x):
            if any(x is y for y in containers.reachable(current().outside.copies())):
                raise registry.unsupported("Setting an attribute of a compiled or partial function")
            setattr(x, name, value)
        else:
            will_change(x, name)
            state = getattr(x, "__dict__", {})
            if name not in state or untraced_callers.is_partly_set(state[name]):
                _note_place(x, name)
            (special(x, "__setattr__") or functools.partial(setattr, x))(name, value)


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
            what = "A dict gets a new key that depends on the data."
            record(
                ir.TRUE,
                functools.partial(Error, what, hint=KEY_HINT, where=user_source()),
                (),
                None,
            )
            raise branches.Unreachable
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


@splitting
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
    if getattr(x, "default_factory", None) and tables.is_computed(x, key):
        tables.tabulate(x, (key, callee(x.default_factory)()))
        return _item(x, key)
    is_closed = type(x) in (dict, collections.OrderedDict, collections.Counter)
    if is_closed and (position := tables.position_of(x, key)) is not None:
        return tables.traced("value_at")(x, key, list(x.values()), position)
    if isinstance(x, dict) and type(key) is tuple and any(map(depends_on_data, key)):
        return _choose(x, key, x.__getitem__)
    is_python = isinstance(x, list | tuple | dict | str | collections.deque)
    if is_python and packed_lists.is_picked_at_run_time(x, key):
        return _choose(x, key, x.__getitem__)
    own = isinstance(x, type) and current().outside.class_attribute(x, "__class_getitem__")
    if isinstance(own, classmethod):
        return callee(attribute(x, "__class_getitem__"))(key)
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


def _with_key(key: Any, function: Callable[[Any], Any]) -> Any:
    """`function(key)`, with growing lists in the key as arrays, for each thing that it may be."""
    if any(map(GrowingList.of, parts := key if type(key) is tuple else (key,))):
        return with_arrays(lambda *arrays: split_inside(arrays, function), *parts)
    return split_inside(key, function)


def item(x: Any, key: Any) -> Any:
    return _with_key(key, lambda plain: _item(x, plain))


def owner(x: Any, key: Any) -> Any:
    """`x[key]`, about to be changed, as in `buckets[k].append(v)`.

    If the data picks among containers, merging them would give a copy. So the result is an `Either`
    of the very objects, and the change is made in a branch for each.
    """
    if packed_lists.is_packed_for(x, key) and packed_lists.can_change(x):
        packed_lists.pack(x)
    if tables.has_many_lists(x, key):
        tables.tabulate(x)
    is_arrays = GrowingList.of(x) or containers.Keyed.of(x)
    is_python = type(x) in (list, tuple, dict) and not is_arrays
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
        _with_key(self.key, lambda key: split(self.x, lambda x: _store_item(x, key, value)))

    @value.deleter
    def value(self) -> None:
        splitting(_delete_item)(self.x, self.key)


def _is_ragged_splice(x: Any, key: Any, value: Any) -> bool:
    if type(x) is not list or type(key) is not slice or key.step is not None:
        return False
    return bool(GrowingList.of(x)) or list_methods.is_ragged(value) or _has_late_ends(x, key)


def _has_late_ends(x: list[Any], key: slice) -> bool:
    return any(packed_lists.is_picked_at_run_time(x, end) for end in containers.leaves(key))


def _delete_item(x: Any, key: Any) -> None:
    if _is_ragged_splice(x, key, ()):
        callee(stdlib_bodies.splice)(x, key, ())
    elif type(x) is list and (depends_on_data(key) or GrowingList.of(x)) and type(key) is not slice:
        method(x, "pop")(key)
    elif isinstance(x, dict) and tables.is_computed(x, key):
        tables.remove(x, key)
    else:
        will_change(x)
        (special(x, "__delitem__") or functools.partial(operator.delitem, x))(key)


def _store_item(x: Any, key: Any, value: Any) -> None:
    if isinstance(x, Tracer):
        scalars = isinstance(value, Either) and all(
            isinstance(y, float) or getattr(y, "ndim", 1) == 0 for y in value.options.values()
        )
        split(
            operations.asarray(value, x.dtype) if scalars and x.dtype.kind == "f" else value,
            lambda new: _store_elements(x, _indices(key), new),
        )
    elif isinstance(value, Either) and type(key) is slice:
        split(value, functools.partial(_store_item, x, key))
    elif _is_ragged_splice(x, key, value):
        callee(stdlib_bodies.splice)(x, key, value)
    elif GrowingList.of(x) and not isinstance(key, slice):
        list_methods.store(x, key, value)
    elif method := special(x, "__setitem__"):
        method(key, value)
    elif isinstance(x, dict) and tables.is_computed(x, key):
        tables.tabulate(x, (key, value))
        _store_item(x, key, value)
    elif isinstance(x, np.ndarray):
        raise registry.unsupported("Writing to an array that was made by code without source")
    elif packed_lists.is_packed_for(x, key) and packed_lists.can_change(x):
        packed_lists.pack(x)
        list_methods.store(x, key, value)
    elif isinstance(x, list | collections.deque) and packed_lists.is_picked_at_run_time(x, key):
        _choose(x, key, lambda k: _store_item(x, k, value))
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


def updating(target: Item | Attribute, name: str) -> Callable[[Any], None]:
    """The rest of `target += ...`, with the target already read."""
    old = target.value

    def update(operand: Any) -> None:
        new = operate_in_place(name, old, operand)
        through_view = (
            isinstance(target.x, Tracer)
            and new is old
            and old.kind is Kind.ARRAY
            and old.storage is target.x.storage
        )
        is_arrays = GrowingList.of(target.x) or containers.Keyed.of(target.x)
        is_row = new is old and (GrowingList.of(old) or getattr(old, "kind", None) is Kind.ARRAY)
        if not (
            through_view or (is_row and is_arrays)
        ):  # Otherwise the operator has written the target already.
            target.value = new

    return update
