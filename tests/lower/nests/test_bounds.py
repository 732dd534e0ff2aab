"""Work on ragged arrays follows their length, not their bound."""

import collections
import heapq

import numpy as np
import pytest
from kernels.checks import shrink_thresholds
from oracle import agree, assert_same, rand
from runtime.schedules import GPUS

import rlx
from rlx.lower.cpu.prepare import plan_for_cpu
from rlx.lower.nests.bounds import extent_of_total, stops
from rlx.lower.nests.plan import Nest, flatten
from rlx.lower.nests.scalars import Reduce
from rlx.lower.nests.terms import walk
from rlx.runtime.gpu import interpreter
from rlx.trace.flow import list_room


def clear_a_prefix(x, n):
    x[:n] = 0


def shift_a_prefix(x, n):
    x[1 : n + 1] = 2 * x[:n]


def scale_some_rows(x, n):
    x.reshape(-1, 8)[:n] *= 2


def update_a_corner(x, n):
    a = x.reshape(-1, 256)
    a[1:n, 1:n] -= np.outer(a[1:n, 0], a[0, 1:n])


def normalise_a_prefix(x, n):
    e = np.exp(x[:n])
    x[:n] = e[::-1] / e.sum()


def sum_some_rows(x, n):
    x[:n] = x.reshape(-1, 64)[:n].sum(axis=1)


WRITES = [clear_a_prefix, shift_a_prefix, scale_some_rows, update_a_corner, sum_some_rows]


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("write", [*WRITES, normalise_a_prefix])
def test_every_length_gives_numpys_answer(device, write, monkeypatch):
    shrink_thresholds(monkeypatch)
    x = rand(1024)
    lengths = [2, 3, 4] if write is update_a_corner else [0, 2, 15, 16]
    agree(write, *((x, np.int64(n)) for n in lengths), device=device)


@pytest.fixture
def touched(monkeypatch):
    """How many elements each store of the emulator has gone over."""
    sizes, patches = [], interpreter._memory_patches

    def counted(kernel, regions):
        for owner, name, function in patches(kernel, regions):
            if "store" in name:
                function = lambda *x, f=function: sizes.append(x[0].data.size) or f(*x)  # noqa: E731
            yield owner, name, function

    monkeypatch.setattr(interpreter, "_memory_patches", counted)
    monkeypatch.setattr("rlx.kernels.tiles.MAX_RAGGED_PROGRAMS", 2)
    return sizes


@pytest.mark.parametrize(
    "change",
    [
        lambda items: items.pop(len(items) // 2),
        lambda items: items.insert(1, items[0]),
        lambda items: items.reverse(),
        lambda items: items.append((items + items)[3]),
        lambda items: items.append(np.outer(items, items).sum()),
    ],
)
def test_a_short_list_touches_little_of_its_room(change, touched):
    def follow(x):
        items, i = [], 0
        while x[i] > 0:
            items.append(x[i])
            i += 1
            if i % 3 == 0:
                change(items)
        return sum(items)

    agree(follow, (np.array([1.0, 2, 3, 4, 0]),), device="emulator")
    assert 0 < sum(touched) < list_room.MOST_ROWS / 2


def reads_a_popped_array_while_it_appends(x):
    stack, total = [x], 0.0
    while stack and total < 9:
        top = stack.pop()
        for k in range(len(x)):
            total += top[k]
            if top[k] > 3:
                stack.append(top / 2)
    return total


def extends_the_paths_of_a_queue(x):
    queue, count = collections.deque([[0]]), 0
    while queue:
        path, count = queue.popleft(), count + 1
        for v in x:
            if v > 3 and len(path) < 3:
                queue.append([*path, int(v)])
    return count


def keeps_arrays_in_a_heap(x):
    heap, total = [(0.0, x)], 0.0
    while heap and total < 9:
        cost, best = heapq.heappop(heap)
        for k in range(len(x)):
            total += best[k]
            if best[k] > 2:
                heapq.heappush(heap, (cost + best[k], best / 4))
    return total


@pytest.mark.parametrize(
    "function",
    [reads_a_popped_array_while_it_appends, extends_the_paths_of_a_queue, keeps_arrays_in_a_heap],
)
def test_an_item_outlives_a_change_to_its_list_with_no_copy_of_the_room(function, touched):
    agree(function, (np.array([0.5, 0.25, 3, 4, 0]),), device="emulator")
    assert 0 < sum(touched) < list_room.MOST_ROWS / 2


def keeps_the_longest_run(x):
    best, run = [], []
    for v in x:
        if v > 0:
            run.append(v)
        else:
            if len(run) > len(best):
                best = run
            run = []
    return sum(best)


def slides_a_window(x):
    window, total = [], 0.0
    for v in x:
        window.append(v)
        if v > 0 and len(window) > 2:
            window = window[1:]
        total += min(window)
    return total


def largest_whole_nest(function, *args):
    """The most points that a nest for the CPU goes over whatever the lengths are."""
    graph = agree(function, args, device="cpu").explain(*args).graph
    nests = (x for x in flatten(plan_for_cpu(graph, {}).steps) if isinstance(x, Nest))
    return max(x.space.size for x in nests if not stops(x.stores))


@pytest.mark.parametrize("function", [keeps_the_longest_run, slides_a_window])
def test_paths_that_replace_a_list_copy_only_its_items(function):
    assert largest_whole_nest(function, np.sin(np.arange(200.0))) < 200


@pytest.mark.parametrize(
    "read",
    [
        lambda x, k: np.cumsum(x)[k],
        lambda x, k: np.insert(x, k, 1.0)[k],
        lambda x, k: (y := np.exp(x))[k] + y.sum(),
        lambda x, k: np.interp(0.5, np.cumsum(abs(x)), np.cumsum(x)),
        lambda x, k: np.lexsort((x, x > 0))[k],
        lambda x, k: np.median(x),
        lambda x, k: np.cumsum(np.stack([x, x * x], 1), 0)[k, 1],
        lambda x, k: np.maximum.reduceat(np.cumsum(x), np.arange(0, len(x), 3)).sum(),
        lambda x, k: np.cumsum(np.cumsum(x)[::-1])[k],
        lambda x, k: np.digitize(x, np.sort(x))[k],
        lambda x, k: np.gradient(x)[k],
        lambda x, k: np.pad(x, 2, "edge")[k],
        lambda x, k: np.unique(x, return_inverse=True)[1][k],
        lambda x, k: x[(order := np.argsort(x)[::-1] + 0)[k]] + order.sum(),
        lambda x, k: np.interp(x, np.sort(x), x).sum(),
    ],
)
def test_one_element_of_a_short_result_takes_little_of_its_room(read):
    assert largest_whole_nest(lambda x, n: read(x[:n], n // 2), rand(1 << 16), np.int64(9)) < 4096


@pytest.mark.parametrize("write", WRITES)
def test_a_short_write_touches_little_of_a_long_array(write, touched):
    x = rand(1 << 16)
    rlx.jit(write, device="emulator")(x, np.int64(5))
    assert 0 < sum(touched) < x.size / 8


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: (x[:n] > 0).all(),
        lambda x, n: x[:n].any(),
        lambda x, n: np.add.reduceat(x, np.arange(0, 999, 9) + n),
    ],
)
def test_a_reduction_ends_at_its_length(function):
    graph = rlx.jit(function, device="cpu").explain(rand(1000), np.int64(5)).graph
    nests = (x for x in flatten(plan_for_cpu(graph, {}).steps) if isinstance(x, Nest))
    totals = [x for nest in nests for x in walk(nest.terms) if isinstance(x, Reduce)]
    long = [x for x in totals if x.variable.size == 1000]
    assert long and all(map(extent_of_total, long))


def test_a_length_that_a_nest_has_counted_stays_in_that_nest(device):
    def loss(x, m, y):
        return np.sin(x).sum() + np.sin(m[0][(y > x[-1]).sum() :: -1]).sum()

    slopes = rlx.grad(loss, argnums=(0, 1, 2))
    given = rand(5), rand(5, 5), rand(5, seed=1)
    assert_same(*(rlx.jit(slopes, device=x)(*given) for x in (device, "reference")))
