"""Whether time follows a length that the data decides, rather than its bound.

python benchmarks/growth.py [--device cuda]

Each program runs at two lengths, one ten times the other, on arguments of the same shapes.
"""

import argparse
import timeit

import numpy as np

import rlx

random = np.random.default_rng(0)
ROWS = 100_000


def selected_product(x, w, share):
    return np.tanh(x[x[:, 0] < share] @ w).sum(0)


def class_means(x, labels):
    return np.array([x[labels == label].mean() for label in np.unique(labels)])


def shrinking(z, share):
    z, total = z[z < share], 0.0
    while len(z):
        z = z * 0.97 - 0.001 * share
        z = z[z > 0]
        total += np.sin(z).sum()
    return total


def appended_array(x, count):
    path = x[:1]
    while len(path) < count:
        path = np.append(path, path[-1] / 2 + x[len(path)])
    return path


def appended_list(x, count):
    path = [x[0]]
    while len(path) < count:
        path.append(path[-1] / 2 + x[len(path)])
    return np.array(path)


#: For each program, its arguments for a length from 0 to 1.
PROGRAMS = {
    selected_product: lambda n: [random.random((ROWS, 64)), random.random((64, 1024)) / 32, n],
    class_means: lambda n: [random.random(ROWS), random.integers(0, int(500 * n), ROWS)],
    shrinking: lambda n: [random.random(20 * ROWS), n],
    appended_array: lambda n: [random.random(ROWS), int(30_000 * n)],
    appended_list: lambda n: [random.random(ROWS), int(30_000 * n)],
}


def seconds(function, arguments):
    return min(timeit.repeat(lambda: rlx.block_until_ready(function(*arguments)), number=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    for function, make in PROGRAMS.items():
        compiled, times = rlx.jit(function, device=device), []
        for length in (1, 0.1):  # The long one sets the bound.
            given = [np.asarray(x) for x in make(length)]
            placed = given if device == "cpu" else rlx.device_put(given, device)
            np.testing.assert_allclose(compiled(*placed), function(*given))
            times.append((seconds(compiled, placed), seconds(function, given)))
        (long, plain), (short, _) = times
        print(
            f"{function.__name__:18}{long / short:6.1f} times as long at ten times the length,"
            f" and {plain / long:.2f} times NumPy's speed"
        )


if __name__ == "__main__":
    main()
