"""Time random draws and host calls on the CPU, against plain Python and Numba.

    python benchmarks/host_calls.py

Times are the process's own CPU time, and the best of several calls. Each compiled result is checked
against plain Python's, from the same seed.
"""

import tempfile
import time
from pathlib import Path

import numba
import numpy as np
import scipy.integrate
import scipy.interpolate
import scipy.optimize
import scipy.signal
import scipy.spatial
import scipy.special
import scipy.stats

import rlx

CALLS = 5


def metropolis(steps):
    chain, x = np.empty(steps), 0.0
    for i in range(steps):
        y = x + np.random.normal(0.0, 1.5)
        if np.random.rand() < np.exp((x * x - 1) ** 2 - (y * y - 1) ** 2):
            x = y
        chain[i] = x
    return chain


def epsilon_greedy(means, steps):
    values, counts = np.zeros(len(means)), np.zeros(len(means))
    for _ in range(steps):
        arm = np.random.randint(len(means)) if np.random.rand() < 0.1 else np.argmax(values)
        counts[arm] += 1
        values[arm] += (means[arm] + np.random.randn() - values[arm]) / counts[arm]
    return values


def half(x):
    return x / 2


def calling(function, x, steps):
    for _ in range(steps):
        x = function(x) + 1
    return x


def all_in_libraries(points, signal):
    hull = scipy.spatial.ConvexHull(points)
    nearest = scipy.spatial.KDTree(points).query(points, 4)[0]
    smooth = scipy.signal.medfilt(signal, 9)
    return hull.volume + nearest.mean() + scipy.stats.kendalltau(signal, smooth).statistic


def twenty_calls(x, path):
    grid = np.arange(len(x))
    x = x + np.random.rand(len(x)) + np.random.normal(x, 0.1) + np.random.poisson(2.0, len(x))
    x = np.random.permutation(x) + np.random.beta(2, 3, len(x)) + scipy.stats.t.rvs(5, size=len(x))
    x = x * np.load(path) + scipy.special.struve(1, abs(x)) + scipy.special.ellipk(np.tanh(x) / 2)
    x = x + scipy.signal.medfilt(x) + scipy.signal.savgol_filter(x, 5, 2) + scipy.signal.detrend(x)
    x = x + scipy.interpolate.Akima1DInterpolator(grid, x)(grid / 2) + scipy.stats.rankdata(x)
    root = scipy.optimize.brentq(lambda t: np.tanh(t) - np.tanh(x[0]) / 2, -9, 9)
    area = scipy.integrate.quad(lambda t: np.sin(t * root), 0, 1)[0]
    fit = scipy.optimize.nnls(np.vander(np.tanh(x), 3), x)[0]
    return x * area + fit.sum() + scipy.stats.kendalltau(x, grid).statistic + scipy.stats.iqr(x)


def best(function, *arguments):
    """The least time of a call after the first, and what it gives."""
    times = []
    for _ in range(1 + CALLS):
        np.random.seed(0)
        start = time.process_time()
        result = function(*arguments)
        times.append(time.process_time() - start)
    return min(times[1:]), result


def against_plain(function, *arguments):
    compiled = rlx.jit(function, device="cpu")
    (plain, expected), (ours, found) = best(function, *arguments), best(compiled, *arguments)
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    return plain, ours, compiled


def main():
    random = np.random.default_rng(0)
    for function, *arguments in (metropolis, 200_000), (epsilon_greedy, random.random(10), 200_000):
        plain, ours, _ = against_plain(function, *arguments)
        peer, _ = best(numba.njit(function), *arguments)
        print(f"{function.__name__}: {plain / ours:.1f}x plain Python, {peer / ours:.2f}x Numba")

    steps = 200_000
    plain, _ = best(calling, half, 1.0, steps)
    _, ours, _ = against_plain(calling, rlx.host(half), 1.0, steps)
    print(
        f"a host call in a native loop: {(ours - plain) / steps * 1e6:.2f} us more than in Python"
    )

    plain, ours, _ = against_plain(
        all_in_libraries, random.random((5000, 3)), random.random(50_000)
    )
    print(f"all_in_libraries: {plain / ours:.2f}x plain Python")

    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "weights.npy"), random.random(40))
        *_, compiled = against_plain(twenty_calls, random.random(40), path)
        for seed in range(1, 20):
            np.random.seed(seed)
            compiled(random.random(40), path)
    print(f"twenty_calls: compiled {compiled.compilations} times in 25 calls")


if __name__ == "__main__":
    main()
