"""What programs compile to: how many kernels, and how much memory. Nothing here is run."""

import re
import subprocess
import sys
from collections import Counter

import pytest
from kernels.checks import graph_of, launches
from kernels.programs import gelu, layer_norm, log_softmax, softmax, stencil_step, total

from rlx import ir
from rlx.ir import Type, ops
from rlx.ir.types import BFLOAT16, FLOAT32, INT64
from rlx.kernels import compile_schedule
from rlx.lower.gpu.printer import format_schedule
from rlx.lower.gpu.schedule import EARLY_MARK, Island, Loop

SMALL = 4096


def f32(*shape):
    return Type(FLOAT32, shape)


def schedule_of(function, *types, writes=None):
    return compile_schedule(graph_of(function, *types), writes or {})


def names(schedule):
    return [launch.kernel.name for launch in launches(schedule.steps)]


def loop_body(schedule):
    (loop,) = (step for step in schedule.steps if isinstance(step, Loop))
    return list(launches(loop.body))


@pytest.mark.parametrize("function", [softmax, log_softmax, layer_norm])
@pytest.mark.parametrize("shape", [(8192, 8192), (7, 300, 1000), (4096, 50257), (3, 5), (1000,)])
def test_dependent_reductions_are_one_kernel(function, shape):
    schedule = schedule_of(function, f32(*shape))
    assert len(names(schedule)) == 1
    assert schedule.arena_bytes == 0


def test_a_softmax_along_a_middle_axis_is_one_kernel():
    assert names(schedule_of(lambda x: softmax(x, 1), f32(64, 100, 512))) == ["reduce"]


def test_a_pointwise_chain_is_one_kernel():
    schedule = schedule_of(lambda x, b, s: gelu((x + b) * s), f32(999, 777), f32(777), f32(777))
    assert names(schedule) == ["pointwise"]


def test_views_cancel_without_division():
    def there_and_back(x):
        y = ir.transpose(ir.reshape_to(x, (30, 20, 10)), (2, 0, 1))
        return -ir.reshape_to(ir.transpose(y, (1, 2, 0)), x.shape)

    (launch,) = schedule_of(there_and_back, f32(60, 100)).steps
    assert "//" not in launch.kernel.source and "%" not in launch.kernel.source


def test_row_and_column_reductions_read_their_array_once():
    schedule = schedule_of(lambda x: [(y := softmax(x)), total(y * x, 0)], f32(16384, 2048))
    readers = [x for x in launches(schedule.steps) if any(s.space == "input" for s in x.slots)]
    assert len(readers) == 1 and len(names(schedule)) == 2


def test_an_outer_product_is_recomputed_rather_than_stored():
    def both_sums(a, b):
        pairs = ops.exp(ir.reshape_to(a, (*a.shape, 1)) - b)
        return total(pairs * total(pairs, 0), 1)

    assert schedule_of(both_sums, f32(9000), f32(9000)).arena_bytes < 9000 * 9000 // 100


def test_a_whole_reduction_is_split_and_its_user_finishes_it():
    schedule = schedule_of(lambda x: x / total(x, 0), f32(100_000))
    assert names(schedule) == ["reduce", "reduce"]
    assert all(x.grid > 1 and "atomic" not in x.kernel.source for x in schedule.steps)


@pytest.mark.parametrize("first", [0, 1])
def test_sums_along_both_axes_keep_the_gpu_busy(first):
    def both(x):
        return ops.log(total(ops.exp(x), first)) + ops.log(total(ops.exp(x), 1 - first))

    assert all(x.grid > 64 for x in schedule_of(both, f32(4400, 4400)).steps[:-1])


def test_a_product_takes_its_epilogue():
    types = [Type(BFLOAT16, shape) for shape in ((4096, 512), (512, 1024), (1024,))]
    schedule = schedule_of(lambda x, w, b: ir.transpose(gelu(x @ w + b), (1, 0)), *types)
    assert names(schedule) == ["matmul"] and schedule.arena_bytes == 0


def test_a_deep_product_with_few_tiles_is_split():
    schedule = schedule_of(lambda a, b: a @ b, f32(64, 50_000), f32(50_000, 64))
    assert schedule.steps[0].grid >= 32


def test_scalar_work_is_one_kernel():
    def chain(x, y):
        for _ in range(150):
            x, y = ops.where(x < y, x * y, x - 1), x + y
        return x, y

    assert len(names(schedule_of(chain, Type(INT64), Type(INT64)))) == 1


def test_a_write_to_an_argument_touches_only_its_elements():
    def write(x, row, i):
        return ir.update_axis(x, row * 2 + ir.slice_axis(x, 0, i, 1), 0, i)

    schedule = schedule_of(write, f32(10_000, 64), f32(1, 64), Type(INT64), writes={0: 0})
    assert [x.grid for x in schedule.steps] == [1]
    assert schedule.outputs[0].space == "input" and schedule.arena_bytes == 0


def test_a_conditional_write_in_a_loop_stays_in_place():
    def fill(x, row):
        def step(trip, x):
            written = lambda: [ir.update_axis(x, row, 0, trip * 7 % 1000)]  # noqa: E731
            return ir.cond(ops.equal(trip % 3, 0), written, lambda: [x])

        return ir.repeat(1000, step, [x])

    schedule = schedule_of(fill, f32(1000, 50_000), f32(1, 50_000), writes={0: 0})
    assert schedule.arena_bytes < SMALL
    assert max(x.traffic for x in launches(schedule.steps)) < 3 * f32(50_000).nbytes


def test_a_stencil_loop_swaps_two_buffers():
    schedule = schedule_of(lambda x: ir.repeat(100, stencil_step, [x]), f32(1024, 1024))
    first, second = loop_body(schedule)
    assert first.kernel == second.kernel and first.slots != second.slots
    assert schedule.arena_bytes < f32(1024, 1024).nbytes + SMALL


def test_a_nest_of_scalar_loops_is_one_kernel():
    def prefix_sums(x):
        def row(i, x):
            def column(j, x):
                new = ops.gather(x, i, j) + ops.gather(x, i - 1, j + 1)
                return [ops.scatter(x, new, i, j + 1, combine=None, unique=True)]

            return ir.repeat(i, column, [x])

        return ir.repeat(x.shape[0], row, [x])

    assert names(schedule_of(prefix_sums, f32(500, 500), writes={0: 0})) == ["serial"]


def test_a_masked_reduction_stops_at_its_extent():
    def ragged(x, n):
        return total(ops.where(ir.positions(x.shape, 1) < n, x, 0), 1)

    (launch,) = schedule_of(ragged, f32(1000, 8000), Type(INT64)).steps
    loops = [x for x in launch.kernel.source.splitlines() if x.lstrip().startswith("for ")]
    assert loops and not any("8000" in x for x in loops)


def test_the_arena_reuses_dead_buffers():
    def layers(x, w):
        for _ in range(20):
            x = ops.tanh(x @ w)
        return x

    schedule = schedule_of(layers, f32(2048, 512), f32(512, 512))
    assert schedule.arena_bytes == 2 * f32(2048, 512).nbytes
    assert len({x.kernel for x in schedule.steps}) == 1


def test_pointwise_work_overwrites_a_large_array_that_dies():
    def normalised(x, w):
        y = x @ w
        return ops.exp(y - total(y, 0)) @ w

    tall = f32(1 << 16, 256)
    assert schedule_of(normalised, tall, f32(256, 256)).arena_bytes < 1.1 * tall.nbytes


def test_a_stencil_loads_whole_vectors_across_its_border():
    def smooth(x):
        def near(row, column):
            return ir.slice_axis(ir.slice_axis(x, 0, row, 1022), 1, column, 1022)

        new, one = near(0, 1) + near(2, 1) + near(1, 0) + near(1, 2), ir.index(1)
        return ops.update(x, new, one, one, steps=(1, 1), overhang=False)

    (launch,) = schedule_of(smooth, f32(1024, 1024)).steps
    masks = re.findall(r"tl.load\(p\d \+ \w+, (\w+), 0", launch.kernel.source)
    # Only the neighbours along a row, which are not aligned anyway, keep the border's mask.
    assert max(Counter(masks).values()) == 2


def test_a_kernel_loads_early_only_what_the_one_before_leaves_alone():
    def chain(x, w):
        a = total(x * w, 1)
        b = total(w * a, 1)
        return total(w * total(w * b, 1), 1) * a

    last = schedule_of(chain, f32(512, 512), f32(512, 512)).steps[-1]
    early, late = last.kernel.source.split(EARLY_MARK)
    assert (early.count("tl.load"), early.count(".cg"), late.count("tl.load")) == (2, 1, 1)


def test_no_load_has_both_hints_for_the_cache():
    def pick(x, y, i):
        large = ops.scan(x, combine=ops.add, axis=1)
        row = ops.window(large, i, ir.index(0), shape=(1, 4096), steps=(1, 1), overhang=False)
        return large, row * total(ops.scan(y, combine=ops.add, axis=1), 0)

    schedule = schedule_of(pick, f32(4096, 4096), f32(512, 4096), Type(INT64))
    lines = [line for x in launches(schedule.steps) for line in x.kernel.source.splitlines()]
    assert any(".cg" in line for line in lines)
    assert not any(".cg" in line and "evict" in line for line in lines)


def test_a_lone_program_with_much_to_sum_has_many_warps():
    (launch,) = schedule_of(lambda x: total(ops.log(x), 0), f32(4096)).steps
    assert launch.grid == 1 and launch.kernel.warps >= 8


def test_only_huge_arrays_get_wide_offsets():
    for size, is_wide in ((1 << 30, False), (1 << 32, True)):
        (launch,) = schedule_of(lambda x: -x, f32(size)).steps
        assert ("int64" in launch.kernel.source) == is_wide


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for step in range(3000):
            x = ops.sin(x) + step
        return x

    assert len(names(schedule_of(chain, f32(100_000)))) < 10


def test_shuffles_that_never_cancel_stay_bounded():
    def shuffle(x):
        for rows in (16, 125, 8) * 30:
            x = ir.transpose(ir.reshape_to(x, (rows, 10_000 // rows)), (1, 0))
        return x

    assert len(names(schedule_of(shuffle, f32(10_000)))) < 10


def test_a_schedule_prints():
    schedule = schedule_of(lambda a: -ops.cholesky(a * 2), f32(17, 17))
    assert isinstance(schedule.steps[1], Island)
    assert [line.split("  #")[0] for line in format_schedule(schedule).splitlines()] == [
        "schedule(input0: f32[17,17]), arena of 2560 bytes:",
        "  pointwise[2](input0, arena[0:1156]: f32[17,17])",
        "  island cholesky(arena[0:1156]: f32[17,17]) -> arena[1280:2436]: f32[17,17]",
        "  pointwise[2](arena[1280:2436]: f32[17,17], output0)",
        "  return output0",
    ]


def test_the_compiler_imports_neither_triton_nor_jax():
    code = "import sys, rlx.kernels; assert not {'triton', 'jax'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_long_trip_gets_a_block_if_the_data_may_leave_few_trips():
    def ranks(x, count):
        def step(i, out):
            below = total(ir.astype(x < ops.gather(x, i), FLOAT32), 0)
            return [ops.update(out, ir.reshape_to(below, (1,)), i, steps=(1,), overhang=False)]

        return ir.repeat(count, step, [ir.zeros(x.type)])

    def of_positives(x):
        return ranks(x, ops.minimum(total(ir.astype(x > 0, INT64), 0), x.shape[0]))

    every, some = (
        next(x for x in launches(schedule_of(f, f32(1 << 16)).steps) if x.kernel.name == "loop")
        for f in (lambda x: ranks(x, x.shape[0]), of_positives)
    )
    assert some.grid >= 32 * every.grid
