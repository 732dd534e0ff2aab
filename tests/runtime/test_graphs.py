"""Compiled graphs run on each GPU as they do on the reference device."""

import numpy as np
import pytest
from oracle import assert_same, rand
from runtime.schedules import GPUS

import rlx
from rlx import ir
from rlx.ir import ops
from rlx.runtime.registry import get_device


@pytest.mark.parametrize("device", GPUS)
def test_kernels_around_an_island_with_a_write(device):
    matrix = np.eye(17) + 1
    type = ir.Type(matrix.dtype, matrix.shape)
    graph = ir.build(lambda a: [ops.eigh.bind(a * a)[0] + 1, a + a], [type])
    program, buffer = get_device(device).compile(graph, {1: 0}), get_device(device).put(matrix)
    result, written = program.run([buffer], resident=False)
    np.testing.assert_allclose(result, np.linalg.eigvalsh(matrix * matrix) + 1, rtol=1e-13)
    assert written is buffer
    np.testing.assert_array_equal(buffer.read(), 2 * matrix)
    report = program.report()
    assert report.host_steps == 1
    assert report.kernels
    assert all(
        kernel.name in report.text and "tl.store" in kernel.source for kernel in report.kernels
    )


def diffuse(u, trips):
    for _ in range(trips):
        u = np.fft.ifft2(np.fft.fft2(u) * 0.5 + 1)
    return u, np.fft.fft(u[:, :1]), np.fft.irfft(u[0])


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_transforms_in_a_loop_on_arrays_that_move(device, dtype):
    """Seventeen is a prime, which takes cuFFT several kernels."""
    compiled, plain = rlx.jit(diffuse), [rand(8, 17, dtype=dtype, seed=i) for i in range(7)]
    results = [compiled(u, np.int64(3)) for u in rlx.device_put(plain, device)]
    assert_same(rlx.tree.map(np.asarray, results), [diffuse(u, 3) for u in plain])
    if device == "cuda":
        u = rlx.device_put(plain[0], device)
        assert rlx.jit(lambda u: np.fft.ifft(u) + 1).explain(u).host_steps == 0
