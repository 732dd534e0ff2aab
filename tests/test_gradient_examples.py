"""The examples that take gradients through a solver and through a GPT, at small sizes."""

import numpy as np
import pytest

import rlx

for module in ("scipy", "tqdm"):
    pytest.importorskip(module)

from examples import fit_ode, train_gpt  # noqa: E402

SMALL = ["--width", "32", "--depth", "1"]


@pytest.fixture
def fast_device(device):
    if device in ("reference", "emulator"):
        pytest.skip("a whole fit takes minutes in an interpreter")
    return device


def test_the_rates_of_the_ode_are_recovered(fast_device, capsys):
    assert fit_ode.main(["--device", fast_device]) == 0
    printed = capsys.readouterr().out
    assert "rejected" in printed and " 0 rejected" not in printed


def test_the_solver_agrees_with_scipys_and_its_gradient_with_differences(monkeypatch):
    monkeypatch.setattr(fit_ode, "TIMES", fit_ode.TIMES[:2])
    monkeypatch.setattr(fit_ode, "NOISE", 0.0)
    counts, x = fit_ode.noisy_counts(), np.log(fit_ode.FIRST_GUESS)
    np.testing.assert_allclose(fit_ode.solve(fit_ode.TRUE_RATES)[0], counts, rtol=1e-4)
    loss = fit_ode.loss
    differences = [(loss(x + h, counts) - loss(x - h, counts)) / 2e-6 for h in 1e-6 * np.eye(4)]
    gradient = rlx.grad(rlx.jit(loss, device="reference"))(x, counts)
    np.testing.assert_allclose(gradient, differences, atol=1e-5)


def test_the_gpt_learns_and_its_loss_is_plotted(fast_device, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "loss.png"
    options = ["--device", fast_device, "--steps", "200", "--plot", str(picture)]
    assert train_gpt.main([*SMALL, *options]) == 0
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert "200/200" in capsys.readouterr().err


def test_a_step_of_adamw_updates_the_device_arrays_in_place():
    rng = np.random.default_rng(0)
    first = train_gpt.initial_weights(rng, vocabulary=7, width=32, depth=1)
    passages = rng.integers(7, size=(2, train_gpt.CONTEXT + 1))
    zeros = rlx.tree.map(np.zeros_like, first)
    weights, means, squares = rlx.device_put((first, zeros, zeros), "reference")
    weight, mean = weights["tokens"], means["tokens"]
    rlx.jit(train_gpt.train_step)(weights, means, squares, passages, 1, 0.01)
    gradient = np.asarray(mean) / (1 - train_gpt.MEAN_DECAY)
    decayed = first["tokens"] * (1 - 0.01 * train_gpt.WEIGHT_DECAY)
    assert gradient.all()
    np.testing.assert_allclose(
        weight, decayed - 0.01 * gradient / (abs(gradient) + 1e-8), atol=1e-6
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", "0"], "positive"),
        (["--text", "absent"], "no file"),
        (["--text", "short"], "least"),
    ],
)
def test_the_gpt_refuses_bad_options(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short").write_text("Too short to learn from.")
    with pytest.raises(SystemExit):
        train_gpt.main(options)
    assert message in capsys.readouterr().err
