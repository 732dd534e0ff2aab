"""Schedules run alike on every driver: control flow, islands, writes and reused memory."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime.schedules import GPUS, executable, launch, slot

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import BFLOAT16
from rlx.lower.gpu.schedule import Branch, Island, Loop
from rlx.runtime.registry import get_device

pytestmark = pytest.mark.parametrize("device", GPUS)

A, B = (slot("input", place, np.int64) for place in range(2))
Y, Z = (slot("output", place, np.int64) for place in range(2))
GO, ODD = (slot("arena", place, bool) for place in range(2))
T = slot("arena", 2, np.int64)


def assign(target, expression, **slots):
    """Store a scalar expression of the slots."""
    loads = "".join(f"{name} = tl.load({name}_at)\n" for name in slots)
    pointers = {f"{name}_at": x for name, x in slots.items()}
    return launch(f"{loads}tl.store(target, {expression})", target=target, **pointers)


def numbers(*values):
    return [np.array(value, np.int64) for value in values]


def collatz(device, extra=()):
    """Y is B times the number of steps from A to one."""
    step = Branch(ODD, (assign(T, "3 * t + 1", t=T), *extra), (assign(T, "t // 2", t=T),))
    check = assign(GO, "t > 1", t=T)
    body = (assign(ODD, "t % 2 == 1", t=T), step, assign(Y, "y + b", y=Y, b=B), check)
    steps = [assign(T, "a", a=A), assign(Y, "0"), check, Loop(GO, body)]
    return executable(device, steps, [A, B], [Y])


def test_a_branch_in_a_loop(device):
    program = collatz(device)
    results = [program.run(numbers(start, 2), resident=False)[0] for start in (6, 1, 7)]
    assert results == [16, 0, 32]


def test_queued_calls_keep_their_own_addresses(device):
    program, put = collatz(device), get_device(device).put
    operands = [[put(x) for x in numbers(3, scale)] for scale in range(12)]
    results = [program.run(pair, resident=True)[0] for pair in operands * 2]
    assert [x.read() for x in results] == [7 * scale for scale in range(12)] * 2


@pytest.mark.parametrize(("outer", "inner"), [(0, 3), (3, 0), (2, 5), (1, 300), (300, 1), (3, 257)])
def test_counted_loops(device, outer, inner):
    loop = Loop(
        GO, (Loop(GO, (assign(Y, "y + a", y=Y, a=A),), inner), assign(Z, "z + 1", z=Z)), outer
    )
    program = executable(device, [assign(Y, "0"), assign(Z, "0"), loop], [A], [Y, Z])
    assert program.run(numbers(2), resident=False) == [2 * outer * inner, outer]


def test_a_loop_in_a_branch_whose_other_side_is_empty(device):
    flag, check = slot("input", 1, bool), assign(GO, "y < 20", y=Y)
    loop = Loop(GO, (assign(Y, "y * 2", y=Y), check))
    steps = [assign(Y, "a", a=A), Branch(flag, (), (check, loop)), Branch(flag, (), ())]
    program = executable(device, steps, [A, flag], [Y])
    results = [program.run([*numbers(3), np.array(x)], resident=False) for x in (True, False)]
    assert results == [[3], [24]]


def test_a_print_is_driven_from_the_host_in_order(device):
    seen = []

    def show(x):
        ops.host.bind(ir.TRUE, x, call=seen.append, types=())
        return []

    program = collatz(device, [Island(ir.build(show, [T.type]), (T,), ())])
    assert program.run(numbers(3, 1), resident=False) == [7]
    assert seen == [10, 16]
    assert program.host_steps == 3


def test_only_cuda_keeps_control_flow_on_the_device(device):
    assert collatz(device).host_steps == (0 if device == "cuda" else 2)


def test_a_library_island(device):
    x, y = (slot(space, 0, np.float64, 4, 4) for space in ("input", "output"))
    doubled, factor = (slot("arena", place, np.float64, 4, 4) for place in range(2))
    twice = "i = tl.arange(0, 16)\ntl.store(y + i, 2 * tl.load(x + i))"
    island = Island(ir.build(lambda a: [ops.cholesky(a)], [x.type]), (doubled,), (factor,))
    steps = [launch(twice, x=x, y=doubled), island, launch(twice, x=factor, y=y)]
    program = executable(device, steps, [x], [y])
    for matrix in (np.eye(4) + 1, np.eye(4) + 3):
        (result,) = program.run([matrix], resident=False)
        np.testing.assert_allclose(result, 2 * np.linalg.cholesky(2 * matrix), rtol=1e-13)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(BFLOAT16, (2, 3)), (bool, (2, 3)), (np.complex128, (2, 3)), (np.int64, (0, 2))],
)
def test_islands_take_any_type(device, dtype, shape):
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    x, y = slot("input", 0, dtype, *shape), slot("output", 0, dtype, *shape[::-1])
    island = Island(ir.build(lambda a: [ir.transpose(a, (1, 0))], [x.type]), (x,), (y,))
    (result,) = executable(device, [island], [x], [y]).run([array], resident=False)
    assert result.tobytes() == array.T.tobytes()


def test_writes_reach_buffers_and_never_numpy_operands(device):
    steps = [assign(A, "a + 1", a=A), assign(Z, "b", b=B)]
    program = executable(device, steps, [A, B], [A, Z])
    a, b = numbers(5, 9)
    assert program.run([a, b], resident=False) == [6, 9]
    assert program.run([a, b], resident=True)[0].read() == 6
    assert a == 5
    buffer = get_device(device).put(a)
    assert program.run([buffer, b], resident=False) == [buffer, 9]
    assert program.run([buffer, buffer], resident=False) == [buffer, 6]
    assert (buffer.read(), buffer.version) == (7, 2)


def test_constants_and_buffers_of_another_device(device):
    steps = [assign(Y, "a + c", a=A, c=slot("constant", 1, np.int64))]
    program = executable(device, steps, [A], [Y], numbers(10, 20))
    assert program.run([get_device("reference").put(*numbers(1))], resident=False) == [21]


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5), (700, 600)])
def test_arrays_of_any_strides_make_the_round_trip(device, shape):
    array = np.random.default_rng(0).normal(size=shape)
    for view in (array, array.T, np.flip(array), np.broadcast_to(array, (2, *shape))):
        result = get_device(device).put(view).read()
        np.testing.assert_array_equal(result, view, strict=True)
        assert result.flags.writeable


def test_a_warm_call_allocates_nothing_from_the_driver(device):
    program = executable(device, [assign(Y, "a + b", a=A, b=B)], [A, B], [Y])
    counts, (state, one) = [], numbers(0, 1)
    gc.collect()
    for _ in range(20):
        (state,) = program.run([state, one], resident=True)
        counts.append(get_device(device).pool.allocations)
    assert state.read() == 20
    assert counts[1] == counts[-1]


def test_the_arena_may_move_between_calls(device):
    program, held = collatz(device), []
    for _ in range(8):
        assert program.run(numbers(3, 1), resident=False) == [7]
        held.append(get_device(device).put(np.zeros(program.schedule.arena_bytes, np.uint8)))
    assert not any(buffer.read().any() for buffer in held)


def test_threads_share_an_executable(device):
    program = collatz(device)
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda n: program.run(numbers(3, n), resident=n % 2)[0], range(16))
        assert [x.read() if n % 2 else x for n, x in enumerate(results)] == list(range(0, 112, 7))


def test_each_kernel_sees_all_that_the_one_before_wrote(device):
    grid, trips = (3, 2) if device == "emulator" else (1000, 300)
    size = 256 * grid
    a, b = (slot("input", place, np.int32, size) for place in range(2))
    flip = f"""
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(y + i, tl.load(x + {size - 1} - i) + 1)
    """
    body = (launch(flip, grid=grid, x=a, y=b), launch(flip, grid=grid, x=b, y=a))
    program, start = executable(device, [Loop(GO, body, trips)], [a, b], [a, b]), np.arange(size)
    result, _ = program.run([start.astype(np.int32)] * 2, resident=False)
    np.testing.assert_array_equal(result, start + 2 * trips)
