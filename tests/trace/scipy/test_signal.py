import numpy as np
import pytest
from oracle import agree, rand
from scipy import signal

from tests.trace.lines import agreeing
from tests.trace.scipy.slopes import check_slopes

MODES = "full", "same", "valid"
PLANES = (rand(5, 6), rand(4, 2)), (np.arange(6).reshape(2, 3), np.arange(20).reshape(4, 5))
B, A = signal.butter(3, 0.2)


@pytest.mark.parametrize("mode", MODES)
def test_convolutions_and_correlations(mode):
    def program(a, b):
        functions = signal.convolve, signal.correlate, signal.fftconvolve, signal.oaconvolve
        return [f(a, b, mode) for f in functions], signal.correlate(a, b, mode, "fft")

    lines = (rand(7), rand(4) + 1j), (rand(3, dtype="f4"), rand(6, dtype="f4"))
    agree(program, *PLANES, *lines, (rand(2, 5), rand(4, 3)))
    agree(lambda a, b: signal.fftconvolve(a, b, mode, axes=1), (rand(3, 6), rand(1, 4)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("boundary", ["fill", "wrap", "symm"])
def test_convolutions_in_a_plane(mode, boundary):
    def program(a, b):
        return [f(a, b, mode, boundary, 2) for f in (signal.convolve2d, signal.correlate2d)]

    agree(program, *PLANES[: 1 if boundary == "symm" else 2], (rand(3, 4) + 1j, rand(2, 3) * 1j))


def test_recursive_filters():
    def program(b, a, x):
        delays = np.ones((max(len(a), len(b)) - 1, x.shape[1]))
        return signal.lfilter(b, a, x), signal.lfilter(b, a, x, 0, delays)

    filters = (B, A), (B, 2 * A[:2]), (B[:1], A), (B, A[1:2]), (B, np.r_[0, A]), (B + 1j, A)
    agree(program, *((b, a, rand(6, 2)) for b, a in filters))


def test_derivatives():
    check_slopes(lambda b, a, x: signal.lfilter(b, a, x), B, A, rand(7))
    check_slopes(
        lambda a, b: signal.fftconvolve(a, b, "same") + signal.correlate2d(a, b, "same"), *PLANES[0]
    )


def test_on_each_device(device):
    agree(lambda x: signal.lfilter(B, A, x), (rand(50, 6),), device=device)


test_unusual_calls = agreeing("""
scipy.signal.convolve2d(m, m, fillvalue=k), scipy.signal.convolve(p, x[:1], 'same')
""")
