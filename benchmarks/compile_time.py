"""The first call against a loop's trip count, and tracing against a program's length.

python benchmarks/compile_time.py [--device cpu]
"""

import argparse
import os
import time

import numpy as np

import rlx


def decay(x, n):
    t = 0.0
    for _ in range(n):
        x = 0.5 * x + 1 / (1 + t)
        t += 0.25
    return x


def nest(a, n):
    for i in range(n):
        for j in range(n):
            for k in range(n):
                a[i, j] += a[i, k] * a[k, j] * 1e-6


def chain(x, steps):
    for step in steps:
        x = step(x)
    return x


def network(layers, x):
    for w, b in layers:
        x = x + np.tanh(x @ w + b)
    return x


def layers(count):
    return [(np.ones((64, 64)), np.ones(64)) for _ in range(count)]


def compile_seconds(function, device, *args):
    """The quickest of three compilations. `explain` compiles a call without running it."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        rlx.jit(function, device=device).explain(*args)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def main():
    os.environ["RLX_CACHE_MB"] = "0"  # Each compilation must be a real one.
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    x = np.ones(64)
    rows = {
        "a loop, 100 and 100,000 trips": [(decay, device, x, n) for n in (100, 100_000)],
        "a triple nest, 125 and 8,000,000 trips": [
            (nest, device, np.ones((n, n)), n) for n in (5, 200)
        ],
        "20 and 200 layers, unrolled": [(network, device, layers(n), x) for n in (20, 200)],
        "260 and 2,600 layers, as a loop": [(network, device, layers(n), x) for n in (260, 2600)],
        "tracing and passes, 1,000 and 10,000 ops": [
            (chain, "reference", x, [np.sin, np.exp] * n) for n in (500, 5000)
        ],
    }
    for name, calls in rows.items():
        small, large = (compile_seconds(*call) for call in calls)
        print(f"{name:42} {small:6.3f} s {large:6.3f} s {large / small:6.1f}x")


if __name__ == "__main__":
    main()
