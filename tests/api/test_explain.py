"""What programs compile to on the Triton path, seen through `explain`."""

import math

import numpy as np
import pytest
from oracle import agree, rand
from test_programs import relax

import rlx
from rlx.runtime.registry import get_device


@pytest.fixture(params=["emulator", "cuda"])
def gpu(request):
    if not rlx.is_available(request.param):
        pytest.skip(f"no {request.param} device")
    return request.param


def softmax(x, b, s):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x, b, s):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * s + b


def gelu_chain(x, b, s):
    h = (x + b) * s
    return 0.5 * h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))


@pytest.mark.parametrize("function", [softmax, layer_norm, gelu_chain])
@pytest.mark.parametrize("shape", [(12, 100), (3, 5, 256)])
def test_one_kernel_and_no_arena(function, shape, gpu):
    args = [rand(*shape, dtype=np.float32), *rand(2, shape[-1], dtype=np.float32)]
    report = agree(function, args, device=gpu).explain(*args)
    assert (len(report.kernels), report.arena_bytes) == (1, 0)
    assert "@triton.jit" in report.kernels[0].source
    assert report.kernels[0].source in str(report)


@pytest.mark.skipif(not rlx.is_available("cuda"), reason="no cuda device")
def test_a_loop_stays_on_the_gpu_and_a_warm_call_allocates_nothing():
    compiled = agree(relax, (rand(60, 70), 1e-3), device="cuda")
    assert compiled.explain(rand(60, 70), 1e-3).host_steps == 0
    pool = get_device("cuda").pool
    before = pool.allocations
    for seed in range(5):
        compiled(rand(60, 70, seed=seed), 1e-3)
    assert pool.allocations == before
