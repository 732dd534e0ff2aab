"""The workloads of gpu.py, written once for NumPy, jax and torch."""

import itertools
import math

import ml_dtypes
import numpy as np

BF16, F32, F64 = ml_dtypes.bfloat16, np.float32, np.float64
WORKLOADS = {}
rng = np.random.default_rng(0)


def workload(build):
    WORKLOADS[build.__name__] = build
    return build


def reseed():
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape, dtype=F32, scale=1.0):
    return (rng.standard_normal(shape, dtype=F32) * scale).astype(dtype)


# ---- Model pieces. `d` is a dialect: d.np is numpy, jax.numpy or torch. ----


def gelu(d, x):
    h = d.cast(x, F32)
    return d.like(0.5 * h * (1 + d.np.tanh(0.7978845608 * (h + 0.044715 * h * h * h))), x)


def softmax_rows(d, x):
    e = d.np.exp(x - d.np.amax(x, axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(d, x, gain, bias):
    h = d.cast(x, F32)
    h = h - h.mean(axis=-1, keepdims=True)
    return d.like(h / d.np.sqrt((h * h).mean(axis=-1, keepdims=True) + 1e-5) * gain + bias, x)


def causal_attention(d, q, k, v):
    if hasattr(d, "fused_attention"):
        return d.fused_attention(q, k, v)
    t = d.arange(q.shape[-2])
    scores = d.cast(q @ k.swapaxes(-1, -2), F32) / math.sqrt(q.shape[-1])
    scores = d.np.where(t[:, None] >= t[None, :], scores, -math.inf)
    return d.like(softmax_rows(d, scores), v) @ v


def gpt2_weights(size):
    width, depth, vocab = size((128, 2, 512), (768, 12, 50304), (640, 10, 50257))

    def matrix(*shape):
        return normal(*shape, dtype=BF16, scale=0.02)

    def norm():
        return [np.ones(width, BF16), np.zeros(width, BF16)]

    blocks = [
        dict(n1=norm(), qkv=matrix(width, 3 * width), out=matrix(width, width),
             n2=norm(), up=matrix(width, 4 * width), down=matrix(4 * width, width))
        for _ in range(depth)
    ]  # fmt: skip
    return dict(tokens=matrix(vocab, width), places=matrix(1024, width), blocks=blocks, n=norm())


def feed_forward(d, block, x):
    hidden = gelu(d, layer_norm(d, x, *block["n2"]) @ block["up"])
    return x + hidden @ block["down"]


# ---- Workloads. Each returns (compiled callable, host arguments). ----
# `size(tiny, usual, odd)` picks one of its arguments.


@workload
def chain(d, size):
    n = size(64, 8192, 7001)
    return d.jit(lambda x, b, s: gelu(d, (x + b) * s)), (normal(n, n), normal(n), normal(n))


@workload
def softmax(d, size):
    n = size(64, 8192, 7001)
    return d.jit(lambda x: softmax_rows(d, x)), (normal(n, n),)


@workload
def layer_norm_grad(d, size):
    rows, n = size((32, 64), (16384, 4096), (15000, 3000))
    step = d.grad(lambda p, dy: (layer_norm(d, *p) * dy).sum())
    return d.jit(step), ([normal(rows, n), normal(n), normal(n)], normal(rows, n))


@workload
def deposit_grad(d, size):
    n = size(64, 16384, 12345)

    def loss(p, cells):
        where, power = p
        heat = (power[:, None] * d.np.exp(-((where[:, None] - cells[None, :]) ** 2))).sum(axis=0)
        return (heat * heat).mean()

    return d.jit(d.grad(loss)), ([normal(n), normal(n)], normal(n))


@workload
def matmul_gelu(d, size):
    m, n = size((64, 64), (8192, 4096), (6000, 3000))
    args = normal(m, n, dtype=BF16), normal(n, n, dtype=BF16, scale=0.02), normal(n, dtype=BF16)
    return d.jit(lambda x, w, b: gelu(d, x @ w + b)), args


@workload
def attention_grad(d, size):
    shape = size((1, 2, 64, 64), (4, 16, 4096, 64), (3, 10, 3000, 96))
    step = d.grad(lambda p, dy: (d.cast(causal_attention(d, *p), F32) * dy).sum())
    return d.jit(step), ([normal(*shape, dtype=BF16) for _ in range(3)], normal(*shape, dtype=BF16))


@workload
def gpt2_grad(d, size):
    weights = gpt2_weights(size)
    batch, length = size((2, 64), (8, 1024), (6, 1000))

    def loss(w, tokens, targets):
        x = w["tokens"][tokens] + w["places"][:length]
        for block in w["blocks"]:
            qkv = layer_norm(d, x, *block["n1"]) @ block["qkv"]
            qkv = qkv.reshape(batch, length, 3, -1, 64)
            mixed = causal_attention(d, *[qkv[:, :, i].swapaxes(1, 2) for i in range(3)])
            x = x + mixed.swapaxes(1, 2).reshape(x.shape) @ block["out"]
            x = feed_forward(d, block, x)
        z = d.cast(layer_norm(d, x, *w["n"]) @ w["tokens"].T, F32)
        z = z.reshape(batch * length, -1)
        z = z - d.np.amax(z, axis=-1, keepdims=True)
        picked = z[d.arange(batch * length), targets.reshape(-1)]
        return (d.np.log(d.np.exp(z).sum(axis=-1)) - picked).mean()

    tokens = rng.integers(0, len(weights["tokens"]), (2, batch, length))
    return d.jit(d.grad(loss)), (weights, tokens[0], tokens[1])


@workload
def gpt2_decode(d, size):
    """256 greedy tokens at batch 1. Returns the first key: later ones hinge on ties."""
    weights = gpt2_weights(size)
    steps, heads = size(8, 256, 200), weights["tokens"].shape[1] // 64

    def step(w, state):
        place, token, keys, values = state
        x = w["tokens"][token] + w["places"][place]
        keys, values = list(keys), list(values)
        for i, block in enumerate(w["blocks"]):
            qkv = (layer_norm(d, x, *block["n1"]) @ block["qkv"]).reshape(3, heads, 1, 64)
            keys[i] = d.set(keys[i], (slice(None), place), qkv[1])
            values[i] = d.set(values[i], (slice(None), place), qkv[2])
            scores = d.cast(qkv[0] @ keys[i].swapaxes(1, 2), F32) / 8
            scores = d.np.where(d.arange(steps) <= place, scores, -math.inf)
            mixed = d.like(softmax_rows(d, scores), x) @ values[i]
            x = feed_forward(d, block, x + mixed.reshape(1, -1) @ block["out"])
        logits = layer_norm(d, x, *w["n"]) @ w["tokens"].T
        return place + 1, logits.argmax(axis=-1), keys, values

    def empty():
        return [np.zeros((heads, steps, 64), BF16) for _ in weights["blocks"]]

    run = d.repeat(step, steps)
    state = (np.zeros(1, np.int64), np.ones(1, np.int64), empty(), empty())
    return (lambda w, s: run(w, s)[2][0]), (weights, state), (lambda keys: keys[:, 0])


@workload
def heat(d, size):
    n, steps = size((32, 4), (2800, 200), (2501, 151))

    def step(_, state):
        (a,) = state
        around = a[1:-1, :-2] + a[1:-1, 2:] + a[:-2, 1:-1] + a[2:, 1:-1]
        return (d.set(a, (slice(1, -1), slice(1, -1)), 0.2 * (a[1:-1, 1:-1] + around)),)

    return d.repeat(step, steps), (None, (normal(n, n, dtype=F64),))


@workload
def cg(d, size):
    """Conjugate gradients on a periodic 2-D grid, until the residual is small."""
    n = size(16, 256, 300)

    def step(_, state):
        x, r, p, rr = state
        roll = d.np.roll
        q = 4.001 * p - roll(p, 1, 0) - roll(p, -1, 0) - roll(p, 1, 1) - roll(p, -1, 1)
        alpha = rr / (p * q).sum()
        r = r - alpha * q
        new = (r * r).sum()
        return x + alpha * p, r, r + new / rr * p, new

    b = normal(n, n, dtype=F64)
    run = d.until(lambda state: state[3] > 1e-16, step)
    return (lambda w, s: run(w, s)[0]), (None, (0 * b, b, b.copy(), np.asarray((b * b).sum())))


@workload
def mlp_step(d, size):
    """One SGD step of a small network: the cost is all dispatch and launches."""
    sizes = size((784, 32, 10), (784, 256, 256, 10), (784, 300, 100, 10))

    def loss(layers, x, y):
        for w, b in layers[:-1]:
            x = d.np.tanh(x @ w + b)
        return ((x @ layers[-1][0] + layers[-1][1] - y) ** 2).mean()

    def step(layers, x, y):
        grads = d.grad(loss)(layers, x, y)
        return [[p - 0.1 * g for p, g in zip(*pair)] for pair in zip(layers, grads)]

    layers = [[normal(a, b, scale=0.05), normal(b)] for a, b in itertools.pairwise(sizes)]
    return d.jit(step), (layers, normal(128, 784), normal(128, 10))


@workload
def adapter(d, size):
    """x @ (w * scale + a @ b): all but the last product depends on the weights alone."""
    n = size(64, 8192, 7001)
    w = [normal(*s, dtype=BF16, scale=0.1) for s in ((n, n), (n,), (n, 16), (16, n))]
    run = d.jit(lambda w, x: x @ (w[0] * w[1] + w[2] @ w[3]), weights_first=True)
    return run, (w, normal(16, n, dtype=BF16))
