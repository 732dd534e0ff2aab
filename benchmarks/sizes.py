"""What a form with run-time lengths costs, against one that is compiled for the very size.

python benchmarks/sizes.py [--device cuda] [--scale 16] [NAME ...]

Each program is called at a size a little over half of its form's bound, where padding is worst.
"""

import argparse
import math
import statistics
import time

import numpy as np

import rlx

SECONDS, LEAST_CALLS = 0.3, 5
random = np.random.default_rng(0)


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def scale_in_place(x):
    x *= 1.0001
    return x[0]


def smooth(image):
    return (image[:-2, 1:-1] + image[2:, 1:-1] + image[1:-1, :-2] + image[1:-1, 2:]) / 4


def running_mean(x):
    out, mean = np.empty_like(x), 0.0
    for i in range(len(x)):
        out[i] = mean = 0.9 * mean + 0.1 * x[i]
    return out


def layer_gradient(w, x):
    return rlx.grad(lambda w: np.tanh(x @ w).sum())(w)


def sequences(x, w, v):
    return x + np.maximum(x @ w, 0) @ v


def sequences_gradient(x, w, v):
    return rlx.grad(lambda w: (sequences(x, w, v) ** 2).sum())(w)


def attention(q, k, v):
    return softmax(q @ k.T / 8) @ v


def convolution(image, filters):
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (0, 1))
    return np.einsum("hwcij,cijo->hwo", windows, filters)


def diffuse(u):
    u = u.copy()
    for _ in range(20):
        u[1:-1, 1:-1] = smooth(u)
    return u


def process_gradient(x, y):
    def evidence(x):
        kernel = np.exp(-((x[:, None] - x) ** 2).sum(-1)) + np.eye(len(x))
        return y @ np.linalg.solve(kernel, y) + np.log(np.diag(np.linalg.cholesky(kernel))).sum()

    return rlx.grad(evidence)(x)


#: A function, the size `n`, and the shapes of its arguments, in which None stands for `n`.
PROGRAMS = {
    "sum": (lambda x: x.sum(), 1_100_000, [None]),
    "arithmetic": (lambda x, y: 2 * x + y, 1_100_000, [None], [None]),
    "in_place": (scale_in_place, 1_100_000, [None]),
    "selection": (lambda x: x[x > 0.5].mean(), 1_100_000, [None]),
    "running_sum": (np.cumsum, 1_100_000, [None]),
    "serial_loop": (running_mean, 1_100_000, [None]),
    "standardise": (lambda x: (x - x.mean(0)) / x.std(0), 70_000, [None, 16]),
    "softmax": (softmax, 1100, [500, None]),
    "stencil": (smooth, 1100, [None, None]),
    "diffuse": (diffuse, 300, [None, None]),
    "convolution": (convolution, 70, [None, None, 16], [16, 3, 3, 32]),
    "matrix_vector": (lambda a, x: a @ x, 9000, [None, 200], [200]),
    "product": (lambda a, b: a @ b, 4500, [None, 256], [256, 256]),
    "gram": (lambda a: a.T @ a, 9000, [None, 100]),
    "layer_gradient": (layer_gradient, 4500, [128, 128], [None, 128]),
    "sequences": (sequences, 140, [8, None, 128], [128, 512], [512, 128]),
    "sequences_gradient": (sequences_gradient, 140, [8, None, 128], [128, 512], [512, 128]),
    "attention": (attention, 600, [None, 64], [None, 64], [None, 64]),
    "distances": (lambda x: ((x[:, None] - x) ** 2).sum(2).max(), 1100, [None, 3]),
    "sort": (np.sort, 280_000, [None]),
    "median": (np.median, 280_000, [None]),
    "solve": (lambda a, b: np.linalg.solve(a, b), 300, [None, None], [None]),
    "process_gradient": (process_gradient, 300, [None, 3], [None]),
}
#: Those whose work or memory goes as the square of `n`.
SQUARE = (
    "stencil",
    "diffuse",
    "convolution",
    "attention",
    "distances",
    "solve",
    "process_gradient",
)


def ratio(function, n, *shapes, device):
    def arguments(n):
        arrays = [random.random([size or n for size in shape]) for shape in shapes]
        return arrays if device == "cpu" else rlx.device_put(arrays, device)

    exact, flexible = (rlx.jit(function, device=device) for _ in range(2))
    for earlier in (n + 1, n + 2):
        flexible(*arguments(earlier))
    given, times, compiled = arguments(n), ([], []), flexible.compilations
    other = arguments(n + 1)
    np.testing.assert_allclose(*(f(*(x.copy() for x in given)) for f in (flexible, exact)), 1e-6)
    # After some thirty calls, a size would get a form of its own.
    while len(times[0]) < LEAST_CALLS or (sum(times[0]) < SECONDS and len(times[0]) < 25):
        rlx.block_until_ready(flexible(*other))  # So that the length is a new one each time.
        for form, own in zip((exact, flexible), times):
            start = time.perf_counter()
            rlx.block_until_ready(form(*given))
            own.append(time.perf_counter() - start)
    fixed, loose = map(statistics.median, times)
    return fixed, loose / fixed, flexible.compilations > compiled


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=int, default=1, help="a power of four, for the elements")
    options = parser.parse_args()
    for name in options.names or PROGRAMS:
        function, n, *shapes = PROGRAMS[name]
        n *= math.isqrt(options.scale) if name in SQUARE else options.scale
        seconds, cost, recompiles = ratio(function, n, *shapes, device=options.device)
        note = "  (compiled for each size)" * recompiles
        print(f"{name:20}{seconds * 1e3:9.3f} ms {cost:6.2f} times as long{note}", flush=True)


if __name__ == "__main__":
    main()
