"""Python's control flow on traced values. Each program runs plain and compiled."""

import itertools
import math

import numpy as np
import pytest
from oracle import agree, rand

import rlx

PROGRAMS = []
UP, DOWN, MIXED = np.arange(1.0, 7.0), -np.arange(1.0, 7.0), np.array([3.0, -1, 4, -1, -5, 9])


def program(*calls):
    def register(function):
        PROGRAMS.append(
            pytest.param(function, calls or [(UP,), (DOWN,), (MIXED,)], id=function.__name__)
        )
        return function

    return register


@program()
def elif_chain(x):
    if x[1] > 0:
        y = x * 2
    elif x[0] > 0:
        y = x[::-1] + 1
    else:
        y = -x
    return y


@program()
def short_circuits_keep_their_operands(x):
    return (x[0] > 0 and x[1]), (x[1] + 1 or x[2]), not x[0] > 0, -2 < x[1] < x[0] <= 3


@program()
def none_on_some_paths(x):
    best = None
    for i, value in enumerate(x):
        if value > 0 and (best is None or value < best[1]):
            best = (i, value)
    return best


@program()
def none_raises_where_it_is_used(x):
    scale = x.max() if x[0] > 0 else None
    return x * scale


@program()
def shapes_and_dtypes_differ_by_path(x):
    y = x[:2].astype(np.float32) if x[1] > 0 else x.reshape(2, 3)
    return y + 1, y.ndim, len(y)


@program()
def strings_differ_by_path(x):
    status = "rising" if x[1] > x[0] else "falling"
    return status, status == "rising", {"rising": 1.0, "falling": -1.0}[status] * x


@program()
def python_zero_survives_when_nothing_is_added(x):
    total = 0
    for value in x:
        if value > 0:
            total += value
    return total, total / 2


@program((UP, np.int64(0)), (UP, np.int64(3)))
def zero_becomes_an_array(x, n):
    total = 0
    for i in range(n):
        total = total + x * i
    return total


@program()
def loop_else_and_variable_after_loop(x):
    for i in range(len(x)):
        if x[i] < 0:
            break
    else:
        return -1, i
    return 1, i


@program()
def while_else_with_continue(x):
    i, seen = 0, 0
    while i < len(x):
        i += 1
        if x[i - 1] < 0:
            continue
        if x[i - 1] > 8:
            break
        seen += 1
    else:
        seen = -seen
    return i, seen


@program()
def while_true_with_a_return(x):
    y, steps = np.abs(x), 0
    while True:
        y = y / 2
        steps += 1
        if y.max() < 0.01:
            return y, steps


@program()
def walrus_in_a_condition(x):
    y = np.abs(x)
    while (size := y.sum()) > 1:
        y = y / size * 0.9
    return size


@program(
    (UP, np.int64(1), np.int64(6), np.int64(2)),
    (UP, np.int64(5), np.int64(-1), np.int64(-2)),
    (UP, np.int64(3), np.int64(3), np.int64(1)),
    (UP, np.int64(0), np.int64(3), np.int64(0)),
)
def traced_range(x, start, stop, step):
    total = 0.0
    for i in range(start, stop, step):
        total = total * 2 + x[i]
    for i in reversed(range(start)):
        total = total * 2 - x[i]
    return float(total)


@program()
def iteration_helpers(x):
    out = np.zeros((6, 2))
    for k, (a, b) in enumerate(zip(x, reversed(x)), start=1):
        out[k - 1] = a * k, b
    for i, j in itertools.product(range(6), range(2)):
        out[i, j] += i - j
    for index in np.ndindex(out.shape):
        out[index] *= 2
    for n in itertools.count(1):
        if n * n > abs(x[5]):
            break
    return out, n


@program()
def loop_over_a_mask(x):
    total = 1.0
    for value in x[x > 0]:
        total = total * 0.5 + value
    for i in np.nonzero(x < 0)[0]:
        x[i] = i
    return float(total)


@program()
def becomes_data_dependent_midway(x):
    i, going = 0, True
    while going:
        i += 1
        if i > 2:
            going = i < 6 and x[i] > 0
    return i


@program()
def write_reaches_the_argument_on_one_path(x):
    y = x * 2 if x[1] > 0 else x[::-1]
    y[0] = 100
    x[1] += 1
    return y + 0


@program((UP, DOWN, np.int64(0)), (UP, DOWN, np.int64(4)), (UP, DOWN, np.int64(5)))
def rotating_buffers(a, b, n):
    c = np.ones(6)
    for _ in range(n):
        c[1:-1] = a[2:] - b[:-2]
        a, b, c = b, c, a
    a[0] = 7
    return a + 0, b + 0, c + 0


@program()
def swapped_buffers_with_the_original_in_view(x):
    u, v = x, np.zeros(6)
    for _ in range(7):
        v[:] = u * 0.5 + x[0]
        u, v = v, u
    return u + v


@program()
def swapped_until_converged(x):
    u, v = x.copy(), x.copy()
    change = np.inf
    while change > 0.05:
        v[1:-1] = 0.5 * (u[2:] + u[:-2])
        change = np.abs(u - v).max()
        u, v = v, u
    return u, v


@program()
def best_row_is_a_view(x):
    rows = x.reshape(6, 1)
    best = rows[0]
    for row in rows:
        if row[0] > best[0]:
            best = row
    best[0] = 0


@program()
def rebinding_then_writing(x):
    y = x
    for _ in range(6):
        y += 1
        y = y * 0.5
    return y


@program()
def containers_rebuilt_each_trip(x):
    state = {"position": x, "history": [x[0], x[1]]}
    while np.abs(state["position"]).max() > 0.5:
        state = {
            "position": state["position"] / 2,
            "history": [state["history"][1], state["position"][0]],
        }
    return state


@program()
def containers_changed_in_place(x):
    counts, last = {"up": 0, "down": 0}, [0.0, 0.0, 0.0]
    for value in x:
        counts["up" if value > 0 else "down"] += 1
        last[int(abs(value)) % 3] = float(value)
    return counts, last


@program()
def appended_and_stacked(x):
    states, norms = [x], []
    for i in range(40):
        states.append(np.tanh(states[-1] + i))
    h = x
    for i in range(40):
        h = np.sin(h) + i
        states.append(h)
        norms.append(h.sum())
    return np.stack(states), np.array(norms), len(states), norms[3]


@program()
def appended_array_is_written_later(x):
    y, history = x.copy(), []
    for _ in range(9):
        y += 1
        history.append(y)
    return np.array(history)


@program()
def appended_on_some_trips(x):
    peaks, pairs = [], []
    for i in range(1, len(x) - 1):
        if x[i - 1] < x[i] > x[i + 1]:
            peaks.append(i)
    for i in range(6):
        for j in range(i):
            if x[i] * x[j] < -4:
                pairs.append((i, x[j]))
    positive = [v * 2 for v in x if v > 0]
    return np.array(peaks), pairs, len(positive), np.sum(positive), sum(positive), bool(peaks)


@program()
def appended_at_two_places(x):
    found = []
    for value in x:
        if value > 0:
            found.append(value)
        if value > 1:
            found.append(-value)
    return found


@program()
def history_until_converged(x):
    sizes, states = [1.5], []
    for _ in range(40):
        x = x / 2
        sizes.append(np.abs(x).max())
        if sizes[-1] < 0.01:
            break
    while x.max() < 1 and len(states) < 9:
        x = x * 2 + 0.1
        states.append(x)
    return np.array(sizes), sizes, np.stack(states, axis=1), states[0] + states[-1]


@program()
def snapshots_every_few_trips(x):
    snapshots, late, step = [], [], 0
    for i in range(30):
        x += np.sin(x)
        if i % 7 == 0:
            snapshots.append(x.copy())
    for _ in range(30):
        step += 1
        if step > 2:
            late.append(x[0] * step)
    return [snapshot[::2] for snapshot in snapshots[1:]], late[::-1]


@program()
def grows_by_append(x):
    out = np.array([])
    for i in range(6):
        x[i] += 1
        out = np.append(out, x[i])
    return out


@program()
def loop_needs_its_index(x):
    layers = [np.sin, np.cos, np.tanh, np.exp, np.abs, np.sqrt]
    for i in range(len(layers)):
        x = layers[i](x).reshape(-1, 1 + i % 3).ravel()
    return x


@program()
def exact_python_ints(x):
    factorial = 1
    for k in range(1, 30):
        factorial *= k
    return x * (factorial % 1000003)


@program()
def closures_and_nonlocal(x):
    count = 0

    def note(value):
        nonlocal count
        if value > 0:
            count += 1
        return count

    return [note(value) for value in x[:2]], sum(note(v) for v in x), count


@program()
def generators(x):
    def pairs(items):
        for i in range(len(items) - 1):
            yield items[i], abs(items[i + 1]) if items[i] > 0 else items[i]

    first, *rest = (a * b for a, b in pairs(x))
    return first, max(rest), any(v > 5 for v in x), all(v > 0 for v in x)


@program()
def filtered_generators(x):
    return (
        sum(v for v in x if v > 0),
        max((v for v in x if v < 0), default=None),
        any(v > 3 for v in x if v < 5),
    )


@program()
def builtins(x):
    n = int(x[2])
    return (
        min(n, 3),
        max(x[0], 0),
        round(x[1] / 2),
        round(float(x[0]) / 7, 2),
        divmod(n, 4),
        n in (3, 4),
        isinstance(n, int),
        2 ** abs(n),
        [1.5, 2.5, 3.5, 4.5, 5.5][n],
    )


@program()
def math_raises_as_python_does(x):
    return math.sqrt(x[0]) + math.log(abs(x[1]), 2) + math.hypot(x[0], 1) + 1 / (float(x[1]) + 1)


@program()
def caught_errors(x):
    y, stage = x.copy(), 0
    try:
        y[0] = 50
        stage = 1
        y[1] = x[int(x[5])]
        stage = 2
        if x[0] < 0:
            raise KeyError("negative")
        y[2] = 70
    except IndexError:
        stage += 10
    except KeyError as error:
        return y, stage, str(error)
    else:
        stage = -stage
    finally:
        y[3] = 0
    return y, stage, ""


@program()
def caught_inside_a_loop(x):
    total, failures = 0.0, 0
    for value in x:
        try:
            total += math.sqrt(value)
        except ValueError:
            failures += 1
    return total, failures


@program()
def loop_inside_try_stops_at_the_error(x):
    out = np.zeros(6)
    try:
        for i in range(6):
            assert x[i] > 0
            out[i] = x[i]
    except AssertionError:
        out[5] = i
    return out


@program()
def uncaught_kind_passes_the_handler(x):
    try:
        return x[int(x[5])]
    except ValueError:
        return x[0]


@program()
def error_ends_an_endless_loop(x):
    i = 0
    while x[i] > 0:
        i += 1
    return i


@program()
def with_and_match(x, mode="scale"):
    with np.errstate(all="ignore"):
        if x[1] < 0:
            return x
    match mode:
        case "scale":
            return x * 2
    return None


@program()
def static_error_on_one_path(x):
    if x[1] > 0:
        return x + np.ones(4)
    return x


@pytest.mark.parametrize(("function", "calls"), PROGRAMS)
def test_program(function, calls, device):
    assert agree(function, *calls, device=device).compilations == 1


def nest(a, n):
    for i in range(1, n):
        for j in range(1, n):
            for k in range(n):
                a[i % 4, j % 4] += a[k % 4, (i + j) % 4] * 1e-3


def test_long_loops_roll():
    small, large = (rlx.jit(nest).trace(rand(4, 4), n).op_counts() for n in (100, 100_000))
    assert small["while"] == 3
    assert sum(large.values()) == sum(small.values())


def test_appending_does_not_unroll():
    def run(h, xs):
        states = []
        for x in xs:
            h = np.tanh(h + x)
            states.append(h)
        return np.stack(states)

    assert (
        sum(agree(run, (rand(3), rand(500, 3))).trace(rand(3), rand(500, 3)).op_counts().values())
        < 40
    )


def test_indices_that_are_provably_in_range_need_no_check():
    def smooth(x, out):
        for i in range(1, len(x) - 1):
            out[i] = x[i - 1 : i + 2].sum()

    counts = rlx.jit(smooth).trace(rand(50), rand(50)).op_counts()
    assert not counts["where"] and not counts["less"]


def test_swapping_buffers_copies_nothing_in_the_loop():
    def jacobi(u, v):
        for _ in range(50):
            v[1:-1] = u[2:] + u[:-2]
            u, v = v, u

    graph = rlx.jit(jacobi, device="reference").explain(rand(40), rand(40, seed=1)).graph
    (body,) = [node.attrs["body"] for node in graph.nodes if node.op.name == "while"]
    assert not [node for node in body.nodes if node.op.name == "where" and node.outputs[0].shape]


def test_print_shows_run_time_values_in_order(device, capsys):
    def report(x):
        for i in range(6):
            if x[i] > 3:
                print(f"x[{i}] = {x[i]:.1f}", x[: i + 1].size, "%d" % i, sep=" | ")  # noqa: UP031
        assert x[1] > 0, f"bad {x[1]}"
        print("done", x[:2])

    compiled = rlx.jit(report, device=device)
    for x in (UP, MIXED):
        outcomes = []
        for function in (report, compiled):
            try:
                function(x)
                message = ""
            except AssertionError as error:
                message = str(error).splitlines()[0]
            outcomes.append((capsys.readouterr().out, message))
        assert outcomes[0] == outcomes[1]


def test_explicit_forms_need_no_source(device):
    scope = {"rlx": rlx, "np": np}
    source = """
def f(x):
    y = rlx.while_loop(lambda v: np.abs(v).sum() > 1, lambda v: v / 2, x)
    total, running = rlx.scan(lambda c, v: (c + v, c), np.float64(0), y, reverse=True)
    return rlx.cond(total > 0, lambda r: r, lambda r: -r, running)
def g(x):
    return x if x.sum() > 0 else -x
"""
    exec(source, scope)
    want = np.cumsum(UP[::-1] / 32)[::-1] - UP / 32
    np.testing.assert_allclose(rlx.jit(scope["f"], device=device)(UP), want)
    with pytest.raises(rlx.Error, match=r"rlx\.cond"):
        rlx.jit(scope["g"], device=device)(UP)


def test_numbers_of_mixed_types_keep_their_values_through_two_merges():
    kinds = [lambda x: 1, lambda x: 0.25, lambda x: 3.5, lambda x: x[2], lambda x: int(x[2])]
    calls = [(np.array([a, b, 7.75]),) for a, b in ((1, 1), (1, -1), (-1, 1))]
    for first, second, third in itertools.permutations(kinds, 3):

        def reward(x, first=first, second=second, third=third):
            return x[2] + ((first(x) if x[1] > 0 else second(x)) if x[0] > 0 else third(x))

        agree(reward, *calls)
