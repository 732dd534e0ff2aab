"""Reading and writing variables and attributes in rewritten code."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.errors import TraceError, user_source
from rlx.trace.arrays import subclasses
from rlx.trace.arrays.tracer import (
    PROPERTIES,
    UNTRACED_KINDS,
    Kind,
    Tracer,
    lift,
)
from rlx.trace.core import containers, coverage
from rlx.trace.core.handles import Handle, real_error
from rlx.trace.core.members import record_member
from rlx.trace.core.path_dependent import Either
from rlx.trace.core.placeholders import Keyed
from rlx.trace.core.python_state import Entry, will_change
from rlx.trace.core.runtime_errors import check
from rlx.trace.core.state import UNBOUND, current
from rlx.trace.flow import branches, untraced_callers
from rlx.trace.flow.branches import special, split, splitting
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.list_reads import with_arrays
from rlx.trace.numpy import registry
from rlx.trace.python.calls import callee
from rlx.trace.python.items import Item, store_item
from rlx.trace.python.operators import natively, operate_in_place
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
    member = record_member(x) if type(x) is not dict else None
    if member and name in member.pool.fields and not hasattr(type(inherited), "__set__"):
        return member.read(name, lambda: None)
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
                store_item(extras.attributes, name, value)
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
        elif (member := record_member(x)) and not special(x, "__setattr__"):
            member.write(name, value)
        else:
            will_change(x, name)
            state = getattr(x, "__dict__", {})
            if name not in state or untraced_callers.is_partly_set(state[name]):
                _note_place(x, name)
            (special(x, "__setattr__") or functools.partial(setattr, x))(name, value)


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
        is_arrays = GrowingList.of(target.x) or Keyed.of(target.x) or record_member(target.x)
        is_row = new is old and (GrowingList.of(old) or getattr(old, "kind", None) is Kind.ARRAY)
        if not (
            through_view or (is_row and is_arrays)
        ):  # Otherwise the operator has written the target already.
            target.value = new

    return update
