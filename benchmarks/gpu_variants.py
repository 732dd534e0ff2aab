"""The kinds of work in gpu_workloads.py, in other dtypes and spelled in other ways."""

import itertools
import math

import numpy as np
from gpu_workloads import BF16, F32, F64, gelu, normal, rng, softmax_rows

F16 = np.float16
VARIANTS = {}


def variant(build):
    VARIANTS[build.__name__] = build
    return build


@variant
def silu_gate_bf16(d, size):
    n = size(64, 8192, 7001)
    run = d.jit(lambda x, g: x * (g / (1 + d.np.exp(-g))))
    return run, (normal(n, n, dtype=BF16), normal(n, n, dtype=BF16))


@variant
def softmax_columns(d, size):
    def run(x):
        e = d.np.exp(x - d.np.amax(x, axis=0))
        return e / e.sum(axis=0)

    n = size(64, 8192, 7001)
    return d.jit(run), (normal(n, n),)


@variant
def softmax_f64(d, size):
    n = size(64, 4096, 5001)
    return d.jit(lambda x: softmax_rows(d, x)), (normal(n, n, dtype=F64),)


@variant
def log_softmax_grad_bf16(d, size):
    rows, n = size((8, 64), (4096, 32000), (3000, 50257))

    def loss(x, labels):
        z = d.cast(x, F32)
        z = z - d.np.amax(z, axis=1, keepdims=True)
        logs = z - d.np.log(d.np.exp(z).sum(axis=1, keepdims=True))
        return -logs[d.arange(rows), labels].sum()

    return d.jit(d.grad(loss)), (normal(rows, n, dtype=BF16), rng.integers(0, n, rows))


@variant
def rms_norm_grad_f16(d, size):
    rows, n = size((32, 64), (32768, 1024), (30000, 1000))

    def loss(p, dy):
        h = d.cast(p[0], F32)
        return (h * ((h**2).mean(axis=-1, keepdims=True) + 1e-6) ** -0.5 * p[1] * dy).sum()

    return d.jit(d.grad(loss)), (
        [normal(rows, n, dtype=F16), normal(n)],
        normal(rows, n, dtype=F16),
    )


@variant
def batch_norm_grad(d, size):
    rows, n = size((32, 64), (16384, 2048), (15000, 1500))

    def loss(p, dy):
        h = p[0] - p[0].mean(axis=0)
        return ((h / d.np.sqrt((h**2).mean(axis=0) + 1e-5) * p[1] + p[2]) * dy).sum()

    return d.jit(d.grad(loss)), ([normal(rows, n), normal(n), normal(n)], normal(rows, n))


@variant
def einsum_silu_f16(d, size):
    batch, length, n = size((2, 32, 64), (8, 1024, 2048), (6, 1000, 1800))

    def run(x, w, b):
        h = d.cast(d.np.einsum("btk,nk->btn", x, w) + b, F32)
        return d.like(h / (1 + d.np.exp(-h)), x)

    w = normal(3 * n, n, dtype=F16, scale=0.02)
    return d.jit(run), (normal(batch, length, n, dtype=F16), w, normal(3 * n, dtype=F16))


@variant
def matmul_gelu_f32(d, size):
    m, n = size((64, 64), (4096, 2048), (3001, 1999))
    return d.jit(lambda x, w: gelu(d, x @ w)), (normal(m, n), normal(n, n, scale=0.02))


@variant
def gram_f64(d, size):
    m, n = size((64, 32), (16384, 1024), (15001, 999))
    return d.jit(lambda x: x.T @ x / m), (normal(m, n, dtype=F64),)


@variant
def grouped_attention_grad_f16(d, size):
    """By einsum, with the scale on the queries, an added mask and a late division."""
    batch, length, groups, width = size((1, 64, 2, 32), (2, 4096, 4, 128), (3, 2500, 3, 80))

    def loss(p, dy):
        q, k, v = p
        t = d.arange(length)
        scores = d.cast(d.np.einsum("bqgrd,bkgd->bgrqk", q * width**-0.5, k), F32)
        scores = scores + d.cast(d.np.where(t[:, None] < t, -math.inf, 0.0), F32)
        weights = d.like(softmax_rows(d, scores), v)
        return (d.cast(d.np.einsum("bgrqk,bkgd->bqgrd", weights, v), F32) * dy).sum()

    q, dy = (normal(batch, length, groups, 4, width, dtype=F16) for _ in range(2))
    k, v = (normal(batch, length, groups, width, dtype=F16) for _ in range(2))
    return d.jit(d.grad(loss)), ([q, k, v], dy)


@variant
def attention_f32(d, size):
    shape = size((1, 2, 64, 64), (4, 8, 2048, 64), (3, 6, 1500, 48))
    run = d.jit(lambda q, k, v: softmax_rows(d, q @ k.swapaxes(-1, -2) * 0.125) @ v)
    return run, tuple(normal(*shape) for _ in range(3))


@variant
def heat_3d_f32(d, size):
    n, steps = size((8, 4), (256, 50), (251, 41))
    inner = (slice(1, -1),) * 3

    def step(_, state):
        (a,) = state
        total = a[inner]
        for axis, side in itertools.product(range(3), (slice(None, -2), slice(2, None))):
            total = total + a[(*inner[:axis], side, *inner[axis + 1 :])]
        return (d.set(a, inner, total / 7),)

    return d.repeat(step, steps), (None, (normal(n, n, n),))


@variant
def power_iteration_f32(d, size):
    n, steps = size((16, 4), (2048, 200), (1999, 151))

    def step(a, state):
        y = a @ state[0]
        return (y / d.np.sqrt((y * y).sum()),)

    return d.repeat(step, steps), (np.abs(normal(n, n)), (normal(n) + 1,))


@variant
def classifier_step_bf16(d, size):
    batch, *sizes = size((8, 64, 32, 10), (256, 512, 512, 512, 10), (200, 784, 300, 100, 10))

    def loss(layers, x, labels):
        for w, b in layers[:-1]:
            x = x @ w + b
            x = x * (x > 0)
        z = d.cast(x @ layers[-1][0] + layers[-1][1], F32)
        return -d.np.log(softmax_rows(d, z)[d.arange(batch), labels]).mean()

    def step(layers, x, labels):
        grads = d.grad(loss)(layers, x, labels)
        return [[p - 0.125 * g for p, g in zip(*pair)] for pair in zip(layers, grads)]

    layers = [
        [normal(a, b, dtype=BF16, scale=0.05), normal(b, dtype=BF16)]
        for a, b in itertools.pairwise(sizes)
    ]
    return d.jit(step), (layers, normal(batch, sizes[0], dtype=BF16), rng.integers(0, 10, batch))


@variant
def adapter_f32(d, size):
    n = size(64, 4096, 5001)
    w = [normal(*s, scale=0.1) for s in ((n, n), (n, 8), (8, n))]
    run = d.jit(lambda w, x: x @ (w[0] + 2 * w[1] @ w[2]).T, weights_first=True)
    return run, (w, normal(4, n))
