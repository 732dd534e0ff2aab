"""Every primitive, against finite differences and against a loop over the batch."""

import itertools

import numpy as np
import pytest
from transforms.checks import (
    assert_close,
    build,
    check_batching,
    check_derivatives,
    forward,
    gradient,
    inexact,
    random,
    reverse,
    total,
)

from rlx import ir
from rlx.ir import Type, ops
from rlx.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, kind
from rlx.transforms.common import conjugate, insert_axes, swap

#: By name, a function of values and its arguments.
CASES = {}


def case(name, function, *arguments):
    CASES[name] = function, list(map(np.asarray, arguments))


def accepts(op, dtype, count):
    try:
        op.infer(*[Type(np.dtype(dtype), (4,))] * count)
    except TypeError:
        return False
    return True


def arity(op):
    binary = op.name in ("scale", "complex") or getattr(getattr(np, op.name, None), "nin", 1) == 2
    return 2 if binary else 1


for op, dtype in itertools.product(ir.OPS.values(), (float, complex, np.int64)):
    if op.pointwise and accepts(op, dtype, arity(op)):
        point = np.array([0.2, 0.45, 0.8, 0.65]) + (op is ops.arccosh)
        point = {float: point, complex: point + 0.3j, np.int64: np.array([5, 1, 2, 3])}[dtype]
        case(f"{op}-{dtype.__name__}", op, *[point, point[::-1] * 3][: arity(op)])

x, z, signed = random(3, 4), random(3, 4, dtype=complex), np.array([-7.3, -1.6, -0.3, 0.4, 25.5])
case("where", ops.where, x > 0, x, random(3, 4, seed=1))
case("cast", lambda x, z: [ir.astype(x, z.dtype), ir.astype(z, x.dtype), x < 0], x, z)
case("bitcast", lambda n: ops.bitcast(n, dtype=np.dtype("u8")), [1, -2])
for op in (ops.lgamma, ops.absolute, ops.cbrt, ops.arcsinh):
    case(f"{op}-signed", op, signed)
for op in (ops.fmod, ops.arctan2, ops.hypot, ops.maximum):
    case(f"{op}-signed", op, signed, [2.1, -0.7, 0.9, -3.0, -4.0])
case("powers-at-zero", lambda x: [ops.power(x, n) for n in range(4)], [0.0, -2.0])
case("power-of-zero", lambda y: ops.power(0, y), [0.5, 2.0])
case("stationary", lambda x: [(3 * x - 6) * (3 * x - 6), ops.cos(x - 2), ops.exp(x * (x - 4))], 2.0)

case("broadcast", lambda a, b: a * b, random(3, 1), random(2, 1, 4))
case("layout", lambda x: ops.permute(ops.reshape(x, shape=(2, 3, 2)), axes=(2, 0, 1)), x)
case("concatenate", lambda a, b: ops.concatenate(a, b, a, axis=1), x, random(3, 2))
case("iota", lambda x: x * ir.astype(ops.iota(size=4), x.dtype), x)
case("sort", lambda x: ops.gather(x, ir.positions(x.shape, 0), ops.argsort(x)), x)

zeros = np.array([[2.0, 0, -3, 0.5, 1], [0, 1.5, 0, 2, 3], [1, 2, 3, -1, 0.5], [0, 0, 4, 0, 1]])
for combine in (ops.add, ops.multiply, ops.maximum, ops.minimum):
    data = zeros if combine is ops.multiply else random(4, 5)
    case(
        f"reduce-{combine}",
        lambda x, c=combine: [ops.reduce(x, combine=c, axes=a) for a in [(), (0,), (1,), (0, 1)]],
        data,
    )
    case(
        f"scan-{combine}",
        lambda x, c=combine: [ops.scan(x, combine=c, axis=a) for a in (0, 1)],
        data,
    )
case(
    "reduce-middle", lambda x: ops.reduce(x, combine=ops.multiply, axes=(1, 2)), random(2, 3, 2, 2)
)
case("reduce-empty", lambda x: ops.reduce(x, combine=ops.multiply, axes=(0,)), random(0, 2))

for steps, overhang, start in itertools.product([(1, 1), (-2, 3)], (False, True), (-1, 2)):
    attrs, name = {"steps": steps, "overhang": overhang}, f"{steps}-{overhang}-{start}"

    def windows(x, i, j, attrs=attrs):
        return [ops.window(x, *place, shape=(2, 2), **attrs) for place in [(i, j), (j, i)]]

    def updates(x, new, i, j, attrs=attrs):
        return ops.update(x, new, i, j, **attrs) * x

    case(f"window-{name}", windows, random(4, 5), start, 3)
    case(f"update-{name}", updates, random(4, 5), random(2, 2), start, 3)
for overhang in (False, True):
    case(
        f"window-large-{overhang}",
        lambda x, overhang=overhang: [
            ops.window(x, ir.index(i), ir.index(j), shape=(3, 3), steps=(1, 1), overhang=overhang)
            for i, j in [(0, 1), (-1, 2)]
        ],
        x,
    )
case("rows", lambda x, i: ir.update_axis(x, ops.sin(ir.slice_axis(x, 0, i, 1)), 0, i + 1), x, 1)

rows, columns = [[1, 1, 0], [5, 1, -1]], [[2, 2, 0], [0, 3, 1]]
case("gather", lambda x, i, j: [ops.gather(x, i), ops.gather(x, i, j)], x, rows, columns)
for combine in (None, ops.add, ops.multiply, ops.maximum, ops.minimum):
    new = random(2, 3, 4)
    if combine is ops.multiply:
        new[0, :2, 0] = new[0, 0, 1] = new[:, :2, 2] = 0

    def scatters(x, new, elements, i, j, combine=combine):
        yield ops.scatter(x, new, i, combine=combine, unique=False)
        yield ops.scatter(x, elements, i, j, combine=combine, unique=False)

    case(f"scatter-{combine}", scatters, x, new, random(2, 3), rows, columns)


def adjoint(a):
    return conjugate(swap(a))


def projectors(vectors):
    """Each column times its own conjugate, which is free of the column's arbitrary phase."""
    return insert_axes(vectors, [vectors.ndim - 2]) * insert_axes(
        conjugate(vectors), [vectors.ndim - 1]
    )


def eigh(a):
    values, vectors = ops.eigh.bind(a)
    return values, projectors(vectors)


def svd(a, full):
    u, s, vh = ops.svd.bind(a, full=full)
    first, last = ir.slice_axis(u, a.ndim - 1, 0, 1), ir.slice_axis(vh, a.ndim - 2, 0, 1)
    return s, projectors(u), projectors(adjoint(vh)), first @ last


for dtype in (float, complex):
    name, a, b = dtype.__name__, random(2, 3, 3, dtype=dtype), random(2, 3, 2, dtype=dtype)
    case(f"matmul-{name}", lambda a, b: a @ b, a, b)
    case(f"cholesky-{name}", ops.cholesky, a @ a.conj().mT + np.eye(3))
    for lower in (True, False):
        solve = lambda a, b, lower=lower: ops.triangular_solve(a, b, lower=lower)  # noqa: E731
        case(f"triangular_solve-{name}-{lower}", solve, a + 3 * np.eye(3), b)
    case(f"lu-{name}", ops.lu.bind, a)
    case(f"eigh-{name}", eigh, a)
    case(f"eig-{name}", ops.eig.bind, a)
    for shape, matrix in {"square": a, "tall": b, "wide": b.mT}.items():
        for full in (False, True) if dtype is float else (False,):
            case(f"qr-{name}-{shape}-{full}", lambda a, f=full: ops.qr.bind(a, full=f), matrix)
            case(f"svd-{name}-{shape}-{full}", lambda a, f=full: svd(a, f), matrix)
case("fft", lambda z: [ops.fft(z, inverse=False), ops.fft(z * z, inverse=True)], z)


def test_every_op_has_a_case():
    covered = {node.op for entry in CASES.values() for node in build(*entry).walk()}
    assert set(ir.OPS.values()) - covered == {ops.if_, ops.while_, ops.call, ops.host}


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, (function, arguments) in CASES.items()
        if any(inexact(arguments)) and function is not ops.stop_gradient
    ],
)
def test_derivatives(name):
    function, arguments = CASES[name]
    graph = build(function, arguments)
    if any(inexact(graph.outputs)):
        check_derivatives(graph, arguments)
    wrt = inexact(arguments)
    for only in np.flatnonzero(wrt):
        check_derivatives(graph, arguments, 1, [i == only for i in range(len(wrt))])


@pytest.mark.parametrize("name", ["reduce-multiply", "scan-multiply", "scatter-multiply"])
def test_third_derivatives_of_products_at_zeros(name):
    check_derivatives(build(*CASES[name]), CASES[name][1], order=3)


@pytest.mark.parametrize("name", CASES)
def test_batching(name):
    function, arguments = CASES[name]
    graph = build(function, arguments)

    def vary(x, element):
        return (
            x ^ bool(element % 2)
            if x.dtype == bool
            else x + element // (1 + (kind(x.dtype) != "i"))
        )

    elements = [[np.asarray(vary(x, element)) for x in arguments] for element in (0, 3, 2)]
    for flags in itertools.product((False, True), repeat=len(arguments)):
        check_batching(graph, elements, flags)


def grad(function, *arguments):
    return ir.evaluate(gradient(build(function, arguments)), arguments)[0]


def test_stop_gradient():
    assert grad(lambda x: x * ops.stop_gradient(x), 3.0) == 3


def test_discarded_nans_stay_out():
    def loss(x):
        return total(ops.where(x > 0, ops.sqrt(x) + ops.log(x) / x + ops.power(x, 1.5), x * x))

    point = np.array([1.0, 0.0, -2.0])
    assert_close([grad(loss, point)], [[3, 0, -4]])
    curvature = forward(gradient(build(loss, [point])))
    assert_close(ir.evaluate(curvature, [point, np.ones(3)])[1:], [[-2.5, 2, 2]])


def test_ties_are_shared():
    point = np.array([1.0, 3.0, 3.0])
    assert_close(
        [grad(lambda x: ops.reduce(x, combine=ops.maximum, axes=(0,)), point)], [[0, 0.5, 0.5]]
    )
    assert_close([grad(lambda x: total(ops.minimum(x, 3)), point)], [[1, 0.5, 0.5]])

    def largest(x):
        places = ir.constant([0, 0, 0])
        return total(ops.scatter(ir.constant([3.0]), x, places, combine=ops.maximum, unique=False))

    assert_close([grad(largest, point)], [[0, 1 / 3, 1 / 3]])


def test_norms_have_a_zero_gradient_at_zero():
    assert not grad(lambda x: ops.sqrt(total(x * x)) + total(ops.hypot(x, x)), np.zeros(2)).any()
    assert not grad(lambda z: total(ops.absolute(z)), np.zeros(2, complex)).any()


def test_complex_gradients_follow_jax():
    assert grad(lambda z: ops.real(z * conjugate(z)), 3 + 4j) == 6 - 8j


def test_singular_matrix_has_finite_pivot_derivatives():
    point = np.array([[1.0, 2], [2, 4]])
    check_derivatives(build(ops.lu.bind, [point]), [point])


def test_arbitrary_columns_have_no_derivative():
    a = random(4, 2)
    assert np.isnan(grad(lambda a: total(ops.qr.bind(a, full=True)[0]), a)).any()
    check_derivatives(
        build(lambda a: ir.slice_axis(ops.qr.bind(a, full=True)[0], 1, 0, 2), [a]), [a], 1
    )


def test_repeated_eigenvalues_spare_the_values():
    assert_close([grad(lambda a: total(ops.eigh.bind(a)[0]), np.eye(3))], [np.eye(3)])


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32])
def test_narrow_dtypes(dtype):
    def function(a, b):
        wide = FLOAT64 if a.dtype == FLOAT64 else FLOAT32
        product = ops.matmul(ops.tanh(a), ops.lgamma(b * b + 3), dtype=wide, precision=None)
        return ops.reduce(product, combine=ops.maximum, axes=(1,))

    arguments = [random(2, 3).astype(dtype), random(3, 2).astype(dtype)]
    exact = [x.astype(float) for x in arguments]
    for mode, seeds in [(forward, arguments), (reverse, [np.ones(2, FLOAT32)])]:
        got = ir.evaluate(mode(build(function, arguments)), [*arguments, *seeds])
        expected = ir.evaluate(
            mode(build(function, exact)), exact + [x.astype(float) for x in seeds]
        )
        assert_close([x.astype(float) for x in got], expected, 1e-5 if dtype == FLOAT32 else 5e-2)
