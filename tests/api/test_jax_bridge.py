import jax
import jax.numpy as jnp
import numpy as np
import pytest
from api.networks import Network

import rlx

X = np.arange(3.0)


def root(a):
    """Newton's square root. For a negative number its loop would never end."""
    if a < 0:
        return -a
    x = a.copy()
    while abs(x * x - a) > 1e-5 * a:
        x = (x + a / x) / 2
    return x


def test_an_unbounded_loop_under_each_of_jaxs_transforms():
    f, a = rlx.to_jax(root), jnp.array([4.0, -1.0, 100.0])
    close = lambda got, want: np.testing.assert_allclose(got, want, 1e-3)  # noqa: E731
    close(f(a[0]), 2)
    close(jax.jit(lambda x: 3 * f(x))(a[0]), 6)
    close(jax.vmap(jax.jit(f))(a), [2, 1, 10])
    close(jax.jit(jax.grad(f))(a[0]), 0.25)


def test_transforms_nest():
    f, x = rlx.to_jax(lambda x: x**3), jnp.array([1.0, 2.0])
    assert jax.vmap(jax.grad(jax.grad(f)))(x).tolist() == [6, 12]
    assert jax.grad(lambda x: jax.vmap(f)(x).sum())(x).tolist() == [3, 12]


def model(params, rows, *, power):
    picked = params["table"][rows]
    picked[0] *= np.float64(2)
    return {"loss": np.sort(picked**power)[1:].sum() / np.sqrt(4), "best": picked.argmax()}


@pytest.mark.parametrize("wide", [False, True])
def test_trees_integers_and_wide_types(wide):
    f, real = rlx.to_jax(model), np.float64 if wide else np.float32
    params, rows = {"table": np.array([3, 1, 2], real)}, np.array([[0, 2, 1], [2, 2, 0]])
    loss = lambda f, params, rows: f(params, rows, power=2)["loss"]  # noqa: E731
    with jax.enable_x64(wide):
        found = jax.jit(jax.vmap(lambda r: f(params, r, power=2)))(rows)
        gradient = jax.jit(jax.grad(lambda p: loss(f, p, rows[0])))(params)["table"]
        assert found["loss"].dtype == gradient.dtype == real
    assert found["loss"].tolist() == [loss(model, params, r) for r in rows]
    assert (found["best"].tolist(), gradient.tolist()) == ([0, 0], [12, 0, 2])


def test_a_run_time_error_is_not_lost():
    f = jax.jit(jax.vmap(rlx.to_jax(lambda x, i: x[i]), (None, 0)))
    with pytest.raises(Exception, match="index 7 is out of bounds"):
        jax.block_until_ready(f(jnp.ones(3), jnp.array([1, 7])))


def test_a_function_that_always_raises():
    def fail(x):
        if x > 0:
            raise KeyError
        raise ValueError

    with pytest.raises(rlx.Error, match="every path"):
        rlx.to_jax(fail)(jnp.ones(()))


def test_what_jax_cannot_express_is_refused():
    with pytest.raises(rlx.Error, match="writes to an argument"):
        rlx.to_jax(lambda x: x.sort())(jnp.ones(3))
    with pytest.raises(rlx.Error, match="depends on the data"):
        rlx.to_jax(lambda x: x[x > 0])(jnp.ones(3))


@pytest.mark.usefixtures("reference_by_default")
def test_jax_sees_an_object_change():
    f, model = rlx.to_jax(lambda model: model.w[: model.heads].sum()), Network(X)
    assert f(model) == 1
    model.w = X + 1
    assert f(model) == 3
    model.heads = 3
    assert f(model) == 6


def regression(params, x, y):
    return np.mean((x @ params["w"] + params["b"] - y) ** 2)


@pytest.mark.parametrize("inside", [True, False], ids=["under jax.jit", "called by Python"])
def test_optax_trains_a_model(inside):
    optax = pytest.importorskip("optax")
    x = np.random.default_rng(0).standard_normal((16, 2), np.float32)
    y, params = x @ np.float32([2, -1]) + 1, {"w": jnp.zeros(2), "b": jnp.zeros(())}
    optimiser = optax.adam(0.1)
    gradient = jax.jit(jax.grad(rlx.to_jax(regression))) if inside else rlx.grad(regression)

    @jax.jit
    def update(params, state, gradients):
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state

    state = optimiser.init(params)
    for _ in range(200):
        gradients = jax.tree.map(jnp.from_dlpack, gradient(params, x, y))
        params, state = update(params, state, gradients)
    np.testing.assert_allclose([*params["w"], params["b"]], [2, -1, 1], atol=1e-2)
