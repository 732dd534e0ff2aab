"""Writing the instructions of one LLVM function: each expression once, where it is first needed."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rlx.ir.types import BOOL, FLOAT32, INT32, INT64
from rlx.kernels.llvm import spelling
from rlx.kernels.llvm.definitions import definition
from rlx.kernels.llvm.spelling import stored_name, type_name, vector
from rlx.lower.cpu.axes import MAX_SHUFFLED_STRIDE
from rlx.lower.nests import scalars
from rlx.lower.nests.index import Dynamic, Index, Quotient, Remainder, Variable, of
from rlx.lower.nests.plan import Store
from rlx.lower.nests.scalars import TRUE, Apply, Literal, Load, Negative, Position, Reduce
from rlx.lower.nests.terms import Buffer, Term, walk

#: The metadata that marks a branch as almost never taken. The module defines it.
UNLIKELY = "!prof !0"
#: Indices within this range are compared and divided as 32-bit numbers, which vectors do better.
NARROW = 1 << 31


def _dtype(term: Term) -> np.dtype:
    return getattr(term, "dtype", INT64)


def _numbers(element: str, values: Iterable[object]) -> str:
    return f"<{', '.join(f'{element} {x}' for x in values)}>"


class Writer:
    def __init__(self, declarations: dict[str, None]) -> None:
        #: Those of the module, for functions of C's library.
        self.declarations = declarations
        #: What belongs in the first block, and what follows it.
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.block = "entry"
        self.pointers: dict[Buffer, str] = {}
        #: The values of the loop variables, by name.
        self.variables: dict[str, str] = {}
        self._counter = itertools.count()
        self._lane: Variable | None = None
        self._names: dict[Term, str] = {}
        self._spread: dict[Term, str] = {}

    # Text

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def line(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def let(self, text: str) -> str:
        name = self.fresh("%t")
        self.line(f"{name} = {text}")
        return name

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def allocate(self, type: str) -> str:
        name = self.fresh("%own")
        self.entry.append(f"  {name} = alloca {type}, align 64")
        return name

    @contextlib.contextmanager
    def only_if(self, test: str, hint: str = "") -> Iterator[None]:
        inside, after = self.fresh("then"), self.fresh("after")
        self.line(f"br i1 {test}, label %{inside}, label %{after}{hint and ', '}{hint}")
        self.begin(inside)
        yield
        self.line(f"br label %{after}")
        self.begin(after)

    @contextlib.contextmanager
    def counting(self, start: str, stop: str, hint: str = "") -> Iterator[str]:
        """A loop around what is written inside, and its counter."""
        head, body, latch, after = map(self.fresh, ("for", "do", "next", "done"))
        counter, following, before = self.fresh("%i"), self.fresh("%i"), self.block
        self.line(f"br label %{head}")
        self.begin(head)
        self.line(f"{counter} = phi i64 [{start}, %{before}], [{following}, %{latch}]")
        self.line(
            f"br i1 {self.let(f'icmp slt i64 {counter}, {stop}')}, label %{body}, label %{after}"
        )
        self.begin(body)
        yield counter
        self.line(f"br label %{latch}")
        self.begin(latch)
        self.line(f"{following} = add nsw i64 {counter}, 1")
        self.line(f"br label %{head}{hint and ', '}{hint}")
        self.begin(after)

    # Expressions

    def scalar(self, term: Term) -> str:
        """The value that `term` has now."""
        self._forget(term.variable if isinstance(term, Reduce) else None)
        return self._value(term)

    def _forget(self, lane: Variable | None) -> None:
        self._lane, self._names, self._spread = lane, {}, {}

    def _width(self, *terms: Term) -> int:
        lane = self._lane
        return lane.size if lane and any(lane in x.free for x in terms) else 1

    def _value(self, term: Term) -> str:
        """A vector if `term` varies with the lane, and else one number."""

        def is_leaf(x: Term) -> bool:  # These choose how to compute their own operands.
            return x in self._names or isinstance(x, Load | Negative)

        for x in walk([term], is_leaf) or [term]:
            self._named(x)
        return self._names[term]

    def _named(self, term: Term) -> str:
        if term not in self._names:
            self._names[term] = self._define(term)
        return self._names[term]

    def _lanes(self, term: Term, width: int) -> str:
        """`term` as a vector of `width`, even if it is the same in every lane."""
        name = self._names.get(term) or self._value(term)
        if self._width(term) == width:
            return name
        if term not in self._spread:
            self._spread[term] = self._splat(name, type_name(_dtype(term)), width)
        return self._spread[term]

    def _splat(self, name: str, element: str, width: int) -> str:
        if not name.startswith("%"):
            return f"splat ({element} {name})"
        first = self.let(f"insertelement {vector(element, width)} poison, {element} {name}, i32 0")
        return self._shuffle(first, vector(element, width), [0] * width)

    def _shuffle(self, name: str, type: str, picks: Sequence[int]) -> str:
        places = f"<{len(picks)} x i32> {_numbers('i32', picks)}"
        return self.let(f"shufflevector {type} {name}, {type} poison, {places}")

    def _define(self, term: Term) -> str:
        width = self._width(term)
        match term:
            case Literal():
                return spelling.constant(term.value, term.dtype)
            case Variable():
                return _numbers("i64", range(width)) if width > 1 else self.variables[term.name]
            case Index():
                return self._sum(term, width)
            case Quotient() | Remainder():
                return self._divide(term, width)
            case Dynamic() | Position():
                return self._value(term.operands[0])
            case Negative():
                return self._is_negative(term.index, width)
            case Load():
                return self._load(term, width)
            case Reduce():
                body, lanes = self._value(term.body), self._width(term.body)
                return self.let(spelling.reduction(term.combine, term.dtype, lanes, body))
        assert isinstance(term, Apply)
        if defined := definition(term, width):
            return self._lanes(defined, width)
        names = [self._lanes(x, width) for x in term.operands]
        if term.name.startswith("library "):
            return self._from_library(term, width, *names)
        return self.let(
            spelling.pointwise(term.name, term.operands[0].dtype, term.dtype, width, *names)
        )

    def _sum(self, index: Index, width: int) -> str:
        type, total = vector("i64", width), ""
        for atom, weight in index.weights.items():
            part = self._lanes(atom, width)
            if weight != 1:
                part = self.let(f"mul {type} {part}, {self._lanes(of(weight), width)}")
            total = self.let(f"add {type} {total}, {part}") if total else part
        if total and index.offset:
            return self.let(f"add {type} {total}, {self._lanes(of(index.offset), width)}")
        return total or str(index.offset)

    def _divide(self, term: Quotient | Remainder, width: int) -> str:
        instruction = "udiv" if isinstance(term, Quotient) else "urem"
        dividend = self._value(term.dividend)
        if width == 1 or max(term.dividend.high, term.divisor) >= NARROW:
            divisor = self._lanes(of(term.divisor), width)
            return self.let(f"{instruction} {vector('i64', width)} {dividend}, {divisor}")
        narrow = self.let(spelling.pointwise("cast", INT64, INT32, width, dividend))
        result = self.let(f"{instruction} <{width} x i32> {narrow}, splat (i32 {term.divisor})")
        return self.let(f"zext <{width} x i32> {result} to <{width} x i64>")

    def _in_step(self, index: Index) -> tuple[Index, int] | None:
        """The value in the first lane and the step to the next, if all steps are equal."""
        assert self._lane
        step = index.weights.get(self._lane, 0)
        first = index - of(self._lane) * step
        return None if self._lane in first.free else (first, step)

    def _is_negative(self, index: Index, width: int) -> str:
        if (
            width == 1
            or max(-index.low, index.high) >= NARROW
            or not (found := self._in_step(index))
        ):
            return self.let(
                f"icmp slt {vector('i64', width)} {self._value(index)}, zeroinitializer"
            )
        first = self._splat(self.let(f"trunc i64 {self._value(found[0])} to i32"), "i32", width)
        limits = _numbers("i32", (-found[1] * lane for lane in range(width)))
        return self.let(f"icmp slt <{width} x i32> {first}, {limits}")

    def _from_library(self, term: Apply, width: int, rare: str, usual: str, *operands: str) -> str:
        element, type = type_name(term.dtype), type_name(term.dtype, width)
        function = f"{element} @{term.name.split()[1]}{'f' * (term.dtype == FLOAT32)}"
        parameters = ", ".join([element] * len(operands))
        self.declarations[f"declare {function}({parameters}) nounwind willreturn memory(none)"] = (
            None
        )
        is_needed = (
            self.let(f"call i1 @llvm.vector.reduce.or(<{width} x i1> {rare})")
            if width > 1
            else rare
        )
        before = self.block
        with self.only_if(is_needed, "" if term.operands[0] is TRUE else UNLIKELY):
            homes = [self.allocate(type) for _ in operands]
            for home, name in zip(homes, operands):
                self.line(f"store {type} {name}, ptr {home}")
            with self.counting("0", str(width)) as lane:
                places = [self.let(f"getelementptr {element}, ptr {x}, i64 {lane}") for x in homes]
                given = (f"{element} {self.let(f'load {element}, ptr {x}')}" for x in places)
                result = self.let(f"call {function}({', '.join(given)})")
                self.line(f"store {element} {result}, ptr {places[0]}")
            exact = self.let(f"load {type}, ptr {homes[0]}")
            chosen = self.let(
                spelling.pointwise("where", BOOL, term.dtype, width, rare, exact, usual)
            )
            inside = self.block
        return self.let(f"phi {type} [{usual}, %{before}], [{chosen}, %{inside}]")

    # Memory. The caller's arrays may have any alignment, so none is promised.

    def _address(self, buffer: Buffer, offset: Index, width: int = 1) -> str:
        place = f"{vector('i64', width)} {self._lanes(offset, width)}"
        return self.let(
            f"getelementptr {stored_name(buffer.element)}, ptr {self.pointers[buffer]}, {place}"
        )

    def _load(self, load: Load, width: int) -> str:
        buffer, offset, mask = load.buffer, load.offset, load.mask
        if mask is not TRUE and load.is_inside:
            return self._lanes(scalars.or_zero(mask, Load(buffer, offset, TRUE)), width)
        type, found = (
            stored_name(load.dtype, width),
            self._in_step(offset) if width > 1 else (offset, 1),
        )
        step = found[1] if found else 0
        if width == 1 and mask is not TRUE:
            zero = self.allocate(type)
            self.entry.append(f"  store {type} zeroinitializer, ptr {zero}")
            place = (
                f"select i1 {self._value(mask)}, ptr {self._address(buffer, offset)}, ptr {zero}"
            )
            value = self.let(f"load {type}, ptr {self.let(place)}, align 1")
        elif found and mask is TRUE and abs(step) <= MAX_SHUFFLED_STRIDE:
            lowest, span = (
                min(step, 0) * (width - 1),
                stored_name(load.dtype, abs(step) * (width - 1) + 1),
            )
            address = self._address(buffer, found[0] + lowest)
            value = self.let(f"load {span}, ptr {address}, align 1")
            if step != 1:
                value = self._shuffle(value, span, [step * lane - lowest for lane in range(width)])
        elif mask is not TRUE and step != 1:
            # Processors that gather an element at a time would branch on each lane's mask.
            safe = scalars.bounded(
                scalars.or_zero(mask, scalars.Position(offset)), 0, buffer.length - 1
            )
            return self._lanes(scalars.or_zero(mask, Load(buffer, safe, TRUE)), width)
        else:
            how, place = self._masked(buffer, offset, mask, width)
            value = self.let(f"call {type} @llvm.masked.{how[0]}({place}, {type} zeroinitializer)")
            # LLVM 22 would move the load down to a later `select` on its mask, even past a store.
            value = self.let(f"freeze {type} {value}")
        return self.let(f"icmp ne {type} {value}, zeroinitializer") if load.dtype == BOOL else value

    def _masked(
        self, buffer: Buffer, offset: Index, mask: Term, width: int
    ) -> tuple[tuple[str, str], str]:
        """The intrinsics that load and store at `offset`, and their operands for where to."""
        found, lanes = self._in_step(offset), f"<{width} x i1> {self._lanes(mask, width)}"
        if not (found and found[1] == 1):
            addresses = f"<{width} x ptr> align 1 {self._address(buffer, offset, width)}"
            return ("gather", "scatter"), f"{addresses}, {lanes}"
        address = self._address(buffer, found[0])
        if offset.low < -width or offset.high > buffer.length + width or buffer.is_unpadded:
            # A processor takes very long over unmapped memory, even if every lane is masked.
            is_used = self.let(f"call i1 @llvm.vector.reduce.or({lanes})")
            address = self.let(f"select i1 {is_used}, ptr {address}, ptr {self.pointers[buffer]}")
        return ("load", "store"), f"ptr align 1 {address}, {lanes}"

    def assign(self, stores: Sequence[Store], lane: Variable | None) -> None:
        self._forget(lane)
        for store in stores:  # Every load comes before every store.
            loads = (x for x in walk(store.terms, lambda x: not x.buffers) if isinstance(x, Load))
            for term in (
                store.value,
                store.mask,
                *(x for x in loads if x.buffer in {y.buffer for y in stores}),
            ):
                self._value(term)
        left = list(stores)
        while left:
            if group := self._interleaved(left):
                self._store_interleaved(group)
            else:
                self._store(*(group := left[:1]))
            left = [x for x in left if not any(x is y for y in group)]

    def _interleaved(self, stores: Sequence[Store]) -> list[Store]:
        """The first of `stores` and those that fill the gaps between its lanes, if any do."""
        first = stores[0]
        found = self._in_step(first.offset) if self._width(first.offset) > 1 else None
        if not found or not 1 < found[1] <= MAX_SHUFFLED_STRIDE:
            return []
        places = {x.offset: x for x in stores if x.buffer is first.buffer and x.mask is TRUE}
        group = [places[x] for i in range(found[1]) if (x := first.offset + i) in places]
        return group if len(group) == found[1] and group[0] is first else []

    def _store_interleaved(self, group: Sequence[Store]) -> None:
        assert self._lane
        buffer, width, count = group[0].buffer, self._lane.size, len(group)
        type, whole = (stored_name(buffer.element, x) for x in (width, width * count))
        joined = "poison"
        for i, store in enumerate(group):
            wide = self._shuffle(self._stored(store, width), type, [*range(width)] * count)
            picks = (j + (j // width == i) * width * count for j in range(width * count))
            places = f"<{width * count} x i32> {_numbers('i32', picks)}"
            joined = self.let(f"shufflevector {whole} {joined}, {whole} {wide}, {places}")
        value = self._shuffle(
            joined, whole, [i * width + j for j in range(width) for i in range(count)]
        )
        address = self._address(buffer, group[0].offset - of(self._lane) * count)
        self.line(f"store {whole} {value}, ptr {address}, align 1")

    def _stored(self, store: Store, width: int) -> str:
        """The value of `store` as memory holds it."""
        value = self._lanes(store.value, width)
        if store.buffer.element != BOOL:
            return value
        return self.let(f"zext {type_name(BOOL, width)} {value} to {stored_name(BOOL, width)}")

    def _store(self, store: Store) -> None:
        width = self._width(*store.terms)
        type, value = stored_name(store.buffer.element, width), self._stored(store, width)
        found = self._in_step(store.offset) if width > 1 else (store.offset, 1)
        if found and found[1] == 1 and self._width(store.mask) == 1:
            text = f"store {type} {value}, ptr {self._address(store.buffer, found[0])}, align 1"
            with (
                contextlib.nullcontext()
                if store.mask is TRUE
                else self.only_if(self._value(store.mask))
            ):
                self.line(text)
        else:
            how, place = self._masked(store.buffer, store.offset, store.mask, width)
            self.line(f"call void @llvm.masked.{how[1]}({type} {value}, {place})")
