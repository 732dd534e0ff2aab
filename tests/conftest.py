import pytest

from rlx.runtime.registry import is_available

DEVICES = ["reference", "cpu", "emulator", "cuda"]


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device in turn, skipping those that this machine lacks."""
    if not is_available(request.param):
        pytest.skip(f"no {request.param} device")
    return request.param
