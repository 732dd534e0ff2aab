"""Random programs, each compiled once and called at many sizes, against forms for one size."""

import contextlib
from unittest import mock

import numpy as np
from fuzz import containers, grids, judge, programs, stacks
from oracle import assert_same, sharing

import rlx
from rlx.api.calls import flexible
from rlx.runtime.gpu import emulator
from rlx.runtime.gpu.device import GpuBuffer
from rlx.trace.core import guards

#: With this least bound, the sizes lie on both sides of one.
BOUND, SIZES = 8, (5, 3, 8, 2, 9, 0, 1)
#: How many times the last bits of the arguments are changed, to see if that changes the outcome.
NUDGES = 3


def generate(random, scale=1):
    if random.random() < 0.5:
        return random.choice([stacks, grids]).generate(random, scale)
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
    compiled, verdict = rlx.jit(function, device=device), "agreed"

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
            want = judge.run(exact, module, inputs)
            if case.smooth and is_ill_conditioned(exact, module, inputs, want):
                verdict = "skipped: ill-conditioned at one size"
            else:
                _assert_alike(got, want)
    return verdict


def is_ill_conditioned(function, module, inputs, want):
    """Whether a rounding error in the arguments already changes the outcome, as in a chaotic map.

    Only random floats can be judged so. Round ones tie, and then any change is a jump.
    """
    (arguments, state), rng = inputs, np.random.default_rng(0)

    def nudged(x):
        is_float = isinstance(x, np.ndarray) and x.dtype.kind == "f"
        return np.nextafter(x, rng.choice([-np.inf, np.inf], x.shape)) if is_float else x

    try:
        for _ in range(NUDGES):
            _assert_alike(judge.run(function, module, (tuple(map(nudged, arguments)), state)), want)
    except AssertionError:
        return True
    return False


def _assert_alike(got, want):
    if isinstance(got, Exception) or isinstance(want, Exception):
        assert type(got) is type(want), f"expected {want!r:.200}, got {got!r:.200}"
    else:
        assert_same(got, want)
        assert sharing(got[:3]) == sharing(want[:3]), "other objects are shared"
