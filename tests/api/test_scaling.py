"""Sharded arrays, on several CPU devices and in several processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import rlx

PROGRAMS = Path(__file__).with_name("sharded_programs.py")


def run_together(*commands):
    paths = os.pathsep.join(map(str, PROGRAMS.parents[1:3]))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": paths}
    processes = [
        subprocess.Popen([sys.executable, PROGRAMS, *x], env=environment) for x in commands
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.kill()


def test_four_devices():
    run_together(["four_devices"])


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run_together(*(["one_of_two_processes", address, number] for number in "01"))


def test_a_sharding_of_one_device():
    x = rlx.device_put(np.arange(3), jax.sharding.make_single_device_sharding(jax.devices()[0]))
    assert (x * 2**40).tolist() == [0, 2**40, 2**41]


def test_what_is_no_sharding_is_refused():
    with pytest.raises(rlx.DeviceError, match="NamedSharding"):
        rlx.device_put(np.ones(2), jax.sharding.PartitionSpec())
