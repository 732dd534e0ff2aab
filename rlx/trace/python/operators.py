"""Python's operators on anything: tracers, values that depend on the path, the user's objects."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import deque
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np

from rlx import ir
from rlx.errors import TraceError
from rlx.ir import integers
from rlx.ir.types import kind
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import dtypes, indexing, operations, subclasses
from rlx.trace.arrays.tracer import UNTRACED_KINDS, Kind, Tracer, depends_on_data, lift, number
from rlx.trace.core import containers, coverage, cpython
from rlx.trace.core.containers import Text
from rlx.trace.core.handles import Handle
from rlx.trace.core.identities import KEEP_IDENTITIES
from rlx.trace.core.members import record_member
from rlx.trace.core.path_dependent import Either, options_of
from rlx.trace.core.placeholders import Keyed, is_boxed
from rlx.trace.core.python_state import Contents, will_change
from rlx.trace.core.runtime_errors import refuse_unless
from rlx.trace.core.state import current
from rlx.trace.core.world import start_again
from rlx.trace.flow import branches, list_reads, loops, packed_lists, untraced_callers
from rlx.trace.flow.branches import Thunk, boolean, special, split, splitting, truth
from rlx.trace.flow.combinators import make_enumerate
from rlx.trace.flow.growing_lists import GrowingList
from rlx.trace.flow.indexed_iterables import Series, make_range
from rlx.trace.flow.list_reads import with_arrays
from rlx.trace.flow.signals import NO_VARIABLES, Return, Signal, Variables
from rlx.trace.flow.signatures import EqualSignature
from rlx.trace.host.unrewritten import called_back
from rlx.trace.numpy import registry
from rlx.trace.python import stdlib_bodies, tables, text
from rlx.trace.python.sealed import GrowingTuple, sealed, unwrapped
from rlx.trace.syntax.source import is_from_dataclass
from rlx.trace.world import folding, objects
from rlx.trace.world.calls import HostFunction
from rlx.trace.world.natures import READS

_TUPLES = (tuple, GrowingTuple)

_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
_format = text.deferring(operator.mod)


def natively(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call code that is not rewritten, while tracing. An array that it returns is a constant."""
    current().outside.expose(getattr(function, "__self__", None), *args, *kwargs.values())
    outcome, is_new = cpython.call(function, *args, **kwargs)
    if type(outcome) is np.ndarray and outcome.dtype.kind not in UNTRACED_KINDS:
        return lift(outcome)
    if is_new and not isinstance(outcome, Tracer | int | float | str | tuple):
        current().made(outcome)
    return outcome


def if_(test: Any, yes: Thunk, no: Thunk, variables: Variables = NO_VARIABLES) -> Any:
    return branches.branch(truth(test), yes, no, variables)


def _settled(x: Any, outcome: bool) -> Any:
    """`x`, on a path where its truth is known."""
    return outcome if isinstance(x, Tracer) and x.python_type is bool else x


def and_(a: Any, b: Thunk) -> Any:
    return split(a, lambda x: if_(x, b, lambda: _settled(x, False)))


def or_(a: Any, b: Thunk) -> Any:
    return split(a, lambda x: if_(x, lambda: _settled(x, True), b))


def not_(test: Any) -> Any:
    outcome = truth(test)
    return number(~outcome) if isinstance(outcome, ir.Value) else not outcome


def _is_scalar(x: Any) -> bool:
    return (
        x.kind is not Kind.ARRAY
        if isinstance(x, Tracer)
        else isinstance(x, int | float | np.number)
    )


def _promoted(x: Any, partner: Any) -> Any:
    """`x` as one float, if it is an `Either` of scalars that all promote to that with `partner`.

    This saves a branch in `total += x[i]`, where `total` is `0` or a float, depending on the path.
    """
    if not isinstance(x, Either) or not isinstance(partner, Tracer) or dtypes.is_python(partner):
        return x
    if not all(map(_is_scalar, options_of(x))):
        return x
    found = {dtypes.promote(dtypes.operand_type(option), partner.dtype) for option in options_of(x)}
    return (
        operations.asarray(x, dtype) if len(found) == 1 and kind(dtype := found.pop()) == "f" else x
    )


def _is_text(x: Any) -> bool:
    keys = x.options if isinstance(x, Either) else [EqualSignature(x)]
    return all(isinstance(key, EqualSignature) and type(key.value) is str for key in keys)


def operate(name: str, *operands: Any) -> Any:
    """Apply the operator with this name in `operator`, such as "add" or "lt"."""
    if name in ("eq", "ne") and Either in map(type, operands) and all(map(_is_text, operands)):
        # Each string has one label, so no branch is needed for each pair that the two may be.
        labels = (
            current().label(EqualSignature(x)) if type(x) is str else x.selector for x in operands
        )
        return number((ir.ops.equal if name == "eq" else ir.ops.not_equal)(*labels))
    if len(operands) == 2:
        operands = _promoted(*operands), _promoted(*operands[::-1])
    return subclasses.inherit(_operate(name, *operands), operands)


@splitting
def _operate(name: str, a: Any, *others: Any) -> Any:
    if _python_type(a) is complex and others and _python_type(others[0]) is np.float64:
        # `np.float64` is a subclass of `float`, so Python's complex never asks NumPy.
        others = (number(operations.asarray(others[0]).value),)
    if name in _MIRRORED and any(x is None for x in (a, *others)):
        a, others = _emptied(a), (_emptied(*others),)
    if _are_tuples(a, *others) and (name == "add" or name in _MIRRORED):
        if name == "add":
            return sealed(loops.concatenated(a, *others))
        return _compare_growing(name, a, *others)
    if others and (Keyed.of(a) or Keyed.of(*others)):
        return tables.operate(name, a, *others)
    if name in ("pos", "neg") and Keyed.of(a):
        return tables.signed(name, a)
    if name == "mul" and (
        made := packed_lists.repeated(a, *others) or packed_lists.repeated(others[0], a)
    ):
        return made
    is_growing = any(map(GrowingList.of, (a, *others)))
    if is_growing and name == "add" and type(a) is type(others[0]) is list:
        return loops.concatenated(a, *others)
    if is_growing and name == "add" and type(a) is type(others[0]) is deque:
        loops.extend(joined := _empty_like(a), loops.concatenated(a, *others))
        return joined
    classes = set(map(_python_type, (a, *others))) if name == "mul" else ()
    if classes in ({list, int}, {deque, int}) and (
        is_growing or any(map(depends_on_data, (a, *others)))
    ):
        items, times = (a, *others) if is_extendable(a) else (*others, a)
        repeated = _empty_like(items)
        loops.each(make_range(times), lambda _: loops.extend(repeated, items))
        return repeated
    if name in ("eq", "ne") and type(a) is type(others[0]) is list and not (a and others[0]):
        filled = boolean(a or others[0])
        return filled if name == "ne" else not_(filled)
    if is_growing and name in _MIRRORED and type(a) is type(others[0]):
        return _compare_growing(name, a, *others)
    if is_growing and any(getattr(x, "ndim", 0) for x in (a, *others)):
        return with_arrays(functools.partial(_operate, name), a, *others)
    if name == "ne" and special(a, "__eq__") and type(a).__ne__ is object.__ne__:
        return not_(_operate("eq", a, *others))
    method = special(a, f"__{name}__")
    if method and name in _MIRRORED and type(others[0]) is type(a) and is_generated(method):
        names = [field.name for field in dataclasses.fields(a) if field.compare]
        return _compare_sequences(
            name, *([current().outside.hooks.attribute(x, n) for n in names] for x in (a, *others))
        )
    if method and (outcome := method(*others)) is not NotImplemented:
        return outcome
    reflected = others and special(others[0], f"__{_MIRRORED.get(name, 'r' + name)}__")
    if reflected and (outcome := reflected(a)) is not NotImplemented:
        return outcome
    if name == "mod" and isinstance(a, str):
        return _format(a, *others)
    if any(_is_library_object(x) or coverage.members_of(x) for x in (a, *others)):
        return on_library_objects(getattr(operator, f"__{name}__"), a, *others)
    if name not in _MIRRORED or isinstance(a, Tracer):
        return natively(getattr(operator, f"__{name}__"), a, *others)
    alike = any(isinstance(a, cls) and isinstance(others[0], cls) for cls in (tuple, list))
    if alike and untraced_callers.is_traced(a, *others):
        return _compare_sequences(name, a, others[0])
    if name in ("eq", "ne") and all(map(_is_equal_only_to_itself, (a, *others))):
        return _identical(a, *others) if name == "eq" else not_(_identical(a, *others))
    untraced_callers.refuse_partly_set(a, *others)
    with called_back(a, *others):
        return natively(getattr(operator, f"__{name}__"), a, *others)


def _empty_like(items: Any) -> Any:
    return current().made([] if type(items) is list else deque(maxlen=items.maxlen))


def _emptied(x: Any) -> Any:
    """A plain container in place of one whose items the data decides, where those do not matter."""
    if type(x) in (list, deque, *tables.CLASSES):
        return type(x)()
    return () if type(x) is GrowingTuple else x


def _is_equal_only_to_itself(x: Any) -> bool:
    return x is None or (containers.is_mutable(x) and type(x).__eq__ is object.__eq__)


def _is_library_object(x: Any) -> bool:
    return folding.needs_the_host(x) or id(x) in current().world.origins or isinstance(x, PurePath)


def on_library_objects(function: Callable[..., Any], *operands: Any) -> Any:
    """An operator: now if its operands are known, and else on the host."""
    host = HostFunction(function, READS, function.__name__)
    return folding.folded(
        host, lambda *given: natively(registry.evaluate, function, given, {}), *operands
    )


def is_generated(method: Any) -> bool:
    """Whether `dataclasses` wrote a method, which then has no source."""
    return is_from_dataclass(method.__code__)


def _compare_sequences(name: str, a: Any, b: Any) -> Any:
    """Python's comparison of two lists or tuples, with a branch for each pair of items."""
    if not a or not b:
        return getattr(operator, name)(len(a), len(b))
    decided = (lambda: name == "ne") if name in ("eq", "ne") else lambda: operate(name, a[0], b[0])
    equal = a[0] is b[0] or operate("eq", a[0], b[0])
    return if_(equal, lambda: _compare_sequences(name, a[1:], b[1:]), decided)


def _are_tuples(*operands: Any) -> bool:
    """Whether they all are, and the data decides the length of one."""
    classes = set(map(type, operands))
    return len(operands) == 2 and GrowingTuple in classes and classes <= {tuple, GrowingTuple}


def _compare_growing(name: str, a: Any, b: Any) -> Any:
    """`_compare_sequences` as a loop, for those whose length the data decides."""
    a, b = unwrapped(a), unwrapped(b)
    sizes = [number(y.length()) if (y := GrowingList.of(x)) else len(x) for x in (a, b)]

    def look(i: Any) -> Signal:
        x, y = (current().outside.hooks.item(items, i) for items in (a, b))
        list_reads.refuse_nan(x)
        decided = (lambda: name == "ne") if name in ("eq", "ne") else lambda: operate(name, x, y)
        return if_(operate("eq", x, y), lambda: None, lambda: Return(decided()))

    shorter = integers.clamp(indexing.integer(sizes[0]), None, indexing.integer(sizes[1]))
    signal = loops.each(make_range(number(shorter)), look) if a and b else None
    return split(signal, lambda x: operate(name, *sizes) if x is None else x.value)


def _python_type(x: Any) -> type:
    return x.python_type if isinstance(x, Tracer) else type(x)


def is_extendable(x: Any) -> bool:
    """Whether `x += items` uses them up at once."""
    return type(x) in (list, deque)


def operate_in_place(name: str, a: Any, b: Any) -> Any:
    return _operate_in_place(name, _promoted(a, b), _promoted(b, a))


@splitting
def _operate_in_place(name: str, a: Any, b: Any) -> Any:
    if _are_tuples(a, b):
        return _operate(name, a, b)
    if (Keyed.of(a) or Keyed.of(b)) and not is_extendable(a):
        return tables.operate(f"i{name}", a, b)
    is_count = _python_type(b) is int or (isinstance(b, Tracer) and b.kind is Kind.SCALAR)
    if name == "mul" and is_extendable(a) and is_count and (GrowingList.of(a) or type(b) is Tracer):
        return current().outside.converted(stdlib_bodies.repeat_in_place)(a, b)
    # For `list += array`, Python asks the array first, so it adds and does not extend.
    if GrowingList.of(a) and isinstance(b, Tracer):
        return _operate(name, a, b)
    is_ragged = GrowingList.of(b) or Keyed.of(b) or isinstance(b, Series | loops.Comprehension)
    if name == "add" and is_extendable(a) and (GrowingList.of(a) or is_ragged):
        loops.extend(a, b)
        return a
    if method := special(a, f"__i{name}__"):
        return _operate(name, a, b) if (outcome := method(b)) is NotImplemented else outcome
    if folding.needs_the_host(a):
        return objects.apply(getattr(operator, f"__i{name}__"), a, b)
    if folding.needs_the_host(b) and isinstance(a, Tracer) and a.kind is Kind.ARRAY:
        b = operations.asarray(b)
    if name == "add" and type(a) is list and isinstance(b, Handle):
        loops.extend(a, b)
        return a
    if not hasattr(type(a), f"__i{name}__"):
        return _operate(name, a, b)
    will_change(a)
    untraced_callers.use_iterator(b)
    return getattr(operator, f"__i{name}__")(lift(a) if isinstance(a, np.ndarray) else a, b)


def _identical(a: Any, b: Any) -> Any:
    """`a is b`. Merging paths makes new arrays, so this is refused where it could mislead."""
    if isinstance(a, Either) or isinstance(b, Either):
        return splitting(_identical)(a, b)
    if a is b:
        return True
    for x in (a, b) if type(a) is type(b) and containers.is_mutable(a) else ():
        if marker := branches.moved_away(Contents(x)):
            marker.need()
    if all(isinstance(x, Tracer) and x.kind is Kind.ARRAY for x in (a, b)):
        for packed in current().packed_arguments.values():
            packed.compare_arrays(a.storage, b.storage)
    if isinstance(a, _TUPLES) and isinstance(b, _TUPLES):
        what = "`is` compares equal tuples, which have no identity in compiled code."
        differ = operations.asarray(_surely_differ(a, b)).value
        refuse_unless(differ, what, "Compare their positions, or use `==`.")
    if isinstance(a, Handle) and objects.class_of(b) is a.cls and not _are_callers(a, b):
        return objects.apply(operator.is_, a, b)
    if isinstance(b, Handle) and type(a) is b.cls:
        return objects.apply(operator.is_, a, b)
    for x, y in ((a, b), (b, a)):
        if isinstance(x, Tracer) and x.python_type is type(y) and isinstance(y, bool | np.bool_):
            return boolean(x == y)
        is_number = isinstance(x, Tracer) and x.kind is not Kind.ARRAY
        if is_number and x.python_type is _python_type(y):
            raise TraceError("A traced number has no identity for `is` to test.", hint="Use `==`.")
        merged = isinstance(x, Tracer) and isinstance(y, Tracer) and _may_be(x, y)
        doubles = current().doubles
        copies = type(x) is type(y) and all(id(z) in doubles or is_boxed(z) for z in (x, y))
        if copies or any(y is other for other in doubles.get(id(x), ())):
            return _have_one_identity(a, b)
        if merged:
            raise TraceError(
                "Whether these two are the same object depends on the path taken.",
                hint="Keep a flag that says so, and test that.",
            )
    return False


def _surely_differ(a: Any, b: Any) -> Any:
    """Whether two parts of tuples cannot be copies of one thing."""
    if isinstance(a, Either) or isinstance(b, Either):
        return splitting(_surely_differ)(a, b)
    if isinstance(a, tuple) and isinstance(b, tuple):
        are_unlike = type(a) is not type(b) or len(a) != len(b)
        return are_unlike or functools.reduce(operator.or_, map(_surely_differ, a, b), False)
    if isinstance(a, _TUPLES) and isinstance(b, _TUPLES):
        return operate("ne", a, b)
    if _is_scalar(a) and _is_scalar(b):
        return boolean((a != b) & (a == a))
    return a != b if type(a) is type(b) is str else not_(_identical(a, b))


def _have_one_identity(a: Any, b: Any) -> Any:
    first, second = map(record_member, (a, b))
    if first and second:
        return first.pool is second.pool and first.home == second.home
    if not (identities := current().identities):
        start_again(KEEP_IDENTITIES)
    return number(ir.ops.equal(identities.of(a), identities.of(b)))


def _are_callers(a: Any, b: Any) -> bool:
    return all(isinstance(x, Handle) and x.position is not None for x in (a, b))


def _may_be(x: Tracer, y: Tracer) -> bool:
    """Whether two tracers may stand for one array object on some path."""
    if x.storage is y.storage:
        is_ragged = axes.is_ragged(x.dims) != axes.is_ragged(y.dims)  # A loop may have padded one.
        return is_ragged or x.map.outline() == y.map.outline()
    hubs = [link.hub for link in x.storage.links]
    return y.storage in (*hubs, *x.storage.twins) or any(
        link.hub in hubs for link in y.storage.links
    )


def find(items: Any, wanted: Any) -> Any:
    """The position of the first item that equals `wanted`, or None."""

    def look(pair: Any) -> Signal:
        position, x = pair
        return if_(x is wanted or operate("eq", x, wanted), lambda: Return(position), lambda: None)

    return branches.returned(loops.each(make_enumerate(items), look))


def _contains(item: Any, collection: Any) -> Any:
    def within(x: Any) -> Any:
        if type(x) in tables.CLASSES:
            return tables.with_pattern(x, item, lambda key: _has(key, x))
        return split(item, lambda option: _has(option, x))

    return split(collection, within)


def _has(item: Any, collection: Any) -> Any:
    if GrowingList.of(collection):
        return not_(_identical(find(collection, item), None))
    if method := special(collection, "__contains__"):
        return boolean(method(item))
    if isinstance(collection, Handle) or (isinstance(item, Handle) and item.position is None):
        return objects.apply(operator.contains, collection, item)
    if isinstance(collection, Tracer):
        return boolean(np.any(collection == item))
    if (
        type(collection) in tables.CLASSES
        and (at := tables.position_of(collection, item)) is not None
    ):
        return at >= 0
    untraced_callers.use_iterator(collection)
    untraced_callers.use_keys(collection, item)
    listed = isinstance(collection, list | tuple | deque) and (
        untraced_callers.is_traced(item, collection) or id(item) in current().doubles
    )
    if isinstance(collection, str):
        return (str(item) if isinstance(item, Text) else item) in collection
    if not (listed or operations.has_tracer(item)):
        with called_back(item, *[] if isinstance(collection, dict | set) else [collection]):
            return item in collection
    if isinstance(collection, range) and isinstance(item, Tracer):
        steps = (item - collection.start) / collection.step
        return boolean((steps >= 0) & (steps < len(collection)) & (steps % 1 == 0))
    found: Any = False
    for candidate in (
        untraced_callers.like(item, collection)
        if isinstance(collection, dict | set)
        else collection
    ):
        found = or_(found, lambda x=candidate: x is item or boolean(operate("eq", item, x)))  # type: ignore[misc]
    return found


def compare(names: tuple[str, ...], a: Any, b: Any, *later: Thunk) -> Any:
    """A chain of comparisons, whose operands after the second are evaluated only if needed."""
    name = names[0]
    if name in ("is", "is not", "in", "not in"):
        outcome = _identical(a, b) if name.startswith("is") else _contains(a, b)
        outcome = not_(outcome) if "not" in name else outcome
    else:
        outcome = operate(name, a, b)
    return (
        and_(outcome, lambda: compare(names[1:], b, later[0](), *later[1:])) if later else outcome
    )
