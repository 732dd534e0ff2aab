"""Time rlx on the CPU against plain NumPy, Numba and hand-written jax.

    python benchmarks/cpu.py [NAME ...]

Every call takes ordinary NumPy arrays and returns them, and every result is checked against
NumPy's. With no names, all kernels run, followed by the costs of calling, compiling and scaling.
"""

import argparse
import contextlib
import copy
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import unittest.mock
import warnings
from typing import NamedTuple

import jax
import numba
import numpy as np
from cpu_kernels import KERNELS, gpt2_decode, sparse_matrix, sparse_product

import rlx
from rlx.runtime.cpu.support import thread_count

#: Each timing is the best of as many calls as fit in this time, and of at least `LEAST_CALLS`.
SECONDS, LEAST_CALLS = 0.2, 3
#: BLAS threads spin for a while after a product, which would slow whatever is timed next.
SETTLING_SECONDS = 0.15


class Timing(NamedTuple):
    first: float
    best: float
    result: np.ndarray


def measure(function, arguments, writes=True):
    """If the function `writes` to its arguments, each call gets new copies of them."""
    times = []
    time.sleep(SETTLING_SECONDS)
    while len(times) <= LEAST_CALLS or sum(times[1:]) < SECONDS:
        given = copy.deepcopy(arguments) if writes else arguments
        start = time.perf_counter()
        result = function(*given)
        times.append(time.perf_counter() - start)
    return Timing(times[0], min(times[1:]), result)


def checked(timing, expected):
    tolerance = 1e-3 if expected.dtype == np.float32 else 1e-8
    np.testing.assert_allclose(timing.result, expected, tolerance, tolerance * abs(expected).max())
    return timing


def through_jax(port):
    compiled = jax.jit(port)

    def call(*arguments):
        with jax.enable_x64(True):
            return np.asarray(compiled(*arguments))

    return call


def on_cpu(function):
    return rlx.jit(function, device="cpu")


def time_kernel(kernel):
    """Timings by the name of what ran the kernel."""
    arguments = kernel.arguments(np.random.default_rng(0))
    trial = copy.deepcopy(arguments)
    expected = kernel.function(*trial)
    writes = not all(map(np.array_equal, *map(jax.tree.leaves, (arguments, trial))))
    functions = {"numpy": kernel.function, "rlx": on_cpu(kernel.function)}
    if kernel.port:
        functions["jax"] = through_jax(kernel.port)
    timings = {name: measure(function, arguments, writes) for name, function in functions.items()}
    # Numba refuses what it cannot compile with exceptions of many types.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        timings["numba"] = measure(numba.njit(kernel.function), arguments, writes)
    return {name: checked(timing, expected) for name, timing in timings.items()}


def compare_kernels(names):
    print(f"{'':22}{'NumPy':>10}{'rlx':>10}   rlx's speed-up over     first call, s")
    print(f"{'':22}{'ms':>10}{'ms':>10}{'NumPy':>9}{'Numba':>8}{'jax':>8}{'rlx':>8}{'Numba':>8}")
    rows = []
    for name in names:
        rows.append(row := time_kernel(KERNELS[name]))
        cells = [f"{row[key].best * 1e3:10.2f}" for key in ("numpy", "rlx")] + [" "]
        for key in ("numpy", "numba", "jax"):
            cells.append(f"{row[key].best / row['rlx'].best:8.2f}" if key in row else f"{'-':>8}")
        for key in ("rlx", "numba"):
            cells.append(f"{row[key].first:8.2f}" if key in row else f"{'-':>8}")
        print(f"{name:22}{''.join(cells)}", flush=True)
    for key in ("numpy", "numba", "jax"):
        if ratios := [row[key].best / row["rlx"].best for row in rows if key in row]:
            mean, least = statistics.geometric_mean(ratios), min(ratios)
            print(
                f"Over {key}, {len(ratios)} kernels: geometric mean {mean:.2f}x, least {least:.2f}x"
            )
    if both := [row for row in rows if "numba" in row]:
        ours, theirs = (statistics.median(row[k].first for row in both) for k in ("rlx", "numba"))
        print(f"Median first call where Numba compiles: rlx {ours:.2f} s, Numba {theirs:.2f} s")


def resident_weights():
    weights = gpt2_decode.arguments(np.random.default_rng(0))
    plain = measure(gpt2_decode.function, weights, writes=False)
    decode = on_cpu(gpt2_decode.function)
    resident = rlx.device_put(weights, "cpu")
    ours = measure(lambda *x: np.asarray(decode(*x)), resident, writes=False)
    checked(ours, plain.result)
    print(f"GPT-2 with device_put weights: {plain.best / ours.best:.2f}x NumPy")


def running_sum(x):
    for i in range(1, x.size):
        x[i] += x[i - 1]
    return x


def scaling():
    for function, arguments in [
        (sparse_product.function, sparse_matrix),
        (running_sum, lambda size: lambda rng: [rng.random(10 * size)]),
    ]:
        times = []
        for size in (10_000, 100_000):
            given = arguments(size)(np.random.default_rng(0))
            expected = function(*copy.deepcopy(given))
            times.append(checked(measure(on_cpu(function), given), expected).best)
        print(f"{function.__name__} at ten times the size: {times[1] / times[0]:.1f}x the time")


def thread_scaling():
    """Larger forms of some kernels, on one thread and on all."""
    rng, threads = np.random.default_rng(0), thread_count()
    shapes = {
        "jacobi": [(1500, 1500)],
        "heat_3d": [(160, 160, 160)],
        "n_body": [(3000, 3)] * 2 + [3000],
    }
    for name, sizes in shapes.items():
        arguments, times = [rng.random(size) for size in sizes], []
        for count in (1, threads):
            with unittest.mock.patch.dict(os.environ, RLX_NUM_THREADS=str(count)):
                times.append(measure(on_cpu(KERNELS[name].function), arguments, writes=False).best)
        print(f"{name} on {threads} threads: {times[0] / times[1]:.1f}x one thread")


def call_overhead():
    def weigh(x, weights):
        return sum(x * weight for weight in weights)

    for count in (1, 150):
        arguments = np.ones(8, np.float32), [np.ones(8, np.float32) for _ in range(count)]
        jitted, times = jax.jit(weigh), []
        for call in (on_cpu(weigh), lambda *x, jitted=jitted: np.asarray(jitted(*x))):
            runs = timeit.repeat(functools.partial(call, *arguments), number=100, repeat=10)
            times.append(min(runs) / 100 * 1e6)
        print(f"A call with {count} small weights: rlx {times[0]:.0f} us, jax {times[1]:.0f} us")


def import_time():
    code = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"
    with tempfile.TemporaryDirectory() as bytecode:  # Installed packages have theirs compiled.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        for module in ("numpy", "rlx"):
            command = [sys.executable, "-c", code.format(module)]
            runs = [float(subprocess.check_output(command, env=environment)) for _ in range(5)]
            print(f"import {module}: {min(runs) * 1e3:.0f} ms")


PARTS = resident_weights, scaling, thread_scaling, call_overhead, import_time


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(KERNELS))
    names = parser.parse_args().names
    os.environ["RLX_CACHE_MB"] = "0"  # First calls must really compile.
    compare_kernels(names or KERNELS)
    if not names:
        for part in PARTS:
            part()


if __name__ == "__main__":
    main()
