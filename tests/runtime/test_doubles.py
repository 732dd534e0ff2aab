"""Python floats on a device that has no float64. The CPU stands in for its hardware."""

import numpy as np
import pytest
from oracle import assert_same, rand

import rlx
from rlx.runtime.xla import XlaDevice


@pytest.fixture(autouse=True, params=["tpu", "metal"])
def narrow_device(request, monkeypatch):
    device = XlaDevice("cpu")
    device.platform = request.param
    monkeypatch.setattr("rlx.api.jit.get_device", lambda *_: device)


def decay(rate, x, steps):
    x *= 1 - rate / 3
    for _ in range(steps):
        if x.sum() > rate:
            x[1:] -= rate**2 * np.sin(x[:-1])
    return x + rate


def test_a_float_may_change_between_calls():
    compiled = rlx.jit(decay)
    for rate in (0.1, 0.2, 0.3):
        x, plain = (abs(rand(40, dtype=np.float32)) for _ in range(2))
        assert_same([compiled(rate, x, 3), x], [decay(rate, plain, 3), plain])
    assert compiled.compilations == 2


def test_a_float_that_is_needed_in_double_precision_is_named():
    compiled, x = rlx.jit(lambda x, rate: x * (float(x[0]) * rate)), np.ones(2, np.float32)
    with pytest.raises(rlx.Error, match="no float64"):
        compiled(x, 0.3)
    with pytest.raises(rlx.Error, match=r"(?s)`rate` is needed as a float64.*static="):
        compiled(x, np.float64(0.3))
