import io
import logging
import re
import sys
import threading
import types

import numpy as np
import pytest
from oracle import assert_same, rand

import rlx
from rlx import progress

X = np.arange(3.0)


def halve(x, w, totals):
    while x.max() > 1:
        x /= 2
    totals += (x @ w).sum()
    return np.fft.fft(totals)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.native
def test_a_profile_changes_nothing(resident, device, monkeypatch):
    monkeypatch.setattr("rlx.api.reports.profile._RUNS", 2)
    given = np.full((2, 3), 8.0), rand(3, 3), np.zeros(2)
    args = rlx.device_put(given, device) if resident else rlx.tree.map(np.copy, given)
    f = rlx.jit(halve, device=device)
    profile = f.profile(*args)
    np.testing.assert_equal([np.asarray(x) for x in args], given)
    assert min(profile.tracing, profile.compiling, profile.running) > 0
    assert profile.copying == 0 if resident else profile.copying >= 0
    assert str(profile).startswith(f"halve on {device}")
    assert bool(profile.kernels) == (device != "reference")
    assert f.profile(*args).tracing == profile.tracing and f.compilations == 1


def smooth(x, w):
    w = np.tanh(w)
    for _ in range(5):
        x = x @ w
    return np.fft.fft(x[0])


@pytest.mark.parametrize("gpu", ["emulator", "cuda"])
def test_kernels_are_counted_and_timed(gpu, monkeypatch):
    if not rlx.is_available(gpu):
        pytest.skip(f"no {gpu} device")
    monkeypatch.setattr("rlx.api.reports.profile._RUNS", 1)
    args = rlx.device_put((rand(128, 128, dtype="f4"), rand(128, 128, dtype="f4")), gpu)
    profile = rlx.jit(smooth, params="w").profile(*args)
    products = [x for x in profile.kernels if x.flops]
    assert sum(x.launches for x in products) == 5
    assert sum(x.flops for x in products) == 5 * 2 * 128**3
    assert all(x.seconds > 0 for x in profile.kernels)
    assert [x.launches for x in profile.kernels if x.name == "cufft"] == [1]
    lines = {x.line - smooth.__code__.co_firstlineno: y for x, y in profile.lines.items()}
    assert 1 not in lines and lines[3] >= max(x.seconds for x in products)
    assert re.search(r"B/s .*FLOP/s(.|\n)*x = x @ w", str(profile))


def test_a_failing_call_has_no_profile():
    with pytest.raises(IndexError):
        rlx.jit(lambda x, i: x[i], device="reference").profile(np.ones(2), np.array(2))


def test_the_log_says_what_was_compiled_and_why(caplog):
    f = rlx.jit(lambda x: -x, device="reference")
    with caplog.at_level(logging.INFO, "rlx"):
        for size in 2, 2, 3:
            f(np.ones(size))
    once = ["tracing <lambda>", "compiling <lambda> for reference"]
    *stages, why = (x.split(" took ")[0] for x in caplog.messages)
    assert stages == once * 2 and why.endswith("structure of `x` changed.")


class Terminal(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.written = lambda: is_terminal, threading.Event()

    def write(self, text):
        self.written.set()
        return super().write(text)


def test_long_work_shows_on_a_terminal_and_is_erased(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal(True))
    with progress.stage("quick"):
        pass
    assert not terminal.getvalue()
    monkeypatch.setattr(progress, "PATIENCE", 0)
    threads = threading.active_count()
    with pytest.raises(KeyError), progress.stage("compiling\n"), progress.stage("tuning"):
        terminal.written.clear()
        assert terminal.written.wait(30)
        raise KeyError
    assert "compiling: tuning" in terminal.getvalue() and terminal.getvalue().endswith("\r\x1b[K")
    assert threading.active_count() == threads


def test_a_pipe_gets_nothing_and_threads_keep_their_stages_apart(monkeypatch):
    monkeypatch.setattr(sys, "stderr", pipe := Terminal(False))
    monkeypatch.setattr(progress, "PATIENCE", 0)
    f = rlx.jit(lambda x: -x, device="reference")
    with progress.stage("outer") as outer:
        (thread := threading.Thread(target=f, args=(np.ones(2),))).start()
        thread.join()
        f(np.ones(3))
        assert not pipe.written.wait(2 * progress.REDRAW)
    assert [x.name.split()[0] for x in outer.parts] == ["tracing", "compiling"]


@pytest.mark.usefixtures("reference_by_default")
def test_standard_error_may_be_any_object_that_writes(monkeypatch):
    monkeypatch.setattr("sys.stderr", types.SimpleNamespace(write=len))
    assert_same(rlx.jit(np.sin)(X), np.sin(X))


def test_memory_that_numpy_shares_is_not_written():
    x = rlx.device_put(np.ones(3), "cpu")
    view = np.from_dlpack(x)
    assert rlx.jit(lambda x: np.negative(x, out=x)).profile(x).running > 0
    assert view.tolist() == x.tolist() == [1, 1, 1]
