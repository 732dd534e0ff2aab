"""An NVIDIA driver or GPU that cannot run rlx's kernels is refused, with the way out."""

import pytest

from rlx.errors import DeviceError
from rlx.runtime import registry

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


def test_old_bindings(monkeypatch):
    monkeypatch.setattr(driver.bindings, "__version__", "12.9.4")
    assert not registry.is_available("cuda")
    with pytest.raises(DeviceError, match=r"(?s)cuda-bindings 13 or later, not 12\.9\.4.*install"):
        driver.CudaDriver.count()


def test_a_gpu_that_triton_does_not_support_is_not_the_default(monkeypatch):
    facts = {"COMPUTE_CAPABILITY_MAJOR": 7, "COMPUTE_CAPABILITY_MINOR": 5}
    monkeypatch.setattr(driver.CudaDriver, "count", lambda: 1)
    monkeypatch.setattr(cu, "cuDeviceGet", lambda number: (SUCCESS, number))
    monkeypatch.setattr(driver, "attribute", lambda device, name: facts[name])
    assert "cuda" not in registry.devices()
    with pytest.raises(DeviceError, match=r'(?s)has 7\.5.*backend="xla"'):
        registry._driver("cuda", 0)
    facts["COMPUTE_CAPABILITY_MAJOR"] = 8
    assert registry.devices()[0] == "cuda"
