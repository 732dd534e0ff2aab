"""Time plain `for` loops under rlx against the same with the parallelism spelled out.

    python benchmarks/loops.py [--device cuda] [--scale 4] [--alone] [NAME ...]

On the CPU the peers are Numba, serial and with `prange`. On a GPU, where the inputs already are, a
loop over numbers is set against numba-cuda with a thread for each trip, and one with array work in
a trip against its vectorised form in jax. Results are checked against the peers'.
"""

import argparse
import statistics
import time

import jax
import numba
import numpy as np
from loop_programs import PROGRAMS

import rlx

#: The programs whose gradients are timed, in their first array.
DIFFERENTIATED = ("pair_energies", "bilateral_filter")
#: Each timing is the median of as many calls as fit in this time, within these counts.
SECONDS, LEAST_CALLS, MOST_CALLS = 0.5, 3, 20


def whole_loop(trip, trips=range):
    def run(out, a, b, c):
        for i in trips(len(out)):
            trip(i, out, a, b, c)
        return out

    return run


def measure(function, arguments, wait):
    """The time of a warm call, and its result."""
    times = []
    while len(times) <= LEAST_CALLS or (len(times) <= MOST_CALLS and sum(times[1:]) < SECONDS):
        start = time.perf_counter()
        wait(result := function(*arguments))
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), result


def with_rlx(function, arrays, device):
    given = arrays if device == "cpu" else rlx.device_put(arrays, device)
    seconds, result = measure(rlx.jit(function, device=device), given, rlx.block_until_ready)
    return seconds, np.array(result)


def with_numba(program, arrays):
    loop = whole_loop(numba.njit(program.trip), numba.prange)
    for name in ("numba", "prange"):
        compiled = numba.njit(loop, parallel=name == "prange")
        yield name, measure(compiled, [x.copy() for x in arrays], id)


def with_numba_cuda(program, arrays):
    vars(np).setdefault(
        "row_stack", np.vstack
    )  # numba-cuda asks for a name that NumPy 2.5 dropped.
    from numba import cuda

    trip = cuda.jit(program.trip, device=True)

    @cuda.jit
    def kernel(out, a, b, c):
        i = cuda.grid(1)
        if i < len(out):
            trip(i, out, a, b, c)

    given = list(map(cuda.to_device, arrays))
    seconds, _ = measure(
        kernel[-(-len(arrays[0]) // 128), 128], given, lambda _: cuda.synchronize()
    )
    yield "numba-cuda", (seconds, given[0].copy_to_host())


def with_jax(program, arrays):
    with jax.enable_x64(True):
        given = jax.device_put(arrays)
        yield "jax", measure(jax.jit(program.vectorised), given, jax.block_until_ready)


def gradient_cost(program, arrays, device):
    """The time of a gradient over that of the value."""
    loop, length = whole_loop(program.trip), len(arrays[0])

    def loss(a, b, c):
        return (loop(np.zeros(length), a, b, c) ** 2).sum()

    gradient, value = (with_rlx(x, arrays[1:], device)[0] for x in (rlx.grad(loss), loss))
    return gradient / value


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the work")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    options, ratios = parser.parse_args(), {}
    for name in options.names or PROGRAMS:
        program = PROGRAMS[name]
        shape, *inputs = program.make(np.random.default_rng(0), options.scale)
        arrays = [np.zeros(shape), *inputs]
        ours, result = with_rlx(
            whole_loop(program.trip), [x.copy() for x in arrays], options.device
        )
        cells = [f"{name:22}{ours * 1e3:10.3f} ms"]
        on_gpu = with_jax if program.vectorised else with_numba_cuda
        peers = (with_numba if options.device == "cpu" else on_gpu)(program, arrays)
        for peer, (seconds, expected) in () if options.alone else peers:
            np.testing.assert_allclose(result, expected, 1e-8, 1e-10)
            kind = "arrays" if program.vectorised else "numbers"
            ratios.setdefault((peer, kind), []).append(seconds / ours)
            cells.append(f"{seconds / ours:6.2f}x {peer}")
        if name in DIFFERENTIATED:
            cells.append(f"gradient {gradient_cost(program, arrays, options.device):.1f} values")
        print(*cells, sep="  ", flush=True)
    for (peer, kind), each in ratios.items():
        mean = statistics.geometric_mean(each)
        print(f"Loops over {kind}, against {peer}: mean {mean:.2f}x, least {min(each):.2f}x")


if __name__ == "__main__":
    main()
