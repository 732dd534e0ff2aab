"""Plain loops for `loops.py` to time. Each program is one trip, and fills `out[i]`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np


@dataclass
class Program:
    trip: Callable
    #: From a generator and a scale for the work, makes `out` or its length, and three arrays.
    make: Callable
    #: For a trip with array work in it: the whole loop as jax's users write it.
    vectorised: Callable | None = None


PROGRAMS: dict[str, Program] = {}


def program(make, vectorised=None):
    def register(trip):
        PROGRAMS[trip.__name__] = Program(trip, make, vectorised)
        return trip

    return register


# Loops over numbers, as Numba's users write them


def plane(rng, scale):
    n = int(500 * scale**0.5)
    return n * n, np.linspace(-2, 0.6, n), np.linspace(-1.2, 1.2, n), np.array([200])


@program(plane)
def escape_times(i, out, xs, ys, most):
    x0, y0 = xs[i % len(xs)], ys[i // len(xs)]
    x = y = 0.0
    count = 0
    while count < most[0] and x * x + y * y <= 4:
        x, y = x * x - y * y + x0, 2 * x * y + y0
        count += 1
    out[i] = count


def sparse_rows(rng, scale):
    n = int(200_000 * scale)
    starts = np.concatenate([[0], rng.integers(1, 30, n).cumsum()])
    return n, starts, rng.integers(0, n, starts[-1]), rng.random(n)


@program(sparse_rows)
def neighbour_sums(i, out, starts, columns, x):
    total = 0.0
    for k in range(starts[i], starts[i + 1]):
        total += x[columns[k]]
    out[i] = total


def particles(rng, scale):
    n = int(3000 * scale**0.5)
    return n, rng.random((n, 3)) * 20, rng.random(n), np.array([2.5])


@program(particles)
def pair_energies(i, out, where, charge, cutoff):
    energy = 0.0
    for j in range(len(where)):
        square = 0.0
        for axis in range(3):
            gap = where[i, axis] - where[j, axis]
            square += gap * gap
        if j != i and square < cutoff[0] ** 2:
            energy += charge[i] * charge[j] / math.sqrt(square)
    out[i] = energy


def picture(rng, scale):
    n = int(300 * scale**0.5)
    return n * n, rng.random((n, n)), rng.random((7, 7)), np.array([0.1])


@program(picture)
def bilateral_filter(i, out, image, window, width):
    row, column = i // image.shape[1], i % image.shape[1]
    total = weights = 0.0
    for r in range(max(0, row - 3), min(image.shape[0], row + 4)):
        for c in range(max(0, column - 3), min(image.shape[1], column + 4)):
            gap = (image[r, c] - image[row, column]) / width[0]
            weight = window[r - row + 3, c - column + 3] * math.exp(-gap * gap)
            total += weight * image[r, c]
            weights += weight
    out[i] = total / weights


def throws(rng, scale):
    n = int(20_000 * scale)
    return n, rng.uniform(5, 40, n), rng.uniform(0.2, 1.3, n), np.array([0.02])


@program(throws)
def landing_places(i, out, speed, angle, drag):
    x = y = 0.0
    u, v = speed[i] * math.cos(angle[i]), speed[i] * math.sin(angle[i])
    while y >= 0:
        slowing = drag[0] * math.sqrt(u * u + v * v)
        u, v = u - 0.01 * slowing * u, v - 0.01 * (9.81 + slowing * v)
        x, y = x + 0.01 * u, y + 0.01 * v
    out[i] = x


def table(rng, scale):
    n = int(500_000 * scale)
    return n, np.sort(rng.random(10_000)), rng.random(10_000), rng.random(n)


@program(table)
def table_lookups(i, out, keys, values, wanted):
    low, high = 0, len(keys) - 1
    while low < high:
        middle = (low + high) // 2
        if keys[middle] < wanted[i]:
            low = middle + 1
        else:
            high = middle
    out[i] = values[low]


# Loops with array work in each trip


def triangle(rng, scale):
    n = int(1500 * scale**0.5)
    return (n, n), rng.random((n, n)), rng.random(n), rng.random(n)


@program(
    triangle, lambda out, a, u, v: jnp.where(jnp.tri(len(u), dtype=bool), a - u[:, None] * v, out)
)
def triangular_update(i, out, a, u, v):
    out[i, : i + 1] = a[i, : i + 1] - u[i] * v[: i + 1]


def sparse_matrix(rng, scale):
    n, starts, columns, _ = sparse_rows(rng, scale)
    return n, starts, columns, rng.random(len(columns))


def segment_products(out, starts, columns, values):
    rows = jnp.repeat(jnp.arange(len(out)), jnp.diff(starts), total_repeat_length=len(columns))
    return jax.ops.segment_sum(values * values[columns], rows, len(out), indices_are_sorted=True)


@program(sparse_matrix, segment_products)
def sparse_rows_by_slices(i, out, starts, columns, values):
    begin, end = starts[i], starts[i + 1]
    out[i] = values[begin:end] @ values[columns[begin:end]]


def readings(rng, scale):
    bins, n = int(100 * scale**0.5), int(100_000 * scale**0.5)
    return bins, np.linspace(0, 1, bins + 1), rng.random(n), rng.random(n)


def all_bin_means(out, edges, radius, data):
    inside = (radius >= edges[:-1, None]) & (radius < edges[1:, None])
    return jnp.where(inside, data, 0).sum(1) / inside.sum(1)


@program(readings, all_bin_means)
def bin_means(i, out, edges, radius, data):
    out[i] = data[(radius >= edges[i]) & (radius < edges[i + 1])].mean()


def systems(rng, scale):
    n = int(20_000 * scale)
    return (n, 4), rng.random((n, 4, 4)), rng.random((n, 4)), 4 * np.eye(4)


@program(systems, lambda out, a, b, ridge: jnp.linalg.solve(a + ridge, b[..., None])[..., 0])
def small_solves(i, out, a, b, ridge):
    out[i] = np.linalg.solve(a[i] + ridge, b[i])
