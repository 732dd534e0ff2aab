"""Devices are found by name, and an absent one says what to install."""

import subprocess
import sys
import tomllib
from importlib.metadata import metadata
from pathlib import Path

import pytest

from rlx.errors import DeviceError
from rlx.runtime import registry
from rlx.runtime.registry import devices, get_device, is_available


@pytest.mark.parametrize("name", devices())
def test_equal_names_give_one_device(name):
    assert get_device(name) is get_device(name if ":" in name else f"{name}:0")
    assert get_device(name).name == name


def test_the_default_is_the_environments_else_the_best(monkeypatch):
    monkeypatch.setenv("RLX_DEVICE", "reference")
    assert get_device().name == "reference"
    monkeypatch.delenv("RLX_DEVICE")
    assert get_device().name == devices()[0] not in ("emulator", "reference")


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cpu:1", 0.5])
def test_an_unknown_name_lists_the_known_ones(name):
    assert not is_available(name)
    with pytest.raises(DeviceError, match=r"(?s)no device called.*'cuda', 'rocm'"):
        get_device(name)


def test_an_unknown_backend():
    with pytest.raises(DeviceError, match=r"(?s)no backend 'triton'.*'xla'"):
        get_device("cpu", "triton")


@pytest.mark.parametrize("name", ["cuda:99", "rocm:99", "tpu", "metal"])
def test_an_absent_device_says_what_is_missing(name):
    if is_available(name):
        pytest.skip(f"{name} is present")
    with pytest.raises(DeviceError, match=r"[Ii]nstall|the last one is"):
        get_device(name)


def test_nothing_heavy_loads_until_a_device_needs_it():
    program = """
import sys, rlx, rlx.runtime.registry as registry
assert not {"jax", "triton", "cuda", "hip"} & set(sys.modules)
registry.is_available("cuda"), registry.is_available("cpu")
assert not {"jax", "triton", "torch"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_device_that_needs_triton_says_that_it_is_linux_only(monkeypatch):
    monkeypatch.setitem(registry.MODULES, "rocm", ["a_module_that_is_absent"])
    with pytest.raises(DeviceError, match="Linux only"):
        get_device("rocm:7")


@pytest.mark.parametrize("gpu", ["cuda", "rocm"])
def test_the_extra_of_a_gpu_brings_the_plugin_that_xla_needs(gpu):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    needs = project["project"]["optional-dependencies"][gpu]
    (plugin,) = (need[4 : need.index("]")] for need in needs if need.startswith("jax["))
    assert plugin.startswith(gpu) and plugin in metadata("jax").get_all("Provides-Extra")
