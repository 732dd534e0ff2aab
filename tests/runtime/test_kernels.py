"""The emulator computes what a GPU does, and catches what a GPU would let pass."""

import math

import numpy as np
import pytest
from runtime.schedules import GPUS, apply, launch, slot

from rlx.errors import DeviceError
from rlx.ir.types import BFLOAT16, DTYPES

pytest.importorskip("triton")
on_gpus = pytest.mark.parametrize("device", GPUS)
X = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)
TILE = "r = tl.arange(0, 16)\ni = r[:, None] * 16 + r[None, :]\nv = tl.load(x + i)\n"
HELPERS = """
@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

@triton.jit
def first_least(a, i, b, j):
    take = (a < b) | ((a == b) & (i < j))
    return tl.where(take, a, b), tl.where(take, i, j)

@triton.jit
def last_positive(a, b):
    return tl.where(b > 0, b, a)
"""


def tile(device, expression, like, x=X):
    place = {0: "y", 1: "y + r", 2: "y + i"}[like.ndim]
    return apply(device, f"{TILE}tl.store({place}, {expression})", x, like, helpers=HELPERS)


@on_gpus
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.kind != "c"], ids=str)
def test_every_dtype_is_copied(device, dtype):
    x = (abs(X) * 3).astype(int).astype(dtype)
    assert tile(device, "v", x, x).tobytes() == x.tobytes()


@on_gpus
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("tl.sum(v, 1)", X.sum(1)),
        ("v.max(0)", X.max(0)),
        ("tl.cumsum(v, 1)", X.cumsum(1)),
        ("tl.sort(v, 1)", np.sort(X)),
        ("tl.sort(v, 1, descending=True)", np.sort(X)[:, ::-1]),
        ("tl.dot(v, v, input_precision='ieee')", X @ X),
        ("tl.reduce(v, 0, larger)", X.max(0)),
        ("tl.reduce(v, None, larger)", X.max()),
        ("v - tl.reduce(v, 1, larger, keep_dims=True)", X - X.max(1, keepdims=True)),
        ("tl.reduce((v, i), 1, first_least)[1] % 16", X.argmin(1)),
        ("tl.associative_scan(v, 0, larger)", np.maximum.accumulate(X)),
        (
            "tl.associative_scan(r % 3 * r, 0, last_positive)",
            np.r_[0, 1, 4, 4, 4, 10, 10, 7, 16, 16, 10, 22, 22, 13, 28, 28],
        ),
        ("tl.maximum(tl.sqrt(v), 0.0)", np.sqrt(X.clip(0))),
        ("tl.div_rn(v, 3.0) + tl.sqrt_rn(v * v)", X / 3 + abs(X)),
        (
            "libdevice.fmod(v, 0.5) + libdevice.atan2(v, v * v)",
            np.fmod(X, 0.5) + np.atan2(X, X * X),
        ),
        ("libdevice.lgamma(v.to(tl.float64))", np.vectorize(math.lgamma)(X)),
        ("libdevice.erfc(tl.load(x))", np.float32(math.erfc(X[0, 0]))),
        ("libdevice.signbit(v) != 0", X < 0),
        ("tl.sum(r * 0 + 2**30 + 1, 0)", np.int32(16)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_block_operations(device, expression, expected):
    np.testing.assert_allclose(tile(device, expression, expected), expected, rtol=1e-5, atol=1e-5)


@on_gpus
def test_bfloat16_rounds_to_nearest_and_multiplies(device):
    half = X.astype(BFLOAT16)
    wide = half.astype(np.float32)
    assert tile(device, "v.to(tl.bfloat16)", half).tobytes() == half.tobytes()
    assert tile(device, "-(v + v)", half, half).tobytes() == (-2 * wide).astype(BFLOAT16).tobytes()
    np.testing.assert_array_equal(tile(device, "(v < 0).to(tl.float32)", X, half), wide < 0)
    np.testing.assert_allclose(tile(device, "tl.dot(v, v)", X, half), wide @ wide, atol=1e-5)


@on_gpus
def test_loops_have_run_time_bounds_and_typed_indices(device):
    body = """
        total = tl.full((), 0, tl.int64)
        for i in range(tl.load(x)):
            for j in tl.range(1, 3):
                total += i.to(tl.int64) * j
        tl.store(y, total)
    """
    assert apply(device, body, np.array(5, np.int32), np.int64(0)) == 30


@on_gpus
def test_atomics(device):
    body = """
        r = tl.arange(0, 4)
        tl.store(y + r, 0.0)
        tl.debug_barrier()
        tl.atomic_add(y + r % 2, tl.load(x + r))
        tl.atomic_max(y + 2 + r * 0, tl.load(x + r), mask=r < 3)
    """
    x = np.float32([1, 2, 3, 4])
    np.testing.assert_array_equal(apply(device, body, x, x), [4, 6, 3, 0])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tl.load(x + tl.arange(0, 4))", "read element 3 of its pointer 0"),
        ("tl.store(y - 1, 0.0)", "write element -1 of its pointer 1"),
        ("tl.store(x, 0.0)", "write element 0 of its pointer 0"),
        ("tl.atomic_add(y + 3, 1.0)", "write element 3 of its pointer 1"),
    ],
)
def test_the_emulator_catches_stray_accesses(body, message):
    with pytest.raises(DeviceError, match=message):
        apply("emulator", body, X[0, :3], X[0, :3])


def test_the_emulator_poisons_what_is_undefined():
    body = "r = tl.arange(0, 2)\ntl.store(y + r, tl.load(x + r, r < 1))"
    np.testing.assert_array_equal(
        apply("emulator", body, X[0, :1], X[0, :3]), [X[0, 0], np.nan, np.nan]
    )


def test_kernels_compile_for_both_makers_after_the_emulator_ran():
    from rlx.kernels.binary import GFX942, SM_90, compile_kernels

    tile("emulator", "tl.sum(v, 1)", X[0])
    slots = {"x": slot("input", 0, BFLOAT16, 16, 16), "y": slot("output", 0, np.float32, 16)}
    bodies = [
        f"{TILE}tl.store(y + r, tl.sum({f}(tl.dot(v, v)), 1))" for f in ("libdevice.tanh", "")
    ]
    kernels = [launch(body, **slots).kernel for body in bodies * 2]
    for target in (SM_90, GFX942):
        binaries = compile_kernels(kernels, target)
        assert [x.image[:4] for x in binaries.values()] == [b"\x7fELF"] * 2
        assert binaries[kernels[0]].threads == 4 * target.warp_size
