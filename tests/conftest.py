import gc
import os
import tempfile

import pytest
from arena_check import check_every_schedule
from oracle import verify_every_graph

from rlx.runtime.registry import get_device, is_available

DEVICES = ["reference", "cpu", "emulator", "cuda"]

# The tests, and the processes that they start, stay out of the user's disk cache.
_CACHE = tempfile.TemporaryDirectory(prefix="rlx-tests-")
os.environ["RLX_CACHE_DIR"] = _CACHE.name
os.environ.pop("RLX_CACHE_MB", None)

verify_every_graph()
check_every_schedule(pytest.MonkeyPatch())


def pytest_addoption(parser):
    parser.addoption("--backend", choices=["native", "xla"], help="for all that runs on the CPU")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "native: checks how the CPU's default backend runs a program"
    )


@pytest.fixture(autouse=True)
def chosen_backend(request):
    if backend := request.config.getoption("backend"):
        get_device("cpu").__init__(None if request.node.get_closest_marker("native") else backend)


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """What earlier files have left alive is hidden from the garbage collector, to save its time."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    """Triton reports as leaks any of its objects that are still frozen at exit."""
    gc.unfreeze()


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device in turn, skipping those that this machine lacks."""
    if not is_available(request.param):
        pytest.skip(f"no {request.param} device")
    return request.param


@pytest.fixture
def reference_by_default(monkeypatch, tmp_path):
    """Calls that name no device run on the reference one, and files go to an empty folder."""
    monkeypatch.setenv("RLX_DEVICE", "reference")
    monkeypatch.chdir(tmp_path)
