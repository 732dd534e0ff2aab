"""Lesson 19. A plain `for` loop uses every core, or the whole GPU, and still has a gradient.

Nothing here mentions threads. Run it with RLX_DEVICE=cuda to give each pixel a GPU thread.
"""

import numpy as np

import rlx


def escape_time(c):
    z = 0j
    for step in range(100):
        z = z * z + c
        if z.real**2 + z.imag**2 > 4:
            return step
    return 100


def mandelbrot(xs, ys):
    picture, inside = np.zeros((len(ys), len(xs)), int), 0
    for row in range(len(ys)):
        for column in range(len(xs)):
            picture[row, column] = steps = escape_time(xs[column] + 1j * ys[row])
            inside += steps == 100
    return picture, inside


def energy(places):
    total = 0.0
    for i in range(len(places)):
        for j in range(i):
            total += 1 / np.sqrt(((places[i] - places[j]) ** 2).sum())
    return total


def smooth(signal):
    for i in range(1, len(signal)):
        signal[i] = 0.9 * signal[i - 1] + 0.1 * signal[i]


def show_loops(function, *arguments):
    for decision in rlx.jit(function).explain(*arguments).decisions:
        if decision.what in ("parallel", "serial"):
            print(f"line {decision.lines[0].line} is {decision.what}: {decision.why}")


# rlx proves that no pixel needs another. `inside` is only added to, so each thread keeps a part.
xs, ys = np.linspace(-2, 0.6, 64), np.linspace(-1.2, 1.2, 24)
picture, inside = rlx.jit(mandelbrot)(xs, ys)
assert inside == mandelbrot(xs, ys)[1]
print("\n".join("".join(" .:*#"[min(x // 5, 4)] for x in row) for row in picture))
show_loops(mandelbrot, xs, ys)

# The gradient of a parallel loop is parallel too. These are the forces between charges.
places = np.random.default_rng(0).random((300, 3))
forces = -rlx.jit(rlx.grad(energy))(places)
assert np.allclose(forces.sum(axis=0), 0, atol=1e-6)
show_loops(rlx.grad(energy), places)

# A loop whose trips do need each other stays serial, and `explain` says why.
show_loops(smooth, np.ones(1000))
