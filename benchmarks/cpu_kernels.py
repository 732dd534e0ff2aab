"""Ordinary NumPy programs for `cpu.py` to time, some with a port to jax written by hand."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclass
class Kernel:
    function: Callable
    #: Makes the arguments from a random generator.
    arguments: Callable
    #: Returns what `function` does.
    port: Callable | None = None

    def ported(self, port):
        self.port = port
        return port


KERNELS: dict[str, Kernel] = {}


def kernel(arguments):
    def register(function):
        KERNELS[function.__name__] = Kernel(function, arguments)
        return KERNELS[function.__name__]

    return register


def uniform(*shapes, dtype=np.float64):
    return lambda rng: [rng.random(shape, dtype) for shape in shapes]


# Dense linear algebra


@kernel(uniform((4000, 4000), 4000))
def matrix_vector(a, x):
    return a @ x


matrix_vector.ported(matrix_vector.function)


@kernel(uniform((3000, 4000), 4000))
def normal_equations(a, x):
    return a.T @ (a @ x)


@kernel(uniform((8, 3000), (3000, 3000), dtype=np.float32))
def skinny_matmul(x, w):
    return np.maximum(x @ w - 750, 0)


@kernel(uniform((800, 900), (900, 1000), (800, 1000)))
def gemm(a, b, c):
    c[:] = 1.5 * a @ b + 1.2 * c
    return c


@gemm.ported
def _(a, b, c):
    return 1.5 * a @ b + 1.2 * c


@kernel(uniform((1500, 1500), 1500, 1500, 1500))
def rank_two_update(a, u, v, x):
    b = a + np.outer(u, v) + np.outer(v, u)
    return b @ (x @ b)


def positive_definite(size):
    def arguments(rng):
        a = rng.random((size, size))
        return [a @ a.T + size * np.eye(size)]

    return arguments


@kernel(lambda rng: [*positive_definite(1000)(rng), rng.random(1000)])
def conjugate_gradient(a, b):
    x = np.zeros_like(b)
    r = b.copy()
    p = r.copy()
    size = r @ r
    while size > 1e-20:
        ap = a @ p
        step = size / (p @ ap)
        x += step * p
        r -= step * ap
        size, before = r @ r, size
        p = r + size / before * p
    return x


# Factorisations written as loops


@kernel(positive_definite(250))
def cholesky(a):
    for i in range(a.shape[0]):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))
    return a


@kernel(positive_definite(400))
def lu(a):
    for k in range(a.shape[0] - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


@kernel(uniform((200, 120)))
def gram_schmidt(a):
    q = np.zeros_like(a)
    for k in range(a.shape[1]):
        q[:, k] = a[:, k] / np.sqrt(np.sum(a[:, k] ** 2))
        for j in range(k + 1, a.shape[1]):
            a[:, j] -= q[:, k] * np.sum(q[:, k] * a[:, j])
    return q


@kernel(lambda rng: [*positive_definite(1500)(rng), rng.random(1500)])
def forward_substitution(lower, b):
    x = np.zeros_like(b)
    for i in range(b.size):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


@kernel(uniform((600, 400)))
def covariance(data):
    centred = data - data.sum(axis=0) / data.shape[0]
    size = data.shape[1]
    result = np.zeros((size, size))
    for i in range(size):
        result[i:, i] = result[i, i:] = centred[:, i] @ centred[:, i:] / (data.shape[0] - 1)
    return result


# Stencils


@kernel(uniform((400, 400)))
def jacobi(u):
    for _ in range(100):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


@jacobi.ported
def _(u):
    def step(_, u):
        new = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        return u.at[1:-1, 1:-1].set(new)

    return lax.fori_loop(0, 100, step, u)


@kernel(uniform((64, 64, 64)))
def heat_3d(u):
    for _ in range(40):
        middle = u[1:-1, 1:-1, 1:-1]
        u[1:-1, 1:-1, 1:-1] += 0.1 * (
            (u[2:, 1:-1, 1:-1] - 2 * middle + u[:-2, 1:-1, 1:-1])
            + (u[1:-1, 2:, 1:-1] - 2 * middle + u[1:-1, :-2, 1:-1])
            + (u[1:-1, 1:-1, 2:] - 2 * middle + u[1:-1, 1:-1, :-2])
        )
    return u


@kernel(uniform((300, 400), (300, 400), (300, 400)))
def maxwell(ex, ey, hz):
    for _ in range(60):
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])
    return hz


@kernel(uniform((150, 150)))
def gauss_seidel(u):
    for _ in range(5):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return u


@kernel(uniform((60, 64, 80), (60, 64, 80)))
def vertical_sweep(field, wind):
    """A tridiagonal solve in every column of a grid, as weather models have."""
    ratio, partial = np.zeros_like(field), np.zeros_like(field)
    partial[:, :, 0] = field[:, :, 0]
    for k in range(1, field.shape[2]):
        below = -0.25 * (wind[:, :, k] + wind[:, :, k - 1])
        divisor = 1 / (3 - below - ratio[:, :, k - 1] * below)
        ratio[:, :, k] = 0.25 * wind[:, :, k] * divisor
        partial[:, :, k] = (field[:, :, k] - partial[:, :, k - 1] * below) * divisor
    for k in range(field.shape[2] - 2, -1, -1):
        partial[:, :, k] -= ratio[:, :, k] * partial[:, :, k + 1]
    return partial


# Dynamic programming


@kernel(lambda rng: [rng.integers(0, 4, 130)])
def rna_folding(bases):
    n = bases.size
    pairs = np.zeros((n, n), np.int64)
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            best = pairs[i + 1, j - 1] + (j - i > 1 and bases[i] + bases[j] == 3)
            for k in range(i, j):
                best = max(best, pairs[i, k] + pairs[k + 1, j])
            pairs[i, j] = best
    return pairs


@kernel(lambda rng: [rng.integers(0, 4, 350), rng.integers(0, 4, 300)])
def edit_distance(a, b):
    table = np.zeros((a.size + 1, b.size + 1), np.int64)
    table[:, 0] = np.arange(a.size + 1)
    table[0, :] = np.arange(b.size + 1)
    for i in range(1, a.size + 1):
        for j in range(1, b.size + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + cost)
    return table[-1, -1]


@kernel(lambda rng: [rng.integers(1, 60, 100), rng.random(100)])
def knapsack(weights, values):
    best = np.zeros(1501)
    for item in range(weights.size):
        for room in range(1500, weights[item] - 1, -1):
            if best[room - weights[item]] + values[item] > best[room]:
                best[room] = best[room - weights[item]] + values[item]
    return best


@kernel(uniform((300, 300)))
def shortest_paths(distance):
    for k in range(distance.shape[0]):
        distance[:] = np.minimum(distance, distance[:, k : k + 1] + distance[k : k + 1, :])
    return distance


@shortest_paths.ported
def _(distance):
    return lax.fori_loop(
        0, len(distance), lambda k, d: jnp.minimum(d, d[:, k, None] + d[k]), distance
    )


# Irregular work


@kernel(lambda rng: [rng.integers(0, 256, 40_000, np.uint8)])
def checksum(data):
    crc = 0xFFFF
    for byte in data:
        bits = int(byte)
        for _ in range(8):
            if (crc ^ bits) & 1:
                crc = (crc >> 1) ^ 0x8408
            else:
                crc >>= 1
            bits >>= 1
    return np.int64(~crc & 0xFFFF)


def sparse_matrix(rows):
    def arguments(rng):
        starts = np.concatenate([[0], np.cumsum(rng.integers(0, 40, rows))])
        count = starts[-1]
        return [starts, rng.integers(0, rows, count), rng.random(count), rng.random(rows)]

    return arguments


@kernel(sparse_matrix(20_000))
def sparse_product(starts, columns, values, x):
    y = np.zeros(starts.size - 1)
    for row in range(y.size):
        begin, end = starts[row], starts[row + 1]
        y[row] = values[begin:end] @ x[columns[begin:end]]
    return y


@kernel(uniform((300, 3), (300, 3), 300))
def n_body(position, velocity, mass):
    for _ in range(10):
        dx = position[:, 0:1].T - position[:, 0:1]
        dy = position[:, 1:2].T - position[:, 1:2]
        dz = position[:, 2:3].T - position[:, 2:3]
        pull = (dx**2 + dy**2 + dz**2 + 0.01) ** -1.5
        velocity[:, 0] += 1e-4 * ((dx * pull) @ mass)
        velocity[:, 1] += 1e-4 * ((dy * pull) @ mass)
        velocity[:, 2] += 1e-4 * ((dz * pull) @ mass)
        position += 1e-4 * velocity
    return position


@kernel(uniform(2_000_000, 2_000_000))
def histogram(radius, weight):
    counts = np.histogram(radius, 500, (0.0, 1.0))[0]
    return np.histogram(radius, 500, (0.0, 1.0), weights=weight)[0] / counts


@kernel(uniform(300_000, 300_000))
def ring_means(radius, data):
    means = np.zeros(40)
    for ring in range(40):
        means[ring] = data[(radius >= ring / 40) & (radius < (ring + 1) / 40)].mean()
    return means


@kernel(uniform(1_000_000))
def sort(x):
    return np.sort(x)


sort.ported(jnp.sort)


# Pointwise work and reductions


@kernel(uniform(4_000_000, 4_000_000, 4_000_000, 4_000_000))
def arc_distance(a, b, c, d):
    h = np.sin((c - a) / 2) ** 2 + np.cos(a) * np.cos(c) * np.sin((d - b) / 2) ** 2
    return 2 * np.arctan2(np.sqrt(h), np.sqrt(1 - h))


@arc_distance.ported
def _(a, b, c, d):
    h = jnp.sin((c - a) / 2) ** 2 + jnp.cos(a) * jnp.cos(c) * jnp.sin((d - b) / 2) ** 2
    return 2 * jnp.arctan2(jnp.sqrt(h), jnp.sqrt(1 - h))


@kernel(uniform((2000, 2000), (2000, 2000)))
def polynomial(x, y):
    return np.clip(x, 0.2, 0.8) * 3 + y * y * 2 + x * y + 1


@polynomial.ported
def _(x, y):
    return jnp.clip(x, 0.2, 0.8) * 3 + y * y * 2 + x * y + 1


@kernel(uniform((8192, 1024), dtype=np.float32))
def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


softmax.ported(jax.nn.softmax)


@kernel(lambda rng: [np.linspace(-2, 0.6, 400) + 1j * np.linspace(-1.2, 1.2, 300)[:, None]])
def mandelbrot(c):
    z = np.zeros_like(c)
    steps = np.zeros(c.shape, np.int64)
    for _ in range(60):
        inside = np.abs(z) < 2
        steps[inside] += 1
        z[inside] = z[inside] ** 2 + c[inside]
    return steps


@mandelbrot.ported
def _(c):
    def step(_, state):
        z, steps = state
        inside = jnp.abs(z) < 2
        return jnp.where(inside, z**2 + c, z), steps + inside

    return lax.fori_loop(0, 60, step, (jnp.zeros_like(c), jnp.zeros(c.shape, np.int64)))[1]


@kernel(uniform((256, 256)))
def spectral_diffusion(u):
    k = np.fft.fftfreq(u.shape[0])
    decay = np.exp(-(k[:, None] ** 2 + k**2))
    for _ in range(20):
        u = np.fft.ifft2(np.fft.fft2(u + 0.1 * u * (1 - u)) * decay).real
    return u


# Networks


def convolve(images, filters):
    size = filters.shape[0]
    height, width = images.shape[1] - size + 1, images.shape[2] - size + 1
    out = np.empty((images.shape[0], height, width, filters.shape[3]), images.dtype)
    for i in range(height):
        for j in range(width):
            patch = images[:, i : i + size, j : j + size, :, None]
            out[:, i, j] = np.sum(patch * filters, axis=(1, 2, 3))
    return np.maximum(out, 0)


def pool(x):
    out = np.empty((x.shape[0], x.shape[1] // 2, x.shape[2] // 2, x.shape[3]), x.dtype)
    for i in range(out.shape[1]):
        for j in range(out.shape[2]):
            out[:, i, j] = np.max(x[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2], axis=(1, 2))
    return out


@kernel(uniform((16, 28, 28, 1), (5, 5, 1, 6), (5, 5, 6, 16), (256, 10), dtype=np.float32))
def convolutional_net(images, first, second, dense):
    x = pool(convolve(pool(convolve(images, first)), second))
    return x.reshape(len(x), -1) @ dense


def normalise(x):
    centred = x - x.mean()
    return centred / np.sqrt((centred * centred).mean() + 1e-5)


def gpt2_weights(rng, layers=6, width=768, vocabulary=50257):
    """Random weights with the shapes of distilgpt2's matrices."""

    def matrix(*shape):
        return (rng.random(shape, np.float32) - 0.5) * 0.1

    sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    blocks = [[matrix(*shape) for shape in sizes] for _ in range(layers)]
    return [matrix(vocabulary, width), matrix(1024, width), blocks]


@kernel(gpt2_weights)
def gpt2_decode(embedding, places, blocks, count=20, heads=12):
    tokens = np.zeros(count + 1, np.int64)
    shape = (heads, count, embedding.shape[1] // heads)
    caches = [(np.zeros(shape, np.float32), np.zeros(shape, np.float32)) for _ in blocks]
    for t in range(count):
        x = embedding[tokens[t]] + places[t]
        for (attend, project, up, down), (keys, values) in zip(blocks, caches):
            query, keys[:, t], values[:, t] = (normalise(x) @ attend).reshape(3, heads, -1)
            scores = keys[:, : t + 1] @ query[:, :, None] / 8
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            weights /= weights.sum(axis=1, keepdims=True)
            x = x + (weights.transpose(0, 2, 1) @ values[:, : t + 1]).reshape(-1) @ project
            h = normalise(x) @ up
            x = x + (0.5 * h * (1 + np.tanh(0.7978846 * (h + 0.044715 * h * h * h)))) @ down
        tokens[t + 1] = np.argmax(embedding @ normalise(x))
    return tokens
