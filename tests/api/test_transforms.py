"""`grad`, `vmap` and their kin, as users call them."""

import dataclasses
import pickle

import numpy as np
import pytest
from api.networks import Network
from oracle import assert_same, rand

import rlx

X = np.arange(3.0)


@pytest.fixture(autouse=True)
def default_device(monkeypatch):
    monkeypatch.setenv("RLX_DEVICE", "reference")


def differences(function, x, step=1e-6):
    """The Jacobian by central differences."""
    nudges = np.eye(x.size).reshape(-1, *x.shape) * step
    columns = [(function(x + nudge) - function(x - nudge)) / (2 * step) for nudge in nudges]
    return np.stack(columns, -1).reshape(np.shape(columns[0]) + x.shape)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def shrink(x):
    y = x.copy()
    while (y * y).sum() > 1:
        y[1:] = 0.6 * y[1:] + 0.1 * np.sin(y[:-1])
        y[0] *= 0.5
        if y[2] > 5:
            break
    return (y**3).sum()


def ragged(x):
    total = np.log(x[x > 0]).sum()
    for i in range(1, len(x)):
        total += x[i] * np.sqrt(np.abs(x[:i])).mean()
    return total


def triangle(x):
    a = np.outer(x, x) + 9 * np.eye(5)
    for k in range(5):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return np.log(np.diag(a)).sum() + (a[3, :3] @ a[:3, 4])


def early_return(x):
    for value in x:
        if value < 0:
            return value * x.sum()
    return np.sqrt(x).prod()


def libraries(x):
    a = np.outer(x, np.cos(x)) + 5 * np.eye(5)
    spectrum = np.abs(np.fft.fft(np.sort(x)) * (1 + 2j)) ** 2
    return np.linalg.solve(a, x).sum() + np.linalg.slogdet(a)[1] + spectrum.cumsum()[2]


LOSSES = [shrink, ragged, triangle, early_return, libraries]
POINTS = [rand(5) * 3, np.abs(rand(5, seed=1)) / 9]


@pytest.mark.parametrize("loss", LOSSES)
def test_gradients_match_differences(loss, device):
    compiled = rlx.jit(rlx.value_and_grad(loss), device=device)
    for x in POINTS:
        value, gradient = compiled(x)
        close(value, loss(x))
        close(gradient, differences(loss, x))


@pytest.mark.parametrize("loss", LOSSES)
def test_second_derivatives_and_batches(loss):
    x, v = POINTS[0], rand(5, seed=2)
    hessian = differences(rlx.grad(loss), x)
    close(rlx.hessian(loss)(x), hessian)
    close(rlx.hvp(loss, (x,), (v,)), hessian @ v)
    close(rlx.vmap(rlx.grad(loss))(np.stack(POINTS)), [rlx.grad(loss)(p) for p in POINTS])
    close(rlx.grad(lambda xs: rlx.vmap(loss)(xs).sum())(np.stack(POINTS))[0], rlx.grad(loss)(x))


def test_gradients_sum_over_broadcast_axes(device):
    a, b = rand(7, 1), rand(1, 5)
    da, db = rlx.jit(rlx.grad(lambda a, b: (a * b).sum(), (0, 1)), device=device)(a, b)
    np.testing.assert_allclose(da, np.full((7, 1), b.sum()), rtol=1e-12)
    np.testing.assert_allclose(db, np.full((1, 5), a.sum()), rtol=1e-12)


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    unused: np.ndarray
    scale: float


def test_trees_aux_and_unused_inputs():
    def loss(layer, x):
        y = layer.weight @ x * layer.scale
        return y.sum(), {"y": y, "note": "text", "sign": 1 if y[0] > 0 else None}

    layer, x = Layer(rand(2, 3), rand(4), 2.0), rand(3)
    gradient, aux = rlx.grad(loss, has_aux=True)(layer, x)
    assert_same(gradient, Layer(np.tile(2 * x, (2, 1)), np.zeros(4), (layer.weight @ x).sum()))
    assert_same(aux, loss(layer, x)[1])


def test_writes_happen_once_and_one_array_may_be_two_arguments():
    def loss(params, x, count):
        count += 1
        params["w"] *= 2
        params["seen"] = x + 0
        return (params["w"] * x).sum()

    w, count = np.ones(2), np.zeros(1)
    params = {"w": w}
    assert_same(rlx.grad(loss)(params, np.full(2, 3.0), count), {"w": np.full(2, 6.0)})
    assert_same((params, count), ({"w": np.full(2, 2.0), "seen": np.full(2, 3.0)}, np.ones(1)))
    assert_same(rlx.grad(lambda a, b: (a * b).sum())(w, w), w)


def test_inner_gradients_close_over_outer_values():
    assert rlx.grad(lambda x: x * rlx.grad(lambda y: x + y)(1.0))(2.0) == 1
    assert rlx.grad(rlx.grad(lambda x: (3 * x - 6) ** 2))(2.0) == 18


def test_jvp_vjp_and_jacobian_agree():
    def f(x):
        return np.tanh(x[:, None] * x[:2])

    x, v, w = rand(3), rand(3, seed=1), rand(3, 2)
    jacobian = differences(f, x)
    close(rlx.jacobian(f)(x), jacobian)
    close(rlx.jvp(f, (x,), (v,))[1], jacobian @ v)
    _, pullback = rlx.vjp(f, x)
    close(rlx.jit(lambda x: rlx.vjp(f, x)[1](w))(x)[0], np.tensordot(w, jacobian))
    x[:] = 0
    close(pullback(w)[0], np.tensordot(w, jacobian))


def test_custom_rules_checkpoint_and_stop_gradient(device):
    slope = np.array([1.0, 2.0, 3.0])

    @rlx.custom_jvp
    def softplus(x):
        return np.log(1 + np.exp(x))

    @softplus.defjvp
    def _(primals, tangents):
        return softplus(*primals), (1 - np.exp(-softplus(*primals))) * tangents[0]

    @rlx.custom_vjp
    def straight_through(x, width):
        return np.round(x / width) * width

    straight_through.defvjp(
        lambda x, width: (straight_through(x, width), x), lambda x, g: (g * slope, None)
    )

    def loss(x):
        return (
            rlx.checkpoint(softplus)(x) + straight_through(x, 0.5) + rlx.stop_gradient(x) ** 2
        ).sum()

    x = rand(3)
    sigmoid = 1 / (1 + np.exp(-x))
    close(rlx.jit(rlx.vmap(rlx.grad(loss)), device=device)(x[None])[0], sigmoid + slope)
    close(rlx.hessian(lambda x: softplus(x).sum())(x), np.diag(sigmoid * (1 - sigmoid)))
    close(straight_through(x, 0.5), np.round(x * 2) / 2)


def test_vmap_axes_writes_and_paths(device):
    def collatz(n, out, settings):
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            out[n % 2] += settings["step"]
        return out.sum(), settings["step"], out * 2

    starts, want = np.array([1, 6, 7]), np.zeros((2, 3))
    rows = [collatz(n, want[:, i], {"step": 0.5}) for i, n in enumerate(starts)]
    out = np.zeros((2, 3))
    batched = rlx.vmap(collatz, (0, 1, {"step": None}), (0, None, -1))
    totals, step, doubled = rlx.jit(batched, device=device)(starts, out, {"step": 0.5})
    assert_same((totals, out, doubled), (np.array([row[0] for row in rows]), want, want * 2))
    assert step == 0.5


def test_vmap_raises_the_first_error_of_a_running_element():
    def first_negative(row):
        i = 0
        while row[i] >= 0:
            i += 1
        return i

    assert rlx.vmap(first_negative)(np.array([[-1.0, 1, 1], [1, 1, -1]])).tolist() == [0, 2]
    with pytest.raises(IndexError, match="index 3"):
        rlx.vmap(first_negative)(np.array([[-1.0, 1, 1], [1, 1, 1]]))


@pytest.mark.parametrize("precision", ["tf32", "bfloat16", "float16"])
def test_precision_keeps_dtypes(precision, device):
    a, b = rand(32, 64, dtype=np.float32), rand(64, 32, dtype=np.float32)
    product = rlx.jit(np.matmul, precision=precision, device=device)(a, b)
    assert product.dtype == np.float32
    assert np.linalg.norm(product - a @ b) < 1e-2 * np.linalg.norm(a @ b)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rlx.grad(lambda x: x * 2)(rand(3)), r"returns float64\[3\](.|\n)*rlx.jacobian"),
        (lambda: rlx.grad(lambda x, n: x * n, 1)(1.0, 2), r"Argument 1 .* int64(.|\n)*argnums"),
        (lambda: rlx.grad(lambda x: x, 2)(1.0), "argnums=2"),
        (lambda: rlx.grad(lambda x: x, has_aux=True)(1.0), "must return a pair"),
        (
            lambda: rlx.vmap(lambda x, out: out.__iadd__(x), (0, None))(rand(3), rand(1)),
            "all share",
        ),
        (lambda: rlx.vmap(lambda x, y: x, (0,))(rand(3), rand(3)), "in_axes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(rlx.Error, match=message):
        call()


def test_the_gradient_of_a_compiled_method_keeps_its_device():
    class Model:
        @rlx.jit(device="cpu")
        def loss(self, x):
            return (x * x).sum()

    gradient = rlx.grad(Model().loss)
    assert gradient.explain(np.ones(2)).device == "cpu"
    assert gradient(np.ones(2)).tolist() == [2, 2]


def test_the_gradient_of_a_new_lambda_is_not_compiled_again():
    w = np.ones(3)
    for step in range(6):
        batch = np.full(3, float(step))
        gradient = rlx.grad(lambda w: (w * batch).sum() * step)  # noqa: B023
        np.testing.assert_array_equal(gradient(w), batch * step)
    assert gradient.compilations == 2  # The second makes `step` an input.


@pytest.mark.parametrize(
    ("init", "xs"),
    [(0, rand(3)), (np.float32(0), rand(3)), (0.0, rand(3) * 1j), (0.0, rand(3, 2))],
)
def test_scan_keeps_the_results_of_a_carry_that_widens(init, xs):
    _, ys = rlx.scan(lambda carry, x: (carry + x, carry), init, xs)
    assert_same(ys, np.cumsum(xs, 0) - xs)


def test_equal_callables_keep_their_own_gradients():
    @dataclasses.dataclass(frozen=True)
    class Layer:
        name: str
        w: np.ndarray = dataclasses.field(compare=False)

        def __call__(self, x):
            return (self.w * x).sum()

    for scale in range(3):
        assert_same(rlx.grad(Layer("first", scale * X))(X), scale * X)


def test_nested_transforms_of_a_new_lambda_compile_once():
    for _ in range(3):
        slopes = rlx.vmap(rlx.grad(lambda x: x * x), in_axes=[0])
        assert_same(slopes(X), 2 * X)
    assert slopes.compilations == 1


def test_the_integers_of_a_model_have_no_gradient():
    model = Network(X + 1, mask=X > 0)
    for _ in range(3):
        assert_same(
            rlx.grad(Network.loss)(model), Network(np.array([3.0, 12, 0]), None, None, None)
        )
    assert model.steps == 3
    direction = Network(np.ones(3), None, None, None)
    assert rlx.jvp(Network.loss, (model,), (direction,)) == (9, 15)
    assert rlx.hvp(Network.loss, model, direction).w.tolist() == [6, 12, 0]
    with pytest.raises(rlx.Error, match="no derivative"):
        rlx.grad(Network.loss)(Network(np.arange(3)))


@rlx.jit
def decorated(x):
    return 2 * x


def undecorated(x):
    return (x * x).sum()


def test_compiled_functions_can_be_pickled():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    for function, expected in (rlx.jit(undecorated), 9), (rlx.grad(undecorated), 6):
        assert pickle.loads(pickle.dumps(function))(np.array(3.0)) == expected
