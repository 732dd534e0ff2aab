"""Small graphs with arguments that cover every op, its dtypes and its edge cases.

`SAMPLES` maps a name to a `Sample`. Each packs many ops into one graph, so there are few to
compile. Names end in the dtype where there is one sample for each.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlx import ir
from rlx.ir import Type, ops
from rlx.ir.types import BFLOAT16, BOOL, DTYPES, FLOAT32, HALVES, INT64, kind, limits, real_dtype

#: A few ulp, or a reordered sum of a few terms.
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-12}


@dataclass(frozen=True)
class Sample:
    function: Callable
    arguments: tuple
    #: Whether floats must match exactly, the signs of zeros included.
    exact: bool

    @functools.cached_property
    def graph(self):
        types = [Type(x.dtype, x.shape) for x in self.arguments]
        return ir.verify(ir.build(lambda *inputs: list(self.function(*inputs)), types))

    @functools.cached_property
    def expected(self):
        return ir.evaluate(self.graph, self.arguments)

    def check(self, results):
        """Assert that `results` are the graph's outputs."""
        for position, (got, want) in enumerate(zip(results, self.expected, strict=True)):
            output = self.graph.outputs[position]
            label = f"output {position}: {output} {output.attrs if output.op else ''}"[:300]
            assert_matches(np.asarray(got), want, self.exact, label)


def assert_matches(got, want, exact=False, label=""):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), label
    if kind(want.dtype) not in "fc":
        np.testing.assert_array_equal(got, want, label)
        return
    tolerance = 0 if exact else TOLERANCES[real_dtype(want.dtype).name]
    got, want = (x.astype(complex if kind(x.dtype) == "c" else float) for x in (got, want))
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=label)
    if exact:
        zero = want.real == 0
        np.testing.assert_array_equal(
            np.signbit(got.real[zero]), np.signbit(want.real[zero]), label
        )


SAMPLES: dict[str, Sample] = {}

INTEGERS = [dtype for dtype in DTYPES if kind(dtype) in "iu"]
FLOATS = [dtype for dtype in DTYPES if kind(dtype) == "f"]
COMPLEX = [dtype for dtype in DTYPES if kind(dtype) == "c"]
REALS = [BOOL, *INTEGERS, *FLOATS]


def dtypes(names):
    return [dtype for dtype, name in DTYPES.items() if name in names.split()]


def sample(arguments, over=(None,), exact=False):
    """Register a function of values; `arguments(dtype)` gives its arrays for each dtype."""

    def register(function):
        for dtype in over:
            name = function.__name__ + ("" if dtype is None else f"-{DTYPES[dtype]}")
            SAMPLES[name] = Sample(function, tuple(map(np.asarray, arguments(dtype))), exact)
        return function

    return register


def random(dtype, *shape, seed=0):
    """Values of modest size; small whole numbers for integers."""
    generator = np.random.default_rng([seed, *shape])
    x = generator.normal(size=shape)
    if kind(dtype) == "c":
        x = x + 1j * generator.normal(size=shape)
    elif kind(dtype) != "f":
        x = x > 0 if dtype == BOOL else generator.integers(-4 * (kind(dtype) == "i"), 5, shape)
    return np.asarray(x).astype(dtype)


def edges(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if kind(dtype) == "f":
        special = [np.nan, np.inf, -np.inf, 0.0, -0.0]
        return np.array([*special, 1, -1, 0.5, -0.5, 1.5, 2.5, -3, 0.3, -0.7, 7.25, 49], dtype)
    low, high = limits(dtype)
    bits = 8 * dtype.itemsize
    negative = [low, low + 1, -7, -2, -1] if low else [high // 2 + 1]
    return np.array([*negative, 0, 1, 2, 3, 7, bits - 1, bits, 100, high - 1, high], dtype)


def edge_pairs(dtype):
    return [x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype))]


def each(names, *operands):
    return [ir.OPS[name](*operands) for name in names.split()]


def indices(*values):
    return np.array(values, INT64)


LOWEST, HIGHEST = limits(INT64)
COMPARISONS = "equal not_equal less less_equal maximum minimum"
BITWISE = "bitwise_and bitwise_or bitwise_xor"


@sample(edge_pairs, [BOOL])
def logic(a, b):
    return *each(f"{COMPARISONS} {BITWISE}", a, b), ~a, ops.where(a, b, ~b)


@sample(edge_pairs, INTEGERS)
def integer_arithmetic(a, b):
    yield from each("add subtract multiply floor_divide remainder left_shift right_shift", a, b)
    yield from each(f"{COMPARISONS} {BITWISE}", a, b)
    yield from (-a, ~a, a // 3, a % 4, a // 0, a << 1, a >> 70, ops.where(a < b, a, 5))
    if kind(a.dtype) == "i":
        yield from (ops.absolute(a), a // -1, a % -3)


@sample(edge_pairs, FLOATS, exact=True)
def float_arithmetic(a, b):
    yield from each("add subtract multiply divide scale fmod equal not_equal less less_equal", a, b)
    yield from each("negative absolute floor ceil trunc rint sqrt stop_gradient", a)
    yield ops.where(a < b, a, b)


@sample(edge_pairs, dtypes("f32 f64"), exact=True)
def no_unsafe_algebra(a, b):
    yield from (a / 49, ops.floor(a / 49), (a + 1e17) - 1e17, a * 0, a + 0, 0 - a, a - a, a / a)
    yield from (a * 1, a / 1, a - 0, a + -0.0, (a * 0.1) * 10, (a / b) / 3, 3 / (a / b))
    yield from (ops.equal(a, a), a <= a, ops.scale(a, 0), ops.scale(a, np.inf))
    yield from (
        ops.where(a < b, a, a),
        (a + 1e17) + -1e17,
        ops.sqrt(a) * ops.sqrt(a),
        ops.negative(-a),
    )


@sample(edge_pairs, FLOATS)
def transcendental(a, b):
    yield from each("exp expm1 log log1p log2 log10 cbrt sin cos tan sinh cosh tanh", a)
    yield from each("arcsin arccos arctan arcsinh arccosh arctanh erf erfc lgamma", a)
    yield from each("power arctan2 hypot maximum minimum", a, b)
    yield from (ops.power(a, exponent) for exponent in (2, 3, 1.5, -1, 0))


def complex_pairs(dtype):
    special = [0, 1, -1, 1j, -2j, -4, complex(-4, -0.0), 0.6 + 0.8j, 30 + 1j, 1e-3 - 1e-3j]
    a = np.concatenate([np.array(special, dtype), random(dtype, 14)])
    return a, np.where(np.arange(24) % 5 == 4, a, random(dtype, 24, seed=1))


@sample(complex_pairs, COMPLEX)
def complex_arithmetic(a, b):
    yield from each("add subtract multiply divide scale power equal not_equal", a, b)
    yield from each("negative absolute sqrt exp expm1 sin cos tan sinh cosh tanh stop_gradient", a)
    yield from (ops.log(b), ops.log1p(b), ops.power(a, 2), ops.power(b, -3), ops.power(a, 0))
    yield from (ops.complex_(ops.imag(a), ops.real(b)), ops.where(ops.real(a) < 0, a, 2j))
    # Squaring the parts of these would overflow.
    huge = b * float(np.finfo(a.dtype).max / 16)
    yield from (ops.absolute(huge), ops.sqrt(huge), ops.log(huge), (huge * 0.5j) / huge)


def cast_arguments(dtype):
    # A float that does not fit an integer has no defined conversion.
    tame = np.array([0, 0.9, 1, 2.5, 100.7, 127]).astype(dtype)
    return tame, edges(dtype)


@sample(cast_arguments, REALS, exact=True)
def casts(tame, wild):
    for dtype in REALS:
        defined = kind(wild.dtype) != "f" or kind(dtype) in "bf"
        yield ops.cast(wild if defined else tame, dtype=dtype)
        if BOOL not in (dtype, wild.dtype) and dtype.itemsize == wild.dtype.itemsize:
            yield ops.bitcast(tame, dtype=dtype)


@sample(lambda dtype: [random(dtype, 9) * 1000], dtypes("f32 f64"), exact=True)
def narrowing_rounds(x):
    for dtype in (*HALVES, FLOAT32, *dtypes("i16 i64")):
        yield ops.cast(ops.cast(x, dtype=dtype), dtype=x.dtype)


@sample(lambda dtype: [random(dtype, 5), random(FLOAT32, 5), indices(-2, 0, 3)], COMPLEX)
def complex_casts(z, x, n):
    yield from (ops.cast(value, dtype=dtype) for value in (z, x, n) for dtype in COMPLEX)
    half = ops.cast(x, dtype=HALVES[0])
    yield from (ir.astype(z, BOOL), ir.astype(z, FLOAT32), ops.complex_(half, -half))


SOME = dtypes("bool i8 i64 bf16 f32 f64 c64")


@sample(lambda dtype: [random(dtype, 2, 3, 4), random(dtype, 3, 1)], SOME, exact=True)
def layout(x, column):
    turned = ops.permute(x, axes=(2, 0, 1))
    yield from (x, turned, ops.permute(turned, axes=(1, 2, 0)), ops.reshape(turned, shape=(6, 4)))
    yield from (ops.broadcast(column, shape=(2, 3, 5)), ops.broadcast(column, shape=(3, 0)))
    yield ops.permute(ops.broadcast(column, shape=(2, 3, 5)), axes=(1, 2, 0))
    yield ops.reshape(ops.broadcast(column, shape=(3, 2)), shape=(2, 3))
    yield ops.concatenate(x, ops.broadcast(column, shape=(2, 3, 1)), x, axis=2)
    yield ops.concatenate(ir.slice_axis(x, 0, 0, 0), x, axis=0)
    yield from (ops.iota(size=5), ops.iota(size=0), ir.constant(random(x.dtype, 2, 2)))


def window_arguments(dtype):
    starts = [np.array(start, INT64) for start in (1, -2, 5, LOWEST, HIGHEST)]
    return random(dtype, 6, 7), random(dtype, 3, 2, seed=1), *starts


def window_cases(inside, before, late, lowest, highest):
    """Starts, steps and overhang."""
    fixed = [(1, 2), (-1, 6), (9, 0)]
    moving = [(inside, inside), (before, late), (late, 3), (lowest, highest)]
    for starts, overhang in itertools.product([*fixed, *moving], (False, True)):
        for steps in [(1, 1), (-2, 3)]:
            yield tuple(map(ir.index, starts)), {"steps": steps, "overhang": overhang}


@sample(window_arguments, dtypes("bool f32 c128"), exact=True)
def windows(x, new, *starts):
    for place, attrs in window_cases(*starts):
        yield ops.window(x, *place, shape=new.shape, **attrs)
    yield ops.window(x, *starts[:2], shape=(8, 11), steps=(1, 1), overhang=True)
    yield ops.window(x, *starts[:2], shape=(0, 3), steps=(1, 1), overhang=False)
    yield ops.window(x, *starts[:2], shape=x.shape, steps=(-1, 1), overhang=False)
    nothing = ir.slice_axis(x, 0, 0, 0)
    yield ops.window(nothing, *starts[:2], shape=(2, 2), steps=(1, 1), overhang=True)


@sample(window_arguments, dtypes("i16 f64 c64"), exact=True)
def updates(x, new, *starts):
    for place, attrs in window_cases(*starts):
        yield ops.update(x, new, *place, **attrs)
    yield ops.update(new, x, *starts[1::-1], steps=(1, 1), overhang=True)
    yield ops.update(x, ir.slice_axis(new, 0, 0, 0), *starts[:2], steps=(1, 1), overhang=False)
    yield ops.update(x, x + x, *starts[:2], steps=(1, -1), overhang=False)
    yield ir.update_axis(x, ir.slice_axis(x, 0, 0, 5), 0, 1)


def index_arguments(dtype):
    rows = indices([0, 3, 3, -1], [4, HIGHEST, 3, LOWEST], [1, 1 << 32, 0, 3])
    columns = indices([2, 1, 1, 0], [0, 0, 1, 1], [3, 0, -1, 2])
    new = random(dtype, 3, 4, 3, seed=1)
    return random(dtype, 4, 3), new, rows, columns, indices(2, -5, 0), np.array(2, INT64)


@sample(index_arguments, dtypes("bool i32 f16 f64 c64"), exact=True)
def gathers(x, new, rows, columns, distinct, one):
    yield from (ops.gather(x, rows), ops.gather(x, rows, columns), ops.gather(x, one))
    yield from (ops.gather(x, one, one + 1), ops.gather(x, ops.iota(size=0)))
    yield ops.gather(ir.slice_axis(x, 0, 0, 0), rows)
    yield ops.gather(ir.constant(random(x.dtype, 5)), rows)


def combiners(dtype):
    names = {"b": f"maximum minimum {BITWISE}", "f": "add multiply maximum minimum"}
    names["c"] = "add multiply"
    return [ir.OPS[name] for name in names.get(kind(dtype), f"{names['f']} {BITWISE}").split()]


@sample(index_arguments, dtypes("bool u8 i32 i64 bf16 f32 f64 c128"))
def scatters(x, new, rows, columns, distinct, one):
    elements = ops.reshape(ir.slice_axis(new, 2, 0, 1), shape=rows.shape)
    block = ops.reshape(ir.slice_axis(new, 1, 0, 1), shape=(3, 3))
    for combine in (None, *combiners(x.dtype)):
        yield ops.scatter(x, new, rows, combine=combine, unique=False)
        yield ops.scatter(x, elements, rows, columns, combine=combine, unique=False)
        yield ops.scatter(x, block, distinct, combine=combine, unique=True)
    yield ops.scatter(x, ops.gather(block, one), one, combine=None, unique=False)
    yield ops.scatter(x, ir.slice_axis(x, 0, 0, 0), ops.iota(size=0), combine=None, unique=False)
    yield ops.scatter(ir.slice_axis(x, 0, 0, 0), new, rows, combine=None, unique=False)


def axis_arguments(dtype):
    x = random(dtype, 3, 5, 2)
    if kind(dtype) == "f":
        x[0, 1, 0], x[1, 2, 1], x[2, 4, 1] = np.nan, np.inf, -np.inf
    return [x]


ALONG_AXES = dtypes("bool i8 u32 i64 f16 bf16 f32 f64 c128")


@sample(axis_arguments, ALONG_AXES)
def reductions(x):
    for combine in combiners(x.dtype):
        yield from (ops.reduce(x, combine=combine, axes=axes) for axes in [(1,), (0, 2), (0, 1, 2)])
        yield ops.reduce(ir.slice_axis(x, 1, 0, 0), combine=combine, axes=(1,))
    yield ops.reduce(x, combine=combine, axes=())


@sample(axis_arguments, ALONG_AXES)
def scans(x):
    for combine in combiners(x.dtype):
        yield from (ops.scan(x, combine=combine, axis=axis) for axis in (1, 2))
    yield ops.scan(ir.slice_axis(x, 1, 0, 0), combine=combine, axis=1)


@sample(lambda dtype: [np.ones(2500, dtype)], HALVES, exact=True)
def halves_accumulate_widely(x):
    yield ops.reduce(x, combine=ops.add, axes=(0,))
    yield ops.scan(x, combine=ops.add, axis=0)
    yield ops.reshape(x, shape=(1, 2500)) @ ops.reshape(x, shape=(2500, 1))


def sort_arguments(dtype):
    keys = np.random.default_rng(0).choice(edges(dtype), (2, 21))
    return [np.stack([keys[0], -keys[1] if kind(dtype) == "f" else keys[1]])]


@sample(sort_arguments, dtypes("bool i8 u64 bf16 f32 f64"))
def sorts(x):
    order = ops.argsort(x)
    yield from (order, ops.gather(x, ir.positions(x.shape, 0), order))
    yield from (ops.argsort(ir.slice_axis(x, 1, 0, size)) for size in (0, 1))


def matmul_arguments(dtype):
    return random(dtype, 2, 5, 7), random(dtype, 2, 7, 3), random(dtype, 4, 7), random(dtype, 1, 7)


@sample(matmul_arguments, dtypes("i8 i64 f16 bf16 f32 f64 c64"))
def matmuls(a, b, matrix, row):
    turned, column = (ops.permute(x, axes=(1, 0)) for x in (matrix, row))
    yield from (a @ b, matrix @ turned, turned @ matrix, row @ turned, matrix @ column)
    yield from (row @ column, column @ row, a @ ops.broadcast(turned, shape=(2, 7, 4)))
    yield ir.slice_axis(a, 2, 0, 0) @ ir.slice_axis(b, 1, 0, 0)
    yield ir.slice_axis(a, 1, 0, 0) @ b
    if a.dtype in HALVES:
        yield ops.matmul(a, b, dtype=FLOAT32, precision=None)


@sample(lambda _: [np.arange(12, dtype=FLOAT32).reshape(3, 4)])
def matmul_tf32(a):
    yield ops.matmul(a, ops.permute(a, axes=(1, 0)), dtype=FLOAT32, precision="tf32")


@sample(lambda dtype: [random(dtype, 3, 6)], COMPLEX)
def fourier(z):
    return ops.fft(z, inverse=False), ops.fft(z * z, inverse=True)


def adjoint(a):
    a = ir.move_axis(a, -1, -2)
    return ops.complex_(ops.real(a), -ops.imag(a)) if kind(a.dtype) == "c" else a


def scale_columns(a, factors):
    return a * ops.reshape(ir.astype(factors, a.dtype), shape=(a.shape[0], 1, a.shape[-1]))


def factor_arguments(dtype):
    return random(dtype, 2, 3, 3) + 2 * np.eye(3, dtype=dtype)[::-1], random(dtype, 2, 3, 2)


@sample(factor_arguments, dtypes("f32 f64 c128"))
def factorisations(a, tall):
    """Factors that are fixed only up to signs are multiplied together again."""
    eye = ir.constant(np.eye(3), a.dtype)
    positive = a @ adjoint(a) + eye
    skewed = positive + ir.constant(np.triu(np.ones((3, 3)), 1), a.dtype)
    # Libraries size complex pivots in different ways, so the pivots here leave no doubt.
    pivots = ir.constant(np.roll(np.diag([30, 20, 10]), 1, axis=0), a.dtype)
    yield from (ops.cholesky(skewed), *ops.lu.bind(a + pivots))
    yield from (ops.triangular_solve(skewed, tall, lower=lower) for lower in (True, False))
    values, vectors = ops.eigh.bind(skewed)
    yield from (values, scale_columns(vectors, values) @ adjoint(vectors))
    for full in (False, True):
        q, r = ops.qr.bind(tall, full=full)
        u, s, vh = ops.svd.bind(tall, full=full)
        yield from (q @ r, s, scale_columns(ir.slice_axis(u, 2, 0, 2), s) @ vh)


@sample(factor_arguments, dtypes("f64"))
def eigenvectors(a, _):
    values, vectors = ops.eig.bind(a)
    yield ops.reduce(values * values, combine=ops.add, axes=(1,))
    yield ir.astype(a, values.dtype) @ vectors - scale_columns(vectors, values)


@sample(lambda dtype: [np.array([[1, 2], [2, 1]], dtype)], dtypes("f64"))
def failed_factorisation(a):
    return [ops.cholesky(a)]


def control_arguments(dtype):
    return random(dtype, 4, 3), random(dtype, 3), np.array(3, INT64)


def total(x):
    return ops.reduce(x, combine=ops.add, axes=tuple(range(x.ndim)))


@sample(control_arguments, dtypes("f32 c128"))
def branches(x, row, n):
    for predicate in (n > 2, n > 5, ir.TRUE):
        yield from ir.cond(
            predicate,
            lambda: [x * row, x, ir.index(1), *ir.cond(n < 1, lambda: [row], lambda: [-row])],
            lambda: [ops.exp(x), x, n, ir.zeros(row.type)],
        )
    yield from ir.cond(n > 0, lambda: [n + 1], lambda: [n * 2])


@sample(control_arguments, dtypes("f64 c64"))
def counted_loops(x, row, n):
    def accumulate(trip, out, running):
        running = running * 0.5 + ops.reshape(ir.slice_axis(x, 0, trip, 1), shape=(3,))
        return ir.update_axis(out, ops.reshape(running, shape=(1, 3)), 0, trip), running

    for count in (4, n, 0, n - 7):
        yield from ir.repeat(count, accumulate, [ir.zeros(x.type), row])
    yield from ir.repeat(n, lambda trip, a, b, same: (b, a + b * row, same), [row, row, x])
    yield from ir.repeat(n, lambda trip, a, b, last: (b, a, trip), [x, -x, n])
    yield from ir.repeat(2, lambda trip, a, b: (row * row, row * row), [row, -row])


@sample(control_arguments, dtypes("f64"))
def conditional_loops(x, row, n):
    def halve(trip, x, trips):
        return total(x * x) > 0.1, x * 0.5, trips + 1

    yield from ir.loop(halve, [x, ir.index(0)])
    yield from ir.loop(halve, [x, ir.index(0)], limit=2)
    yield from ir.loop(halve, [x, ir.index(0)], limit=n, go=n < 0)
    yield from ir.loop(lambda trip, row: (ir.FALSE, row + 1), [row], go=n > 0)


@sample(control_arguments, dtypes("f32"))
def nested_control(x, row, n):
    def outer(i, x, steps):
        def inner(j, x):
            def write():
                return [ir.update_axis(x, ir.slice_axis(x, 0, j, 1) + ops.sin(row), 0, i)]

            return ir.cond(ops.equal((i + j) % 2, 1), write, lambda: [x])

        def count():
            return ir.loop(lambda trip, steps: (steps < 5 * i, steps + 2), [steps])

        return *ir.repeat(i + 1, inner, [x]), *ir.cond(i > 0, count, lambda: [steps])

    return ir.repeat(n, outer, [x, n])


@sample(control_arguments, dtypes("f32 c64"))
def calls(x, row, n):
    inner = ir.build(lambda a, unused: [a * a, a], [row.type, n.type])
    outer = ir.build(
        lambda a, n: [ops.call.bind(a, n, body=inner, tag="inner")[0] + 1], inner.input_types
    )
    yield from ops.call.bind(row, n, body=inner, tag="sample")
    yield from ir.repeat(n, lambda i, a: ops.call.bind(a * 0.5, i, body=outer, tag="outer"), [row])


#: What the `prints` sample has shown, as lists.
PRINTED = []


def show(*values):
    PRINTED.append([value.tolist() for value in values])


@sample(lambda _: [np.array([1.5, 2], BFLOAT16), np.array(1 << 40, INT64)])
def prints(x, n):
    def step(trip, x):
        ops.host.bind(ops.not_equal(trip, 1), trip, x, call=show, types=())
        ir.cond(trip > 1, lambda: ops.host.bind(ir.TRUE, n, call=show, types=()), lambda: [])
        return [x + x]

    ops.host.bind(ir.TRUE, call=show, types=())
    ir.repeat(3, step, [x])
    ops.host.bind(ir.TRUE, call=show, types=())
    return [x]


@sample(lambda _: [], exact=True)
def no_inputs():
    return ir.constant(2.5), ops.iota(size=3) * 2, ir.full(Type(FLOAT32, (2, 2)), 7)
