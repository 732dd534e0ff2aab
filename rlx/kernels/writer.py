"""Writing a Triton function: each expression becomes a variable, once, where it is first needed."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from rlx.ir import Op, Type, ops
from rlx.ir.types import BOOL, FLOAT32, kind
from rlx.kernels import elementary, spelling
from rlx.kernels.numbers import Number
from rlx.lower.gpu.schedule import EARLY_MARK, WAIT_MARK
from rlx.lower.gpu.target import VECTOR_BYTES
from rlx.lower.nests import costs, scalars
from rlx.lower.nests.index import Dynamic, Index, Quotient, Remainder, Variable, stride
from rlx.lower.nests.plan import Store
from rlx.lower.nests.scalars import TRUE, Apply, Literal, Load, Negative, Position, Reduce, Scan
from rlx.lower.nests.spaces import power_of_two
from rlx.lower.nests.terms import Buffer, Term, walk

#: Offsets up to this fit in 32 bits, with room for the padding of a last tile.
MAX_NARROW_INDEX = (1 << 31) - (1 << 20)
#: This share of an array is better loaded and thrown away than masked element by element.
THIN_BORDER = 1 / 8
EVICT_FIRST = 'eviction_policy="evict_first"'


class Span(NamedTuple):
    """The values of a variable that a program holds at once, along one axis of its tile."""

    #: None for a variable that has a vector to itself.
    axis: int | None
    length: int
    #: The name of the mask that excludes values past the end, if there are any.
    limit: str | None
    #: The first of the values.
    start: str = "0"


class Ready(NamedTuple):
    """The buffers that a kernel can read before the one before it has finished."""

    #: No kernel writes these.
    steady: frozenset[Buffer]
    #: Only earlier ones write these, and the one before has waited for them.
    finished: frozenset[Buffer]


def needs_wide_indices(terms: Iterable[Term]) -> bool:
    return any(_is_vast(x) for x in walk(terms) if isinstance(x, Index))


def _is_vast(index: Index) -> bool:
    parts = (abs(w) * max(-atom.low, atom.high, 1) for atom, w in index.weights.items())
    return abs(index.offset) + sum(parts) > MAX_NARROW_INDEX


def _has_reduction(term: Term) -> bool:
    return any(isinstance(x, Reduce | Scan) for x in walk([term]))


def _without_border(load: Load) -> Load | None:
    """`load` of whole vectors, if its mask only cuts a thin border out of them."""
    if load.mask is TRUE or costs.excluded_share(load.mask) > THIN_BORDER:
        return None
    if any(isinstance(x, Dynamic) and x.free for x in walk([load.offset])):
        return None  # Its range is only known where the mask holds.
    wider = Load(load.buffer, load.offset, scalars.within(load.offset, load.buffer.length))
    gains = costs.is_aligned(wider, VECTOR_BYTES) and not costs.is_aligned(load, VECTOR_BYTES)
    return wider if gains else None


def _wraps_around(offset: Index) -> bool:
    """Whether neighbouring columns are neighbours in memory, except at some odd places."""
    odd = (
        x
        for x in offset.weights
        if isinstance(x, Remainder) and (x.dividend.offset | x.divisor) & 1
    )
    columns = [(x, y) for x in odd for y in x.free if y.name == "column"]
    return any(stride(x.dividend, y) == stride(offset, y) == 1 for x, y in columns)


def _is_picked_along_rows(offset: Index) -> bool:
    """Whether the data picks a place for each point, and nothing says to walk down the columns."""
    axes = {x.name: x for x in offset.free}
    if not {"row", "column"} <= axes.keys():
        return False
    row, column = axes["row"], axes["column"]
    is_picked = any(isinstance(x, Dynamic) and {row, column} <= x.free for x in offset.weights)
    return is_picked and not costs.is_contiguous_across(costs.loads(offset), row, column)


class Writer:
    """The body of one kernel. A tile has two axes: rows, then columns."""

    def __init__(self, *, wide: bool) -> None:
        self.index_type = "tl.int64" if wide else "tl.int32"
        self.wide = wide
        self.lines: list[str] = []
        self.names: ChainMap[Term, str] = ChainMap()
        self.spans: ChainMap[Variable, Span] = ChainMap()
        self.pointers: dict[Buffer, str] = {}
        #: Scalars that live in variables instead of in memory.
        self.registers: dict[Buffer, str] = {}
        #: How many programs there are, and each one's own copy of some buffers.
        self.programs, self.shares = 1, dict[Buffer, str]()
        #: Buffers that the cache need not keep.
        self.streamed: set[Buffer] = set()
        #: Buffers too large for the cache, of which each launch takes another small part.
        self.tapes: set[Buffer] = set()
        #: Buffers of which a processor's own cache may hold stale lines.
        self.uncached: frozenset[Buffer] = frozenset()
        #: For a scan that takes several tiles, the variable with the total of the earlier ones.
        self.carries: dict[Scan, str] = {}
        self._counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._depth = 1

    # Text

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._counters[prefix])}"

    def let(self, text: str, prefix: str = "t") -> str:
        name = self.fresh(prefix)
        self.line(f"{name} = {text}")
        return name

    @contextlib.contextmanager
    def scope(self, header: str = "") -> Iterator[None]:
        """Forget what is computed inside, which is indented under `header` if there is one."""
        if header:
            self.line(header)
        before, start = (self.names, self.spans, self._depth), len(self.lines)
        self.names, self.spans = self.names.new_child(), self.spans.new_child()
        self._depth += bool(header)
        yield
        if header and len(self.lines) == start:
            self.line("pass")
        self.names, self.spans, self._depth = before

    def pointer(self, buffer: Buffer) -> str:
        return self.shares.get(buffer) or self.pointers.setdefault(buffer, f"p{len(self.pointers)}")

    def share_out(self, buffer: Buffer) -> None:
        """Give each program a `buffer` of its own, in whole vectors."""
        length = buffer.length + -buffer.length % VECTOR_BYTES
        whole = self.pointer(Buffer(Type(buffer.element, (self.programs, length))))
        self.shares[buffer] = self.let(f"{whole} + tl.program_id(0).to(tl.int64) * {length}", "own")

    def module(self, name: str) -> str:
        """The source of a module that defines the kernel as `name`."""
        body = "\n".join(self.lines or ["    pass"])
        words = set(re.findall(r"(?<![.\w])[a-z_]+\b", body))
        functions = [helper + text for helper, text in spelling.HELPERS.items() if helper in words]
        functions.append(f"{name}({', '.join(self.pointers.values())}):\n{body}")
        imports = "import triton\nimport triton.language as tl"
        if any("libdevice." in function for function in functions):
            imports += "\nfrom triton.language.extra import libdevice"
        return "\n\n\n".join([imports, *(f"@triton.jit\ndef {x}" for x in functions)]) + "\n"

    def wait(self, terms: Iterable[Term], ready: Ready, *, is_small: bool) -> None:
        """Load what is `ready` while the kernel before this one runs, then wait for it."""
        self.uncached, steady = ready.finished, ready.steady | ready.finished
        for x in walk(terms):
            is_ready = isinstance(x, Load) and all(variable in self.names for variable in x.free)
            if is_ready and x.buffers <= steady and not _has_reduction(x):
                self.value(x)
        self.uncached = frozenset()
        self.line(EARLY_MARK if is_small else WAIT_MARK)

    # Loop variables

    def bind(self, variable: Variable, text: str) -> None:
        """Give `variable` one value."""
        self.names[variable] = self.let(
            f"({text}).to(tl.int64)" if self.wide else text, variable.name
        )

    def spread(
        self, variable: Variable, start: str, length: int, axis: int | None, pieces: int = 1
    ) -> None:
        """Give `variable` the `length` values from `start` on: a tile, or one of its `pieces`."""
        text = f"tl.arange(0, {length})" + {0: "[:, None]", 1: "[None, :]", None: ""}[axis]
        self.bind(variable, text if start == "0" else f"{start} + {text}")
        is_padded = variable.size % (length * pieces)
        limit = self.let(f"{self.names[variable]} < {variable.size}", "m") if is_padded else None
        self.spans[variable] = Span(axis, length, limit, start)

    def assume(self, variable: Variable, tests: Iterable[Term]) -> None:
        """In this scope, the tile lies wholly within the range of `variable`, and `tests` hold."""
        self.spans[variable] = self.spans[variable]._replace(limit=None)
        for test in tests:
            self.names[test] = self.let(f"tl.full({self.shape(test.free)}, 1, tl.int1)", "m")

    def shape(self, variables: Collection[Variable]) -> list[int]:
        """The shape of a value that varies with `variables`."""
        lengths = {self.spans[x].axis: self.spans[x].length for x in variables if x in self.spans}
        if None in lengths or not lengths:
            return list(lengths.values())
        return [lengths.get(0, 1), lengths.get(1, 1)]

    def filled(self, text: str, has: Collection[Variable], wants: Collection[Variable]) -> str:
        """`text`, which varies with `has`, in the shape of something that varies with `wants`."""
        shape = self.shape(wants)
        return text if self.shape(has) == shape else f"tl.broadcast_to({text}, {shape})"

    def padded(self, term: Term, variable: Variable, padding: Term) -> str:
        """`term` over all of `variable`'s span, with `padding` past its end."""
        name, _ = self.value(term), self.value(variable)
        limit = self.spans[variable].limit
        if limit:
            return self.let(f"tl.where({limit}, {name}, {self.value(padding)})")
        return self.filled(name, term.free, term.free | {variable})

    # Expressions

    def value(self, term: Term) -> str:
        for x in walk([term], self.names.__contains__):
            if isinstance(x, Variable):
                self.spread(x, "0", power_of_two(x.size), None)
            else:
                self.names[x] = self._define(x)
        return self.names[term]

    def now(self, term: Term) -> str:
        """The value of `term` here, which is not reused after later stores."""
        with self.scope():
            return self.value(term)

    def hoist(self, terms: Iterable[Term], *variables: Variable) -> None:
        """Compute the parts of `terms` that are the same throughout a loop over `variables`."""
        for x in walk(terms, self.names.__contains__):
            if x.free.isdisjoint(variables):
                self.value(x)

    def _define(self, term: Term) -> str:
        names = [self.names[x] for x in term.operands]
        match term:
            case Literal():
                text = spelling.constant(term.value, term.dtype)
                # Most loads have this mask, and do not spell it out.
                return text if term is TRUE else self.let(text, "c")
            case Index():
                text = self._sum(term)
                return text if text.isidentifier() or text.isdigit() else self.let(text, "i")
            case Quotient() | Remainder():
                symbol = "//" if isinstance(term, Quotient) else "%"
                return self.let(f"{names[0]} {symbol} {term.divisor}", "i")
            case Dynamic():
                return self.let(f"{names[0]}.to({self.index_type})", "i")
            case Position():
                return self.let(f"{names[0]}.to(tl.int64)")
            case Negative():
                return self.let(f"{names[0]} < 0", "m")
            case Load():
                return self._load(term)
            case Apply() if term.name in elementary.EXACT_ON_WHOLE_NUMBERS:
                return self.value(elementary.FUNCTIONS[term.name](*map(Number, term.operands)).term)
            case Apply():
                name = "divide_shared" if self._shares_divisor(term) else term.name
                text = spelling.pointwise(name, term.operands[0].dtype, term.dtype, *names)
                return self.let(text, "m" if term.dtype == BOOL else "t")
            case Reduce():
                start = scalars.identity(term.combine, term.dtype)
                return self.finish(term, self.padded(term.body, term.variable, start))
            case Scan():
                return self._scan(term)
        raise AssertionError(f"A {type(term).__name__} is written by its loop nest.")

    def _shares_divisor(self, term: Apply) -> bool:
        """Whether `term` divides many float32 elements of a row by one number."""
        if term.name != "divide" or term.dtype != FLOAT32:
            return False
        whole, divisor = ([1, *self.shape(x.free)][-1] for x in (term, term.operands[1]))
        return divisor == 1 < whole

    def _sum(self, index: Index) -> str:
        # Parts that fewer variables move come first, so that their sum is computed less often.
        parts = sorted(index.weights.items(), key=lambda item: len(self.shape(item[0].free)))
        # The lanes of a loop can reach further than its trips, by which the width was chosen.
        cast = ".to(tl.int64)" if _is_vast(index) and not self.wide else ""
        texts = [self.names[x] + cast + ("" if w == 1 else f" * {w}") for x, w in parts]
        if index.offset or not texts:
            texts.append(str(index.offset))
        return " + ".join(texts).replace("+ -", "- ")

    def combine(self, op: Op, like: Term, a: str, b: str) -> str:
        return spelling.pointwise(op.name, like.dtype, like.dtype, a, b)

    def finish(self, term: Reduce, tile: str) -> str:
        """Reduce a tile that holds the identity wherever it is padded."""
        span = self.spans[term.variable]
        if self.shape(term.free):
            return self.let(spelling.reduction(term.combine, tile, span.axis, keep=True))
        is_rounded = kind(term.dtype) == "f" and term.combine in (ops.add, ops.multiply)
        if span.axis is not None or not is_rounded:
            return self.let(spelling.reduction(term.combine, tile, None))
        # Several kernels may compute this value. However each lays its threads out, they must
        # agree to the bit: float32 by rounding only once, float64 by fixing the order.
        if term.dtype == FLOAT32 and term.combine is ops.add:
            return self.let(f"tl.sum({tile}.to(tl.float64), 0).to(tl.float32)")
        tile, pairs = self.let(tile), f"[{span.length // 2} >> level, 2]"
        with self.scope(f"for level in tl.static_range({span.length.bit_length() - 2}):"):
            halved = spelling.reduction(term.combine, f"tl.reshape({tile}, {pairs})", 1)
            self.line(f"{tile} = {halved}")
        return self.let(spelling.reduction(term.combine, tile, None))

    def _scan(self, term: Scan) -> str:
        start = scalars.neutral(term.combine, term.dtype)
        name = self.let(spelling.scan(term.combine, self.padded(term.body, term.variable, start)))
        if carry := self.carries.get(term):
            name = self.let(self.combine(term.combine, term, carry, name))
            length = self.spans[term.variable].length
            is_last = f"tl.arange(0, {length})[None, :] == {length - 1}"
            last = f"tl.where({is_last}, {name}, {self.value(start)})"
            # The emulator's `tl.sum` starts from zero, and would lose the sign of `-0.0`.
            self.line(f"{carry} = tl.reduce({last}, 1, {term.combine.name}, keep_dims=True)")
        return name

    # Memory

    def _access(
        self, buffer: Buffer, offset: Index, mask: Term, lanes: Collection[Variable]
    ) -> tuple[str, str]:
        """The pointers and the mask argument of a load or a store that varies with `lanes`."""
        place = self.value(offset)
        is_wide = self.shape(offset.free)[1:] > [1]
        if is_wide and (_wraps_around(offset) or _is_picked_along_rows(offset)):
            # Triton would give this access a layout of its own, and convert through shared memory.
            # Told that nothing is aligned, it still moves single elements.
            place = self.let(f"tl.max_contiguous(tl.multiple_of({place}, [1, 1]), [1, 2])", "i")
        address = self.pointer(buffer) + ("" if place == "0" else f" + {place}")
        spans = (span for x, span in self.spans.items() if x in lanes)
        masks = [span.limit for span in spans if span.limit]
        masks += [] if mask is TRUE else [self.value(mask)]
        return self.filled(address, offset.free, lanes), " & ".join(masks)

    def _load(self, load: Load) -> str:
        if load.buffer in self.registers:
            return self.let(self.registers[load.buffer])
        if wider := _without_border(load):
            zero = self.value(scalars.literal(0, load.dtype))
            return self.let(f"tl.where({self.names[load.mask]}, {self.value(wider)}, {zero})", "x")
        address, mask = self._access(load.buffer, load.offset, load.mask, load.free)
        arguments = [address, mask, "0"] if mask else [address]
        if load.buffer in self.uncached:
            arguments.append('cache_modifier=".cg"')
        # PTX has no load with both hints.
        elif load.buffer in self.tapes or (load.buffer in self.streamed and len(load.free) > 1):
            arguments.append(EVICT_FIRST)
        return self.let(f"tl.load({', '.join(arguments)})", "x")

    def store(self, stores: Sequence[Store], *, after_barrier: bool) -> None:
        """Compute all of `stores`, then make them. A barrier lets other threads finish loading."""
        for term in (term for store in stores for term in store.terms):
            self.value(term)
        texts = []
        for store in stores:
            value = self.value(store.value)
            if store.buffer in self.registers:
                value = self.filled(value, store.value.free, store.offset.free)
                self.line(f"{self.registers[store.buffer]} = distinct({value})")
                continue
            address, mask = self._access(store.buffer, store.offset, store.mask, store.lanes)
            arguments = ", ".join([address, value, mask] if mask else [address, value])
            if store.combine:
                texts.append(f'{spelling.atomic(store.combine)}({arguments}, sem="relaxed")')
            else:
                hint = f", {EVICT_FIRST}" * (store.buffer in self.tapes)
                texts.append(f"tl.store({arguments}{hint})")
        for text in ["tl.debug_barrier()"] * (after_barrier and bool(texts)) + texts:
            self.line(text)
