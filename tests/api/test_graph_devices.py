"""One graph on several devices."""

import numpy as np
import pytest

import rlx
from rlx.runtime.reference import ReferenceDevice

ABSENT = "cuda:99"


@pytest.fixture
def runner():
    b = rlx.GraphBuilder()
    runner = rlx.GraphDevices(b.finish([b.input("x", 2, "float32") * b.param("w", 2, "float32")]))
    runner.set_param("w", [2, 3])
    return runner


def test_it_compiles_lazily_and_keeps_parameters_in_step(runner, device):
    assert runner.compiled_for == []
    assert runner.run(device, {"x": [1, 1]})[0].tolist() == [2, 3]
    assert runner.compiled_for == [device]
    w = np.array([4, 5], np.float32)
    runner.set_param("w", w)
    runner.bind_handle("x", rlx.device_put(w, device))
    w[...] = 0
    for name in ("reference", device, "cpu"):
        assert runner.run(name)[0].tolist() == [16, 25]


def test_run_try_gives_the_first_device_that_can(runner, device):
    name, (y,) = runner.run_try([ABSENT, device, "cpu"], {"x": [1, 2]})
    assert (name, y.tolist(), runner.compiled_for) == (device, [2, 6], [device])


def test_run_try_lists_each_reason(runner, monkeypatch):
    def refuse(*args):
        raise rlx.DeviceError("It has no float32.")

    monkeypatch.setattr(ReferenceDevice, "compile", refuse)
    reasons = f"(?s){ABSENT}: .*abacus: There is no device called.*reference: It has no float32"
    with pytest.raises(rlx.DeviceError, match=reasons):
        runner.run_try([ABSENT, "abacus", "reference"], {"x": [1, 2]})


@pytest.mark.parametrize("feeds", [{}, {"x": [1, 2, 3]}, {"x": [1, 2], "y": 0}])
def test_a_mistake_in_the_feeds_is_no_reason_to_fall_back(runner, feeds):
    with pytest.raises(rlx.Error) as caught:
        runner.run_try([ABSENT, "reference", "cpu"], feeds)
    assert not isinstance(caught.value, rlx.DeviceError) and runner.compiled_for == []


def test_the_graphs_own_error_is_no_reason_to_fall_back(device):
    runner = rlx.GraphDevices(rlx.jit(lambda x, i: x[i]).trace(np.ones(2), np.int64(0)))
    with pytest.raises(IndexError):
        runner.run_try([device, "reference"], {"x": [1, 2], "i": 2})
    assert runner.compiled_for == [device]
