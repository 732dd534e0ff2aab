import numpy as np
import pytest

import rlx

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def leaf(request):
    """Makes tensors that need a gradient, on each device in turn."""
    if not rlx.is_available(request.param):
        pytest.skip(f"no {request.param} device")
    torch.manual_seed(0)
    return lambda *shape, dtype=torch.float64: torch.randn(
        shape, dtype=dtype, device=request.param, requires_grad=True
    )


def layer(x, weights, *, gain):
    while np.abs(x).max() > 0.5:
        x = x / 2
    return {"out": gain * np.tanh(x @ weights["w"]), "row": x[1], "best": x.argmax()}


def test_trees_and_several_results_of_tensors_with_gaps(leaf):
    f, x, w = rlx.to_torch(layer), leaf(3, 8), leaf(2, 4)
    found = f(x[:, ::2], {"w": w.T}, gain=3)
    want = layer(x[:, ::2].numpy(force=True), {"w": w.T.numpy(force=True)}, gain=3)
    for name, result in found.items():
        assert result.device == x.device and result.requires_grad == (name != "best")
        np.testing.assert_allclose(result.numpy(force=True), want[name], strict=True)
    assert torch.autograd.gradcheck(
        lambda x, w: tuple(f(x[:, ::2], {"w": w.T}, gain=3).values()), (x, w)
    )


def test_second_derivatives(leaf):
    assert torch.autograd.gradgradcheck(rlx.to_torch(lambda x: np.sin(x) * x), leaf(3))


def test_complex_numbers(leaf):
    f = rlx.to_torch(lambda z: (z * z * (1 + 2j), abs(z)))
    assert torch.autograd.gradcheck(f, leaf(2, dtype=torch.complex128))


def test_bfloat16_and_a_tensor_given_twice(leaf):
    x, scale = leaf(4, dtype=torch.bfloat16), torch.tensor(2, dtype=torch.bfloat16)
    y = rlx.to_torch(lambda a, b, scale: a * b * scale)(x, x, scale.requires_grad_())
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and torch.equal(y, 2 * x * x) and torch.equal(x.grad, 4 * x)
    torch.testing.assert_close(scale.grad, (x * x).sum().cpu())


def test_results_are_new_and_effects_happen_once(leaf, capsys):
    @rlx.to_torch
    def same(x):
        print("called")
        return x

    x = leaf(2)
    before = x.tolist()
    same(x).mul_(3).sum().backward()
    assert (x.tolist(), x.grad.tolist(), capsys.readouterr().out) == (before, [3, 3], "called\n")


def test_what_would_give_a_wrong_gradient_is_refused(leaf):
    x, w = leaf(3), leaf(3)
    for write in (lambda x, state: x.sort(), lambda x, state: state.append(1)):
        with pytest.raises(rlx.Error, match="writes to an argument"):
            rlx.to_torch(write)(x, [])
    with pytest.raises(rlx.TraceError, match="requires a gradient"):
        rlx.to_torch(lambda x: x * w)(x)
    with pytest.raises(IndexError, match="index 3"):
        rlx.to_torch(lambda x, i: x[i])(x, torch.tensor([3]))
    changed = x * 1
    y = rlx.to_torch(np.sum)(changed)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_numpy_argument_may_be_reused_before_the_backward_pass(leaf):
    x, batch = leaf(3), np.arange(3.0)
    with rlx.disable_jit():
        loss = rlx.to_torch(lambda x, batch: (x * batch).sum())(x, batch)
    batch[:] = 7
    loss.backward()
    assert x.grad.tolist() == [0, 1, 2]


def test_the_backward_pass_sees_what_the_forward_one_captured(leaf):
    state = {"weights": np.arange(3.0), "rate": 1.0, "squared": True}

    @rlx.to_torch
    def energy(x):
        return state["rate"] * (state["weights"] * (x * x if state["squared"] else x)).sum()

    x, total = leaf(3), 0
    for _ in range(3):
        total = total + energy(x)
        state["weights"] += 1
        state["rate"] *= 2
    state["squared"] = False
    (slope,) = torch.autograd.grad(total, x, create_graph=True)
    state["weights"][:] = 0
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    assert curvature.tolist() == [20, 34, 48]
    torch.testing.assert_close(slope, curvature * x)


def test_under_torch_compile(leaf):
    energy, x = rlx.to_torch(lambda x: np.sum(x * x)), leaf(2)
    value = torch.compile(lambda x: energy(3 * x) + 1, backend="eager")(x)
    value.backward()
    torch.testing.assert_close((value, x.grad), (9 * (x * x).sum() + 1, 18 * x))
