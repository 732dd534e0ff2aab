"""A host call happens when the program runs: once, in order, on the path taken."""

import contextlib
import datetime
import io
import json
import logging
import math
import os
import pathlib
import queue
import threading
import time
import warnings
import weakref

import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial
import scipy.special
from oracle import agree_on_effects, assert_same, rand
from tqdm import tqdm, trange

import rlx
from rlx import journal

EVERYWHERE = [("reference", None), ("cpu", None), ("cpu", "xla"), ("emulator", None)]
CALLS = [lambda seed=seed: (rand(6, seed=seed),) for seed in range(3)]


@rlx.host
def tell(x):
    print("told", np.round(x, 6))
    return x


@rlx.host
def varied(i):
    print("asked", i)
    return [None, 2.5, np.ones(i), 3j][i % 4]


def types_that_vary(x):
    for i in range(11):
        found = varied(i)
        if found is not None:
            x = x + np.sum(found).real
    return x


def fails_in_the_host(x):
    x[0] = tell(1.0)
    while x[1] < 100:
        x[1] += math.factorial(int(tell(x[1]) > 5) * -1) + len(
            os.listdir("/no/such/folder") if x[1] > 3 else "a"
        )


@pytest.mark.parametrize(("device", "backend"), EVERYWHERE)
@pytest.mark.parametrize("f", [types_that_vary, fails_in_the_host])
def test_nothing_happens_twice_on_any_device(f, device, backend):
    agree_on_effects(f, *CALLS[:2], device=device, backend=backend)


def factorised(x):
    solve = scipy.sparse.linalg.splu(scipy.sparse.csc_array(np.diag(3 + x) + 0.1)).solve
    for _ in range(7):
        x = solve(x)
    return x


def factorised_from_constants(x):
    factors = scipy.sparse.linalg.splu(scipy.sparse.eye_array(len(x), format="csc") * 2)
    for _ in range(7):
        x = factors.solve(x)
    return x


def neighbours(x):
    points = np.stack([x, x**2], 1)
    for _ in range(6):
        tree = scipy.spatial.cKDTree(points)
        near = tree.query_ball_point(points[0], 1.5)
        points[near] += 0.1 * tree.query(points[near], 2)[0]
    return points, len(near), sorted(near)


def kept_by_the_library(x):
    tree = scipy.spatial.cKDTree(points := x.reshape(3, 2) * 1)
    points[1] += 5
    return tree.data.copy()


def written_through_a_librarys_view(x):
    matrix = np.ma.masked_array(x, x > 0)
    matrix[~matrix.mask] = 5
    return x + 1


def librarys_own_array(x):
    a = scipy.sparse.lil_array(np.diag(x)).tobsr()
    data = a.data
    data[0] = 7
    a *= 2
    return a.toarray(), data + 0


def changed_in_a_loop(x):
    a = scipy.sparse.eye_array(6).tolil()
    for i in range(6):
        if x[i] > 0:
            a[i, 5 - i] = x[i]
    return a.tocsr() @ x, a.nnz, a.shape


def best_so_far(x):
    best = None
    for i in range(6):
        fit = scipy.interpolate.BarycentricInterpolator(np.arange(6), x * i, rng=0)
        if best is None or x[i] > 0:
            best = fit
    return best(0.5)


def calls_back(x):
    calls, trail, scale = 0, [], x * 2

    def slope(t, y):
        nonlocal calls
        calls += 1
        return -(scale**2) * y

    found = scipy.integrate.solve_ivp(slope, (0, 1), x)
    scipy.optimize.minimize(
        lambda y: ((y - x) ** 4).sum(), scale, callback=lambda y: trail.append(y[0])
    )
    return found.y[:, -1], found.success, calls == found.nfev, len(trail), len(found.t)


def lambdas_on_one_line(x):
    f, g = lambda t: t - x[0], lambda t: t - x[1]
    return scipy.optimize.brentq(g, -9, 9), scipy.optimize.brentq(f, -9, 9)


def writes_its_argument(x):
    np.fill_diagonal(square := np.zeros((3, 3)), 2)
    scipy.special.struve(0, x[:3], out=square[1])
    scipy.ndimage.rank_filter(x, 1, 3, output=x)
    return square


def caught(x):
    try:
        with open("/no/such/file" if x[0] > 0 else os.devnull) as file:
            found = len(file.read())
    except FileNotFoundError as error:
        print(error, error.errno)
        found = -1
    finally:
        print("done")
    return found


def raised_again(x):
    try:
        return scipy.optimize.brentq(np.cos, 0, 2 * abs(x[0]))
    except ValueError:
        print("no root")
        raise


def texts(x):
    buffer = io.StringIO()
    for i in range(6):
        buffer.write(f"{x[i]:.2f}".rstrip("0") + "\n")
    with contextlib.redirect_stdout(buffer):
        print(1.5)
    buffer.seek(0)
    total = 0.0
    for number, line in enumerate(buffer):
        total += number * float(line)
    return total, json.loads(json.dumps({"x": x.tolist()}))["x"], os.path.join("a", f"{x[0]:.1f}")


def uncovered(x):
    np.testing.assert_allclose(x[0], x[0] + 1e-12)
    np.testing.assert_array_less(x[0], 0.5)
    return math.nextafter(x[0], 9), np.roots(x).real.sum(), x.tobytes()[:0], np.array2string(x)


def under_other_settings(x):
    with np.printoptions(precision=2), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.warn("unseen", stacklevel=1)
        print(x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "f",
    [
        factorised_from_constants,
        *(factorised, neighbours, kept_by_the_library, librarys_own_array, changed_in_a_loop),
        *(best_so_far, calls_back, lambdas_on_one_line, writes_its_argument, caught, raised_again),
        *(written_through_a_librarys_view, texts, uncovered, under_other_settings),
    ],
)
def test_programs(f):
    agree_on_effects(f, *CALLS, device="cpu")


def test_files_are_read_and_written_on_each_call_and_only_on_the_path_taken(tmp_path):
    @rlx.jit(device="reference")
    def step(x, folder):
        if x[0] > 0:
            os.remove(folder / "w.npy")
        if (folder / "w.npy").exists():
            x = x * np.load(folder / "w.npy")
        with open(folder / f"{x[1]:.0f}.txt", "w") as file:
            print(x[1], file=file)

    for weight in (2, 3):
        np.save(tmp_path / "w.npy", np.full(2, weight))
        step(np.array([-1.0, 1]), tmp_path)
    step(np.ones(2), tmp_path)
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {
        f"{i}.txt": f"{i}.0\n" for i in (1, 2, 3)
    }


def test_the_clock_and_the_environment_are_read_on_each_call(monkeypatch):
    @rlx.jit(device="reference")
    def f():
        return time.time(), datetime.datetime.now(), os.environ.get("GAIN", "none")

    for gain in "123":
        monkeypatch.setenv("GAIN", gain)
        before, (now, date, found) = time.time(), f()
        assert before <= now <= date.timestamp() + 1e-3 and found == gain


STEP, SEEN, TOTALS = 0, [], np.zeros(2)


@rlx.host
def observe(x):
    global STEP
    SEEN.append((STEP, TOTALS[0]))
    TOTALS[1] += x
    STEP += 10


def test_a_marked_function_shares_the_globals_that_compiled_code_uses():
    def f(x):
        global STEP
        for i in range(6):
            observe(x[i])
            STEP += 1
            TOTALS[0] += TOTALS[1]
        return STEP

    def outcome(run):
        globals().update(STEP=0, SEEN=[], TOTALS=np.zeros(2))
        return [run(rand(6)) for _ in range(3)], STEP, SEEN, TOTALS

    assert_same(outcome(compiled := rlx.jit(f, device="cpu")), outcome(f))
    assert compiled.compilations <= 2  # `SEEN` is left to Python, and may grow.


class Decoder:
    def __init__(self):
        self.tokens, self.count = [], 0

    @rlx.host
    def emit(self, token):
        self.tokens.append(int(token))
        self.count += 1

    def run(self, x):
        while self.count < 7:
            x = np.roll(x, 1)
            self.emit(x.argmax())
        return self.tokens, self.count


def test_a_marked_method_changes_its_instance():
    agree_on_effects(lambda x: Decoder().run(x), *CALLS)


def test_objects_are_arguments_of_one_form_and_come_back_as_themselves():
    @rlx.jit(device="reference")
    def f(x, waiting):
        made = queue.Queue()
        made.put(waiting.get() + x)
        return made, waiting

    for i in range(3):
        (waiting := queue.Queue()).put(float(i))
        made, same = f(np.ones(1), waiting)
        assert same is waiting and made.get() == 1 + i
    assert f.compilations == 1


def test_a_with_statement_is_left_when_the_call_fails():
    lock = threading.Lock()

    def f(x, i):
        with lock:
            return x[i[0]]

    with pytest.raises(IndexError):
        rlx.jit(f, device="cpu")(np.ones(2), np.array([5]))
    assert not lock.locked()


def test_objects_that_a_trip_makes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(journal, "MOST_BYTES", 20_000)
    alive, most = weakref.WeakSet(), [0]

    @rlx.host
    def make():
        alive.add(made := io.StringIO())
        most[0] = max(most[0], len(alive))
        return made

    def f(x):
        for _ in range(500):
            x += make().tell()

    rlx.jit(f, device="cpu")(np.ones(1))
    assert most[0] < 20


def test_twenty_calls_take_one_compilation(tmp_path):
    np.save(path := str(tmp_path / "x.npy"), np.ones(6))

    def f(x):
        for _ in range(20_000):  # Too long to rehearse, so what follows is tried on samples.
            x = np.cos(x)
        for k in (1, 2, 3, 4):
            x = x + np.random.rand(6) * np.load(path) + scipy.special.struve(k, x)
            x = x + scipy.interpolate.Akima1DInterpolator(np.arange(6), x)(k / 2)
        return x

    assert agree_on_effects(f, *CALLS[:2], device="cpu").compilations == 1


def test_warnings_and_log_records_name_the_line(caplog):
    def f(x):
        warnings.warn(f"{x[0]}", stacklevel=1)
        logging.getLogger("mine").warning("%s", x[0])

    with pytest.warns(UserWarning, match="1.0") as caught:
        rlx.jit(f, device="reference")(np.ones(1))
    line = f.__code__.co_firstlineno
    assert (caught[0].filename, caught[0].lineno) == (__file__, line + 1)
    assert (caplog.records[0].pathname, caplog.records[0].lineno) == (__file__, line + 2)


def bars(x, screen):
    for i, row in enumerate(tqdm(x, file=screen, mininterval=0, bar_format="{n}/{total}")):
        x[i] += row
    for i in (bar := trange(9, file=screen, mininterval=0, bar_format="{n}{postfix}")):
        bar.set_postfix(x=x[0], refresh=False)
        if x[i % 6] > 1:
            break


def test_a_bar_moves_as_the_loop_runs():
    screens = io.StringIO(), io.StringIO()
    bars(rand(6), screens[0])
    (compiled := rlx.jit(bars, device="cpu"))(rand(6), screens[1])
    plain, found = (list(dict.fromkeys(x.getvalue().split())) for x in screens)
    assert found == plain
    assert {x.what for x in compiled.explain(rand(6), screens[1]).decisions} >= {"rolled"}


def test_explain_and_profile_show_each_call():
    @rlx.jit(device="cpu")
    def f(x):
        time.sleep(0.01)
        return tell(x) + 1

    assert (
        "`time.sleep` runs in Python" in (shown := repr(f.explain(rand(2)))) and "`tell`" in shown
    )
    sleep, told = f.profile(rand(2)).host_calls
    assert (sleep.name, sleep.calls, told.line.line - sleep.line.line) == ("time.sleep", 1, 1)
    assert 0.5 < sleep.share <= 1


def through_a_function(x):
    return scipy.special.struve(0, x).sum()


def through_an_object(x):
    return scipy.interpolate.Akima1DInterpolator(np.arange(6), x)(0.5)


@pytest.mark.parametrize("f", [through_a_function, through_an_object])
def test_a_derivative_through_a_host_call_is_refused_at_its_line(f):
    for transform in (rlx.grad(f), lambda x: rlx.jvp(f, (x,), (x,))):
        with pytest.raises(rlx.Error, match=r"(?s)passes through.*return scipy.*custom_vjp"):
            transform(rand(6))


def test_a_derivative_that_need_not_cross_one_just_works(capsys):
    def f(x):
        tell(x.sum())
        return (x * tell(2.0))[int(tell(x)[0] > 0)]

    assert_same(rlx.grad(f)(np.ones(2)), np.array([0.0, 2.0]))
    assert rlx.jvp(f, (np.ones(2),), (np.ones(2),))[1] == 2
    assert capsys.readouterr().out.count("told") == 6


def test_a_custom_rule_may_call_the_host():
    solves = []

    @rlx.host
    def solver(a, b):
        solves.append(1)
        return np.linalg.solve(a, b)

    @rlx.custom_vjp
    def solve(a, b):
        return solver(a, b)

    solve.defvjp(lambda a, b: (solve(a, b), a), lambda a, g: (None, solver(a.T, g)))
    a, b = rand(3, 3), rand(3)
    assert_same(rlx.grad(lambda b: solve(a, b).sum())(b), np.linalg.solve(a.T, np.ones(3)))
    assert len(solves) == 2
    assert_same(rlx.jacobian(lambda b: solve(a, b))(b), np.linalg.inv(a))


def test_what_cannot_hold_a_host_call_refuses_at_its_line(tmp_path):
    def f(x):
        return x + np.random.rand()

    for make in (
        lambda x: rlx.save(f, tmp_path / "f.rlx", x),
        rlx.jit(f).trace,
        lambda x: rlx.vjp(f, x),
    ):
        with pytest.raises(rlx.Error, match=r"(?s)runs in Python.*np.random.rand\(\).*rlx.random"):
            make(rand(2))


def test_pure_calls_on_what_is_known_can_still_be_saved(tmp_path):
    def f(x):
        area = scipy.integrate.quad(lambda t: t**2, 0, 3)[0]
        fit = scipy.interpolate.Akima1DInterpolator(np.arange(4), np.arange(4) ** 2)
        for k in range(8):
            x = x + scipy.special.struve(k, 1.0)
        return x * area * fit(1.5) * len(pathlib.Path("a/b.c").with_suffix(".d").name)

    rlx.save(f, tmp_path / "f.rlx", rand(2))
    assert_same(rlx.load(tmp_path / "f.rlx", device="reference")(rand(2)), f(rand(2)))
    assert not rlx.jit(f, device="reference").explain(rand(2)).graph.has_effects


def locks_its_writes(x, lock):
    with lock:
        x += 1


def starts_a_thread(x, lock):
    done, go = [], threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and done.append(1))
    thread.start(), go.set(), thread.join()
    return len(done)


def changes_a_kept_variable(x, lock):
    rate = x[0]
    solver = scipy.integrate.ode(lambda t, y: rate * y).set_initial_value(1.0)
    rate = x[1]
    return solver.integrate(1)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (locks_its_writes, "A lock does not guard"),
        (starts_a_thread, "later changes its variables"),
        (changes_a_kept_variable, "whose variables have changed"),
    ],
)
def test_what_could_not_be_kept_right_is_refused(f, words):
    with pytest.raises(rlx.Error, match=words):
        rlx.jit(f, device="reference")(rand(2), threading.Lock())


def test_code_for_numba_is_compiled_as_it_is():
    numba = pytest.importorskip("numba")

    @numba.njit(parallel=True)
    def squares(x):
        out = np.empty_like(x)
        for i in numba.prange(len(x)):
            out[i] = x[i] ** 2
        return out

    assert rlx.grad(lambda x: squares(x).sum())(np.arange(6.0)).tolist() == [0, 2, 4, 6, 8, 10]
    assert not squares.signatures


def test_a_gradient_may_fail_before_its_first_host_call():
    def loss(x):
        if x < 0:
            raise ValueError("negative")
        return x * rlx.host(len)([1, 2]) * rlx.host(lambda: 1.5)()

    gradient = rlx.grad(loss)
    with pytest.raises(ValueError, match="negative"):
        gradient(np.float64(-1))
    assert gradient(np.float64(1)) == 3


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_keeps_its_own_rules():
    def turned(x):
        turn = np.matrix([[0.0, 1.0], [-1.0, 0.0]])
        return np.asarray(turn * x * turn.T), turn**2

    agree_on_effects(turned, lambda: (np.arange(4.0).reshape(2, 2),))


def test_an_object_that_holds_a_written_argument():
    def read_then_write(tree, points):
        nearest = tree.query([0.0, 0.0])[0]
        points += 1
        return nearest

    def repeatedly(tree, points):
        return sum(read_then_write(tree, points) for _ in range(20))

    tree = scipy.spatial.cKDTree(points := np.array([[3.0, 4], [6, 8]]))
    assert rlx.jit(read_then_write)(tree, points) == 5
    compiled = rlx.jit(repeatedly)
    for _ in range(3):  # Each call is checked, whichever came first.
        with pytest.raises(rlx.TraceError, match="`cKDTree` holds an array that the function has"):
            compiled(tree, points)
        assert compiled(tree, points.copy()) == 20 * tree.query([0.0, 0.0])[0]


def test_raising_what_a_host_call_has_made():
    complaint = rlx.host(lambda value: np.linalg.LinAlgError(f"pivot {value}"))

    def checked(x):
        if x[0] < 0:
            raise complaint(x[0])
        return x

    f = rlx.jit(checked)
    assert f(np.ones(2)).tolist() == [1, 1]
    for value in (-1.0, -2.0):
        with pytest.raises(np.linalg.LinAlgError, match=f"pivot {value}"):
            f(np.full(2, value))


def in_memory(x):
    data, text = bytearray(b"ab"), io.StringIO("12 34")
    data += text.read(2).encode()
    for value in x:
        if value > 0:
            data.append(65)
            text.read(1)
    log = io.StringIO()
    for i in range(40):
        log.write(str(i))
    log.write(f"{x[0]}")
    return x * len(data), text.tell(), len(log.getvalue())


def in_memory_from_constants(x):
    data, log = bytearray(), io.StringIO()
    for i in range(40):
        x = x + len(data) + log.write(str(i))
        data.append(i)
    return x, bytes(data), log.getvalue()


@pytest.mark.parametrize("f", [in_memory, in_memory_from_constants])
def test_bytes_and_text_in_memory(f):
    agree_on_effects(f, lambda: (np.arange(-2.0, 5),), lambda: (np.arange(-5.0, 2) / 8,))


@pytest.mark.parametrize("length", [3, 300])
def test_a_loop_that_waits_for_another_word_is_not_unrolled_for_ever(length):
    def count(x, stream):
        word = ""
        while stream.read(1) == "a":
            word += "b"
        return x * len(word)

    with pytest.raises(rlx.TraceError, match="keeps changing in kind"):
        rlx.jit(count)(np.ones(1), io.StringIO("a" * length))
