"""What a form with run-time lengths costs, against one that is compiled for the very size.

python benchmarks/sizes.py [--device cuda] [--scale 16] [NAME ...]

Each program is called at a size a little over half of its form's bound, where padding is worst.
"""

import argparse
import math
import statistics
import time

import numpy as np
from size_programs import PROGRAMS, SQUARE

import rlx

SECONDS, LEAST_CALLS = 0.3, 5
random = np.random.default_rng(0)


def ratio(function, n, *shapes, device):
    def arguments(n):
        arrays = [random.random([size or n for size in shape]) for shape in shapes]
        return arrays if device == "cpu" else rlx.device_put(arrays, device)

    exact, flexible = (rlx.jit(function, device=device) for _ in range(2))
    for earlier in (n + 1, n + 2):
        flexible(*arguments(earlier))
    given, times, compiled = arguments(n), ([], []), flexible.compilations
    other = arguments(n + 1)
    np.testing.assert_allclose(*(f(*(x.copy() for x in given)) for f in (flexible, exact)), 1e-6)
    # After some thirty calls, a size would get a form of its own.
    while len(times[0]) < LEAST_CALLS or (sum(times[0]) < SECONDS and len(times[0]) < 25):
        rlx.block_until_ready(flexible(*other))  # So that the length is a new one each time.
        for form, own in zip((exact, flexible), times):
            start = time.perf_counter()
            rlx.block_until_ready(form(*given))
            own.append(time.perf_counter() - start)
    fixed, loose = map(statistics.median, times)
    return fixed, loose / fixed, flexible.compilations > compiled


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=int, default=1, help="a power of four, for the elements")
    options = parser.parse_args()
    for name in options.names or PROGRAMS:
        function, n, *shapes = PROGRAMS[name]
        n *= math.isqrt(options.scale) if name in SQUARE else options.scale
        seconds, cost, recompiles = ratio(function, n, *shapes, device=options.device)
        note = "  (compiled for each size)" * recompiles
        print(f"{name:20}{seconds * 1e3:9.3f} ms {cost:6.2f} times as long{note}", flush=True)


if __name__ == "__main__":
    main()
