"""Kernels stay loaded while something uses them, and no longer."""

import pytest

from rlx.kernels.binary import SM_90
from rlx.lower.gpu.schedule import Kernel
from rlx.runtime.gpu import modules


@pytest.fixture
def loaded(monkeypatch):
    monkeypatch.setattr(modules, "compile_kernels", lambda kernels, _: {x: x.name for x in kernels})
    return []


def test_equal_kernels_share_a_module_until_the_last_user_goes(loaded):
    def load(name):
        loaded.append(name)
        return modules.Function(name, None, 32, 0, False)

    table = modules.Modules(SM_90, load, loaded.remove)
    first = table.load([Kernel(name, "", ()) for name in "aab"])
    second = table.load([Kernel(name, "", ()) for name in "bc"])
    assert loaded == ["a", "b", "c"]
    del first
    table.load([])
    assert loaded == [x.module for x in second] == ["b", "c"]
