"""Whether memory stays flat over many calls, and over many shapes. It reads Linux's /proc.

PYTHONPATH=tests python -m guarantees.soak DEVICE [--calls 100000] [--shapes 1000]
"""

import argparse
import gc
import mmap
import sys
import warnings
from pathlib import Path

import numpy as np

import rlx
from rlx.runtime.registry import get_device

#: How far each figure may grow in the second half of a run. The first half fills the caches, but
#: for those of small things, in jax and rlx, which have room for thousands of shapes.
ALLOWED = {"shapes": {"host MiB": 32, "device MiB": 4}}
ALLOWED["calls"] = {"host MiB": 2, "device MiB": 4, "Python blocks": 10_000}


def measure(device):
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    figures = {"host MiB": pages * mmap.PAGESIZE >> 20, "Python blocks": sys.getallocatedblocks()}
    if device.startswith("cuda"):
        from cuda.bindings import driver as cu

        with get_device(device).driver:
            _, free, total = cu.cuMemGetInfo()
        figures["device MiB"] = (total - free) >> 20
    return figures


def is_flat(name, count, step, device):
    history = []
    for quarter in np.array_split(np.arange(count), 4):
        for number in quarter.tolist():
            step(number)
        history.append(measure(device))
        print(f"{quarter[-1] + 1:>7} {name}: {history[-1]}", flush=True)
    half, end = history[1], history[3]
    return all(end[key] - half[key] <= most for key, most in ALLOWED[name].items() if key in end)


def update(state, x, i, rate):
    state[i] += rate
    while x.max() > 2:
        x = x / 2
    return x * state[i]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--shapes", type=int, default=1000)
    options = parser.parse_args()
    device = options.device
    warnings.filterwarnings("ignore", ".* has been compiled")
    compiled, scaled = (rlx.jit(f, device=device) for f in (update, lambda x: x / len(x)))
    states, kept = [np.zeros(8), rlx.device_put(np.zeros(8), device)], {}

    def call(number):
        # Results are kept for a while, so that addresses vary, and some calls fail.
        state, x = states[number % 2], np.full(16, 3.0)
        if number % 100:
            kept[number % 37] = compiled(state, x, np.int64(number % 8), 1 / (number + 1))
        else:
            try:
                compiled(state, x, np.int64(8), 0.5)
            except IndexError:
                return
            raise AssertionError("The index was out of bounds.")

    def shape(number):
        assert abs(scaled(np.ones(number + 1)).sum() - 1) < 1e-9

    runs = [("calls", options.calls, call), ("shapes", options.shapes, shape)]
    if not all([is_flat(*run, device) for run in runs if run[1]]):
        sys.exit("Memory grew.")


if __name__ == "__main__":
    main()
