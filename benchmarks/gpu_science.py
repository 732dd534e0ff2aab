"""More workloads of gpu.py: simulations, sorts, transforms, solves and other kinds of network.

The peers call their own library where their users would, as for convolutions and top-k.
"""

import numpy as np
from gpu_variants import variant
from gpu_workloads import BF16, F32, F64, normal, rng, workload


def own(d, **spellings):
    """Call whichever of `rlx`, `jax` and `torch` is this dialect's. Each is given its package."""
    return spellings[d.package.__name__](d.package)


def convolve(d, x, w, stride=1):
    margin = w.shape[-1] // 2
    return own(
        d,
        rlx=lambda rlx: rlx.nn.conv2d(x, w, stride=stride, padding=margin),
        jax=lambda jax: jax.lax.conv(x, w, (stride, stride), [(margin, margin)] * 2),
        torch=lambda torch: torch.nn.functional.conv2d(x, w, stride=stride, padding=margin),
    )


def add_at(d, size, index, values):
    shape = size, *values.shape[1:]

    def with_numpy(_):
        out = np.zeros(shape, values.dtype)
        np.add.at(out, index, values)
        return out

    return own(
        d,
        rlx=with_numpy,
        jax=lambda _: d.np.zeros(shape, values.dtype).at[index].add(values),
        torch=lambda _: values.new_zeros(shape).index_add(0, index, values),
    )


def sort(d, x):
    return x.sort().values if d.np.__name__ == "torch" else d.np.sort(x)


def sigmoid(d, x):
    return 1 / (1 + d.np.exp(-x))


def laplacian(d, u):
    axes = range(u.ndim)
    shifted = [d.np.roll(u, step, axis) for axis in axes for step in (1, -1)]
    return sum(shifted[1:], shifted[0]) - 2 * u.ndim * u


def wave_loss(d, steps):
    def loss(speed, start):
        before = now = start
        for _ in range(steps):
            before, now = now, 2 * now - before + speed * laplacian(d, now)
        return (now * now).sum()

    return loss


@workload
def resnet_block_grad(d, size):
    n, c, s = size((2, 8, 6), (64, 128, 28), (50, 96, 35))

    def norm(x):
        h = d.cast(x, F32)
        h = h - h.mean(axis=(0, 2, 3), keepdims=True)
        return d.like(h / d.np.sqrt((h * h).mean(axis=(0, 2, 3), keepdims=True) + 1e-5), x)

    def loss(ws, x):
        for a, b in ws:
            x = x + norm(convolve(d, d.np.tanh(norm(convolve(d, x, a))), b))
        return d.np.sin(d.cast(x, F32)).mean()

    ws = [[normal(c, c, 3, 3, dtype=BF16, scale=0.03) for _ in range(2)] for _ in range(2)]
    return d.jit(d.grad(loss)), (ws, normal(n, c, s, s, dtype=BF16))


@workload
def lstm_grad(d, size):
    steps, batch, h = size((3, 4, 8), (24, 128, 512), (30, 100, 400))

    def loss(w, xs):
        state = cell = xs[0] * 0
        for t in range(steps):
            gates = xs[t] @ w[0] + state @ w[1]
            i, f, o, g = (gates[:, k * h : (k + 1) * h] for k in range(4))
            cell = cell / (1 + d.np.exp(-f)) + d.np.tanh(g) / (1 + d.np.exp(-i))
            state = d.np.tanh(cell) / (1 + d.np.exp(-o))
        return (state * state).sum()

    w = [normal(h, 4 * h, scale=0.03) for _ in range(2)]
    return d.jit(d.grad(loss)), (w, normal(steps, batch, h))


@workload
def graph_layer_grad(d, size):
    nodes, edges, h = size((9, 30, 8), (170_000, 1_200_000, 128), (90_001, 2_000_003, 72))

    def loss(p, source, target):
        x, w = p
        return (d.np.tanh(add_at(d, nodes, target, (x @ w)[source])) ** 2).sum()

    p = [normal(nodes, h), normal(h, h, scale=0.05)]
    return d.jit(d.grad(loss)), (p, *rng.integers(0, nodes, (2, edges)))


@workload
def kmeans_step(d, size):
    n, k, h = size((40, 4, 3), (1_000_000, 200, 24), (700_001, 150, 10))

    def step(x, centres):
        labels = ((x[:, None] - centres[None]) ** 2).sum(axis=-1).argmin(axis=1)
        return add_at(d, k, labels, x) / (add_at(d, k, labels, x[:, 0] * 0 + 1)[:, None] + 1)

    return d.jit(step), (normal(n, h, dtype=F64), normal(k, h, dtype=F64))


@workload
def gravity(d, size):
    n = size(12, 20_000, 9001)

    def pull(where, mass):
        gap = where[None] - where[:, None]
        return (gap * (mass * ((gap * gap).sum(axis=-1) + 0.01) ** -1.5)[..., None]).sum(axis=1)

    return d.jit(pull), (normal(n, 3), normal(n))


@workload
def lattice_boltzmann(d, size):
    n, steps = size((8, 2), (1500, 20), (1111, 25))
    moves = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
    weights = [4 / 9] + [1 / 9] * 4 + [1 / 36] * 4

    def step(_, state):
        f = [d.np.roll(state[0][i], move, (0, 1)) for i, move in enumerate(moves)]
        rho = sum(f)
        ux, uy = (sum(g * move[axis] for g, move in zip(f, moves)) / rho for axis in (0, 1))
        out = []
        for g, (cx, cy), w in zip(f, moves, weights):
            u = 3 * (cx * ux + cy * uy)
            out.append(g + (rho * w * (1 + u + u * u / 2 - 1.5 * (ux * ux + uy * uy)) - g) / 0.8)
        return (d.np.stack(out),)

    return d.repeat(step, steps), (None, (1 + normal(9, n, n, scale=0.01),))


@workload
def sort_long(d, size):
    return d.jit(lambda x: sort(d, x)), (normal(size(50, 1_500_000, 10_000_019)),)


@workload
def top_k_rows(d, size):
    def run(x):
        return own(
            d,
            rlx=lambda _: np.partition(x, -40)[:, -40:],
            jax=lambda jax: jax.lax.top_k(x, 40)[0],
            torch=lambda _: x.topk(40).values,
        ).sum(axis=-1)

    return d.jit(run), (normal(*size((3, 64), (64, 128_000), (500, 50_257))),)


@workload
def running_sum(d, size):
    n = size(50, 30_000_000, 12_345_678)
    return d.jit(lambda x: d.np.cumsum(x * x, 0)), (normal(n, dtype=F64),)


@workload
def spectral_steps(d, size):
    n = size(8, 1024, 600)

    def step(damping, state):
        (u,) = state
        return (d.np.fft.irfft2(d.np.fft.rfft2(u + 0.01 * (u - u**3)) * damping),)

    damping = np.abs(normal(n, n // 2 + 1, dtype=F64, scale=0.1)) + 0.7
    return d.repeat(step, 20), (damping, (normal(n, n, dtype=F64),))


@workload
def gaussian_process_grad(d, size):
    n = size(20, 3000, 1777)

    def loss(p, x, y, eye):
        k = d.np.exp(-(((x[:, None] - x[None]) * p) ** 2).sum(axis=-1)) + 0.1 * eye
        factor = d.np.linalg.cholesky(k)
        return d.np.log(d.np.diagonal(factor)).sum() + 0.5 * y @ d.np.linalg.solve(k, y)

    args = np.ones(4), normal(n, 4, dtype=F64), normal(n, dtype=F64), np.eye(n)
    return d.jit(d.grad(loss)), args


@workload
def wave_inversion_grad(d, size):
    n, steps = size((8, 3), (1000, 40), (777, 30))
    return d.jit(d.grad(wave_loss(d, steps))), (0.2 + normal(n, n, scale=0.01), normal(n, n))


@workload
def gated_mlp_f32_grad(d, size):
    rows, h = size((8, 16), (4000, 1000), (3001, 700))

    def loss(w, x):
        gate = x @ w[0]
        return (((gate / (1 + d.np.exp(-gate)) * (x @ w[1])) @ w[2] - x) ** 2).mean()

    w = [normal(*s, scale=0.03) for s in ((h, 3 * h), (h, 3 * h), (3 * h, h))]
    return d.jit(d.grad(loss)), (w, normal(rows, h))


@workload
def batched_solves(d, size):
    """torch cannot record this in a CUDA graph, and fails from then on, so it comes last."""
    count, n = size((5, 4), (20_000, 24), (3000, 50))
    a = normal(count, n, n, dtype=F64) + 12 * np.eye(n)
    return d.jit(lambda a, b: d.np.linalg.solve(a, b)), (a, normal(count, n, 1, dtype=F64))


@variant
def lennard_jones_grad(d, size):
    n = size(12, 8000, 5001)

    def energy(where):
        near = 1 / (((where[:, None] - where[None]) ** 2).sum(axis=-1) + 0.5) ** 3
        return (near * near - near).sum()

    return d.jit(d.grad(energy)), (normal(n, 3, dtype=F64, scale=5),)


@variant
def nearest_distance(d, size):
    n, m, h = size((9, 7, 5), (50_000, 10_000, 8), (30_001, 7001, 13))
    run = d.jit(lambda a, b: d.np.amin(d.np.abs(a[:, None] - b).sum(axis=-1), axis=1))
    return run, (normal(n, h), normal(m, h))


@variant
def strided_convolutions_grad(d, size):
    n, s = size((2, 8), (32, 128), (20, 99))

    def loss(ws, x):
        for w in ws:
            x = d.np.tanh(convolve(d, x, w, 2))
        return (x * x).mean()

    ws = [normal(*shape, scale=0.05) for shape in ((32, 3, 5, 5), (64, 32, 3, 3), (128, 64, 3, 3))]
    return d.jit(d.grad(loss)), (ws, normal(n, 3, s, s))


@variant
def windows_einsum_grad_f16(d, size):
    n, s, c = size((2, 6, 8), (32, 56, 64), (20, 45, 48))

    def layer(x, w):
        def with_numpy(_):
            windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2))
            return np.einsum("nhwcij,ijco->nhwo", windows, w)

        def with_torch(torch):
            y = torch.nn.functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1))
            return y.permute(0, 2, 3, 1)

        layout = dict(dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return own(
            d,
            rlx=with_numpy,
            jax=lambda jax: jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", **layout),
            torch=with_torch,
        )

    def loss(ws, x):
        for w in ws:
            x = d.np.tanh(layer(x, w))
        return (d.cast(x, F32) ** 2).sum() / 1000

    ws = [normal(3, 3, c, c, dtype=np.float16, scale=0.04) for _ in range(2)]
    return d.jit(d.grad(loss)), (ws, normal(n, s, s, c, dtype=np.float16))


@variant
def argsort_rows(d, size):
    shape = size((3, 50), (4096, 1000), (300, 20_001))
    return d.jit(lambda x: d.np.argsort(x, stable=True)), (normal(*shape),)


@variant
def argsort_long_f64(d, size):
    n = size(50, 4_000_000, 333_333)
    return d.jit(lambda x: d.np.argsort(x, stable=True)), (normal(n, dtype=F64),)


@variant
def median_rows(d, size):
    shape = size((3, 50), (256, 40_000), (1, 9_000_001))
    return d.jit(lambda x: d.np.quantile(x, 0.5, -1)), (normal(*shape),)


@variant
def split_step_3d(d, size):
    n = size(4, 128, 100)

    def step(phase, state):
        return (d.np.fft.ifftn(d.np.fft.fftn(state[0]) * phase),)

    phase, start = (np.exp(1j * normal(n, n, n)).astype(np.complex64) for _ in range(2))
    return d.repeat(step, 10), (phase, (start,))


@variant
def wave_3d_grad(d, size):
    n, steps = size((4, 2), (128, 20), (101, 15))
    return d.jit(d.grad(wave_loss(d, steps))), (0.1 + normal(n, n, n, scale=0.01), normal(n, n, n))


@variant
def gru_grad_bf16(d, size):
    steps, batch, h = size((3, 4, 8), (32, 256, 512), (25, 100, 384))

    def loss(w, xs):
        state = xs[0] * 0
        for t in range(steps):
            gates = sigmoid(d, xs[t] @ w[0] + state @ w[1])
            reset, keep = gates[:, :h], gates[:, h:]
            new = d.np.tanh(xs[t] @ w[2] + (reset * state) @ w[3])
            state = keep * state + (1 - keep) * new
        return (d.cast(state, F32) ** 2).sum()

    w = [normal(h, k * h, dtype=BF16, scale=0.03) for k in (2, 2, 1, 1)]
    return d.jit(d.grad(loss)), (w, normal(steps, batch, h, dtype=BF16))


@variant
def cavity_flow(d, size):
    """Flow under a moving lid. Each step relaxes the pressure 50 times."""
    n, steps = size((6, 2), (41, 100), (101, 40))
    inner, h, dt = (slice(1, -1), slice(1, -1)), 2 / (n - 1), 0.04 / n**2

    def across(a):
        return (a[1:-1, 2:] - a[1:-1, :-2]) / (2 * h)

    def down(a):
        return (a[2:, 1:-1] - a[:-2, 1:-1]) / (2 * h)

    def around(a):
        return a[1:-1, 2:] + a[1:-1, :-2] + a[2:, 1:-1] + a[:-2, 1:-1]

    def relax(p, source):
        p = d.set(p, inner, (around(p) - h * h * source) / 4)
        p = d.set(p, (slice(None), -1), p[:, -2])
        p = d.set(p, 0, p[1])
        p = d.set(p, (slice(None), 0), p[:, 1])
        return d.set(p, -1, 0)

    def relax_often(p, source):
        for _ in range(50):
            p = relax(p, source)
        return p

    def step(_, state):
        u, v, p = state
        source = (
            (across(u) + down(v)) / dt - across(u) ** 2 - 2 * down(u) * across(v) - down(v) ** 2
        )
        p = own(
            d,
            rlx=lambda _: relax_often(p, source),
            jax=lambda jax: jax.lax.fori_loop(0, 50, lambda _, p: relax(p, source), p),
            torch=lambda _: relax_often(p, source),
        )
        changes = [
            0.1 * (around(a) - 4 * a[inner]) / h**2 - u[inner] * across(a) - v[inner] * down(a) - g
            for a, g in ((u, across(p)), (v, down(p)))
        ]
        u, v = (d.set(a, inner, a[inner] + dt * change) for a, change in zip((u, v), changes))
        return d.set(u, -1, 1), v, p

    return d.repeat(step, steps), (None, tuple(np.zeros((n, n)) for _ in range(3)))


@variant
def batched_cholesky_grad(d, size):
    count, n = size((3, 5), (2000, 32), (200, 100))

    def loss(a, eye):
        return d.np.sin(d.np.linalg.cholesky(a @ a.swapaxes(1, 2) + eye)).sum()

    return d.jit(d.grad(loss)), (normal(count, n, n, dtype=F64, scale=0.2), np.eye(n))


@variant
def inverse(d, size):
    n = size(20, 2048, 500)
    return d.jit(lambda a: d.np.linalg.inv(a)), (normal(n, n, dtype=F64) + 9 * np.eye(n),)
