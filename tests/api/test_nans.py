import traceback

import ml_dtypes
import numpy as np
import pytest

import rlx

X = np.array([3.0, 2.0, -1.0])
jit = rlx.jit(device="reference")


def blame(function, *args):
    """The error's message, and the line at which its traceback ends."""
    with rlx.debug_nans(), pytest.raises(FloatingPointError) as caught:
        function(*args)
    return str(caught.value), traceback.extract_tb(caught.tb)[-1].line


def guarded(x):
    safe = np.where(x > 0, np.log(x), 0)
    root = np.sqrt(x - 2.5)
    return (safe + root).sum()


def test_the_first_nan_that_matters_is_named(device):
    f = rlx.jit(guarded, device=device)
    assert np.isnan(f(X))
    message, line = blame(f, X)
    assert line == "root = np.sqrt(x - 2.5)" and "`sqrt(-0.5)` at [1]" in message
    with rlx.debug_nans():
        assert f(X + 4) == pytest.approx(guarded(X + 4))
        with rlx.debug_nans(False):
            assert np.isnan(f(X))
    assert f.compilations == 1


def descend(x):
    while x.sum() > -10:
        if x[0] > 0:
            x -= 1
        else:
            x[1] = np.log(x[0] - 1)


@pytest.mark.parametrize("resident", [False, True])
def test_writes_in_loops_and_branches(resident, device):
    x = rlx.device_put(X, device) if resident else X.copy()
    assert blame(rlx.jit(descend, device=device), x)[1] == "x[1] = np.log(x[0] - 1)"
    assert resident or x.tolist() == X.tolist()


def cancel(x):
    for _ in range(10):
        x = x * 1.5
    y = np.sqrt(x + x)
    return (np.sqrt(x) - y).sum()


def test_a_derivative_is_blamed_on_its_line(device):
    f = rlx.jit(cancel, device=device)
    with rlx.debug_nans():
        assert f(np.zeros(2)) == 0
    message, line = blame(rlx.grad(f), np.zeros(2))
    assert "np.sqrt" in line and "The infinity in that was made by `divide(" in message


def softmax(x):
    e = np.exp(x)
    return e / e.sum()


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16, np.complex64])
def test_an_overflow_is_followed_too(dtype):
    message, line = blame(jit(softmax), np.array([1, 1000], dtype))
    assert line == "return e / e.sum()" and message.endswith("e = np.exp(x)")


@pytest.mark.parametrize(
    "carry",
    [
        np.median,
        np.sort,
        np.cumsum,
        np.fft.fft,
        lambda y: np.copysign(y, -1),
        lambda y: np.outer(y, y) @ np.eye(3),
        lambda y: np.concatenate([y[::-1], y])[[0, 3]],
        lambda y: np.bincount([0, 1, 1], y),
        rlx.checkpoint(np.tanh),
    ],
)
def test_a_nan_is_followed_through_operations(carry):
    def f(x):
        unused = np.sqrt(-x)
        y = np.log(x)
        return carry(np.where(x > 5, unused, y))

    assert blame(jit(f), X)[1] == "y = np.log(x)"


def head(x, n):
    early = np.sqrt(x)
    late = np.log(x - 2.5)
    return early[:n], late[:n]


def test_padding_does_not_count(device):
    f = rlx.jit(head, device=device)
    with rlx.debug_nans():
        assert len(f(X, np.array(1))[0]) == 1
    assert blame(f, X, np.array(2))[1] == "late = np.log(x - 2.5)"


def test_a_nan_that_came_in_names_its_argument(device):
    f = rlx.jit(lambda model, x: model["layers"][1] @ x, device=device)
    model = {"layers": [X * np.nan, np.array([1, np.nan, 1])]}
    for given in model, rlx.device_put(model, device):
        assert "came in with `model['layers'][1]`" in blame(f, given, X)[0]


def test_constants_and_python_numbers():
    assert "is a constant:" in blame(jit(lambda x: np.where(x > 0, x, np.nan)), X)[0]
    assert "came in with `rate`" in blame(jit(lambda x, rate: x * rate), X, float("nan"))[0]


def test_nans_that_stay_where_they_were_do_not_count():
    @jit
    def record(history, i):
        history[i] = np.nanmean(history)
        return history

    history = np.array([1, np.nan, np.nan])
    with rlx.debug_nans():
        assert record(history, 1) is history
    np.testing.assert_equal(history, [1, 1, np.nan])


def test_other_errors_come_first_and_prints_happen_once(capsys):
    @jit
    def f(x, i):
        print("once")
        return np.log(x)[i] * np.log(x)

    with rlx.debug_nans(), pytest.raises(IndexError):
        f(X, np.array(3))
    blame(f, X, np.array(0))
    assert capsys.readouterr().out == "once\n" * 2


def test_a_nan_of_the_device_alone_is_reported_as_such():
    f = rlx.jit(lambda x, y: x / y, device="cpu", backend="xla")  # XLA flushes these to zero.
    tiny = np.full(2, 1e-40, np.float32)
    assert "on its device" in blame(f, tiny, tiny.copy())[0]
