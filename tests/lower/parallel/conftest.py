import pytest
from kernels import checks
from lower.cpu import stress

import rlx


@pytest.fixture(params=["cpu", "emulator", "cuda"])
def threaded(request, monkeypatch):
    """A device that shares out even these short loops."""
    if not rlx.is_available(request.param):
        pytest.skip(f"no {request.param} device")
    (stress if request.param == "cpu" else checks).shrink_thresholds(monkeypatch)
    return request.param
