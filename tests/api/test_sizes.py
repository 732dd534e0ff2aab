"""One compilation serves many sizes, and gives what a compilation for each would."""

import collections
import math
import types

import numpy as np
import pytest
import scipy.linalg
from fuzz.sizes import small_bounds
from lower.cpu.stress import guarded
from oracle import agree, assert_same, rand

import rlx
from rlx.api.calls.flexible import STEADY_CALLS
from rlx.lower.cpu import host

SIZES = (5, 3, 8, 2, 7)


@pytest.fixture(autouse=True)
def _bounds_of_eight():
    with small_bounds():
        yield


def vectors(sizes=SIZES):
    return [(rand(n),) for n in sizes]


def features(x):
    z = (x - x.mean()) / x.std()
    return (z**3).mean(), z[1:] * z[:-1], x[-1], len(x), x.shape, x[-3:], np.ones(len(x) // 2)


def test_bounds_double_and_the_shortest_lengths_stand_apart(device):
    f = agree(features, *vectors((5, 6, 8, 4, 7)), device=device)
    assert f.compilations == 2
    with np.errstate(all="ignore"):
        assert agree(features, *vectors((5, *range(3, 33), 2, 1))).compilations <= 7


@pytest.mark.parametrize(
    "function",
    [
        lambda m: m.T * 2,
        lambda m: (m[1:, ::-1], m[0], m.T, m),
        lambda m: (m @ m.T, m.sum(0), np.triu(m, 1), np.eye(len(m)), np.array(range(len(m)))),
        lambda m: m.reshape(-1),
        lambda m: [row.sum() for row in m],
        lambda m: [m[0] * k for k in range(20)],
        lambda m: m[range(len(m)), 0] if len(m) > 1 else None,
        lambda m: np.fft.fft(m),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_results_lie_in_memory_as_numpys_do(function, order):
    compiled = rlx.jit(function, device="reference")
    for shape in (5, 4), (3, 6), (8, 2), (1, 3), (4, 4):
        m = np.asarray(rand(*shape), order=order)
        got, want = compiled(m), function(m)
        assert_same(got, want)
        alone = rlx.jit(function, device="reference")(m)
        for x, y, z in zip(*map(rlx.tree.leaves, (got, want, alone))):
            assert np.shares_memory(x, m) == np.shares_memory(y, m)
            assert np.asarray(x).flags.f_contiguous == np.asarray(z).flags.f_contiguous
            assert np.asarray(x).flags.writeable == np.asarray(z).flags.writeable


@pytest.mark.parametrize(
    "part",
    [
        lambda m: m[:, :4].reshape(-1),
        lambda m: np.ascontiguousarray(m[:, :4]),
        lambda m: m[0, ::4].ravel(),
        lambda m: m[3:, 0].ravel(),
        lambda m: m[:, :4].T.copy("A").ravel("K"),
    ],
)
def test_a_slice_has_no_gaps_at_some_sizes_and_is_then_not_copied(part):
    def double(m):
        y = part(m)
        y *= 2
        return y.cumsum()

    agree(double, *((rand(n, n),) for n in (5, 6, 7, 4)))


@pytest.mark.parametrize(
    "part", [lambda m: m[:3, :3], lambda m: (m * 2 if m[0, 0] > 0 else m + 1)[:, 0]]
)
def test_strides_count_lengths_and_not_bounds(part):
    agree(lambda m: part(m).strides, *((rand(n, n),) for n in (5, 6, 7)))


def test_writes_reach_just_the_callers_elements(device):
    @rlx.jit(device=device)
    def shift(x, y):
        x[1:] += y[:-1]

    for n in SIZES:
        x, want = np.arange(20.0), np.arange(20.0)
        shift(x[:n], x[10 : 10 + n])
        want[1:n] += want[10 : 9 + n]
        assert_same(x, want)
    assert shift.compilations == 2
    shift(x[:6], x[1:7])
    want[1:6] += want[1:6]
    assert_same(x, want)


@pytest.mark.filterwarnings("ignore:.*has been compiled")
@pytest.mark.parametrize("options", [{}, {"params": 0}])
def test_an_array_on_a_device_is_written_at_any_length(device, options):
    @rlx.jit(**options)
    def advance(x, step):
        x[1:] += step * x[:-1]
        return x.sum(0)

    for n in SIZES:
        want = rand(n + 2, 3)
        whole = rlx.device_put(want, device)
        for x, part in (whole, want), (whole[:n], want[:n]):
            assert_same(np.asarray(advance(x, 0.5)), advance.__wrapped__(part, 0.5))
        assert_same(np.asarray(whole), want)
    if device != "reference" and not options:
        assert advance.compilations <= 4


def test_a_write_is_undone_when_a_later_loop_has_guessed_wrong(device):
    def wraps_round(x, y):
        x *= 2
        out = np.zeros(len(y))
        for i in range(len(y)):
            for j in range(len(y)):
                out[i] += y[j] * y[i - j]
        return out

    compiled, y = rlx.jit(wraps_round, device=device), rand(9 if device == "reference" else 500)
    for n in 700, 900:
        x, want = np.ones(n), np.ones(n)
        assert_same((compiled(x, y), x), (wraps_round(want, y), want))


def test_a_write_to_a_fixed_part_of_a_ragged_argument_is_seen(device):
    def twice_the_head(whole, head):
        head *= 2
        return whole.sum()

    compiled = rlx.jit(twice_the_head, device=device)
    for n, shares in (5, False), (6, False), (7, True), (4, True):
        for x in rand(2 * n)[::2], rand(n):
            head = x[:3] if shares else rand(3)
            assert_same(compiled(x, head), x.sum())


def smooth(m):
    return m[1:-1, 2:] + m[2:, 1:-1] - np.roll(m, 1, 1)[:-2, :-2]


def diffuse(m):
    for _ in range(40):
        m[1:] += (m[:-1] - m[1:]) / 4
        m[:-1] = m[:-1] * 0.9
        m[0, 0] = 1
    return m.sum(0)


def scale_rows(m):
    m *= m[:, :1]


def fill_in_a_loop(m):
    for i in range(1, len(m)):
        m[i, i % m.shape[1]] += m[i - 1, 0]
    return m.T @ m


def recur(m):
    out = np.zeros(m.shape)
    for i in range(len(m)):
        for j in range(m.shape[1]):
            out[i, j] = out[i - 1, j] / 2 + m[i, -1 - j].real
    return out


@pytest.mark.parametrize(
    "function",
    [
        *(smooth, diffuse, scale_rows, fill_in_a_loop, recur),
        lambda m: (m.cumsum(0), m.cumsum(1), np.exp(m) / np.exp(m).sum(1, keepdims=True)),
        lambda m: (m[:, m[0].real > 0], m[np.argsort(m[:, 0].real)], m.max(0), m[-1, -1]),
    ],
)
@pytest.mark.parametrize("dtype", [float, complex])
def test_nothing_past_an_unpadded_argument_is_touched(function, dtype, device):
    compiled = rlx.jit(function, device=device)
    for shape in (5, 4), (3, 6), (8, 3), (4, 8), (7, 5):
        plain = rand(*shape).astype(dtype) * (1 + 2j if dtype is complex else 1)
        given = guarded(plain, at_end=True)
        assert_same(compiled(given), function(plain))
        assert_same(given, plain)
    assert compiled.compilations <= 3


def test_what_a_row_keeps_between_passes_ends_at_its_length(monkeypatch):
    monkeypatch.setattr("rlx.lower.cpu.rows.MIN_KEPT_WORK", 2)
    monkeypatch.setenv("RLX_CACHE_MB", "0")
    waves = rlx.grad(lambda a: np.sin(a * a.sum((1, 2), keepdims=True)).sum())
    compiled = rlx.jit(waves, device="cpu")
    for shape in (8, 4, 7), (6, 4, 6), (3, 8, 8), (5, 8, 5), (2, 6, 3), (7, 2, 8):
        total = (a := rand(*shape)).sum((1, 2), keepdims=True)
        slopes = np.cos(a * total)
        assert_same(compiled(a), slopes * total + (slopes * a).sum((1, 2), keepdims=True))


def test_part_of_an_array_on_a_device_keeps_its_own_columns(device):
    compiled = rlx.jit(lambda m: m.sum(0), device=device)
    for rows, columns in (5, 3), (6, 3), (7, 3), (4, 5), (8, 4):
        m = rand(rows, columns)
        assert_same(np.asarray(compiled(rlx.device_put(m, device)[:, :3])), m[:, :3].sum(0))


@pytest.mark.parametrize(
    "function",
    [
        lambda m: (np.sort(m, 0), np.sort(m), np.argsort(m.round(), 0, stable=True), np.median(m)),
        lambda m: (np.argsort(m), np.sort(np.where(m > 1, np.nan, m).astype(np.float32))),
        lambda m: (np.linalg.solve(m, m[0]), np.linalg.inv(m), np.linalg.slogdet(m)),
        lambda m: np.linalg.solve(m, np.stack([m.T, m + 1])[..., :3]),
        lambda m: scipy.linalg.cho_solve((np.linalg.cholesky(m @ m.T), True), m[0]),
        lambda m: np.linalg.solve(np.triu(m, 1), m[0]),
        lambda m: np.linalg.cholesky(-m @ m.T),
        lambda m: (
            np.linalg.pinv(m[:, 3:]),
            np.linalg.svdvals(m[5:]),
            np.linalg.lstsq(m[:9], m[0, :9]),
        ),
        lambda m: (np.sort(m[m > 1.5]), np.argsort(m[:3].ravel().round(), stable=True)),
        lambda m: np.linalg.solve(m + 1j * m.T, m[:, :2]),
        lambda m: np.linalg.inv(m[:, None, :20] * np.eye(20) + m[:20, :20]),
        lambda m: scipy.linalg.solve_triangular(m / 99, m[1:].T, trans=1, unit_diagonal=True),
    ],
)
def test_libraries_work_on_just_what_exists(function):
    calls = [(rand(n, n) + 9 * np.eye(n),) for n in (20, 27, 17, 32, 21)]
    agree(function, *calls, device="cpu")


def test_a_deep_product_goes_to_blas(monkeypatch):
    monkeypatch.setattr(host, "MIN_BLAS_PRODUCT", 1 << 10)
    calls = [(rand(n, 9), rand(n, 6), rand(7, n)) for n in (40, 50, 33, 64)]
    compiled = agree(lambda a, b, c: (a.T @ a, a.T @ b, c @ b[:, 1:]), *calls, device="cpu")
    assert compiled.compilations == 2


def test_a_gradient_through_ragged_library_calls():
    def loss(m):
        return np.linalg.solve(m, np.sort(m[0])).sum() + np.linalg.cholesky(m @ m.T).sum()

    gradient = rlx.jit(rlx.grad(loss), device="cpu")
    for n in 20, 27, 17:
        m = rand(n, n) + 9 * np.eye(n)
        assert_same(gradient(m), rlx.jit(lambda m: rlx.grad(loss)(m), device="reference")(m))


def test_lengths_that_do_not_fit_raise_numpys_error_and_one_broadcasts():
    pairs = [(4, 4), (5, 5), (6, 1), (3, 7), (2, 4), (7, 7)]
    agree(lambda x, y: x[1:] * y[1:], *[(rand(a), rand(b)) for a, b in pairs])
    f = agree(np.add, *[(rand(a), rand(b)) for a, b in pairs])
    with pytest.raises(ValueError, match=r"shapes \(3,\) \(6,\)"):
        f(rand(3), rand(6))


def test_a_refusal_for_the_ragged_form_alone_is_not_seen():
    def f(x, y):
        return x[1:] + y if x[0] > 0 else y

    agree(
        f,
        (np.ones(4), rand(3)),
        (np.ones(6), rand(5)),
        (-np.ones(2), rand(4)),
        (np.ones(2), rand(4)),
    )


def test_a_size_that_keeps_coming_back_earns_its_own_form():
    f = agree(features, *vectors((5, 6, 7)))
    for _ in range(2 * STEADY_CALLS):
        assert_same(f(rand(7)), features(rand(7)))
    assert f.compilations == 3
    assert_same(f(rand(6)), features(rand(6)))
    assert f.compilations == 3


def test_static_arguments_keep_their_sizes():
    f = rlx.jit(np.sum, static=0, device="reference")
    assert [f(np.ones(n)) for n in SIZES] == list(SIZES)
    assert f.compilations == len(SIZES)


def test_numbers_that_serve_as_sizes():
    def f(n, end):
        return np.triu(np.full((n, n), 2.0)).sum(0), np.zeros(int(end / 0.5))

    calls = [(n, n / 2) for n in (*SIZES, 0, 1)]
    assert agree(f, *calls).compilations <= 3
    agree(f, *calls, (-1, 2.0), (np.int32(3), 1.0), (np.int32(4), 1.0))


def test_a_log_grows_without_being_read():
    def step(model, x):
        model.log.append({"loss": x.sum()})
        model.recent.extend([x * 2, None])
        if x[0] > 0:
            model.best.append(x[0])
        return model.log

    f = rlx.jit(step, device="reference")
    plain, traced = (
        types.SimpleNamespace(log=[], best=[], recent=collections.deque(maxlen=9)) for _ in range(2)
    )
    for seed in range(30):
        step(plain, rand(3, seed=seed))
        assert f(traced, rand(3, seed=seed)) is traced.log
    plain.recent, traced.recent = list(plain.recent), list(traced.recent)
    assert_same(traced, plain)
    assert f.compilations <= 3


@pytest.mark.parametrize(
    ("use", "most"),
    [
        (lambda log: (len(log), log[-1], np.mean(log[-2:]), sum(log), max(log)), 4),
        (lambda log: np.array(log) * 2, 4),
        (lambda log: log.pop(0) if len(log) > 5 else None, 5),
        (lambda log: log.copy(), 4),
        (lambda log: f"{log}", 12),
        (lambda log: (*log,), 12),
        (eval("lambda log: len(log)"), 12),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has been compiled")
def test_a_list_of_numbers_grows_and_is_read(use, most):
    def step(log, x):
        log.append(x.sum())
        return use(log)

    f, plain, traced = rlx.jit(step, device="reference"), [], []
    for seed in range(9):
        assert_same(f(traced, rand(3, seed=seed)), step(plain, rand(3, seed=seed)))
    assert_same(traced, plain)
    assert f.compilations <= most


def test_captured_arrays_grow():
    model = types.SimpleNamespace(seen=np.zeros(2))

    @rlx.jit(device="reference")
    def observe(x):
        model.seen = np.append(model.seen, x)

    for x in range(6):
        observe(np.float64(x))
    assert_same(model.seen, np.r_[0.0, 0, :6])
    assert observe.compilations == 2


def test_transforms(device):
    def loss(w, x):
        return (rlx.vmap(lambda row: np.tanh(row @ w) / row[0])(x) ** 2).mean() + np.sqrt(
            x * x
        ).sum()

    gradient = rlx.grad(loss, argnums=(0, 1))
    f = rlx.jit(gradient, device=device)
    for n in SIZES:
        want = rlx.jit(gradient, device="reference")(rand(3), rand(n, 3))
        assert_same(f(rand(3), rand(n, 3)), want)
    assert f.compilations == 2


@pytest.mark.parametrize("rows", [(20, 20, 20), (20, 27, 17)])
def test_a_ragged_batch_of_products_and_solves(rows, device):
    def fit(x, w):
        gram = x @ x.T + np.eye(len(x))
        while gram[0, 0] > 3:
            gram = gram / 2
        return np.linalg.solve(np.linalg.cholesky(gram), np.tanh(x @ w)).sum()

    def fits(xs, w):
        return rlx.value_and_grad(lambda w: rlx.vmap(fit, (0, None))(xs, w).sum())(w)

    compiled = rlx.jit(fits, device=device)
    for count, n in zip((2, 3, 5), rows):
        given = rand(count, n, 4), rand(4, 2)
        assert_same(compiled(*given), rlx.jit(fits, device="reference")(*given))
    assert compiled.compilations == 2


def test_a_limit_on_a_batch_may_lie_far_outside_it():
    def first(xs, w, limit):
        return rlx.vmap(lambda i, x: x @ w if i < limit else x)(np.arange(5), xs)

    compiled, xs, w = rlx.jit(first, device="reference"), rand(5, 4, 3), rand(3, 3)
    for limit in map(np.int64, (2, -1, 2**63 - 1, -(2**62))):
        want = np.where(np.arange(5)[:, None, None] < limit, xs @ w, xs)
        assert_same(compiled(xs, w, limit), want)


def test_the_padding_of_a_ragged_batch_neither_fails_nor_loops(device):
    def climb(x, place):
        while not x[place] > 1:
            x = x + 1
        return np.sqrt(x - x.min() + 1) @ x

    def climbs(xs, places):
        return rlx.vmap(climb)(xs, places)

    compiled = rlx.jit(climbs, device=device)
    for count in 2, 3, 5:
        xs, places = rand(count, 6), np.arange(count)
        assert_same(compiled(xs, places), np.array([*map(climb, xs, places)]))
    with pytest.raises(IndexError, match="index 7"):
        compiled(rand(3, 6), np.array([0, 7, 9]))


def attend(q, keys):
    scores = np.einsum("hd,thd->ht", q.reshape(2, 2), keys) / math.sqrt(2)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("ht,thd->hd", weights / weights.sum(-1, keepdims=True), keys).ravel()


def sliced_step(x, cache, position):
    cache[position] = x
    return np.tanh(x + attend(x, cache[: position + 1].reshape(position + 1, 2, 2))), cache


def grown_step(x, cache, position):
    cache = np.concatenate([cache, x[None]])
    return np.tanh(x + attend(x, cache.reshape(-1, 2, 2))), cache


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(("step", "rows"), [(sliced_step, 12), (grown_step, 2)])
def test_decoding(step, rows, resident, device):
    f, plain = rlx.jit(step, device=device), (rand(4), rand(rows, 4))
    traced = rlx.device_put(plain, device) if resident else (rand(4), rand(rows, 4))
    for position in range(2, 12):
        plain, traced = step(*plain, position), f(*traced, position)
    assert_same(tuple(map(np.asarray, traced)), plain)
    assert f.compilations == 3


def test_a_thin_product_ignores_what_lies_past_the_length(device):
    def f(weights, cache, n, m):
        return np.exp(weights[:, :n]) @ cache[:n], cache[:m, 0] @ cache[:m], cache[:m].T @ cache[:m]

    cache = np.concatenate([rand(7, 3), np.full((5, 3), np.nan)])
    agree(f, *[(rand(1, 12), cache, n, 9 - n) for n in range(2, 8)], device=device)


def centre(x, table):
    table["seen"] += 1
    x -= x.sum(0) / max(len(x), 1)
    return x, x @ table["seen"], len(x)


def test_a_saved_axis_takes_any_length_up_to_its_bound(tmp_path, device):
    example = rlx.up_to(9, np.ones((0, 2))), {"seen": rlx.up_to(4, np.ones((2, 3)), axis=-1)}
    rlx.save(centre, tmp_path / "f.rlx", *example)
    loaded = rlx.load(tmp_path / "f.rlx", device=device)
    for rows, columns in (5, 3), (9, 4), (0, 2), (1, 1), (3, 2):
        plain, traced = ((rand(rows, 2), {"seen": rand(2, columns)}) for _ in range(2))
        assert_same(loaded(*traced), centre(*plain))
        assert_same(traced, plain)
    for shape in (10, 2), (4, 3):
        with pytest.raises(rlx.Error, match=r"`x` is .* saved for .*f64\[<=9,2\]"):
            loaded(rand(*shape), {"seen": rand(2, 2)})


def test_a_saved_function_keeps_the_bounds_that_its_runs_have_shown(tmp_path):
    f = rlx.jit(lambda n: np.ones(n[0]).sum(), device="reference")
    for name in "before", "after":
        rlx.save(f, tmp_path / name, np.array([1]))
        f(np.array([100]))
    assert rlx.load(tmp_path / "after", device="reference")(np.array([90])) == 90
    with pytest.raises(rlx.Error, match="compiled for"):
        rlx.load(tmp_path / "before", device="reference")(np.array([90]))


def erode(m):
    mask = m > -1
    for _ in range(2):
        around = np.pad(mask, 1)
        mask &= around[2:, 1:-1] & around[:-2, 1:-1] & around[1:-1, 2:] & around[1:-1, :-2]
    return mask, around


def frame(m):
    around = np.zeros((len(m) + 2, m.shape[1] + 2))
    around[1:-1, 1:-1] = m
    return around[2:, 1:-1] - around[1:-1, :-2], around


@pytest.mark.parametrize(
    "function",
    [
        *(erode, frame),
        lambda m: np.pad(m, ((2, 0), (len(m) // 2, 3)), constant_values=m[0, 0]),
        lambda m: np.pad(m[None] * m[:, None], 1, constant_values=-0.0),
        lambda m: np.pad(np.pad(m, 1), 2, constant_values=1),
    ],
)
def test_constant_padding(function, device):
    agree(function, *[(rand(*shape),) for shape in [(5, 4), (3, 6), (8, 8)]], device=device)


def test_padding_keeps_fortran_order():
    compiled = rlx.jit(lambda m: np.pad(m, 1))
    assert all(compiled(rand(n, 3).T).flags.f_contiguous for n in (4, 5, 6))
