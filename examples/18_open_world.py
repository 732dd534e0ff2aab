"""Lesson 18. Sample a magnet, in code that draws random numbers, shows a bar and writes a file.

None of that has to move out of the compiled function. What rlx cannot compile is a *host call*:
Python makes it as the function runs, once and in order.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from tqdm import trange

import rlx

SIDE, SWEEPS, TEMPERATURE = 24, 60, 2.0


@rlx.host
def show(sweep, spins):
    """Your own code is left to Python only if it is marked so."""
    print(f"sweep {sweep:2}", "".join("#" if spin > 0 else "." for spin in spins[0]))


def sample(spins, path):
    """The Metropolis algorithm, for the Ising model."""
    n, means = len(spins), np.zeros(SWEEPS)
    for sweep in trange(SWEEPS, leave=False):
        for _ in range(n * n):
            i, j = np.random.randint(n), np.random.randint(n)
            around = spins[i - 1, j] + spins[i, j - 1]
            around += spins[(i + 1) % n, j] + spins[i, (j + 1) % n]
            if np.random.rand() < np.exp(-2 * spins[i, j] * around / TEMPERATURE):
                spins[i, j] *= -1
        means[sweep] = spins.mean()
        if sweep % 20 == 0:
            show(sweep, spins)
    np.savetxt(path, means)


def run(title, function, path):
    """What the function writes, from a fixed seed."""
    print(f"\n{title}")
    np.random.seed(0)
    start = time.perf_counter()
    function(np.random.choice([-1, 1], (SIDE, SIDE)), path)
    print(f"{1000 * (time.perf_counter() - start):.0f} ms")
    return np.loadtxt(path)


def main():
    # A draw from `np.random` is native code on a CPU. A GPU would wait for the host each time.
    compiled = rlx.jit(sample, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "means.txt")
        want = run("Plain", sample, path)
        run("Compiled, the first time", compiled, path)
        path.unlink()
        assert np.allclose(run("Compiled", compiled, path), want)
        print("\nThe random numbers were the same, and so is the file.\n")
        for decision in compiled.explain(np.ones((SIDE, SIDE), int), path).decisions:
            if decision.what == "host call":
                print(f"line {decision.lines[0].line}: {decision.why}")


if __name__ == "__main__":
    main()
