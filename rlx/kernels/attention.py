"""Writing attention and its pullback: the scores exist one tile at a time, in registers.

A program holds one block of queries and walks along the keys, or the other way round. It skips
the tiles that a causal mask hides, and tests positions only in those that an edge crosses.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rlx.ir.attention import Form
from rlx.ir.types import HALVES, Shape
from rlx.kernels import spelling
from rlx.kernels.writer import Writer, needs_wide_indices
from rlx.lower.gpu.target import PROCESSORS
from rlx.lower.nests import scalars
from rlx.lower.nests.block import at
from rlx.lower.nests.index import Index, Variable, of, unravel
from rlx.lower.nests.plan import Store, Template
from rlx.lower.nests.scalars import Load
from rlx.lower.nests.spaces import ceiling_divide, power_of_two
from rlx.lower.nests.terms import Term

LOG2_E = math.log2(math.e)
#: The running maximum starts finite, so that a tile of hidden scores gives zeros and not NaN.
LOWEST = "-3.4028234663852886e38"
#: Programs that run together share this many bytes of what they walk along, which stay cached.
SHARED_BYTES = 1 << 24
#: The fewest rows that the fastest tensor-core instructions take.
MIN_HELD = 64


class Blocks(NamedTuple):
    """How many positions a program holds, and how many it takes in each step of its walk."""

    held: int
    step: int
    warps: int
    stages: int


#: By kernel: for half precision with up to `SHORT_HEAD` features, and with more. They are the
#: fastest of a sweep on an H100.
BLOCKS = {
    "attention": (Blocks(64, 64, 4, 3), Blocks(128, 32, 8, 3)),
    "attention_queries": (Blocks(128, 64, 8, 3), Blocks(128, 32, 8, 3)),
    "attention_keys": (Blocks(64, 64, 4, 2), Blocks(64, 64, 4, 2)),
}
#: Likewise for float32, whose products take many more registers.
FLOAT32_BLOCKS = Blocks(32, 32, 4, 2), Blocks(32, 32, 8, 2)
SHORT_HEAD = 64


class Written(NamedTuple):
    writer: Writer
    grid: int
    blocks: Blocks


def write_attention(step: Template) -> Written:
    kernel = _Kernel(step)
    bodies = {"attention": _forward, "attention_queries": _queries, "attention_keys": _keys}
    with kernel.writer.scope(kernel.if_it_exists()):
        bodies[step.name](kernel)
    return Written(kernel.writer, kernel.grid, kernel.blocks)


class _Kernel:
    """What the three kernels share. Their tiles of scores have the held positions as rows."""

    def __init__(self, step: Template) -> None:
        self.form: Form = step.details
        self.shapes, self.arrays = step.shapes, {**step.operands, **step.results}
        *batch, queries, depth = self.shapes["q"]
        *_, keys, features = self.shapes["v"]
        self.batch_shape: Shape = tuple(batch)
        self.batch = Variable("batch", math.prod(batch))
        self.query, self.key = Variable("query", queries), Variable("key", keys)
        self.depth, self.feature = Variable("depth", depth), Variable("feature", features)
        ends: list[Any] = [step.operands[f"end{axis}"] for axis in range(len(batch) + 2)]
        #: How much exists of each batch axis, and of the queries and the keys.
        self.batch_ends: list[Index] = ends[:-2]
        self.ends: dict[Variable, Index] = {self.query: ends[-2], self.key: ends[-1]}
        self.holds_keys = step.name == "attention_keys"
        self.held, self.walked = (self.query, self.key)[:: -1 if self.holds_keys else 1]
        self.is_half = all(self.arrays[name].dtype in HALVES for name in "qv")
        self.has_masks = "keep" in self.arrays or "bias" in self.arrays
        #: Whether a query may see no key at all. Its result and its statistics are then NaN.
        self.may_be_blind = self.has_masks or (self.form.diagonal or 0) < 0
        #: Whether the scale and the shift may round together, in one instruction. A bias can make
        #: scores so large that this rounding would matter.
        self.is_folded = self.is_half and not self.has_masks
        #: Whether all the tiles of the loop that is being written lie before the walk's end.
        self._is_inside = False
        self.blocks = self._choose_blocks(step.name)
        self.grid = self.batch.size * ceiling_divide(self.held.size, self.blocks.held)
        self.writer = Writer(wide=needs_wide_indices(self.arrays.values()))
        self.line = self.writer.line
        self._place_program()

    def _choose_blocks(self, name: str) -> Blocks:
        is_long = max(self.depth.size, self.feature.size) > SHORT_HEAD
        held, step, warps, stages = (BLOCKS[name] if self.is_half else FLOAT32_BLOCKS)[is_long]
        is_idle = self.batch.size * ceiling_divide(self.held.size, held) < PROCESSORS
        if held > MIN_HELD and (is_idle or self.held.size <= MIN_HELD or self.has_masks):
            held, warps = MIN_HELD, 4
        if self.has_masks:
            stages = 2  # The tiles of the masks need shared memory too.
        return Blocks(held, min(step, power_of_two(self.walked.size)), warps, stages)

    def _place_program(self) -> None:
        """Bind the batch, and `first` of the held positions. The longest walks start first."""
        count, batches = self.grid // self.batch.size, self.batch.size
        row_bytes = (self.depth.size + self.feature.size) * self.arrays["v"].dtype.itemsize
        most = max(min(SHARED_BYTES // (self.walked.size * row_bytes), batches), 1)
        group = max(size for size in range(1, most + 1) if batches % size == 0)
        self.line("program = tl.program_id(0)")
        self.writer.bind(self.batch, f"program // {group * count} * {group} + program % {group}")
        block = f"program // {group} % {count}"
        block = block if self.holds_keys else f"{count - 1} - {block}"
        self.line(f"first = ({block}) * {self.blocks.held}")

    def if_it_exists(self) -> str:
        """The header that lets a program work only if it lies within the run-time lengths."""
        value = self.writer.value
        places = [*map(value, unravel(of(self.batch), self.batch_shape)), "first"]
        pairs = zip(places, [*self.batch_ends, self.ends[self.held]])
        sizes = [*self.batch_shape, self.held.size]
        tests = [f"({x} < {value(end)})" for (x, end), n in zip(pairs, sizes) if end is not of(n)]
        return f"if {' & '.join(tests)}:" if tests else ""

    # Memory

    def _spread(self, variable: Variable, axis: int | None) -> None:
        writer, end = self.writer, self.ends.get(variable, of(variable.size))
        writer.spread(variable, *self._span(variable), axis)
        if variable is self.walked and self._is_inside:
            writer.assume(variable, [scalars.negative(of(variable) - end)][: bool(end.weights)])
        elif end is not of(variable.size):
            limit = writer.let(f"{writer.names[variable]} < {writer.value(end)}", "m")
            writer.spans[variable] = writer.spans[variable]._replace(limit=limit)

    def _span(self, variable: Variable) -> tuple[str, int]:
        """Where the current tile starts along an axis, and its length."""
        if variable is self.held:
            return "first", self.blocks.held
        if variable is self.walked:
            return "start", self.blocks.step
        return "0", power_of_two(variable.size)

    def _element(self, name: str, axes: tuple[Variable, ...], across: tuple[Variable, ...]) -> Term:
        """An element of an array with the last `axes`, in a tile that has the axes `across`."""
        for axis, variable in enumerate(across):
            self._spread(variable, axis if len(across) > 1 else None)
        position = [*unravel(of(self.batch), self.batch_shape), *map(of, axes)]
        return at(self.arrays[name], self.shapes[name], position)

    def load(self, name: str, *axes: Variable) -> None:
        """Set the variable `name` to a tile of that array, with zeros past its ends."""
        writer = self.writer
        with writer.scope():
            x = self._element(name, axes, axes)
            text = writer.filled(writer.value(x), x.free, axes)
            for axis in axes:
                limit = writer.spans[axis].limit
                if limit and not (isinstance(x, Load) and axis in x.free):
                    zero = writer.value(scalars.literal(0, x.dtype))
                    text = f"tl.where({limit}, {text}, {zero})"
            self.line(f"{name} = {text}")

    def transposed(self, name: str, feature: Variable) -> str:
        """The transpose of the loaded tile `name`: from a transposed copy, if there is one."""
        if f"{name}_transposed" not in self.arrays:
            return f"tl.trans({name})"
        self.load(f"{name}_transposed", feature, self.walked)
        return f"{name}_transposed"

    def store(self, name: str, text: str, *axes: Variable) -> None:
        with self.writer.scope():
            place = self._element(name, axes, axes)
            assert isinstance(place, Load)
            self.writer.names[place] = self.writer.let(self.rounded(text, name))
            store = Store(place.buffer, place.offset, place, frozenset(axes))
            self.writer.store([store], after_barrier=False)

    # Arithmetic

    def zeros(self, name: str, axis: Variable) -> None:
        self.line(f"{name} = tl.zeros([{self.blocks.held}, {self._span(axis)[1]}], tl.float32)")

    def rounded(self, text: str, like: str) -> str:
        return f"({text}).to({spelling.type_name(self.arrays[like].dtype)})"

    def dot(self, *operands: str) -> str:
        return f'tl.dot({", ".join(operands)}, input_precision="{self.form.precision or "ieee"}")'

    def per_query(self, name: str) -> str:
        """A vector over the queries, laid along a tile of scores."""
        return f"{name}[None, :]" if self.holds_keys else f"{name}[:, None]"

    def scores(self, is_edge: bool) -> None:
        """Compute a tile of `scores`. If they are folded, the scale is still to be applied."""
        left, right = "kq" if self.holds_keys else "qk"
        product = self.dot(left, self.transposed(right, self.depth))
        self.line(f"scores = {product}" + ("" if self.is_folded else f" * {self.form.scale}"))
        writer, axes, across = self.writer, (self.query, self.key), (self.held, self.walked)
        for name, text in ("keep", "tl.where(keep, scores, 0.0)"), ("bias", "scores + bias"):
            if name in self.arrays:
                with writer.scope():
                    self.line(f"{name} = {writer.value(self._element(name, axes, across))}")
                self.line(f"scores = {text}")
        with writer.scope():
            tests = self._tests() if is_edge or (self.holds_keys and self.has_masks) else []
            if tests:
                self.line(f'scores = tl.where({" & ".join(tests)}, scores, float("-inf"))')

    def _tests(self) -> list[str]:
        """The conditions for a position in a tile to count."""
        writer, diagonal = self.writer, self.form.diagonal
        for axis, variable in enumerate((self.held, self.walked)):
            self._spread(variable, axis)
        tests = [limit] if (limit := writer.spans[self.walked].limit) else []
        if diagonal is not None:
            tests.append(f"({writer.names[self.key]} <= {writer.names[self.query]} + {diagonal})")
        return tests

    def exponential(self, shift: str, *lost: str) -> str:
        """`exp(scores - shift - lost)`. For folded scores, the shift is in units of `log(2)`."""
        if self.is_folded:
            return f"tl.exp2(tl.fma(scores, {self.form.scale * LOG2_E}, -{self.per_query(shift)}))"
        return f"tl.exp2((scores - {' - '.join(map(self.per_query, (shift, *lost)))}) * {LOG2_E})"

    def load_statistics(self) -> None:
        self.load("log_sum", self.query)
        if self.is_folded:
            self.line(f"log_sum *= {LOG2_E}")
        else:
            self.load("lost", self.query)

    def pull_back_scores(self, is_edge: bool, held: str, walked: str) -> None:
        """Compute `weights` again, and `d_scores` but for the scale."""
        self.scores(is_edge)
        self.line(f"weights = {self.exponential('log_sum', 'lost')}")
        d_weights = self.dot(held, self.transposed(walked, self.feature))
        self.line(f"d_scores = weights * ({d_weights} - {self.per_query('mean')})")
        if self.may_be_blind:
            # A row that sees no key has NaN for weights, which must not reach the queries and keys.
            self.line('d_scores = tl.where(scores == float("-inf"), 0.0, d_scores)')
        if "keep" in self.arrays:
            self.line("d_scores = tl.where(keep, d_scores, 0.0)")

    # The walk

    def walk(self, body: Callable[[bool], None]) -> None:
        """Write loops over `start`, each with `body(whether an edge may cross the tile)`."""
        for low, high, is_edge in self._stretches():
            self._is_inside = not is_edge
            with self.writer.scope(f"for start in range({low}, {high}, {self.blocks.step}):"):
                body(is_edge)
        self._is_inside = False

    def _stretches(self) -> list[tuple[str, str, bool]]:
        (held, step, *_), end, diagonal = self.blocks, self.ends[self.walked], self.form.diagonal
        length = self.writer.value(end)

        def bound(distance: int) -> str:
            return f"tl.minimum(tl.maximum(first + {distance}, 0), {length})"

        whole = self.writer.value(end // step * step)
        if diagonal is None:
            stretches = ("0", whole, False), (whole, length, True)
            return [(low, high, edge) for low, high, edge in stretches if low != high]
        if self.holds_keys:
            self.line(f"clear = tl.cdiv({bound(held - 1 - diagonal)}, {step}) * {step}")
            start = f"{bound(-diagonal)} // {step} * {step}"
            tail = [(f"tl.maximum(clear, {whole})", length, True)] * (whole != length)
            return [(start, "clear", True), ("clear", whole, False), *tail]
        self.line(f"clear = {bound(diagonal + 1)} // {step} * {step}")
        return [("0", "clear", False), ("clear", bound(held + diagonal), True)]


def _forward(kernel: _Kernel) -> None:
    """Each tile rescales the sums so far to the greatest score yet."""
    line, query, key = kernel.line, kernel.query, kernel.key
    # The peak of folded scores is kept in units of log(2).
    scale, unit = (kernel.form.scale * LOG2_E, LOG2_E) if kernel.is_folded else (1.0, 1.0)
    kernel.load("q", query, kernel.depth)
    kernel.zeros("out", kernel.feature)
    line(f"peak = tl.full([{kernel.blocks.held}], {LOWEST}, tl.float32)")
    line(f"total = tl.zeros([{kernel.blocks.held}], tl.float32)")

    def step(is_edge: bool) -> None:
        kernel.load("k", key, kernel.depth)
        kernel.scores(is_edge)
        line(f"higher = tl.maximum(peak, tl.max(scores, 1) * {scale})")
        line(f"weights = {kernel.exponential('higher')}")
        line(f"decay = tl.exp2((peak - higher) * {LOG2_E / unit})")
        line("total = tl.fma(total, decay, tl.sum(weights, 1))")
        line("peak = higher")
        kernel.load("v", key, kernel.feature)
        line(f"out = {kernel.dot(kernel.rounded('weights', 'v'), 'v', 'out * decay[:, None]')}")

    kernel.walk(step)
    if kernel.form.diagonal is not None:
        kernel.load("v_spoilt", kernel.feature)
        if kernel.form.is_added:
            kernel.load("k_spoilt", kernel.depth)
            line("v_spoilt = tl.maximum(v_spoilt, tl.max(k_spoilt, 0))")
        seen = f"first + tl.arange(0, {kernel.blocks.held}) + {kernel.form.diagonal + 1}"
        line(f'out = tl.where(({seen})[:, None] < v_spoilt[None, :], float("nan"), out)')
    kernel.store("out", "out * (1 / total)[:, None]", query, kernel.feature)
    line(f"peak *= {1 / unit}")
    line("log_sum = peak + tl.log(total)")
    kernel.store("log_sum", "log_sum", query)
    kernel.store("lost", "(peak - log_sum) + tl.log(total)", query)


def _queries(kernel: _Kernel) -> None:
    """Also leaves, for `_keys`, the weighted `mean` of the cotangents of each row of weights."""
    line, query, key = kernel.line, kernel.query, kernel.key
    kernel.load("q", query, kernel.depth)
    kernel.load("d_out", query, kernel.feature)
    kernel.load("out", query, kernel.feature)
    kernel.load_statistics()
    line(f"d_out = {kernel.rounded('d_out', 'v')}")
    line("terms = d_out.to(tl.float32) * out.to(tl.float32)")
    if kernel.may_be_blind:
        line("terms = tl.where(d_out == 0, 0.0, terms)")
    line("mean = tl.sum(terms, 1)")
    kernel.store("mean", "mean", query)
    kernel.zeros("dq", kernel.depth)

    def step(is_edge: bool) -> None:
        kernel.load("k", key, kernel.depth)
        kernel.load("v", key, kernel.feature)
        kernel.pull_back_scores(is_edge, "d_out", "v")
        line(f"dq = {kernel.dot(kernel.rounded('d_scores', 'k'), 'k', 'dq')}")

    kernel.walk(step)
    kernel.store("dq", f"dq * {kernel.form.scale}", query, kernel.depth)


def _keys(kernel: _Kernel) -> None:
    line, query, key = kernel.line, kernel.query, kernel.key
    kernel.load("k", key, kernel.depth)
    kernel.load("v", key, kernel.feature)
    kernel.zeros("dk", kernel.depth)
    kernel.zeros("dv", kernel.feature)

    def step(is_edge: bool) -> None:
        kernel.load("q", query, kernel.depth)
        kernel.load("d_out", query, kernel.feature)
        kernel.load("mean", query)
        kernel.load_statistics()
        if kernel.may_be_blind:
            # A blind row with no cotangent has a mean of zero. Any finite statistics give it
            # weights of zero, in place of NaNs that would reach the cotangents of all the values.
            line('unused = (log_sum == float("-inf")) & (mean == 0)')
            for name in ("log_sum",) if kernel.is_folded else ("log_sum", "lost"):
                line(f"{name} = tl.where(unused, 0.0, {name})")
        line(f"d_out = {kernel.rounded('d_out', 'v')}")
        kernel.pull_back_scores(is_edge, "v", "d_out")
        line(f"dv = {kernel.dot(kernel.rounded('weights', 'v'), 'd_out', 'dv')}")
        line(f"dk = {kernel.dot(kernel.rounded('d_scores', 'q'), 'q', 'dk')}")

    kernel.walk(step)
    kernel.store("dk", f"dk * {kernel.form.scale}", key, kernel.depth)
    kernel.store("dv", "dv", key, kernel.feature)
