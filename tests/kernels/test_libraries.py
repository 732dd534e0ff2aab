"""Transforms, solves and convolutions reach NVIDIA's libraries, and give NumPy's answers."""

import numpy as np
import pytest
import scipy.linalg
from numpy.lib.stride_tricks import sliding_window_view
from oracle import rand
from runtime.schedules import GPUS

import rlx
from rlx.ir.types import BFLOAT16
from rlx.lower.gpu.libraries import convolutions

pytestmark = pytest.mark.parametrize("device", GPUS[:2])
fft = np.fft


def assert_close(got, want, ulps=200):
    for x, y in zip(rlx.tree.leaves(got), rlx.tree.leaves(want), strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        error = 2e-2 if x.dtype.itemsize == 2 else ulps * np.finfo(x.dtype).eps
        x, y = (z.astype(np.complex128) for z in (x, y))
        np.testing.assert_allclose(x, y, rtol=0, atol=error * np.abs(y).max())


def routines(device, function, *arguments, ulps=200, **options):
    """Checks the results, and returns the calls of libraries."""
    compiled = rlx.jit(function, device=device, **options)
    want = rlx.jit(function, device="reference")(*arguments)
    on_device = rlx.device_put(arguments, device)
    assert_close(rlx.tree.map(np.asarray, compiled(*on_device)), want, ulps)
    np.testing.assert_equal(rlx.tree.map(np.asarray, on_device), arguments)
    report = compiled.explain(*arguments)
    assert not report.islands
    return [x.source for x in report.kernels if x.name.startswith("cu") and x.name != "cublas"]


TRANSFORMS = {
    "rfft": (lambda x, z: fft.rfft(x), 1),
    "rfft down": (lambda x, z: fft.rfft(x, 9, axis=0)[1:], 1),
    "rfft2": (lambda x, z: fft.rfft2(x, norm="ortho"), 1),
    "rfftn": (lambda x, z: fft.rfftn(x), 1),
    "irfft": (lambda x, z: fft.irfft(z), 1),
    "irfft cut": (lambda x, z: fft.irfft(z, 7, axis=1), 1),
    "irfft2": (lambda x, z: fft.irfft2(z, (16, 32), norm="forward"), 1),
    "irfftn": (lambda x, z: fft.irfftn(z), 1),
    "irfftn turned": (lambda x, z: fft.irfftn(z, axes=(2, 0)), 1),
    "fftn": (lambda x, z: fft.fftn(z), 1),
    "ifft2": (lambda x, z: fft.ifft2(z, axes=(0, 2), norm="ortho"), 1),
    "twice": (lambda x, z: fft.fft(fft.fft(z)), 2),
    "and back": (lambda x, z: fft.irfft2(fft.rfft2(x)), 2),
    "hermitian": (lambda x, z: (fft.hfft(z), fft.ihfft(x)), 2),
    "gradient": (rlx.grad(lambda x, z: (fft.irfft2(fft.rfft2(x) ** 2) ** 2).sum()), 6),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(device, name, dtype):
    """The spectra are not symmetric, as cuFFT's real transforms take for granted."""
    function, count = TRANSFORMS[name]
    x, z = rand(4, 6, 16, dtype=dtype), rand(4, 8, 17, dtype=np.result_type(dtype, 1j))
    assert len(routines(device, function, x, z)) == count


def solves(a, b):
    lower = np.linalg.cholesky(a @ a.conj().mT)
    return lower, np.linalg.solve(a, b), np.linalg.solve(a.mT, b[..., :1]), np.linalg.det(a / 9)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("shape", [(20, 20), (3, 2, 17, 17), (2, 260, 260)])
def test_solves(device, shape, dtype):
    """The large elements lie off the diagonal, so that rows must be swapped."""
    if device == "emulator" and shape[-1] > 100:
        pytest.skip("only a GPU takes large matrices differently")
    a = rand(*shape, dtype=dtype) / shape[-1] + 9 * np.roll(np.eye(shape[-1]), 3, 0)
    assert routines(device, solves, a, rand(*shape[:-1], 3, dtype=dtype), ulps=5000)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_triangles_are_read_where_they_lie(device, dtype, lower):
    def function(a, b):
        options = dict(lower=lower, check_finite=False)
        plain = scipy.linalg.solve_triangular(a, b, **options)
        return plain, scipy.linalg.solve_triangular(a.T, b, unit_diagonal=True, **options)

    a, b = rand(20, 20, dtype=dtype) / 9 + 2 * np.eye(20, dtype=dtype), rand(20, 3, dtype=dtype)
    assert ["unit=True" in x for x in routines(device, function, a, b)] == [False, True]


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("function", [np.linalg.cholesky, np.linalg.inv])
def test_a_matrix_that_has_no_factors(device, function, batch):
    a = np.tile(np.eye(20), (*batch, 1, 1))
    a.reshape(-1, 20, 20)[-1, 7, 7] = 0
    with pytest.raises(np.linalg.LinAlgError):
        rlx.jit(lambda a: function(a), device=device)(a)


def test_solves_in_a_loop_that_the_gpu_ends(device):
    def inverse_iteration(a, x):
        while np.abs(x).max() > 1e-3:
            x = np.linalg.solve(a + x[0], x) + np.linalg.cholesky(a + x[0])[-1] * x[1]
        return x

    for order in (20,) if device == "emulator" else (20, 600):
        a, x = 30 * np.eye(order), np.full(order, 0.01)
        assert routines(device, inverse_iteration, a, x)


def channels_last(x, w):
    windows = sliding_window_view(x, w.shape[:2], axis=(1, 2))[:, 1::2]
    return np.einsum("nhwcij,ijco->nhwo", windows, w)


def line(x, w):
    return np.tensordot(sliding_window_view(x, len(w), axis=1), w, ((3, 2), (0, 1)))


def volume(x, w):
    return np.einsum("cdhwijk,ocijk->odhw", sliding_window_view(x, (2, 2, 3), axis=(1, 2, 3)), w)


CONVOLUTIONS = {
    "padded": (lambda x, w: rlx.nn.conv2d(x, w, padding=1), (2, 3, 6, 5), (8, 3, 3, 3)),
    "strided": (
        lambda x, w: rlx.nn.conv2d(x, w, None, (2, 1), 0, (1, 2)),
        (8, 10, 9),
        (9, 8, 3, 2),
    ),
    "padded and strided": (
        lambda x, w: rlx.nn.conv2d(x, w, None, 2, (1, 2)),
        (2, 8, 8, 9),
        (8, 8, 3, 3),
    ),
    "padded widely": (lambda x, w: rlx.nn.conv2d(x, w, padding=(3, 0)), (2, 8, 5, 5), (8, 8, 2, 2)),
    "grouped": (lambda x, w: rlx.nn.conv2d(x, w, groups=2), (2, 4, 6, 6), (16, 2, 2, 2)),
    "channels last": (channels_last, (2, 9, 6, 8), (3, 2, 8, 8)),
    "line": (line, (3, 12, 4), (3, 4, 8)),
    "volume": (volume, (2, 4, 5, 6), (8, 2, 2, 2, 3)),
}


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32, np.float64])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_and_their_gradients(device, name, dtype, monkeypatch):
    monkeypatch.setattr(convolutions, "MIN_WORK", 1)
    layer, *shapes = CONVOLUTIONS[name]

    def function(x, w):
        y, pull = rlx.vjp(layer, x, w)
        return y, pull(np.sin(y))

    calls = routines(device, function, *(rand(*shape, dtype=dtype) / 4 for shape in shapes))
    assert sorted(x.split("wanted=")[1][:5] for x in calls) == ["filte", "image", "respo"]
