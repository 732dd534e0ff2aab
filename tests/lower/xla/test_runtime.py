import gc

import jax
import numpy as np
import pytest
from ir.samples import SAMPLES

import rlx
from rlx import ir
from rlx.errors import DeviceError
from rlx.ir import Type
from rlx.ir.types import BFLOAT16, FLOAT64
from rlx.lower.xla import to_jax
from rlx.runtime.cpu.through_xla import pool
from rlx.runtime.registry import get_device
from rlx.runtime.xla import XlaDevice, memory

SMALL, LARGE = 8, memory.LARGE_BYTES
sizes = pytest.mark.parametrize("size", [SMALL, LARGE])


@pytest.fixture
def cpu():
    pool().clear()
    return get_device("cpu", "xla")


def compile_for(device, function, *arrays, writes=()):
    graph = ir.build(function, [Type(x.dtype, x.shape) for x in arrays])
    return device.compile(graph, dict(writes))


@sizes
@pytest.mark.parametrize("dtype", [FLOAT64, BFLOAT16])
def test_results_are_writable_and_share_nothing(cpu, size, dtype):
    x, ones = np.ones(size, dtype), ir.constant(np.ones(size, dtype))
    executable = compile_for(cpu, lambda x: [x, x, x * x, x * x, ones, ones], x)
    for _ in range(2):
        results = executable.run([x], resident=False)
        for result in results:
            assert result.dtype == dtype and (result == 1).all()
            result[:] = 7
        assert (x == 1).all()


def test_memory_is_reused_only_after_the_last_view_goes(cpu):
    x = np.ones(LARGE)
    executable = compile_for(cpu, lambda x: [x + 1], x)
    tail = executable.run([x], resident=False)[0][1:]
    for _ in range(3):
        executable.run([x * 5], resident=False)
    assert (tail == 2).all()
    before = pool().nbytes
    del tail
    gc.collect()
    assert pool().nbytes == before + x.nbytes


def test_results_take_over_pooled_memory(cpu):
    executable = compile_for(cpu, lambda: [ir.ops.iota(size=LARGE)])
    first = executable.run([], resident=False)[0].ctypes.data
    assert pool().nbytes == 8 * LARGE
    (result,) = executable.run([], resident=False)
    assert result.ctypes.data == first and pool().nbytes == 0


def test_the_pool_is_bounded(cpu, monkeypatch):
    monkeypatch.setattr(memory, "POOL_BYTES", 4 * LARGE)
    for extra in range(10):
        pool().give(pool().take(Type(np.dtype(np.uint8), (LARGE + extra,))))
        assert 0 < pool().nbytes <= 4 * LARGE
    rlx.clear_caches()
    assert pool().nbytes == 0


@sizes
@pytest.mark.parametrize("resident", [False, True])
def test_operands_may_have_any_layout(cpu, size, resident):
    base = np.arange(2.0 * size + 8)
    executable = compile_for(cpu, lambda x: [x * 2], base[:size])
    views = [base[start : start + size] for start in range(8)]
    for x in (*views, base[::-2][:size], np.broadcast_to(3.0, size)):
        expected = x * 2
        (result,) = executable.run([x], resident=resident)
        base += 1
        np.testing.assert_array_equal(result.read() if resident else result, expected)


@sizes
def test_buffers_are_written_and_numpy_operands_are_not(cpu, size):
    a, b = np.zeros(size), np.ones(size)
    executable = compile_for(cpu, lambda a, b: [a - b, a + 5, b + 2], a, b, writes={1: 1, 2: 0})
    buffer = cpu.put(a)
    for version in (1, 2):
        _, new_b, new_a = executable.run([buffer, b], resident=False)
        assert new_a is buffer and buffer.version == version
    assert (buffer.read() == 3).all() and (new_b == 8).all()
    assert (a == 0).all() and (b == 1).all()


def test_jax_settings_are_left_alone(cpu):
    x = np.arange(3.0)
    assert compile_for(cpu, lambda x: [-x], x).run([x], resident=False)[0].dtype == FLOAT64
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("name", ["no_unsafe_algebra-f64", "narrowing_rounds-f32"])
def test_barriers_keep_the_contract_inside_a_jax_program(name):
    sample = SAMPLES[name]
    with jax.enable_x64(True):
        sample.check(jax.jit(to_jax(sample.graph))(*sample.arguments))


def test_an_absent_platform_says_what_to_install():
    with pytest.raises(DeviceError, match=r"pip install \S+metal"):
        XlaDevice("metal")


@pytest.mark.parametrize("platform", ["tpu", "metal"])
def test_a_missing_dtype_is_refused(platform):
    cpu = XlaDevice("cpu")
    cpu.name = cpu.platform = platform
    with pytest.raises(DeviceError, match="has no float64"):
        cpu.put(np.zeros(3))
    with pytest.raises(DeviceError, match="has no float64"):
        compile_for(cpu, lambda x: [ir.astype(x, FLOAT64) < 0], np.zeros(3, np.float32))


def test_arrays_and_buffers_mix(cpu):
    arrays = [np.full(shape, i, FLOAT64).T for i, shape in enumerate([(), (2, 3), (0,), (4,), ()])]
    arrays[1][0, 1] = 9
    executable = compile_for(cpu, lambda *values: [-x for x in values], *arrays)
    results = executable.run([*arrays[:3], *map(cpu.put, arrays[3:])], resident=True)
    for result, x in zip(results, arrays):
        np.testing.assert_array_equal(result.read(), -x)


def test_a_recycled_buffer_has_its_new_contents(cpu):
    executable = compile_for(cpu, lambda x: [-x], np.zeros(LARGE, BFLOAT16))
    for fill in (1, 2, 3):
        (buffer,) = executable.run([np.full(LARGE, -fill, BFLOAT16)], resident=True)
        assert (buffer.read() == fill).all()
        assert (executable.run([buffer], resident=False)[0] == -fill).all()
        del buffer
