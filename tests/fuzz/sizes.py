"""Random programs, each compiled once and called at many sizes, against forms for one size."""

import contextlib
from unittest import mock

import numpy as np
from fuzz import containers, judge, programs
from oracle import assert_same

import rlx
from rlx.api.calls import flexible
from rlx.runtime.gpu import emulator
from rlx.runtime.gpu.device import GpuBuffer
from rlx.trace.core import guards

#: With this least bound, the sizes lie on both sides of one.
BOUND, SIZES = 8, (5, 3, 8, 2, 9, 0, 1)


def generate(random, scale=1):
    if random.random() < 0.25:
        return containers.generate(random, scale)
    return programs.generate(random, random.random() < 0.2, random.choice(judge.LENGTHS) * scale)


@contextlib.contextmanager
def small_bounds():
    """Bounds that small arrays outgrow, and padding that shows if it is used, or is not there."""

    def poisoned(x, shape):
        padded = np.full(shape, np.nan if x.dtype.kind in "fc" else 77).astype(x.dtype)
        padded[tuple(map(slice, x.shape))] = x
        return padded

    def noting(buffer, device, type, size, address):
        initialise(buffer, device, type, size, address)
        sizes[address] = type.nbytes

    def snug(address, nbytes, writable):
        return region(address, min(nbytes, sizes.get(address, nbytes)), writable)

    sizes, initialise, region = {}, GpuBuffer.__init__, emulator.Region
    with (
        mock.patch.object(GpuBuffer, "__init__", noting),
        mock.patch.object(emulator, "Region", snug),
        mock.patch.object(guards, "LEAST_BOUND", BOUND),
        mock.patch.object(flexible, "_padded_copy", poisoned),
    ):
        yield


@small_bounds()
def compare(case, module, device):
    function = rlx.grad(module["f"], argnums=(0, 1, 2)) if case.smooth else module["f"]
    compiled = rlx.jit(function, device=device)

    def exact(*args):
        return rlx.jit(function, device="reference")(*args)

    for call, size in enumerate(SIZES):
        inputs = case._replace(size=size).inputs(call)
        try:
            got = judge.run(compiled, module, inputs)
        except rlx.Error as refusal:
            judge.run(exact, module, inputs)
            raise AssertionError(f"size {size} alone is not refused") from refusal
        want = judge.run(exact if case.smooth else function, module, inputs)
        try:
            _assert_alike(got, want)
        except AssertionError:  # NumPy leaves some things open, and the other kinds judge those.
            _assert_alike(got, judge.run(exact, module, inputs))
    return "agreed"


def _assert_alike(got, want):
    if isinstance(got, Exception) or isinstance(want, Exception):
        assert type(got) is type(want), f"expected {want!r:.200}, got {got!r:.200}"
    else:
        assert_same(got, want)
