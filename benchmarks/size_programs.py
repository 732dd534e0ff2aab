"""Everyday programs whose lengths vary, for `sizes.py`."""

import numpy as np

import rlx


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


def descend(x, y):
    w = np.zeros(x.shape[1])
    for _ in range(20):
        w -= 0.1 * x.T @ (1 / (1 + np.exp(-x @ w)) - y) / len(x)
    return w


def power_iteration(a):
    v = np.ones(len(a))
    for _ in range(10):
        v = a @ v
        v /= np.linalg.norm(v)
    return v


def recurrent(xs, w, u):
    state = np.zeros((xs.shape[1], len(u)))
    for t in range(len(xs)):
        state = np.tanh((xs[t] @ w + state @ u) / 99)
    return state


def recurrent_gradient(xs, w, u):
    return rlx.grad(lambda u: recurrent(xs, w, u).sum())(u)


def label_gradient(logits, y):
    labels = (10 * y).astype(int)
    return rlx.grad(lambda z: -np.log(softmax(z)[np.arange(len(z)), labels]).mean())(logits)


def life(board):
    alive = board > 0.5
    for _ in range(5):
        count = sum(np.roll(alive, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))
        alive = (count == 3) | (alive & (count == 4))
    return alive


def shortest_paths(d):
    for k in range(len(d)):
        d = np.minimum(d, d[:, k, None] + d[k])
    return d


def warp(a, b):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0
    for i in range(len(a)):
        for j in range(len(b)):
            cost[i + 1, j + 1] = abs(a[i] - b[j]) + min(cost[i, j], cost[i + 1, j], cost[i, j + 1])
    return cost[-1, -1]


def group_sums(x, y):
    sums = np.zeros((100, x.shape[1]))
    np.add.at(sums, (100 * y).astype(int), x)
    return sums


def relax(source):
    u = np.zeros_like(source)
    for _ in range(25):
        old = u.copy()
        u[1:-1, 1:-1] = smooth(old) - source[1:-1, 1:-1]
        if np.abs(u - old).max() < 1e-9:
            break
    return u


def drift(places, speeds):
    for _ in range(20):
        speeds -= 0.01 * places
        places += 0.1 * speeds
    return places.max()


def masked_mean(states, mask):
    kept = (mask > 0.3)[..., None]
    return (states * kept).sum(1) / np.maximum(kept.sum(1), 1)


def row_scores(rows):
    return np.array([np.sqrt((row * row).sum()) * np.tanh(row).max() for row in rows])


def periodic_sums(grid):
    (n, m), sums = grid.shape, np.empty_like(grid)
    for i in range(n):
        for j in range(m):
            sums[i, j] = grid[(i + 1) % n, j] + grid[i, (j - 1) % m] - 2 * grid[i, j]
    return sums


def erode(image):
    mask = image > 0.1
    for _ in range(4):
        around = np.pad(mask, 1)
        mask &= around[2:, 1:-1] & around[:-2, 1:-1] & around[1:-1, 2:] & around[1:-1, :-2]
    return mask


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
    "descent": (descend, 9000, [None, 50], [None]),
    "power_iteration": (power_iteration, 600, [None, None]),
    "recurrent_batch": (recurrent, 140, [50, None, 32], [32, 64], [64, 64]),
    "recurrent_steps": (recurrent_gradient, 75, [None, 16, 64], [64, 128], [128, 128]),
    "label_gradient": (label_gradient, 40_000, [None, 10], [None]),
    "life": (life, 600, [None, None]),
    "shortest_paths": (shortest_paths, 150, [None, None]),
    "serial_table": (warp, 600, [None], [None]),
    "group_sums": (group_sums, 70_000, [None, 16], [None]),
    "flat_argmax": (np.argmax, 1100, [None, None]),
    "nonzero": (lambda a: np.nonzero(a > 0.9)[1], 600, [None, None]),
    "row_order": (lambda a: np.argsort(a, 1), 600, [200, None]),
    "relax": (relax, 300, [None, None]),
    "drift": (drift, 18_000, [None, 3], [None, 3]),
    "masked_mean": (masked_mean, 600, [16, None, 128], [16, None]),
    "erode": (erode, 600, [None, None]),
    "top_five": (lambda scores: np.sort(scores)[:, -5:], 18_000, [8, None]),
    "row_scores": (row_scores, 18_000, [None, 32]),
    "periodic_sums": (periodic_sums, 600, [None, None]),
}
#: Those whose work or memory goes as the square of `n`.
SQUARE = (
    *(name for name, (_, _, shape, *_) in PROGRAMS.items() if shape.count(None) == 2),
    *("attention", "distances", "process_gradient", "serial_table"),
)
