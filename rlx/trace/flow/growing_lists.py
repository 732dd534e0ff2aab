"""Lists that a loop or a branch appends to. Their last item, a `Tail`, stands for all it added."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlx import ir, passes
from rlx.errors import TraceError
from rlx.ir import integers
from rlx.ir.types import FLOAT64
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays import indexing, operations
from rlx.trace.arrays.storage import Storage, entangle, with_hubs
from rlx.trace.arrays.tracer import PYTHON_TYPES, Kind, Tracer, new_array, number
from rlx.trace.arrays.views import Start, Strides
from rlx.trace.core import containers
from rlx.trace.core.containers import Tail, is_open
from rlx.trace.core.path_dependent import Either, either, options_of
from rlx.trace.core.python_state import will_change
from rlx.trace.core.runtime_errors import check, refuse_unless
from rlx.trace.core.state import current, now
from rlx.trace.flow import branches
from rlx.trace.flow.joins import Signature, signature_of
from rlx.trace.host.results import TreeTemplate

_CODE = np.dtype(np.int8)
#: How many different strings or members of an enum one place in the rows may hold.
_MOST_LABELS = 64


class Uneven(TraceError):
    """The trips of a loop do not all append as many items."""


class _Model:
    """What each row is like: a number, an array, a label such as a string, or a tree of those.

    Unless it is `strict`, rows may differ in the kind of a number, as `0`, `0.5` and a float64 do.
    The stacks of the leaves are then followed by one that tells the variant of each but an array.
    """

    def __init__(self, item: Any, *, strict: bool) -> None:
        self.item, self.strict, self.born = containers.map_tree(typical, item), strict, now()
        self.outline = list(map(signature_of, containers.nodes(self.item)))
        #: For each leaf, the signatures that it has had.
        self.variants = [[signature_of(x)] for x in _numbers(self.item)]
        self.types = [_type_of(s) for (s,) in self.variants]
        self.coded = [i for i, (s,) in enumerate(self.variants) if s[0] != "array" and not strict]
        #: Where NumPy would have put each array's elements, if that is the same in every row.
        self.strides = list(map(_strides, _numbers(self.item)))
        #: The storages of the arrays appended, and whether two rows may be one array.
        self.sources: set[Storage] = set()
        self.repeats = False
        #: Whether the stacks must keep their size.
        self.is_sized = strict
        if any(axes.is_ragged(x.shape) for x in self.types) or not self.fits(item):
            raise _mismatch()

    def fits(self, item: Any) -> bool:
        found = [options_of(node) for node in containers.nodes(item)]
        return len(found) == len(self.outline) and all(map(self._holds, self.outline, found))

    def _holds(self, usual: Signature, options: list[Any]) -> bool:
        if not self.strict and _is_label(usual):
            return all(_is_label(signature_of(x)) for x in options)
        if self.strict or usual[0] != "scalar":
            return all(signature_of(x) == usual for x in options)
        allowed = [("scalar", kind, usual[2]) for kind in (Kind.PYTHON, Kind.SCALAR)]
        allowed += [signature_of(0)] * (usual[2] == FLOAT64)
        # A None that a test has ruled out is still among the options.
        present = [x for x in options if x is not None]
        return bool(present) and all(signature_of(x) in allowed for x in present)

    def made_of(self, leaves: list[Any]) -> Any:
        rest = iter(leaves)
        return containers.map_tree(lambda x: next(rest) if _is_stored(x) else x, self.item)

    def __call__(self, count: Any, head: Any, *stacks: Any) -> list[Any]:
        """The items, on the host."""
        columns = [
            np.asarray(x) if s[0] == "scalar" else x for x, (s, *_) in zip(stacks, self.variants)
        ]
        codes = {i: np.asarray(x) for i, x in self.codes(stacks).items()}

        def leaf(row: int, i: int) -> Any:
            row = (head + row) % len(columns[i])
            signature = self.variants[i][codes[i][row] if i in codes else 0]
            if _is_label(signature):
                return _label(signature)
            tag, kind, dtype = signature
            if tag == "array":
                return columns[i][row, ...]
            return PYTHON_TYPES[dtype](columns[i][row]) if kind is Kind.PYTHON else columns[i][row]

        items = [self.made_of([leaf(row, i) for i in range(len(columns))]) for row in range(count)]
        has_text = any(isinstance(x, containers.Text) for x in containers.nodes(self.item))
        return TreeTemplate(items)() if has_text else items

    def codes(self, stacks: Sequence[Any]) -> dict[int, Any]:
        """The stacks that tell variants apart, for the leaves that have several."""
        pairs = zip(self.coded, stacks[len(self.types) :])
        return {i: stack for i, stack in pairs if len(self.variants[i]) > 1}

    def include(self, numbers: list[Any]) -> None:
        """Allow for a row of these. A loop that has read rows before must then be traced again."""
        before = self.strides, self.variants
        pairs = zip(self.strides, map(_strides, numbers))
        self.strides = [old if old == new else None for old, new in pairs]
        self.variants = [
            list(dict.fromkeys([*known, *map(signature_of, options_of(x))]))
            for known, x in zip(self.variants, numbers)
        ]
        if any(len(found) > _MOST_LABELS for found in self.variants):
            raise _mismatch()
        if (self.strides, self.variants) != before:
            current().revised.append(self.born)

    def note_source(self, storage: Storage) -> None:
        trace, sources = current(), {*with_hubs(storage), *storage.twins}
        start = max((region.start for region in trace.regions if region.is_loop), default=0)
        again = sources & self.sources or any(x.born < start for x in with_hubs(storage))
        self.sources.update(with_hubs(storage))
        if again and not self.repeats:
            self.repeats = True
            trace.revised.append(self.born)


def typical(*items: Any) -> Any:
    """Of the things that `items` may be, the one whose stack can best hold the others."""

    def width(x: Any) -> tuple[bool, ...]:
        tag, *details = signature_of(x)
        return x is not None, tag == "scalar" and details[1] == FLOAT64

    return max((option for x in items for option in options_of(x)), key=width)


def _strides(x: Any) -> Strides:
    found = {option.map.strides if isinstance(option, Tracer) else () for option in options_of(x)}
    return found.pop() if len(found) == 1 else None


def _is_number(x: Any) -> bool:
    return signature_of(typical(x))[0] in ("array", "scalar")


def _label(signature: Signature) -> Any:
    return signature[1].thing if signature[0] == "object" else signature[-1]


def _is_label(signature: Signature) -> bool:
    return signature[0] in ("equal", "object") and isinstance(_label(signature), str | enum.Enum)


def _is_stored(x: Any) -> bool:
    return _is_number(x) or _is_label(signature_of(typical(x)))


def _numbers(item: Any) -> list[Any]:
    return list(filter(_is_stored, containers.leaves(item)))


def _type_of(signature: Signature) -> ir.Type:
    if _is_label(signature):
        return ir.Type(_CODE)
    return ir.Type(*signature[1:]) if signature[0] == "array" else ir.Type(signature[2])


def _code(x: Any, variants: list[Signature]) -> ir.Value:
    def code(option: Any) -> ir.Value:
        return ir.constant(variants.index(signature_of(option)), _CODE)

    return x.select(code) if isinstance(x, Either) else code(x)


def present(x: Any) -> Any:
    if not isinstance(x, Either):
        return x
    what = "A list of numbers has None in it on this path."
    refuse_unless(x.holds(lambda option: option is not None), what, "Use NaN in place of None.")
    return x.only(lambda option: option is not None)


def _stored(x: Any, dtype: np.dtype) -> ir.Value:
    value = operations.asarray(x, dtype).value
    if dtype == FLOAT64 and signature_of(0) in map(signature_of, options_of(x)):
        whole = (
            x.holds(lambda y: signature_of(y) == signature_of(0))
            if isinstance(x, Either)
            else ir.TRUE
        )
        what = "A list whose length depends on the data gets floats, and an int past 2**53."
        refuse_unless(~whole | (ir.ops.absolute(value) < 2.0**53), what, "Make it a float.")
    return value


def _mismatch() -> TraceError:
    return TraceError(
        "The items of a list whose length or order depends on the data differ in type or in shape.",
        hint="Allocate an array at its full size, fill it in, and slice it at the end.",
    )


def _row(stack: Tracer, i: Start) -> Tracer:
    rank = stack.ndim - 1
    steps = ([int(axis == source - 1) for axis in range(rank)] for source in range(rank + 1))
    return Tracer(stack.storage, stack.map.mapped([i, *[0] * rank], steps, stack.dims[1:]))


def _place(rows: Tail, position: Any) -> Any:
    """The row that holds the item at a position."""
    head = indexing.integer(rows.head)
    if isinstance(head, int) and (not head or isinstance(position, int)):
        return (head + position) % capacity(rows) if head else position
    return (position + head) % capacity(rows)


def _in_order(rows: Tail) -> Sequence[Tracer]:
    """The stacks, with the first item in the first row."""
    if isinstance(rows.head, int) and not rows.head:
        return rows.stacks
    places = _place(rows, ir.ops.iota(size=capacity(rows)))
    return [new_array(ir.ops.gather(stack.value, places)) for stack in rows.stacks]


def _item(rows: Tail, position: Start) -> Any:
    model, codes, i = rows.model, rows.model.codes(rows.stacks), _place(rows, position)

    def variant(leaf: int, signature: Signature) -> Any:
        if _is_label(signature):
            return _label(signature)
        row = _row(rows.stacks[leaf], i)
        if signature[0] == "array":
            if model.repeats and row.storage not in row.storage.twins:
                row.storage.twins.append(row.storage)
            return Tracer(row.storage, row.map._replace(strides=model.strides[leaf]))
        # Known rows stay views of one stack, which makes an array of them cheap. Others are read
        # at once, so that the stack can be written in place.
        stays = signature[2] == row.dtype and isinstance(i, int)
        view = row if stays else new_array(ir.astype(row.value, signature[2]))
        return Tracer(view.storage, view.map, signature[1])

    def leaf(position: int, signatures: list[Signature]) -> Any:
        options: dict[Any, Any] = {x: variant(position, x) for x in signatures}
        selector: ir.Value = current().label(signatures[0])
        for code, signature in enumerate(signatures[1:], 1):
            taken = ir.ops.equal(_row(codes[position], i).value, code)
            selector = ir.select(taken, current().label(signature), selector)
        return either(selector, options)

    return model.made_of([leaf(*pair) for pair in enumerate(model.variants)])


def freeze(item: Any) -> Any:
    """A container among the rows is a copy, so neither it nor the original may change."""
    current().doubles |= {id(x): (x,) for x in containers.nodes(item) if containers.is_mutable(x)}
    return item


def read_only(copy: Any) -> Any:
    """What stands for things that the program may also hold, and so must not be changed."""
    for x in (option for part in containers.nodes(copy) for option in options_of(part)):
        if isinstance(x, Tracer) and x.kind is Kind.ARRAY:
            x.writeable = None
    return freeze(copy)


def capacity(rows: Tail) -> int:
    return axes.bound(rows.stacks[0].dims[0]) if rows.stacks else 1 << 62


def open_rows(items: list[Any], like: Any, room: Callable[[int], int], *, strict: bool) -> None:
    """Make ready for items `like` one, as many as `room(the bytes of one)`."""
    model = like.model if isinstance(like, Tail) else _Model(like, strict=strict)
    size = max(room(row_bytes(model)), 1)
    types = model.types + [ir.Type(_CODE)] * len(model.coded)
    will_change(items)
    items.append(Tail(model, 0, 0, *(operations.full((size, *x.shape), 0, x.dtype) for x in types)))


def row_bytes(model: _Model) -> int:
    return sum(x.nbytes for x in model.types)


def _restack(items: Any, count: Start, stacks: Sequence[Tracer], head: Start = 0) -> None:
    """Give the rows new stacks, so that the items that have been read stay as they are."""
    rows = items[-1]
    if rows.model.strict:
        raise Uneven("This loop does more than append to a list.")
    _share_memory(stacks, rows)
    will_change(items)
    items[-1] = Tail(rows.model, number(count), number(head), *stacks)


def _share_memory(stacks: Sequence[Tracer], rows: Tail) -> None:
    """The arrays among the items are the same ones in new stacks. Numbers have no memory."""
    for new, old, (signature, *_) in zip(stacks, rows.stacks, rows.model.variants):
        if signature[0] == "array":
            entangle(new.storage, old.storage)


def enlarge(items: list[Any], room: Callable[[int], int]) -> None:
    """Make ready for `room(the bytes of one)` more items."""
    spare = current().made([])
    open_rows(spare, items[-1], room, strict=False)
    _restack(items, indexing.integer(items[-1].count), _stacked(items[-1], spare[0]))


def _stacked(*parts: Tail) -> list[Tracer]:
    return [operations.concatenate(list(stacks), 0) for stacks in zip(*map(_in_order, parts))]


def absorb(items: list[Any], room: Callable[[int], int] = lambda size: 0) -> None:
    """Make rows of all the items, so that their positions can depend on the data."""
    if not is_open(items):
        open_rows(items, typical(*items), room, strict=False)
    *fixed, rows = items
    if fixed:
        first = current().made([])
        open_rows(first, rows, lambda _: len(fixed), strict=False)
        for item in fixed:
            append(first, item)
        _restack(items, length(items), _stacked(first[0], rows))
        _share_memory(items[-1].stacks, first[0])
        _keep(items, [items[-1]])


def open_window(window: Any, like: Any) -> None:
    """Make rows of a deque with a `maxlen`, which needs no more room than that."""
    fixed = list(window)
    will_change(window)
    window.clear()
    open_rows(window, typical(like, *fixed), lambda _: window.maxlen, strict=False)
    window[0].model.is_sized = True
    for item in fixed:
        append(window, item)


def _keep(items: Any, kept: list[Any]) -> None:
    items.clear()
    items.extend(kept)


def rearrange(items: list[Any], sources: ir.Value, change: int = 0) -> None:
    """Move the items at `sources` to the front, and add `change` to their number."""
    places = _place(items[-1], sources)
    moved = [new_array(ir.ops.gather(stack.value, places)) for stack in items[-1].stacks]
    _restack(
        items, integers.clamp(integers.linear((1, length(items)), (1, change)), 0, None), moved
    )


def trim(items: list[Any], front: Start, back: Start) -> None:
    """Drop some items at each end."""
    rows, count = items[-1], integers.linear((1, length(items)), (-1, front), (-1, back))
    stacks = [new_array(stack.value) for stack in rows.stacks]
    _restack(items, integers.clamp(count, 0, None), stacks, _place(rows, front))


def _set_row(stack: Tracer, i: Start, value: ir.Value) -> None:
    # Not an ordinary write, which would put the stack's twins in doubt.
    stack.storage.replace(_row(stack, i).map.write(stack.storage.read(), value))


def put(rows: Tail, position: Start, item: Any) -> None:
    """Write an item into a row that nothing has been read from."""
    trace, place = current(), _place(rows, position)
    older = (
        trace.birth(x) <= trace.conditional.start
        for x in containers.nodes(item)
        if containers.is_mutable(x)
    )
    if not rows.model.fits(item) or any(older):
        raise _mismatch()
    numbers = list(map(present, _numbers(freeze(item))))
    rows.model.include(numbers)
    for i, codes in rows.model.codes(rows.stacks).items():
        _set_row(codes, place, _code(numbers[i], rows.model.variants[i]))
    for stack, x in zip(rows.stacks, numbers):
        if _is_number(x):
            _set_row(stack, place, _stored(x, stack.dtype))
        for array in options_of(x):
            if isinstance(array, Tracer) and array.kind is Kind.ARRAY:
                entangle(stack.storage, array.storage)
                rows.model.note_source(array.storage)


def append(items: list[Any], item: Any) -> None:
    will_change(items)
    if not is_open(items):
        return items.append(item)
    if containers.is_window(items):
        excess = integers.linear((1, length(items)), (1, 1 - items.maxlen))
        trim(items, integers.clamp(excess, 0, 1), 0)
    rows, position = items[-1], indexing.integer(items[-1].count)
    put(rows, position, item)
    count = number(integers.linear((1, position), (1, 1)))
    items[-1] = Tail(rows.model, count, rows.head, *rows.stacks)
    if not rows.model.strict and integers.bounds(position)[1] >= capacity(rows):
        refuse_unless(
            ir.index(position) < capacity(rows),
            f"A list gets more than the {capacity(rows):,} items that there is room for.",
            "Loop over a `range` with a `break`, or fill in an array.",
        )
    return None


def counted(rows: Tail) -> int | None:
    """How many rows a loop has added, if that follows from constants alone."""
    count = indexing.integer(rows.count)
    if not isinstance(count, ir.Value) or count.node is None:
        return count if isinstance(count, int) else None
    node, position = count.node, count.node.outputs.index(count)
    alone = ir.build(
        lambda *inputs: [ir.copy_node(node, inputs)[position]], [x.type for x in node.inputs]
    )
    with ir.Scope():  # The copy must not join the program, as it may print.
        known = ir.known(ir.inline(passes.eliminate_dead_code(alone), node.inputs)[0])
    return None if known is None else int(known)


def close_rows(items: list[Any], count: int) -> None:
    """Put real items, views of the rows, in the place of `count` rows."""
    for stack in items[-1].stacks:
        stack.storage.read()  # It is in doubt if an array was written after it was appended.
    *fixed, rows = items
    _keep(items, fixed + [_item(rows, i) for i in range(count)])


def length(items: list[Any]) -> Start:
    rows = items[-1]
    count = integers.clamp(indexing.integer(rows.count), 0, capacity(rows))
    return integers.linear((1, len(items) - 1), (1, count))


def item_at(items: list[Any], key: Any) -> Any:
    fixed, size, given = len(items) - 1, ir.index(length(items)), ir.index(indexing.integer(key))
    check((given < size) & (given >= -size), lambda: IndexError("list index out of range"))
    position = (
        indexing.integer(number(ir.select(given < 0, given + size, given)))
        if integers.bounds(given)[0] < 0
        else given
    )

    def among(first: int) -> Any:
        if first == fixed:
            return freeze(_item(items[-1], integers.linear((1, position), (-1, fixed))))
        here = ir.ops.equal(ir.index(position), first)
        return branches.branch(here, lambda: items[first], lambda: among(first + 1))

    return among(0)


def columns(items: list[Any]) -> list[Tracer]:
    """Each leaf of the rows, as a ragged array."""
    rows = items[-1]
    count = number(integers.linear((1, length(items)), (-1, len(items) - 1)))
    return [stack[:count] for stack in _in_order(rows)[: len(rows.model.types)]]


def is_flat(item: Any) -> bool:
    """Whether `item` is a number or an array, or a tuple or a list of those."""
    return all(map(_is_number, item if isinstance(item, tuple | list) else [item]))


def as_array(items: list[Any], function: Callable[[Any], Any]) -> Any:
    """`function` of the list as a ragged array. An empty list has no dtype, so it goes as it is."""
    *fixed, rows = items
    if not rows.stacks or not is_flat(rows.model.item):
        containers.refuse_growing_list(items)

    def with_rows() -> Any:
        parts, leaves = [operations.asarray(fixed)] if fixed else [], columns(items)
        added: Any = leaves[0] if _is_number(rows.model.item) else np.stack(leaves, 1)
        if not any(x.dtype == FLOAT64 for x in parts):
            _require_a_float(rows, leaves)
        return function(operations.concatenate([*parts, added], 0))

    return branches.branch(ir.index(length(items)) > len(fixed), with_rows, lambda: function(fixed))


def _require_a_float(rows: Tail, leaves: list[Tracer]) -> None:
    """Stacks of floats that hold only ints would give an array the wrong dtype."""
    floats = [i for i, x in enumerate(leaves) if x.dtype == FLOAT64]
    whole, variants, codes = signature_of(0), rows.model.variants, rows.model.codes(_in_order(rows))
    if floats and all(whole in variants[i] for i in floats):
        is_float = [codes[i][: leaves[i].shape[0]] != variants[i].index(whole) for i in floats]
        what = "This array is of floats on some paths, but here its items are all ints."
        refuse_unless(
            operations.asarray(np.stack(is_float).any()).value,
            what,
            "Append `0.0` rather than `0`.",
        )
