"""An NVIDIA driver or GPU that cannot run rlx's kernels is refused, with the way out."""

from unittest import mock

import pytest

from rlx.errors import DeviceError

cu = pytest.importorskip("cuda.bindings.driver")
driver = pytest.importorskip("rlx.runtime.gpu.cuda.driver")
SUCCESS = cu.CUresult.CUDA_SUCCESS


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (SUCCESS, "needs a driver for CUDA 13"),
        (cu.CUresult.CUDA_ERROR_NO_DEVICE, "(?s)found no GPU.*nvidia-smi"),
        (cu.CUresult.CUDA_ERROR_NOT_INITIALIZED, "before it was forked"),
    ],
)
def test_a_driver_that_will_not_do(monkeypatch, status, message):
    monkeypatch.setattr(cu, "cuInit", lambda flags: (status,))
    monkeypatch.setattr(cu, "cuDriverGetVersion", lambda: (SUCCESS, 12020))
    with pytest.raises(DeviceError, match=message):
        driver.CudaDriver.count()


def test_a_gpu_that_triton_does_not_support(monkeypatch):
    facts = {"COMPUTE_CAPABILITY_MAJOR": 7, "COMPUTE_CAPABILITY_MINOR": 5}
    monkeypatch.setattr(driver, "Context", lambda number: mock.Mock(attribute=facts.get))
    with pytest.raises(DeviceError, match=r'(?s)has 7\.5.*backend="xla"'):
        driver.CudaDriver(0)
