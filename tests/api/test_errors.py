"""Bad input gets a clear error at the user's line."""

import inspect
import traceback

import numpy as np
import pytest
from oracle import rand

import rlx

X = np.arange(3.0)


def mismatched(x):
    y = x * 2
    return y + np.ones(4)  # here


def out_of_range(x):
    for i in range(9):
        x[0] += x[i]  # here


def unsupported_function(x):
    return x.setflags(write=False)  # here


def axis_from_data(x):
    return x.sum(axis=int(x[0]))  # here


def grows(x):
    while x.sum() < 100:  # here
        x = np.stack([x, x + 1])


def dict_grows(x):
    found = {x[0]: x}
    found[x[1]] = "x"  # here
    return found


def list_is_unpacked(x):
    found = [value for value in x if value > 0]
    (first,), scale = found, 2  # here
    return first * scale


def shared_iterator(x):
    items = (v for v in [1.0, 2.0, 3.0])
    while x.sum() < 1:
        x = x + next(items)  # here


def text_is_taken_apart(x):
    return len(str(x[0]))  # here


def overflows(x):
    n = int(abs(x[0])) + 2
    while n > 0:
        n = n * n  # here


def unknown_order(x):
    y = x[:, None] * np.ones((3, 3))
    z = y + y.T
    flat = z.ravel()
    flat[1] = 0  # here
    return z


def recurses(x):
    return x if x.sum() < 0 else recurses(x - 1)  # here


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (mismatched, ValueError, r"broadcast together with shapes \(3,\) \(4,\)"),
        (out_of_range, IndexError, "index 3 is out of bounds for axis 0 with size 3"),
        (unsupported_function, rlx.Error, "ndarray.setflags"),
        (axis_from_data, rlx.Error, "depends on the data"),
        (grows, rlx.Error, "`x` changes its size"),
        (dict_grows, rlx.Error, "differ in type"),
        (list_is_unpacked, rlx.Error, "How many items this list has"),
        (shared_iterator, rlx.Error, "iterator"),
        (text_is_taken_apart, rlx.Error, "not known until the function runs"),
        (overflows, rlx.Error, "64 bits"),
        (unknown_order, rlx.Error, "memory order"),
        (recurses, rlx.Error, "recursion"),
    ],
)
def test_error_names_the_line(function, error, message):
    x = rand(3)
    with pytest.raises(error, match=message) as caught:
        rlx.jit(function, device="reference")(x)
    lines, first = inspect.getsourcelines(function)
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    if error is rlx.Error:
        assert f"line {line}, in {function.__name__}" in str(caught.value)
        assert "Hint:" in str(caught.value)
    else:
        assert traceback.extract_tb(caught.tb)[-1][1:3] == (line, function.__name__)
    np.testing.assert_array_equal(x, rand(3))


def test_a_handler_does_not_swallow_a_refusal():
    def guarded(x):
        try:
            return unsupported_function(x)
        except Exception:
            return None

    with pytest.raises(rlx.Error):
        rlx.jit(guarded, device="reference")(rand(3))


def test_an_absent_device_says_what_to_install():
    absent = next(name for name in ("rocm", "cuda") if not rlx.is_available(name))
    with pytest.raises(rlx.Error, match="pip install"):
        rlx.jit(lambda x: x, device=absent)(rand(3))


def pick(x, i):
    return x[i]


def failed():
    return rlx.jit(pick)(rlx.device_put(X), np.int64(7))


@pytest.mark.usefixtures("reference_by_default")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: float(failed()), IndexError, "7"),
        (lambda: repr(failed()), IndexError, "7"),
        (lambda: rlx.block_until_ready(failed()), IndexError, "7"),
        (lambda: rlx.device_put(X)[7], IndexError, "7"),
        (lambda: rlx.device_put(X) + np.ones(4), ValueError, "broadcast"),
        (lambda: rlx.Array(X), TypeError, "device_put"),
        (lambda: rlx.jit(pick).trace(X, 7), IndexError, "7"),
        (lambda: rlx.jit(pick).explain(X, 7), IndexError, "7"),
        (lambda: rlx.jit(pick).profile(X, np.int64(7)), IndexError, "7"),
        (lambda: rlx.jit(lambda x: rlx.jit(abs).explain(x))(X), rlx.Error, "outside"),
        (lambda: rlx.jit(lambda x: x.reshape)(X), rlx.Error, "cannot leave"),
        (lambda: rlx.Session().compile(rlx.jit(abs).trace(X)).run(), rlx.Error, "not been fed"),
        (lambda: rlx.save(abs, "absent/f.rlx", X), FileNotFoundError, "absent/f.rlx"),
        (lambda: rlx.load("absent.rlx"), FileNotFoundError, "absent.rlx"),
        (lambda: rlx.vmap(pick)(X, 2), np.exceptions.AxisError, "`i`.*in_axes"),
        (lambda: rlx.vmap(pick)(X, i=[X[1:]]), ValueError, r"3 in `x` and 2 in `i\[0\]`"),
    ],
)
def test_errors_are_clear_and_show_only_the_users_frames(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
    assert set(files[: -1 if error is TypeError else None]) == {__file__}
