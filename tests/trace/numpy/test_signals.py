"""Interpolation, convolution, polynomials and Fourier transforms."""

import numpy as np
from numpy.polynomial import polynomial
from oracle import agree

from tests.trace.lines import agreeing, refusing
from tests.trace.numpy.calls import DTYPES, INF, NAN, call, data, matching, raising, refused

X, P, GRID = data(12), data(4), data(3, 4, 5)
XP = np.array([-1, 0, 0.5, 0.5, 2])
SPECIAL = np.array([NAN, INF, -INF, -1, 0, 0.2, 0.5, 1, 2, 3])


def in_every_mode(a, v):
    return [
        f(a, v, mode) for f in (np.convolve, np.correlate) for mode in ("full", "same", "valid")
    ]


test_signals = matching(
    *(call(np.interp, x, XP, data(5, dtype=t)) for x in (X, SPECIAL) for t in ("i4", "f4", "c16")),
    call(np.interp, SPECIAL, XP, np.array([INF, INF, 1, NAN, 2])),
    call(np.interp, SPECIAL, XP, data(5), -7, 7.0),
    call(np.interp, SPECIAL, XP[:1], P[:1], right=3),
    call(np.interp, GRID * 9, P * 5, data(4, seed=1), period=-3),
    call(np.interp, 0.3, XP, XP**2),
    call(np.interp, X[:0], XP, XP),
    call(lambda x: np.interp(x, [0, 1], [3, 5]), X.astype("f4")),
    call(lambda x, xp: np.interp(x[x < 1], xp[xp < 1], xp[xp < 1] ** 2), X, XP),
    *(call(in_every_mode, data(6, dtype=t), data(3, dtype=t)) for t in DTYPES),
    *(
        call(in_every_mode, data(n, dtype="c16"), data(m, seed=1, dtype="c16"))
        for n, m in [(1, 1), (5, 1), (4, 4), (7, 4), (4, 7), (3, 6), (2, 5)]
    ),
    call(np.convolve, data(90), data(70)),
    call(np.correlate, data(90), data(64)),
    call(in_every_mode, P, np.array([INF, 1, NAN])),
    call(np.convolve, X, 2),
    *(call(lambda a, v: in_every_mode(a[a > 0], v[v > -1]), X[:n], data(6)) for n in (7, 12)),
    call(lambda a, v: in_every_mode(a[a > 0], v), X, data(8)),
)

test_bad_signals = raising(
    call(np.interp, X, XP, P),
    call(np.interp, X, XP[:0], P[:0]),
    call(np.interp, X, XP, XP, period=0),
    call(np.interp, X + 1j, XP, XP),
    call(np.convolve, X, P[:0]),
    call(np.convolve, GRID, P),
    call(np.correlate, X, P, mode="wrap"),
    call(lambda a, v: np.convolve(a[a > 9], v), X, P),
)


def arithmetic(p, q):
    return np.polyadd(p, q), np.polysub(q, p), np.polymul(p, q), np.polydiv(p, q), np.polydiv(q, p)


def calculus(p):
    derivatives = [np.polyder(p, m) for m in (0, 1, 2, 5)]
    return derivatives, np.polyint(p), np.polyint(p, 2, [1, 2]), np.polyint(p, 2, 3)


test_polynomials = matching(
    *(call(np.polyval, data(3, dtype=t), data(2, 3, dtype=t)) for t in DTYPES),
    call(np.polyval, P, SPECIAL),
    call(np.polyval, P.astype("f4"), 0.5),
    call(np.polyval, P[:0], X),
    call(np.polyval, data(50), X.astype("f4") / 3),
    call(lambda p, x: np.polyval(p[p > 0], x), X, P),
    call(lambda x: np.polyval(np.poly1d([1, 2, 3]), x), X.astype("f4")),
    *(
        call(polynomial.polyval, x, c)
        for x in (X, 0.5)
        for c in (P, P[:1], GRID, data(3, dtype="i4"))
    ),
    call(polynomial.polyval2d, X, X + 1, GRID[0]),
    call(polynomial.polygrid2d, X, P, GRID[0]),
    *(call(arithmetic, data(5, dtype=t), np.array([2, 1, 3], t)) for t in ("i4", "f4", "c16")),
    call(np.polymul, np.array([0, 0, 1, 2]), np.zeros(2)),
    call(np.polydiv, np.array([1, 3, 2]), np.array([1, 1])),
    *(call(calculus, data(4, dtype=t)) for t in ("i4", "f4", "c16")),
    *(call(np.polyfit, X, y, 2) for y in (np.sin(X), data(12, 3), data(12, dtype="i4"))),
    call(np.polyfit, X.astype("f4"), np.sin(X).astype("f4"), 1, full=True),
    *(call(np.polyfit, X, y, 2, cov=c) for y in (X**3, data(12, 2)) for c in (True, "unscaled")),
    call(lambda x, y: np.polyfit(x, y, 1, w=abs(x)), X, X**2),
    call(lambda x, y: np.polyfit(x[x > 0], y[x > 0], 1), X, X**2),
    *(call(np.poly, x) for x in (P, P[:0], data(3, dtype="i4"), data(3, dtype="c8"), data(3, 3))),
    call(lambda p: np.sort(np.roots(p)), np.array([1, -6, 11, -6, 0])),
    call(lambda p: np.sort(np.roots(p)), data(4, dtype="c16")),
    call(np.roots, P[:1]),
)

test_bad_polynomials = raising(
    call(np.polyder, P, -1),
    call(np.polyint, P, 3, k=[1, 2]),
    call(np.polyfit, X, P, 1),
    call(np.polyfit, X, X, -1),
    call(np.polyfit, P, P, 3, cov=True),
    call(np.poly, GRID),
    call(np.roots, GRID),
)


def test_roots_are_real_when_they_can_be():
    agree(lambda p: np.sort(np.roots(p)), (np.array([1.0, 0, 1]),), (np.array([1.0, 0, -1]),))
    agree(lambda z: np.poly(z), (np.array([1j, -1j]),), (np.array([1j, 2j]),))


def test_sizes_that_depend_on_the_data():
    refused(lambda p: np.roots(p), np.array([0.0, 1, 1]), saying="leading coefficient")
    agree(lambda x: np.fft.fft(x[x > 0]), (X,))


LINES = [getattr(np.fft, name) for name in "fft ifft rfft irfft hfft ihfft".split()]
GRIDS = [getattr(np.fft, name + n) for name in ("fft", "ifft", "rfft", "irfft") for n in "2n"]


def transforms(functions, x, **options):
    real = ("rfft", "rfft2", "rfftn", "ihfft")
    return call(lambda x: [f(x.real if f.__name__ in real else x, **options) for f in functions], x)


test_fourier = matching(
    *(transforms(LINES + GRIDS, data(3, 6, dtype=t)) for t in ("?", "i1", "f4", "f8", "c8", "c16")),
    call(lambda x: [f(x).dtype for f in LINES], data(4, dtype="f2")),
    *(transforms(LINES, data(5, 2, dtype="c16"), n=n, axis=0) for n in (1, 2, 3, 8, 13)),
    *(transforms(LINES + GRIDS, GRID, norm=norm) for norm in ("ortho", "forward", "backward")),
    *(transforms(GRIDS, GRID + 1j, s=s, axes=(2, 0)) for s in (None, (3, 7), (-1, 4))),
    transforms(LINES, data(0, 4)),
    call(np.fft.fft, data(1), 3),
    call(np.fft.fft, data(0), 3),
    call(lambda x: np.isnan(np.fft.fft(x)), SPECIAL),
    call(lambda x: (np.fft.rfft(x[x > 0], 16), np.fft.fft(x[x > 0], 12)), X),
    call(lambda x: np.fft.fft(x[x[:, 0] > 0]), GRID[0]),
    call(lambda x, out: np.fft.fft(x, out=out) is out, X, X + 0j),
    *(
        call(f, GRID, axes=a)
        for f in (np.fft.fftshift, np.fft.ifftshift)
        for a in (None, 2, (0, 1))
    ),
    *(call(f, n, np.float64(0.1)) for f in (np.fft.fftfreq, np.fft.rfftfreq) for n in (1, 6, 7)),
)

test_bad_fourier = raising(
    call(np.fft.fft, X, 0),
    call(np.fft.fft, X[:0]),
    call(np.fft.irfft, X[:1]),
    call(np.fft.fft, X, axis=1),
    call(np.fft.fft, X, norm="unit"),
    call(np.fft.rfft, X + 1j),
    call(np.fft.fft2, X),
    call(np.fft.fftn, GRID, s=(2,), axes=(0, 1)),
)


def test_signals_on_each_device(device):
    def program(x, p, xp):
        smooth = np.fft.irfft(np.fft.rfft(x) * np.exp(-np.fft.rfftfreq(len(x))))
        filtered = np.convolve(x, p, "same"), np.correlate(np.tile(x, 4), np.tile(p, 9))
        return smooth, filtered, np.interp(x, xp, xp**2), np.polyval(np.polyfit(x, smooth, 2), x)

    agree(program, (X, P, XP), device=device)


test_unusual_calls = agreeing("""
np.interp(x, [-2, 4], z[:1] * [1, 0] + [0, inf])
np.polyadd(m, m), np.polymul(x[:0], p), np.polynomial.polynomial.polyval2d(x[:k], h, m)
np.polydiv(x[:3], h * 5 / 6), np.dot(p[:0], []), np.broadcast_to(4, 2).flags.writeable
""")


test_unusual_calls_that_are_refused = refusing("""
r = np.fft.fft2(np.broadcast_to(x, (2, 6))); r.ravel()[0] = 1; r
np.polyval(x[x > 9], p)
""")
