"""Whole programs in the style that scientists write, on every device."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from oracle import agree, rand


def cholesky(a):
    n = len(a)
    lower = np.zeros_like(a)
    for i in range(n):
        for j in range(i + 1):
            s = a[i, j] - np.dot(lower[i, :j], lower[j, :j])
            if i == j:
                if s <= 0:
                    raise np.linalg.LinAlgError(f"pivot {i} is {s:.2f}")
                lower[i, j] = math.sqrt(s)
            else:
                lower[i, j] = s / lower[j, j]
    return lower


def gaussian_elimination(a, b):
    n = b.size
    for k in range(n - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            a[[k, pivot]] = a[[pivot, k]]
            b[k], b[pivot] = b[pivot], b[k]
        factors = a[k + 1 :, k] / a[k, k]
        a[k + 1 :, k:] -= factors[:, None] * a[k, k:]
        b[k + 1 :] -= factors * b[k]
    x = np.empty(n)
    for i in range(n - 1, -1, -1):
        x[i] = (b[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return x


def householder(a):
    m, n = a.shape
    q, r = np.eye(m), a.copy()
    for k in range(n):
        v = r[k:, k].copy()
        v[0] += np.copysign(np.linalg.norm(v), v[0])
        v /= np.linalg.norm(v)
        r[k:, k:] -= 2 * np.outer(v, v @ r[k:, k:])
        q[:, k:] -= 2 * np.outer(q[:, k:] @ v, v)
    return q, np.triu(r)


def durbin(r):
    y = np.empty_like(r)
    alpha, beta = -r[0], 1.0
    y[0] = alpha
    for k in range(1, r.shape[0]):
        beta *= 1 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * y[:k][::-1]
        y[k] = alpha
    return y


def edit_distance(a, b):
    previous = np.arange(len(b) + 1)
    for i, x in enumerate(a, 1):
        row = np.zeros_like(previous)
        row[0] = i
        for j, y in enumerate(b, 1):
            row[j] = min(previous[j] + 1, row[j - 1] + 1, previous[j - 1] + (x != y))
        previous = row
    return int(previous[-1])


def viterbi(start, moves, emissions, observed):
    scores = np.log(start) + np.log(emissions[:, observed[0]])
    pointers = []
    for symbol in observed[1:]:
        candidates = scores[:, None] + np.log(moves)
        pointers.append(candidates.argmax(axis=0))
        scores = candidates.max(axis=0) + np.log(emissions[:, symbol])
    path = [scores.argmax()]
    for back in reversed(pointers):
        path.append(back[path[-1]])
    return np.array(path[::-1])


def relax(u, tolerance):
    change = np.inf
    while change > tolerance:
        new = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        change = np.abs(new - u[1:-1, 1:-1]).max()
        u[1:-1, 1:-1] = new
    return u.mean()


@dataclass
class Gas:
    position: np.ndarray
    velocity: np.ndarray
    bounces: int = 0

    def forces(self):
        gaps = self.position[:, None] - self.position
        distances = np.sqrt((gaps**2).sum(-1) + 0.1)
        np.fill_diagonal(distances, np.inf)
        return (gaps / distances[..., None] ** 3).sum(1)


def leapfrog(gas, dt, steps):
    energies = []
    for _ in range(steps):
        gas.velocity += dt * gas.forces()
        gas.position += dt * gas.velocity
        outside = np.abs(gas.position) > 1.5
        gas.velocity[outside] *= -1
        gas.bounces += int(outside.sum())
        energies.append(0.5 * np.sum(gas.velocity**2))
    return np.array(energies)


def conjugate_gradients(a, b, limit=50):
    x, r = np.zeros_like(b), b.copy()
    p, old = r.copy(), r @ r
    for iteration in range(limit):
        ap = a @ p
        alpha = old / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        if np.sqrt(new := r @ r) < 1e-6:
            return x, iteration, "converged"
        p, old = r + new / old * p, new
    return x, limit, "gave up"


def kalman(measurements):
    state, covariance = np.zeros(2), np.eye(2)
    step, look = np.array([[1, 0.1], [0, 1]]), np.array([[1.0, 0]])
    estimates = np.empty((len(measurements), 2))
    for t, z in enumerate(measurements):
        state, covariance = step @ state, step @ covariance @ step.T + 0.01 * np.eye(2)
        if not np.isnan(z):
            gain = covariance @ look.T @ np.linalg.inv(look @ covariance @ look.T + 0.5)
            state = state + gain @ (z - look @ state)
            covariance = (np.eye(2) - gain @ look) @ covariance
        estimates[t] = state
    return estimates


def k_means(points, k):
    centres, labels = points[:k].copy(), np.full(len(points), -1)
    while True:
        nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
        if np.array_equal(nearest, labels):
            return centres, np.bincount(labels, minlength=k)
        labels = nearest
        for c in range(k):
            members = points[labels == c]
            if len(members):
                centres[c] = members.mean(axis=0)


def mandelbrot(width, height, limit):
    c = np.linspace(-2, 1, width) + 1j * np.linspace(-1, 1, height)[:, None]
    z, counts = np.zeros_like(c), np.zeros(c.shape, int)
    for n in range(limit):
        inside = np.abs(z) < 2
        counts[inside] = n
        z[inside] = z[inside] ** 2 + c[inside]
    return counts


def dijkstra(weights):
    n = len(weights)
    distance, done = np.full(n, np.inf), np.zeros(n, bool)
    distance[0] = 0
    while not done.all():
        candidates = np.flatnonzero(~done)
        u = candidates[distance[candidates].argmin()]
        done[u] = True
        for v in np.nonzero(weights[u] > 0)[0]:
            if distance[u] + weights[u, v] < distance[v]:
                distance[v] = distance[u] + weights[u, v]
    return distance


def quicksort(a):
    stack, top = np.zeros((len(a), 2), np.int64), 0
    stack[0] = 0, len(a) - 1
    while top >= 0:
        low, high = stack[top]
        top -= 1
        i = low
        for j in range(low, high):
            if a[j] < a[high]:
                a[i], a[j] = a[j], a[i]
                i += 1
        a[i], a[high] = a[high], a[i]
        for first, last in ((low, i - 1), (i + 1, high)):
            if first < last:
                top += 1
                stack[top] = first, last


def sieve(n):
    prime = np.ones(n, bool)
    prime[:2] = False
    for p in range(2, int(n**0.5) + 1):
        if prime[p]:
            prime[p * p :: p] = False
    return np.flatnonzero(prime)


def spd(n):
    return rand(n, n) @ rand(n, n).T + n * np.eye(n)


def chances(*shape):
    weights = np.abs(rand(*shape)) + 0.1
    return weights / weights.sum(-1, keepdims=True)


PROGRAMS = {
    cholesky: [(spd(5),), (spd(5) - 9 * np.eye(5),)],
    gaussian_elimination: [(rand(6, 6), rand(6))],
    householder: [(rand(7, 5),)],
    durbin: [(rand(7) / 5,)],
    edit_distance: [(np.array([3, 1, 4, 1, 5]), np.array([1, 4, 2, 1, 5, 9]))],
    viterbi: [(chances(3), chances(3, 3), chances(3, 4), np.arange(20) ** 2 % 7 % 4)],
    relax: [(rand(8, 9), 0.02), (rand(8, 9), 0.1), (rand(8, 9), 5.0)],
    leapfrog: [(Gas(rand(5, 2), rand(5, 2, seed=1)), 0.05, 18)],
    conjugate_gradients: [(spd(6), rand(6)), (spd(6), rand(6), 2)],
    kalman: [(np.where(rand(8) > 0.5, np.nan, rand(8, seed=1)),)],
    k_means: [(rand(30, 2), 5)],
    mandelbrot: [(9, 7, 8)],
    dijkstra: [(np.maximum(rand(6, 6), 0),)],
    quicksort: [(rand(8),)],
    sieve: [(90,)],
}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_program(program, device):
    agree(program, *PROGRAMS[program], device=device)
