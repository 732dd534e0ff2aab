"""Time compiled SciPy code against SciPy itself, a port to jax, and CuPy.

    python benchmarks/scipy_functions.py [NAME ...]    # on the CPU
    python benchmarks/scipy_functions.py --gpu         # sparse products, against CuPy

Every result is checked against the peer's. A ratio above one means that rlx is the faster.
"""

import argparse
import time

import numpy as np
from scipy import fft, integrate, interpolate, linalg, ndimage, signal, sparse, special, stats
from scipy.sparse.linalg import cg, spsolve

import rlx

#: Each timing is the best of as many calls as fit in this time, and of at least `LEAST_CALLS`.
SECONDS, LEAST_CALLS = 0.15, 3
#: A timed call on a GPU makes this many products in a row.
PRODUCTS = 200

random = np.random.default_rng(0)


def compare(*calls):
    """The best time of each call, and its result. They take turns, and so share any noise."""
    results, times = [call() for call in calls], [[] for _ in calls]
    while len(times[0]) < LEAST_CALLS or sum(map(sum, times)) < SECONDS * len(calls):
        for call, own in zip(calls, times):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [min(own) for own in times], results


def report(name, peer, compiled, tolerance=1e-8):
    (theirs, ours), (want, got) = compare(peer, compiled)
    np.testing.assert_allclose(got, want, tolerance, tolerance * np.abs(want).max())
    print(f"| {name} | {theirs * 1e3:.3g} | {ours * 1e3:.3g} | {theirs / ours:.2f} |", flush=True)


def laplacian(side):
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sparse.kronsum(line, line).tocsr()


def scattered(rows, per_row):
    places = random.integers(0, rows, (2, rows * per_row), np.int32)
    return sparse.csr_array((random.random(rows * per_row), places), shape=(rows, rows))


def linked(rows, per_row):
    """A few rows hold much of the matrix, as in a graph of links."""
    places = (rows * random.random((2, rows * per_row)) ** [[3], [1]]).astype(np.int32)
    places[0] = random.permutation(rows)[places[0]]
    return sparse.csr_array((random.random(rows * per_row), places), shape=(rows, rows))


def lorenz(t, state):
    x, y, z = state
    return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]


def workloads():
    """By name, a function and its arguments."""
    u, image, square = random.random(100_000), random.random((512, 512)), random.random((100, 100))
    counts, knots, kernel = random.poisson(5, u.size), np.linspace(0, 1, 1000), image[:5, :5].copy()
    grid, band = laplacian(500), random.random((3, u.size)) + [[0], [3], [0]]
    points, stable = random.random((u.size, 2)), square / 100 - np.eye(100)
    vector = random.random(grid.shape[0])
    b, a = signal.butter(4, 0.1)
    return {
        "norm.logpdf": (lambda x: stats.norm.logpdf(x, 1, 2), u),
        "norm.logcdf": (lambda x: stats.norm.logcdf(x, 1, 0.2), u),
        "gamma.logpdf": (lambda x: stats.gamma.logpdf(x, 2.5), u),
        "gamma.logsf": (lambda x: stats.gamma.logsf(x, 2.5), u),
        "beta.pdf": (lambda x: stats.beta.pdf(x, 2, 3), u),
        "t.cdf": (lambda x: stats.t.cdf(x, 4), u),
        "poisson.logpmf": (lambda k, x: stats.poisson.logpmf(k, x), counts, u),
        "poisson.pmf": (lambda k, x: stats.poisson.pmf(k, x), counts, u),
        "binom.pmf": (lambda k, x: stats.binom.pmf(k, 30, x), counts, u),
        "multivariate_normal": (lambda x: stats.multivariate_normal.logpdf(x, x[0], 2), points),
        "gammainc": (lambda x: special.gammainc(2.5, x), u),
        "betaincinv": (lambda x: special.betaincinv(2, 3, x), u[:10_000]),
        "polygamma": (lambda x: special.polygamma(1, x), u),
        "multigammaln": (lambda x: special.multigammaln(x + 2, 3), u),
        "j0": (lambda x: special.j0(x), u),
        "kv": (lambda x: special.kv(1.5, x), u),
        "csr @ vector": (lambda a, x: a @ x, grid, vector),
        "csr @ vector, 10,000 rows": (lambda a, x: a @ x, laplacian(100), u[:10_000]),
        "csr @ matrix": (lambda a, x: a @ x, scattered(10_000, 16), random.random((10_000, 8))),
        "csr.T @ vector": (lambda a, x: a.T @ x, grid, vector),
        "coo @ vector": (lambda a, x: a @ x, grid.tocoo(), vector),
        "dia @ vector": (lambda a, x: a @ x, grid.todia(), vector),
        "csr.diagonal": (lambda a: a.diagonal(), grid),
        "csr.sum": (lambda a: a.sum(1), grid),
        "csr.toarray": (lambda a: a.toarray(), laplacian(30)),
        "cg": (lambda a, x: cg(a, x, rtol=1e-10)[0], laplacian(60), u[: 60 * 60]),
        "spsolve": (lambda a, x: spsolve(a, x), laplacian(60), u[: 60 * 60]),
        "solve_banded": (lambda band, x: linalg.solve_banded((1, 1), band, x), band, u),
        "solveh_banded": (lambda band, x: linalg.solveh_banded(band[:2], x), band, u),
        "eigvals": (lambda a: np.sort(abs(linalg.eigvals(a))), square),
        "sqrtm": (lambda a: linalg.sqrtm(-a), stable),
        "solve_sylvester": (lambda a, q: linalg.solve_sylvester(a, a, q), stable, square),
        "lyapunov": (lambda a, q: linalg.solve_continuous_lyapunov(a, q), stable, square),
        "convolve": (lambda x, k: signal.convolve(x, k, "same"), u, u[:31]),
        "convolve2d": (lambda x, k: signal.convolve2d(x, k, "same"), image, kernel),
        "fftconvolve": (lambda x, k: signal.fftconvolve(x, k), image, square),
        "lfilter": (lambda x: signal.lfilter(b, a, x), u),
        "lfilter, no feedback": (lambda x, k: signal.lfilter(k, 1, x), u, u[:31]),
        "ndimage.convolve": (lambda x, k: ndimage.convolve(x, k), image, kernel),
        "gaussian_filter": (lambda x: ndimage.gaussian_filter(x, 3), image),
        "uniform_filter": (lambda x: ndimage.uniform_filter(x, 9), image),
        "sobel": (lambda x: ndimage.sobel(x), image),
        "map_coordinates": (
            lambda x, p: ndimage.map_coordinates(x, 500 * p.T, order=1),
            image,
            points,
        ),
        "rfft2": (lambda x: fft.rfft2(x), image),
        "dct": (lambda x: fft.dct(x), image),
        "interp1d": (lambda x, new: interpolate.interp1d(x, x * x)(new), knots, u),
        "interp1d, sorted": (lambda x, new: interpolate.interp1d(x, x * x)(new), knots, np.sort(u)),
        "CubicSpline": (lambda x, new: interpolate.CubicSpline(x, np.sin(x))(new), knots, u),
        "CubicSpline, sorted": (
            lambda x, new: interpolate.CubicSpline(x, np.sin(x))(new),
            knots,
            np.sort(u),
        ),
        "RegularGridInterpolator": (
            lambda x, v, p: interpolate.RegularGridInterpolator((x, x), v)(p),
            *(np.linspace(0, 1, 512), image, points),
        ),
        "simpson": (lambda y, x: integrate.simpson(y, x), u, np.arange(u.size) + u / 2),
        "solve_ivp, three variables": (
            lambda y0: integrate.solve_ivp(lorenz, (0, 10), y0, rtol=1e-8, atol=1e-8).y[:, -1],
            np.ones(3),
        ),
        "solve_ivp, default tolerances": (
            lambda y0, t: integrate.solve_ivp(lorenz, (0, 10), y0, t_eval=t).y,
            *(np.ones(3), np.linspace(0, 10, 100)),
        ),
    }


def hierarchical_model(numpy, stats):
    """Counts and measurements in groups, with an effect for each group, drawn from one law."""

    def log_density(parameters, groups, x, y, counts):
        mean, spread, noise = parameters[0], *numpy.exp(parameters[1:3])
        slope, effects = parameters[3], parameters[4:]
        predicted = effects[groups] + slope * x
        return (
            stats.cauchy.logpdf(mean, 0, 5)
            + stats.gamma.logpdf(spread, 2, scale=0.5)
            + stats.expon.logpdf(noise)
            + stats.t.logpdf(slope, 3)
            + stats.norm.logpdf(effects, mean, spread).sum()
            + stats.norm.logpdf(y, predicted, noise).sum()
            + stats.poisson.logpmf(counts, numpy.exp(predicted)).sum()
        )

    return log_density


def against_jax(rows):
    import jax
    import jax.scipy.stats

    jax.config.update("jax_enable_x64", True)
    groups = random.integers(0, rows // 20, rows)
    data = groups, *random.normal(size=(2, rows)), random.poisson(2, rows)
    parameters, on_device = random.normal(0, 0.3, 4 + rows // 20), jax.device_put(data)
    ours = rlx.jit(rlx.value_and_grad(hierarchical_model(np, stats)), device="cpu")
    theirs = jax.jit(jax.value_and_grad(hierarchical_model(jax.numpy, jax.scipy.stats)))
    report(
        f"hierarchical model, {rows:,} rows",
        lambda: np.append(*map(np.asarray, theirs(parameters, *on_device))),
        lambda: np.append(*ours(parameters, *data)),
    )


def against_cupy(name, matrix):
    import cupy
    import cupyx.scipy.sparse

    matrix = matrix / abs(matrix).sum(1).max()

    def products(a, x):
        for _ in range(PRODUCTS):
            x = a @ x
        return x[:1000]

    x, compiled = random.random(matrix.shape[0]), rlx.jit(products, device="cuda")
    ours = rlx.device_put((matrix, x), "cuda")
    theirs = cupyx.scipy.sparse.csr_matrix(sparse.csr_matrix(matrix)), cupy.asarray(x)
    report(name, lambda: products(*theirs).get(), lambda: np.asarray(compiled(*ours)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names to run")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()

    def is_wanted(name):
        return not options.names or any(part in name for part in options.names)

    print("| | Peer, ms | rlx, ms | Ratio |\n|---|--:|--:|--:|")
    if options.gpu:
        against_cupy("five-point stencil, 4 million rows", laplacian(2000))
        against_cupy("16 at random in each of a million rows", scattered(1_000_000, 16))
        against_cupy("the same, with lengths by a power law", linked(1_000_000, 16))
        return
    for name, (function, *args) in workloads().items():
        if is_wanted(name):
            compiled = rlx.jit(function, device="cpu")
            tolerance = 1e-6 if "ivp" in name else 1e-8  # Chaos magnifies rounding.
            report(name, lambda: function(*args), lambda: compiled(*args), tolerance)  # noqa: B023
    for rows in (1000, 100_000) if is_wanted("hierarchical") else ():
        against_jax(rows)


if __name__ == "__main__":
    main()
