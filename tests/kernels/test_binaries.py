"""Generated kernels compile for an H100 and for an MI300, which needs no GPU."""

import numpy as np
import pytest
from ir.samples import SAMPLES
from kernels.checks import graph_of, launches
from kernels.programs import gelu, softmax, total
from lower.parallel import test_loops
from runtime.schedules import launch, slot

import rlx
from rlx import ir
from rlx.ir import Type, ops
from rlx.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32
from rlx.kernels import compile_schedule
from rlx.kernels.binary import GFX942, SM_90, Target, compile_kernels

pytest.importorskip("triton")


def pairs(x):
    gap = ir.reshape_to(x, (x.shape[0], 1, 3)) - x
    return total(gap * ir.reshape_to(ops.power(total(gap * gap, 2), -1.5), (*gap.shape[:2], 1)), 1)


SM_86 = Target("cuda", 86, 32, 99 << 10)
LARGE = {
    "pairs": (pairs, FLOAT32, [(20_000, 3)]),
    "long sort": (ops.argsort, FLOAT32, [(600_000,)]),
    "long rows": (softmax, FLOAT32, [(512, 50_257)]),
    "rows and columns": (lambda x: total(softmax(x), 0), FLOAT32, [(9000, 1000)]),
    "whole sum": (lambda x: x / total(x, 0), FLOAT64, [(100_000,)]),
    "long scan": (lambda x: ops.scan(x, combine=ops.maximum, axis=1), FLOAT32, [(200, 40_000)]),
    "wide offsets": (lambda x: total(x, 1), BFLOAT16, [(70_000, 70_000)]),
    "half product": (lambda x, w: gelu(x @ w), BFLOAT16, [(4096, 1000), (1000, 1024)]),
    "double product": (lambda x, w: (x + 1) @ w, FLOAT64, [(100, 100), (100, 100)]),
}


def assert_compiles(graph, targets=(SM_90, GFX942), may_fail=False):
    schedule = compile_schedule(graph, {}, may_fail=may_fail)
    kernels = [launch.kernel for launch in launches(schedule.steps)]
    for target in targets:
        for binary in compile_kernels(kernels, target).values():
            assert binary.image.startswith(b"\x7fELF")
            assert binary.shared_bytes <= target.shared_bytes


@pytest.mark.parametrize("name", LARGE)
def test_large_programs(name):
    function, dtype, shapes = LARGE[name]
    assert_compiles(graph_of(function, *(Type(dtype, shape) for shape in shapes)))


def test_a_double_product_reads_no_bytes():
    """Triton 3.6 cannot compile one that does."""
    types = Type(BOOL, (100, 100)), Type(FLOAT64, (100, 100))
    graph = graph_of(lambda x, w: ir.astype(x, FLOAT64) @ w, *types)
    sources = [x.kernel.source for x in launches(compile_schedule(graph, {}).steps)]
    assert ["tl.dot" in source for source in sources] == [False, True]
    assert_compiles(graph)


@pytest.mark.parametrize(
    "name",
    [
        "integer_arithmetic-i8",
        "float_arithmetic-f64",
        "transcendental-bf16",
        "casts-f32",
        "scatters-f32",
        "sorts-f32",
        "counted_loops-f64",
        "nested_control-f32",
    ],
)
def test_samples(name):
    assert_compiles(SAMPLES[name].graph)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
def test_a_transposed_epilogue_fits_in_shared_memory(dtype):
    def function(a, b, c):
        return ir.astype(a @ b, dtype) + ir.move_axis(c, 1, 2)

    half, wide = (Type(x, (2, 4096, 4096)) for x in (FLOAT16, dtype))
    assert_compiles(graph_of(function, half, half, wide), (SM_86, SM_90, GFX942))


def test_tf32_where_there_is_none():
    x = Type(FLOAT32, (64, 64))
    graph = graph_of(lambda a: ops.matmul(a, a, dtype=FLOAT32, precision="tf32"), x)
    assert_compiles(graph, [GFX942._replace(arch="gfx90a")])


def test_no_pair_of_narrow_integers_reaches_the_assembler(monkeypatch):
    from triton.backends.nvidia.compiler import CUDABackend

    def recording(backend, ptx, *args):
        assembled.append((ptx, image := assemble(backend, ptx, *args)))
        return image

    assemble, assembled = CUDABackend.make_cubin, []
    monkeypatch.setattr(CUDABackend, "make_cubin", recording)
    monkeypatch.setenv("RLX_CACHE_MB", "0")
    body = "r = tl.arange(0, 512)\ntl.store(x + r, (r // 8 % 10 - 1).to(tl.uint8) < 7, r < 320)"
    kernel = launch(body, x=slot("output", 0, np.int64, 320)).kernel
    image = compile_kernels([kernel], SM_90)[kernel].image
    assert "16x2" not in next(ptx for ptx, made in assembled if made == image)


@pytest.mark.parametrize("name", ["with_a_helper", "window_means", "sparse_product", "bin_means"])
def test_parallel_loops(name):
    function = getattr(test_loops, name)
    arguments = [np.concatenate([x] * 9) for x in test_loops.PARALLEL[function]]
    graph = rlx.jit(function, device="reference").explain(*arguments).graph
    assert_compiles(graph, may_fail=graph.outputs[-1].type == Type(INT32))
